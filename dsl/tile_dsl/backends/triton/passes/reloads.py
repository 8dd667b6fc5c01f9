"""Loads an operand again on each iteration of a loop, where keeping it would fill the registers.

Triton keeps an operand that no iteration changes in registers, and spills other things to make room. A load from the
cache moves far fewer bytes than those spills do.
"""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.ir.expr import Buffer, Var
from tile_dsl.ir.stmt import Block, Break, Continue, Copy, For, Gemm, Stmt
from tile_dsl.ir.visit import contains, find_all, loads_of, map_blocks, transform, walk
from tile_dsl.targets.architectures import Architecture


def reload_operands(body: Block, architecture: Architecture) -> tuple[Block, set[Var]]:
    """Also returns the variables of the loops from which Triton must not hoist those loads again."""
    changed = effects(body).changed
    loops: set[Var] = set()

    def feeds(copy: Copy, later: Block) -> tuple[For, Gemm] | None:
        """The only other statement that touches the tile, if that is a matmul in a later loop."""
        tile = copy.destination.buffer
        if not can_move(copy, changed):
            return None
        others = [stmt for stmt in walk(body) if stmt is not copy and tile in own_effects(stmt).touched]
        if len(others) != 1 or not isinstance(matmul := others[0], Gemm) or matmul.c.buffer is tile:
            return None
        around = (loop for loop in find_all(later, For) if any(s is matmul for s in loop.body))
        return next(((loop, matmul) for loop in around), None)

    def visit(block: Block) -> Block:
        found = {s: use for at, s in enumerate(block) if isinstance(s, Copy) and (use := feeds(s, block[at + 1 :]))}
        held = sum(_registers(copy.destination.buffer, matmul, architecture) for copy, (_, matmul) in found.items())
        if 2 * held < architecture.registers:
            return tuple(map_blocks(stmt, visit) for stmt in block)
        loops.update(loop.var for loop, _ in found.values())

        def rule(stmt: Stmt) -> Block:
            if isinstance(stmt, For) and stmt.var in loops:
                return (replace(stmt, body=_loaded_late(stmt.body, changed)),)
            return (*(copy for copy, (_, matmul) in found.items() if matmul is stmt), stmt)

        return transform(tuple(stmt for stmt in block if stmt not in found), rule)

    # Warpgroups read their operands from shared memory.
    return (body if architecture.has_warpgroups else visit(body)), loops


def can_move(copy: Copy, changed: frozenset[Buffer]) -> bool:
    source = copy.source.buffer
    return source.scope == "global" and source not in changed and not loads_of(copy)


def _loaded_late(block: Block, changed: frozenset[Buffer]) -> Block:
    """Each operand is loaded just before its first matmul. Triton 3.6 brings it to registers where it is loaded."""
    if contains(block, Break, Continue):
        return block
    ordered = list(block)
    for copy in (stmt for stmt in block if isinstance(stmt, Copy) and can_move(stmt, changed)):
        later = ordered[ordered.index(copy) + 1 :]
        user = next((stmt for stmt in later if copy.destination.buffer in effects([stmt]).touched), None)
        if isinstance(user, Gemm) and copy.destination.buffer.scope != "global":
            ordered.remove(copy)
            ordered.insert(ordered.index(user), copy)
    return tuple(ordered)


def _registers(tile: Buffer, matmul: Gemm, architecture: Architecture) -> int:
    """The least that a thread holds: its share of one matrix instruction's rows, for the whole depth."""
    size = architecture.matrix_shape[0] * matmul.sizes[2] * tile.dtype.bytes * architecture.operand_copies
    return size // (4 * architecture.wave)
