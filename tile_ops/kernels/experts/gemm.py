"""GEMMs in which each segment of rows has a weight of its own, and the gradients of those weights."""

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.experts.gates import gated
from tile_ops.kernels.experts.routing import segment, tile_count
from tile_ops.kernels.exponentials import FAST_MATH
from tile_ops.kernels.rows import single
from tile_ops.kernels.tensors import strided
from tile_ops.kernels.tiles import rasterize

_GROUP_ROWS = 16
_SUM_ROWS, _SUM_COLUMNS = 32, 64


@T.macro
def load_rows(X, Tokens, top, left, tile):
    """The rows of `X` for the slots from `top` on. Those past a segment's end are other experts', and do no harm."""
    if Tokens is None:
        T.copy(X[top, left], tile)
    else:
        for i, j in T.Parallel(*tile.shape):
            tile[i, j] = X[Tokens[top + i], left + j]


@tile_dsl.jit(name="_grouped_gemm", pass_configs=FAST_MATH)
def grouped_gemm(
    X, W, Bias, Tokens, Tiles, Index, S: T.int32, repeats: T.int32, workers: T.int32, tile, is_k_major, gate, keep
):
    """Each slot's row of X, times its expert's weight, through the `gate` if there is one; with `keep`, also before it.

    `Tokens` gives each slot's row. Without it, each row serves `repeats` slots in turn, which takes tiles of one pair.
    `W` has an axis that parts a concatenated gate from its up projection.
    """
    M, N, K, E = T.dynamic("M, N, K, E")
    dtype, layout = X.dtype, gate.layout if gate else "none"
    parts, step = 2 if layout == "concatenated" else 1, 2 if layout == "interleaved" else 1
    X: strided("X", (M, K), dtype)
    W: strided("W", (E, parts, step * N, K) if is_k_major else (E, parts, K, step * N), dtype)
    Bias: T.Tensor((E, parts, step * N), Bias.dtype)
    Tokens: T.Tensor((T.dynamic("slots"),), T.int32)
    Tiles: T.Tensor((T.dynamic("tiles"), 3), T.int32)
    Index: T.Tensor(T.dynamic("tokens, top_k"), Index.dtype)
    Y = T.empty((S, N), dtype)
    if keep:
        Projected = T.empty((S, parts, step * N), dtype)
    width = tile.n // parts

    with T.Kernel(workers, threads=tile.threads) as worker:
        x = T.alloc_shared((tile.m, tile.k), dtype)
        weights = [T.alloc_shared((width, tile.k) if is_k_major else (tile.k, width), dtype) for _ in range(parts)]
        sums = [T.alloc_fragment((tile.m, width), T.float32) for _ in range(parts)]
        y = T.alloc_fragment((tile.m, width // step), T.float32) if step == 2 else sums[0]
        rows, columns = tile_count(Tiles, Index), T.ceildiv(step * N, width)
        for number in T.serial(worker, rows * columns, workers):
            row, column = rasterize(number, rows, _GROUP_ROWS, _GROUP_ROWS * columns)
            expert, top, end = segment(row, Tiles, Index, E)
            first, left = top if Tiles is not None else top // T.max(repeats, 1), column * width
            for total in sums:
                T.clear(total)
            for iteration in T.Pipelined(T.ceildiv(K, tile.k), num_stages=tile.stages):
                depth = iteration * tile.k
                load_rows(X, Tokens, first, depth, x)
                for part, weight in enumerate(weights):
                    T.copy(W[expert, part, left, depth] if is_k_major else W[expert, part, depth, left], weight)
                for weight, total in zip(weights, sums, strict=True):
                    T.gemm(x, weight, total, transpose_B=is_k_major)
            for part, total in enumerate(sums):
                if Bias is not None:
                    for i, j in T.Parallel(tile.m, width):
                        total[i, j] += single(Bias[expert, part, left + j])
                if keep:
                    T.copy(total, Projected[top:end, part, left : left + width])
            if gate is not None:
                for i, j in T.Parallel(*y.shape):
                    y[i, j] = gated(gate, *[total[i, step * j + lane] for total in sums for lane in range(step)])
            start = column * (width // step)
            T.copy(y, Y[top:end, start : start + width // step])
    return (Y, Projected) if keep else (Y,)


@T.macro
def _load_segment(X, Tokens, top, end, left, tile):
    """As `load_rows`, with zeros past `end`."""
    if Tokens is None:
        T.copy(X[top:end, left : left + tile.shape[1]], tile)
    else:
        for i, j in T.Parallel(*tile.shape):
            tile[i, j] = T.if_then_else(top + i < end, X[Tokens[top + i], left + j], 0)


@tile_dsl.jit(name="_grouped_outer_gemm")
def grouped_outer_gemm(A, B, TokensA, TokensB, Ends, workers: T.int32, tile):
    """For each expert, the transpose of its slots' rows of A, times those of B. One block sums each tile, in order."""
    M, N, E, S = T.dynamic("M, N, E, S")
    A: strided("A", (T.dynamic("rows_a"), M), A.dtype)
    B: strided("B", (T.dynamic("rows_b"), N), A.dtype)
    TokensA: T.Tensor((S,), T.int32)
    TokensB: T.Tensor((S,), T.int32)
    Ends: T.Tensor((E,), T.int32)
    C = T.empty((E, M, N), A.dtype)
    with T.Kernel(workers, threads=tile.threads) as worker:
        a, b = T.alloc_shared((tile.k, tile.m), A.dtype), T.alloc_shared((tile.k, tile.n), A.dtype)
        c = T.alloc_fragment((tile.m, tile.n), T.float32)
        rows, columns = T.ceildiv(M, tile.m), T.ceildiv(N, tile.n)
        for number in T.serial(worker, E * rows * columns, workers):
            expert = number // (rows * columns)
            row, column = rasterize(number % (rows * columns), rows, _GROUP_ROWS, _GROUP_ROWS * columns)
            begin, end = Ends[expert - 1], Ends[expert]
            T.clear(c)
            for iteration in T.Pipelined(T.ceildiv(end - begin, tile.k), num_stages=tile.stages):
                _load_segment(A, TokensA, begin + iteration * tile.k, end, row * tile.m, a)
                _load_segment(B, TokensB, begin + iteration * tile.k, end, column * tile.n, b)
                T.gemm(a, b, c, transpose_A=True)
            T.copy(c, C[expert, row * tile.m, column * tile.n])
    return C


@tile_dsl.jit(name="_grouped_sum")
def grouped_sum(X, Tokens, Pairs, Shares, Ends):
    """For each expert, the sum of its slots' rows of X, times their shares if those are given."""
    M, N, E, S = T.dynamic("M, N, E, S")
    X: strided("X", (M, N), X.dtype)
    Tokens: T.Tensor((S,), T.int32)
    Pairs: T.Tensor((S,), T.int32)
    Shares: T.Tensor((S,), Shares.dtype)
    Ends: T.Tensor((E,), T.int32)
    Y = T.empty((E, N), T.float32)
    with T.Kernel(T.ceildiv(N, _SUM_COLUMNS), E, threads=256) as (column, expert):
        parts = T.alloc_fragment((_SUM_ROWS, _SUM_COLUMNS), T.float32)
        total = T.alloc_fragment((_SUM_COLUMNS,), T.float32)
        end = Ends[expert]
        T.clear(parts)
        for top in T.serial(Ends[expert - 1], end, _SUM_ROWS):
            for i, j in T.Parallel(_SUM_ROWS, _SUM_COLUMNS):
                value = single(X[top + i if Tokens is None else Tokens[top + i], column * _SUM_COLUMNS + j])
                weighted = value if Shares is None else value * single(Shares[Pairs[top + i]])
                parts[i, j] += T.if_then_else(top + i < end, weighted, 0.0)
        T.reduce_sum(parts, total, dim=0)
        T.copy(total, Y[expert, column * _SUM_COLUMNS])
    return Y
