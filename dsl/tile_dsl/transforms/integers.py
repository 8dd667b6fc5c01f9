"""Gives integer arithmetic its meaning where C++ and LLVM define none.

Exact int32 arithmetic (see `overflow.py`) is done in 64 bits where it may not fit; other arithmetic wraps; and a shift
by the width or more leaves no bits. The usual build takes the run-time sizes to be small. The launcher asks
`needs_long_indices` whether that holds, and otherwise takes a build that is right for any sizes.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from tile_dsl.analysis.overflow import Overflow, run_time_integers, whole_ranges
from tile_dsl.ir.dtypes import BY_NAME, int32, int64
from tile_dsl.ir.expr import Binary, Buffer, Call, Cast, Expr, Load, Select, Var, binary, cast, const, select
from tile_dsl.ir.linear import INDEX_DTYPES
from tile_dsl.ir.ranges import Interval
from tile_dsl.ir.stmt import Atomic, Block, For, Launch, Let, Parallel, Print, Program, Region, Stmt, Store, View
from tile_dsl.ir.visit import map_blocks

_GROWING = ("+", "-", "*", "<<")


class IntegerArithmetic:
    def __init__(self, program: Program) -> None:
        self._program = program

    @cached_property
    def _when_small(self) -> Overflow:
        return Overflow(self._program, dict.fromkeys(run_time_integers(self._program), (0, 1)))

    @cached_property
    def _whenever(self) -> Overflow:
        return Overflow(self._program, whole_ranges(self._program)) if self._is_sized else self._when_small

    @cached_property
    def _is_sized(self) -> bool:
        return bool(run_time_integers(self._program))

    def needs_long_indices(self, values: Mapping[Var, int]) -> bool:
        """The answer holds for all values of the same signs and numbers of bits."""
        if not self._is_sized:
            return False
        given = {var: _same_bits(values[var]) for var in run_time_integers(self._program)}
        return not Overflow(self._program, given).long <= self._when_small.long

    def defined(self, long_indices: bool) -> Program:
        return _Rewriter(self._whenever if long_indices else self._when_small, self._whenever).program(self._program)


def _same_bits(value: int) -> Interval:
    bits = max(value, ~value).bit_length()
    low, high = 2**bits // 2, 2**bits - 1
    return (low, high) if value >= 0 else (~high, ~low)


class _Rewriter:
    def __init__(self, assumed: Overflow, whenever: Overflow) -> None:
        self._long, self._assumed, self._whenever = assumed.long, assumed, whenever
        self._wrapping = whenever.wrapping and whenever.wrapping - whenever.addressing()
        self._done: dict[int, tuple[Expr, Expr]] = {}
        self._variables: dict[Var, Var] = {}
        self._buffers: dict[Buffer, Buffer] = {}

    def program(self, program: Program) -> Program:
        for tensor in program.tensors:
            shape, strides = (tuple(map(self._expr, sizes)) for sizes in (tensor.shape, tensor.strides))
            if (shape, strides) != (tensor.shape, tensor.strides):
                self._buffers[tensor] = replace(tensor, shape=shape, strides=strides)
        self._buffers |= {item: replace(item, dtype=int64) for item in self._long if isinstance(item, Buffer)}
        return replace(
            program,
            parameters=self._operand(program.parameters),
            scratch=self._operand(program.scratch),
            views=tuple(View(self._operand(v.buffer), self._operand(v.base), v.is_absolute) for v in program.views),
            launches=self._block(program.launches),  # type: ignore[arg-type]
        )

    def _block(self, block: Block) -> Block:
        return tuple(map_blocks(self._statement(stmt), self._block) for stmt in block)

    def _statement(self, stmt: Stmt) -> Stmt:
        changes: dict[str, Any]
        match stmt:
            case Let():
                value = self._expr(stmt.value)
                changes = {"var": self._retyped(stmt.var, value), "value": value}
            case For():
                bounds = self._expr(stmt.start), self._expr(stmt.stop)
                var = self._retyped(stmt.var, *bounds)
                changes = {"var": var, "start": cast(bounds[0], var.dtype), "stop": cast(bounds[1], var.dtype)}
            case Parallel():
                extents = tuple(map(self._expr, stmt.extents))
                changes = {"vars": tuple(map(self._retyped, stmt.vars, extents)), "extents": extents}
            case Launch():
                changes = {"grid": self._operand(stmt.grid)}
            case Store() | Atomic():
                buffer, indices = self._operand(stmt.buffer), tuple(map(self._expr, stmt.indices))
                changes = {"buffer": buffer, "indices": indices, "value": cast(self._expr(stmt.value), buffer.dtype)}
            case Print():
                changes = {"parts": tuple(self._expr(p) if isinstance(p, Expr) else p for p in stmt.parts)}
            case _:
                names = (field.name for field in fields(stmt) if field.name not in ("body", "orelse", "location"))
                changes = {name: self._operand(getattr(stmt, name)) for name in names}
        return replace(stmt, **changes)

    def _retyped(self, var: Var, *sources: Expr) -> Var:
        if var.dtype == int32 and any(source.dtype == int64 for source in sources):
            self._variables[var] = Var(var.name, int64)
        return self._variables.get(var, var)

    def _operand(self, value: Any) -> Any:
        """Any part of a statement. A scalar keeps its type."""
        match value:
            case Expr():
                return cast(self._expr(value), value.dtype)
            case Buffer():
                return self._buffers.get(value, value)
            case Region():
                ends = zip(value.starts, value.extents, strict=True)
                starts = tuple(self._start(start, extent) for start, extent in ends)
                limits = tuple(limit and self._expr(limit) for limit in value.limits)
                return replace(value, buffer=self._operand(value.buffer), starts=starts, limits=limits)
            case tuple():
                return tuple(map(self._operand, value))
        return value

    def _start(self, start: Expr, extent: int) -> Expr:
        return cast(self._expr(start), int64) if start + (extent - 1) in self._long else self._expr(start)

    def _expr(self, expr: Expr) -> Expr:
        """Of the same type, or an int64 in place of an int32."""
        if id(expr) not in self._done:
            self._done[id(expr)] = expr, self._node(expr, tuple(map(self._expr, expr.operands)))
        return self._done[id(expr)][1]

    def _node(self, node: Expr, operands: tuple[Expr, ...]) -> Expr:
        match node:
            case Var():
                return self._variables.get(node, node)
            case Load() if node.buffer in self._buffers:
                return replace(node, buffer=self._buffers[node.buffer], indices=operands)
            case Binary() | Select() | Call() if node.dtype.is_integer:
                return self._integer(node, operands)
        return _with(node, operands)

    def _integer(self, node: Binary | Select | Call, operands: tuple[Expr, ...]) -> Expr:
        values = operands[1:] if isinstance(node, Select) else operands
        olds = node.operands[len(operands) - len(values) :]
        widened = [old for old, new in zip(olds, values, strict=True) if new.dtype != old.dtype]
        # An index that is worked out from memory in 64 bits stays so.
        stays_long = node in self._long or not all(map(self._assumed.is_exact, widened))
        is_low_half = not self._assumed.is_exact(node) and getattr(node, "op", None) in _GROWING
        if isinstance(node, Call) and node.function not in ("neg", "abs", "invert"):
            return _with(node, tuple(cast(new, old.dtype) for old, new in zip(olds, values, strict=True)))
        dtype = int64 if stays_long or (widened and not is_low_half) else node.dtype
        values = tuple(cast(value, dtype) for value in values)
        if isinstance(node, Select):
            result = _with(node, (operands[0], *values))
        elif isinstance(node, Call):
            result = node if values == olds else Call(node.function, values, dtype)
        else:
            result = self._binary(node, *values)
        return result if stays_long else cast(result, node.dtype)

    def _binary(self, node: Binary, left: Expr, right: Expr) -> Expr:
        dtype, unsigned = left.dtype, BY_NAME[f"uint{left.dtype.bits}"]
        if node.op in ("<<", ">>"):
            (low, high), width = self._whenever.bounds(node.right), max(dtype.bits, 32)
            if low < 0 or high >= width:
                inside = binary("<", cast(right, unsigned), const(width, unsigned))
                if node.op == ">>" and dtype.kind == "int":
                    return binary(">>", left, select(inside, right, const(width - 1, dtype)))
                count = binary("&", right, const(width - 1, dtype))
                return select(inside, self._wrapped(node, left, count), const(0, dtype))
        return self._wrapped(node, left, right)

    def _wrapped(self, node: Binary, left: Expr, right: Expr) -> Expr:
        dtype, unsigned = left.dtype, BY_NAME[f"uint{left.dtype.bits}"]
        if node.op not in _GROWING or dtype not in INDEX_DTYPES or node not in self._wrapping:
            return _with(node, (left, right))
        operands = (x.value if isinstance(x, Cast) and x.value.dtype == unsigned else x for x in (left, right))
        return cast(binary(node.op, *(cast(operand, unsigned) for operand in operands)), dtype)


def _with(node: Expr, operands: tuple[Expr, ...]) -> Expr:
    is_same = all(old is new for old, new in zip(node.operands, operands, strict=True))
    return node if is_same else node.with_operands(operands)
