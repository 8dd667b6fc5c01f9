"""Gives a persistent loop a second consumer, so that one tile's epilogue runs under the next tile's mainloop.

The two take the iterations in turn. One token keeps their mainloops in order, and another their epilogues, so only an
epilogue and the next mainloop overlap. Those share nothing, and both epilogues can use the same shared memory.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.backends.cuda.context import Context, Decisions
from tile_dsl.backends.cuda.memory.allocate import live_registers
from tile_dsl.backends.cuda.mma.wgmma import defines
from tile_dsl.backends.cuda.nodes import (
    Acquire,
    Alternating,
    CpAsyncWait,
    LaidOut,
    PingPong,
    Release,
    StagedStore,
    Wait,
    Wgmma,
)
from tile_dsl.backends.cuda.schedule.occupancy import most_fragment_registers, plan_occupancy
from tile_dsl.ir.explicit import ExternalCall, ThreadGroup
from tile_dsl.ir.expr import Buffer
from tile_dsl.ir.stmt import Allocate, Block, For, If, Let, Reduce, Store
from tile_dsl.ir.visit import allocated, child_blocks, contains, leaves_loop, map_blocks, walk
from tile_dsl.targets.architectures import WARPGROUP

_LEAST_ACCUMULATORS = 64  # registers; the epilogue of a smaller tile is too short to hide
_IN_MAINLOOP = Let, Allocate, If, For, LaidOut, Store, Acquire, Release, Wgmma, Wait


def alternate_consumers(context: Context, body: Block) -> tuple[Block, Decisions]:
    work = [stmt for stmt in body if not isinstance(stmt, Let | Allocate)]
    if len(work) != 1 or type(loop := work[0]) is not For or not context.pipelines or not _has_room(context, body):
        return body, Decisions()
    multiplies = [contains([stmt], Acquire, Release, Wgmma, Wait) for stmt in loop.body]
    end = len(multiplies) - multiplies[::-1].index(True) if any(multiplies) else 0
    mainloop, epilogue = loop.body[:end], loop.body[end:]
    if (
        not (epilogue and _are_independent(context, mainloop, epilogue))
        or leaves_loop(loop.body)
        or _carries(loop.body)
    ):
        return body, Decisions()

    def token(action: Literal["start", "take", "give"], name: Literal["mainloop", "epilogue"]) -> PingPong:
        return PingPong(action, name, location=loop.location)

    first = multiplies.index(True)
    turn = (
        *mainloop[:first],
        token("take", "mainloop"),
        *_after_last_acquire(mainloop[first:], token("give", "mainloop")),
        token("take", "epilogue"),
        *epilogue,
        token("give", "epilogue"),
    )
    changed = token("start", "mainloop"), token("start", "epilogue"), Alternating(**vars(replace(loop, body=turn)))
    return tuple(new for stmt in body for new in (changed if stmt is loop else (stmt,))), Decisions(alternates=True)


def _has_room(context: Context, body: Block) -> bool:
    """A second resident block would do the same job."""
    registers, threads = live_registers(context, body), 2 * context.threads
    if context.threads != WARPGROUP or not _LEAST_ACCUMULATORS <= registers <= most_fragment_registers(threads):
        return False
    return plan_occupancy(context, registers, context.shared_bytes).blocks == 1


def _are_independent(context: Context, mainloop: Block, epilogue: Block) -> bool:
    """The mainloop must do little but multiply, since only one consumer at a time is in it."""
    statements, own = list(walk(mainloop)), effects(mainloop)
    loops = [stmt for stmt in statements if isinstance(stmt, For) and stmt.stages]
    inside = [stmt for loop in loops for stmt in walk(loop.body)]
    results = {stmt.c.buffer for stmt in inside if isinstance(stmt, Wgmma)}
    stored = {stmt.buffer for stmt in statements if isinstance(stmt, Store)}
    return (
        bool(results)
        and all(isinstance(stmt, _IN_MAINLOOP) and not isinstance(stmt, StagedStore) for stmt in statements)
        and not results & effects(stmt for stmt in inside if isinstance(stmt, LaidOut)).touched
        and all(buffer.scope in ("fragment", "local") for buffer in stored)
        and all(buffer in context.pipelines for buffer in own.touched if buffer.scope == "shared")
        and not any(buffer in context.changed for buffer in own.touched if buffer.scope == "global")
        and all(pipeline.refilled for pipeline in context.pipelines.values())
        and effects(epilogue).touched.isdisjoint(context.pipelines)
        and not contains(epilogue, ExternalCall, ThreadGroup, CpAsyncWait)
    )


def _carries(iteration: Block) -> bool:
    """Whether registers may pass a value from one iteration to the next."""

    def visit(block: Block, fresh: set[Buffer]) -> bool:
        for stmt in block:
            if isinstance(stmt, Allocate):
                fresh.add(stmt.buffer)
            elif isinstance(stmt, If | For):
                if _in_registers(own_effects(stmt).reads) - fresh or any(
                    visit(b, set(fresh)) for b in child_blocks(stmt)
                ):
                    return True
            else:
                effect = effects([stmt])
                fresh |= allocated([stmt])
                fresh |= {buffer for buffer in effect.writes if defines(stmt, buffer)}
                if isinstance(stmt, Reduce) and stmt.clear and stmt.destination.is_whole:
                    fresh.add(stmt.destination.buffer)
                if _in_registers(effect.touched) - fresh and not isinstance(stmt, Wait):
                    return True
        return False

    return visit(iteration, set())


def _in_registers(buffers: Iterable[Buffer]) -> set[Buffer]:
    return {buffer for buffer in buffers if buffer.scope in ("fragment", "local")}


def _after_last_acquire(block: Block, give: PingPong) -> Block:
    """The other consumer may start while this one's last matmul still runs."""
    last = max((n for n, stmt in enumerate(block) if contains([stmt], Acquire)), default=None)
    if last is None:
        return give, *block
    stmt = block[last]
    new = (map_blocks(stmt, lambda arm: _after_last_acquire(arm, give)),) if isinstance(stmt, If) else (stmt, give)
    return *block[:last], *new, *block[last + 1 :]
