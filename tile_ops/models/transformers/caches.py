"""transformers' caches, as an accelerated attention module sees them: the same state, with another `update`."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import StaticCache, StaticLayer

from tile_dsl import cdiv
from tile_ops.compat.lazy_tensor import LazyTensor
from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.ops.attention.operators import append_to_cache

BATCH = "_tile_batch"  # the keyword under which `update` gives attention a `Batch`


class Batch(NamedTuple):
    """One layer's view of a step of continuous batching. It says all that the step's `mask` does."""

    mask: Tensor
    query_starts: Tensor
    key_starts: Tensor
    left: int
    reads: bool  # some keys are those of earlier steps
    gathered: tuple[LazyTensor, ...] = ()  # the keys and values that `update` returned, if it left them in pages
    pages: tuple[Tensor, ...] = ()  # of keys and of values, and their table

    def operands(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The pages and their table, unless the model has done something to what it was given."""
        pairs = zip((key, value), self.gathered, strict=False)
        if self.pages and all(not given.is_read and found is given for found, given in pairs):
            return self.pages[0].transpose(1, 2), self.pages[1].transpose(1, 2), self.pages[2]
        key, value = (each.computed() if isinstance(each, LazyTensor) else each for each in (key, value))
        return key, value, None


def with_our_caches(named: dict[str, Any]) -> dict[str, Any]:
    """An attention module's arguments. A compiler fuses a cache's writes by itself."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return named
    for name, value in named.items():
        if type(value) is StaticCache:
            return {**named, name: _seen_as(_AppendingCache, value)}
        if type(value).__name__ == "PagedAttentionCache" and hasattr(value, "layer_to_allocator"):
            view = _seen_as(_paged_class(value.__class__), value)
            return {**named, name: view, BATCH: named.get("attention_mask")}
    return named


def _seen_as(kind: type, held: Any) -> Any:
    view: Any = object.__new__(kind)
    view.__dict__ = held.__dict__
    return view


class _AppendingCache(StaticCache):  # type: ignore[misc]
    """Writes with one kernel, where transformers takes four. In a decoding step each counts."""

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *others: Any, **named: Any) -> Any:
        layer = self.layers[layer_idx]
        if self.offloading or not _can_append(layer, keys, values):
            return super().update(keys, values, layer_idx, *others, **named)
        lengths = layer.cumulative_length.view(-1).view(torch.int32)[:1].expand(len(keys))  # the low half
        tensors = (tensor.transpose(1, 2) for tensor in (layer.keys, layer.values, keys, values))
        append_to_cache(*tensors, lengths, None, None)
        layer.cumulative_length.add_(keys.shape[2])
        return layer.keys, layer.values


def _can_append(layer: Any, keys: Tensor, values: Tensor) -> bool:
    if type(layer) is not StaticLayer or not layer.is_initialized or reason_to_fall_back(keys, layer.keys):
        return False
    length = getattr(layer, "cumulative_length", None)
    counts = isinstance(length, Tensor) and (length.dtype, length.numel()) == (torch.int64, 1)
    return counts and keys.dtype == values.dtype == layer.keys.dtype == layer.values.dtype


@cache
def _paged_class(theirs: Any) -> type:
    def update(self: Any, keys: Tensor, values: Tensor, layer_idx: int, kwargs: dict[str, Any]) -> Any:
        """transformers gathers every sequence's keys at each step. Here that waits until someone reads them."""
        mask, allocator = kwargs.pop(BATCH, None), self.layer_to_allocator[layer_idx]
        # The batch's masks are corners of a buffer. Any other is one that the model has made.
        if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.stride(2) <= mask.shape[3]:
            return theirs.update(self, keys, values, layer_idx, kwargs)
        slots = kwargs["read_index"][allocator.index]
        stays = allocator.supports_block_table and len(slots) > 0
        if stays:
            kwargs["read_index"] = [each[:0] for each in kwargs["read_index"]]
        results = theirs.update(self, keys, values, layer_idx, kwargs)
        left = allocator.sliding_window - 1 if allocator.layer_type == "sliding_attention" else -1
        batch = Batch(mask, kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"], left, len(slots) > 0)
        if stays:
            pages = allocator.get_cache_for_block_table(layer_idx)
            table = _table(slots, batch.key_starts, pages[0].shape[1], kwargs["max_length_k"], layer_idx)
            results = tuple(_gathered(each, slots) for each in pages)
            batch = batch._replace(gathered=results, pages=(*pages, table))
        kwargs[BATCH] = batch
        return results

    return type(theirs.__name__, (theirs,), {"update": update})


def _table(slots: Any, starts: Tensor, page: int, longest: int, layer: int) -> Any:
    """Each sequence's pages, from the slots of its keys. A CUDA graph must hold the work, so each pass does it anew."""
    last, table = getattr(slots, "_tile_table", (layer, None))
    if table is None or layer <= last:
        firsts = starts[:-1, None] + torch.arange(0, cdiv(longest, page) * page, page, device=starts.device)
        table = (slots[firsts.clamp_(max=len(slots) - 1)] // page).int()
    slots._tile_table = layer, table
    return table


def _gathered(pages: Tensor, slots: Tensor) -> Any:
    _, _, heads, dim = pages.shape
    layout = {"dtype": pages.dtype, "device": pages.device, "strides": (len(slots) * heads * dim, dim, heads * dim, 1)}
    shape = 1, heads, len(slots), dim
    return LazyTensor(lambda: pages.flatten(0, 1).index_select(0, slots)[None].transpose(1, 2), shape, **layout)
