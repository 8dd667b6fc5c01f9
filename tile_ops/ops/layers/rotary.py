"""Defines `rotary`, the position embedding of Llama and GPT-NeoX."""

from __future__ import annotations

from functools import cache

import torch

from tile_dsl import custom_op
from tile_ops.kernels.rotary import rotate_heads
from tile_ops.ops.compiling import Launch
from tile_ops.ops.layers.rows import DTYPES, check_beside, check_input, example, refuse

Tensor = torch.Tensor


def _swapped(x: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat((-high, low), -1)


def _reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x.float() * cos.unsqueeze(-2) + _swapped(x.float()) * sin.unsqueeze(-2)


@custom_op(name="rotary", reference=_reference, reserved=True, replay=True)
def rotary_op(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    _check(x, cos, sin)
    return _rotate(x, cos, sin, transposed=False)


@rotary_op.fake
def _fake(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    _check(x, cos, sin)
    return x.new_empty(x.shape)


@rotary_op.forward
def _forward(x: Tensor, cos: Tensor, sin: Tensor, needs_grad: set[str]) -> tuple[Tensor, dict[str, Tensor | None]]:
    return rotary_op(x, cos, sin), {"x": None if needs_grad == {"x"} else x}


@rotary_op.backward
def _gradients(gradient: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor) -> dict[str, Tensor]:
    found = {"x": rotary_backward(gradient, cos, sin)}
    if x is not None:
        found["cos"] = (gradient.float() * x).sum(-2).sum_to_size(cos.shape)
        found["sin"] = (gradient.float() * _swapped(x)).sum(-2).sum_to_size(sin.shape)
    return found


def _gradient_reference(gradient: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return gradient.float() * cos.unsqueeze(-2) - _swapped(gradient.float() * sin.unsqueeze(-2))


@custom_op(name="_rotary_backward", reference=_gradient_reference, reserved=True, replay=True)
def rotary_backward(gradient: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _rotate(gradient, cos, sin, transposed=True)


rotary_backward.fake(lambda gradient, cos, sin: gradient.new_empty(gradient.shape))


def _check(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_input("rotary", x)
    if x.dim() != 4 or x.shape[3] % 2 != 0:
        raise refuse("rotary", f"`x` has shape {tuple(x.shape)}", "pass (batch, length, heads, an even head size)")
    batch = () if cos.dim() < 3 else (1,) if cos.shape[0] == 1 else (x.shape[0],)
    for name, table in (("cos", cos), ("sin", sin)):
        check_beside("rotary", x, name, table, (*batch, x.shape[1], x.shape[3]), DTYPES)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    if x.numel() == 0:
        return x.new_empty(x.shape)
    if cos.dim() == 2:
        cos, sin = cos[None], sin[None]
    return _kernel(x.shape[3], x.dtype, cos.dtype, sin.dtype)(x, cos, sin, transposed)[0]


@cache
def _kernel(size: int, dtype: torch.dtype, *table_dtypes: torch.dtype) -> Launch:
    tables = [example(table_dtype, 1, 1, size) for table_dtype in table_dtypes]
    launch: Launch = rotate_heads.compile(example(dtype, 1, 1, 1, size), *tables, False).launch
    return launch


rotary = torch.ops.tile.rotary
