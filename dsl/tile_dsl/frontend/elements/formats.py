"""Numbers that are stored as small codes. The IR holds their values as int32 or float32."""

from __future__ import annotations

import math
from typing import Any

from tile_dsl.frontend.scalar_types import find_format, to_dtype
from tile_dsl.frontend.values import ScalarType, Value, converted, named, scalar
from tile_dsl.ir.dtypes import DType, boolean, float16, float32, float64, int32, uint16
from tile_dsl.ir.expr import Call, Expr, Var, binary, cast, const, select, total

# Halfway between neighbouring values of e2m1. A tie goes to the even code.
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_E8M0_BIAS, _E8M0_NAN = 127, 255
LIMITS = {"int4": (-8, 7), "uint4": (0, 15), "float4_e2m1fn": (-6.0, 6.0), "float8_e8m0fnu": (2.0**-127, 2.0**127)}
LIMITS |= {"float8_e4m3fnuz": (-240.0, 240.0), "float8_e5m2fnuz": (-57344.0, 57344.0)}
# The digits after the point, and the bias. These have no infinity, and what would be -0 is NaN.
_FNUZ, _FNUZ_NAN = {"float8_e4m3fnuz": (3, 8), "float8_e5m2fnuz": (2, 16)}, 128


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


class CodedParameter(Rounded):
    """It is rounded where it is used, since nothing can be bound above T.Kernel."""

    def __init__(self, var: Var, format: str) -> None:
        super().__init__(var, format)
        self.var = var

    def use(self) -> Expr:
        return from_code(self.format, encoded(self.format, Value(self.var))).use()


def value_type(format: str) -> DType:
    return float32 if format.startswith("float") else int32


def limit_of(format: str, greatest: bool) -> Value:
    """The greatest or least finite value, as a constant."""
    value = const(LIMITS[format][greatest], value_type(format))
    return Rounded(value, format) if value.dtype.is_float else Value(value)


def passed_type(dtype: Any) -> DType:
    """Of a scalar parameter. A coded one is passed as its value, and rounded in the kernel."""
    format = find_format(dtype)
    return value_type(format) if format else to_dtype(dtype)


def decoded(format: str, code: Expr) -> Expr:
    """The value of an int32 code."""
    if format == "uint4":
        return code
    if format == "int4":
        return binary("^", code, 8) - 8
    if format in _FNUZ:
        return _decoded_fnuz(format, code)
    if format == "float8_e8m0fnu":  # the least power is subnormal
        power = Call("reinterpret", (binary("max", code * 2**23, 2**22),), float32)
        return select(binary("==", code, _E8M0_NAN), const(math.nan, float32), power)
    # As a float16 with these fields it has the same digits, subnormals included, and a smaller exponent.
    bits = binary("|", binary("&", code, 7) * 2**9, binary("&", code, 8) * 2**12)
    return cast(Call("reinterpret", (cast(bits, uint16),), float16), float32) * const(2**14, float32)


def encoded(format: str, value: Any) -> Expr:
    """The int32 code for `value`. Integers wrap and floats saturate; e8m0 rounds up, and the others to even."""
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
    if format in _FNUZ:
        return _encoded_fnuz(format, bits)
    size = named("size", Call("abs", (number,), real))
    below = (binary("<" if code % 2 else "<=", size, const(point, real)) for code, point in enumerate(_E2M1_MIDPOINTS))
    sign = select(Call("isnan", (number,), boolean), const(0, int32), binary(">>", bits, 28))
    return binary("&", sign, 8) + 7 - total(cast(holds, int32) for holds in below)


def _decoded_fnuz(format: str, code: Expr) -> Expr:
    """No float32 on the way is subnormal, since fast math would flush it."""
    (digits, bias), size = _FNUZ[format], binary("&", code, 127)
    normal = Call("reinterpret", (size * 2 ** (23 - digits) + (127 - bias) * 2**23,), float32)
    subnormal = cast(size, float32) * const(2.0 ** (1 - bias - digits), float32)
    value = select(binary("<", size, 2**digits), subnormal, normal)
    signed = select(binary("<", code, _FNUZ_NAN), value, const(0, float32) - value)
    return select(binary("==", code, _FNUZ_NAN), const(math.nan, float32), signed)


def _encoded_fnuz(format: str, bits: Expr) -> Expr:
    """From a float32's bits."""
    (digits, bias), size = _FNUZ[format], named("size", binary("&", bits, 2**31 - 1))
    # Below the least normal number each halving drops another digit, the leading one among them.
    exponent = named("exponent", binary("min", size // 2**23 - (127 - bias), 2 ** (7 - digits)))
    dropped = named("dropped", binary("min", binary("max", 1 - exponent, 0) + (23 - digits), 25))
    whole = named("whole", size % 2**23 + binary("max", exponent, 1) * 2**23)
    bias_to_even = binary("<<", const(1, int32), dropped - 1) - 1 + binary("&", binary(">>", whole, dropped), 1)
    code = named("code", binary("min", binary(">>", whole + bias_to_even, dropped), 127))
    signed = select(binary("<", 0, code), code + binary("&", binary(">>", bits, 24), 128), const(0, int32))
    return select(binary("<", 0x7F800000, size), const(_FNUZ_NAN, int32), signed)


def from_code(format: str, code: Expr) -> Value:
    value = decoded(format, named("code", code))
    return Rounded(value, format) if value.dtype.is_float else Value(value)
