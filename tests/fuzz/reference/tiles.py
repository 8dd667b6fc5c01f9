"""What each tile statement means, on views and plain keyword values."""

import numpy as np

from .values import EXACT, OTHER_AXIS, PERHAPS, doubted, fits, limits, renumbered, require

EXTREMES = {"max": np.maximum, "min": np.minimum}


def paired(source, destination):
    """What arrives, its padding, and where. A short source is padded with zeros; a store stops at the shorter side."""
    source = source if source.shape else source.resized(destination.shape)
    destination = destination if destination.shape else destination.resized(source.shape)
    common = tuple(map(min, zip(source.shape, destination.shape, strict=True)))
    if destination.memory.scope == "global":
        destination = destination.resized(common)
    data, padding = np.zeros(destination.shape), source.resized(destination.shape).padding()
    data[tuple(map(slice, common))] = source.resized(common).read()
    for axis, end in enumerate(common):
        padding[(slice(None),) * axis + (slice(end, None),)] |= 1 << axis
    return data, padding if source.memory.scope == "global" or source.is_whole else doubted(padding), destination


def copy(source, destination):
    data, padding, destination = paired(source, destination)
    destination.write(data, source.dtype, padding)


def transpose(source, destination):
    destination.write(source.read().T, source.dtype, doubted(source.padding().T))


def clear(view):
    view.write(0.0)


def gemm(a, b, c, transpose_A=False, transpose_B=False, clear_accum=False):
    left, right = a.read().T if transpose_A else a.read(), b.read().T if transpose_B else b.read()
    old = 0 if clear_accum else c.read()
    require(fits(left, "float16").all() and fits(right, "float16").all(), "not exact in TF32")
    require(np.isfinite(left).all() and np.isfinite(right).all(), "infinite operand")
    require(fits(np.abs(left) @ np.abs(right) + np.abs(old), c.dtype), "a product rounds")
    c.write(left @ right + old)


def identity(op, dtype):
    low, high = (-np.inf, np.inf) if dtype in EXACT else limits(dtype)
    return low if op == "max" else high


def skipping(fold, terms, padding, neutral):
    """`fold` of the terms that are not padding. Those that may be must make no difference."""
    result = fold(np.where(padding, neutral, terms))
    require(result == fold(np.where(padding & PERHAPS, terms, np.where(padding, neutral, terms))), "perhaps padding")
    return result


def summed(fold, source, dtype, dim, old=None):
    """Sums into 16-bit floats are made in float32, and rounded once."""
    terms = source.read(dtype)
    is_narrow = dtype in ("float16", "bfloat16")
    require(not is_narrow or terms == source.read(), "a term rounds")
    terms = terms if old is None else np.concatenate([terms, np.expand_dims(old, dim)], dim)
    require(fits(np.abs(terms).sum(dim), "float32" if is_narrow else dtype), "a sum rounds")
    require(not np.isnan(result := fold(terms)).any(), "infinities cancel")
    return result


def padded_lines(padding, dim):
    """The lines that are padding only because of another axis, as the padding of a result without `dim`."""
    is_crossed = ~(padding >> dim & 1).all(dim) & (padding & ~(1 << dim) & ~PERHAPS).all(dim)
    require(padding.shape[dim] > 1 or not (padding >> dim & 1).any(), "an axis of size 1 may count as another")
    others = np.bitwise_and.reduce(padding & ~(1 << dim), dim)
    kept = [axis for axis in range(padding.ndim) if axis != dim]
    return np.where(is_crossed, renumbered(others, {axis: position for position, axis in enumerate(kept)}), 0)


def reduce(op, source, destination, dim, clear=True):
    dtype, shape = destination.dtype, source.shape[:dim] + source.shape[dim + 1 :]
    old, padding = None if clear else destination.read().reshape(shape), 0
    if op.startswith("abs"):
        require(fits(np.abs(source.read(dtype)), dtype) | (dtype in EXACT), "a magnitude wraps")
    if op.endswith("sum"):
        result = summed(lambda terms: (np.abs(terms) if op == "abssum" else terms).sum(dim), source, dtype, dim, old)
    elif op == "absmax":
        result = np.maximum(np.abs(source.read(dtype)).max(dim), -np.inf if clear else old)
    else:
        combine, neutral, marks = EXTREMES[op], identity(op, dtype), source.padding()
        result = skipping(lambda terms: combine.reduce(terms, dim), source.read(dtype), marks, neutral)
        if clear:
            lines = padded_lines(marks, dim)
            result, padding = np.where(lines, 0, result), np.where(lines, lines, doubted(marks.all(dim)))
        else:
            require(~((padded_lines(marks, dim) != 0) & (np.abs(old) >= 1e4)), "a padded line may start again from 0")
            padding = doubted(destination.padding()).reshape(shape)
            result = skipping(lambda terms: combine(result, terms), old, padding, neutral)
    padding = padding if shape else np.where(padding & PERHAPS, PERHAPS, np.where(padding, OTHER_AXIS, 0))
    destination.write(np.reshape(result, destination.shape), padding=np.resize(padding, destination.shape))


def scanned(combine, dim, reverse):
    def fold(terms):
        return np.flip(combine.accumulate(np.flip(terms, dim), dim), dim) if reverse else combine.accumulate(terms, dim)

    return fold


def cumsum(source, destination=None, dim=0, reverse=False):
    destination = destination or source
    destination.write(summed(scanned(np.add, dim, reverse), source, destination.dtype, dim))


def cummax(source, destination=None, dim=0, reverse=False):
    padding = source.padding()
    result = skipping(scanned(np.maximum, dim, reverse), source.read(), padding, identity("max", source.dtype))
    require(padded_lines(padding, dim) == 0, "what a line of padding scans to is left open")
    (destination or source).write(result, source.dtype, doubted(padding))


STATEMENTS = {function.__name__: function for function in (copy, transpose, clear, gemm, cumsum, cummax)}
STATEMENTS["tma_copy"] = copy  # programs wait for its barrier before they look
