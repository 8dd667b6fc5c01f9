"""Attention in transformers. Ours runs where a module would call their SDPA; the config goes on saying "sdpa"."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tile_dsl import TileError
from tile_ops.compat.checkpointing import as_in_forward
from tile_ops.compat.functions import Redirected, globals_of, named_as, with_globals
from tile_ops.compat.torch_internals import is_under_func_transform, reason_to_call_sdpa, reason_to_use_math
from tile_ops.compat.transformers_attention import SDPA_IGNORES_CAPS, are_weights_watched
from tile_ops.compat.transformers_internals import chosen_attention
from tile_ops.models.rewriting import rewritten
from tile_ops.models.swapping import Status, Swapped
from tile_ops.models.torch_nn.fusing import fusable_weight
from tile_ops.models.transformers.attending import reason_not_to_attend, run_attention
from tile_ops.models.transformers.caches import BATCH, Batch, with_our_caches
from tile_ops.models.transformers.eager import eager_attention_of
from tile_ops.models.transformers.masks import as_boolean, make_mask
from tile_ops.models.transformers.projections import HELPERS, ROTARY, Fusions, fuse_projections
from tile_ops.models.transformers.rotation import rotary_for, rotates_halves

NAME = "tile"  # means "sdpa", with sinks and soft caps
_PAGED_EAGER = "paged|eager"  # what continuous batching chooses in place of "eager"
# A global of each model's file, as the rotary embedding is, which has no other hook.
_FUNCTIONS = "ALL_ATTENTION_FUNCTIONS"


class Attention(Swapped):
    """While the config chooses SDPA, it runs a copy of its `forward` that finds our attention and rotation.

    So it does for eager attention with sinks or a soft cap, while no one asks for the weights.
    """

    _tile_runs = "tile.attention"
    _tile_takes: ClassVar[tuple[str, ...]]  # the config's choices
    _tile_fusions: ClassVar[Fusions]

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        theirs = original.forward
        ours, rotates, takes, fusions = our_forward(theirs)

        def forward(self: Any, *args: Any, **named: Any) -> Any:
            if ours is None or self._tile_is_patched() or not self._tile_is_chosen(named.get("output_attentions")):
                return original.forward(self, *args, **named)
            return ours(self, *args, **with_our_caches(named))

        found: dict[str, Any] = {"_tile_rotates": rotates, "_tile_takes": takes, "_tile_fusions": fusions}
        found |= {"_tile_ours": ours and staticmethod(ours), "_tile_adds": ours is not None and bool(fusions.last)}
        found["_tile_returns_tuple"] = True
        return {**found, "forward": named_as(theirs, forward)}

    def _tile_adding(self: Any, residual: Tensor, *args: Any, **named: Any) -> Any:
        is_ours = not (self._tile_is_patched() or self._tile_is_wrapped())
        if not (is_ours and self._tile_is_chosen(named.get("output_attentions"))):
            return _added(residual, self.forward(*args, **named))
        return self._tile_ours(self, *args, **with_our_caches(named), _tile_residual=residual)

    def _tile_last(self) -> Any:
        return getattr(self, str(self._tile_fusions.last), None)

    def _tile_joined(self) -> list[Any]:
        """The dense projections that are one call now."""
        layers = [getattr(self, name, None) for name in self._tile_fusions.joined]
        return layers if all(fusable_weight(layer) is not None for layer in layers) else []

    def _tile_is_chosen(self, wants_weights: bool | None = None) -> bool:
        chosen = chosen_attention(self)
        if chosen == "eager" and (wants_weights or as_in_forward("watched", are_weights_watched(self))):
            return False
        return chosen in self._tile_takes

    def _tile_status(self: Any) -> Status:
        if self._tile_is_chosen():
            joined = bool(self._tile_joined())
            rotates = self._tile_rotates and not (joined and self._tile_fusions.rotates)
            return Status(True, self._tile_runs + " and tile.qkv_linear" * joined + " and tile.rotary" * rotates)
        chosen = chosen_attention(self)
        if chosen in self._tile_takes:
            return Status(False, "it has a hook, which eager attention gives the attention weights")
        kept = ", which gives the attention weights" if chosen == "eager" else ""
        return Status(False, f"the config chooses {chosen!r} attention{kept}; ours runs in place of 'sdpa'")


def _added(residual: Tensor | None, results: Any) -> Any:
    return results if residual is None else (residual + results[0], *results[1:])


class OurForward(NamedTuple):
    function: Callable[..., Any] | None  # None if a decorator hides theirs
    rotates: bool  # with our kernel
    takes: tuple[str, ...]
    fusions: Fusions


@cache
def our_forward(forward: Any) -> OurForward:
    named, takes = globals_of(forward), ["sdpa", NAME]
    table = Redirected(named[_FUNCTIONS], sdpa_attention_forward, attend)
    if eager := eager_attention_of(forward):
        table, takes = Redirected(table, eager, _in_place_of(eager)), [*takes, "eager"]
        if paged := named[_FUNCTIONS].get(_PAGED_EAGER):
            table, takes = Redirected(table, paged, _in_place_of(paged, needs_batch=True)), [*takes, _PAGED_EAGER]
    ours: dict[str, Any] = {_FUNCTIONS: table, **HELPERS}
    if ROTARY in named and rotates_halves(named[ROTARY]):
        ours[ROTARY] = rotary_for(named[ROTARY])
    found = rewritten(forward, partial(fuse_projections, rotates_halves=ROTARY in ours))
    code, fusions = found or (None, Fusions((), False, None))

    def theirs(*args: Any, _tile_residual: Tensor | None = None, **named: Any) -> Any:
        return _added(_tile_residual, forward(*args, **named))

    replaced = [each for each in (eager, ours.get(ROTARY) and named[ROTARY]) if each]
    return OurForward(with_globals(forward, ours, code, theirs, replaced), ROTARY in ours, tuple(takes), fusions)


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *rest: Any, **options: Any
) -> Any:
    """Means what transformers' "sdpa" does. Operands are (batch, heads, length, size); the result has length second."""
    if SDPA_IGNORES_CAPS and "softcap" in options and chosen_attention(module) == "sdpa":
        del options["softcap"]
    reason = reason_to_call_sdpa() or reason_not_to_attend(query, key, value)
    if not reason and isinstance(module, Attention) and not options.get("output_attentions"):
        return run_attention(module, query, key, value, attention_mask, *rest, **options), None
    if options.get("s_aux") is not None or options.get("softcap"):
        extra = "a soft cap" if options.get("s_aux") is None else "sinks"
        cause = reason or ("it gives no weights" if isinstance(module, Attention) else "it is not accelerated")
        message = f"{type(module).__name__} has {extra}, which SDPA would drop, and our attention cannot run: {cause}"
        raise TileError(message, remedy='call model.set_attn_implementation("eager")')
    if reason and isinstance(module, Attention):
        module._tile_fallback = reason
    return sdpa_attention_forward(module, query, key, value, attention_mask, *rest, **options)


def _in_place_of(eager: Any, needs_batch: bool = False) -> Callable[..., Any]:
    """An eager attention's masks are added to the scores, and with none it looks both ways."""

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
        is_transformed = not torch.compiler.is_compiling() and is_under_func_transform()
        reason = "it was under torch.func" if is_transformed else reason_not_to_attend(query, key, value)
        reason = reason or as_in_forward("math", reason_to_use_math())
        if reason or (needs_batch and not isinstance(options.get(BATCH), Batch)):
            module._tile_fallback = reason or "the paged cache was compiled, or is of another kind"
            return eager(module, query, key, value, attention_mask, **options)
        is_causal = attention_mask is not None and getattr(module, "is_causal", True)
        mask = as_boolean(attention_mask, has_sinks=options.get("s_aux") is not None)
        return run_attention(module, query, key, value, mask, **{**options, "is_causal": is_causal}), None

    return attend


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
