"""Copies an operand into rows that start at multiples of 16 bytes, which TMA and tensor cores read at full speed."""

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.tensors import strided

_VECTORS = 512  # of 16 bytes, for each block
_SIDE = 64
LONG_ROW_BYTES = 512


def padded(length, dtype):
    """To whole cache lines, across which TMA reads at under half its speed; or for a short row, to 16 bytes."""
    line, vector = 1024 // dtype.bits, 128 // dtype.bits
    return (
        T.if_then_else(
            length < LONG_ROW_BYTES * 8 // dtype.bits, T.ceildiv(length, vector), T.ceildiv(length, line) * 8
        )
        * vector
    )


@tile_dsl.jit(name="_repack")
def repack(X):
    """A batch of matrices, with zeros after each row."""
    batch, rows, columns = T.dynamic("batch, rows, columns")
    X: strided("X", (batch, rows, columns), X.dtype)
    width = 128 // X.dtype.bits
    vectors = padded(columns, X.dtype) // width
    Y = T.empty((batch, rows, vectors * width), X.dtype)
    with T.Kernel(T.ceildiv(rows * vectors, _VECTORS), batch, threads=128) as (block, matrix):
        for v, j in T.Parallel(_VECTORS, width):
            row = (block * _VECTORS + v) // vectors
            column = (block * _VECTORS + v) % vectors * width + j
            Y[matrix, row, column] = X[matrix, row, column]
    return Y


@tile_dsl.jit(name="_repack_transposed")
def repack_transposed(X):
    """The transpose of each matrix, with zeros after each of its rows."""
    batch, rows, columns = T.dynamic("batch, rows, columns")
    X: strided("X", (batch, rows, columns), X.dtype)
    Y = T.empty((batch, columns, padded(rows, X.dtype)), X.dtype)
    with T.Kernel(T.ceildiv(columns, _SIDE), T.ceildiv(rows, _SIDE), batch, threads=256) as (right, down, matrix):
        tile = T.alloc_shared((_SIDE, _SIDE + 1), X.dtype)  # an odd length spreads a column over the banks
        for i, j in T.Parallel(_SIDE, _SIDE):
            tile[i, j] = X[matrix, down * _SIDE + i, right * _SIDE + j]
        for j, i in T.Parallel(_SIDE, _SIDE):
            Y[matrix, right * _SIDE + j, down * _SIDE + i] = tile[i, j]
    return Y
