"""Defines `linear_add`, a projection that adds the residual in its epilogue."""

from __future__ import annotations

from typing import Any

import torch

from tile_dsl import custom_op
from tile_ops.ops.gemm.arguments import LINEAR, check
from tile_ops.ops.gemm.launch import gemm
from tile_ops.ops.gemm.operators import linear_gradients, linear_op
from tile_ops.ops.layers.rows import as_rows, check_beside, refuse

Tensor = torch.Tensor


def check_residual(op: str, x: Tensor, residual: Tensor, shape: tuple[int, ...]) -> None:
    """Under autocast it stays in float32."""
    if residual.shape != shape:
        message = f"`residual` has shape {tuple(residual.shape)}, but the projection has shape {tuple(shape)}"
        raise refuse(op, message, "expand it to that")
    check_beside(op, x, "residual", residual, shape, (torch.float32, x.dtype))


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
    check_residual("linear_add", x, residual, check(LINEAR, x, weight, bias, "none"))
    return residual.new_empty(residual.shape)


@custom_op(
    name="linear_add",
    reference=lambda x, weight, bias, residual: residual + linear_op(x, weight, bias),
    autocast={"x": True, "weight": True, "bias": True},
    reserved=True,
    replay=True,
)
def linear_add_op(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
    if residual.numel() == 0:
        return _fake(x, weight, bias, residual)
    check_residual("linear_add", x, residual, check(LINEAR, x, weight, bias, "none"))
    return gemm(LINEAR, as_rows(x), weight, bias, "none", False, as_rows(residual))[0].resize_(residual.shape)


linear_add_op.fake(_fake)


@linear_add_op.forward
def _forward(needs_grad: set[str], **given: Any) -> tuple[Tensor, dict[str, Any]]:
    """An operand serves only the other one's gradient."""
    unused = {name: None for name, other in (("x", "weight"), ("weight", "x")) if other not in needs_grad}
    return linear_add_op(*given.values()), {**unused, "dtype": given["x"].dtype}


@linear_add_op.backward
def _gradients(gradient: Tensor, x: Tensor, weight: Tensor, dtype: torch.dtype, needs_grad: set[str]) -> Any:
    return *linear_gradients(gradient.to(dtype), x, weight, "none", needs_grad), gradient


linear_add = torch.ops.tile.linear_add
