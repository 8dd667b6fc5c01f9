"""Finds the copies that TMA can do. It needs no masks and no address arithmetic, whatever the sizes."""

from __future__ import annotations

from tile_dsl.analysis.effects import effects
from tile_dsl.backends.interface import Assumptions, TensorMapArgument
from tile_dsl.backends.triton.lanes import padded
from tile_dsl.ir.dtypes import boolean, int32, int64
from tile_dsl.ir.expr import Buffer, cast, known_int
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import Block, Copy, For, Gemm, Program, Region
from tile_dsl.ir.visit import find_all, walk

_MOST_AXES = 5
_LONGEST_SIDE = 256
_SHORTEST_ROW_BYTES = 32


def described_copies(program: Program, body: Block, ranges: Ranges, assumptions: Assumptions) -> set[Copy]:
    """Loads of whole operands of pipelined matmuls, from tensors that the launch does not change."""
    aligned = {tensor for tensor, is_aligned in zip(program.tensors, assumptions.aligned, strict=True) if is_aligned}
    usable = aligned - effects(body).changed
    pipelined = walk(loop for loop in find_all(body, For) if loop.stages)
    operands = {region.buffer for stmt in pipelined if isinstance(stmt, Gemm) for region in (stmt.a, stmt.b)}
    # Triton's lowering of TMA can fail on a tile that is multiplied by itself.
    operands -= {stmt.a.buffer for stmt in find_all(body, Gemm) if stmt.a.buffer is stmt.b.buffer}
    return {
        copy
        for copy in find_all(body, Copy)
        if copy.source.buffer in usable
        and copy.destination.buffer in operands
        and copy.destination.is_whole
        and copy.source.buffer.dtype == copy.destination.buffer.dtype != boolean
        and _is_box(copy.source, ranges)
    }


def descriptor_argument(program: Program, tensor: Buffer, box: tuple[int, ...]) -> TensorMapArgument:
    strides = tuple(cast(stride, int64) * tensor.dtype.bytes for stride in tensor.strides[-2::-1])
    return TensorMapArgument(program.tensors.index(tensor), tensor.dtype, tensor.shape[::-1], strides, box[::-1], 0)


def _is_box(region: Region, ranges: Ranges) -> bool:
    tensor, unit = region.buffer, 16 // region.buffer.dtype.bytes
    if region.is_masked or len(region.shape) != 2 or len(tensor.shape) > _MOST_AXES:
        return False
    *outer, last = (known_int(stride) for stride in tensor.strides)
    return (
        last in (None, 1)
        and all(stride is None or (stride > 0 and stride % unit == 0) for stride in outer)
        and all(size.dtype == int32 for size in (*tensor.shape, *region.starts))
        and all(extent == padded(extent) <= _LONGEST_SIDE for extent in region.extents)
        and region.extents[-1] * tensor.dtype.bytes >= _SHORTEST_ROW_BYTES
        and region.shape[0] >= 8
        and ranges.is_multiple(region.starts[-1], unit)
    )
