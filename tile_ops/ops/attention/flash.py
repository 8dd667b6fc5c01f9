"""The replacements for the functions of FlashAttention 2. Under a causal mask the last query sees the last key."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tile_dsl.library import autocast_argument
from tile_ops.ops.attention.arguments import Cache, check_rank, refuse
from tile_ops.ops.attention.operators import (
    append_to_cache,
    attention,
    attention_with_cache,
    check_with_cache,
    seed_for,
)

Tensor = torch.Tensor

_AXES = ("batch", "length", "heads", "head size")


def _window(causal: bool, window_size: Sequence[int]) -> tuple[int, int]:
    is_pair = isinstance(window_size, tuple | list) and len(window_size) == 2
    if not is_pair or any(side is None or side < -1 for side in window_size):
        raise refuse(f"`window_size` is {window_size}", "pass (left, right): two counts of keys, or -1 for no limit")
    return window_size[0], 0 if causal else window_size[1]


def _heads_first(name: str, tensor: Tensor, is_packed: bool = False) -> Tensor:
    check_rank(name, tensor, *_AXES[is_packed:])
    return (tensor[None] if is_packed else tensor).transpose(1, 2)


def _attend(
    tensors: tuple[Tensor, Tensor, Tensor],
    starts: tuple[Tensor, Tensor] | tuple[None, None],
    dropout: float,
    scale: float | None,
    window: tuple[int, int],
    softcap: float,
    slopes: Tensor | None,
    deterministic: bool,
    sinks: Tensor | None,
    table: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    is_packed = starts[0] is not None
    if table is None:
        q, k, v = (autocast_argument(_heads_first(*pair, is_packed)) for pair in zip("qkv", tensors, strict=True))
        rules = scale, softcap, dropout, *window, True, deterministic
        out, lse = attention(q, k, v, None, slopes, *starts, seed_for(dropout, q.device), *rules, sinks)
    elif dropout:
        raise refuse(f"`dropout_p` is {dropout}, but the keys are paged", "train without a `block_table`")
    else:
        paged = _heads_first("q", tensors[0], True), _heads_first("k", tensors[1]), _heads_first("v", tensors[2])
        out, lse = attention_with_cache(
            *paged, None, None, table, slopes, scale, softcap, *window, 0, 0, None, sinks, *starts
        )
    return out.transpose(1, 2), lse


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """Attention over tensors of shape (batch, length, heads, head size).

    With `return_attn_probs` the result is (output, log-sum-exp of shape (batch, heads, length), None).
    """
    rules = dropout_p, softmax_scale, _window(causal, window_size), softcap, alibi_slopes, deterministic
    out, lse = _attend((q, k, v), (None, None), *rules, sinks)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """Attention over packed sequences: tensors of shape (total length, heads, head size).

    Sequence b has the rows from `cu_seqlens[b]` up to `cu_seqlens[b + 1]`. The kernels find their work from those
    alone, so the result is right whatever the two greatest lengths are said to be. With a `block_table`, `k` and `v`
    are pages, as for `flash_attn_with_kvcache`, and `cu_seqlens_k` only counts each sequence's keys.
    With `return_attn_probs` the result is (output, log-sum-exp of shape (heads, total length), None).
    """
    check_rank("cu_seqlens_q", cu_seqlens_q, "sequences + 1")
    rules = dropout_p, softmax_scale, _window(causal, window_size), softcap, alibi_slopes, deterministic
    out, lse = _attend((q, k, v), (cu_seqlens_q, cu_seqlens_k), *rules, sinks, block_table)
    return (out.squeeze(0), lse.squeeze(0), None) if return_attn_probs else out.squeeze(0)


def _unpacked(name: str, packed: Tensor, count: int, is_varlen: bool) -> tuple[Any, ...]:
    axes = _AXES[is_varlen:]
    check_rank(name, packed, *axes[:-2], str(count), *axes[-2:])
    if packed.shape[-3] != count:
        raise refuse(f"`{name}` has shape {tuple(packed.shape)}", f"stack {count} tensors on the axis before the heads")
    return packed.unbind(-3)


def flash_attn_qkvpacked_func(qkv: Tensor, *arguments: Any, **options: Any) -> Any:
    """`flash_attn_func`, for a tensor of shape (batch, length, 3, heads, head size)."""
    return flash_attn_func(*_unpacked("qkv", qkv, 3, False), *arguments, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **options: Any) -> Any:
    """`flash_attn_func`, for keys and values of shape (batch, length, 2, heads, head size)."""
    return flash_attn_func(q, *_unpacked("kv", kv, 2, False), *arguments, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *arguments: Any, **options: Any
) -> Any:
    """`flash_attn_varlen_func`, for a tensor of shape (total length, 3, heads, head size)."""
    q, k, v = _unpacked("qkv", qkv, 3, True)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *arguments, **options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **options: Any) -> Any:
    """`flash_attn_varlen_func`, for keys and values of shape (total length, 2, heads, head size)."""
    return flash_attn_varlen_func(q, *_unpacked("kv", kv, 2, True), *arguments, **options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """Writes `k` and `v` into the caches after `cache_seqlens`, in place, and attends to all the keys up to there.

    The caches have shape (batch, capacity, heads, head size), or with a `block_table` (pages, page size, heads, head
    size). With `return_softmax_lse` the result is (output, log-sum-exp of shape (batch, heads, length)).
    """
    if rotary_cos is not None or rotary_sin is not None:
        raise refuse("`rotary_cos` and `rotary_sin` are not supported", "rotate `q` and `k` before the call")
    if cache_leftpad is not None:
        raise refuse("`cache_leftpad` is not supported", "start each sequence at row 0 of its cache")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise refuse("appending needs all of `k`, `v` and `cache_seqlens`", "pass all three, or neither `k` nor `v`")
    query, keys, values = _heads_first("q", q), _heads_first("k_cache", k_cache), _heads_first("v_cache", v_cache)
    appended = 0 if k is None else _heads_first("k", k).shape[2]
    if cache_batch_idx is None and block_table is None and k_cache.shape[0] > q.shape[0]:
        batch = q.shape[0]
        k_cache, v_cache, keys, values = k_cache[:batch], v_cache[:batch], keys[:batch], values[:batch]
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
        if not 0 <= cache_seqlens <= capacity - appended:
            message = f"`cache_seqlens` is {cache_seqlens} and {appended} keys are new, but the cache holds {capacity}"
            raise refuse(message, "use a larger cache")
        cache_seqlens = torch.full(q.shape[:1], cache_seqlens, dtype=torch.int32, device=q.device)

    cache, window = Cache(cache_seqlens, cache_batch_idx, block_table), _window(causal, window_size)
    rules = softmax_scale, softcap, *window, appended, num_splits
    given = query, keys, values, *cache, alibi_slopes, *rules, None, sinks, None, None
    if k is not None:
        if not torch.compiler.is_compiling():  # where tracing checks everything before anything runs
            check_with_cache(*given)
        append_to_cache(k_cache, v_cache, k, v, *cache)
    out, lse = attention_with_cache(*given)
    return (out.transpose(1, 2), lse) if return_softmax_lse else out.transpose(1, 2)
