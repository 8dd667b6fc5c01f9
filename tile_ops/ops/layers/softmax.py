"""Defines `softmax`, over the last axis."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from tile_ops.kernels.softmax import softmax_rows, softmax_rows_gradient
from tile_ops.ops.compiling import Launch
from tile_ops.ops.layers.definition import Gradients, Rule, autocast_like, define, define_private
from tile_ops.ops.layers.rows import Block, as_rows, block_for, check_input, example

Tensor = torch.Tensor


class _Softmax(Rule):
    name, schema = "softmax", "(Tensor x) -> Tensor"

    def fake(self, *given: Any) -> Any:
        check_input(self.name, given[0])
        return given[0].new_empty(given[0].shape)

    def run(self, *given: Any) -> Any:
        check_input(self.name, given[0])
        return _along_rows(*given)

    def formula(self, *given: Any) -> Any:
        return torch.softmax(given[0], -1)

    def forward(self, needs: Sequence[bool], *given: Any) -> tuple[Any, Sequence[Any], Gradients]:
        result = self.op(*given)
        return result, (None,), (result,)

    def backward(self, needs: Sequence[bool], given: Sequence[Any], kept: Any, *gradients: Any) -> Gradients:
        return (_backward(*gradients, *kept),)

    def differentiable_backward(
        self, needs: Sequence[bool], given: Sequence[Any], kept: Any, *gradients: Any
    ) -> Gradients:
        return (torch.ops.aten._softmax_backward_data(*gradients, *kept, -1, kept[0].dtype),)

    def autocast_dtype(self, device_type: str) -> torch.dtype | None:
        return autocast_like("softmax.int", device_type)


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


_backward = define_private(
    "_softmax_backward", "(Tensor gradient, Tensor y) -> Tensor", _along_rows, lambda gradient, y: y.new_empty(y.shape)
)
softmax = define(_Softmax())
