"""Refuses variables that pass a value from one iteration of a parallel loop to another.

A variable belongs to a thread, and which iterations a thread runs is the compiler's choice. So what a thread gathers
over its share of a loop is fit only for an atomic, a shuffle or a slot of the thread's own, after the loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tile_dsl.ir.errors import TileError
from tile_dsl.ir.explicit import ExternalCall
from tile_dsl.ir.expr import Binary, Buffer, Expr, Load, Var, binary, conjuncts, known_int, negate, tile_buffer
from tile_dsl.ir.stmt import Allocate, Atomic, Block, For, If, Launch, Let, Parallel, Stmt, Store
from tile_dsl.ir.visit import (
    child_blocks,
    expressions,
    inner_variables,
    loads,
    map_expressions,
    rewrite,
    transform,
    variables,
    walk,
)
from tile_dsl.passes.effects import effects, own_effects
from tile_dsl.passes.uniformity import Uniformity, inputs

_OPPOSITES = {"<": "<=", "<=": "<", "==": "!=", "!=": "=="}

_Conditions = tuple[Expr, ...]
_Names = dict[Var | Buffer, str]  # for each value, the variable that it came from


def check_variables_in_loops(launch: Launch, uniformity: Uniformity) -> None:
    partial: _Names = {}
    left_over: _Names = {}  # as each thread's last iteration left them
    exchanged: set[Var | Buffer] = set()  # what may hold other threads' values too
    for stmt, conditions in _outside_loops(launch.body):
        if isinstance(stmt, Parallel):
            _Iteration(_by_element(stmt), {}).carried()  # for its refusals: an array may leak through one element
            carried = _Iteration(stmt, left_over | partial).carried()
            partial |= {buffer: buffer.name for buffer in carried}
            left_over |= {buffer: buffer.name for buffer in effects(stmt.body).writes if buffer.scope == "local"}
        elif isinstance(stmt, ExternalCall) and stmt.result:
            exchanged.add(stmt.result)
        elif isinstance(stmt, Atomic) and (name := _name_among(set(inputs(stmt.value)), partial)):
            tests: list[Expr] = [t for t in conditions if isinstance(t, Binary) and t.op == "==" and not loads(t)]
            if exchanged.isdisjoint(inputs(stmt.value)) and any(uniformity.thread in test.operands for test in tests):
                raise _partial_result(name, stmt)  # the other threads' shares are dropped
        elif isinstance(stmt, Let | Store) and left_over:
            sources = set(inputs(stmt.value))
            is_exchanged = not exchanged.isdisjoint(sources)
            if isinstance(stmt, Let) or stmt.buffer.scope == "local":
                target = stmt.var if isinstance(stmt, Let) else stmt.buffer
                exchanged |= {target} if is_exchanged and isinstance(stmt, Let) else set()
                for names in (partial, left_over):
                    name = None if is_exchanged else _name_among(sources, names)
                    names.pop(target, None)
                    names |= {target: name} if name else {}
            elif not is_exchanged and not uniformity.differs(*stmt.indices):
                # A branch on the threads' own values, as in `if best == top`, may pick the one that is right.
                tests = [condition for condition in conditions if uniformity.differs(condition)]
                is_blind = all(not loads(test) and variables(test) == {uniformity.thread} for test in tests)
                if name := _name_among(sources, left_over | partial if is_blind else partial):
                    raise _partial_result(name, stmt)


def _by_element(loop: Parallel) -> Parallel:
    """With a variable for each element of the local arrays that the loop subscripts with constants alone."""
    statements = list(walk(loop.body))
    accesses: list[Load | Store] = [load for stmt in statements for load in loads(*expressions(stmt))]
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
        stmt = map_expressions(stmt, lambda expr: rewrite(expr, read))
        if isinstance(stmt, Store) and (element := elements.get((stmt.buffer, stmt.indices))):
            return replace(stmt, buffer=element, indices=())
        return stmt

    return replace(loop, body=transform(loop.body, rule) if elements else ())


def _name_among(sources: set[Var | Buffer], names: _Names) -> str | None:
    return min((names[source] for source in sources if source in names), default=None)


def _outside_loops(block: Block, conditions: _Conditions = ()) -> Iterator[tuple[Stmt, _Conditions]]:
    """Each statement that is not inside a parallel loop, with the tests and bounds that lead to it."""
    for stmt in block:
        yield stmt, conditions
        for child in () if isinstance(stmt, Parallel) else child_blocks(stmt):
            yield from _outside_loops(child, (*conditions, *expressions(stmt)))


def _partial_result(name: str, stmt: Stmt) -> TileError:
    return TileError(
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
        own = {stmt.buffer for stmt in walk(loop.body) if isinstance(stmt, Allocate)}
        self.loop, self.inner = loop, inner_variables([loop])
        self.written = {buffer for buffer in effects(loop.body).writes - own if buffer.scope == "local"}
        self.stale = stale | {buffer: buffer.name for buffer in self.written}
        self.set_under: dict[Var | Buffer, list[set[Expr]]] = defaultdict(list)  # the guards of each clean assignment
        self.inherited: set[Var | Buffer] = set()
        self.first_turns = {binary("==", stmt.var, stmt.start) for stmt in walk(loop.body) if isinstance(stmt, For)}

    def carried(self) -> set[Buffer]:
        """The locals that an iteration may read before it writes them."""
        if self.stale:
            self._visit(self.loop.body, set(), None)
        return self.written & self.inherited

    def _leak(self, exprs: list[Expr], guards: set[Expr]) -> str | None:
        sources = {source for source in inputs(*exprs) if source in self.stale}
        leaking = {source for source in sources if not any(under <= guards for under in self.set_under[source])}
        self.inherited |= leaking
        return _name_among(leaking, self.stale)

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
        if leak:
            self.stale.setdefault(target, leak)
            self.set_under[target].clear()
        else:
            # An array is filled by one loop and read by another, so its guards say little.
            self.set_under[target].append(set() if isinstance(target, Buffer) and target.size > 1 else guards)

    def _branch(self, branch: If, guards: set[Expr], leak: str | None) -> None:
        # Then all iterations assign, or none does.
        is_shared = self._is_shared(branch.condition) or branch.condition in self.first_turns
        arms = (set(conjuncts(branch.condition)), {_opposite(branch.condition)})
        for body, more in zip((branch.body, branch.orelse), arms, strict=True):
            self._visit(body, guards if is_shared else guards | more, leak)
        for known in self.set_under.values():
            if all(any(under <= guards | more for under in known) for more in arms):
                known.append(guards)

    def _entry(self, loop: Stmt) -> set[Expr]:
        """Stands for the loop's having a turn."""
        if isinstance(loop, For) and (self._is_shared(loop.start, loop.stop) or known_int(loop.stop - loop.start)):
            return set()
        return set(expressions(loop))

    def _is_shared(self, *exprs: Expr) -> bool:
        return not any(source in self.inner or source in self.stale for source in inputs(*exprs))
