"""Writes `Reduce` and `Cumsum` as serial loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tile_dsl.backends.cpu.lanes import LANES, call
from tile_dsl.ir.dtypes import float32
from tile_dsl.ir.expr import Call, Expr, Load, Var, as_expr, cast, known_int, tile_buffer
from tile_dsl.ir.reductions import combine, identity
from tile_dsl.ir.stmt import Allocate, Block, Cumsum, For, Reduce, Region, Stmt, Store
from tile_dsl.ir.visit import transform

# A compiler may not reorder a float sum, so a long fold keeps this many partial results, which fill a vector.
_PARTIALS = 16


def expand_folds(block: Block) -> Block:
    def expand(stmt: Stmt) -> Stmt | Block:
        return _reduce(stmt) if isinstance(stmt, Reduce) else _cumsum(stmt) if isinstance(stmt, Cumsum) else stmt

    return transform(block, expand)


def _reduce(stmt: Reduce) -> Block:
    source, destination, location = stmt.source, stmt.destination, stmt.location
    dtype, length = destination.buffer.dtype, source.extents[stmt.axis]
    kept = _other_axes(source, stmt.axis)
    place = destination.element(tuple(kept.values()))
    result = Load(destination.buffer, place, location)

    def element(offset: Expr) -> Expr:
        value = cast(Load(source.buffer, _indices(source, {**kept, stmt.axis: offset}), location), dtype)
        return Call("abs", (value,), dtype) if stmt.op.startswith("abs") and dtype.kind in ("int", "float") else value

    def fold(into: Load, value: Expr) -> Store:
        return Store(into.buffer, into.indices, combine(stmt.op, into, value), location=location)

    neutral = identity(stmt.op, dtype)
    start = _nest(source, kept, Store(destination.buffer, place, neutral, location=location)) if stmt.clear else ()
    if dtype == float32 and length >= LANES and _is_run_of_floats(source, stmt.axis):
        first = Load(source.buffer, _indices(source, dict(kept)), location)
        form = f"tile::Update::{stmt.op.removeprefix('abs').replace('sum', 'add')}", stmt.op.startswith("abs"), length
        return (*start, *_nest(source, kept, fold(result, call("fold", dtype, first, neutral, template=form))))
    if length < 2 * _PARTIALS or stmt.axis != source.axes[-1]:
        # With the folded axis outermost, the loop over the kept axes is the one that vectorises.
        return (*start, _loop("k", length, lambda k: _nest(source, kept, fold(result, element(k)))))

    partial = tile_buffer("partial", [_PARTIALS], dtype, "local", location)
    whole, rest = divmod(length, _PARTIALS)

    def fold_lanes(first: Expr, count: int) -> For:
        return _loop("lane", count, lambda lane: [fold(Load(partial, (lane,)), element(first + lane))])

    row = (
        Allocate(partial),
        _loop("lane", _PARTIALS, lambda lane: [Store(partial, (lane,), neutral)]),
        _loop("k", whole, lambda k: [fold_lanes(k * _PARTIALS, _PARTIALS)]),
        *([fold_lanes(as_expr(whole * _PARTIALS), rest)] if rest else []),
        _loop("lane", _PARTIALS, lambda lane: [fold(result, Load(partial, (lane,)))]),
    )
    return (*start, *_nest(source, kept, *row))


def _is_run_of_floats(source: Region, axis: int) -> bool:
    """Whether the folded elements are adjacent floats, and known to be inside the tile."""
    buffer, first = source.buffer, known_int(source.starts[axis])
    is_inside = first is not None and 0 <= first <= buffer.static_shape[axis] - source.extents[axis]
    return is_inside and axis == len(buffer.shape) - 1 and buffer.dtype.is_float and buffer.dtype.bits <= 32


def _cumsum(stmt: Cumsum) -> Block:
    region, length = stmt.region, stmt.region.extents[stmt.axis]
    kept = _other_axes(region, stmt.axis)

    def element(step: Expr) -> Load:
        offset = length - 1 - step if stmt.reverse else step
        return Load(region.buffer, _indices(region, {**kept, stmt.axis: offset}), stmt.location)

    def add(k: Expr) -> Block:
        here = element(k + 1)
        return _nest(region, kept, Store(region.buffer, here.indices, element(k) + here, location=stmt.location))

    return (_loop("k", length - 1, add),)


def _other_axes(region: Region, folded: int) -> dict[int, Var]:
    return {axis: Var("i") for axis in region.axes if axis != folded}


def _indices(region: Region, offsets: dict[int, Expr]) -> tuple[Expr, ...]:
    return tuple(start + offsets.get(axis, 0) for axis, start in enumerate(region.starts))


def _loop(name: str, count: int, body: Callable[[Expr], Sequence[Stmt]]) -> For:
    var = Var(name)
    return For(var, as_expr(0), as_expr(count), tuple(body(var)))


def _nest(region: Region, offsets: dict[int, Var], *body: Stmt) -> Block:
    for axis, var in reversed(offsets.items()):
        body = (For(var, as_expr(0), as_expr(region.extents[axis]), body),)
    return body
