"""Softmax along rows, and the cross-entropy of rows of logits. The length of a row is a run-time value."""

from typing import NamedTuple

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.exponentials import FAST_MATH, LOG2_E, exact_tanh
from tile_ops.kernels.rows import single

_LARGE_CAP = 64  # the quick form loses a ten-millionth of the cap


class Shaping(NamedTuple):
    """A logit is a product times `scale`, then capped softly. A `softcap` of 0 is none."""

    softcap: float = 0.0
    scale: float = 1.0
    smoothing: float = 0.0


PLAIN = Shaping()


def _logit(shaping, x):
    """The hardware's tanh has too few digits to be multiplied by a cap."""
    if shaping.softcap > _LARGE_CAP:
        return shaping.softcap * exact_tanh(x * (shaping.scale / shaping.softcap))
    if shaping.softcap:
        return shaping.softcap * (1.0 - 2.0 / (_exp(x * (2 * shaping.scale / shaping.softcap)) + 1.0))
    return x if shaping.scale == 1 else x * shaping.scale


def _slope(shaping, logit):
    return shaping.scale * (1.0 - logit * logit * shaping.softcap**-2) if shaping.softcap else shaping.scale


def _exp(x):
    return T.exp2(x * LOG2_E)


@T.macro
def _read(X, x, top, left, length, shaping=PLAIN):
    T.copy(X[top, left], x)
    for i, j in T.Parallel(*x.shape):
        x[i, j] = T.if_then_else(left + j < length, _logit(shaping, x[i, j]), -T.infinity(T.float32))


@T.macro
def _measure_wide(X, x, top, length, peak, total, shaping=PLAIN, sums=None):
    """Sets each row's greatest value, and its sum of exp(x - peak), in one pass. It also adds the values to `sums`."""
    rows, width = x.shape
    before = T.alloc_fragment((rows,), T.float32)
    T.fill(peak, T.min_value(T.float32))  # finite, so that a tile of -inf adds zeros
    T.clear(total)
    for tile in T.serial(T.ceildiv(X.shape[1], width)):
        _read(X, x, top, tile * width, length, shaping)
        if sums is not None:
            for i, j in T.Parallel(rows, width):
                sums[i] += T.if_then_else(tile * width + j < length, x[i, j], 0.0)
        T.copy(peak, before)
        T.reduce_max(x, peak, dim=1, clear=False)
        for i in T.Parallel(rows):
            total[i] *= _exp(before[i] - peak[i])
        for i, j in T.Parallel(rows, width):
            x[i, j] = _exp(x[i, j] - peak[i])
        T.reduce_sum(x, total, dim=1, clear=False)


@tile_dsl.jit(name="_softmax_rows", pass_configs=FAST_MATH)
def softmax_rows(X, is_wide: bool, rows: int, width: int, threads: int):
    M, N = T.dynamic("M, N")
    X: T.Tensor((M, N), X.dtype)
    Y = T.empty((M, N), X.dtype)
    with T.Kernel(T.ceildiv(M, rows), threads=threads) as block:
        x = T.alloc_fragment((rows, width), T.float32)
        peak = T.alloc_fragment((rows,), T.float32)
        total = T.alloc_fragment((rows,), T.float32)
        top = block * rows
        if is_wide:
            _measure_wide(X, x, top, N, peak, total)
        else:
            _read(X, x, top, 0, N)
            T.reduce_max(x, peak, dim=1)
            for i, j in T.Parallel(rows, width):
                x[i, j] = _exp(x[i, j] - peak[i])
            T.reduce_sum(x, total, dim=1)
        for i in T.Parallel(rows):
            total[i] = 1.0 / total[i]
        for tile in T.serial(T.ceildiv(N, width) if is_wide else 1):
            if is_wide:
                T.copy(X[top, tile * width], x)
            for i, j in T.Parallel(rows, width):
                Y[top + i, tile * width + j] = (_exp(x[i, j] - peak[i]) if is_wide else x[i, j]) * total[i]
    return Y


@tile_dsl.jit(name="_softmax_rows_gradient")
def softmax_rows_gradient(Gradient, Y):
    M, N = Y.shape
    GradX = T.empty((M, N), Y.dtype)
    for i in T.tile_range(M):
        mean = sum(Gradient[i, j] * Y[i, j] for j in T.tile_range(N))
        for j in T.tile_range(N):
            GradX[i, j] = (Gradient[i, j] - mean) * Y[i, j]
    return GradX


@tile_dsl.jit(name="_cross_entropy_rows", pass_configs=FAST_MATH)
def cross_entropy_rows(
    Logits, Target, Scale, Loss, classes: T.int32, ignored: T.int64, width: int, threads: int, shaping
):
    """Writes each row's loss. With a Scale for each row, it then overwrites Logits with their scaled gradient.

    Columns past the first `classes` are padding.
    """
    M, N = T.dynamic("M, N")
    Logits: T.Tensor((M, N), Logits.dtype)
    Target: T.Tensor((M,), T.int64)
    Scale: T.Tensor((M,), T.float32)
    Loss: T.Tensor((M,), T.float32)

    def wanted(row, target, sums):
        logit = _logit(shaping, single(Logits[row, target]))
        return (
            logit if sums is None else (1 - shaping.smoothing) * logit + shaping.smoothing * sums[0] / single(classes)
        )

    def gradient(logit, share, is_target, scale, is_class):
        if shaping == PLAIN:
            return share - T.if_then_else(is_target, scale, 0.0)
        truth = T.if_then_else(is_target, 1.0 - shaping.smoothing, 0.0) + shaping.smoothing / single(classes)
        return T.if_then_else(is_class, (share - truth * scale) * _slope(shaping, logit), 0.0)

    with T.Kernel(M, threads=threads) as row:
        x = T.alloc_fragment((1, width), T.float32)
        peak = T.alloc_fragment((1,), T.float32)
        total = T.alloc_fragment((1,), T.float32)
        counts = Target[row] != ignored
        T.device_assert(not counts or 0 <= Target[row] < classes, "a target is neither a class nor `ignore_index`")
        target = T.cast(Target[row], T.int32)
        sums = T.alloc_fragment((1,), T.float32) if shaping.smoothing else None
        if sums is not None:
            T.clear(sums)
        _measure_wide(Logits, x, row, T.min(classes, N), peak, total, shaping, sums)
        for i in T.Parallel(1):
            Loss[row] = T.if_then_else(counts, peak[i] - wanted(row, target, sums) + T.log(total[i]), 0.0)
        if Scale is not None:
            scale = T.if_then_else(counts, Scale[row], 0.0)
            for i in T.Parallel(1):
                total[i] = scale / total[i]
            for from_last in T.serial(T.ceildiv(N, width)):
                left = (T.ceildiv(N, width) - 1 - from_last) * width  # the row's end is likeliest to be cached
                _read(Logits, x, row, left, classes, shaping)
                for i, j in T.Parallel(1, width):
                    x[i, j] = gradient(
                        x[i, j], _exp(x[i, j] - peak[i]) * total[i], j == target - left, scale, j < classes - left
                    )
                T.copy(x, Logits[row, left])


@tile_dsl.jit(name="_scale_rows")
def scale_rows(X, Factor):
    """For the gradients of a loss. torch's product of a 16-bit tensor and a float32 one does not move vectors."""
    Y = T.empty(X.shape, X.dtype)
    for i, j in T.tile_grid(*X.shape):
        Y[i, j] = X[i, j] * Factor[0]
    return Y
