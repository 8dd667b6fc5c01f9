"""Which values depend on the inputs that a derivative is taken with respect to."""

from __future__ import annotations

from collections.abc import Collection

from tile_dsl.formulas.graph.formula import Formula
from tile_dsl.formulas.graph.nodes import REAL, Load, Node, walk
from tile_dsl.formulas.graph.shifts import idle_extremes


def active_nodes(formula: Formula, wanted: Collection[str]) -> set[Node]:
    """Tensors too. The formula's stores are canonical."""
    active: set[Node] = {tensor for tensor in formula.inputs if tensor.name in wanted}
    idle = idle_extremes([root for store in formula.stores for root in store.roots])
    for store in formula.stores:
        for node in walk([store.value]):
            sources = [node.tensor] if isinstance(node, Load) else node.children
            if node.dtype is REAL and node not in idle and not active.isdisjoint(sources):
                active.add(node)
        is_inherited = store.previous in active and not (store.kind == "set" and store.covers)
        if store.target.dtype.is_float and (store.value in active or is_inherited):
            active.add(store.target)
    return active
