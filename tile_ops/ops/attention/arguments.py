"""What the attention operators accept, and the tensors that they return. Sizes may be symbolic.

Queries, keys and values have the axes (batch, heads, length, head size). Messages speak of sizes by those names,
since the entry points order the axes in different ways.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from tile_dsl import TileError

Tensor = torch.Tensor

LARGEST_HEAD = 256
LONGEST = 2**29  # so that sums of positions and windows fit 32 bits
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Call(NamedTuple):
    """The arguments of `torch.ops.tile.attention`, in order. A negative `left` or `right` is no limit."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    slopes: Tensor | None = None
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    seed: Tensor | None = None
    scale: float | None = None
    softcap: float = 0.0
    dropout: float = 0.0
    left: int = -1
    right: int = -1
    from_end: bool = False
    deterministic: bool = False
    sinks: Tensor | None = None

    @property
    def tensors(self) -> tuple[Any, ...]:
        return *self[:_SETTINGS], self.sinks

    @property
    def settings(self) -> tuple[Any, ...]:
        return self[_SETTINGS:-1]


_SETTINGS = Call._fields.index("scale")


class Cache(NamedTuple):
    """How much of the keys and values is in use, and where each sequence's are."""

    lengths: Tensor | None = None
    entries: Tensor | None = None
    table: Tensor | None = None


def refuse(message: str, remedy: str) -> TileError:
    return TileError(f"tile attention: {message}", remedy=remedy)


def check_rank(name: str, tensor: Tensor, *axes: str) -> None:
    if not isinstance(tensor, Tensor):
        raise refuse(f"`{name}` is a {type(tensor).__name__}", "pass a tensor")
    if tensor.dim() != len(axes):
        raise refuse(f"`{name}` has shape {tuple(tensor.shape)}", f"pass a tensor of shape ({', '.join(axes)})")


def check(call: Call, cache: Cache | None = None) -> None:
    query, key, value = call[:3]
    for name, tensor in zip(Call._fields, (query, key, value), strict=False):
        check_rank(name, tensor, "batch", "heads", "length", "head size")
        _check_kind(name, tensor, query.device, query.dtype if query.dtype in _DTYPES else None)
        if not 0 < tensor.shape[3] <= LARGEST_HEAD:
            raise refuse(f"`{name}` has heads of size {tensor.shape[3]}", f"use a head size from 1 to {LARGEST_HEAD}")
        if tensor.shape[2] > LONGEST:
            raise refuse(f"`{name}` has length {tensor.shape[2]}", f"use lengths up to {LONGEST}")
    batch, heads = query.shape[:2]
    _check_same("head size", "query", query.shape[3], "key", key.shape[3])
    for axis, size in enumerate(("batch size", "number of heads", "length")):
        _check_same(size, "key", key.shape[axis], "value", value.shape[axis])
    if heads % key.shape[1] != 0 if key.shape[1] > 0 else heads > 0:
        message = f"`query` has {heads} heads, and `key` has {key.shape[1]}"
        raise refuse(message, "give the keys a number of heads that divides that of the queries")
    _check_modifiers(call)
    if call.query_starts is not None or call.key_starts is not None:
        if call.query_starts is None or call.key_starts is None or batch != 1 or call.mask is not None:
            raise refuse("the sequences are packed", "give the starts of both queries and keys, a batch of 1, no mask")
        for name, starts in (("cu_seqlens_q", call.query_starts), ("cu_seqlens_k", call.key_starts)):
            check_rank(name, starts, "sequences + 1")
            _check_kind(name, starts, query.device, torch.int32)
        _check_same("length", "cu_seqlens_q", call.query_starts.shape[0], "cu_seqlens_k", call.key_starts.shape[0])
        batch = call.query_starts.shape[0] - 1
        if batch < 0:
            raise refuse("`cu_seqlens_q` is empty", "begin it with 0")
        _check_packed_cache(cache or Cache(), call)
    else:
        check_cache(cache or Cache(), "query", query, key)
    if call.slopes is not None:
        _check_kind("alibi_slopes", call.slopes, query.device, torch.float32)
        if not any(call.slopes.shape == shape for shape in ((heads,), (batch, heads))):
            message = f"`alibi_slopes` has shape {tuple(call.slopes.shape)}"
            raise refuse(message, f"pass one slope for each head: ({heads},) or ({batch}, {heads})")


def _check_packed_cache(cache: Cache, call: Call) -> None:
    query, starts = call.query, call.query_starts
    if cache.lengths is not None or cache.entries is not None:
        raise refuse("the sequences are packed", "give the starts of their keys, and neither lengths nor entries")
    if cache.table is None:
        _check_same("batch size", "query", 1, "key", call.key.shape[0])
    elif starts is not None:
        check_cache(cache, "cu_seqlens_q", starts[1:], call.key)
    if query.shape[2] * (query.shape[1] // max(call.key.shape[1], 1)) > 2 * LONGEST:
        raise refuse(f"`query` has {query.shape[2]} rows of {query.shape[1]} heads", "split the batch")


def _check_modifiers(call: Call) -> None:
    query, mask, sinks = call.query, call.mask, call.sinks
    if sinks is not None:
        check_rank("sinks", sinks, "heads")
        _check_kind("sinks", sinks, query.device, sinks.dtype if sinks.dtype in _DTYPES else None)
        _check_same("number of heads", "query", query.shape[1], "sinks", sinks.shape[0])
    if not 0 <= call.dropout <= 1:
        raise refuse(f"`dropout_p` is {call.dropout}", "pass a probability from 0 to 1")
    if not 0 <= call.softcap < math.inf:
        raise refuse(f"`softcap` is {call.softcap}", "pass a positive number, or 0 for no cap")
    if call.dropout > 0 and call.seed is None:
        raise refuse("dropout needs a `seed`", "pass one int64 in a tensor on the device")
    if call.seed is not None:
        _check_kind("seed", call.seed, query.device, torch.int64)
        if call.seed.shape != (1,):
            raise refuse(f"`seed` has shape {tuple(call.seed.shape)}", "pass a tensor of shape (1,)")
    if mask is not None:
        allowed = mask.dtype in (torch.bool, torch.float32)
        _check_kind("attn_mask", mask, query.device, mask.dtype if allowed else query.dtype)
        scores = (*query.shape[:3], call.key.shape[2])
        pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
        if mask.dim() > 4 or any(size != wanted and size != 1 for size, wanted in pairs):
            raise refuse(f"`attn_mask` has shape {tuple(mask.shape)}", f"pass a mask that broadcasts to {scores}")


def check_cache(cache: Cache, name: str, tensor: Tensor, keys: Tensor) -> None:
    """`tensor` has one batch entry for each sequence."""
    if cache.entries is not None and cache.table is not None:
        raise refuse("both `cache_batch_idx` and `block_table` are given", "pass `block_table[cache_batch_idx]` alone")
    if cache.entries is None and cache.table is None:
        _check_same("batch size", name, tensor.shape[0], "key", keys.shape[0])
    described = (("cache_seqlens", "batch"), ("cache_batch_idx", "batch"), ("block_table", "batch", "pages"))
    for (title, *axes), indices in zip(described, cache, strict=True):
        if indices is not None:
            check_rank(title, indices, *axes)
            _check_kind(title, indices, tensor.device, torch.int32)
            _check_same("batch size", name, tensor.shape[0], title, indices.shape[0])
    if cache.table is not None and not (keys.shape[2] > 0 and cache.table.shape[1] * keys.shape[2] <= LONGEST):
        message = f"`block_table` gives each sequence {cache.table.shape[1]} pages of {keys.shape[2]} keys"
        raise refuse(message, f"use pages that are not empty, and at most {LONGEST} keys in all")


def check_append(keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, cache: Cache) -> None:
    """These four have the axes (batch, length, heads, head size)."""
    for name, new, held in (("k", new_keys, keys), ("v", new_values, values)):
        for title, tensor in ((name, new), (f"{name}_cache", held)):
            check_rank(title, tensor, "batch", "length", "heads", "head size")
            _check_kind(title, tensor, keys.device, keys.dtype if keys.dtype in _DTYPES else None)
        _check_same("number of heads", name, new.shape[2], f"{name}_cache", held.shape[2])
        _check_same("head size", name, new.shape[3], f"{name}_cache", held.shape[3])
    for axis, size in enumerate(("batch size", "length", "number of heads")):
        _check_same(size, "k", new_keys.shape[axis], "v", new_values.shape[axis])
        _check_same(size, "k_cache", keys.shape[axis], "v_cache", values.shape[axis])
    check_cache(cache, "k", new_keys, keys.transpose(1, 2))


def _check_kind(name: str, tensor: Tensor, device: torch.device, dtype: torch.dtype | None) -> None:
    if tensor.dtype != dtype:
        remedy = f"pass `{name}.to({dtype})`" if dtype else "use float16, bfloat16 or float32"
        raise refuse(f"`{name}` is {tensor.dtype}", remedy)
    if tensor.device != device:
        raise refuse(f"`{name}` is on {tensor.device}, but the others are on {device}", f"move it to {device}")


def _check_same(size: str, first: str, first_size: int, second: str, second_size: int) -> None:
    if first_size != second_size:
        raise refuse(f"the {size} of `{first}` is {first_size}, but that of `{second}` is {second_size}", "match them")


def new_like(tensor: Tensor, dim: int) -> Tensor:
    """A dense tensor with heads of size `dim`, whose heads and rows lie in memory in the same order as `tensor`'s."""
    batch, heads, length, _ = tensor.shape
    if tensor.stride(1) < tensor.stride(2):
        return tensor.new_empty_strided((batch, heads, length, dim), (length * heads * dim, dim, heads * dim, 1))
    return tensor.new_empty((batch, heads, length, dim))


def new_results(call: Call, count: int = 2) -> list[Tensor]:
    """The output, and then float32 tensors with a value for each query."""
    rows = [call.query.new_empty(call.query.shape[:3], dtype=torch.float32) for _ in range(count - 1)]
    return [new_like(call.query, call.value.shape[3]), *rows]


def new_gradients(call: Call, trains_mask: bool) -> list[Tensor]:
    """Of the queries, keys and values; then of the mask, in float32, with four axes and every key, or else empty."""
    shape = (
        (*(1, 1, 1, 1, *call.mask.shape)[-4:-1], call.key.shape[2]) if call.mask is not None and trains_mask else (0,)
    )
    return [
        *(new_like(tensor, tensor.shape[3]) for tensor in call[:3]),
        call.query.new_empty(shape, dtype=torch.float32),
    ]
