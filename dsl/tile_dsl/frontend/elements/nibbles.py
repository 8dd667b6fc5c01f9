"""Stores of 4-bit elements, which share their bytes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.ir.dtypes import int32, uint8
from tile_dsl.ir.expr import Buffer, Expr, Load, Var, cast, known_int
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.reductions import updated
from tile_dsl.ir.simplify import simplify
from tile_dsl.ir.stmt import Allocate, Atomic, Block, For, Launch, Let, Parallel, Stmt, Store
from tile_dsl.ir.visit import (
    contains,
    expressions,
    inner_variables,
    leaves_loop,
    loads,
    rewrite_block,
    transform,
    variables,
    walk,
)
from tile_dsl.transforms.rename import renamed


@dataclass(frozen=True, eq=False)
class NibbleStore(Store):
    """The last index counts elements, and `value` is an int32 code. It lasts only until its launch is traced."""


@dataclass(frozen=True)
class NibbleResolver:
    """A loop along the elements stores a byte for each two iterations. Any other store changes half of its byte."""

    root: Callable[[Buffer], Buffer]  # whose memory a view names

    def __call__(self, launch: Launch) -> Launch:
        ranges = Ranges()
        ranges.bind_all([launch])
        paired = transform(launch.body, lambda stmt: _paired(stmt, ranges, self.root))
        return replace(launch, body=transform(paired, _alone))


def _may_wait(store: NibbleStore, body: Block, root: Callable[[Buffer], Buffer]) -> bool:
    """Whether it may be put off to the next iteration: nothing else uses its memory, but to read its old value."""
    *outer, last = store.indices
    own, memory, is_past = Load(store.buffer, (*outer, last // 2)), root(store.buffer), False
    for stmt in walk(body):
        if memory in map(root, own_effects(stmt).touched):
            reads = {load for load in loads(*expressions(stmt)) if root(load.buffer) is memory}
            if is_past or not (stmt is store or isinstance(stmt, Let)) or not reads <= {own}:
                return False
        is_past |= stmt is store
    return True


def _paired(loop: Stmt, ranges: Ranges, root: Callable[[Buffer], Buffer]) -> Stmt:
    if not isinstance(loop, Parallel | For):
        return loop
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
        is_fixed = variables(rest, *store.indices[:-1]).isdisjoint({var, *inner} - steady)
        return is_fixed and ranges.is_multiple(rest, 2) and _may_wait(store, loop.body, root)

    if contains(loop.body, Allocate) or leaves_loop(loop.body) or not all(map(runs_along, stores)):
        return loop

    def own_byte(node: Expr) -> Expr:
        """Spelt as the store's, so that the checks see one element."""
        if not (isinstance(node, Load) and any(node.buffer is store.buffer for store in stores)):
            return node
        return node.with_operands((*node.indices[:-1], simplify(node.indices[-1], ranges)))

    pair = ranges.bind(Var(var.name, var.dtype), 0, extent // 2 - 1)
    even, odd = (renamed(loop.body, ranges, {var: pair * 2 + half}) for half in range(2))
    even, odd = (rewrite_block(half, own_byte) for half in (even, odd))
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
