"""Atomic updates of global and shared memory."""

from __future__ import annotations

from typing import Any

from tile_dsl.frontend.boxes import Box, each_element, paired
from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.loops import guarded
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.tensors import Element, Slice, Tensor, as_slice, indices_of, neighbours
from tile_dsl.frontend.values import Value, converted
from tile_dsl.ir.dtypes import boolean
from tile_dsl.ir.expr import Buffer, Var, all_of, cast
from tile_dsl.ir.stmt import Atomic, AtomicOp
from tile_dsl.language.tiles.copies import apart

_ORDERS = ("relaxed", "consume", "acquire", "release", "acq_rel", "seq_cst")


def atomic_add(
    dst: Any,
    value: Any,
    memory_order: str | None = None,
    return_prev: bool = False,
    use_tma: bool = False,
    annotations: Any = None,
) -> Any:
    """Adds a scalar or a tile to global or shared memory, one atomic for each element.

    With a `memory_order` other than "relaxed", the block's earlier accesses come before it, and its later ones after.
    """
    return _atomic("add", dst, value, memory_order, return_prev)


def atomic_max(
    dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, annotations: Any = None
) -> Any:
    """As `atomic_add`, keeping the greater value."""
    return _atomic("max", dst, value, memory_order, return_prev)


def atomic_min(
    dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, annotations: Any = None
) -> Any:
    """As `atomic_add`, keeping the lesser value."""
    return _atomic("min", dst, value, memory_order, return_prev)


def atomic_load(src: Any, memory_order: str = "seq_cst") -> Any:
    """Reads an element that other blocks update. It adds 0, so the tensor counts as written."""
    return _atomic("add", src, -0.0, memory_order, True)


def atomic_addx2(dst: Any, value: Any, return_prev: bool = False) -> Any:
    """Adds the two adjacent elements from `value` on to those from `dst` on. `return_prev` gives a tuple."""
    return _add_adjacent(2, dst, value, return_prev)


def atomic_addx4(dst: Any, value: Any, return_prev: bool = False) -> Any:
    """Adds the four adjacent elements from `value` on to those from `dst` on. `return_prev` gives a tuple."""
    return _add_adjacent(4, dst, value, return_prev)


def _add_adjacent(count: int, dst: Any, value: Any, return_prev: bool) -> Any:
    targets, terms = (neighbours(operand, count, f"An operand of T.atomic_addx{count}") for operand in (dst, value))
    previous = tuple(_atomic("add", *pair, None, return_prev) for pair in zip(targets, terms, strict=True))
    return previous if return_prev else None


def _atomic(op: AtomicOp, dst: Any, value: Any, memory_order: str | None, return_prev: bool) -> Value | None:
    name = f"T.atomic_{op}"
    builder = in_kernel(name)
    if memory_order not in (None, *_ORDERS):
        raise refuse(f"{memory_order!r} is not a memory order.", f"Use one of {', '.join(_ORDERS)}.")
    is_ordered = memory_order not in (None, "relaxed")
    if isinstance(dst, Element) and not isinstance(value, Tensor | Slice):
        buffer = _updatable(as_slice(dst, f"The destination of {name}").tensor.buffer, name)
        previous = Var("previous", buffer.dtype) if return_prev else None
        builder.emit(Atomic(op, buffer, indices_of(dst.point), converted(value, buffer.dtype), previous, is_ordered))
        if previous is None:
            return None
        builder.awaits_name(previous)
        return Value(previous)
    if return_prev:
        raise refuse("`return_prev` needs a single element.", f"Call {name} on elements, in a T.Parallel loop.")
    if isinstance(value, Tensor | Slice | Element):
        source, destination = paired(builder, value, dst, name)
        boxes, operand = [apart(builder, source, destination), destination], None
    else:
        boxes = [Box.of(builder, dst, f"The destination of {name}").bounded()]
        operand = builder.snapshot("operand", converted(value, boxes[0].buffer.dtype))
    buffer = _updatable(boxes[-1].buffer, name)
    with each_element(builder, name, *boxes) as offsets, guarded(builder, all_of(box.holds(offsets) for box in boxes)):
        element = cast(boxes[0].load(offsets), buffer.dtype) if operand is None else operand
        builder.emit(Atomic(op, buffer, boxes[-1].indices(offsets), element, None, is_ordered))
    return None


def _updatable(buffer: Buffer, name: str) -> Buffer:
    if buffer.scope not in ("global", "shared"):
        raise refuse(
            f"{name} updates global or shared memory, but `{buffer.name}` is {buffer.scope}.",
            "The destination comes first. To sum within a fragment, use T.reduce_sum.",
        )
    if buffer.dtype == boolean:
        raise refuse(f"{name} does not work on booleans.", "Use an integer type.")
    return buffer
