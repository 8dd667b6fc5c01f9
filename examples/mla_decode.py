"""One decoding step of multi-head latent attention.

All heads share one cache, whose latent part is both key and value. So heads take the place of query rows, and a tile
of the cache is loaded once for both matmuls.
"""

import torch

import tile_dsl
import tile_dsl.language as T


@tile_dsl.jit(pass_configs={tile_dsl.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def mla_decode(Q, QRotary, Latent, Rotary, Lengths, rows: int = 64, cols: int = 64):
    """Sequence b has `Lengths[b]` tokens, at least one. The rest of its cache must hold finite numbers."""
    batch, heads, capacity, dim, rotary_dim = T.const("batch, heads, capacity, dim, rotary_dim")
    Q: T.Tensor((batch, heads, dim), T.float16)
    QRotary: T.Tensor((batch, heads, rotary_dim), T.float16)
    Latent: T.Tensor((batch, capacity, dim), T.float16)
    Rotary: T.Tensor((batch, capacity, rotary_dim), T.float16)
    Lengths: T.Tensor((batch,), T.int32)
    Out = T.empty((batch, heads, dim), T.float16)
    by_columns = T.GemmWarpPolicy.FullCol  # the output is too wide for one warpgroup's registers
    with T.Kernel(T.ceildiv(heads, rows), batch, threads=256) as (group, b):
        q = T.alloc_shared((rows, dim), T.float16)
        q_rotary = T.alloc_shared((rows, rotary_dim), T.float16)
        latent = T.alloc_shared((cols, dim), T.float16)
        rotary = T.alloc_shared((cols, rotary_dim), T.float16)
        weights = T.alloc_shared((rows, cols), T.float16)  # both warpgroups need all of it
        scores = T.alloc_fragment((rows, cols), T.float32)
        out = T.alloc_fragment((rows, dim), T.float32)
        top = T.alloc_fragment((rows,), T.float32)
        rescale = T.alloc_fragment((rows,), T.float32)
        part = T.alloc_fragment((rows,), T.float32)
        total = T.alloc_fragment((rows,), T.float32)

        scale = (dim + rotary_dim) ** -0.5 * 1.44269504
        length = Lengths[b]
        T.copy(Q[b, group * rows, 0], q)
        T.copy(QRotary[b, group * rows, 0], q_rotary)
        T.clear(out)
        T.clear(total)
        T.fill(top, -T.infinity(T.float32))
        for step in T.Pipelined(T.ceildiv(length, cols), num_stages=2):
            T.copy(Latent[b, step * cols, 0], latent)
            T.copy(Rotary[b, step * cols, 0], rotary)
            T.gemm(q, latent, scores, transpose_B=True, clear_accum=True, policy=by_columns)
            T.gemm(q_rotary, rotary, scores, transpose_B=True, policy=by_columns)
            for i, j in T.Parallel(rows, cols):
                scores[i, j] = T.if_then_else(step * cols + j < length, scores[i, j] * scale, -T.infinity(T.float32))
            T.copy(top, rescale)
            T.reduce_max(scores, top, dim=1, clear=False)
            for i, j in T.Parallel(rows, cols):
                scores[i, j] = T.exp2(scores[i, j] - top[i])
            T.copy(scores, weights)
            T.reduce_sum(scores, part, dim=1)
            for i in T.Parallel(rows):
                rescale[i] = T.exp2(rescale[i] - top[i])
                total[i] = total[i] * rescale[i] + part[i]
            for i, j in T.Parallel(rows, dim):
                out[i, j] *= rescale[i]
            T.gemm(weights, latent, out, policy=by_columns)
        for i, j in T.Parallel(rows, dim):
            Out[b, group * rows + i, j] = out[i, j] / total[i]
    return Out


def make_inputs(lengths, heads, device, dim=512, rotary_dim=64):
    shapes = [(len(lengths), rows, width) for rows in (heads, max(lengths)) for width in (dim, rotary_dim)]
    return *(torch.randn(shape, device=device).half() for shape in shapes), torch.tensor(lengths, device=device).int()


def reference(q, q_rotary, latent, rotary, lengths):
    scores = q.float() @ latent.float().mT + q_rotary.float() @ rotary.float().mT
    unused = torch.arange(latent.shape[1], device=q.device) >= lengths[:, None, None]
    scores = scores.masked_fill(unused, -torch.inf) / (q.shape[2] + q_rotary.shape[2]) ** 0.5
    return scores.softmax(-1) @ latent.float()


def check_mla_decode(device):
    inputs = make_inputs([1, 150], 48, device)
    torch.testing.assert_close(mla_decode(*inputs).float(), reference(*inputs), rtol=2e-3, atol=2e-3)
