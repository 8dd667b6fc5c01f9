"""Stores of 4-bit elements, which share their bytes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.ir.dtypes import int32, uint8
from tile_dsl.ir.expr import Expr, Load, Var, cast, known_int
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.reductions import updated
from tile_dsl.ir.simplify import simplify
from tile_dsl.ir.stmt import Allocate, Atomic, Block, For, Launch, Let, Parallel, Stmt, Store
from tile_dsl.ir.visit import contains, inner_variables, leaves_loop, transform, variables, walk
from tile_dsl.transforms.rename import renamed


@dataclass(frozen=True, eq=False)
class NibbleStore(Store):
    """The last index counts elements, and `value` is an int32 code. It lasts only until its launch is traced."""


def resolve_nibbles(launch: Launch) -> Launch:
    """A loop along the elements stores a byte for each two iterations. Any other store changes half of its byte."""
    ranges = Ranges()
    ranges.bind_all([launch])
    paired = transform(launch.body, lambda stmt: _paired(stmt, ranges) if isinstance(stmt, Parallel | For) else stmt)
    return replace(launch, body=transform(paired, _alone))


def _paired(loop: Parallel | For, ranges: Ranges) -> Stmt:
    var, extent = (loop.vars[-1], loop.extents[-1]) if isinstance(loop, Parallel) else (loop.var, loop.stop)
    stores = [stmt for stmt in loop.body if isinstance(stmt, NibbleStore)]
    is_plain = isinstance(loop, Parallel) or (loop.step == 1 and known_int(loop.start) == 0)
    if not (stores and is_plain and ranges.is_multiple(extent, 2)):
        return loop
    inner, changed = inner_variables(loop.body), effects(loop.body).changed
    steady = {
        stmt.var
        for stmt in loop.body
        if isinstance(stmt, Let) and variables(stmt.value).isdisjoint({var, *inner})
        if own_effects(stmt).reads.isdisjoint(changed)
    }

    def runs_along(store: NibbleStore) -> bool:
        rest = (Linear.of(store.indices[-1]) - Linear.of(var)).expr(store.indices[-1].dtype)
        is_only_use = [stmt for stmt in walk(loop.body) if store.buffer in own_effects(stmt).touched] == [store]
        is_fixed = variables(rest, *store.indices[:-1]).isdisjoint({var, *inner} - steady)
        return is_only_use and is_fixed and ranges.is_multiple(rest, 2) and store.buffer not in own_effects(store).reads

    if contains(loop.body, Allocate) or leaves_loop(loop.body) or not all(map(runs_along, stores)):
        return loop
    pair = ranges.bind(Var(var.name, var.dtype), 0, extent // 2 - 1)
    even, odd = (renamed(loop.body, ranges, {var: pair * 2 + half}) for half in range(2))
    lows = {store.buffer: Var("low") for store in stores}

    def joined(high: NibbleStore) -> Store:
        *outer, last = high.indices
        byte = cast(lows[high.buffer] + high.value * 16, uint8)
        return Store(high.buffer, (*outer, simplify(last // 2, ranges)), byte, location=high.location)

    body: Block = (
        *(Let(lows[s.buffer], s.value, location=s.location) if isinstance(s, NibbleStore) else s for s in even),
        *(joined(s) if isinstance(s, NibbleStore) else s for s in odd),
    )
    if isinstance(loop, For):
        return replace(loop, var=pair, stop=extent // 2, body=body, vector=False)
    return replace(loop, vars=(*loop.vars[:-1], pair), extents=(*loop.extents[:-1], extent // 2), body=body)


def _alone(stmt: Stmt) -> Stmt:
    if not isinstance(stmt, NibbleStore):
        return stmt
    *outer, last = stmt.indices
    place: tuple[Expr, ...] = (*outer, last // 2)
    term = cast(stmt.value + cast(last % 2, int32) * 16, uint8)
    if stmt.buffer.scope == "local":
        byte = updated("set_nibble", Load(stmt.buffer, place, stmt.location), term)
        return Store(stmt.buffer, place, byte, location=stmt.location)
    return Atomic("set_nibble", stmt.buffer, place, term, location=stmt.location)
