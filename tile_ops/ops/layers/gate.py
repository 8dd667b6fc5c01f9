"""Defines `apply_gate`, for projections that are already made, and holds what all the gated operators share.

An adapter is two tensors: `lora_x`, which is the input times LoRA's A, and `lora_b`. It adds `lora_x @ lora_b.T`.
"""

from __future__ import annotations

from typing import Any

import torch

from tile_dsl import custom_op
from tile_ops.ops.gemm.arguments import ACTIVATIONS, TORCH_ACTIVATIONS
from tile_ops.ops.gemm.operators import linear_op, matmul_op
from tile_ops.ops.layers.launch import gate_projections
from tile_ops.ops.layers.rows import as_rows, check_beside, check_input, refuse

Tensor = torch.Tensor

ADAPTERS = "Tensor? gate_lora_x=None, Tensor? gate_lora_b=None, Tensor? up_lora_x=None, Tensor? up_lora_b=None"
NO_ADAPTERS = (None,) * 4


def halves(merged: Tensor | None, axis: int, gate_first: bool) -> tuple[Any, Any]:
    """Views of the gate's part and of the up projection's."""
    if merged is None:
        return None, None
    size = merged.shape[axis] // 2
    first, second = merged.narrow(axis, 0, size), merged.narrow(axis, size, size)
    return (first, second) if gate_first else (second, first)


def halved_adapter(lora_x: Tensor | None, lora_b: Tensor | None, gate_first: bool) -> tuple[Any, ...]:
    """A merged projection's adapter, as one for each half."""
    gate_b, up_b = halves(lora_b, 0, gate_first)
    return lora_x, gate_b, lora_x, up_b


def adapted(projected: Tensor, lora_x: Tensor | None, lora_b: Tensor | None) -> Any:
    return projected if lora_x is None else projected + linear_op(lora_x, lora_b)


def adapter_gradients(prefix: str, gradient: Tensor, lora_x: Any, lora_b: Any, needs: set[str]) -> dict[str, Tensor]:
    """From the gradient of the projection. The parameters' names start with `prefix`."""
    found = {}
    if f"{prefix}lora_x" in needs:
        found[f"{prefix}lora_x"] = matmul_op(gradient, lora_b)
    if f"{prefix}lora_b" in needs:
        found[f"{prefix}lora_b"] = matmul_op(as_rows(gradient).mT, as_rows(lora_x))
    return found


def check_activation(activation: str, op: str = "gated_linear") -> None:
    if activation not in ACTIVATIONS[1:]:
        raise refuse(op, f"`activation` is {activation!r}", f"use one of {', '.join(map(repr, ACTIVATIONS[1:]))}")


def check_adapter(op: str, x: Tensor, columns: int, prefix: str, lora_x: Tensor | None, lora_b: Tensor | None) -> None:
    if (lora_x is None) != (lora_b is None):
        raise refuse(op, f"only one of `{prefix}lora_x` and `{prefix}lora_b` is given", "pass both, or neither")
    if lora_x is not None:
        rank = lora_x.shape[-1] if lora_x.dim() else 1
        check_beside(op, x, f"{prefix}lora_x", lora_x, (*x.shape[:-1], rank), (x.dtype,))
        check_beside(op, x, f"{prefix}lora_b", lora_b, (columns, rank), (x.dtype,))


def half_of(op: str, name: str, outputs: int) -> int:
    if outputs % 2:
        raise refuse(op, f"`{name}` has {outputs} outputs", "give the gate and the up projection half of them each")
    return outputs // 2


def _separated(gate: Tensor, up: Tensor | None, gate_first: bool, *adapters: Any) -> tuple[Any, ...]:
    if up is None:
        return *halves(gate, -1, gate_first), *halved_adapter(adapters[0], adapters[1], gate_first)
    return gate, up, *adapters


def _reference(gate: Tensor, up: Tensor | None, activation: str, gate_first: bool, *adapters: Any) -> Any:
    gate, up, *parts = _separated(gate, up, gate_first, *adapters)
    return TORCH_ACTIVATIONS[activation](adapted(gate, *parts[:2])) * adapted(up, *parts[2:])


@custom_op(
    name="apply_gate",
    schema=f'(Tensor gate, Tensor? up=None, str activation="silu", bool gate_first=True, {ADAPTERS}) -> Tensor',
    reference=_reference,
    autocast=True,
    reserved=True,
    replay=True,
)
def apply_gate_op(gate: Tensor, up: Tensor | None, activation: str, gate_first: bool, *adapters: Any) -> Tensor:
    """`activation(gate) * up`. Without `up`, `gate` and its adapter are a merged projection's."""
    _check(gate, up, activation, gate_first, *adapters)
    return gate_projections(_separated(gate, up, gate_first, *adapters), None, activation, True)


@apply_gate_op.backward
def _gradients(
    gradient: Tensor,
    gate: Tensor,
    up: Tensor | None,
    activation: str,
    gate_first: bool,
    gate_lora_x: Tensor | None,
    gate_lora_b: Tensor | None,
    up_lora_x: Tensor | None,
    up_lora_b: Tensor | None,
    needs_grad: set[str],
) -> dict[str, Tensor]:
    adapters = gate_lora_x, gate_lora_b, up_lora_x, up_lora_b
    both = merged_gradient(gradient, gate, up, activation, gate_first, *adapters)
    grads: Any = (both, None) if up is None else halves(both, -1, gate_first)
    found = adapter_gradients("gate_", grads[0], gate_lora_x, gate_lora_b, needs_grad)
    return {"gate": grads[0], "up": grads[1], **found, **adapter_gradients("up_", grads[1], *adapters[2:], needs_grad)}


@custom_op(
    name="_merged_gate_gradient",
    schema=f"(Tensor gradient, Tensor gate, Tensor? up, str activation, bool gate_first, {ADAPTERS}) -> Tensor",
    reserved=True,
    replay=True,
)
def merged_gradient(
    gradient: Tensor, gate: Tensor, up: Tensor | None, activation: str, gate_first: bool, *adapters: Any
) -> Tensor:
    """The gradients of both factors, side by side."""
    return gate_projections(_separated(gate, up, gate_first, *adapters), gradient, activation, gate_first)


apply_gate_op.fake(lambda gate, *rest: gate.new_empty(_check(gate, *rest)))
merged_gradient.fake(lambda gradient, *rest: gradient.new_empty(*gradient.shape[:-1], 2 * gradient.shape[-1]))


def _check(gate: Tensor, up: Tensor | None, activation: str, gate_first: bool, *adapters: Any) -> tuple[int, ...]:
    """Gives the result's shape."""
    op = "apply_gate"
    check_input(op, gate)
    check_activation(activation, op)
    *leading, columns = gate.shape
    check_beside(op, gate, "up", up, gate.shape, (gate.dtype,))
    check_adapter(op, gate, columns, "gate_", *adapters[:2])
    check_adapter(op, gate, columns, "up_", *adapters[2:])
    if up is None and adapters[2] is not None:
        raise refuse(op, "`up_lora_x` is given without `up`", "pass a merged projection's adapter as the gate's")
    return *leading, half_of(op, "gate", columns) if up is None else columns
