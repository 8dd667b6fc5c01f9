"""The GEMM of activations and quantised weights, which are unpacked in registers on their way into it."""

from typing import NamedTuple

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.quant.codes import (
    BITS,
    INTEGER_FORMATS,
    TABLE_COPIES,
    TABLES,
    TILE_COLUMNS,
    TILE_ROWS,
    fill_pairs,
    fill_table,
    level,
    paired_level,
    place,
    scale_words,
    scaled,
    tile_scale,
)
from tile_ops.kernels.tensors import strided
from tile_ops.kernels.tiles import rasterize, sum_splits

_GROUP_ROWS = 4  # tiles of tokens that go through all the weights together, and so stay in the cache
FEW_TOKENS = 64  # up to this many, a whole iteration's activations fit each stage


class Unpacking(NamedTuple):
    """How codes become operands. There is a scale and a zero for each `span` columns."""

    format: str
    span: int
    scale_dtype: str
    slice_k: int  # the columns that are unpacked and multiplied at a time
    use_pairs: bool  # a format that has a table looks two codes up at once
    scale_accumulator: bool  # which with few tokens is smaller than the weights; a slice must then be one span


def _level(format, codes, zeros, table, pairs, group, n, k, dtype):
    """Element (n, k) of the tiles in shared memory, before its scale, times `lowering_of`."""
    block, row, column = n // TILE_ROWS, n % TILE_ROWS, k % TILE_COLUMNS
    index, shift = place(format, column)
    word = codes[block, k // TILE_COLUMNS, row, index]
    if pairs is not None:
        return paired_level(pairs, word, shift, n, k, dtype)
    code = (word >> shift) & (2 ** BITS[format] - 1)
    value = level(format, code, None if zeros is None else zeros[block, group, row], table, dtype)
    return value if lowering_of(format, dtype) == 1 else value * T.cast(lowering_of(format, dtype), dtype)


def lowering_of(format, dtype):
    """A byte's bits are a subnormal bfloat16, which one operation can raise this far and no further."""
    return 2.0**-6 if format in INTEGER_FORMATS and dtype == T.bfloat16 else 1


def _scaled(value, scale, gain, format):
    if gain is not None:
        return scaled(value, T.cast(scale, T.float32) / gain, exact=False)
    return scaled(value, scale, exact=format == "mxfp4")


def _gain(Shifts, n):
    return None if Shifts is None else T.reinterpret((T.cast(Shifts[n], T.int32) + 127) << 23, T.float32)


def finished(total, lowering, Shifts, Bias, n):
    total = total if lowering == 1 else total * (1 / lowering)
    total = total if Shifts is None else total * _gain(Shifts, n)
    return total if Bias is None else total + T.cast(Bias[n], T.float32)


@T.macro
def unpacking_mainloop(load, tensors, block, split, iterations, tile, unpacking, dtype):
    """The transposed sum for the weight's rows from `block` on, over the `iterations` of this `split`.

    `load(column, x)` fills a shared tile with the activations from that column on.
    """
    (Codes, Scales, Zeros, Shifts), (format, span, scale_dtype, slice_k, use_pairs, scale_accumulator) = (
        tensors,
        unpacking,
    )
    height, depth, spans = tile.n // TILE_ROWS, tile.k // TILE_COLUMNS, TILE_COLUMNS // span
    words, (scale_width, scale_storage) = Codes.shape[3], scale_words(scale_dtype)
    x_columns = tile.k if tile.m <= FEW_TOKENS else slice_k
    x = T.alloc_shared((tile.m, x_columns), dtype)
    codes = T.alloc_shared((height, depth, TILE_ROWS, words), T.int32)
    scales = T.alloc_shared((height, depth * spans, scale_width), scale_storage)
    zeros = None if Zeros is None else T.alloc_shared((height, depth * spans, TILE_ROWS), T.uint8)
    table = T.alloc_shared((16,), dtype) if format in TABLES else None
    pairs = T.alloc_shared((256 * TABLE_COPIES,), T.uint32) if format in TABLES and use_pairs else None
    w = T.alloc_fragment((tile.n, slice_k), dtype)
    accumulator = T.alloc_fragment((tile.n, tile.m), T.float32)
    unscaled = T.alloc_fragment((tile.n, tile.m), T.float32) if scale_accumulator else accumulator
    if table is not None:
        fill_table(table, format)
    if pairs is not None:
        fill_pairs(pairs, table)
    T.clear(accumulator)
    for iteration in T.Pipelined(iterations, num_stages=tile.stages):
        chunk = (split * iterations + iteration) * depth
        T.copy(Codes[block, chunk, 0, 0], codes)
        T.copy(Scales[block, chunk * spans, 0], scales)
        if zeros is not None:
            T.copy(Zeros[block, chunk * spans, 0], zeros)
        for first in list(range(0, tile.k, slice_k)):
            if first % x_columns == 0:
                load(chunk * TILE_COLUMNS + first, x)
            for n, k in T.Parallel(tile.n, slice_k):
                value = _level(format, codes, zeros, table, pairs, (first + k) // span, n, first + k, dtype)
                if scale_accumulator:
                    w[n, k] = value
                else:
                    scale = tile_scale(scales, n // TILE_ROWS, (first + k) // span, n % TILE_ROWS, scale_dtype)
                    w[n, k] = _scaled(value, scale, _gain(Shifts, block * TILE_ROWS + n), format)
            tokens = x[:, first % x_columns : first % x_columns + slice_k]
            T.gemm(w, tokens, unscaled, transpose_B=True, clear_accum=scale_accumulator)
            if scale_accumulator:
                for n, m in T.Parallel(tile.n, tile.m):
                    scale = tile_scale(scales, n // TILE_ROWS, first // span, n % TILE_ROWS, scale_dtype)
                    accumulator[n, m] = T.fma(unscaled[n, m], T.cast(scale, T.float32), accumulator[n, m])
    return accumulator


def tile_types(unpacking):
    """Of the codes, the scales and the zeros."""
    blocks, chunks = T.dynamic("blocks, chunks")
    words, spans = TILE_COLUMNS * BITS[unpacking.format] // 32, TILE_COLUMNS // unpacking.span
    scale_width, scale_storage = scale_words(unpacking.scale_dtype)
    return (
        T.Tensor((blocks, chunks, TILE_ROWS, words), T.int32),
        T.Tensor((blocks, chunks * spans, scale_width), scale_storage),
        T.Tensor((blocks, chunks * spans, TILE_ROWS), T.uint8),
    )


@tile_dsl.jit(name="_dequantizing_gemm")
def dequantizing_gemm(X, Codes, Scales, Zeros, Shifts, Bias, N: T.int32, splits: T.int32, tile, unpacking):
    """Y = X @ W.T + Bias, for W in the tiles of `codes.py`.

    It is multiplied as its transpose, since tensor cores take many rows from registers but few columns. Row n is
    multiplied `Shifts[n]` binary places lower, to stay finite.
    """
    M, K = T.dynamic("M, K")
    dtype, types = X.dtype, tile_types(unpacking)
    X: strided("X", (M, K), dtype)
    Codes: types[0]
    Scales: types[1]
    Zeros: types[2]
    Shifts: T.Tensor((N,), T.uint8)
    Bias: T.Tensor((N,), Bias.dtype)
    Y = T.empty((M, N), dtype)
    parts = splits if tile.split_k else 1
    if tile.split_k:
        Parts = T.alloc_global((parts, M, N), T.float32)
    (blocks, chunks, *_), height, depth = Codes.shape, tile.n // TILE_ROWS, tile.k // TILE_COLUMNS
    lowering = lowering_of(unpacking.format, dtype)
    rows, columns = T.ceildiv(M, tile.m), T.ceildiv(blocks, height)

    @T.macro
    def store_sum(total, top, left):
        for m, n in T.Parallel(*total.shape):
            Y[top + m, left + n] = finished(total[m, n], lowering, Shifts, Bias, left + n)

    with T.Kernel(rows * columns, parts, threads=tile.threads) as (number, split):
        position = rasterize(number, rows, _GROUP_ROWS, T.max(_GROUP_ROWS * columns, 1))
        top = position.row * tile.m
        block = position.column * height
        left = block * TILE_ROWS
        iterations = T.ceildiv(T.ceildiv(chunks, depth), parts)
        accumulator = unpacking_mainloop(
            lambda column, x: T.copy(X[top, column], x),
            (Codes, Scales, Zeros, Shifts),
            block,
            split,
            iterations,
            tile,
            unpacking,
            dtype,
        )
        if tile.split_k:
            for n, m in T.Parallel(tile.n, tile.m):
                Parts[split, top + m, left + n] = accumulator[n, m]
        else:
            y = T.alloc_shared((tile.m, tile.n), dtype)
            for n, m in T.Parallel(tile.n, tile.m):
                y[m, n] = finished(accumulator[n, m], lowering, Shifts, Bias, left + n)
            T.copy(y, Y[top, left])

    if tile.split_k:
        sum_splits(Parts, store_sum)

    return Y
