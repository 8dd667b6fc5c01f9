"""Casts and reinterpretations between any two types that a user can name."""

from __future__ import annotations

from functools import reduce
from typing import Any

from tile_dsl.frontend.elements.formats import encoded, from_code
from tile_dsl.frontend.elements.vectors import Vector, as_vector
from tile_dsl.frontend.scalar_types import find_format, split_lanes, to_dtype
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.values import Lanes, ScalarType, Value, converted, named, scalar
from tile_dsl.ir.dtypes import BY_NAME, int32, uint32, uint64
from tile_dsl.ir.expr import Call, Expr, binary, cast, const


def convert(dtype: ScalarType, *values: Any) -> Any:
    """Several values are the lanes of a vector. One scalar goes to every lane."""
    base, lanes = split_lanes(dtype)
    if lanes > 1 or len(values) != 1 or isinstance(values[0], Lanes):
        vector = as_vector(values[0] if len(values) == 1 else values, lanes if lanes > 1 or values[1:] else None)
        return Vector(convert(ScalarType(base), lane) for lane in vector)
    if format := find_format(base):
        return from_code(format, encoded(format, values[0]))
    return Value(converted(values[0], to_dtype(base)))


def _unsigned(value: Value, bits: int) -> Expr:
    if format := find_format(value.dtype):
        return encoded(format, value)
    return _same_bits(scalar(value), f"uint{bits}")


def _same_bits(expr: Expr, dtype: str) -> Expr:
    return expr if expr.dtype == dtype else Call("reinterpret", (expr,), to_dtype(dtype))


def reinterpreted(value: Any, dtype: ScalarType) -> Any:
    """The lanes lie as they do in memory, lowest bits first."""
    source, (base, count) = as_vector(value), split_lanes(dtype)
    held, target = source[0].dtype, ScalarType(base)
    if find_format(held) and held.bits * len(source) != target.bits * count:  # then its float32 is meant
        source, held = Vector(Value(lane.use()) for lane in source), ScalarType("float32")
    if held.bits * len(source) != target.bits * count or target == "bool":
        raise refuse(
            f"Cannot reinterpret {source.dtype if len(source) > 1 else held} as {dtype}.",
            "Choose a number type of the same width.",
        )
    if len(source) == count and not (find_format(held) or find_format(target)):
        lanes = [Value(_same_bits(lane.use(), target)) for lane in source]
    else:
        wide = uint64 if 64 in (held.bits, target.bits) else uint32
        parts = [named("bits", cast(_unsigned(lane, held.bits), wide)) for lane in source]
        lanes = [_from_bits(_lane(parts, held.bits, lane, target.bits), target) for lane in range(count)]
    return Vector(lanes) if count > 1 else lanes[0]


def _lane(parts: list[Expr], width: int, lane: int, bits: int) -> Expr:
    first, wide = lane * bits, parts[0].dtype
    if bits < width:
        return binary("&", binary(">>", parts[first // width], const(first % width, wide)), const(2**bits - 1, wide))
    own = parts[first // width : (first + bits) // width]
    shifted = (binary("<<", part, const(number * width, wide)) for number, part in enumerate(own))
    return reduce(lambda low, high: binary("|", low, high), shifted)


def _from_bits(bits: Expr, dtype: ScalarType) -> Value:
    if format := find_format(dtype):
        return from_code(format, cast(bits, int32))
    return Value(_same_bits(cast(bits, BY_NAME[f"uint{dtype.bits}"]), dtype))


ScalarType.convert = staticmethod(convert)
