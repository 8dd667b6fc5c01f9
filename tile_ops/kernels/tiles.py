"""What the GEMMs share: the description of a tile, the order of the tiles, and the end of split-K."""

from typing import Any, NamedTuple

import tile_dsl.language as T

SUM_ROWS, _SUM_COLUMNS = 4, 128
_SUM_SPLITS = 8  # that are loaded together, since the launch does little but wait for them


class Tile(NamedTuple):
    """A block computes `m` by `n` of the result, and takes `k` of the sum in each iteration of its mainloop."""

    m: int
    n: int
    k: int
    stages: int
    threads: int
    split_k: bool = False  # blocks may share the sum for a tile, and a second launch adds their parts
    swap: bool = False  # it is multiplied as its transpose: tensor cores want many rows, but take few columns
    lanes: int = 0  # for very few rows: each result is summed in this many parts, straight from memory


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
def unswapped(accumulator, tile):
    """As `m` by `n`. The threads keep their elements, so nothing moves."""
    if not tile.swap:
        return accumulator
    c = T.alloc_fragment((tile.m, tile.n), T.float32)
    for i, j in T.Parallel(tile.m, tile.n):
        c[i, j] = accumulator[j, i]
    return c


@T.macro
def sum_parts(total, count, part):
    """Sums `part(number, i, j)` for `count` numbers, in order. Past the last one it must be 0."""
    T.clear(total)
    for first in T.serial(0, count, _SUM_SPLITS):
        for i, j in T.Parallel(*total.shape):
            total[i, j] += sum(part(first + split, i, j) for split in range(_SUM_SPLITS))


@T.macro
def sum_splits(Parts, epilogue, columns=_SUM_COLUMNS):
    """A launch that adds `Parts[split]` for each split, and calls `epilogue(c, top, left)` on each tile."""
    splits, M, N = Parts.shape
    with T.Kernel(T.ceildiv(N, columns), T.ceildiv(M, SUM_ROWS), threads=128) as (column, row):
        total = T.alloc_fragment((SUM_ROWS, columns), T.float32)
        top = row * SUM_ROWS
        left = column * columns
        sum_parts(total, splits, lambda split, i, j: Parts[split, top + i, left + j])
        epilogue(total, top, left)


@T.macro
def add_bias(c, Bias, left):
    if Bias is not None:
        for i, j in T.Parallel(*c.shape):
            c[i, j] += T.cast(Bias[left + j], T.float32)


@T.macro
def add_residual(c, Residual, top, left):
    if Residual is not None:
        for i, j in T.Parallel(*c.shape):
            c[i, j] += T.cast(Residual[top + i, left + j], T.float32)


def parts_at(column, widths):
    """For matrices side by side, none of which ends within a tile: whether each holds the column, and where."""
    starts = [sum(widths[:count]) for count in range(len(widths))]
    return [
        (T.all(start <= column, column < start + width), column - start)
        for start, width in zip(starts, widths, strict=True)
    ]
