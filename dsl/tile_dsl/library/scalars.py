"""Floats that a compiled graph is not specialised on: symbolic ones, and 0-d tensors.

The dispatcher turns a `float` argument into a constant, so an op with floats has two more overloads. In both, a list
comes first with a tensor or None for each float, and the floats themselves are optional scalars.

- `dynamic` takes a number, perhaps symbolic, or else a tensor. Autograd works on this one.
- `host` is what torch.compile lowers that to if a value is on the host: a symbolic float becomes a CPU tensor, and its
  example stays behind for the fake. A CUDA graph would freeze such a value, so this overload is kept out of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tile_dsl.compat import dynamo
from tile_dsl.ir.errors import TileError
from tile_dsl.library.schema import Operand, Schema, tensors_in


def overload_schema(schema: Schema, overload: str) -> Schema:
    """The list is named after the overload, since torch cannot remove two overloads with the same signature."""
    operands = [replace(item, type="Scalar?") if item.is_float else item for item in schema.operands]
    required = [replace(item, default=...) for item in operands]
    return Schema((Operand(f"{overload}_floats", "Tensor?[]"), *required), schema.results)


def has_dynamic_float(floats: Sequence[int], arguments: Sequence[Any]) -> bool:
    """`floats` are the positions of the float operands. Dynamo traces this and `split`."""
    for position in floats:
        value = arguments[position]
        if not is_dynamo_compiling() and type(value) is float:  # Dynamo cannot take the type of a default
            continue
        if isinstance(value, torch.Tensor) or dynamo.is_symbolic_float(value):
            return True
    return False


def split(floats: Sequence[int], arguments: Sequence[Any]) -> list[Any]:
    """The arguments of the two overloads."""
    tensors = [arguments[position] if isinstance(arguments[position], torch.Tensor) else None for position in floats]
    rest = [None if at in floats and isinstance(value, torch.Tensor) else value for at, value in enumerate(arguments)]
    return [tensors, *rest]


def merged(op: str, schema: Schema, floats: Sequence[int], given: Sequence[Any], is_real: bool) -> tuple[Any, ...]:
    """The inverse of `split`."""
    tensors, *arguments = given
    for position, tensor in zip(floats, tensors, strict=True):
        if tensor is None:
            continue
        if tensor.dim() != 0:
            operand = schema.operands[position]
            message = (
                f"Argument `{operand.name}` of `{op}` must be a number, not a tensor of shape {tuple(tensor.shape)}."
            )
            raise TileError(message, operand.location, "Pass a float or a 0-d tensor, and check the arguments' order.")
        if arguments[position] is None:
            arguments[position] = tensor
        elif is_real:
            arguments[position] = tensor.item()
    return tuple(arguments)


def on_host(floats: Sequence[int], given: Sequence[Any]) -> list[Any] | None:
    """The arguments of `host` for those of `dynamic`; None if every value is a constant or on the op's device."""
    tensors, arguments = list(given[0]), list(given[1:])
    is_needed = any(item.is_cpu for item in tensors_in(tensors)) and not all(t.is_cpu for t in tensors_in(arguments))
    for slot, position in enumerate(floats):
        value: Any = arguments[position]
        if dynamo.is_symbolic_float(value):
            # torch.compile keeps a float symbolic only where it is an operand of tensor arithmetic.
            tensors[slot] = torch.ones((), dtype=torch.float64, device="cpu") * value
            arguments[position], is_needed = dynamo.example_of(value), True
    return [tensors, *arguments] if is_needed else None
