"""Sorts pairs by expert, cuts each expert's slots into tiles, and adds a token's results up again.

`Ends[e]` is where expert e's slots end. `Tiles` has a row (expert, first slot, end) for each tile, and their number in
its last row. A pair whose expert is not among ours is *foreign*: its slot lies after the last expert's.
"""

from typing import Any, NamedTuple

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.rows import single
from tile_ops.kernels.tensors import strided

_THREADS = 128
_CLEARED_ROWS, _SPREAD_COLUMNS = 64, 2048


class Segment(NamedTuple):
    """The slots from `top` to `end` are all `expert`'s."""

    expert: Any
    top: Any
    end: Any


def tile_count(Tiles, Index):
    """With no `Tiles`, nothing was sorted: each pair of `Index` is a tile, and its own slot."""
    if Tiles is None:
        return Index.shape[0] * Index.shape[1]
    return T.max(T.min(Tiles[Tiles.shape[0] - 1, 0], Tiles.shape[0]), 0)  # so that tiles' numbers surely fit 32 bits


@T.macro
def segment(number, Tiles, Index, experts):
    if Tiles is not None:
        return Segment(Tiles[number, 0], Tiles[number, 1], Tiles[number, 2])
    expert = _own(Index[number // Index.shape[1], number % Index.shape[1]], experts)
    return Segment(expert, number, number + T.if_then_else(expert < experts, 1, 0))


def _own(index, experts):
    """`experts` stands for every foreign one."""
    return T.cast(T.if_then_else(T.And(index >= 0, index < experts), index, experts), T.int32)


@T.macro
def _sum_before(expert, term):
    parts, total = T.alloc_fragment((_THREADS,), T.int32), T.alloc_fragment((1,), T.int32)
    T.clear(parts)
    for first in T.serial(0, expert, _THREADS):
        for i in T.Parallel(_THREADS):
            parts[i] += T.if_then_else(first + i < expert, term(first + i), 0)
    T.reduce_sum(parts, total, dim=0)
    return total[0]


@T.macro
def _cut(Tiles, expert, experts, begin, size, height):
    """Writes this expert's rows of `Tiles`. The block after the last expert's writes their number."""
    first = _sum_before(expert, lambda other: T.ceildiv(size(other), height))
    count = T.if_then_else(expert < experts, T.ceildiv(size(expert), height), 0)
    for start in T.serial(0, count, _THREADS):
        for i in T.Parallel(_THREADS):
            if start + i < count:
                top = begin + (start + i) * height
                Tiles[first + start + i, 0] = expert
                Tiles[first + start + i, 1] = top
                Tiles[first + start + i, 2] = T.min(top + height, begin + size(expert))
    if expert == experts:
        for i in T.Parallel(3):
            Tiles[Tiles.shape[0] - 1, i] = first


@tile_dsl.jit(name="_cut_into_tiles")
def cut_into_tiles(Ends, slots: T.int32, most: T.int32, height: T.int32):
    """`Tiles`, of which there are at `most` so many."""
    E = T.dynamic("E")
    Ends: T.Tensor((E,), Ends.dtype)
    Tiles = T.empty((most + 1, 3), T.int32)

    def size(expert):
        return T.cast(Ends[expert] - Ends[expert - 1], T.int32)

    with T.Kernel(E + 1, threads=_THREADS) as expert:
        if expert < E:
            is_in_order = Ends[expert - 1] <= Ends[expert] and Ends[expert] <= slots
            T.device_assert(is_in_order, "`offsets` must not decrease, nor pass the number of rows")
        _cut(Tiles, expert, E, T.cast(Ends[expert - 1], T.int32), size, T.max(height, 1))
    return Tiles


@tile_dsl.jit(name="_route")
def route(Index, experts: T.int32, top_k: T.int32, most: T.int32, height: T.int32, width: int):
    """A stable counting sort of the flat `Index`. Gives each slot's pair and token too, and each pair's slot."""
    S = T.dynamic("S")
    Index: T.Tensor((S,), Index.dtype)
    Ends, Tiles = T.empty((experts,), T.int32), T.empty((most + 1, 3), T.int32)
    Pairs, Tokens, Slots = T.empty((S,), T.int32), T.empty((S,), T.int32), T.empty((S,), T.int32)
    Counts = T.alloc_global((experts + 1,), T.int32)
    threads = max(_THREADS, width // 16)

    def hit(pair, expert):
        return T.if_then_else(T.And(pair < S, _own(Index[pair], experts) == expert), 1, 0)

    with T.Kernel(experts + 1, threads=threads) as expert:
        hits, count = T.alloc_fragment((width,), T.int32), T.alloc_fragment((1,), T.int32)
        T.clear(hits)
        for first in T.serial(0, S, width):
            for i in T.Parallel(width):
                hits[i] += hit(first + i, expert)
        T.reduce_sum(hits, count, dim=0)
        Counts[expert] = count[0]

    with T.Kernel(experts + 1, threads=threads) as expert:
        hits, ranks = T.alloc_fragment((width,), T.int32), T.alloc_fragment((width,), T.int32)
        count = T.alloc_fragment((1,), T.int32)
        begin = _sum_before(expert, lambda other: Counts[other])
        Ends[expert] = begin + Counts[expert]
        _cut(Tiles, expert, experts, begin, lambda other: Counts[other], T.max(height, 1))
        taken = T.alloc_var(T.int32, init=begin)
        for first in T.serial(0, T.if_then_else(Counts[expert] > 0, S, 0), width):
            for i in T.Parallel(width):
                hits[i] = hit(first + i, expert)
            T.cumsum(hits, ranks, dim=0)
            for i in T.Parallel(width):
                if hits[i] == 1:
                    slot = taken + ranks[i] - 1
                    Pairs[slot], Tokens[slot], Slots[first + i] = first + i, (first + i) // T.max(top_k, 1), slot
            T.reduce_sum(hits, count, dim=0)
            taken += count[0]
    return Ends, Tiles, Pairs, Tokens, Slots


@tile_dsl.jit(name="_spread_rows")
def spread_rows(X, Slots):
    """Copies each token's row to its slots. Going by tokens reads it only once."""
    M, N, K = T.dynamic("M, N, K")
    X: strided("X", (M, N), X.dtype)
    Slots: T.Tensor((M, K), T.int32)
    Y = T.empty((M * K, N), X.dtype)
    with T.Kernel(T.ceildiv(N, _SPREAD_COLUMNS), M, threads=_THREADS) as (column, token):
        row = T.alloc_fragment((_SPREAD_COLUMNS,), X.dtype)
        T.copy(X[token, column * _SPREAD_COLUMNS], row)
        for k in T.serial(K):
            T.copy(row, Y[Slots[token, k], column * _SPREAD_COLUMNS])
    return Y


@tile_dsl.jit(name="_clear_after")
def clear_after(Rows, Ends):
    S, N, E = T.dynamic("S, N, E")
    Rows: T.Tensor((S, N), Rows.dtype)
    Ends: T.Tensor((E,), Ends.dtype)
    with T.Kernel(T.ceildiv(S, _CLEARED_ROWS), threads=_THREADS) as block:
        end = T.min((block + 1) * _CLEARED_ROWS, S)
        for slot in T.serial(T.max(block * _CLEARED_ROWS, T.cast(Ends[E - 1], T.int32)), end):
            for left in T.serial(T.ceildiv(N, 1024)):
                for j in T.Parallel(1024):
                    Rows[slot, left * 1024 + j] = 0


@tile_dsl.jit(name="_combine")
def combine(Rows, Index, Slots, Shares, experts: T.int32, top_k: int, width: int):
    """For each token, the sum of its slots' rows times their shares, in the order of `Index`."""
    M, N, S, K = T.dynamic("M, N, S, K")
    Rows: T.Tensor((S, N), Rows.dtype)
    Index: T.Tensor((M, K), Index.dtype)
    Slots: T.Tensor((S,), T.int32)
    Shares: T.Tensor((M, K), Shares.dtype)
    Y = T.empty((M, N), Rows.dtype)
    with T.Kernel(M, T.ceildiv(N, width), threads=_THREADS) as (token, column):
        total = T.alloc_fragment((width,), T.float32)
        T.clear(total)
        for k in list(range(top_k)):
            is_own = _own(Index[token, k], experts) < experts
            pair = token * top_k + k
            slot = T.if_then_else(is_own, pair if Slots is None else Slots[pair], S)  # past the end there are zeros
            share = 1.0 if Shares is None else T.if_then_else(is_own, single(Shares[token, k]), 0.0)
            for j in T.Parallel(width):
                total[j] += share * single(Rows[slot, column * width + j])
        T.copy(total, Y[token, column * width])
    return Y
