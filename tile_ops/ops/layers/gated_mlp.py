"""Defines a whole gated MLP for training, so that the gate's gradient can be the epilogue of the down projection's."""

from __future__ import annotations

from typing import Any

import torch

from tile_dsl import custom_op
from tile_ops.ops.gemm.operators import linear_gradients, linear_op, matmul_op
from tile_ops.ops.layers.gate import NO_ADAPTERS
from tile_ops.ops.layers.gated import gated_linear_op, gated_linear_with_factors, projection_gradients
from tile_ops.ops.layers.launch import gate_gradient_gemm, gated_gradient
from tile_ops.ops.layers.residual import linear_add_op

Tensor = torch.Tensor

_CAST = "x", "gate_weight", "up_weight", "gate_bias", "up_bias", "down_weight", "down_bias"
_SCHEMA = (
    "(Tensor x, Tensor gate_weight, Tensor up_weight, Tensor? gate_bias, Tensor? up_bias, str activation, "
    "Tensor down_weight, Tensor? down_bias, Tensor? residual) -> Tensor"
)


def _down(hidden: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Any:
    return linear_op(hidden, weight, bias) if residual is None else linear_add_op(hidden, weight, bias, residual)


def _apart(*given: Any) -> Any:
    return _down(gated_linear_op(*given[:6]), *given[6:])


gated_mlp_op = custom_op(
    _apart,
    name="_gated_mlp",
    schema=_SCHEMA,
    reference=_apart,
    autocast=dict.fromkeys(_CAST, True),
    reserved=True,
    replay=True,
)


@gated_mlp_op.fake
def _fake(*given: Any) -> Any:
    x, (weight, _, residual) = given[0], given[6:]
    return (x if residual is None else residual).new_empty((*x.shape[:-1], len(weight)))


@gated_mlp_op.forward
def _forward(needs_grad: set[str], **arguments: Any) -> tuple[Tensor, dict[str, Tensor | None]]:
    given = list(arguments.values())
    hidden, gate, up = gated_linear_with_factors(*given[:6], *NO_ADAPTERS)
    kept = hidden if "down_weight" in needs_grad else None
    return _down(hidden, *given[6:]), {"hidden": kept, "gate": gate, "up": up}


@gated_mlp_op.backward
def _gradients(
    gradient: Tensor,
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    activation: str,
    down_weight: Tensor,
    hidden: Tensor,
    gate: Tensor,
    up: Tensor,
    needs_grad: set[str],
) -> dict[str, Tensor | None]:
    given, needs = gradient.to(gate.dtype), {role for role in ("weight", "bias") if f"down_{role}" in needs_grad}
    _, grad_weight, grad_bias = linear_gradients(given, hidden, down_weight, "none", needs)
    grad_gate, grad_up = _gate_gradients(given, down_weight, gate, up, activation)
    found = projection_gradients(grad_gate, grad_up, x, gate_weight, up_weight, needs_grad)
    return {**found, "down_weight": grad_weight, "down_bias": grad_bias, "residual": gradient}


@custom_op(reserved=True, replay=True)
def _gate_gradients(
    gradient: Tensor, weight: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    fused = gate_gradient_gemm(gradient, weight, gate, up, activation)
    grad_gate, grad_up = fused or gated_gradient(matmul_op(gradient, weight), gate, up, activation)
    return grad_gate, grad_up


_gate_gradients.fake(lambda _, __, gate, *rest: (gate.new_empty(gate.shape), gate.new_empty(gate.shape)))
