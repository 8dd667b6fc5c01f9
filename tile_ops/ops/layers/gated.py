"""Defines `gated_linear`: activation(linear(x, gate_weight, gate_bias)) * linear(x, up_weight, up_bias)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tile_ops.ops.gemm.arguments import ACTIVATIONS
from tile_ops.ops.gemm.gradients import TORCH_ACTIVATIONS
from tile_ops.ops.gemm.operators import linear, matmul
from tile_ops.ops.layers.definition import Gradients, Rule, define, define_private
from tile_ops.ops.layers.launch import add_matmul, gated_gemm, gated_gradient
from tile_ops.ops.layers.rows import as_rows, check_beside, check_input, refuse

Tensor = torch.Tensor

_TENSORS = "Tensor x, Tensor gate_weight, Tensor up_weight"


class _Gated(Rule):
    name = "gated_linear"
    schema = f'({_TENSORS}, Tensor? gate_bias=None, Tensor? up_bias=None, str activation="silu") -> Tensor'

    def fake(self, *given: Any) -> Any:
        return given[0].new_empty(_check(*given))

    def run(self, *given: Any) -> Any:
        return _multiply(given, keep=False)[0]

    def formula(self, *given: Any) -> Any:
        x, gate_weight, up_weight, gate_bias, up_bias, activation = given
        return TORCH_ACTIVATIONS[activation](linear(x, gate_weight, gate_bias)) * linear(x, up_weight, up_bias)

    def forward(self, needs: Sequence[bool], *given: Any) -> tuple[Any, Sequence[Any], Gradients]:
        result, *kept = _with_factors(*given)
        return result, given, kept

    def backward(self, needs: Sequence[bool], given: Sequence[Any], kept: Any, *gradients: Any) -> Gradients:
        x, *weights, _, _, activation = given
        factors = _backward(*gradients, *kept, activation)
        found = [_sum_of_products(*factors, *weights) if needs[0] else None]
        rows = [as_rows(factor) for factor in factors]
        found += [matmul(rows[side].mT, as_rows(x)) if needs[1 + side] else None for side in range(2)]
        return found + [rows[side].sum(0) if needs[3 + side] else None for side in range(2)]

    def autocast_dtype(self, device_type: str) -> torch.dtype | None:
        return torch.get_autocast_dtype(device_type)


def check_activation(activation: str) -> None:
    if activation not in ACTIVATIONS[1:]:
        remedy = f"use one of {', '.join(map(repr, ACTIVATIONS[1:]))}"
        raise refuse(_Gated.name, f"`activation` is {activation!r}", remedy)


def _check(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, gate_bias: Tensor | None, up_bias: Tensor | None, activation: str
) -> tuple[int, ...]:
    """Gives the result's shape."""
    op, dtypes = _Gated.name, (x.dtype,)
    check_input(op, x)
    check_activation(activation)
    *leading, features = x.shape
    columns = gate_weight.shape[0] if gate_weight.dim() else 1
    check_beside(op, x, "gate_weight", gate_weight, (columns, features), dtypes)
    check_beside(op, x, "up_weight", up_weight, (columns, features), dtypes)
    check_beside(op, x, "gate_bias", gate_bias, (columns,), dtypes)
    check_beside(op, x, "up_bias", up_bias, (columns,), dtypes)
    return *leading, columns


def _multiply(given: Sequence[Any], keep: bool) -> tuple[Tensor, ...]:
    return gated_gemm(_check(*given), given, keep)


def _run_sum_of_products(grad_gate: Tensor, grad_up: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    total: Tensor = matmul(grad_gate, gate_weight)
    add_matmul(as_rows(total), as_rows(grad_up), up_weight)
    return total


_with_factors = define_private(
    "_gated_linear_with_factors",
    f"({_TENSORS}, Tensor? gate_bias, Tensor? up_bias, str activation) -> (Tensor, Tensor, Tensor)",
    lambda *given: _multiply(given, keep=True),
    lambda *given: tuple(given[0].new_empty(_check(*given)) for _ in range(3)),
)
_backward = define_private(
    "_gated_linear_backward",
    "(Tensor gradient, Tensor gate, Tensor up, str activation) -> (Tensor, Tensor)",
    gated_gradient,
    lambda gradient, gate, up, activation: (gate.new_empty(gate.shape), gate.new_empty(gate.shape)),
)
_sum_of_products = define_private(
    "_gated_linear_input_gradient",
    "(Tensor grad_gate, Tensor grad_up, Tensor gate_weight, Tensor up_weight) -> Tensor",
    _run_sum_of_products,
    lambda grad_gate, grad_up, gate_weight, up_weight: grad_gate.new_empty(*grad_gate.shape[:-1], gate_weight.shape[1]),
)
gated_linear = define(_Gated())
