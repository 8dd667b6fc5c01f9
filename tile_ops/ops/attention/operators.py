"""Defines `torch.ops.tile.attention`, `attention_with_cache` and `append_to_cache`, and those of the gradient."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from tile_dsl import custom_op
from tile_ops.kernels.attention.sinks import sink_gradient
from tile_ops.ops.attention import arguments, launch
from tile_ops.ops.attention.arguments import Cache, Call, refuse

Tensor = torch.Tensor

_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? slopes, Tensor? query_starts, Tensor? key_starts, "
    "Tensor? seed, float? scale, float softcap, float dropout, int left, int right, bool from_end, bool deterministic"
)
_SINKS = "Tensor? sinks=None"
_SAVED = "Tensor out, Tensor lse, Tensor? lost, Tensor grad_out, Tensor? grad_lse, bool trains_mask"
_SAVED_COUNT = 6


@custom_op(schema=f"({_CALL}, {_SINKS}) -> (Tensor, Tensor)", reserved=True, replay=True)
def attention(*given: Any) -> tuple[Tensor, ...]:
    return tuple(launch.forward(Call(*given)))


@custom_op(schema=f"({_CALL}, {_SINKS}) -> (Tensor, Tensor, Tensor)", reserved=True, replay=True)
def _attention_with_remainder(*given: Any) -> tuple[Tensor, ...]:
    return tuple(launch.forward(Call(*given), True))


def _fake_attention(*given: Any, count: int = 2) -> list[Tensor]:
    arguments.check(Call(*given))
    return arguments.new_results(Call(*given), count)


attention.fake(_fake_attention)
_attention_with_remainder.fake(lambda *given: _fake_attention(*given, count=3))


@attention.forward
def _forward(needs_grad: set[str], **given: Any) -> tuple[Any, dict[str, Tensor]] | None:
    if "slopes" in needs_grad:
        raise refuse("`alibi_slopes` requires a gradient", "detach it; to train a bias, pass that as `attn_mask`")
    if given["mask"] is None or given["mask"].dtype == torch.bool:
        return None
    out, lse, residual = _attention_with_remainder(*given.values())
    return (out, lse), {"residual": residual}


@attention.backward(materialize_grads=False)
def _gradients(
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    output: tuple[Tensor, Tensor],
    needs_grad: set[str],
    residual: Tensor | None = None,
    **given: Any,
) -> dict[str, Tensor]:
    grad_out = torch.zeros_like(output[0]) if grad_out is None else grad_out
    saved = *output, residual, grad_out, grad_lse, "mask" in needs_grad
    query, key, value, mask = _attention_backward(*saved, *[given[name] for name in Call._fields[:-1]])
    mask = mask.sum_to_size(given["mask"].shape) if "mask" in needs_grad else None
    found = {"query": query, "key": key, "value": value, "mask": mask}
    if "sinks" in needs_grad:
        grad_lse = torch.zeros_like(output[1]) if grad_lse is None else grad_lse
        found["sinks"] = sink_gradient(given["sinks"], *output, grad_out, grad_lse).sum((0, 2))
    return found


@custom_op(schema=f"({_SAVED}, {_CALL}) -> (Tensor, Tensor, Tensor, Tensor)", reserved=True, replay=True)
def _attention_backward(*given: Any) -> tuple[Tensor, ...]:
    return tuple(launch.backward(Call(*given[_SAVED_COUNT:]), *given[:_SAVED_COUNT]))


@_attention_backward.fake
def _fake_backward(*given: Any) -> list[Tensor]:
    return arguments.new_gradients(Call(*given[_SAVED_COUNT:]), given[_SAVED_COUNT - 1])


@_attention_backward.backward
def _no_second_derivative(*gradients: Tensor) -> NoReturn:
    raise refuse(
        "there is no second derivative", 'use torch\'s math back end, or give `accelerate` such as skip="self_attn"'
    )


def _cached_call(*given: Any) -> tuple[Call, Cache, int, int]:
    query, key, value, lengths, entries, table, slopes, scale, softcap, left, right, appended, splits, *later = given
    mask, sinks, query_starts, key_starts = later
    if splits < 0:
        raise refuse(f"`num_splits` is {splits}", "pass a positive number, or 0 to have it chosen")
    tensors = query, key, value, mask, slopes, query_starts, key_starts, None
    call = Call(*tensors, scale, softcap, 0.0, left, right, True, False, sinks)
    return call, Cache(lengths, entries, table), appended, splits


def check_with_cache(*given: Any) -> Call:
    """Refuses what `attention_with_cache` would."""
    call, cache, _, _ = _cached_call(*given)
    arguments.check(call, cache)
    return call


@custom_op(
    schema="(Tensor query, Tensor key, Tensor value, Tensor? lengths, Tensor? entries, Tensor? table, Tensor? slopes, "
    "float? scale, float softcap, int left, int right, SymInt appended, int splits, Tensor? mask=None, "
    f"{_SINKS}, Tensor? query_starts=None, Tensor? key_starts=None) -> (Tensor, Tensor)",
    reserved=True,
    replay=True,
)
def attention_with_cache(*given: Any) -> tuple[Tensor, ...]:
    return tuple(launch.with_cache(*_cached_call(*given)))


@attention_with_cache.backward
def _no_gradient(*gradients: Tensor) -> NoReturn:
    raise refuse("attention over a cache has no gradient", "train with flash_attn_func")


@custom_op(
    schema="(Tensor(a!) keys, Tensor(b!) values, Tensor new_keys, Tensor new_values, Tensor lengths, Tensor? entries, "
    "Tensor? table) -> ()",
    nondifferentiable=["keys", "values"],
    reserved=True,
)
def append_to_cache(keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, *cache: Any) -> None:
    launch.append(keys, values, new_keys, new_values, Cache(*cache))


attention_with_cache.fake(lambda *given: arguments.new_results(check_with_cache(*given)))
append_to_cache.fake(lambda keys, values, k, v, *cache: arguments.check_append(keys, values, k, v, Cache(*cache)))


def seed_for(dropout: float, device: torch.device) -> Tensor | None:
    """Drawn by an ordinary random operator, which CUDA graphs, torch.compile and checkpointing know how to replay."""
    return torch.randint(-(2**62), 2**62, (1,), dtype=torch.int64, device=device) if dropout > 0 else None
