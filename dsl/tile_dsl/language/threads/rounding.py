"""Arithmetic whose rounding the program chooses: approximate and fast, or exactly as IEEE 754 says."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tile_dsl.frontend.elements.conversions import reinterpreted
from tile_dsl.frontend.elements.formats import value_type
from tile_dsl.frontend.elements.vectors import lanewise
from tile_dsl.frontend.scalar_types import find_format, to_dtype
from tile_dsl.frontend.source import beyond_limit, refuse
from tile_dsl.frontend.values import ScalarType, Value, choose, computed, named, scalar
from tile_dsl.ir.dtypes import bfloat16, boolean, float32, float64
from tile_dsl.ir.expr import ROUNDINGS, Call, Expr, all_of, binary, cast, const, select
from tile_dsl.language.threads import functions

CAST_ROUNDINGS = ("", "rn", "rz", "rp", "rm")


def _fast(name: str, exact: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """By the GPU's approximate instruction. A float64 stays exact."""

    def function(x: Any) -> Any:
        return exact(x) if scalar(x).dtype == float64 else functions.float_call(f"fast_{name}", x)

    function.__name__ = function.__qualname__ = f"fast_{name}"
    function.__doc__ = f"{name}, by the GPU's approximate instruction. A float64 stays exact."
    return lanewise(function)


fast_rcp = _fast("rcp", lambda x: 1.0 / x)
# Python would mangle these names inside a class, so they are set by name.
FAST_FUNCTIONS = {
    f"__{name}": _fast(name, getattr(functions, name))
    for name in ("exp", "exp10", "log", "log2", "log10", "sin", "cos", "tan")
}


@lanewise
def _rounded(name: str, mode: str, *values: Any) -> Value:
    if mode not in ROUNDINGS:
        raise refuse(f"Invalid rounding mode {mode!r}.", f"Use one of {', '.join(ROUNDINGS)}.")
    # A literal takes the type of the other operands, since the rounding is to that type.
    typed = [scalar(value).dtype for value in values if isinstance(value, Value) and scalar(value).dtype.is_float]
    dtype = max(typed, key=lambda each: each.bits, default=float32)
    if dtype.is_narrow_float and mode != "rn":
        raise beyond_limit(f"{dtype} arithmetic rounds only to nearest.", "Work in float32, and T.cast with `round`.")

    def build(*operands: Expr) -> Expr:
        # Rounding twice is harmless but for a fused multiply-add, which is worked out in float64.
        working = operands[0].dtype if not dtype.is_narrow_float else float64 if name == "fma" else float32
        function, widened = name, tuple(cast(each, working) for each in operands)
        if name == "fma" and dtype == bfloat16:
            widened = (*widened[:2], _kept_addend(*widened))
        if name == "sub":  # negated only now, since an unsigned integer or a zero would lose the sign
            function, widened = "add", (widened[0], Call("neg", widened[1:], working))
        result = Call(f"{function}_{mode}", widened, working)
        return cast(_to_odd(result).use() if name == "fma" and dtype.is_narrow_float else result, operands[0].dtype)

    return Value(computed(build, *values, dtype=dtype).use())


def _to_odd(value: Expr) -> Value:
    """A wide number reaches a narrow float by way of float32, as in torch. An odd last bit there keeps it off a tie."""
    if value.dtype.is_integer and value.dtype.bits == 64:  # float64 would round it first
        whole = Value(named("whole", value))
        odd = (whole >> 11 | whole.dtype((whole & 2047) != 0)) << 11
        value = choose(abs(Value(cast(whole.use(), float64))) < 2.0**53, whole, odd).use()
    exact, single, bits = Value(named("exact", cast(value, float64))), ScalarType("float32"), ScalarType("uint32")
    cut = Value(named("cut", directed_cast(exact, single, "rz").use()))
    return Value(reinterpreted(reinterpreted(cut, bits) | bits(cut != exact), single).use())


def _kept_addend(x: Expr, y: Expr, z: Expr) -> Expr:
    """One far below the product only breaks its tie. It is raised to where float64 does not round it away."""
    least = named("least", Call("abs", (x * y,), float64) * const(2.0**-30, float64))
    is_lost = all_of([binary("!=", z, const(0, float64)), binary("<", Call("abs", (z,), float64), least)])
    return select(all_of([is_lost, Call("isfinite", (least,), boolean)]), Call("copysign", (least, z), float64), z)


def ieee_add(x: Any, y: Any, rounding_mode: str = "rn") -> Value:
    """x + y, rounded to nearest ("rn"), towards zero ("rz"), up ("ru") or down ("rd"), and never fused."""
    return _rounded("add", rounding_mode, x, y)


def ieee_sub(x: Any, y: Any, rounding_mode: str = "rn") -> Value:
    """x - y, as `T.ieee_add` rounds."""
    return _rounded("sub", rounding_mode, x, y)


def ieee_mul(x: Any, y: Any, rounding_mode: str = "rn") -> Value:
    """x * y, as `T.ieee_add` rounds."""
    return _rounded("mul", rounding_mode, x, y)


def ieee_fdiv(x: Any, y: Any, rounding_mode: str = "rn") -> Value:
    """x / y, as `T.ieee_add` rounds."""
    return _rounded("div", rounding_mode, x, y)


def ieee_frcp(x: Any, rounding_mode: str = "rn") -> Value:
    """1 / x, as `T.ieee_add` rounds."""
    return _rounded("div", rounding_mode, 1, x)


def ieee_fsqrt(x: Any, rounding_mode: str = "rn") -> Value:
    """The square root, as `T.ieee_add` rounds."""
    return _rounded("sqrt", rounding_mode, x)


def ieee_fmaf(x: Any, y: Any, z: Any, rounding_mode: str = "rn") -> Value:
    """x * y + z with one rounding, as `T.ieee_add` rounds."""
    return _rounded("fma", rounding_mode, x, y, z)


@lanewise
def ieee_frsqrt(x: Any) -> Any:
    """1 / sqrt(x), worked out in float64 and rounded to nearest."""
    dtype = scalar(x).dtype
    return ieee_frcp(ieee_fsqrt(Value(cast(scalar(x), float64)))).astype(dtype if dtype.is_float else float32)


@lanewise
def directed_cast(value: Any, dtype: ScalarType, mode: str) -> Any:
    """The nearest value, or its neighbour if that lies on the wrong side."""
    if dtype == "float8_e8m0fnu":
        return _power_of_two(value, dtype, mode)
    if (find_format(dtype) or "").startswith("float"):
        if mode != "rn":
            raise beyond_limit(f"A cast to {dtype} rounds only to nearest.", "Leave `round` out.")
        return dtype(value)
    source, target = scalar(value).dtype, value_type(dtype) if find_format(dtype) else to_dtype(dtype)
    if not target.is_float:
        ways = {"rn": functions.round, "rz": functions.trunc, "rp": functions.ceil, "rm": functions.floor}
        return dtype(ways[mode](value))
    if mode == "rn":
        fits_float32 = source.bits < 32 or source == float32
        return dtype(value if fits_float32 or not target.is_narrow_float else _to_odd(scalar(value)))
    if not source.is_float and source.bits == 64:
        raise beyond_limit(f"{source} converts to {dtype} only to nearest.", "Leave `round` out.")
    exact = Value(named("exact", cast(scalar(value), source if source.is_float else float64)))
    nearest = Value(named("nearest", dtype(exact).use()))
    is_beyond = abs(nearest) > abs(exact)
    is_wrong = {"rz": is_beyond, "rp": nearest < exact, "rm": nearest > exact}[mode]
    bits = ScalarType(f"uint{target.bits}")
    moved = reinterpreted(bits(reinterpreted(nearest, bits) + choose(is_beyond, -1, 1)), dtype)
    return choose(is_wrong & ~functions.isnan(moved), moved, nearest)


def _power_of_two(value: Any, dtype: ScalarType, mode: str) -> Any:
    """The plain cast rounds up. A tie does so too, as in torch."""
    size = Value(named("size", abs(ScalarType("float32")(value)).use()))
    above = dtype(size)
    return above if mode == "rp" else dtype(choose(size < above * (0.75 if mode == "rn" else 1), above / 2, above))
