"""Buffers of 4-bit elements. The IR sees only their bytes: two elements each, along the last axis, low nibble first."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NoReturn

from tile_dsl.frontend.builder import current, in_kernel
from tile_dsl.frontend.source import here, refuse
from tile_dsl.frontend.tensors import Span, Tensor, indices_of
from tile_dsl.frontend.values import ScalarType, Value, as_python, integer
from tile_dsl.ir.dtypes import float16, float32, int32, uint16
from tile_dsl.ir.expr import Binary, Call, Expr, Load, binary, cast, const, known_int
from tile_dsl.ir.printer import format_expr
from tile_dsl.ir.simplify import simplify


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


def byte_shape(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    if not shape:
        raise refuse("A buffer of 4-bit elements needs an axis to pack them along.", "Use int32 for a single value.")
    return (*shape[:-1], as_python(halved(integer(shape[-1], "A size"), "The last size")))


class PackedTensor(Tensor):
    """`buffer` holds the bytes. `elements` has the user's shape; it works out indices, and is never emitted."""

    def __init__(self, storage: Tensor, shape: tuple[Any, ...], packing: str) -> None:
        super().__init__(storage.buffer, shape, storage._frame)
        self.packing = packing
        self._sizes = tuple(integer(size, "A size") for size in shape)

    @property
    def elements(self) -> Tensor:
        dtype = float32 if self.packing == "float4_e2m1fn" else int32
        return Tensor(replace(self.buffer, shape=self._sizes, dtype=dtype), self.shape, self._frame)

    @property
    def dtype(self) -> ScalarType:
        return ScalarType(self.packing)

    @property
    def strides(self) -> NoReturn:
        raise refuse(f"`{self.name}` holds 4-bit elements, which have no strides.", "Declare its bytes as uint8.")

    def load(self, point: tuple[Value, ...]) -> Expr:
        in_kernel(f"A read of `{self.name}`")
        return self.element(indices_of(point))

    def element(self, indices: tuple[Expr, ...]) -> Expr:
        """An int32, or a float32."""
        *outer, last = indices
        byte = cast(Load(self.buffer, (*outer, last // 2), here()), int32)
        code = binary("&", binary(">>", byte, cast(last % 2, int32) * 4), 15)
        if self.packing == "uint4":
            return code
        if self.packing == "int4":
            return binary("^", code, 8) - 8
        # As a float16 with these fields it has the same digits, subnormals included, and a smaller exponent.
        bits = binary("|", binary("&", code, 7) * 2**9, binary("&", code, 8) * 2**12)
        return cast(Call("reinterpret", (cast(bits, uint16),), float16), float32) * const(2**14, float32)

    def store(self, point: tuple[Value, ...], value: Any) -> NoReturn:
        raise refuse(
            f"An element of `{self.name}` cannot be written, since it shares a byte with another.",
            "Declare the buffer as uint8 of half the length, and store `low | high << 4`.",
        )

    def _position(self, axis: int, key: Any) -> Expr:
        return self.elements._position(axis, key)

    def _span(self, axis: int, key: Any) -> Span:
        return self.elements._span(axis, key)
