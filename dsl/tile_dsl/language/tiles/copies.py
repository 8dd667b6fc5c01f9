"""Moving data: copies and fills."""

from __future__ import annotations

import operator
from typing import Any

from tile_dsl.frontend.boxes import Box, each_element, paired, static_region
from tile_dsl.frontend.builder import Builder, in_kernel
from tile_dsl.frontend.elements.vector_tensors import VectorElement, as_scalars
from tile_dsl.frontend.elements.vectors import Vector, as_vector
from tile_dsl.frontend.loops import guarded, parallel_loop
from tile_dsl.frontend.source import here, refuse
from tile_dsl.frontend.tensors import Element, Tensor, as_slice
from tile_dsl.frontend.values import constant, converted, describe, integer
from tile_dsl.ir.expr import Load, as_expr, binary, cast, known_int, select
from tile_dsl.ir.stmt import Copy, Fill, Patches, Region, Store
from tile_dsl.language.memory import allocate
from tile_dsl.language.tiles import coded_copies
from tile_dsl.language.tiles.coded_copies import coded_tensor, paired_bytes


def copy(
    src: Any,
    dst: Any,
    *,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    prefer_instruction: str | None = None,
    annotations: Any = None,
    loop_layout: Any = None,
) -> None:
    """Copies and casts a buffer or slice. An element stands for a tile that starts there. The keywords are hints."""
    builder = in_kernel("T.copy")
    is_origin = not (isinstance(src, VectorElement) and isinstance(dst, VectorElement))
    src, dst = as_scalars(src, is_origin), as_scalars(dst, is_origin)
    if isinstance(src, Element) and isinstance(dst, Element):
        dst.tensor.store(dst.point, src)
        return
    boxes = paired_bytes(builder, src, dst)
    if boxes is None and any(coded_tensor(operand) is not None for operand in (src, dst)):
        coded_copies.convert(builder, src, dst)
        return
    source, destination = boxes or paired(builder, src, dst, "T.copy")
    if not source.is_empty:
        _move(builder, apart(builder, source, destination), destination)


def _move(builder: Builder, source: Box, destination: Box) -> None:
    if source.is_static and "local" not in (source.buffer.scope, destination.buffer.scope):
        builder.emit(Copy(source.region(), destination.region()))
        return
    with each_element(builder, "T.copy", source, destination) as offsets, guarded(builder, destination.holds(offsets)):
        value = cast(source.load(offsets), destination.buffer.dtype)
        builder.emit(Store(destination.buffer, destination.indices(offsets), value))


def apart(builder: Builder, source: Box, destination: Box) -> Box:
    """The source, or a copy of it if it may overlap the destination."""
    if builder.root(source.buffer) is not builder.root(destination.buffer):
        return source
    for a, b in zip(source.axes, destination.axes, strict=True) if source.buffer is destination.buffer else ():
        gap = builder.distance(a.start, b.start)
        if gap is not None and (
            (a.extent is not None and gap >= a.extent) or (b.extent is not None and -gap >= b.extent)
        ):
            return source
    if not source.is_static:
        raise refuse(
            f"These two slices of `{source.buffer.name}` have run-time lengths, and may overlap.",
            "Copy through a shared tile or a fragment.",
        )
    scope: Any = "local" if source.buffer.scope == "local" else "fragment"
    tile = allocate(f"{source.buffer.name}_copy", source.region().shape or (1,), source.buffer.dtype, scope)
    held = Box.of(builder, tile, "A copy")
    _move(builder, source, held)
    return held


def im2col(
    img: Any,
    col: Any,
    nhw_step: Any,
    c_step: Any,
    kernel: int,
    stride: int,
    dilation: int,
    pad: int,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """Fills `col` with tile (`nhw_step`, `c_step`) of the matrix of an NHWC tensor's windows, padded with 0.

    Rows are (image, output row, output column), and columns are (kernel row, kernel column, channel).
    """
    builder = in_kernel("T.im2col")
    image = Box.of(builder, img, "The image of T.im2col").buffer
    if not isinstance(img, Tensor) or image.scope != "global" or len(image.shape) != 4:
        raise refuse(f"T.im2col reads a whole NHWC tensor, not {describe(img)}.", "Pass one with four axes.")
    tile = static_region(builder, col, "The destination of T.im2col")
    if len(tile.extents) < 2 or any(extent != 1 for extent in tile.extents[:-2]):
        raise refuse(f"T.im2col fills a matrix, not {tile.extents}.", "Index all but the last two axes with scalars.")
    sizes = {"`kernel`": kernel, "`stride`": stride, "`dilation`": dilation}
    size, step, spread = (constant(value, name, least=1) for name, value in sizes.items())
    padding, zero = constant(pad, "`pad`", least=0), as_expr(0)
    for side in map(known_int, image.shape[1:3]):
        if side is not None and side + 2 * padding <= (size - 1) * spread:
            raise refuse(f"The window does not fit a side of {side} pixels.", "Use more padding, or a smaller kernel.")
    numbers = (builder.snapshot("tile", integer(number, "A tile's number")) for number in (nhw_step, c_step))
    starts = (number * extent for number, extent in zip(numbers, tile.extents[-2:], strict=True))
    builder.emit(
        Copy(Patches(image, (zero, zero, *starts), (1, 1, *tile.extents[-2:]), (), size, step, spread, padding), tile)
    )


def fill(buffer: Any, value: Any, annotations: Any = None) -> None:
    """Sets every element of a buffer or slice."""
    builder = in_kernel("T.fill")
    if isinstance(buffer, Element):
        buffer.tensor.store(buffer.point, value)
        return
    if isinstance(value, Vector) and coded_tensor(as_scalars(buffer)) is None:
        _fill_lanes(builder, buffer, value)
        return
    if (target := coded_tensor(buffer := as_scalars(buffer))) is not None:
        coded_copies.fill(builder, buffer, target, value)
        return
    box = Box.of(builder, buffer, "What is filled").bounded()
    filler = builder.snapshot("filler", converted(value, box.buffer.dtype))
    if box.is_empty:
        return
    if box.is_static and box.buffer.scope != "local":
        builder.emit(Fill(box.region(), filler))
        return
    with each_element(builder, "T.fill", box) as offsets, guarded(builder, box.holds(offsets)):
        builder.emit(Store(box.buffer, box.indices(offsets), filler))


def _fill_lanes(builder: Builder, buffer: Any, value: Vector) -> None:
    place = as_slice(buffer, "What is filled")
    lanes = as_vector(value, place.shape[-1] if isinstance(buffer, VectorElement) else place.lanes)
    box = Box.of(builder, place, "What is filled").bounded()
    first, *others = (builder.snapshot("filler", converted(lane, box.buffer.dtype)) for lane in lanes)
    with each_element(builder, "T.fill", box) as offsets, guarded(builder, box.holds(offsets)):
        indices = box.indices(offsets)
        for number, lane in enumerate(others, 1):
            first = select(binary("==", indices[-1] % len(lanes), number), lane, first)
        builder.emit(Store(box.buffer, indices, first))


def clear(buffer: Any, annotations: Any = None) -> None:
    """Sets every element of a buffer or slice to zero."""
    fill(buffer, 0)


def transpose(src: Any, dst: Any, annotations: Any = None) -> None:
    """Copies a tile to one whose last two axes are the other way round."""
    builder = in_kernel("T.transpose")
    source, target = (
        static_region(builder, operand, "An operand of T.transpose", may_be_global=True) for operand in (src, dst)
    )
    rank = max(len(source.extents), len(target.extents))
    given, wanted = ((1,) * (rank - len(each.extents)) + each.extents for each in (source, target))
    if min(len(source.extents), len(target.extents)) < 2 or wanted != (*given[:-2], *given[:-3:-1]):
        raise refuse(f"{target.extents} is not the transpose of {source.extents}.", "Swap its last two sizes.")
    if builder.root(source.buffer) is builder.root(target.buffer):
        held = allocate(f"{source.buffer.name}_copy", source.extents, source.buffer.dtype, "shared")
        copy(src, held)
        source = Region.whole(held.buffer)
    with parallel_loop(builder, [as_expr(extent) for extent in source.extents], "T.transpose") as offsets:
        swapped = (*[as_expr(0)] * rank, *offsets[:-2], offsets[-1], offsets[-2])[-len(target.extents) :]
        value = Load(source.buffer, tuple(map(operator.add, source.starts, offsets)), here())
        place = tuple(map(operator.add, target.starts, swapped))
        builder.emit(Store(target.buffer, place, cast(value, target.buffer.dtype)))
