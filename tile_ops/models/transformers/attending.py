"""From the arguments that transformers gives an attention function, to a call of one of our operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tile_dsl.library import autocast_argument
from tile_ops.models.transformers.caches import BATCH, Batch
from tile_ops.models.transformers.masks import Pattern, pattern_of, used_lengths
from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.ops.attention.arguments import LARGEST_HEAD
from tile_ops.ops.attention.operators import attention, attention_with_cache, seed_for

Scoring = tuple[float | None, float]  # the scale and the soft cap


def run_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> Any:
    """Operands are (batch, heads, length, size); the result has length second."""
    bias, batch, sinks = options.get("position_bias"), options.get(BATCH), options.get("s_aux")
    scoring, sinks = (scaling, options.get("softcap") or 0.0), sinks if sinks is None else sinks.flatten()
    if isinstance(batch, Batch) and attention_mask is batch.mask and bias is None and not dropout:
        return _of_batch(batch, query, key, value, scoring, sinks).transpose(1, 2).contiguous()

    operands = autocast_argument(query), autocast_argument(key), autocast_argument(value)
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (query, key, value, sinks))
    pattern = _pattern(attention_mask, query, key, is_causal, trains or dropout > 0 or bias is not None)
    # Checkpointing may lose a mask's annotation, and dropout draws differently in packed sequences.
    if pattern.starts is not None and (dropout > 0 or bias is not None):
        pattern = Pattern(right=0)
    # Under a bias no score is infinite, so a row of padding sees every key, also those after it.
    if bias is not None and pattern.rows != "none":
        pattern = Pattern()
    mask, window = _mask_to_apply(attention_mask, pattern, bias, operands[0].dtype), (pattern.left, pattern.right)

    if pattern.lengths is not None:
        cache = pattern.lengths, None, None
        out = attention_with_cache(*operands, *cache, None, *scoring, *window, 0, 0, mask, sinks)[0]
        return out.transpose(1, 2).contiguous()
    packed = operands if pattern.starts is None else [_as_one_row(operand) for operand in operands]
    tensors = *packed, mask, None, pattern.starts, pattern.starts, seed_for(dropout, query.device)
    out = attention(*tensors, *scoring, float(dropout), *window, pattern.from_end, False, sinks)[0]
    return out.transpose(1, 2).contiguous().view(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


def _of_batch(batch: Batch, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, sinks: Tensor | None) -> Any:
    key, value, table = batch.operands(key, value)
    operands = autocast_argument(query), autocast_argument(key), autocast_argument(value)
    starts, window = (batch.query_starts, batch.key_starts), (batch.left, 0)
    if batch.reads:
        cache = None, None, table
        return attention_with_cache(*operands, *cache, None, *scoring, *window, 0, 0, None, sinks, *starts)[0]
    return attention(*operands, None, None, *starts, None, *scoring, 0.0, *window, True, False, sinks)[0]


def reason_not_to_attend(query: Tensor, key: Tensor, value: Tensor) -> str | None:
    if reason := reason_to_fall_back(query, None):
        return reason
    if query.dim() != 4 or query.shape[0] != key.shape[0]:
        return "the operands are not one batch of heads"
    return f"the heads are larger than {LARGEST_HEAD}" if max(key.shape[3], value.shape[3]) > LARGEST_HEAD else None


def _pattern(mask: Tensor | None, query: Tensor, key: Tensor, is_causal: bool, needs_all_keys: bool) -> Pattern:
    if mask is None:
        # From the top left: with more keys than queries, this is the first write to a static cache.
        return Pattern("none", right=0 if is_causal and query.shape[2] > 1 else -1)
    pattern = pattern_of(mask) if mask.dim() == 4 and mask.shape[2:] == (query.shape[2], key.shape[2]) else Pattern()
    if needs_all_keys:
        return pattern if pattern.lengths is None else Pattern()
    is_cached = is_causal and mask.dim() == 4 and mask.shape[3] > query.shape[2] and mask.dtype == torch.bool
    if is_cached and pattern.rows == "all":
        return Pattern(lengths=used_lengths(mask, query.shape[0]))
    return pattern


def _mask_to_apply(mask: Tensor | None, pattern: Pattern, bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is not None and pattern.rows != "all":
        mask = mask[:, :, -1:] if pattern.rows == "last" else None
    if bias is not None and mask is not None:
        mask = torch.where(mask, bias, torch.finfo(bias.dtype).min) if mask.dtype == torch.bool else mask + bias
    mask = bias if mask is None else mask
    return mask if mask is None or mask.dtype in (torch.bool, dtype) else mask.float()


def _as_one_row(operand: Tensor) -> Tensor:
    return operand.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2)
