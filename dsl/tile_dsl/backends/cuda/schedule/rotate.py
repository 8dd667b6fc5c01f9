"""Rotates a pipelined loop so that a matmul runs under the next iteration's arithmetic.

Take a body of three parts: matmuls (the head), arithmetic on their results (the middle), and matmuls that the
arithmetic feeds (the tail). As written, the tensor cores idle through the middle. If head and tail share nothing, the
tail can wait for the next iteration's head:

    head(0); middle(0)
    for each later iteration j:  head(j); tail(j - 1); middle(j)
    tail(last)

Matmuls end in order, so the middle starts when the head is done, and waits for the tail only where it must. The
statements that must are moved to its end.
"""

from __future__ import annotations

from dataclasses import dataclass

from tile_dsl.analysis.effects import effects
from tile_dsl.backends.cuda.context import Context, Decisions
from tile_dsl.backends.cuda.nodes import Acquire, Release, Wgmma
from tile_dsl.backends.cuda.schedule.occupancy import most_fragment_registers
from tile_dsl.ir.explicit import AwaitCopies, AwaitMatmuls, CommitCopies, ExternalCall, Signal, ThreadGroup
from tile_dsl.ir.expr import Buffer, Expr, Var, binary
from tile_dsl.ir.stmt import Allocate, Assert, Atomic, Barrier, Block, For, Let, Print, Stmt
from tile_dsl.ir.visit import contains, leaves_loop, loads, used_variables, walk
from tile_dsl.transforms.rename import renamed

_ORDERED = (Barrier, Print, Assert, Signal, ThreadGroup, AwaitMatmuls, AwaitCopies, CommitCopies, ExternalCall)


@dataclass(frozen=True, eq=False)
class Rotated(For):
    """The steady part of a rotated loop."""


@dataclass(frozen=True)
class _Footprint:
    """What some statements use and change, variables included."""

    uses: frozenset[Buffer | Var]
    changes: frozenset[Buffer | Var]

    @staticmethod
    def of(block: Block) -> _Footprint:
        effect = effects(block)
        changes: set[Buffer | Var] = set(effect.changed)
        for stmt in walk(block):
            if isinstance(stmt, Let):
                changes.add(stmt.var)
            elif isinstance(stmt, Atomic) and stmt.previous:
                changes.add(stmt.previous)
        return _Footprint(effect.touched | used_variables(block) | changes, frozenset(changes))

    def meets(self, other: _Footprint) -> bool:
        return bool(self.changes & other.uses or self.uses & other.changes)


def rotate_loops(context: Context, body: Block) -> tuple[Block, Decisions]:
    decided = Decisions()

    def rule(stmt: Stmt) -> Stmt | Block:
        rotates = isinstance(stmt, For) and stmt.stages and stmt.step == 1 and not leaves_loop(stmt.body)
        return (_rotate(context, stmt, decided) if isinstance(stmt, For) and rotates else None) or stmt

    return context.transform(body, rule), decided


def _rotate(context: Context, loop: For, decided: Decisions) -> Block | None:
    changed = effects(loop.body).changed
    declarations = tuple(stmt for stmt in loop.body if isinstance(stmt, Allocate))
    # Scalars that depend on the iteration alone can be worked out again for the late tail.
    scalars: list[Stmt] = []
    others: list[Stmt] = []
    for stmt in loop.body:
        fixed = isinstance(stmt, Let) and all(
            load.buffer not in changed and load.buffer.scope == "global" for load in loads(stmt.value)
        )
        if fixed and not _Footprint.of((stmt,)).meets(
            _Footprint.of(tuple(s for s in others if isinstance(s, Let | Atomic)))
        ):
            scalars.append(stmt)
        elif not isinstance(stmt, Allocate):
            others.append(stmt)
    parts = _parts(tuple(others))
    if parts is None or contains(loop.body, *_ORDERED):
        return None
    head, middle, tail = parts
    first, between, last = map(_Footprint.of, parts)
    if first.meets(last) or not first.meets(between) or not between.changes & last.uses:
        return None
    if any(isinstance(thing, Var) for thing in between.changes & last.uses):
        return None
    fragments = {buffer for buffer in effects(head + tail).touched if buffer.scope == "fragment"}
    words = sum(context.layouts[buffer].register_count * buffer.dtype.bytes // 4 for buffer in fragments)
    if words > most_fragment_registers(context.threads):
        decided.remark("Matmuls here do not overlap the arithmetic: that would take too many registers.", loop.location)
        return None
    middle = _waiting_last(middle, last)
    if _Footprint.of(middle[:1]).meets(last):
        return None

    def at(iteration: Expr, *blocks: Block) -> list[Block]:
        """Copies of the blocks for one iteration, the first led by the scalars that any of them needs."""
        needed = list(sum(blocks, ()))
        for let in reversed(scalars):
            if isinstance(let, Let) and let.var in used_variables(needed):
                needed.insert(0, let)
        copy = renamed(tuple(needed), context.ranges, {loop.var: iteration})
        result: list[Block] = []
        for block in reversed(blocks[1:]):
            copy, result = copy[: -len(block)], [copy[-len(block) :], *result]
        return [copy, *result]

    iteration = context.ranges.bind(Var(loop.var.name, loop.var.dtype), loop.start + 1, loop.stop - 1)
    (issue, compute), (late,) = at(iteration, head, middle), at(iteration - 1, tail)
    steady = Rotated(
        iteration, loop.start + 1, loop.stop, issue + late + compute, stages=loop.stages, location=loop.location
    )
    whole = (*at(loop.start, head + middle)[0], steady, *at(loop.stop - 1, tail)[0])
    return declarations + context.when(binary("<", loop.start, loop.stop), whole)


def _parts(body: Block) -> tuple[Block, Block, Block] | None:
    """Head, middle and tail. Statements that only prepare a matmul's shared operands go with the matmul."""
    matmuls = [position for position, stmt in enumerate(body) if isinstance(stmt, Wgmma)]
    if len(matmuls) < 2 or len(matmuls) != sum(isinstance(stmt, Wgmma) for stmt in walk(body)):
        return None

    def prepares(stmt: Stmt) -> bool:
        on_chip = {buffer.scope for buffer in effects([stmt]).touched}
        return isinstance(stmt, Wgmma | Acquire | Release) or on_chip == {"shared"}

    start = matmuls[0] + 1
    while start < len(body) and prepares(body[start]):
        start += 1
    while not isinstance(body[start - 1], Wgmma | Release):
        start -= 1
    end = len(body)
    while end > start and prepares(body[end - 1]):
        end -= 1
    while end < len(body) and isinstance(body[end], Release):
        end += 1
    if start == end or end > matmuls[-1] or any(start <= position < end for position in matmuls):
        return None
    return body[:start], body[start:end], body[end:]


def _waiting_last(middle: Block, tail: _Footprint) -> Block:
    """Moves what has to wait for the tail, and what depends on that, after all the rest."""
    early: list[Stmt] = []
    late: list[Stmt] = []
    for stmt in middle:
        own = _Footprint.of((stmt,))
        (late if own.meets(tail) or own.meets(_Footprint.of(tuple(late))) else early).append(stmt)
    return (*early, *late)
