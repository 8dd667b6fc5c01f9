"""A persistent Triton GEMM with ReLU, on TMA descriptors: the rival that a Triton user would write for Hopper."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

DEPTH = 64
GROUP_ROWS = 8


@triton.jit
def tile_origin(tile, tile_rows, tile_columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP_ROWS: tl.constexpr):
    """Tiles are walked in groups of rows, so that neighbours in time share operands in L2."""
    first = tile // (GROUP_ROWS * tile_columns) * GROUP_ROWS
    height = min(GROUP_ROWS, tile_rows - first)
    within = tile % (GROUP_ROWS * tile_columns)
    return (first + within % height) * ROWS, within // height * COLUMNS


@triton.jit
def kernel(a, b, c, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, GROUP_ROWS: tl.constexpr):
    tile_rows, tile_columns, steps = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS), tl.cdiv(k, DEPTH)
    blocks = tl.num_programs(0)
    # The store counts tiles by itself, which lets Triton start the next tile's loads under it.
    finished = tl.program_id(0) - blocks
    for tile in tl.range(tl.program_id(0), tile_rows * tile_columns, blocks, flatten=True):
        row, column = tile_origin(tile, tile_rows, tile_columns, ROWS, COLUMNS, GROUP_ROWS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(steps):
            total = tl.dot(a.load([row, step * DEPTH]), b.load([step * DEPTH, column]), total)
        finished += blocks
        top, left = tile_origin(finished, tile_rows, tile_columns, ROWS, COLUMNS, GROUP_ROWS)
        # Storing by halves leaves shared memory for one more stage.
        first, second = tl.maximum(total, 0.0).reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        c.store([top, left], first.to(c.dtype))
        c.store([top, left + COLUMNS // 2], second.to(c.dtype))


def matmul_relu(a: torch.Tensor, b: torch.Tensor, rows: int, columns: int, stages: int, warps: int) -> torch.Tensor:
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    boxes = [(a, [rows, DEPTH]), (b, [DEPTH, columns]), (c, [rows, columns // 2])]
    descriptors = [TensorDescriptor.from_tensor(tensor, box) for tensor, box in boxes]
    tiles = triton.cdiv(m, rows) * triton.cdiv(n, columns)
    blocks = min(tiles, torch.cuda.get_device_properties(a.device).multi_processor_count)
    kernel[(blocks,)](*descriptors, m, n, k, rows, columns, DEPTH, GROUP_ROWS, num_stages=stages, num_warps=warps)
    return c
