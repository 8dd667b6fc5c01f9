"""Defines `torch.ops.tile.dequant_matmul` and `scaled_mm`."""

from __future__ import annotations

from typing import Any

import torch

from tile_dsl import custom_op
from tile_ops.ops.gemm.operators import linear_op, matmul_op
from tile_ops.ops.quant.arguments import check_dequant_matmul, check_scaled_mm
from tile_ops.ops.quant.launch import dense_tiles, dequant_gemm, scaled_gemm
from tile_ops.quant.tiles import Tiles, parse_layout

Tensor = torch.Tensor

_TILES = "Tensor codes, Tensor scales, Tensor? zeros, Tensor? order, Tensor? shifts, str layout"

_dense = custom_op(
    dense_tiles, name="_dequantize_tiles", schema=f"({_TILES}, ScalarType dtype) -> Tensor", reserved=True, replay=True
)


@_dense.fake
def _fake_dense(codes: Tensor, *arguments: Any) -> Tensor:
    layout, dtype = parse_layout(arguments[-2]), arguments[-1]
    return codes.new_empty((layout.out_features, layout.in_features), dtype=dtype)


def _weight_for(operand: Tensor, tiles: Tiles, layout: str) -> Any:
    """The dense weight, in the dtype of `operand` unless that cannot hold it."""
    overflows = operand.dtype == torch.float16 and tiles.shifts is not None
    return _dense(*tiles, layout, torch.float32 if overflows else operand.dtype)


def _reference(x: Tensor, *arguments: Any) -> Any:
    *tiles, layout, bias, _ = arguments
    weight = _weight_for(x, Tiles(*tiles), layout)
    return linear_op(x.to(weight.dtype), weight, bias if bias is None else bias.to(weight))


dequant_matmul_op = custom_op(
    dequant_gemm,
    name="dequant_matmul",
    schema=f"(Tensor x, {_TILES}, Tensor? bias=None, bool batch_invariant=False) -> Tensor",
    reference=_reference,
    autocast={"x": True},
    reserved=True,
    replay=True,
)


@dequant_matmul_op.fake
def _fake_dequant_matmul(x: Tensor, *arguments: Any) -> Tensor:
    *tiles, layout, bias, _ = arguments
    return x.new_empty(check_dequant_matmul(x, Tiles(*tiles), layout, bias))


@dequant_matmul_op.backward
def _gradients(
    gradient: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    order: Tensor | None,
    shifts: Tensor | None,
    layout: str,
    needs_grad: set[str],
) -> dict[str, Tensor]:
    """Only the tiles are saved. The dense weight exists for the moment of this GEMM."""
    found = {}
    if "x" in needs_grad:
        weight = _weight_for(gradient, Tiles(codes, scales, zeros, order, shifts), layout)
        found["x"] = matmul_op(gradient.to(weight.dtype), weight).to(gradient.dtype)
    if "bias" in needs_grad:
        found["bias"] = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32)
    return found


_scaled_mm = custom_op(scaled_gemm, name="scaled_mm", reserved=True, replay=True)


@_scaled_mm.fake
def _fake_scaled_mm(a: Tensor, b: Tensor, *arguments: Any) -> Tensor:
    dtype = check_scaled_mm(a, b, *arguments[:-1])[2]
    return a.new_empty((a.shape[0], b.shape[1]), dtype=dtype)


dequant_matmul, scaled_mm = torch.ops.tile.dequant_matmul, torch.ops.tile.scaled_mm
dense_weight = torch.ops.tile._dequantize_tiles
