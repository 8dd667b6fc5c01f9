"""Layouts. The compiler chooses those of tiles itself; one on a tensor moves its elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tile_dsl.frontend.arguments import as_shape
from tile_dsl.frontend.builder import current
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.tensors import Tensor
from tile_dsl.frontend.values import Value, as_python, describe, integer
from tile_dsl.frontend.views.placements import Offset, is_contiguous, offset_in
from tile_dsl.ir.dtypes import int64
from tile_dsl.ir.expr import Binary, Buffer, Cast, Const, Expr, Var, as_expr, known_int
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.visit import substitute, variables


class Layout:
    """A map from the indices of a buffer of `shape` to indices of a row-major array, where its elements are stored."""

    def __init__(self, shape: Any, forward_fn: Callable[..., Any]) -> None:
        self.shape, self.forward_fn = as_shape(shape), forward_fn

    def __call__(self, *indices: Any) -> list[Any]:
        """Where the element at `indices` is stored."""
        stored = self.forward_fn(*indices)
        return list(stored) if isinstance(stored, list | tuple) else [stored]

    def map_forward_index(self, indices: Sequence[Any]) -> list[Any]:
        """Where the element at `indices` is stored."""
        return self(*indices)

    def get_input_shape(self) -> list[Any]:
        """The shape of the buffer."""
        return list(self.shape)

    def get_output_shape(self) -> list[Any]:
        """The shape of the array that it is stored as."""
        return [as_python(size) for size in _Traced(self).shape]

    def repeat(self, dim: int, factor: int) -> Layout:
        """That of `factor` such buffers along an axis, which are stored one after another."""
        axis, size = range(len(self.shape))[dim], self.shape[dim]

        def stored(*indices: Any) -> list[Any]:
            return [indices[axis] // size, *self(*indices[:axis], indices[axis] % size, *indices[axis + 1 :])]

        return self if factor == 1 else Layout((*self.shape[:axis], size * factor, *self.shape[axis + 1 :]), stored)

    def expand(self, leading_shape: Any) -> Layout:
        """That of a buffer with these further axes in front."""
        count = len(leading := as_shape(leading_shape))
        return Layout((*leading, *self.shape), lambda *indices: [*indices[:count], *self(*indices[count:])])


class Fragment(Layout):
    """Which thread and register should hold each element of a fragment. It is a hint."""

    def __init__(
        self,
        shape: Any,
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        def joined(*indices: Any) -> tuple[Any, Any]:
            thread = forward_thread_fn(*indices) if forward_thread_fn else 0
            return thread, forward_index_fn(*indices[: len(self.shape)]) if forward_index_fn else 0

        super().__init__(shape, forward_fn or joined)
        self.replicate_size = replicate

    def replicate(self, replicate: int) -> Fragment:
        """The hint for so many times the threads, which hold copies."""
        return Fragment(self.shape, self.forward_fn, replicate=self.replicate_size * replicate)

    def repeat(  # type: ignore[override]
        self, repeats: Sequence[int], repeat_on_thread: bool = False, lower_dim_first: bool = True
    ) -> Fragment:
        """The hint for a fragment of that many such tiles along each axis."""
        return Fragment([size * count for size, count in zip(self.shape, repeats, strict=True)])


class _Traced:
    """A layout's function as expressions."""

    def __init__(self, layout: Layout) -> None:
        self.sizes = {Var("index"): integer(size, "A size") for size in layout.shape}
        builder = current("A layout's shape")
        builder.is_in_layout = True
        self.stored = [integer(index, "An index") for index in layout(*map(Value, self.sizes))]
        builder.is_in_layout = False
        self.ranges = Ranges()
        for index, size in self.sizes.items():
            self.ranges.bind(index, 0, size - 1)
        self.shape = tuple(self._greatest(index) + 1 for index in self.stored)

    def _greatest(self, index: Expr) -> Expr:
        if all(var in self.sizes and known_int(self.sizes[var]) is not None for var in variables(index)):
            return as_expr(self.ranges.bounds(index)[1])
        if not variables(index) & self.sizes.keys():
            return index
        match index:
            case Var():
                return self.sizes[index] - 1
            case Binary(op="%"):
                return index.right - 1
            case Binary(op="+" | "*" | "//") | Cast():
                return index.with_operands(tuple(map(self._greatest, index.operands)))
        raise refuse("Over a run-time size, a layout may use only +, *, // and %.", "Make that size a constant.")


def _offset(tensor: Buffer, layout: Layout) -> Offset:
    traced = _Traced(layout)
    if len(traced.sizes) != len(tensor.shape) or not is_contiguous(tensor):
        raise refuse(
            f"A layout of rank {len(traced.sizes)} does not suit `{tensor.name}`.",
            "Give it the shape of the tensor, which must be contiguous.",
        )
    needed, room = (known_int(math.prod(shape, start=Const(1, int64))) for shape in (traced.shape, tensor.shape))
    if needed is not None and room is not None and needed > room:
        raise refuse(
            f"This layout stores `{tensor.name}` as {tuple(map(as_python, traced.shape))}, which is larger than it is.",
            "Pad the tensor to a multiple of what the layout divides its axes by.",
        )
    offset = offset_in(Buffer(tensor.name, traced.shape, tensor.dtype, "global"))(tuple(traced.stored))
    return lambda indices: substitute(offset, dict(zip(traced.sizes, indices, strict=True)))


def annotate_layout(layout_map: Mapping[Any, Layout | Callable[..., Any]]) -> None:
    """Says where the elements of tensors lie, throughout this T.Kernel block. For tiles it is a hint."""
    builder = current("T.annotate_layout")
    for tensor, layout in layout_map.items():
        if not isinstance(tensor, Tensor):
            raise refuse(f"Only a buffer has a layout, not {describe(tensor)}.", "Pass {buffer: layout}.")
        if not callable(layout):
            raise refuse(f"The layout of `{tensor.name}` is {describe(layout)}.", "Pass a T.Layout, or a function.")
        if tensor.buffer.scope == "global":
            thread = builder.launch("A layout of a tensor").launch.thread
            offset = _offset(tensor.buffer, layout if isinstance(layout, Layout) else Layout(tensor.shape, layout))
            builder.layouts.setdefault(thread, {})[tensor.buffer] = offset
