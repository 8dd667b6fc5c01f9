"""Rebuilds a graph with some of its nodes replaced, and simplifies what that changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from tile_dsl.formulas.graph import arithmetic, integers
from tile_dsl.formulas.graph.nodes import Index, Node, Opened, Reduce, closed, fresh_names
from tile_dsl.formulas.graph.reductions import combine, guarded, identity, reduction

Rewrite = Callable[[Node], Node]

_MAKERS: dict[str, Callable[..., Node]] = {
    "+": integers.plus,
    "*": integers.times,
    "times": integers.times,
    "//": integers.floordiv,
    "%": integers.mod,
    ">=0": partial(arithmetic.compare, "<=", 0),
    "==0": integers.equals_zero,
    "and": arithmetic.all_of,
    "or": arithmetic.any_of,
    "not": arithmetic.negate,
    "where": arithmetic.where,
    "real": arithmetic.real,
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "neg": arithmetic.negative,
    "mul": arithmetic.multiply,
    "div": arithmetic.divide,
    "load": lambda tensor, *subscripts: arithmetic.load(tensor, subscripts),
    **{op: partial(integers.extreme, op) for op in ("least", "greatest")},
    **{op: partial(arithmetic.extreme, op) for op in ("max", "min", "fmax", "fmin")},
    **{op: partial(arithmetic.bitwise, op) for op in arithmetic.BITWISE},
    **{op: partial(arithmetic.compare, op) for op in ("<", "<=", "==")},
    **{op: partial(arithmetic.function, op) for op in ("exp", "exp2")},
    **{op: partial(guarded, op) for op in ("mul0", "div0")},
}


def rebuilt(node: Node, args: Sequence[Node]) -> Node:
    if tuple(args) == node.args:
        return node
    if node.op == "cast":
        return arithmetic.cast(args[0], node.label)
    return _MAKERS[node.op](*args) if node.op in _MAKERS else node.with_args(args)


def _reduced(node: Reduce, opened: Opened, visit: Rewrite) -> Node:
    indices: list[Any] = [visit(index) for index in opened.indices]
    condition, body, initial = map(visit, (opened.condition, opened.body, node.initial))
    if (tuple(indices), condition, body, initial) == (*opened, node.initial):
        return node
    result = reduction(node.op, indices, condition, body)
    return result if initial is identity(node.op, node.dtype) else starting_from(node.op, initial, result)


def starting_from(op: str, initial: Node, node: Node) -> Node:
    """The greater or lesser of the two, as one reduction if `node` is one."""
    if isinstance(node, Reduce) and node.op == op and initial.uses <= node.uses:
        return closed(op, *node.opened, combine(op, initial, node.initial))
    return combine(op, initial, node)


def started(node: Node) -> Node:
    """`max(floor, max(...))` is one maximum that starts at the floor, so that sums can follow it online."""
    if node.op in ("max", "min") and not isinstance(node, Reduce):
        for initial, rest in (node.args, node.args[::-1]):
            if isinstance(rest, Reduce) and initial.height == 0:
                return starting_from(node.op, initial, rest)
    return node


def substituting(values: Mapping[Any, Node]) -> Rewrite:
    """For leaves: indices, sizes and tensors. Indices that stay must be fresh, or two might become one."""
    done: dict[Node, Node] = dict(values)
    are_indices = all(isinstance(key, Index) for key in values)

    def visit(node: Node) -> Node:
        if node not in done:
            if are_indices and node.free.isdisjoint(values):
                return node
            if isinstance(node, Reduce):
                done[node] = _reduced(node, node.opened_with(fresh_names(node.bound)), visit)
            else:
                done[node] = rebuilt(node, [visit(arg) for arg in node.args])
        return done[node]

    return visit


def substitute(node: Node, values: Mapping[Any, Node]) -> Node:
    return substituting(values)(node)


def replacing(before: Callable[[Any], Node | None], after: Rewrite = lambda node: node) -> Rewrite:
    """`before` may give a node's replacement. Any other is rebuilt from its children, and passed to `after`.

    A replacement must use no index that its node does not.
    """
    done: dict[Node, Node] = {}

    def visit(node: Node) -> Node:
        if node not in done:
            if (found := before(node)) is not None:
                done[node] = found
            elif isinstance(node, Reduce):
                done[node] = after(_reduced(node, node.opened, visit))
            else:
                done[node] = after(rebuilt(node, [visit(arg) for arg in node.args]))
        return done[node]

    return visit


def total(parts: Iterable[Node], start: Node) -> Node:
    for part in parts:
        start = arithmetic.add(start, part)
    return start
