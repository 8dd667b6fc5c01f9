"""The outputs of a kernel without running it, for sizes that may be torch's symbolic integers."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from tile_dsl.frontend.scalar_types import torch_dtype
from tile_dsl.frontend.source import refuse
from tile_dsl.ir.errors import TileError
from tile_dsl.ir.evaluate import NotEvaluable, evaluate
from tile_dsl.ir.expr import Binary, Buffer, Cast, Const, Expr, Var, contiguous_strides
from tile_dsl.ir.visit import variables
from tile_dsl.targets.selection import device_type, resolve_target

_SYMBOLIC: dict[str, Any] = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}
_SYMBOLIC |= {"%": operator.mod, "min": torch.sym_min, "max": torch.sym_max}


def size_of(expr: Expr, values: Mapping[Var, Any]) -> Any:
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


def bind_sizes(parameters: Sequence[Buffer | Var], arguments: Sequence[Any]) -> dict[Var, Any]:
    values: dict[Var, Any] = {}
    for parameter, argument in zip(parameters, arguments, strict=True):
        if isinstance(parameter, Var):
            values[parameter] = argument
        elif type(parameter) is Buffer and (argument.ndim, argument.dtype) != (
            len(parameter.shape),
            torch_dtype(parameter.dtype),
        ):
            raise TileError(
                f"Argument `{parameter.name}` must be a {parameter.dtype} tensor of rank {len(parameter.shape)}, "
                f"not {str(argument.dtype).removeprefix('torch.')} of shape {tuple(argument.shape)}.",
                parameter.location,
                "Convert it, or change the annotation.",
            )
    buffers = [pair for pair in zip(parameters, arguments, strict=True) if isinstance(pair[0], Buffer)]
    for field in ("shape", "strides"):
        for buffer, argument in buffers:
            given = argument.shape if field == "shape" else argument.stride()
            for size, value in zip(getattr(buffer, field), given, strict=False):
                if isinstance(size, Var):
                    values.setdefault(size, value)
    return values


def fake_outputs(
    buffers: Iterable[Buffer], values: Mapping[Var, Any], tensors: Iterable[torch.Tensor], target: str | None
) -> list[torch.Tensor]:
    devices = [tensor.device for tensor in tensors]
    if len(set(devices)) > 1:
        found = " and ".join(sorted({str(device) for device in devices}))
        raise refuse(
            f"The tensors of one call must be on one device, but are on {found}.", "Move them with `.to(...)`."
        )
    device = devices[0] if devices else torch.device(device_type(resolve_target(target)))
    outputs = []
    for buffer in buffers:
        try:
            shape, strides = ([size_of(size, values) for size in sizes] for sizes in (buffer.shape, buffer.strides))
        except (KeyError, NotEvaluable):
            remedy = "Compute it with integer arithmetic from sizes that are bare in the shape of an input."
            raise TileError(
                f"The arguments do not give the shape of `{buffer.name}`.", buffer.location, remedy
            ) from None
        if buffer.strides == contiguous_strides(buffer.shape) or any(size == 0 for size in shape):
            outputs.append(torch.empty(shape, dtype=torch_dtype(buffer.dtype), device=device))
        else:
            outputs.append(torch.empty_strided(shape, strides, dtype=torch_dtype(buffer.dtype), device=device))
    return outputs
