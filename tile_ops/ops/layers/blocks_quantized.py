"""Defines `linear_add` and `qkv_linear` for quantised weights. Their backward passes multiply again."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import torch

from tile_dsl import custom_op
from tile_dsl.targets import Machine
from tile_ops.kernels.quant.codes import TILE_COLUMNS
from tile_ops.kernels.quant.projections import projecting_dequantizing_gemm
from tile_ops.ops import tuning
from tile_ops.ops.compiling import Launch, compiled, kind, present
from tile_ops.ops.layers.gated_quantized import Weight
from tile_ops.ops.layers.projections import check_tables, rotated
from tile_ops.ops.layers.residual import check_residual
from tile_ops.ops.layers.rows import as_rows
from tile_ops.ops.machine import machine_of
from tile_ops.ops.quant import tiling
from tile_ops.ops.quant.arguments import check_dequant_matmul
from tile_ops.ops.quant.launch import dequant_gemm
from tile_ops.ops.quant.matmul import dequant_matmul_op
from tile_ops.quant.tiles import Layout, Tiles, parse_layout

Tensor = torch.Tensor

_MOST_ROWS = 16
_NARROWEST = 64  # of the tiles, and so what the first two widths must be multiples of


def schema_of(prefix: str) -> str:
    kinds = "Tensor", "Tensor", "Tensor?", "Tensor?", "Tensor?", "str", "Tensor?"
    return ", ".join(f"{kind} {prefix}{name}" for kind, name in zip(kinds, Weight._fields, strict=True))


def result_shape(x: Tensor, weight: Weight) -> tuple[int, ...]:
    return check_dequant_matmul(x, Tiles(*weight[:5]), weight.layout, weight.bias)


def _added(x: Tensor, residual: Tensor, *weight: Any) -> Any:
    return residual + dequant_matmul_op(x, *weight, False)


@custom_op(
    name="_dequant_linear_add",
    schema=f"(Tensor x, Tensor residual, {schema_of('')}) -> Tensor",
    reference=_added,
    reserved=True,
    replay=True,
)
def dequant_linear_add(x: Tensor, residual: Tensor, *weight: Any) -> Any:
    check_residual("linear_add", x, residual, result_shape(x, Weight(*weight)))
    if residual.dtype != x.dtype:
        return _added(x, residual, *weight).contiguous()
    return dequant_gemm(x, *Weight(*weight), False, as_rows(residual))


dequant_linear_add.fake(lambda x, residual, *weight: residual.new_empty(residual.shape))


def _weights(given: tuple[Any, ...]) -> list[Weight]:
    count = len(Weight._fields)
    return [Weight(*given[at : at + count]) for at in range(0, len(given), count)]


def _apart(x: Tensor, cos: Tensor | None, sin: Tensor | None, *given: Any) -> list[Tensor]:
    return rotated([dequant_matmul_op(x, *weight, False) for weight in _weights(given)], cos, sin)


@custom_op(
    name="_dequant_qkv_linear",
    schema=f"(Tensor x, Tensor? cos, Tensor? sin, {', '.join(map(schema_of, ('q_', 'k_', 'v_')))})"
    " -> (Tensor, Tensor, Tensor)",
    reference=_apart,
    reserved=True,
    replay=True,
)
def dequant_qkv_linear(x: Tensor, cos: Tensor | None, sin: Tensor | None, *given: Any) -> tuple[Tensor, ...]:
    shapes, weights, rows, plan = _check(x, cos, sin, *given), _weights(given), as_rows(x), None
    parts = (part for weight in weights for part in (*weight[:3], weight.bias))
    tensors = rows, *parts, *(table if table is None else as_rows(table) for table in (cos, sin))
    if 0 < len(rows) <= _MOST_ROWS and _are_alike(weights, x.dtype):
        sizes = len(rows), weights[0].codes.shape[1] * TILE_COLUMNS, 1 if cos is None else cos.shape[-1]
        layouts = tuple(parse_layout(weight.layout) for weight in weights)
        plan = _plan(*sizes, layouts, tuple(map(kind, tensors)), machine_of(x))
    results = plan[0](*present(*tensors), *plan[1]) if plan else _apart(x, cos, sin, *given)
    return tuple([result.resize_(shape) for result, shape in zip(results, shapes, strict=True)])


def _are_alike(weights: list[Weight], dtype: torch.dtype) -> bool:
    """Whether one mainloop can unpack them all, from the same input."""
    if any(weight.order is not None or (dtype == torch.float16 and weight.shifts is not None) for weight in weights):
        return False
    return len({(parse_layout(each.layout)._replace(out_features=0), each.zeros is None) for each in weights}) == 1


@lru_cache(maxsize=1024)
def _plan(
    m: int, k: int, head: int, layouts: tuple[Layout, ...], kinds: tuple[Any, ...], machine: Machine
) -> tuple[Launch, tuple[int, ...]] | None:
    """Only a producer keeps one pipeline going through several mainloops."""
    widths, dtype = [layout.out_features for layout in layouts], kinds[0][1]
    seam, layout = math.gcd(*widths[:2]), layouts[0]._replace(out_features=sum(widths))
    if not machine.has_producer or dtype.itemsize != 2 or head not in (1, 32, 64, 128) or seam % max(head, _NARROWEST):
        return None
    chosen = tiling.for_weights(m, k, layout, machine, False, seam=seam, head=head)
    if chosen.tile_m < m or not tiling.fits_heads(chosen, seam, head):  # as one that is forced may not
        return None
    constants = {"tile": chosen.tile, "unpacking": tiling.unpacking_for(chosen, layout, dtype, False, machine)}
    return compiled(projecting_dequantizing_gemm, kinds, 4, head=head, **constants), (*widths, chosen.splits)


tuning.on_change(_plan.cache_clear)
dequant_qkv_linear.fake(lambda x, *given: [x.new_empty(shape) for shape in _check(x, *given)])


def _check(x: Tensor, cos: Tensor | None, sin: Tensor | None, *given: Any) -> list[tuple[int, ...]]:
    shapes = [result_shape(x, weight) for weight in _weights(given)]
    check_tables("qkv_linear", x, [shape[-1] for shape in shapes], cos, sin)
    return shapes
