"""Numbers that are stored as small codes. The IR holds their values as int32 or float32."""

from __future__ import annotations

import math
from typing import Any

from tile_dsl.frontend.values import ScalarType, Value, converted, named, scalar
from tile_dsl.ir.dtypes import DType, boolean, float16, float32, float64, int32, uint16
from tile_dsl.ir.expr import Call, Expr, binary, cast, const, select, total

# Halfway between neighbouring values of e2m1. A tie goes to the even code.
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_E8M0_BIAS, _E8M0_NAN = 127, 255
LIMITS = {"int4": (-8, 7), "uint4": (0, 15), "float4_e2m1fn": (-6.0, 6.0), "float8_e8m0fnu": (2.0**-127, 2.0**127)}


class Rounded(Value):
    """A float32 that a narrower format holds exactly. It has that type, but arithmetic on it is float32's."""

    def __init__(self, expr: Expr, format: str) -> None:
        super().__init__(expr)
        self.format = format

    @property
    def dtype(self) -> ScalarType:
        return ScalarType(self.format)

    def bound_to(self, expr: Expr) -> Rounded:
        return Rounded(expr, self.format)


def value_type(format: str) -> DType:
    return float32 if format.startswith("float") else int32


def decoded(format: str, code: Expr) -> Expr:
    """The value of an int32 code."""
    if format == "uint4":
        return code
    if format == "int4":
        return binary("^", code, 8) - 8
    if format == "float8_e8m0fnu":  # the least power is subnormal
        power = Call("reinterpret", (binary("max", code * 2**23, 2**22),), float32)
        return select(binary("==", code, _E8M0_NAN), const(math.nan, float32), power)
    # As a float16 with these fields it has the same digits, subnormals included, and a smaller exponent.
    bits = binary("|", binary("&", code, 7) * 2**9, binary("&", code, 8) * 2**12)
    return cast(Call("reinterpret", (cast(bits, uint16),), float16), float32) * const(2**14, float32)


def encoded(format: str, value: Any) -> Expr:
    """The int32 code for `value`. Integers wrap and floats saturate; e2m1 rounds to nearest, and e8m0 up."""
    if value_type(format) == int32:
        return binary("&", converted(value, int32), 15)
    real = float64 if scalar(value).dtype == float64 and format == "float4_e2m1fn" else float32
    number = named("number", converted(value, real))
    bits = named("bits", Call("reinterpret", (cast(number, float32),), int32))
    if format == "float8_e8m0fnu":
        size = binary("&", bits, 2**31 - 1)
        power = binary("min", (binary("min", size, 0x7F800000) + (2**23 - 1)) // 2**23, 2 * _E8M0_BIAS)
        least = select(binary("<=", size, 2**22), const(0, int32), power)
        return select(binary("<", 0x7F800000, size), const(_E8M0_NAN, int32), least)
    size = named("size", Call("abs", (number,), real))
    below = (binary("<" if code % 2 else "<=", size, const(point, real)) for code, point in enumerate(_E2M1_MIDPOINTS))
    sign = select(Call("isnan", (number,), boolean), const(0, int32), binary(">>", bits, 28))
    return binary("&", sign, 8) + 7 - total(cast(holds, int32) for holds in below)


def from_code(format: str, code: Expr) -> Value:
    value = decoded(format, named("code", code))
    return Rounded(value, format) if value.dtype.is_float else Value(value)
