"""Causal attention in which each block of queries sees only the blocks of keys on its list.

The copies' addresses come from memory, and the loop is pipelined all the same.
"""

import torch

import tile_dsl
import tile_dsl.language as T

BLOCK = 128


@tile_dsl.jit(pass_configs={tile_dsl.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def block_sparse_attention(Q, K, V, Lists, Counts):
    """Block r of head h sees the blocks `Lists[h, r, :Counts[h, r]]`: at least one, and none after r."""
    heads, length, dim, blocks, most = T.const("heads, length, dim, blocks, most")
    Q: T.Tensor((heads, length, dim), T.float16)
    K: T.Tensor((heads, length, dim), T.float16)
    V: T.Tensor((heads, length, dim), T.float16)
    Lists: T.Tensor((heads, blocks, most), T.int32)
    Counts: T.Tensor((heads, blocks), T.int32)
    Out = T.empty((heads, length, dim), T.float16)
    with T.Kernel(blocks, heads, threads=256) as (row, h):
        q = T.alloc_shared((BLOCK, dim), T.float16)
        k = T.alloc_shared((BLOCK, dim), T.float16)
        v = T.alloc_shared((BLOCK, dim), T.float16)
        scores = T.alloc_fragment((BLOCK, BLOCK), T.float32)
        weights = T.alloc_fragment((BLOCK, BLOCK), T.float16)
        out = T.alloc_fragment((BLOCK, dim), T.float32)
        top = T.alloc_fragment((BLOCK,), T.float32)
        rescale = T.alloc_fragment((BLOCK,), T.float32)
        part = T.alloc_fragment((BLOCK,), T.float32)
        total = T.alloc_fragment((BLOCK,), T.float32)

        scale = dim**-0.5 * 1.44269504
        T.fill(top, -T.infinity(T.float32))
        T.clear(total)
        T.clear(out)
        T.copy(Q[h, row * BLOCK, 0], q)
        for step in T.Pipelined(Counts[h, row], num_stages=2):
            col = Lists[h, row, step]
            T.copy(K[h, col * BLOCK, 0], k)
            T.gemm(q, k, scores, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            if col == row:
                for i, j in T.Parallel(BLOCK, BLOCK):
                    scores[i, j] = T.if_then_else(j <= i, scores[i, j], -T.infinity(T.float32))
            T.copy(top, rescale)
            T.reduce_max(scores, top, dim=1, clear=False)
            for i, j in T.Parallel(BLOCK, BLOCK):
                scores[i, j] = T.exp2(scores[i, j] * scale - top[i] * scale)
            T.reduce_sum(scores, part, dim=1)
            T.copy(scores, weights)
            for i in T.Parallel(BLOCK):
                rescale[i] = T.exp2((rescale[i] - top[i]) * scale)
                total[i] = total[i] * rescale[i] + part[i]
            for i, j in T.Parallel(BLOCK, dim):
                out[i, j] *= rescale[i]
            T.copy(V[h, col * BLOCK, 0], v)
            T.gemm(weights, v, out, policy=T.GemmWarpPolicy.FullRow)
        for i, j in T.Parallel(BLOCK, dim):
            Out[h, row * BLOCK + i, j] = out[i, j] / total[i]
    return Out


def make_inputs(heads, length, dim, most, device):
    """Each block sees itself, and earlier blocks drawn at random."""
    blocks = -(-length // BLOCK)
    priority = torch.rand(heads, blocks, blocks, device=device).tril() + torch.eye(blocks, device=device)
    chosen = priority.topk(most)
    q, k, v = torch.randn(3, heads, length, dim, device=device).half()
    return q, k, v, chosen.indices.int(), (chosen.values > 0).sum(-1).int()


def reference(q, k, v, lists, counts):
    positions = torch.arange(q.shape[1], device=q.device)
    listed = torch.arange(lists.shape[2], device=q.device) < counts[..., None]
    seen = (torch.nn.functional.one_hot(lists.long(), lists.shape[1]) * listed[..., None]).any(2)
    heads = []
    for h in range(len(q)):
        visible = seen[h, positions[:, None] // BLOCK, positions // BLOCK].tril()
        scores = q[h].float() @ k[h].float().T / q.shape[2] ** 0.5
        heads.append(scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v[h].float())
    return torch.stack(heads)


def check_block_sparse_attention(device):
    inputs = make_inputs(2, 3 * BLOCK - 20, 64, 2, device)
    torch.testing.assert_close(block_sparse_attention(*inputs).float(), reference(*inputs), rtol=2e-3, atol=2e-3)
