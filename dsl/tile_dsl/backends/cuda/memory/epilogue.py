"""Stores to global memory: of shared tiles by TMA, and of accumulators by way of shared memory."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from itertools import combinations, starmap

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.analysis.subscripts import are_apart, plane_of
from tile_dsl.backends.cuda.context import Context, Decisions
from tile_dsl.backends.cuda.layout.algebra import Layout
from tile_dsl.backends.cuda.layout.iterations import ByLayout
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.backends.cuda.lower.loops import lower_iterations
from tile_dsl.backends.cuda.memory import tma
from tile_dsl.backends.cuda.memory.addressing import element_address, stage_offset
from tile_dsl.backends.cuda.memory.stacked import box_of, part_of
from tile_dsl.backends.cuda.mma.wgmma import Split
from tile_dsl.backends.cuda.nodes import BulkStore, LaidOut, Mma, StagedStore, address, call, site
from tile_dsl.ir.dtypes import DType, boolean
from tile_dsl.ir.expr import TRUE, Buffer, Call, Expr, Load, all_of, as_expr, binary, bounds_checks, tile_buffer
from tile_dsl.ir.stmt import Allocate, Atomic, Block, Copy, If, Let, Region, Stmt, Store
from tile_dsl.ir.visit import find_all, inner_variables, loads, loads_of, transform, variables, walk
from tile_dsl.targets.architectures import WARP
from tile_dsl.transforms.masks import Origins, holds_throughout

_WARP_ROWS = 16
_SMALLEST_BULK_BYTES = 2048  # below this, plain stores are done before TMA has started


def _orders_memory(body: Block) -> bool:
    return any(isinstance(stmt, Atomic) and stmt.is_ordered for stmt in walk(body))


def _written_in_one_place(body: Block) -> set[Buffer]:
    """TMA writes are not ordered with ordinary accesses, so they go only to elements that nothing else touches."""
    if _orders_memory(body):
        return set()
    everything, planes = effects(body), defaultdict(list)
    for stmt in walk(body):
        for buffer in own_effects(stmt).touched:
            planes[buffer].append(plane_of(stmt))
    return {
        buffer
        for buffer in everything.writes - everything.reads
        if buffer.scope == "global" and all(starmap(are_apart, combinations(planes[buffer], 2)))
    }


def _only_added_to(body: Block) -> set[Buffer]:
    """Additions whose old values nobody asks for may land in any order."""
    if _orders_memory(body):
        return set()
    everything = effects(body)
    ordered = {stmt.buffer for stmt in find_all(body, Atomic) if stmt.op != "add" or stmt.previous}
    return {
        buffer
        for buffer in everything.updates - everything.reads - everything.writes - ordered
        if buffer.scope == "global"
    }


def gather_results(context: Context, body: Block) -> Block:
    """Sends a 16-bit result of mma.sync through shared memory. From registers, a warp writes only 16 bytes of a row."""
    results = {stmt.c.buffer for stmt in find_all(body, Mma)}

    def rule(copy: Stmt) -> Stmt | Block:
        if not (isinstance(copy, Copy) and copy.source.buffer in results and copy.source.is_whole):
            return copy
        result, tensor = copy.source.buffer, copy.destination.buffer
        is_wide = copy.destination.extents[-1:] == copy.source.extents[-1:] and context.has_dense_rows(tensor)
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
        if loads_of(stmt) or tma.obstacle(context, stmt.destination, tile, stores=True):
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
    buffers: dict[tuple[object, ...], Buffer] = {}

    def staging_for(loop: LaidOut, dtype: DType, atom: tuple[int, int]) -> tuple[Buffer, Buffer]:
        """Warps use their slots in the same turn whatever the type, so stores whose slots are alike share memory."""
        atoms = loop.layout.register_count * WARP // math.prod(atom)
        slots = max(count for count in range(1, context.budget.staging_atoms + 1) if atoms % count == 0)
        shape = context.threads // WARP * slots * atom[0], atom[1]
        staging = tile_buffer("staging", shape, dtype, "shared", loop.location)
        staging = buffers.setdefault((dtype, shape, context.members), staging)
        return staging, buffers.setdefault((math.prod(atom) * dtype.bytes, slots, context.members), staging)

    def rule(loop: Stmt) -> Stmt | Block:
        if not isinstance(loop, LaidOut) or len(loop.vars) != 2 or not context.budget.staging_atoms:
            return loop
        *others, store = loop.body
        mask: Expr = TRUE
        if isinstance(store, If) and len(store.body) == 1 and not store.orelse:
            mask, store = store.condition, store.body[0]
        if not isinstance(store, Store | Atomic) or not all(isinstance(stmt, Let | Store) for stmt in others):
            return loop
        inner = inner_variables(others)
        origins = Origins(context.ranges, inner | set(loop.vars))
        store, mask = replace(store, indices=tuple(map(origins.bounded, store.indices))), origins.in_mask(mask)
        whole = holds_throughout(loop, all_of([*origins.tests, mask]), context.ranges)
        dtype = store.buffer.dtype
        is_summed = store.buffer in summed and dtype.is_float
        if not (is_summed or store.buffer in free) or dtype.bits not in (16, 32):
            return loop
        shape = _atom_shape(loop.layout, context.threads, dtype)
        if shape is None or whole is None or uniformity.differs(whole):
            return loop
        region = box_of(loop, store.buffer, store.indices, context.ranges, inner)
        if region is None or uniformity.differs(*region.starts) or loads(whole) or variables(whole) & inner:
            return loop
        if (atom := part_of(region, shape, region.starts)) is None:
            return loop
        if reason := tma.obstacle(context, atom, tile_buffer("swizzle atom", shape, dtype, "shared"), stores=True):
            decided.remark(f"{store.buffer.name} is written without TMA: {reason}.", store.location)
            is_along_rows = context.has_dense_rows(store.buffer) and region.extents[-1] > 1
            if not context.architecture.has_tma or not is_along_rows or is_summed:
                return loop
        staging, memory = staging_for(loop, dtype, shape)
        fields = vars(replace(loop, body=(*others, store)))
        staged = StagedStore(**fields, destination=region, staging=staging, memory=memory, by_tma=not reason)
        if reason:
            return context.when(whole, [staged], [loop])
        return _where_possible(context, all_of([whole, _starts_inside(context, atom)]), staged, loop)

    return context.transform(body, rule), decided


def _atom_shape(layout: Layout, threads: int, dtype: DType) -> tuple[int, int] | None:
    """What a warp stages at a time, if `layout` is that of a wgmma's accumulator, or the transpose."""
    for is_swapped, held in enumerate((layout, layout.transposed())):
        split = Split.of(held.shape[0], held.shape[1], threads)
        if split and held == split.accumulator_layout():
            lengths = (size // dtype.bytes for size in (128, 64, 32))
            length = next((count for count in lengths if split.columns % count == 0), None)
            return None if length is None else (length, _WARP_ROWS) if is_swapped else (_WARP_ROWS, length)
    return None


def _starts_inside(context: Context, atom: Region) -> Expr:
    """TMA clips a store at the tensor's end, but not at its start: an atom must lie wholly before that, or after."""
    sides = zip(atom.starts, atom.extents, strict=True)
    return all_of(binary("<=", 0, start) for start, extent in sides if not context.ranges.is_multiple(start, extent))


def _where_possible(context: Context, condition: Expr, by_tma: Stmt, plainly: Stmt) -> Block:
    # The fence orders the plain stores before those that TMA may make to the same place in a later iteration.
    return context.when(condition, [by_tma], [plainly, call("fence_proxy_async_global")])


def atoms_of(context: Context, loop: StagedStore) -> int:
    """How many each warp stores. It commits a group for each."""
    shape = _atom_shape(loop.layout, context.threads, loop.staging.dtype)
    assert shape is not None
    return loop.layout.register_count * WARP // math.prod(shape)


def lower_staged_store(context: Context, loop: StagedStore) -> Block:
    """Each warp works alone, through its own slots of the staging buffer in turn, so no barrier is needed."""
    staging, (row, column) = loop.staging, loop.vars
    shape = _atom_shape(loop.layout, context.threads, staging.dtype)
    assert shape is not None
    (rows, columns), registers = shape, math.prod(shape) // WARP
    slots, atoms = staging.static_shape[0] // (context.threads // WARP * rows), atoms_of(context, loop)
    *others, store = loop.body
    assert isinstance(store, Store | Atomic)
    leads, sync = Call("elect", (), boolean), call("sync_warp", site(store, staging))
    # The slot must have been read; and the same swizzle atom of an earlier iteration, which may be the same place,
    # written.
    waits = [call("tma_wait", template=(atoms - 1 + loop.groups_between,))] if isinstance(store, Store) else []
    waits.append(call("tma_wait_read", template=(slots - 1,)))

    def by_tma(top: Expr, atom: Region) -> Block:
        (box,) = tma.boxes(context, atom, SharedLayout(shape, staging.dtype.bytes, SharedLayout.of(staging).swizzle))
        function = "tma_store" if isinstance(store, Store) else "tma_reduce_add"
        write = call(function, box.tensor_map, address(staging, top * columns), site(store, staging), *box.coordinates)
        inside = all_of(binary("<=", 0, coordinate) for coordinate in box.coordinates)
        issue = context.when(leads, [*context.when(inside, [write]), call("tma_commit")])
        return call("fence_proxy_async"), sync, *issue

    def by_lanes(top: Expr, atom: Region) -> Block:
        """Adjacent lanes store adjacent elements. The empty group keeps the count of slots that TMA may be reading."""
        values = tile_buffer(f"{store.buffer.name}_out", [registers], staging.dtype, "local")

        def place(number: Expr) -> tuple[Expr, Expr]:
            flat = number * WARP + context.thread % WARP
            return flat // columns, flat % columns

        def read(number: Expr) -> Block:
            down, along = place(number)
            return (Store(values, (number,), Load(staging, (top + down, along), store.location)),)

        def write(number: Expr) -> Block:
            return (replace(store, indices=atom.element(place(number)), value=Load(values, (number,))),)

        corners = (atom.element((as_expr(end * (rows - 1)), as_expr(end * (columns - 1)))) for end in (0, 1))
        is_inside = all_of(check for corner in corners for check in bounds_checks(atom.buffer, corner))
        writes = (context.loop("r", registers, body) for body in (lambda r: (_unchecked(context, *write(r)),), write))
        moves = *context.loop("r", registers, read), *context.when(is_inside, *writes)
        return sync, Allocate(values), *moves, sync, *context.when(leads, [call("tma_commit")])

    def each_atom(number: Expr) -> Block:
        top = (context.warp * slots + number % slots) * rows
        gather = Store(staging, (top + row % rows, column % columns), store.value, location=store.location)
        iterations = ByLayout(context, replace(loop, body=(*others, gather)), registers)
        corner = loop.layout.element(context.warp * WARP, number * registers)
        atom = part_of(loop.destination, shape, loop.destination.element(corner))
        assert atom
        gathered = lower_iterations(iterations, number * registers)
        return *context.when(leads, waits), sync, *gathered, *(by_tma if loop.by_tma else by_lanes)(top, atom)

    return context.loop("swizzle atom", atoms, each_atom)


def _unchecked(context: Context, store: Stmt) -> Stmt:
    assert isinstance(store, Store)
    place = element_address(context, store.buffer, store.indices, store.location)
    return call("store", place, store.value, site(store, store.buffer))
