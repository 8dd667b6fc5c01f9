"""Functions of scalars. Given Python integers, the integer functions return Python integers."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tile_dsl.frontend.arms import short_circuiting
from tile_dsl.frontend.control import logical_not
from tile_dsl.frontend.elements.conversions import reinterpreted
from tile_dsl.frontend.elements.formats import limit_of
from tile_dsl.frontend.elements.vectors import lanewise
from tile_dsl.frontend.scalar_types import find_format, split_lanes, to_dtype, torch_dtype
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.values import (
    Lanes,
    ScalarType,
    Value,
    choose,
    computed,
    in_order,
    operate,
    plainly,
    scalar,
    truth,
)
from tile_dsl.ir.expr import Call, Expr, all_of, binary, const, negate
from tile_dsl.language.threads.rounding import CAST_ROUNDINGS, directed_cast


def _are_sizes(*values: Any) -> bool:
    return builtins.all(isinstance(value, int | torch.SymInt) and not isinstance(value, bool) for value in values)


@lanewise
def _overflowing(value: Any) -> Any:
    """NaN for what would round to more than 448, the greatest e4m3."""
    number = ScalarType("float64" if scalar(value).dtype == "float64" else "float32")(value)
    return choose(Value(Call("abs", (scalar(number),), scalar(number).dtype)) > 464, math.nan, number)


def cast(value: Any, dtype: Any, round: str = "", sat: bool | None = None, rbits: Any = None) -> Any:
    """Converts a value. Floats round to nearest even, and truncate on the way to an integer.

    `round` asks for the nearest ("rn"), or for rounding towards zero ("rz"), up ("rp") or down ("rm").
    With `sat=False`, what is too large for e4m3 gives NaN. With `sat=True`, e5m2 saturates too.
    """
    if round not in CAST_ROUNDINGS or rbits is not None:
        remedy = f"Use one of {', '.join(CAST_ROUNDINGS[1:])}. To round at random, add T.rand to the value first."
        raise refuse(f"There is no rounding {round!r}" + ("." if rbits is None else " that takes `rbits`."), remedy)
    target = ScalarType(dtype)
    base = ScalarType(split_lanes(target)[0])
    if not isinstance(sat, bool | None) or (sat is False and (find_format(base) or "").startswith("float")):
        raise refuse(f"A cast to {target} cannot take sat={sat!r}.", "Leave `sat` out.")
    if sat and base == "float8_e5m2":
        most = torch.finfo(torch.float8_e5m2).max
        value = clamp(value, -most, most, nan_propagate=True)
    if sat is False and base == "float8_e4m3fn":
        if round not in ("", "rn"):
            raise refuse(f"A cast to {target} that rounds by {round!r} always saturates.", "Leave `sat` out.")
        value = _overflowing(value)
    return target(directed_cast(value, base, round) if round else value)


def Cast(dtype: Any, value: Any, annotations: Any = None) -> Any:
    """`cast`, with the type first."""
    return cast(value, dtype, **annotations or {})


def reinterpret(value: Any, dtype: Any) -> Any:
    """The same bits as another type of that width. The arguments may come in either order."""
    if isinstance(value, str | torch.dtype):
        value, dtype = dtype, value
    return reinterpreted(value, ScalarType(dtype))


def _needs_arm(condition: Any, *earlier: Any) -> Any:
    return True if isinstance(condition, Lanes) else logical_not(condition) if earlier else condition


@short_circuiting(_needs_arm)
@lanewise
def if_then_else(cond: Any, t: Any, f: Any) -> Any:
    """One of two values, in their common type. Only the chosen one is evaluated."""
    return plainly(choose(cond, t, f))


@short_circuiting(lambda *earlier: Value(all_of(map(truth, earlier))))
def all(*conditions: Any) -> Value:
    """Whether every condition holds."""
    return Value(all_of(map(truth, conditions)))


@short_circuiting(lambda *earlier: Value(all_of(map(negate, map(truth, earlier)))))
def any(*conditions: Any) -> Value:
    """Whether some condition holds."""
    return Value(negate(all_of(map(negate, map(truth, conditions)))))


def floordiv(a: Any, b: Any) -> Any:
    """`a // b`."""
    return a // b if _are_sizes(a, b) and b else plainly(operate("//", a, b))


def floormod(a: Any, b: Any) -> Any:
    """`a % b`."""
    return a % b if _are_sizes(a, b) and b else plainly(operate("%", a, b))


def ceildiv(lhs: Any, rhs: Any) -> Any:
    """`(lhs + rhs - 1) // rhs`."""
    return floordiv(lhs + (rhs - 1), rhs)


def align_up(x: Any, y: Any) -> Any:
    """The least multiple of `y` that is not below `x`."""
    return ceildiv(x, y) * y


def index_to_coordinates(index: Any, shape: Sequence[Any]) -> list[Any]:
    """The indices of element number `index` of a row-major `shape`."""
    return [floormod(floordiv(index, math.prod(shape[axis + 1 :])), size) for axis, size in enumerate(shape)]


def fmul(x: Any, y: Any) -> Any:
    """`x * y`."""
    return x * y


def _extreme(op: str, values: tuple[Any, ...], nan_propagate: bool) -> Any:
    def build(a: Expr, b: Expr) -> Expr:
        return Call(f"{op}_nan", (a, b), a.dtype) if nan_propagate and a.dtype.is_float else binary(op, a, b)

    @lanewise
    def pair(a: Any, b: Any) -> Any:
        if _are_sizes(a, b):
            return getattr(torch, f"sym_{op}")(a, b)
        return plainly(computed(build, *in_order(op, a, b), keeps_integers=True, wraps=False))

    return functools.reduce(pair, values)


def max(a: Any, b: Any, *others: Any, nan_propagate: bool = False) -> Any:
    """The greatest value. NaN is skipped, unless `nan_propagate` is set."""
    return _extreme("max", (a, b, *others), nan_propagate)


def min(a: Any, b: Any, *others: Any, nan_propagate: bool = False) -> Any:
    """The least value. NaN is skipped, unless `nan_propagate` is set."""
    return _extreme("min", (a, b, *others), nan_propagate)


def clamp(dst: Any, min_val: Any, max_val: Any, *, nan_propagate: bool = False) -> Any:
    """`min(max(dst, min_val), max_val)`."""
    return min(max(dst, min_val, nan_propagate=nan_propagate), max_val, nan_propagate=nan_propagate)


def abs(x: Any) -> Any:
    """The magnitude."""
    return builtins.abs(x)


def infinity(dtype: Any) -> Any:
    """Positive infinity."""
    if not to_dtype(dtype).is_float or to_dtype(dtype) == "float8_e4m3fn":
        raise refuse(f"{dtype} has no infinity.", "Use T.max_value or T.min_value.")
    return cast(math.inf, dtype)


def max_value(dtype: Any) -> Any:
    """The greatest finite value of a type."""
    if format := find_format(dtype):
        return limit_of(format, greatest=True)
    kind = to_dtype(dtype)
    return Value(const(torch.finfo(torch_dtype(kind)).max if kind.is_float else kind.limits[1], kind))


def min_value(dtype: Any) -> Any:
    """The least finite value of a type."""
    if format := find_format(dtype):
        return limit_of(format, greatest=False)
    kind = to_dtype(dtype)
    return Value(const(torch.finfo(torch_dtype(kind)).min if kind.is_float else kind.limits[0], kind))
