"""Attention in transformers. Ours runs where a module would call their SDPA; the config goes on saying "sdpa"."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tile_dsl.library import autocast_argument
from tile_ops.models.masks import Pattern, make_mask, pattern_of, used_lengths
from tile_ops.models.renaming import globals_of, named_as, with_globals
from tile_ops.models.rotary import ROTARY, our_rotary
from tile_ops.models.static_cache import with_our_appending
from tile_ops.models.swapping import Swapped
from tile_ops.nn.fallback import reason_to_call_sdpa, reason_to_fall_back
from tile_ops.ops.attention.arguments import LARGEST_HEAD
from tile_ops.ops.attention.operators import attention, attention_with_cache, seed_for

Tensor = torch.Tensor

NAME = "tile"  # means "sdpa"
FUNCTIONS = "ALL_ATTENTION_FUNCTIONS"


class Attention(Swapped):
    """While the config chooses SDPA, it runs a copy of its `forward` that finds our attention and rotation."""

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        theirs = original.forward
        ours, rotates = _our_forward(theirs)

        def forward(self: Any, *args: Any, **named: Any) -> Any:
            if ours is None or self._tile_is_patched() or self._tile_chosen() not in ("sdpa", NAME):
                return original.forward(self, *args, **named)
            return ours(self, *args, **with_our_appending(named))

        return {"_tile_rotates": rotates, "forward": named_as(theirs, forward)}

    def _tile_chosen(self) -> Any:
        return getattr(getattr(self, "config", None), "_attn_implementation", None)

    def _tile_summary(self: Any) -> str:
        chosen = self._tile_chosen()
        if chosen in ("sdpa", NAME):
            return "tile.attention and tile.rotary" if self._tile_rotates else "tile.attention"
        kept = ", which gives the attention weights" if chosen == "eager" else ""
        return f"the config chooses {chosen!r} attention{kept}; ours runs in place of 'sdpa'"


class _Functions:
    """A table of attention functions, with ours for transformers' SDPA. One that someone else put there stays."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def get_interface(self, name: str, default: Any) -> Any:
        return _ours_for(self.table.get_interface(name, default))

    def __getitem__(self, name: str) -> Any:
        return _ours_for(self.table[name])

    def __getattr__(self, name: str) -> Any:
        return getattr(self.table, name)


def _ours_for(function: Any) -> Any:
    return attend if function is sdpa_attention_forward else function


def reason_to_leave(original: Any) -> str | None:
    return None if _our_forward(original.forward)[0] else "a decorator hides its forward"


@cache
def _our_forward(forward: Any) -> tuple[Callable[..., Any] | None, bool]:
    """The copy, and whether its rotation is ours."""
    named = globals_of(forward)
    rotate = our_rotary(named.get(ROTARY))
    ours = {FUNCTIONS: _Functions(named[FUNCTIONS]), **({ROTARY: rotate} if rotate else {})}
    return with_globals(forward, ours), rotate is not None


def attend(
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
    """Means what transformers' "sdpa" does. Operands are (batch, heads, length, size); the result has length second."""
    reason = reason_to_fall_back(query, None) or reason_to_call_sdpa() or _reason_not_to_attend(query, key, value)
    if reason or not isinstance(module, Attention) or options.get("output_attentions"):
        if reason and isinstance(module, Attention):
            module.fallback = reason
        settings = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
        return sdpa_attention_forward(module, query, key, value, attention_mask, **settings, **options)

    operands = autocast_argument(query), autocast_argument(key), autocast_argument(value)
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    bias, softcap = options.get("position_bias"), options.get("softcap") or 0.0
    trains = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    pattern = _pattern(attention_mask, query, key, is_causal, trains or dropout > 0 or bias is not None)
    # Checkpointing may lose a mask's note, and dropout draws differently in packed sequences.
    if pattern.starts is not None and (dropout > 0 or bias is not None):
        pattern = Pattern(right=0)
    # Under a bias no score is infinite, so a row of padding sees every key, also those after it.
    if bias is not None and pattern.rows != "none":
        pattern = Pattern()
    mask = _mask_to_apply(attention_mask, pattern, bias, operands[0].dtype)

    if pattern.lengths is not None:
        rules = scaling, softcap, pattern.left, pattern.right
        out = attention_with_cache(*operands, pattern.lengths, None, None, None, *rules, 0, 0, mask)[0]
        return out.transpose(1, 2).contiguous(), None
    packed = operands if pattern.starts is None else [_as_one_row(operand) for operand in operands]
    tensors = *packed, mask, None, pattern.starts, pattern.starts, seed_for(dropout, query.device)
    out = attention(*tensors, scaling, softcap, dropout, pattern.left, pattern.right, pattern.from_end, False)[0]
    return out.transpose(1, 2).contiguous().view(query.shape[0], query.shape[2], query.shape[1], value.shape[3]), None


def _reason_not_to_attend(query: Tensor, key: Tensor, value: Tensor) -> str | None:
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


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
