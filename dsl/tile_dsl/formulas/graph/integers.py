"""Integer arithmetic in a normal form, polynomials of atoms, and what can be proved of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, reduce

from tile_dsl.formulas.graph.nodes import FALSE, ONE, TRUE, ZERO, Index, Load, Node, const, make
from tile_dsl.ir.dtypes import DType, boolean, int32, int64

Monomial = tuple[Node, ...]
Terms = dict[Monomial, int]
Extremes = Callable[[Node], tuple[Node | None, Node | None] | None]
"""For an atom: its least and greatest value, or None to leave it as it is."""

_MOST_TERMS = 24


def widest(nodes: Iterable[Node]) -> DType:
    return int64 if any(node.dtype is int64 for node in nodes) else int32


def terms(node: Node) -> Terms:
    if node.op == "+":
        return {monomial: factor for arg in node.args for monomial, factor in terms(arg).items()}
    if node.op == "const":
        return {(): node.label} if node.label else {}
    if node.op != "*":
        return {(node,): 1}
    factor = next((arg.label for arg in node.args if arg.op == "const"), 1)
    return {tuple(arg for arg in node.args if arg.op != "const"): factor}


def polynomial(given: Mapping[Monomial, int]) -> Node:
    def joined(op: str, parts: list[Node], neutral: Node) -> Node:
        return make(Node, op, parts, widest(parts)) if len(parts) > 1 else parts[0] if parts else neutral

    products = [joined("*", [*atoms, *[const(c)] * (c != 1)], ONE) for atoms, c in given.items() if c]
    return joined("+", products, ZERO)


def _node(value: Node | int) -> Node:
    return const(value) if isinstance(value, int) else value


def plus(*parts: Node | int) -> Node:
    total: Counter[Monomial] = Counter()
    for part in parts:
        total.update(terms(_node(part)))
    return polynomial(total)


def minus(left: Node | int, right: Node | int) -> Node:
    return plus(left, times(right, -1))


def times(*parts: Node | int) -> Node:
    def pair(left: Node, right: Node) -> Node:
        first, second = terms(left), terms(right)
        if min(len(first), len(second)) > 1 and len(first) * len(second) > _MOST_TERMS:
            return make(Node, "times", (left, right), widest((left, right)))
        total: Counter[Monomial] = Counter()
        for a, c in first.items():
            for b, d in second.items():
                total[tuple(sorted(a + b, key=lambda atom: atom.order))] += c * d
        return polynomial(total)

    return reduce(pair, map(_node, parts), ONE)


def split_multiple(node: Node, divisor: Node) -> tuple[Node, Node]:
    """`quotient * divisor + rest`, where the quotient has the terms that plainly divide."""
    if len(terms(divisor)) != 1:
        return (ONE, ZERO) if node is divisor else (ZERO, node)
    ((atoms, factor),) = terms(divisor).items()
    quotient, rest = {}, {}
    for monomial, c in terms(node).items():
        if c % factor == 0 and not Counter(atoms) - Counter(monomial):
            quotient[tuple((Counter(monomial) - Counter(atoms)).elements())] = c // factor
        else:
            rest[monomial] = c
    return polynomial(quotient), polynomial(rest)


def _divided(op: str, left: Node | int, right: Node | int) -> Node:
    left, right = _node(left), _node(right)
    if right is ZERO:
        return ZERO  # as in a tile program
    quotient, rest = split_multiple(left, right)
    if rest.op == right.op == "const":
        parts = const(rest.label // right.label), const(rest.label % right.label)
    elif rest is ZERO or (is_nonnegative(rest) and is_nonnegative(minus(right, plus(rest, 1)))):
        parts = ZERO, rest
    else:
        parts = (make(Node, op, (rest, right), widest((rest, right))),) * 2
    return plus(quotient, parts[0]) if op == "//" else parts[1]


def floordiv(left: Node | int, right: Node | int) -> Node:
    return _divided("//", left, right)


def mod(left: Node | int, right: Node | int) -> Node:
    return _divided("%", left, right)


def ceildiv(left: Node | int, right: Node | int) -> Node:
    return floordiv(plus(left, right, -1), right)


def extreme(op: str, *parts: Node | int) -> Node:
    """The "least" or the "greatest"."""
    kept: list[Node] = []

    def beats(a: Node, b: Node) -> bool:
        return is_nonnegative(minus(a, b) if op == "greatest" else minus(b, a))

    for arm in (arm for part in parts for arm in arms(op, _node(part))):
        if not any(beats(other, arm) for other in kept):
            kept = [other for other in kept if not beats(arm, other)] + [arm]
    return kept[0] if len(kept) == 1 else make(Node, op, kept, widest(kept))


def arms(op: str, node: Node) -> list[Node]:
    """The values of which it is the least or the greatest."""
    other = "least" if op == "greatest" else "greatest"
    for monomial, c in terms(node).items():
        if len(monomial) == 1 and monomial[0].op == (op if c > 0 else other):
            choices = (plus(node, times(minus(arm, monomial[0]), c)) for arm in monomial[0].args)
            return [arm for choice in choices for arm in arms(op, choice)]
    return [node]


def extent(index: Index) -> Node:
    return extreme("greatest", minus(index.stop, index.start), 0)


def whole_range(atom: Node) -> tuple[Node, Node] | None:
    return (atom.start, minus(atom.stop, 1)) if isinstance(atom, Index) else None


def bound(node: Node, is_upper: bool, extremes: Extremes = whole_range) -> Node | None:
    """A value that it never passes, in which `extremes` stand for their atoms."""
    parts = []
    for monomial, c in terms(node).items():
        found = [_atom_bound(atom, is_upper == (c > 0), extremes) for atom in monomial]
        moved = [at for at, atom in enumerate(monomial) if found[at] is not atom]
        others = monomial if len(moved) > 1 else [atom for at, atom in enumerate(monomial) if at not in moved]
        if None in found or (moved and not all(map(is_nonnegative, others))):
            return None
        parts.append(times(c, *filter(None, found)))
    return plus(*parts)


def _atom_bound(atom: Node, is_upper: bool, extremes: Extremes) -> Node | None:
    if atom.op in ("least", "greatest"):
        found = [bound(arm, is_upper, extremes) for arm in atom.args]
        if None in found and ((atom.op == "least") != is_upper or not any(found)):
            return None
        return atom if tuple(found) == atom.args else extreme(atom.op, *filter(None, found))
    if atom.op in ("//", "%") and bound(atom.args[1], True, extremes) is atom.args[1] and is_nonnegative(atom.args[1]):
        top, divisor = bound(atom.args[0], is_upper, extremes), atom.args[1]
        if top is atom.args[0]:
            return atom
        return (minus(divisor, 1) if is_upper else ZERO) if atom.op == "%" else top and floordiv(top, divisor)
    ends = extremes(atom)
    return atom if ends is None else ends[is_upper]


def static_bound(node: Node, is_upper: bool) -> Node | None:
    """One that depends on sizes and scalars alone."""

    def extremes(atom: Node) -> tuple[Node | None, Node | None] | None:
        if isinstance(atom, Index):
            return static_bound(atom.start, False), static_bound(minus(atom.stop, 1), True)
        return (None, None) if atom.free or atom.reads_memory or atom.height else None

    return bound(node, is_upper, extremes)


@lru_cache(maxsize=2**14)
def is_nonnegative(node: Node) -> bool:
    """False where it cannot be proved."""
    found = terms(node)
    for monomial, c in found.items():
        if len(monomial) == 1 and (atom := monomial[0]).op in ("least", "greatest"):
            choices = (is_nonnegative(plus(node, times(minus(arm, atom), c))) for arm in atom.args)
            return any(choices) if (atom.op == "greatest") == (c > 0) else all(choices)
    if node.uses and (lower := bound(node, False)) is not None and lower is not node:
        return is_nonnegative(lower)
    total = 0
    for monomial, c in found.items():
        if monomial and c < 0:
            return len(monomial) == 1 and _is_nonnegative_without(node, monomial[0], c)
        if not all(map(_is_natural, monomial)):
            return False
        total += c * all(atom.op == "size" for atom in monomial)
    return total >= 0


def _is_nonnegative_without(node: Node, atom: Node, factor: int) -> bool:
    if atom.op not in ("//", "%") or not is_nonnegative(minus(atom.args[1], 1)):
        return False
    rest, (top, divisor) = minus(node, times(atom, factor)), atom.args
    if atom.op == "%":
        return is_nonnegative(plus(rest, times(minus(divisor, 1), factor)))
    # The constant is rounded: an integer above -1 is not negative.
    return divisor.op == "const" and is_nonnegative(plus(times(rest, divisor), times(top, factor), divisor, -1))


def _is_natural(atom: Node) -> bool:
    if isinstance(atom, Load):
        return atom.tensor.dtype.kind == "uint"
    if isinstance(atom, Index):
        return is_nonnegative(atom.start)
    match atom.op:
        case "//" | "least" | ">>":
            return all(map(is_nonnegative, atom.args))
        case "%":
            return is_nonnegative(atom.args[1])
        case "&" | "greatest":
            return any(map(is_nonnegative, atom.args))
    return atom.op == "size"


def at_least_zero(node: Node) -> Node:
    if is_nonnegative(node):
        return TRUE
    return FALSE if is_nonnegative(minus(-1, node)) else make(Node, ">=0", (node,), boolean)


def equals_zero(node: Node) -> Node:
    below, above = at_least_zero(times(node, -1)), at_least_zero(node)
    if FALSE in (below, above):
        return FALSE
    if TRUE in (below, above):
        return below if above is TRUE else above
    return _Equation.of(node)


class _Equation(Node):
    """Either sign would do. It is chosen again when indices are renamed, so that equal tests stay one node."""

    @staticmethod
    def of(gap: Node) -> _Equation:
        def rank(each: Node) -> tuple[list[int], object]:
            return sorted(-c for atoms, c in terms(each).items() if any(x.reads_memory for x in atoms)), each.order

        return make(_Equation, "==0", (min(gap, times(gap, -1), key=rank),), boolean)

    def with_args(self, args: Iterable[Node]) -> _Equation:
        return self.of(*args)


def coefficient(node: Node, index: Index) -> tuple[Node, Node] | None:
    """`factor * index + rest`, if it is linear in `index`."""
    factor, rest = split_multiple(node, index)
    return None if index in factor.uses | rest.uses else (factor, rest)
