"""Defines `softmax`, over the last axis."""

from __future__ import annotations

from functools import cache

import torch

from tile_dsl import custom_op
from tile_ops.kernels.softmax import softmax_rows, softmax_rows_gradient
from tile_ops.ops.compiling import Launch
from tile_ops.ops.layers.rows import Block, as_rows, autocast_like, block_for, check_input, example

Tensor = torch.Tensor


@custom_op(
    name="softmax",
    reference=lambda x: x.softmax(-1),
    autocast=autocast_like(torch.ops.aten.softmax.int),
    reserved=True,
    replay=True,
)
def _softmax(x: Tensor) -> Tensor:
    check_input("softmax", x)
    if x.numel() == 0:
        return x.new_empty(x.shape)
    block = block_for(x.shape[-1], 32)
    return _kernel(x.dtype, x.shape[-1] > block.width, block)(as_rows(x))[0].resize_(x.shape)


@_softmax.fake
def _fake(x: Tensor) -> Tensor:
    check_input("softmax", x)
    return x.new_empty(x.shape)


def _gradient_reference(gradient: Tensor, y: Tensor) -> Tensor:
    return y * (gradient - (gradient.float() * y).sum(-1, keepdim=True))


@custom_op(reference=_gradient_reference, reserved=True, replay=True)
def _softmax_backward(gradient: Tensor, y: Tensor) -> Tensor:
    result: Tensor = softmax_rows_gradient(as_rows(gradient), as_rows(y))
    return result.resize_(y.shape)


_softmax_backward.fake(lambda gradient, y: y.new_empty(y.shape))
_softmax.backward(lambda gradient, output: _softmax_backward(gradient, output))


@cache
def _kernel(dtype: torch.dtype, is_wide: bool, block: Block) -> Launch:
    launch: Launch = softmax_rows.compile(example(dtype, 1, 1), is_wide, *block).launch
    return launch


softmax = torch.ops.tile.softmax
