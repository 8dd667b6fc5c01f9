"""The maxima and minima of scalar code in which elements compete, and how to leave an element out of them.

Those are running maxima, however they are written, and maxima of elements of like tiles. A maximum with anything else
is a clamp: it works element by element, and a program may count on what it makes of a 0.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tile_dsl.ir.expr import TRUE, Binary, Call, Cast, Expr, Load, Select, Var, all_of, binary, const, negate, select
from tile_dsl.ir.reductions import UPDATES, neutral
from tile_dsl.ir.stmt import Atomic, AtomicOp, Block, Continue, If, Let, Reduce, Stmt, Store
from tile_dsl.ir.visit import contains, map_expressions, nodes_of, variables, walk

EXTREMES = ("max", "min", "max_nan", "min_nan")

_Counts = Callable[[Expr], Expr]


def _op(node: Expr) -> AtomicOp | None:
    name = node.op if isinstance(node, Binary) else node.function if isinstance(node, Call) else ""
    return UPDATES[name] if name in EXTREMES else None


def rivals_of(node: Expr) -> list[Expr]:
    """The operands of a maximum or minimum, however it is bracketed; none if `node` is neither."""
    nested = (rivals_of(operand) if _op(operand) == _op(node) else [operand] for operand in node.operands)
    return [rival for each in nested for rival in each] if _op(node) else []


class Extremes:
    def __init__(self, body: Block) -> None:
        statements = list(walk(body))
        self._names: dict[Expr, Expr] = {stmt.var: stmt.value for stmt in statements if isinstance(stmt, Let)}
        self._running: set[tuple[Expr, Expr]] = set()  # an element, and what it keeps the best of
        for store in (stmt for stmt in statements if isinstance(stmt, Store)):
            old, values = Load(store.buffer, store.indices), self._candidates(store.value)
            self._running |= {(old, value) for value in values if isinstance(value, Load) and value != old}
        nodes = (node for stmt in statements for node in nodes_of(stmt))
        has_tiles = any(isinstance(stmt, Reduce | Atomic) and stmt.op in EXTREMES for stmt in statements)
        self.exist = has_tiles or any(self._competitors(node) or self._challenger(node) for node in nodes)

    def skipping(self, stmt: Stmt, counts: _Counts) -> Stmt:
        """`stmt`, in which an element competes only where it `counts`."""
        if isinstance(stmt, Atomic) and stmt.op in EXTREMES:
            return replace(stmt, value=self._masked(stmt.value, stmt.op, counts))
        if isinstance(stmt, If) and self._passes_over(stmt) and (term := self._challenger(stmt.condition)):
            return replace(stmt, condition=binary("or", negate(counts(term)), stmt.condition))
        done: dict[int, Expr] = {}

        def visit(node: Expr) -> Expr:
            if id(node) not in done:
                result = self._skipping(node, counts)
                if result is node and (operands := tuple(map(visit, node.operands))) != node.operands:
                    result = node.with_operands(operands)
                done[id(node)] = result
            return done[id(node)]

        return map_expressions(stmt, visit)

    def _passes_over(self, branch: If) -> bool:
        """Whether it is taken for an element that loses, as in `if x <= best: continue`."""
        return not contains(branch.body, Store) and (contains(branch.body, Continue) or contains(branch.orelse, Store))

    def _skipping(self, node: Expr, counts: _Counts) -> Expr:
        tests = {rival: test for rival in self._competitors(node) if (test := counts(rival)) != TRUE}
        if tests and (op := _op(node)):
            best = self._masked(node, op, lambda rival: tests.get(rival, TRUE))
            if len(tests) < len(set(rivals_of(node))):
                return best
            return select(all_of(map(negate, tests.values())), const(0, node.dtype), best)
        if isinstance(node, Select) and (term := self._challenger(node.condition)) and counts(term) != TRUE:
            if self._plain(node.if_false) == self._plain(term):  # as in `best if best > x else x`
                return select(counts(term), node, node.if_true)
        elif (term := self._challenger(node)) and counts(term) != TRUE:
            return binary("and", counts(term), node)
        return node

    def _masked(self, node: Expr, op: AtomicOp, counts: _Counts) -> Expr:
        if _op(node) == op:
            return node.with_operands(tuple(self._masked(operand, op, counts) for operand in node.operands))
        return select(counts(node), node, neutral(op, node.dtype))

    def _plain(self, value: Expr) -> Expr:
        """Without its casts and names."""
        while isinstance(value, Cast) or value in self._names:
            value = value.value if isinstance(value, Cast) else self._names[value]
        return value

    def _candidates(self, value: Expr, depth: int = 8) -> list[Expr]:
        """What the value is one of."""
        value = self._plain(value)
        parts = value.operands[1:] if isinstance(value, Select) else rivals_of(value)
        return [each for part in parts for each in self._candidates(part, depth - 1)] if parts and depth else [value]

    def _competitors(self, node: Expr) -> list[Expr]:
        """The rivals that meet a running best, another element of their buffer, or an element of a like tile."""
        loads = {rival: [c for c in self._candidates(rival) if isinstance(c, Load)] for rival in rivals_of(node)}

        def meets(own: Load, other: Load) -> bool:
            places: list[set[Var]] = [variables(*load.indices) for load in (own, other)]
            return (other, own) in self._running or own.buffer is other.buffer or set() < places[0] <= places[1]

        others = {rival: [load for each in loads if each != rival for load in loads[each]] for rival in loads}
        return [rival for rival in loads if any(meets(own, other) for own in loads[rival] for other in others[rival])]

    def _challenger(self, node: Expr) -> Expr | None:
        """`x`, if `node` compares it with an element that keeps the best of it."""
        if not (isinstance(node, Binary) and node.op in ("<", "<=", "==")):
            return None
        sides = (node.operands, node.operands[::-1])
        return next((term for best, term in sides if (self._plain(best), self._plain(term)) in self._running), None)
