"""`torch.nn.RMSNorm` and `torch.nn.LayerNorm` on the shipped norms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tile_dsl import TileError
from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.ops.layers.norm import layer_norm_op, rms_norm_op

DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps  # torch's, for every dtype that it computes in float32


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`. `fallback` says why a call went to torch, if one did."""

    fallback: str | None = None

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if reason := reason_to_fall_back(x, weight):
            self.fallback = reason
            return super().forward(x)
        eps = DEFAULT_RMS_EPS if self.eps is None else self.eps
        return over_last_axes(rms_norm_op, x, self.normalized_shape, (weight,), eps)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`. `fallback` says why a call went to torch, if one did."""

    fallback: str | None = None

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if reason := reason_to_fall_back(input, weight):
            self.fallback = reason
            return super().forward(input)
        return over_last_axes(layer_norm_op, input, self.normalized_shape, (weight, self.bias), self.eps)


def over_last_axes(op: Any, x: Tensor, shape: Sequence[int], parameters: Sequence[Tensor | None], eps: float) -> Tensor:
    """A norm over the last axes of `x`, which have this shape."""
    if x.shape[-len(shape) :] != tuple(shape):
        message = f"the input has shape {tuple(x.shape)}, but `normalized_shape` is {tuple(shape)}"
        raise TileError(message, remedy="pass an input whose shape ends in `normalized_shape`")
    if len(shape) == 1:
        result: Tensor = op(x, *parameters, eps)
    else:
        flat = [None if parameter is None else parameter.flatten() for parameter in parameters]
        result = op(x.flatten(-len(shape)), *flat, eps).view(x.shape)
    return result
