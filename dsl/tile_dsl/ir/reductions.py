"""What each kind of reduction starts from, and how it takes in a value."""

from __future__ import annotations

import math

from tile_dsl.ir.dtypes import DType, int32
from tile_dsl.ir.expr import Call, Expr, binary, cast, const
from tile_dsl.ir.stmt import AtomicOp, ReduceOp


def identity(op: ReduceOp, dtype: DType) -> Expr:
    if op in ("sum", "abssum", "absmax"):
        return const(0, dtype)
    least, greatest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return const(least if op.startswith("max") else greatest, dtype)


# The update that each operator or function makes.
UPDATES: dict[str, AtomicOp] = {"+": "add", "*": "mul", "max": "max", "min": "min", "max_nan": "max_nan"}
UPDATES |= {"min_nan": "min_nan", "&": "bit_and", "|": "bit_or", "^": "bit_xor", "and": "bit_and", "or": "bit_or"}


def neutral(op: AtomicOp, dtype: DType) -> Expr:
    """The term that changes nothing, not even the sign of a zero."""
    values = {"add": -0.0, "mul": 1, "bit_and": -1, "bit_or": 0, "bit_xor": 0}
    return const(values[op], dtype) if op in values else identity("max" if op.startswith("max") else "min", dtype)


def updated(op: AtomicOp, old: Expr, term: Expr) -> Expr:
    if op == "exchange":
        return term
    if op == "set_nibble":
        shift = cast(term, int32) // 16 * 4
        kept = binary("&", cast(old, int32), binary(">>", 0xF0, shift))
        return cast(binary("|", kept, binary("<<", cast(term, int32) % 16, shift)), old.dtype)
    name = next(name for name, update in UPDATES.items() if update == op)
    return Call(name, (old, term), old.dtype) if op.endswith("_nan") else binary(name, old, term)


def combine(op: ReduceOp, left: Expr, right: Expr) -> Expr:
    """For "abssum" and "absmax", both are magnitudes already."""
    if op.endswith("_nan"):
        return Call(op, (left, right), left.dtype)
    return binary("+" if op.endswith("sum") else op.removeprefix("abs"), left, right)
