"""Atomic updates of global and shared memory."""

from __future__ import annotations

from typing import Any

from tile_dsl.frontend.boxes import Box, each_element, paired
from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.elements.vector_tensors import as_scalars
from tile_dsl.frontend.elements.vectors import Vector, as_vector
from tile_dsl.frontend.loops import guarded
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.tensors import Element, Slice, Tensor, as_slice, indices_of, neighbours
from tile_dsl.frontend.values import Value, converted, is_literal, numeric, operate
from tile_dsl.ir.dtypes import DType, boolean
from tile_dsl.ir.expr import Buffer, Expr, Var, all_of
from tile_dsl.ir.stmt import Atomic, AtomicOp
from tile_dsl.language.launch import flat_thread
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


def atomic_store(dst: Any, src: Any, memory_order: str = "seq_cst") -> None:
    """Writes an element that other blocks watch."""
    if memory_order in ("consume", "acquire", "acq_rel"):
        raise refuse(f"atomic_store does not support memory_order {memory_order!r}.", 'Use "release" or "seq_cst".')
    _atomic("exchange", dst, src, memory_order, False)


def atomic_and(dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """As `atomic_add`, with `&`."""
    return _atomic("bit_and", dst, value, memory_order, return_prev)


def atomic_or(dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """As `atomic_add`, with `|`."""
    return _atomic("bit_or", dst, value, memory_order, return_prev)


def atomic_xor(dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """As `atomic_add`, with `^`."""
    return _atomic("bit_xor", dst, value, memory_order, return_prev)


def atomic_exchange(dst: Any, value: Any, memory_order: str | None = None) -> Any:
    """Writes an element, and returns what it held."""
    return _atomic("exchange", dst, value, memory_order, True)


def atomic_cas(dst: Any, expected: Any, value: Any, memory_order: str | None = None) -> Any:
    """Compare-and-swap: writes an element only if it has the bits of `expected`. It returns what the element held."""
    if isinstance(value, Vector) or isinstance(expected, Vector):
        remedy = "Swap an integer of its width, in a T.view of the tensor."
        raise refuse("T.atomic_cas compares one element, not a vector.", remedy)
    return _atomic("exchange", dst, value, memory_order, True, expected)


def atomic_addx2(dst: Any, value: Any, return_prev: bool = False) -> Any:
    """Adds the two adjacent elements from `value` on to those from `dst` on. `return_prev` gives a vector."""
    return _add_adjacent(2, dst, value, return_prev)


def atomic_addx4(dst: Any, value: Any, return_prev: bool = False) -> Any:
    """Adds the four adjacent elements from `value` on to those from `dst` on. `return_prev` gives a vector."""
    return _add_adjacent(4, dst, value, return_prev)


def _add_adjacent(count: int, dst: Any, value: Any, return_prev: bool) -> Any:
    what = f"An operand of T.atomic_addx{count}"
    if not in_kernel(what).in_parallel:  # it is a thread's instruction, so it does not show that the block adds once
        flat_thread(what)
    targets = neighbours(dst, count, what)
    is_place = isinstance(value, Tensor | Slice | Element)
    terms = neighbours(value, count, what) if is_place else as_vector(value, count)
    previous = [_atomic("add", *pair, None, return_prev) for pair in zip(targets, terms, strict=True)]
    return Vector(previous) if return_prev else None


def _term(op: AtomicOp, value: Any, dtype: DType) -> Expr:
    """An integer that loses to all that the destination can hold must not wrap round and win."""
    if op in ("max", "min") and dtype.is_integer and not is_literal(value) and (own := numeric(value).dtype).is_integer:
        (least, most), (own_least, own_most) = dtype.limits, own.limits
        if own_least < least if op == "max" else own_most > most:
            value = operate(op, value, least if op == "max" else most)
    return converted(value, dtype)


def _atomic(
    op: AtomicOp, dst: Any, value: Any, memory_order: str | None, return_prev: bool, expected: Any = None
) -> Any:
    name = f"T.atomic_{op.removeprefix('bit_')}"
    builder = in_kernel(name)
    dst = as_scalars(dst, is_origin=isinstance(value, Tensor))
    if isinstance(value, Vector):
        pairs = zip(neighbours(dst, len(value), f"The destination of {name}"), value, strict=True)
        found = [_atomic(op, *pair, memory_order, return_prev) for pair in pairs]
        return Vector(found) if return_prev else None
    if memory_order not in (None, *_ORDERS):
        raise refuse(f"{memory_order!r} is not a memory order.", f"Use one of {', '.join(_ORDERS)}.")
    is_ordered = memory_order not in (None, "relaxed")
    if isinstance(dst, Element) and not isinstance(value, Tensor | Slice):
        buffer = _updatable(as_slice(dst, f"The destination of {name}").tensor.buffer, name)
        previous = Var("previous", buffer.dtype) if return_prev else None
        compared = None if expected is None else builder.snapshot("expected", converted(expected, buffer.dtype))
        term = _term(op, value, buffer.dtype)
        builder.emit(Atomic(op, buffer, indices_of(dst.point), term, previous, is_ordered, expected=compared))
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
        operand = builder.snapshot("operand", _term(op, value, boxes[0].buffer.dtype))
    buffer = _updatable(boxes[-1].buffer, name)
    with each_element(builder, name, *boxes) as offsets, guarded(builder, all_of(box.holds(offsets) for box in boxes)):
        element = _term(op, Value(boxes[0].load(offsets)), buffer.dtype) if operand is None else operand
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
    if buffer.dtype.is_float and name in ("T.atomic_and", "T.atomic_or", "T.atomic_xor"):
        raise refuse(f"{name} takes integers, not {buffer.dtype}.", "Update a T.view of it.")
    return buffer
