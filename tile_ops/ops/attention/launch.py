"""Runs the attention kernels on real tensors. What depends only on shapes is checked and worked out once."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from tile_dsl import cdiv
from tile_dsl.library import target_override
from tile_ops.kernels.attention.append import append_to_cache
from tile_ops.kernels.attention.backward import attention_backward
from tile_ops.kernels.attention.constants import Variant
from tile_ops.kernels.attention.decode import attention_decode
from tile_ops.kernels.attention.forward import attention_forward
from tile_ops.ops import tuning
from tile_ops.ops.attention import arguments, tiling, triton_tiles
from tile_ops.ops.attention.arguments import LONGEST, Cache, Call
from tile_ops.ops.machine import machine_for

Tensor = torch.Tensor
Made = TypeVar("Made")
Tensors = Sequence[Tensor | None]

_MOST_PLANS = 4096
_NO_CACHE = Cache()


class _Plan(NamedTuple):
    """A kernel, with its scalar arguments."""

    launch: Callable[..., Any]
    scalars: tuple[float, ...]

    def run(self, tensors: Tensors) -> None:
        self.launch(*[tensor for tensor in tensors if tensor is not None], *self.scalars)


_plans: dict[Hashable, Any] = {}
tuning.on_change(_plans.clear)


def _remembered(make: Callable[[], Made], tensors: Tensors, *settings: Hashable) -> Made:
    kinds = [tensor if tensor is None else (tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
    key = (*settings, *kinds, target_override())
    try:
        return _plans[key]  # type: ignore[no-any-return]
    except KeyError:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
    made = _plans[key] = make()
    return made


def _plan(kernel: Any, tensors: Tensors, scalars: tuple[float, ...], **constants: Any) -> _Plan:
    return _Plan(kernel.compile(*tensors, *scalars, **constants).launch, scalars)


def _problem(call: Call, cache: Cache = _NO_CACHE) -> tiling.Problem | None:
    """None if there are no scores."""
    (batch, heads, queries, dim), (_, key_heads, keys, value_dim) = call.query.shape, call.value.shape
    keys *= 1 if cache.table is None else cache.table.shape[1]
    if 0 in (batch, heads, queries, keys, len(call.key)) or (call.key_starts is not None and len(call.key_starts) == 1):
        return None
    # A single query that stands at the last key has nothing ahead of it.
    looks_ahead = call.right >= 0 and not (call.from_end and queries == 1)
    widths = tiling.width(dim), tiling.width(value_dim)
    variant = Variant(dim, value_dim, *widths, call.left >= 0, looks_ahead, call.softcap > 0, _scale(call) > 0)
    is_packed, is_heavy = call.query_starts is not None, call.mask is not None or call.seed is not None
    sizes = batch, heads, key_heads, queries, keys
    machine = machine_for(call.query.device)
    variant = triton_tiles.padded(variant) if machine.uses_triton else variant
    has_slopes = call.slopes is not None
    return tiling.Problem(variant, call.query.element_size(), *sizes, is_packed, is_heavy, has_slopes, machine)


def _for_tcgen05(problem: tiling.Problem) -> tiling.Problem:
    """TMA needs rows of whole 16 bytes."""
    variant = problem.variant
    if not problem.machine.has_tcgen05 or problem.element_bytes != 2 or variant.dim % 8 or variant.value_dim % 8:
        return problem
    return problem._replace(variant=triton_tiles.padded(variant), machine=problem.machine.for_tcgen05())


def _tuning_key(stage: str, call: Call, problem: tiling.Problem, *details: Hashable) -> tuning.Key:
    """The log-sum-exp residual differs between tilings, and so is not compared."""
    sizes = map(tuning.rounded, (problem.batch, problem.queries, problem.keys, max(call.left, 0), max(call.right, 0)))
    kind = problem.heads, problem.key_heads, problem.variant, call.query.dtype, problem.is_packed, problem.is_heavy
    compared = 2 if stage == "forward" else 0
    return tuning.Key(f"attention_{stage}", call.query.device, (*sizes, *kind, *details), compared)


def _scale(call: Call) -> float:
    return float(call.query.shape[3] ** -0.5 if call.scale is None else call.scale)


def _window(call: Call) -> tuple[int, int, int]:
    return min(call.left, LONGEST), min(call.right, LONGEST), int(call.from_end)


def _modifiers(call: Call) -> tuple[Tensor | None, Tensor | None]:
    """The mask and the slopes, as views with all the axes that the kernels give them."""
    mask, slopes = call.mask, call.slopes
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
        # With an axis of stride 0, a mask would not count as aligned.
        mask = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride()[:3])]
        mask = mask.expand(-1, -1, -1, call.key.shape[2])
    return mask, slopes if slopes is None or slopes.dim() == 2 else slopes[None]


def _tiles(length: int, size: int, starts: Tensor | None) -> int:
    return cdiv(length, size) if starts is None else length // size + len(starts) - 1


def _describe(call: Call, cache: Cache = _NO_CACHE) -> tiling.Problem | None:
    def make() -> tiling.Problem | None:
        arguments.check(call, cache)
        return _problem(call, cache)

    return _remembered(make, (*call.tensors, *cache), "check", call.settings)


def _fill_as_unseen(results: list[Tensor], sinks: Tensor | None = None) -> list[Tensor]:
    for result, value in zip(results, (0, -math.inf, 0), strict=False):
        result.fill_(value)
    if sinks is not None:
        results[1].copy_(sinks[:, None])
    return results


@tuning.searchable
def forward(call: Call, keeps_residual: bool = False) -> list[Tensor]:
    """The output and the log-sum-exp; with `keeps_residual`, also what rounding took from that."""
    problem = _describe(call)
    results = arguments.new_results(call, 3 if keeps_residual else 2)
    if problem is None:
        return _fill_as_unseen(results, call.sinks)
    if problem.is_packed:
        _fill_as_unseen(results)  # a row may belong to no sequence
    has_few_queries = problem.queries * problem.group <= tiling.DECODE_ROWS
    if has_few_queries and not (problem.is_packed or keeps_residual or call.seed is not None):
        return _decode(call, _NO_CACHE, problem, results, appended=0, splits=0)
    problem, residual = _for_tcgen05(problem), results[2] if keeps_residual else None
    optional = residual, call.query_starts, call.key_starts, *_modifiers(call), call.seed, call.sinks
    tensors = (*call[:3], *results[:2], *optional)

    def make() -> _Plan:
        chosen = tiling.forward(problem, _tuning_key("forward", call, problem))
        items = problem.batch * problem.heads * _tiles(problem.queries, chosen.tile.rows, call.query_starts)
        paired = chosen.persistent and problem.is_triangle
        grid = tiling.workers(problem, chosen, cdiv(items, 2) if paired else items), chosen.together
        scalars = _scale(call), call.softcap, call.dropout, *_window(call), *grid
        return _plan(attention_forward, tensors, scalars, variant=problem.variant, tile=chosen.tile, paired=paired)

    _remembered(make, optional, "forward", problem, call.query.dtype, call.settings).run(tensors)
    return results


@tuning.searchable
def backward(
    call: Call,
    out: Tensor,
    lse: Tensor,
    residual: Tensor | None,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    trains_mask: bool,
) -> list[Tensor]:
    problem, gradients = _describe(call), arguments.new_gradients(call, trains_mask)
    if problem is None or problem.is_packed:
        for gradient in gradients:
            gradient.zero_()
    if problem is None:
        return gradients
    problem, grad_mask = _for_tcgen05(problem), gradients[3].zero_() if trains_mask else None
    optional = grad_mask, grad_lse, residual, call.query_starts, call.key_starts, *_modifiers(call), call.seed
    tensors = (*call[:3], out, lse, grad_out, *gradients[:3], *optional)
    in_order = call.deterministic or torch.are_deterministic_algorithms_enabled()
    if in_order and grad_mask is not None and grad_mask.shape[:3] != lse.shape:
        message = "the gradient of a broadcast `attn_mask` is summed with atomics, which is not deterministic"
        raise arguments.refuse(message, "expand the mask to the shape of the scores")

    def make() -> _Plan:
        chosen = tiling.backward(problem, _tuning_key("backward", call, problem, in_order))
        items = problem.batch * problem.key_heads * _tiles(problem.keys, chosen.tile.columns, call.key_starts)
        grid = tiling.workers(problem, chosen, items), chosen.together
        scalars = _scale(call), call.softcap, call.dropout, *_window(call), *grid
        has_all_keys = tiling.has_all_keys(problem, chosen.tile)
        query_tile = None if has_all_keys else tiling.query_gradient(problem, chosen.tile, in_order)
        constants = {"variant": tiling.backward_variant(problem), "tile": chosen.tile, "query_tile": query_tile}
        return _plan(attention_backward, tensors, scalars, **constants, has_all_keys=has_all_keys)

    _remembered(make, optional, "backward", problem, out.dtype, in_order, call.settings).run(tensors)
    return gradients


@tuning.searchable
def with_cache(call: Call, cache: Cache, appended: int, splits: int) -> list[Tensor]:
    problem, results = _describe(call, cache), arguments.new_results(call)
    if problem is None:
        return _fill_as_unseen(results, call.sinks)
    if call.query_starts is not None:  # it is tiled as a batch of average sequences would be
        count = len(call.query_starts) - 1
        keys = cdiv(problem.keys, count) if cache.table is None else problem.keys
        problem = problem._replace(batch=count, queries=cdiv(problem.queries, count), keys=keys)
        _fill_as_unseen(results)
    return _decode(call, cache, problem, results, appended, splits)


def _decode(
    call: Call, cache: Cache, problem: tiling.Problem, results: list[Tensor], appended: int, splits: int
) -> list[Tensor]:
    optional = (*cache, *_modifiers(call), call.sinks, call.query_starts, call.key_starts)
    tensors = (*call[:3], *results, *optional)
    page = 0 if cache.table is None else call.key.shape[2]
    if problem.queries * problem.group > tiling.DECODE_ROWS:
        problem = _for_tcgen05(problem)

    def make() -> _Plan:
        chosen = tiling.decode(problem, page, splits, _tuning_key("decode", call, problem, page))
        scalars = _scale(call), call.softcap, *_window(call), appended, chosen.splits
        constants = {"variant": problem.variant, "tile": chosen.tile, "group": problem.group, "page": page}
        return _plan(attention_decode, tensors, scalars, **constants, is_split=chosen.splits > 1)

    settings = problem, call.query.dtype, call.settings, page, appended, splits
    _remembered(make, optional, "decode", *settings).run(tensors)
    return results


def append(keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, cache: Cache) -> None:
    """The four tensors have the axes (batch, length, heads, head size)."""
    given = keys, values, new_keys, new_values
    _remembered(lambda: arguments.check_append(*given, cache), (*given, *cache), "check append")
    if new_keys.numel() == 0:
        return
    # Two views of one tensor may interleave, and a kernel may not write to two tensors that seem to overlap.
    if keys.untyped_storage().data_ptr() == values.untyped_storage().data_ptr():
        _append((new_keys, None, keys, None, *cache))
        _append((new_values, None, values, None, *cache))
    else:
        _append((new_keys, new_values, keys, values, *cache))


def _append(tensors: Any) -> None:
    sizes = tensors[0].shape[3], 0 if tensors[1] is None else tensors[1].shape[3]
    _remembered(lambda: _plan(append_to_cache, tensors, (), dim=sizes[0], value_dim=sizes[1]), tensors, "append").run(
        tensors
    )
