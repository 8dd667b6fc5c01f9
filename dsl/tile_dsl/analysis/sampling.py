"""What the checks of bounds and races share: a launch's accesses, and their indices worked out for sample values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tile_dsl.ir.errors import Location
from tile_dsl.ir.evaluate import NotEvaluable, evaluate
from tile_dsl.ir.explicit import ThreadGroup
from tile_dsl.ir.expr import Binary, Buffer, Expr, Load, Select, Var, as_expr, conjuncts, negate
from tile_dsl.ir.stmt import Assert, Atomic, AtomicOp, Block, For, If, Launch, Let, Parallel, Stmt, Store, While
from tile_dsl.ir.visit import child_blocks, expressions, leaves_loop, regions_of

_WORK = 30_000_000  # array elements for one launch, which keeps the checks within a second or so
_NODE_COST = 100
MIXER = 1_000_003  # folds several integers into one


@dataclass(frozen=True)
class Loop:
    var: Var
    start: Expr
    stop: Expr
    step: int = 1


# What lies between the launch and an access. None is a loop that may stop early, so that nothing in it is certain.
Path = tuple[Loop | Expr | None, ...]


@dataclass(frozen=True, eq=False)
class Access:
    """`value` is set for a plain store, and `update` for an atomic. A region has `extents` from `indices` on."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    path: Path
    location: Location | None
    update: AtomicOp | None = None
    returns: bool = False  # whether an atomic's old value is used
    value: Expr | None = None
    extents: tuple[int, ...] = ()
    is_masked: bool = False


def loops_of(stmt: Stmt) -> tuple[Loop, ...]:
    zero = as_expr(0)
    match stmt:
        case For():
            return (Loop(stmt.var, stmt.start, stmt.stop, stmt.step),)
        case Parallel():
            return tuple(Loop(var, zero, extent) for var, extent in zip(stmt.vars, stmt.extents, strict=True))
        case ThreadGroup():
            return (Loop(stmt.thread, zero, as_expr(len(stmt.members))),)
        case Launch():
            blocks = (Loop(var, zero, size) for var, size in zip(stmt.blocks, stmt.grid, strict=True))
            return (*blocks, Loop(stmt.thread, zero, as_expr(stmt.threads)))
    return ()


def children(stmt: Stmt, path: Path) -> list[tuple[Block, Path]]:
    """The blocks nested in `stmt`, each with its path."""
    if isinstance(stmt, If):
        return [(stmt.body, (*path, *conjuncts(stmt.condition))), (stmt.orelse, (*path, negate(stmt.condition)))]
    may_stop = isinstance(stmt, While) or (isinstance(stmt, For) and leaves_loop(stmt.body))
    return [(block, (*path, *loops_of(stmt), *([None] if may_stop else []))) for block in child_blocks(stmt)]


def accesses(block: Block, path: Path) -> Iterator[Access]:
    for stmt in block:
        for expr in expressions(stmt):
            yield from _reads(expr, path)
        if isinstance(stmt, Store):
            yield Access(stmt.buffer, stmt.indices, path, stmt.location, value=stmt.value)
        elif isinstance(stmt, Atomic):
            yield Access(stmt.buffer, stmt.indices, path, stmt.location, stmt.op, stmt.previous is not None)
        for box in regions_of(stmt):
            yield Access(box.buffer, box.starts, path, stmt.location, extents=box.extents, is_masked=box.is_masked)
        for child, inner in children(stmt, path):
            yield from accesses(child, inner)


def _reads(expr: Expr, path: Path) -> Iterator[Access]:
    pending = [(expr, path)]
    while pending:
        node, path = pending.pop()
        if isinstance(node, Load):
            yield Access(node.buffer, node.indices, path, node.location)
        if isinstance(node, Select):
            pending += [(node.if_false, (*path, negate(node.condition)))]
            pending += [(node.if_true, (*path, *conjuncts(node.condition))), (node.condition, path)]
        elif isinstance(node, Binary) and node.op in ("and", "or"):
            guards = conjuncts(node.left) if node.op == "and" else [negate(node.left)]
            pending += [(node.right, (*path, *guards)), (node.left, path)]
        else:
            pending += [(operand, path) for operand in reversed(node.operands)]


class Facts:
    """The bindings of a launch, and the work left for checking it. When that runs out, nothing more is provable."""

    def __init__(self, statements: list[Stmt], requirements: Iterable[Assert] = ()) -> None:
        tests = (test for each in requirements for test in conjuncts(each.condition))
        self.limits = [test for test in tests if isinstance(test, Binary) and test.op in ("<", "<=")]  # on the sizes
        self.definitions = {stmt.var: stmt.value for stmt in statements if isinstance(stmt, Let)}
        self.loops = {loop.var: loop for stmt in statements for loop in loops_of(stmt)}
        # The number of axes in the parallel loop of each variable.
        self.spread = {var: len(loop.vars) for loop in statements if isinstance(loop, Parallel) for var in loop.vars}
        self.work = _WORK

    def spend(self, amount: int) -> None:
        self.work -= amount
        if self.work < 0:
            raise NotEvaluable


class Sample(Mapping[Var, Any]):
    """Values that the variables really take. Each loop variable that is asked for gets an array axis of its own."""

    def __init__(self, facts: Facts, points: int) -> None:
        self.facts = facts
        self.points_left = points
        self.axes = 0
        self.known: dict[Var, Any] = {}
        self.in_range: dict[Var, Any] = {}

    def value(self, expr: Expr) -> Any:
        self.facts.spend(expr.weight * _NODE_COST)
        try:
            result = evaluate(expr, self)
        except (RecursionError, OverflowError):
            raise NotEvaluable from None
        self.facts.spend(expr.weight * np.size(result) // 4)
        return result

    def iterations(self, loop: Loop, count: int) -> Any:
        """Which of a loop's iterations to look at: all, or if there is no room, those at both ends."""
        if count <= max(self.points_left, 2):
            return np.arange(count)
        half = max(self.points_left // 2, 1)
        return np.concatenate([np.arange(half), np.arange(count - half, count)])

    def unknown(self, var: Var) -> Any:
        raise NotEvaluable

    def __getitem__(self, var: Var) -> Any:
        if var not in self.known:
            self.known[var] = None
            self.known[var] = self._compute(var)
        if self.known[var] is None:
            raise NotEvaluable
        return self.known[var]

    def _compute(self, var: Var) -> Any:
        try:
            if var in self.facts.definitions:
                return self.value(self.facts.definitions[var])
            loop = self.facts.loops.get(var)
            if loop is None:
                raise NotEvaluable
            start = self.value(loop.start)
            counts = -((start - self.value(loop.stop)) // loop.step)
        except NotEvaluable:
            return self.unknown(var)
        iterations = self.iterations(loop, max(int(np.max(counts)), 1))
        if len(iterations) > 1:
            if self.axes >= 24:
                raise NotEvaluable
            self.points_left //= len(iterations)
            iterations, self.axes = iterations.reshape(-1, *[1] * self.axes), self.axes + 1
        self.in_range[var] = iterations < counts
        return start + iterations * loop.step

    def address(self, access: Access) -> tuple[Any, Any, tuple[int, ...]]:
        """The element's row-major number, whether it is inside the buffer, and the buffer's shape."""
        address: Any = np.zeros((), np.int64)
        inside: Any = np.True_
        shape = tuple(int(np.max(self.value(size))) for size in access.buffer.shape)
        for index, size in zip(access.indices, shape, strict=True):
            position = self.value(index)
            with np.errstate(over="ignore"):
                address, inside = address * size + position, inside & (position >= 0) & (position < size)
        return address, inside, shape

    def holds(self, step: Loop | Expr | None) -> Any:
        """Where one step of a path is taken. Ask after the indices, since that settles which loops have an axis."""
        if step is None:
            raise NotEvaluable
        if isinstance(step, Expr):
            return np.asarray(self.value(step)) != 0
        if step.var in self.in_range:
            return self.in_range[step.var]
        return np.asarray((self.value(step.stop) - self.value(step.start)) * step.step > 0)

    def __contains__(self, var: object) -> bool:
        return True

    def __iter__(self) -> Iterator[Var]:
        return iter(self.known)

    def __len__(self) -> int:
        return len(self.known)


def extremes(values: Any, slots: Any, count: int) -> tuple[Any, Any]:
    """The least and greatest value in each slot."""
    order = np.lexsort((values, slots))
    ends = np.cumsum(np.bincount(slots, minlength=count))
    return values[order[np.concatenate([[0], ends[:-1]])]], values[order[ends - 1]]
