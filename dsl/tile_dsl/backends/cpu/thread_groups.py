"""Serialises a launch whose thread groups, or threads, may wait for each other.

The block is cut at the edges of its thread groups. Each part is a coroutine that runs the whole program for its own
threads, with its own copy of what is the same in all of them. What happens once is done by a group's first coroutine.
"""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.backends.cpu.nodes import AddTotals, Coroutines, Gather, NamedBarrierAs, Yield
from tile_dsl.backends.cpu.threads import Serialiser
from tile_dsl.ir.explicit import Arrive, Await, NamedBarrier, ThreadGroup
from tile_dsl.ir.expr import Var, as_expr, binary, is_between
from tile_dsl.ir.stmt import TILE_STATEMENTS, Barrier, Block, For, If, Launch, Let, Print, Stmt, Store, While
from tile_dsl.ir.visit import child_blocks, contains, transform, walk


def serialise_coroutines(launch: Launch, is_ordered_by_hand: bool) -> Launch:
    serialiser = _CoroutineSerialiser(launch, is_ordered_by_hand)
    coroutines = Coroutines(serialiser.first, serialiser.end, serialiser.edges, serialiser.block(launch.body))
    return replace(launch, body=(coroutines,))


def _waits(stmt: Stmt) -> bool:
    return contains([stmt], Await, NamedBarrier)


class _CoroutineSerialiser(Serialiser):
    def __init__(self, launch: Launch, is_ordered_by_hand: bool) -> None:
        super().__init__(launch)
        self.first, self.end = Var("first"), Var("end")
        self.is_ordered_by_hand = is_ordered_by_hand
        self.changed = {buffer for buffer in effects(launch.body).changed if buffer.scope != "local"}
        statements = list(walk(launch.body))
        thread_groups = [stmt for stmt in statements if isinstance(stmt, ThreadGroup)]
        self.kept |= {thread_group.thread: launch.thread - thread_group.members.start for thread_group in thread_groups}
        ranges = [range(launch.threads), *(thread_group.members for thread_group in thread_groups)]
        edges = {edge for members in ranges for edge in (members.start, members.stop)}
        # Threads that wait on paths of their own may be waiting for their neighbours.
        is_uneven = any(
            _waits(stmt) and (self.uniformity.diverges(stmt) or (isinstance(stmt, Await) and self.differs(stmt)))
            for stmt in statements
        )
        self.edges = tuple(range(launch.threads + 1)) if is_uneven else tuple(sorted(edges))

    def statement(self, stmt: Stmt) -> Block:
        is_branch = isinstance(stmt, If | For | While) and not self.uniformity.diverges(stmt)
        in_memory = not self.changed.isdisjoint((own_effects(stmt) if is_branch else effects([stmt])).touched)
        match stmt:
            case ThreadGroup():
                return self._thread_group(stmt)
            case Barrier():
                return self._gather(stmt)
            case Arrive():
                return (self.for_each_thread(stmt),)
            case NamedBarrier():
                return (NamedBarrierAs(**vars(stmt), threads=self.end - self.first),)
            case While() if is_branch and in_memory:
                return self.statement(stmt.tested_inside(Yield()))
            case If() if is_branch and in_memory:
                test = Let(Var("test", stmt.condition.dtype), stmt.condition, location=stmt.location)
                return *self.statement(test), *self.statement(replace(stmt, condition=test.var))
        result = super().statement(stmt)
        is_together = isinstance(stmt, (*TILE_STATEMENTS, AddTotals))
        happens_once = isinstance(stmt, Print) or (isinstance(stmt, Store) and stmt.buffer.scope != "local")
        if is_together or (happens_once and not self.differs(stmt)):
            result = (If(binary("==", self.first, self.members.start), result),)
        if is_together or (in_memory and not is_branch and not _waits(stmt)):
            return *self._gather(stmt), *result, *self._gather(stmt)
        return result

    def _thread_group(self, thread_group: ThreadGroup) -> Block:
        around, self.members = self.members, thread_group.members
        body, self.members = self.block(thread_group.body), around
        inside = is_between(self.first, thread_group.members.start, thread_group.members.stop)
        return If(inside, body), *(() if self.is_ordered_by_hand else self._gather(thread_group))

    def _gather(self, stmt: Stmt) -> Block:
        has_several_coroutines = any(self.members.start < edge < self.members.stop for edge in self.edges)
        return (Gather(self.members, self.end - self.first, location=stmt.location),) if has_several_coroutines else ()

    def for_each_thread(self, *body: Stmt) -> Stmt:
        def alone(stmt: Stmt) -> Stmt:
            if isinstance(stmt, NamedBarrier):
                return NamedBarrierAs(**vars(stmt), threads=as_expr(1))
            is_waiting = isinstance(stmt, While) and not self.changed.isdisjoint(effects([stmt]).reads)
            return replace(stmt, body=(Yield(), *child_blocks(stmt)[0])) if is_waiting else stmt  # type: ignore[call-arg]

        return For(self.launch.thread, self.first, self.end, self.in_one_thread(transform(body, alone)))
