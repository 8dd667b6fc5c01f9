"""Stores to global memory: of shared tiles by TMA, and of accumulators by way of shared memory."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.backends.cuda.context import Context, Decisions
from tile_dsl.backends.cuda.layout.iterations import ByLayout
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.backends.cuda.lower.loops import lower_iterations
from tile_dsl.backends.cuda.memory import tma
from tile_dsl.backends.cuda.memory.addressing import stage_offset
from tile_dsl.backends.cuda.mma.wgmma import Split
from tile_dsl.backends.cuda.nodes import BulkStore, LaidOut, Mma, StagedStore, address, call, site
from tile_dsl.ir.dtypes import DType, boolean
from tile_dsl.ir.expr import TRUE, Buffer, Call, Expr, all_of, binary, tile_buffer
from tile_dsl.ir.stmt import Allocate, Atomic, Block, Copy, If, Let, Region, Stmt, Store
from tile_dsl.ir.visit import expressions, inner_variables, loads, transform, variables, walk
from tile_dsl.targets.architectures import WARP
from tile_dsl.transforms.masks import holds_throughout
from tile_dsl.transforms.tidy import region_of

_WARP_ROWS = 16
_SMALLEST_BULK_BYTES = 2048  # below this, plain stores are done before TMA has started


def _orders_memory(body: Block) -> bool:
    return any(isinstance(stmt, Atomic) and stmt.is_ordered for stmt in walk(body))


def _written_in_one_place(body: Block) -> set[Buffer]:
    """TMA writes are not ordered with ordinary accesses, so they go only to tensors that nothing else touches."""
    if _orders_memory(body):
        return set()
    counts = Counter(buffer for stmt in walk(body) for buffer in own_effects(stmt).touched)
    everything = effects(body)
    return {
        buffer for buffer in everything.writes - everything.reads if counts[buffer] == 1 and buffer.scope == "global"
    }


def _only_added_to(body: Block) -> set[Buffer]:
    """Additions whose old values nobody asks for may land in any order."""
    if _orders_memory(body):
        return set()
    everything = effects(body)
    ordered = {stmt.buffer for stmt in walk(body) if isinstance(stmt, Atomic) and (stmt.op != "add" or stmt.previous)}
    return {
        buffer
        for buffer in everything.updates - everything.reads - everything.writes - ordered
        if buffer.scope == "global"
    }


def gather_results(context: Context, body: Block) -> Block:
    """Sends a 16-bit result of mma.sync through shared memory. From registers, a warp writes only 16 bytes of a row."""
    results = {stmt.c.buffer for stmt in walk(body) if isinstance(stmt, Mma)}

    def rule(copy: Stmt) -> Stmt | Block:
        if not (isinstance(copy, Copy) and copy.source.buffer in results and copy.source.is_whole):
            return copy
        result, tensor = copy.source.buffer, copy.destination.buffer
        is_wide = copy.destination.extents[-1:] == copy.source.extents[-1:] and context.has_aligned_rows(tensor, 8)
        if tensor.dtype.bits != 16 or not is_wide:
            return copy
        rows = Region.whole(
            tile_buffer(f"{result.name}_rows", result.static_shape, tensor.dtype, "shared", copy.location)
        )
        return Allocate(rows.buffer), replace(copy, destination=rows), replace(copy, source=rows)

    return transform(body, rule) if context.budget.staging_atoms else body


def find_bulk_stores(context: Context, body: Block) -> Block:
    free = _written_in_one_place(body)

    def rule(stmt: Stmt) -> Stmt | Block:
        if not isinstance(stmt, Copy) or stmt.destination.buffer not in free or stmt.destination.is_masked:
            return stmt
        tile = stmt.source.buffer
        if tile.scope != "shared" or not stmt.source.is_whole or tile.size * tile.dtype.bytes < _SMALLEST_BULK_BYTES:
            return stmt
        if loads(*expressions(stmt)) or tma.obstacle(context, stmt.destination, tile, stores=True):
            return stmt
        return _where_possible(
            context, all_of(binary("<=", 0, start) for start in stmt.destination.starts), BulkStore(**vars(stmt)), stmt
        )

    return transform(body, rule)


def lower_bulk_store(context: Context, copy: BulkStore) -> Block:
    tile = copy.source.buffer
    stores = [
        call(
            "tma_store",
            box.tensor_map,
            address(tile, stage_offset(context, tile) + box.offset),
            site(copy, tile),
            *box.coordinates,
        )
        for box in tma.boxes(context, copy.destination, SharedLayout.of(tile))
    ]
    return context.when(
        binary("==", context.thread, 0), [*stores, call("tma_commit"), call("tma_wait_read", template=(0,))]
    )


def find_staged_stores(context: Context, body: Block) -> tuple[Block, Decisions]:
    """A lane of a matmul holds just two adjacent elements: 4-byte stores for 16-bit results, and an atomic each."""
    free, summed = _written_in_one_place(body), _only_added_to(body)
    uniformity, decided = context.uniformity(body), Decisions()
    buffers: dict[tuple[str, int, int, range], Buffer] = {}

    def staging_for(loop: LaidOut, dtype: DType, columns: int) -> Buffer:
        atoms = loop.layout.register_count // (columns // 2)
        slots = max(count for count in range(1, context.budget.staging_atoms + 1) if atoms % count == 0)
        shape = context.threads // WARP * slots * _WARP_ROWS, columns
        return buffers.setdefault(
            (dtype, columns, slots, context.members), tile_buffer("staging", shape, dtype, "shared", loop.location)
        )

    def rule(loop: Stmt) -> Stmt | Block:
        if not isinstance(loop, LaidOut) or len(loop.vars) != 2 or not context.budget.staging_atoms:
            return loop
        *others, store = loop.body
        whole: Expr | None = TRUE
        if isinstance(store, If) and len(store.body) == 1 and not store.orelse:
            whole, store = holds_throughout(loop, store.condition, context.ranges), store.body[0]
        if not isinstance(store, Store | Atomic) or not all(isinstance(stmt, Let | Store) for stmt in others):
            return loop
        dtype, split = store.buffer.dtype, Split.of(loop.layout.shape[0], loop.layout.shape[1], context.threads)
        is_summed = store.buffer in summed and dtype.is_float and dtype.bits in (16, 32)
        if not (is_summed or (store.buffer in free and dtype.bits == 16)):
            return loop
        if not split or loop.layout != split.accumulator_layout() or whole is None or uniformity.differs(whole):
            return loop
        inner = inner_variables(others)
        region = region_of(loop, store.buffer, store.indices, context.ranges, inner)
        columns = next((count for size in (128, 64, 32) if split.columns % (count := size // dtype.bytes) == 0), None)
        if region is None or columns is None or uniformity.differs(*region.starts):
            return loop
        if loads(whole) or variables(whole) & inner:
            return loop
        atom = tile_buffer("swizzle atom", [_WARP_ROWS, columns], dtype, "shared")
        if reason := tma.obstacle(context, _atom_of(region, columns), atom, stores=True):
            decided.remark(f"{store.buffer.name} is written without TMA: {reason}.", store.location)
            return loop
        fields = vars(replace(loop, body=(*others, store)))
        staged = StagedStore(**fields, destination=region, staging=staging_for(loop, dtype, columns))
        return _where_possible(
            context, all_of([whole, _starts_inside(context, _atom_of(region, columns))]), staged, loop
        )

    return context.transform(body, rule), decided


def _starts_inside(context: Context, atom: Region) -> Expr:
    """TMA clips a store at the tensor's end, but not at its start: an atom must lie wholly before that, or after."""
    sides = zip(atom.starts, atom.extents, strict=True)
    return all_of(binary("<=", 0, start) for start, extent in sides if not context.ranges.is_multiple(start, extent))


def _where_possible(context: Context, condition: Expr, by_tma: Stmt, plainly: Stmt) -> Block:
    # The fence orders the plain stores before those that TMA may make to the same place in a later iteration.
    return context.when(condition, [by_tma], [plainly, call("fence_proxy_async_global")])


def _atom_of(region: Region, columns: int, corner: tuple[Expr, ...] | None = None) -> Region:
    sizes = dict(zip(region.axes, (_WARP_ROWS, columns), strict=True))
    extents = tuple(sizes.get(axis, 1) for axis in range(len(region.extents)))
    return Region(region.buffer, region.element(corner) if corner else region.starts, extents)


def lower_staged_store(context: Context, loop: StagedStore) -> Block:
    """Each warp works alone, through its own slots of the staging buffer in turn, so no barrier is needed."""
    staging, (row, column) = loop.staging, loop.vars
    rows, columns = staging.static_shape
    slots, registers = rows // (context.threads // WARP * _WARP_ROWS), columns // 2
    *others, store = loop.body
    assert isinstance(store, Store | Atomic)
    function = "tma_store" if isinstance(store, Store) else "tma_reduce_add"
    leads, sync = Call("elect", (), boolean), call("sync_warp", site(store, staging))

    atoms = loop.layout.register_count // registers
    # The slot must have been read; and the same swizzle atom of an earlier iteration, which may be the same place,
    # written.
    waits = ([call("tma_wait", template=(atoms - 1,))] if isinstance(store, Store) else []) + [
        call("tma_wait_read", template=(slots - 1,))
    ]

    def each_atom(atom: Expr) -> Block:
        top = (context.warp * slots + atom % slots) * _WARP_ROWS
        gather = Store(staging, (top + row % _WARP_ROWS, column % columns), store.value, location=store.location)
        iterations = ByLayout(context, replace(loop, body=(*others, gather)), registers)
        corner = loop.layout.element(context.warp * WARP, atom * registers)
        layout = SharedLayout((_WARP_ROWS, columns), staging.dtype.bytes, SharedLayout.of(staging).swizzle)
        (box,) = tma.boxes(context, _atom_of(loop.destination, columns, corner), layout)
        write = call(function, box.tensor_map, address(staging, top * columns), site(store, staging), *box.coordinates)
        inside = all_of(binary("<=", 0, coordinate) for coordinate in box.coordinates)
        return (
            *context.when(leads, waits),
            sync,
            *lower_iterations(iterations, atom * registers),
            call("fence_proxy_async"),
            sync,
            *context.when(leads, [*context.when(inside, [write]), call("tma_commit")]),
        )

    return context.loop("swizzle atom", atoms, each_atom)
