"""Where each tile lives: in a Triton block if its accesses are regular, else in scratch memory."""

from __future__ import annotations

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.backends.triton.lanes import Axes, Lanes, Spread, covered_axes, digits_of
from tile_dsl.ir.errors import Location
from tile_dsl.ir.expr import TRUE, Buffer, Var
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import (
    Allocate,
    Atomic,
    Block,
    Copy,
    For,
    Gemm,
    If,
    Launch,
    Parallel,
    Reduce,
    Stmt,
    Store,
    While,
)
from tile_dsl.ir.visit import child_blocks, loads_of, map_blocks

_LARGEST_TABLE = 256  # elements of a block that may be read at any indices


def tiles_in_memory(launch: Launch, ranges: Ranges) -> dict[Buffer, Location | None]:
    """The tiles that cannot be blocks, each with the first access that is to blame."""
    spread = Spread(launch)
    found: dict[Buffer, Location | None] = {}

    def visit(stmt: Stmt, lanes: Lanes, masked: Axes) -> None:
        for load in loads_of(stmt):
            is_tile = load.buffer.scope != "global" and load.buffer.size > _LARGEST_TABLE
            if is_tile and digits_of(load.buffer, load.indices, lanes, spread, ranges) is None:
                found.setdefault(load.buffer, load.location or stmt.location)
        if isinstance(stmt, Store | Atomic) and stmt.buffer.scope != "global":
            digits = digits_of(stmt.buffer, stmt.indices, lanes, spread, ranges)
            axes = None if digits is None or isinstance(stmt, Atomic) else covered_axes(digits, lanes)
            if axes is None or not (masked | spread(stmt.value)) <= axes:
                found.setdefault(stmt.buffer, stmt.location)
        if isinstance(stmt, Parallel):
            lanes = Lanes.of(stmt)
        elif isinstance(stmt, If):
            masked |= spread(stmt.condition)
        elif isinstance(stmt, While) and (masked or spread(stmt.condition)):
            masked = lanes.axes
        for child in child_blocks(stmt):
            for inner in child:
                visit(inner, lanes, masked)

    for stmt in launch.body:
        visit(stmt, Lanes.of(launch), frozenset())
    return found


def sink_allocations(block: Block) -> Block:
    """Moves each tile into the innermost loop that holds its whole life, so that no loop carries it idly."""
    result = list(block)
    touched = {stmt: effects([stmt]).touched for stmt in block}
    for allocation in (stmt for stmt in block if isinstance(stmt, Allocate)):
        tile = allocation.buffer
        users = [position for position, stmt in enumerate(result) if tile in touched[stmt]]
        if len(users) == 1 and isinstance(user := result[users[0]], For | While) and is_private(user, tile):
            result[users[0]] = moved = map_blocks(user, lambda body, first=allocation: (first, *body) if body else ())  # type: ignore[misc]
            touched[moved] = touched[user]
            result.remove(allocation)
        elif not users:
            result.remove(allocation)
    return tuple(map_blocks(stmt, sink_allocations) for stmt in result)


def is_private(loop: For | While, tile: Buffer) -> bool:
    """Whether no iteration of the loop sees what an earlier one left in the tile."""
    if tile in own_effects(loop).touched:
        return False
    first, *others = (stmt for stmt in loop.body if tile in effects([stmt]).touched)
    return _overwrites(first, tile) or (not others and isinstance(first, For | While) and is_private(first, tile))


def _overwrites(stmt: Stmt, tile: Buffer) -> bool:
    if tile in effects([stmt]).reads:
        return False
    match stmt:
        case Gemm():
            return stmt.c.is_whole and stmt.clear == TRUE
        case Reduce() | Copy():
            return stmt.destination.is_whole
        case Store():
            return tile.size == 1
        case If():
            return all(any(_overwrites(inner, tile) for inner in arm) for arm in (stmt.body, stmt.orelse))
        case Parallel():
            extents = Lanes.of(stmt).extents
            for store in (inner for inner in stmt.body if isinstance(inner, Store) and inner.buffer is tile):
                sides = [
                    (index, size) for index, size in zip(store.indices, tile.static_shape, strict=True) if size > 1
                ]
                spans = all(isinstance(index, Var) and extents.get(index) == size for index, size in sides)
                if spans and len(dict(sides)) == len(sides):
                    return True
    return False
