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
    return _along_rows(x)


@_softmax.fake
def _fake(x: Tensor) -> Tensor:
    check_input("softmax", x)
    return x.new_empty(x.shape)


def _gradient_reference(gradient: Tensor, y: Tensor) -> Tensor:
    return y * (gradient - (gradient.float() * y).sum(-1, keepdim=True))


@custom_op(reference=_gradient_reference, reserved=True, replay=True)
def _softmax_backward(gradient: Tensor, y: Tensor) -> Tensor:
    return _along_rows(gradient, y)


_softmax_backward.fake(lambda gradient, y: y.new_empty(y.shape))
_softmax.backward(lambda gradient, output: _softmax_backward(gradient, output))


def _along_rows(*tensors: Tensor) -> Tensor:
    """The softmax of one tensor; or of a gradient and a result, the gradient."""
    shape = tensors[0].shape
    if 0 in shape:
        return tensors[0].new_empty(shape)
    block = block_for(shape[-1], 32)
    launch = _kernel(len(tensors), tensors[0].dtype, shape[-1] > block.width, block)
    return launch(*map(as_rows, tensors))[0].resize_(shape)


@cache
def _kernel(count: int, dtype: torch.dtype, is_wide: bool, block: Block) -> Launch:
    kernel = softmax_rows if count == 1 else softmax_rows_gradient
    launch: Launch = kernel.compile(*[example(dtype, 1, 1)] * count, is_wide, *block).launch
    return launch


softmax = torch.ops.tile.softmax
