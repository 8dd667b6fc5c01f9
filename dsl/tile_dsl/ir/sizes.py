"""How the arguments give a program's run-time sizes their values."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from tile_dsl.ir.evaluate import evaluate
from tile_dsl.ir.expr import Binary, Buffer, Cast, Const, Expr, Var, known_int
from tile_dsl.ir.visit import variables

Field = Literal["shape", "strides"]
_SYMBOLIC: dict[str, Any] = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}
_SYMBOLIC |= {"%": operator.mod, "min": torch.sym_min, "max": torch.sym_max}


def size_of(expr: Expr, values: Mapping[Var, Any]) -> Any:
    """The values may be torch's symbolic integers."""
    match expr:
        case Const():
            return expr.value
        case Var():
            return values[expr]
        case Binary(op, left, right) if op in _SYMBOLIC:
            return _SYMBOLIC[op](size_of(left, values), size_of(right, values))
        case Cast(value) if value.dtype.is_integer and expr.dtype.bits >= value.dtype.bits:
            return size_of(value, values)
    return evaluate(expr, {var: int(values[var]) for var in variables(expr)})  # this specialises the graph


@dataclass(frozen=True)
class Solution:
    """A size that is nowhere bare, as in `n + 1`. In `value`, `var` itself stands for what the argument measures."""

    var: Var
    tensor: Buffer
    field: Field
    axis: int
    value: Expr


def solved_for(var: Var, size: Expr, measured: Expr, is_packed: bool = False) -> Expr | None:
    """`var`, given that `size` is `measured`. A quotient has many answers, unless it counts the bytes of pairs."""
    if size is var:
        return measured
    holders = [operand for operand in size.operands if var in variables(operand)]
    if isinstance(size, Cast) and size.value.dtype.is_integer:
        return solved_for(var, size.value, measured, is_packed)
    if not isinstance(size, Binary) or len(holders) != 1:
        return None
    inner, is_left = holders[0], holders[0] is size.left
    other = size.right if is_left else size.left
    if size.op == "//" and is_packed and known_int(other) == 2 and is_left:
        is_rounded_up = isinstance(inner, Binary) and inner.op == "+" and known_int(inner.right) == 1
        return solved_for(var, inner.operands[0] if is_rounded_up else inner, measured * 2)
    undone = {"+": measured - other, "-": measured + other if is_left else other - measured, "*": measured // other}
    return solved_for(var, inner, undone[size.op]) if size.op in undone else None


def bare_sizes(inputs: Iterable[Buffer | Var]) -> list[Var]:
    sizes = (size for item in inputs if isinstance(item, Buffer) for size in item.shape + item.strides)
    return list(dict.fromkeys(size for size in sizes if isinstance(size, Var)))


def solutions(inputs: Collection[Buffer | Var]) -> list[Solution]:
    """In an order in which each needs only scalars, bare shapes and the ones before it."""
    tensors, bare = [item for item in inputs if isinstance(item, Buffer)], set(bare_sizes(inputs))
    known = {*inputs, *(size for tensor in tensors for size in tensor.shape if isinstance(size, Var))}
    fields: tuple[Field, ...] = ("shape", "strides")
    places = [
        (tensor, field, axis, size)
        for field in fields
        for tensor in tensors
        for axis, size in enumerate(getattr(tensor, field))
    ]
    found: list[Solution] = []
    count = -1
    while count < (count := len(found)):
        for tensor, field, axis, size in places:
            var = unknown.pop() if len(unknown := variables(size) - known) == 1 else None
            if var and var not in bare and (value := solved_for(var, size, var, tensor.is_packed)) is not None:
                found.append(Solution(var, tensor, field, axis, value))
                known.add(var)
    return found


def given_sizes(inputs: Collection[Buffer | Var]) -> list[Var]:
    return [*bare_sizes(inputs), *(solution.var for solution in solutions(inputs))]
