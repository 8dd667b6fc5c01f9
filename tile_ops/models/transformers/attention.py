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
from tile_dsl.library import autocast_argument
from tile_ops.compat.functions import Redirected, globals_of, named_as, with_globals
from tile_ops.compat.torch_internals import is_under_func_transform, reason_to_call_sdpa
from tile_ops.compat.transformers_attention import are_weights_watched
from tile_ops.compat.transformers_internals import chosen_attention
from tile_ops.models.rewriting import rewritten
from tile_ops.models.swapping import Status, Swapped
from tile_ops.models.torch_nn.fusing import fusable_weight
from tile_ops.models.transformers.caches import BATCH, Batch, with_our_caches
from tile_ops.models.transformers.eager import eager_attention_of
from tile_ops.models.transformers.masks import Pattern, as_boolean, make_mask, pattern_of, used_lengths
from tile_ops.models.transformers.projections import HELPERS, ROTARY, Fusions, fuse_projections
from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.ops.attention.arguments import LARGEST_HEAD
from tile_ops.ops.attention.operators import attention, attention_with_cache, seed_for
from tile_ops.ops.layers.rotary import rotary_op

NAME = "tile"  # means "sdpa"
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
        found |= {"_tile_ours": staticmethod(ours), "_tile_adds": ours is not None and bool(fusions.last)}
        return {**found, "forward": named_as(theirs, forward)}

    def _tile_adding(self: Any, residual: Tensor, *args: Any, **named: Any) -> Any:
        if (
            self._tile_is_patched()
            or self._tile_is_wrapped()
            or not self._tile_is_chosen(named.get("output_attentions"))
        ):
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
        return chosen in self._tile_takes and not (chosen == "eager" and (wants_weights or are_weights_watched(self)))

    def _tile_status(self: Any) -> Status:
        if self._tile_is_chosen():
            joined = bool(self._tile_joined())
            rotates = self._tile_rotates and not (joined and self._tile_fusions.rotates)
            return Status(
                True, " and ".join([self._tile_runs, *["tile.qkv_linear"] * joined, *["tile.rotary"] * rotates])
            )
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
    if ROTARY in named and _rotates_halves(named[ROTARY]):
        ours[ROTARY] = _rotary_for(named[ROTARY])
    found = rewritten(forward, partial(fuse_projections, rotates_halves=ROTARY in ours))
    code, fusions = found or (None, Fusions((), False, None))

    def theirs(*args: Any, _tile_residual: Tensor | None = None, **named: Any) -> Any:
        return _added(_tile_residual, forward(*args, **named))

    return OurForward(with_globals(forward, ours, code, theirs), ROTARY in ours, tuple(takes), fusions)


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *rest: Any, **options: Any
) -> Any:
    """Means what transformers' "sdpa" does. Operands are (batch, heads, length, size); the result has length second."""
    reason = reason_to_call_sdpa() or _reason_not_to_attend(query, key, value)
    if not reason and isinstance(module, Attention) and not options.get("output_attentions"):
        return _attend(module, query, key, value, attention_mask, *rest, **options), None
    if options.get("s_aux") is not None:
        cause = reason or ("it gives no weights" if isinstance(module, Attention) else "it is not accelerated")
        message = f"{type(module).__name__} has sinks, which SDPA would drop, and our attention cannot run: {cause}"
        raise TileError(message, remedy='call model.set_attn_implementation("eager")')
    if reason and isinstance(module, Attention):
        module.fallback = reason
    return sdpa_attention_forward(module, query, key, value, attention_mask, *rest, **options)


def _in_place_of(eager: Any, needs_batch: bool = False) -> Callable[..., Any]:
    """An eager attention's masks are added to the scores, and with none it looks both ways."""

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
        is_transformed = not torch.compiler.is_compiling() and is_under_func_transform()
        reason = (
            "it was under a transform of torch.func" if is_transformed else _reason_not_to_attend(query, key, value)
        )
        if reason or (needs_batch and not isinstance(options.get(BATCH), Batch)):
            module.fallback = reason or "the paged cache was compiled, or is of another kind"
            return eager(module, query, key, value, attention_mask, **options)
        is_causal = attention_mask is not None and getattr(module, "is_causal", True)
        mask = as_boolean(attention_mask, has_sinks=options.get("s_aux") is not None)
        return _attend(module, query, key, value, mask, **{**options, "is_causal": is_causal}), None

    return attend


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> Tensor:
    bias, softcap, sinks = options.get("position_bias"), options.get("softcap") or 0.0, options.get("s_aux")
    sinks, batch, table = sinks if sinks is None else sinks.flatten(), options.get(BATCH), None
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (query, key, value, sinks))
    if isinstance(batch, Batch) and attention_mask is batch.mask and bias is None and not dropout:
        key, value, table = batch.operands(key, value)
        operands = autocast_argument(query), autocast_argument(key), autocast_argument(value)
        starts = batch.query_starts, batch.key_starts
        if batch.reads:
            rules = scaling, softcap, batch.left, 0, 0, 0, None
            out: Tensor = attention_with_cache(*operands, None, None, table, None, *rules, sinks, *starts)[0]
        else:
            out = attention(
                *operands, None, None, *starts, None, scaling, softcap, 0.0, batch.left, 0, True, False, sinks
            )[0]
        return out.transpose(1, 2).contiguous()

    operands = autocast_argument(query), autocast_argument(key), autocast_argument(value)
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    pattern = _pattern(attention_mask, query, key, is_causal, trains or dropout > 0 or bias is not None)
    # Checkpointing may lose a mask's annotation, and dropout draws differently in packed sequences.
    if pattern.starts is not None and (dropout > 0 or bias is not None):
        pattern = Pattern(right=0)
    # Under a bias no score is infinite, so a row of padding sees every key, also those after it.
    if bias is not None and pattern.rows != "none":
        pattern = Pattern()
    mask = _mask_to_apply(attention_mask, pattern, bias, operands[0].dtype)

    if pattern.lengths is not None:
        window = pattern.left, pattern.right
        out = attention_with_cache(
            *operands, pattern.lengths, None, None, None, scaling, softcap, *window, 0, 0, mask, sinks
        )[0]
        return out.transpose(1, 2).contiguous()
    packed = operands if pattern.starts is None else [_as_one_row(operand) for operand in operands]
    tensors = *packed, mask, None, pattern.starts, pattern.starts, seed_for(dropout, query.device)
    out = attention(
        *tensors, scaling, softcap, float(dropout), pattern.left, pattern.right, pattern.from_end, False, sinks
    )[0]
    return out.transpose(1, 2).contiguous().view(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


def _reason_not_to_attend(query: Tensor, key: Tensor, value: Tensor) -> str | None:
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


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
