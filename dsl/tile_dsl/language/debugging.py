"""Printing and checking from inside a kernel."""

from __future__ import annotations

from typing import Any

from tile_dsl.frontend.boxes import Box, each_element
from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.loops import guarded, serial_nest
from tile_dsl.frontend.tensors import Slice, Tensor
from tile_dsl.frontend.values import scalar, truth
from tile_dsl.ir.expr import Expr, as_expr
from tile_dsl.ir.stmt import Assert, Print


def print(obj: Any = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Prints a scalar, a string, or each element of a buffer or slice, after `msg`, when the kernel runs."""
    builder = in_kernel("T.print")
    label: tuple[str | Expr, ...] = (f"{msg} ",) if msg else ()
    if obj is None or isinstance(obj, str):
        builder.emit(Print((" ".join(text for text in (str(msg), obj) if text),)))
    elif not isinstance(obj, Tensor | Slice):
        builder.emit(Print((*label, scalar(obj))))
    else:
        box = Box.of(builder, obj, "What is printed").bounded()
        # Memory that every thread can read is printed in order.
        is_ordered = box.is_static and box.buffer.scope != "fragment"
        extents = [as_expr(extent) for extent in box.region().shape]
        with serial_nest(builder, extents) if is_ordered else each_element(builder, "T.print", box) as offsets:
            indices = [part for index in box.indices(offsets) for part in (", ", index)][1:]
            with guarded(builder, box.holds(offsets)):
                builder.emit(Print((*label, f"{box.buffer.name}[", *indices, "] = ", box.load(offsets))))


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Stops the kernel with an error where `condition` is false."""
    in_kernel("T.device_assert").emit(Assert(truth(condition), str(msg)))
