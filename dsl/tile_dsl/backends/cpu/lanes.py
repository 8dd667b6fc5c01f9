"""Turns a scalar expression into one on vectors of consecutive iterations, against `csrc/cpu/lanes.h`.

Every lane has 32 bits: a small integer is its value, a narrow float its bits, and a condition 0 or -1.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tile_dsl.backends.cpu.nodes import UncheckedLoad, VectorLet
from tile_dsl.ir.dtypes import DType, bfloat16, boolean, float16, float32, int32, int64, uint8, uint16, uint32
from tile_dsl.ir.expr import (
    COMPARISONS,
    Binary,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    Select,
    Var,
    binary,
    cast,
    const,
    known_int,
    select,
)
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import Stmt
from tile_dsl.ir.visit import variables

LANES = 8
_LONGEST_TABLE = 2 * LANES  # that is looked up in registers
_DIGITS = {float16: 11, bfloat16: 8}
_SAFE_EXPONENTS = range(-14, 5)  # an integer of 11 bits times such a power of two is a normal float16
_COMPARISON_NAMES = dict(zip(COMPARISONS, ("less", "at_most", "equal", "unequal"), strict=True))
_SAME = (0,) * LANES


class NoVectorForm(Exception):
    pass


class _Spread(NamedTuple):
    """An integer that is `base + offsets[lane]`. Equal offsets are 0."""

    base: Expr
    offsets: tuple[int, ...]


def call(name: str, dtype: DType, *arguments: Expr, template: tuple[int | str, ...] = ()) -> Expr:
    return Call(f"lanes::{name}", arguments, dtype, template)


class Lanes:
    """Vectors in which `var` counts up from `first`. What they load is bound once, in `statements`."""

    def __init__(self, ranges: Ranges, var: Var) -> None:
        self.statements: list[Stmt] = []
        self.is_irregular = False  # whether a host compiler would have left some of this scalar
        self._ranges, self._var, self._first = ranges, var, 0
        self._bound: dict[Expr, Var] = {}
        self._vectors: dict[Expr, Expr] = {}
        self._spreads: dict[Expr, _Spread | None] = {}

    def move_to(self, first: int) -> None:
        self._first, self._vectors, self._spreads = first, {}, {}

    def bind(self, name: str, vector: Expr) -> Var:
        if vector not in self._bound:
            self._bound[vector] = Var(name, vector.dtype)
            self.statements.append(VectorLet(self._bound[vector], vector))
        return self._bound[vector]

    def run_start(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """The first lane's indices, where the lanes are adjacent elements."""
        place = self._place(buffer, indices)
        if place is None or place[1] != tuple(range(LANES)):
            raise NoVectorForm
        return place[0]

    def vector(self, expr: Expr) -> Expr:
        if expr not in self._vectors:
            self._vectors[expr] = self._vector(expr)
        return self._vectors[expr]

    def _vector(self, expr: Expr) -> Expr:
        carrier = _carrier(expr.dtype)
        if (spread := self._spread(expr)) is not None:
            if spread.offsets == _SAME:
                return self._splat(spread.base)
            if expr.dtype == boolean:
                return call("of", int32, *(const(-offset, int32) for offset in spread.offsets))
            steps = call("of", carrier, *(const(offset, carrier) for offset in spread.offsets))
            return steps if known_int(spread.base) == 0 else self._splat(spread.base) + steps
        match expr:
            case Load():
                return self.bind(expr.buffer.name, self._load(expr))
            case Cast():
                return self._cast(expr.value, expr.dtype)
            case Select():
                return call("select", carrier, *map(self.vector, expr.operands))
            case Call(function="reinterpret") if boolean not in (expr.dtype, expr.arguments[0].dtype):
                return _wrapped(
                    call("bits_as", carrier, self.vector(expr.arguments[0]), template=(carrier,)), expr.dtype
                )
            case Binary() | Call() if expr.operands[0].dtype.is_narrow_float:
                operands = tuple(cast(operand, float32) for operand in expr.operands)
                if isinstance(expr, Call):
                    return self.vector(cast(Call(expr.function, operands, float32), expr.dtype))
                return self.vector(cast(expr.with_operands(operands), expr.dtype))
            case Binary():
                return self._binary(expr)
            case Call(function="fma"):
                return call("fma", carrier, *map(self.vector, expr.arguments))
            case Call(function="not" | "invert" | "neg") if expr.dtype != boolean or expr.function != "neg":
                function = "neg" if expr.function == "neg" else "invert"
                return _wrapped(Call(function, (self.vector(expr.arguments[0]),), carrier), expr.dtype)
        raise NoVectorForm

    def _splat(self, scalar: Expr) -> Expr:
        dtype, carrier = scalar.dtype, _carrier(scalar.dtype)
        if dtype.is_narrow_float:
            scalar = Call("reinterpret", (scalar,), uint8 if dtype.bits == 8 else uint16)
        vector = call("splat", carrier, 0 - cast(scalar, int32) if dtype == boolean else cast(scalar, carrier))
        return vector if isinstance(scalar, Const) else self.bind("same", vector)

    def _load(self, load: Load) -> Expr:
        buffer, carrier = load.buffer, _carrier(load.dtype)
        if not isinstance(load, UncheckedLoad) or load.dtype == boolean:
            raise NoVectorForm
        if (place := self._place(buffer, load.indices)) is not None:
            if place[1] == tuple(range(LANES)):
                return call("load", carrier, UncheckedLoad(buffer, place[0]))
            return call("pick", carrier, UncheckedLoad(buffer, place[0]), template=place[1])
        *outer, last = load.indices
        row = self._place(buffer, (*outer, const(0, last.dtype)))
        last = last.value if isinstance(last, Cast) and last.dtype == int64 else last
        if row is None or row[1] != _SAME or _strides(buffer)[-1] != 1 or not last.dtype.is_integer:
            raise NoVectorForm
        self.is_irregular = True
        start, index = UncheckedLoad(buffer, row[0]), self._cast(last, int32)
        if (size := known_int(buffer.shape[-1])) is not None and size <= _LONGEST_TABLE:
            halves = (
                call("pick", carrier, start, template=tuple(min(first + lane, size - 1) for lane in range(LANES)))
                for first in range(0, size, LANES)
            )
            return call("look_up", carrier, start, index, *(self.bind(buffer.name, half) for half in halves))
        return call("gather", carrier, start, index)

    def _place(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[tuple[Expr, ...], tuple[int, ...]] | None:
        """The indices of the lowest element that a lane takes, and how many elements after it each lane's is."""
        spreads, distances = [], _SAME
        for index, stride in zip(indices, _strides(buffer), strict=True):
            spread = self._spread(index)
            if spread is None or (stride is None and spread.offsets != _SAME):
                return None
            spreads.append(spread)
            distances = tuple(old + new * (stride or 0) for old, new in zip(distances, spread.offsets, strict=True))
        least = min(distances)
        if max(distances) - least > int32.limits[1]:
            return None
        lowest = distances.index(least)
        starts = tuple(_plus(spread.base, spread.offsets[lowest]) for spread in spreads)
        return starts, tuple(distance - least for distance in distances)

    def _cast(self, value: Expr, dtype: DType) -> Expr:
        source, carrier = value.dtype, _carrier(dtype)
        if source == dtype:
            return self.vector(value)
        if dtype == boolean:
            return self.vector(binary("!=", value, const(0, source)))
        if dtype.is_narrow_float:
            if dtype.bits == 8:
                raise NoVectorForm
            return call("narrow", carrier, self.vector(cast(value, float32)), template=(dtype,))
        if source.is_narrow_float and dtype == float32:
            if (exact := self._unrounded(value)) is not None:
                return self.vector(exact)
            self.is_irregular |= source != bfloat16
            return call("widen", float32, self.vector(value), template=(source,))
        if source.is_float:
            raise NoVectorForm
        vector = self.vector(value)
        vector = Call("neg", (vector,), int32) if source == boolean else vector
        if source == uint32 and self._ranges.bounds(value)[1] <= int32.limits[1]:  # signed conversion is the quick one
            vector = call("convert", int32, vector, template=(int32,))
        vector = vector if vector.dtype == carrier else call("convert", carrier, vector, template=(carrier,))
        if dtype.is_float:
            return vector
        low, high = self._ranges.bounds(value)
        return vector if dtype.limits[0] <= low and high <= dtype.limits[1] else _wrapped(vector, dtype)

    def _unrounded(self, narrow: Expr) -> Expr | None:
        """The value as a float32, where it is known to need no rounding to its own dtype."""
        if narrow.dtype not in _DIGITS:
            return None
        if isinstance(narrow, Cast) and narrow.value.dtype.is_float and narrow.value.dtype.bits == 8:
            return cast(narrow.value, float32)
        factor = 1.0
        if isinstance(narrow, Binary) and narrow.op == "*":
            right = narrow.right.value if isinstance(narrow.right, Cast) else narrow.right
            if not isinstance(right, Const) or right.value not in (2.0**power for power in _SAFE_EXPONENTS):
                return None
            narrow, factor = narrow.left, right.value
        if not (isinstance(narrow, Cast) and narrow.value.dtype.is_integer):
            return None
        if max(map(abs, self._ranges.bounds(narrow.value))) > 2 ** _DIGITS[narrow.dtype]:
            return None
        whole = cast(narrow.value, float32)
        return whole if factor == 1 else whole * const(factor, float32)

    def _binary(self, expr: Binary) -> Expr:
        op, left, right, dtype = expr.op, expr.left, expr.right, expr.left.dtype
        if dtype == boolean and op not in ("and", "or", "&", "|", "^", "==", "!="):
            raise NoVectorForm
        if op in ("min", "max"):
            takes_right = binary("<", *((right, left) if op == "min" else (left, right)))
            takes_right = binary("or", takes_right, binary("!=", left, left)) if dtype.is_float else takes_right
            return self.vector(select(takes_right, right, left))
        if op in ("//", "%", "quot", "rem"):
            divisor = known_int(right) or 0
            if divisor <= 0 or divisor & (divisor - 1):
                raise NoVectorForm
            is_quotient = op in ("//", "quot")
            op, right = (
                (">>", const(divisor.bit_length() - 1, dtype)) if is_quotient else ("&", const(divisor - 1, dtype))
            )
        a, b = self.vector(left), self.vector(right)
        if op in COMPARISONS:
            return call(_COMPARISON_NAMES[op], int32, a, b)
        result = binary({"and": "&", "or": "|"}.get(op, op), a, b)
        return _wrapped(result, dtype) if op in ("+", "-", "*", "<<") else result

    def _spread(self, expr: Expr) -> _Spread | None:
        """Also of any other value that is the same in all lanes."""
        if expr not in self._spreads:
            spread = self._find_spread(expr)
            if spread is not None and not expr.dtype.is_float:
                if (base := known_int(spread.base)) is not None:
                    values = tuple(int(const(base + offset, expr.dtype).value) for offset in spread.offsets)
                    spread = _Spread(const(0, expr.dtype), values)
                if len(set(spread.offsets)) == 1:
                    spread = _Spread(_plus(spread.base, spread.offsets[0]), _SAME)
            self._spreads[expr] = spread
        return self._spreads[expr]

    def _find_spread(self, expr: Expr) -> _Spread | None:
        if expr is self._var:
            return _Spread(const(self._first, expr.dtype), tuple(range(LANES)))
        if self._var not in variables(expr):
            return _Spread(expr, _SAME)
        parts = [spread for operand in expr.operands if (spread := self._spread(operand)) is not None]
        if len(parts) < len(expr.operands):
            return None
        if all(part.offsets == _SAME for part in parts):
            return _Spread(expr.with_operands(tuple(part.base for part in parts)), _SAME)
        if isinstance(expr, Binary) and expr.op in ("//", "%", "quot", "rem", "&", ">>"):
            self.is_irregular = True
        if all(known_int(part.base) is not None for part in parts):
            lanes = (tuple(_plus(part.base, part.offsets[lane]) for part in parts) for lane in range(LANES))
            values = [value for lane in lanes if (value := known_int(expr.with_operands(lane))) is not None]
            return _Spread(const(0, expr.dtype), tuple(values)) if len(values) == LANES else None
        if expr.dtype not in (int32, int64) or expr.operands[0].dtype not in (int32, int64):
            return None
        if isinstance(expr, Cast) and (expr.dtype == int32 or self._ranges.is_exact(expr.value)):
            base, offsets = parts[0]  # only the lanes' own values are known to fit
            return _Spread(cast(_plus(base, offsets[0]), expr.dtype), tuple(each - offsets[0] for each in offsets))
        return self._combined(expr, *parts) if isinstance(expr, Binary) else None

    def _combined(self, expr: Binary, left: _Spread, right: _Spread) -> _Spread | None:
        op = expr.op
        if op in ("+", "-"):
            sign = 1 if op == "+" else -1
            offsets = tuple(a + sign * b for a, b in zip(left.offsets, right.offsets, strict=True))
            return _Spread(binary(op, left.base, right.base), offsets)
        left, right = (right, left) if op == "*" and left.offsets == _SAME else (left, right)
        if (by := known_int(right.base)) is None or right.offsets != _SAME:
            return None
        if op in ("<<", ">>") and 0 <= by < expr.dtype.bits - 1:
            op, by = "*" if op == "<<" else "//", 1 << by
        elif op == "&" and 0 < by < expr.dtype.limits[1] and by & (by + 1) == 0:
            op, by = "%", by + 1
        if op == "*":
            return _Spread(left.base * const(by, expr.dtype), tuple(offset * by for offset in left.offsets))
        if op not in ("//", "%", "quot", "rem") or by <= 0 or not self._ranges.is_exact(expr.left):
            return None
        # The base is a whole number of units, so only an offset's own whole units can carry into the quotient.
        unit, divisor = math.gcd(self._ranges.divisor(left.base), by), const(by, expr.dtype)
        wholes, rests = zip(*(divmod(offset, unit) for offset in left.offsets), strict=True)
        if unit < by and len(set(wholes)) > 1:
            return None
        start = _plus(left.base, wholes[0] * unit)
        if op in ("//", "quot"):
            return _Spread(start // divisor, tuple(whole - wholes[0] for whole in wholes))
        return _Spread(const(0, expr.dtype) if unit == by else start % divisor, rests)


def _carrier(dtype: DType) -> DType:
    if dtype.bits > 32:
        raise NoVectorForm
    return dtype if dtype in (float32, uint32) else int32


def _wrapped(vector: Expr, dtype: DType) -> Expr:
    """Keeps the bits that `dtype` has."""
    if dtype.bits == 32 or dtype == boolean:
        return vector
    return call("wrap", int32, vector, template=(dtype if dtype.is_integer else uint8 if dtype.bits == 8 else uint16,))


def _plus(base: Expr, offset: int) -> Expr:
    return base + const(offset, base.dtype) if offset else base


def _strides(buffer: Buffer) -> list[int | None]:
    if buffer.scope == "global":
        return [known_int(stride) for stride in buffer.strides]
    return [math.prod(buffer.static_shape[axis + 1 :]) for axis in range(len(buffer.shape))]
