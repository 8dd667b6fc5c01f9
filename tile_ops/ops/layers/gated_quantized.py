"""Defines `dequant_gated_linear`: `gated_linear` for two quantised weights, or for one that holds both."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from tile_dsl import custom_op
from tile_dsl.targets import Machine
from tile_ops.kernels.activations import ACTIVATIONS
from tile_ops.kernels.quant.codes import TILE_COLUMNS, TILE_ROWS
from tile_ops.kernels.quant.matmul import gated_dequantizing_gemm
from tile_ops.kernels.quant.weights import gather_columns
from tile_ops.ops import tuning
from tile_ops.ops.compiling import Launch, compiled, kind, present, run
from tile_ops.ops.layers.gate import NO_ADAPTERS, apply_gate_op, check_activation, half_of, halves
from tile_ops.ops.layers.rows import as_rows, refuse
from tile_ops.ops.machine import machine_of
from tile_ops.ops.quant import tiling
from tile_ops.ops.quant.arguments import check_dequant_matmul
from tile_ops.ops.quant.matmul import dequant_matmul_op
from tile_ops.quant.tiles import Layout, Tiles, parse_layout

Tensor = torch.Tensor

_MOST_ROWS = 16  # with more, or on a GPU that copies operands, two accumulators would spill
_SCHEMA = (
    "(Tensor x, str activation, bool gate_first, bool batch_invariant,"
    " Tensor codes, Tensor scales, Tensor? zeros, Tensor? order, Tensor? shifts, str layout, Tensor? bias,"
    " Tensor? up_codes=None, Tensor? up_scales=None, Tensor? up_zeros=None, Tensor? up_order=None,"
    " Tensor? up_shifts=None, str? up_layout=None, Tensor? up_bias=None) -> Tensor"
)


class Weight(NamedTuple):
    """As `dequant_matmul` takes it."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None
    shifts: Tensor | None
    layout: str
    bias: Tensor | None


NO_WEIGHT = (None,) * len(Weight._fields)


def _weights(arguments: tuple[Any, ...]) -> list[Weight]:
    count = len(Weight._fields)
    return [Weight(*part) for part in (arguments[:count], arguments[count:]) if part[0] is not None]


def _stepwise(x: Tensor, activation: str, gate_first: bool, batch_invariant: bool, *arguments: Any) -> Any:
    gate, *up = (dequant_matmul_op(x, *weight, batch_invariant) for weight in _weights(arguments))
    return apply_gate_op(gate, up[0] if up else None, activation, gate_first, *NO_ADAPTERS)


@custom_op(
    name="dequant_gated_linear", schema=_SCHEMA, reference=_stepwise, autocast={"x": True}, reserved=True, replay=True
)
def dequant_gated_linear_op(
    x: Tensor, activation: str, gate_first: bool, batch_invariant: bool, *arguments: Any
) -> Tensor:
    """It keeps nothing for the backward pass, which multiplies again. To train, take the steps of `_stepwise`."""
    shape, weights = _check(x, activation, arguments), _weights(arguments)
    if batch_invariant or not _fit_one_kernel(x, weights, shape):
        result: Tensor = _stepwise(x, activation, gate_first, batch_invariant, *arguments)
        return result
    return _launch(as_rows(x), weights, shape[-1], activation, gate_first).resize_(shape)


dequant_gated_linear_op.fake(lambda x, activation, _, __, *arguments: x.new_empty(_check(x, activation, arguments)))


def _fit_one_kernel(x: Tensor, weights: list[Weight], shape: tuple[int, ...]) -> bool:
    if not 0 < math.prod(shape[:-1]) <= _MOST_ROWS or machine_of(x).copies_operands:
        return False
    if x.dtype == torch.float16 and any(weight.shifts is not None for weight in weights):
        return False
    if len(weights) == 1:
        return shape[-1] % TILE_ROWS == 0
    gate, up = weights
    is_in_order = gate.order is None and up.order is None  # else each needs its own input
    return is_in_order and gate.layout == up.layout and (gate.zeros is None) == (up.zeros is None)


@tuning.searchable
def _launch(rows: Tensor, weights: list[Weight], n: int, activation: str, gate_first: bool) -> Tensor:
    parts: Any = [(weight.codes, weight.scales, weight.zeros, weight.bias) for weight in weights]
    gate, up = parts if len(parts) == 2 else zip(*(halves(part, 0, gate_first) for part in parts[0]), strict=True)
    if weights[0].order is not None:
        (rows,) = run(gather_columns, (rows, weights[0].order), ())
    tensors, layout = (rows, *gate, *up), parse_layout(weights[0].layout)._replace(out_features=n)
    sizes, kinds = (rows.shape[0], gate[0].shape[1] * TILE_COLUMNS), tuple(map(kind, tensors))
    launch, splits = _plan(*sizes, layout, kinds, activation, rows.device, machine_of(rows))
    return launch(*present(*tensors), n, splits)[0]


@lru_cache(maxsize=1024)
def _plan(
    m: int, k: int, layout: Layout, kinds: tuple[Any, ...], activation: str, device: torch.device, machine: Machine
) -> tuple[Launch, int]:
    dtype, has_zeros = kinds[0][1], kinds[3] is not None
    key = tuning.Key("dequant_gated_linear", device, (tuning.rounded(m), layout.text(), dtype, has_zeros))
    chosen = tiling.for_weights(m, k, layout, machine, False, key, weights=2)
    constants = {"tile": chosen.tile, "unpacking": tiling.unpacking_for(chosen, layout, dtype, False, machine)}
    return compiled(gated_dequantizing_gemm, kinds, 2, activation=ACTIVATIONS[activation], **constants), chosen.splits


tuning.on_change(_plan.cache_clear)


def _check(x: Tensor, activation: str, arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """Gives the result's shape."""
    op, weights = "dequant_gated_linear", _weights(arguments)
    check_activation(activation, op)
    if weights[-1].scales is None or weights[-1].layout is None:
        raise refuse(op, "`up_codes` is given without `up_scales` and `up_layout`", "pass all of a layer's tiles")
    gate, *up = (check_dequant_matmul(x, Tiles(*weight[:5]), weight.layout, weight.bias) for weight in weights)
    if up and up[0][-1] != gate[-1]:
        raise refuse(op, f"`layout` has {gate[-1]} outputs, and `up_layout` {up[0][-1]}", "pass weights of one shape")
    return gate if up else (*gate[:-1], half_of(op, "layout", gate[-1]))
