"""Defines `rms_norm` and `layer_norm`, and `add_rms_norm` and `add_layer_norm`, which first add a residual."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from tile_dsl import cdiv
from tile_ops.kernels.norm import norm_rows, norm_rows_gradient
from tile_ops.ops.compiling import Launch
from tile_ops.ops.layers.definition import Gradients, Rule, autocast_like, define, define_private
from tile_ops.ops.layers.rows import (
    DTYPES,
    as_rows,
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


class _Norm(Rule):
    def __init__(self, centre: bool, adds: bool) -> None:
        self.centre, self.adds = centre, adds
        self.name = "add_" * adds + ("layer_norm" if centre else "rms_norm")
        tail = "Tensor? bias=None, float eps=1e-05" if centre else "float eps=1e-06"
        results = "(Tensor, Tensor)" if adds else "Tensor"
        self.schema = f"(Tensor x, {'Tensor residual, ' * adds}Tensor? weight=None, {tail}) -> {results}"

    def _operands(self, given: Sequence[Any]) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, float]:
        residual, bias = given[1] if self.adds else None, given[-2] if self.centre else None
        return given[0], residual, given[1 + self.adds], bias, given[-1]

    def _check(self, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> None:
        check_input(self.name, x)
        check_beside(self.name, x, "residual", residual, x.shape, (x.dtype,))
        check_beside(self.name, x, "weight", weight, x.shape[-1:], DTYPES)
        check_beside(self.name, x, "bias", bias, x.shape[-1:], DTYPES)

    def fake(self, *given: Any) -> Any:
        x, residual, weight, bias, _ = self._operands(given)
        self._check(x, residual, weight, bias)
        return (x.new_empty(x.shape), x.new_empty(x.shape)) if self.adds else x.new_empty(x.shape)

    def run(self, *given: Any) -> Any:
        x, residual, weight, bias, eps = self._operands(given)
        if x.numel() == 0:
            return self.fake(*given)
        self._check(x, residual, weight, bias)
        launch = _kernel(x.shape[-1], x.dtype, self.adds, dtype_of(weight), dtype_of(bias), self.centre)
        tensors = as_rows(x), None if residual is None else as_rows(residual), weight, bias
        results = [result.resize_(x.shape) for result in launch(*[item for item in tensors if item is not None], eps)]
        return tuple(results) if self.adds else results[0]

    def formula(self, *given: Any) -> Any:
        x, residual, weight, bias, eps = self._operands(given)
        total = x if residual is None else x + residual
        y = total.float()
        if self.centre:  # measured from one of its own elements, a constant row is exactly 0
            y = y - y[..., :1].detach()
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
        y = y if weight is None else y * weight
        y = (y if bias is None else y + bias).to(x.dtype)
        return (y, total) if self.adds else y

    def forward(self, needs: Sequence[bool], *given: Any) -> tuple[Any, Sequence[Any], Gradients]:
        result = self.op(*given)
        return result, (result[1], None, *given[2:]) if self.adds else given, ()  # the sum stands for its two terms

    def backward(self, needs: Sequence[bool], given: Sequence[Any], kept: Any, *gradients: Any) -> Gradients:
        x, _, weight, bias, eps = self._operands(given)
        gradient, passed = gradients if self.adds else (gradients[0], None)
        if gradient is None:
            return passed, passed
        _, _, needs_weight, needs_bias, _ = self._operands(needs)
        dtypes = dtype_of(weight) if needs_weight else None, dtype_of(bias) if needs_bias else None
        found = _backward(gradient, passed, x, weight, eps, self.centre, *dtypes)
        return (found[0], *found) if self.adds else tuple(found)

    def differentiable_backward(
        self, needs: Sequence[bool], given: Sequence[Any], kept: Any, *gradients: Any
    ) -> Gradients:
        if not self.adds:
            return super().differentiable_backward(needs, given, kept, *gradients)
        needs, given = (True, False, *needs[2:]), (given[0], torch.zeros_like(given[0]), *given[2:])
        found = super().differentiable_backward(needs, given, kept, *gradients)
        return found[0], found[0], *found[2:]

    def autocast_dtype(self, device_type: str) -> Dtype:
        return autocast_like(self.name.removeprefix("add_"), device_type)


def _new_gradients(gradient: Tensor, *given: Any) -> tuple[Tensor, ...]:
    columns = gradient.shape[-1]
    sums = [gradient.new_zeros(0 if dtype is None else columns, dtype=dtype) for dtype in given[-2:]]
    return gradient.new_empty(gradient.shape), *sums


def _run_backward(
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


_backward = define_private(
    "_norm_backward",
    "(Tensor gradient, Tensor? passed, Tensor x, Tensor? weight, float eps, bool centre, ScalarType? weight_dtype, "
    "ScalarType? bias_dtype) -> (Tensor, Tensor, Tensor)",
    _run_backward,
    _new_gradients,
)
rms_norm = define(_Norm(centre=False, adds=False))
layer_norm = define(_Norm(centre=True, adds=False))
add_rms_norm = define(_Norm(centre=False, adds=True))
add_layer_norm = define(_Norm(centre=True, adds=True))
