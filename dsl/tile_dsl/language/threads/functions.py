"""The math functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tile_dsl.frontend.elements.vectors import lanewise
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.values import Provisional, Value, choose, computed, converted, named, numeric, scalar, widened
from tile_dsl.ir.dtypes import boolean, float32, float64, int64
from tile_dsl.ir.expr import FALSE, TRUE, Call, Expr, const
from tile_dsl.language.threads import exact


def float_call(function: str, *values: Any, on_integers: Callable[..., Expr] | None = None, **traits: Any) -> Value:
    """Integers are taken as float32 by default. `on_integers` is the exact form, for a result that meets an integer."""

    def build(*operands: Expr) -> Expr:
        dtype = operands[0].dtype
        return Call(function, operands, dtype) if dtype.is_float or on_integers is None else on_integers(*operands)

    dtype = None if any(scalar(value).dtype.is_float for value in values) else float32
    return computed(build, *values, dtype=dtype, keeps_integers=on_integers is not None, **traits)


def _rounding(function: str, value: Any) -> Value:
    if not numeric(value).dtype.is_float:
        return value if isinstance(value, Provisional) else Value(numeric(value))
    return float_call(function, value, on_integers=lambda x: x)


def _raised(function: str, base: int, x: Any) -> Value:
    if scalar(x).dtype.is_float:
        return float_call(function, x)
    on_integers = partial(exact.power, const(base, int64))
    return float_call(function, x, on_integers=on_integers, conditions=(Value(numeric(x)) >= 0,))


def _classification(function: str, value: Any) -> Value:
    expr = scalar(value)
    return Value(Call(function, (expr,), boolean) if expr.dtype.is_float else TRUE if function == "isfinite" else FALSE)


def _bit_count(function: str, value: Any) -> Value:
    expr = numeric(widened(value) if function == "popcount" else value)
    if expr.dtype.is_float:
        raise refuse(f"T.{function} takes an integer, not {expr.dtype}.", "Use T.reinterpret to reach its bits.")
    return Value(Call(function, (expr,), expr.dtype))


@lanewise
def exp(x: Any) -> Value:
    """e to the power x."""
    return float_call("exp", x)


@lanewise
def exp2(x: Any) -> Value:
    """2 to the power x."""
    return _raised("exp2", 2, x)


@lanewise
def exp10(x: Any) -> Value:
    """10 to the power x."""
    return _raised("exp10", 10, x)


@lanewise
def expm1(x: Any) -> Value:
    """exp(x) - 1, accurate near zero."""
    return float_call("expm1", x)


@lanewise
def log(x: Any) -> Value:
    """The natural logarithm."""
    return float_call("log", x)


@lanewise
def log2(x: Any) -> Value:
    """The logarithm to base 2."""
    return float_call("log2", x)


@lanewise
def log10(x: Any) -> Value:
    """The logarithm to base 10."""
    return float_call("log10", x)


@lanewise
def log1p(x: Any) -> Value:
    """log(1 + x), accurate near zero."""
    return float_call("log1p", x)


@lanewise
def sqrt(x: Any) -> Value:
    """The square root."""
    return float_call("sqrt", x)


@lanewise
def rsqrt(x: Any) -> Value:
    """1 / sqrt(x)."""
    return float_call("rsqrt", x)


@lanewise
def erf(x: Any) -> Value:
    """The error function."""
    return float_call("erf", x)


@lanewise
def sigmoid(x: Any) -> Value:
    """1 / (1 + exp(-x))."""
    return float_call("sigmoid", x)


@lanewise
def sin(x: Any) -> Value:
    """The sine."""
    return float_call("sin", x)


@lanewise
def cos(x: Any) -> Value:
    """The cosine."""
    return float_call("cos", x)


@lanewise
def tan(x: Any) -> Value:
    """The tangent."""
    return float_call("tan", x)


@lanewise
def asin(x: Any) -> Value:
    """The inverse sine."""
    return float_call("asin", x)


@lanewise
def acos(x: Any) -> Value:
    """The inverse cosine."""
    return float_call("acos", x)


@lanewise
def atan(x: Any) -> Value:
    """The inverse tangent."""
    return float_call("atan", x)


@lanewise
def sinh(x: Any) -> Value:
    """The hyperbolic sine."""
    return float_call("sinh", x)


@lanewise
def cosh(x: Any) -> Value:
    """The hyperbolic cosine."""
    return float_call("cosh", x)


@lanewise
def tanh(x: Any) -> Value:
    """The hyperbolic tangent."""
    return float_call("tanh", x)


@lanewise
def asinh(x: Any) -> Value:
    """The inverse hyperbolic sine."""
    return float_call("asinh", x)


@lanewise
def acosh(x: Any) -> Value:
    """The inverse hyperbolic cosine."""
    return float_call("acosh", x)


@lanewise
def atanh(x: Any) -> Value:
    """The inverse hyperbolic tangent."""
    return float_call("atanh", x)


@lanewise
def floor(x: Any) -> Value:
    """Rounds down."""
    return _rounding("floor", x)


@lanewise
def ceil(x: Any) -> Value:
    """Rounds up."""
    return _rounding("ceil", x)


@lanewise
def trunc(x: Any) -> Value:
    """Rounds towards zero."""
    return _rounding("trunc", x)


@lanewise
def round(x: Any, rounding_mode: str = "ties-to-even") -> Value:
    """Rounds to the nearest integer. A tie goes to the even one, or with "ties-away-from-zero" to the larger one."""
    if rounding_mode not in ("ties-to-even", "ties-away-from-zero"):
        raise refuse(f"{rounding_mode!r} is not a way to round.", 'Use "ties-to-even" or "ties-away-from-zero".')
    if rounding_mode != "ties-to-even" and numeric(x).dtype.is_float:
        whole = trunc(x)
        return choose(abs(x - whole) >= 0.5, whole + copysign(1, whole).astype(whole.dtype), whole)
    return _rounding("round", x)


@lanewise
def isnan(x: Any) -> Value:
    """Whether x is NaN."""
    return _classification("isnan", x)


@lanewise
def isinf(x: Any) -> Value:
    """Whether x is infinite."""
    return _classification("isinf", x)


@lanewise
def isfinite(x: Any) -> Value:
    """Whether x is neither infinite nor NaN."""
    return _classification("isfinite", x)


@lanewise
def popcount(x: Any) -> Value:
    """The number of set bits."""
    return _bit_count("popcount", x)


@lanewise
def clz(x: Any) -> Value:
    """The number of leading zero bits."""
    return _bit_count("clz", x)


@lanewise
def pow(x: Any, y: Any) -> Value:
    """x to the power y."""
    if scalar(y).dtype.is_float:
        return float_call("pow", x, y)
    return float_call("pow", x, y, on_integers=exact.power, conditions=(Value(numeric(y)) >= 0,))


@lanewise
def atan2(x1: Any, x2: Any) -> Value:
    """The angle of the point (x2, x1)."""
    return float_call("atan2", x1, x2)


@lanewise
def fmod(x: Any, y: Any) -> Value:
    """The remainder of x / y, with the sign of x."""
    return float_call("fmod", x, y, on_integers=exact.remainder)


@lanewise
def copysign(x1: Any, x2: Any) -> Value:
    """The magnitude of x1 with the sign of x2."""
    return float_call("copysign", x1, x2, on_integers=exact.with_sign)


@lanewise
def fma(x: Any, y: Any, z: Any) -> Value:
    """x * y + z with one rounding."""
    return float_call("fma", x, y, z, on_integers=lambda a, b, c: a * b + c)


@lanewise
def hypot(x1: Any, x2: Any) -> Value:
    """sqrt(x1 ** 2 + x2 ** 2), with no overflow on the way."""
    a, b = (Value(named("side", scalar(abs(side * 1.0)))) for side in (x1, x2))
    long, short = choose(a < b, b, a), choose(a < b, a, b)
    length = choose(short == 0, long, long * sqrt(1 + (short / long) ** 2))
    return choose(isinf(a) | isinf(b), math.inf, length)


@lanewise
def ldexp(x1: Any, x2: Any) -> Value:
    """x1 * 2 ** x2."""
    dtype = scalar(x1).dtype if scalar(x1).dtype.is_float else float32
    halves = (Value(numeric(half)).astype(float64) for half in (x2 // 2, x2 - x2 // 2))
    scaled: Value = math.prod(map(exp2, halves), start=Value(converted(x1, float64))).astype(dtype)
    return scaled
