"""Writes to transformers' static cache with one kernel, where it takes four. In a decoding step each counts."""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import StaticCache, StaticLayer

from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.ops.attention.operators import append_to_cache

Tensor = torch.Tensor


class _AppendingCache(StaticCache):  # type: ignore[misc]
    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *others: Any, **named: Any) -> Any:
        layer = self.layers[layer_idx]
        if self.offloading or not _can_append(layer, keys, values):
            return super().update(keys, values, layer_idx, *others, **named)
        lengths = layer.cumulative_length.view(-1).view(torch.int32)[:1].expand(len(keys))  # the low half
        tensors = (tensor.transpose(1, 2) for tensor in (layer.keys, layer.values, keys, values))
        append_to_cache(*tensors, lengths, None, None)
        layer.cumulative_length.add_(keys.shape[2])
        return layer.keys, layer.values


def with_our_appending(named: dict[str, Any]) -> dict[str, Any]:
    """An attention module's arguments, with a static cache seen as ours. A compiler fuses the writes by itself."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return named
    return {name: _as_ours(value) if type(value) is StaticCache else value for name, value in named.items()}


def _as_ours(cache: Any) -> Any:
    view = object.__new__(_AppendingCache)
    view.__dict__ = cache.__dict__
    return view


def _can_append(layer: Any, keys: Tensor, values: Tensor) -> bool:
    if type(layer) is not StaticLayer or not layer.is_initialized or reason_to_fall_back(keys, layer.keys):
        return False
    length = getattr(layer, "cumulative_length", None)
    counts = isinstance(length, Tensor) and (length.dtype, length.numel()) == (torch.int64, 1)
    return counts and keys.dtype == values.dtype == layer.keys.dtype == layer.values.dtype
