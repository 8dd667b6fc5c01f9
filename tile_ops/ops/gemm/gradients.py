"""Derivatives of the products. Every product in them is again `torch.ops.tile.matmul`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tile_ops.ops.dispatch import has_tangent
from tile_ops.ops.gemm.arguments import LINEAR, MATMUL_RELU, Signature, check

Tensor = torch.Tensor

TORCH_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class Fused(torch.autograd.Function):
    """A product with its bias and activation, for ordinary training."""

    @staticmethod
    def forward(ctx: Any, signature: Signature, a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> Any:
        ops = torch.ops.tile
        with torch._C._AutoDispatchBelowAutograd():
            if activation not in ("none", "relu"):
                result, kept = ops._linear_with_preactivation.default(a, b, bias, activation)
            elif signature is LINEAR:
                kept = result = ops.linear.default(a, b, bias, activation)
            else:
                kept = result = (ops.matmul_relu if signature is MATMUL_RELU else ops.matmul).default(a, b)
        ctx.signature, ctx.activation, ctx.shapes = signature, activation, (a.shape, b.shape)
        _, needs_a, needs_b, _, _ = ctx.needs_input_grad
        if activation in ("none", "relu"):
            # ReLU's result shows where it was flat. An operand serves only the other one's gradient.
            ctx.save_for_backward(
                a if needs_b else None, b if needs_a else None, None, kept if activation == "relu" else None
            )
        else:
            ctx.save_for_backward(a, b, bias, kept)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b, bias, kept = ctx.saved_tensors
        _, needs_a, needs_b, needs_bias, _ = ctx.needs_input_grad
        signature, activation = ctx.signature, ctx.activation
        if torch.is_grad_enabled() or has_tangent(gradient) or torch._C._are_functorch_transforms_active():
            gradient = _differentiable_pull_back(gradient, a, b, bias, kept, activation)
            grad_bias = gradient.sum_to_size(gradient.shape[-1:]) if needs_bias else None
        elif activation != "none" or needs_bias:
            pulled, sums = torch.ops.tile._activation_backward.default(gradient, kept, activation, needs_bias)
            gradient, grad_bias = gradient if activation == "none" else pulled, sums if needs_bias else None
        else:
            grad_bias = None
        a_shape, b_shape = ctx.shapes
        if signature is LINEAR:
            grad_a = _matmul(gradient, b) if needs_a else None
            grad_b = _matmul(_rows(gradient).mT, _rows(a)) if needs_b else None
        else:
            grad_a = _left_gradient(gradient, a_shape, b) if needs_a else None
            grad_b = _right_gradient(gradient, a, b_shape) if needs_b else None
        return None, grad_a, grad_b, grad_bias, None


class _Bilinear(torch.autograd.Function):
    """The bare product of two matrices or batches, under any of torch's transforms."""

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return _matmul(a, b)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _left_gradient(gradient, a.shape, b) if needs_a else None,
            _right_gradient(gradient, a, b.shape) if needs_b else None,
        )

    @staticmethod
    def jvp(ctx: Any, tangent_a: Tensor, tangent_b: Tensor) -> Tensor:
        a, b = ctx.saved_tensors
        return _matmul(tangent_a, b) + _matmul(a, tangent_b)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, int | None], a: Tensor, b: Tensor) -> tuple[Tensor, int]:
        a, b = (x.unsqueeze(0) if dim is None else x.movedim(dim, 0) for x, dim in zip((a, b), in_dims, strict=True))
        rank = max(a.dim(), b.dim())
        a, b = (x[(slice(None), *[None] * (rank - x.dim()))] for x in (a, b))
        return _matmul(a, b), 0


def unfused(signature: Signature, a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Our product, then torch's own bias and activation, which every transform knows."""
    check(signature, a, b, bias, activation)
    b = b.mT if signature is LINEAR else b
    result: Tensor = _Bilinear.apply(a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b)  # type: ignore[no-untyped-call]
    result = result.squeeze(-2) if a.dim() == 1 else result
    result = result.squeeze(-1) if b.dim() == 1 else result
    return TORCH_ACTIVATIONS[activation](result if bias is None else result + bias)


def _differentiable_pull_back(
    gradient: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, kept: Tensor, activation: str
) -> Tensor:
    """The gradient before the activation, for when that is to be differentiated in turn."""
    if activation in ("none", "relu"):
        return gradient if activation == "none" else torch.where(kept <= 0, 0, gradient)
    # The kept pre-activation is no part of the graph, so it is computed again.
    before: Tensor = torch.ops.tile.linear.default(x, weight, bias)
    if activation == "silu":
        gate = torch.sigmoid(before)
        return gradient * gate * (1 + before * (1 - gate))
    pulled: Tensor = torch.ops.aten.gelu_backward(
        gradient, before, approximate="none" if activation == "gelu" else "tanh"
    )
    return pulled


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    result: Tensor = torch.ops.tile.matmul.default(a, b)
    return result


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _as_matrices(gradient: Tensor, a_rank: int, b_rank: int) -> Tensor:
    """Puts back the axes that vector operands take out of the result."""
    gradient = gradient.unsqueeze(-1) if b_rank == 1 else gradient
    return gradient.unsqueeze(-2) if a_rank == 1 else gradient


def _left_gradient(gradient: Tensor, a_shape: torch.Size, b: Tensor) -> Tensor:
    gradient = _as_matrices(gradient, len(a_shape), b.dim())
    return _matmul(gradient, b[None] if b.dim() == 1 else b.mT).sum_to_size(a_shape)


def _right_gradient(gradient: Tensor, a: Tensor, b_shape: torch.Size) -> Tensor:
    gradient = _as_matrices(gradient, a.dim(), len(b_shape))
    if len(b_shape) <= 2:
        # As rows, the batch is summed inside the product, in float32.
        return _matmul(_rows(a).mT, _rows(gradient)).view(b_shape)
    return _matmul(a[:, None] if a.dim() == 1 else a.mT, gradient).sum_to_size(b_shape)
