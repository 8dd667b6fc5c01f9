"""Defines `gated_linear`: activation(linear(x, gate_weight, gate_bias)) * linear(x, up_weight, up_bias)."""

from __future__ import annotations

from typing import Any

import torch

from tile_dsl import custom_op
from tile_ops.ops.gemm.arguments import ACTIVATIONS, TORCH_ACTIVATIONS
from tile_ops.ops.gemm.operators import linear_op, matmul_op
from tile_ops.ops.layers.launch import add_matmul, gated_gemm, gated_gradient
from tile_ops.ops.layers.rows import as_rows, check_beside, check_input, refuse

Tensor = torch.Tensor


def _reference(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, gate_bias: Tensor | None, up_bias: Tensor | None, activation: str
) -> Any:
    return TORCH_ACTIVATIONS[activation](linear_op(x, gate_weight, gate_bias)) * linear_op(x, up_weight, up_bias)


@custom_op(name="gated_linear", reference=_reference, autocast=True, reserved=True, replay=True)
def gated_linear_op(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str = "silu",
) -> Tensor:
    given = x, gate_weight, up_weight, gate_bias, up_bias, activation
    return gated_gemm(_check(*given), given, False)[0]


@gated_linear_op.forward
def _forward(needs_grad: set[str], **arguments: Any) -> tuple[Tensor, dict[str, Tensor]]:
    result, gate, up = _gated_linear_with_factors(*arguments.values())
    return result, {"gate": gate, "up": up}


@gated_linear_op.backward
def _gradients(
    gradient: Tensor,
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: str,
    needs_grad: set[str],
) -> list[Tensor | None]:
    factors = _gated_linear_backward(gradient, gate, up, activation)
    found = [_gated_linear_input_gradient(*factors, gate_weight, up_weight) if "x" in needs_grad else None]
    grad_gate, grad_up = map(as_rows, factors)
    for name, grad in (("gate_weight", grad_gate), ("up_weight", grad_up)):
        found.append(matmul_op(grad.mT, as_rows(x)) if name in needs_grad else None)
    for name, grad in (("gate_bias", grad_gate), ("up_bias", grad_up)):
        found.append(grad.sum(0) if name in needs_grad else None)
    return found


@custom_op(
    schema="(Tensor x, Tensor gate_weight, Tensor up_weight, Tensor? gate_bias, Tensor? up_bias, str activation)"
    " -> (Tensor, Tensor, Tensor)",
    reserved=True,
    replay=True,
)
def _gated_linear_with_factors(*given: Any) -> tuple[Tensor, ...]:
    return gated_gemm(_check(*given), given, True)


@custom_op(reserved=True, replay=True)
def _gated_linear_backward(gradient: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    grad_gate, grad_up = gated_gradient(gradient, gate, up, activation)
    return grad_gate, grad_up


@custom_op(reserved=True, replay=True)
def _gated_linear_input_gradient(grad_gate: Tensor, grad_up: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    total: Tensor = matmul_op(grad_gate, gate_weight)
    add_matmul(as_rows(total), as_rows(grad_up), up_weight)
    return total


gated_linear_op.fake(lambda x, *rest: x.new_empty(_check(x, *rest)))
_gated_linear_with_factors.fake(lambda x, *rest: [x.new_empty(_check(x, *rest)) for _ in range(3)])
_gated_linear_backward.fake(lambda _, gate, *rest: (gate.new_empty(gate.shape), gate.new_empty(gate.shape)))
_gated_linear_input_gradient.fake(lambda grad, _, weight, __: grad.new_empty(*grad.shape[:-1], weight.shape[1]))


def check_activation(activation: str) -> None:
    if activation not in ACTIVATIONS[1:]:
        remedy = f"use one of {', '.join(map(repr, ACTIVATIONS[1:]))}"
        raise refuse("gated_linear", f"`activation` is {activation!r}", remedy)


def _check(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, gate_bias: Tensor | None, up_bias: Tensor | None, activation: str
) -> tuple[int, ...]:
    """Gives the result's shape."""
    op, dtypes = "gated_linear", (x.dtype,)
    check_input(op, x)
    check_activation(activation)
    *leading, features = x.shape
    columns = gate_weight.shape[0] if gate_weight.dim() else 1
    check_beside(op, x, "gate_weight", gate_weight, (columns, features), dtypes)
    check_beside(op, x, "up_weight", up_weight, (columns, features), dtypes)
    check_beside(op, x, "gate_bias", gate_bias, (columns,), dtypes)
    check_beside(op, x, "up_bias", up_bias, (columns,), dtypes)
    return *leading, columns


gated_linear = torch.ops.tile.gated_linear
