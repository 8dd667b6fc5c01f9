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
        return rms_norm_of(self, x, "fallback")


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`. `fallback` says why a call went to torch, if one did."""

    fallback: str | None = None

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm_of(self, input, "fallback")


def rms_norm_of(module: Any, x: Tensor, note: str) -> Tensor:
    """It reads the weight once, as torch does. The attribute `note` gets the reason if the call goes to torch."""
    weight, eps = module.weight, module.eps
    if reason := reason_to_fall_back(x, weight):
        setattr(module, note, reason)
        return nn.functional.rms_norm(x, module.normalized_shape, weight, eps)
    return over_last_axes(rms_norm_op, x, module.normalized_shape, (weight,), DEFAULT_RMS_EPS if eps is None else eps)


def layer_norm_of(module: Any, x: Tensor, note: str) -> Tensor:
    """As `rms_norm_of`."""
    weight, bias = module.weight, module.bias
    if reason := reason_to_fall_back(x, weight):
        setattr(module, note, reason)
        return nn.functional.layer_norm(x, module.normalized_shape, weight, bias, module.eps)
    return over_last_axes(layer_norm_op, x, module.normalized_shape, (weight, bias), module.eps)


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
