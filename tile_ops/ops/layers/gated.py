"""Defines `gated_linear`: activation(linear(x, gate_weight, gate_bias)) * linear(x, up_weight, up_bias)."""

from __future__ import annotations

from typing import Any

import torch

from tile_dsl import custom_op
from tile_ops.ops.gemm.arguments import TORCH_ACTIVATIONS
from tile_ops.ops.gemm.operators import linear_op, matmul_op
from tile_ops.ops.layers.gate import ADAPTERS, adapted, adapter_gradients, check_activation, check_adapter
from tile_ops.ops.layers.launch import add_matmul, gated_gemm, gated_gradient
from tile_ops.ops.layers.rows import as_rows, check_beside, check_input

Tensor = torch.Tensor


def _reference(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    activation: str,
    *adapters: Any,
) -> Any:
    gate, up = linear_op(x, gate_weight, gate_bias), linear_op(x, up_weight, up_bias)
    return TORCH_ACTIVATIONS[activation](adapted(gate, *adapters[:2])) * adapted(up, *adapters[2:])


@custom_op(name="gated_linear", reference=_reference, autocast=True, reserved=True, replay=True)
def gated_linear_op(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str = "silu",
    gate_lora_x: Tensor | None = None,
    gate_lora_b: Tensor | None = None,
    up_lora_x: Tensor | None = None,
    up_lora_b: Tensor | None = None,
) -> Tensor:
    given = x, gate_weight, up_weight, gate_bias, up_bias, activation, gate_lora_x, gate_lora_b, up_lora_x, up_lora_b
    return gated_gemm(_check(*given), given, False)[0]


@gated_linear_op.forward
def _forward(needs_grad: set[str], **arguments: Any) -> tuple[Tensor, dict[str, Tensor]]:
    result, gate, up = gated_linear_with_factors(*arguments.values())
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
    gate_lora_x: Tensor | None,
    gate_lora_b: Tensor | None,
    up_lora_x: Tensor | None,
    up_lora_b: Tensor | None,
    needs_grad: set[str],
) -> dict[str, Tensor]:
    grad_gate, grad_up = _gated_linear_backward(gradient, gate, up, activation)
    found = adapter_gradients("gate_", grad_gate, gate_lora_x, gate_lora_b, needs_grad)
    found |= adapter_gradients("up_", grad_up, up_lora_x, up_lora_b, needs_grad)
    return found | projection_gradients(grad_gate, grad_up, x, gate_weight, up_weight, needs_grad)


def projection_gradients(
    grad_gate: Tensor, grad_up: Tensor, x: Tensor, gate_weight: Tensor, up_weight: Tensor, needs_grad: set[str]
) -> dict[str, Tensor]:
    found = {}
    if "x" in needs_grad:
        found["x"] = _gated_linear_input_gradient(grad_gate, grad_up, gate_weight, up_weight)
    for name, grad in (("gate", as_rows(grad_gate)), ("up", as_rows(grad_up))):
        if f"{name}_weight" in needs_grad:
            found[f"{name}_weight"] = matmul_op(grad.mT, as_rows(x))
        if f"{name}_bias" in needs_grad:
            found[f"{name}_bias"] = grad.sum(0)
    return found


@custom_op(
    name="_gated_linear_with_factors",
    schema="(Tensor x, Tensor gate_weight, Tensor up_weight, Tensor? gate_bias, Tensor? up_bias, str activation,"
    f" {ADAPTERS}) -> (Tensor, Tensor, Tensor)",
    reserved=True,
    replay=True,
)
def gated_linear_with_factors(*given: Any) -> tuple[Tensor, ...]:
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
gated_linear_with_factors.fake(lambda x, *rest: [x.new_empty(_check(x, *rest)) for _ in range(3)])
_gated_linear_backward.fake(lambda _, gate, *rest: (gate.new_empty(gate.shape), gate.new_empty(gate.shape)))
_gated_linear_input_gradient.fake(lambda grad, _, weight, __: grad.new_empty(*grad.shape[:-1], weight.shape[1]))


def _check(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    activation: str,
    *adapters: Any,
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
    check_adapter(op, x, columns, "gate_", *adapters[:2])
    check_adapter(op, x, columns, "up_", *adapters[2:])
    return *leading, columns


gated_linear = torch.ops.tile.gated_linear
