"""Turns matmuls whose operands would fill the registers into loops over slices of their depth.

On RDNA, and for float32 with no matrix instruction, a thread holds whole rows of both operands at once. A block cannot
be sliced by a loop's variable, so the slices are loaded from the tensors that the operands were copied from.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.backends.triton.passes.reloads import can_move
from tile_dsl.ir.dtypes import bfloat16, float16, float32
from tile_dsl.ir.expr import FALSE, TRUE, Buffer, Var, as_expr, const, tile_buffer
from tile_dsl.ir.stmt import Allocate, Block, Copy, Fill, For, Gemm, Region, Stmt
from tile_dsl.ir.visit import map_blocks, transform, walk
from tile_dsl.targets.architectures import Architecture

_SLICE_BYTES = 128


@dataclass(frozen=True, eq=False)
class RolledLoop(For):
    """LLVM must not learn its count. Unrolled, every iteration's loads would come before the first multiplication."""


def slice_deep_matmuls(body: Block, architecture: Architecture, allow_tf32: bool) -> Block:
    in_whole_rows = {float16, bfloat16} if architecture.operand_copies > 1 else set()
    if not (architecture.has_float32_matrices or (allow_tf32 and architecture.has_tf32)):
        in_whole_rows.add(float32)
    changed = effects(body).changed
    writers = Counter(buffer for stmt in walk(body) for buffer in own_effects(stmt).changed)
    replaced: set[Copy] = set()

    def is_sole_origin(copy: Copy) -> bool:
        tile = copy.destination
        is_matrix = tile.is_whole and tile.extents == tile.shape and len(tile.shape) == 2
        return is_matrix and writers[tile.buffer] == 1 and can_move(copy, changed)

    def can_slice(matmul: Gemm) -> bool:
        is_plain = matmul.clear in (TRUE, FALSE) and matmul.a.is_whole and matmul.b.is_whole
        has_types = matmul.a.buffer.dtype in in_whole_rows and matmul.c.buffer.dtype == float32
        return is_plain and has_types and _row_bytes(matmul) % _SLICE_BYTES == 0 and _row_bytes(matmul) > _SLICE_BYTES

    def visit(block: Block, origins: dict[Buffer, Copy]) -> Block:
        """`origins` are the copies that always run before the block."""
        origins = dict(origins)
        # LLVM may load the operands of all the block's matmuls before it multiplies any.
        deep = [stmt for stmt in block if isinstance(stmt, Gemm) and can_slice(stmt)]
        if sum(2 * _row_bytes(matmul) // 4 for matmul in deep) < architecture.registers:
            deep = []
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, Copy) and is_sole_origin(stmt):
                origins[stmt.destination.buffer] = stmt
            if isinstance(stmt, Gemm) and stmt in deep and {stmt.a.buffer, stmt.b.buffer} <= origins.keys():
                replaced.update(copies := (origins[stmt.a.buffer], origins[stmt.b.buffer]))
                result += _in_slices(stmt, *copies)
            else:
                result.append(map_blocks(stmt, lambda child: visit(child, origins)))
        return tuple(result)

    body = visit(body, {})
    read = effects(body).reads
    unused = {copy for copy in replaced if copy.destination.buffer not in read}
    return transform(body, lambda stmt: () if stmt in unused else stmt)


def _row_bytes(matmul: Gemm) -> int:
    return matmul.sizes[2] * matmul.a.buffer.dtype.bytes


def _in_slices(matmul: Gemm, left: Copy, right: Copy) -> Block:
    depth, dtype, location = Var("depth"), matmul.a.buffer.dtype, matmul.location
    step = _SLICE_BYTES // dtype.bytes

    def load(copy: Copy, axis: int) -> Copy:
        source = copy.source.narrowed(copy.source.axes[axis], depth, step)
        tile = tile_buffer(
            f"{copy.destination.buffer.name}_slice", source.shape, copy.destination.buffer.dtype, "shared", location
        )
        return replace(copy, source=source, destination=Region.whole(tile))

    a, b = load(left, 0 if matmul.transpose_a else 1), load(right, 1 if matmul.transpose_b else 0)
    tiles = Allocate(a.destination.buffer), Allocate(b.destination.buffer)
    iteration = (*tiles, a, b, replace(matmul, a=a.destination, b=b.destination, clear=FALSE))
    loop = RolledLoop(depth, as_expr(0), as_expr(matmul.sizes[2]), iteration, step=step, location=location)
    return (Fill(matmul.c, const(0, float32), location=location), loop) if matmul.clear == TRUE else (loop,)
