"""What makes a program valid IR, written down. A failure is a fault of the compiler, never of the user."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tile_dsl.ir import stmt as ir
from tile_dsl.ir.dtypes import boolean, can_multiply
from tile_dsl.ir.explicit import ThreadGroup
from tile_dsl.ir.expr import ARITHMETIC, COMPARISONS, FUNCTIONS, Binary, Buffer, Call, Const, Expr, Load, Select, Var
from tile_dsl.ir.printer import format_block, format_expr
from tile_dsl.ir.sizes import given_sizes
from tile_dsl.ir.visit import bound_variables, child_blocks, expressions, loads, regions_of, subexpressions

_INTEGER_ONLY = ("//", "%", "quot", "rem", "&", "|", "^", "<<", ">>")
_ON_CHIP = ("shared", "fragment")


class InvalidIR(Exception):
    pass


def verify(program: ir.Program, is_lowered: bool = False, parameters: Iterable[Var] = ()) -> None:
    """Raises InvalidIR unless names are bound once and before use, types agree, and statements nest legally.

    A back end's IR may repeat a binding in code that it has duplicated, use buffers that it declares elsewhere, index
    by flat offsets, keep a leading axis of partial results, and call its own functions. It may have more `parameters`.
    """
    verifier = _Verifier(is_lowered)
    scalars = (item for item in program.parameters if isinstance(item, Var))
    verifier.bind((*parameters, *program.symbols, *scalars, *program.tensors))
    _require(set(program.symbols) <= set(given_sizes(program.inputs)), "no input gives a symbol")
    _require(all(isinstance(program.parameters[position], Buffer) for position in program.outputs), "a scalar output")
    for buffer in program.tensors:
        _require(buffer.scope == "global" and len(buffer.strides) == len(buffer.shape), f"{buffer.name} is no tensor")
        for size in buffer.shape + buffer.strides:
            verifier.expr(size)
    for launch in program.launches:
        verifier.block((launch,), _Context())


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise InvalidIR(problem)


@dataclass(frozen=True)
class _Context:
    in_loop: bool = False
    in_parallel: bool = False


class _Verifier:
    def __init__(self, is_lowered: bool) -> None:
        self.is_lowered = is_lowered
        self.bound: set[Var | Buffer] = set()
        self.visible: set[Var | Buffer] = set()

    def bind(self, names: Iterable[Var | Buffer]) -> None:
        for named in names:
            _require(named not in self.bound or self.is_lowered, f"{named.name} is bound twice")
            self.bound.add(named)
            self.visible.add(named)

    def block(self, block: ir.Block, context: _Context) -> None:
        own: list[Var | Buffer] = []
        for stmt in block:
            names = (stmt.buffer,) if isinstance(stmt, ir.Allocate) else bound_variables(stmt)
            self.visible.update(var for region in regions_of(stmt) for var in region.own_variables)
            try:
                for expr in expressions(stmt):
                    self.expr(expr)
                self.stmt(stmt, context)
                self.bind(names)
            except InvalidIR as error:
                raise InvalidIR(f"{error}, in: {format_block([stmt]).splitlines()[0]}") from None
            inner = _Context(False, True) if isinstance(stmt, ir.Parallel) else context
            for child in child_blocks(stmt):
                self.block(child, replace(inner, in_loop=True) if isinstance(stmt, ir.For | ir.While) else inner)
            if child_blocks(stmt):
                self.visible.difference_update(names)
                self.bound.difference_update(names if isinstance(stmt, ThreadGroup) else ())
            else:
                own += names
        self.visible.difference_update(own)

    def expr(self, expr: Expr) -> None:
        for node in subexpressions(expr):
            if isinstance(node, Var):
                _require(node in self.visible, f"{node.name} is not in scope")
            elif isinstance(node, Load):
                self.access(node.buffer, node.indices)
            elif not (_is_well_typed(node) or (self.is_lowered and isinstance(node, Call))):
                raise InvalidIR(f"{format_expr(node)} is ill-typed")

    def access(self, buffer: Buffer, indices: tuple[Expr, ...]) -> None:
        _require(buffer in self.visible or self.is_lowered, f"{buffer.name} is not in scope")
        _require(
            len(indices) == len(buffer.shape) or (self.is_lowered and len(indices) < 2),
            f"{buffer.name} has another rank",
        )
        _require(all(index.dtype.is_integer for index in indices), "an index is not an integer")

    def region(self, region: ir.Region, scopes: tuple[str, ...]) -> None:
        self.access(region.buffer, region.starts)
        _require(region.buffer.scope in scopes, f"{region.buffer.name} is {region.buffer.scope}")
        _require(len(region.extents) == len(region.starts) and min(region.extents, default=1) > 0, "bad extents")
        _require(len(region.limits) in (0, len(region.starts)), "bad limits")
        _require("global" in scopes or not region.is_masked, "only copies and fills have limits")

    def stmt(self, stmt: ir.Stmt, context: _Context) -> None:
        _require(not (context.in_parallel and isinstance(stmt, (*ir.TILE_STATEMENTS, ir.Barrier))), "inside a Parallel")
        match stmt:
            case ir.Let():
                _require(stmt.var.dtype == stmt.value.dtype, "the types differ")
            case ir.Allocate():
                _require(stmt.buffer.scope in ("local", *(() if context.in_parallel else _ON_CHIP)), "wrong scope")
                _require(all(isinstance(size, Const) for size in stmt.buffer.shape), "a run-time size")
            case ir.Store() | ir.Atomic():
                self.access(stmt.buffer, stmt.indices)
                is_widened = isinstance(stmt, ir.Atomic) and stmt.may_be_wider
                _require(stmt.value.dtype == stmt.buffer.dtype or is_widened, "the types differ")
                _require(isinstance(stmt, ir.Store) or stmt.buffer.scope != "local", "wrong scope")
            case ir.If() | ir.While() | ir.Assert():
                _require(stmt.condition.dtype == boolean, "the condition is not a boolean")
            case ir.For() | ir.Parallel() | ir.Launch():
                bounds = expressions(stmt)
                _require(
                    all(bound.dtype.is_integer for bound in bounds) and (self.is_lowered or not loads(*bounds)),
                    "bad bounds",
                )
                _require(stmt.step if isinstance(stmt, ir.For) else bounds or self.is_lowered, "no step, or no axis")
            case ir.Break() | ir.Continue():
                _require(context.in_loop, "outside a loop")
            case ir.Copy():
                for region in (stmt.source, stmt.destination):
                    self.region(region, ("global", *_ON_CHIP))
                _require(stmt.source.shape == stmt.destination.shape, "the shapes differ")
            case ir.Fill():
                buffer = stmt.destination.buffer
                self.region(stmt.destination, ("global", *_ON_CHIP))
                _require(stmt.value.dtype == buffer.dtype, "the types differ")
                _require(all(load.buffer is not buffer for load in loads(stmt.value)), "it reads what it fills")
            case ir.Gemm():
                self.gemm(stmt)
            case ir.Reduce():
                for region in (stmt.source, stmt.destination):
                    self.region(region, _ON_CHIP)
                kept = tuple(stmt.source.extents[axis] for axis in stmt.source.axes if axis != stmt.axis)
                shape = stmt.destination.shape
                _require(shape == kept or (self.is_lowered and shape[1:] == kept), "the shapes differ")
                _require(stmt.source.buffer is not stmt.destination.buffer, "it reduces in place")
            case ir.Cumsum():
                self.region(stmt.region, _ON_CHIP)
                _require(0 <= stmt.axis < len(stmt.region.extents), "no such axis")

    def gemm(self, gemm: ir.Gemm) -> None:
        m, n, k = gemm.sizes
        result = gemm.c.extents[-2:]
        shapes = (k, m) if gemm.transpose_a else (m, k), (n, k) if gemm.transpose_b else (k, n), result
        for region, shape in zip((gemm.a, gemm.b, gemm.c), shapes, strict=True):
            self.region(region, ("fragment",) if region is gemm.c else _ON_CHIP)
            _require(region.extents == (1,) * (len(region.extents) - 2) + shape, "the shapes differ")
        _require(can_multiply(gemm.a.buffer.dtype, gemm.b.buffer.dtype), "the types differ")
        _require(gemm.clear.dtype == boolean, "the condition is no boolean")
        _require(gemm.c.buffer not in (gemm.a.buffer, gemm.b.buffer), "the accumulator is an operand")


def _is_well_typed(node: Expr) -> bool:
    match node:
        case Binary(op, left, right, dtype):
            if left.dtype != right.dtype or op not in ARITHMETIC + COMPARISONS:
                return False
            if op in COMPARISONS or op in ("and", "or"):
                return dtype == boolean and (op in COMPARISONS or left.dtype == boolean)
            return dtype == left.dtype and (op not in _INTEGER_ONLY if dtype.is_float else op != "/")
        case Select():
            return node.condition.dtype == boolean and node.if_true.dtype == node.if_false.dtype == node.dtype
        case Call(function, arguments):
            return FUNCTIONS.get(function) == len(arguments) and len({item.dtype for item in arguments}) == 1
    return True
