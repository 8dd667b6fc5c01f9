"""Defines `torch.ops.tile.quantize`, `dequantize` and `quantize_activations`."""

from __future__ import annotations

import math
from typing import Any

import torch

from tile_dsl import TileError, custom_op
from tile_ops.kernels.quant.scaled_mm import BLOCK, quantize_matrix
from tile_ops.kernels.quant.weights import dequantize_weight, quantize_weight
from tile_ops.ops.compiling import dtype_name, run
from tile_ops.ops.machine import machine_for
from tile_ops.quant.formats import (
    FLOAT_DTYPES,
    QuantizedWeight,
    check_tensor,
    checked_group_size,
    code_bytes,
    group_count,
)

Tensor = torch.Tensor

EIGHT_BIT_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)
_GRANULARITIES = ("tensor", "row", "1x128", "128x128")
_BLOCKS_PER_PROCESSOR, _MOST_BLOCKS = 4, 1024  # that look for a tensor's greatest magnitude
_ELEMENTS_PER_BLOCK = 4096


def _empty_codes(weight: Tensor, format: str, group_size: int) -> tuple[Tensor, Tensor, Tensor | None]:
    check_tensor("weight", weight, (None, None), FLOAT_DTYPES)
    rows, columns = weight.shape
    groups = group_count(columns, checked_group_size(format, group_size))
    return (
        weight.new_empty((rows, code_bytes(columns, format)), dtype=torch.uint8),
        weight.new_empty((rows, groups), dtype=torch.uint8 if format == "mxfp4" else weight.dtype),
        weight.new_empty((rows, groups), dtype=torch.uint8) if format == "int4" else None,
    )


@custom_op(
    name="quantize",
    schema='(Tensor weight, str format="int4", int group_size=128) -> (Tensor, Tensor, Tensor?)',
    reserved=True,
)
def _quantize(weight: Tensor, format: str, group_size: int) -> tuple[Tensor, Tensor, Tensor | None]:
    check_tensor("weight", weight, (None, None), FLOAT_DTYPES)
    columns, group_size = weight.shape[1], checked_group_size(format, group_size)
    scalars = group_count(columns, group_size), columns if group_size == -1 else group_size
    piece = math.gcd(128, max(group_size, 0))
    codes, scales, zeros = run(quantize_weight, (weight,), scalars, format=format, piece=piece)
    return codes, scales, zeros if format == "int4" else None


def _checked_dtype(weight: QuantizedWeight, dtype: torch.dtype | None) -> torch.dtype:
    weight.check_shapes()
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TileError(f"`dtype` is {dtype}", remedy="use float16, bfloat16 or float32")
    return dtype or (torch.bfloat16 if weight.format == "mxfp4" else weight.scales.dtype)


def _described(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    format: str,
    group_size: int,
    in_features: int | None,
    dtype: torch.dtype | None,
) -> tuple[QuantizedWeight, torch.dtype]:
    group_size = checked_group_size(format, group_size)
    check_tensor("codes", codes, (None, None), [torch.uint8])
    columns = codes.shape[1] * 2 // code_bytes(2, format) if in_features is None else in_features
    weight = QuantizedWeight(format, columns, group_size, codes, scales, zeros)
    return weight, _checked_dtype(weight, dtype)


@custom_op(
    name="dequantize",
    schema='(Tensor codes, Tensor scales, Tensor? zeros=None, str format="int4", int group_size=128, '
    "SymInt? in_features=None, ScalarType? dtype=None) -> Tensor",
    reserved=True,
)
def _dequantize(*arguments: Any) -> Tensor:
    weight, dtype = _described(*arguments)
    scalars = weight.in_features, weight.in_features if weight.group_size == -1 else weight.group_size
    tensors = weight.codes, weight.scales, weight.zeros
    return run(dequantize_weight, tensors, scalars, format=weight.format, dtype=dtype_name(dtype))[0]


@_dequantize.fake
def _fake_dequantize(*arguments: Any) -> Tensor:
    weight, dtype = _described(*arguments)
    return weight.codes.new_empty((weight.out_features, weight.in_features), dtype=dtype)


def _scale_shape(x: Tensor, granularity: str, dtype: torch.dtype) -> tuple[int, int]:
    check_tensor("x", x, (None, None), FLOAT_DTYPES)
    if granularity not in _GRANULARITIES:
        raise TileError(
            f"`granularity` is {granularity!r}", remedy=f"use one of {', '.join(map(repr, _GRANULARITIES))}"
        )
    if dtype not in EIGHT_BIT_DTYPES:
        raise TileError(f"`dtype` is {dtype}", remedy=f"use one of {', '.join(map(str, EIGHT_BIT_DTYPES))}")
    down, across = ((size + BLOCK - 1) // BLOCK for size in x.shape)
    rows = x.shape[0]
    return {"tensor": (1, 1), "row": (rows, 1), "1x128": (rows, across), "128x128": (down, across)}[granularity]


def _fake_activations(x: Tensor, granularity: str, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    dtype = dtype or torch.float8_e4m3fn
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(_scale_shape(x, granularity, dtype), dtype=torch.float32)


@custom_op(name="quantize_activations", reserved=True, replay=True)
def _activations(x: Tensor, granularity: str = "row", dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    dtype = dtype or torch.float8_e4m3fn
    shape = _scale_shape(x, granularity, dtype)
    if x.numel() == 0:
        return x.new_empty(x.shape, dtype=dtype), x.new_ones(shape, dtype=torch.float32)
    workers = 1
    if granularity == "tensor":
        most = min(machine_for(x.device).sms * _BLOCKS_PER_PROCESSOR, _MOST_BLOCKS)
        workers = max(1, min(most, x.numel() // _ELEMENTS_PER_BLOCK))
    elements, scales = run(quantize_matrix, (x,), (workers,), dtype=dtype_name(dtype), granularity=granularity)
    return elements, scales


_quantize.fake(_empty_codes)
_activations.fake(_fake_activations)
quantize, dequantize = torch.ops.tile.quantize, torch.ops.tile.dequantize
quantize_activations = torch.ops.tile.quantize_activations
