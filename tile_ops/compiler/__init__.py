"""`torch.compile(model, backend="tile")`. torch finds it through the package's entry point."""

from __future__ import annotations

from typing import Any

from torch import fx

from tile_ops.compat.torch_internals import compile_with_inductor
from tile_ops.compiler.graphs import apply_rules
from tile_ops.compiler.rules import RULES, redirect_multi_head_attention

__all__ = ["backend"]


def backend(
    graph: fx.GraphModule, inputs: list[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    """Puts the shipped operators into one of Dynamo's graphs, and compiles that with Inductor."""
    rewrite(graph)
    return compile_with_inductor(graph, inputs, mode, options or {})


def rewrite(graph: fx.GraphModule) -> None:
    for module in graph.modules():  # a checkpointed region is a graph of its own
        if isinstance(module, fx.GraphModule):
            redirect_multi_head_attention(module.graph)
            apply_rules(module, RULES)
