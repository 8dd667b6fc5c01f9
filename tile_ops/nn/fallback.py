"""Which calls the drop-in layers leave to torch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from tile_ops.ops.layers.rows import DTYPES

Tensor = torch.Tensor

# By name, since importing DTensor is slow. The others stand for plain tensors while a graph is traced or data arrives.
_KNOWN_CLASSES = ("Tensor", "Parameter", "DTensor", "FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor")


def reason_to_fall_back(x: Tensor, weight: Tensor | None) -> str | None:
    """None if the shipped operators take this input with this weight."""
    if x.dtype not in DTYPES:
        return f"the input is {x.dtype}"
    if not (x.is_cuda or x.is_cpu or x.is_meta):
        return f"the input is on {x.device}"
    if x.is_nested or x.layout != torch.strided:
        return "the input is nested or sparse"
    if type(x).__name__ not in _KNOWN_CLASSES:
        return f"the input is a {type(x).__name__}"
    if weight is not None and type(weight).__name__ not in _KNOWN_CLASSES:
        return f"the weight is a {type(weight).__name__}"
    if weight is not None and weight.layout != torch.strided:
        return "the weight is sparse"
    return None


def reason_to_call_sdpa() -> str | None:
    """None if ours may stand for torch's attention. Context parallelism takes that over, to reach the other shards."""
    if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        return "F.scaled_dot_product_attention was replaced, as context parallelism does"
    if torch.compiler.is_compiling():
        return None
    if torch._C._are_functorch_transforms_active():
        return "it was under a transform of torch.func"
    modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return next((f"a {type(mode).__name__} was active" for mode in modes if not isinstance(mode, DeviceContext)), None)
