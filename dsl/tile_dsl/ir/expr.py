"""Buffers and scalar expressions.

Expressions are pure, and compare by structure; variables and buffers compare by identity. Operands of a binary
operation have one dtype: whoever builds the node inserts the casts. Every operation rounds or wraps to its dtype,
except that arithmetic on run-time sizes does not overflow (see `transforms/integers.py`).
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Literal

from tile_dsl.ir.dtypes import PACKINGS, DType, boolean, int32, int64, promote
from tile_dsl.ir.errors import Location

Scope = Literal["global", "shared", "fragment", "local"]
Template = tuple[int | str, ...]  # the arguments of a C++ template: numbers, booleans, dtypes and names

# `//` and `%` floor, take integers only, and give 0 for a zero divisor. `/` takes floats only. `min` and `max` skip
# NaN. `and` and `or` take booleans and short-circuit. `quot` and `rem` are C's `/` and `%`: the simplifier makes them
# where both operands are known to be non-negative.
ARITHMETIC = ("+", "-", "*", "/", "//", "%", "quot", "rem", "min", "max", "&", "|", "^", "<<", ">>", "and", "or")
COMPARISONS = ("<", "<=", "==", "!=")

# Name and arity of each function that a `Call` may name. The result has the dtype of the operands, except for
# `reinterpret` (any dtype of the same width) and `not`, `isnan`, `isinf`, `isfinite` (boolean).
# `round` goes to even on ties; `max_nan` and `min_nan` propagate NaN.
FUNCTIONS: dict[str, int] = {
    **dict.fromkeys(("neg", "not", "invert", "abs", "popcount", "clz", "reinterpret", "isnan", "isinf", "isfinite"), 1),
    **dict.fromkeys(("exp", "exp2", "exp10", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "sigmoid"), 1),
    **dict.fromkeys(("asinh", "acosh", "atanh", "floor", "ceil", "trunc", "round"), 1),
    **dict.fromkeys(("pow", "atan2", "fmod", "copysign", "max_nan", "min_nan"), 2),
    "fma": 3,
}
# A `fast_` function may be approximate. The others round as their suffix says, and are never fused or approximated.
FAST_FUNCTIONS = tuple(f"fast_{name}" for name in ("exp", "exp10", "log", "log2", "log10", "sin", "cos", "tan", "rcp"))
ROUNDINGS = ("rn", "rz", "ru", "rd")
ROUNDED_FUNCTIONS = {
    f"{name}_{mode}": arity
    for name, arity in (("add", 2), ("mul", 2), ("div", 2), ("sqrt", 1), ("fma", 3))
    for mode in ROUNDINGS
}
FUNCTIONS |= dict.fromkeys(FAST_FUNCTIONS, 1) | ROUNDED_FUNCTIONS


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array. Only global buffers have run-time sizes or `strides` (in elements, always given).

    A `local` buffer belongs to one thread; one of rank 0 is a mutable variable.
    """

    name: str
    shape: tuple[Expr, ...]
    dtype: DType
    scope: Scope
    strides: tuple[Expr, ...] = ()
    location: Location | None = None
    is_addressed: bool = False  # imported source gets a pointer into it, and expects plain rows
    holds: str = ""  # the type that the bytes of a uint8 buffer encode, such as "int4" or "float8_e8m0fnu"
    returned_as: str = ""  # torch's dtype for such an output, unless it is uint8

    @property
    def is_packed(self) -> bool:
        return self.holds in PACKINGS

    @property
    def torch_types(self) -> tuple[str, ...]:
        """The dtypes that an argument may have. An output has the first."""
        if not self.holds:
            return (str(self.dtype),)
        others = ("int8", "float4_e2m1fn_x2") if self.holds == "float4_e2m1fn" else ("int8",) * self.is_packed
        return tuple(dict.fromkeys((self.returned_as or "uint8", "uint8", *others)))

    @property
    def static_shape(self) -> tuple[int, ...]:
        return tuple(as_int(size) for size in self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.static_shape)

    def __repr__(self) -> str:
        return f"Buffer({self.name})"


class Expr:
    """A scalar value. The operators build index arithmetic, promoting and folding as they go."""

    dtype: DType
    _hash: int | None = None
    _mark: object = None  # shared by expressions that were found equal, so that deep ones are compared once

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return self

    def _identity(self) -> tuple[Any, ...]:
        raise NotImplementedError

    @cached_property
    def weight(self) -> int:
        """The number of nodes, counting shared ones each time they occur."""
        return 1 + sum(operand.weight for operand in self.operands)

    def __hash__(self) -> int:
        known = self._hash
        if known is None:
            known = self.__dict__["_hash"] = hash((type(self), self._identity()))
        return known

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, Expr) or type(self) is not type(other):
            return False
        if self._mark is not None and self._mark is other._mark:
            return True
        if hash(self) != hash(other) or self._identity() != other._identity():
            return False
        self.__dict__["_mark"] = other.__dict__["_mark"] = self._mark or other._mark or object()
        return True

    def __add__(self, other: Expr | int) -> Expr:
        return binary("+", self, other)

    def __radd__(self, other: int) -> Expr:
        return binary("+", other, self)

    def __sub__(self, other: Expr | int) -> Expr:
        return binary("-", self, other)

    def __rsub__(self, other: int) -> Expr:
        return binary("-", other, self)

    def __mul__(self, other: Expr | int) -> Expr:
        return binary("*", self, other)

    def __rmul__(self, other: int) -> Expr:
        return binary("*", other, self)

    def __floordiv__(self, other: Expr | int) -> Expr:
        return binary("//", self, other)

    def __mod__(self, other: Expr | int) -> Expr:
        return binary("%", self, other)


@dataclass(frozen=True, eq=False)
class Const(Expr):
    """A float constant holds the unrounded Python value; it means that value rounded to `dtype`.

    One that `is_folded` came from run-time values, as `row % 1` does: at another size it would be no constant.
    One that `is_padding` is the 0 that a copy gives past a slice's end.
    """

    value: int | float
    dtype: DType
    is_folded: bool = False
    is_padding: bool = False

    def _identity(self) -> tuple[Any, ...]:
        # The text keeps 0.0 apart from -0.0, and makes NaN equal itself.
        return (repr(self.value) if isinstance(self.value, float) else self.value), self.dtype


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """An immutable scalar: a parameter, a run-time size, a block, thread or loop index, or the result of a `Let`."""

    name: str
    dtype: DType = int32

    def _identity(self) -> tuple[Any, ...]:
        return (id(self),)


@dataclass(frozen=True, eq=False)
class Binary(Expr):
    op: str
    left: Expr
    right: Expr
    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.left, self.right

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return binary(self.op, *operands)

    def _identity(self) -> tuple[Any, ...]:
        return self.op, self.left, self.right


@dataclass(frozen=True, eq=False)
class Cast(Expr):
    """A conversion: floats round to nearest even, and truncate on the way to an integer."""

    value: Expr
    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return cast(operands[0], self.dtype)

    def _identity(self) -> tuple[Any, ...]:
        return self.value, self.dtype


@dataclass(frozen=True, eq=False)
class Select(Expr):
    """Evaluates only the chosen arm."""

    condition: Expr
    if_true: Expr
    if_false: Expr
    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.condition, self.if_true, self.if_false

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return select(*operands)

    def _identity(self) -> tuple[Any, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Call(Expr):
    """One of `FUNCTIONS`. After lowering, back ends also name their own device functions here."""

    function: str
    arguments: tuple[Expr, ...]
    dtype: DType
    template: Template = ()

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.arguments

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return Call(self.function, operands, self.dtype, self.template)

    def _identity(self) -> tuple[Any, ...]:
        return self.function, self.arguments, self.dtype, self.template


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """One element. A global load is checked per axis, and gives 0 outside the tensor."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    location: Location | None = None

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.buffer.dtype

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.indices

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return type(self)(self.buffer, operands, self.location)

    def _identity(self) -> tuple[Any, ...]:
        return self.buffer, self.indices


TRUE, FALSE = Const(1, boolean), Const(0, boolean)

INTEGER_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "quot": lambda a, b: a // b if b else 0,
    "rem": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": lambda a, b: a << (b & 63),
    ">>": lambda a, b: a >> (b & 63),
    "and": operator.and_,
    "or": operator.or_,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
}


def const(value: int | float, dtype: DType, *sources: Expr) -> Const:
    """`sources` are the operands that it is folded from."""
    is_folded = bool(sources) and not all(map(is_plain_constant, sources))
    if dtype.is_float:
        return Const(float(value), dtype, is_folded)
    return Const(int(bool(value)) if dtype == boolean else dtype.wrap(int(value)), dtype, is_folded)


def is_plain_constant(expr: Expr) -> bool:
    return isinstance(expr, Const) and not expr.is_folded


def as_expr(value: Expr | int) -> Expr:
    if isinstance(value, Expr):
        return value
    return Const(int(value), int32 if -(2**31) <= value < 2**31 else int64)


def known_int(expr: Expr) -> int | None:
    """The value of an integer or boolean constant, else None."""
    return int(expr.value) if isinstance(expr, Const) and not expr.dtype.is_float else None


def as_int(expr: Expr) -> int:
    value = known_int(expr)
    assert value is not None, f"not an integer constant: {expr}"
    return value


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype == dtype:
        return value
    known = known_int(value)
    if known is not None and (not dtype.is_float or abs(known) <= 2**24):
        return const(known, dtype, value)
    return Cast(value, dtype)


def binary(op: str, left: Expr | int, right: Expr | int) -> Expr:
    """Promotes the operands to one dtype, and folds integer constants and identities."""
    a, b = as_expr(left), as_expr(right)
    dtype = a.dtype
    if b.dtype is not dtype:
        dtype = promote(dtype, b.dtype)
        a, b = cast(a, dtype), cast(b, dtype)
    result = boolean if op in COMPARISONS else dtype
    x, y = known_int(a), known_int(b)
    if x is not None and y is not None:
        return const(INTEGER_OPERATIONS[op](x, y), result, a, b)
    if op in ("and", "or") and (x is not None or y is not None):
        known, other = (a, b) if x is not None else (b, a)
        return other if known == (TRUE if op == "and" else FALSE) else const(op == "or", boolean, other)
    if (y == 0 and op in ("+", "-", "|", "^", "<<", ">>")) or (y == 1 and op in ("*", "//", "quot")):
        return a
    if (x == 0 and op in ("+", "|", "^")) or (x == 1 and op == "*"):
        return b
    if (op == "*" and 0 in (x, y)) or (y == 1 and op in ("%", "rem")):
        return const(0, dtype, a, b)
    return Binary(op, a, b, result)


def select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    dtype = promote(if_true.dtype, if_false.dtype)
    if_true, if_false = cast(if_true, dtype), cast(if_false, dtype)
    known = known_int(condition)
    if known is not None:
        chosen = if_true if known else if_false
        return const(chosen.value, dtype, chosen, condition) if isinstance(chosen, Const) else chosen
    return Select(condition, if_true, if_false, dtype)


def or_padding(exists: Expr, value: Expr) -> Expr:
    return select(exists, value, replace(const(0, value.dtype), is_padding=True))


def negate(condition: Expr) -> Expr:
    known = known_int(condition)
    return const(not known, boolean, condition) if known is not None else Call("not", (condition,), boolean)


def all_of(conditions: Iterable[Expr]) -> Expr:
    start: Expr = TRUE
    return reduce(lambda a, b: binary("and", a, b), conditions, start)


def conjuncts(condition: Expr) -> list[Expr]:
    """What `all_of` would make the condition from."""
    if isinstance(condition, Binary) and condition.op == "and":
        return conjuncts(condition.left) + conjuncts(condition.right)
    return [] if condition == TRUE else [condition]


def bounds_checks(buffer: Buffer, indices: tuple[Expr, ...]) -> list[Expr]:
    pairs = zip(indices, buffer.shape, strict=True)
    return [check for index, size in pairs for check in (binary("<=", 0, index), binary("<", index, size))]


def is_between(value: Expr, first: Expr | int, end: Expr | int) -> Expr:
    return binary("and", binary("<=", first, value), binary("<", value, end))


def total(terms: Iterable[Expr]) -> Expr:
    return reduce(operator.add, terms, as_expr(0))


def product(factors: Iterable[Expr]) -> Expr:
    return reduce(operator.mul, factors, as_expr(1))


def flat_index(indices: Iterable[Expr], shape: Iterable[Expr | int], dtype: DType = int32) -> Expr:
    """The position in row-major order, in `dtype` at least."""
    position = cast(as_expr(0), dtype)
    for index, size in zip(indices, shape, strict=True):
        position = position * size + index
    return position


def unravelled(position: Expr, sizes: Sequence[Expr | int]) -> tuple[Expr, ...]:
    """The indices of a row-major position, after the number of whole arrays of these `sizes` that lie before it."""
    return (*unravelled(position // sizes[-1], sizes[:-1]), position % sizes[-1]) if sizes else (position,)


def contiguous_strides(shape: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """Row-major strides. Products are taken in 64 bits, since sizes that fit 32 bits can multiply past them."""
    strides: list[Expr] = []
    stride = as_expr(1)
    for size in reversed(shape):
        strides.append(stride)
        if known_int(stride) == 1:
            stride = size
        else:
            stride = cast(stride, int64) * size
            stride = as_expr(as_int(stride)) if isinstance(stride, Const) else stride
    return tuple(reversed(strides))


def tile_buffer(
    name: str, shape: Iterable[int], dtype: DType, scope: Scope, location: Location | None = None
) -> Buffer:
    """A shared, fragment or local buffer."""
    return Buffer(name, tuple(as_expr(size) for size in shape), dtype, scope, (), location)
