"""Kernels whose tiles TMA refills right after ordinary loads have read them, with little work between the two."""

import tile_dsl
import tile_dsl.language as T

HAND_OVERS = ("mbarrier", "one lane", "named barrier", "block barrier", "no thread groups", "one issuer", "same warp")


@tile_dsl.jit
def thin_gemm(A, B, stages: int, rows: int = 16, threads: int = 64):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), T.float16)
    B: T.Tensor((N, K), T.float16)
    C = T.empty((M, N), T.float32)
    with T.Kernel(M // rows, N // 128, threads=threads) as (row, column):
        a, b = T.alloc_shared((rows, 32), T.float16), T.alloc_shared((128, 32), T.float16)
        c = T.alloc_fragment((rows, 128), T.float32)
        T.clear(c)
        for k in T.Pipelined(K // 32, num_stages=stages):
            T.copy(A[row * rows, k * 32], a)
            T.copy(B[column * 128, k * 32], b)
            T.gemm(a, b, c, transpose_B=True)
        T.copy(c, C[row * rows, column * 128])
    return C


@tile_dsl.jit
def thin_gemm_by_hand(A, B, stages: int):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), T.float16)
    B: T.Tensor((N, K), T.float16)
    C = T.empty((M, N), T.float32)
    with T.Kernel(M // 16, N // 128, threads=96) as (row, column):
        a, b = T.alloc_shared((stages, 16, 32), T.float16), T.alloc_shared((stages, 128, 32), T.float16)
        c = T.alloc_fragment((16, 128), T.float32)
        full, free = T.alloc_barrier([32] * stages), T.alloc_barrier([64] * stages)
        if T.get_thread_binding() < 64:
            T.clear(c)
            for k in T.serial(K // 32):
                T.barrier_wait(full[k % stages], k // stages % 2)
                T.gemm(a[k % stages, :, :], b[k % stages, :, :], c, transpose_B=True)
                T.barrier_arrive(free[k % stages])
            T.copy(c, C[row * 16, column * 128])
        else:
            for k in T.serial(K // 32):
                stage, top, left, near = k % stages, row * 16, column * 128, k * 32
                T.barrier_wait(free[stage], (k // stages + 1) % 2)
                T.tma_copy(A[top : top + 16, near : near + 32], a[stage, :, :], barrier=full[stage])
                T.tma_copy(B[left : left + 128, near : near + 32], b[stage, :, :], barrier=full[stage])
                T.barrier_arrive(full[stage])
    return C


@tile_dsl.jit
def row_sums(X, Scale, stages: int, blocks: int):
    """Adds up each row's runs of 64, reversed and scaled. Each block takes many tiles, so `scale` is refilled too."""
    M, K = T.const("M, K")
    X: T.Tensor((M, K), T.float32)
    Scale: T.Tensor((M, 64), T.float32)
    Y = T.empty((M, 64), T.float32)
    with T.Kernel(blocks, threads=64) as block:
        x, scale = T.alloc_shared((16, 64)), T.alloc_shared((16, 64))
        y = T.alloc_fragment((16, 64))
        for iteration in T.serial(M // 16 // blocks):
            top = (iteration * blocks + block) * 16
            T.copy(Scale[top, 0], scale)
            T.clear(y)
            for k in T.Pipelined(K // 64, num_stages=stages):
                T.copy(X[top, k * 64], x)
                for i, j in T.Parallel(16, 64):
                    y[i, j] += x[i, 63 - j]
            for i, j in T.Parallel(16, 64):
                Y[top + i, j] = y[i, j] * scale[i, j]
    return Y


@tile_dsl.jit
def by_hand(X, hand_over: str):
    """Adds up each row's runs of 64, reversed. `hand_over` is how the readers let the one tile be refilled."""
    M, K = T.const("M, K")
    X: T.Tensor((M, K), T.float32)
    Y = T.empty((M, 64), T.float32)
    with T.Kernel(M // 16, threads=64) as block:
        x, y = T.alloc_shared((16, 64)), T.alloc_fragment((16, 64))
        thread = T.get_thread_binding()
        full = T.alloc_barrier({"no thread groups": 64, "one issuer": 1, "same warp": 1}.get(hand_over, 32))
        free = T.alloc_barrier(1 if hand_over == "one lane" else 32)

        @T.macro
        def load(k):
            T.tma_copy(X[block * 16 : block * 16 + 16, k * 64 : k * 64 + 64], x, barrier=full)
            T.barrier_arrive(full)

        @T.macro
        def add(k):
            T.barrier_wait(full, k % 2)
            for i, j in T.Parallel(16, 64):
                y[i, j] += x[i, 63 - j]

        T.clear(y)
        for k in T.serial(K // 64):
            if hand_over == "no thread groups":
                load(k)
                add(k)
                T.sync_threads()
            elif hand_over == "one issuer":
                if thread == 0:
                    load(k)
                add(k)
                T.sync_threads()
            elif hand_over == "same warp":
                if thread == 0:
                    load(k)
                if thread < 32:
                    add(k)
                    T.sync_warp()
            else:
                if thread < 32:
                    add(k)
                    if hand_over == "mbarrier" or (hand_over == "one lane" and thread == 0):
                        T.barrier_arrive(free)
                    elif hand_over == "named barrier":
                        T.named_barrier_arrive(1, 64)
                else:
                    load(k)
                    if hand_over == "named barrier":
                        T.sync_threads(1, 64)
                    elif hand_over != "block barrier":
                        T.barrier_wait(free, k % 2)
                if hand_over == "block barrier":
                    T.sync_threads()
        T.copy(y, Y[block * 16, 0])
    return Y
