"""Emits expressions and plain statements as C++, against `csrc/common/scalar.h`. Back ends add memory access."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tile_dsl.backends.interface import Site
from tile_dsl.backends.literals import as_float32, on_the_way_to_narrow, shortest_float32
from tile_dsl.ir.dtypes import DType, boolean, float32, float64, int32
from tile_dsl.ir.errors import Location
from tile_dsl.ir.explicit import ExternalCall, ImportSource
from tile_dsl.ir.expr import Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Template, Var, known_int
from tile_dsl.ir.stmt import Break, Continue, For, If, Let, Region, Stmt

_TYPES = {
    "bool": "bool",
    "int8": "tile::i8",
    "int16": "tile::i16",
    "int32": "int",
    "int64": "tile::i64",
    "uint8": "tile::u8",
    "uint16": "tile::u16",
    "uint32": "tile::u32",
    "uint64": "tile::u64",
    "float8_e4m3fn": "tile::float8_e4m3",
    "float8_e5m2": "tile::float8_e5m2",
    "float16": "tile::half",
    "bfloat16": "tile::bfloat16",
    "float32": "float",
    "float64": "double",
}

# Keywords, and names that the compilers or the C library's headers define.
_RESERVED_TEXT = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class compl concept const consteval constexpr constinit const_cast continue co_await co_return co_yield
    decltype default delete do double dynamic_cast else enum explicit export extern false float for friend goto if
    inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public
    register reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct
    switch template this thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
    volatile wchar_t while xor xor_eq main linux unix errno assert stdin stdout stderr offsetof std tile size_t int32_t
    int64_t NULL EOF NAN INFINITY BUFSIZ HUGE_VAL M_E M_PI M_LN2 M_LOG2E M_SQRT2 INT_MAX INT_MIN SIZE_MAX RAND_MAX
    threadIdx blockIdx blockDim gridDim warpSize"""
_RESERVED = frozenset(_RESERVED_TEXT.split())

_ATOM, _UNARY, _CONDITIONAL = 20, 15, 2
_PRECEDENCE = {"*": 13, "/": 13, "%": 13, "+": 12, "-": 12, "<<": 11, ">>": 11, "<": 9, "<=": 9, "==": 8, "!=": 8}
_PRECEDENCE |= {"&": 7, "^": 6, "|": 5, "&&": 4, "||": 3}
_OPERATORS = {"and": "&&", "or": "||", "quot": "/", "rem": "%"}
_PREFIXES = {"neg": "-", "not": "!", "invert": "~"}

Emitted = tuple[str, int]  # text, and the precedence of its outermost operator


def type_name(dtype: DType) -> str:
    return _TYPES[dtype]


def string_literal(text: str) -> str:
    escaped = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in text.encode())
    return '"' + "".join(escaped) + '"'


def instantiated(name: str, template: Template) -> str:
    words = (
        type_name(x) if isinstance(x, DType) else str(x).lower() if isinstance(x, bool) else str(x) for x in template
    )
    return f"{name}<{', '.join(words)}>" if template else name


def identifier(name: str) -> str:
    """`name`, changed as little as C++ needs."""
    name = re.sub(r"_+", "_", re.sub(r"[^A-Za-z0-9_]", "_", name)).strip("_") or "value"
    if name[0].isdigit() or name.startswith(("TILE_", "FP_", "CUDA")):
        name = "v_" + name
    return name + "_" if name in _RESERVED else name


class CppWriter:
    """Subclasses define `load`, and extend `statement` and `emit` with what else their programs hold."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.sites: dict[Site, int] = {}
        self.imported: dict[str, Location | None] = {}
        self._depth = 0
        self._names: dict[Var | Buffer, str] = {}
        self._scopes: list[dict[str, int]] = [{}]  # each name, with the last number that a namesake of it has there

    def text(self) -> str:
        return "\n".join(self.lines) + "\n"

    def line(self, text: str = "") -> None:
        self.lines.append("  " * self._depth + text if text else "")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Names that are declared inside are free again afterwards."""
        self._scopes.append({})
        yield
        self._scopes.pop()

    @contextmanager
    def braces(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        with self.scope():
            yield
        self._depth -= 1
        self.line("}")

    def fresh_name(self, hint: str) -> str:
        """A name that no enclosing scope uses."""
        base = name = identifier(hint)
        count = max(scope.get(base, 1) for scope in self._scopes)
        while any(name in scope for scope in self._scopes):
            count += 1
            name = f"{base.rstrip('_')}_{count}"
        self._scopes[-1] |= {name: 1, base: count}
        return name

    def declare(self, thing: Var | Buffer) -> str:
        """Names `thing` in the current scope. It may be declared again in a later one."""
        self._names[thing] = self.fresh_name(thing.name)
        return self._names[thing]

    def name(self, thing: Var | Buffer) -> str:
        return self._names[thing]

    def site(self, location: Location | None, buffer: str = "") -> int:
        return self.sites.setdefault(Site(location, buffer), len(self.sites))

    def block(self, block: Iterable[Stmt]) -> None:
        for stmt in block:
            self.statement(stmt)

    def statement(self, stmt: Stmt) -> None:
        match stmt:
            case Let():
                value = self.expr(stmt.value)
                self.line(f"const {type_name(stmt.var.dtype)} {self.declare(stmt.var)} = {value};")
            case If():
                with self.braces(f"if ({self.expr(stmt.condition)})"):
                    self.block(stmt.body)
                if stmt.orelse:
                    self.lines.pop()
                    with self.braces("} else"):
                        self.block(stmt.orelse)
            case For():
                self.loop(stmt)
            case ImportSource():
                self.imported.setdefault(stmt.text, stmt.location)
            case ExternalCall():
                self.imported.setdefault("", stmt.location)
                arguments = (
                    self.pointer(item) if isinstance(item, Region) else self.expr(item) for item in stmt.arguments
                )
                result = (
                    f"{self.load(Load(stmt.result, ()))} = {type_name(stmt.result.dtype)}" if stmt.result else "(void)"
                )
                self.line(f"{result}({stmt.function}({', '.join(arguments)}));")
            case Break():
                self.line("break;")
            case Continue():
                self.line("continue;")
            case _:
                raise NotImplementedError(f"{type(self).__name__} cannot emit {type(stmt).__name__}")

    def pointer(self, element: Region) -> str:
        raise NotImplementedError

    def imports(self) -> str:
        """The imported source. Errors in it show the user's file and line."""
        if not self.imported:
            return ""
        places = {
            text: f"#line 1 {string_literal(f'source imported at {place}')}" for text, place in self.imported.items()
        }
        texts = (f"{place}\n{text}\n" for text, place in places.items() if text)
        return f'#include "common/imported.h"\n{"".join(texts)}'

    def loop(self, stmt: For) -> None:
        start, stop = self.expr(stmt.start), self.operand(stmt.stop, _PRECEDENCE["<"] + 1)
        self._scopes.append({})
        var = self.declare(stmt.var)
        test = f"{var} {'<' if stmt.step > 0 else '>'} {stop}"
        step = f"++{var}" if stmt.step == 1 else f"{var} += {stmt.step}"
        end, (least, greatest) = known_int(stmt.stop), stmt.var.dtype.limits
        if abs(stmt.step) > 1 and (end is None or not least <= end + stmt.step <= greatest):
            # The last step could overflow, and the loop would then never end.
            ends = [f"tile::u{max(stmt.var.dtype.bits, 32)}({value})" for value in (stop, var)]
            left = " - ".join(ends if stmt.step > 0 else ends[::-1])
            step = f"{var} = {left} > {abs(stmt.step)} ? {var} + {stmt.step} : {stop}"
        with self.braces(f"for ({type_name(stmt.var.dtype)} {var} = {start}; {test}; {step})"):
            self.block(stmt.body)
        self._scopes.pop()

    def load(self, load: Load) -> str:
        """A postfix expression, or one in parentheses."""
        raise NotImplementedError

    def expr(self, expr: Expr) -> str:
        return self.emit(expr)[0]

    def operand(self, expr: Expr, precedence: int = _UNARY) -> str:
        """`expr`, in parentheses if it binds less tightly than `precedence`."""
        text, own = self.emit(expr)
        return text if own >= precedence else f"({text})"

    def emit(self, expr: Expr) -> Emitted:
        """The C++ type of the text is always that of `expr`."""
        match expr:
            case Const():
                return _constant(expr)
            case Var():
                return self.name(expr), _ATOM
            case Load():
                return self.load(expr), _ATOM
            case Cast() if expr.value.dtype.is_float and expr.dtype.is_integer:
                value = self.expr(_widen(expr.value) if expr.value.dtype.is_narrow_float else expr.value)
                return f"tile::truncated<{type_name(expr.dtype)}>({value})", _ATOM
            case Cast():
                through_float = expr.value.dtype.is_narrow_float or expr.dtype.is_narrow_float
                direct = not through_float or float32 in (expr.value.dtype, expr.dtype)
                value = self.expr(expr.value)
                return f"{type_name(expr.dtype)}({value if direct else f'float({value})'})", _ATOM
            case Select():
                parts = [self.operand(part, _CONDITIONAL + 1) for part in expr.operands]
                return "{} ? {} : {}".format(*parts), _CONDITIONAL
            case Call(function="reinterpret"):
                return f"tile::reinterpret<{type_name(expr.dtype)}>({self.expr(expr.arguments[0])})", _ATOM
            case Binary() | Call() if expr.operands[0].dtype.is_narrow_float:
                wide = expr.with_operands(tuple(_widen(operand) for operand in expr.operands))
                if expr.dtype == boolean:
                    return self.emit(wide)
                wide = Call(wide.function, wide.arguments, float32) if isinstance(wide, Call) else wide
                return f"{type_name(expr.dtype)}({self.expr(wide)})", _ATOM
            case Binary():
                return _narrowed(self._binary(expr), expr)
            case Call():
                return _narrowed(self._call(expr), expr)
        raise NotImplementedError(f"{type(self).__name__} cannot emit {type(expr).__name__}")

    def _binary(self, expr: Binary) -> Emitted:
        op, left, right = expr.op, expr.left, expr.right
        divisor = known_int(right) or 0
        if op in ("//", "%", "quot", "rem") and divisor > 0 and divisor & (divisor - 1) == 0:
            is_quotient = op in ("//", "quot")
            op, right = (
                (">>", Const(divisor.bit_length() - 1, int32)) if is_quotient else ("&", Const(divisor - 1, left.dtype))
            )
        elif op in ("//", "%", "min", "max"):
            function = {"//": "floor_divide", "%": "floor_modulo"}.get(op, op)
            return f"tile::{function}({self.expr(left)}, {self.expr(right)})", _ATOM
        op = _OPERATORS.get(op, op)
        precedence = _PRECEDENCE[op]
        if op in ("<<", ">>", "&", "^", "|"):  # few readers know how these bind
            return f"{self.operand(left)} {op} {self.operand(right)}", _PRECEDENCE["|"]
        if op == "*" and expr.dtype == "uint16":  # C++ would multiply these as signed, which can overflow
            return f"tile::u32({self.expr(left)}) * {self.operand(right)}", precedence
        return f"{self.operand(left, precedence)} {op} {self.operand(right, precedence + 1)}", precedence

    def _call(self, call: Call) -> Emitted:
        function, first = call.function, call.arguments[0]
        if function in _PREFIXES:
            prefix = "!" if first.dtype == boolean and function == "invert" else _PREFIXES[function]
            return prefix + self.operand(first, _ATOM), _UNARY
        if not first.dtype.is_float:
            if function == "abs":
                return f"tile::absolute({self.expr(first)})", _ATOM
            if function in ("max_nan", "min_nan"):
                return f"tile::{function[:3]}({self.expr(first)}, {self.expr(call.arguments[1])})", _ATOM
            if function in ("popcount", "clz"):
                bits = first.dtype.bits
                count = f"tile::{function}(tile::u{max(bits, 32)}(tile::u{bits}({self.expr(first)})))"
                padding = f" - {32 - bits}" if function == "clz" and bits < 32 else ""
                return f"{type_name(call.dtype)}({count}{padding})", _ATOM
        name = instantiated(f"tile::{call.function}", call.template)
        return f"{name}({', '.join(map(self.expr, call.arguments))})", _ATOM


def _widen(expr: Expr) -> Expr:
    return Cast(expr, float32)


def _narrowed(emitted: Emitted, expr: Binary | Call) -> Emitted:
    """Undoes C++'s promotion of small integers to `int`."""
    is_logical = expr.op in ("<", "<=", "==", "!=", "and", "or") if isinstance(expr, Binary) else expr.function == "not"
    return (f"{type_name(expr.dtype)}({emitted[0]})", _ATOM) if expr.dtype.bits < 32 and not is_logical else emitted


def _constant(constant: Const) -> Emitted:
    value, dtype = constant.value, constant.dtype
    if dtype == boolean:
        return "true" if value else "false", _ATOM
    suffix = {"uint32": "u", "int64": "ll", "uint64": "ull"}.get(dtype, "")
    if dtype.is_float:
        text = _float_literal(on_the_way_to_narrow(value) if dtype.is_narrow_float else value, dtype == float64)
    elif value == dtype.limits[0] and dtype.kind == "int" and dtype.bits >= 32:
        text = f"({value + 1}{suffix} - 1)"
    else:
        text = f"{value}{suffix}"
    if dtype.bits < 32:
        return f"{type_name(dtype)}({text})", _ATOM
    return text, _UNARY if text.startswith("-") else _ATOM


def _float_literal(value: float, is_double: bool) -> str:
    value = value if is_double else as_float32(value)
    if not math.isfinite(value):
        name = "not_a_number" if math.isnan(value) else "infinity"
        return f"{'-' if value < 0 else ''}tile::{name}<{'double' if is_double else 'float'}>()"
    return repr(value) if is_double else f"{shortest_float32(value)}f"
