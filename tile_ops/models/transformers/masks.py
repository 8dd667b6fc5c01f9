"""Masks for transformers. Each is the one that its SDPA would get, annotated with a cheaper way to apply it.

A model may slice or combine a mask as it likes: the result has no annotation, and is applied as it stands.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from tile_ops.compat.functions import Redirected, globals_of, with_globals
from tile_ops.compat.torch_internals import assert_async, version_of

_MASKS = "ALL_MASK_ATTENTION_FUNCTIONS"
# These models only ever take keys away from a causal mask.
_CAUSAL_ONLY = {"gemma", "gemma2", "gpt2", "gpt_oss", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3"}


class Pattern(NamedTuple):
    """What stands for a mask. `left`, `right` and `from_end` are as for `torch.ops.tile.attention`."""

    rows: str = "all"  # of the mask that are still needed: "all", "last" or "none"
    left: int = -1
    right: int = -1
    from_end: bool = False
    starts: Tensor | None = None  # of the packed sequences, with the batch flattened
    lengths: Tensor | None = None  # of the part of a static cache that is in use


def with_our_masks(method: Any) -> Callable[..., Any] | None:
    """A model's method, in which masks are annotated. None if it makes no mask."""
    makers = {name: value for name, value in globals_of(method).items() if value is getattr(masking_utils, name, None)}
    ours = {name: copy for name, maker in makers.items() if callable(maker) and (copy := _annotating(maker))}
    return with_globals(method, ours) if ours else None


@cache
def _annotating(maker: Any) -> Callable[..., Any] | None:
    table = globals_of(maker).get(_MASKS)
    ours = Redirected(Redirected(table, masking_utils.sdpa_mask, make_mask), masking_utils.eager_mask, _additive_mask)
    return None if table is None else with_globals(maker, {_MASKS: ours})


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


def _additive_mask(**given: Any) -> Tensor | None:
    """Eager attention's mask, annotated with the boolean one, and whether some query may see no key."""
    with nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False):
        mask: Any = masking_utils.eager_mask(**given)
        if mask is None:
            return None
        visible: Any = mask == 0
    padding, can_read = given.get("attention_mask"), not (is_tracing(mask) or mask.is_meta)
    mask._tile_is_blind = padding is not None and mask.shape[2] > 1 and not (can_read and visible.any(-1).all())
    if padding is not None and can_read and padding.shape[-1] >= mask.shape[3] and padding.all():
        given = {**given, "attention_mask": None}
    visible._tile_pattern, visible._tile_stamp = _find_pattern(visible, given), _stamp(visible)
    mask._tile_visible, mask._tile_stamp = visible, _stamp(mask)
    return mask  # type: ignore[no-any-return]


def as_boolean(mask: Any, has_sinks: bool) -> Any:
    """The mask that means the same, if that is known. With no sink, a query that sees no key averages them all."""
    is_known = mask is not None and hasattr(mask, "_tile_visible") and _is_fresh(mask)
    return mask._tile_visible if is_known and (has_sinks or not mask._tile_is_blind) else mask


def pattern_of(mask: Any) -> Pattern:
    return getattr(mask, "_tile_pattern", Pattern()) if _is_fresh(mask) else Pattern()


def _is_fresh(mask: Tensor) -> bool:
    stamp = getattr(mask, "_tile_stamp", None)
    return stamp is not None and stamp == _stamp(mask)


def used_lengths(mask: Tensor, batch: int) -> Tensor:
    """For each sequence, the number of keys up to the last that some query sees."""
    counts = torch.arange(1, mask.shape[-1] + 1, dtype=torch.int32, device=mask.device)
    return (mask * counts).amax((1, 2, 3)).expand(batch)


def _stamp(mask: Tensor) -> tuple[int, bool]:
    """An annotation holds until the mask is written to. One made in a graph, or outside any, holds only there."""
    if torch.compiler.is_compiling():
        return -1, True
    return version_of(mask), mask.is_cuda and torch.cuda.is_current_stream_capturing()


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
        window = given.get("local_size")
        outside = mask.triu(1) | mask.tril(-window) if window else mask.triu(1)
        assert_async(~outside.any(), "a causal model's mask looks ahead or past its window; pass it with four axes")
        return Pattern(left=window - 1 if window else -1, right=0)
    return Pattern()


def _read_values(mask: Tensor, window: int | None) -> Pattern:
    """Finds packed sequences and sliding windows in square masks. It waits for the device, as transformers has."""
    batch, length, _ = mask.shape
    begins = F.pad(~mask.diagonal(-1, 1, 2), (1, 0), value=True)
    sequence, band = begins.cumsum(1), torch.ones_like(mask[0]).tril_().triu_(1 - (window or length))
    left = window - 1 if window and window < length else -1
    if not torch.equal(mask, band & (sequence[:, :, None] == sequence[:, None, :])):
        return Pattern() if mask.triu(1).any() else Pattern(left=-1 if (mask & ~band).any() else left, right=0)
    starts = F.pad(begins.flatten(), (0, 1), value=True).nonzero()[:, 0].to(torch.int32)
    return Pattern("none", left, 0, starts=starts if len(starts) > batch + 1 else None)
