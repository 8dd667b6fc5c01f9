"""Lowers a scheduled launch to the code of its consumers and of its producer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import starmap

from tile_dsl.analysis.effects import effects
from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.layout.shuffles import Shuffled, lower_shuffled
from tile_dsl.backends.cuda.lower import explicit
from tile_dsl.backends.cuda.lower.additions import join_additions
from tile_dsl.backends.cuda.lower.loops import lower_parallel
from tile_dsl.backends.cuda.lower.producer import (
    HAS_PEER,
    advance,
    cursors,
    initialise_pipelines,
    lower_producer,
    next_stage,
)
from tile_dsl.backends.cuda.lower.reductions import lower_reduce
from tile_dsl.backends.cuda.lower.vector_loops import lower_vector_loop
from tile_dsl.backends.cuda.memory.addressing import flatten
from tile_dsl.backends.cuda.memory.epilogue import lower_bulk_store, lower_staged_store
from tile_dsl.backends.cuda.memory.unaligned import Realign, lower_realign
from tile_dsl.backends.cuda.mma.mma_sync import lower_mma
from tile_dsl.backends.cuda.mma.wgmma import held_operands, lower_wait, lower_wgmma
from tile_dsl.backends.cuda.nodes import (
    Acquire,
    Alternating,
    BulkStore,
    CopyAhead,
    CopyByThread,
    CpAsyncWait,
    Mma,
    PingPong,
    Release,
    StagedStore,
    Sync,
    Wait,
    Wgmma,
    address,
    call,
    site,
)
from tile_dsl.backends.cuda.schedule.async_copies import lower_copy_ahead
from tile_dsl.backends.cuda.schedule.occupancy import (
    Occupancy,
    needs_of,
    share_registers,
    trade_registers,
    trading_groups,
)
from tile_dsl.backends.cuda.schedule.producer import acquires_of
from tile_dsl.ir.dtypes import boolean, int32
from tile_dsl.ir.explicit import (
    AsyncCopy,
    AwaitCopies,
    CommitCopies,
    Shuffle,
    Signal,
    SyncWarp,
    ThreadGroup,
    WarpMatmul,
)
from tile_dsl.ir.expr import Buffer, Call, Expr, Load, Var, as_expr, binary, cast, const
from tile_dsl.ir.stmt import Allocate, Block, For, If, Let, Parallel, Reduce, Stmt, Store, While
from tile_dsl.ir.visit import contains, loads_of, map_blocks, rewrite_statement, transform, walk
from tile_dsl.targets.architectures import WARP, WARPGROUP
from tile_dsl.transforms.rename import renamed

_BLOCK_BARRIER = 0


def specialise_warps(context: Context, body: Block, occupancy: Occupancy, block_indices: Block) -> Block:
    """The whole kernel."""
    consumers = join_additions(context, _Consumers(context, body, occupancy.blocks).lower())
    thread = Call("thread_index", (), int32)
    warp = Call("uniform", (binary("quot", thread, WARP),), int32)
    needs_warp = contains(body, Wgmma, StagedStore, Acquire, ThreadGroup)
    start: Block = (Let(context.thread, thread), *([Let(context.warp, warp)] if needs_warp else []), *block_indices)
    # Everything up to here overlaps the end of the previous kernel.
    joins = (
        (call("wait_for_previous_grid"), call("allow_next_grid")) if context.architecture.has_dependent_launch else ()
    )
    if not context.pipelines:
        if barriers := tuple(explicit.initialise_barriers(body)):
            barriers = (*_prefetch_maps(context), *barriers)
            if context.architecture.has_tma:
                barriers += (call("fence_proxy_async"),)
            ready = call("sync", _BLOCK_BARRIER, -(-context.threads // WARP) * WARP, site(context.launch))
            start += (If(binary("==", context.thread, 0), barriers), ready)
        return flatten(context, (*start, *joins, *explicit.without_repeated_fences(consumers)))
    producer = flatten(context, lower_producer(context, body))
    consumers = flatten(context, (*cursors(context, ("stage", "phase", "oldest")), *consumers))
    threads, own_thread, own_warp = context.threads * context.consumers, context.thread, context.warp
    if context.consumers > 1:
        own_thread, own_warp, warps = Var("block_thread"), Var("block_warp"), context.threads // WARP
        places = {
            context.thread: binary("rem", own_thread, context.threads),
            context.warp: binary("rem", own_warp, warps),
            context.consumer: binary("quot", own_warp, warps),
        }
        start = (Let(own_thread, thread), Let(own_warp, warp), *starmap(Let, places.items()), *block_indices)
    # These tests are built by hand: the ranges describe consumers, and would decide them.
    produces = binary("<=", threads // WARP, own_warp)
    leads = binary("and", binary("==", own_warp, threads // WARP), Call("elect", (), boolean))
    producer = (If(leads, producer),)
    meet: Block = ()
    if context.multicast:
        meet = (If(HAS_PEER, (call("sync_cluster", site(context.launch)),)),)
        producer, consumers = producer + meet, consumers + meet
    if occupancy.registers:
        producer = (call("shrink_registers", template=(occupancy.registers[0],)), *producer)
        consumers = (call("grow_registers", template=(occupancy.registers[1],)), *consumers)
    return (
        *flatten(context, start),
        If(binary("==", own_thread, threads), (*_prefetch_maps(context), *initialise_pipelines(context))),
        call("sync", _BLOCK_BARRIER, occupancy.threads, site(context.launch)),
        *meet,
        *joins,
        If(produces, producer, consumers),
    )


def _prefetch_maps(context: Context) -> Block:
    return tuple(call("tma_prefetch_map", tensor_map) for tensor_map in context.tensor_maps.values())


class _Consumers:
    def __init__(self, context: Context, body: Block, blocks: int) -> None:
        self.context, self.body, self.blocks = context, body, blocks
        statements = list(walk(body))
        matmuls = [stmt for stmt in statements if isinstance(stmt, Wgmma)]
        self.asynchronous = {b for gemm in matmuls for b in (gemm.a.buffer, gemm.c.buffer) if b.scope == "fragment"}
        self.read_by_lanes = effects(stmt for stmt in statements if isinstance(stmt, Parallel | BulkStore)).touched
        self.read_by_lanes |= {load.buffer for stmt in statements for load in loads_of(stmt)}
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
        chain: Block = ()
        trades = is_last and thread_groups == trading_groups(context, self.body)
        shares = share_registers(needs_of(context, thread_groups), self.blocks) if trades else None
        for position, thread_group in reversed(list(enumerate(thread_groups))):
            with context.inside(thread_group):
                body = self.block(thread_group.body)
            if thread_group.members in self.signals.handing_over and not is_last:
                body += (call("fence_proxy_async"),)
            trade = trade_registers(shares[position], context.threads, self.blocks) if shares else ()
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
            case Shuffled():
                return lower_shuffled(context, stmt)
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
            case Realign():
                return lower_realign(context, stmt)
            case Alternating():
                return self._alternate(stmt)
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
            case WarpMatmul():
                return (call("mma", *(address(region.buffer) for region in stmt.arguments), site(stmt)),)
            case SyncWarp():
                return (call("sync_warp", site(stmt)),)
            case CommitCopies():
                return (call("copy_async_commit"),)
            case AwaitCopies():
                return (call("copy_async_wait", template=(stmt.pending,)),)
            case Acquire():
                pipeline = stmt.pipeline
                full = address(pipeline.full, Load(pipeline.stage, ()))
                return *advance(pipeline), call(
                    "mbarrier_wait", full, Load(pipeline.phase, ()), site(stmt, pipeline.buffers[0])
                )
            case PingPong():
                return self._ping_pong(stmt)
            case Release():
                return self._release(stmt)
        return (map_blocks(self._whole_fragments(stmt), self.block),)

    def _ping_pong(self, stmt: PingPong) -> Block:
        """Each player has a named barrier, where it meets the one before it."""
        context = self.context
        size, players, player = WARPGROUP, context.threads // WARPGROUP, context.warp // (WARPGROUP // WARP)
        if stmt.token != "matmuls":
            size, players, player = context.threads, context.consumers, context.consumer
        first, *_ = [context.barrier_number((stmt.token, number), stmt) for number in range(players)]
        if stmt.action == "take":
            return (call("sync", player + first, 2 * size, site(stmt)),)
        give = call("arrive", (player + 1) % players + first, 2 * size, site(stmt))
        if stmt.action == "start":
            return context.when(binary("==", player, players - 1), [give])
        # The next epilogue may write where this one did, in the staging buffer and in the tensors.
        return (
            (call("tma_wait", template=(0,)), call("fence_proxy_async"), give) if stmt.token == "epilogue" else (give,)
        )

    def _alternate(self, loop: Alternating) -> Block:
        """A consumer moves its cursors past the stages that the other one takes."""

        def skip(stmt: Stmt) -> Stmt | Block:
            if not isinstance(stmt, Acquire):
                return stmt
            return *advance(stmt.pipeline), next_stage(stmt.pipeline, stmt.pipeline.oldest)

        is_own = binary("==", cast((loop.var - loop.start) // loop.step % 2, int32), self.context.consumer)
        skipped = renamed(transform(acquires_of(loop.body), skip), self.context.ranges)
        return (replace(loop, body=(If(is_own, self.block(loop.body), skipped),)),)

    def _release(self, release: Release) -> Iterator[Stmt]:
        """One lane speaks for its warp. Waiting for a matmul has already brought the lanes together."""
        pipeline, where = release.pipeline, site(release, release.pipeline.buffers[0])
        if release.fence:
            yield call("fence_proxy_async")
        if not release.after_wait or any(tile in self.read_by_lanes for tile in pipeline.buffers):
            yield call("sync_warp", where)
        arrive = call("mbarrier_arrive", address(pipeline.empty, Load(pipeline.oldest, ())), where)
        yield from self.context.when(binary("==", self.context.thread % WARP, 0), [arrive])
        yield next_stage(pipeline, pipeline.oldest)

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

        stmt = rewrite_statement(stmt, rule)
        if isinstance(stmt, Store) and stmt.buffer.scope == "fragment":
            return Store(*register(stmt), stmt.value, location=stmt.location)
        return stmt
