"""Turns a dense projection into a quantised one, in place, and back."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from tile_ops.compat.lazy_tensor import LazyTensor
from tile_ops.models.swapping import Status, Swapped, own_class, swap, unswap
from tile_ops.nn import QuantLinear, QuantStack

METHOD, VERSION = "tile_ops", 1  # in the config of a quantised model of transformers
ATTRIBUTES = "batch_invariant", "dequantize", "format", "group_size"  # the public ones that a quantised layer gains
_REFUSAL = (
    "the weight of a quantised layer cannot be written",
    "leave adapters unmerged, add a layer that the model itself changes to `skip`, or first call tile_ops.restore",
)


class Quantized(Swapped, QuantLinear, nn.Linear):  # type: ignore[misc]
    """It is an `nn.Linear` with a `weight`, which is what PEFT looks for."""

    _tile_runs = "tile.dequant_matmul"
    __repr__ = nn.Module.__repr__

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """Dequantised if its values are read."""
        if torch.compiler.is_compiling():
            return self.dequantize()
        shape = self.out_features, self.in_features
        return LazyTensor(self.dequantize, shape, _REFUSAL, dtype=self._dtype, device=self._codes.device)

    def _tile_is_patched(self) -> bool:
        """The original `forward` cannot run without a dense weight."""
        return False

    def _tile_status(self) -> Status:
        groups = f"groups of {self.group_size}" if self.group_size > 0 else "one group"
        return Status(True, f"{self._tile_runs}, {self.format} in {groups}")


def quantized_elements(module: nn.Module) -> int:
    if isinstance(module, QuantStack):
        return module.shape.numel()
    return module.in_features * module.out_features if isinstance(module, QuantLinear) else 0


def dequantize(module: Any) -> None:
    """Takes back what `quantize` added, but for the class. A layer that came quantised stays so."""
    if "_tile_added" not in vars(module):
        return
    weight = module.dequantize()
    weight = nn.Parameter(weight if issubclass(own_class(module), nn.Linear) else weight.T.contiguous())
    for name in module._tile_added:
        delattr(module, name)
    module._parameters = {"weight": weight.requires_grad_(module._tile_was_trained), **module._parameters}


def quantize(module: Any, format: str, group_size: int) -> None:
    """The module keeps its hooks and its bias."""
    weight = module.weight
    layer = QuantLinear.from_weight(weight if isinstance(module, nn.Linear) else weight.T, None, format, group_size)
    unswap(module)
    added = {name: value for name, value in vars(layer).items() if name not in vars(module)}
    del module.weight
    vars(module).update(added, _tile_added=[*added, *layer._buffers], _tile_was_trained=weight.requires_grad)
    for name, buffer in layer._buffers.items():
        module.register_buffer(name, buffer, persistent=False)
    swap(module, Quantized)
