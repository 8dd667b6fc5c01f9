"""Refuses variables that pass a value from one iteration of a parallel loop to another.

A variable belongs to a thread, and which iterations a thread runs is the compiler's choice. So what a thread gathers
over its share of a loop is fit only for an atomic, a shuffle or a slot of the thread's own, after the loop.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.analysis.folds import as_fold, uncast
from tile_dsl.analysis.uniformity import Uniformity, inputs
from tile_dsl.ir.errors import ProgramError, TileError
from tile_dsl.ir.explicit import ExternalCall, Shuffle, ThreadGroup
from tile_dsl.ir.expr import Binary, Buffer, Const, Expr, Load, Var, binary, conjuncts, known_int, negate, tile_buffer
from tile_dsl.ir.stmt import (
    Allocate,
    Atomic,
    Block,
    For,
    If,
    Launch,
    Let,
    Parallel,
    Stmt,
    Store,
    While,
    iteration_count,
)
from tile_dsl.ir.visit import (
    allocated,
    child_blocks,
    expressions,
    find_all,
    inner_variables,
    loads,
    loads_of,
    rewrite_statement,
    transform,
    variables,
    walk,
)
from tile_dsl.targets.architectures import WARP

_OPPOSITES = {"<": "<=", "<=": "<", "==": "!=", "!=": "=="}

_Conditions = tuple[Expr, ...]
_Names = dict[Var | Buffer, str]  # for each value, the variable that it came from


@dataclass(frozen=True)
class _Share:
    """What a thread holds of a loop's work, in the variable `name`.

    It `is_gathered` over the thread's iterations, by `fold` if that is known; else it is what the last one left.
    If it `is_exchanged`, it is the whole warp's.
    """

    name: str
    is_gathered: bool
    fold: str | None = None
    has_start: bool = False  # a sum that every thread began at the same value, other than 0
    is_exchanged: bool = False
    fits_one_warp: bool = False


_Shares = dict[Var | Buffer, _Share]


def check_variables_in_loops(launch: Launch, uniformity: Uniformity) -> None:
    if any(buffer.scope == "local" for s in find_all(launch.body, Parallel) for buffer in effects([s]).writes):
        _Threads(uniformity).block(launch.body, (), {}, launch.threads)


class _Threads:
    """Follows the code outside parallel loops. Each step updates `shares` in place."""

    def __init__(self, uniformity: Uniformity) -> None:
        self.uniformity = uniformity
        self.mixed: set[Var | Buffer] = set()  # what may hold other threads' values too
        self.started: set[Buffer] = set()  # the variables that hold one value, not 0, in all threads

    def block(self, block: Block, conditions: _Conditions, shares: _Shares, threads: int) -> None:
        for stmt in block:
            inner = (*conditions, *expressions(stmt))
            if isinstance(stmt, Parallel):
                self._loop(stmt, shares, threads)
            elif isinstance(stmt, If):
                self._branch(stmt, inner, shares, threads)
            elif child_blocks(stmt):
                count, before = len(stmt.members) if isinstance(stmt, ThreadGroup) else threads, dict(shares)
                self.block(child_blocks(stmt)[0], inner, shares, count)
                if shares != before and _may_repeat(stmt):
                    self.block(child_blocks(stmt)[0], inner, shares, count)
            elif isinstance(stmt, Atomic) or (isinstance(stmt, Store) and stmt.buffer.scope != "local"):
                self._check(stmt, conditions, shares)
            else:
                self._assign(stmt, shares)

    def _branch(self, branch: If, conditions: _Conditions, shares: _Shares, threads: int) -> None:
        before, other = dict(shares), dict(shares)
        self.block(branch.body, conditions, shares, threads)
        self.block(branch.orelse, conditions, other, threads)
        # What only some threads, or one element of an array, are given anew may be all that is used.
        cleared = before.keys() - (shares.keys() & other.keys())
        shares |= other | shares
        for key in cleared:
            if self.uniformity.differs(branch.condition) or (isinstance(key, Buffer) and key.size > 1):
                shares.pop(key, None)

    def _loop(self, loop: Parallel, shares: _Shares, threads: int) -> None:
        _Iteration(_by_element(loop), {}).carried()  # for its refusals: an array may leak through one element
        carried = _Iteration(loop, {key: s.name for key, s in shares.items() if not s.is_exchanged}).carried()
        is_small = threads <= WARP or (iteration_count(loop) or math.inf) <= WARP
        for buffer in (buffer for buffer in effects(loop.body).writes if buffer.scope == "local"):
            stores = (stmt for stmt in find_all(loop.body, Store) if stmt.buffer is buffer)
            folds = {fold.op.removesuffix("_nan") if fold else None for fold in map(as_fold, stores)}
            fold = folds.pop() if len(folds) == 1 else None
            is_gathered = buffer in carried or (buffer in shares and shares[buffer].is_gathered)
            has_start = fold == "add" and buffer in self.started and threads > 1
            shares[buffer] = _Share(buffer.name, is_gathered, fold if threads > 1 else None, has_start, False, is_small)

    def _assign(self, stmt: Stmt, shares: _Shares) -> None:
        found = _shares_among(expressions(stmt)[-1:] if isinstance(stmt, Let | Store) else expressions(stmt), shares)
        if isinstance(stmt, Store):
            is_common = not stmt.indices and isinstance(stmt.value, Const) and stmt.value.value != 0
            (self.started.add if is_common else self.started.discard)(stmt.buffer)
        target: Var | Buffer
        match stmt:
            case Shuffle():
                target, found = stmt.result, [replace(s, is_exchanged=True) for s in found if not s.fits_one_warp]
                self.mixed.add(target)
            case ExternalCall() if stmt.result:
                target, found = stmt.result, []
                self.mixed.add(target)
            case Let() | Store() | Allocate():
                target = stmt.var if isinstance(stmt, Let) else stmt.buffer
                sources = set(inputs(*expressions(stmt)))
                if not self.mixed.isdisjoint(sources):
                    found = [share for share in found if share.is_exchanged]
                    self.mixed |= {target} if isinstance(stmt, Let) else set()
                elif not isinstance(stmt, Allocate) and not isinstance(uncast(stmt.value), Var | Load):
                    found = [replace(share, fold=None, has_start=False) for share in found]
            case _:
                return
        shares.pop(target, None)
        shares |= {target: found[0]} if found else {}

    def _check(self, stmt: Store | Atomic, conditions: _Conditions, shares: _Shares) -> None:
        thread = self.uniformity.thread
        by_index = [test for test in conditions if not loads(test) and variables(test) == {thread}]
        by_value = [test for test in conditions if self.uniformity.differs(test) and test not in by_index]
        is_alone = any(isinstance(t, Binary) and t.op == "==" and thread in t.operands for t in by_index)
        values = _shares_among([stmt.value], shares)
        if not self.mixed.isdisjoint(inputs(stmt.value)):
            values = [share for share in values if share.is_exchanged]
        wrong = [s for s in _shares_among(by_value, shares) if is_alone and not s.is_exchanged]
        if isinstance(stmt, Atomic):
            wrong += [share for share in values if share.is_gathered and is_alone]  # the other shares are dropped
            if isinstance(uncast(stmt.value), Var | Load) and not self.uniformity.differs(*stmt.indices):
                wrong += [s for s in values if s.fold and not s.is_exchanged and (s.fold != stmt.op or s.has_start)]
        elif not self.uniformity.differs(*stmt.indices):
            # A branch on the threads' own values, as in `if best == top`, may pick the one that is right.
            wrong += [s for s in values if not by_value or (s.is_gathered and not s.is_exchanged)]
        elif not by_value and all(s in shares or s not in self.uniformity.varying for s in inputs(*stmt.indices)):
            wrong += [share for share in _shares_among(stmt.indices, shares) if share.fold == "add"]
        if wrong:
            raise _partial_result(wrong[0].name, stmt)


def _may_repeat(stmt: Stmt) -> bool:
    return isinstance(stmt, While) or (isinstance(stmt, For) and known_int(stmt.stop - stmt.start) != stmt.step)


def _shares_among(exprs: Iterable[Expr], shares: _Shares) -> list[_Share]:
    found = (shares[source] for source in inputs(*exprs) if source in shares)
    return sorted(found, key=lambda share: (not share.is_gathered, share.name))


def _by_element(loop: Parallel) -> Parallel:
    """With a variable for each element of the local arrays that the loop subscripts with constants alone."""
    statements = list(walk(loop.body))
    accesses: list[Load | Store] = [load for stmt in statements for load in loads_of(stmt)]
    accesses += [stmt for stmt in statements if isinstance(stmt, Store)]
    whole = {access.buffer for access in accesses if None in map(known_int, access.indices)}
    whole |= {stmt.buffer for stmt in statements if isinstance(stmt, Allocate)}
    whole |= {buffer for stmt in statements if not isinstance(stmt, Store) for buffer in own_effects(stmt).writes}
    elements = {
        (buffer, access.indices): tile_buffer(buffer.name, (), buffer.dtype, "local")
        for access in accesses
        if (buffer := access.buffer).scope == "local" and buffer.size > 1 and buffer not in whole
    }

    def read(node: Expr) -> Expr:
        element = elements.get((node.buffer, node.indices)) if isinstance(node, Load) else None
        return Load(element, ()) if element else node

    def rule(stmt: Stmt) -> Stmt:
        stmt = rewrite_statement(stmt, read)
        if isinstance(stmt, Store) and (element := elements.get((stmt.buffer, stmt.indices))):
            return replace(stmt, buffer=element, indices=())
        return stmt

    return replace(loop, body=transform(loop.body, rule) if elements else ())


def _partial_result(name: str, stmt: Stmt) -> TileError:
    return ProgramError(
        f"Each thread has its own `{name}`, which saw only some iterations of the T.Parallel loop.",
        stmt.location,
        "Set it at the start of each iteration, or use a fragment, a reduction or T.cumsum; "
        "or combine the threads' values with an atomic after the loop.",
    )


def _opposite(condition: Expr) -> Expr:
    """As a user would write it."""
    if isinstance(condition, Binary) and condition.op in _OPPOSITES:
        sides = condition.operands if condition.op in ("==", "!=") else condition.operands[::-1]
        return binary(_OPPOSITES[condition.op], *sides)
    return negate(condition)


class _Iteration:
    """Follows one iteration. `stale` is what earlier loops have left in each thread."""

    def __init__(self, loop: Parallel, stale: _Names) -> None:
        own = allocated(loop.body)
        self.loop, self.inner = loop, inner_variables([loop])
        self.written = {buffer for buffer in effects(loop.body).writes - own if buffer.scope == "local"}
        self.stale = stale | {buffer: buffer.name for buffer in self.written}
        self.set_under: dict[Var | Buffer, list[set[Expr]]] = defaultdict(list)  # the guards of each clean assignment
        self.inherited: set[Var | Buffer] = set()
        self.first_iterations = {binary("==", stmt.var, stmt.start) for stmt in find_all(loop.body, For)}

    def carried(self) -> set[Buffer]:
        """The locals that an iteration may read before it writes them."""
        if self.stale:
            self._visit(self.loop.body, set(), None)
        return self.written & self.inherited

    def _leak(self, exprs: list[Expr], guards: set[Expr]) -> str | None:
        sources = {source for source in inputs(*exprs) if source in self.stale}
        leaking = {source for source in sources if not any(under <= guards for under in self.set_under[source])}
        self.inherited |= leaking
        return min((self.stale[source] for source in leaking), default=None)

    def _visit(self, block: Block, guards: set[Expr], steered: str | None) -> None:
        """`steered` names a leaking variable that decides whether the block runs."""
        for stmt in block:
            leak = self._leak(expressions(stmt), guards) or steered
            if isinstance(stmt, Store | Atomic) and stmt.buffer.scope != "local":
                if leak:
                    raise _partial_result(leak, stmt)
            elif isinstance(stmt, If):
                self._branch(stmt, guards, leak)
            elif child_blocks(stmt):
                self._visit(child_blocks(stmt)[0], guards | self._entry(stmt), leak)
            else:
                for target in {stmt.var} if isinstance(stmt, Let) else own_effects(stmt).writes:
                    self._assign(target, guards, leak)

    def _assign(self, target: Var | Buffer, guards: set[Expr], leak: str | None) -> None:
        if isinstance(target, Buffer):  # a test of it no longer means what it did
            for known in self.set_under.values():
                known[:] = [under for under in known if target not in inputs(*under - guards)]
        if leak:
            self.stale.setdefault(target, leak)
            self.set_under[target].clear()
        else:
            # An array is filled by one loop and read by another, so its guards say little.
            self.set_under[target].append(set() if isinstance(target, Buffer) and target.size > 1 else guards)

    def _branch(self, branch: If, guards: set[Expr], leak: str | None) -> None:
        is_first_iteration = branch.condition in self.first_iterations
        arms = (set(conjuncts(branch.condition)), {_opposite(branch.condition)})
        for body, more in zip((branch.body, branch.orelse), arms, strict=True):
            self._visit(body, guards if is_first_iteration else guards | more, leak)
        if self._is_shared(
            branch.condition
        ):  # all iterations assign here or none does, which is enough if nothing else assigns
            alike = set(walk(s for s in find_all(self.loop.body, If) if s.condition == branch.condition))
            elsewhere = {buffer for s in walk(self.loop.body) if s not in alike for buffer in own_effects(s).writes}
            for target, known in self.set_under.items():
                if target not in elsewhere and any(under <= guards | more for under in known for more in arms):
                    known.append(guards)
        for known in self.set_under.values():
            if all(any(under <= guards | more for under in known) for more in arms):
                known.append(guards)

    def _entry(self, loop: Stmt) -> set[Expr]:
        """Stands for the loop's having an iteration."""
        if isinstance(loop, For) and (self._is_shared(loop.start, loop.stop) or known_int(loop.stop - loop.start)):
            return set()
        return set(expressions(loop))

    def _is_shared(self, *exprs: Expr) -> bool:
        return not any(source in self.inner or source in self.stale for source in inputs(*exprs))
