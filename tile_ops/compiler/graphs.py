"""Matching and replacing in Dynamo's graphs, whose nodes are calls as the user wrote them, in-place ones included."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from tile_ops.compat.torch_internals import FakeTensor, axes_by_stride
from tile_ops.models.patterns import Match, Mismatch, require
from tile_ops.nn.fallback import reason_to_fall_back

# Takes the last node of a pattern, and gives a function followed by its arguments.
Rule = Callable[[Match, fx.Node], tuple[Any, ...]]


def value(node: Any) -> torch.Tensor:
    """What Dynamo knows of a node's result, which must be a plain tensor that the shipped operators take."""
    tensor = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    if not isinstance(tensor, FakeTensor) or reason_to_fall_back(tensor, None):
        raise Mismatch
    return tensor


def is_number(item: Any) -> bool:
    """With dynamic shapes, a float is a node too."""
    number = item.meta.get("example_value") if isinstance(item, fx.Node) else item
    return isinstance(number, float | int | torch.SymFloat)


def apply_rules(module: fx.GraphModule, rules: Sequence[Rule]) -> None:
    """Goes backwards, so that a long pattern is met before the short ones inside it."""
    replaced: set[fx.Node] = set()
    for node in list(reversed(module.graph.nodes)):
        for rule in rules if node not in replaced else ():
            with suppress(Mismatch):
                function, *arguments = rule(match := Match(), node)
                require(all(value(taken) is not None for taken in match.nodes) and _is_closed(match.nodes, node))
                _replace(node, match.nodes, function, arguments)
                replaced.update(match.nodes)
                break
    module.recompile()


def _is_closed(nodes: list[fx.Node], last: fx.Node) -> bool:
    """Whether nothing sees the inner results, and nothing that could write or change a mode runs among them."""
    left, node = set(nodes), last
    while left and (node in left or node.op in ("placeholder", "get_attr") or node.target == "item"):
        left, node = left - {node}, node.prev
    return not left and all(set(node.users) <= set(nodes) for node in nodes if node is not last)


def _replace(last: fx.Node, nodes: list[fx.Node], function: Any, arguments: list[Any]) -> None:
    """The result keeps its order in memory, on which later views may rely."""
    if (order := axes_by_stride(value(last))) is None:
        raise Mismatch
    graph, is_permuted = last.graph, order != sorted(order)
    with graph.inserting_before(last):
        new = graph.call_function(function, tuple(arguments))
        new = graph.call_method("permute", (new, order)) if is_permuted else new
        new = graph.call_method("contiguous", (new,))
        new = graph.call_method("permute", (new, [*map(order.index, sorted(order))])) if is_permuted else new
    new.meta.update(last.meta)
    last.replace_all_uses_with(new)
    for node in sorted(set(nodes), reverse=True):
        graph.erase_node(node)
