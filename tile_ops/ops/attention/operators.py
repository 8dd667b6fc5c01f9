"""Defines `torch.ops.tile.attention`, `attention_with_cache` and `append_to_cache`, and those of the gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from tile_ops.ops.attention import arguments, launch
from tile_ops.ops.attention.arguments import TENSOR_COUNT, Cache, Call, refuse
from tile_ops.ops.dispatch import has_tangent
from tile_ops.ops.registration import declare, implement, library

Tensor = torch.Tensor

_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? slopes, Tensor? query_starts, Tensor? key_starts, "
    "Tensor? seed, float? scale, float softcap, float dropout, int left, int right, bool from_end, bool deterministic"
)
_SCHEMAS = {
    "attention": f"({_CALL}) -> (Tensor, Tensor)",
    "_attention_with_remainder": f"({_CALL}) -> (Tensor, Tensor, Tensor)",
    "_attention_backward": (
        f"(Tensor out, Tensor lse, Tensor? lost, Tensor grad_out, Tensor? grad_lse, bool trains_mask, {_CALL})"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    ),
    "attention_with_cache": (
        "(Tensor query, Tensor key, Tensor value, Tensor? lengths, Tensor? entries, Tensor? table, Tensor? slopes, "
        "float? scale, float softcap, int left, int right, SymInt appended, int splits, "
        "Tensor? mask=None) -> (Tensor, Tensor)"
    ),
    "append_to_cache": (
        "(Tensor(a!) keys, Tensor(b!) values, Tensor new_keys, Tensor new_values, Tensor lengths, Tensor? entries, "
        "Tensor? table) -> ()"
    ),
}
_SAVED_COUNT = 6  # arguments of the gradient's operator, before the call's own


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[Tensor, Tensor]:
        call, lost = Call(*given), None
        with torch._C._AutoDispatchBelowAutograd():
            if call.has_additive_mask:
                out, lse, lost = torch.ops.tile._attention_with_remainder.default(*call)
            else:
                out, lse = attention(*call)
        ctx.save_for_backward(out, lse, lost, *call[:TENSOR_COUNT])
        ctx.settings = call[TENSOR_COUNT:]
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, lost, *tensors = ctx.saved_tensors
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        backward = torch.ops.tile._attention_backward.default
        mask, trains_mask = tensors[3], ctx.needs_input_grad[3]
        *gradients, grad_mask = backward(out, lse, lost, grad_out, grad_lse, trains_mask, *tensors, *ctx.settings)
        gradients.append(grad_mask.sum_to_size(mask.shape).to(mask.dtype) if trains_mask else None)
        return *gradients, *[None] * (len(Call._fields) - len(gradients))


class _Undifferentiable(torch.autograd.Function):
    """Keeps results in the graph, so that asking for their gradient raises and does not give zeros."""

    @staticmethod
    def forward(ctx: Any, op: Any, refusal: tuple[str, str], *given: Any) -> Any:
        ctx.refusal = refusal
        with torch._C._AutoDispatchBelowAutograd():
            return op(*given)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise refuse(*ctx.refusal)


def _needs_gradient(tensors: tuple[Any, ...]) -> bool:
    if forward_ad._current_level >= 0 and any(isinstance(item, Tensor) and has_tangent(item) for item in tensors):
        raise refuse("there is no forward-mode derivative", "use torch's attention with its math back end")
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def _differentiable_attention(*given: Any) -> Any:
    if not _needs_gradient(given[:TENSOR_COUNT]):
        with torch._C._AutoDispatchBelowAutograd():
            return attention(*given)
    slopes = Call(*given).slopes
    if slopes is not None and slopes.requires_grad:
        raise refuse("`alibi_slopes` requires a gradient", "detach it; to train a bias, pass that as `attn_mask`")
    return _Attention.apply(*given)  # type: ignore[no-untyped-call]


def _without_gradient(name: str, *refusal: str) -> Callable[..., Any]:
    op = getattr(torch.ops.tile, name).default

    def run(*given: Any) -> Any:
        if _needs_gradient(given):
            return _Undifferentiable.apply(op, refusal, *given)  # type: ignore[no-untyped-call]
        with torch._C._AutoDispatchBelowAutograd():
            return op(*given)

    return run


def _append_below_autograd(*given: Any) -> None:
    """As with any write in place, a graph that has saved the cache is no longer valid."""
    with torch._C._AutoDispatchBelowAutograd():
        append_to_cache(*given)
    torch.autograd.graph.increment_version(given[:2])


def _fake_attention(count: int) -> Callable[..., tuple[Tensor, ...]]:
    def fake(*given: Any) -> tuple[Tensor, ...]:
        arguments.check(Call(*given))
        return tuple(arguments.new_results(Call(*given), count))

    return fake


def _backward(*given: Any) -> tuple[Tensor, ...]:
    return tuple(launch.backward(Call(*given[_SAVED_COUNT:]), *given[:_SAVED_COUNT]))


def _fake_backward(*given: Any) -> tuple[Tensor, ...]:
    return tuple(arguments.new_gradients(Call(*given[_SAVED_COUNT:]), given[_SAVED_COUNT - 1]))


def _cached_call(*given: Any) -> tuple[Call, Cache, int, int]:
    query, key, value, lengths, entries, table, slopes, scale, softcap, left, right, appended, splits, *mask = given
    if splits < 0:
        raise refuse(f"`num_splits` is {splits}", "pass a positive number, or 0 to have it chosen")
    call = Call(query, key, value, slopes=slopes, scale=scale, softcap=softcap, left=left, right=right, from_end=True)
    return call._replace(mask=mask[0]) if mask else call, Cache(lengths, entries, table), appended, splits


def check_with_cache(*given: Any) -> Call:
    """Refuses what `attention_with_cache` would."""
    call, cache, _, _ = _cached_call(*given)
    arguments.check(call, cache)
    return call


def _fake_with_cache(*given: Any) -> tuple[Tensor, ...]:
    return tuple(arguments.new_results(check_with_cache(*given)))


def _on_cache(function: Callable[..., None]) -> Callable[..., None]:
    return lambda *given: function(*given[:4], Cache(*given[4:]))


def _register(name: str, on_device: Callable[..., Any], fake: Callable[..., Any], autograd: Callable[..., Any]) -> None:
    implement(name, on_device, fake)
    library.impl(name, autograd, "Autograd")


declare(_SCHEMAS, torch.Tag.needs_exact_strides)

attention = torch.ops.tile.attention.default
attention_with_cache = torch.ops.tile.attention_with_cache.default
append_to_cache = torch.ops.tile.append_to_cache.default

_register(
    "attention", lambda *given: tuple(launch.forward(Call(*given))), _fake_attention(2), _differentiable_attention
)
_register(
    "_attention_with_remainder",
    lambda *given: tuple(launch.forward(Call(*given), keeps_lost=True)),
    _fake_attention(3),
    _without_gradient("_attention_with_remainder", "this operator is private", "call torch.ops.tile.attention"),
)
_register(
    "_attention_backward",
    _backward,
    _fake_backward,
    _without_gradient("_attention_backward", "there is no second derivative", "use torch's math back end"),
)
_register(
    "attention_with_cache",
    lambda *given: tuple(launch.with_cache(*_cached_call(*given))),
    _fake_with_cache,
    _without_gradient("attention_with_cache", "attention over a cache has no gradient", "train with flash_attn_func"),
)
_register("append_to_cache", _on_cache(launch.append), _on_cache(arguments.check_append), _append_below_autograd)


def seed_for(dropout: float, device: torch.device) -> Tensor | None:
    """Drawn by an ordinary random operator, which CUDA graphs, torch.compile and checkpointing know how to replay."""
    return torch.randint(-(2**62), 2**62, (1,), dtype=torch.int64, device=device) if dropout > 0 else None
