"""Pipelines, by cp.async, the copies that TMA cannot do. With no producer, the block's own threads issue them.

With s stages, each iteration waits for its own tiles, passes a barrier, and then starts the copies of iteration + s - 1
into the stage that the previous iteration has just finished with.
"""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.backends.cuda.context import Context, Decisions
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.backends.cuda.memory.addressing import element_address
from tile_dsl.backends.cuda.memory.unaligned import Chunks, can_realign, in_chunks, lower_chunks_ahead
from tile_dsl.backends.cuda.nodes import CopyAhead, CopyByThread, CpAsyncWait, MultiStageBuffer, address, call, site
from tile_dsl.backends.cuda.schedule.gathers import Rows, as_gather
from tile_dsl.backends.cuda.schedule.multistage import is_load
from tile_dsl.ir.dtypes import int32
from tile_dsl.ir.expr import (
    Call,
    Expr,
    Load,
    Var,
    all_of,
    as_expr,
    binary,
    cast,
    select,
    tile_buffer,
    unravelled,
)
from tile_dsl.ir.stmt import Allocate, Atomic, Block, Copy, For, Let, Patches, Region, Stmt, Store
from tile_dsl.ir.visit import (
    expressions,
    inner_variables,
    leaves_loop,
    loads,
    substitute_statement,
    transform,
    variables,
    walk,
)
from tile_dsl.transforms.elementwise import within_limits

_MOST_SINGLES = 4  # elements that a thread copies one by one, as of a strided vector


def pipeline_copies(context: Context, body: Block) -> tuple[Block, Decisions]:
    changed = effects(body).changed
    statements, decided = list(walk(body)), Decisions()
    if context.is_ordered_by_hand or any(isinstance(stmt, CopyByThread) for stmt in statements):
        return body, decided  # a copy that ran ahead could pass one of the program's barriers, or join its groups

    def rule(loop: Stmt) -> Stmt | Block:
        if not (isinstance(loop, For) and loop.stages > 1) or leaves_loop(loop.body):
            return loop
        inner = inner_variables(stmt for stmt in loop.body if isinstance(stmt, Let | Atomic))
        moving = effects(loop.body).changed | {buffer for buffer in changed if buffer.scope != "local"}
        definitions: dict[Var, Expr] = {}
        chosen: dict[Stmt, Copy] = {}
        for position, stmt in enumerate(loop.body):
            copy = as_gather(stmt, context.ranges) if context.budget.adds_tiles else stmt
            ahead = substitute_statement(copy, definitions)
            exprs = expressions(ahead)
            if variables(*exprs) & inner or any(load.buffer in moving for load in loads(*exprs)):
                continue
            if isinstance(ahead, Let):
                definitions[ahead.var] = ahead.value
            elif (
                isinstance(ahead, Copy)
                and is_load(ahead)
                and ahead.source.buffer not in changed
                and (can_realign(context, ahead) or _width(context, ahead))
            ):
                tile = ahead.destination.buffer
                uses = [
                    sum(tile in own_effects(s).touched for s in part)
                    for part in (statements, walk(loop.body[position:]))
                ]
                if (
                    uses[0] == uses[1]
                    and tile not in context.stages.keys() | decided.stages
                    and all(c.destination.buffer is not tile for c in chosen.values())
                ):
                    chosen[stmt] = ahead
        return _pipeline(context, loop, chosen, decided) if chosen else loop

    result = context.transform(body, rule)
    # A tile that has become stages is declared anew at its loop, so that it holds no memory outside that.
    outdated = {stmt for stmt in statements if isinstance(stmt, Allocate) and stmt.buffer in decided.stages}
    return transform(result, lambda stmt: () if stmt in outdated else stmt), decided


def _width(context: Context, copy: Copy) -> int:
    """The elements that one instruction can move, of 16, 8 or 4 bytes; 0 if it cannot be used."""
    source, tile = copy.source, copy.destination.buffer
    if not copy.destination.is_whole or source.buffer.dtype != tile.dtype or not source.shape:
        return 0
    widths = (size // tile.dtype.bytes for size in (16, 8, 4) if size >= tile.dtype.bytes)
    is_few = tile.dtype.bytes >= 4 and tile.size <= _MOST_SINGLES * context.threads
    return next(
        (
            width
            for width in widths
            if source.extents[-1] == tile.static_shape[-1] > 1
            and source.extents[-1] % width == 0
            and context.has_aligned_rows(source.buffer, width)
            and context.ranges.is_multiple(source.starts[-1], width)
            and (not isinstance(source, Patches) or context.ranges.is_multiple(source.buffer.shape[-1], width))
        ),
        int(is_few and type(source) is Region),
    )


def _pipeline(context: Context, loop: For, chosen: dict[Stmt, Copy], decided: Decisions) -> Block:
    in_place: dict[Stmt, Block] = dict.fromkeys(chosen, ())
    for stmt, copy in chosen.items():
        if not _width(context, copy):
            chosen[stmt], realign = in_chunks(copy)
            in_place[stmt] = (realign,)
    tiles = tuple(copy.destination.buffer for copy in chosen.values())
    name, count = "_".join(tile.name for tile in tiles), loop.stages
    stages = MultiStageBuffer(tiles, count, tile_buffer(f"{name}_stage", [], int32, "local"))
    decided.stages.update(dict.fromkeys(tiles, stages))
    decided.copied_ahead.update(copy.location for copy in chosen.values())

    def start(iteration: Expr, stage: Expr, steady: bool) -> Block:
        copies = (substitute_statement(copy, {loop.var: iteration}) for copy in chosen.values())
        exists = binary("<", *((iteration, loop.stop) if loop.step > 0 else (loop.stop, iteration)))
        issue = (CopyAhead(**vars(copy), stage=stage, exists=exists, steady=steady) for copy in copies)
        return (*issue, call("copy_async_commit"))

    number = cast((loop.var - loop.start) * (1 if loop.step > 0 else -1) // abs(loop.step), int32)
    top = (
        CpAsyncWait(fence=context.architecture.has_wgmma, pending=count - 2, location=loop.location),
        Store(stages.stage, (), number % count),
    )
    ahead = start(loop.var + (count - 1) * loop.step, (number + (count - 1)) % count, steady=True)
    first = start(loop.start, as_expr(0), steady=False)
    others = (
        start(loop.start + iteration * loop.step, as_expr(iteration), steady=True) for iteration in range(1, count - 1)
    )
    rest = tuple(new for stmt in loop.body for new in in_place.get(stmt, (stmt,)))
    # With stages to spare, the matmuls go first, so that the tensor cores start right after the barrier.
    loop = replace(loop, body=top + (rest + ahead if count > 2 else ahead + rest))
    return (
        *map(Allocate, tiles),
        Allocate(stages.stage),
        *first,
        *sum(others, ()),
        loop,
        CpAsyncWait(location=loop.location),
    )


def lower_copy_ahead(context: Context, copy: CopyAhead) -> Block:
    source, tile = copy.source, copy.destination.buffer
    if isinstance(source, Chunks):
        return lower_chunks_ahead(context, copy)
    tensor, width, layout = source.buffer, _width(context, copy), SharedLayout.of(tile)
    vectors = tile.size // width

    iterations = -(-vectors // context.threads)
    # NVRTC would compute a rare copy's addresses early, and hold them in registers through all the other iterations.
    thread = context.variable("thread", context.threads) if copy.is_rare else context.thread
    afresh = (
        (Let(thread, Call("afresh", (context.thread,), int32, template=(context.threads,))),) if copy.is_rare else ()
    )
    # Indices that come from memory are all loaded before the first copy, so that they are waited for only once.
    fetched = {
        axis: tile_buffer("index", [iterations], start.dtype, "local")
        for axis, start in enumerate(source.starts[:-1])
        if isinstance(source, Rows) and loads(start)
    }

    def offsets_of(iteration: Expr) -> tuple[Expr, ...]:
        _, *offsets = unravelled((iteration * context.threads + thread) * width, source.shape)
        return tuple(map(context.simplify, offsets))

    def fetch(iteration: Expr) -> Block:
        return tuple(
            Store(held, (iteration,), source.element(offsets_of(iteration))[axis]) for axis, held in fetched.items()
        )

    def one(iteration: Expr) -> Block:
        number, offsets = iteration * context.threads + thread, offsets_of(iteration)
        *_, column = indices = tuple(
            Load(fetched[axis], (iteration,)) if axis in fetched else index
            for axis, index in enumerate(source.element(offsets))
        )
        ends = [tensor.shape[-1], *(limit for limit in source.limits[-1:] if limit is not None)]
        wanted = all_of([copy.exists, *context.bounds_checks(tensor, indices), within_limits(source, indices)])
        present: Expr = as_expr(width)
        for end in ends:
            present = present if context.ranges.is_multiple(end, width) else binary("min", present, end - column)
        checked = select(wanted, cast(present, int32) * tile.dtype.bytes, as_expr(0))
        size = as_expr(width * tile.dtype.bytes) if copy.is_inside else checked
        place = copy.stage * (layout.bytes // tile.dtype.bytes) + layout.offset(copy.destination.element(offsets))
        origin = element_address(context, tensor, indices, copy.location)
        move = call(
            "copy_async", address(tile, place), origin, size, site(copy, tile), template=(width * tile.dtype.bytes,)
        )
        return context.when(binary("<", number, vectors), [move])

    ahead = (*map(Allocate, fetched.values()), *context.loop("v", iterations, fetch)) if fetched else ()
    return *afresh, *ahead, *context.loop("v", iterations, one)
