"""`nn.MultiheadAttention`, which Dynamo records as a single call of a Python function."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import torch.nn.functional as F
from torch import fx

from tile_ops.compiler.graphs import Mismatch, value
from tile_ops.nn.fallback import reason_to_call_sdpa
from tile_ops.ops.attention import scaled_dot_product_attention
from tile_ops.ops.attention.arguments import LARGEST_HEAD
from tile_ops.ops.gemm.operators import linear

# torch's own code, with our operators under the names by which it calls its own. torch itself is not changed.
_names: dict[str, Any] = {**vars(F), "linear": linear, "scaled_dot_product_attention": scaled_dot_product_attention}
for _name in ("multi_head_attention_forward", "_in_projection_packed", "_in_projection"):
    _names[_name] = FunctionType(_names[_name].__code__, _names, argdefs=_names[_name].__defaults__)


def _multi_head_attention(*arguments: Any, **options: Any) -> Any:
    return _names["multi_head_attention_forward"](*arguments, **options)


def redirect_multi_head_attention(graph: fx.Graph) -> None:
    if reason_to_call_sdpa():
        return
    for node in graph.find_nodes(op="call_function", target=F.multi_head_attention_forward):
        if len(node.args) > 4 and isinstance(heads := node.args[4], int):
            try:
                features = value(node.args[0]).shape[-1]
            except Mismatch:
                continue
            if features <= heads * LARGEST_HEAD:
                # A new node, since the graph keeps an index of its nodes by target.
                with graph.inserting_before(node):
                    new = graph.call_function(_multi_head_attention, node.args, node.kwargs)
                node.replace_all_uses_with(new, propagate_meta=True)
                graph.erase_node(node)
