"""Element types."""

from __future__ import annotations

from functools import cached_property
from typing import Literal

Kind = Literal["bool", "int", "uint", "float"]


class DType(str):
    """An element type. It is its own name, which is also torch's name for it."""

    kind: Kind
    bits: int

    def __new__(cls, name: str, kind: Kind, bits: int) -> DType:
        self = super().__new__(cls, name)
        self.kind, self.bits = kind, bits
        return self

    def __getnewargs__(self) -> tuple[str, Kind, int]:  # type: ignore[override]
        return str(self), self.kind, self.bits

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_narrow_float(self) -> bool:
        return self.is_float and self.bits < 32

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer or boolean type."""
        if self.kind == "bool":
            return 0, 1
        if self.kind == "uint":
            return 0, 2**self.bits - 1
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    def wrap(self, value: int) -> int:
        """`value` as this integer type holds it."""
        low, high = self.limits
        return (value - low) % (high - low + 1) + low


boolean = DType("bool", "bool", 8)
int8 = DType("int8", "int", 8)
int16 = DType("int16", "int", 16)
int32 = DType("int32", "int", 32)
int64 = DType("int64", "int", 64)
uint8 = DType("uint8", "uint", 8)
uint16 = DType("uint16", "uint", 16)
uint32 = DType("uint32", "uint", 32)
uint64 = DType("uint64", "uint", 64)
float8_e4m3fn = DType("float8_e4m3fn", "float", 8)
float8_e5m2 = DType("float8_e5m2", "float", 8)
float16 = DType("float16", "float", 16)
bfloat16 = DType("bfloat16", "float", 16)
float32 = DType("float32", "float", 32)
float64 = DType("float64", "float", 64)

GREATEST_HALF = 65504
INTEGERS = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
FLOATS = (float8_e4m3fn, float8_e5m2, float16, bfloat16, float32, float64)
BY_NAME: dict[str, DType] = {str(dtype): dtype for dtype in (boolean, *INTEGERS, *FLOATS)}
PACKINGS = ("int4", "uint4", "float4_e2m1fn")  # types of buffers, not of values: two elements share a byte


def promote(left: DType, right: DType) -> DType:
    """The type of mixed arithmetic: float beats integer, wider wins, unsigned and float16 win ties."""
    if left is right:
        return left
    if {left, right} == {float8_e4m3fn, float8_e5m2}:  # neither holds the other
        return float16
    return max(left, right, key=lambda d: (d.is_float, d.is_integer, d.bits, d.kind == "uint", d == float16))


def can_multiply(left: DType, right: DType) -> bool:
    """Whether tiles of these types may be the operands of one matmul."""
    return left == right or {left, right} == {float8_e4m3fn, float8_e5m2}
