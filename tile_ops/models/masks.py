"""Masks for transformers. Each is the one that its SDPA would get, with a note of how it can be applied for less.

A model may slice or combine a mask as it likes: the result has no note, and is applied as it stands.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from tile_ops.models.renaming import globals_of, with_globals

Tensor = torch.Tensor

_MASKS = "ALL_MASK_ATTENTION_FUNCTIONS"
# These models only ever take keys away from a causal mask.
_CAUSAL_ONLY = ("gemma", "gemma2", "gpt2", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")


class Pattern(NamedTuple):
    """What stands for a mask. `left`, `right` and `from_end` are as for `torch.ops.tile.attention`."""

    rows: str = "all"  # of the mask that are still needed: "all", "last" or "none"
    left: int = -1
    right: int = -1
    from_end: bool = False
    starts: Tensor | None = None  # of the packed sequences, with the batch flattened
    lengths: Tensor | None = None  # of the part of a static cache that is in use


class _Masks:
    """transformers' table of mask functions, with ours for SDPA's."""

    def __getitem__(self, name: str) -> Any:
        theirs = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[name]
        return make_mask if theirs is masking_utils.sdpa_mask else theirs


def with_our_masks(method: Any) -> Callable[..., Any] | None:
    """A model's method, in which masks get notes. None if it makes no mask."""
    makers = {name: value for name, value in globals_of(method).items() if value is getattr(masking_utils, name, None)}
    ours = {name: noting for name, maker in makers.items() if callable(maker) and (noting := _noting(maker))}
    return with_globals(method, ours) if ours else None


@cache
def _noting(maker: Any) -> Callable[..., Any] | None:
    is_plain = _MASKS in globals_of(maker) and "_global_mapping" not in inspect.unwrap(maker).__code__.co_names
    return with_globals(maker, {_MASKS: _Masks()}) if is_plain else None


def make_mask(**given: Any) -> Tensor | None:
    """The function for `AttentionMaskInterface`."""
    if torch.compiler.is_compiling():
        mask: Any = masking_utils.sdpa_mask(**given)
    else:
        with torch.inference_mode(False):  # so that the mask counts its changes
            mask = masking_utils.sdpa_mask(**given)
    if mask is not None:
        mask._tile_pattern, mask._tile_stamp = _find_pattern(mask, given), _stamp(mask)
    return mask  # type: ignore[no-any-return]


def pattern_of(mask: Tensor) -> Pattern:
    stamp = getattr(mask, "_tile_stamp", None)
    return mask._tile_pattern if stamp is not None and stamp == _stamp(mask) else Pattern()  # type: ignore[attr-defined]


def used_lengths(mask: Tensor, batch: int) -> Tensor:
    """For each sequence, the number of keys up to the last that some query sees."""
    counts = torch.arange(1, mask.shape[-1] + 1, dtype=torch.int32, device=mask.device)
    return (mask * counts).amax((1, 2, 3)).expand(batch)


def _stamp(mask: Tensor) -> tuple[int, bool]:
    """A note holds until the mask is written to. A graph's input may be at any time, so it counts only in its graph."""
    if torch.compiler.is_compiling():
        return -1, True
    return mask._version, mask.is_cuda and torch.cuda.is_current_stream_capturing()


def _find_pattern(mask: Tensor, given: dict[str, Any]) -> Pattern:
    function, rows = given.get("mask_function"), "none" if given.get("attention_mask") is None else "last"
    (batch, _, queries, keys), offset = mask.shape, given.get("q_offset", 0)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern(rows)
    if isinstance(given.get("kv_offset", 0), Tensor) or given.get("kv_offset", 0) != 0:
        return Pattern()
    if function is masking_utils.causal_mask_function:
        if isinstance(offset, Tensor):
            lengths = (offset + queries).reshape(-1).expand(batch).to(torch.int32)
            return Pattern(rows, right=0, from_end=True, lengths=lengths)
        if offset + queries == keys or offset == 0:
            return Pattern(rows, right=0, from_end=bool(offset != 0))
    if queries == 1 or queries != keys:
        return Pattern()
    if not (is_tracing(mask) or mask.is_meta):
        return _read_values(mask[:, 0], given.get("local_size"))
    config = given.get("config")
    is_causal = getattr(config, "model_type", None) in _CAUSAL_ONLY and getattr(config, "is_causal", True)
    if is_causal and not given.get("use_vmap") and "allow_is_bidirectional_skip" not in given:
        torch._assert_async(~mask.triu(1).any(), "a causal model's mask looks ahead; pass it as a tensor of four axes")
        return Pattern(right=0)
    return Pattern()


def _read_values(mask: Tensor, window: int | None) -> Pattern:
    """Finds packed sequences and sliding windows in square masks. It waits for the device, as transformers has."""
    batch, length, _ = mask.shape
    begins = F.pad(~mask.diagonal(-1, 1, 2), (1, 0), value=True)
    sequence, band = begins.cumsum(1), torch.ones_like(mask[0]).tril_().triu_(1 - (window or length))
    if not torch.equal(mask, band & (sequence[:, :, None] == sequence[:, None, :])):
        return Pattern() if mask.triu(1).any() else Pattern(right=0)
    starts = F.pad(begins.flatten(), (0, 1), value=True).nonzero()[:, 0].to(torch.int32)
    left = window - 1 if window and window < length else -1
    return Pattern("none", left, 0, starts=starts if len(starts) > batch + 1 else None)
