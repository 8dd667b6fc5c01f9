"""The maxima and minima of scalar code in which a load competes with other data, and how to leave such a load out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from tile_dsl.ir.expr import TRUE, Binary, Call, Cast, Expr, Load, Select, all_of, binary, cast, const, negate, select
from tile_dsl.ir.reductions import UPDATES, neutral
from tile_dsl.ir.stmt import Atomic, AtomicOp, Block, If, Reduce, Stmt, Store
from tile_dsl.ir.visit import expressions, map_expressions, subexpressions, walk
from tile_dsl.passes.folds import uncast

EXTREMES = ("max", "min", "max_nan", "min_nan")


def has_extremes(body: Block) -> bool:
    for stmt in walk(body):
        if (isinstance(stmt, Reduce | Atomic) and stmt.op in EXTREMES) or _contest(stmt):
            return True
        nodes = (node for expr in expressions(stmt) for node in subexpressions(expr))
        if any(_extreme(node) or (isinstance(node, Select) and isinstance(stmt, Store)) for node in nodes):
            return True
    return False


def loaded(value: Expr, named: Mapping[Expr, Load]) -> Load | None:
    """The element that `value` is, in whichever type."""
    while isinstance(value, Cast):
        value = value.value
    return value if isinstance(value, Load) else named.get(value)


def skipping(stmt: Stmt, named: Mapping[Expr, Load], counts: Callable[[Load], Expr]) -> Stmt:
    """`stmt`, whose running maxima, and maxima over one buffer, take in a load only where it `counts`.

    A maximum with anything else, such as a clamp, works element by element, and leaves padding to be padding.
    """
    old = Load(stmt.buffer, stmt.indices) if isinstance(stmt, Store) else None

    def counted(value: Expr) -> Expr:
        return TRUE if (load := loaded(value, named)) is None or load == old else counts(load)

    def masked(node: Expr, op: AtomicOp) -> Expr:
        if _extreme(node) == op:
            return node.with_operands(tuple(masked(operand, op) for operand in node.operands))
        if isinstance(node, Select):
            return select(node.condition, masked(node.if_true, op), masked(node.if_false, op))
        return select(counted(node), node, neutral(op, node.dtype))

    def visit(node: Expr, done: dict[int, Expr]) -> Expr:
        if id(node) in done or not node.operands:
            return done.get(id(node), node)
        result = node
        if op := _extreme(node):
            rivals = [loaded(rival, named) for rival in _rivals(node, op)]
            if old and old in rivals:
                result = masked(node, op)
            elif len({rival and rival.buffer for rival in rivals}) == 1 and rivals[0]:
                some = negate(all_of(negate(counted(rival)) for rival in _rivals(node, op)))
                result = select(some, masked(node, op), const(0, node.dtype))
        elif isinstance(node, Select) and old and (term := _challenger(node.condition, old, node.operands[1:])):
            result = select(counted(term), node, cast(old, node.dtype))
        if result is node or result == node:
            operands = tuple(visit(operand, done) for operand in node.operands)
            result = node if operands == node.operands else node.with_operands(operands)
        done[id(node)] = result
        return result

    if isinstance(stmt, Atomic) and stmt.op in EXTREMES:
        return replace(stmt, value=masked(stmt.value, stmt.op))
    if isinstance(stmt, If) and (term := _contest(stmt)):
        return replace(stmt, condition=binary("and", counted(term), stmt.condition))
    return map_expressions(stmt, lambda expr: visit(expr, {}))


def _extreme(node: Expr) -> AtomicOp | None:
    name = node.op if isinstance(node, Binary) else node.function if isinstance(node, Call) else ""
    return UPDATES[name] if name in EXTREMES else None


def _rivals(node: Expr, op: AtomicOp) -> Iterator[Expr]:
    for operand in node.operands:
        yield from _rivals(operand, op) if _extreme(operand) == op else (operand,)


def _challenger(condition: Expr, old: Load, arms: tuple[Expr, ...]) -> Expr | None:
    """`v`, if the condition compares it with `old`, and the arms are just those two."""
    if not (isinstance(condition, Binary) and condition.op in ("<", "<=")):
        return None
    sides = set(map(uncast, condition.operands))
    return (sides - {old}).pop() if old in sides and len(sides) == 2 and sides == set(map(uncast, arms)) else None


def _contest(stmt: Stmt) -> Expr | None:
    """`v`, in `if v > best: best = v`, whatever else the branch keeps."""
    if not isinstance(stmt, If) or stmt.orelse:
        return None
    for store in (inner for inner in stmt.body if isinstance(inner, Store)):
        old = Load(store.buffer, store.indices)
        if term := _challenger(stmt.condition, old, (store.value, old)):
            return term
    return None
