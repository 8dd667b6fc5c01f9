"""Emits shuffles as stores and loads, between barriers."""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.analysis.thread_groups import has_signals
from tile_dsl.analysis.uniformity import Uniformity
from tile_dsl.ir.dtypes import int32, uint64
from tile_dsl.ir.explicit import AllocateBarriers, Arrive, Await, Shuffle, WarpOperation
from tile_dsl.ir.expr import Expr, Load, as_expr, binary, tile_buffer
from tile_dsl.ir.stmt import Allocate, Barrier, Block, Launch, Stmt, Store
from tile_dsl.ir.visit import contains, find_all, map_blocks, walk
from tile_dsl.targets.architectures import WARP


def expand_warp_operations(launch: Launch) -> Launch:
    """Where warps take different paths, each meets at an mbarrier of its own, which makes every thread a coroutine."""
    if not contains(launch.body, WarpOperation):
        return launch
    uniformity, thread, is_ordered_by_hand = Uniformity(launch), launch.thread, has_signals(launch.body)
    counts = tuple(min(WARP, launch.threads - first) for first in range(0, launch.threads, WARP))
    barriers, parity = tile_buffer("warps", [len(counts)], uint64, "shared"), tile_buffer("parity", [], int32, "local")
    dtypes = dict.fromkeys(stmt.arguments[0].dtype for stmt in find_all(launch.body, Shuffle))
    lanes = {dtype: tile_buffer("lanes", [len(counts) * WARP], dtype, "shared") for dtype in dtypes}

    def expand(block: Block, is_uneven: bool) -> Block:
        return tuple(new for stmt in block for new in statement(stmt, is_uneven))

    def statement(stmt: Stmt, is_uneven: bool) -> Block:
        if not isinstance(stmt, WarpOperation):
            parts = not is_uneven and uniformity.diverges(stmt) and contains([stmt], WarpOperation)
            around = (Barrier(location=stmt.location),) if parts and not is_ordered_by_hand else ()
            return *around, map_blocks(stmt, lambda child: expand(child, is_uneven or parts)), *around
        meeting: Block = (Barrier(location=stmt.location),)
        if is_uneven or is_ordered_by_hand:
            phase: Expr = Load(parity, ())
            meeting = (
                Arrive(barriers, thread // WARP, False, location=stmt.location),
                Await(barriers, thread // WARP, binary("&", phase, 1), location=stmt.location),
                Store(parity, (), binary("^", phase, 1)),
            )
        if not isinstance(stmt, Shuffle):
            return meeting
        value, lane = stmt.arguments
        sent = lanes[value.dtype]
        received = Store(stmt.result, (), Load(sent, (thread // WARP * WARP + lane,), stmt.location))
        return Store(sent, (thread,), value), *meeting, received, *map(replace, meeting)

    body = (*map(Allocate, lanes.values()), *expand(launch.body, is_uneven=False))
    if any(isinstance(stmt, Arrive) and stmt.barriers is barriers for stmt in walk(body)):
        # Only the lowest bit counts. The thread's index above it gives each thread a variable of its own.
        body = (AllocateBarriers(barriers, counts), Allocate(parity), Store(parity, (), thread * as_expr(2)), *body)
    return replace(launch, body=body)
