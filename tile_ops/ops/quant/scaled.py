"""Defines `torch.ops.tile.scaled_mm`."""

from __future__ import annotations

from typing import Any

import torch

from tile_ops.ops.quant.arguments import check_scaled_mm
from tile_ops.ops.quant.launch import scaled_gemm
from tile_ops.ops.registration import define, refuse_gradients

Tensor = torch.Tensor


def _fake(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    dtype = check_scaled_mm(a, b, scale_a, scale_b, bias, out_dtype)[2]
    return a.new_empty((a.shape[0], b.shape[1]), dtype=dtype)


scaled_mm: Any = define(
    "scaled_mm",
    "(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias=None, ScalarType? out_dtype=None, "
    "bool use_fast_accum=False) -> Tensor",
    scaled_gemm,
    _fake,
)
refuse_gradients("scaled_mm")
