"""The replacement for `torch.nn.functional.scaled_dot_product_attention`."""

from __future__ import annotations

import math
import sys

import torch

from tile_dsl.library import autocast_argument
from tile_ops.ops.attention.arguments import Call, refuse
from tile_ops.ops.attention.operators import attention, seed_for
from tile_ops.ops.gemm.arguments import broadcast

Tensor = torch.Tensor


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention over tensors of shape (..., heads, length, head size).

    With `is_causal`, query i sees keys 0 to i, and `attn_mask` applies as well. A query that sees no key gives zeros.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value), ("attn_mask", attn_mask)):
        if tensor is not None or name != "attn_mask":
            _check_dense(name, tensor)
    query, key, value = autocast_argument(query), autocast_argument(key), autocast_argument(value)
    if attn_mask is not None and attn_mask.dtype != torch.float32:
        attn_mask = autocast_argument(attn_mask)

    shape = None
    if not _is_plain(query, key, value, enable_gqa):
        shape, query, key, value, attn_mask = _as_four_axes(query, key, value, attn_mask, enable_gqa)
    seed = seed_for(dropout_p, query.device)
    call = Call(query, key, value, attn_mask, seed=seed, scale=scale, dropout=dropout_p, right=0 if is_causal else -1)
    out: Tensor = attention(*call)[0]
    return out if shape is None else out.view(shape)


def _check_dense(name: str, tensor: Tensor | None) -> None:
    if not isinstance(tensor, Tensor):
        raise refuse(f"`{name}` is a {type(tensor).__name__}", "pass a tensor")
    if tensor.is_nested:
        raise refuse(f"`{name}` is a nested tensor", "pass its values and offsets to flash_attn_varlen_func")
    biases = sys.modules.get("torch.nn.attention.bias") if type(tensor) is not Tensor else None  # slow to import
    if biases is not None and isinstance(tensor, biases.CausalBias):  # it has no values of its own
        raise refuse(f"`{name}` is a CausalBias", "pass is_causal=True, or use flash_attn_func for the lower right")
    if name != "attn_mask" and tensor.dim() < 2:
        raise refuse(f"`{name}` has shape {tuple(tensor.shape)}", "pass a tensor of shape (..., length, head size)")


def _is_plain(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    if not query.dim() == key.dim() == value.dim() == 4:
        return False
    same_batch = query.shape[0] == key.shape[0] == value.shape[0]
    return same_batch and key.shape[1] == value.shape[1] and (enable_gqa or query.shape[1] == key.shape[1])


def _as_four_axes(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor, Tensor | None]:
    """The result's shape, and the operands with their leading axes broadcast and merged into one."""
    rank = max(query.dim(), key.dim(), value.dim())
    query, key, value = (tensor[(None,) * (max(rank, 4) - tensor.dim())] for tensor in (query, key, value))
    counts = query.shape[-3], key.shape[-3], value.shape[-3]
    heads = counts[0] if enable_gqa or counts[0] != 1 else counts[1] if counts[1] != 1 else counts[2]
    if not all(count == heads or count == 1 or (enable_gqa and count > 0 and heads % count == 0) for count in counts):
        message = "`query`, `key` and `value` have {}, {} and {} heads".format(*counts)
        raise refuse(message, "make them equal; or pass enable_gqa=True, if the last two divide the first")
    shared = broadcast(key.shape[:-3], value.shape[:-3])
    batch = None if shared is None else broadcast(query.shape[:-3], shared)
    if batch is None:
        shapes = ", ".join(str(tuple(tensor.shape[:-3])) for tensor in (query, key, value))
        message = f"the batch shapes of `query`, `key` and `value` do not broadcast: {shapes}"
        raise refuse(message, "make them equal, or 1")
    key_heads = counts[1] if counts[1] == counts[2] else heads

    def merged(tensor: Tensor, count: int) -> Tensor:
        if tensor.shape[-3] != 1 and tensor.shape[-3] != count:
            tensor = tensor.repeat_interleave(count // tensor.shape[-3], dim=-3)
        return tensor.expand(*batch, count, -1, -1).reshape(math.prod(batch), count, *tensor.shape[-2:])

    if mask is not None and mask.dim() > rank:
        raise refuse(f"`attn_mask` has shape {tuple(mask.shape)}", f"pass a mask with at most {rank} axes")
    if mask is not None and mask.dim() > 3 and len(batch) > 1:
        if broadcast(mask.shape[:-3], batch) != batch:
            raise refuse(f"`attn_mask` has shape {tuple(mask.shape)}", f"pass a mask that broadcasts to batch {batch}")
        mask = merged(mask, mask.shape[-3])
    shape = (*batch, heads, query.shape[-2], value.shape[-1])[-rank:]
    return shape, merged(query, heads), merged(key, key_heads), merged(value, key_heads), mask
