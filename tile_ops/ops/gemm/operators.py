"""Defines `torch.ops.tile.matmul`, `matmul_relu` and `linear`. Every GEMM in their gradients is again `matmul`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tile_dsl import custom_op
from tile_ops.kernels.repack import LONG_ROW_BYTES
from tile_ops.ops.gemm import launch
from tile_ops.ops.gemm.arguments import LINEAR, MATMUL, MATMUL_RELU, TORCH_ACTIVATIONS, check
from tile_ops.ops.gemm.launch import gemm
from tile_ops.ops.gemm.operands import aligned_rows
from tile_ops.ops.gemm.problem import LINE_BYTES, VECTOR_BYTES

Saved = dict[str, Any]


class _Bilinear(torch.autograd.Function):
    """`matmul` of matrices or batches under any of torch's transforms. Its derivatives are again our GEMMs."""

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Any:
        return matmul_op(a, b)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad
        return _matmul_backward(gradient, a if needs_b else None, b if needs_a else None, None, a.shape, b.shape)

    @staticmethod
    def jvp(ctx: Any, tangent_a: Tensor, tangent_b: Tensor) -> Any:
        a, b = ctx.saved_tensors
        return matmul_op(tangent_a, b) + matmul_op(a, tangent_b)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, int | None], a: Tensor, b: Tensor) -> tuple[Tensor, int]:
        a, b = (x.unsqueeze(0) if dim is None else x.movedim(dim, 0) for x, dim in zip((a, b), in_dims, strict=True))
        a, b = (x[(slice(None), *[None] * (max(a.dim(), b.dim()) - x.dim()))] for x in (a, b))
        return matmul_op(a, b), 0


def _transformable_matmul(a: Tensor, b: Tensor) -> Tensor:
    result: Tensor = _Bilinear.apply(a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b)  # type: ignore[no-untyped-call]
    result = result.squeeze(-2) if a.dim() == 1 else result
    return result.squeeze(-1) if b.dim() == 1 else result


@custom_op(name="matmul", reference=_transformable_matmul, autocast=True, reserved=True, replay=True)
def matmul_op(a: Tensor, b: Tensor) -> Tensor:
    return gemm(MATMUL, a, b, None, "none")[0]


@custom_op(name="matmul_relu", reference=lambda a, b: matmul_op(a, b).relu(), autocast=True, reserved=True, replay=True)
def _matmul_relu(a: Tensor, b: Tensor) -> Tensor:
    return gemm(MATMUL_RELU, a, b, None, "relu")[0]


matmul_op.fake(lambda a, b: a.new_empty(check(MATMUL, a, b, None, "none")))
_matmul_relu.fake(lambda a, b: a.new_empty(check(MATMUL_RELU, a, b, None, "relu")))


def _matmul_forward(a: Tensor, b: Tensor, needs_grad: set[str], relu: bool) -> tuple[Tensor, Saved]:
    """An operand serves only the other one's gradient, and ReLU's result shows where it was flat."""
    result = (_matmul_relu if relu else matmul_op)(a, b)
    saved = {"a": a if "b" in needs_grad else None, "b": b if "a" in needs_grad else None}
    return result, {**saved, "kept": result if relu else None, "a_shape": a.shape, "b_shape": b.shape}


def _matmul_backward(
    gradient: Tensor, a: Tensor | None, b: Tensor | None, kept: Tensor | None, a_shape: torch.Size, b_shape: torch.Size
) -> tuple[Tensor | None, Tensor | None]:
    if kept is not None:
        gradient = _activation_backward(gradient, kept, "relu", False)[0]
    # Put back the axes that vector operands take out of the result.
    gradient = gradient.unsqueeze(-1) if len(b_shape) == 1 else gradient
    gradient = gradient.unsqueeze(-2) if len(a_shape) == 1 else gradient
    grad_a = grad_b = None
    if b is not None:
        grad_a = matmul_op(gradient, b[None] if b.dim() == 1 else b.mT).sum_to_size(a_shape)
    if a is not None and len(b_shape) <= 2:  # as rows, the batch is summed inside the GEMM, in float32
        grad_b = matmul_op(_rows(a).mT, _rows(gradient)).view(b_shape)
    elif a is not None:
        grad_b = matmul_op(a[:, None] if a.dim() == 1 else a.mT, gradient).sum_to_size(b_shape)
    return grad_a, grad_b


for _op in (matmul_op, _matmul_relu):
    _op.forward(partial(_matmul_forward, relu=_op is _matmul_relu))
    _op.backward(_matmul_backward)


def _unfused_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    result = matmul_op(x, weight.mT)
    return TORCH_ACTIVATIONS[activation](result if bias is None else result + bias)


@custom_op(name="linear", reference=_unfused_linear, autocast=True, reserved=True, replay=True)
def linear_op(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    return gemm(LINEAR, x, weight, bias, activation)[0]


@linear_op.fake
def _fake_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return x.new_empty(check(LINEAR, x, weight, bias, activation))


@linear_op.forward
def _linear_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, needs_grad: set[str]
) -> tuple[Tensor, Saved] | None:
    if activation == "none" and "x" in needs_grad and "weight" in needs_grad:
        return None
    if activation not in ("none", "relu"):
        result, kept = _linear_with_preactivation(x, weight, bias, activation)
        return result, {"kept": kept}
    result = linear_op(x, weight, bias, activation)
    saved = {"kept": result if activation == "relu" else None}
    for name, other in (("x", "weight"), ("weight", "x")):
        if other not in needs_grad:
            saved[name] = None
    return result, saved


@linear_op.backward
def linear_gradients(
    gradient: Tensor, x: Tensor, weight: Tensor, activation: str, needs_grad: set[str], kept: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    grad_bias = None
    if kept is not None or "bias" in needs_grad:
        pulled, grad_bias = _activation_backward(gradient, kept, activation, "bias" in needs_grad)
        gradient = gradient if kept is None else pulled
    if "x" in needs_grad and "weight" in needs_grad and _would_be_repacked(gradient):
        gradient = _aligned_rows(gradient)[..., : gradient.shape[-1]]  # once, for both matmuls
    grad_x = matmul_op(gradient, weight) if "x" in needs_grad else None
    if "weight" not in needs_grad:
        return grad_x, None, grad_bias
    if weight is not None and weight.stride(0) == 1:  # autograd would copy a gradient that lay otherwise
        return grad_x, matmul_op(_rows(x).mT, _rows(gradient)).mT, grad_bias
    return grad_x, matmul_op(_rows(gradient).mT, _rows(x)), grad_bias


@custom_op(reserved=True, replay=True)
def _linear_with_preactivation(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str
) -> tuple[Tensor, Tensor]:
    result, preactivation = gemm(LINEAR, x, weight, bias, activation, True)
    return result, preactivation


_linear_with_preactivation.fake(lambda *given: (_fake_linear(*given), _fake_linear(*given)))


def _would_be_repacked(matrix: Tensor) -> bool:
    row_bytes = matrix.shape[-1] * matrix.dtype.itemsize
    is_whole = not hasattr(matrix, "placements")  # a DTensor's own rows may be shorter, and must not be gathered
    return matrix.is_cuda and is_whole and row_bytes >= LONG_ROW_BYTES and row_bytes % VECTOR_BYTES != 0


def _padding(x: Tensor) -> int:
    return -x.shape[-1] % (LINE_BYTES // x.dtype.itemsize)


@custom_op(reference=lambda x: F.pad(x, (0, _padding(x))), reserved=True, replay=True)
def _aligned_rows(x: Tensor) -> Tensor:
    """Long rows, padded with zeros to whole cache lines."""
    return aligned_rows(_rows(x)[None]).resize_(*x.shape[:-1], x.shape[-1] + _padding(x))


_aligned_rows.fake(lambda x: x.new_empty(*x.shape[:-1], x.shape[-1] + _padding(x)))


def _unfused_activation_backward(
    gradient: Tensor, kept: Tensor | None, activation: str, sum_rows: bool
) -> tuple[Tensor, Tensor]:
    if kept is not None and activation == "relu":
        gradient = torch.where(kept <= 0, 0, gradient)
    elif kept is not None and activation == "silu":
        gradient = gradient * kept.sigmoid() * (1 + kept * (1 - kept.sigmoid()))
    elif kept is not None:
        gradient = torch.ops.aten.gelu_backward(gradient, kept, approximate="none" if activation == "gelu" else "tanh")
    empty = gradient.new_empty(0)
    return empty if kept is None else gradient, gradient.sum_to_size(gradient.shape[-1:]) if sum_rows else empty


@custom_op(reference=_unfused_activation_backward, reserved=True, replay=True)
def _activation_backward(
    gradient: Tensor, kept: Tensor | None, activation: str, sum_rows: bool
) -> tuple[Tensor, Tensor]:
    return launch.activation_backward(gradient, kept, activation, sum_rows)


@_activation_backward.fake
def _(gradient: Tensor, kept: Tensor | None, activation: str, sum_rows: bool) -> tuple[Tensor, Tensor]:
    pulled = gradient.new_empty(0 if kept is None else gradient.shape)
    return pulled, gradient.new_empty(gradient.shape[-1:] if sum_rows else 0)


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


matmul, matmul_relu, linear = torch.ops.tile.matmul, torch.ops.tile.matmul_relu, torch.ops.tile.linear
