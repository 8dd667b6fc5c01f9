"""What the GEMMs share: the description of a tile, the order of the tiles, and the end of split-K."""

from typing import Any, NamedTuple

import tile_dsl.language as T

_SUM_ROWS, _SUM_COLUMNS = 4, 128
_SUM_SPLITS = 8  # that are loaded together, since the launch does little but wait for them


class Tile(NamedTuple):
    """A block computes `m` by `n` of the result, and takes `k` of the sum in each iteration of its mainloop."""

    m: int
    n: int
    k: int
    stages: int
    threads: int
    split_k: bool = False  # several blocks share the sum for a tile, and a second launch adds their parts
    swap: bool = False  # it is multiplied as its transpose: tensor cores want many rows, but take few columns


class Place(NamedTuple):
    """Of a tile in the result, counted in tiles."""

    row: Any
    column: Any


@T.macro
def rasterize(number, rows, group_rows, group_tiles):
    """The place of a tile. Tiles run down groups of rows, so that one wave shares operands in the cache."""
    first = number // group_tiles * group_rows
    height = T.max(T.min(rows - first, group_rows), 1)
    return Place(number % group_tiles % height + first, number % group_tiles // height)


@T.macro
def sum_splits(Parts, epilogue):
    """A launch that adds `Parts[..., split, :, :]` in order, and calls `epilogue(c, top, left, ...)` on each tile."""
    *batch, splits, M, N = Parts.shape
    grid = T.ceildiv(N, _SUM_COLUMNS), T.ceildiv(M, _SUM_ROWS), *batch
    with T.Kernel(*grid, threads=128) as (column, row, *matrix):
        total = T.alloc_fragment((_SUM_ROWS, _SUM_COLUMNS), T.float32)
        top = row * _SUM_ROWS
        left = column * _SUM_COLUMNS
        T.clear(total)
        for first in T.serial(0, splits, _SUM_SPLITS):
            for i, j in T.Parallel(_SUM_ROWS, _SUM_COLUMNS):
                total[i, j] += sum(Parts[(*matrix, first + split, top + i, left + j)] for split in range(_SUM_SPLITS))
        epilogue(total, top, left, *matrix)


@T.macro
def add_bias(c, Bias, left):
    if Bias is not None:
        for i, j in T.Parallel(*c.shape):
            c[i, j] += T.cast(Bias[left + j], T.float32)
