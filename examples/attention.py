"""Attention as a user writes it: no barriers, no warp roles, no peeled loop. The schedule is the compiler's job."""

import torch
import torch.nn.functional as F

import tile_dsl
import tile_dsl.language as T


@tile_dsl.jit(out_idx=[3], pass_configs={tile_dsl.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def plain_attention(batch, heads, length, dim, causal, rows=128, cols=128, threads=256):
    shape = (batch, heads, length, dim)
    scale = dim**-0.5 * 1.44269504

    @T.prim_func
    def program(
        Q: T.Tensor(shape, T.float16),
        K: T.Tensor(shape, T.float16),
        V: T.Tensor(shape, T.float16),
        Out: T.Tensor(shape, T.float16),
    ):
        with T.Kernel(T.ceildiv(length, rows), heads, batch, threads=threads) as (block, h, b):
            q = T.alloc_shared((rows, dim), T.float16)
            k = T.alloc_shared((cols, dim), T.float16)
            v = T.alloc_shared((cols, dim), T.float16)
            scores = T.alloc_fragment((rows, cols), T.float32)
            weights = T.alloc_fragment((rows, cols), T.float16)
            out = T.alloc_fragment((rows, dim), T.float32)
            top = T.alloc_fragment((rows,), T.float32)
            rescale = T.alloc_fragment((rows,), T.float32)
            part = T.alloc_fragment((rows,), T.float32)
            total = T.alloc_fragment((rows,), T.float32)

            T.copy(Q[b, h, block * rows : (block + 1) * rows, :], q)
            T.clear(out)
            T.clear(total)
            T.fill(top, -T.infinity(T.float32))
            visible = T.min(length, (block + 1) * rows) if causal else length
            for step in T.Pipelined(T.ceildiv(visible, cols), num_stages=2):
                T.copy(K[b, h, step * cols : (step + 1) * cols, :], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                for i, j in T.Parallel(rows, cols):
                    last = T.min(block * rows + i, length - 1) if causal else length - 1
                    scores[i, j] = T.if_then_else(step * cols + j <= last, scores[i, j], -T.infinity(T.float32))
                T.copy(top, rescale)
                T.reduce_max(scores, top, dim=1, clear=False)
                for i in T.Parallel(rows):
                    rescale[i] = T.exp2(rescale[i] * scale - top[i] * scale)
                for i, j in T.Parallel(rows, cols):
                    scores[i, j] = T.exp2(scores[i, j] * scale - top[i] * scale)
                T.reduce_sum(scores, part, dim=1)
                for i in T.Parallel(rows):
                    total[i] = total[i] * rescale[i] + part[i]
                T.copy(scores, weights)
                for i, j in T.Parallel(rows, dim):
                    out[i, j] *= rescale[i]
                T.copy(V[b, h, step * cols : (step + 1) * cols, :], v)
                T.gemm(weights, v, out, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(rows, dim):
                out[i, j] /= total[i]
            T.copy(out, Out[b, h, block * rows : (block + 1) * rows, :])

    return program


def check_plain_attention(device):
    for length, dim, causal in [(256, 64, False), (296, 128, True)]:
        q, k, v = (torch.randn(1, 2, length, dim, device=device).half() for _ in range(3))
        expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
        actual = plain_attention(1, 2, length, dim, causal)(q, k, v)
        torch.testing.assert_close(actual.float(), expected, rtol=2e-3, atol=2e-3)
