"""RMS norm and, with `centre`, layer norm. The backward pass works out the statistics again, so none are stored."""

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.rows import add_parts, single

_EXACT_TERMS = {T.float16: 2**13, T.bfloat16: 2**16}  # how many values of one magnitude float32 adds without rounding


@T.macro
def _read(X, Residual, x, top, left):
    T.copy(X[top, left], x)
    if Residual is not None:
        residual = T.alloc_fragment(x.shape, x.dtype)
        T.copy(Residual[top, left], residual)
        for i, j in T.Parallel(*x.shape):
            x[i, j] = single(x[i, j]) + single(residual[i, j])


def _has_origin(X, centre):
    """Whether the mean is summed from a row's first element, as float32 might round a sum of values that are alike."""
    return centre and X.shape[1] > _EXACT_TERMS.get(X.dtype, 0)


@T.macro
def _read_origin(X, Residual, origin, top):
    for i in T.Parallel(*origin.shape):
        if Residual is None:
            origin[i] = X[top + i, 0]
        else:
            origin[i] = single(X[top + i, 0]) + single(Residual[top + i, 0])


@T.macro
def _measure(X, Residual, x, origin, top, mean, rest, scale, eps, centre):
    """Sets each row's `mean`, `rest` and `scale`. A row that fits in `x` is there already.

    `mean` is rounded to the row's dtype, so that values near it lose nothing when it is subtracted. `rest` is what that
    rounding added, times `scale`. It is at most the deviation, so taking it from the variance cancels little.
    """
    (rows, width), N = x.shape, X.shape[1]
    terms = T.alloc_fragment((rows, width), T.float32)
    T.clear(mean)
    T.clear(scale)
    if centre:
        for tile in T.serial(T.ceildiv(N, width)):
            if width < N:
                _read(X, Residual, x, top, tile * width)
            if origin is None:
                T.copy(x, terms)
            else:
                for i, j in T.Parallel(rows, width):
                    terms[i, j] = T.if_then_else(tile * width + j < N, single(x[i, j]) - single(origin[i]), 0.0)
            T.reduce_sum(terms, mean, dim=1, clear=False)
        for i in T.Parallel(rows):
            start = 0.0 if origin is None else single(origin[i])
            rounded = single(T.cast(start + mean[i] * (1 / N), x.dtype))
            rest[i] = ((rounded - start) * N - mean[i]) * (1 / N)
            mean[i] = rounded
    for tile in T.serial(T.ceildiv(N, width)):
        if width < N:
            _read(X, Residual, x, top, tile * width)
        for i, j in T.Parallel(rows, width):
            distance = single(x[i, j])
            if centre:
                terms[i, j] = T.if_then_else(tile * width + j < N, (distance - mean[i]) * (distance - mean[i]), 0.0)
            else:
                terms[i, j] = distance * distance
        T.reduce_sum(terms, scale, dim=1, clear=False)
    for i in T.Parallel(rows):
        if centre:
            scale[i] = T.rsqrt(scale[i] * (1 / N) - rest[i] * rest[i] + eps)
            # With an eps of 0, the zeros past the last row have an infinite scale.
            rest[i] = T.if_then_else(top + i < X.shape[0], rest[i] * scale[i], 0.0)
        else:
            scale[i] = T.rsqrt(scale[i] * (1 / N) + eps)


def _normal(x, mean, rest, scale, i, j, centre):
    return (single(x[i, j]) - mean[i]) * scale[i] + rest[i] if centre else single(x[i, j]) * scale[i]


def _weighted(value, Weight, column):
    return value if Weight is None else value * single(Weight[column])


def _affine(value, Weight, Bias, column):
    value = _weighted(value, Weight, column)
    return value if Bias is None else value + single(Bias[column])


@T.macro
def store_normalised(x, Y, top, Weight, Bias, eps, centre):
    """For whole rows that are in `x` already, with zeros after them."""
    assert x.shape[1] >= Y.shape[1] and not _has_origin(Y, centre)
    mean, rest, scale = [T.alloc_fragment(x.shape[:1], T.float32) for _ in range(3)]
    _measure(Y, None, x, None, top, mean, rest, scale, eps, centre)
    for i, j in T.Parallel(*x.shape):
        Y[top + i, j] = _affine(_normal(x, mean, rest, scale, i, j, centre), Weight, Bias, j)


@tile_dsl.jit(name="_norm_rows")
def norm_rows(X, Residual, Weight, Bias, eps: T.float32, centre: bool, rows: int, width: int, threads: int):
    """Returns the norm of X + Residual and then, if there is a Residual, that sum."""
    M, N = T.dynamic("M"), T.const("N")
    dtype = X.dtype
    X: T.Tensor((M, N), dtype)
    Residual: T.Tensor((M, N), dtype)
    Weight: T.Tensor((N,), Weight.dtype)
    Bias: T.Tensor((N,), Bias.dtype)
    Y = T.empty((M, N), dtype)
    results = [Y]
    if Residual is not None:
        Sum = T.empty((M, N), dtype)
        results.append(Sum)

    with T.Kernel(T.ceildiv(M, rows), threads=threads) as block:
        x = T.alloc_fragment((rows, width), dtype)
        origin = T.alloc_fragment((rows,), dtype) if _has_origin(X, centre) else None
        mean = T.alloc_fragment((rows,), T.float32)
        rest = T.alloc_fragment((rows,), T.float32)
        scale = T.alloc_fragment((rows,), T.float32)
        top = block * rows
        if width >= N:
            _read(X, Residual, x, top, 0)
        if origin is not None:
            _read_origin(X, Residual, origin, top)
        _measure(X, Residual, x, origin, top, mean, rest, scale, eps, centre)
        for tile in T.serial(T.ceildiv(N, width)):
            left = tile * width
            if width < N:
                _read(X, Residual, x, top, left)
            if Residual is not None:
                T.copy(x, Sum[top, left])
            for i, j in T.Parallel(rows, width):
                Y[top + i, left + j] = _affine(_normal(x, mean, rest, scale, i, j, centre), Weight, Bias, left + j)
    return results


@T.macro
def _add_to_parts(running, Parts, block, left, is_first):
    part = T.alloc_fragment(running.shape[1:], T.float32)
    T.reduce_sum(running, part, dim=0)
    for j in T.Parallel(*part.shape):
        Parts[block, left + j] = part[j] + T.if_then_else(is_first, 0.0, Parts[block, left + j])


@tile_dsl.jit(name="_norm_rows_gradient")
def norm_rows_gradient(
    Gradient,
    Passed,
    X,
    Weight,
    eps: T.float32,
    blocks: T.int32,
    centre: bool,
    weight_dtype,
    bias_dtype,
    rows: int,
    width: int,
    threads: int,
):
    """Returns the gradient of X, plus Passed; then those of the weight and the bias, where a dtype asks for them.

    The rows are dealt out to `blocks` blocks, each of which must get some.
    """
    M, N = T.dynamic("M"), T.const("N")
    dtype = X.dtype
    Gradient: T.Tensor((M, N), dtype)
    Passed: T.Tensor((M, N), dtype)
    X: T.Tensor((M, N), dtype)
    Weight: T.Tensor((N,), Weight.dtype)
    GradX = T.empty((M, N), dtype)
    results = [GradX]
    if weight_dtype is not None:
        WeightParts = T.alloc_global((blocks, N), T.float32)
        GradWeight = T.empty((N,), weight_dtype)
        results.append(GradWeight)
    if bias_dtype is not None:
        BiasParts = T.alloc_global((blocks, N), T.float32)
        GradBias = T.empty((N,), bias_dtype)
        results.append(GradBias)

    with T.Kernel(blocks, threads=threads) as block:
        x = T.alloc_fragment((rows, width), dtype)
        gradient = T.alloc_fragment((rows, width), dtype)
        terms = T.alloc_fragment((rows, width), T.float32)
        for_weight = T.alloc_fragment((rows, width), T.float32)
        for_bias = T.alloc_fragment((rows, width), T.float32)
        origin = T.alloc_fragment((rows,), dtype) if _has_origin(X, centre) else None
        mean = T.alloc_fragment((rows,), T.float32)
        rest = T.alloc_fragment((rows,), T.float32)
        scale = T.alloc_fragment((rows,), T.float32)
        slope = T.alloc_fragment((rows,), T.float32)
        shift = T.alloc_fragment((rows,), T.float32)
        T.clear(for_weight)
        T.clear(for_bias)
        if width >= N:
            # The sums for the weight leave registers for few blocks, so each reads an iteration ahead.
            next_x = T.alloc_fragment((rows, width), dtype)
            next_gradient = T.alloc_fragment((rows, width), dtype)
            T.copy(X[block * rows, 0], next_x)
            T.copy(Gradient[block * rows, 0], next_gradient)
        if origin is not None:
            next_origin = T.alloc_fragment((rows,), dtype)
            _read_origin(X, None, next_origin, block * rows)
        for top in T.serial(block * rows, M, blocks * rows):
            if origin is not None:
                T.copy(next_origin, origin)
                _read_origin(X, None, next_origin, top + blocks * rows)
            if width >= N:
                T.copy(next_x, x)
                T.copy(next_gradient, gradient)
                T.copy(X[top + blocks * rows, 0], next_x)
                T.copy(Gradient[top + blocks * rows, 0], next_gradient)
            _measure(X, None, x, origin, top, mean, rest, scale, eps, centre)
            for i in T.Parallel(rows):
                # With an eps of 0, the zeros past the last row would have an infinite scale.
                scale[i] = T.if_then_else(top + i < M, scale[i], 0.0)
            T.clear(slope)
            T.clear(shift)
            for tile in T.serial(T.ceildiv(N, width)):
                left = tile * width
                if width < N:
                    T.copy(X[top, left], x)
                    T.copy(Gradient[top, left], gradient)
                if centre:
                    for i, j in T.Parallel(rows, width):
                        terms[i, j] = _weighted(single(gradient[i, j]), Weight, left + j)
                    T.reduce_sum(terms, shift, dim=1, clear=False)
                for i, j in T.Parallel(rows, width):
                    pulled = _weighted(single(gradient[i, j]), Weight, left + j)
                    terms[i, j] = pulled * _normal(x, mean, rest, scale, i, j, centre)
                T.reduce_sum(terms, slope, dim=1, clear=False)
            for tile in T.serial(T.ceildiv(N, width)):
                left = tile * width
                if width < N:
                    T.copy(X[top, left], x)
                    T.copy(Gradient[top, left], gradient)
                    T.clear(for_weight)
                    T.clear(for_bias)
                for i, j in T.Parallel(rows, width):
                    normal = _normal(x, mean, rest, scale, i, j, centre)
                    pulled = _weighted(single(gradient[i, j]), Weight, left + j)
                    result = (pulled - (normal * slope[i] + shift[i]) * (1 / N)) * scale[i]
                    GradX[top + i, left + j] = result if Passed is None else result + single(Passed[top + i, left + j])
                    if weight_dtype is not None:
                        for_weight[i, j] += single(gradient[i, j]) * normal
                    if bias_dtype is not None:
                        for_bias[i, j] += single(gradient[i, j])
                if width < N and weight_dtype is not None:
                    _add_to_parts(for_weight, WeightParts, block, left, top == block * rows)
                if width < N and bias_dtype is not None:
                    _add_to_parts(for_bias, BiasParts, block, left, top == block * rows)
        if width >= N and weight_dtype is not None:
            _add_to_parts(for_weight, WeightParts, block, 0, True)
        if width >= N and bias_dtype is not None:
            _add_to_parts(for_bias, BiasParts, block, 0, True)

    if weight_dtype is not None:
        add_parts(WeightParts, GradWeight)
    if bias_dtype is not None:
        add_parts(BiasParts, GradBias)
    return results
