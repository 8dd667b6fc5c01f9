"""What the kernels that work along rows share.

A block holds `rows` rows of `width` columns. A row that fits is read once; a wider one is read again for each pass.
"""

import tile_dsl.language as T

_SUM_COLUMNS = 32


@T.macro
def add_parts(Parts, Total, rows=64):
    """A launch that adds the blocks' partial sums, `rows` at a time and always in the same order."""
    with T.Kernel(T.ceildiv(Total.shape[0], _SUM_COLUMNS), threads=256) as column:
        running = T.alloc_fragment((rows, _SUM_COLUMNS), T.float32)
        total = T.alloc_fragment((_SUM_COLUMNS,), T.float32)
        T.clear(running)
        for iteration in T.serial(T.ceildiv(Parts.shape[0], rows)):
            for i, j in T.Parallel(rows, _SUM_COLUMNS):
                running[i, j] += Parts[iteration * rows + i, column * _SUM_COLUMNS + j]
        T.reduce_sum(running, total, dim=0)
        T.copy(total, Total[column * _SUM_COLUMNS])


def single(value):
    return T.cast(value, T.float32)
