"""The value of an integer expression, for one assignment of its variables or for arrays of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tile_dsl.ir.dtypes import DType
from tile_dsl.ir.expr import INTEGER_OPERATIONS, Binary, Call, Cast, Const, Expr, Select, Var


class NotEvaluable(Exception):
    """The expression reads memory, uses floats, or has a variable with no value."""


def evaluate(expr: Expr, values: Mapping[Var, Any]) -> Any:
    """`values` are Python integers or int64 arrays that broadcast together; booleans come out as 0 and 1."""
    done: dict[int, Any] = {}

    def visit(node: Expr) -> Any:
        if id(node) not in done:
            done[id(node)] = compute(node)
        return done[id(node)]

    def compute(node: Expr) -> Any:
        if node.dtype.is_float:
            raise NotEvaluable
        match node:
            case Const():
                return node.value
            case Var() if node in values:
                return values[node]
            case Binary():
                return _wrap(_apply(node.op, visit(node.left), visit(node.right), node.left.dtype), node.dtype)
            case Cast():
                return _wrap(visit(node.value), node.dtype)
            case Select():
                condition, yes, no = map(visit, node.operands)
                return np.where(condition, yes, no) if isinstance(condition, np.ndarray) else yes if condition else no
            case Call(function="neg" | "not" | "invert" | "abs"):
                value = visit(node.arguments[0])
                results = {"neg": -value, "not": 1 - value, "invert": ~value, "abs": abs(value)}
                return _wrap(results[node.function], node.dtype)
        raise NotEvaluable

    return visit(expr)


def known_value(expr: Expr, values: Mapping[Var, Any]) -> Any:
    """What `evaluate` gives, or None if it cannot."""
    try:
        return evaluate(expr, values)
    except NotEvaluable:
        return None


def _apply(op: str, left: Any, right: Any, dtype: DType) -> Any:
    if not isinstance(left, np.ndarray) and not isinstance(right, np.ndarray):
        return int(INTEGER_OPERATIONS[op](int(left), int(right)))
    if dtype == "uint64":
        raise NotEvaluable
    if op in ("//", "quot", "%", "rem"):
        with np.errstate(divide="ignore"):  # numpy gives 0 for a zero divisor, as the IR does
            return left // right if op in ("//", "quot") else left % right
    if op in ("min", "max"):
        return np.minimum(left, right) if op == "min" else np.maximum(left, right)
    return INTEGER_OPERATIONS[op](left, right).astype(np.int64, copy=False)


def _wrap(value: Any, dtype: DType) -> Any:
    if not isinstance(value, np.ndarray):
        return int(value != 0) if dtype.kind == "bool" else dtype.wrap(int(value))
    if dtype == "uint64":
        raise NotEvaluable
    return value.astype(str(dtype)).astype(np.int64)
