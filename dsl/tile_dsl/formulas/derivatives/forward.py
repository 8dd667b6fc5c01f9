"""Forward mode: beside each store goes one of its tangent."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tile_dsl.formulas.derivatives.activity import active_nodes
from tile_dsl.formulas.derivatives.rules import slopes
from tile_dsl.formulas.graph.arithmetic import load, multiply
from tile_dsl.formulas.graph.formula import Formula, Store, filling, live, unique
from tile_dsl.formulas.graph.nodes import Load, Node, Reduce, Tensor, const, new_tensor, walk
from tile_dsl.formulas.graph.reductions import reduction
from tile_dsl.formulas.graph.rewriting import total


def tangent(formula: Formula, moving: Collection[str]) -> Formula:
    """Gives the tangents of the float outputs. Its parameters are the formula's, then the tangents of `moving`."""
    formula = replace(formula, stores=tuple(store.canonical() for store in formula.stores))
    active, taken = active_nodes(formula, moving), formula.tensor_names

    def like(tensor: Tensor, is_given: bool = False) -> Tensor:
        name = unique(f"tangent_{tensor.name}", taken)
        taken.add(name)
        return new_tensor(name, tensor.shape, tensor.dtype, "input" if is_given else "zeros")

    given = {tensor: like(tensor, True) for tensor in formula.inputs if tensor.name in moving}
    tensors, stores = dict(given), list[Store]()
    for store in formula.stores:
        stores.append(store)
        if store.target not in active:
            continue
        values: dict[Node, Node] = {}
        for node in filter(active.__contains__, walk([store.value], active.__contains__)):
            if isinstance(node, Load):
                values[node] = load(tensors[node.tensor], node.subscripts)
                continue
            indices = node.opened.indices if isinstance(node, Reduce) else ()
            parts = [
                (test, multiply(values[arg], slope)) for arg, test, slope in slopes(node, lambda x: x) if arg in values
            ]
            values[node] = total((reduction("sum", indices, test, part) for test, part in parts), const(0.0))
        previous = tensors.get(store.previous) or like(store.previous)
        if previous.origin == "input":
            stores.append(filling(like(store.previous), previous))
            previous = stores[-1].target
        value = values.get(store.value, const(0.0))
        stores.append(replace(store, previous=previous, target=previous.following(), value=value, is_apart=False))
        tensors[store.target] = stores[-1].target
    outputs = tuple(tensors.get(output) or like(output) for output in formula.outputs if output.dtype.is_float)
    parameters = *formula.parameters, *given.values()
    return replace(
        formula, name=f"{formula.name}_tangent", parameters=parameters, stores=live(stores, outputs), outputs=outputs
    )
