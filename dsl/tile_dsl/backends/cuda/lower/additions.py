"""Joins a thread's atomic additions to neighbouring elements, as `T.atomic_addx4` makes, into one instruction."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

from tile_dsl.backends.cuda.context import VECTOR_BYTES, Context
from tile_dsl.backends.cuda.layout.vectors import adjacent_additions, find_run
from tile_dsl.backends.cuda.memory.addressing import element_address
from tile_dsl.backends.cuda.nodes import address, call, site
from tile_dsl.ir.expr import TRUE, Expr, Load, as_expr, tile_buffer
from tile_dsl.ir.stmt import Allocate, Atomic, Block, Stmt, Store
from tile_dsl.ir.visit import map_blocks


def join_additions(context: Context, block: Block) -> Block:
    def joined() -> Iterator[Stmt]:
        at = 0
        while at < len(block):
            count, vector = _widest(context, block, at)
            yield from vector or [map_blocks(block[at], lambda child: join_additions(context, child))]
            at += count

    return tuple(joined())


def _widest(context: Context, block: Block, at: int) -> tuple[int, Block]:
    """How many statements from `at` on one instruction can stand for, and its statements."""
    if (count := adjacent_additions(context, block, at)) > 1:
        most = min(count, VECTOR_BYTES // cast(Atomic, block[at]).buffer.dtype.bytes)
        for width in (8, 4, 2):
            if width <= most and (vector := _as_vector(context, cast(tuple[Atomic, ...], block[at : at + width]))):
                return width, vector
    return 1, ()


def _as_vector(context: Context, additions: tuple[Atomic, ...]) -> Block:
    first, width = additions[0], len(additions)
    column = context.variable("column", 1)  # stands for the last index, which no other expression may be taken for

    def bind(expr: Expr, lane: Expr) -> Expr:
        return first.indices[-1] + lane if expr is column else expr

    run = find_run(context, first.buffer, (*first.indices[:-1], column), TRUE, width, bind)
    if run is None:
        return ()
    terms = tile_buffer("terms", [width], first.buffer.dtype, "local")
    kept = [Store(terms, (as_expr(lane),), each.value, location=each.location) for lane, each in enumerate(additions)]
    target = element_address(context, first.buffer, run.indices, first.location)
    whole = call("atomic_add_vector", target, address(terms), site(first, first.buffer), template=(width,))
    singles = [
        Atomic("add", each.buffer, each.indices, Load(terms, (as_expr(lane),)), location=each.location)
        for lane, each in enumerate(additions)
    ]
    return Allocate(terms), *kept, *context.when(run.whole, [whole], singles if run.ragged else ())
