"""Arguments for `T.ptr` parameters, which may have any shape and type if they hold enough bytes."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from tile_dsl.frontend.arguments import PointedAt
from tile_dsl.frontend.scalar_types import torch_dtype
from tile_dsl.ir.errors import TileError
from tile_dsl.ir.expr import Buffer, Var
from tile_dsl.ir.sizes import size_of
from tile_dsl.jit.shapes import bind_sizes
from tile_dsl.targets.selection import default_device

Launch = Callable[..., list[torch.Tensor]]


_ANY_SIZE = 2**46  # an address says nothing of how much lies behind it


def tensors_at_addresses(positions: Sequence[int], arguments: tuple[Any, ...], target: str | None) -> tuple[Any, ...]:
    """Each integer at one of the `positions`, such as a `data_ptr()`, as the bytes that start there."""
    addresses = [position for position in positions if type(arguments[position]) is int]
    if not addresses:
        return arguments
    device = next((item.device for item in arguments if isinstance(item, torch.Tensor)), None) or default_device(target)
    given = list(arguments)
    for position in addresses:
        if (address := arguments[position]) < mmap.PAGESIZE:
            raise TileError(f"Argument {position} is {address}, which is no address.", remedy="Pass the tensor itself.")
        if device.type == "cpu":
            given[position] = torch.frombuffer((ctypes.c_uint8 * _ANY_SIZE).from_address(address), dtype=torch.uint8)
        else:
            interface = {"shape": (_ANY_SIZE,), "typestr": "|u1", "data": (address, False), "version": 2}
            given[position] = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
    return tuple(given)


def taking_pointers(launch: Launch, inputs: Sequence[Buffer | Var]) -> Launch:
    """`launch`, with each such argument first viewed as the tensor that the kernel makes of it."""
    if not any(isinstance(parameter, PointedAt) for parameter in inputs):
        return launch

    def viewed(parameter: Buffer | Var, argument: Any, values: dict[Var, Any]) -> Any:
        if not isinstance(parameter, PointedAt) or not isinstance(argument, torch.Tensor):
            return argument
        try:
            shape = [size_of(size, values) for size in parameter.shape]
            strides = [size_of(stride, values) for stride in parameter.strides]
        except KeyError:  # it gives sizes itself, so it must be as declared
            return argument
        span = 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        dtype = torch_dtype(parameter.dtype)
        if argument.dtype == dtype and (list(argument.shape), list(argument.stride())) == (shape, strides):
            return argument
        if not argument.is_contiguous() or argument.nbytes < span * dtype.itemsize:
            raise TileError(
                f"`{parameter.name}` is used as {parameter.dtype} of shape {tuple(shape)}, which a "
                f"{'' if argument.is_contiguous() else 'strided '}tensor of {argument.nbytes} bytes cannot be.",
                parameter.location,
                "Pass a contiguous tensor that is at least that large.",
            )
        return (
            argument.detach().view(-1).view(torch.uint8)[: span * dtype.itemsize].view(dtype).as_strided(shape, strides)
        )

    def run(*arguments: Any) -> list[torch.Tensor]:
        pairs = list(zip(inputs, arguments, strict=True))
        given = {
            parameter: argument
            for parameter, argument in pairs
            if isinstance(parameter, Var) or (type(parameter) is Buffer and isinstance(argument, torch.Tensor))
        }
        values = bind_sizes(list(given), list(given.values()))
        return launch(*(viewed(*pair, values) for pair in pairs))

    return run
