"""Writes new keys and values into a cache. Here the axes are (batch, length, heads, head size)."""

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.tensors import strided

_HEADS = 8


@T.macro
def _write(New, Cache, sequence, number, block, row, first_head):
    for i, j in T.Parallel(_HEADS, New.shape[3]):
        Cache[block, row, first_head + i, j] = New[sequence, number, first_head + i, j]


@tile_dsl.jit(name="_append_to_cache_kernel", writes=["K", "V"])
def append_to_cache(NewK, NewV, K, V, Lengths, Entries, Table, dim: int, value_dim: int):
    """Appends to the `Lengths[b]` keys of each sequence. NewV, V, Entries and Table may be None."""
    batch, count, heads, entries, page = T.dynamic("batch, count, heads, entries, page")
    dtype = K.dtype
    NewK: strided("NewK", (batch, count, heads, dim), dtype)
    K: strided("K", (entries, page, heads, dim), dtype)
    NewV: strided("NewV", (batch, count, heads, value_dim), dtype)
    V: strided("V", (entries, page, heads, value_dim), dtype)
    Lengths: T.Tensor((batch,), T.int32)
    Entries: T.Tensor((batch,), T.int32)
    Table: T.Tensor((batch, T.dynamic("pages")), T.int32)
    capacity = page if Table is None else page * Table.shape[1]

    with T.Kernel(count, T.ceildiv(heads, _HEADS), batch, threads=128) as (number, chunk, sequence):
        length = Lengths[sequence]
        T.device_assert(0 <= length <= capacity - count, "the new keys do not fit in the cache after cache_seqlens")
        position = length + number
        if Table is None:
            block, row = sequence if Entries is None else Entries[sequence], position
        else:
            block, row = Table[sequence, position // page], position % page
        T.device_assert(0 <= block < entries, "block_table or cache_batch_idx points outside the cache")
        _write(NewK, K, sequence, number, block, row, chunk * _HEADS)
        if V is not None:
            _write(NewV, V, sequence, number, block, row, chunk * _HEADS)
