"""Attention for few queries. The heads that share keys share a tile, and the keys are split over blocks."""

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.attention.places import Span, locate, span_of, tile_count
from tile_ops.kernels.attention.scores import OnlineSoftmax, Scores, mask_type, slopes_type
from tile_ops.kernels.exponentials import FAST_MATH
from tile_ops.kernels.tensors import strided

_MERGED_AT_ONCE = 16


def _capacity(Cache, Table):
    return Cache.shape[2] if Table is None else Table.shape[1] * Cache.shape[2]


@T.macro
def _keys_of(sequence, K, Lengths, Entries, Table, KeyStarts, appended):
    """With a table, only the span's length counts."""
    if KeyStarts is not None and Table is None:
        return span_of(KeyStarts, sequence, K.shape[2])
    entry = sequence if Entries is None else Entries[sequence]
    if KeyStarts is not None:
        length = T.clamp(KeyStarts[sequence + 1] - KeyStarts[sequence], 0, _capacity(K, Table))
    else:
        length = (
            _capacity(K, Table) if Lengths is None else T.clamp(Lengths[sequence] + appended, 0, _capacity(K, Table))
        )
    return Span(entry, 0, length, False)


@T.macro
def _load(Cache, Table, sequence, keys, head, first, end, tile):
    """Keys or values from number `first` on; zeros from `end` on, unless that is None."""
    rows, width = tile.shape
    page = Cache.shape[2]
    if Table is not None and page % rows:
        for i, j in T.Parallel(rows, width):
            cached = Cache[Table[sequence, (first + i) // page], head, (first + i) % page, j]
            tile[i, j] = cached if end is None else T.if_then_else(first + i < end, cached, 0)
    else:
        block = keys.batch if Table is None else Table[sequence, first // page]
        row = keys.start + first if Table is None else first % page
        T.copy(
            Cache[block, head, row, 0] if end is None else Cache[block, head, row : row + end - first, 0:width], tile
        )


@tile_dsl.jit(name="_attention_decode_kernel", writes=["Out", "Lse"], pass_configs=FAST_MATH)
def attention_decode(
    Q, K, V, Out, Lse,
    Lengths, Entries, Table, Mask, Slopes, Sinks, QueryStarts, KeyStarts,  # each may be None
    scale: T.float32, cap: T.float32, left: T.int32, right: T.int32, from_end: T.int32,
    appended: T.int32, splits: T.int32,
    variant, tile, group: int, page: int, is_split: bool,
):  # fmt: skip
    """Writes Out and Lse, as `attention_forward` does.

    Sequence b has `Lengths[b] + appended` keys. They lie in batch entry `Entries[b]` of K and V, or in their entries
    `Table[b, :]`, which are pages of `page` keys. `group` heads of queries share each head of keys.
    Or the sequences are packed: their keys lie in pages, or else are packed too, and `KeyStarts` counts them.
    """
    batch, heads, key_heads, query_length, entries = T.dynamic("batch, heads, key_heads, query_length, entries")
    dtype, width, value_width = Q.dtype, variant.width, variant.value_width
    rows, columns = tile.rows, tile.columns
    key_length = T.dynamic("key_length") if Table is None else page
    Q: strided("Q", (batch, heads, query_length, variant.dim), dtype)
    K: strided("K", (entries, key_heads, key_length, variant.dim), dtype)
    V: strided("V", (entries, key_heads, key_length, variant.value_dim), dtype)
    Out: strided("Out", (batch, heads, query_length, variant.value_dim), dtype)
    Lse: T.Tensor((batch, heads, query_length), T.float32)
    Lengths: T.Tensor((batch,), T.int32)
    Entries: T.Tensor((batch,), T.int32)
    QueryStarts: T.Tensor((T.dynamic("boundaries"),), T.int32)
    KeyStarts: T.Tensor(QueryStarts.shape, T.int32)
    Table: T.Tensor((batch if QueryStarts is None else T.dynamic("sequences"), T.dynamic("pages")), T.int32)
    Mask: mask_type(Mask.dtype)
    Slopes: slopes_type(heads)
    Sinks: T.Tensor((heads,), Sinks.dtype)
    if is_split:
        Parts = T.alloc_global((batch * key_heads, splits, query_length * group, value_width), T.float32)
        Peaks = T.alloc_global((batch * key_heads, query_length * group, splits), T.float32)
        Rests = T.alloc_global(Peaks.shape, T.float32)
    scoring = Scores(variant, dtype, Mask, Slopes, None, scale, cap, 0.0, left, right, from_end)
    parts = splits if is_split else 1
    tiles = tile_count(QueryStarts, query_length * group, rows)

    # Row r of a head of keys is query r // group, of the group's head r % group.
    with T.Kernel(key_heads, parts * tiles, batch, threads=tile.threads) as (key_head, piece, entry):
        q = T.alloc_shared((rows, width), dtype)
        k = T.alloc_shared((columns, width), dtype)
        v = T.alloc_shared((columns, value_width), dtype)
        scores = T.alloc_fragment((rows, columns), T.float32)
        weights = T.alloc_fragment((rows, columns), dtype)
        out = T.alloc_fragment((rows, value_width), T.float32)
        softmax = OnlineSoftmax(rows)

        part = piece // tiles if is_split else 0
        number = tiles - 1 - (piece - part * tiles)
        sequence, queries, top = locate(QueryStarts, entry, number, query_length, rows, group)
        keys = _keys_of(sequence, K, Lengths, Entries, Table, KeyStarts, appended)
        rules = scoring.of(sequence, queries.length, keys.length)
        first, last = rules.key_tiles(top // group, T.min((top + rows - 1) // group, queries.length - 1), columns)
        share = T.ceildiv(T.max(last - first, 0), parts)
        start = first + part * share
        stop = T.min(start + share, last)
        if queries.is_packed:
            stop = T.if_then_else(top < queries.length * group, stop, 0)
        end = None if Lengths is None and KeyStarts is None else keys.length

        def place(i):
            return entry, key_head * group + (top + i) % group, queries.start + (top + i) // group

        def is_own(i):
            """Rows past a packed sequence's end are the next one's."""
            return top + i < queries.length * group if queries.is_packed else True

        def sink(i):
            return T.if_then_else(part == 0, T.cast(Sinks[place(i)[1]], T.float32), -T.infinity(T.float32))

        for i, j in T.Parallel(rows, width):
            q[i, j] = Q[(*place(i), j)]
        softmax.start(out)
        for key_tile in T.Pipelined(start, stop, num_stages=tile.stages):
            _load(K, Table, sequence, keys, key_head, key_tile * columns, None, k)
            T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(rows, columns):
                head = key_head * group + (top + i) % group
                scores[i, j] = rules.logit(scores[i, j], head, (top + i) // group, key_tile * columns + j)
            softmax.exponentiate(rules, scores)
            T.copy(scores, weights)
            softmax.rescale(out)
            _load(V, Table, sequence, keys, key_head, key_tile * columns, end, v)
            T.gemm(weights, v, out)

        softmax.finish(rules, out, None if Sinks is None else sink)
        layer = entry * key_heads + key_head
        base = queries.start * group + top
        if is_split and not queries.is_packed:
            T.copy(out, Parts[layer, part, top, 0])
        else:
            for i, j in T.Parallel(rows, value_width):
                if is_own(i):
                    if is_split:
                        Parts[layer, part, base + i, j] = out[i, j]
                    else:
                        Out[(*place(i), j)] = out[i, j]
        for i in T.Parallel(rows):
            peak, rest = softmax.log_sum(i)
            if is_own(i):
                if is_split:
                    Peaks[layer, base + i, part] = peak
                    Rests[layer, base + i, part] = rest
                else:
                    Lse[place(i)] = peak + rest

    if is_split:
        _merge(Parts, Peaks, Rests, Out, Lse, QueryStarts, key_heads, group)


@T.macro
def _merge(Parts, Peaks, Rests, Out, Lse, Starts, key_heads, group):
    """Each part's result counts by its share of the row's sum. The loads of many parts are in flight at once."""
    _, parts, rows, width = Parts.shape
    with T.Kernel(rows, key_heads, Out.shape[0], threads=128) as (row, key_head, sequence):
        peaks = T.alloc_fragment((_MERGED_AT_ONCE,), T.float32)
        shares = T.alloc_fragment((_MERGED_AT_ONCE,), T.float32)
        accumulator = T.alloc_fragment((_MERGED_AT_ONCE, width), T.float32)
        peak = T.alloc_fragment((1,), T.float32)
        total = T.alloc_fragment((1,), T.float32)
        out = T.alloc_fragment((width,), T.float32)
        layer = sequence * key_heads + key_head
        nothing = -T.infinity(T.float32)
        splits = parts
        if Starts is not None:  # a row that belongs to no sequence has no parts
            splits = T.if_then_else(Starts[0] <= row // group < Starts[Starts.shape[0] - 1], parts, 0)

        T.fill(peaks, T.min_value(T.float32))
        for first in T.serial(0, splits, _MERGED_AT_ONCE):
            for i in T.Parallel(_MERGED_AT_ONCE):
                peaks[i] = T.max(peaks[i], T.if_then_else(first + i < splits, Peaks[layer, row, first + i], nothing))
        T.reduce_max(peaks, peak, dim=0)
        T.clear(shares)
        T.clear(accumulator)
        for first in T.serial(0, splits, _MERGED_AT_ONCE):
            for i in T.Parallel(_MERGED_AT_ONCE):
                exponent = Peaks[layer, row, first + i] - peak[0] + Rests[layer, row, first + i]
                peaks[i] = T.if_then_else(first + i < splits, T.exp(exponent), 0.0)
                shares[i] += peaks[i]
            for i, j in T.Parallel(_MERGED_AT_ONCE, width):
                accumulator[i, j] += peaks[i] * Parts[layer, first + i, row, j]
        T.reduce_sum(shares, total, dim=0)
        T.reduce_sum(accumulator, out, dim=0)
        head, query = key_head * group + row % group, row // group
        for j in T.Parallel(width):
            Out[sequence, head, query, j] = T.if_then_else(total[0] == 0, 0.0, out[j] / total[0])
        for i in T.Parallel(1):
            Lse[sequence, head, query] = peak[i] + T.log(total[i])
