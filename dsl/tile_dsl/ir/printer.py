"""The IR as text. Two programs print alike only if they are alike, in any process: the disk cache keys on this.

So do tuning records and the names of exported ops, which users store: what a program prints as must not change.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from tile_dsl.ir import stmt as ir
from tile_dsl.ir.dtypes import boolean, float32, int32
from tile_dsl.ir.errors import Location
from tile_dsl.ir.explicit import AllocateBarriers, AwaitMatmuls, NamedBarrier, ThreadGroup
from tile_dsl.ir.expr import Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Var, contiguous_strides
from tile_dsl.ir.visit import child_blocks

_NAMES = {ThreadGroup: "team", NamedBarrier: "meet", AwaitMatmuls: "awaitproducts"}
_LEVELS = (("or",), ("and",), ("<", "<=", "==", "!="), ("|",), ("^",), ("&",), ("<<", ">>"), ("+", "-"))
_PRECEDENCE = {op: level for level, ops in enumerate((*_LEVELS, ("*", "/", "//", "%")), start=1) for op in ops}


def format_program(program: ir.Program, locations: bool = False) -> str:
    """With `locations`, every statement and load also shows where it was written."""
    printer = _Printer(locations)
    printer.program(program)
    return "\n".join(printer.lines) + "\n"


def format_block(block: Iterable[ir.Stmt]) -> str:
    printer = _Printer(False)
    printer.block(block, 0)
    return "\n".join(printer.lines) + "\n"


def format_expr(expr: Expr) -> str:
    return _Printer(False).expr(expr)


class _Printer:
    def __init__(self, locations: bool) -> None:
        self.locations = locations
        self.lines: list[str] = []
        self.names: dict[Var | Buffer, str] = {}
        self.uses: dict[str, int] = {}

    def name(self, named: Var | Buffer) -> str:
        """Namesakes are numbered in order of appearance, with a mark that no identifier holds."""
        if named not in self.names:
            base = named.name if named.name.isidentifier() else repr(named.name)
            count = self.uses[base] = self.uses.get(base, 0) + 1
            self.names[named] = base if count == 1 else f"{base}.{count}"
        return self.names[named]

    def place(self, location: Location | None) -> str:
        if not self.locations or location is None:
            return ""
        return f" @{location}:{location.column}-{location.end_column}{self.place(location.caller)}"

    def expr(self, expr: Expr, above: int = 0) -> str:
        match expr:
            case Const(value, dtype):
                if dtype == boolean:
                    return str(bool(value))
                if dtype.is_float:
                    text = repr(float(value))
                    return text if dtype == float32 and text[-1].isdigit() else f"{dtype}({text})"
                return str(value) if dtype == int32 else f"{dtype}({value})"
            case Var():
                return self.name(expr)
            case Binary(op, left, right) if op in _PRECEDENCE:
                level = _PRECEDENCE[op]
                text = f"{self.expr(left, level + (expr.dtype != left.dtype))} {op} {self.expr(right, level + 1)}"
                return f"({text})" if level < above else text
            case Binary(op):
                return f"{op}({self.list(expr.operands)})"
            case Cast(value, dtype):
                return f"cast({self.expr(value)}, {dtype})"
            case Select():
                return f"select({self.list(expr.operands)})"
            case Call(function, arguments, dtype):
                result = "" if arguments and arguments[0].dtype == dtype else f"<{dtype}>"
                return f"{function}{result}({self.list(arguments)})"
            case Load(buffer, indices, location):
                kind = "" if type(expr) is Load else f"<{type(expr).__name__}>"
                return kind + self.element(buffer, indices) + self.place(location)
        return f"{type(expr).__name__}({self.list(expr.operands)})"

    def list(self, items: Iterable[Any]) -> str:
        return ", ".join(self.operand(item) for item in items)

    def operand(self, value: Any) -> str:
        if isinstance(value, Expr):
            return self.expr(value)
        if isinstance(value, Buffer):
            return self.name(value)
        if isinstance(value, ir.Region):
            return self.region(value)
        return f"({self.list(value)})" if isinstance(value, tuple) else repr(value)

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> str:
        return f"{self.name(buffer)}[{self.list(indices)}]"

    def region(self, region: ir.Region) -> str:
        if region.is_whole:
            return self.name(region.buffer)
        limits = region.limits or (None,) * len(region.starts)
        axes = [
            self.expr(start)
            + ("" if extent == 1 else f" +: {extent}")
            + ("" if limit is None else f" until {self.expr(limit)}")
            for start, extent, limit in zip(region.starts, region.extents, limits, strict=True)
        ]
        if isinstance(region, ir.Patches):
            axes[:2] = [f"patches{region.kernel, region.stride, region.dilation, region.padding}"]
        return f"{self.name(region.buffer)}[{', '.join(axes)}]"

    def declaration(self, named: Var | Buffer) -> str:
        if isinstance(named, Var):
            return f"{self.name(named)}: {named.dtype}"
        text = f"{self.name(named)}: {named.scope} {named.dtype}[{self.list(named.shape)}]"
        if named.strides != (contiguous_strides(named.shape) if named.scope == "global" else ()):
            text += f" strides ({self.list(named.strides)})"
        return text + (f" as {named.returned_as}" if named.returned_as else "") + self.place(named.location)

    def indices(self, indices: Iterable[Var]) -> str:
        return ", ".join(self.name(var) if var.dtype == int32 else self.declaration(var) for var in indices)

    def program(self, program: ir.Program) -> None:
        self.lines.append(f"program {program.name}:{self.place(program.location)}")
        self.lines += [f"  symbol {self.declaration(symbol)}" for symbol in program.symbols]
        for position, parameter in enumerate(program.parameters):
            role = f"output {program.outputs.index(position)}" if position in program.outputs else "parameter"
            self.lines.append(f"  {role} {self.declaration(parameter)}")
        self.lines += [f"  scratch {self.declaration(buffer)}" for buffer in program.scratch]
        for view in program.views:
            origin = ("address 0, by " if view.is_absolute else "") + self.operand(view.base)
            self.lines.append(f"  view {self.declaration(view.buffer)} of {origin}")
        if program.fast_math or program.flags:
            self.lines.append(f"  options {program.fast_math, *program.flags}")
        self.block((*program.requirements, *program.launches), 1)

    def block(self, block: Iterable[ir.Stmt], depth: int) -> None:
        for stmt in block:
            children = child_blocks(stmt)
            self.lines.append("  " * depth + self.heading(stmt) + (":" if children else "") + self.place(stmt.location))
            for position, child in enumerate(children):
                if position and child:
                    self.lines.append("  " * depth + "else:")
                self.block(child, depth + 1)

    def heading(self, stmt: ir.Stmt) -> str:
        match stmt:
            case ir.Let():
                return f"{self.declaration(stmt.var)} = {self.expr(stmt.value)}"
            case ir.Allocate() if type(stmt) is not AllocateBarriers:
                return f"allocate {self.declaration(stmt.buffer)}"
            case ir.Store() if type(stmt) is ir.Store:
                return f"{self.element(stmt.buffer, stmt.indices)} = {self.expr(stmt.value)}"
            case ir.Atomic() if type(stmt) is ir.Atomic:
                name = ("ordered_" if stmt.is_ordered else "") + f"atomic_{stmt.op}"
                result = "" if stmt.previous is None else f"{self.declaration(stmt.previous)} = "
                values = self.list(value for value in (stmt.expected, stmt.value) if value is not None)
                return f"{result}{name}({self.element(stmt.buffer, stmt.indices)}, {values})"
            case ir.If():
                return f"if {self.expr(stmt.condition)}"
            case ir.While():
                return f"while {self.expr(stmt.condition)}"
            case ir.For():
                bounds = self.list((stmt.start, stmt.stop) + ((stmt.step,) if stmt.step != 1 else ()))
                hints = (f" stages {stmt.stages}" if stmt.stages else "") + (" unroll" if stmt.unroll else "")
                return f"for {self.indices([stmt.var])} in range({bounds}){hints}" + (" vector" if stmt.vector else "")
            case ir.Parallel():
                return f"for {self.indices(stmt.vars)} in parallel({self.list(stmt.extents)})"
            case ir.Launch():
                raster_group = (
                    f" panel {stmt.raster_group} {stmt.raster_order}"
                    if stmt.raster_group or stmt.raster_order != "row"
                    else ""
                )
                blocks = f"{self.indices(stmt.blocks)} in grid({self.list(stmt.grid)})"
                threads = f"{self.indices([stmt.thread])} in threads({stmt.threads})"
                return f"launch {blocks}, {threads}{raster_group}" + (" cooperative" if stmt.is_cooperative else "")
        operands = []
        for field in fields(stmt):
            value = getattr(stmt, field.name)
            if field.name not in ("location", "body", "orelse") and (value or "printed_if_set" not in field.metadata):
                label = "" if isinstance(value, ir.Region | Buffer) else f"{field.name}="
                operands.append(label + self.operand(value))
        return f"{_NAMES.get(type(stmt), type(stmt).__name__.lower())}({', '.join(operands)})"
