"""Repacks a weight into the tiles that kernels read, and back. Only the tiles stay in memory."""

from __future__ import annotations

import math
import re
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tile_dsl import TileError, cdiv
from tile_ops.kernels.quant.codes import BITS, INTEGER_FORMATS, TILE_COLUMNS, TILE_ROWS, place
from tile_ops.quant.formats import (
    FORMATS,
    QuantizedWeight,
    check_tensor,
    group_count,
    pack_codes,
    unpack_codes,
)

Tensor = torch.Tensor

_VERSION = 1  # of the tiles, which exported programs hold
_CODES_AT_ONCE = 2**26  # unpacked, and copied twice, they take more memory than the dense weight
_SPANS = (128, 64, 32, 16)
_GREATEST_LEVELS = {"nf4": 1, "mxfp4": 6, "fp8": 448}
_PATTERN = re.compile(
    rf"v{_VERSION} ({'|'.join(FORMATS)}) ([1-9]\d*)x([1-9]\d*) "
    rf"span=({'|'.join(map(str, _SPANS))}) scales=(float16|bfloat16|float32|uint8)"
)


class Layout(NamedTuple):
    """What the tiles' shapes do not say. Each `span` columns have their own copy of their group's scale."""

    format: str
    out_features: int
    in_features: int
    span: int
    scale_dtype: str

    def codes_shape(self, has_order: bool) -> tuple[int | None, ...]:
        """An order may pad the columns to any number."""
        chunks = None if has_order else cdiv(self.in_features, TILE_COLUMNS)
        return cdiv(self.out_features, TILE_ROWS), chunks, TILE_ROWS, TILE_COLUMNS * BITS[self.format] // 32

    def text(self) -> str:
        sizes = f"{self.out_features}x{self.in_features}"
        return f"v{_VERSION} {self.format} {sizes} span={self.span} scales={self.scale_dtype}"


@cache
def parse_layout(text: str) -> Layout:
    found = _PATTERN.fullmatch(text)
    if not found or (found[1] == "mxfp4") != (found[5] == "uint8"):
        remedy = "take it from a QuantLinear; export a program again if another release exported it"
        raise TileError(f"`layout` is {text!r}, which this release cannot read", remedy=remedy)
    return Layout(found[1], int(found[2]), int(found[3]), int(found[4]), found[5])


class Tiles(NamedTuple):
    """Column k of the tiles is column `order[k]` of the weight. Row n fits float16 `shifts[n]` binary places lower."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None
    shifts: Tensor | None

    def check(self, layout: Layout, device: torch.device) -> None:
        check_tensor("codes", self.codes, layout.codes_shape(self.order is not None), [torch.int32], device)
        blocks, columns = self.codes.shape[0], self.codes.shape[1] * TILE_COLUMNS
        spans, width = columns // layout.span, getattr(torch, layout.scale_dtype).itemsize
        storage = torch.uint8 if width == 1 else torch.int32
        check_tensor("scales", self.scales, (blocks, spans, TILE_ROWS * width // storage.itemsize), [storage], device)
        if self.zeros is not None:
            check_tensor("zeros", self.zeros, (blocks, spans, TILE_ROWS), [torch.uint8], device)
        if self.order is not None:
            check_tensor("order", self.order, (columns,), [torch.int32], device)
        if self.shifts is not None:
            check_tensor("shifts", self.shifts, (layout.out_features,), [torch.uint8], device)


def to_tiles(weight: QuantizedWeight) -> tuple[Layout, Tiles]:
    """The tiles share no memory with `weight`."""
    scales, device = weight.scales, weight.codes.device
    if weight.g_idx is None:
        span, order = math.gcd(TILE_COLUMNS, max(weight.group_size, 0)), None
        groups = _groups_of_spans(weight.in_features, weight.group_size, span, device)
    else:
        span, order, groups = _sorted_by_group(weight.g_idx, scales.shape[1])
    rows = cdiv(_CODES_AT_ONCE, weight.in_features * TILE_ROWS) * TILE_ROWS
    codes = torch.cat([_as_words(_tiled_codes(part, weight, order)) for part in torch.split(weight.codes, rows)])
    spans = codes.shape[1] * TILE_COLUMNS // span

    def by_span(values: Tensor) -> Tensor:
        return _by_block(F.pad(values.index_select(1, groups), (0, spans - len(groups)))).contiguous()

    layout = Layout(weight.format, weight.out_features, weight.in_features, span, str(scales.dtype)[len("torch.") :])
    return layout, Tiles(
        codes,
        by_span(scales) if scales.dtype == torch.uint8 else _as_words(by_span(scales)),
        None if weight.zeros is None else by_span(weight.zeros),
        order,
        None if scales.is_meta else _shifts(weight),
    )


def _tiled_codes(packed: Tensor, weight: QuantizedWeight, order: Tensor | None) -> Tensor:
    codes = unpack_codes(packed, bits := BITS[weight.format])[:, : weight.in_features]
    codes = codes if order is None else F.pad(codes, (0, 1)).index_select(1, order)
    codes = _by_block(torch.unflatten(F.pad(codes, (0, -codes.shape[1] % TILE_COLUMNS)), 1, (-1, TILE_COLUMNS)))
    return pack_codes(codes.index_select(-1, _columns_in_memory_order(weight.format, packed.device)), bits)


def from_tiles(layout: Layout, tiles: Tiles, group_size: int, g_idx: Tensor | None) -> QuantizedWeight:
    bits, device = BITS[layout.format], tiles.codes.device
    rows, columns = layout.out_features, layout.in_features
    codes = unpack_codes(tiles.codes.contiguous().view(torch.uint8), bits)
    codes = codes.index_select(-1, _columns_in_memory_order(layout.format, device).argsort())
    codes = _by_row(codes, rows).flatten(1)
    if g_idx is None or tiles.order is None:
        spans = torch.arange(group_count(columns, group_size), device=device) * (max(group_size, 0) // layout.span)
    else:
        positions = tiles.order.argsort()[:columns]
        codes = codes.index_select(1, positions)
        # A group without columns has no span. Its scale means nothing, so it gets the first one's.
        groups = 1 if g_idx.is_meta else int(g_idx.max()) + 1
        spans = positions.new_zeros(groups).index_put_((g_idx.long(),), positions // layout.span)
        g_idx = g_idx.clone()

    def by_group(values: Tensor) -> Tensor:
        return _by_row(values, rows).index_select(1, spans).contiguous()

    scales = by_group(tiles.scales.contiguous().view(getattr(torch, layout.scale_dtype)))
    zeros = None if tiles.zeros is None else by_group(tiles.zeros)
    return QuantizedWeight(
        layout.format, columns, group_size, pack_codes(codes[:, :columns], bits), scales, zeros, g_idx
    )


def _groups_of_spans(in_features: int, group_size: int, span: int, device: torch.device) -> Tensor:
    starts = torch.arange(0, in_features, span, device=device)
    return starts // (in_features if group_size == -1 else group_size)


def _sorted_by_group(g_idx: Tensor, groups: int) -> tuple[int, Tensor, Tensor]:
    """A span, the columns sorted by group with each group padded to whole spans, and the group of each span.

    Groups differ in size when a layer in activation order has been split along its inputs.
    """
    g_idx = g_idx.long()
    sizes = torch.bincount(g_idx, minlength=groups)
    # A span's scale and zero take about as much room as six codes.
    span = min(_SPANS, key=lambda span: int(((sizes + span - 1) // span).sum()) * (span + 6))
    spans = (sizes + span - 1) // span
    padding = spans * span - sizes
    sorted_groups, columns = g_idx.sort(stable=True)
    positions = torch.arange(len(g_idx), device=g_idx.device) + (padding.cumsum(0) - padding)[sorted_groups]
    order = g_idx.new_full((cdiv(int(spans.sum()) * span, TILE_COLUMNS) * TILE_COLUMNS,), len(g_idx))
    return span, order.index_put_((positions,), columns).int(), torch.repeat_interleave(spans)


def _columns_in_memory_order(format: str, device: torch.device) -> Tensor:
    return torch.tensor(sorted(range(TILE_COLUMNS), key=partial(place, format)), device=device)


def _by_block(values: Tensor) -> Tensor:
    """(rows, pieces, ...) as (blocks, pieces, rows of a block, ...)."""
    padded = F.pad(values, (0, 0) * (values.dim() - 1) + (0, -len(values) % TILE_ROWS))
    return torch.unflatten(padded, 0, (-1, TILE_ROWS)).transpose(1, 2)


def _by_row(values: Tensor, rows: int) -> Tensor:
    return values.transpose(1, 2).flatten(0, 1)[:rows]


def _as_words(values: Tensor) -> Tensor:
    """A tensor of its own, since views of another dtype cannot be pickled beside their base."""
    return values.flatten().view(torch.int32).view(*values.shape[:-1], -1).clone()


def _shifts(weight: QuantizedWeight) -> Tensor | None:
    """None unless some code, even one that only pads, could pass the greatest float16."""
    exponents = weight.scales.float() - 127 if weight.format == "mxfp4" else weight.scales.float().abs().log2()
    if weight.format not in INTEGER_FORMATS:
        exponents += math.log2(_GREATEST_LEVELS[weight.format])
    elif weight.zeros is None:
        exponents += BITS[weight.format] - 1
    else:
        exponents += torch.maximum(weight.zeros, 2 ** BITS[weight.format] - 1 - weight.zeros).float().log2()
    shifts = (exponents.amax(1) - math.log2(torch.finfo(torch.float16).max)).ceil().clamp(min=0)
    return shifts.to(torch.uint8) if shifts.any() else None
