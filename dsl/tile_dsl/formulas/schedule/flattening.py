"""Makes one index of two that only ever run together through a matmul's rows, as a batch and a length often do.

The tensors are then seen through views, whose tiles are boxes with no padding between the batch's entries.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import factors, load
from tile_dsl.formulas.graph.formula import Formula, Store
from tile_dsl.formulas.graph.nodes import (
    ZERO,
    Index,
    Load,
    Node,
    Reduce,
    Tensor,
    closed,
    fresh_names,
    loads_in,
    make,
    new_index,
    walk,
)
from tile_dsl.formulas.graph.reductions import is_matmul
from tile_dsl.formulas.graph.rewriting import Rewrite, replacing
from tile_dsl.formulas.schedule.scratch import Scratch

_Sizes = tuple[Node, Node]


class _Apart(Exception):
    """Something uses one of the two indices without the other."""


def with_axes_flattened(
    formula: Formula, scratch: Scratch, strided: Collection[str]
) -> tuple[Formula, dict[str, Tensor]]:
    """With the tensor that each view's name stands for."""
    views: dict[str, Tensor] = {}
    tried: set[_Sizes] = set()
    while not formula.written and (sizes := next((each for each in _pairs(formula) if each not in tried), None)):
        tried.add(sizes)
        try:
            flattener = _Flattener(sizes, scratch, strided)
            stores = tuple(flattener.store(store.fresh()) for store in formula.stores)
        except _Apart:
            continue
        if flattener.names.keys().isdisjoint(each.name for s in stores for each in (s.target, *s.reads)):
            views |= {flattener.names[each.name]: views.pop(each.name, each) for each in flattener.tensors.values()}
            outputs = tuple(flattener.view(each) if each.name in flattener.names else each for each in formula.outputs)
            given = formula.given | {view for name, view in flattener.names.items() if name in formula.given}
            formula = replace(formula, stores=stores, outputs=outputs, given=given)
    return formula, views


def _pairs(formula: Formula) -> Iterator[_Sizes]:
    """Of neighbouring axes of an operand, which the other operand either lacks or is summed over."""
    for node in walk(root for store in formula.stores for root in store.canonical().roots):
        parts = list(factors(node.opened.body)) if isinstance(node, Reduce) and is_matmul(node) else []
        for part in (part for part in parts if isinstance(part, Load)):
            batch = node.uses.intersection(*(other.uses for other in parts))
            for pair in itertools.pairwise(part.subscripts):
                is_alike = (pair[0] in node.uses) == (pair[1] in node.uses)
                if is_alike and all(isinstance(index, Index) and index not in batch for index in pair):
                    yield pair[0].args[1], pair[1].args[1]


class _Flattener:
    def __init__(self, sizes: _Sizes, scratch: Scratch, strided: Collection[str]) -> None:
        self.sizes, self.scratch, self.strided = sizes, scratch, strided
        self.names: dict[str, str] = {}
        self.tensors: dict[str, Tensor] = {}

    def _axis(self, tensor: Tensor) -> int | None:
        """The first of its two, if it has them once."""
        found = [at for at, pair in enumerate(itertools.pairwise(tensor.shape)) if pair == self.sizes]
        return found[0] if len(found) == 1 and tensor.name not in self.strided else None

    def view(self, tensor: Tensor) -> Tensor:
        axis = self._axis(tensor)
        assert axis is not None
        if tensor.name not in self.names:
            self.names[tensor.name], self.tensors[tensor.name] = self.scratch.name(f"flat_{tensor.name}"), tensor
        shape = *tensor.shape[:axis], integers.times(*self.sizes), *tensor.shape[axis + 2 :]
        return make(Tensor, "tensor", shape, tensor.dtype, tensor.label._replace(name=self.names[tensor.name]))

    def _pair_at(self, tensor: Tensor, subscripts: Sequence[Node]) -> tuple[Node, ...]:
        axis = self._axis(tensor)
        return () if axis is None else tuple(subscripts[axis : axis + 2])

    def _joined(self, tensor: Tensor, subscripts: Sequence[Node], index: Index) -> tuple[Node, ...]:
        axis = self._axis(tensor) or 0
        return *subscripts[:axis], index, *subscripts[axis + 2 :]

    def _binding(
        self, indices: Sequence[Index], places: Sequence[tuple[Node, ...]]
    ) -> tuple[tuple[Node, ...], Index, list[Index], Rewrite] | None:
        """If two of these are the pair: they, the index that takes their place, the new list, and the rewrite."""
        whole = {index for index in indices if index.start is ZERO and not index.block_size}
        found = (pair for pair in places if len(set(pair) & whole) == 2)
        if (pair := next((pair for pair in found if tuple(each.args[1] for each in pair) == self.sizes), None)) is None:
            return None
        flat = new_index(ZERO, integers.times(*self.sizes))

        def rule(node: Node) -> Node:
            if isinstance(node, Load) and self._pair_at(node.tensor, node.subscripts) == pair:
                return load(self.view(node.tensor), self._joined(node.tensor, node.subscripts, flat))
            return node

        rest = [flat if index is pair[0] else index for index in indices if index is not pair[1]]
        return pair, flat, rest, replacing(lambda _: None, rule)

    def _reduction(self, node: Node) -> Node:
        if not isinstance(node, Reduce):
            return node
        indices, condition, body = node.opened_with(fresh_names(node.bound))
        places = [self._pair_at(each.tensor, each.subscripts) for each in loads_in([body])]
        if (found := self._binding(indices, places)) is None:
            return node
        pair, _, rest, visit = found
        _require_gone(pair, [condition := visit(condition), body := visit(body), *rest])
        return closed(node.op, rest, condition, body, node.initial)

    def store(self, store: Store) -> Store:
        own = self._pair_at(store.target, store.subscripts)
        places = [own, *(self._pair_at(each.tensor, each.subscripts) for each in store.loads)]
        if found := self._binding(store.indices, places):
            pair, flat, rest, visit = found
            store = replace(replace(store, indices=()).rewritten(visit), indices=tuple(rest))
            if own == pair:
                subscripts = self._joined(store.target, store.subscripts, flat)
                store = replace(
                    store, previous=self.view(store.previous), target=self.view(store.target), subscripts=subscripts
                )
            _require_gone(pair, [*store.roots, *rest])
        return store.rewritten(replacing(lambda _: None, self._reduction))


def _require_gone(pair: Collection[Node], roots: Sequence[Node]) -> None:
    if any(not root.free.isdisjoint(pair) for root in roots):
        raise _Apart
