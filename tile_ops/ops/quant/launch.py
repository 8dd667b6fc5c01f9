"""Runs the quantised GEMMs on real tensors. What depends only on shapes is worked out once."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import torch

from tile_dsl import TileError, cdiv
from tile_dsl.library import target_override
from tile_ops.kernels.quant import scaled_mm
from tile_ops.kernels.quant.codes import TILE_COLUMNS
from tile_ops.kernels.quant.matmul import FEW_TOKENS, dequantizing_gemm
from tile_ops.kernels.quant.scaled_mm import BLOCK
from tile_ops.kernels.quant.weights import dequantize_tiles, gather_columns
from tile_ops.ops import tuning
from tile_ops.ops.compiling import Launch, compiled, dtype_name, kind, present, run
from tile_ops.ops.machine import fewest_workers, machine_for
from tile_ops.ops.quant import tiling
from tile_ops.ops.quant.arguments import Spans, check_dequant_matmul, check_input, check_scaled_mm
from tile_ops.quant.formats import FLOAT_DTYPES, check_shape, check_tensor
from tile_ops.quant.tiles import Tiles, parse_layout

Tensor = torch.Tensor

_MOST_PLANS = 4096


@lru_cache(maxsize=_MOST_PLANS)
def _plan(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    text: str,
    codes_shape: tuple[int, ...],
    has_zeros: bool,
    has_order: bool,
    has_shifts: bool,
    bias_dtype: torch.dtype | None,
    batch_invariant: bool,
    adds: bool,
    target: bytes | None,  # only a key: the tiling depends on it
) -> tuple[Launch | None, int, int]:
    """The launch, which is None for an empty result, and its scalars. This checks what the launcher cannot."""
    layout = parse_layout(text)
    check_input(shape, dtype, device, layout.in_features)
    m, n, machine = math.prod(shape[:-1]), layout.out_features, machine_for(device)
    check_shape("codes", codes_shape, layout.codes_shape(has_order))
    if bias_dtype not in (None, *FLOAT_DTYPES):
        raise TileError(f"`bias` is {bias_dtype}", remedy="use float16, bfloat16 or float32")
    if m == 0:
        return None, n, 0
    if m > FEW_TOKENS and dtype.itemsize == 2 and not batch_invariant:
        machine = machine.for_tcgen05()
    key = tuning.Key("dequant_matmul", device, (tuning.rounded(m), text, dtype, has_zeros, has_shifts))
    chosen = tiling.for_weights(m, codes_shape[1] * TILE_COLUMNS, layout, machine, batch_invariant, key)
    kinds = (
        (2, dtype),
        (4, torch.int32),
        (3, torch.uint8 if layout.scale_dtype == "uint8" else torch.int32),
        (3, torch.uint8) if has_zeros else None,
        (1, torch.uint8) if has_shifts else None,
        bias_dtype and (1, bias_dtype),
        (2, dtype) if adds else None,
    )
    unpacking = tiling.unpacking_for(chosen, layout, dtype, has_shifts, machine)
    launch = compiled(dequantizing_gemm, kinds, 2, tile=chosen.tile, unpacking=unpacking)
    return launch, n, chosen.splits


tuning.on_change(_plan.cache_clear)


@tuning.searchable
def dequant_gemm(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    order: Tensor | None,
    shifts: Tensor | None,
    layout: str,
    bias: Tensor | None = None,
    batch_invariant: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual` is a matrix."""
    shape, dtype = x.shape, x.dtype
    needed_shifts = shifts if dtype == torch.float16 else None
    launch, n, splits = _plan(
        shape,
        dtype,
        x.device,
        layout,
        codes.shape,
        zeros is not None,
        order is not None,
        needed_shifts is not None,
        None if bias is None else bias.dtype,
        batch_invariant,
        residual is not None,
        target_override(),
    )
    if launch is None:
        return x.new_empty(check_dequant_matmul(x, Tiles(codes, scales, zeros, order, shifts), layout, bias))
    try:
        rows = x if len(shape) == 2 else x.reshape(-1, shape[-1])
        if order is not None:
            check_tensor("order", order, (codes.shape[1] * TILE_COLUMNS,), [torch.int32])
            (rows,) = run(gather_columns, (rows, order), ())
        (y,) = launch(rows, codes, scales, *present(zeros, needed_shifts, bias, residual), n, splits)
    except TileError:
        # The launcher compares shapes and devices at no cost, but it knows the arguments by the kernel's names.
        try:
            check_dequant_matmul(x, Tiles(codes, scales, zeros, order, shifts), layout, bias)
        except TileError as named:
            raise named from None
        raise
    # Not a view, which autograd would not let the caller change in place.
    return y if len(shape) == 2 else y.resize_((*shape[:-1], n))


def dense_tiles(*arguments: Any) -> Tensor:
    tiles, layout, dtype = Tiles(*arguments[:5]), parse_layout(arguments[5]), arguments[6]
    tiles.check(layout, tiles.codes.device)
    sizes = layout.out_features, layout.in_features
    constants = {"format": layout.format, "span": layout.span, "scale_dtype": layout.scale_dtype}
    return run(dequantize_tiles, tiles[:4], sizes, dtype=dtype_name(dtype), **constants)[0]


@lru_cache(maxsize=_MOST_PLANS)
def _scaled_plan(
    m: int,
    n: int,
    k: int,
    kinds: tuple[Any, ...],
    spans_a: Spans,
    spans_b: Spans,
    dtype: torch.dtype,
    use_fast_accum: bool,
    device: torch.device,
    target: bytes | None,  # only a key: the tiling depends on it
) -> tuple[Launch, int]:
    machine, scales_along_k = machine_for(device), bool(spans_a[1] or spans_b[0])
    is_int8 = kinds[0][1] == torch.int8  # whose accumulator is exact until it overflows
    one_accumulator = not scales_along_k and (k * 128**2 < 2**31 if is_int8 else use_fast_accum)
    problem = *map(tuning.rounded, (m, n, k)), kinds, spans_a, spans_b, dtype, one_accumulator
    chosen = tiling.for_scaled(m, n, machine, tuning.Key("scaled_mm", device, problem))
    tile = chosen.tile._replace(k=BLOCK) if scales_along_k else chosen.tile
    scaling = {"spans_a": spans_a, "spans_b": spans_b, "promote": not one_accumulator}
    launch = compiled(scaled_mm.scaled_gemm, kinds, 1, tile=tile, dtype=dtype_name(dtype), **scaling)
    tiles = cdiv(m, chosen.tile_m) * cdiv(n, chosen.tile_n)
    return launch, fewest_workers(tiles, machine.sms) if machine.has_wgmma else tiles


tuning.on_change(_scaled_plan.cache_clear)


@tuning.searchable
def scaled_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    spans_a, spans_b, dtype = check_scaled_mm(a, b, scale_a, scale_b, bias, out_dtype)
    (m, k), n = a.shape, b.shape[1]
    if m == 0 or n == 0:
        return a.new_empty((m, n), dtype=dtype)
    scales = [scale if scale.dim() == 2 else scale.view(1, 1) for scale in (scale_a, scale_b)]
    tensors = a, b.T, *scales, bias
    kinds = tuple(map(kind, tensors))
    launch, workers = _scaled_plan(m, n, k, kinds, spans_a, spans_b, dtype, use_fast_accum, a.device, target_override())
    return launch(*present(*tensors), workers)[0]
