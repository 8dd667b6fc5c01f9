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
from tile_dsl.frontend.scalar_types import to_dtype, torch_dtype
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.values import Value, choose, computed, converted, operate, plainly, scalar, truth
from tile_dsl.ir.dtypes import boolean
from tile_dsl.ir.expr import Call, Expr, all_of, binary, const, negate


def _are_sizes(*values: Any) -> bool:
    return builtins.all(isinstance(value, int | torch.SymInt) and not isinstance(value, bool) for value in values)


def cast(value: Any, dtype: Any) -> Value:
    """Converts a value. Floats round to nearest even, and truncate on the way to an integer."""
    return Value(converted(value, to_dtype(dtype)))


def Cast(dtype: Any, value: Any) -> Value:
    """`cast`, with the type first."""
    return cast(value, dtype)


def reinterpret(value: Any, dtype: Any) -> Value:
    """The same bits as another type of that width. The arguments may come in either order."""
    if isinstance(value, str | torch.dtype):
        value, dtype = dtype, value
    expr, target = scalar(value), to_dtype(dtype)
    if expr.dtype.bits != target.bits or target == boolean:
        raise refuse(f"Cannot reinterpret {expr.dtype} as {target}.", "Choose a number type of the same width.")
    return Value(expr if expr.dtype == target else Call("reinterpret", (expr,), target))


@short_circuiting(lambda condition, *earlier: logical_not(condition) if earlier else condition)
def if_then_else(condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two values, in their common type. Only the chosen one is evaluated."""
    return plainly(choose(condition, if_true, if_false))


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


def ceildiv(a: Any, b: Any) -> Any:
    """`(a + b - 1) // b`."""
    return floordiv(a + (b - 1), b)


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

    def pair(a: Any, b: Any) -> Any:
        if _are_sizes(a, b):
            return getattr(torch, f"sym_{op}")(a, b)
        return plainly(computed(build, a, b, keeps_integers=True, wraps=False))

    return functools.reduce(pair, values)


def max(a: Any, b: Any, *others: Any, nan_propagate: bool = False) -> Any:
    """The greatest value. NaN is skipped, unless `nan_propagate` is set."""
    return _extreme("max", (a, b, *others), nan_propagate)


def min(a: Any, b: Any, *others: Any, nan_propagate: bool = False) -> Any:
    """The least value. NaN is skipped, unless `nan_propagate` is set."""
    return _extreme("min", (a, b, *others), nan_propagate)


def clamp(value: Any, low: Any, high: Any, *, nan_propagate: bool = False) -> Any:
    """`min(max(value, low), high)`."""
    return min(max(value, low, nan_propagate=nan_propagate), high, nan_propagate=nan_propagate)


def abs(value: Any) -> Any:
    """The magnitude."""
    return builtins.abs(value)


def infinity(dtype: Any) -> Value:
    """Positive infinity."""
    if not to_dtype(dtype).is_float or to_dtype(dtype) == "float8_e4m3fn":
        raise refuse(f"{dtype} has no infinity.", "Use T.max_value or T.min_value.")
    return cast(math.inf, dtype)


def max_value(dtype: Any) -> Value:
    """The greatest finite value of a type."""
    kind = to_dtype(dtype)
    return Value(const(torch.finfo(torch_dtype(kind)).max if kind.is_float else kind.limits[1], kind))


def min_value(dtype: Any) -> Value:
    """The least finite value of a type."""
    kind = to_dtype(dtype)
    return Value(const(torch.finfo(torch_dtype(kind)).min if kind.is_float else kind.limits[0], kind))
