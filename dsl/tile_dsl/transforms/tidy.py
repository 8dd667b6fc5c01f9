"""Puts a launch's statements in the form that later passes match on."""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.analysis.effects import effects
from tile_dsl.ir.expr import FALSE, TRUE, Buffer, Expr, Load, Var, known_int
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.simplify import simplify
from tile_dsl.ir.stmt import Block, Copy, For, If, Let, Parallel, Region, Stmt, Store, iteration_count
from tile_dsl.ir.visit import loads, map_blocks, map_expressions, substitute_statement, transform, variables

_LARGEST_INLINED = 60  # nodes; without a bound, a chain of definitions would grow exponentially


def tidy(body: Block, ranges: Ranges) -> Block:
    """Inlines the indices that parallel loops name, simplifies, drops dead code, and finds copies written as loops."""

    def rule(stmt: Stmt) -> Stmt | Block:
        if isinstance(stmt, Parallel):
            stmt = replace(stmt, body=inline_indices(stmt.body, {}, effects(stmt.body).changed))
        return stmt

    return transform(simplify_block(transform(body, rule), ranges), lambda stmt: _as_copy(stmt, ranges))


def simplify_block(body: Block, ranges: Ranges) -> Block:
    def rule(stmt: Stmt) -> Stmt | Block:
        stmt = map_expressions(stmt, lambda expr: simplify(expr, ranges))
        if isinstance(stmt, If) and stmt.condition in (TRUE, FALSE):
            return stmt.body if stmt.condition == TRUE else stmt.orelse
        if isinstance(stmt, Parallel) and iteration_count(stmt) == 0:
            return ()
        if isinstance(stmt, For) and (span := known_int(stmt.stop - stmt.start)) is not None and span * stmt.step <= 0:
            return ()
        return stmt

    return transform(body, rule)


def region_of(
    loop: Parallel, buffer: Buffer, indices: tuple[Expr, ...], ranges: Ranges, inner: frozenset[Var] = frozenset()
) -> Region | None:
    """The box that `indices` sweep, if they are a fixed origin plus the loop's variables in order.

    `inner` are further variables that the origin may not use.
    """
    waiting = [(var, known_int(extent)) for var, extent in zip(loop.vars, loop.extents, strict=True)]
    waiting = [(var, extent) for var, extent in waiting if extent != 1]
    starts, extents = [], []
    for index in indices:
        linear, extent = Linear.of(index), 1
        if waiting and linear.terms.get(waiting[0][0]) == 1 and ranges.is_exact(index):
            var, known = waiting.pop(0)
            if known is None:
                return None
            index, extent = linear.without(var).expr(index.dtype), known
        if variables(index) & (set(loop.vars) | inner) or loads(index):
            return None
        starts.append(index)
        extents.append(extent)
    return None if waiting else Region(buffer, tuple(starts), tuple(extents))


def inline_indices(block: Block, values: dict[Var, Expr], changed: frozenset[Buffer]) -> Block:
    result: list[Stmt] = []
    for stmt in block:
        stmt = substitute_statement(stmt, values)
        if (
            isinstance(stmt, Let)
            and not stmt.var.dtype.is_float
            and stmt.value.weight <= _LARGEST_INLINED
            and all(load.buffer.scope == "global" and load.buffer not in changed for load in loads(stmt.value))
        ):
            values[stmt.var] = stmt.value
        else:
            result.append(map_blocks(stmt, lambda child: inline_indices(child, values, changed)))
    return tuple(result)


def _as_copy(stmt: Stmt, ranges: Ranges) -> Stmt:
    match stmt:
        case Parallel(body=(Store(value=Load() as load) as store,)) if store.buffer.scope == "shared":
            source = region_of(stmt, load.buffer, load.indices, ranges)
            destination = region_of(stmt, store.buffer, store.indices, ranges)
            if load.buffer.scope == "global" and source and destination and destination.is_whole:
                return Copy(source, destination, location=store.location)
    return stmt
