"""Reverse mode. Each node counts as a tensor over the indices that are free in it, and its adjoint is one too.

An adjoint passes to an operand summed over the indices that the operand lacks. So those of a matmul are matmuls.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from tile_dsl.formulas.derivatives.activity import active_nodes
from tile_dsl.formulas.derivatives.rules import slopes
from tile_dsl.formulas.graph.arithmetic import all_of, any_of, factors, function, load, multiply, product, where
from tile_dsl.formulas.graph.formula import Formula, Store, filling, live, unique
from tile_dsl.formulas.graph.nodes import (
    FALSE,
    Index,
    Load,
    Node,
    Reduce,
    Tensor,
    conjuncts,
    const,
    in_order,
    is_const,
    new_tensor,
    walk,
)
from tile_dsl.formulas.graph.reductions import is_populated, reduction, scaled
from tile_dsl.formulas.graph.rewriting import replacing, total
from tile_dsl.ir.dtypes import float32


class Adjoint(NamedTuple):
    """It is `value` where `guard` holds, and elsewhere nothing: not even 0 times an infinite slope."""

    guard: Node
    value: Node
    may_be_empty: bool = False  # a sum, whose conditions may leave no term

    def passed_on(self, test: Node, slope: Node) -> Adjoint:
        parts = list(factors(slope))
        late = [part for part in parts if self.may_be_empty and part.reads_memory and part.free <= self.value.free]
        rest = product(part for part in parts if part not in late) if late else slope
        return Adjoint(all_of(self.guard, test), multiply(scaled(self.value, late, False), rest), self.may_be_empty)

    def summed_over(self, indices: Collection[Index]) -> Adjoint:
        inner = [part for part in conjuncts(self.guard) if not part.free.isdisjoint(indices)]
        outer = all_of(*(part for part in conjuncts(self.guard) if part not in inner))
        summed, condition = in_order(indices, [self.value]), all_of(*inner)
        may_be_empty = self.may_be_empty or not is_populated(summed, condition)
        return Adjoint(outer, reduction("sum", summed, condition, self.value), may_be_empty)


def _joined(parts: list[Adjoint]) -> Adjoint:
    guard = any_of(*(part.guard for part in parts))
    owns = (all_of(*set(conjuncts(part.guard)) - set(conjuncts(guard))) for part in parts)
    value = total((where(own, part.value, 0.0) for own, part in zip(owns, parts, strict=True)), const(0.0))
    return Adjoint(guard, value, all(part.may_be_empty for part in parts))


def _sums_weights(node: Node) -> bool:
    return isinstance(node, Reduce) and node.op == "sum" and node.opened.body.op == "exp" and is_const(node.initial, 0)


def backward(formula: Formula, wanted: Collection[str], seeded: Collection[int], saved: Mapping[Node, Load]) -> Formula:
    """Gives the gradients of the `wanted` inputs, from those of the outputs at the positions `seeded`.

    Its parameters are the formula's, then the tensors of `saved`, then those gradients.
    """
    return _Sweep(formula, wanted, saved).run(seeded)


class _Sweep:
    def __init__(self, formula: Formula, wanted: Collection[str], saved: Mapping[Node, Load]) -> None:
        self.formula = replace(formula, stores=tuple(store.canonical() for store in formula.stores))
        self.wanted, self.saved = wanted, saved
        # A load would not show that it is no less than 0.
        self.known = replacing({n: function("abs", x) if _sums_weights(n) else x for n, x in saved.items()}.get)
        self.active = active_nodes(self.formula, wanted)
        self.taken = formula.tensor_names | {each.tensor.name for each in saved.values()}
        self.stores: list[Store] = []
        self.gradients: dict[Tensor, Tensor] = {}
        self.adjoints: dict[Node, list[Adjoint]] = defaultdict(list)

    def run(self, seeded: Collection[int]) -> Formula:
        formula = self.formula
        seeds = {formula.outputs[at]: self._like(formula.outputs[at], "input") for at in seeded}
        self.gradients |= seeds
        waiting: list[Store] = []  # their adjoints are pushed down together, so that they share what they can
        for store in reversed(formula.stores):
            if any(store.target in other.reads for other in waiting):
                self._push(waiting)
            if store.target in self.gradients and store.target in self.active:
                self._seed(store)
                waiting.append(store)
        self._push(waiting)
        outputs = tuple(self._own_gradient(tensor) for tensor in formula.inputs if tensor.name in self.wanted)
        parameters = *formula.parameters, *dict.fromkeys(each.tensor for each in self.saved.values()), *seeds.values()
        stores = live([*formula.stores, *self.stores], outputs)
        name, recipes = f"{formula.name}_backward", list(map(self._recipe, outputs))
        twins = tuple(map(recipes.index, recipes))
        return replace(formula, name=name, parameters=parameters, stores=stores, outputs=outputs, twins=twins)

    def _recipe(self, gradient: Tensor) -> object:
        """It is the same for gradients that the same steps make from zeros, as those of the terms of a sum."""
        steps = [(each.kind, each.roots) for each in self.stores if each.target.name == gradient.name]
        return (gradient.dtype, *steps) if steps else gradient.name

    def _like(self, tensor: Tensor, origin: str) -> Tensor:
        name = unique(f"grad_{tensor.name}", self.taken)
        self.taken.add(name)
        dtype = tensor.dtype if tensor.dtype.bits >= 16 or origin == "input" or tensor.origin == "input" else float32
        return new_tensor(name, tensor.shape, dtype, "input" if origin == "input" else "zeros")

    def _own_gradient(self, tensor: Tensor) -> Tensor:
        """One that may be written."""
        found = self.gradients.get(tensor)
        if found is None or found.origin == "input":
            self.gradients[tensor] = self._like(tensor, "zeros")
            if found is not None:
                self._write(tensor, filling(self.gradients[tensor], found))
        return self.gradients[tensor]

    def _write(self, tensor: Tensor, store: Store) -> None:
        self.stores.append(store)
        self.gradients[tensor] = store.target

    def _seed(self, store: Store) -> None:
        gradient = self.gradients[store.target]
        if store.value in self.active:
            seed = Adjoint(self.known(store.condition), load(gradient, store.subscripts))
            self.adjoints[store.value].append(seed.summed_over(set(store.indices) - store.value.free))
        if store.previous not in self.active or (store.kind == "set" and store.covers):
            return
        from_later_reads = self.gradients.get(store.previous)  # of values loaded before this store, and used after it
        self.gradients[store.previous] = gradient
        if store.kind == "set" and not store.is_apart:  # what it overwrote reached nothing
            own = self._own_gradient(store.previous)
            self._write(
                store.previous, replace(store, previous=own, target=own.following(), value=const(0.0), is_apart=False)
            )
        if from_later_reads is not None:
            own = self._own_gradient(store.previous)
            self._write(store.previous, replace(filling(own, from_later_reads, store.location), kind="add"))

    def _push(self, waiting: list[Store]) -> None:
        location = waiting[-1].location if waiting else None
        for node in reversed(list(walk([store.value for store in waiting], self.active.__contains__))):
            if node not in self.adjoints:
                continue
            adjoint = _joined(self.adjoints.pop(node))
            guard, value, _ = adjoint
            if isinstance(node, Load):
                own, subscripts = self._own_gradient(node.tensor), tuple(map(self.known, node.subscripts))
                indices = in_order(node.free, [node])
                added = Store(own, own.following(), indices, guard, subscripts, value, "add", location=location)
                self._write(node.tensor, added)
                continue
            own_indices = node.free.union(*(child.free for child in node.children))
            for operand, test, slope in slopes(node, self.known):
                if operand in self.active and all_of(guard, test) is not FALSE:
                    passed = adjoint.passed_on(test, slope)
                    self.adjoints[operand].append(passed.summed_over(own_indices - operand.free))
        waiting.clear()
