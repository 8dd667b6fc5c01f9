"""Emits expressions as Triton. The Triton dtype of the text is always that of the expression."""

from __future__ import annotations

import builtins
import keyword
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tile_dsl.backends.cpp import identifier
from tile_dsl.backends.literals import as_float32, on_the_way_to_narrow, shortest_float32
from tile_dsl.backends.triton.codegen.helpers import HELPERS
from tile_dsl.backends.triton.lanes import Axes, padded
from tile_dsl.ir.dtypes import BY_NAME, DType, boolean, float16, float32, float64, int32, int64, uint8, uint64
from tile_dsl.ir.expr import (
    COMPARISONS,
    FAST_FUNCTIONS,
    Binary,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    Select,
    binary,
    cast,
    const,
    known_int,
)
from tile_dsl.targets.architectures import Architecture

ATOM, UNARY, COMPARISON = 20, 13, 6
_PRECEDENCE = {"|": 7, "^": 8, "&": 9, "<<": 10, ">>": 10, "+": 11, "-": 11, "*": 12, "/": 12, "//": 12, "%": 12}
_OPERATORS = {"and": "&", "or": "|", "quot": "//", "rem": "%"}
_LONGEST_TEXT = 90  # a longer part of an expression gets a line of its own

_TYPES = {"bool": "int1", "float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}
_FLOAT8_FORMATS = {"float8_e4m3fn": "3, 7, 448.0", "float8_e5m2": "2, 15, 65536.0"}  # e5m2 overflows
_EXACT = {"abs": "tl.abs", "floor": "tl.floor", "ceil": "tl.ceil", "fma": "tl.fma", "round": "libdevice.nearbyint"}
_APPROXIMATE = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt")
_RESERVED = frozenset([*keyword.kwlist, *dir(builtins), *HELPERS, "tl", "triton", "libdevice", "KERNELS"])


@dataclass(frozen=True)
class Value:
    """Text, the precedence of its outermost operator, and the axes along which it has more than one lane."""

    text: str
    axes: Axes = frozenset()
    precedence: int = ATOM

    def at(self, precedence: int = ATOM) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"

    def __str__(self) -> str:
        return self.text

    def wrapped(self, text: str, precedence: int = ATOM) -> Value:
        return Value(text, self.axes, precedence)


def joined(text: str, *parts: Value, precedence: int = ATOM) -> Value:
    return Value(text, frozenset(axis for part in parts for axis in part.axes), precedence)


def applied(function: str, *parts: Value) -> Value:
    return joined(f"{function}({', '.join(map(str, parts))})", *parts)


def unsigned_like(dtype: DType) -> DType:
    return BY_NAME[f"uint{dtype.bits}"]


class ExpressionWriter:
    """Subclasses define `load`. Emitting may add lines, which run before the text that it returns."""

    def __init__(self, architecture: Architecture, fast_math: bool) -> None:
        self.architecture = architecture
        self.lines: list[str] = []
        self.values: dict[Expr, Value] = {}
        self._fast_math = fast_math
        self._depth = 1
        self._taken = dict.fromkeys(_RESERVED, 1)  # with the last number that a namesake has

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def suite(self, head: str) -> Iterator[None]:
        self.line(head + ":")
        self._depth += 1
        before = len(self.lines)
        yield
        if len(self.lines) == before:
            self.line("pass")
        self._depth -= 1

    def fresh_name(self, hint: str) -> str:
        """Names are never used twice, since Triton would join two values of one name at the end of a branch."""
        base = name = identifier(hint)
        count = self._taken.get(base, 1)
        while name in self._taken:
            count += 1
            name = f"{base.rstrip('_')}_{count}"
        self._taken |= {name: 1, base: count}
        return name

    def named(self, hint: str, value: Value) -> Value:
        name = self.fresh_name(hint)
        self.line(f"{name} = {value}")
        return value.wrapped(name)

    def type_name(self, dtype: DType) -> str:
        return "tl.uint8" if self.is_kept_as_byte(dtype) else f"tl.{_TYPES.get(dtype, dtype)}"

    def is_kept_as_byte(self, dtype: DType) -> bool:
        return dtype.is_float and dtype.bits == 8 and dtype not in self.architecture.float8_types

    def load(self, load: Load, wanted: Expr | None = None) -> Value:
        """The element, or 0 where `wanted` does not hold."""
        raise NotImplementedError

    def emit(self, expr: Expr) -> Value:
        if expr in self.values:
            return self.values[expr]
        match expr:
            case Const():
                return self.constant(expr)
            case Load():
                return self.load(expr)
            case Cast() if expr.value.dtype.is_float and expr.dtype.is_integer:
                value = self.part(cast(expr.value, float32) if expr.value.dtype.is_narrow_float else expr.value)
                low, high = (self.constant(const(limit, expr.dtype)) for limit in expr.dtype.limits)
                return applied("truncated", value, low, high)
            case Cast():
                return self.convert(self.part(expr.value), expr.value.dtype, expr.dtype)
            case Select(if_true=Load() as load) if expr.if_false == const(0, expr.dtype):
                return self.load(load, expr.condition)
            case Select():
                return applied("tl.where", self.part(expr.condition), *self._pair(expr.if_true, expr.if_false))
            case Call(function="reinterpret"):
                return self.reinterpret(self.part(expr.arguments[0]), expr.arguments[0].dtype, expr.dtype)
            case Binary() | Call() if (wide := _widened(expr)) is not None:
                return self.emit(wide)
            case Binary():
                return self._binary(expr)
            case Call():
                return self._call(expr)
        raise NotImplementedError(f"cannot emit {expr} as Triton")

    def part(self, expr: Expr) -> Value:
        value = self.emit(expr)
        return self.named("part", value) if len(value.text) > _LONGEST_TEXT else value

    def loose(self, expr: Expr) -> Value:
        """For places where a Python number takes the right type from its neighbour."""
        return Value(text, precedence=UNARY) if (text := _literal(expr)) else self.part(expr)

    def constant(self, constant: Const, shape: tuple[int, ...] = ()) -> Value:
        value, dtype = constant.value, constant.dtype
        if dtype.is_float and dtype != float64:
            value = on_the_way_to_narrow(value) if dtype.is_narrow_float else as_float32(value)
        if dtype.is_float and value == 0 and math.copysign(1, value) < 0:  # Triton would lose the sign
            bits = unsigned_like(dtype)
            return self.reinterpret(self.constant(const(1 << dtype.bits - 1, bits), shape), bits, dtype)
        if dtype.is_narrow_float and value != 0:
            return self.convert(self.constant(const(value, float32), shape), float32, dtype)
        number = "0" if value == 0 else _number(value, dtype)
        return Value(f"tl.full({shape}, {number}, {self.type_name(dtype)})")

    def reinterpret(self, value: Value, source: DType, dtype: DType) -> Value:
        if source == boolean or dtype == boolean:
            byte = self.convert(value, source, uint8) if source == boolean else self.reinterpret(value, source, uint8)
            return self.convert(byte, uint8, dtype) if dtype == boolean else self.reinterpret(byte, uint8, dtype)
        name = self.type_name(dtype)
        return value if name == self.type_name(source) else value.wrapped(f"{value.at()}.to({name}, bitcast=True)")

    def convert(self, value: Value, source: DType, dtype: DType) -> Value:
        if source == dtype:
            return value
        if source.is_float and source.bits == 8:
            half = f"from_{source}({value})" if self.is_kept_as_byte(source) else f"{value.at()}.to(tl.float16)"
            return self.convert(value.wrapped(half), float16, dtype)
        if (source.is_narrow_float or dtype.is_narrow_float) and float32 not in (source, dtype):
            return self.convert(self.convert(value, source, float32), float32, dtype)
        if dtype == boolean:
            return value.wrapped(f"{value.at(COMPARISON + 1)} != 0", COMPARISON)
        if dtype.is_float and dtype.bits == 8:
            # By integer arithmetic. ptxas 12.8 can merge two of the GPU's conversions and lose one's other readers.
            return self.reinterpret(value.wrapped(f"to_float8({value}, {_FLOAT8_FORMATS[dtype]})"), uint8, dtype)
        return value.wrapped(f"{value.at()}.to({self.type_name(dtype)})")

    def _pair(self, left: Expr, right: Expr) -> tuple[Value, Value]:
        return self.part(left) if isinstance(right, Const) else self.loose(left), self.loose(right)

    def _binary(self, expr: Binary) -> Value:
        op, left, right = expr.op, expr.left, expr.right
        if op in ("//", "%") and (by := known_int(right) or 0) > 0 and by == padded(by):
            op, right = (
                (">>", const(by.bit_length() - 1, left.dtype)) if op == "//" else ("&", const(by - 1, left.dtype))
            )
        elif op in ("//", "%"):
            return applied("floor_divide" if op == "//" else "floor_modulo", self.part(left), self.part(right))
        a, b = (self.part(left), self.loose(right)) if op in ("<<", ">>") else self._pair(left, right)
        if op in ("min", "max"):
            return applied(f"tl.{op}imum", a, b)
        if op == "/" and expr.dtype == float32 and not self._fast_math:
            return applied("tl.div_rn", a, b)
        op = _OPERATORS.get(op, op)
        if op in COMPARISONS:
            return joined(f"{a.at(_PRECEDENCE['+'])} {op} {b.at(_PRECEDENCE['+'])}", a, b, precedence=COMPARISON)
        precedence = _PRECEDENCE[op]
        if precedence < _PRECEDENCE["+"]:  # few readers know how these bind
            first = a.text if a.precedence == precedence and op in "&|" else a.at(UNARY)
            return joined(f"{first} {op} {b.at(UNARY)}", a, b, precedence=precedence)
        return joined(f"{a.at(precedence)} {op} {b.at(precedence + 1)}", a, b, precedence=precedence)

    def _call(self, call: Call) -> Value:
        function, dtype = call.function, call.arguments[0].dtype
        if (composed := _composed(call)) is not None:
            return self.emit(composed)
        parts = [self.part(argument) for argument in call.arguments]
        first = parts[0]
        if function in ("not", "invert"):
            if dtype.kind == "uint":
                return self.emit(binary("^", call.arguments[0], const(-1, dtype)))
            return first.wrapped(f"~{first.at()}", UNARY)
        if function in ("popcount", "clz"):
            bits = self.convert(self.reinterpret(first, dtype, unsigned_like(dtype)), unsigned_like(dtype), uint64)
            count = f"count_ones({bits})" if function == "popcount" else f"({dtype.bits} - bit_length({bits}))"
            return self.convert(first.wrapped(count), uint64, call.dtype)
        if function in HELPERS:
            return applied(function, *parts)
        if function == "sqrt" and dtype == float32 and not self._fast_math:
            return applied("tl.sqrt_rn", first)
        if function in _APPROXIMATE and dtype == float32 and self._fast_math:
            return applied(f"tl.{function}", first)
        return applied(_EXACT.get(function, f"libdevice.{function}"), *parts)


def _widened(expr: Binary | Call) -> Expr | None:
    """The same in a wider type, where Triton's arithmetic on the operands' own would differ from the language's."""
    dtype, name = expr.operands[0].dtype, expr.op if isinstance(expr, Binary) else expr.function
    is_counting = dtype == boolean and name not in ("and", "or", "not", "invert", "&", "|", "^", "==", "!=")
    if dtype.bits >= 32 or not (dtype.is_float or is_counting or name in ("//", "%", "quot", "rem", "<<", ">>")):
        return None
    wide = float32 if dtype.is_float else int32
    operands = tuple(cast(operand, wide) for operand in expr.operands)
    if isinstance(expr, Binary):
        return cast(binary(expr.op, *operands), expr.dtype)
    return cast(Call(expr.function, operands, boolean if name.startswith("is") else wide), expr.dtype)


def _composed(call: Call) -> Expr | None:
    """The functions that Triton lacks on some GPU, in terms of others."""
    x = call.arguments[0]
    dtype, one = x.dtype, const(1, x.dtype)
    match call.function:
        case "neg":
            return x * const(-1, dtype) if dtype.is_float else Binary("-", const(0, dtype), x, dtype)
        case "abs" if dtype.kind == "uint":
            return x
        case "max_nan" | "min_nan" if not dtype.is_float:
            return binary(call.function[:3], *call.arguments)
        case "isnan":
            return Binary("!=", x, x, boolean)
        case "isinf" | "isfinite":
            return binary("==" if call.function == "isinf" else "<", Call("abs", (x,), dtype), const(math.inf, dtype))
        case "exp10":
            return Call("pow", (const(10, dtype), x), dtype)
        case "fast_rcp":
            return binary("/", one, x)
        case name if name in FAST_FUNCTIONS:
            return Call(name.removeprefix("fast_"), (x,), dtype)
        case "sigmoid":
            return binary("/", one, one + Call("exp", (Call("neg", (x,), dtype),), dtype))
    return None


def _number(value: float, dtype: DType) -> str:
    if not dtype.is_float:
        return str(int(value))
    if not math.isfinite(value):
        return f'float("{value}")'
    return repr(value) if dtype == float64 else shortest_float32(value)


def _literal(expr: Expr) -> str | None:
    """A constant as a plain number, if Triton takes that for a type no wider than the constant's own."""
    if isinstance(expr, Const) and expr.dtype in (int32, int64) and abs(expr.value) < 2**31:
        return str(expr.value)
    if isinstance(expr, Const) and expr.dtype == float32:
        value = as_float32(expr.value)
        if 2.0**-100 < abs(value) < 2.0**100 or math.isinf(value) or repr(value) == "0.0":
            return _number(value, float32)
    return None
