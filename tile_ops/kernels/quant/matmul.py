"""The GEMM of activations and quantised weights, which are unpacked in registers on their way into it."""

from typing import NamedTuple

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.exponentials import FAST_MATH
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
from tile_ops.kernels.tiles import rasterize, sum_parts, sum_splits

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


def unpacking_mainloop(load, tensors, block, split, iterations, *arguments):
    """As `mainloops`, for one weight."""
    return mainloops(load, [([tensors], block, iterations)], split, iterations, *arguments)[0]


@T.macro
def _stages_of(Codes, Zeros, tile, unpacking):
    """The shared tiles of a weight's codes, scales and zeros."""
    height, spans = tile.n // TILE_ROWS, tile.k // unpacking.span
    scale_width, scale_storage = scale_words(unpacking.scale_dtype)
    codes = T.alloc_shared((height, tile.k // TILE_COLUMNS, TILE_ROWS, Codes.shape[3]), T.int32)
    scales = T.alloc_shared((height, spans, scale_width), scale_storage)
    zeros = None if Zeros is None else T.alloc_shared((height, spans, TILE_ROWS), T.uint8)
    return codes, scales, zeros


@T.macro
def filled_tables(unpacking, dtype):
    """For a format that has a table: that of each code's level, and that of each byte's two."""
    table = T.alloc_shared((16,), dtype) if unpacking.format in TABLES else None
    pairs = T.alloc_shared((256 * TABLE_COPIES,), T.uint32) if table is not None and unpacking.use_pairs else None
    if table is not None:
        fill_table(table, unpacking.format)
    if pairs is not None:
        fill_pairs(pairs, table)
    return table, pairs


@T.macro
def mainloops(load, turns, split, iterations, tile, unpacking, dtype, tables=None):
    """For each weight, the transposed sum for its rows from `block` on, over the `iterations` of this `split`.

    A turn is some weights, that block, and a count: `iterations`, or 0 in all turns but one. A weight is its codes,
    scales, zeros and shifts. `load(column, x)` fills a shared tile with the activations from that column on.
    """
    format, span, scale_dtype, slice_k, _, scale_accumulator = unpacking
    depth, spans = tile.k // TILE_COLUMNS, TILE_COLUMNS // span
    x_columns = tile.k if tile.m <= FEW_TOKENS else slice_k
    x = T.alloc_shared((tile.m, x_columns), dtype)
    stages = [_stages_of(Codes, Zeros, tile, unpacking) for Codes, _, Zeros, _ in turns[0][0]]
    w = T.alloc_fragment((tile.n, slice_k), dtype)
    accumulators = [T.alloc_fragment((tile.n, tile.m), T.float32) for _ in stages]
    unscaled = T.alloc_fragment((tile.n, tile.m), T.float32) if scale_accumulator else None
    table, pairs = tables or filled_tables(unpacking, dtype)
    for accumulator in accumulators:
        T.clear(accumulator)
    for weights, block, count in turns:
        for iteration in T.Pipelined(count, num_stages=tile.stages):
            chunk = (split * iterations + iteration) * depth
            for (Codes, Scales, Zeros, _), (codes, scales, zeros) in zip(weights, stages, strict=True):
                T.copy(Codes[block, chunk, 0, 0], codes)
                T.copy(Scales[block, chunk * spans, 0], scales)
                if zeros is not None:
                    T.copy(Zeros[block, chunk * spans, 0], zeros)
            for first in list(range(0, tile.k, slice_k)):
                if first % x_columns == 0:
                    load(chunk * TILE_COLUMNS + first, x)
                for (*_, Shifts), (codes, scales, zeros), accumulator in zip(
                    weights, stages, accumulators, strict=True
                ):
                    for n, k in T.Parallel(tile.n, slice_k):
                        value = _level(format, codes, zeros, table, pairs, (first + k) // span, n, first + k, dtype)
                        if scale_accumulator:
                            w[n, k] = value
                        else:
                            scale = tile_scale(scales, n // TILE_ROWS, (first + k) // span, n % TILE_ROWS, scale_dtype)
                            w[n, k] = _scaled(value, scale, _gain(Shifts, block * TILE_ROWS + n), format)
                    tokens = x[:, first % x_columns : first % x_columns + slice_k]
                    total = accumulator if unscaled is None else unscaled
                    T.gemm(w, tokens, total, transpose_B=True, clear_accum=scale_accumulator)
                    if scale_accumulator:
                        for n, m in T.Parallel(tile.n, tile.m):
                            scale = tile_scale(scales, n // TILE_ROWS, first // span, n % TILE_ROWS, scale_dtype)
                            accumulator[n, m] = T.fma(total[n, m], T.cast(scale, T.float32), accumulator[n, m])
    return accumulators


def tile_types(unpacking, name=""):
    """Of the codes, the scales and the zeros. Weights of another `name` may have another number of rows."""
    blocks, chunks = T.dynamic(f"{name}blocks, chunks")
    words, spans = TILE_COLUMNS * BITS[unpacking.format] // 32, TILE_COLUMNS // unpacking.span
    scale_width, scale_storage = scale_words(unpacking.scale_dtype)
    return (
        T.Tensor((blocks, chunks, TILE_ROWS, words), T.int32),
        T.Tensor((blocks, chunks * spans, scale_width), scale_storage),
        T.Tensor((blocks, chunks * spans, TILE_ROWS), T.uint8),
    )


@tile_dsl.jit(name="_dequantizing_gemm")
def dequantizing_gemm(X, Codes, Scales, Zeros, Shifts, Bias, Residual, N: T.int32, splits: T.int32, tile, unpacking):
    """Y = X @ W.T + Bias + Residual, for W in the tiles of `codes.py`.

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
    Residual: T.Tensor((M, N), dtype)
    Y = T.empty((M, N), dtype)
    parts = splits if tile.split_k else 1
    if tile.split_k:
        Parts = T.alloc_global((parts, M, N), T.float32)
    (blocks, chunks, *_), height, depth = Codes.shape, tile.n // TILE_ROWS, tile.k // TILE_COLUMNS
    lowering = lowering_of(unpacking.format, dtype)
    rows, columns = T.ceildiv(M, tile.m), T.ceildiv(blocks, height)

    def added(value, m, n):
        return value if Residual is None else T.cast(value, T.float32) + T.cast(Residual[m, n], T.float32)

    @T.macro
    def store_sum(total, top, left):
        for m, n in T.Parallel(*total.shape):
            Y[top + m, left + n] = added(finished(total[m, n], lowering, Shifts, Bias, left + n), top + m, left + n)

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
            if Residual is None:
                T.copy(y, Y[top, left])
            else:
                for m, n in T.Parallel(tile.m, tile.n):
                    Y[top + m, left + n] = added(y[m, n], top + m, left + n)

    if tile.split_k:
        sum_splits(Parts, store_sum)

    return Y


@tile_dsl.jit(name="_gated_dequantizing_gemm", pass_configs=FAST_MATH)
def gated_dequantizing_gemm(
    X,
    GateCodes,
    GateScales,
    GateZeros,
    GateBias,
    UpCodes,
    UpScales,
    UpZeros,
    UpBias,
    N: T.int32,
    splits: T.int32,
    tile,
    unpacking,
    activation,
):
    """Y = activation(gate) * up, for two such GEMMs that share a few tokens and have no shifts."""
    M, K = T.dynamic("M, K")
    dtype, types = X.dtype, tile_types(unpacking)
    X: strided("X", (M, K), dtype)
    GateCodes: types[0]
    GateScales: types[1]
    GateZeros: types[2]
    GateBias: T.Tensor((N,), GateBias.dtype)
    UpCodes: types[0]
    UpScales: types[1]
    UpZeros: types[2]
    UpBias: T.Tensor((N,), UpBias.dtype)
    Y = T.empty((M, N), dtype)
    parts, lowering = splits if tile.split_k else 1, lowering_of(unpacking.format, dtype)
    if tile.split_k:
        GateParts = T.alloc_global((parts, M, N), T.float32)
        UpParts = T.alloc_global((parts, M, N), T.float32)

    def gated(gate, up, n):
        return activation(finished(gate, lowering, None, GateBias, n)) * finished(up, lowering, None, UpBias, n)

    with T.Kernel(T.ceildiv(M, tile.m), T.ceildiv(N, tile.n), parts, threads=tile.threads) as (row, column, split):
        top = row * tile.m
        left = column * tile.n
        weights = [(GateCodes, GateScales, GateZeros, None), (UpCodes, UpScales, UpZeros, None)]
        iterations = T.ceildiv(T.ceildiv(GateCodes.shape[1], tile.k // TILE_COLUMNS), parts)
        turns = [(weights, column * (tile.n // TILE_ROWS), iterations)]
        gate, up = mainloops(
            lambda depth, x: T.copy(X[top, depth], x), turns, split, iterations, tile, unpacking, dtype
        )
        if tile.split_k:
            for n, m in T.Parallel(tile.n, tile.m):
                GateParts[split, top + m, left + n] = gate[n, m]
                UpParts[split, top + m, left + n] = up[n, m]
        else:
            y = T.alloc_shared((tile.m, tile.n), dtype)
            for n, m in T.Parallel(tile.n, tile.m):
                y[m, n] = gated(gate[n, m], up[n, m], left + n)
            T.copy(y, Y[top, left])

    @T.macro
    def store_sums(gate, top, left):
        up = T.alloc_fragment(gate.shape, T.float32)
        sum_parts(up, parts, lambda split, m, n: UpParts[split, top + m, left + n])
        for m, n in T.Parallel(*gate.shape):
            Y[top + m, left + n] = gated(gate[m, n], up[m, n], left + n)

    if tile.split_k:
        sum_splits(GateParts, store_sums)

    return Y
