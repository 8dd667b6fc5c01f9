"""Tells torch's `FlopCounterMode` what the operators multiply. As in torch, a mask saves nothing."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from tile_ops.compat.imports import after_import

_COUNTER = "torch.utils.flop_counter"

Shape = tuple[int, ...]


def _projections(x: Shape, *rest: Any, out_shape: Any) -> int:
    """Each result is as wide as its weight is high."""
    results = (out_shape,) if isinstance(out_shape, torch.Size) else out_shape
    return 2 * math.prod(x) * sum(shape[-1] for shape in results)


def _matmul(a: Shape, *rest: Any, out_shape: Shape) -> int:
    return 2 * math.prod(out_shape) * a[-1]


def _gated(x: Shape, *rest: Any, out_shape: Any) -> int:
    """Without any adapters."""
    return 4 * math.prod(x) * (out_shape if isinstance(out_shape, torch.Size) else out_shape[0])[-1]


def _sum_of_matmuls(*given: Shape, out_shape: Shape) -> int:
    return 2 * out_shape[-1] * sum(map(math.prod, given[: len(given) // 2]))


def _attention(query: Shape, key: Shape, value: Shape, *rest: Any, out_shape: Any) -> int:
    return 2 * math.prod(query[:3]) * key[2] * (query[3] + value[3])


def _attention_backward(*given: Shape, out_shape: Any) -> int:
    query, key, value = given[6:9]
    return 2 * math.prod(query[:3]) * key[2] * (3 * query[3] + 2 * value[3])


def _loss(x: Shape, weight: Shape, *rest: Any, out_shape: Any) -> int:
    return 2 * math.prod(x) * weight[0]


def _loss_with_gradients(x: Shape, weight: Shape, *rest: Any, out_shape: Any) -> int:
    needs_x, needs_weight, _ = rest[3]
    return _loss(x, weight, out_shape=None) * int(1 + needs_x + needs_weight)


def _grouped_outer(a: Shape, b: Shape, *rest: Any, out_shape: Any) -> int:
    return 2 * math.prod(a) * b[1]


def _experts(x: Shape, index: Shape, shares: Shape, up: Shape, down: Shape, *rest: Any, out_shape: Any) -> int:
    return 2 * math.prod(index) * (math.prod(up[1:]) + math.prod(down[1:]))


def _experts_backward(gradient: Shape, *given: Any, out_shape: Any) -> int:
    (_, index, _, up, down), (x, _, up_weight, down_weight, *_) = given[:5], given[11]
    return int(2 * math.prod(index) * (math.prod(up[1:]) * (x + up_weight) + math.prod(down[1:]) * (1 + down_weight)))


def _quantized_experts(x: Shape, index: Shape, *given: Any, out_shape: Any) -> int:
    """The dispatcher leaves out the last arguments that have their defaults, such as the gate."""
    up_rows, down_rows, is_gated = given[6], given[12], given[16:17] != ("none",)
    return int(2 * math.prod(index) * (up_rows * x[1] + down_rows * up_rows // (1 + is_gated)))


_FORMULAS: dict[Callable[..., int], str] = {
    _matmul: "matmul matmul_relu scaled_mm linear linear_add dequant_matmul _dequant_linear_add grouped_linear",
    _projections: "qkv_linear _dequant_qkv_linear",
    lambda x, *rest, out_shape: _matmul(x, out_shape=out_shape[0]): "_linear_with_preactivation _linear_add_norm "
    "_dequant_linear_add_norm _gate_gradients",
    _gated: "gated_linear merged_gated_linear dequant_gated_linear _gated_linear_with_factors "
    "_merged_gated_linear_with_factors",
    lambda x, gate_weight, *rest, out_shape: (
        2 * gate_weight[0] * (2 * math.prod(x) + math.prod(out_shape))
    ): "_gated_mlp",
    _sum_of_matmuls: "_sum_of_matmuls _gated_linear_input_gradient",
    _attention: "attention _attention_with_remainder attention_with_cache",
    _attention_backward: "_attention_backward",
    _loss: "linear_cross_entropy",
    _loss_with_gradients: "_linear_cross_entropy_in_chunks",
    _grouped_outer: "_grouped_outer",
    _experts: "mix_experts _experts_saving",
    _experts_backward: "_experts_backward",
    _quantized_experts: "dequant_experts",
}


def register_when_needed() -> None:
    after_import(_COUNTER, _register)


def _register() -> None:
    for formula, names in _FORMULAS.items():
        sys.modules[_COUNTER].register_flop_formula([getattr(torch.ops.tile, name) for name in names.split()])(formula)
