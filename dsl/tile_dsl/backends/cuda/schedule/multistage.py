"""Finds the loads that a producer warp can issue ahead, and turns their tiles into multi-stage buffers.

A tile qualifies when every use of it follows, in the same block, a TMA-able copy that overwrites all of it, and the
producer can work out by itself where and whether each copy happens. The copy becomes an `Acquire` before the first
use and a `Release` after the last. No copy moves past another iteration's use, so the result is the serial loop's.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.backends.cuda.context import Context, Decisions
from tile_dsl.backends.cuda.memory import tma
from tile_dsl.backends.cuda.nodes import Acquire, Release, TmaPipeline
from tile_dsl.backends.cuda.schedule.gathers import as_box
from tile_dsl.ir.dtypes import int32, uint64
from tile_dsl.ir.errors import Location
from tile_dsl.ir.expr import Buffer, as_expr, const, known_int, negate, tile_buffer
from tile_dsl.ir.stmt import Block, Copy, For, If, Parallel, Stmt, Store, While
from tile_dsl.ir.visit import child_blocks, expressions, leaves_loop, loads_of, map_blocks, transform, walk
from tile_dsl.targets.architectures import MOST_THREADS, WARP
from tile_dsl.transforms.elementwise import index_variables, within_limits

_SMALL_FRACTION = 8


@dataclass(frozen=True)
class _Fill:
    """One copy into a tile, its position in its block, and the positions that first and last use what it loads."""

    copy: Copy
    block: Block
    position: int
    span: tuple[int, int]
    stages: int  # 0 outside a pipelined loop
    repeats: bool
    runs: float  # at most


def find_tma_pipelines(context: Context, body: Block) -> tuple[Block, Decisions]:
    if not any(isinstance(stmt, For) and stmt.stages for stmt in walk(body)):
        return body, Decisions()
    boxed = transform(body, lambda stmt: _boxed(context, stmt))
    unmasked = transform(boxed, lambda stmt: _unmask(context, stmt) if is_load(stmt) else stmt)
    finder = _Finder(context, unmasked)
    fills, decided = finder.fills(), Decisions(tma_obstacles=finder.obstacles())
    if not any(fill.stages for tile_fills in fills.values() for fill in tile_fills):
        return body, decided
    before: dict[Stmt, list[Stmt]] = defaultdict(list)
    after: dict[Stmt, list[Stmt]] = defaultdict(list)
    for tiles in _group(fills):
        pipeline = _make_pipeline(context, tiles, fills[tiles[0]])
        decided.stages.update(dict.fromkeys(tiles, pipeline))
        for group in zip(*(fills[tile] for tile in tiles), strict=True):
            location, (first, last) = group[0].copy.location, (group[0].block[position] for position in group[0].span)
            before[first].append(Acquire(pipeline, tuple(fill.copy.source for fill in group), location=location))
            if pipeline.refilled:
                after[last].append(Release(pipeline, location=location))
    replaced = {fill.copy for tile_fills in fills.values() for fill in tile_fills}

    def rebuild(block: Block) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            result += before[stmt] + ([] if stmt in replaced else [map_blocks(stmt, rebuild)]) + after[stmt]
        return tuple(result)

    return rebuild(unmasked), decided


def _group(fills: dict[Buffer, list[_Fill]]) -> list[list[Buffer]]:
    """Tiles share barriers if they are used together, or if a small one is used within a large one's time."""

    def joins(tile: Buffer, host: Buffer) -> bool:
        small = tile.size * tile.dtype.bytes * _SMALL_FRACTION <= host.size * host.dtype.bytes
        return len(fills[tile]) == len(fills[host]) and all(
            own.block is other.block
            and own.position < other.span[0] <= own.span[0]
            and own.span[1] <= other.span[1]
            and (small or own.span == other.span)
            for own, other in zip(fills[tile], fills[host], strict=False)
        )

    groups: list[list[Buffer]] = []
    for tile in sorted(fills, key=lambda tile: -tile.size * tile.dtype.bytes):
        group = next((group for group in groups if joins(tile, group[0])), None)
        if group is None:
            groups.append(group := [])
        group.append(tile)
    return groups


def is_load(stmt: Stmt) -> bool:
    return type(stmt) is Copy and (stmt.source.buffer.scope, stmt.destination.buffer.scope) == ("global", "shared")


def _boxed(context: Context, stmt: Stmt) -> Stmt:
    copy = as_box(stmt, context.ranges)
    return copy if copy and not tma.obstacle(context, copy.source, copy.destination.buffer, stores=False) else stmt


def _unmask(context: Context, copy: Stmt) -> Iterator[Stmt]:
    """TMA knows only the tensor's edge, so a tile that crosses a run-time end is loaded whole and then trimmed."""
    assert isinstance(copy, Copy)
    source, tile, location = copy.source, copy.destination, copy.location
    if not source.is_masked or not tile.is_whole or tma.obstacle(context, source, tile.buffer, stores=False):
        yield copy
        return
    yield replace(copy, source=replace(source, limits=()))
    offsets = index_variables(len(source.shape))
    zero = Store(tile.buffer, tile.element(offsets), const(0, tile.buffer.dtype), location=location)
    trim = If(negate(within_limits(source, source.element(offsets))), (zero,), location=location)
    corner = source.element(tuple(as_expr(extent - 1) for extent in source.shape))
    loop = Parallel(offsets, tuple(map(as_expr, source.shape)), (trim,), location=location)
    yield from context.when(negate(within_limits(source, corner)), [loop])


def _make_pipeline(context: Context, tiles: list[Buffer], fills: list[_Fill]) -> TmaPipeline:
    name = "_".join(tile.name for tile in tiles)
    asked, refilled = max(fill.stages for fill in fills), len(fills) > 1 or fills[0].repeats
    inner, outer = context.budget.inner_stages * (asked > 1), context.budget.outer_stages * refilled
    # A stage that is never filled could still cost a resident block.
    stages = int(min(asked + inner, max(sum(fill.runs for fill in fills), min(asked, 2)))) if asked else 1 + outer
    stage, phase, oldest = (tile_buffer(f"{name}_{part}", [], int32, "local") for part in ("stage", "phase", "oldest"))
    full, empty = (tile_buffer(f"{name}_{part}", [stages], uint64, "shared") for part in ("full", "empty"))
    return TmaPipeline(tuple(tiles), stages, stage, phase, oldest, full, empty, refilled)


def _iterations(stmt: Stmt) -> float:
    if isinstance(stmt, For) and (start := known_int(stmt.start)) is not None:
        stop, step = known_int(stmt.stop), known_int(as_expr(stmt.step))
        if stop is not None and step:
            return max(len(range(start, stop, step)), 1)
    return math.inf if isinstance(stmt, For | While) else 1


class _Finder:
    def __init__(self, context: Context, body: Block) -> None:
        self.context, self.body = context, body
        everything = effects(body)
        self.changed = everything.changed
        hidden = [b for b in everything.touched if b.scope != "local" and (b.scope != "global" or b in self.changed)]
        # What the producer cannot know spreads through a program just as what differs between threads does.
        self.unknown = context.uniformity(body, hidden)
        self.found: dict[Buffer, list[_Fill]] = defaultdict(list)
        self.pipelined: list[Copy] = []
        self.reasons: dict[Buffer, str] = {}

    def fills(self) -> dict[Buffer, list[_Fill]]:
        self._visit(self.body, frozenset(), stages=0, repeats=False, runs=1, known=True)
        return {tile: fills for tile, fills in self.found.items() if tile not in self.reasons}

    def obstacles(self) -> dict[Location | None, str]:
        tiles = ((copy.location, copy.destination.buffer) for copy in self.pipelined)
        return {
            where: f"the copy into {tile.name} is not pipelined: {self.reasons[tile]}"
            for where, tile in tiles
            if tile in self.reasons
        }

    def _obstacle(self, copy: Copy, known: bool) -> str | None:
        threads = self.context.threads
        if self.context.is_in_thread_group or self.context.is_ordered_by_hand:
            return "the program specialises its warps itself"
        if threads % WARP or threads + WARP > MOST_THREADS:
            return f"{threads} threads leave no whole warp for a producer"
        if not copy.destination.is_whole:
            return "it fills only part of the tile"
        if copy.source.buffer in self.changed:
            return f"this kernel also writes {copy.source.buffer.name}"
        if not known or self.unknown.differs(*expressions(copy)) or loads_of(copy):
            return "where or whether it copies depends on values that the kernel computes on chip"
        return tma.obstacle(self.context, copy.source, copy.destination.buffer, stores=False)

    def _visit(
        self, block: Block, held: frozenset[Buffer], stages: int, repeats: bool, runs: float, known: bool
    ) -> None:
        """`held` are the tiles that a copy in an enclosing block has filled."""
        touched, inside = [effects([stmt]).touched for stmt in block], held
        for position, stmt in enumerate(block):
            if isinstance(stmt, Copy) and is_load(stmt):
                tile = stmt.destination.buffer
                if stages:
                    self.pipelined.append(stmt)
                uses = self._uses(block, touched, position)
                reason = self._obstacle(stmt, known)
                if leaves_loop(block[uses[0] : uses[-1] + 1]):
                    reason = "the loop can be left while the tile is in use"
                if tile in held:
                    reason = "the tile is refilled under a condition or loop while an earlier copy is in use"
                if reason:
                    self.reasons.setdefault(tile, reason)
                self.found[tile].append(_Fill(stmt, block, position, (uses[0], uses[-1]), stages, repeats, runs))
                inside |= {tile}
            for buffer in own_effects(stmt).touched - inside:
                self.reasons.setdefault(buffer, "the tile is also used where this copy may not have run just before")
            for child in child_blocks(stmt):
                own_stages = stmt.stages if isinstance(stmt, For) else 0
                loops, inner = repeats or isinstance(stmt, For | While), runs * _iterations(stmt)
                is_known = known and not self.unknown.diverges(stmt)
                with self.context.inside(stmt):
                    self._visit(child, inside, own_stages or stages, loops, inner, is_known)

    def _uses(self, block: Block, touched: list[frozenset[Buffer]], position: int) -> list[int]:
        """The positions that use what the copy at `position` loads; the copy's own if there are none."""
        copy = block[position]
        assert isinstance(copy, Copy)
        tile, uses = copy.destination.buffer, []
        for later, stmt in enumerate(block[position + 1 :], position + 1):
            if isinstance(stmt, Copy) and is_load(stmt) and stmt.destination.buffer is tile:
                break
            if tile in touched[later]:
                uses.append(later)
        return uses or [position]
