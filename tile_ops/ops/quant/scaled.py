"""Defines `torch.ops.tile.scaled_mm`."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch

from tile_dsl import TileError, cdiv
from tile_ops.kernels.quant.scaled_mm import BLOCK, scaled_product
from tile_ops.ops import tuning
from tile_ops.ops.gemm.launch import Launch, environment
from tile_ops.ops.quant import tiling
from tile_ops.ops.quant.compiling import Kind, compiled, dtype_name, kind, present
from tile_ops.ops.quant.conversions import EIGHT_BIT_DTYPES
from tile_ops.ops.registration import define, refuse_gradients
from tile_ops.ops.tiling import machine_for
from tile_ops.quant.formats import FLOAT_DTYPES, check_tensor

Tensor = torch.Tensor
Spans = tuple[int, int]

_MOST_PLANS = 4096


def _spans(name: str, scale: Tensor, sizes: tuple[int, int], inner: int) -> Spans:
    """How many elements share a scale along each axis, with 0 for all. Axis `inner` is the one that is summed."""
    if scale.dim() < 2 and scale.numel() == 1:
        return 0, 0

    def span(axis: int) -> int | None:
        count, size = scale.shape[axis], sizes[axis]
        if axis != inner and count == size:
            return 1
        return 0 if count == 1 else BLOCK if count == (size + BLOCK - 1) // BLOCK else None

    if scale.dim() == 2 and (first := span(0)) is not None and (second := span(1)) is not None:
        return first, second
    rows, columns = sizes
    down, across = (rows + BLOCK - 1) // BLOCK, (columns + BLOCK - 1) // BLOCK
    each, blocks = ((rows, 1), (rows, across)) if inner else ((1, columns), (down, across))
    remedy = f"pass one element, {each} for a scale per {'row' if inner else 'column'}, or {blocks} for blocks"
    raise TileError(f"`{name}` has shape {tuple(scale.shape)}, for a matrix of {sizes}", remedy=remedy)


def _check(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None
) -> tuple[Spans, Spans, torch.dtype]:
    check_tensor("a", a, (None, None), EIGHT_BIT_DTYPES)
    (m, k), device = a.shape, a.device
    check_tensor("b", b, (k, None), [a.dtype], device)
    n = b.shape[1]
    for name, scale in (("scale_a", scale_a), ("scale_b", scale_b)):
        check_tensor(name, scale, (None,) * scale.dim(), [torch.float32], device)
    if bias is not None:
        check_tensor("bias", bias, (n,), FLOAT_DTYPES, device)
    if out_dtype is not None and out_dtype not in FLOAT_DTYPES:
        raise TileError(f"`out_dtype` is {out_dtype}", remedy="use float16, bfloat16 or float32")
    return _spans("scale_a", scale_a, (m, k), 1), _spans("scale_b", scale_b, (k, n), 0), out_dtype or torch.bfloat16


@lru_cache(maxsize=_MOST_PLANS)
def _plan(
    m: int,
    n: int,
    k: int,
    kinds: tuple[Kind | None, ...],
    spans_a: Spans,
    spans_b: Spans,
    dtype: torch.dtype,
    one_sum: bool,
    device: torch.device,
    target: bytes | None,  # only a key: the tiling depends on it
) -> tuple[Launch, int]:
    machine = machine_for(device)
    problem = *map(tuning.rounded, (m, n, k)), kinds, spans_a, spans_b, dtype, one_sum
    chosen = tiling.for_scaled(m, n, machine, tuning.Topic("scaled_mm", device, problem))
    launch = compiled(
        scaled_product,
        kinds,
        scalars=1,
        dtype=dtype_name(dtype),
        spans_a=spans_a,
        spans_b=spans_b,
        one_sum=one_sum,
        tile_m=chosen.tile_m,
        tile_n=chosen.tile_n,
        tile_k=BLOCK if spans_a[1] or spans_b[0] else chosen.tile_k,
        stages=chosen.stages,
        threads=chosen.threads,
    )
    tiles = cdiv(m, chosen.tile_m) * cdiv(n, chosen.tile_n)
    persists = machine.architecture == "sm_90a"
    return launch, cdiv(tiles, cdiv(tiles, machine.processors)) if persists else tiles


tuning.on_change(_plan.cache_clear)


@tuning.searchable
def _product(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    spans_a, spans_b, dtype = _check(a, b, scale_a, scale_b, bias, out_dtype)
    (m, k), n = a.shape, b.shape[1]
    if m == 0 or n == 0:
        return a.new_empty((m, n), dtype=dtype)
    scales = [scale if scale.dim() == 2 else scale.view(1, 1) for scale in (scale_a, scale_b)]
    tensors = a, b.T, *scales, bias
    is_exact = a.dtype == torch.int8 and k * 128**2 < 2**31
    one_sum = not (spans_a[1] or spans_b[0]) and (is_exact if a.dtype == torch.int8 else use_fast_accum)
    target = environment.get(b"TILE_TARGET")
    launch, workers = _plan(m, n, k, tuple(map(kind, tensors)), spans_a, spans_b, dtype, one_sum, a.device, target)
    return launch(*present(*tensors), workers)[0]


def _fake(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    dtype = _check(a, b, scale_a, scale_b, bias, out_dtype)[2]
    return a.new_empty((a.shape[0], b.shape[1]), dtype=dtype)


scaled_mm: Any = define(
    "scaled_mm",
    "(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias=None, ScalarType? out_dtype=None, "
    "bool use_fast_accum=False) -> Tensor",
    _product,
    _fake,
)
refuse_gradients("scaled_mm")
