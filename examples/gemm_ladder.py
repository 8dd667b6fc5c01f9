"""A GEMM, made faster one idea at a time. `python -m bench tilelang --only ladder` measures each step."""

from functools import partial

import torch

import tile_dsl
import tile_dsl.language as T


@tile_dsl.jit
def scalar_gemm(X, W):
    """Each thread sums one element of the result, straight from global memory."""
    M, N, K = T.const("M, N, K")
    X: T.Tensor((M, K), T.float16)
    W: T.Tensor((K, N), T.float16)
    Y = T.empty((M, N), T.float16)
    with T.Kernel(T.ceildiv(N, 32), T.ceildiv(M, 8), threads=(32, 8)) as (col, row):
        i, j = row * 8 + T.get_thread_binding(1), col * 32 + T.get_thread_binding(0)
        total = T.alloc_var(T.float32, init=0)
        for k in range(K):
            total += T.float32(X[i, k]) * T.float32(W[k, j])
        Y[i, j] = total
    return Y


@T.macro
def one_tile(X, W, Y, row, col, tile_m, tile_n, tile_k, stages):
    x = T.alloc_shared((tile_m, tile_k), T.float16)
    w = T.alloc_shared((tile_k, tile_n), T.float16)
    y = T.alloc_fragment((tile_m, tile_n), T.float32)
    T.clear(y)
    for step in T.Pipelined(T.ceildiv(X.shape[1], tile_k), num_stages=stages):
        T.copy(X[row * tile_m, step * tile_k], x)
        T.copy(W[step * tile_k, col * tile_n], w)
        T.gemm(x, w, y)
    T.copy(y, Y[row * tile_m, col * tile_n])


@tile_dsl.jit
def tiled_gemm(X, W, tile_n: int = 128, threads: int = 128, stages: int = 0, group: int = 0):
    """Each block makes one tile of the result on tensor cores, from tiles of X and W in shared memory."""
    M, N, K = T.const("M, N, K")
    X: T.Tensor((M, K), T.float16)
    W: T.Tensor((K, N), T.float16)
    Y = T.empty((M, N), T.float16)
    with T.Kernel(T.ceildiv(N, tile_n), T.ceildiv(M, 128), threads=threads) as (col, row):
        if group:
            T.use_swizzle(group)
        one_tile(X, W, Y, row, col, 128, tile_n, 64, stages)
    return Y


@tile_dsl.jit
def persistent_gemm(X, W, blocks: int = 132):
    """Each block makes many tiles. `blocks` should be the number of multiprocessors."""
    M, N, K = T.const("M, N, K")
    X: T.Tensor((M, K), T.float16)
    W: T.Tensor((K, N), T.float16)
    Y = T.empty((M, N), T.float16)
    with T.Kernel(blocks, threads=256) as block:
        for row, col in T.Persistent([T.ceildiv(M, 128), T.ceildiv(N, 256)], blocks, block):
            one_tile(X, W, Y, row, col, 128, 256, 64, 4)
    return Y


STEPS = {
    "scalar": scalar_gemm,
    # A loaded element is used 128 times, not once.
    "tiles": tiled_gemm,
    # The next tiles load while these are multiplied.
    "pipeline": partial(tiled_gemm, stages=3),
    # A quarter fewer bytes for each multiplication.
    "wide tiles": partial(tiled_gemm, tile_n=256, threads=256, stages=4),
    # Blocks that run together read the same rows and columns, and find them in the L2 cache.
    "block order": partial(tiled_gemm, tile_n=256, threads=256, stages=4, group=8),
    # A tile's first loads run under the previous tile's store.
    "persistent": persistent_gemm,
}


def make_inputs(m, n, k, device):
    return [torch.randn(shape, device=device).half() for shape in [(m, k), (k, n)]]


def reference(x, w):
    return x.float() @ w.float()


def check_gemm_ladder(device):
    for step in (STEPS | {"persistent": partial(persistent_gemm, blocks=3)}).values():
        x, w = make_inputs(10, 40, 24, device) if step is scalar_gemm else make_inputs(136, 264, 328, device)
        torch.testing.assert_close(step(x, w).float(), reference(x, w), rtol=1e-3, atol=1e-3)
