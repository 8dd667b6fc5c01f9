"""The GEMM of 8-bit matrices with scales, and the kernel that brings a matrix into that form."""

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.tensors import strided
from tile_ops.kernels.tiles import add_bias, rasterize

BLOCK = 128  # elements of K, or of N, that share a block scale
_GROUP_ROWS = 8
_GREATEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "int8": 127.0}
_LEAST_SCALE = 2.0**-126


def _scales(name):
    """Any shape and strides: the operator has checked them."""
    return strided(name, T.dynamic(f"{name}_rows, {name}_columns"), T.float32, last_stride=None)


def _position(index, span):
    """Of the scale for an element, when `span` elements share one; 0 stands for all."""
    return index // span if span else 0


@tile_dsl.jit(name="_scaled_gemm")
def scaled_gemm(A, B, ScaleA, ScaleB, Bias, workers: T.int32, tile, dtype: str, spans_a, spans_b, promote: bool):
    """C = (A * ScaleA) @ (B.T * ScaleB) + Bias. The spans say how many elements share a scale, along (M, K) and (K, N).

    Tensor cores keep few digits of an FP8 accumulator. With `promote`, each iteration's is added to a float32 total
    outside them, `BLOCK` columns at a time. Scales that change along K are applied there, so `tile.k` is `BLOCK`.
    """
    M, N, K = T.dynamic("M, N, K")
    A: strided("A", (M, K), A.dtype)
    B: strided("B", (N, K), B.dtype)
    ScaleA: _scales("ScaleA")
    ScaleB: _scales("ScaleB")
    Bias: T.Tensor((N,), Bias.dtype)
    C = T.empty((M, N), dtype)
    accumulator_dtype = T.int32 if A.dtype == T.int8 else T.float32
    scales_along_k = bool(spans_a[1] or spans_b[0])

    def scale_a(row, iteration):
        return ScaleA[_position(row, spans_a[0]), iteration if spans_a[1] else 0]

    def scale_b(iteration, column):
        return ScaleB[iteration if spans_b[0] else 0, _position(column, spans_b[1])]

    piece = min(tile.n, BLOCK) if promote else tile.n
    # A scale of B that is the same across a piece joins the rows' scales, which saves a multiply for each element.
    joined = spans_b[1] % (piece if scales_along_k else tile.n) == 0

    with T.Kernel(workers, threads=tile.threads) as worker:
        a = T.alloc_shared((tile.m, tile.k), A.dtype)
        b = T.alloc_shared((tile.n, tile.k), B.dtype)
        accumulator = T.alloc_fragment((tile.m, piece), accumulator_dtype)
        c = (
            accumulator
            if not promote and accumulator_dtype == T.float32
            else T.alloc_fragment((tile.m, tile.n), T.float32)
        )
        factors = T.alloc_fragment((tile.m,), T.float32)
        arriving = T.alloc_fragment((tile.n,), T.float32)
        column_factors = T.alloc_shared((tile.n,), T.float32)
        rows = T.ceildiv(M, tile.m)
        columns = T.ceildiv(N, tile.n)
        for number in T.serial(worker, rows * columns, workers):
            place = rasterize(number, rows, _GROUP_ROWS, _GROUP_ROWS * columns)
            top = place.row * tile.m
            left = place.column * tile.n

            if not scales_along_k:  # loaded now, so that they have arrived by the end
                for i in T.Parallel(tile.m):
                    factors[i] = scale_a(top + i, 0) * scale_b(0, left) if joined else scale_a(top + i, 0)
                if not joined:
                    for j in T.Parallel(tile.n):
                        arriving[j] = scale_b(0, left + j)
            T.clear(c if promote else accumulator)
            for iteration in T.Pipelined(T.ceildiv(K, tile.k), num_stages=tile.stages):
                T.copy(A[top, iteration * tile.k], a)
                T.copy(B[left, iteration * tile.k], b)
                for first in list(range(0, tile.n, piece)):
                    T.gemm(a, b[first : first + piece, :], accumulator, transpose_B=True, clear_accum=promote)
                    if scales_along_k:
                        for i in T.Parallel(tile.m):
                            factor = scale_a(top + i, iteration)
                            factors[i] = factor * scale_b(iteration, left + first) if joined else factor
                        for i, j in T.Parallel(tile.m, piece):
                            factor = factors[i] if joined else factors[i] * scale_b(iteration, left + first + j)
                            c[i, first + j] = T.fma(T.cast(accumulator[i, j], T.float32), factor, c[i, first + j])
                    elif promote:
                        for i, j in T.Parallel(tile.m, piece):
                            c[i, first + j] += T.cast(accumulator[i, j], T.float32)
            if not scales_along_k:
                if not joined:
                    T.copy(arriving, column_factors)
                for i, j in T.Parallel(tile.m, tile.n):
                    total = T.cast(c[i, j] if promote else accumulator[i, j], T.float32)
                    c[i, j] = total * (factors[i] if joined else factors[i] * column_factors[j])
            add_bias(c, Bias, left)
            T.copy(c, C[top, left])

    return C


def _scale_for(greatest, dtype):
    """Never zero, so that a block of zeros divides cleanly. NaN stays NaN."""
    return T.max(greatest / _GREATEST[dtype], _LEAST_SCALE, nan_propagate=True)


def _narrowed(ratio, dtype):
    return T.cast(T.cast(T.round(ratio), T.int32) if dtype == "int8" else ratio, dtype)


@T.macro
def _raise_to_greatest(X, top, left, x, greatest):
    rows, columns = x.shape
    for i, j in T.Parallel(rows, columns):
        x[i, j] = T.abs(T.cast(X[top + i, left + j], T.float32))
    T.reduce_max(x, greatest, dim=1, clear=False, nan_propagate=True)


@tile_dsl.jit(name="_quantize_matrix")
def quantize_matrix(X, workers: T.int32, dtype: str, granularity: str):
    """Elements of `dtype`, and a scale for the whole "tensor", each "row", or each "1x128" or "128x128" block.

    For a whole tensor, `workers` blocks first find the greatest magnitude.
    """
    M, K = T.dynamic("M, K")
    X: strided("X", (M, K), X.dtype)
    by_block = granularity in ("1x128", "128x128")
    rows, columns = (BLOCK if granularity == "128x128" else 32, BLOCK) if by_block else (4, 1024)
    down, across = T.ceildiv(M, rows), T.ceildiv(K, columns)
    Q = T.empty((M, K), dtype)
    Scales = T.empty(({"tensor": 1, "128x128": down}.get(granularity, M), across if by_block else 1), T.float32)
    by_row = granularity in ("row", "1x128")

    if granularity == "tensor":
        Greatest = T.alloc_global((workers, rows), T.float32)
        with T.Kernel(workers, threads=256) as worker:
            x = T.alloc_fragment((rows, columns), T.float32)
            greatest = T.alloc_fragment((rows,), T.float32)
            T.clear(greatest)
            for tile in T.serial(worker, down * across, workers):
                _raise_to_greatest(X, tile // across * rows, tile % across * columns, x, greatest)
            T.copy(greatest, Greatest[worker, 0])

    with T.Kernel(down, across if by_block else 1, threads=256) as (row, column):
        x = T.alloc_fragment((rows, columns), T.float32)
        greatest = T.alloc_fragment((rows,), T.float32)
        overall = T.alloc_fragment((1,), T.float32)
        top = row * rows
        steps = 1 if by_block else across
        T.clear(greatest)
        if granularity == "tensor":
            for i, j in T.Parallel(rows, columns):
                x[i, j] = Greatest[j, i]
            T.reduce_max(x, greatest, dim=1, nan_propagate=True)
        else:
            for step in T.serial(steps):
                _raise_to_greatest(X, top, (column + step) * columns, x, greatest)
        if by_row:
            for i in T.Parallel(rows):
                Scales[top + i, column] = _scale_for(greatest[i], dtype)
        else:
            T.reduce_max(greatest, overall, dim=0, nan_propagate=True)
            for i in T.Parallel(1):
                Scales[row, column] = _scale_for(overall[i], dtype)  # of a whole tensor, only the first lies inside
        for step in T.serial(steps):
            for i, j in T.Parallel(rows, columns):
                k = (column + step) * columns + j
                scale = _scale_for(greatest[i] if by_row else overall[0], dtype)
                Q[top + i, k] = _narrowed(T.cast(X[top + i, k], T.float32) / scale, dtype)

    return Q, Scales
