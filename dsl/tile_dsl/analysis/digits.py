"""Finds subscripts that are the digits of one number, as in `X[row // L, row % L]`, so that nothing need be divided."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

from tile_dsl.ir.expr import TRUE, Binary, Buffer, Cast, Expr, binary, known_int, product
from tile_dsl.ir.linear import INDEX_DTYPES
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.simplify import QUOTIENTS, REMAINDERS

_MOST_ORDERED = 4  # factors, of which every order is tried


class Span(NamedTuple):
    """Adjacent axes that count as one, with these extents, and the stride of the last."""

    place: Expr
    extents: tuple[Expr, ...]
    stride: Expr

    def checks(self, ranges: Ranges) -> tuple[Expr, ...]:
        """That the place is inside. The program may have multiplied the extents in any order."""
        orders = permutations(self.extents) if 1 < len(self.extents) <= _MOST_ORDERED else ()
        is_inside = any(ranges.proves(binary("<", self.place, product(order))) for order in orders)
        return binary("<=", 0, self.place), TRUE if is_inside else binary("<", self.place, product(self.extents))


def spans(tensor: Buffer, indices: Sequence[Expr], strides: Sequence[Expr], ranges: Ranges) -> Iterator[Span]:
    first = 0
    while first < len(indices):
        index, end = indices[first], first + 1
        if _is(index, QUOTIENTS) and known_int(index.operands[1]) is None:
            for stop in range(first + 2, len(indices) + 1):
                if _are_digits(indices[first:stop], tensor.shape[first:stop], strides[first:stop], ranges):
                    index, end = indices[first].operands[0], stop
                    break
        yield Span(index, tensor.shape[first:end], strides[end - 1])
        first = end


def _is(value: Expr, ops: tuple[str, ...]) -> bool:
    return isinstance(value, Binary) and value.op in ops


def _are_digits(indices: Sequence[Expr], shape: Sequence[Expr], strides: Sequence[Expr], ranges: Ranges) -> bool:
    """Whether they are those of the first one's dividend, in axes that have no gaps between them."""
    whole = indices[0].operands[0]

    def are_equal(left: Sequence[Expr], right: Sequence[Expr]) -> bool:
        return _factors(left, ranges) == _factors(right, ranges)

    def is_digit(at: int) -> bool:
        value, inner = indices[at], shape[at + 1 :]
        if at:
            if not (_is(value, REMAINDERS) and are_equal(value.operands[1:], shape[at : at + 1])):
                return False
            value = value.operands[0]
        if not inner:
            return value == whole
        is_quotient = _is(value, QUOTIENTS) and value.operands[0] == whole and are_equal(value.operands[1:], inner)
        return is_quotient and are_equal([strides[at]], [*inner, strides[-1]])

    is_plain = whole.dtype in INDEX_DTYPES and ranges.bounds(whole)[0] >= 0 and known_int(strides[-1]) != 0
    return is_plain and all(map(is_digit, range(len(indices))))


def _factors(values: Sequence[Expr], ranges: Ranges) -> tuple[int, Counter[Expr]]:
    constant, atoms, pending = 1, Counter[Expr](), list(values)
    while pending:
        value = ranges.definition(pending.pop())
        if (known := known_int(value)) is not None:
            constant *= known
        elif value.dtype in INDEX_DTYPES and (_is(value, ("*",)) or isinstance(value, Cast)):
            pending += value.operands
        else:
            atoms[value] += 1
    return constant, atoms
