"""Copies from buffers of 4-bit elements."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tile_dsl.frontend.boxes import Axis, Box, each_element, paired
from tile_dsl.frontend.builder import Builder
from tile_dsl.frontend.loops import guarded
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.tensors import Element, Slice, Tensor
from tile_dsl.frontend.views.packed import PackedTensor, halved
from tile_dsl.ir.expr import all_of, as_expr, as_int, bounds_checks, cast, or_padding
from tile_dsl.ir.stmt import Store


def packed_tensor(operand: Any) -> PackedTensor | None:
    tensor = operand.tensor if isinstance(operand, Slice | Element) else operand
    return tensor if isinstance(tensor, PackedTensor) else None


def paired_bytes(builder: Builder, src: Any, dst: Any, target: PackedTensor) -> tuple[Box, Box]:
    """The boxes of bytes that a copy into `target` moves between."""
    origin = packed_tensor(src)
    if origin is None or origin.packing != target.packing:
        raise refuse(
            f"T.copy cannot convert to {target.packing}, the type of `{target.name}`.",
            "Declare the destination as uint8 of half the length, and store `low | high << 4`.",
        )
    source, destination = paired(builder, _by_element(src), _by_element(dst), "T.copy")
    return _bytes(source, origin), _bytes(destination, target)


def unpack(builder: Builder, src: Any, dst: Any, origin: PackedTensor) -> None:
    source, destination = paired(builder, _by_element(src), dst, "T.copy")
    if source.is_empty:
        return
    with each_element(builder, "T.copy", source, destination) as offsets, guarded(builder, destination.holds(offsets)):
        indices = source.indices(offsets)
        inside = bounds_checks(source.buffer, indices) if source.buffer.scope == "global" else []
        value = or_padding(all_of([source.holds(offsets), *inside]), origin.element(indices))
        builder.emit(Store(destination.buffer, destination.indices(offsets), cast(value, destination.buffer.dtype)))


def _by_element(operand: Any) -> Tensor | Slice | Element:
    tensor = packed_tensor(operand)
    assert tensor is not None
    if isinstance(operand, Element):
        return Element(tensor.elements, operand.point)
    return Slice(tensor.elements, operand.spans) if isinstance(operand, Slice) else tensor.elements


def _bytes(box: Box, tensor: PackedTensor) -> Box:
    *outer, last = box.axes
    where = f"of a copy along the last axis of `{tensor.name}`"
    extent = None if last.extent is None else as_int(halved(as_expr(last.extent), f"The length {where}"))
    end = None if last.end is None else halved(last.end, f"The end {where}")
    axis = Axis(halved(last.start, f"The start {where}"), extent, end, last.is_sliced)
    return replace(box, buffer=tensor.buffer, axes=(*outer, axis))
