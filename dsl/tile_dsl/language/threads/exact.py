"""Math functions on int64, with no detour through floats."""

from __future__ import annotations

from tile_dsl.frontend.values import Value, choose
from tile_dsl.ir.expr import Call, Expr, binary, const, known_int, select

_EXPONENT_BITS = 6  # any higher power overflows, unless the base is 0, 1 or -1


def power(base: Expr, exponent: Expr) -> Expr:
    """By squaring, for an exponent that is not negative."""
    square, count, result = Value(base), Value(exponent), Value(const(1, base.dtype))
    most = 2**_EXPONENT_BITS
    if (known := known_int(exponent)) is None:
        count = choose(count < most, count, most - 2 + (count & 1))
    for bit in range(_EXPONENT_BITS if known is None else max(known, 0).bit_length()):
        result = result * choose(count >> bit & 1, square, 1)
        square = square * square
    return result.use()


def remainder(x: Expr, y: Expr) -> Expr:
    """C's `%`."""
    floored = x % y
    is_past = binary("and", binary("!=", floored, 0), binary("<", binary("^", x, y), 0))
    return select(is_past, floored - y, floored)


def with_sign(x: Expr, y: Expr) -> Expr:
    if x.dtype.kind == "uint":
        return x
    size = Call("abs", (x,), x.dtype)
    return select(binary("<", y, 0), 0 - size, size)
