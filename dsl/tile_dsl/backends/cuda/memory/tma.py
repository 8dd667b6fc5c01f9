"""Which copies TMA can do, and the boxes that it does them in."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tile_dsl.backends.cuda.context import VECTOR_BYTES, Context
from tile_dsl.backends.cuda.layout.shared import PATTERN_ROWS, SharedLayout
from tile_dsl.backends.interface import TensorMapArgument, Window
from tile_dsl.ir.dtypes import int32, int64
from tile_dsl.ir.expr import Buffer, Expr, Var, as_expr, binary, cast, known_int
from tile_dsl.ir.stmt import Patches, Region

_MOST_AXES = 5
_LONGEST_BOX = 256


@dataclass(frozen=True)
class Box:
    """One instruction's share of a copy: its place in the shared tile, and its coordinates, innermost first."""

    tensor_map: Var
    offset: Expr
    row: int
    column: int
    coordinates: tuple[Expr, ...]


def obstacle(context: Context, region: Region, tile: Buffer, stores: bool) -> str | None:
    """Why TMA cannot move between the global `region` and the whole of `tile`; None if it can."""
    tensor, ranges = region.buffer, context.ranges
    unit = VECTOR_BYTES // tensor.dtype.bytes
    if not context.architecture.has_tma:
        return f"{context.architecture.name} copies without TMA"
    if tensor.dtype != tile.dtype:
        return "the copy converts its elements"
    if not tile.shape or not region.extents or region.extents[-1] != tile.static_shape[-1]:
        return f"the tile's rows do not run along the last axis of {tensor.name}"
    axes = _described_axes(context, region)
    fixed = [stride for axis in axes[:-1] if (stride := known_int(tensor.strides[axis])) is not None]
    if not context.has_aligned_rows(tensor, unit) or any(stride % unit or not 0 < stride < 2**36 for stride in fixed):
        return f"the rows of {tensor.name} do not start at multiples of 16 bytes"
    if not ranges.is_multiple(region.starts[-1], unit) or region.extents[-1] % unit:
        return "the tile's rows do not start and end at multiples of 16 bytes"
    if isinstance(region, Patches) and not _suits_im2col(context, region, SharedLayout.of(tile)):
        return "its columns do not divide the channels, or its window is too large for TMA"
    if len(axes) > _MOST_AXES or _box_shape(region, SharedLayout.of(tile)) is None:
        return "the tile does not divide into TMA boxes"
    unclamped = [s for s in region.starts if isinstance(region, Patches) or s.dtype != int64]
    if not all(_fits(context, coordinate) for coordinate in (*unclamped, *tensor.shape)):
        return "its coordinates may not fit 32 bits"
    if stores and not ranges.is_multiple(tensor.shape[-1], unit):  # a store is clipped only to whole 16 bytes
        return f"the rows of {tensor.name} may end within 16 bytes"
    return None


def box_shape(region: Region, layout: SharedLayout) -> tuple[int, ...]:
    """For a copy that has no `obstacle`."""
    shape = _box_shape(region, layout)
    assert shape is not None
    return shape


def boxes(context: Context, region: Region, layout: SharedLayout, short: tuple[int, Expr] | None = None) -> list[Box]:
    """The instructions for a copy that has no `obstacle`. `short` is an axis, and the length that they are cut to."""
    shape = box_shape(region, layout)
    tensor, axes = region.buffer, _described_axes(context, region)[::-1]
    description = TensorMapArgument(
        context.program.tensors.index(tensor),
        tensor.dtype,
        sizes=tuple(tensor.shape[axis] for axis in axes),
        strides=tuple(cast(tensor.strides[axis], int64) * tensor.dtype.bytes for axis in axes[1:]),
        box=tuple(shape[axis] for axis in axes),
        swizzle=layout.swizzle,
        short=short and (axes.index(short[0]), short[1]),
    )
    if isinstance(region, Patches):
        return _im2col_boxes(context, region, layout, description)
    tensor_map = context.tensor_maps.setdefault(description, Var(f"{tensor.name}_{'edge_map' if short else 'map'}"))
    row_axis = region.axes[0] if region.axes else 0
    result = []
    for column in range(0, region.extents[-1], shape[-1]):
        for row in range(0, layout.rows, math.prod(shape[:-1])):
            moves = {row_axis: row, len(shape) - 1: column}
            coordinates = (context.simplify(_start(context, region, axis) + moves.get(axis, 0)) for axis in axes)
            result.append(Box(tensor_map, layout.place(as_expr(row), as_expr(column)), row, column, tuple(coordinates)))
    return result


def _fits(context: Context, coordinate: Expr) -> bool:
    return all(-(2**31) <= end < 2**31 for end in context.ranges.bounds(coordinate))


def _start(context: Context, region: Region, axis: int) -> Expr:
    """In 32 bits. A region that lies far outside the tensor moves to just outside it."""
    start = region.starts[axis]
    if not _fits(context, start):
        unit = VECTOR_BYTES // region.buffer.dtype.bytes if axis == len(region.starts) - 1 else 1
        end = (cast(region.buffer.shape[axis], start.dtype) + (unit - 1)) // unit * unit
        start = binary("max", binary("min", start, end), -region.extents[axis])
    return cast(start, int32)


def _suits_im2col(context: Context, patches: Patches, layout: SharedLayout) -> bool:
    """One instruction takes one tap of the window."""
    reach = (patches.kernel - 1) * patches.dilation
    fits = max(patches.padding, reach) < 128 and patches.stride <= 8 and len(patches.shape) == 2
    # TMA wants the window to fit the padded image, and the first pixel to be inside it.
    sides = [context.ranges.bounds(side)[0] for side in patches.buffer.shape[1:3]]
    fits &= max(1, min(sides)) + 2 * patches.padding > reach and context.ranges.bounds(patches.starts[2])[0] >= 0
    return fits and context.ranges.is_multiple(patches.buffer.shape[-1], layout.atom_columns)


def _im2col_boxes(context: Context, patches: Patches, layout: SharedLayout, tiled: TensorMapArgument) -> list[Box]:
    """The two coordinates after the tensor's four are the tap's distance from the window's corner."""
    window = Window(-patches.padding, patches.padding - (patches.kernel - 1) * patches.dilation, patches.stride)
    tensor_map = context.tensor_maps.setdefault(replace(tiled, window=window), Var(f"{patches.buffer.name}_map"))
    result = []
    for column in range(0, patches.extents[-1], tiled.box[0]):
        for row in range(0, layout.rows, tiled.box[1]):
            place = as_expr(row), as_expr(column)
            corner, down, right = patches.window(place)
            coordinates = (context.simplify(cast(index, int32)) for index in (*corner[::-1], right, down))
            result.append(Box(tensor_map, layout.place(*place), row, column, tuple(coordinates)))
    return result


def _described_axes(context: Context, region: Region) -> list[int]:
    """The axes that go into the tensor map. One of size 1 may have any stride, so it is left out where it can be."""
    *outer, last = range(len(region.extents))
    if isinstance(region, Patches):
        return [*outer, last]
    sizes, bounds = region.buffer.shape, context.ranges.bounds
    kept = [a for a in outer if (known_int(sizes[a]), region.extents[a], bounds(region.starts[a])) != (1, 1, (0, 0))]
    return [*kept, last]


def _box_shape(region: Region, layout: SharedLayout) -> tuple[int, ...] | None:
    """The extents of one box, by the tensor's axes. Each box fills a contiguous, aligned piece of the tile."""
    shape = [*region.extents[:-1], layout.atom_columns]
    long_axes = [axis for axis, extent in enumerate(shape) if extent > _LONGEST_BOX]
    if long_axes:
        (axis, *others) = long_axes
        if others or axis != region.axes[0] or (axis < len(shape) - 1 and len(region.axes) > 2):
            return None
        unit = PATTERN_ROWS if axis < len(shape) - 1 else 128 // layout.element_bytes
        pieces = [piece for piece in range(unit, _LONGEST_BOX + 1, unit) if shape[axis] % piece == 0]
        if not pieces:
            return None
        shape[axis] = pieces[-1]
    return tuple(shape)
