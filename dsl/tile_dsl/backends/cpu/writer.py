"""Emits serial kernels as C++, against the headers in `csrc/cpu`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

from tile_dsl.analysis.effects import effects
from tile_dsl.backends.cpp import CppWriter, Emitted, identifier, instantiated, string_literal, type_name
from tile_dsl.backends.cpu.nodes import (
    AddTotals,
    AllocatePerThread,
    Coroutines,
    Gather,
    LoadedGemm,
    NamedBarrierAs,
    Opaque,
    OperandCopy,
    Pause,
    Prefetch,
    UncheckedLoad,
    UncheckedStore,
    VectorLet,
    VectorStore,
    Yield,
)
from tile_dsl.backends.interface import Argument, KernelPlan, PointerArgument, ScalarArgument
from tile_dsl.ir.dtypes import float32, int32, int64
from tile_dsl.ir.errors import Location
from tile_dsl.ir.explicit import AllocateBarriers, Arrive, Await
from tile_dsl.ir.expr import (
    Binary,
    Buffer,
    Call,
    Cast,
    Expr,
    Load,
    Var,
    as_expr,
    binary,
    cast,
    known_int,
    negate,
    total,
)
from tile_dsl.ir.linear import INDEX_DTYPES
from tile_dsl.ir.stmt import (
    Allocate,
    Assert,
    Atomic,
    Copy,
    Fill,
    Gemm,
    Launch,
    Print,
    Program,
    Region,
    Stmt,
    Store,
    While,
)
from tile_dsl.ir.visit import contains, walk

_STACK_BYTES = 256  # a larger buffer lives in the worker's `Tiles`
_WIDEST_VECTOR_BYTES = 64
_MAY_BE_MACRO = re.compile(r"[A-Z]+_\w+|[A-Z]{4,}")


class HostWriter(CppWriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program
        self._kernel_count = 0
        self._headers = {"blocks", "elements"}
        self._clashes: set[str] = set()
        self._members: dict[Buffer, tuple[str, str]] = {}  # name and declaration
        self._per_thread: dict[Buffer, Var] = {}
        self._operands: dict[Buffer, str] = {}  # the latest `OperandCopy` to each tile
        self._packing_bytes = 0
        self._meetings: dict[range | int, int] | None = None  # within coroutines: the numbers of their named barriers
        self._launch: Launch

    def source(self) -> str:
        includes = [f'#include "cpu/{header}.h"' for header in sorted(self._headers)]
        return "\n".join(
            [
                *includes,
                *filter(None, [self.imports()]),
                *(f"#undef {name}" for name in sorted(self._clashes)),
                self.text(),
            ]
        )

    def kernel(self, launch: Launch) -> KernelPlan:
        """Writes one block's function, the structure that holds its tiles, and the entry point."""
        self._kernel_count += 1
        suffix = f"_{self._kernel_count}" if len(self._program.launches) > 1 else ""
        symbol = f"{identifier(self._program.name).rstrip('_')}_kernel{suffix}"
        self._launch, self._members, self._packing_bytes = launch, {}, 0
        self.lines += ["", f"namespace {symbol} {{", ""]
        top = len(self.lines)
        with self.braces("static void run(tile::Worker& worker, Tiles& __restrict tiles)"):
            for name in ("worker", "tiles"):
                self.fresh_name(name)
            arguments = self._arguments()
            for axis, block in enumerate(launch.blocks):
                self.line(f"const {type_name(block.dtype)} {self.declare(block)} = worker.block[{axis}];")
            self.block(launch.body)
        members = [declaration for _, declaration in self._members.values()]
        if self._packing_bytes:
            members.append(f"tile::u8 packing[{self._packing_bytes}]")
        self.lines[top:top] = ["struct Tiles {", *(f"  alignas(64) {member};" for member in members), "};", ""]
        self.lines += ["", f"}}  // namespace {symbol}", ""]
        waits, repeats = (_boolean(contains(launch.body, kind)) for kind in (Pause, While))
        with self.braces(f"TILE_ENTRY int {symbol}_launch(tile::HostLaunch* launch)"):
            self.line(f"return tile::run_blocks<{symbol}::Tiles, {symbol}::run>(*launch, {waits}, {repeats});")
        x, y, z, *_ = (*launch.grid, as_expr(1), as_expr(1))
        return KernelPlan(symbol, (x, y, z), launch.threads, 0, arguments)

    def _arguments(self) -> tuple[Argument, ...]:
        program, changed = self._program, effects(self._launch.body).changed
        arguments: list[Argument] = []
        for index, tensor in enumerate(program.tensors):
            pointer = f"{'const ' if tensor not in changed else ''}{type_name(tensor.dtype)}*"
            self.line(f"const auto {self.declare(tensor)} = worker.argument<{pointer}>({len(arguments)});")
            arguments.append(PointerArgument(index))
        for var in (*(parameter for parameter in program.parameters if isinstance(parameter, Var)), *program.symbols):
            passed = float32 if var.dtype.is_narrow_float else var.dtype
            value = f"worker.argument<{type_name(passed)}>({len(arguments)})"
            value = value if passed == var.dtype else f"{type_name(var.dtype)}({value})"
            self.line(f"const auto {self.declare(var)} = {value};")
            arguments.append(ScalarArgument(var))
        return tuple(arguments)

    def fresh_name(self, hint: str) -> str:
        name = super().fresh_name(hint)
        if _MAY_BE_MACRO.fullmatch(name):
            self._clashes.add(name)
        return name

    def statement(self, stmt: Stmt) -> None:
        match stmt:
            case Coroutines():
                self._coroutines(stmt)
            case AllocateBarriers():
                pass
            case Arrive():
                self.line(f"coroutines.arrive({self._checked_element(stmt.barriers, (stmt.index,), stmt.location)});")
            case Await():
                barrier = self._checked_element(stmt.barriers, (stmt.index,), stmt.location)
                self.line(f"coroutines.await({barrier}, {self.expr(stmt.parity)}, {self.site(stmt.location)});")
            case NamedBarrierAs():
                self._meet(stmt.number, stmt.count, stmt.threads, stmt.waits, stmt.location)
            case Gather():
                self._meet(stmt.members, len(stmt.members), stmt.threads, True, stmt.location)
            case Opaque():
                self.line('asm volatile("");')
            case Yield():
                self.line("coroutines.pause();")
            case Allocate():
                self._allocate(stmt)
            case VectorLet():
                value = self.expr(stmt.value)
                self.line(f"const auto {self.declare(stmt.var)} = {value};")
            case VectorStore():
                element, value = self._element(stmt.buffer, stmt.indices), self.expr(stmt.value.operands[0])
                self.line(f"tile::lanes::store({element}, {value});")
            case AddTotals():
                self.line(
                    f"tile::lanes::add_totals({self.name(stmt.sums)}, {self.name(stmt.c)}, {self.expr(stmt.clear)});"
                )
            case Prefetch():
                self.line(f"__builtin_prefetch(&{self._element(stmt.tensor, stmt.indices)});")
            case UncheckedStore():
                self.line(f"{self._element(stmt.buffer, stmt.indices)} = {self.expr(stmt.value)};")
            case Store() if stmt.buffer.scope == "global":
                self.line(f"tile::store({self._address(stmt.buffer, stmt.indices)}, {self.expr(stmt.value)});")
            case Store():
                element = self._checked_element(stmt.buffer, stmt.indices, stmt.location)
                self.line(f"{element} = {self.expr(stmt.value)};")
            case Atomic():
                self._atomic(stmt)
            case OperandCopy():
                name = self._operands[stmt.destination.buffer] = self.fresh_name("operand")
                self._call_statement(
                    f"const auto {name} = tile::load_operand<{_boolean(stmt.in_place)}>",
                    self._window(stmt.source, stmt.location),
                    self._subscript(stmt.destination.buffer, ()),
                )
            case Copy():
                windows = [self._window(region, stmt.location) for region in (stmt.source, stmt.destination)]
                self._call_statement(instantiated("tile::copy", stmt.destination.shape or (1,)), *windows)
            case Fill():
                window = self._window(stmt.destination, stmt.location)
                self._call_statement(
                    "tile::fill", window, _braced(stmt.destination.shape or (1,)), self.expr(stmt.value)
                )
            case Gemm():
                self._gemm(stmt)
            case Print():
                self._print(stmt)
            case Assert():
                with self.braces(f"if ({self.expr(negate(stmt.condition))})"):
                    self.line(f"worker.failed_assertion({self.site(stmt.location)}, {string_literal(stmt.message)});")
            case While():
                with self.braces(f"while ({self.expr(stmt.condition)})"):
                    self.line(f"{'worker' if self._meetings is None else 'coroutines'}.repeat();")
                    self.block(stmt.body)
            case Pause():
                self.line("worker.pause();")
            case _:
                super().statement(stmt)

    def _coroutines(self, coroutines: Coroutines) -> None:
        self._headers.add("coroutines")
        statements = list(walk(coroutines.body))
        keys = [
            s.members if isinstance(s, Gather) else s.number
            for s in statements
            if isinstance(s, Gather | NamedBarrierAs)
        ]
        self._meetings = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        self.line(f"tile::Phases {self.fresh_name('meetings')}[{len(self._meetings) + 1}] = {{}};")
        for stmt in statements:
            if isinstance(stmt, AllocateBarriers):
                phases = _braced(_braced([count, count, 0]) for count in stmt.counts)
                self.line(f"tile::Phases {self.declare(stmt.buffer)}[] = {phases};")
        own = sum(
            s.buffer.size * s.buffer.dtype.bytes
            for s in statements
            if isinstance(s, Allocate) and s.buffer.scope == "local"
        )
        self.line(f"tile::Coroutines {self.fresh_name('coroutines')}(worker, {_braced(coroutines.edges)}, {own});")
        with self.braces(
            f"coroutines.run([&](int {self.declare(coroutines.first)}, int {self.declare(coroutines.end)})"
        ):
            self.block(coroutines.body)
        self.lines[-1] += ");"
        self._meetings = None

    def _meet(self, key: range | int, count: int, threads: Expr, waits: bool, location: Location | None) -> None:
        assert self._meetings is not None
        arguments = f"{count}, {self.expr(threads)}, {_boolean(waits)}, {self.site(location)}"
        self.line(f"coroutines.meet(meetings[{self._meetings[key]}], {arguments});")

    def pointer(self, element: Region) -> str:
        if element.buffer.scope == "global":
            return f"const_cast<{type_name(element.buffer.dtype)}*>(&{self._element(element.buffer, element.starts)})"
        return "&" + self._checked_element(element.buffer, element.starts, None)

    def load(self, load: Load) -> str:
        if isinstance(load, UncheckedLoad):
            return self._element(load.buffer, load.indices)
        if load.buffer.scope == "global":
            return f"tile::load({self._address(load.buffer, load.indices)})"
        return self._checked_element(load.buffer, load.indices, load.location)

    def emit(self, expr: Expr) -> Emitted:
        if isinstance(expr, Call) and expr.function.startswith("lanes::"):
            self._headers.add("folds" if expr.function == "lanes::fold" else "lanes")
            return self._call(expr)
        # Leaves out a widening that C++ does by itself, since every offset has some.
        if isinstance(expr, Binary) and expr.op in ("+", "-", "*", "<", "<=") and expr.left.dtype == int64:
            if _is_widened(expr.right):
                expr = Binary(expr.op, expr.left, expr.right.operands[0], expr.dtype)
            elif _is_widened(expr.left):
                expr = Binary(expr.op, expr.left.operands[0], expr.right, expr.dtype)
        return super().emit(expr)

    def _allocate(self, stmt: Allocate) -> None:
        buffer, shape = stmt.buffer, stmt.buffer.static_shape
        if isinstance(stmt, AllocatePerThread):
            self._per_thread[buffer] = self._launch.thread
            shape = (self._launch.threads, *shape)
        kind, name, sizes = type_name(buffer.dtype), self.declare(buffer), "".join(f"[{size}]" for size in shape)
        is_private = buffer.scope == "local" and not isinstance(
            stmt, AllocatePerThread
        )  # each coroutine has its own stack
        if is_private if self._meetings is not None else math.prod(shape) * buffer.dtype.bytes <= _STACK_BYTES:
            self.line(f"{kind} {name}{sizes} = {{}};")
            return
        if buffer not in self._members:
            taken = {"packing", "Tiles", *(member for member, _ in self._members.values())}
            member = name
            while member in taken:
                member += f"_{len(taken)}"
            self._members[buffer] = member, f"{kind} {member}{sizes}"
        self.line(f"auto& {name} = tiles.{self._members[buffer][0]};")

    def _element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> str:
        if buffer.scope != "global":
            return self._subscript(buffer, map(self.expr, indices))
        offset = total(cast(index, int64) * stride for index, stride in zip(indices, buffer.strides, strict=True))
        return f"{self.name(buffer)}[{self._index(offset)}]"

    def _subscript(self, buffer: Buffer, indices: Iterable[str]) -> str:
        thread = [self.name(self._per_thread[buffer])] if buffer in self._per_thread else []
        return self.name(buffer) + "".join(f"[{index}]" for index in (*thread, *indices))

    def _checked_element(self, buffer: Buffer, indices: tuple[Expr, ...], location: Location | None) -> str:
        checked = (self._checked(buffer, axis, index, as_expr(1), location) for axis, index in enumerate(indices))
        return self._subscript(buffer, checked)

    def _checked(self, buffer: Buffer, axis: int, start: Expr, extent: Expr, location: Location | None) -> str:
        """`start`, behind a check that `extent` elements from there are in the tile."""
        size, first, count = buffer.static_shape[axis], known_int(start), known_int(extent)
        if first is not None and count is not None and 0 <= first <= size - count:
            return str(first)
        place = f"{axis}, {string_literal(buffer.name)}, {self.site(location, buffer.name)}"
        return f"worker.checked({self._index(start)}, {self._index(extent)}, {size}, {place})"

    def _address(self, tensor: Buffer, indices: tuple[Expr, ...]) -> str:
        """The address of an element of a global tensor, or null if there is no such element."""
        if not indices:
            return self.name(tensor)
        axes = (_braced(map(self._index, axis)) for axis in zip(indices, tensor.shape, tensor.strides, strict=True))
        return f"tile::address({self.name(tensor)}, {_braced(axes)})"

    def _index(self, index: Expr) -> str:
        """Text that converts to a 64-bit integer with no narrowing."""
        if _is_widened(index):
            return self.expr(index.operands[0])
        return self.expr(index if index.dtype in INDEX_DTYPES else cast(index, int64))

    def _atomic(self, stmt: Atomic) -> None:
        if stmt.buffer.scope == "global":
            function, address = "atomic_update", self._address(stmt.buffer, stmt.indices)
        else:
            function, address = "update", "&" + self._checked_element(stmt.buffer, stmt.indices, stmt.location)
        call = f"tile::{function}<tile::Update::{stmt.op}>({address}, {self.expr(stmt.value)});"
        if stmt.expected is not None:
            call = f"tile::atomic_swap({address}, {self.expr(stmt.expected)}, {self.expr(stmt.value)});"
        self.line(call if stmt.previous is None else f"const auto {self.declare(stmt.previous)} = {call}")

    def _window(self, region: Region, location: Location | None) -> str:
        buffer = region.buffer
        is_global, rank = buffer.scope == "global", len(buffer.shape)
        strides = buffer.strides if is_global else [math.prod(buffer.static_shape[axis + 1 :]) for axis in range(rank)]
        axes = []
        for axis, (start, limit) in enumerate(zip(region.starts, region.limits or (None,) * rank, strict=True)):
            end, extent = buffer.shape[axis], as_expr(region.extents[axis])
            if limit is not None:
                end = binary("min", cast(end, int64), cast(limit, int64))
                extent = binary("min", extent, cast(limit, int64) - cast(start, int64))
            first = self._index(start) if is_global else self._checked(buffer, axis, start, extent, location)
            axes.append(_braced([first, self._index(end), self._index(as_expr(strides[axis]))]))
        origin = self.name(buffer) if is_global else "&" + self._subscript(buffer, ["0"] * rank)
        spanned = [axes[axis] for axis in region.axes] or ["{0, 1, 1}"]
        fixed = "".join(f".at({text})" for axis, text in enumerate(axes) if axis not in region.axes)
        return f"tile::window({origin}, {_braced(spanned)}){fixed}"

    def _gemm(self, stmt: Gemm) -> None:
        self._headers.add("gemm")
        (m, n, k), kind = stmt.sizes, stmt.accum_dtype
        lanes = _WIDEST_VECTOR_BYTES // kind.bytes
        wide_n, wide_k = (-(-size // lanes) * lanes for size in (n, k))
        self._packing_bytes = max(self._packing_bytes, kind.bytes * ((wide_k + m) * wide_n + (lanes + m) * wide_k))
        function = instantiated("tile::gemm", (kind, m, n, k, stmt.transpose_a, stmt.transpose_b))
        loaded = stmt.loaded if isinstance(stmt, LoadedGemm) else (False, False)
        matrices = [
            self._operands[region.buffer] if is_loaded else self._matrix(region, stmt.location)
            for region, is_loaded in zip((stmt.a, stmt.b, stmt.c), (*loaded, False), strict=True)
        ]
        self._call_statement(function, *matrices, self.expr(stmt.clear), "tiles.packing")

    def _matrix(self, region: Region, location: Location | None) -> str:
        axes = enumerate(zip(region.starts, region.extents, strict=True))
        corner = (
            self._checked(region.buffer, axis, start, as_expr(extent), location) for axis, (start, extent) in axes
        )
        return f"tile::matrix<{region.buffer.static_shape[-1]}>(&{self._subscript(region.buffer, corner)})"

    def _print(self, stmt: Print) -> None:
        pattern, values = "", []
        for part in stmt.parts:
            if isinstance(part, str):
                pattern += part.replace("%", "%%")
                continue
            conversion, kind = {"float": ("%g", "double"), "uint": ("%llu", "tile::u64")}.get(
                part.dtype.kind, ("%lld", "tile::i64")
            )
            pattern += conversion
            values.append(f"{kind}({self.expr(part)})")
        self._call_statement("worker.print", string_literal(pattern + "\n"), *values)

    def _call_statement(self, function: str, *arguments: str) -> None:
        if len(text := f"{function}({', '.join(arguments)});") <= 110:
            self.line(text)
            return
        self.line(f"{function}(")
        for position, argument in enumerate(arguments, 1):
            self.line(f"    {argument}{');' if position == len(arguments) else ','}")


def _is_widened(expr: Expr) -> bool:
    return isinstance(expr, Cast) and expr.dtype == int64 and expr.value.dtype == int32


def _braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _boolean(value: bool) -> str:
    return "true" if value else "false"
