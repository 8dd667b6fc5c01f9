"""Whole weights to and from their codes, and the reordering of activations that some checkpoints need."""

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.quant.codes import (
    BITS,
    E2M1_MAGNITUDES,
    NF4_VALUES,
    TABLES,
    TILE_COLUMNS,
    TILE_ROWS,
    fill_table,
    level,
    place,
    power_of_two,
    scale_words,
    tile_scale,
)
from tile_ops.kernels.tensors import strided

_ROWS = 16
_GREATEST_LEVELS = {"int8": 127, "nf4": 1, "fp8": 448}
_GREATEST_WEIGHTS = {"float16": 65504.0, "bfloat16": (2 - 2**-7) * 2.0**127, "float32": (2 - 2**-23) * 2.0**127}


def _scale(Scales, n, group):
    return T.cast(power_of_two(Scales[n, group]) if Scales.dtype == T.uint8 else Scales[n, group], T.float32)


def _rounded_up(value, dtype):
    """A scale that was rounded down would clip the group's greatest weight, or even be zero."""
    nearest, bits = T.cast(value, dtype), T.dtype(f"int{dtype.bits}")
    above = T.reinterpret(T.cast(T.reinterpret(nearest, bits) + 1, bits), dtype)
    return T.if_then_else(nearest < value, above, nearest)


def _passed(value, levels, ties_to_even=False):
    """The position of the level nearest to `value`. Ties go down, unless to the even position."""
    count = T.int32(0)
    for upper in list(range(1, len(levels))):
        middle = (levels[upper - 1] + levels[upper]) / 2
        count = count + T.cast(value >= middle if ties_to_even and upper % 2 == 0 else value > middle, T.int32)
    return count


def _code(format, weight, scale, zero):
    """Of the nearest level, or of the next towards zero if the nearest is too great for the weight's dtype."""
    ratio = T.if_then_else(scale == 0, 0.0, T.cast(weight, T.float32) / scale)
    if format == "nf4":
        return _passed(ratio, NF4_VALUES)
    if format == "mxfp4":
        return _passed(T.abs(ratio), E2M1_MAGNITUDES, True) | ((T.reinterpret(ratio, T.int32) >> 28) & 8)
    nearest = T.cast(ratio, T.float8_e4m3fn) if format == "fp8" else T.round(ratio)
    excess = T.cast(T.abs(T.cast(nearest, T.float32)) * scale > _GREATEST_WEIGHTS[str(weight.dtype)], T.int32)
    if format == "fp8":
        return T.cast(T.reinterpret(nearest, T.uint8), T.int32) - excess
    steps = T.cast(nearest, T.int32) + T.if_then_else(ratio < 0, excess, -excess)
    return T.clamp(steps + zero, 0, 2 ** BITS[format] - 1)


@tile_dsl.jit(name="_quantize_weight")
def quantize_weight(W, groups: T.int32, group_size: T.int32, format: str, piece: int):
    """Codes, scales and zeros by rounding to nearest. `piece` divides `group_size`, unless there is one group."""
    N, K = T.dynamic("N, K")
    dtype, per_byte = W.dtype, 8 // BITS[format]
    W: T.Tensor((N, K), dtype)
    Codes = T.empty((N, T.ceildiv(K, per_byte)), T.uint8)
    Scales = T.empty((N, groups), T.uint8 if format == "mxfp4" else dtype)
    Zeros = T.empty((N, groups if format == "int4" else 0), T.uint8)

    with T.Kernel(T.ceildiv(N, _ROWS), groups, threads=128) as (block, group):
        w = T.alloc_fragment((_ROWS, piece), T.float32)
        low = T.alloc_fragment((_ROWS,), T.float32)
        high = T.alloc_fragment((_ROWS,), T.float32)
        T.clear(low)
        T.clear(high)
        for step in T.serial(T.ceildiv(group_size, piece)):
            T.copy(W[block * _ROWS, (group * group_size // piece + step) * piece], w)
            T.reduce_min(w, low, dim=1, clear=False, nan_propagate=True)
            T.reduce_max(w, high, dim=1, clear=False, nan_propagate=True)
        for i in T.Parallel(_ROWS):
            n = block * _ROWS + i
            greatest = T.max(high[i], -low[i], nan_propagate=True)
            if format == "mxfp4":  # the greatest weight's exponent, less that of the greatest level
                exponent = (T.reinterpret(greatest, T.int32) >> 23) & 255
                Scales[n, group] = T.if_then_else(exponent == 255, 255, T.max(exponent - 2, 0))
            elif format == "int4":
                scale = _rounded_up(high[i] / 15 - low[i] / 15, dtype)
                Scales[n, group] = scale
                Zeros[n, group] = T.cast(T.if_then_else(scale > 0, T.round(-low[i] / scale), 8.0), T.int32)
            else:
                Scales[n, group] = _rounded_up(greatest / _GREATEST_LEVELS[format], dtype)

    with T.Kernel(T.ceildiv(N, _ROWS), T.ceildiv(K, 128 * per_byte), threads=128) as (block, column):
        for i, j in T.Parallel(_ROWS, 128):
            n = block * _ROWS + i
            k = (column * 128 + j) * per_byte
            group = k // T.max(group_size, 1)
            scale = _scale(Scales, n, group)
            zero = T.cast(Zeros[n, group], T.int32) if format == "int4" else 128
            first = _code(format, W[n, k], scale, zero)
            second = T.if_then_else(k + 1 < K, _code(format, W[n, k + 1], scale, zero), 0) if per_byte == 2 else 0
            Codes[n, column * 128 + j] = first | (second << 4)

    return Codes, Scales, Zeros


@tile_dsl.jit(name="_dequantize_weight")
def dequantize_weight(Codes, Scales, Zeros, K: T.int32, group_size: T.int32, format: str, dtype: str):
    """The inverse of `quantize_weight`."""
    N, width, groups = T.dynamic("N, width, groups")
    bits = BITS[format]
    Codes: T.Tensor((N, width), T.uint8)
    Scales: T.Tensor((N, groups), Scales.dtype)
    Zeros: T.Tensor((N, groups), T.uint8)
    W = T.empty((N, K), dtype)
    with T.Kernel(T.ceildiv(N, _ROWS), T.ceildiv(K, 256), threads=128) as (block, column):
        table = T.alloc_shared((16,), T.float32) if format in TABLES else None
        if table is not None:
            fill_table(table, format)
        for i, j in T.Parallel(_ROWS, 256):
            n = block * _ROWS + i
            k = column * 256 + j
            group = k // 16 * 16 // T.max(group_size, 1)  # the same for a whole vector
            code = (T.cast(Codes[n, k // (8 // bits)], T.int32) >> (j % (8 // bits) * bits)) & (2**bits - 1)
            zero = None if Zeros is None else Zeros[n, group]
            W[n, k] = level(format, code, zero, table, T.float32) * _scale(Scales, n, group)
    return W


@tile_dsl.jit(name="_dequantize_tiled_weight")
def dequantize_tiles(
    Codes, Scales, Zeros, Order, N: T.int32, K: T.int32, format: str, span: int, scale_dtype: str, dtype: str
):
    """The dense weight from the tiles of `codes.py`. Their column k is its `Order[k]`, or padding if that is K."""
    blocks, chunks = T.dynamic("blocks, chunks")
    words, spans = TILE_COLUMNS * BITS[format] // 32, TILE_COLUMNS // span
    scale_width, scale_storage = scale_words(scale_dtype)
    Codes: T.Tensor((blocks, chunks, TILE_ROWS, words), T.int32)
    Scales: T.Tensor((blocks, chunks * spans, scale_width), scale_storage)
    Zeros: T.Tensor((blocks, chunks * spans, TILE_ROWS), T.uint8)
    Order: T.Tensor((chunks * TILE_COLUMNS,), T.int32)
    W = T.empty((N, K), dtype)
    with T.Kernel(blocks, chunks, threads=256) as (block, chunk):
        codes = T.alloc_shared((TILE_ROWS, words), T.int32)
        table = T.alloc_shared((16,), T.float32) if format in TABLES else None
        if table is not None:
            fill_table(table, format)
        T.copy(Codes[block, chunk, 0, 0], codes)
        for row, column in T.Parallel(TILE_ROWS, TILE_COLUMNS):
            index, shift = place(format, column)
            group = chunk * spans + column // span
            code = (codes[row, index] >> shift) & (2 ** BITS[format] - 1)
            zero = None if Zeros is None else Zeros[block, group, row]
            scale = T.cast(tile_scale(Scales, block, group, row, scale_dtype), T.float32)
            k = chunk * TILE_COLUMNS + column
            value = level(format, code, zero, table, T.float32) * scale
            W[block * TILE_ROWS + row, k if Order is None else Order[k]] = value
    return W


@tile_dsl.jit(name="_gather_columns")
def gather_columns(X, Order):
    """`X[:, Order]`, with zeros where `Order` points past the end."""
    M, K, width = T.dynamic("M, K, width")
    X: strided("X", (M, K), X.dtype)
    Order: T.Tensor((width,), T.int32)
    Y = T.empty((M, width), X.dtype)
    with T.Kernel(T.ceildiv(M, 4), T.ceildiv(width, 256), threads=128) as (row, column):
        for i, j in T.Parallel(4, 256):
            Y[row * 4 + i, column * 256 + j] = X[row * 4 + i, Order[column * 256 + j]]
    return Y
