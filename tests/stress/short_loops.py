"""Kernels whose epilogue is most of their work."""

import torch

import tile_dsl
import tile_dsl.language as T


@tile_dsl.jit
def five_products(A, B, count: int = 5):
    """Each block has two iterations and many accumulators, and writes its results through a shared tile."""
    M = T.dynamic("M")
    A: T.Tensor((M, 64), T.float16)
    B: T.Tensor((count * 64, 64), T.float16)
    C = T.empty((count, M, 64), T.float16)
    with T.Kernel(T.ceildiv(M, 64), threads=128) as row:
        a, result = T.alloc_shared((64, 32), T.float16), T.alloc_shared((64, 64), T.float16)
        weights = [T.alloc_shared((64, 32), T.float16) for _ in range(count)]
        sums = [T.alloc_fragment((64, 64), T.float32) for _ in range(count)]
        for total in sums:
            T.clear(total)
        for k in T.Pipelined(2, num_stages=2):
            T.copy(A[row * 64, k * 32], a)
            for at, (b, total) in enumerate(zip(weights, sums, strict=True)):
                T.copy(B[at * 64, k * 32], b)
                T.gemm(a, b, total, transpose_B=True)
        for at, total in enumerate(sums):
            T.copy(total, result)
            for i, j in T.Parallel(64, 64):
                if row * 64 + i < M:
                    C[at, row * 64 + i, j] = -result[i, j]
    return C


def five_products_reference(a, b):
    return -(a.double() @ b.double().view(-1, 64, 64).mT)


@tile_dsl.jit
def overwritten_results(A, B, rounds: int):
    """Each round writes the same three tiles again, so only the last round's may stay."""
    M = T.const("M")
    A: T.Tensor((rounds, M, 16), T.float16)
    B: T.Tensor((16, 128), T.float16)
    X, Y, Z = T.empty((M, 128), T.float16), T.empty((M, 128), T.float16), T.empty((M, 128), T.float16)
    with T.Kernel(M // 64, threads=128) as row:
        a, b = T.alloc_shared((64, 16), T.float16), T.alloc_shared((16, 128), T.float16)
        c = T.alloc_fragment((64, 128), T.float32)
        T.copy(B, b)
        for step in T.Pipelined(rounds, num_stages=2):
            T.copy(A[step, row * 64, 0], a)
            T.gemm(a, b, c, clear_accum=True)
            for at, Result in enumerate((X, Y, Z)):
                for i, j in T.Parallel(64, 128):
                    Result[row * 64 + i, j] = c[i, j] + at
    return X, Y, Z


def overwritten_results_reference(a, b):
    return tuple(torch.matmul(a[-1].double(), b.double()) + at for at in range(3))
