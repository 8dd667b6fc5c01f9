"""Signatures and launch plans as the plain data that the launcher reads. Launch plans are also valid JSON."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch

from tile_dsl.analysis.effects import written_operands
from tile_dsl.backends.interface import Argument, KernelPlan, PointerArgument, ScalarArgument
from tile_dsl.checks.blocks import check_blocks
from tile_dsl.ir.dtypes import DType, boolean, int32
from tile_dsl.ir.errors import TileError
from tile_dsl.ir.evaluate import evaluate
from tile_dsl.ir.expr import Binary, Buffer, Call, Cast, Const, Expr, Select, Var
from tile_dsl.ir.printer import format_expr
from tile_dsl.ir.sizes import solutions
from tile_dsl.ir.stmt import Program
from tile_dsl.ir.visit import variables

Formula = int | list[Any]

_DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bool": 6}
_DLPACK_FLOATS = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}
_SYNONYMS = {"quot": "//", "rem": "%"}

# CUtensorMapDataType. Types that it lacks travel as the unsigned integer of their width.
_MAP_TYPES = {"int32": 3, "int64": 5, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_MAP_UNSIGNED = {8: 0, 16: 1, 32: 2, 64: 4}
_MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}


class PlanEncoder:
    """Each scalar parameter and symbol of the program has a numbered slot, which formulas refer to."""

    def __init__(self, program: Program) -> None:
        self._program = program
        scalars = [parameter for parameter in program.parameters if isinstance(parameter, Var)]
        self._slots = {var: slot for slot, var in enumerate(dict.fromkeys([*scalars, *program.symbols]))}

    def signature(self) -> dict[str, Any]:
        program = self._program
        for var in self._slots:
            if var.dtype.is_float and var.dtype.bits == 8:
                message = f"the scalar `{var.name}` cannot be passed as {var.dtype}"
                raise TileError(message, program.location, "pass a float32, and cast it in the kernel")
        tensors = program.operands
        inputs = program.inputs
        written = written_operands(program)
        return {
            "name": program.name,
            "location": program.location,
            "variables": [{"name": var.name, "type": _scalar_type(var.dtype)} for var in self._slots],
            "tensors": [self._tensor(tensor, tensor in inputs, tensor in written) for tensor in tensors],
            "inputs": [
                {"is_tensor": True, "index": tensors.index(parameter)}
                if isinstance(parameter, Buffer)
                else {"is_tensor": False, "index": self._slots[parameter]}
                for parameter in inputs
            ],
            "outputs": [tensors.index(program.parameters[index]) for index in program.outputs],
            "solutions": [
                {
                    "slot": self._slots[solution.var],
                    "tensor": tensors.index(solution.tensor),
                    "is_stride": solution.field == "strides",
                    "axis": solution.axis,
                    "value": self._formula(solution.value),
                }
                for solution in solutions(inputs)
            ],
            "grids": [self._formulas(launch.grid) for launch in program.launches],
            "check": lru_cache(self._check) if program.may_race or program.requirements else None,
        }

    def values(self, slots: Iterable[int]) -> dict[Var, int]:
        """What the launcher holds for each integer."""
        pairs = zip(self._slots, slots, strict=True)
        return {var: var.dtype.wrap(value) for var, value in pairs if not var.dtype.is_float}

    def kernel(self, plan: KernelPlan) -> dict[str, Any]:
        return {
            "symbol": plan.symbol,
            "grid": self._formulas(plan.grid),
            "threads": plan.threads,
            "shared_bytes": plan.shared_bytes,
            "overlaps": plan.overlaps,
            "paired": self._formula(plan.paired),
            "arguments": [self._argument(argument) for argument in plan.arguments],
        }

    def _check(self, *slots: int) -> None:
        values = self.values(slots)
        for stmt in self._program.requirements:
            if not evaluate(stmt.condition, values):
                found = ", ".join(sorted(f"{var.name} = {values[var]}" for var in variables(stmt.condition)))
                message = f"Assertion failed, with {found}: {stmt.message}"
                raise TileError(message, stmt.location, "Call the kernel with arguments that meet it.")
        if self._program.may_race:
            check_blocks(self._program, values)

    def _tensor(self, tensor: Buffer, is_input: bool, is_written: bool) -> dict[str, Any]:
        sizes = ", ".join(format_expr(size) for size in tensor.shape)
        return {
            "name": tensor.name,
            "type": _scalar_type(tensor.dtype),
            "torch_dtype": getattr(torch, tensor.torch_types[0]),
            "byte_dtypes": [getattr(torch, name) for name in tensor.torch_types if tensor.holds],
            "location": tensor.location or self._program.location,
            "declared_shape": f"({sizes},)" if len(tensor.shape) == 1 else f"({sizes})",
            "sizes": self._formulas(tensor.shape),
            "strides": self._formulas(tensor.strides),
            "is_input": is_input,
            "is_written": is_written,
        }

    def _argument(self, argument: Argument) -> dict[str, Any]:
        if isinstance(argument, PointerArgument):
            return {"tensor": self._operand(argument.tensor)}
        if isinstance(argument, ScalarArgument):
            value = argument.value
            formula = ["slot", self._slots[value]] if isinstance(value, Var) else self._formula(value)
            return {"value": formula, "type": _scalar_type(value.dtype)}
        box: list[Formula] = list(argument.box)
        if argument.short:
            box[argument.short[0]] = self._formula(argument.short[1])
        description = {
            "dtype": _MAP_TYPES.get(argument.dtype, _MAP_UNSIGNED[argument.dtype.bits]),
            "swizzle": _MAP_SWIZZLES[argument.swizzle],
            "sizes": self._formulas(argument.sizes),
            "strides": self._formulas(argument.strides),
            "box": box,
        }
        if argument.window:
            description["window"] = argument.window._asdict()
        return {"tensor": self._operand(argument.tensor), "map": description}

    def _operand(self, tensor: int) -> int:
        """The launcher's number for the memory of `Program.tensors[tensor]`; -1 for address 0."""
        operands = self._program.operands
        if tensor < len(operands):
            return tensor
        view = self._program.views[tensor - len(operands)]
        return -1 if view.is_absolute else operands.index(view.base)

    def _formulas(self, exprs: tuple[Expr, ...]) -> list[Formula]:
        return [self._formula(expr) for expr in exprs]

    def _formula(self, expr: Expr) -> Formula:
        """Signed arithmetic of 32 bits and more is exact, so that a size too large is seen and not wrapped."""
        if expr.dtype.is_float:
            raise self._not_computable(expr)
        if isinstance(expr, Const):
            return int(expr.value)
        if isinstance(expr, Var) and expr in self._slots:
            return ["slot", self._slots[expr]]
        operands = self._formulas(expr.operands)
        match expr:
            case Select():
                return ["select", *operands]
            case Binary(op="and"):
                return ["select", *operands, 0]
            case Binary(op="or"):
                return ["select", operands[0], 1, operands[1]]
            case Binary():
                return _wrapped([_SYNONYMS.get(expr.op, expr.op), *operands], expr.dtype)
            case Cast():
                return _wrapped(operands[0], expr.dtype)
            case Call(function="not"):
                return ["==", operands[0], 0]
            case Call(function="neg" | "invert"):
                return _wrapped(["-", 0 if expr.function == "neg" else -1, operands[0]], expr.dtype)
            case Call(function="abs"):
                return _wrapped(["max", operands[0], ["-", 0, operands[0]]], expr.dtype)
        raise self._not_computable(expr)

    def _not_computable(self, expr: Expr) -> TileError:
        return TileError(
            f"a grid or a shape depends on `{format_expr(expr)}`, which cannot be computed before the launch",
            self._program.location,
            "use only integer arithmetic on sizes and scalar parameters, such as T.ceildiv",
        )


def _wrapped(formula: Formula, dtype: DType) -> Formula:
    if dtype == boolean:
        return ["!=", formula, 0]
    if dtype == int32 or dtype.bits == 64:
        return formula
    low, high = dtype.limits
    return ["+", ["&", ["-", formula, low], high - low], low]


def _scalar_type(dtype: DType) -> dict[str, Any]:
    code = _DLPACK_FLOATS.get(dtype, _DLPACK_CODES[dtype.kind])
    return {"name": str(dtype), "code": code, "bits": dtype.bits}
