"""Simplifies index arithmetic and decides conditions. Float arithmetic is never reordered."""

from __future__ import annotations

import math

from tile_dsl.ir.dtypes import DType, boolean
from tile_dsl.ir.expr import Binary, Call, Const, Expr, Select, Var, binary, const, known_int, negate
from tile_dsl.ir.linear import INDEX_DTYPES, Linear
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.visit import rewrite

QUOTIENTS, REMAINDERS = ("//", "quot"), ("%", "rem")


def simplify(expr: Expr, ranges: Ranges) -> Expr:
    """An expression with the same value wherever `ranges` holds."""
    return rewrite(expr, lambda node: _simplify_node(node, ranges))


def _simplify_node(node: Expr, ranges: Ranges) -> Expr:
    if isinstance(node, Select) and node.if_true == node.if_false:
        return node.if_true
    if node.dtype == boolean:
        if isinstance(node, Call) and node.function == "not" and isinstance(node.arguments[0], Const):
            return negate(node.arguments[0])
        decided = ranges.decide(node) if isinstance(node, Binary) and node.op not in ("and", "or") else None
        return node if decided is None else const(decided, boolean)
    if node.dtype not in INDEX_DTYPES or not isinstance(node, Binary | Var):
        return node
    low, high = ranges.bounds(node)
    if low == high:
        return const(low, node.dtype)
    return _simplify_binary(node, ranges) if isinstance(node, Binary) else node


def _simplify_binary(node: Binary, ranges: Ranges) -> Expr:
    op, left, right, dtype = node.op, node.left, node.right, node.dtype
    known = known_int(right)
    if op in ("<<", ">>") and known is not None and 0 <= known < dtype.bits - 1:
        op, known = "*" if op == "<<" else "//", 1 << known
    elif op == "&" and known is not None and 0 < known < 2 ** (dtype.bits - 2) and known & (known + 1) == 0:
        op, known = "%", known + 1
    if op in ("+", "-", "*"):
        return _recombine(Linear.of(binary(op, left, right if known is None else const(known, dtype)))).expr(dtype)
    if op in ("min", "max"):
        if ranges.proves(binary("<=", left, right)):
            return left if op == "min" else right
        if ranges.proves(binary("<=", right, left)):
            return right if op == "min" else left
    if op in QUOTIENTS + REMAINDERS:
        if known is not None and known > 0 and ranges.is_exact(left):
            quotient, remainder = _divide(Linear.of(left), known, dtype, ranges)
            return (quotient if op in QUOTIENTS else remainder).expr(dtype)
        return _division(op in QUOTIENTS, left, right if known is None else const(known, dtype), ranges)
    return node


def _division(quotient: bool, left: Expr, right: Expr, ranges: Ranges) -> Expr:
    plain = ranges.bounds(left)[0] >= 0 and ranges.bounds(right)[0] > 0
    return binary((QUOTIENTS if quotient else REMAINDERS)[plain], left, right)


def _divide(value: Linear, divisor: int, dtype: DType, ranges: Ranges) -> tuple[Linear, Linear]:
    """`divmod(value, divisor)`, with as much as can be taken out of the division."""
    whole, rest = value.split(divisor)
    low, high = ranges.linear_bounds(rest)
    if low // divisor == high // divisor:
        return whole + low // divisor, rest - low // divisor * divisor
    # With rest = coarse * unit + fine and 0 <= fine < unit, the fine part cannot carry.
    for unit in sorted({math.gcd(factor, divisor) for factor in rest.terms.values()} - {1}, reverse=True):
        coarse, fine = rest.split(unit)
        low, high = ranges.linear_bounds(fine)
        if low >= 0 and high < unit:
            quotient, remainder = _divide(coarse, divisor // unit, dtype, ranges)
            return whole + quotient, remainder * unit + fine
    if not (is_exact := ranges.is_exact(rest.expr(dtype))):
        whole, rest = Linear({}), value
    inner, by = rest.expr(dtype), const(divisor, dtype)
    top, bottom = _division(True, inner, by, ranges), _division(False, inner, by, ranges)
    if isinstance(inner, Binary) and (first := known_int(inner.right) or 0) > 0:
        if inner.op in QUOTIENTS and first * divisor <= dtype.limits[1]:
            top = _division(True, inner.left, const(first * divisor, dtype), ranges)
        elif inner.op in REMAINDERS and first % divisor == 0:
            bottom = _division(False, inner.left, by, ranges)
    if ranges.is_multiple(inner, divisor):
        return whole + Linear.of(top), Linear({})
    varying = Linear(rest.terms).expr(dtype) if is_exact and rest.constant else None
    if varying is not None and ranges.is_multiple(varying, divisor) and ranges.is_exact(varying):
        return whole + Linear.of(top), Linear({}, rest.constant)
    return whole + Linear.of(top), Linear.of(bottom)


def _recombine(linear: Linear) -> Linear:
    """Puts `x // c * c + x % c` back together."""
    for atom, factor in linear.terms.items():
        if isinstance(atom, Binary) and atom.op in REMAINDERS and (by := known_int(atom.right)):
            partner = binary(QUOTIENTS[REMAINDERS.index(atom.op)], atom.left, atom.right)
            if linear.terms.get(partner) == factor * by:
                return _recombine(linear.without(atom).without(partner) + Linear.of(atom.left) * factor)
    return linear
