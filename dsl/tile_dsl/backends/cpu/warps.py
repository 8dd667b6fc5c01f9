"""Emits shuffles and the matmuls of a warp as stores and loads, between barriers."""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.analysis.thread_groups import has_signals
from tile_dsl.analysis.uniformity import Uniformity
from tile_dsl.ir.dtypes import int32, uint64
from tile_dsl.ir.explicit import AllocateBarriers, Arrive, Await, Shuffle, WarpMatmul, WarpOperation
from tile_dsl.ir.expr import Buffer, Expr, Load, Var, as_expr, binary, cast, tile_buffer
from tile_dsl.ir.stmt import Allocate, Barrier, Block, For, Launch, Stmt, Store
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
    operands = {
        region.buffer: tile_buffer("operands", [len(counts), WARP, region.buffer.size], region.buffer.dtype, "shared")
        for stmt in find_all(launch.body, WarpMatmul)
        for region in stmt.arguments[1:]
    }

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
        if isinstance(stmt, WarpMatmul):
            return _matmul(stmt, operands, thread, meeting)
        if not isinstance(stmt, Shuffle):
            return meeting
        value, lane = stmt.arguments
        sent = lanes[value.dtype]
        received = Store(stmt.result, (), Load(sent, (thread // WARP * WARP + lane,), stmt.location))
        return Store(sent, (thread,), value), *meeting, received, *map(replace, meeting)

    body = (*map(Allocate, (*lanes.values(), *operands.values())), *expand(launch.body, is_uneven=False))
    if any(isinstance(stmt, Arrive) and stmt.barriers is barriers for stmt in walk(body)):
        # Only the lowest bit counts. The thread's index above it gives each thread a variable of its own.
        body = (AllocateBarriers(barriers, counts), Allocate(parity), Store(parity, (), thread * as_expr(2)), *body)
    return replace(launch, body=body)


def _matmul(stmt: WarpMatmul, operands: dict[Buffer, Buffer], thread: Var, meeting: Block) -> Block:
    result, a, b = (region.buffer for region in stmt.arguments)
    warp, lane, per_word = thread // WARP, thread % WARP, b.size // 2
    sent = (
        Store(operands[own], (warp, lane, as_expr(place)), Load(own, (as_expr(place),)))
        for own in (a, b)
        for place in range(own.size)
    )
    k = Var("k")
    holder, half, within = k // per_word % 4, k // (4 * per_word), k % per_word
    sums = []
    for place in range(result.size):
        left = Load(operands[a], (warp, lane // 4 * 4 + holder, (half * 2 + place // 2) * per_word + within))
        right = Load(operands[b], (warp, (lane % 4 * 2 + place % 2) * 4 + holder, half * per_word + within))
        at = (as_expr(place),)
        sums.append(Store(result, at, Load(result, at) + cast(left, result.dtype) * cast(right, result.dtype)))
    return *sent, *meeting, For(k, as_expr(0), as_expr(8 * per_word), tuple(sums)), *map(replace, meeting)
