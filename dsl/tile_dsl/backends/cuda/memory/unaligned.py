"""Pipelines copies whose rows start at any address.

cp.async brings the aligned chunks that hold each row into stages of their own. Where the copy stood, threads then
shift the rows into the tile.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tile_dsl.backends.cuda.context import VECTOR_BYTES, Context
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.backends.cuda.layout.vectors import can_realign_loads
from tile_dsl.backends.cuda.memory.addressing import element_address
from tile_dsl.backends.cuda.nodes import Address, CopyAhead, address, call, site
from tile_dsl.ir.dtypes import int32
from tile_dsl.ir.errors import Location
from tile_dsl.ir.expr import (
    Buffer,
    Call,
    Expr,
    all_of,
    as_expr,
    binary,
    bounds_checks,
    cast,
    select,
    tile_buffer,
    unravelled,
)
from tile_dsl.ir.stmt import Allocate, Block, Copy, Effects, Region, Stmt
from tile_dsl.transforms.elementwise import within_limits


@dataclass(frozen=True)
class Chunks(Region):
    """The aligned chunks that hold a box's rows: one more than the rows' length, which the last extent includes."""


@dataclass(frozen=True, eq=False)
class Realign(Stmt):
    """Fills `tile` from the `chunks` of `source`, whose addresses say how far each row is shifted."""

    source: Region
    chunks: Buffer
    tile: Buffer

    def effects(self) -> Effects:
        return Effects.of([self.chunks], [self.tile])


def can_realign(context: Context, copy: Copy) -> bool:
    source, tile = copy.source, copy.destination.buffer
    return (
        context.budget.adds_tiles
        and type(source) is Region
        and copy.destination.is_whole
        and source.buffer.dtype == tile.dtype
        and can_realign_loads(context, source.buffer)
        and source.extents[-1:] == tile.static_shape[-1:]
        and source.extents[-1] * tile.dtype.bytes % VECTOR_BYTES == 0
        and context.ranges.bounds(source.starts[-1])[0] >= 0
    )


def in_chunks(copy: Copy) -> tuple[Copy, Realign]:
    source, tile = copy.source, copy.destination.buffer
    length = source.extents[-1] + VECTOR_BYTES // tile.dtype.bytes
    chunks = tile_buffer(f"{tile.name}_chunks", (*tile.static_shape[:-1], length), tile.dtype, "shared", tile.location)
    around = Chunks(source.buffer, source.starts, (*source.extents[:-1], length), source.limits)
    return replace(copy, source=around, destination=Region.whole(chunks)), Realign(
        source, chunks, tile, location=copy.location
    )


def _each_vector(context: Context, region: Region, body: Callable[[tuple[Expr, ...]], Block]) -> Block:
    """Deals the region's vectors to the threads in turn. `body` takes the offsets of one."""
    width = VECTOR_BYTES // region.buffer.dtype.bytes
    *sizes, length = region.shape
    vectors = math.prod(region.shape) // width

    def one(iteration: Expr) -> Block:
        number = iteration * context.threads + context.thread
        _, *outer, vector = unravelled(number, (*sizes, length // width))
        offsets = *outer, vector * width
        return context.when(binary("<", number, vectors), body(tuple(map(context.simplify, offsets))))

    return context.loop("v", -(-vectors // context.threads), one)


def _row_address(context: Context, source: Region, offsets: tuple[Expr, ...], location: Location | None) -> Address:
    return element_address(context, source.buffer, source.element((*offsets[:-1], as_expr(0))), location)


def lower_chunks_ahead(context: Context, copy: CopyAhead) -> Block:
    source, chunks = copy.source, copy.destination.buffer
    tensor, layout, width = source.buffer, SharedLayout.of(chunks), VECTOR_BYTES // chunks.dtype.bytes

    def one(offsets: tuple[Expr, ...]) -> Block:
        row, count = source.element((*offsets[:-1], as_expr(0))), as_expr(source.extents[-1] - width)
        if not copy.is_inside:
            for end in (tensor.shape[-1], *(limit for limit in source.limits[-1:] if limit is not None)):
                count = cast(binary("min", count, end - row[-1]), int32)
            count = select(
                all_of([copy.exists, *bounds_checks(tensor, row), within_limits(source, row)]), count, as_expr(0)
            )
        place = copy.stage * (layout.bytes // chunks.dtype.bytes) + layout.offset(copy.destination.element(offsets))
        origin = _row_address(context, source, offsets, copy.location)
        return (
            call("copy_chunk_async", address(chunks, place), origin, offsets[-1] // width, count, site(copy, chunks)),
        )

    return _each_vector(context, source, one)


def lower_realign(context: Context, stmt: Realign) -> Block:
    tile, width = stmt.tile, VECTOR_BYTES // stmt.tile.dtype.bytes
    held, values = (tile_buffer(f"{tile.name}_in", [count * width], tile.dtype, "local") for count in (2, 1))

    def one(offsets: tuple[Expr, ...]) -> Block:
        *outer, column = Region.whole(tile).element(offsets)

        def at(buffer: Buffer, further: int = 0) -> Address:
            return element_address(context, buffer, (*outer, column + further), stmt.location)

        shift = Call("misalignment", (_row_address(context, stmt.source, offsets, stmt.location),), int32)
        where = site(stmt, tile)
        return (
            Allocate(held),
            Allocate(values),
            *(call("load_vector", address(held, n), at(stmt.chunks, n), where, template=(width,)) for n in (0, width)),
            call("realign", address(values), address(held), shift),
            call("store_vector", at(tile), address(values), where, template=(width,)),
        )

    return _each_vector(context, stmt.source, one)
