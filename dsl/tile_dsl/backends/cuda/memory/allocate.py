"""Lifetimes, and the placing of shared buffers: those that are never alive together share memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from tile_dsl.analysis.effects import own_effects
from tile_dsl.backends.cuda.context import Context, Decisions
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.backends.cuda.lower.producer import pipelines_of
from tile_dsl.backends.cuda.nodes import Acquire, CopyByThread, StagedStore
from tile_dsl.ir.explicit import AllocateBarriers, ThreadGroup
from tile_dsl.ir.expr import Buffer
from tile_dsl.ir.stmt import Allocate, Block, For, Parallel, Stmt, While
from tile_dsl.ir.visit import child_blocks, contains, find_all


@dataclass
class Lifetime:
    """The first and last statement, counted in source order, at which a buffer holds something that matters."""

    first: float
    last: float

    def meets(self, other: Lifetime) -> bool:
        return self.first <= other.last and other.first <= self.last


def _used_by(stmt: Stmt) -> list[Buffer]:
    if isinstance(stmt, StagedStore):
        return [stmt.memory]
    if isinstance(stmt, Acquire):  # in the order of their loads
        return list(stmt.pipeline.buffers)
    return sorted(own_effects(stmt).touched, key=lambda buffer: buffer.name)


def lifetimes(body: Block) -> dict[Buffer, Lifetime]:
    result: dict[Buffer, Lifetime] = {}
    declared: dict[Buffer, int] = {}
    around: dict[Buffer, list[tuple[Lifetime, ...]]] = {}  # the loops around its first use, and around its last
    position = 0

    def visit(block: Block, outer: tuple[Lifetime, ...]) -> None:
        nonlocal position
        for stmt in block:
            position += 1
            span = Lifetime(position, position)
            loops = (*outer, span) if isinstance(stmt, For | While | Parallel) else outer
            if isinstance(stmt, Allocate):
                declared.setdefault(stmt.buffer, position)
            for buffer in _used_by(stmt):
                result.setdefault(buffer, Lifetime(position, position)).last = position
                around.setdefault(buffer, [loops])[1:] = [loops]
            if isinstance(stmt, Acquire):  # the producer fills it ahead of time
                for buffer in stmt.pipeline.buffers:
                    result[buffer].first = 0
            for child in child_blocks(stmt):
                visit(child, loops)
            span.last = position

    visit(body, ())
    for buffer, life in result.items():
        for loop in (loop for loops in around[buffer] for loop in reversed(loops)):
            made_each_iteration = loop.first < declared.get(buffer, 0) < life.first and life.last <= loop.last
            if life.meets(loop) and not made_each_iteration:
                life.first, life.last = min(life.first, loop.first), max(life.last, loop.last)
    return result


def shared_bytes(context: Context, buffer: Buffer) -> int:
    copies = context.stages.get(buffer)
    return SharedLayout.of(buffer).bytes * (copies.stages if copies else 1)


def allocate_shared(context: Context, body: Block) -> tuple[Block, Decisions]:
    """Decides the offsets, and the bytes needed."""
    lives = {buffer: life for buffer, life in lifetimes(body).items() if buffer.scope == "shared"}
    staged = find_all(body, StagedStore)
    for store in staged:  # TMA may read it until the block ends
        lives[store.memory].last = math.inf
    if context.is_ordered_by_hand or contains(body, ThreadGroup, CopyByThread):
        lives = dict.fromkeys(lives, Lifetime(0, math.inf))  # source order then says nothing of time
    spans: dict[Buffer, tuple[int, int]] = {}
    order = sorted(lives, key=lambda b: (-SharedLayout.of(b).alignment, -shared_bytes(context, b), lives[b].first))
    firsts, lasts = (np.array([getattr(lives[buffer], end) for buffer in order]) for end in ("first", "last"))
    for placed, buffer in enumerate(order):
        meeting = np.flatnonzero((firsts[:placed] <= lasts[placed]) & (firsts[placed] <= lasts[:placed]))
        size, alignment, offset = shared_bytes(context, buffer), SharedLayout.of(buffer).alignment, 0
        for start, end in sorted(spans[order[other]] for other in meeting):
            if offset + size > start:
                offset = max(offset, -(-end // alignment) * alignment)
        spans[buffer] = offset, offset + size
    end = max((span[1] for span in spans.values()), default=0)
    offsets = {buffer: start for buffer, (start, _) in spans.items()}
    offsets |= {store.staging: offsets[store.memory] for store in staged}
    of_pipelines = [barriers for pipeline in pipelines_of(context) for barriers in (pipeline.full, pipeline.empty)]
    of_pipelines += [context.multicast.ready] if context.multicast else []
    for barriers in (*of_pipelines, *(stmt.buffer for stmt in body if isinstance(stmt, AllocateBarriers))):
        offsets[barriers] = end
        end += barriers.size * barriers.dtype.bytes
    return body, Decisions(offsets=offsets, shared_bytes=end)


def live_registers(context: Context, body: Block) -> int:
    """The most 32-bit registers that fragments, and the program's own local arrays, take at once."""
    arrays = context.local_arrays
    lives = {buffer: life for buffer, life in lifetimes(body).items() if buffer.scope == "fragment" or buffer in arrays}

    def words(buffer: Buffer) -> int:
        count = buffer.size if buffer in arrays else context.layouts[buffer].register_count
        return -(-count * buffer.dtype.bytes // 4)

    births = [(life.first, False, words(buffer)) for buffer, life in lives.items()]
    deaths = [(life.last, True, -words(buffer)) for buffer, life in lives.items()]
    return max(accumulate(change for *_, change in sorted(births + deaths)), default=0)
