"""Which calls the drop-in layers leave to torch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tile_ops.compat.torch_internals import ORDINARY_TENSORS
from tile_ops.ops.layers.rows import DTYPES

_LOCAL_TENSORS = frozenset(ORDINARY_TENSORS) - {"DTensor"}


def is_plain(x: Any) -> bool:
    """Whether it is a local tensor that the shipped operators take."""
    return type(x).__name__ in _LOCAL_TENSORS and isinstance(x, Tensor) and reason_to_fall_back(x, None) is None


def is_plain_weight(weight: Tensor) -> bool:
    """The same for a weight. Asked apart, so that an input of several layers is checked once."""
    return type(weight).__name__ in _LOCAL_TENSORS and weight.layout == torch.strided


def reason_to_fall_back(x: Tensor, weight: Tensor | None) -> str | None:
    """None if the shipped operators take this input with this weight."""
    if x.dtype not in DTYPES:
        return f"the input is {x.dtype}"
    if not (x.is_cuda or x.is_cpu or x.is_meta):
        return f"the input is on {x.device}"
    if x.is_nested or x.layout != torch.strided:
        return "the input is nested or sparse"
    if type(x).__name__ not in ORDINARY_TENSORS:
        return f"the input is a {type(x).__name__}"
    if weight is not None and type(weight).__name__ not in ORDINARY_TENSORS:
        return f"the weight is a {type(weight).__name__}"
    if weight is not None and weight.layout != torch.strided:
        return "the weight is sparse"
    return None
