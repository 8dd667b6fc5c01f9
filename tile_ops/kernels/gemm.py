"""One GEMM for every back end and size, and two kernels that differ only in the epilogue that they give it."""

from typing import Any, NamedTuple

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.tensors import strided
from tile_ops.kernels.tiles import add_bias, rasterize, sum_splits

_GROUP_ROWS = 8


class _Item(NamedTuple):
    """A block's work at one time: one split of the sum for the tile that starts at (top, left) in one matrix."""

    matrix: Any
    split: Any
    top: Any
    left: Any


def _element(tensor, matrix, row, column, transposed=False):
    """An element of matrix number `matrix`. A tensor of rank 2 is every matrix of the batch."""
    place = (column, row) if transposed else (row, column)
    return tensor[(matrix, *place) if tensor.ndim == 3 else place]


@T.macro
def gemm(A, B, shape, epilogue, tile, transposed, workers, splits=1):
    """Multiplies A by B on `workers` persistent blocks, and calls `epilogue(c, top, left, matrix)` on each tile.

    `shape` is (matrices, M, N, K). `transposed` says for A and for B whether it is stored as its transpose.
    """
    matrices, M, N, K = shape
    transpose_a, transpose_b = transposed
    if tile.split_k:
        Parts = T.alloc_global((matrices, splits, M, N), T.float32)

    with T.Kernel(workers, threads=tile.threads) as worker:
        a = T.alloc_shared((tile.k, tile.m) if transpose_a else (tile.m, tile.k), A.dtype)
        b = T.alloc_shared((tile.n, tile.k) if transpose_b else (tile.k, tile.n), B.dtype)
        accumulator = T.alloc_fragment((tile.n, tile.m) if tile.swap else (tile.m, tile.n), T.float32)
        c = T.alloc_fragment((tile.m, tile.n), T.float32) if tile.swap else accumulator
        rows = T.ceildiv(M, tile.m)
        columns = T.ceildiv(N, tile.n)
        iterations = T.ceildiv(T.ceildiv(K, tile.k), splits)
        for index in T.serial(worker, matrices * splits * rows * columns, workers):
            item = _locate(index, rows, columns, splits, tile, is_batched=3 in (A.ndim, B.ndim))

            T.clear(accumulator)
            for iteration in T.Pipelined(iterations, num_stages=tile.stages):  # the mainloop
                k = (item.split * iterations + iteration) * tile.k
                T.copy(_element(A, item.matrix, item.top, k, transpose_a), a)
                T.copy(_element(B, item.matrix, k, item.left, transpose_b), b)
                if tile.swap:
                    T.gemm(b, a, accumulator, transpose_A=not transpose_b, transpose_B=not transpose_a)
                else:
                    T.gemm(a, b, accumulator, transpose_A=transpose_a, transpose_B=transpose_b)

            if tile.swap:
                for i, j in T.Parallel(tile.m, tile.n):
                    c[i, j] = accumulator[j, i]
            if tile.split_k:
                T.copy(c, Parts[item.matrix, item.split, item.top, item.left])
            else:
                epilogue(c, item.top, item.left, item.matrix)

    if tile.split_k:
        sum_splits(Parts, epilogue)


@T.macro
def _locate(index, rows, columns, splits, tile, is_batched):
    """Items count the tiles of one split of one matrix, then the splits, and then the matrices."""
    layer = index // (rows * columns) if is_batched or tile.split_k else 0
    number = index % (rows * columns) if is_batched or tile.split_k else index
    place = rasterize(number, rows, _GROUP_ROWS, _GROUP_ROWS * columns)
    column, row = place.column, place.row
    matrix = layer // splits if is_batched else 0
    top = row * tile.m
    left = column * tile.n
    return _Item(matrix, layer - matrix * splits if tile.split_k else 0, top, left)


def _shape(tensor, batch, rows, columns, transposed):
    matrix = (columns, rows) if transposed else (rows, columns)
    return (batch, *matrix) if tensor.ndim == 3 else matrix


@tile_dsl.jit(name="_fused_gemm")
def fused_gemm(A, B, Bias, workers: T.int32, splits: T.int32, tile, transposed, activation, keep_preactivation: bool):
    """C = activation(A @ B + Bias), for matrices or batches of them. Bias and the function `activation` may be None."""
    batch, M, N, K = T.dynamic("batch, M, N, K")
    dtype, is_batched = A.dtype, 3 in (A.ndim, B.ndim)
    A: strided("A", _shape(A, batch, M, K, transposed[0]), dtype)
    B: strided("B", _shape(B, batch, K, N, transposed[1]), dtype)
    Bias: T.Tensor((N,), dtype)
    C = T.empty((batch, M, N) if is_batched else (M, N), dtype)
    if keep_preactivation:
        Preactivation = T.empty(C.shape, dtype)

    @T.macro
    def epilogue(c, top, left, matrix):
        add_bias(c, Bias, left)
        if keep_preactivation:
            T.copy(c, _element(Preactivation, matrix, top, left))
        if activation is not None:
            for i, j in T.Parallel(*c.shape):
                c[i, j] = activation(c[i, j])
        T.copy(c, _element(C, matrix, top, left))

    shape = batch if is_batched else 1, M, N, K
    gemm(A, B, shape, epilogue, tile, transposed, workers, splits if tile.split_k else 1)
    return (C, Preactivation) if keep_preactivation else (C,)


@tile_dsl.jit(name="_accumulating_gemm", writes=["C"])
def accumulating_gemm(A, B, C, workers: T.int32, tile, transpose_a: bool):
    """C += A @ B. Each element is added to once, so the result repeats bit for bit."""
    M, N, K = T.dynamic("M, N, K")
    A: T.Tensor((K, M) if transpose_a else (M, K), A.dtype)
    B: T.Tensor((K, N), A.dtype)
    C: T.Tensor((M, N), C.dtype)

    @T.macro
    def epilogue(c, top, left, matrix):
        T.atomic_add(C[top, left], c)

    gemm(A, B, (1, M, N, K), epilogue, tile, (transpose_a, False), workers)
