"""A GEMM that keeps every SM busy, however few tiles the result has.

The steps along K of all tiles are laid end to end, and each block takes an equal stretch of them. A stretch may start
or end inside a tile, so blocks add their accumulators to the result.
"""

import torch

import tile_dsl
import tile_dsl.language as T


@tile_dsl.jit
def stream_k_gemm(X, W, blocks: int = 132, tile_m: int = 128, tile_n: int = 256, tile_k: int = 64):
    """X @ W.T in float32. `blocks` should be the number of SMs."""
    M, N, K = T.const("M, N, K")
    X: T.Tensor((M, K), T.float16)
    W: T.Tensor((N, K), T.float16)
    Y = T.empty((M, N), T.float32)
    cols, steps = T.ceildiv(N, tile_n), T.ceildiv(K, tile_k)
    work = T.ceildiv(M, tile_m) * cols * steps
    with T.Kernel(T.ceildiv(N, 128), T.ceildiv(M, 32), threads=128) as (right, down):
        for i, j in T.Parallel(32, 128):
            Y[down * 32 + i, right * 128 + j] = 0
    with T.Kernel(blocks, threads=256) as block:
        x = T.alloc_shared((tile_m, tile_k), T.float16)
        w = T.alloc_shared((tile_n, tile_k), T.float16)
        y = T.alloc_fragment((tile_m, tile_n), T.float32)
        begin, end = work * block // blocks, work * (block + 1) // blocks
        for tile in range(begin // steps, T.ceildiv(end, steps)):
            row, col = tile // cols, tile % cols
            first, last = T.max(begin - tile * steps, 0), T.min(end - tile * steps, steps)
            T.clear(y)
            for step in T.Pipelined(last - first, num_stages=4):
                T.copy(X[row * tile_m, (first + step) * tile_k], x)
                T.copy(W[col * tile_n, (first + step) * tile_k], w)
                T.gemm(x, w, y, transpose_B=True)
            T.atomic_add(Y[row * tile_m, col * tile_n], y)
    return Y


def make_inputs(m, n, k, device):
    return [torch.randn(rows, k, device=device).half() for rows in (m, n)]


def reference(x, w):
    return x.float() @ w.float().T


def check_stream_k_gemm(device):
    x, w = make_inputs(136, 264, 328, device)
    torch.testing.assert_close(stream_k_gemm(x, w, blocks=5), reference(x, w), rtol=1e-4, atol=1e-3)
