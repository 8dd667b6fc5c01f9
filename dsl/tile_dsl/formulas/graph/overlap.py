"""Whether two iterations can reach one element."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tile_dsl.formulas.graph.formula import Store, segment_of
from tile_dsl.formulas.graph.integers import (
    at_least_zero,
    coefficient,
    extent,
    is_nonnegative,
    minus,
    plus,
    static_bound,
    terms,
    times,
)
from tile_dsl.formulas.graph.nodes import ONE, ZERO, Index, Node, in_order, is_static
from tile_dsl.formulas.graph.sizes import Sizes

Digit = tuple[Node, Node | None]  # a step, and the greatest multiple of it


def _holds(gap: Node | None, sizes: Sizes) -> bool:
    """Whether it is not negative."""
    return gap is not None and (is_nonnegative(gap) or (is_static(gap) and sizes.holds(at_least_zero(gap))))


def _digits(subscript: Node, unknown: Iterable[Index], sizes: Sizes) -> tuple[dict[Index, Digit], Node] | None:
    """With the part that no unknown index moves. None unless it is linear."""
    found = {}
    for index in in_order(subscript.uses & set(unknown), [subscript]):
        line = coefficient(subscript, index)
        if line is None or not is_static(line[0]):
            return None
        step = line[0] if _holds(line[0], sizes) else times(line[0], -1)
        found[index] = step, static_bound(minus(extent(index), 1), True)
        subscript = line[1]
    return found, subscript


def _are_positional(digits: Sequence[Digit], sizes: Sizes) -> bool:
    """Whether each step is greater than all the lesser digits can add up to."""
    leads = []
    for at, (step, _) in enumerate(digits):
        others = [*digits[:at], *digits[at + 1 :]]
        if all(most for _, most in others):
            leads.append((minus(step, plus(*(times(each, most or ZERO) for each, most in others), 1)), others))
    leads.sort(key=lambda lead: not is_nonnegative(lead[0]))  # a proof needs no question about the sizes
    lesser = next((others for lead, others in leads if _holds(lead, sizes)), None)
    return not digits or (lesser is not None and _are_positional(lesser, sizes))


def determined(first: Sequence[Node], second: Sequence[Node], indices: Iterable[Index], sizes: Sizes) -> set[Index]:
    """Those of `indices` that are equal wherever the two subscripts are. The two name their other indices alike."""
    unknown = set(indices) | {index for subscript in (*first, *second) for index in subscript.uses}
    while True:
        before = len(unknown)
        for a, b in zip(first, second, strict=True):
            left, right = _digits(a, unknown, sizes), _digits(b, unknown, sizes)
            if left is None or right is None or not is_static(gap := minus(left[1], right[1])):
                continue
            if minus(a, left[1]) is not minus(b, right[1]):
                continue
            offset = [] if gap is ZERO else [(gap if _holds(gap, sizes) else times(gap, -1), ONE)]
            if left[0] and _are_positional([*left[0].values(), *offset], sizes):
                unknown -= left[0].keys()
                unknown -= {segment_of(index) for index in left[0] if index in (a, b)}
        if len(unknown) == before:
            return set(indices) - unknown


def relied_on(store: Store, sizes: Sizes) -> list[Node]:
    """What must hold of the sizes, for each iteration of `store` to have an element of its own."""
    noted = Sizes(sizes.values)
    if determined(store.subscripts, store.subscripts, store.indices, noted) != set(store.indices):
        return []
    return [test for _, (test,) in list(noted.answers) if noted.holds(test) and sizes.holds(test)]


def are_disjoint(first: Sequence[Node], second: Sequence[Node], sizes: Sizes) -> bool:
    """Whether no iteration of the one meets any of the other."""
    for a, b in zip(first, second, strict=True):
        for low, high in ((a, b), (b, a)):
            top, bottom = static_bound(low, True), static_bound(high, False)
            if top and bottom and _holds(minus(bottom, plus(top, 1)), sizes):
                return True
        step = math.gcd(*(c for side in (a, b) for atoms, c in terms(side).items() if atoms))
        if step > 1 and terms(minus(a, b)).get((), 0) % step:
            return True
    return False


def surely_collide(subscripts: Sequence[Node], indices: Iterable[Index], sizes: Sizes) -> Index | None:
    """An index of which two values give one element, if no condition keeps them apart."""
    for index in indices:
        users = [subscript for subscript in subscripts if index in subscript.free]
        count = minus(index.stop, index.start)
        if not is_static(count) or len(users) > 1 or not _holds(minus(count, 2), sizes):
            continue
        if not users:
            return index
        (user,) = users
        if user.op in ("//", "%") and user.args[0] is index and is_static(user.args[1]):
            if _holds(minus(user.args[1], 2) if user.op == "//" else minus(count, plus(user.args[1], 1)), sizes):
                return index
        elif (line := _digits(user, user.uses, sizes)) and not user.reads_memory:
            alone = {i: digit for i, digit in line[0].items() if sum(i in s.uses for s in subscripts) == 1}
            step, most = alone.pop(index, (ZERO, None))
            reaches = (
                minus(most or ZERO, other)
                for other, count in alone.values()
                if _holds(count and minus(count, 1), sizes)
            )
            if step is ONE and any(_holds(reach, sizes) for reach in reaches):
                return index
    return None
