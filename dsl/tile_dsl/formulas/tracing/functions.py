"""The meaning, in a formula, of Python's builtins and of the functions of `math` and `T`."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

import tile_dsl.language as T
from tile_dsl.formulas.graph import arithmetic, integers
from tile_dsl.formulas.graph.arithmetic import all_of, any_of, compare, function, truth, where
from tile_dsl.formulas.graph.nodes import FALSE, ONE, REAL, TRUE, ZERO, Node, const, is_static, make
from tile_dsl.formulas.graph.reductions import combine, identity, is_populated, reduction
from tile_dsl.formulas.graph.rewriting import substitute
from tile_dsl.formulas.tracing.recorder import Variable
from tile_dsl.formulas.tracing.spellings import by_position
from tile_dsl.formulas.tracing.values import (
    LONGEST_UNROLLED,
    Arithmetic,
    Piece,
    Series,
    Term,
    View,
    along,
    as_series,
    chosen,
    integer_of,
    lifted,
    magnitude,
    mapped,
    node_of,
    pieces_of,
    power,
    recording,
    refuse,
    series_of,
    value_of,
)
from tile_dsl.frontend.scalar_types import find_dtype, to_dtype
from tile_dsl.ir.dtypes import boolean, float64, int32, int64

_OF_FLOATS = [
    "exp",
    "exp2",
    "exp10",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sqrt",
    "rsqrt",
    "erf",
    "sigmoid",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "atan2",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
    "fmod",
    "copysign",
    "isnan",
    "isinf",
    "isfinite",
]
_ABSENT: Any = object()


def _range(*bounds: Any, block_size: Any = None) -> Series:
    if not 1 <= len(bounds) <= 3 or (len(bounds) == 3 and bounds[2].__index__() == 0):
        raise refuse("A range takes a stop, or a start, a stop and perhaps a step.", "Write `tile_range(stop)`.")
    if block_size is not None and block_size.__index__() < 1:
        raise refuse(f"`block_size` must be at least 1, not {block_size}.", "Leave it out to let the compiler choose.")
    start, stop = (integer_of(end, "A range's bound") for end in (bounds[:2] if bounds[1:] else (0, bounds[0])))
    return series_of(start, stop, bounds[2].__index__() if bounds[2:] else 1, block_size and block_size.__index__())


def _python_range(*bounds: Any) -> Any:
    """A short constant one is unrolled, and so may carry values."""
    is_short = all(type(bound) is int for bound in bounds) and len(range(*bounds)) <= LONGEST_UNROLLED
    return range(*bounds) if is_short else _range(*bounds)


def _grid(*extents: Any, block_size: Any = None) -> Series:
    if any(isinstance(extent, tuple | list) for extent in extents):
        raise refuse("`tile_grid` takes each extent by itself.", "Write `tile_grid(*X.shape)`.")
    blocks = block_size if isinstance(block_size, tuple | list) else [block_size] * len(extents)
    pieces = [_range(extent, block_size=block).pieces[0] for extent, block in zip(extents, blocks, strict=True)]
    indices = tuple(index for piece in pieces for index in piece.indices)
    return Series([Piece(indices, all_of(*(piece.condition for piece in pieces)), tuple(p.value for p in pieces))])


def _folded(op: str, pieces: list[Piece], value: Callable[[Any], Node] = node_of) -> Node:
    parts = [reduction(op, *by_position(piece.indices, piece.condition, value(piece.value))) for piece in pieces]
    if any(part.dtype is REAL for part in parts):
        parts = [identity(op, REAL) if part is identity(op, part.dtype) else part for part in parts]
    return reduce(partial(combine, op), parts) if parts else identity(op, int32 if op == "sum" else REAL)


def _exists(pieces: list[Piece], test: Callable[[Any], Node]) -> Node:
    found = FALSE
    for indices, condition, value in pieces:
        holds = all_of(condition, test(value))
        is_sure = is_populated(indices, holds)
        found = any_of(found, TRUE if is_sure else compare("<", ZERO, reduction("max", indices, holds, ONE)))
    return found


def _is_plain(pieces: list[Piece]) -> bool:
    return all(
        piece.condition is TRUE and not (piece.indices or isinstance(piece.value, Term | View)) for piece in pieces
    )


def _sum(iterable: Any, start: Any = 0) -> Any:
    pieces = pieces_of(iterable)
    return (
        sum((piece.value for piece in pieces), start) if _is_plain(pieces) else start + value_of(_folded("sum", pieces))
    )


def _extreme(op: str, *values: Any, default: Any = _ABSENT, key: Callable[[Any], Any] | None = None) -> Any:
    iterable = values if values[1:] else values[0]
    if key is not None:
        series = as_series(iterable) or Series(pieces_of(iterable))
        pairs = along(series, lambda value: (value, key(value)))
        pieces = pieces_of(pairs)
        result = _first_extreme(op, pairs) if pieces or default is _ABSENT else default
    elif (pieces := pieces_of(iterable)) and _is_plain(pieces):
        return getattr(builtins, op)(piece.value for piece in pieces)
    else:
        result = value_of(_folded(op, pieces))
    if default is _ABSENT or (exists := _exists(pieces, lambda _: TRUE)) is TRUE:
        return result
    return chosen(exists, result, default)


def _first_extreme(op: str, pairs: Series) -> Any:
    """Of values and their keys."""
    if not any(piece.indices or piece.condition is not TRUE for piece in pairs.pieces):
        best = pairs.pieces[0].value
        for _, _, pair in pairs.pieces[1:]:
            best = chosen(node_of(pair[1] > best[1] if op == "max" else pair[1] < best[1]), pair, best)
        return best[0]
    (indices, condition, (value, key)), *others = pieces_of(pairs)
    if others or len(indices) != 1:
        raise refuse(f"`{op}` takes a `key` only over one range.", f"Write `{op}(tile_range(n), key=...)`.")
    key, top = node_of(key), _folded(op, pieces_of(pairs), lambda pair: node_of(pair[1]))
    is_best = any_of(compare("==", key, top), function("isnan", key) if key.dtype is REAL else FALSE)
    first = reduction("min", indices, all_of(condition, is_best), indices[0])
    return mapped(value, partial(substitute, values={indices[0]: first}))


def _zip(*iterables: Any, strict: bool = False) -> Any:
    if not any(isinstance(each, Series | View) for each in iterables):
        return list(zip(*iterables, strict=strict))
    lead = next((each for each in iterables if isinstance(each, Series)), None)
    lengths = [node_of(_length(each)) for each in iterables]
    count = integers.extreme("least", *lengths)
    if strict and not all(value_of(compare("==", length, count)) for length in lengths):
        raise refuse(f"These have different lengths: {list(map(value_of, lengths))}.", "Check the shapes.")
    positions = series_of(ZERO, count, block_size=lead.pieces[0].indices[0].block_size if lead else None)
    if lead and lead.count is count and lead.pieces[0].indices[0].is_ragged:  # its own index knows its segment
        piece = lead.pieces[0]
        positions = Series(
            [piece._replace(value=value_of(integers.minus(piece.indices[0], lead.first or ZERO)))], lead.first, count
        )
    return along(positions, lambda position: tuple(each[position] for each in iterables))


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if not isinstance(iterable, Series | View):
        return list(enumerate(iterable, start))
    return _zip(_range(start, start + _length(iterable)), iterable)


def _map(compute: Callable[..., Any], *iterables: Any) -> Any:
    rows = _zip(*iterables)
    return along(rows, lambda row: compute(*row)) if isinstance(rows, Series) else [compute(*row) for row in rows]


def _reversed(iterable: Any) -> Any:
    if not isinstance(iterable, Series | View):
        return list(reversed(iterable))
    count = _length(iterable)
    return along(_range(count), lambda position: iterable[count - 1 - position])


def _length(value: Any) -> Any:
    if isinstance(value, Series) and value.count is None:
        return value_of(_folded("sum", pieces_of(value), lambda _: ONE))
    return (
        value_of(value.length())
        if isinstance(value, Series)
        else value.shape[0]
        if isinstance(value, View)
        else len(value)
    )


def cast(value: Any, dtype: Any) -> Any:
    kind = to_dtype(dtype)
    node = recording.get().cast(node_of(value), kind)
    return value_of(node, kind)


def _rounding(name: str, value: Any, to_int: bool = False) -> Any:
    """A size that is worked out in floats keeps all of Python's digits."""
    node = arithmetic.number(node_of(value))
    if node.dtype is not REAL:
        return value_of(node)
    if is_static(node) and to_int:
        return operator.index(recording.get().sizes.ask(getattr(math, name, round), node))
    rounded = function(name, node)
    return value_of(arithmetic.cast(rounded, int64 if recording.get().is_wide else int32) if to_int else rounded)


def _round(value: Any, digits: int | None = None) -> Any:
    if digits is None:
        return _rounding("round", value, to_int=True)
    return _rounding("round", value * 10.0**digits) / 10.0**digits


def _is_instance(value: Any, kinds: Any) -> bool:
    """An element or a size is the Python number that it stands for."""
    if isinstance(value, View):
        return issubclass(torch.Tensor, kinds)
    kind = value.node.dtype
    return issubclass(float if kind is REAL else bool if kind is boolean else int, kinds)


def truth_of(value: Any) -> Node:
    """A range or a list is true if it holds anything, and a generator always."""
    if isinstance(value, Series) and not value.is_generator:
        return _exists(value.use(), lambda _: TRUE)
    return truth(node_of(value)) if isinstance(value, Arithmetic) else const(bool(value))


def _choose(op: str, *values: Any, nan_propagate: bool = False) -> Any:
    return value_of(reduce(partial(arithmetic.extreme, op if nan_propagate else f"f{op}"), map(node_of, values)))


def _clamp(value: Any, low: Any, high: Any, *, nan_propagate: bool = False) -> Any:
    return _choose("min", _choose("max", value, low, nan_propagate=nan_propagate), high, nan_propagate=nan_propagate)


def _remainder(a: Node, b: Node) -> Node:
    if REAL in (a.dtype, b.dtype):
        return function("fmod", a, b)
    rest = integers.mod(magnitude(a), magnitude(b))
    return where(compare("<", a, 0), arithmetic.negative(rest), rest)


def _popcount(value: Any) -> Any:
    node, bits = integer_of(value, "T.popcount's argument"), value.held.bits if isinstance(value, Term) else 32
    node = arithmetic.bitwise("&", node, 2**bits - 1) if bits < 32 else node
    return value_of(make(Node, "popcount", (node,), node.dtype))


def _random(seed: Any, position: Any) -> Any:
    return value_of(make(Node, "rand", (integer_of(seed, "A seed"), integer_of(position, "A position")), REAL))


def _logarithm(value: Any, base: Any = None) -> Any:
    result = lifted(partial(function, "log"))(value)
    return result if base is None else result / _logarithm(base)


def _new_tensor(origin: Any, *shape: Any, dtype: Any = None) -> View:
    recorder = recording.get()
    if recorder.regions:
        raise refuse("A tensor cannot be made in a loop or a run-time branch.", "Move it above the loops.")
    if (
        dtype is None
        and shape
        and (isinstance(shape[-1], str) or find_dtype(shape[-1] if not isinstance(shape[-1], Term) else None))
    ):
        shape, dtype = shape[:-1], shape[-1]
    given = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
    sizes = tuple(integer_of(size, "A size") for size in given)
    if not all(map(is_static, sizes)):
        raise refuse("A tensor's shape cannot depend on data.", "Work it out from sizes and integer arguments.")
    kind = to_dtype(dtype or "float32")
    recorder.is_wide |= kind is float64
    return View(Variable(sizes, kind, origin, recorder.locate()))


def _limit(name: str, dtype: Any) -> Any:
    kind = to_dtype(dtype)
    return getattr(torch.finfo(getattr(torch, kind)), name) if kind.is_float else kind.limits[name == "max"]


def _listed(kind: type, iterable: Any = ()) -> Any:
    series = as_series(iterable)
    return Series(series.use(), series.first, series.count) if series else kind(iterable)


MEANINGS: dict[Any, Callable[..., Any]] = {
    T.tile_range: _range,
    T.tile_grid: _grid,
    range: _python_range,
    sum: _sum,
    math.fsum: _sum,
    max: partial(_extreme, "max"),
    min: partial(_extreme, "min"),
    any: lambda iterable: value_of(_exists(pieces_of(iterable), lambda value: truth(node_of(value)))),
    all: lambda iterable: value_of(
        arithmetic.negate(_exists(pieces_of(iterable), lambda value: arithmetic.negate(truth(node_of(value)))))
    ),
    zip: _zip,
    enumerate: _enumerate,
    map: _map,
    reversed: _reversed,
    len: _length,
    bool: lambda value=False: value_of(truth_of(value)),
    list: partial(_listed, list),
    tuple: partial(_listed, tuple),
    T.empty: partial(_new_tensor, "empty"),
    T.alloc_global: partial(_new_tensor, "empty"),
    T.zeros: partial(_new_tensor, "zeros"),
    T.cast: cast,
    T.Cast: lambda dtype, value: cast(value, dtype),
    T.if_then_else: lambda condition, a, b: chosen(truth_of(condition), a, b),
    T.all: lifted(lambda *conditions: all_of(*map(truth, conditions))),
    T.any: lifted(lambda *conditions: any_of(*map(truth, conditions))),
    T.max: partial(_choose, "max"),
    T.min: partial(_choose, "min"),
    T.clamp: _clamp,
    T.abs: lifted(magnitude),
    T.pow: lifted(power),
    T.fma: lambda a, b, c: a * b + c,
    T.fmul: lambda a, b: a * b,
    T.floordiv: lambda a, b: a // b,
    T.floormod: lambda a, b: a % b,
    T.ceildiv: lambda a, b: (a + b - 1) // b,
    T.align_up: lambda a, b: (a + b - 1) // b * b,
    T.bitwise_and: lambda a, b: a & b,
    T.bitwise_or: lambda a, b: a | b,
    T.bitwise_xor: lambda a, b: a ^ b,
    T.bitwise_not: lambda a: ~a,
    T.shift_left: lambda a, b: a << b,
    T.shift_right: lambda a, b: a >> b,
    T.popcount: _popcount,
    T.rand: _random,
    T.infinity: lambda dtype: math.inf,
    T.max_value: partial(_limit, "max"),
    T.min_value: partial(_limit, "min"),
    **{getattr(T, name): partial(_rounding, name) for name in ("floor", "ceil", "trunc", "round")},
    **{getattr(T, name): lifted(partial(function, name)) for name in _OF_FLOATS},
    T.fmod: lifted(_remainder),
}

# These keep Python's own meaning unless an argument is a term.
ON_TERMS: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): lifted(partial(function, name)) for name in _OF_FLOATS if hasattr(math, name)},
    **{getattr(torch, name): lifted(partial(function, name)) for name in _OF_FLOATS if hasattr(torch, name)},
    **{getattr(math, name): partial(_rounding, name, to_int=True) for name in ("floor", "ceil", "trunc")},
    round: _round,
    isinstance: _is_instance,
    math.degrees: lambda angle: angle * (180 / math.pi),
    math.radians: lambda angle: angle * (math.pi / 180),
    int: partial(_rounding, "trunc", to_int=True),
    float: lifted(arithmetic.real),
    math.log: _logarithm,
    math.pow: lifted(lambda base, exponent: arithmetic.real(power(base, exponent))),
    math.hypot: lambda *sides: sum(side * side for side in sides) ** 0.5,
    math.fabs: lifted(partial(function, "abs")),
    torch.abs: lifted(magnitude),
    torch.where: lifted(lambda condition, a, b: where(truth(condition), a, b)),
    torch.relu: lifted(lambda x: where(compare("<=", x, const(0)), 0, x)),
}
