"""Keeps as float32 the narrow operands that a kernel works out for a matmul, which would only widen them again."""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.analysis.effects import own_effects
from tile_dsl.ir.dtypes import float32
from tile_dsl.ir.expr import Buffer, cast
from tile_dsl.ir.stmt import Allocate, Block, Copy, Gemm, Region, Stmt, Store
from tile_dsl.ir.visit import loads_of, transform, walk


def widen_operands(body: Block) -> Block:
    """Values are still rounded to the tile's own dtype. A matmul's operands have one width, so both change or none."""
    statements = list(walk(body))
    pairs = [{stmt.a.buffer, stmt.b.buffer} for stmt in statements if isinstance(stmt, Gemm)]
    computed = {stmt.buffer for stmt in statements if isinstance(stmt, Store) and stmt.buffer.dtype.is_narrow_float}
    tiles = {tile for pair in pairs if pair & computed for tile in pair}
    for stmt in statements:
        tiles -= _needs_own_dtype(stmt)
    while split := [pair for pair in pairs if pair & tiles and pair - tiles]:
        tiles = tiles.difference(*split)
    wide = {tile: replace(tile, dtype=float32) for tile in tiles}

    def moved(region: Region) -> Region:
        return replace(region, buffer=wide[region.buffer])

    def widen(stmt: Stmt) -> Stmt:
        match stmt:
            case Allocate() if stmt.buffer in wide:
                return replace(stmt, buffer=wide[stmt.buffer])
            case Store() if stmt.buffer in wide:
                return replace(stmt, buffer=wide[stmt.buffer], value=cast(stmt.value, float32))
            case Copy() if stmt.destination.buffer in wide:
                return replace(stmt, destination=moved(stmt.destination))
            case Gemm() if stmt.a.buffer in wide:
                return replace(stmt, a=moved(stmt.a), b=moved(stmt.b))
        return stmt

    return transform(body, widen) if wide else body


def _needs_own_dtype(stmt: Stmt) -> set[Buffer]:
    loaded = {load.buffer for load in loads_of(stmt)}
    match stmt:
        case Store():
            return loaded
        case Copy() if stmt.source.buffer.dtype == stmt.destination.buffer.dtype:
            return loaded | {stmt.source.buffer}
        case Gemm():
            return loaded | {stmt.c.buffer}
    return set(own_effects(stmt).touched)
