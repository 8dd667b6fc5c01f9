"""Makes reductions. A sum keeps only what varies in it: other factors leave, and each index sinks as deep as it can."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import (
    add,
    all_of,
    divide,
    extreme,
    factors,
    masked,
    multiply,
    negative,
    number,
    product,
    where,
    zero,
)
from tile_dsl.formulas.graph.nodes import (
    FALSE,
    REAL,
    TRUE,
    Index,
    Node,
    Reduce,
    closed,
    conjuncts,
    const,
    fresh_names,
    is_const,
    make,
)
from tile_dsl.ir.dtypes import DType


def identity(op: str, dtype: DType) -> Node:
    if op == "sum":
        return zero(dtype)
    low, high = (-math.inf, math.inf) if dtype is REAL else dtype.limits
    return const(low if op == "max" else high)


def combine(op: str, left: Node, right: Node) -> Node:
    return add(left, right) if op == "sum" else extreme(op, left, right)


def reduction(op: str, indices: Sequence[Index], condition: Node, body: Node) -> Node:
    """Parents come first in `indices`."""
    body, own = number(body), set(indices)
    neutral = identity(op, body.dtype)
    parts = list(factors(body, own)) if op == "sum" and body.dtype is REAL else [body]
    if any(masked(part, neutral)[0] is not TRUE and part.uses & own for part in parts):
        masks, parts = map(list, zip(*(masked(part, neutral) for part in parts), strict=True))
        return reduction(op, indices, all_of(condition, *masks), product(parts) if parts[1:] else parts[0])
    is_empty = any(integers.is_nonnegative(integers.minus(index.start, index.stop)) for index in indices)
    if condition is FALSE or body is neutral or is_empty:
        return neutral
    inside = all_of(*(part for part in conjuncts(condition) if part.free & own))
    outside = all_of(*(part for part in conjuncts(condition) if not part.free & own))
    if not indices:
        result = body
    elif isinstance(body, Reduce) and body.op == op and body.initial is neutral and _uses_all(body, own):
        inner = body.opened_with(fresh_names(body.bound))
        result = reduction(op, (*indices, *inner.indices), all_of(inside, inner.condition), inner.body)
    elif op == "sum":
        result = _sum(indices, inside, body, parts)
    else:
        result = closed(op, indices, inside, body, neutral)
    return where(outside, result, neutral)


def _uses_all(inner: Reduce, indices: set[Index]) -> bool:
    """Otherwise the inner one is a matmul, whose result is best summed as it is."""
    parts = list(factors(inner.opened.body, inner.opened.indices))
    return inner.op != "sum" or all(indices <= part.free for part in parts) or inner.uses <= indices or not parts[1:]


def _sum(indices: Sequence[Index], condition: Node, body: Node, parts: list[Node]) -> Node:
    own = set(indices)
    outer = [part for part in parts if part.free.isdisjoint(own)]
    varying = [part for part in parts if part not in outer]
    if not varying and condition is TRUE and not any(index.parents & own for index in indices):
        count = integers.times(*map(integers.extent, indices))
        return where(integers.at_least_zero(integers.minus(count, 1)), multiply(body, count), zero(body.dtype))
    if outer and body.dtype is REAL and not is_const(body, 1):
        inner = reduction("sum", indices, condition, product(varying))
        return scaled(inner, outer, is_populated(indices, condition))
    if body.op in ("add", "sub") and all(_contracts(side, own) for side in body.args):
        left, right = (reduction("sum", indices, condition, side) for side in body.args)
        return add(left, right if body.op == "add" else negative(right))

    def users(index: Index) -> list[Node]:
        return [part for part in varying if index in part.free]

    partial = [i for i in indices if len(users(i)) < len(varying) and not any(i in each.parents for each in own)]
    if not partial:
        return closed("sum", indices, condition, body, zero(body.dtype))
    first = min(partial, key=lambda index: len(frozenset().union(*(part.free for part in users(index)))))
    deep = [index for index in partial if users(index) == users(first)]
    tests = [part for part in conjuncts(condition) if not part.free.isdisjoint(deep)]
    if body.free <= frozenset().union(*(part.free for part in (*users(first), *tests))) and _has_two_sides(
        [*varying, *conjuncts(condition)], body.free - own
    ):  # sinking would save no work, and would lose the matmul
        return closed("sum", indices, condition, body, zero(body.dtype))
    inner = reduction("sum", deep, all_of(*tests), product(users(first)))
    rest = [part for part in varying if part not in users(first)]
    left_over = all_of(*(part for part in conjuncts(condition) if part not in tests))
    if tests:  # where the inner sum is empty, the other factors may be anything
        return closed(
            "sum", [index for index in indices if index not in deep], left_over, scaled(inner, rest, False), const(0.0)
        )
    return reduction("sum", [index for index in indices if index not in deep], left_over, product([inner, *rest]))


def is_matmul(node: Node) -> bool:
    """A sum of products, no factor of which uses all its indices."""
    is_sum = isinstance(node, Reduce) and node.op == "sum" and node.dtype is REAL
    return is_sum and not any(node.uses <= part.uses for part in factors(node.children[1]))


def _has_two_sides(parts: Sequence[Node], outer: Iterable[Index]) -> bool:
    pairs = itertools.combinations(outer, 2)
    return any(not any({a, b} <= part.free for part in parts) for a, b in pairs)


def _contracts(term: Node, indices: set[Index]) -> bool:
    """Whether its sum is a matmul."""
    if term.op in ("add", "sub"):
        return all(_contracts(side, indices) for side in term.args)
    return not any(part.uses == term.uses for part in factors(term, indices))


def scaled(total: Node, parts: Iterable[Node], has_terms: bool) -> Node:
    """An empty sum is 0 even if the factor that left it is infinite, as 1 / total then is."""
    for part in sorted(parts, key=lambda part: part.op == "div"):
        is_quotient = part.op == "div" and is_const(part.args[0], 1)
        other = part.args[1] if is_quotient else part
        if has_terms or not (part.reads_memory or part.free):
            total = divide(total, other) if is_quotient else multiply(total, other)
        else:
            total = guarded("div0" if is_quotient else "mul0", total, other)
    return total


def guarded(op: str, total: Node, other: Node) -> Node:
    """A "mul0" or "div0", which is 0 wherever `total` is."""
    return total if is_const(total, 0) else make(Node, op, (total, other), REAL)


def is_populated(indices: Sequence[Index], condition: Node) -> bool:
    """Whether some iteration surely counts: the first or the last."""
    if not all(integers.is_nonnegative(integers.minus(index.stop, integers.plus(index.start, 1))) for index in indices):
        return False

    def holds_at(end: int, test: Node) -> bool:
        gap = test.args[0] if test.op == ">=0" else None
        for index in indices:
            line = gap and integers.coefficient(gap, index)
            value = integers.minus(index.stop, 1) if end else index.start
            gap = line and integers.plus(integers.times(line[0], value), line[1])
        return gap is not None and integers.is_nonnegative(gap)

    return any(all(holds_at(end, test) for test in conjuncts(condition)) for end in (0, 1))
