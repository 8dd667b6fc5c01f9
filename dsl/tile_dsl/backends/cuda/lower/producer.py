"""Lowers the producer, and the cursors and barriers through which it meets the consumers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.backends.cuda.lower.edges import Edge, find_edges
from tile_dsl.backends.cuda.memory import tma
from tile_dsl.backends.cuda.memory.addressing import stage_offset
from tile_dsl.backends.cuda.nodes import Acquire, Multicast, TmaPipeline, address, call, site
from tile_dsl.backends.cuda.schedule.producer import acquires_of
from tile_dsl.ir.dtypes import boolean, int32, uint32
from tile_dsl.ir.expr import (
    FALSE,
    TRUE,
    Buffer,
    Call,
    Expr,
    Load,
    Var,
    all_of,
    as_expr,
    binary,
    cast,
    const,
    negate,
    select,
    tile_buffer,
)
from tile_dsl.ir.stmt import Allocate, Block, For, If, Let, Stmt, Store
from tile_dsl.ir.visit import map_blocks, substitute, variables
from tile_dsl.targets.architectures import WARP
from tile_dsl.transforms.rename import renamed

HAS_PEER = Call("has_peer", (), boolean)


def pipelines_of(context: Context) -> list[TmaPipeline]:
    return list(dict.fromkeys(context.pipelines.values()))


def initialise_pipelines(context: Context) -> Iterator[Stmt]:
    def initialise(pipeline: TmaPipeline, barriers: Buffer, count: int) -> Block:
        where = site(context.launch, pipeline.buffers[0])
        return context.loop(
            "stage", barriers.size, lambda s: [call("mbarrier_init", address(barriers, s), count, where)]
        )

    for pipeline in pipelines_of(context):
        yield from initialise(pipeline, pipeline.full, 1)
        if pipeline.refilled:
            yield from initialise(pipeline, pipeline.empty, context.threads // WARP)
    if context.multicast:
        yield from initialise(context.multicast.pipeline, context.multicast.ready, 1)
        yield call("fence_mbarrier_init")
    yield call("fence_proxy_async")


def cursors(context: Context, names: Iterable[str]) -> Iterator[Stmt]:
    """The first acquire moves to stage 0, in phase 0."""
    for pipeline in pipelines_of(context):
        for name in names:
            cursor: Buffer = getattr(pipeline, name)
            yield Allocate(cursor)
            yield Store(cursor, (), as_expr({"stage": pipeline.stages - 1, "phase": 1, "oldest": 0}[name]))


def next_stage(pipeline: TmaPipeline, cursor: Buffer) -> Stmt:
    stage = Load(cursor, ())
    following = select(binary("==", stage, pipeline.stages - 1), as_expr(0), stage + 1)
    return Store(cursor, (), following if pipeline.stages > 1 else as_expr(0))


def advance(pipeline: TmaPipeline) -> Block:
    wrapped = cast(binary("==", Load(pipeline.stage, ()), 0), int32)
    return next_stage(pipeline, pipeline.stage), Store(
        pipeline.phase, (), binary("^", Load(pipeline.phase, ()), wrapped)
    )


def lower_producer(context: Context, body: Block) -> Block:
    steps = acquires_of(body)
    edges = find_edges(context, body, steps)
    result = _Producer(context, None, edges).block(steps)
    if context.multicast:
        paired = _Producer(context, context.multicast, edges)
        result = (If(HAS_PEER, paired.start() + paired.block(renamed(steps, context.ranges)), result),)
    streaks = (new for edge in edges.values() for new in (Allocate(edge.streak), Store(edge.streak, (), as_expr(0))))
    return *cursors(context, ("stage", "phase")), *streaks, *result


class _Producer:
    """With a multicast it also follows its peer's producer, for as long as the two take the same path.

    Both then have the same stage at hand, and agree on whether they want the same tiles in it.
    """

    def __init__(self, context: Context, multicast: Multicast | None, edges: dict[Buffer, Edge]) -> None:
        self.context, self.multicast, self.edges = context, multicast, edges
        self.in_step = tile_buffer("in_step", [], boolean, "local")
        self.shared_loads = tile_buffer("shared_loads", [], int32, "local")  # counted through two phases of the ring
        self.peer: dict[Var, Expr] = {}

    def start(self) -> Block:
        (block,) = self.context.launch.blocks
        other = cast(binary("^", Call("block_x", (), int32), 1), block.dtype)
        return (
            Allocate(self.in_step),
            Allocate(self.shared_loads),
            Store(self.in_step, (), TRUE),
            Store(self.shared_loads, (), as_expr(0)),
            self._mirror(block, other),
        )

    def _theirs(self, expr: Expr) -> Expr:
        """What the peer makes of `expr`. It is safe to work out only while they are in step."""
        return select(Load(self.in_step, ()), substitute(expr, self.peer), const(0, expr.dtype))

    def _differs(self, *exprs: Expr) -> bool:
        return not variables(*exprs).isdisjoint(self.peer)

    def _mirror(self, var: Var, value: Expr) -> Let:
        self.peer[var] = mirror = Var(f"peer_{var.name}", var.dtype)
        return Let(mirror, value)

    def _require(self, condition: Expr) -> Stmt:
        return Store(self.in_step, (), binary("and", Load(self.in_step, ()), condition))

    def block(self, block: Block) -> Block:
        return tuple(new for stmt in block for new in self._statement(stmt))

    def _statement(self, stmt: Stmt) -> Block:
        match stmt:
            case Acquire():
                return tuple(self._load(stmt))
            case Let() if self._differs(stmt.value):
                return stmt, self._mirror(stmt.var, self._theirs(stmt.value))
            case If() if self._differs(stmt.condition):
                agree = self._require(binary("==", stmt.condition, self._theirs(stmt.condition)))
                return agree, map_blocks(stmt, self.block)
            case For() if self._differs(stmt.start, stmt.stop):
                start, stop = (
                    Let(Var(f"peer_{end}", stmt.var.dtype), self._theirs(getattr(stmt, end)))
                    for end in ("start", "stop")
                )
                top: Block = ()
                if self._differs(stmt.start):
                    top = (self._mirror(stmt.var, stmt.var - stmt.start + start.var),)
                top += (self._require(binary("<", self.peer.get(stmt.var, stmt.var), stop.var)),)
                own, theirs = (
                    binary("max", 0 - (a - b) // stmt.step, 0)
                    for a, b in ((stmt.start, stmt.stop), (start.var, stop.var))
                )
                return (
                    start,
                    stop,
                    replace(stmt, body=top + self.block(stmt.body)),
                    self._require(binary("==", own, theirs)),
                )
        return (map_blocks(stmt, self.block),)

    def _load(self, acquire: Acquire) -> Iterator[Stmt]:
        context, pipeline = self.context, acquire.pipeline
        stage, where = Load(pipeline.stage, ()), site(acquire, pipeline.buffers[0])
        full, sources = address(pipeline.full, stage), dict(zip(pipeline.buffers, acquire.sources, strict=True))

        multicast = self.multicast if self.multicast and self.multicast.pipeline is pipeline else None
        is_shared = {tile: Var(f"shares_{tile.name}", boolean) for tile in (multicast.tiles if multicast else ())}
        is_short: dict[Buffer, Var] = {}

        def issue(function: str, tile: Buffer) -> Block:
            def load(box: tma.Box) -> Stmt:
                target = address(tile, stage_offset(context, tile) + box.offset)
                return call(function, target, box.tensor_map, full, site(acquire, tile), *box.coordinates)

            whole = tuple(map(load, tma.boxes(context, sources[tile], SharedLayout.of(tile))))
            if tile not in is_short:
                return whole
            return (If(is_short[tile], tuple(self.edges[tile].loads(context, sources[tile], load)), whole),)

        for tile, var in is_shared.items():
            same = (binary("==", s, substitute(s, self.peer)) for s in sources[tile].starts if self._differs(s))
            yield Let(var, all_of([Load(self.in_step, ()), *same]))
        expected = as_expr(sum(tile.size * tile.dtype.bytes for tile in sources))
        for tile, edge in ((tile, self.edges[tile]) for tile in sources if tile in self.edges):
            is_short[tile], counting = edge.count(context, sources[tile], is_shared.get(tile, FALSE))
            expected -= select(is_short[tile], edge.missing_bytes, as_expr(0))
            yield from counting
        yield from advance(pipeline)
        if pipeline.refilled:
            yield call("mbarrier_wait", address(pipeline.empty, stage), binary("^", Load(pipeline.phase, ()), 1), where)
        yield call("mbarrier_arrive_expect", full, expected, where)
        if multicast is None:
            yield from (stmt for tile in sources for stmt in issue("tma_load", tile))
            return
        ring, count = multicast.ready.size, Load(self.shared_loads, ())
        slot = cast(cast(count, uint32) % ring, int32)
        ready, phase = address(multicast.ready, slot), cast(binary("<=", ring, count), int32)
        turn = cast(cast(slot, uint32) // multicast.run, int32)
        leads = binary("==", binary("&", binary("^", turn, Call("block_x", (), int32)), 1), 0)
        shares = negate(all_of(map(negate, is_shared.values())))
        yield If(binary("and", shares, negate(leads)), (call("mbarrier_arrive_at_peer", ready, where),))
        for tile in sources:
            yield from context.when(negate(is_shared.get(tile, FALSE)), issue("tma_load", tile))
        multicasts = (If(var, issue("tma_multicast", tile)) for tile, var in is_shared.items())
        counted = Store(self.shared_loads, (), select(binary("==", count, 2 * ring - 1), as_expr(0), count + 1))
        yield If(shares, (If(leads, (call("mbarrier_wait", ready, phase, where), *multicasts)), counted))
