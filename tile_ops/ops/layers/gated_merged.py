"""Defines `merged_gated_linear`: `gated_linear` for one weight whose halves are the gate and the up projection."""

from __future__ import annotations

from typing import Any

import torch

from tile_dsl import custom_op
from tile_ops.ops.gemm.arguments import TORCH_ACTIVATIONS
from tile_ops.ops.gemm.operators import linear_op, matmul_op
from tile_ops.ops.layers import gate as gates
from tile_ops.ops.layers.launch import gated_gemm
from tile_ops.ops.layers.rows import as_rows, check_beside, check_input

Tensor = torch.Tensor

_PARAMETERS = (
    'Tensor x, Tensor weight, Tensor? bias=None, str activation="silu", bool gate_first=True,'
    " Tensor? lora_x=None, Tensor? lora_b=None"
)


def _reference(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, gate_first: bool, *adapter: Any) -> Any:
    gate, up = gates.halves(gates.adapted(linear_op(x, weight, bias), *adapter), -1, gate_first)
    return TORCH_ACTIVATIONS[activation](gate) * up


def _run(
    keep: bool, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, gate_first: bool, *adapter: Any
) -> tuple[Tensor, ...]:
    shape = _check(x, weight, bias, activation, gate_first, *adapter)
    parameters = *gates.halves(weight, 0, gate_first), *gates.halves(bias, 0, gate_first)
    adapters = gates.halved_adapter(adapter[0], adapter[1], gate_first)
    return gated_gemm(shape, (x, *parameters, activation, *adapters), keep)


@custom_op(
    name="merged_gated_linear",
    schema=f"({_PARAMETERS}) -> Tensor",
    reference=_reference,
    autocast=True,
    reserved=True,
    replay=True,
)
def merged_gated_linear_op(*given: Any) -> Tensor:
    return _run(False, *given)[0]


@custom_op(schema=f"({_PARAMETERS}) -> (Tensor, Tensor, Tensor)", reserved=True, replay=True)
def _merged_gated_linear_with_factors(*given: Any) -> tuple[Tensor, ...]:
    return _run(True, *given)


@merged_gated_linear_op.forward
def _forward(needs_grad: set[str], **arguments: Any) -> tuple[Tensor, dict[str, Tensor]]:
    result, gate, up = _merged_gated_linear_with_factors(*arguments.values())
    return result, {"gate": gate, "up": up}


@merged_gated_linear_op.backward
def _gradients(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: str,
    gate_first: bool,
    lora_x: Tensor | None,
    lora_b: Tensor | None,
    needs_grad: set[str],
) -> dict[str, Tensor]:
    """Each is one GEMM over both halves."""
    both = gates.merged_gradient(gradient, gate, up, activation, gate_first, *gates.NO_ADAPTERS)
    found = gates.adapter_gradients("", both, lora_x, lora_b, needs_grad)
    if "x" in needs_grad:
        found["x"] = matmul_op(both, weight)
    if "weight" in needs_grad:
        found["weight"] = matmul_op(as_rows(both).mT, as_rows(x))
    if "bias" in needs_grad:
        found["bias"] = as_rows(both).sum(0)
    return found


merged_gated_linear_op.fake(lambda x, *rest: x.new_empty(_check(x, *rest)))
_merged_gated_linear_with_factors.fake(lambda x, *rest: [x.new_empty(_check(x, *rest)) for _ in range(3)])


def _check(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, gate_first: bool, *adapter: Any
) -> tuple[int, ...]:
    """Gives the result's shape."""
    op = "merged_gated_linear"
    check_input(op, x)
    gates.check_activation(activation, op)
    *leading, features = x.shape
    outputs = weight.shape[0] if weight.dim() else 2
    check_beside(op, x, "weight", weight, (outputs, features), (x.dtype,))
    check_beside(op, x, "bias", bias, (outputs,), (x.dtype,))
    gates.check_adapter(op, x, outputs, "", *adapter)
    return *leading, gates.half_of(op, "weight", outputs)


merged_gated_linear = torch.ops.tile.merged_gated_linear
