"""Two variants of causal attention, written as plainly as `attention.py`. They get the same schedule."""

import torch

import tile_dsl
import tile_dsl.language as T

FAST_MATH = {tile_dsl.PassConfigKey.TL_ENABLE_FAST_MATH: True}
LOG2_E = 1.44269504


def causal_attention(shape, window, logit, rows, cols, threads):
    """`logit(score, head, distance)` is in units of log 2. A query sees its own key and `window` earlier ones."""
    batch, heads, length, dim = shape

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
            T.fill(top, -1e30)  # finite, since a window can hide a whole tile from a row
            first = 0 if window is None else T.max(block * rows - window, 0) // cols
            for step in T.Pipelined(first, T.ceildiv(T.min(length, (block + 1) * rows), cols), num_stages=2):
                T.copy(K[b, h, step * cols : (step + 1) * cols, :], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                for i, j in T.Parallel(rows, cols):
                    distance = block * rows + i - (step * cols + j)
                    seen = distance >= 0 if window is None else distance >= 0 and distance <= window
                    scores[i, j] = T.if_then_else(seen, logit(scores[i, j], h, distance), -T.infinity(T.float32))
                T.copy(top, rescale)
                T.reduce_max(scores, top, dim=1, clear=False)
                for i in T.Parallel(rows):
                    rescale[i] = T.exp2(rescale[i] - top[i])
                for i, j in T.Parallel(rows, cols):
                    scores[i, j] = T.exp2(scores[i, j] - top[i])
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


@tile_dsl.jit(out_idx=[3], pass_configs=FAST_MATH)
def capped_window_attention(batch, heads, length, dim, cap, window, rows=128, cols=128, threads=256):
    def logit(score, head, distance):
        return T.tanh(score * (dim**-0.5 / cap)) * (cap * LOG2_E)

    return causal_attention((batch, heads, length, dim), window, logit, rows, cols, threads)


@tile_dsl.jit(out_idx=[3], pass_configs=FAST_MATH)
def alibi_attention(batch, heads, length, dim, rows=128, cols=128, threads=256):
    def logit(score, head, distance):
        slope = T.exp2(T.cast(head + 1, T.float32) * (-8 / heads)) * LOG2_E
        return score * (dim**-0.5 * LOG2_E) - slope * T.cast(distance, T.float32)

    return causal_attention((batch, heads, length, dim), None, logit, rows, cols, threads)


def reference(q, k, v, cap=None, window=None, alibi=False):
    """Both variants in PyTorch, a head at a time."""
    heads, length, dim = q.shape[1:]
    positions = torch.arange(length, device=q.device)
    distance = positions[:, None] - positions
    hidden = (distance < 0) | (distance > (length if window is None else window))
    results = []
    for head in range(heads):
        logits = q[:, head].float() @ k[:, head].float().mT * dim**-0.5
        logits = logits if cap is None else torch.tanh(logits / cap) * cap
        logits = logits - 2 ** (-8 * (head + 1) / heads) * distance if alibi else logits
        results.append(logits.masked_fill(hidden, -torch.inf).softmax(-1) @ v[:, head].float())
    return torch.stack(results, dim=1)


def check_capped_window_attention(device):
    q, k, v = (torch.randn(1, 2, 600, 64, device=device).half() for _ in range(3))
    actual = capped_window_attention(1, 2, 600, 64, 2.0, 300)(q, k, v)
    torch.testing.assert_close(actual.float(), reference(q, k, v, cap=2.0, window=300), rtol=2e-3, atol=2e-3)


def check_alibi_attention(device):
    q, k, v = (torch.randn(1, 2, 296, 64, device=device).half() for _ in range(3))
    actual = alibi_attention(1, 2, 296, 64)(q, k, v)
    torch.testing.assert_close(actual.float(), reference(q, k, v, alibi=True), rtol=2e-3, atol=2e-3)
