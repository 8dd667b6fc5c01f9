"""The GEMMs of a mixture of experts in one launch. The sizes of the groups never leave the device."""

import torch

import tile_dsl
import tile_dsl.language as T


def start_of(expert, Ends):
    return T.if_then_else(expert > 0, Ends[expert - 1], 0)


@tile_dsl.jit
def grouped_gemm(X, W, Ends, tile_m: int = 128, tile_n: int = 256, tile_k: int = 64):
    """Rows of X are sorted by expert. Those of expert e end at `Ends[e]`, and are multiplied by `W[e].T`."""
    tokens = T.dynamic("tokens")
    experts, N, K = T.const("experts, N, K")
    X: T.Tensor((tokens, K), T.bfloat16)
    W: T.Tensor((experts, N, K), T.bfloat16)
    Ends: T.Tensor((experts,), T.int32)
    Y = T.empty((tokens, N), T.bfloat16)
    # No tile spans two experts, so each expert may add a partly filled one.
    with T.Kernel(T.ceildiv(N, tile_n), tokens // tile_m + experts, threads=256) as (col, tile):
        x = T.alloc_shared((tile_m, tile_k), T.bfloat16)
        w = T.alloc_shared((tile_n, tile_k), T.bfloat16)
        y = T.alloc_fragment((tile_m, tile_n), T.float32)

        expert = T.alloc_var(T.int32, init=0)
        rest = T.alloc_var(T.int32, init=tile)
        for e in range(experts):
            tiles = T.ceildiv(Ends[e] - start_of(e, Ends), tile_m)
            if expert == e and rest >= tiles:
                expert += 1
                rest -= tiles
        # A spare block has passed every expert. It reads 0 from beyond `Ends`, and so has no rows.
        first, end = start_of(expert, Ends) + rest * tile_m, Ends[expert]

        T.clear(y)
        for step in T.Pipelined(T.if_then_else(first < end, T.ceildiv(K, tile_k), 0), num_stages=4):
            T.copy(X[first, step * tile_k], x)
            T.copy(W[expert, col * tile_n, step * tile_k], w)
            T.gemm(x, w, y, transpose_B=True)
        for i, j in T.Parallel(tile_m, tile_n):
            if first + i < end:
                Y[first + i, col * tile_n + j] = y[i, j]
    return Y


def make_inputs(sizes, n, k, device):
    x, w = torch.randn(sum(sizes), k, device=device), torch.randn(len(sizes), n, k, device=device) / k**0.5
    return x.bfloat16(), w.bfloat16(), torch.tensor(sizes, device=device).cumsum(0).int()


def reference(x, w, ends):
    groups = x.float().tensor_split(ends[:-1].tolist())
    return torch.cat([group @ weight.float().T for group, weight in zip(groups, w, strict=True)])


def check_grouped_gemm(device):
    for sizes in [(130, 0, 5, 128), (0, 1, 70, 0)]:
        inputs = make_inputs(sizes, 264, 128, device)
        torch.testing.assert_close(grouped_gemm(*inputs).float(), reference(*inputs), rtol=1e-2, atol=1e-3)
