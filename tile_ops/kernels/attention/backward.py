"""The backward pass. It recomputes the weights from the log-sum-exp, so its memory is linear in the lengths."""

from dataclasses import dataclass
from typing import Any

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.attention.places import first_tile, locate, span_of, tile_count, work_item
from tile_ops.kernels.attention.scores import Scores, mask_type, place_in_mask, slopes_type
from tile_ops.kernels.exponentials import FAST_MATH, LOG2_E
from tile_ops.kernels.tensors import strided

_STREAMING_THREADS = 256
_SECTOR = 8  # floats


@dataclass(frozen=True, eq=False)
class _RowTerms:
    """For each query: its log-sum-exp as an offset, the mean of its weights' gradients, and None or its residual."""

    offset: Any
    mean: Any
    residual: Any

    @staticmethod
    @T.macro
    def allocated(allocate, shape, has_residual):
        offset = allocate(shape, T.float32)
        mean = allocate(shape, T.float32)
        residual = allocate(shape, T.float32) if has_residual else None
        return _RowTerms(offset, mean, residual)

    def load(self, source, batch, head, row):
        T.copy(source.offset[batch, head, row], self.offset)
        T.copy(source.mean[batch, head, row], self.mean)
        if self.residual is not None:
            T.copy(source.residual[batch, head, row], self.residual)

    def weight(self, rules, logit, row):
        exponent = rules.exponent(logit, self.offset[row])
        return T.exp2(exponent if self.residual is None else exponent - self.residual[row])


@T.macro
def _pull_back(rules, terms, seed, scores, gradients, head, top, first_key, transposed, dMask=None):
    """Replaces scores by the weights that met the values, and the weights' gradients by the scaled scores'."""
    # On its own, the first loop can run while the gradients are still being multiplied.
    is_separable = not rules.variant.capped and seed is None and dMask is None
    for i, j in T.Parallel(*scores.shape):
        row, column = (j, i) if transposed else (i, j)
        weight = terms.weight(rules, rules.logit(scores[i, j], head, top + row, first_key + column), row)
        if not is_separable:
            kept = True if seed is None else rules.is_kept(seed, head, top + row, first_key + column)
            gradient = weight * (T.if_then_else(kept, gradients[i, j] * rules.boost, 0.0) - terms.mean[row])
            if dMask is not None and top + row < rules.queries:
                T.atomic_add(dMask[place_in_mask(dMask, rules.sequence, head, top + row, first_key + column)], gradient)
            if rules.variant.capped:
                squashed = rules.squashed(scores[i, j])
                gradient *= 1 - squashed * squashed
            gradients[i, j] = gradient
            weight = T.if_then_else(kept, weight, 0.0)
        scores[i, j] = weight
    if is_separable:
        for i, j in T.Parallel(*scores.shape):
            gradients[i, j] = scores[i, j] * (gradients[i, j] - terms.mean[j if transposed else i])


@T.macro
def _scale(fragment, factor):
    for i, j in T.Parallel(*fragment.shape):
        fragment[i, j] *= factor


@tile_dsl.jit(name="_attention_backward_kernel", writes=["dQ", "dK", "dV", "dMask"], pass_configs=FAST_MATH)
def attention_backward(
    Q, K, V, Out, Lse, dOut, dQ, dK, dV,
    dMask, dLse, Residual, QueryStarts, KeyStarts, Mask, Slopes, Seed,  # each may be None
    scale: T.float32, cap: T.float32, dropout: T.float32, left: T.int32, right: T.int32, from_end: T.int32,
    workers: T.int32, together: T.int32,
    variant, tile, query_tile, has_all_keys,
):  # fmt: skip
    """Writes dQ, dK and dV, and adds to dMask. The other arguments are as for `attention_forward`.

    Blocks hold keys, and add their shares of dQ with atomics. Given a `query_tile`, other blocks sum dQ in a
    fixed order instead. A block that `has_all_keys` of its sequence writes dQ itself.
    """
    batch, heads, key_heads, query_length, key_length = T.dynamic("batch, heads, key_heads, query_length, key_length")
    dtype, width, value_width = Q.dtype, variant.width, variant.value_width
    rows, columns = tile.rows, tile.columns
    Q: strided("Q", (batch, heads, query_length, variant.dim), dtype)
    K: strided("K", (batch, key_heads, key_length, variant.dim), dtype)
    V: strided("V", (batch, key_heads, key_length, variant.value_dim), dtype)
    Out: strided("Out", (batch, heads, query_length, variant.value_dim), dtype)
    Lse: T.Tensor((batch, heads, query_length), T.float32)
    dOut: strided("dOut", Out.shape, dtype)
    dQ: strided("dQ", Q.shape, dtype)
    dK: strided("dK", K.shape, dtype)
    dV: strided("dV", V.shape, dtype)
    dMask: mask_type(T.float32, "dmask")
    dLse: T.Tensor(Lse.shape, T.float32)
    Residual: T.Tensor(Lse.shape, T.float32)
    QueryStarts: T.Tensor((T.dynamic("boundaries"),), T.int32)
    KeyStarts: T.Tensor(QueryStarts.shape, T.int32)
    Mask: mask_type(Mask.dtype)
    Slopes: slopes_type(heads)
    Seed: T.Tensor((1,), T.int64)
    scoring = Scores(variant, dtype, Mask, Slopes, Seed, scale, cap, dropout, left, right, from_end)

    # In the scratch tensors every sequence fills whole tiles.
    query_tiles = tile_count(QueryStarts, query_length, rows)
    Terms = _RowTerms.allocated(T.alloc_global, (batch, heads, query_tiles * rows), Residual is not None)
    accumulates = query_tile is None and not has_all_keys
    if accumulates:
        length = query_length if QueryStarts is None else query_tiles * rows
        dQAccumulator = T.alloc_global((batch, heads, length, variant.dim + -variant.dim % _SECTOR), T.float32)

    with T.Kernel(query_tiles, heads, batch, threads=_STREAMING_THREADS) as (number, head, entry):
        out = T.alloc_fragment((rows, value_width), dtype)
        dout = T.alloc_fragment((rows, value_width), dtype)
        products = T.alloc_fragment((rows, value_width), T.float32)
        mean = T.alloc_fragment((rows,), T.float32)
        _, queries, top = locate(QueryStarts, entry, number, query_length, rows)
        queries.load(Out, head, top, out)
        queries.load(dOut, head, top, dout)
        for i, j in T.Parallel(rows, value_width):
            products[i, j] = T.cast(out[i, j], T.float32) * T.cast(dout[i, j], T.float32)
        T.reduce_sum(products, mean, dim=1)
        for i in T.Parallel(rows):
            row = queries.start + top + i
            lse = Lse[entry, head, row]
            # An infinite offset gives no weight to padding, or to a row that sees no key.
            counts = top + i < queries.length and lse != -T.infinity(T.float32)
            dlse = 0.0 if dLse is None else dLse[entry, head, row]
            place = entry, head, number * rows + i
            Terms.offset[place] = T.if_then_else(counts, scoring.offset_of_log_sum(lse), T.infinity(T.float32))
            Terms.mean[place] = T.if_then_else(counts, mean[i] - dlse, 0.0)
            if Residual is not None:
                Terms.residual[place] = Residual[entry, head, row] * LOG2_E
        if accumulates:
            for i, j in T.Parallel(rows, dQAccumulator.shape[3]):
                dQAccumulator[entry, head, number * rows + i, j] = 0.0

    # Scores are transposed here, so that they feed the matmuls for dK and dV from registers.
    with T.Kernel(workers, threads=tile.threads) as worker:
        # Where warpgroups share the columns of dQ, each must have a whole number of swizzle atoms.
        key_width = tile_dsl.next_power_of_2(width) if query_tile is None and 2 * rows < tile.threads else width
        k = T.alloc_shared((columns, key_width), dtype)
        v = T.alloc_shared((columns, value_width), dtype)
        q = T.alloc_shared((rows, width), dtype)
        dout = T.alloc_shared((rows, value_width), dtype)
        terms = _RowTerms.allocated(T.alloc_shared, (rows,), Residual is not None)
        scores = T.alloc_fragment((columns, rows), T.float32)
        gradients = T.alloc_fragment((columns, rows), T.float32)
        # With fewer keys than 64 to a warpgroup, each one takes some columns of dK and dV, and reads all the weights.
        allocate = T.alloc_fragment if 2 * columns >= tile.threads else T.alloc_shared
        weights = allocate((columns, rows), dtype)
        rounded_gradients = allocate((columns, rows), dtype)
        dk = T.alloc_fragment((columns, width), T.float32)
        dv = T.alloc_fragment((columns, value_width), T.float32)
        if query_tile is None:
            shared_gradients = (
                rounded_gradients if allocate is T.alloc_shared else T.alloc_shared((columns, rows), dtype)
            )
            dq = T.alloc_fragment((rows, key_width), T.float32)
        seed = None if Seed is None else Seed[0]
        tiles = tile_count(KeyStarts, key_length, columns)
        group = heads // key_heads

        for item in T.serial(worker, batch * key_heads * tiles, workers):
            entry, key_head, number = work_item(item, batch, key_heads, tiles, together)
            sequence, keys, first_key = locate(KeyStarts, entry, number, key_length, columns)
            queries = span_of(QueryStarts, sequence, query_length)
            rules = scoring.of(sequence, queries.length, keys.length)
            start, stop = rules.query_tiles(first_key, T.min(first_key + columns, keys.length) - 1, rows)
            end = T.if_then_else(first_key < keys.length, stop, 0) if keys.is_packed else stop
            if has_all_keys:  # also the queries that see none, whose gradient is zero
                start, end = 0, query_tiles
            base = first_tile(queries, sequence, rows)

            keys.load(K, key_head, first_key, k)
            keys.load(V, key_head, first_key, v)
            T.clear(dk)
            T.clear(dv)
            for head in T.serial(key_head * group, (key_head + 1) * group):
                for iteration in T.Pipelined(start, end, num_stages=tile.stages):
                    queries.load(Q, head, iteration * rows, q)
                    queries.load(dOut, head, iteration * rows, dout)
                    terms.load(Terms, entry, head, (base + iteration) * rows)
                    T.gemm(k[:, :width], q, scores, transpose_B=True, clear_accum=True)
                    T.gemm(v, dout, gradients, transpose_B=True, clear_accum=True)
                    _pull_back(rules, terms, seed, scores, gradients, head, iteration * rows, first_key, True, dMask)
                    T.copy(scores, weights)
                    T.copy(gradients, rounded_gradients)
                    if query_tile is None and shared_gradients is not rounded_gradients:
                        T.copy(rounded_gradients, shared_gradients)
                    T.gemm(weights, dout, dv)
                    if query_tile is None:
                        T.gemm(shared_gradients, k, dq, transpose_A=True, clear_accum=True)
                    T.gemm(rounded_gradients, q, dk)
                    if accumulates:
                        T.atomic_add(dQAccumulator[entry, head, (base + iteration) * rows, 0], dq)
                    elif has_all_keys:
                        _scale(dq, scale)
                        queries.store(dq, dQ, head, iteration * rows)
            _scale(dv, rules.boost)
            keys.store(dv, dV, key_head, first_key)
            _scale(dk, scale)
            keys.store(dk, dK, key_head, first_key)

    if accumulates:
        with T.Kernel(query_tiles, heads, batch, threads=_STREAMING_THREADS) as (number, head, entry):
            dq = T.alloc_fragment((rows, width), T.float32)
            _, queries, top = locate(QueryStarts, entry, number, query_length, rows)
            T.copy(dQAccumulator[entry, head, number * rows, 0], dq)
            _scale(dq, scale)
            queries.store(dq, dQ, head, top)
    elif query_tile is not None:
        _query_gradient(Q, K, V, dOut, dQ, Terms, rows, QueryStarts, KeyStarts, scoring, query_tile)


@T.macro
def _query_gradient(Q, K, V, dOut, dQ, Terms, padding, QueryStarts, KeyStarts, scoring, tile):
    """In `Terms`, each sequence starts at a multiple of `padding`."""
    variant, Seed = scoring.variant, scoring.Seed
    (batch, heads, query_length, _), (_, key_heads, key_length, _) = Q.shape, K.shape
    rows, columns, width, value_width = tile.rows, tile.columns, variant.width, variant.value_width
    tiles = tile_count(QueryStarts, query_length, rows)

    with T.Kernel(tiles, heads, batch, threads=tile.threads) as (from_last, head, entry):
        q = T.alloc_shared((rows, width), Q.dtype)
        dout = T.alloc_shared((rows, value_width), Q.dtype)
        k = T.alloc_shared((columns, width), Q.dtype)
        v = T.alloc_shared((columns, value_width), Q.dtype)
        terms = _RowTerms.allocated(T.alloc_fragment, (rows,), Terms.residual is not None)
        scores = T.alloc_fragment((rows, columns), T.float32)
        gradients = T.alloc_fragment((rows, columns), T.float32)
        rounded_gradients = T.alloc_fragment((rows, columns), Q.dtype)
        dq = T.alloc_fragment((rows, width), T.float32)
        seed = None if Seed is None else Seed[0]
        key_head = head // (heads // key_heads)
        number = tiles - 1 - from_last
        sequence, queries, top = locate(QueryStarts, entry, number, query_length, rows)
        keys = span_of(KeyStarts, sequence, key_length)
        rules = scoring.of(sequence, queries.length, keys.length)
        start, stop = rules.key_tiles(top, T.min(top + rows, queries.length) - 1, columns)
        end = T.if_then_else(top < queries.length, stop, 0) if queries.is_packed else stop

        queries.load_past_end(Q, head, top, q)
        queries.load_past_end(dOut, head, top, dout)
        terms.load(Terms, entry, head, first_tile(queries, sequence, padding) * padding + top)
        T.clear(dq)
        for key_tile in T.Pipelined(start, end, num_stages=tile.stages):
            keys.load(K, key_head, key_tile * columns, k)
            keys.load(V, key_head, key_tile * columns, v)
            T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
            T.gemm(dout, v, gradients, transpose_B=True, clear_accum=True)
            _pull_back(rules, terms, seed, scores, gradients, head, top, key_tile * columns, False)
            T.copy(gradients, rounded_gradients)
            T.gemm(rounded_gradients, k, dq)
        _scale(dq, rules.scale)
        queries.store(dq, dQ, head, top)
