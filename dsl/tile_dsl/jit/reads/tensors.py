"""The torch tensors that a trace reads. Its calls are watched, which tells a weight's shape from its values."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tile_dsl.compat.dispatcher import version_of
from tile_dsl.frontend.builder import active
from tile_dsl.frontend.source import refuse
from tile_dsl.jit.reads.checks import Checks
from tile_dsl.library.operator import PLAIN_TENSORS
from tile_dsl.library.schema import tensors_in

RANDOM_NUMBERS = (
    "This draws a random number while the kernel is traced, so every call would get the same one.",
    "Pass the number as an argument, or draw it in the kernel with T.rand.",
)
_DESCRIBING = {"__get__", "__len__", "size", "stride", "dim", "numel", "element_size", "storage_offset", "data_ptr"}
_DESCRIBING |= {"is_contiguous", "is_floating_point", "is_complex", "get_device"}
_DRAWING = {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial"}


class TensorWatch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int, torch.Tensor] = {}
        self._read: dict[int, torch.Tensor] = {}
        self._described: dict[tuple[Any, ...], torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _DRAWING and kwargs.get("generator") is None and active() is not None:
            raise refuse(*RANDOM_NUMBERS)
        result = func(*args, **kwargs)
        if name in _DESCRIBING and args and not isinstance(result, torch.Tensor):
            self._described[id(args[0]), func, args[1:], tuple(kwargs.items())] = args[0]
        else:
            self._read |= {
                key: item for key, item in _tensors(*args, *kwargs.values()).items() if key not in self._made
            }
            self._made |= _tensors(result)
        return result

    def add_to(self, checks: Checks, reached: Callable[[Any], bool]) -> None:
        """The kernel's own arguments are described too, but a path from outside does not lead to them."""
        for (_, method, arguments, keywords), tensor in self._described.items():
            if reached(tensor):
                checks.call(partial(_description, method, arguments, dict(keywords)), tensor)
        for tensor in self._read.values():
            checks.call(_Contents(), tensor)


def _tensors(*values: Any) -> dict[int, torch.Tensor]:
    return {id(tensor): tensor for tensor in tensors_in(values)}


def _description(method: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], tensor: torch.Tensor) -> Any:
    return method(tensor, *arguments, **keywords)


class _Contents:
    """Bytes, since the version counter misses writes through `.data`, NumPy and other libraries."""

    def __init__(self) -> None:
        self._data, self._version = b"", -1

    def __call__(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        version = version_of(tensor)
        if type(tensor) not in PLAIN_TENSORS or tensor.layout != torch.strided or tensor.is_meta:
            return tensor.dtype, tensor.shape, version
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():  # nothing may wait for the device
            return tensor.dtype, tensor.shape, self._data if version == self._version else None
        dense = tensor if tensor.is_cpu and tensor.is_contiguous() else tensor.detach().cpu().contiguous()
        self._data, self._version = ctypes.string_at(dense.data_ptr(), dense.nbytes), version
        return tensor.dtype, tensor.shape, self._data
