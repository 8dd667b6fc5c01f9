"""Attention's three projections in one launch, for quantised weights and few tokens."""

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.projections import store_heads
from tile_ops.kernels.quant.codes import TILE_COLUMNS, TILE_ROWS
from tile_ops.kernels.quant.matmul import lowering_of, mainloops, tile_types
from tile_ops.kernels.tensors import strided
from tile_ops.kernels.tiles import parts_at, sum_splits


@tile_dsl.jit(name="_projecting_dequantizing_gemm")
def projecting_dequantizing_gemm(
    X,
    QCodes, QScales, QZeros, QBias,
    KCodes, KScales, KZeros, KBias,
    VCodes, VScales, VZeros, VBias,
    Cos, Sin,
    NQ: T.int32, NK: T.int32, NV: T.int32, splits: T.int32,
    tile, unpacking, head: int,
):  # fmt: skip
    """As `projecting_gemm`, for weights of one format that have no shifts. One tile holds all the tokens."""
    M, K = T.dynamic("M, K")
    dtype, (q, k, v) = X.dtype, (tile_types(unpacking, name) for name in ("q_", "k_", "v_"))
    X: strided("X", (M, K), dtype)
    QCodes: q[0]
    QScales: q[1]
    QZeros: q[2]
    QBias: T.Tensor((NQ,), QBias.dtype)
    KCodes: k[0]
    KScales: k[1]
    KZeros: k[2]
    KBias: T.Tensor((NK,), KBias.dtype)
    VCodes: v[0]
    VScales: v[1]
    VZeros: v[2]
    VBias: T.Tensor((NV,), VBias.dtype)
    Cos: T.Tensor((T.dynamic("positions"), head), Cos.dtype)
    Sin: T.Tensor(Cos.shape, Sin.dtype)
    widths = NQ, NK, NV
    Results = [T.empty((M, width), dtype) for width in widths]
    weights = (QCodes, QScales, QZeros, None), (KCodes, KScales, KZeros, None), (VCodes, VScales, VZeros, None)
    parts, raised = splits if tile.split_k else 1, 1 / lowering_of(unpacking.format, dtype)
    if tile.split_k:
        Parts = T.alloc_global((parts, M, sum(widths)), T.float32)

    def epilogue(c, top, left):
        store_heads(c, top, left, Results, (QBias, KBias, VBias), Cos, Sin)

    with T.Kernel(T.ceildiv(sum(widths), tile.n), parts, threads=tile.threads) as (column, split):
        left = column * tile.n
        iterations = T.ceildiv(T.ceildiv(QCodes.shape[1], tile.k // TILE_COLUMNS), parts)
        turns = [
            ([weight], row // TILE_ROWS, T.if_then_else(holds, iterations, 0))
            for weight, (holds, row) in zip(weights, parts_at(left, widths), strict=True)
        ]
        (accumulator,) = mainloops(
            lambda depth, x: T.copy(X[0, depth], x), turns, split, iterations, tile, unpacking, dtype
        )
        if tile.split_k:
            for n, m in T.Parallel(tile.n, tile.m):
                Parts[split, m, left + n] = accumulator[n, m] * raised
        else:
            y = T.alloc_shared((tile.m, tile.n), T.float32)
            for n, m in T.Parallel(tile.n, tile.m):
                y[m, n] = accumulator[n, m] * raised
            epilogue(y, 0, left)

    if tile.split_k:
        sum_splits(Parts, epilogue, tile.n)

    return Results
