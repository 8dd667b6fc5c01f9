"""Defines `rms_norm` and `layer_norm`, and `add_rms_norm` and `add_layer_norm`, which first add a residual."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from tile_dsl import cdiv, custom_op
from tile_ops.kernels.norm import norm_rows, norm_rows_gradient
from tile_ops.ops.compiling import Launch
from tile_ops.ops.layers.rows import (
    DTYPES,
    as_rows,
    autocast_like,
    block_for,
    check_beside,
    check_input,
    dtype_of,
    example,
)
from tile_ops.ops.machine import machine_of

Tensor = torch.Tensor
Dtype = torch.dtype | None

_THREADS_PER_PROCESSOR = 512  # of the backward kernel, whose threads take up to 128 registers


def check_norm(op: str, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> None:
    check_input(op, x)
    check_beside(op, x, "residual", residual, x.shape, (x.dtype,))
    check_beside(op, x, "weight", weight, x.shape[-1:], DTYPES)
    check_beside(op, x, "bias", bias, x.shape[-1:], DTYPES)


def _fake(
    op: str, x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None = None, bias: Tensor | None = None
) -> list[Tensor]:
    check_norm(op, x, residual, weight, bias)
    return [x.new_empty(x.shape) for term in (x, residual) if term is not None]


def _run(
    op: str, centre: bool, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    if x.numel() == 0:
        return _fake(op, x, weight, eps, residual, bias)
    check_norm(op, x, residual, weight, bias)
    launch = _kernel(x.shape[-1], x.dtype, residual is not None, dtype_of(weight), dtype_of(bias), centre)
    tensors = as_rows(x), None if residual is None else as_rows(residual), weight, bias
    return [result.resize_(x.shape) for result in launch(*[item for item in tensors if item is not None], eps)]


def _normalised(x: Tensor, eps: float, centre: bool) -> tuple[Tensor, Tensor]:
    """In float32, and the factor that each row was scaled by."""
    y = x.float()
    if centre:  # measured from one of its own elements, a constant row is exactly 0
        y = y - y[..., :1].detach()
        y = y - y.mean(-1, keepdim=True)
    factor = torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    return y * factor, factor


def _reference(
    centre: bool,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
) -> Any:
    total = x if residual is None else x + residual
    y = _normalised(total, eps, centre)[0]
    y = y if weight is None else y * weight
    y = (y if bias is None else y + bias).to(x.dtype)
    return y if residual is None else (y, total)


def _keep_sum(op: Any, needs_grad: set[str], **arguments: Any) -> tuple[Any, dict[str, Tensor]]:
    """The sum stands for its two terms."""
    result = op(*arguments.values())
    return result, {"x": result[1]}


def _gradients(
    centre: bool,
    gradient: Tensor | None,
    passed: Tensor | None = None,
    *,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float,
    needs_grad: set[str],
) -> dict[str, Tensor | None]:
    """`passed` is the gradient of the sum."""
    if gradient is None:
        return {"x": passed, "residual": passed}
    dtypes = dtype_of(weight) if "weight" in needs_grad else None, dtype_of(bias) if "bias" in needs_grad else None
    grad_x, grad_weight, grad_bias = _norm_backward(gradient, passed, x, weight, eps, centre, *dtypes)
    return {"x": grad_x, "residual": grad_x, "weight": grad_weight, "bias": grad_bias}


def _norm(centre: bool, adds: bool) -> Callable[[Callable[..., Any]], Any]:
    def define(function: Callable[..., Any]) -> Any:
        name = function.__name__.removesuffix("_op")
        autocast = autocast_like((torch.ops.aten.layer_norm if centre else torch.ops.aten.rms_norm).default)
        op = custom_op(
            function, name=name, reference=partial(_reference, centre), autocast=autocast, reserved=True, replay=True
        )
        op.fake(partial(_fake, name))
        op.backward(partial(_gradients, centre), materialize_grads=False)
        if adds:
            op.forward(partial(_keep_sum, op))
        return op

    return define


@_norm(centre=False, adds=False)
def rms_norm_op(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    return _run("rms_norm", False, x, None, weight, None, eps)[0]


@_norm(centre=True, adds=False)
def layer_norm_op(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    return _run("layer_norm", True, x, None, weight, bias, eps)[0]


@_norm(centre=False, adds=True)
def add_rms_norm_op(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    y, total = _run("add_rms_norm", False, x, residual, weight, None, eps)
    return y, total


@_norm(centre=True, adds=True)
def add_layer_norm_op(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    y, total = _run("add_layer_norm", True, x, residual, weight, bias, eps)
    return y, total


class _Forked(torch.autograd.Function):
    """An operator could not return its own argument."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool) -> Any:
        ctx.save_for_backward(x, weight, bias)
        ctx.eps, ctx.centre = eps, centre
        return layer_norm_op(x, weight, bias, eps) if centre else rms_norm_op(x, weight, eps), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, passed: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias), needs = ctx.saved_tensors, ctx.needs_input_grad
        dtypes = weight.dtype if needs[1] else None, bias.dtype if needs[2] else None
        grad_x, grad_weight, grad_bias = _norm_backward(gradient, passed, x, weight, ctx.eps, ctx.centre, *dtypes)
        return grad_x, grad_weight if needs[1] else None, grad_bias if needs[2] else None, None, None


def forked_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool) -> tuple[Tensor, Tensor]:
    """The norm, and a view of `x` that must not be written. One kernel adds what comes back through both."""
    return _Forked.apply(x, weight, bias, eps, centre)  # type: ignore[no-untyped-call, no-any-return]


def _gradient_reference(
    gradient: Tensor, passed: Tensor | None, x: Tensor, weight: Tensor | None, eps: float, centre: bool, *dtypes: Dtype
) -> tuple[Tensor, ...]:
    y, factor = _normalised(x, eps, centre)
    pulled = gradient.float() if weight is None else gradient.float() * weight
    grad_x = pulled - y * (pulled * y).mean(-1, keepdim=True)
    grad_x = factor * (grad_x - pulled.mean(-1, keepdim=True) if centre else grad_x)
    terms = zip((gradient * y, gradient.float()), dtypes, strict=True)
    sums = [x.new_empty(0) if dtype is None else as_rows(term).sum(0) for term, dtype in terms]
    return grad_x if passed is None else grad_x + passed, *sums


@custom_op(
    schema="(Tensor gradient, Tensor? passed, Tensor x, Tensor? weight, float eps, bool centre, "
    "ScalarType? weight_dtype, ScalarType? bias_dtype) -> (Tensor, Tensor, Tensor)",
    reference=_gradient_reference,
    reserved=True,
    replay=True,
)
def _norm_backward(
    gradient: Tensor, passed: Tensor | None, x: Tensor, weight: Tensor | None, eps: float, centre: bool, *dtypes: Dtype
) -> tuple[Tensor, ...]:
    """The gradients of `x`, the weight and the bias. One that has no dtype is empty."""
    if x.numel() == 0:
        return _new_gradients(gradient, *dtypes)
    columns = x.shape[-1]
    block = block_for(columns, 16)
    resident = machine_of(x).sms * _THREADS_PER_PROCESSOR // block.threads
    launch = _gradient_kernel(columns, x.dtype, passed is not None, dtype_of(weight), centre, *dtypes)
    tensors = [as_rows(item) for item in (gradient, passed, x) if item is not None]
    tensors += [] if weight is None else [weight]
    found = iter(launch(*tensors, eps, min(resident, cdiv(x.numel() // columns, block.rows))))
    return next(found).resize_(x.shape), *[x.new_empty(0) if dtype is None else next(found) for dtype in dtypes]


@_norm_backward.fake
def _new_gradients(gradient: Tensor, *given: Any) -> tuple[Tensor, ...]:
    columns = gradient.shape[-1]
    sums = [gradient.new_zeros(0 if dtype is None else columns, dtype=dtype) for dtype in given[-2:]]
    return gradient.new_empty(gradient.shape), *sums


@cache
def _kernel(columns: int, dtype: torch.dtype, adds: bool, weight: Dtype, bias: Dtype, centre: bool) -> Launch:
    x = example(dtype, 1, columns)
    tensors = x, x if adds else None, example(weight, columns), example(bias, columns)
    # Sums across many warps cost more than long runs in each thread, for as long as those fit its registers.
    block = block_for(columns, 64 if 4096 < columns <= 16384 and dtype.itemsize == 2 else 32)
    launch: Launch = norm_rows.compile(*tensors, 0.0, centre, *block).launch
    return launch


@cache
def _gradient_kernel(columns: int, dtype: Dtype, passes: bool, weight: Dtype, centre: bool, *dtypes: Dtype) -> Launch:
    x = example(dtype, 1, columns)
    tensors = x, x if passes else None, x, example(weight, columns)
    launch: Launch = norm_rows_gradient.compile(*tensors, 0.0, 1, centre, *dtypes, *block_for(columns, 16)).launch
    return launch


rms_norm, add_rms_norm = torch.ops.tile.rms_norm, torch.ops.tile.add_rms_norm
layer_norm, add_layer_norm = torch.ops.tile.layer_norm, torch.ops.tile.add_layer_norm
