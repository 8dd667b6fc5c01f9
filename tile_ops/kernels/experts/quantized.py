"""The grouped GEMM, for experts whose weights are quantised."""

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.experts.gates import gated
from tile_ops.kernels.experts.gemm import load_rows
from tile_ops.kernels.experts.routing import segment, tile_count
from tile_ops.kernels.quant.codes import TILE_COLUMNS, TILE_ROWS
from tile_ops.kernels.quant.matmul import filled_tables, finished, lowering_of, tile_types, unpacking_mainloop
from tile_ops.kernels.rows import single
from tile_ops.kernels.tensors import strided


@tile_dsl.jit(name="_grouped_dequantizing_gemm")
def grouped_dequantizing_gemm(
    X,
    Codes,
    Scales,
    Zeros,
    Shifts,
    Bias,
    Tokens,
    Tiles,
    Index,
    S: T.int32,
    N: T.int32,
    E: T.int32,
    repeats: T.int32,
    workers: T.int32,
    tile,
    unpacking,
    gate,
):
    """As `grouped_gemm`, with tables that a block fills once. A gate's rows alternate with its up projection's."""
    M, K = T.dynamic("M, K")
    dtype, types, step = X.dtype, tile_types(unpacking), gate.parts if gate else 1
    X: strided("X", (M, K), dtype)
    Codes: types[0]
    Scales: types[1]
    Zeros: types[2]
    Shifts: T.Tensor((T.dynamic("rows"),), T.uint8)
    Bias: T.Tensor(T.dynamic("biases, outputs"), Bias.dtype)
    Tokens: T.Tensor((T.dynamic("slots"),), T.int32)
    Tiles: T.Tensor((T.dynamic("tiles"), 3), T.int32)
    Index: T.Tensor(T.dynamic("tokens, top_k"), Index.dtype)
    Y = T.empty((S, N), dtype)
    width, lowering = tile.n // step, lowering_of(unpacking.format, dtype)

    with T.Kernel(workers, threads=tile.threads) as worker:
        tables, columns = filled_tables(unpacking, dtype), T.max(T.ceildiv(N, width), 1)
        y = T.alloc_shared((tile.m, tile.n), dtype)
        for number in T.serial(worker, tile_count(Tiles, Index) * columns, workers):
            column = number % columns
            expert, top, end = segment(number // columns, Tiles, Index, E)
            first = top if Tiles is not None else top // T.max(repeats, 1)
            block = expert * T.ceildiv(step * N, TILE_ROWS) + column * (tile.n // TILE_ROWS)
            sums = unpacking_mainloop(
                lambda depth, x, first=first: load_rows(X, Tokens, first, depth, x),
                (Codes, Scales, Zeros, Shifts),
                block,
                0,
                T.if_then_else(top < end, T.ceildiv(Codes.shape[1] * TILE_COLUMNS, tile.k), 0),
                tile,
                unpacking,
                dtype,
                tables,
            )
            for n, m in T.Parallel(tile.n, tile.m):
                total = finished(sums[n, m], lowering, Shifts, None, block * TILE_ROWS + n)
                y[m, n] = total if Bias is None else total + single(Bias[expert, column * tile.n + n])
            for m, j in T.Parallel(tile.m, width):
                parts = [single(y[m, step * j + part]) for part in range(step)]
                if top + m < end:
                    Y[top + m, column * width + j] = gated(gate, *parts) if gate else y[m, j]
    return Y
