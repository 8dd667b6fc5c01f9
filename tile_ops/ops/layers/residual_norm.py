"""Defines `linear_add` with the next norm, for dense and quantised weights. Their backward passes multiply again."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from tile_dsl import cdiv, custom_op
from tile_dsl.targets import Machine
from tile_ops.kernels.normalising import normalising_dequantizing_gemm, normalising_gemm
from tile_ops.kernels.quant.codes import TILE_COLUMNS
from tile_ops.ops import tiling, tuning
from tile_ops.ops.compiling import Launch, kind, present
from tile_ops.ops.gemm.arguments import LINEAR, check
from tile_ops.ops.gemm.problem import LINE_BYTES, VECTOR_BYTES, Problem, Storage
from tile_ops.ops.layers.blocks_quantized import dequant_linear_add, result_shape, schema_of
from tile_ops.ops.layers.gated_quantized import Weight
from tile_ops.ops.layers.norm import check_norm, layer_norm_op, rms_norm_op
from tile_ops.ops.layers.residual import check_residual, linear_add_op
from tile_ops.ops.layers.rows import as_rows, block_for, example
from tile_ops.ops.machine import machine_of
from tile_ops.ops.quant import tiling as quant_tiling
from tile_ops.quant.tiles import Layout, parse_layout

Tensor = torch.Tensor
Plan = tuple[Launch, int] | None  # and the splits; None where the sum is not split, so that no launch would be saved

_MOST_ROWS, _WIDEST = 32, 8192
_NORM = "Tensor x, Tensor residual, Tensor norm_weight, Tensor? norm_bias, float eps, bool centre"


def _with_norm(total: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool) -> tuple[Tensor, Tensor]:
    return total, layer_norm_op(total, weight, bias, eps) if centre else rms_norm_op(total, weight, eps)


def _dense_apart(x: Tensor, residual: Tensor, *given: Any) -> tuple[Tensor, Tensor]:
    return _with_norm(linear_add_op(x, *given[4:], residual), *given[:4])


def _quantized_apart(x: Tensor, residual: Tensor, *given: Any) -> tuple[Tensor, Tensor]:
    return _with_norm(dequant_linear_add(x, residual, *given[4:]), *given[:4])


def _define(name: str, weight: str, reference: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    def define(function: Callable[..., Any]) -> Any:
        schema = f"({_NORM}, {weight}) -> (Tensor, Tensor)"
        op = custom_op(function, name=name, schema=schema, reference=reference, reserved=True, replay=True)
        op.fake(lambda x, residual, *rest: [residual.new_empty(residual.shape) for _ in range(2)])
        return op

    return define


@_define("_linear_add_norm", "Tensor weight, Tensor? bias", _dense_apart)
def linear_add_norm(x: Tensor, residual: Tensor, *given: Any) -> tuple[Tensor, ...]:
    """The sum, and its norm."""
    (norm_weight, norm_bias, eps, centre, weight, bias), plan = given, None
    _check(x, residual, check(LINEAR, x, weight, bias, "none"), norm_weight, norm_bias)
    tensors = as_rows(x), weight, bias, as_rows(residual), norm_weight, norm_bias
    if _is_few(x, residual) and all(t.is_contiguous() and t.data_ptr() % VECTOR_BYTES == 0 for t in (x, weight)):
        plan = _dense_plan(len(tensors[0]), *weight.shape, tuple(map(kind, tensors)), centre, machine_of(x))
    return _run(plan, tensors, eps, residual) if plan else _dense_apart(x, residual, *given)


@_define("_dequant_linear_add_norm", schema_of(""), _quantized_apart)
def dequant_linear_add_norm(x: Tensor, residual: Tensor, *given: Any) -> tuple[Tensor, ...]:
    (norm_weight, norm_bias, eps, centre), weight, plan = given[:4], Weight(*given[4:]), None
    _check(x, residual, result_shape(x, weight), norm_weight, norm_bias)
    tensors = as_rows(x), *weight[:3], weight.bias, as_rows(residual), norm_weight, norm_bias
    if _is_few(x, residual) and weight.order is None and (weight.shifts is None or x.dtype != torch.float16):
        sizes = len(tensors[0]), weight.codes.shape[1] * TILE_COLUMNS
        plan = _quantized_plan(*sizes, parse_layout(weight.layout), tuple(map(kind, tensors)), centre, machine_of(x))
    return _run(plan, tensors, eps, residual) if plan else _quantized_apart(x, residual, *given)


def _check(x: Tensor, residual: Tensor, shape: tuple[int, ...], weight: Tensor, bias: Tensor | None) -> None:
    check_residual("linear_add", x, residual, shape)
    check_norm("linear_add", residual, None, weight, bias)


def _is_few(x: Tensor, residual: Tensor) -> bool:
    fits = x.dtype == residual.dtype and x.element_size() == 2 and 0 < residual.shape[-1] <= _WIDEST
    return fits and 0 < x.numel() <= _MOST_ROWS * x.shape[-1]


def _run(plan: tuple[Launch, int], tensors: tuple[Any, ...], eps: float, residual: Tensor) -> tuple[Tensor, ...]:
    return tuple([result.resize_(residual.shape) for result in plan[0](*present(*tensors), eps, plan[1])])


@lru_cache(maxsize=1024)
def _dense_plan(m: int, n: int, k: int, kinds: tuple[Any, ...], centre: bool, machine: Machine) -> Plan:
    storage = Storage(True, math.gcd(2 * k, LINE_BYTES))
    if machine.gpu is None or not storage.is_aligned:
        return None
    problem = Problem(1, m, n, k, 2, storage, storage)
    if (chosen := tiling.choose_split(problem, machine)) is None:
        return None
    splits = cdiv(problem.iterations(chosen), problem.stream(chosen).share)
    return _compiled(normalising_gemm, kinds, n, centre, tile=chosen.tile), splits


@lru_cache(maxsize=1024)
def _quantized_plan(m: int, k: int, layout: Layout, kinds: tuple[Any, ...], centre: bool, machine: Machine) -> Plan:
    chosen = quant_tiling.for_weights(m, k, layout, machine, False)
    if machine.gpu is None or chosen.splits == 1 or chosen.tile_m < m:
        return None
    constants = {
        "tile": chosen.tile,
        "unpacking": quant_tiling.unpacking_for(chosen, layout, kinds[0][1], False, machine),
    }
    return _compiled(normalising_dequantizing_gemm, kinds, layout.out_features, centre, **constants), chosen.splits


tuning.on_change(_dense_plan.cache_clear)
tuning.on_change(_quantized_plan.cache_clear)


def _compiled(kernel: Any, kinds: tuple[Any, ...], width: int, centre: bool, **constants: Any) -> Launch:
    """As `compiled`, but the norm's width is a constant. Few elements for each thread shorten the wait for memory."""
    examples = [each and example(each[1], *[width] * each[0]) for each in kinds]
    block = block_for(width, 8 if width <= _WIDEST // 2 else 16)
    launch: Launch = kernel.compile(*examples, 0.0, 1, centre=centre, block=block, **constants).launch
    return launch
