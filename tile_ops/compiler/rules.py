"""What the back end rewrites. Whatever no rule takes is left to Inductor."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tile_ops.compat.functions import multi_head_attention_with
from tile_ops.compat.torch_internals import reason_to_call_sdpa
from tile_ops.compiler.graphs import is_number, value
from tile_ops.models.patterns import ACTIVATIONS, MULTIPLY, Form, Match, Mismatch, has_form, require
from tile_ops.nn.norm import DEFAULT_RMS_EPS, over_last_axes
from tile_ops.ops.attention import scaled_dot_product_attention
from tile_ops.ops.attention.arguments import LARGEST_HEAD
from tile_ops.ops.gemm.operators import linear
from tile_ops.ops.layers import gated_linear, layer_norm, rms_norm

Replacement = tuple[Any, ...]

_LINEAR = Form((F.linear,), "input weight bias")
_ADDMM = Form((torch.addmm, "addmm"), "input mat1 mat2")
_ATTENTION = Form((F.scaled_dot_product_attention,), "query key value attn_mask dropout_p is_causal scale enable_gqa")
_LAYER_NORM = Form((F.layer_norm, torch.layer_norm), "input normalized_shape weight bias eps cudnn_enable")
_RMS_NORM = Form((F.rms_norm, torch.rms_norm), "input normalized_shape weight eps")
_our_multi_head = multi_head_attention_with(linear=linear, scaled_dot_product_attention=scaled_dot_product_attention)


def _same_shape(first: Any, second: Any) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(left == right) for left, right in pairs)


def _take_linear(match: Match, node: Any) -> list[Any]:
    x, weight, bias = match.take(node, _LINEAR)
    require(value(x).dim() > 0 and value(weight).dim() == 2)
    require(bias is None or _same_shape(value(bias).shape, value(weight).shape[:1]))
    return [x, weight, bias]


def _take_activation(match: Match, node: Any) -> tuple[Any, str]:
    name = next((name for name, form in ACTIVATIONS.items() if has_form(node, form)), "relu")
    x, option = match.take(node, ACTIVATIONS[name])
    return x, "gelu_tanh" if option == "tanh" else name


def _linear(match: Match, node: fx.Node) -> Replacement:
    projected, activation = (node, "none") if has_form(node, _LINEAR) else _take_activation(match, node)
    return linear.default, *_take_linear(match, projected), activation


def _gated_linear(match: Match, node: fx.Node) -> Replacement:
    activated, up = sorted(match.take(node, MULTIPLY), key=lambda factor: has_form(factor, _LINEAR))
    gate, activation = _take_activation(match, activated)
    (x, gate_weight, gate_bias), (same, up_weight, up_bias) = _take_linear(match, gate), _take_linear(match, up)
    require(x is same and gate is not up and _same_shape(value(gate_weight).shape, value(up_weight).shape))
    return gated_linear.default, x, gate_weight, up_weight, gate_bias, up_bias, activation


def _transposed_linear(match: Match, node: fx.Node) -> Replacement:
    """As GPT-2's `Conv1D` writes it."""
    bias, x, weight = match.take(node, _ADDMM)
    require(value(x).dim() == 2 and _same_shape(value(bias).shape, value(weight).shape[1:]))
    return _linear_of_transpose, x, weight, bias


def _linear_of_transpose(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    return linear(x, weight.T, bias)


def _attention(match: Match, node: fx.Node) -> Replacement:
    *operands, mask, dropout, is_causal, scale, enable_gqa = match.take(node, _ATTENTION)
    require(all(value(item).shape[-1] > 0 and value(item).shape[-1] <= LARGEST_HEAD for item in operands))
    require(mask is None or type(mask.meta.get("example_value")) is type(value(node)))
    return scaled_dot_product_attention, *operands, mask, dropout or 0.0, is_causal or False, scale, enable_gqa or False


def _norm(op: Any, x: fx.Node, shape: Any, parameters: list[Any], eps: Any) -> Replacement:
    require(isinstance(shape, tuple | list) and is_number(eps))
    require(all(value(item).dim() > 0 for item in (x, *parameters) if item is not None))
    return (op, x, *parameters, eps) if len(shape) == 1 else (over_last_axes, op, x, shape, parameters, eps)


def _layer_norm(match: Match, node: fx.Node) -> Replacement:
    x, shape, weight, bias, eps, _ = match.take(node, _LAYER_NORM)
    return _norm(layer_norm.default, x, shape, [weight, bias], 1e-5 if eps is None else eps)


def _rms_norm(match: Match, node: fx.Node) -> Replacement:
    x, shape, weight, eps = match.take(node, _RMS_NORM)
    return _norm(rms_norm.default, x, shape, [weight], DEFAULT_RMS_EPS if eps is None else eps)


def _written_rms_norm(match: Match, node: fx.Node) -> Replacement:
    """`weight * (x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps))`, perhaps with casts to float32 and back."""
    weight, _, x, eps = match.take_rms_norm(node)
    x = match.take_cast(x) if value(x).dtype == torch.float32 else x
    require(is_number(eps) and _same_shape(value(weight).shape, value(x).shape[-1:]))
    # No cast may round more coarsely than the result does, or move a tensor.
    require(all(value(item).dtype in (value(node).dtype, torch.float32) for item in (x, *match.nodes)))
    require(value(x).dtype == value(node).dtype and value(x).device == value(weight).device)
    return _rms_norm_without_autocast, x, weight, eps


def _rms_norm_without_autocast(x: Tensor, weight: Tensor, eps: float) -> Any:
    return rms_norm(x, weight, eps).to(x.dtype)


def _multi_head_attention(*arguments: Any, **options: Any) -> Any:
    """FX would write the copy by its name, and so call torch's."""
    return _our_multi_head(*arguments, **options)


def redirect_multi_head_attention(graph: fx.Graph) -> None:
    """Dynamo records `nn.MultiheadAttention` as a single call of a Python function, where no rule can look."""
    for node in graph.find_nodes(op="call_function", target=F.multi_head_attention_forward):
        with suppress(Mismatch), graph.inserting_before(node):
            require(not reason_to_call_sdpa() and len(node.args) > 4 and isinstance(heads := node.args[4], int))
            require(value(node.args[0]).shape[-1] <= heads * LARGEST_HEAD)
            # A new node, since the graph keeps an index of its nodes by target.
            new = graph.call_function(_multi_head_attention, node.args, node.kwargs)
            node.replace_all_uses_with(new, propagate_meta=True)
            graph.erase_node(node)


RULES = _gated_linear, _linear, _transposed_linear, _attention, _layer_norm, _rms_norm, _written_rms_norm
