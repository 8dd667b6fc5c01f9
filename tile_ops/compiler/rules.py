"""What the back end rewrites. Whatever no rule takes is left to Inductor."""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tile_ops.compiler.graphs import Form, Match, has_form, is_number, require, value
from tile_ops.nn.norm import DEFAULT_RMS_EPS, over_last_axes
from tile_ops.ops.attention import scaled_dot_product_attention
from tile_ops.ops.attention.arguments import LARGEST_HEAD
from tile_ops.ops.gemm.operators import linear
from tile_ops.ops.layers import gated_linear, layer_norm, rms_norm

Tensor = torch.Tensor
Replacement = tuple[Any, ...]

_LINEAR = Form((F.linear,), "input weight bias")
_ADDMM = Form((torch.addmm, "addmm"), "input mat1 mat2")
_RELU = Form((F.relu, torch.relu, torch.relu_, "relu", "relu_"), "input inplace")
_SILU = Form((F.silu,), "input inplace")
_GELU = Form((F.gelu,), "input approximate")
_ATTENTION = Form((F.scaled_dot_product_attention,), "query key value attn_mask dropout_p is_causal scale enable_gqa")
_LAYER_NORM = Form((F.layer_norm, torch.layer_norm), "input normalized_shape weight bias eps cudnn_enable")
_RMS_NORM = Form((F.rms_norm, torch.rms_norm), "input normalized_shape weight eps")
_MULTIPLY = Form((operator.mul, torch.mul, "mul"), "input other")
_ADD = Form((operator.add, torch.add, "add"), "input other")
_POWER = Form((operator.pow, torch.pow, "pow"), "input exponent")
_MEAN = Form((torch.mean, "mean"), "input dim keepdim")
_RSQRT = Form((torch.rsqrt, "rsqrt"), "input")
_CAST = Form(("to", "float", "type_as"), "input dtype")


def _same_shape(first: Any, second: Any) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(left == right) for left, right in pairs)


def _take_linear(match: Match, node: Any) -> list[Any]:
    x, weight, bias = match.take(node, _LINEAR)
    require(value(x).dim() > 0 and value(weight).dim() == 2)
    require(bias is None or _same_shape(value(bias).shape, value(weight).shape[:1]))
    return [x, weight, bias]


def _take_activation(match: Match, node: Any) -> tuple[Any, str]:
    if has_form(node, _GELU):
        x, approximate = match.take(node, _GELU)
        return x, "gelu_tanh" if approximate == "tanh" else "gelu"
    form, name = (_RELU, "relu") if has_form(node, _RELU) else (_SILU, "silu")
    return match.take(node, form)[0], name


def _plain_linear(match: Match, node: fx.Node) -> Replacement:
    return linear.default, *_take_linear(match, node)


def _activated_linear(match: Match, node: fx.Node) -> Replacement:
    product, activation = _take_activation(match, node)
    return linear.default, *_take_linear(match, product), activation


def _gated_linear(match: Match, node: fx.Node) -> Replacement:
    activated, up = sorted(match.take(node, _MULTIPLY), key=lambda factor: has_form(factor, _LINEAR))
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
    weight, normal = sorted(match.take(node, _MULTIPLY), key=lambda factor: value(factor).dim())
    normal = match.take(normal, _CAST)[0] if has_form(normal, _CAST) else normal
    wide, scale = sorted(match.take(normal, _MULTIPLY), key=lambda factor: has_form(factor, _RSQRT))
    mean, eps = match.take(match.take(scale, _RSQRT)[0], _ADD)
    squares, axis, keeps_axis = match.take(mean, _MEAN)
    base, exponent = match.take(squares, _POWER)
    require(base is wide and exponent == 2 and axis == -1 and keeps_axis is True and is_number(eps))
    x = wide
    if has_form(wide, _CAST) and value(wide).dtype == torch.float32:
        x = match.take(wide, _CAST)[0]
    require(_same_shape(value(weight).shape, value(x).shape[-1:]))
    # No cast may round more coarsely than the result does, or move a tensor.
    require(all(value(item).dtype in (value(node).dtype, torch.float32) for item in (x, *match.nodes)))
    require(value(x).dtype == value(node).dtype and value(x).device == value(weight).device)
    return _rms_norm_without_autocast, x, weight, eps


def _rms_norm_without_autocast(x: Tensor, weight: Tensor, eps: float) -> Any:
    return rms_norm(x, weight, eps).to(x.dtype)


RULES = (
    _gated_linear,
    _activated_linear,
    _plain_linear,
    _transposed_linear,
    _attention,
    _layer_norm,
    _rms_norm,
    _written_rms_norm,
)
