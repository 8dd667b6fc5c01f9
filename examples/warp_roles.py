"""A GEMM whose warp specialisation is written by hand: one warpgroup loads, and two multiply.

`T.Pipelined` finds the same schedule by itself. This form is for schedules that it does not find.
"""

import torch

import tile_dsl
import tile_dsl.language as T


@tile_dsl.jit(out_idx=[2])
def gemm_with_roles(M, N, K, tile_m=128, tile_n=256, tile_k=64, stages=3):
    @T.prim_func
    def program(X: T.Tensor((M, K), T.float16), W: T.Tensor((K, N), T.float16), Y: T.Tensor((M, N), T.float16)):
        with T.Kernel(T.ceildiv(N, tile_n), T.ceildiv(M, tile_m), threads=384) as (col, row):
            x = T.alloc_shared((stages, tile_m, tile_k), T.float16)
            w = T.alloc_shared((stages, tile_k, tile_n), T.float16)
            y = T.alloc_fragment((tile_m, tile_n), T.float32)
            loaded = T.alloc_barrier([128] * stages)
            consumed = T.alloc_barrier([256] * stages)
            thread = T.get_thread_binding()

            if thread < 256:
                T.set_max_nreg(232, 1)
                T.clear(y)
                for step in T.serial(T.ceildiv(K, tile_k)):
                    T.barrier_wait(loaded[step % stages], step // stages % 2)
                    T.gemm(x[step % stages, :, :], w[step % stages, :, :], y)
                    T.barrier_arrive(consumed[step % stages])
                T.copy(y, Y[row * tile_m, col * tile_n])
            else:
                T.set_max_nreg(40, 0)
                for step in T.serial(T.ceildiv(K, tile_k)):
                    stage, top, left, near = step % stages, row * tile_m, col * tile_n, step * tile_k
                    # On a fresh barrier parity 1 passes, so the first iterations find their stages free.
                    T.barrier_wait(consumed[stage], (step // stages + 1) % 2)
                    T.tma_copy(X[top : top + tile_m, near : near + tile_k], x[stage, :, :], barrier=loaded[stage])
                    T.tma_copy(W[near : near + tile_k, left : left + tile_n], w[stage, :, :], barrier=loaded[stage])
                    T.barrier_arrive(loaded[stage])

    return program


def make_inputs(m, n, k, device):
    return torch.randn(m, k, device=device).half(), (torch.randn(k, n, device=device) / k**0.5).half()


def reference(x, w):
    return x.float() @ w.float()


def check_gemm_with_roles(device):
    x, w = (torch.randint(-2, 3, shape, device=device).half() for shape in [(200, 328), (328, 264)])
    torch.testing.assert_close(gemm_with_roles(200, 264, 328)(x, w), reference(x, w).half(), rtol=0, atol=0)
