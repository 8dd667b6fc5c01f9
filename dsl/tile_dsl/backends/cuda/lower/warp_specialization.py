"""Lowers a scheduled launch to the code of its consumers and of its producer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tile_dsl.analysis.effects import effects
from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.backends.cuda.lower import explicit
from tile_dsl.backends.cuda.lower.loops import lower_parallel
from tile_dsl.backends.cuda.lower.reductions import lower_reduce
from tile_dsl.backends.cuda.lower.vector_loops import lower_vector_loop
from tile_dsl.backends.cuda.memory import tma
from tile_dsl.backends.cuda.memory.addressing import flatten, stage_offset
from tile_dsl.backends.cuda.memory.allocate import live_registers
from tile_dsl.backends.cuda.memory.epilogue import lower_bulk_store, lower_staged_store
from tile_dsl.backends.cuda.mma.mma_sync import lower_mma
from tile_dsl.backends.cuda.mma.wgmma import held_operands, lower_wait, lower_wgmma
from tile_dsl.backends.cuda.nodes import (
    Acquire,
    BulkStore,
    CopyAhead,
    CopyByThread,
    CpAsyncWait,
    Mma,
    PingPong,
    Release,
    StagedStore,
    Sync,
    TmaPipeline,
    Wait,
    Wgmma,
    address,
    call,
    site,
)
from tile_dsl.backends.cuda.schedule.async_copies import lower_copy_ahead
from tile_dsl.backends.cuda.schedule.occupancy import Occupancy, share_registers, trade_registers
from tile_dsl.ir.dtypes import boolean, int32
from tile_dsl.ir.explicit import AsyncCopy, AwaitCopies, CommitCopies, Shuffle, Signal, SyncWarp, ThreadGroup
from tile_dsl.ir.expr import Buffer, Call, Expr, Load, Var, as_expr, binary, cast, const, select
from tile_dsl.ir.stmt import Allocate, Block, Break, Continue, For, If, Let, Parallel, Reduce, Stmt, Store, While
from tile_dsl.ir.visit import child_blocks, expressions, loads, map_blocks, map_expressions, rewrite, variables, walk
from tile_dsl.targets.architectures import WARP, WARPGROUP

_BLOCK_BARRIER = 0


def specialise_warps(context: Context, body: Block, occupancy: Occupancy, block_indices: Block) -> Block:
    """The whole kernel."""
    consumers = _Consumers(context, body).lower()
    thread = Call("thread_index", (), int32)
    warp = Call("uniform", (binary("quot", thread, WARP),), int32)
    needs_warp = any(isinstance(stmt, Wgmma | StagedStore | Acquire | ThreadGroup) for stmt in walk(body))
    start: Block = (Let(context.thread, thread), *([Let(context.warp, warp)] if needs_warp else []), *block_indices)
    # Everything up to here overlaps the end of the previous kernel.
    joins = (
        (call("wait_for_previous_grid"), call("allow_next_grid")) if context.architecture.has_dependent_launch else ()
    )
    if not context.pipelines:
        if barriers := tuple(explicit.initialise_barriers(body)):
            if context.architecture.has_tma:
                barriers += (call("fence_proxy_async"),)
            ready = call("sync", _BLOCK_BARRIER, -(-context.threads // WARP) * WARP, site(context.launch))
            start += (If(binary("==", context.thread, 0), barriers), ready)
        return flatten(context, (*start, *joins, *consumers))
    producer = flatten(context, (*_cursors(context, ("stage", "phase")), *_produce(context, _slice(body))))
    consumers = flatten(context, (*_cursors(context, ("stage", "phase", "oldest")), *consumers))
    # These tests are built by hand: the ranges describe consumers, and would decide them.
    produces = binary("<=", context.threads // WARP, context.warp)
    leads = binary("and", binary("==", context.warp, context.threads // WARP), Call("elect", (), boolean))
    producer = (If(leads, producer),)
    if occupancy.registers:
        producer = (call("shrink_registers", template=(occupancy.registers[0],)), *producer)
        consumers = (call("grow_registers", template=(occupancy.registers[1],)), *consumers)
    prefetches = tuple(call("tma_prefetch_map", tensor_map) for tensor_map in context.tensor_maps.values())
    return (
        *flatten(context, start),
        If(binary("==", context.thread, context.threads), (*prefetches, *_initialise_barriers(context))),
        call("sync", _BLOCK_BARRIER, occupancy.threads, site(context.launch)),
        *joins,
        If(produces, producer, consumers),
    )


def _pipelines(context: Context) -> list[TmaPipeline]:
    return list(dict.fromkeys(context.pipelines.values()))


def _initialise_barriers(context: Context) -> Iterator[Stmt]:
    def initialise(pipeline: TmaPipeline, barriers: Buffer, count: int) -> Block:
        where = site(context.launch, pipeline.buffers[0])
        return context.loop(
            "stage", pipeline.stages, lambda s: [call("mbarrier_init", address(barriers, s), count, where)]
        )

    for pipeline in _pipelines(context):
        yield from initialise(pipeline, pipeline.full, 1)
        if pipeline.refilled:
            yield from initialise(pipeline, pipeline.empty, context.threads // WARP)
    yield call("fence_proxy_async")


def _cursors(context: Context, names: Iterable[str]) -> Iterator[Stmt]:
    """The first acquire moves to stage 0, in phase 0."""
    for pipeline in _pipelines(context):
        for name in names:
            cursor: Buffer = getattr(pipeline, name)
            yield Allocate(cursor)
            yield Store(cursor, (), as_expr({"stage": pipeline.stages - 1, "phase": 1, "oldest": 0}[name]))


def _next(pipeline: TmaPipeline, cursor: Buffer) -> Stmt:
    stage = Load(cursor, ())
    following = select(binary("==", stage, pipeline.stages - 1), as_expr(0), stage + 1)
    return Store(cursor, (), following if pipeline.stages > 1 else as_expr(0))


def _advance(pipeline: TmaPipeline) -> Block:
    wrapped = cast(binary("==", Load(pipeline.stage, ()), 0), int32)
    return _next(pipeline, pipeline.stage), Store(pipeline.phase, (), binary("^", Load(pipeline.phase, ()), wrapped))


def _slice(body: Block) -> Block:
    """The acquires, with just the control flow and the scalars that they depend on."""
    needed: set[Var | Buffer] = set()

    def keep(block: Block, exits: bool) -> Block:
        """`exits` says that the loop around the block is kept, and so must be the ways out of it."""
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, For | While):
                wanted = bool(keep(stmt.body, False))
                stmt = replace(stmt, body=keep(stmt.body, True)) if wanted else stmt
            elif isinstance(stmt, If):
                stmt = map_blocks(stmt, lambda child: keep(child, exits))
                wanted = any(child_blocks(stmt))
            elif isinstance(stmt, Let):
                wanted = stmt.var in needed
            elif isinstance(stmt, Store | Allocate):
                wanted = stmt.buffer in needed
            else:
                wanted = isinstance(stmt, Acquire) or (exits and isinstance(stmt, Break | Continue))
            if wanted:
                result.append(stmt)
                needed.update(variables(*expressions(stmt)), (load.buffer for load in loads(*expressions(stmt))))
        return tuple(result)

    while True:
        before, result = len(needed), keep(body, False)
        if len(needed) == before:
            return result


def _produce(context: Context, block: Block) -> Block:
    def load(acquire: Acquire) -> Iterator[Stmt]:
        pipeline = acquire.pipeline
        stage, where = Load(pipeline.stage, ()), site(acquire, pipeline.buffers[0])
        yield from _advance(pipeline)
        if pipeline.refilled:
            yield call("mbarrier_wait", address(pipeline.empty, stage), binary("^", Load(pipeline.phase, ()), 1), where)
        full = address(pipeline.full, stage)
        yield call(
            "mbarrier_arrive_expect", full, sum(tile.size * tile.dtype.bytes for tile in pipeline.buffers), where
        )
        for source, tile in zip(acquire.sources, pipeline.buffers, strict=True):
            for box in tma.boxes(context, source, SharedLayout.of(tile)):
                target = address(tile, stage_offset(context, tile) + box.offset)
                yield call("tma_load", target, box.tensor_map, full, site(acquire, tile), *box.coordinates)

    result: list[Stmt] = []
    for stmt in block:
        result += (
            load(stmt) if isinstance(stmt, Acquire) else [map_blocks(stmt, lambda child: _produce(context, child))]
        )
    return tuple(result)


class _Consumers:
    def __init__(self, context: Context, body: Block) -> None:
        self.context, self.body = context, body
        statements = list(walk(body))
        matmuls = [stmt for stmt in statements if isinstance(stmt, Wgmma)]
        self.asynchronous = {b for gemm in matmuls for b in (gemm.a.buffer, gemm.c.buffer) if b.scope == "fragment"}
        self.read_by_lanes = effects(stmt for stmt in statements if isinstance(stmt, Parallel | BulkStore)).touched
        self.read_by_lanes |= {load.buffer for stmt in statements for load in loads(*expressions(stmt))}
        self.signals = explicit.Signals(context, body)
        self.stages_stores = any(isinstance(stmt, StagedStore) for stmt in statements)

    def lower(self) -> Block:
        # Matmuls stay in flight across the ends of scopes, so all fragments are declared at the top.
        used = effects(self.body).touched
        fragments = [
            Allocate(self.context.registers(fragment)) for fragment in self.context.layouts if fragment in used
        ]
        return (
            *fragments,
            *self.block(self.body),
            *([call("tma_wait_read", template=(0,))] if self.stages_stores else []),
        )

    def block(self, block: Block) -> Block:
        result: list[Stmt] = []
        for run in explicit.side_by_side(block):
            if isinstance(run[0], ThreadGroup):
                result += self._thread_groups(run, is_last=block is self.body and run[-1] is block[-1])
            else:
                result += (*self._touches(run[0]), *self.statement(run[0]))
        return tuple(result)

    def _thread_groups(self, run: Block, is_last: bool) -> Block:
        """Disjoint thread groups, as one chain of branches. Those that end the kernel may trade registers."""
        context, thread_groups = (
            self.context,
            [thread_group for thread_group in run if isinstance(thread_group, ThreadGroup)],
        )
        shares = None
        chain: Block = ()
        fill_the_block = sum(len(thread_group.members) for thread_group in thread_groups) == context.threads
        can_trade = context.architecture.has_setmaxnreg and all(
            len(thread_group.members) % WARPGROUP == 0 for thread_group in thread_groups
        )
        if is_last and fill_the_block and can_trade and not context.pipelines:
            shares = share_registers(
                [(len(t.members) // WARPGROUP, live_registers(context, t.body)) for t in thread_groups]
            )
        for position, thread_group in reversed(list(enumerate(thread_groups))):
            with context.inside(thread_group):
                body = self.block(thread_group.body)
            if thread_group.members in self.signals.handing_over and not is_last:
                body += (call("fence_proxy_async"),)
            trade = trade_registers(shares[position], context.threads) if shares else ()
            chain = (replace(explicit.lower_thread_group(context, thread_group, (*trade, *body)), orelse=chain),)
        return chain

    def _touches(self, stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Parallel | Reduce | Mma):
            effect = effects([stmt])
            for fragment in sorted(effect.touched & self.asynchronous, key=lambda buffer: buffer.name):
                writes = const(fragment in effect.writes, boolean)
                yield call("touch", address(self.context.registers(fragment)), writes, site(stmt, fragment))

    def statement(self, stmt: Stmt) -> Iterable[Stmt]:
        context = self.context
        match stmt:
            case Allocate() if stmt.buffer.scope != "local":
                return ()
            case StagedStore():
                return lower_staged_store(context, stmt)
            case Parallel():
                return lower_parallel(context, stmt)
            case For(vector=True):
                return lower_vector_loop(context, stmt)
            case BulkStore():
                return lower_bulk_store(context, stmt)
            case Wgmma():
                return lower_wgmma(context, stmt)
            case Wait():
                return lower_wait(context, stmt)
            case Reduce():
                return lower_reduce(context, stmt)
            case Mma():
                return lower_mma(context, stmt)
            case CopyAhead():
                return lower_copy_ahead(context, stmt)
            case Sync():
                before = [call("copy_async_wait", template=(stmt.pending,))] if isinstance(stmt, CpAsyncWait) else []
                if stmt.fence or self.signals.must_fence():
                    before.append(call("fence_proxy_async"))
                if stmt.drain:
                    before.append(call("tma_wait", template=(0,)))
                if context.is_in_thread_group and context.threads == 1:
                    return before
                number = context.barrier_number(context.members, stmt)
                return *before, call("sync", number, -(-context.threads // WARP) * WARP, site(stmt))
            case For() | While() if held := held_operands(stmt):
                uses = tuple(call("keep_alive", address(context.registers(operand))) for operand in held)
                return (map_blocks(self._whole_fragments(stmt), lambda body: uses + self.block(body)),)
            case Signal():
                return self.signals.lower(stmt)
            case AsyncCopy():
                return explicit.lower_async_copy(context, stmt)
            case CopyByThread():
                return (explicit.lower_thread_copy(context, stmt),)
            case Shuffle():
                return (Store(stmt.result, (), Call("shuffle", (*stmt.arguments, site(stmt)), stmt.result.dtype)),)
            case SyncWarp():
                return (call("sync_warp", site(stmt)),)
            case CommitCopies():
                return (call("copy_async_commit"),)
            case AwaitCopies():
                return (call("copy_async_wait", template=(stmt.pending,)),)
            case Acquire():
                pipeline = stmt.pipeline
                full = address(pipeline.full, Load(pipeline.stage, ()))
                return *_advance(pipeline), call(
                    "mbarrier_wait", full, Load(pipeline.phase, ()), site(stmt, pipeline.buffers[0])
                )
            case PingPong():
                return self._ping_pong(stmt)
            case Release():
                return self._release(stmt)
        return (map_blocks(self._whole_fragments(stmt), self.block),)

    def _ping_pong(self, stmt: PingPong) -> Block:
        """Each warpgroup has a named barrier, where it meets the one before it."""
        groups, group = self.context.threads // WARPGROUP, self.context.warp // (WARPGROUP // WARP)
        first, *_ = [self.context.barrier_number(("ping-pong", number), stmt) for number in range(groups)]
        if stmt.action == "take":
            return (call("sync", group + first, 2 * WARPGROUP, site(stmt)),)
        give = call("arrive", (group + 1) % groups + first, 2 * WARPGROUP, site(stmt))
        return self.context.when(binary("==", group, groups - 1), [give]) if stmt.action == "start" else (give,)

    def _release(self, release: Release) -> Iterator[Stmt]:
        """One lane speaks for its warp. Waiting for a matmul has already brought the lanes together."""
        pipeline, where = release.pipeline, site(release, release.pipeline.buffers[0])
        if release.fence:
            yield call("fence_proxy_async")
        if not release.after_wait or any(tile in self.read_by_lanes for tile in pipeline.buffers):
            yield call("sync_warp", where)
        arrive = call("mbarrier_arrive", address(pipeline.empty, Load(pipeline.oldest, ())), where)
        yield from self.context.when(binary("==", self.context.thread % WARP, 0), [arrive])
        yield _next(pipeline, pipeline.oldest)

    def _whole_fragments(self, stmt: Stmt) -> Stmt:
        """Scalar code uses only fragments that every thread holds in full."""
        context = self.context

        def register(access: Load | Store) -> tuple[Buffer, tuple[Expr, ...]]:
            index = context.layouts[access.buffer].register([cast(index, int32) for index in access.indices])
            return context.registers(access.buffer), (as_expr(index),)

        def rule(node: Expr) -> Expr:
            return (
                Load(*register(node), node.location)
                if isinstance(node, Load) and node.buffer.scope == "fragment"
                else node
            )

        stmt = map_expressions(stmt, lambda expr: rewrite(expr, rule))
        if isinstance(stmt, Store) and stmt.buffer.scope == "fragment":
            return Store(*register(stmt), stmt.value, location=stmt.location)
        return stmt
