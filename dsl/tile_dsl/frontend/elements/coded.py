"""Buffers of codes, which the IR sees as bytes. Two 4-bit elements share one, along the last axis, low nibble first."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tile_dsl.frontend.builder import current, in_kernel
from tile_dsl.frontend.elements.formats import decoded, encoded, value_type
from tile_dsl.frontend.elements.nibbles import NibbleResolver, NibbleStore
from tile_dsl.frontend.source import here, refuse
from tile_dsl.frontend.tensors import Span, Tensor, indices_of
from tile_dsl.frontend.values import Value, as_python, integer
from tile_dsl.ir.dtypes import PACKINGS, int32, uint8
from tile_dsl.ir.expr import Binary, Expr, Load, all_of, binary, bounds_checks, cast, known_int, or_padding
from tile_dsl.ir.printer import format_expr
from tile_dsl.ir.simplify import simplify
from tile_dsl.ir.stmt import Store


def halved(count: Expr, what: str) -> Expr:
    """A number of elements as one of bytes."""
    if isinstance(count, Binary) and count.op == "*":  # `2 * pairs` must give a bare size, for an argument to bind
        for factor, other in (count.operands, count.operands[::-1]):
            if known_int(factor) == 2:
                return other
    ranges = current().ranges
    if not ranges.is_multiple(count, 2):
        raise refuse(
            f"{what} must be even, since two 4-bit elements share a byte, but it is {format_expr(count)}.",
            "If it is known only at run time, write it as a multiple of 2, such as `2 * pairs`.",
        )
    return simplify(count // 2, ranges)


def byte_shape(shape: tuple[Any, ...], format: str) -> tuple[Any, ...]:
    """A run-time size that may be odd is rounded up."""
    if format not in PACKINGS or not shape:
        return shape
    last = integer(shape[-1], "A size")
    is_even = known_int(last) is not None or current().ranges.is_multiple(last, 2)
    return (*shape[:-1], as_python(halved(last, "The last size") if is_even else (last + 1) // 2))


def byte_strides(strides: tuple[Any, ...], format: str) -> tuple[Any, ...]:
    if format not in PACKINGS or not strides:
        return strides
    *outer, last = (integer(stride, "A stride") for stride in strides)
    if known_int(last) != 1:
        raise refuse(f"The last stride must be 1, since two {format} elements share a byte.", "Make that axis last.")
    steps = (stride // 2 if known_int(stride) is None else halved(stride, "A stride") for stride in outer)
    return (*map(as_python, steps), 1)


class CodedTensor(Tensor):
    """`buffer` holds the bytes. `elements` has the user's shape; it works out indices, and is never emitted."""

    def __init__(self, storage: Tensor, shape: tuple[Any, ...], format: str) -> None:
        super().__init__(storage.buffer, shape, storage._frame)
        self.format, self.bytes = format, storage
        self.is_packed = format in PACKINGS and bool(shape)
        self._sizes = tuple(integer(size, "A size") for size in shape)

    @property
    def elements(self) -> Tensor:
        return Tensor(replace(self.buffer, shape=self._sizes, dtype=value_type(self.format)), self.shape, self._frame)

    @property
    def strides(self) -> tuple[Any, ...]:
        steps = self.bytes.strides
        return (*(stride * 2 for stride in steps[:-1]), *steps[-1:]) if self.is_packed else steps

    def load(self, point: tuple[Value, ...]) -> Expr:
        in_kernel(f"A read of `{self.name}`")
        return self.element(indices_of(point))

    def code(self, indices: tuple[Expr, ...]) -> Expr:
        if not self.is_packed:
            return cast(Load(self.buffer, indices, here()), int32)
        *outer, last = indices
        byte = cast(Load(self.buffer, (*outer, last // 2), here()), int32)
        return binary("&", binary(">>", byte, cast(last % 2, int32) * 4), 15)

    def element(self, indices: tuple[Expr, ...]) -> Expr:
        """An int32, or a float32."""
        inside = bounds_checks(self.elements.buffer, indices) if self.buffer.scope == "global" else []
        return or_padding(all_of(inside), decoded(self.format, self.code(indices)))

    def store(self, point: tuple[Value, ...], value: Any) -> None:
        builder, code = in_kernel(f"A write to `{self.name}`"), encoded(self.format, value)
        if not self.is_packed:
            builder.emit(Store(self.buffer, indices_of(point), cast(code, uint8)))
            return
        indices = tuple(builder.expanded(builder.snapshot("index", index)) for index in indices_of(point))
        builder.emit(NibbleStore(self.buffer, indices, code))
        builder.expansions[NibbleResolver(builder.root)] = None

    def _position(self, axis: int, key: Any) -> Expr:
        return self.elements._position(axis, key)

    def _span(self, axis: int, key: Any) -> Span:
        return self.elements._span(axis, key)
