"""The forward pass: a block holds a tile of queries, and streams the keys and values past it."""

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.attention.places import item_count, locate, paired_item, span_of, tile_count, work_item
from tile_ops.kernels.attention.scores import OnlineSoftmax, Scores, log_sum_residual, mask_type, slopes_type
from tile_ops.kernels.exponentials import FAST_MATH
from tile_ops.kernels.tensors import strided

_ROW_STEP = 64


@tile_dsl.jit(name="_attention_forward_kernel", writes=["Out", "Lse", "Residual"], pass_configs=FAST_MATH)
def attention_forward(
    Q, K, V, Out, Lse,
    Residual, QueryStarts, KeyStarts, Mask, Slopes, Seed, Sinks,  # each is None unless its feature is on
    # For `Scores`:
    scale: T.float32, cap: T.float32, dropout: T.float32, left: T.int32, right: T.int32, from_end: T.int32,
    workers: T.int32, together: T.int32,  # for `work_item`
    variant, tile, paired,
):  # fmt: skip
    """Writes Out, the log-sum-exp Lse, and the Residual that rounding took from that.

    With `paired`, a block takes a long tile and a short one at a time.
    """
    batch, heads, key_heads, query_length, key_length = T.dynamic("batch, heads, key_heads, query_length, key_length")
    dtype, width, value_width = Q.dtype, variant.width, variant.value_width
    rows, columns = tile.rows, tile.columns
    Q: strided("Q", (batch, heads, query_length, variant.dim), dtype)
    K: strided("K", (batch, key_heads, key_length, variant.dim), dtype)
    V: strided("V", (batch, key_heads, key_length, variant.value_dim), dtype)
    Out: strided("Out", (batch, heads, query_length, variant.value_dim), dtype)
    Lse: T.Tensor((batch, heads, query_length), T.float32)
    Residual: T.Tensor(Lse.shape, T.float32)
    QueryStarts: T.Tensor((T.dynamic("boundaries"),), T.int32)
    KeyStarts: T.Tensor(QueryStarts.shape, T.int32)
    Mask: mask_type(Mask.dtype)
    Slopes: slopes_type(heads)
    Seed: T.Tensor((1,), T.int64)
    Sinks: T.Tensor((heads,), Sinks.dtype)
    scoring = Scores(variant, dtype, Mask, Slopes, Seed, scale, cap, dropout, left, right, from_end)

    with T.Kernel(workers, threads=tile.threads) as worker:
        q = T.alloc_shared((rows, width), dtype)
        k = T.alloc_shared((columns, width), dtype)
        v = T.alloc_shared((columns, value_width), dtype)
        scores = T.alloc_fragment((rows, columns), T.float32)
        weights = T.alloc_fragment((rows, columns), dtype)
        out = T.alloc_fragment((rows, value_width), T.float32)
        softmax = OnlineSoftmax(rows)
        seed = None if Seed is None else Seed[0]
        tiles = tile_count(QueryStarts, query_length, rows)

        items = batch * heads * tiles
        # Padding rows go to the first tile, which a causal mask makes the shortest, rather than to the longest.
        pads_first = variant.looks_ahead and QueryStarts is None and rows % _ROW_STEP == 0
        padding = -query_length % rows // _ROW_STEP * _ROW_STEP if pads_first else 0

        for iteration in T.serial(item_count(worker, workers, items, paired)):
            if paired:
                entry, head, number = paired_item(worker, workers, iteration, heads, tiles)
            else:
                # Under a causal mask the last tiles are the longest, so they go first.
                entry, head, number = work_item(
                    worker + iteration * workers, batch, heads, tiles, together, backwards=True
                )
            key_head = head // (heads // key_heads)
            sequence, queries, row = locate(QueryStarts, entry, number, query_length, rows)
            top = row - padding
            keys = span_of(KeyStarts, sequence, key_length)
            rules = scoring.of(sequence, queries.length, keys.length)
            start, stop = rules.key_tiles(top, T.min(top + rows, queries.length) - 1, columns)
            end = T.if_then_else(top < queries.length, stop, 0) if queries.is_packed else stop

            queries.load_past_end(Q, head, top, q)
            softmax.start(out)
            for key_tile in T.Pipelined(start, end, num_stages=tile.stages):  # the mainloop
                keys.load_past_end(K, key_head, key_tile * columns, k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(rows, columns):
                    scores[i, j] = rules.logit(scores[i, j], head, top + i, key_tile * columns + j)
                softmax.exponentiate(rules, scores)
                if Seed is not None:
                    for i, j in T.Parallel(rows, columns):
                        kept = rules.is_kept(seed, head, top + i, key_tile * columns + j)
                        scores[i, j] = T.if_then_else(kept, scores[i, j], 0.0)
                T.copy(scores, weights)
                softmax.rescale(out)
                keys.load(V, key_head, key_tile * columns, v)
                T.gemm(weights, v, out)

            softmax.finish(rules, out, None if Sinks is None else lambda _, head=head: Sinks[head])
            queries.store(out, Out, head, top)
            for i in T.Parallel(rows):
                if top + i < queries.length:
                    peak, rest = softmax.log_sum(i)
                    Lse[queries.batch, head, queries.start + top + i] = peak + rest
                    if Residual is not None:
                        Residual[queries.batch, head, queries.start + top + i] = log_sum_residual(peak, rest)
