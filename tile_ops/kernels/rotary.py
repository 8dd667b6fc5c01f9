"""Rotary position embedding, which pairs element j of a head with element j + size / 2."""

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.rows import single
from tile_ops.kernels.tensors import strided

_PAIRS_PER_BLOCK = 1024
_HEADS_PER_BLOCK = 4


@tile_dsl.jit(name="_rotate_heads")
def rotate_heads(X, Cos, Sin, transposed: T.bool):
    """There is a pair of tables for each sequence, or one for all. `transposed` gives the gradient."""
    B, L, H, tables = T.dynamic("B, L, H, tables")
    D = T.const("D")
    X: strided("X", (B, L, H, D), X.dtype)
    Cos: T.Tensor((tables, L, D), Cos.dtype)
    Sin: T.Tensor((tables, L, D), Sin.dtype)
    Y = T.empty((B, L, H, D), X.dtype)
    half = D // 2
    tokens = max(1, _PAIRS_PER_BLOCK // (_HEADS_PER_BLOCK * tile_dsl.next_power_of_2(half)))
    with T.Kernel(T.ceildiv(H, _HEADS_PER_BLOCK), T.ceildiv(L, tokens), B, threads=128) as (group, span, sequence):
        table = T.min(sequence, tables - 1)
        to_low, to_high = T.if_then_else(transposed, half, 0), T.if_then_else(transposed, 0, half)
        sign = T.if_then_else(transposed, -1.0, 1.0)
        low = T.alloc_fragment((tokens, _HEADS_PER_BLOCK, half), T.float32)
        high = T.alloc_fragment((tokens, _HEADS_PER_BLOCK, half), T.float32)
        first, head = span * tokens, group * _HEADS_PER_BLOCK
        T.copy(X[sequence, first, head, 0], low)
        T.copy(X[sequence, first, head, half], high)
        for i, h, j in T.Parallel(*low.shape):
            from_high = sign * high[i, h, j] * single(Sin[table, first + i, to_low + j])
            from_low = sign * low[i, h, j] * single(Sin[table, first + i, to_high + j])
            low[i, h, j] = low[i, h, j] * single(Cos[table, first + i, j]) - from_high
            high[i, h, j] = high[i, h, j] * single(Cos[table, first + i, half + j]) + from_low
        T.copy(low, Y[sequence, first, head, 0])
        T.copy(high, Y[sequence, first, head, half])
    return Y
