"""Kernels whose explanations are held, line numbers included: add new ones at the end."""

import tile_dsl
import tile_dsl.language as T


@tile_dsl.jit
def matmul(X, W, tile: int = 64, threads: int = 128):
    M, N, K = T.const("M, N, K")
    X: T.Tensor((M, K), T.float16)
    W: T.Tensor((K, N), T.float16)
    Y = T.empty((M, N), T.float16)
    with T.Kernel(T.ceildiv(N, tile), T.ceildiv(M, tile), threads=threads) as (col, row):
        x = T.alloc_shared((tile, 64), T.float16)
        w = T.alloc_shared((64, tile), T.float16)
        y = T.alloc_fragment((tile, tile), T.float32)
        T.clear(y)
        for step in T.Pipelined(T.ceildiv(K, 64), num_stages=2):
            T.copy(X[row * tile, step * 64], x)
            T.copy(W[step * 64, col * tile], w)
            T.gemm(x, w, y)
        T.copy(y, Y[row * tile, col * tile])
    return Y


@T.macro
def normalise(values, sums):
    T.reduce_sum(values, sums, dim=1)
    for i, j in T.Parallel(4, 128):
        values[i, j] /= sums[i]


@tile_dsl.jit
def two_launches(X, Order):
    rows = T.dynamic("rows")
    X: T.Tensor((rows, 128), T.float32)
    Order: T.Tensor((32,), T.int32)
    with T.Kernel(T.ceildiv(rows, 4), threads=128) as block:
        values = T.alloc_fragment((4, 128), T.float32)
        sums = T.alloc_fragment((4,), T.float32)
        T.copy(X[block * 4, 0], values)
        normalise(values, sums)
        T.copy(values, X[block * 4, 0])
    with T.Kernel(1, threads=32):
        thread = T.get_thread_binding()
        column = T.alloc_shared((32,), T.float32)
        column[thread] = X[thread, 0]
        X[thread, 1] = column[Order[thread]]


@tile_dsl.kernel
def strided(X, stride: int, dtype: str = "float32"):
    tile = T.alloc_shared((33 * 33,), dtype)
    thread = tile_dsl.thread_id(0)
    T.clear(tile)
    X[thread] = tile[thread * stride]


def column_read(width):
    @T.prim_func
    def program(X: T.Tensor((32, width), T.float32), Y: T.Tensor((32,), T.float32)):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((32, width), T.float32)
            T.copy(X, tile)
            Y[T.get_thread_binding()] = tile[T.get_thread_binding(), 0]

    return program


@tile_dsl.jit
def double(X):
    rows, columns = T.dynamic("rows"), T.dynamic("columns")
    X: T.Tensor((rows, columns), T.float32)
    with T.Kernel(T.ceildiv(columns, 512), rows, threads=128) as (block, row):
        for i in T.Parallel(512):
            X[row, block * 512 + i] *= 2
