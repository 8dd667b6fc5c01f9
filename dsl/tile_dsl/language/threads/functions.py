"""The math functions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.values import Provisional, Value, choose, computed, numeric, scalar, widened
from tile_dsl.ir.dtypes import boolean, float32, int64
from tile_dsl.ir.expr import FALSE, TRUE, Call, Expr, const
from tile_dsl.language.threads import exact


def _float_call(function: str, *values: Any, on_integers: Callable[..., Expr] | None = None, **traits: Any) -> Value:
    """Integers are taken as float32 by default. `on_integers` is the exact form, for a result that meets an integer."""

    def build(*operands: Expr) -> Expr:
        dtype = operands[0].dtype
        return Call(function, operands, dtype) if dtype.is_float or on_integers is None else on_integers(*operands)

    dtype = None if any(scalar(value).dtype.is_float for value in values) else float32
    return computed(build, *values, dtype=dtype, keeps_integers=on_integers is not None, **traits)


def _rounding(function: str, value: Any) -> Value:
    if not numeric(value).dtype.is_float:
        return value if isinstance(value, Provisional) else Value(numeric(value))
    return _float_call(function, value, on_integers=lambda x: x)


def _raised(function: str, base: int, x: Any) -> Value:
    if scalar(x).dtype.is_float:
        return _float_call(function, x)
    on_integers = partial(exact.power, const(base, int64))
    return _float_call(function, x, on_integers=on_integers, conditions=(Value(numeric(x)) >= 0,))


def _classification(function: str, value: Any) -> Value:
    expr = scalar(value)
    return Value(Call(function, (expr,), boolean) if expr.dtype.is_float else TRUE if function == "isfinite" else FALSE)


def _bit_count(function: str, value: Any) -> Value:
    expr = numeric(widened(value) if function == "popcount" else value)
    if expr.dtype.is_float:
        raise refuse(f"T.{function} takes an integer, not {expr.dtype}.", "Use T.reinterpret to reach its bits.")
    return Value(Call(function, (expr,), expr.dtype))


def exp(x: Any) -> Value:
    """e to the power x."""
    return _float_call("exp", x)


def exp2(x: Any) -> Value:
    """2 to the power x."""
    return _raised("exp2", 2, x)


def exp10(x: Any) -> Value:
    """10 to the power x."""
    return _raised("exp10", 10, x)


def expm1(x: Any) -> Value:
    """exp(x) - 1, accurate near zero."""
    return _float_call("expm1", x)


def log(x: Any) -> Value:
    """The natural logarithm."""
    return _float_call("log", x)


def log2(x: Any) -> Value:
    """The logarithm to base 2."""
    return _float_call("log2", x)


def log10(x: Any) -> Value:
    """The logarithm to base 10."""
    return _float_call("log10", x)


def log1p(x: Any) -> Value:
    """log(1 + x), accurate near zero."""
    return _float_call("log1p", x)


def sqrt(x: Any) -> Value:
    """The square root."""
    return _float_call("sqrt", x)


def rsqrt(x: Any) -> Value:
    """1 / sqrt(x)."""
    return _float_call("rsqrt", x)


def erf(x: Any) -> Value:
    """The error function."""
    return _float_call("erf", x)


def sigmoid(x: Any) -> Value:
    """1 / (1 + exp(-x))."""
    return _float_call("sigmoid", x)


def sin(x: Any) -> Value:
    """The sine."""
    return _float_call("sin", x)


def cos(x: Any) -> Value:
    """The cosine."""
    return _float_call("cos", x)


def tan(x: Any) -> Value:
    """The tangent."""
    return _float_call("tan", x)


def asin(x: Any) -> Value:
    """The inverse sine."""
    return _float_call("asin", x)


def acos(x: Any) -> Value:
    """The inverse cosine."""
    return _float_call("acos", x)


def atan(x: Any) -> Value:
    """The inverse tangent."""
    return _float_call("atan", x)


def sinh(x: Any) -> Value:
    """The hyperbolic sine."""
    return _float_call("sinh", x)


def cosh(x: Any) -> Value:
    """The hyperbolic cosine."""
    return _float_call("cosh", x)


def tanh(x: Any) -> Value:
    """The hyperbolic tangent."""
    return _float_call("tanh", x)


def asinh(x: Any) -> Value:
    """The inverse hyperbolic sine."""
    return _float_call("asinh", x)


def acosh(x: Any) -> Value:
    """The inverse hyperbolic cosine."""
    return _float_call("acosh", x)


def atanh(x: Any) -> Value:
    """The inverse hyperbolic tangent."""
    return _float_call("atanh", x)


def floor(x: Any) -> Value:
    """Rounds down."""
    return _rounding("floor", x)


def ceil(x: Any) -> Value:
    """Rounds up."""
    return _rounding("ceil", x)


def trunc(x: Any) -> Value:
    """Rounds towards zero."""
    return _rounding("trunc", x)


def round(x: Any, rounding_mode: str = "ties-to-even") -> Value:
    """Rounds to the nearest integer. A tie goes to the even one, or with "ties-away-from-zero" to the larger one."""
    if rounding_mode not in ("ties-to-even", "ties-away-from-zero"):
        raise refuse(f"{rounding_mode!r} is not a way to round.", 'Use "ties-to-even" or "ties-away-from-zero".')
    if rounding_mode != "ties-to-even" and numeric(x).dtype.is_float:
        whole = trunc(x)
        return choose(abs(x - whole) >= 0.5, whole + copysign(1, whole).astype(whole.dtype), whole)
    return _rounding("round", x)


def isnan(x: Any) -> Value:
    """Whether x is NaN."""
    return _classification("isnan", x)


def isinf(x: Any) -> Value:
    """Whether x is infinite."""
    return _classification("isinf", x)


def isfinite(x: Any) -> Value:
    """Whether x is neither infinite nor NaN."""
    return _classification("isfinite", x)


def popcount(x: Any) -> Value:
    """The number of set bits."""
    return _bit_count("popcount", x)


def clz(x: Any) -> Value:
    """The number of leading zero bits."""
    return _bit_count("clz", x)


def pow(x: Any, y: Any) -> Value:
    """x to the power y."""
    if scalar(y).dtype.is_float:
        return _float_call("pow", x, y)
    return _float_call("pow", x, y, on_integers=exact.power, conditions=(Value(numeric(y)) >= 0,))


def atan2(y: Any, x: Any) -> Value:
    """The angle of the point (x, y)."""
    return _float_call("atan2", y, x)


def fmod(x: Any, y: Any) -> Value:
    """The remainder of x / y, with the sign of x."""
    return _float_call("fmod", x, y, on_integers=exact.remainder)


def copysign(x: Any, y: Any) -> Value:
    """The magnitude of x with the sign of y."""
    return _float_call("copysign", x, y, on_integers=exact.with_sign)


def fma(x: Any, y: Any, z: Any) -> Value:
    """x * y + z with one rounding."""
    return _float_call("fma", x, y, z, on_integers=lambda a, b, c: a * b + c)
