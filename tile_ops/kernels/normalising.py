"""A branch's last GEMM for few tokens. The end of split-K takes whole rows, so it also applies the next norm."""

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.gemm import Corner, tile_products
from tile_ops.kernels.norm import store_normalised
from tile_ops.kernels.quant.codes import TILE_COLUMNS, TILE_ROWS
from tile_ops.kernels.quant.matmul import finished, lowering_of, tile_types, unpacking_mainloop
from tile_ops.kernels.tensors import strided
from tile_ops.kernels.tiles import add_residual, sum_parts


@T.macro
def _add_and_normalise(Parts, finish, Residual, NormWeight, NormBias, eps, centre, block):
    """Gives the sum with the residual, and its norm. `finish(total, column)` makes the projection of its parts."""
    (splits, M, N), dtype = Parts.shape, Residual.dtype
    Sum, Y = T.empty((M, N), dtype), T.empty((M, N), dtype)
    with T.Kernel(T.ceildiv(M, block.rows), threads=block.threads) as band:
        total = T.alloc_fragment((block.rows, block.width), T.float32)
        rounded = T.alloc_fragment(total.shape, dtype)
        top = band * block.rows
        sum_parts(total, splits, lambda split, i, j: Parts[split, top + i, j])
        for i, j in T.Parallel(*total.shape):
            total[i, j] = finish(total[i, j], j)
        add_residual(total, Residual, top, 0)
        T.copy(total, rounded)
        T.copy(rounded, Sum[top, 0])
        store_normalised(rounded, Y, top, NormWeight, NormBias, eps, centre)
    return [Sum, Y]


@tile_dsl.jit(name="_normalising_gemm")
def normalising_gemm(
    X, Weight, Bias, Residual, NormWeight, NormBias, eps: T.float32, splits: T.int32, tile, centre: bool, block
):
    """Returns Residual + X @ Weight.T + Bias, and its norm. One tile holds all the tokens, and `block` a whole row."""
    (M, K), N = T.dynamic("M, K"), T.const("N")
    dtype = X.dtype
    X: strided("X", (M, K), dtype)
    Weight: T.Tensor((N, K), dtype)
    Bias: T.Tensor((N,), dtype)
    Residual: T.Tensor((M, N), dtype)
    NormWeight: T.Tensor((N,), NormWeight.dtype)
    NormBias: T.Tensor((N,), NormBias.dtype)
    Parts = T.alloc_global((splits, M, N), T.float32)
    iterations = T.ceildiv(K, tile.k)
    with T.Kernel(splits, T.ceildiv(N, tile.n), threads=tile.threads) as (split, column):
        share = T.ceildiv(iterations, splits)
        first, last = split * share, T.min((split + 1) * share, iterations)
        c = tile_products(X, Weight, Corner(0, column * tile.n, 0), first, last, tile, (False, True))
        T.copy(c, Parts[split, 0, column * tile.n])

    def finish(total, column):
        return finished(total, 1, None, Bias, column)

    return _add_and_normalise(Parts, finish, Residual, NormWeight, NormBias, eps, centre, block)


@tile_dsl.jit(name="_normalising_dequantizing_gemm")
def normalising_dequantizing_gemm(
    X, Codes, Scales, Zeros, Bias,
    Residual, NormWeight, NormBias,
    eps: T.float32, splits: T.int32,
    tile, unpacking, centre: bool, block,
):  # fmt: skip
    """The same for a quantised weight that has no shifts."""
    (M, K), N = T.dynamic("M, K"), T.const("N")
    dtype, types = X.dtype, tile_types(unpacking)
    X: strided("X", (M, K), dtype)
    Codes: types[0]
    Scales: types[1]
    Zeros: types[2]
    Bias: T.Tensor((N,), Bias.dtype)
    Residual: T.Tensor((M, N), dtype)
    NormWeight: T.Tensor((N,), NormWeight.dtype)
    NormBias: T.Tensor((N,), NormBias.dtype)
    Parts = T.alloc_global((splits, M, N), T.float32)
    with T.Kernel(T.ceildiv(N, tile.n), splits, threads=tile.threads) as (column, split):
        iterations = T.ceildiv(T.ceildiv(Codes.shape[1], tile.k // TILE_COLUMNS), splits)
        accumulator = unpacking_mainloop(
            lambda depth, x: T.copy(X[0, depth], x),
            (Codes, Scales, Zeros, None),
            column * (tile.n // TILE_ROWS),
            split,
            iterations,
            tile,
            unpacking,
            dtype,
        )
        for n, m in T.Parallel(tile.n, tile.m):
            Parts[split, m, column * tile.n + n] = accumulator[n, m]

    def finish(total, column):
        return finished(total, lowering_of(unpacking.format, dtype), None, Bias, column)

    return _add_and_normalise(Parts, finish, Residual, NormWeight, NormBias, eps, centre, block)
