"""Attention's three projections in one launch, with the rotary embedding as its epilogue."""

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.gemm import Stream, gemm
from tile_ops.kernels.rows import single
from tile_ops.kernels.tensors import strided
from tile_ops.kernels.tiles import add_bias, parts_at


@T.macro
def _rotate(c, Cos, Sin, top):
    """The tile holds whole heads. The tables have a row for each token, or for each position of a sequence."""
    (rows, columns), (positions, size) = c.shape, Cos.shape
    half = size // 2
    for i, head, j in T.Parallel(rows, columns // size, half):
        row, low, high = (top + i) % positions, c[i, head * size + j], c[i, head * size + half + j]
        c[i, head * size + j] = low * single(Cos[row, j]) - high * single(Sin[row, j])
        c[i, head * size + half + j] = high * single(Cos[row, half + j]) + low * single(Sin[row, half + j])


@T.macro
def store_heads(c, top, left, Results, Biases, Cos, Sin):
    """Of the queries, keys and values, which stand side by side. The first two are rotated, if there are tables."""
    places = parts_at(left, [Result.shape[1] for Result in Results])
    for Bias, (holds, column) in zip(Biases, places, strict=True):
        if Bias is not None and holds:
            add_bias(c, Bias, column)
    if Cos is not None and places[2][1] < 0:
        _rotate(c, Cos, Sin, top)
    for Result, (holds, column) in zip(Results, places, strict=True):
        if holds:
            T.copy(c, Result[top, column])


@tile_dsl.jit(name="_projecting_gemm")
def projecting_gemm(
    X, QWeight, KWeight, VWeight,
    QBias, KBias, VBias, Cos, Sin,  # each may be None
    workers: T.int32, whole: T.int32, span: T.int32, share: T.int32,
    tile, head: int,
):  # fmt: skip
    """Returns X @ weight.T + bias for each. Only the last weight may end within a tile."""
    M, K, NQ, NK, NV = T.dynamic("M, K, NQ, NK, NV")
    dtype = X.dtype
    X: strided("X", (M, K), dtype)
    QWeight: T.Tensor((NQ, K), dtype)
    KWeight: T.Tensor((NK, K), dtype)
    VWeight: T.Tensor((NV, K), dtype)
    QBias: T.Tensor((NQ,), dtype)
    KBias: T.Tensor((NK,), dtype)
    VBias: T.Tensor((NV,), dtype)
    Cos: T.Tensor((T.dynamic("positions"), head), Cos.dtype)
    Sin: T.Tensor(Cos.shape, Sin.dtype)
    Results = [T.empty((M, width), dtype) for width in (NQ, NK, NV)]

    def epilogue(c, top, left, matrix):
        store_heads(c, top, left, Results, (QBias, KBias, VBias), Cos, Sin)

    shape, stream = (1, M, NQ + NK + NV, K), Stream(whole, span, share)
    gemm(X, [QWeight, KWeight, VWeight], shape, epilogue, tile, (False, True), workers, stream)
    return Results
