"""Reads weights whose scales each cover a block of rows and columns. A row gets its own copy of each."""

from __future__ import annotations

import torch
from torch import Tensor

from tile_dsl import TileError, cdiv
from tile_ops.quant.formats import FLOAT_DTYPES, GROUP_UNIT, QuantizedWeight, check_tensor

Block = tuple[int | None, int | None]  # the outputs and inputs that share a scale; None is all of them


def read_blocks(
    format: str, codes: Tensor, in_features: int, block: Block, scales: Tensor, zeros: Tensor | None = None
) -> QuantizedWeight:
    """`codes` are in the canonical packing. The last blocks may be cut short."""
    height, width = block
    group_size = -1 if width is None or (width >= in_features and width % GROUP_UNIT) else width
    if group_size != -1 and group_size % GROUP_UNIT:
        raise TileError(f"its groups have {width} inputs", remedy=f"only multiples of {GROUP_UNIT} can be read")

    def by_row(values: Tensor) -> Tensor:
        return values.repeat_interleave(min(height or len(codes), len(codes)), 0)[: len(codes)]

    zeros = None if zeros is None else by_row(zeros)
    weight = QuantizedWeight(format, in_features, group_size, codes, by_row(scales), zeros)
    weight.check_shapes()
    weight.check_values()
    return weight


def as_grid(name: str, values: Tensor, shape: tuple[int, int], block: Block) -> Tensor:
    """One value for each block of a weight of `shape`. Writers differ in whether they keep an axis of size 1."""
    rows, columns = (1 if step is None else cdiv(size, step) for size, step in zip(shape, block, strict=True))
    if values.shape != (rows, columns) and not (values.dim() < 2 and columns == 1 and values.numel() == rows):
        said = " by ".join(str(step or size) for size, step in zip(shape, block, strict=True))
        message = f"`{name}` has shape {tuple(values.shape)}, but the config says blocks of {said}"
        raise TileError(message, remedy=f"its shape must be ({rows}, {columns}); check the config")
    return values.reshape(rows, columns)


def float_scales(name: str, scales: Tensor, are_exponents: bool) -> Tensor:
    """bfloat16 holds every E8M0 exponent's value. Bytes are exponents only if the config says so."""
    exponents = [torch.float8_e8m0fnu, torch.uint8] if are_exponents else [torch.float8_e8m0fnu]
    check_tensor(name, scales, scales.shape, [*FLOAT_DTYPES, *exponents])
    return scales if scales.dtype in FLOAT_DTYPES else scales.view(torch.float8_e8m0fnu).to(torch.bfloat16)


def fp8_codes(name: str, weight: Tensor, shape: tuple[int, int]) -> Tensor:
    check_tensor(name, weight, shape, [torch.float8_e4m3fn])
    codes = weight.view(torch.uint8)
    if int((codes & 0x7F).max()) == 0x7F:
        raise TileError(f"`{name}` holds NaN", remedy="the checkpoint is damaged, or is in another format")
    return codes
