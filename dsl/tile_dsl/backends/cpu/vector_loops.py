"""Writes as vector code the parallel loops that a host compiler leaves scalar, such as those that unpack weights.

A run of iterations is unrolled, so that quotients and remainders of the index become constants for each lane. Where
such a loop only fills a matmul's operand, and the other operand has few rows, the two are one loop of dot products.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, pairwise

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.analysis.uniformity import Uniformity
from tile_dsl.backends.cpu.lanes import LANES, Lanes, NoVectorForm, call
from tile_dsl.backends.cpu.nodes import AddTotals, UncheckedLoad, UncheckedStore, VectorStore
from tile_dsl.ir.dtypes import boolean, float32, int32
from tile_dsl.ir.expr import (
    Buffer,
    Expr,
    Var,
    all_of,
    as_expr,
    binary,
    bounds_checks,
    cast,
    const,
    known_int,
    select,
    tile_buffer,
)
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import Allocate, Block, For, Gemm, If, Launch, Let, Parallel, Program, Region, Stmt, Store
from tile_dsl.ir.visit import child_blocks, loads, map_blocks, substitute, substitute_statement, walk

_LONGEST_RUN = 128
_HEAVIEST_VALUE = 400
_MOST_FUSED_ROWS = 4  # with more, the tile is cheaper: it lets each row's loads serve several dot products
_SUMS_IN_FLIGHT = 2  # at least, so that a multiply-add need not wait for the one before


def vectorise_loops(program: Program, launch: Launch) -> Launch:
    return replace(launch, body=_Vectoriser(program, launch).block(launch.body))


@dataclass(frozen=True)
class _Runs:
    """A loop as its one store, in which the loop's variable `axis` is `run * length + lane`."""

    loop: Parallel
    store: UncheckedStore
    axis: int
    run: Var
    lane: Var
    length: int
    extent: int

    def around(self, body: list[Stmt]) -> Parallel:
        loop, axis = self.loop, self.axis
        if self.length < self.extent:
            body = [For(self.run, as_expr(0), as_expr(self.extent // self.length), tuple(body))]
        kept = [other for other in range(len(loop.vars)) if other != axis]
        return replace(
            loop, vars=tuple(loop.vars[i] for i in kept), extents=tuple(loop.extents[i] for i in kept), body=tuple(body)
        )


class _Vectoriser:
    def __init__(self, program: Program, launch: Launch) -> None:
        self._ranges, self._uniformity = Ranges.of(program, launch), Uniformity(launch)
        self._reads = Counter(buffer for own in map(own_effects, walk(launch.body)) for buffer in own.reads)
        self._filled = {gemm: pair for stmt in walk([launch]) for gemm, pair in _filled_operands(stmt).items()}
        self._fillings = Counter(operand.buffer for _, operand in self._filled.values())

    def block(self, block: Block) -> Block:
        fused = {gemm: loop for gemm in block if isinstance(gemm, Gemm) and (loop := self._fused(gemm))}
        gone = {self._filled[gemm][0] for gemm in fused}
        kept = (fused[stmt] if stmt in fused else (self._statement(stmt),) for stmt in block if stmt not in gone)
        return tuple(chain.from_iterable(kept))

    def _statement(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, Parallel):
            return self._attempt(stmt, _stores) or stmt
        return map_blocks(stmt, self.block)

    def _fused(self, gemm: Gemm) -> Block:
        if gemm not in self._filled:
            return ()
        filling, operand = self._filled[gemm]
        other = gemm.b if operand is gemm.a else gemm.a
        last = tuple(start + (extent - 1) for start, extent in zip(other.starts, other.extents, strict=True))
        if (
            self._reads[operand.buffer] > self._fillings[operand.buffer]
            or other.extents[-2] > _MOST_FUSED_ROWS
            or not self._ranges.proves(all_of(bounds_checks(other.buffer, other.starts)))
            or not self._ranges.proves(all_of(bounds_checks(other.buffer, last)))
        ):
            return ()
        sums = tile_buffer("sums", (*gemm.c.extents, LANES), float32, "fragment")
        loop = self._attempt(_interior(filling), lambda runs, lanes: _dot_products(runs, lanes, gemm, other, sums))
        if loop is None:
            return ()
        fused = Allocate(sums), loop, AddTotals(sums, gemm.c.buffer, gemm.clear, location=gemm.location)
        return (replace(filling, body=fused, orelse=(*filling.orelse, gemm)),) if isinstance(filling, If) else fused

    def _attempt(self, loop: Stmt, write: Callable[[_Runs, Lanes], None]) -> Stmt | None:
        if isinstance(loop, Parallel) and (runs := self._runs(loop)) is not None:
            lanes = Lanes(self._ranges, runs.lane)
            with suppress(NoVectorForm):
                write(runs, lanes)
                return runs.around(lanes.statements) if lanes.is_irregular else None
        return None

    def _runs(self, loop: Parallel) -> _Runs | None:
        axes = [axis for axis, extent in enumerate(loop.extents) if known_int(extent) != 1]
        if not axes or not loop.body or loop.vars[axes[-1]].dtype != int32 or self._uniformity.from_threads(loop):
            return None
        *lets, store = loop.body
        extent = known_int(loop.extents[axes[-1]]) or 0
        lengths = [length for length in range(LANES, min(extent, _LONGEST_RUN) + 1, LANES) if extent % length == 0]
        if not lengths or not isinstance(store, UncheckedStore) or store.buffer.dtype == boolean:
            return None
        length = max(lengths, key=lambda length: (length & -length, length))
        run = self._ranges.bind(Var("run"), 0, extent // length - 1)
        lane = self._ranges.bind(Var("lane"), 0, length - 1)
        values: dict[Var, Expr] = {loop.vars[axes[-1]]: lane if length == extent else run * length + lane}
        for let in lets:
            if not isinstance(let, Let):
                return None
            values[let.var] = substitute(let.value, values)
        store = substitute_statement(store, values)
        if sum(expr.weight for expr in (store.value, *store.indices)) > _HEAVIEST_VALUE:
            return None
        # Both arms of a select are computed, and a value that is not used is dropped: neither may fault.
        read = loads(store.value, *store.indices, *values.values())
        if any(not isinstance(load, UncheckedLoad) and load.buffer.scope != "global" for load in read):
            return None
        if any(load.buffer is store.buffer and load.indices != store.indices for load in read):
            return None
        return _Runs(loop, store, axes[-1], run, lane, length, extent)


def _stores(runs: _Runs, lanes: Lanes) -> None:
    store = runs.store
    for first in range(0, runs.length, LANES):
        lanes.move_to(first)
        indices, value = lanes.run_start(store.buffer, store.indices), lanes.vector(store.value)
        stored = call("store", store.buffer.dtype, value)
        lanes.statements.append(VectorStore(store.buffer, indices, stored, location=store.location))


def _dot_products(runs: _Runs, lanes: Lanes, gemm: Gemm, other: Region, totals: Buffer) -> None:
    rows, chains = range(other.extents[-2]), max(1, _SUMS_IN_FLIGHT // other.extents[-2])
    own_row, k = runs.store.indices
    sums: list[dict[int, Expr]] = [{} for _ in rows]
    for step, first in enumerate(range(0, runs.length, LANES)):
        lanes.move_to(first)
        value = lanes.bind(runs.store.buffer.name, lanes.vector(cast(runs.store.value, float32)))
        for row, partial in enumerate(sums):
            place = (*other.starts[:-2], other.starts[-2] + row, other.starts[-1] + k)
            factor = lanes.vector(cast(UncheckedLoad(other.buffer, place), float32))
            earlier = partial.get(step % chains)
            term = value * factor if earlier is None else call("multiply_add", float32, value, factor, earlier)
            partial[step % chains] = lanes.bind("sum", term)
    for row, partial in enumerate(sums):
        place = (own_row, as_expr(row), as_expr(0)) if other is gemm.b else (as_expr(row), own_row, as_expr(0))
        total = call("sum", float32, *partial.values())
        if runs.length < runs.extent:
            earlier = call("load", float32, UncheckedLoad(totals, place))
            total = total + select(binary("==", runs.run, 0), call("splat", float32, const(0, float32)), earlier)
        lanes.statements.append(VectorStore(totals, place, call("store", float32, total), location=gemm.location))


def _interior(stmt: Stmt) -> Stmt:
    """The unchecked copy of a loop that has two."""
    return stmt.body[0] if isinstance(stmt, If) and len(stmt.body) == len(stmt.orelse) == 1 else stmt


def _filled_operands(parent: Stmt) -> dict[Gemm, tuple[Stmt, Region]]:
    """Float32 matmuls along the rows of both operands, each with the loop just before it that fills one of those."""
    found = {}
    for block in child_blocks(parent):
        statements = [stmt for stmt in block if not isinstance(stmt, Let)]
        for filling, gemm in pairwise(statements):
            if not isinstance(gemm, Gemm) or gemm.transpose_a or not gemm.transpose_b or loads(gemm.clear):
                continue
            c, read = gemm.c.buffer, effects([filling]).reads
            if gemm.accum_dtype != float32 or c.dtype != float32 or not gemm.c.is_whole or len(c.shape) != 2:
                continue
            loops = (*filling.body, *filling.orelse) if isinstance(filling, If) and filling.orelse else (filling,)
            for operand, other in ((gemm.a, gemm.b), (gemm.b, gemm.a)):
                is_apart = operand.buffer is not other.buffer and not {c, operand.buffer} & read
                if is_apart and not loads(*other.starts) and all(_fills(loop, operand) for loop in loops):
                    found[gemm] = filling, operand
    return found


def _fills(loop: Stmt, operand: Region) -> bool:
    if not (isinstance(loop, Parallel) and loop.body and isinstance(store := loop.body[-1], Store)):
        return False
    is_whole = operand.is_whole and len(loop.vars) == 2 and loop.extents == operand.buffer.shape
    return is_whole and store.buffer is operand.buffer and store.indices == loop.vars and operand.extents[-1] > 1
