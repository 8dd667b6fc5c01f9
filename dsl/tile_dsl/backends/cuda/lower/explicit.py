"""Thread groups, barriers and asynchronous copies that the program writes by hand."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.analysis.thread_groups import by_thread_group
from tile_dsl.backends.cuda.context import Context, Decisions
from tile_dsl.backends.cuda.layout.shared import PATTERN_ROWS, SharedLayout
from tile_dsl.backends.cuda.memory import tma
from tile_dsl.backends.cuda.memory.addressing import element_address
from tile_dsl.backends.cuda.nodes import BulkStore, CopyByThread, Intrinsic, Wgmma, address, call, ordinary_reads, site
from tile_dsl.ir.explicit import (
    AllocateBarriers,
    Arrive,
    AsyncCopy,
    Await,
    AwaitCopies,
    AwaitMatmuls,
    NamedBarrier,
    Signal,
    ThreadCopy,
    ThreadGroup,
)
from tile_dsl.ir.expr import Buffer, Expr, all_of, as_expr, binary, bounds_checks, is_between, select, tile_buffer
from tile_dsl.ir.stmt import Block, Copy, If, Let, Parallel, Stmt
from tile_dsl.ir.visit import loads, map_blocks, transform
from tile_dsl.targets.architectures import WARP


def choose_async_copies(context: Context, body: Block) -> tuple[Block, Decisions]:
    """Those that the hardware cannot do as written become ordinary copies, which is always right."""
    uniformity, decided = context.uniformity(body), Decisions()

    def in_loops(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Parallel):
            return stmt
        return replace(stmt, body=transform(stmt.body, lambda s: s.body if isinstance(s, ThreadCopy) else s))

    def rule(stmt: Stmt) -> Stmt | Block:
        match stmt:
            case If(body=(AwaitMatmuls(pending=pending) as wait, *rest), orelse=()) if pending:
                return wait, replace(stmt, body=tuple(rest))  # under a branch it would be a wait for every matmul
        if isinstance(stmt, AsyncCopy) and (reason := _obstacle(context, stmt)):
            decided.remark(f"this copy is not asynchronous: {reason}", stmt.location)
            return Copy(stmt.source, stmt.destination, location=stmt.location)
        if not isinstance(stmt, ThreadCopy):
            return stmt
        if _is_aligned(context, stmt) and uniformity.differs(*stmt.destination.starts):
            return CopyByThread(stmt.source, stmt.destination, stmt.wanted, location=stmt.location)
        decided.remark("this copy is not asynchronous: it may not be aligned to its size", stmt.location)
        return stmt.body

    return transform(transform(body, in_loops), rule), decided


def _is_aligned(context: Context, copy: ThreadCopy) -> bool:
    count, tile = copy.source.extents[-1], copy.destination.buffer
    starts = copy.source.starts[-1], copy.destination.starts[-1], copy.source.buffer.shape[-1], tile.shape[-1]
    return context.has_aligned_rows(copy.source.buffer, count) and all(
        context.ranges.is_multiple(s, count) for s in starts
    )


def _part(copy: Copy) -> Buffer:
    """A tile of the shape that the copy fills."""
    return tile_buffer("part", copy.destination.extents, copy.destination.buffer.dtype, "shared")


def _obstacle(context: Context, copy: AsyncCopy) -> str | None:
    region, tile, part = copy.destination, copy.destination.buffer, _part(copy)
    if copy.source.is_masked or region.is_masked:
        return "it has a run-time end"
    if copy.source.buffer in effects(context.launch.body).changed:
        return f"this kernel also writes {copy.source.buffer.name}"
    layout, first = SharedLayout.of(tile), next(iter(region.axes), 0)
    is_solid = all(region.extents[axis] == tile.static_shape[axis] for axis in range(first + 1, len(tile.shape) - 1))
    starts_atom = context.ranges.is_multiple(region.starts[-1], layout.atom_columns)
    row_unit = (
        PATTERN_ROWS if layout.swizzle else 128 // min(128, (size := tile.static_shape[-1] * tile.dtype.bytes) & -size)
    )
    fits = is_solid and starts_atom and context.ranges.is_multiple(layout.row(region.starts), row_unit)
    if (
        not fits
        or SharedLayout.of(part).atom_columns != layout.atom_columns
        or SharedLayout.of(part).swizzle != layout.swizzle
    ):
        return f"the slice is not made of whole swizzle atoms of {tile.name}"
    return tma.obstacle(context, copy.source, part, stores=False)


def side_by_side(block: Block) -> Iterator[Block]:
    """The statements one at a time, but for neighbouring thread groups that have no thread in common."""
    run: list[ThreadGroup] = []
    for stmt in block:
        if run and not (
            isinstance(stmt, ThreadGroup)
            and all(set(stmt.members).isdisjoint(thread_group.members) for thread_group in run)
        ):
            yield tuple(run)
            run = []
        if isinstance(stmt, ThreadGroup):
            run.append(stmt)
        else:
            yield (stmt,)
    if run:
        yield tuple(run)


def lower_thread_group(context: Context, thread_group: ThreadGroup, body: Block) -> If:
    """Called outside the group. Whole warps are tested by their number, which the assembler knows to be uniform."""
    first, count = thread_group.members.start - context.members.start, len(thread_group.members)
    if count % WARP:
        return If(binary("==", context.thread, first), (Let(thread_group.thread, as_expr(0)), *body))
    own = (
        Let(thread_group.thread, context.thread - first),
        Let(context.warp_of(thread_group.members), context.warp - first // WARP),
    )
    return If(is_between(context.warp, first // WARP, (first + count) // WARP), (*own, *body))


def initialise_barriers(body: Block) -> Iterator[Stmt]:
    for stmt in body:
        if isinstance(stmt, AllocateBarriers):
            for index, count in enumerate(stmt.counts):
                yield call("mbarrier_init", address(stmt.buffer, index), count, site(stmt, stmt.buffer))


def _barrier(context: Context, stmt: Arrive | Await | AsyncCopy) -> Expr:
    return element_address(context, stmt.barriers, (stmt.index,), stmt.location)


def lower_async_copy(context: Context, copy: AsyncCopy) -> Block:
    """The first thread's own arrival, or a barrier, comes between this and the end of the phase."""
    tile, part, barrier = copy.destination.buffer, _part(copy), _barrier(context, copy)
    layout, starts = SharedLayout.of(tile), copy.destination.starts
    issue = [call("mbarrier_expect", barrier, part.size * part.dtype.bytes, site(copy, copy.barriers))]
    for box in tma.boxes(context, copy.source, SharedLayout.of(part)):
        target = address(tile, context.simplify(layout.place(layout.row(starts) + box.row, starts[-1] + box.column)))
        issue.append(call("tma_load", target, box.tensor_map, barrier, site(copy, tile), *box.coordinates))
    return context.when(binary("==", context.thread, 0), issue)


def lower_thread_copy(context: Context, copy: CopyByThread) -> Stmt:
    source, tile = copy.source, copy.destination.buffer
    size = source.extents[-1] * tile.dtype.bytes
    wanted = all_of([copy.wanted, *bounds_checks(source.buffer, source.starts)])
    target, origin = (
        element_address(context, region.buffer, region.starts, copy.location) for region in (copy.destination, source)
    )
    return call(
        "copy_async", target, origin, select(wanted, as_expr(size), as_expr(0)), site(copy, tile), template=(size,)
    )


def _meet(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


class Signals:
    """Lowers them, with the proxy fences that ordinary accesses need on their way to another group's TMA or wgmma.

    Any barrier may be the one that hands a tile over, so a thread group with such accesses fences before each.
    """

    def __init__(self, context: Context, body: Block) -> None:
        self.context = context
        has_fences = context.architecture.has_tma and context.is_ordered_by_hand
        statements = list(by_thread_group(body, context.members)) if has_fences else []
        engines = [
            (stmt, thread_group) for stmt, thread_group in statements if isinstance(stmt, Wgmma | AsyncCopy | BulkStore)
        ]
        used = {buffer for buffer in effects(stmt for stmt, _ in engines).touched if buffer.scope == "shared"}
        refilled = {stmt.destination.buffer for stmt, _ in engines if isinstance(stmt, AsyncCopy)}
        # What cp.async writes may land after its thread has moved on, so the fence is also the reader's.
        self.fences_after_waits = any(
            isinstance(stmt, CopyByThread) and stmt.destination.buffer in used for stmt, _ in statements
        )

        def is_exposed(stmt: Stmt) -> bool:
            if isinstance(stmt, AwaitCopies):
                return self.fences_after_waits
            writes = not isinstance(stmt, AsyncCopy | CopyByThread) and own_effects(stmt).changed & used
            return bool(writes or ordinary_reads(stmt) & refilled)

        self.exposed = {thread_group for stmt, thread_group in statements if is_exposed(stmt)}
        # Thread groups that share a thread need no barrier between them, so these fence as they end.
        issuers = {thread_group for _, thread_group in engines} - {context.members}
        self.handing_over = {
            thread_group
            for thread_group in self.exposed
            if any(_meet(thread_group, other) for other in issuers - {thread_group})
        }

    def must_fence(self) -> bool:
        """Whether the threads at hand must, before a barrier."""
        return any(_meet(thread_group, self.context.members) for thread_group in self.exposed)

    def lower(self, signal: Signal) -> Iterator[Stmt]:
        context, fence = self.context, call("fence_proxy_async")
        if self.must_fence() and not isinstance(signal, Await):
            yield fence
        match signal:
            case Arrive():
                if signal.after_copies:  # the arrival proper also publishes the thread's ordinary writes
                    yield call("mbarrier_hold_for_copies", _barrier(context, signal), site(signal, signal.barriers))
                yield call("mbarrier_arrive", _barrier(context, signal), site(signal, signal.barriers))
            case Await():
                yield call(
                    "mbarrier_wait_or_trap", _barrier(context, signal), signal.parity, site(signal, signal.barriers)
                )
            case NamedBarrier():
                number, count = context.barrier_number(signal.number, signal), -(-signal.count // WARP) * WARP
                yield call("sync" if signal.waits else "arrive", number, count, site(signal))
        if self.fences_after_waits and not isinstance(signal, Arrive):
            yield fence


def without_repeated_fences(block: Block, is_fenced: bool = False) -> Block:
    """Drops each proxy fence that follows another, with nothing between them that touches memory or waits."""
    result: list[Stmt] = []
    for stmt in block:
        function = stmt.function if isinstance(stmt, Intrinsic) else ""
        if not (is_fenced and function == "fence_proxy_async"):
            result.append(
                map_blocks(
                    stmt,
                    partial(
                        without_repeated_fences,
                        is_fenced=is_fenced and isinstance(stmt, If) and not loads(stmt.condition),
                    ),
                )
            )
        is_quiet = function in ("mbarrier_arrive", "arrive") or (isinstance(stmt, Let) and not loads(stmt.value))
        is_fenced = function == "fence_proxy_async" or (is_fenced and is_quiet)
    return tuple(result)
