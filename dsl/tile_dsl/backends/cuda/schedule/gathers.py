"""Finds the parallel loops that fill a shared tile with rows of a tensor, so that they can be pipelined as copies."""

from __future__ import annotations

from dataclasses import dataclass, field

from tile_dsl.backends.cuda.memory.stacked import box_of, with_limits
from tile_dsl.ir.dtypes import int64
from tile_dsl.ir.expr import TRUE, Const, Expr, Load, Select, Var, as_expr, cast, select
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import Block, Copy, If, Parallel, Region, Stmt, Store
from tile_dsl.ir.visit import substitute, variables


@dataclass(frozen=True)
class Rows(Region):
    """Rows from anywhere in a tensor: `starts` give the first element of row number `row`."""

    row: Var = field(kw_only=True)

    @property
    def own_variables(self) -> tuple[Var, ...]:
        return (self.row,)

    def element(self, offsets: tuple[Expr, ...]) -> tuple[Expr, ...]:
        *outer, column = (substitute(start, {self.row: offsets[0]}) for start in self.starts)
        return *outer, column + offsets[1]


def as_gather(loop: Stmt, ranges: Ranges) -> Stmt:
    """A copy of `Rows` if `loop` is one, or else `loop`."""
    if not isinstance(loop, Parallel) or not (found := _filling(loop)):
        return loop
    (store, load, wanted), (row, column) = found, loop.vars
    tile, tensor = store.buffer, load.buffer
    first, *others, last = load.indices
    along = Linear.of(last)
    start = along.without(column).expr(last.dtype)
    if along.terms.get(column) != 1 or not ranges.is_exact(last) or column in variables(first, *others, start, wanted):
        return loop
    if wanted != TRUE:  # a row outside the tensor reads as zeros
        first = select(wanted, cast(first, int64), cast(as_expr(-1), int64))
    extents = tile.static_shape[0], *[1] * len(others), tile.static_shape[1]
    return Copy(Rows(tensor, (first, *others, start), extents, row=row), Region.whole(tile), location=store.location)


def as_box(loop: Stmt, ranges: Ranges) -> Copy | None:
    """If the rows are a box, which may be stacked, and masked at its ends."""
    if not isinstance(loop, Parallel) or not (found := _filling(loop)):
        return None
    store, load, wanted = found
    source = box_of(loop, load.buffer, load.indices, ranges)
    if source and wanted != TRUE:
        source = with_limits(source, load.indices, wanted, loop, ranges)
    return Copy(source, Region.whole(store.buffer), location=store.location) if source else None


def _filling(loop: Parallel) -> tuple[Store, Load, Expr] | None:
    """If it fills a whole shared matrix from a tensor."""
    if len(loop.vars) != 2 or not (found := _masked_load(loop.body)):
        return None
    store, load, _ = found
    tile, tensor = store.buffer, load.buffer
    if (tile.scope, tensor.scope, store.indices, tile.shape) != ("shared", "global", loop.vars, loop.extents):
        return None
    return found if len(load.indices) > 1 and min(tile.static_shape) > 1 else None


def _masked_load(body: Block) -> tuple[Store, Load, Expr] | None:
    """If all that `body` does is to store a load where a condition holds, and zero elsewhere."""
    match body:
        case (Store(value=Load() as load) as store,):
            return store, load, TRUE
        case (Store(value=Select(condition=wanted, if_true=Load() as load, if_false=zero)) as store,):
            pass
        case (
            If(condition=wanted, body=(Store(value=Load() as load) as store,), orelse=(Store(value=zero) as other,)),
        ):
            if (other.buffer, other.indices) != (store.buffer, store.indices):
                return None
        case _:
            return None
    return (store, load, wanted) if isinstance(zero, Const) and str(zero.value) in ("0", "0.0") else None
