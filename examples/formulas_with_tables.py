"""Five formulas whose keys or weights come in groups, pages or masked blocks."""

# A function that is defined in a loop is inlined there, so it cannot outlive the indices that it reads.
# ruff: noqa: B023

import tile_dsl
import tile_dsl.language as T
from tile_dsl import tile_grid, tile_range


def attend(query, key, value, keys, width):
    """Element `e` of one query's result. `key` and `value` take one of `keys`, and a place in a head."""

    def score(j):
        return sum(query(d) * key(j, d) for d in tile_range(width)) * width**-0.5

    top = max(score(j) for j in keys)
    total = sum(T.exp(score(j) - top) for j in keys)
    return lambda e: sum(T.exp(score(j) - top) * value(j, e) for j in keys) / total


@tile_dsl.jit
def decoding_attention(Q, K, V):
    """One new token for each sequence, with heads that share keys."""
    (B, H, D), (_, G, L, _) = Q.shape, K.shape
    Out = T.empty(Q.shape, Q.dtype)
    for b, h in tile_grid(B, H):
        g = h // (H // G)
        result = attend(lambda d: Q[b, h, d], lambda j, d: K[b, g, j, d], lambda j, d: V[b, g, j, d], tile_range(L), D)
        for e in tile_range(D):
            Out[b, h, e] = result(e)
    return Out


@tile_dsl.jit
def paged_attention(Q, K, V, Pages, Lengths):
    """The same, on a cache of (pages, page, heads, D). `Pages[b]` lists a sequence's."""
    (B, H, D), (_, page, G, _) = Q.shape, K.shape
    Out = T.empty(Q.shape, Q.dtype)
    for b, h in tile_grid(B, H):

        def row(Cache):
            return lambda j, d: Cache[Pages[b, j // page], j % page, h // (H // G), d]

        result = attend(lambda d: Q[b, h, d], row(K), row(V), tile_range(Lengths[b]), D)
        for e in tile_range(D):
            Out[b, h, e] = result(e)
    return Out


@tile_dsl.jit
def block_sparse_attention(Q, K, V, Mask, block: int):
    """`Mask[h]` says which blocks of keys each block of queries sees."""
    B, H, L, D = Q.shape
    Out = T.empty(Q.shape, Q.dtype)
    for b, h, i in tile_grid(B, H, L):
        keys = [j for j in tile_range(L) if Mask[h, i // block, j // block]]
        result = attend(lambda d: Q[b, h, i, d], lambda j, d: K[b, h, j, d], lambda j, d: V[b, h, j, d], keys, D)
        for e in tile_range(D):
            Out[b, h, i, e] = result(e)
    return Out


@tile_dsl.jit
def document_attention(Q, K, V, Document):
    """A token sees those before it that have its document's number."""
    B, H, L, D = Q.shape
    Out = T.empty(Q.shape, Q.dtype)
    for b, h, i in tile_grid(B, H, L):
        keys = [j for j in tile_range(i + 1) if Document[j] == Document[i]]
        result = attend(lambda d: Q[b, h, i, d], lambda j, d: K[b, h, j, d], lambda j, d: V[b, h, j, d], keys, D)
        for e in tile_range(D):
            Out[b, h, i, e] = result(e)
    return Out


@tile_dsl.jit
def block_routed_linear(X, W, Expert, block: int):
    """Each block of rows goes through its own expert."""
    (M, K), N = X.shape, W.shape[1]
    Y = T.empty((M, N), X.dtype)
    for i, j in tile_grid(M, N):
        Y[i, j] = sum(X[i, k] * W[Expert[i // block], j, k] for k in tile_range(K))
    return Y
