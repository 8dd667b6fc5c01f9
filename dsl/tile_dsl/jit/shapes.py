"""The outputs of a kernel without running it, for sizes that may be torch's symbolic integers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from tile_dsl.frontend.scalar_types import torch_name
from tile_dsl.frontend.source import refuse
from tile_dsl.ir.errors import TileError
from tile_dsl.ir.evaluate import NotEvaluable
from tile_dsl.ir.expr import Buffer, Var, contiguous_strides
from tile_dsl.ir.sizes import size_of, solutions
from tile_dsl.targets.selection import device_type, resolve_target


def bind_sizes(parameters: Sequence[Buffer | Var], arguments: Sequence[Any]) -> dict[Var, Any]:
    values: dict[Var, Any] = {}
    for parameter, argument in zip(parameters, arguments, strict=True):
        if isinstance(parameter, Var):
            values[parameter] = argument
        elif type(parameter) is Buffer and (
            argument.ndim != len(parameter.shape) or torch_name(argument.dtype) not in parameter.torch_types
        ):
            raise TileError(
                f"Argument `{parameter.name}` must be a {parameter.dtype} tensor of rank {len(parameter.shape)}, "
                f"not {torch_name(argument.dtype)} of shape {tuple(argument.shape)}.",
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
    by_parameter = dict(buffers)
    for solution in solutions(parameters):
        argument = by_parameter[solution.tensor]
        values[solution.var] = (argument.shape if solution.field == "shape" else argument.stride())[solution.axis]
        values[solution.var] = size_of(solution.value, values)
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
            remedy = "Compute it with integer arithmetic from sizes that the shape of an input gives."
            raise TileError(
                f"The arguments do not give the shape of `{buffer.name}`.", buffer.location, remedy
            ) from None
        dtype = getattr(torch, buffer.torch_types[0])
        if buffer.strides == contiguous_strides(buffer.shape) or any(size == 0 for size in shape):
            outputs.append(torch.empty(shape, dtype=dtype, device=device))
        else:
            outputs.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
    return outputs
