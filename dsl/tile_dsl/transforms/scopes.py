"""Narrows the scopes of tiles that a loop fills afresh on each iteration."""

from __future__ import annotations

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.ir.expr import TRUE, Buffer, Expr, Var, as_int
from tile_dsl.ir.stmt import Allocate, Block, Copy, For, Gemm, If, Parallel, Reduce, Stmt, Store, While
from tile_dsl.ir.visit import map_blocks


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
            extents: dict[Expr, int] = dict(zip(stmt.vars, map(as_int, stmt.extents), strict=True))
            for store in (inner for inner in stmt.body if isinstance(inner, Store) and inner.buffer is tile):
                sides = [
                    (index, size) for index, size in zip(store.indices, tile.static_shape, strict=True) if size > 1
                ]
                spans = all(isinstance(index, Var) and extents.get(index) == size for index, size in sides)
                if spans and len(dict(sides)) == len(sides):
                    return True
    return False
