"""Checks the arguments of `dequant_matmul` and `scaled_mm`."""

from __future__ import annotations

import torch

from tile_dsl import TileError
from tile_ops.kernels.quant.scaled_mm import BLOCK
from tile_ops.ops.quant.conversions import EIGHT_BIT_DTYPES
from tile_ops.quant.formats import FLOAT_DTYPES, check_tensor
from tile_ops.quant.tiles import Tiles, parse_layout

Tensor = torch.Tensor
Spans = tuple[int, int]


def check_dequant_matmul(x: Tensor, tiles: Tiles, text: str, bias: Tensor | None) -> tuple[int, ...]:
    """Refuses what cannot be multiplied, and gives the result's shape."""
    layout = parse_layout(text)
    check_input(x.shape, x.dtype, x.device, layout.in_features)
    if x.device != tiles.codes.device:
        message = f"`x` is on {x.device}, but the weight is on {tiles.codes.device}"
        raise TileError(message, remedy="move the input or the layer with `.to`")
    tiles.check(layout, x.device)
    if bias is not None:
        check_tensor("bias", bias, (layout.out_features,), FLOAT_DTYPES, x.device)
    return (*x.shape[:-1], layout.out_features)


def check_input(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, in_features: int) -> None:
    if dtype not in FLOAT_DTYPES or (dtype == torch.float32 and device.type == "cuda"):
        remedy = "use float16 or bfloat16, or torch.autocast; on a CPU float32 works too"
        raise TileError(f"`x` is {dtype}, on {device}", remedy=remedy)
    if not shape or shape[-1] != in_features:
        message = f"`x` has shape {tuple(shape)}, but the weight has {in_features} inputs"
        raise TileError(message, remedy=f"make the last dimension of `x` {in_features}")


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


def check_scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None
) -> tuple[Spans, Spans, torch.dtype]:
    check_tensor("a", a, (None, None), EIGHT_BIT_DTYPES)
    (m, k), device = a.shape, a.device
    alike = [dtype for dtype in EIGHT_BIT_DTYPES if dtype.is_floating_point == a.dtype.is_floating_point]
    check_tensor("b", b, (k, None), alike, device)
    n = b.shape[1]
    for name, scale in (("scale_a", scale_a), ("scale_b", scale_b)):
        check_tensor(name, scale, (None,) * scale.dim(), [torch.float32], device)
    if bias is not None:
        check_tensor("bias", bias, (n,), FLOAT_DTYPES, device)
    if out_dtype is not None and out_dtype not in FLOAT_DTYPES:
        raise TileError(f"`out_dtype` is {out_dtype}", remedy="use float16, bfloat16 or float32")
    return _spans("scale_a", scale_a, (m, k), 1), _spans("scale_b", scale_b, (k, n), 0), out_dtype or torch.bfloat16
