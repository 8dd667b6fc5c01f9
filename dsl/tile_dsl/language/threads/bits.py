"""Integer operations by name."""

from __future__ import annotations

from typing import Any

from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.tensors import Element, neighbours
from tile_dsl.frontend.values import Value, named, scalar
from tile_dsl.language.threads.functions import popcount
from tile_dsl.language.threads.scalars import cast, floordiv, if_then_else


def bitwise_and(x: Any, y: Any) -> Any:
    """`x & y`."""
    return x & y


def bitwise_or(x: Any, y: Any) -> Any:
    """`x | y`."""
    return x | y


def bitwise_xor(x: Any, y: Any) -> Any:
    """`x ^ y`."""
    return x ^ y


def bitwise_not(x: Any) -> Any:
    """`~x`."""
    return ~x


def shift_left(x: Any, y: Any) -> Any:
    """`x << y`."""
    return x << y


def shift_right(x: Any, y: Any) -> Any:
    """`x >> y`, which keeps the sign."""
    return x >> y


def truncdiv(a: Any, b: Any) -> Any:
    """The integer quotient, rounded towards zero as in C."""
    quotient = floordiv(a, b)
    return if_then_else((quotient < 0) & (quotient * b != a), quotient + 1, quotient)


def truncmod(a: Any, b: Any) -> Any:
    """The remainder of `truncdiv`, with the sign of `a`."""
    return a - truncdiv(a, b) * b


def first_set_bit(value: Any) -> Any:
    """The position of the lowest set bit, counted from 1; or 0 if there is none."""
    bits = cast(value, "uint64" if Value(scalar(value)).dtype.bits == 64 else "uint32")
    return if_then_else(bits == 0, 0, cast(popcount(bits ^ (bits - bits.dtype(1))), "int32"))


def nth_set_bit(mask: Any, base: Any, offset: Any) -> Any:
    """The position of the `offset`-th set bit from `base` on, upwards or downwards; all ones if there is none."""
    bits, start, count = (
        Value(named("given", cast(*pair).use())) for pair in ((mask, "uint32"), (base, "int32"), (offset, "int32"))
    )
    found, ones = cast(2**32 - 1, "uint32"), cast(2**32 - 1, "uint32")
    for bit in range(32):
        low, high = if_then_else(count < 0, bit, start), if_then_else(count < 0, start, bit)
        seen = cast(popcount(bits & ones << cast(low, "uint32") & ones >> cast(31 - high, "uint32")), "int32")
        is_it = (bits >> bit & 1 == 1) & if_then_else(count == 0, start == bit, seen == abs(count))
        found = Value(named("found", if_then_else(is_it, cast(bit, "uint32"), found).use()))
    return found


def dp4a(A: Any, B: Any, C: Any) -> None:
    """Adds to the int32 element `C` the dot product of the four int8 elements from `A` and from `B` on."""
    in_kernel("T.dp4a")
    left, right = (neighbours(operand, 4, "An operand of T.dp4a") for operand in (A, B))
    (total,) = neighbours(C, 1, "The accumulator of T.dp4a")
    if (left[0].dtype, right[0].dtype, total.dtype) != ("int8", "int8", "int32"):
        raise refuse(
            f"T.dp4a cannot add {left[0].dtype} by {right[0].dtype} products to {total.dtype}.",
            "The operands are int8, and the accumulator is int32.",
        )
    products: list[Value] = [a.astype("int32") * b for a, b in zip(left, right, strict=True)]
    total.tensor.store(total.point, sum(products, Element(total.tensor, total.point)))
