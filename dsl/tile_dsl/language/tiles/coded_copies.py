"""Copies and fills of buffers that hold codes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tile_dsl.frontend.boxes import Axis, Box, each_element, paired
from tile_dsl.frontend.builder import Builder
from tile_dsl.frontend.elements.coded import CodedTensor, halved
from tile_dsl.frontend.loops import guarded
from tile_dsl.frontend.tensors import Element, Slice
from tile_dsl.frontend.values import Value
from tile_dsl.ir.expr import Expr, as_expr, as_int, cast, or_padding
from tile_dsl.ir.stmt import Store


def coded_tensor(operand: Any) -> CodedTensor | None:
    tensor = operand.tensor if isinstance(operand, Slice | Element) else operand
    return tensor if isinstance(tensor, CodedTensor) else None


def paired_bytes(builder: Builder, src: Any, dst: Any) -> tuple[Box, Box] | None:
    """The boxes of bytes that a copy moves between, if both sides have one format."""
    origin, target = coded_tensor(src), coded_tensor(dst)
    if origin is None or target is None or origin.format != target.format:
        return None
    source, destination = paired(builder, _by_element(src), _by_element(dst), "T.copy")
    return _bytes(source, origin), _bytes(destination, target)


def convert(builder: Builder, src: Any, dst: Any) -> None:
    """A copy that decodes, encodes, or both."""
    source, destination = paired(builder, _by_element(src), _by_element(dst), "T.copy")
    if source.is_empty:
        return
    origin, target = coded_tensor(src), coded_tensor(dst)
    with each_element(builder, "T.copy", source, destination) as offsets, guarded(builder, destination.holds(offsets)):
        value = source.load(offsets) if origin is None else _decoded(source, origin, offsets)
        indices = destination.indices(offsets)
        if target is None:
            builder.emit(Store(destination.buffer, indices, cast(value, destination.buffer.dtype)))
        else:
            target.store(tuple(map(Value, indices)), Value(value))


def fill(builder: Builder, operand: Any, target: CodedTensor, value: Any) -> None:
    box = Box.of(builder, _by_element(operand), "What is filled").bounded()
    with each_element(builder, "T.fill", box) as offsets, guarded(builder, box.holds(offsets)):
        target.store(tuple(map(Value, box.indices(offsets))), value)


def _decoded(source: Box, origin: CodedTensor, offsets: tuple[Expr, ...]) -> Expr:
    return or_padding(source.holds(offsets), origin.element(source.indices(offsets)))


def _by_element(operand: Any) -> Any:
    if (tensor := coded_tensor(operand)) is None:
        return operand
    if isinstance(operand, Element):
        return Element(tensor.elements, operand.point)
    return Slice(tensor.elements, operand.spans) if isinstance(operand, Slice) else tensor.elements


def _bytes(box: Box, tensor: CodedTensor) -> Box:
    if not tensor.is_packed:
        return replace(box, buffer=tensor.buffer)
    *outer, last = box.axes
    where = f"of a copy along the last axis of `{tensor.name}`"
    extent = None if last.extent is None else as_int(halved(as_expr(last.extent), f"The length {where}"))
    is_to_the_edge = last.end is not None and last.end == box.buffer.shape[-1]
    end = tensor.buffer.shape[-1] if is_to_the_edge else last.end and halved(last.end, f"The end {where}")
    axis = Axis(halved(last.start, f"The start {where}"), extent, end, last.is_sliced)
    return replace(box, buffer=tensor.buffer, axes=(*outer, axis))
