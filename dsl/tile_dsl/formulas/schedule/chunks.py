"""Cuts large scratch into chunks along one axis. Each is made, and used up, before the next takes its place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import compare, load
from tile_dsl.formulas.graph.formula import Store, storing
from tile_dsl.formulas.graph.nodes import (
    ZERO,
    Index,
    Load,
    Node,
    Reduce,
    Tensor,
    elementwise,
    fresh_names,
    loads_in,
    new_index,
    new_tensor,
    walk,
)
from tile_dsl.formulas.graph.reductions import reduction
from tile_dsl.formulas.graph.rewriting import replacing, substituting
from tile_dsl.formulas.graph.sizes import Sizes
from tile_dsl.formulas.schedule.layouts import outer_reductions
from tile_dsl.formulas.schedule.scratch import Scratch

_CHUNK = 2**28  # elements of 16 bits
_COUNTS = (1, 2, 3, 4, 5, 6, 8, 12, 16)  # each is another program, and each chunk has launches of its own to compile
_STEP = 256  # of which a chunk's length is a multiple


class _Cut(NamedTuple):
    """`owners` have the index among their own, as the makers do. `sums` add over it, each into new scratch."""

    makers: list[Store]
    along: Index
    owners: list[Store]
    sums: dict[Node, Store]

    @property
    def axes(self) -> dict[Tensor, int]:
        return {maker.target: maker.subscripts.index(self.along) for maker in self.makers}

    def places(self, roots: Sequence[Node]) -> set[Node]:
        """The subscripts along the cut, of what `roots` read from the scratch."""
        axes = self.axes
        return {each.subscripts[axes[each.tensor]] for each in loads_in(roots) if each.tensor in axes}


def _count(elements: int) -> int:
    return next((count for count in _COUNTS if elements <= count * _CHUNK), _COUNTS[-1])


def in_chunks(stores: list[Store], scratch: Scratch, sizes: Sizes) -> list[Store] | None:
    """None if no scratch is large, or can be cut. Values with the same indices share work, and are cut together."""
    targets = {made.store.target for made in scratch.made.values()}
    whole = [store for store in stores if store.target in targets and store.covers and store.indices[1:]]
    for first in whole:
        if sizes.holds(compare("<=", elements := integers.times(*first.target.shape), _CHUNK)):
            continue
        makers, longest = [store for store in whole if set(store.indices) == set(first.indices)], first.indices[0]
        for index in first.indices:
            longest = longest if sizes.holds(compare("<=", index.stop, longest.stop)) else index
        for index in dict.fromkeys((longest, *first.indices)):
            cut = _Cut(makers, index, [], {})
            if index.stop.op == "const" or not all(_joins(cut, s, scratch) for s in stores if s not in makers):
                continue
            totals = (integers.times(2, *total.target.shape) for total in cut.sums.values())
            count = sizes.ask(_count, integers.plus(elements, *totals))
            if sizes.holds(compare("<=", count * _STEP, index.stop)) and (result := _with_cut(stores, cut, count)):
                scratch.made = {key: each for key, each in scratch.made.items() if each.store.target not in cut.axes}
                return result
    return None


def _joins(cut: _Cut, store: Store, scratch: Scratch) -> bool:
    """Whether it can be worked out a chunk at a time, if it reads the scratch at all."""

    def runs_along(roots: Sequence[Node], indices: Sequence[Node]) -> bool:
        """The indices must be fresh, since a reduction inside may have the canonical ones."""
        ragged = {parent for node in walk(roots) if isinstance(node, Index) for parent in node.parents}
        alike = {each for each in indices if isinstance(each, Index) and each.args == cut.along.args}
        return len(places := cut.places(roots)) == 1 and places <= alike - ragged

    if runs_along((fresh := store.fresh()).roots, fresh.subscripts):
        cut.owners.append(store)
        return True
    for node in (node for node in outer_reductions([store]) if cut.places([node]) and node not in cut.sums):
        indices, condition, body = node.opened_with(fresh_names(node.bound))
        if node.op != "sum" or not node.dtype.is_float or not runs_along([condition, body, *indices], indices):
            return False
        if (total := storing(node, scratch.name("Sums"), scratch.real)) is None:
            return False
        cut.sums[node] = replace(total, location=store.location)
    return not any(isinstance(node, Load) and node.tensor in cut.axes for node in elementwise(store.roots))


def _with_cut(stores: list[Store], cut: _Cut, count: int) -> list[Store] | None:
    """None unless all that the chunks need is there before anything needs them."""
    moved, totals = [*cut.makers, *cut.owners], list(cut.sums.values())
    needed = {tensor for store in (*moved, *totals) for tensor in (store.previous, *store.reads)} - cut.axes.keys()
    made = {store.target for store in moved}
    start = max((at + 1 for at, store in enumerate(stores) if store.target in needed), default=0)
    before, after = ([store for store in part if store not in moved] for part in (stores[:start], stores[start:]))
    is_early = any(made & {store.previous, *store.reads} for store in before)
    if is_early or needed & made or any(cut.places(maker.roots) for maker in cut.makers):
        return None
    summed = replacing({node: load(each.target, each.subscripts) for node, each in cut.sums.items()}.get)
    chunks = (store.canonical() for number in range(count) for store in _chunk(cut, number, count))
    return [*before, *chunks, *(store.rewritten(summed) for store in after)]


def _chunk(cut: _Cut, number: int, count: int) -> Iterator[Store]:
    length = integers.times(integers.ceildiv(cut.along.stop, count * _STEP), _STEP)
    start = integers.times(length, number)
    own = new_index(ZERO, integers.extreme("least", length, integers.minus(cut.along.stop, start)))
    whole = new_index(ZERO, length)  # needs no mask, where what lies past the end is dropped or never read
    buffers = {
        tensor: new_tensor(
            tensor.name, (*tensor.shape[:axis], length, *tensor.shape[axis + 1 :]), tensor.dtype, "empty"
        )
        for tensor, axis in cut.axes.items()
    }

    def local(tensor: Tensor, subscripts: Sequence[Node], own: Index) -> tuple[Node, ...]:
        return tuple(own if at == cut.axes[tensor] else each for at, each in enumerate(subscripts))

    def from_buffer(own: Index, node: Node) -> Node:
        if isinstance(node, Load) and node.tensor in buffers:
            return load(buffers[node.tensor].following(number + 1), local(node.tensor, node.subscripts, own))
        return node

    def within(index: Node, own: Index, node: Node) -> Node:
        moved = substituting({index: integers.plus(start, own)})(node)
        return replacing(lambda _: None, partial(from_buffer, own))(moved)

    def restricted(store: Store, index: Node, own: Index) -> Store:
        rest = replace(store, indices=()).rewritten(partial(within, index, own))
        return replace(rest, indices=tuple(own if each is index else each for each in store.indices))

    def in_turn(store: Store) -> Store:
        """States count up to the one that later stores read."""
        states = [store.previous, *(store.target.following(at - 2**20) for at in range(count - 1)), store.target]
        return replace(store, previous=states[number], target=states[number + 1])

    for maker in map(Store.fresh, cut.makers):
        part, buffer = restricted(maker, maker.subscripts[cut.axes[maker.target]], whole), buffers[maker.target]
        previous, subscripts = (
            buffer.following(number) if number else buffer,
            local(maker.target, part.subscripts, whole),
        )
        yield replace(part, previous=previous, target=buffer.following(number + 1), subscripts=subscripts)
    for owner in map(Store.fresh, cut.owners):
        (index,) = cut.places(owner.roots)
        is_dropped = owner.target.shape[owner.subscripts.index(index)] is cut.along.stop
        yield in_turn(restricted(owner, index, whole if is_dropped else own))
    for total in map(Store.fresh, cut.sums.values()):
        assert isinstance(total.value, Reduce)
        indices, condition, body = total.value.opened_with(fresh_names(total.value.bound))
        (index,) = cut.places([condition, body])
        summed = [own if each is index else each for each in indices]
        value = reduction("sum", summed, within(index, own, condition), within(index, own, body))
        yield in_turn(replace(total, value=value, kind="add" if number else "set"))
