"""How values move when one node, such as a row's maximum, is shifted by some d.

A result that does not move needs no gradient through that node. A sum whose terms are multiplied by exp(rate * d) can
run in the maximum's own loop, and be rescaled whenever that grows.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from tile_dsl.formulas.graph.arithmetic import factors, product, reciprocal
from tile_dsl.formulas.graph.nodes import REAL, Node, Reduce, conjuncts, const, is_const, walk
from tile_dsl.formulas.graph.rewriting import total

Rate = dict[tuple[Node, ...], float]  # a sum of products

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "abs": 1.0, "neg": 1.0, "stored": 1.0}
_BASES = {"exp": 1.0, "exp2": math.log(2), "log": 1.0, "log2": 1 / math.log(2)}


class Motion(NamedTuple):
    """The value gains rate * d, or is multiplied by exp(rate * d). With no rate it stays as it is."""

    kind: Literal["adds", "multiplies"]
    rate: Rate


_STILL = Motion("adds", {})


def _scaled(rate: Rate, by: Node) -> Rate:
    number = math.prod(part.label for part in factors(by) if part.op == "const")
    others = tuple(part for part in factors(by) if part.op != "const")
    return {tuple(sorted(parts + others, key=lambda part: part.order)): c * number for parts, c in rate.items()}


def _joined(left: Rate, right: Rate, sign: float = 1.0) -> Rate:
    result = defaultdict(float, left)
    for parts, c in right.items():
        result[parts] += sign * c
    return {parts: c for parts, c in result.items() if abs(c) > 1e-12 * abs(left.get(parts, 0))}


def motions(roots: Iterable[Node], shifted: Node) -> dict[Node, Motion | None]:
    """None where a value moves in some other way."""
    found: dict[Node, Motion | None] = {}
    for node in walk(roots, lambda node: node is not shifted):
        if node is shifted:
            found[node] = Motion("adds", {(): 1.0})
        elif all(found[child] == _STILL for child in node.children):
            found[node] = _STILL
        else:
            given = [motion for child in node.children if (motion := found[child]) is not None]
            motion = _motion(node, given, shifted) if len(given) == len(node.children) else None
            found[node] = _STILL if motion and not motion.rate else motion
    return found


def _motion(node: Node, given: Sequence[Motion], shifted: Node) -> Motion | None:
    def are(kind: str, *which: Motion) -> bool:
        return all(motion.kind == kind or not motion.rate for motion in which)

    first, last, sign = given[0], given[-1], -1.0 if node.op.startswith(("sub", "div")) else 1.0
    if isinstance(node, Reduce):
        own, body = set(node.opened.indices), given[1]
        is_steady = own.isdisjoint(shifted.free) and all(own.isdisjoint(p.free) for parts in body.rate for p in parts)
        is_plain = all(not motion.rate for motion in (first, *given[2:])) and node.op == "sum"
        return body if is_steady and is_plain and body.kind == "multiplies" else None
    match node.op:
        case "add" | "sub" if are("adds", first, last):
            return Motion("adds", _joined(first.rate, last.rate, sign))
        case "add" | "sub" if first == last:
            return first
        case "mul" | "div" | "mul0" | "div0" if are("multiplies", first, last):
            return Motion("multiplies", _joined(first.rate, last.rate, sign))
        case "mul" | "div" if not last.rate:
            return Motion("adds", _scaled(first.rate, node.args[1] if sign > 0 else reciprocal(node.args[1])))
        case "mul" if not first.rate:
            return Motion("adds", _scaled(last.rate, node.args[0]))
        case "neg" if first.kind == "adds":
            return Motion("adds", _scaled(first.rate, const(-1.0)))
        case "exp" | "exp2" if first.kind == "adds":
            return Motion("multiplies", _scaled(first.rate, const(_BASES[node.op])))
        case "log" | "log2" if first.kind == "multiplies":
            return Motion("adds", _scaled(first.rate, const(_BASES[node.op])))
        case "cast" if node.label.is_float and node.label.bits >= 16 and first.kind == "multiplies":
            return first  # a float's rounding is relative
        case "<" | "<=" | "==" if are("multiplies", first, last) and any(is_const(arg, 0) for arg in node.args):
            return _STILL  # as in `total > 0`, which guards an empty row
        case "where" if not first.rate:
            is_zero = is_const(node.args[2], 0) and given[1].kind == "multiplies"
            is_infinite = node.args[2].op == "const" and math.isinf(node.args[2].label)
            return given[1] if is_zero or is_infinite or given[1] == last else None
        case op if op in _POWERS and first.kind == "multiplies":
            return Motion("multiplies", _scaled(first.rate, const(_POWERS[op])))
    return None


def idle_extremes(roots: Sequence[Node]) -> set[Node]:
    """The maxima and minima on which `roots` do not depend, since they only keep exponentials finite."""
    candidates: set[Node] = set()
    for node in walk(roots):
        is_wrapper = node.op in ("max", "min", "fmax", "fmin", "where") and not candidates.isdisjoint(node.args)
        if node.dtype is REAL and (is_wrapper or node.op in ("max", "min")):
            candidates.add(node)
    moved = {node: motions(roots, node) for node in candidates}
    return {node for node, found in moved.items() if all(found[root] == _STILL for root in roots)}


def online_rate(top: Reduce, member: Reduce) -> Node | None:
    """The rate at which the sum `member` is rescaled, if it may run in the loop of the maximum or minimum `top`.

    Each exponential must be 1 where a term is the maximum, so that none overflows while that is still growing.
    """
    (_, own_tests, term), (_, tests, body) = top.opened, member.opened
    found = motions([tests, body], top)
    motion = found[body]
    if member.op != "sum" or found[tests] != _STILL or motion is None or motion.kind != "multiplies":
        return None
    exponents = [node.args[0] for node in found if node.op in ("exp", "exp2") and found[node] != _STILL]
    if any(_expanded(exponent, top, term) for exponent in exponents) or set(conjuncts(own_tests)) - {*conjuncts(tests)}:
        return None
    if any(part.uses - top.uses for parts in motion.rate for part in parts):
        return None
    return total((product([const(c), *parts]) for parts, c in motion.rate.items()), const(0.0))


def _expanded(node: Node, top: Node, term: Node) -> Rate:
    """As a sum of products, with `term` in the place of `top`."""
    if node is top:
        return _expanded(term, top, term)
    if node.op in ("add", "sub"):
        left, right = (_expanded(arg, top, term) for arg in node.args)
        return _joined(left, right, 1.0 if node.op == "add" else -1.0)
    parts = list(factors(node))
    for at, part in enumerate(parts):
        if part is top or part.op in ("add", "sub"):
            return _scaled(_expanded(part, top, term), product(parts[:at] + parts[at + 1 :]))
    return _scaled({(): 1.0}, node)
