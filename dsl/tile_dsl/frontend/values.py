"""Run-time scalars as Python sees them while tracing, and the typing rules of their operators."""

from __future__ import annotations

import ctypes
import math
import numbers
import re
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, ClassVar

import torch

from tile_dsl.frontend import limits
from tile_dsl.frontend.builder import Frame, active
from tile_dsl.frontend.scalar_types import (
    ABSENT_TYPES,
    UNPACKED_FP4,
    find_format,
    split_lanes,
    to_dtype,
    torch_dtype,
    type_name,
)
from tile_dsl.frontend.source import beyond_limit, here, refuse
from tile_dsl.ir.dtypes import (
    BY_NAME,
    GREATEST_HALF,
    DType,
    boolean,
    float16,
    float32,
    float64,
    int32,
    int64,
    promote,
    uint64,
)
from tile_dsl.ir.errors import TileError
from tile_dsl.ir.expr import (
    COMPARISONS,
    INTEGER_OPERATIONS,
    TRUE,
    Binary,
    Call,
    Const,
    Expr,
    Var,
    all_of,
    as_expr,
    as_int,
    binary,
    cast,
    const,
    is_plain_constant,
    known_int,
    negate,
    select,
)
from tile_dsl.ir.printer import format_expr
from tile_dsl.ir.ranges import Interval, Ranges
from tile_dsl.ir.stmt import Let
from tile_dsl.ir.visit import loads, variables

_BITWISE = ("&", "|", "^")
_SHIFTS = ("<<", ">>")
_WRAPPING = ("+", "-", "*", "<<", *_BITWISE)  # the low bits of a result depend on those of the operands alone
_LONGEST_REDONE = 64  # operations in a chain


class ScalarType(str):
    """An element type: `T.float16 == "float16"`. Calling one casts; `T.dtype(x)` reads a name or a torch dtype."""

    name: str  # as a plain string, which Dynamo can read
    convert: ClassVar[Callable[..., Any]]  # set by elements/conversions.py, which is built on this file

    def __new__(cls, dtype: Any) -> ScalarType:
        name = type_name(dtype)
        self = super().__new__(cls, name)
        self.name = name
        return self

    def __call__(self, *values: Any) -> Any:
        """With no value, a run-time size of this type."""
        return self.convert(self, *values) if values else Value(Var("size", to_dtype(self)))

    @property
    def lanes(self) -> int:
        return split_lanes(self)[1]

    @property
    def bits(self) -> int:
        """Of one lane."""
        base = split_lanes(self)[0]
        if base == UNPACKED_FP4:
            return 8
        is_coded = find_format(base) or base in ABSENT_TYPES
        return int(re.findall(r"\d", base)[0]) if is_coded else to_dtype(base).bits

    @property
    def bytes(self) -> int:
        return -(-self.bits * self.lanes // 8)

    @property
    def itemsize(self) -> int:
        return self.bytes

    def is_float4(self) -> bool:
        return self.startswith("float4")

    def is_float4_e2m1fn(self) -> bool:
        return bool(split_lanes(self)[0] == "float4_e2m1fn")

    def is_float4_e2m1_unpacked(self) -> bool:
        return bool(split_lanes(self)[0] == UNPACKED_FP4)

    def as_torch(self) -> torch.dtype:
        """What torch stores it in."""
        base = str(split_lanes(self)[0])
        name = {"float4_e2m1fn": "float4_e2m1fn_x2", "int4": "int8", "uint4": "uint8"}.get(base, base)
        found = getattr(torch, name, None)
        return found if isinstance(found, torch.dtype) else torch_dtype(to_dtype(base))


class Lanes:
    """What may stand for a short vector. An operator of a scalar leaves the work to it."""

    def read_lanes(self) -> tuple[Value, ...]:
        raise NotImplementedError


def _operator(op: str, swap: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Any:
        if isinstance(other, Lanes):
            return NotImplemented
        return operate(op, other, self) if swap else operate(op, self, other)

    return method


_UNNAMED = -1  # the epoch of a long expression that gets its name when it is first used


class Value:
    """A scalar known only at run time. It keeps the value that it had when it was made, whatever is stored later."""

    __array_ufunc__ = None  # so that numpy scalars defer to the reflected operators
    _may_be_place = False  # as of an atomic, which must not load it

    def __init__(self, expr: Expr, guard: Expr = TRUE) -> None:
        """It is only ever used where `guard` holds."""
        builder = active()
        is_long = expr.weight > limits.INLINE_NODES and builder is not None and builder.can_bind
        waits = is_long and self._may_be_place and builder is not None and builder.open_launch is not None
        if builder is not None and is_long and not waits:
            expr = builder.let("part", expr)
        if expr.weight > limits.EXPRESSION_NODES:
            raise beyond_limit(
                f"This expression has more than {limits.EXPRESSION_NODES} operations and operands.",
                "Compute parts of it in statements of their own, inside T.Kernel.",
            )
        self._expr, self._guard = expr, guard
        self._frame: Frame | None = None
        self._epoch: int | None = None
        if builder is not None and builder.open_launch is not None and not isinstance(expr, Const):
            self._frame, self._position = builder.frame, len(builder.frame.statements)
            if reads := loads(expr):
                self._epoch, self._location = _UNNAMED if waits else builder.epoch, reads[0].location

    def use(self) -> Expr:
        """The expression to use here and now. If memory may have changed, it is bound back where it was made."""
        if self._frame is not None:
            builder = active()
            if builder is None or not self._frame.is_open:
                raise refuse(
                    f"This value was computed in {self._frame.describe()}, and does not exist outside it.",
                    "Carry it out in a variable made by T.alloc_var, or in a buffer.",
                )
            if self._epoch is not None and self._epoch != builder.epoch:
                var = Var("part" if self._epoch == _UNNAMED else "earlier", self._expr.dtype)
                binding = Let(
                    var, select(self._guard, self._expr, const(0, var.dtype)), location=self._location or here()
                )
                self._frame.late.setdefault(self._position, []).append(binding)
                self._expr, self._epoch = var, None
        return self._expr

    def position_in(self, frame: Frame) -> int:
        """How many of the block's statements there were when it was made."""
        return self._position if self._frame is frame else 0

    @property
    def dtype(self) -> ScalarType:
        return ScalarType(self._expr.dtype)

    def astype(self, dtype: Any) -> Any:
        return ScalarType(dtype)(self)

    def bound_to(self, expr: Expr) -> Any:
        """The same value, with `expr` standing for it."""
        return as_python(expr)

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)
    __xor__, __rxor__ = _operator("^"), _operator("^", True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", True)
    __lt__, __gt__ = _operator("<"), _operator("<", True)
    __le__, __ge__ = _operator("<="), _operator("<=", True)

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str | Lanes) else operate("==", self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str | Lanes) else operate("!=", self, other)

    def __hash__(self) -> int:
        if isinstance(self._expr, Const):
            return hash(self._expr.value)
        builder = active()
        if builder is not None and builder.open_launch is not None:  # a lookup would silently find nothing
            raise self.not_constant("a set or dict needs a constant key", "Compare it with `==`, or index a buffer.")
        return object.__hash__(self)

    def __neg__(self) -> Value:
        return computed(_negated, self, keeps_integers=True)

    def __pos__(self) -> Value:
        return computed(_as_number, self, keeps_integers=True)

    def __abs__(self) -> Value:
        return computed(_magnitude, self, keeps_integers=True, wraps=False)

    def __invert__(self) -> Value:
        value = _whole(self)
        if value.use().dtype.is_float:
            raise refuse(f"`~` takes an integer, not {value.dtype}.", "Use T.reinterpret to reach its bits.")
        return computed(lambda x: negate(x) if x.dtype == boolean else Call("invert", (x,), x.dtype), value)

    def __pow__(self, other: Any) -> Value:
        return _power(self, other)

    def __rpow__(self, other: Any) -> Value:
        return _power(other, self)

    def __round__(self, digits: int | None = None) -> Value:
        raise refuse("`round` does not work on run-time values.", "Use T.round, which keeps the dtype.")

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Value, Value]:
        return other // self, other % self

    def __bool__(self) -> bool:
        if isinstance(self._expr, Const):
            return bool(self._expr.value)
        raise self.not_constant(
            "Python needs its truth now",
            "Use T.max, T.min or T.if_then_else for the builtins, and put @T.macro on a helper that branches on it.",
        )

    def __index__(self) -> int:
        known = known_int(self._expr)
        if known is None:
            raise self.not_constant(
                "Python needs a plain integer",
                "`for i in range(n)` is a device loop: to index a Python sequence, loop over `list(range(n))`. "
                "To convert a value, use T.cast.",
            )
        return known

    def __float__(self) -> float:
        if (known := _known_float(self._expr)) is not None:
            return known
        raise self.not_constant("Python needs a plain number", "Use T.cast, and the math functions of T.")

    def not_constant(self, need: str, remedy: str) -> TileError:
        builder = active()
        unknown = builder.unknown_sizes if builder else {}
        early = sorted(unknown[var] for var in variables(self._expr) if var in unknown)
        if early:
            return refuse(
                f"`{early[0]}` is used before any tensor's annotation has given it a value.",
                f"Move an annotation whose shape holds a bare `{early[0]}` above this line.",
            )
        return refuse(f"`{self}` is known only at run time, but {need}.", remedy)

    def __repr__(self) -> str:
        return format_expr(self._expr)


class Provisional(Value):
    """A value whose type is only a default. Where it meets a type that holds more of it, it is worked out in that.

    These are the floats that come from literals and integers alone, and narrow integers that were shifted or masked.
    `redo` gives the value in such a type. A float is an integer wherever all of `whole_if` hold, if that is not None.
    """

    def __init__(
        self, expr: Expr, redo: Callable[[DType], Expr], whole_if: tuple[Value, ...] | None, operands: Sequence[Any]
    ) -> None:
        super().__init__(expr)
        self.redo, self.whole_if, self.depth = redo, whole_if, _chain_length(operands)
        self.shift: int | None = None  # if it is the result of `<<`: the least count that that may have had
        self.is_rounded: bool = any(map(is_rounded, operands))
        self.variable: Value | None = None  # if it was just read from one
        self._redone: dict[DType, Value] = {}

    def in_type(self, dtype: DType) -> Expr:
        known = self._redone.get(dtype)
        if known is None or (known._frame and not known._frame.is_open):
            known = self._redone[dtype] = Value(self.redo(dtype))
        return known.use()

    def bound_to(self, expr: Expr) -> Provisional:
        """The same value, with `expr` standing for its default form."""
        bound = Provisional(expr, self.in_type, self.whole_if, (self,))
        bound.shift = self.shift
        return bound


def _known_float(expr: Expr) -> float | None:
    """The value of a constant, or of sums and products of constants. Only a narrow type rounds it."""
    if isinstance(expr, Const):
        value = float(expr.value)
    elif isinstance(expr, Binary) and expr.op in ("+", "-", "*") and expr.dtype.is_float:
        left, right = _known_float(expr.left), _known_float(expr.right)
        if left is None or right is None:
            return None
        value = float(INTEGER_OPERATIONS[expr.op](left, right))
    else:
        return None
    if not (expr.dtype.is_narrow_float and math.isfinite(value)):
        return value
    kind = torch.finfo(torch_dtype(expr.dtype))
    unit = max(math.ldexp(0.5, math.frexp(value)[1]), kind.tiny) * kind.eps
    nearest = math.copysign(round(value / unit) * unit, value)
    return nearest if abs(nearest) <= kind.max else math.copysign(math.inf, value) if expr.dtype.bits == 16 else None


def is_literal(value: Any) -> bool:
    return isinstance(value, numbers.Real) or type(value).__name__ in ("bool", "bool_")  # numpy's bool is no Real


def scalar(value: Any) -> Expr:
    """A Python bool is bool, an int is int32 (wider if it must be) and a float is float32."""
    if isinstance(value, Value):
        return value.use()
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if not int64.limits[0] <= number <= uint64.limits[1]:
            raise refuse(f"The integer {number} does not fit in 64 bits.", "Write it as a float.")
        return as_expr(number) if number <= int64.limits[1] else Const(number, uint64)
    if is_literal(value):
        is_float = isinstance(value, numbers.Real) and not isinstance(value, bool)
        return Const(float(value), float32) if is_float else const(bool(value), boolean)
    builder = active()
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) and builder is not None:
        var = Var("size", {torch.SymFloat: float32, torch.SymBool: boolean}.get(type(value), int32))
        builder.symbolic_sizes[var] = value
        return var
    if isinstance(value, torch.Tensor):
        raise refuse("A kernel cannot read a torch tensor that it was not given.", "Pass it as an annotated parameter.")
    raise refuse(
        f"A scalar is needed here, not {describe(value)}.",
        "Arithmetic works on single elements: index the buffer inside a T.Parallel loop.",
    )


def named(name: str, expr: Expr) -> Expr:
    """`expr` as a binding, where there can be one, so that it is worked out once."""
    builder = active()
    return builder.let(name, expr) if builder is not None and builder.can_bind else expr


def describe(value: Any) -> str:
    if isinstance(value, Value):
        return f"a {value.dtype} value"
    if value is None or is_literal(value):
        return repr(value)
    is_ours = type(value).__module__.startswith("tile_dsl.") and hasattr(value, "description")
    return str(value.description) if is_ours else f"a {type(value).__name__}"


def numeric(value: Any) -> Expr:
    """In arithmetic a bool counts as 0 or 1, as in Python."""
    return _as_number(scalar(value))


def _as_number(expr: Expr) -> Expr:
    return cast(expr, int32) if expr.dtype == boolean else expr


def _negated(expr: Expr) -> Expr:
    value = _as_number(expr)
    if isinstance(value, Const):
        return const(-value.value, value.dtype, value)
    return Call("neg", (value,), value.dtype) if value.dtype.is_float else const(0, value.dtype) - value


def _magnitude(expr: Expr) -> Expr:
    value = _as_number(expr)
    if isinstance(value, Const):
        return const(abs(value.value), value.dtype, value)
    return value if value.dtype.kind == "uint" else Call("abs", (value,), value.dtype)


def _whole(value: Any) -> Any:
    """A float that stands for an integer, such as a power of integers, as that integer."""
    is_whole = isinstance(value, Provisional) and value.whole_if is not None and value.use().dtype.is_float
    return Value(converted(value, int64)) if is_whole else value


def integer(value: Any, what: str) -> Expr:
    """An int32 or int64, for use as an index or a size."""
    expr = numeric(value)
    if isinstance(value, Provisional) and (value.whole_if is not None or not expr.dtype.is_float):
        expr = converted(value, int64 if expr.dtype.is_float else int32)
    if expr.dtype.is_float:
        raise refuse(f"{what} must be an integer, not {expr.dtype}.", "Use `//`, or T.cast(x, T.int32).")
    known = known_int(expr)
    if known is not None and known <= int64.limits[1]:
        return const(known, as_expr(known).dtype, expr)
    return cast(expr, int32 if expr.dtype.bits < 32 or expr.dtype == int32 else int64)


def constant(value: Any, what: str, least: int | None = None) -> int:
    """An integer that must be known while tracing."""
    known = known_int(integer(value, what)) if isinstance(value, Value) or is_literal(value) else None
    if known is None and isinstance(value, Value):
        raise value.not_constant(f"{what[0].lower()}{what[1:]} must be a constant", "Use a Python int or T.const.")
    if known is None:
        raise refuse(f"{what} must be an integer, not {describe(value)}.", "Use a Python int or T.const.")
    if least is not None and known < least:
        raise refuse(f"{what} must be at least {least}, not {known}.", "Check the value that it is computed from.")
    return known


def converted(value: Any, dtype: DType) -> Expr:
    """A literal is rounded once, straight to `dtype`."""
    expr = scalar(value)
    if isinstance(value, Provisional) and dtype != expr.dtype:
        return value.in_type(dtype)
    if is_literal(value) and isinstance(expr, Const) and expr.dtype.is_float:
        if dtype.is_integer and not math.isfinite(expr.value):
            raise refuse(f"{expr.value} has no value in {dtype}.", "Use T.min_value or T.max_value.")
        low, high = dtype.limits if dtype.is_integer else (expr.value, expr.value)
        return const(min(max(expr.value, low), high), dtype)
    return cast(expr, dtype)


def truth(value: Any) -> Expr:
    expr = converted(value, int64) if _is_shifted(value) else scalar(value)
    if isinstance(expr, Const):
        return const(bool(expr.value), boolean, expr)
    return expr if expr.dtype == boolean else binary("!=", expr, const(0, expr.dtype))


def _is_shifted(value: Any) -> bool:
    return isinstance(value, Provisional) and value.use().dtype.is_integer


def _common_type(values: Sequence[Any]) -> DType:
    dtype = reduce(promote, (scalar(value).dtype for value in values))
    is_infinite = dtype == float16 and any(isinstance(v, int) and abs(v) > GREATEST_HALF for v in values)
    return float32 if is_infinite else dtype


def widened(value: Any) -> Any:
    """For an operation that must settle on one type now: a shifted narrow integer as an int32."""
    return Value(converted(value, int32)) if _is_shifted(value) else value


def _bounds(value: Any) -> Interval:
    builder, expr = active(), scalar(value)
    return (builder.ranges if builder else Ranges()).bounds(expr)


def _would_round(value: Any, dtype: DType) -> bool:
    """Whether `value` is an integer that the narrow float type may not hold."""
    if not dtype.is_narrow_float or not scalar(value).dtype.is_integer:
        return False
    low, high = _bounds(widened(value))
    return max(-low, high) > 2 / torch.finfo(torch_dtype(dtype)).eps


def _held(value: Any) -> Any:
    """`value` as it is now, for use later: a mutable variable would be read anew."""
    return value if is_literal(value) or isinstance(value, Provisional) else Value(scalar(value))


def _whole_if(values: Sequence[Any]) -> tuple[Value, ...] | None:
    conditions: dict[int, Value] = {}
    for value in values:
        if scalar(value).dtype.is_float:
            if not isinstance(value, Provisional) or value.whole_if is None:
                return None
            conditions |= {id(condition): condition for condition in value.whole_if}
    return tuple(conditions.values())


def _chain_length(values: Sequence[Any]) -> int:
    return 1 + max((value.depth for value in values if isinstance(value, Provisional)), default=0)


def _is_provisional(dtype: DType, values: Sequence[Any]) -> bool:
    """Whether a result of this type, computed from `values`, has it by default alone."""
    if _chain_length(values) > _LONGEST_REDONE:
        return False
    if dtype.is_float:
        return all(is_literal(v) or isinstance(v, Provisional) or not scalar(v).dtype.is_float for v in values)
    return dtype.is_integer and any(_is_shifted(v) and dtype.bits <= max(v.use().dtype.bits, 16) for v in values)


def computed(
    build: Callable[..., Expr],
    *values: Any,
    dtype: DType | None = None,
    keeps_integers: bool = False,
    wraps: bool = True,
    shifts: bool = False,
    conditions: tuple[Value, ...] = (),
) -> Value:
    """`build` of the values, each converted to `dtype`: by default their common type.

    `keeps_integers`: `build` takes integers too, and is exact on them where the `conditions` hold. `wraps`: a narrow
    integer's lost bits do not matter to the result's own. `shifts`: the result may lose bits.
    """
    dtype = dtype or _common_type(values)

    def in_type(working: DType) -> Expr:
        return build(*(converted(value, working) for value in values))

    if any(_would_round(value, dtype) for value in values):  # only the result is rounded, as in torch
        wide = in_type(float32)
        return Value(wide if wide.dtype == boolean else cast(wide, dtype))
    if not (shifts or _is_provisional(dtype, values)):
        return Value(in_type(dtype))
    values = tuple(map(_held, values))
    whole_if = _whole_if(values) if dtype.is_float and keeps_integers else None
    whole_if = None if whole_if is None else whole_if + conditions
    whole = uint64 if any(scalar(value).dtype == uint64 for value in values) else int64
    expr = in_type(dtype if wraps or dtype.is_float else int64)
    if expr.dtype == boolean:
        is_exact = whole_if is not None and dtype.is_float
        exact = all_of(truth(condition) for condition in whole_if or ())
        return Value(select(exact, in_type(whole), in_type(float64)) if is_exact else expr)

    def redo(wanted: DType) -> Expr:
        if not dtype.is_float:
            is_wider = wanted.bits > dtype.bits or not wanted.is_integer
            working = wanted if wraps and wanted.is_integer and wanted.bits == 32 else int64
            return cast(in_type(working) if is_wider else default.use(), wanted)
        if whole_if is not None and wanted.is_integer:
            exact = all_of(truth(condition) for condition in whole_if)
            return select(exact, cast(in_type(whole), wanted), cast(in_type(float64), wanted))
        # An index made of `i * 0.7` must agree with the weight that is made of it.
        is_precise = wanted == float64 or (wanted.is_integer and not result.is_rounded)
        return cast(in_type(float64) if is_precise else default.use(), wanted)

    default = Value(cast(expr, dtype))
    result = Provisional(default.use(), redo, whole_if, values)
    return result


def is_rounded(value: Any) -> bool:
    """Whether it comes from a literal that float32 does not hold."""
    if isinstance(value, Provisional):
        return value.is_rounded
    return isinstance(value, float) and ctypes.c_float(value).value != value


def choose(condition: Any, *arms: Any) -> Value:
    """The first of two arms where `condition` holds, and otherwise the second."""
    dtype = _common_type(arms)

    def in_type(wanted: DType) -> Expr:
        return select(truth(condition), *(converted(arm, wanted) for arm in arms))

    if not _is_provisional(dtype, arms):
        return Value(in_type(dtype))
    condition, arms = _held(condition), tuple(map(_held, arms))
    return Provisional(in_type(dtype), in_type, _whole_if(arms) if dtype.is_float else None, arms)


def operate(op: str, left: Any, right: Any) -> Value:
    if op in ("//", "%", *_BITWISE, *_SHIFTS):
        left, right = _whole(left), _whole(right)
    elif op in ("min", "max"):
        left, right = in_order(op, left, right)
    dtype = _bit_type(op, left, right) if op in _BITWISE + _SHIFTS else _common_type((left, right))
    if dtype == boolean and op not in (*COMPARISONS, *_BITWISE, "min", "max"):
        dtype = int32
    if op == "/" and not dtype.is_float:
        raise refuse("`/` between integers is ambiguous.", "Use `//` or T.ceildiv, or cast one side to a float.")
    if op in ("//", "%"):
        if dtype.is_float:
            raise refuse(f"`{op}` takes integers, not {dtype}.", "Use T.floor(a / b) or T.fmod.")
        if scalar(right) == const(0, scalar(right).dtype) and is_plain_constant(scalar(right)):
            raise refuse("This divides by zero.", "Check the value that the divisor is computed from.")
    if op == ">>" and _extends_sign(left, known_int(scalar(right)), dtype):
        left = Value(scalar(left))
    build, wraps = partial(_arithmetic, op), op in _WRAPPING
    is_mask = (
        op in (*_BITWISE, ">>")
        and dtype.is_integer
        and any(is_literal(v) and v > dtype.limits[1] for v in (left, right))
    )
    loses_bits = dtype.is_integer and dtype.bits < 32 and (op == "<<" or is_mask)  # an int8 & 0xFF is not negative
    if op == "<<" and dtype == int32 and (bits := scalar(left).dtype.bits) < 32:  # by a run-time count
        loses_bits = bits + _bounds(right)[1] > 32
    result = computed(build, left, right, dtype=dtype, keeps_integers=op != "/", wraps=wraps, shifts=loses_bits)
    if op == "<<" and isinstance(result, Provisional):
        result.shift = known_int(scalar(right)) or 0
    if op in ("<", "<=") and dtype.kind == "uint":  # in which a negative side would wrap
        if _may_be_negative(left):
            return (Value(scalar(left)) < 0) | result
        if _may_be_negative(right):
            return (Value(scalar(right)) >= 0) & result
    return result


def in_order(op: str, left: Any, right: Any) -> tuple[Any, Any]:
    """Operands of "min" or "max" whose common type keeps their order, which an unsigned one does not for a negative.

    The least of a signed and an unsigned integer always fits the signed type, and the greatest the unsigned one.
    """
    dtype = _common_type((left, right))
    sides = [scalar(value).dtype.kind == "int" and not (is_literal(value) and value >= 0) for value in (left, right)]
    if dtype.kind != "uint" or not any(sides):
        return left, right
    signed, unsigned = (left, right) if sides[0] else (right, left)
    own = BY_NAME[f"int{dtype.bits}"]
    if op == "max":
        return Value(binary("max", converted(signed, own), const(0, own))), unsigned
    capped = binary("min", converted(unsigned, dtype), const(own.limits[1], dtype))
    return signed, Value(cast(capped, own))


def _may_be_negative(value: Any) -> bool:
    return scalar(value).dtype.kind == "int" and _bounds(value)[0] < 0


def _arithmetic(op: str, left: Expr, right: Expr) -> Expr:
    """An index that is a constant only at this size is widened like any other, so it is not folded past 32 bits."""
    result = binary(op, left, right)
    if isinstance(result, Const) and result.is_folded and result.dtype == int32 and op in ("+", "-", "*", "<<"):
        x, y = known_int(left), known_int(right)
        if x is not None and y is not None and result.value != INTEGER_OPERATIONS[op](x, y):
            return Binary(op, left, right, int32)
    return result


def _power(base: Any, exponent: Any) -> Value:
    """A small whole exponent multiplies. Otherwise it is a float's power, as Python's is with a negative exponent."""
    dtype = _common_type((base, exponent))
    count = exponent if is_literal(exponent) and exponent in range(_LONGEST_REDONE) else None
    if not dtype.is_float and count is None and not is_literal(exponent):
        raise refuse("`**` with a run-time integer exponent may give a fraction.", "Use T.pow, T.exp2 or a shift.")

    def multiplied(factor: Expr) -> Expr:
        square, result = Value(cast(factor, float32) if factor.dtype.is_narrow_float else factor), None
        for bit in range(int(count or 0).bit_length()):
            result = result if not int(count or 0) >> bit & 1 else square if result is None else result * square
            square = square * square
        return const(1, factor.dtype) if result is None else cast(result.use(), factor.dtype)

    if count is not None:
        working = scalar(base).dtype if isinstance(exponent, int) and scalar(base).dtype.is_float else dtype
        return computed(multiplied, base, dtype=working, keeps_integers=True)
    real = dtype if dtype.is_float else float32
    return computed(lambda *operands: Call("pow", operands, operands[0].dtype), base, exponent, dtype=real)


def _extends_sign(left: Any, count: int | None, dtype: DType) -> bool:
    """`(x << 4) >> 4` is the usual way to read a signed field, and needs the bits above it to be lost."""
    if not isinstance(left, Provisional) or left.shift is None or count is None:
        return False
    return dtype.kind == "int" and left.use().dtype == dtype and left.shift <= count < dtype.bits


def _bit_type(op: str, left: Any, right: Any) -> DType:
    """A literal takes the other side's type, if it has no more bits than that."""
    dtypes = [scalar(left).dtype, scalar(right).dtype]
    if any(dtype.is_float for dtype in dtypes):
        raise refuse(f"`{op}` takes integers, not floats.", "Use T.cast or T.reinterpret.")
    for side, value in enumerate((left, right)):
        dtype = dtypes[1 - side]
        if is_literal(value) and dtype.is_integer and -(2 ** (dtype.bits - 1)) <= value < 2**dtype.bits:
            dtypes[side] = dtype
    dtype, count = promote(*dtypes), scalar(right)
    if op in _SHIFTS and is_plain_constant(count) and not 0 <= as_int(count) < max(32, dtype.bits):
        raise refuse(f"A shift of {dtype} by {as_int(count)} bits leaves none of them.", "Cast to a wider type first.")
    return dtype


def as_python(expr: Expr) -> Any:
    """An int32 constant as a Python int, and anything else as a value."""
    return as_int(expr) if is_plain_constant(expr) and expr.dtype == int32 else Value(expr)


def plainly(value: Value) -> Any:
    """`as_python`, for what is already a value."""
    return value if isinstance(value, Provisional) else as_python(value.use())
