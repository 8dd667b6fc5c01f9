"""Attention in transformers. Ours runs where a module would call their SDPA; the config goes on saying "sdpa"."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import StaticCache, StaticLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tile_dsl.library import autocast_argument
from tile_ops.compat.functions import Redirected, globals_of, named_as, with_globals
from tile_ops.compat.torch_internals import reason_to_call_sdpa
from tile_ops.compat.transformers_internals import chosen_attention
from tile_ops.models.swapping import Status, Swapped
from tile_ops.models.transformers.masks import Pattern, make_mask, pattern_of, used_lengths
from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.ops.attention.arguments import LARGEST_HEAD
from tile_ops.ops.attention.operators import append_to_cache, attention, attention_with_cache, seed_for
from tile_ops.ops.layers.rotary import rotary_op

NAME = "tile"  # means "sdpa"
# Globals of each model's file. The rotary embedding has no other hook.
_FUNCTIONS, _ROTARY = "ALL_ATTENTION_FUNCTIONS", "apply_rotary_pos_emb"


class Attention(Swapped):
    """While the config chooses SDPA, it runs a copy of its `forward` that finds our attention and rotation."""

    _tile_runs = "tile.attention"

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        theirs = original.forward
        ours, rotates = our_forward(theirs)

        def forward(self: Any, *args: Any, **named: Any) -> Any:
            if ours is None or self._tile_is_patched() or not self._tile_is_chosen():
                return original.forward(self, *args, **named)
            return ours(self, *args, **_with_our_appending(named))

        return {"_tile_rotates": rotates, "forward": named_as(theirs, forward)}

    def _tile_is_chosen(self) -> bool:
        return chosen_attention(self) in ("sdpa", NAME)

    def _tile_status(self: Any) -> Status:
        if self._tile_is_chosen():
            return Status(True, f"{self._tile_runs} and tile.rotary" if self._tile_rotates else self._tile_runs)
        chosen = chosen_attention(self)
        kept = ", which gives the attention weights" if chosen == "eager" else ""
        return Status(False, f"the config chooses {chosen!r} attention{kept}; ours runs in place of 'sdpa'")


@cache
def our_forward(forward: Any) -> tuple[Callable[..., Any] | None, bool]:
    """The copy, unless a decorator hides the function, and whether its rotation is ours."""
    named = globals_of(forward)
    ours: dict[str, Any] = {_FUNCTIONS: Redirected(named[_FUNCTIONS], sdpa_attention_forward, attend)}
    if _ROTARY in named and _rotates_halves(named[_ROTARY]):
        ours[_ROTARY] = _rotary_for(named[_ROTARY])
    return with_globals(forward, ours), _ROTARY in ours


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
    # Checkpointing may lose a mask's annotation, and dropout draws differently in packed sequences.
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
    out = attention(*tensors, scaling, softcap, float(dropout), pattern.left, pattern.right, pattern.from_end, False)[0]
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


def _rotary_for(theirs: Any) -> Callable[..., Any]:
    def apply(*args: Any, **named: Any) -> Any:
        if named or len(args) != 4 or not _can_rotate(*args):
            return theirs(*args, **named)
        q, k, cos, sin = args
        return tuple(rotary_op(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (q, k))

    return apply


def _rotates_halves(function: Callable[..., Any]) -> bool:
    """Functions of this name also rotate neighbours, or take other arguments, so it is tried on a sample."""
    values = torch.arange(4 * 2 * 3 * 5 * 8, dtype=torch.float32, device="cpu").square().sin().view(4, 2, 3, 5, 8)
    q, k, cos, sin = values[0], values[1], values[2, :, 0], values[3, :, 0]
    wanted = [x * cos[:, None] + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin[:, None] for x in (q, k)]
    try:
        found = function(q, k, cos, sin)
        return all(torch.allclose(*pair, atol=1e-6) for pair in zip(found, wanted, strict=True))
    except Exception:
        return False


def _can_rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not (q.dim() == k.dim() == 4 and cos.dim() == 3 and cos.shape == sin.shape) or reason_to_fall_back(q, cos):
        return False
    same_rows = q.shape[0] == k.shape[0] and cos.shape[1:] == q.shape[2:] == k.shape[2:]
    # Under autocast the tables stay in float32, and attention would round the result anyway.
    same_dtype = q.dtype == k.dtype == cos.dtype or torch.is_autocast_enabled(q.device.type)
    return same_rows and same_dtype and (cos.shape[0] == 1 or cos.shape[0] == q.shape[0]) and q.shape[3] % 2 == 0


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


def _with_our_appending(named: dict[str, Any]) -> dict[str, Any]:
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


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
