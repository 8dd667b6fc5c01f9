"""The first step of a fused GEMM's backward pass. It reads its inputs once."""

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.activations import GRADIENTS
from tile_ops.kernels.rows import add_parts

TILE_ROWS, TILE_COLUMNS = 32, 128


@tile_dsl.jit(name="_fused_activation_gradient")
def fused_activation_gradient(Gradient, Kept, chunks: T.int32, activation, sum_columns: bool):
    """Returns the gradient before the activation, unless that is None; then its column sums, if asked for.

    The rows are dealt out to `chunks` blocks, and a second launch adds their sums in order.
    """
    M, N = T.dynamic("M, N")
    dtype = Gradient.dtype
    Gradient: T.Tensor((M, N), dtype)
    Kept: T.Tensor((M, N), dtype)
    results = []
    if activation is not None:
        Result = T.empty((M, N), dtype)
        results.append(Result)
    if sum_columns:
        Parts = T.alloc_global((chunks, N), T.float32)
        Sums = T.empty((N,), dtype)
        results.append(Sums)

    with T.Kernel(T.ceildiv(N, TILE_COLUMNS), chunks, threads=256) as (column, chunk):
        gradient = T.alloc_fragment((TILE_ROWS, TILE_COLUMNS), T.float32)
        left = column * TILE_COLUMNS
        if sum_columns:
            running = T.alloc_fragment((TILE_ROWS, TILE_COLUMNS), T.float32)
            T.clear(running)
        for row in T.serial(chunk, T.ceildiv(M, TILE_ROWS), chunks):
            T.copy(Gradient[row * TILE_ROWS, left], gradient)
            if activation is not None:
                kept = T.alloc_fragment((TILE_ROWS, TILE_COLUMNS), T.float32)
                T.copy(Kept[row * TILE_ROWS, left], kept)
                for i, j in T.Parallel(TILE_ROWS, TILE_COLUMNS):
                    gradient[i, j] = GRADIENTS[activation](gradient[i, j], kept[i, j])
                T.copy(gradient, Result[row * TILE_ROWS, left])
            if sum_columns:
                for i, j in T.Parallel(TILE_ROWS, TILE_COLUMNS):
                    running[i, j] += gradient[i, j]
        if sum_columns:
            part = T.alloc_fragment((TILE_COLUMNS,), T.float32)
            T.reduce_sum(running, part, dim=0)
            T.copy(part, Parts[chunk, left])

    if sum_columns:
        add_parts(Parts, Sums, TILE_ROWS)
    return results
