"""Emits a lowered launch as CUDA C++."""

from __future__ import annotations

from tile_dsl.backends.cpp import CppWriter, Emitted, instantiated, string_literal, type_name
from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.nodes import Address, Intrinsic, SiteNumber
from tile_dsl.backends.cuda.schedule.occupancy import Occupancy
from tile_dsl.backends.interface import Argument, PointerArgument, ScalarArgument
from tile_dsl.ir.dtypes import float32, float64, int64, uint64
from tile_dsl.ir.expr import FUNCTIONS, Binary, Call, Expr, Load, Var, as_expr, cast, known_int
from tile_dsl.ir.stmt import Allocate, Assert, Block, For, Let, Print, Stmt, Store, While
from tile_dsl.ir.visit import loads_of, used_variables, walk

_ATOM = 20
_LONGEST_UNROLLED = 1024


class CudaWriter(CppWriter):
    def kernel(self, context: Context, symbol: str, body: Block, occupancy: Occupancy) -> tuple[Argument, ...]:
        """Writes one kernel, and returns the arguments that it takes."""
        self.context, program = context, context.program
        used = used_variables(body)
        pointed = {load.buffer for stmt in walk(body) for load in loads_of(stmt)}
        arguments: list[Argument] = []
        parameters: list[str] = []
        narrow: list[Stmt] = []
        self.line()
        with self.scope():
            for tensor_map, var in context.tensor_maps.items():
                arguments.append(tensor_map)
                parameters.append(f"TILE_TENSOR_MAP {self.declare(var)}")
            # Not __restrict__: that would let loads move above the wait for the previous kernel.
            for position, tensor in enumerate(program.tensors):
                if tensor in pointed:
                    arguments.append(PointerArgument(position))
                    parameters.append(f"{type_name(tensor.dtype)}* {self.declare(tensor)}")
            for scalar in (*program.parameters, *program.symbols):
                if isinstance(scalar, Var) and scalar in used and ScalarArgument(scalar) not in arguments:
                    arguments.append(ScalarArgument(scalar))
                    if scalar.dtype.is_narrow_float:
                        passed = Var(f"{scalar.name}_wide", float32)
                        narrow.append(Let(scalar, cast(passed, scalar.dtype)))
                        scalar = passed
                    parameters.append(f"{type_name(scalar.dtype)} {self.declare(scalar)}")
            with self.braces(f"TILE_KERNEL({occupancy.threads}, {occupancy.blocks}) {symbol}({', '.join(parameters)})"):
                for buffer, offset in context.offsets.items():
                    if buffer in pointed:
                        element, name = type_name(buffer.dtype), self.declare(buffer)
                        self.line(
                            f"{element}* const {name} = reinterpret_cast<{element}*>(tile::shared_memory() + {offset});"
                        )
                self.block((*narrow, *body))
        return tuple(arguments)

    def statement(self, stmt: Stmt) -> None:
        match stmt:
            case Allocate() if stmt.buffer.shape:
                self.line(
                    f"alignas(16) {type_name(stmt.buffer.dtype)} {self.declare(stmt.buffer)}[{stmt.buffer.size}];"
                )
            case Allocate():
                self.line(f"{type_name(stmt.buffer.dtype)} {self.declare(stmt.buffer)};")
            case Store():
                self.line(f"{self.load(Load(stmt.buffer, stmt.indices))} = {self.expr(stmt.value)};")
            case Intrinsic():
                name = instantiated(stmt.function, stmt.template) + (f"::{stmt.member}" if stmt.member else "")
                self.line(f"tile::{name}({', '.join(map(self.expr, stmt.arguments))});")
            case For():
                count = known_int(stmt.stop - stmt.start)
                if stmt.unroll and count is not None and count // stmt.step <= _LONGEST_UNROLLED:
                    self.line("#pragma unroll")
                elif stmt.stages:
                    self.line("#pragma unroll 1")
                self.loop(stmt)
            case While():
                # To unroll a loop that waits for one value, NVRTC counts its iterations as if it could not miss that
                # value.
                if not (isinstance(stmt.condition, Binary) and stmt.condition.op in ("<", "<=")):
                    self.line("#pragma unroll 1")
                with self.braces(f"while ({self.expr(stmt.condition)})"):
                    self.line(f"tile::repeat({self.site(stmt.location)});")
                    self.block(stmt.body)
            case Print():
                self._print(stmt)
            case Assert():
                file, line = (stmt.location.file, stmt.location.line) if stmt.location else ("", 0)
                texts = f"{string_literal(stmt.message)}, {string_literal(file)}"
                self.line(f"tile::require({self.expr(stmt.condition)}, {texts}, {line}, {self.site(stmt.location)});")
            case _:
                super().statement(stmt)

    def _print(self, stmt: Print) -> None:
        x, y, z = (*self.context.launch.blocks, as_expr(0), as_expr(0))[:3]
        parts: list[str | Expr] = ["block (", x, ", ", y, ", ", z, "): ", *stmt.parts, "\n"]
        text, values = "", []
        for part in parts:
            if isinstance(part, str):
                text += part.replace("%", "%%")
            else:
                dtype = float64 if part.dtype.is_float else uint64 if part.dtype == uint64 else int64
                text += {float64: "%g", uint64: "%llu", int64: "%lld"}[dtype]
                values.append(self.expr(cast(part, dtype)))
        self.line(f"tile::print({', '.join([string_literal(text), *values])});")

    def load(self, load: Load) -> str:
        return (
            f"{self.name(load.buffer)}[{self.expr(load.indices[0])}]" if load.buffer.shape else self.name(load.buffer)
        )

    def emit(self, expr: Expr) -> Emitted:
        match expr:
            case SiteNumber():
                return str(self.site(expr.location, expr.buffer)), _ATOM
            case Address() if not expr.buffer.shape and expr.buffer.scope == "local":
                return f"&{self.name(expr.buffer)}", _ATOM
            case Address() if not expr.indices or known_int(expr.indices[0]) == 0:
                return self.name(expr.buffer), _ATOM
            case Address():
                return f"&{self.name(expr.buffer)}[{self.expr(expr.indices[0])}]", _ATOM
            case Call() if expr.function not in FUNCTIONS:
                arguments = ", ".join(map(self.expr, expr.arguments))
                return f"tile::{instantiated(expr.function, expr.template)}({arguments})", _ATOM
        return super().emit(expr)
