"""Tells a matmul where its operands' padding begins, and lets it read them where they lie."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.backends.cpu.nodes import LoadedGemm, OperandCopy, Prefetch
from tile_dsl.ir.expr import Buffer
from tile_dsl.ir.stmt import Allocate, Block, Copy, Fill, For, Gemm, If, Launch, Let, Stmt, Store
from tile_dsl.ir.visit import map_blocks, walk


def mark_operand_copies(launch: Launch) -> Launch:
    """Pairs copies from tensors with the matmuls that take those whole tiles, where neither changes in between."""
    reads = Counter(buffer for own in map(own_effects, walk(launch.body)) for buffer in own.reads | own.updates)

    def mark(block: Block) -> Block:
        marked = [map_blocks(stmt, mark) for stmt in block]
        loaded: dict[Buffer, tuple[int, Copy]] = {}
        users: dict[tuple[int, Copy], list[Gemm]] = defaultdict(list)
        for position, stmt in enumerate(block):
            if isinstance(stmt, Copy) and _loads_matrix(stmt):
                loaded[stmt.destination.buffer] = position, stmt
            elif isinstance(stmt, Gemm):
                operands = stmt.a, stmt.b
                tiles = {each.buffer for each in operands} - {each.buffer for each in operands if not each.is_whole}
                for tile in tiles & loaded.keys():
                    users[loaded[tile]].append(stmt)
                a, b = (each.buffer in tiles & loaded.keys() for each in operands)
                marked[position] = LoadedGemm(**vars(stmt), loaded=(a, b)) if a or b else stmt
                loaded.pop(stmt.c.buffer, None)
            elif _only_changes_tiles(stmt):
                for tile in effects([stmt]).changed:
                    loaded.pop(tile, None)
            else:
                loaded.clear()
        for (position, copy), gemms in users.items():
            tile = copy.destination.buffer
            in_place = reads[tile] == len(gemms) and not any(_is_transposed_a(tile, gemm) for gemm in gemms)
            marked[position] = OperandCopy(**vars(copy), in_place=in_place and tile.dtype == copy.source.buffer.dtype)
        return tuple(marked)

    return replace(launch, body=mark(launch.body))


def _only_changes_tiles(stmt: Stmt) -> bool:
    """Whether it leaves tensors alone, and lets no other thread or block have a turn."""
    is_plain = all(
        isinstance(each, Let | Allocate | Store | Fill | Copy | For | If | Prefetch) for each in walk([stmt])
    )
    return is_plain and all(buffer.scope != "global" for buffer in effects([stmt]).changed)


def _loads_matrix(copy: Copy) -> bool:
    tile = copy.destination
    return (
        copy.source.buffer.scope == "global"
        and tile.is_whole
        and len(tile.extents) == len(tile.shape) == 2
        and tile.buffer.scope != "global"
    )


def _is_transposed_a(tile: Buffer, gemm: Gemm) -> bool:
    return gemm.a.buffer is tile and gemm.transpose_a
