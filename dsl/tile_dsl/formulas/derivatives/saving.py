"""What a forward pass keeps for its backward pass: outputs, and reductions no larger than an output or an input."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from tile_dsl.formulas.derivatives.reverse import backward
from tile_dsl.formulas.graph.arithmetic import load
from tile_dsl.formulas.graph.formula import Formula, Store, filling, live, storing, unique
from tile_dsl.formulas.graph.groups import is_matmul_by_groups
from tile_dsl.formulas.graph.nodes import TRUE, ZERO, Load, Node, Reduce, Tensor, elementwise, new_tensor, walk
from tile_dsl.formulas.graph.reductions import is_matmul
from tile_dsl.formulas.graph.rewriting import started, substituting
from tile_dsl.ir.dtypes import bfloat16, float64


class Saving(NamedTuple):
    """`formula` has the saved reductions as further outputs. `positions` are those of all the outputs that are kept."""

    formula: Formula
    positions: tuple[int, ...]
    loads: dict[Node, Load]  # by which a backward pass gets each of those values, in the same order


def functional(formula: Formula) -> Formula:
    """With the new value of each written argument as a further output, which is how autograd sees it."""
    taken, stores, states = formula.tensor_names, list[Store](), dict[Node, Tensor]()
    for tensor in (tensor for tensor in formula.inputs if tensor.name in {each.name for each in formula.written}):
        stores.append(
            filling(new_tensor(unique(f"new_{tensor.name}", taken), tensor.shape, tensor.dtype, "empty"), tensor)
        )
        taken.add(stores[-1].target.name)
        state = stores[-1].target
        for store in (store for store in formula.stores if store.target.name == tensor.name):
            states[store.target] = state = state.following()
    copies = {store.value.args[0]: store.target for store in stores if isinstance(store.value, Load)}
    for store in formula.stores:
        previous = states.get(store.previous) or copies.get(store.previous, store.previous)
        moved = store.fresh().rewritten(substituting(states)) if states else store
        is_apart = store.is_apart and store.target not in states
        stores.append(
            replace(moved, previous=previous, target=states.get(store.target, store.target), is_apart=is_apart)
        )
    outputs = *formula.outputs, *(states[tensor] for tensor in formula.written)
    return replace(formula, stores=live(stores, outputs), outputs=outputs, written=())


def saving(formula: Formula, wanted: Collection[str], seeded: Collection[int]) -> Saving:
    stores, taken = [store.canonical() for store in formula.stores], formula.tensor_names
    candidates: dict[Node, Store] = {}
    for store in stores:
        if _spares_a_reduction(store, stores, formula):
            candidates.setdefault(store.value, store)
        nodes = list(walk(store.roots))
        bounds = [set(store.indices)] if store.kind == "set" else []
        rows = [node.free for node in nodes if isinstance(node, Load)]
        for node in (node for node in nodes if isinstance(started(node), Reduce) and node not in candidates):
            dtype = float64 if formula.is_wide and node.dtype.is_float else node.dtype
            if isinstance(node, Reduce) and _is_pre_activation(node, nodes, store, formula):
                dtype = bfloat16
            is_small = any(node.free < row for row in rows) and not is_matmul_by_groups(node)
            is_small |= any(node.free <= bound for bound in bounds)
            is_cheap = node.op == "sum" and node.height == 1 and {i.args[1] for i in node.args[3:]} <= formula.windows
            if is_small and not is_cheap and (kept := storing(node, unique(f"saved_{node.op}", taken), dtype)):
                taken.add(kept.target.name)
                candidates[node] = replace(kept, location=store.location)

    def loading(store: Store) -> Load:
        name = store.target.name if store not in stores else unique(f"saved_{store.target.name}", taken)
        found = load(new_tensor(name, store.target.shape, store.target.dtype, "input"), store.subscripts)
        assert isinstance(found, Load)
        return found

    loads = {node: loading(store) for node, store in candidates.items() if ZERO not in store.target.shape}
    used = backward(formula, wanted, seeded, loads).reads
    loads = {node: each for node, each in loads.items() if each.tensor in used}
    added = [candidates[node] for node in loads if candidates[node] not in stores]
    outputs = *formula.outputs, *(store.target for store in added)
    positions = tuple(outputs.index(candidates[node].target) for node in loads)
    return Saving(replace(formula, stores=(*stores, *added), outputs=outputs), positions, loads)


def _is_pre_activation(node: Reduce, nodes: list[Node], store: Store, formula: Formula) -> bool:
    """A matmul for each bfloat16 element, which no other reduction reads. It is kept as torch keeps it."""
    is_narrow = {tensor.dtype for tensor in (*formula.data, store.target)} == {bfloat16} and not formula.is_wide
    is_alone = all(other.height == 1 for other in nodes if isinstance(other, Reduce))
    return is_narrow and is_matmul(node) and is_alone and node.free == set(store.indices)


def _spares_a_reduction(store: Store, stores: list[Store], formula: Formula) -> bool:
    """Whether it alone makes an output, which the derivative can read in place of a reduction as large."""
    is_whole = store.target in formula.outputs and store.kind == "set" and store.condition is TRUE
    is_exact = store.target.dtype.is_float and store.target.dtype.bits >= (64 if formula.is_wide else 16)
    sums = [node for node in elementwise([store.value]) if isinstance(node, Reduce) and node.free == set(store.indices)]
    if store.target.dtype.is_narrow_float:  # its rounding must not reach what else was worked out from the value
        is_exact &= store.value not in walk(root for s in stores if s is not store for root in s.roots)
    return is_whole and is_exact and bool(sums) and all(s in store.indices for s in store.subscripts)
