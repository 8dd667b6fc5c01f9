"""Defines `dequant_experts`: `mix_experts`, for weights that stay quantised."""

from __future__ import annotations

from typing import Any

import torch

from tile_dsl import custom_op
from tile_ops.kernels.experts.gates import Gate
from tile_ops.ops.experts import launch
from tile_ops.ops.experts.launch import Stack, padded_rows
from tile_ops.ops.experts.mixture import GATE_SCHEMA, check_choices, check_gate, mix_experts_op
from tile_ops.ops.layers.rows import DTYPES, check_beside, refuse
from tile_ops.ops.quant.matmul import dense_weight
from tile_ops.quant.tiles import Tiles, parse_layout

Tensor = torch.Tensor

_STACK = "Tensor {0}_codes, Tensor {0}_scales, Tensor? {0}_zeros, Tensor? {0}_shifts, str {0}_layout, int {0}_rows"
_PARAMETERS = (
    f"Tensor x, Tensor index, Tensor shares, {_STACK.format('up')}, {_STACK.format('down')}, Tensor? up_bias=None, "
    f"Tensor? down_bias=None, {GATE_SCHEMA.replace('concatenated', 'interleaved')}"
)


def dense_stack(stack: Stack, dtype: torch.dtype) -> Tensor:
    weight: Tensor = dense_weight.default(
        stack.codes, stack.scales, stack.zeros, None, stack.shifts, stack.layout, dtype
    )
    return torch.unflatten(weight, 0, (-1, padded_rows(stack.rows)))[:, : stack.rows]


def _projections(given: tuple[Any, ...]) -> tuple[Any, ...]:
    return Stack(*given[3:9]), Stack(*given[9:15]), *given[15:17]


def _reference(*given: Any) -> Tensor:
    """It is also the backward pass, so a dense copy of one layer exists for that moment."""
    (x, index, shares), (up, down, *biases) = given[:3], _projections(given)
    overflows = x.dtype == torch.float16 and (up.shifts is not None or down.shifts is not None)
    dtype = torch.float32 if overflows else x.dtype
    weights = dense_stack(up, dtype), dense_stack(down, dtype)
    result: Tensor = mix_experts_op(x.to(dtype), index, shares, *weights, *biases, *given[17:])
    return result.to(x.dtype)


def _dequant_experts(*given: Any) -> Tensor:
    shape = _check(*given)
    if given[1].numel() == 0:
        zeros: Tensor = given[0].new_zeros(shape)
        return zeros
    return launch.mix(launch.dequantizing_gemm, given[:3], _projections(given), Gate(*given[17:]), False)[0]


dequant_experts_op = custom_op(
    _dequant_experts,
    name="dequant_experts",
    schema=f"({_PARAMETERS}) -> Tensor",
    reference=_reference,
    autocast={"x": True},
    reserved=True,
    replay=True,
)
dequant_experts_op.fake(lambda x, *rest: x.new_empty(_check(x, *rest)))


def _check(*given: Any) -> tuple[int, int]:
    op, x, gate, (up, down, up_bias, down_bias) = "dequant_experts", given[0], Gate(*given[17:]), _projections(given)
    check_gate(gate)
    check_choices(*given[:3])
    if gate.layout == "concatenated":
        raise refuse(op, "`gate` is 'concatenated'", "a QuantStack interleaves a gate's rows: pass 'interleaved'")
    for name, stack, bias in (("up", up, up_bias), ("down", down, down_bias)):
        layout = parse_layout(stack.layout)
        if stack.rows < 1 or layout.out_features % padded_rows(stack.rows):
            raise refuse(op, f"`{name}_rows` is {stack.rows}, which is not this stack's", "take it from a QuantStack")
        Tiles(stack.codes, stack.scales, stack.zeros, None, stack.shifts).check(layout, x.device)
        check_beside(op, x, f"{name}_bias", bias, stack.shape[:2], DTYPES)
    if up.shape != (down.shape[0], down.shape[2] * gate.parts, x.shape[1]):
        message = f"the weights have shapes {up.shape} and {down.shape}, and `x` has shape {tuple(x.shape)}"
        raise refuse(op, message, "pass both projections of one layer, and its input")
    return x.shape[0], down.rows


dequant_experts = torch.ops.tile.dequant_experts
