"""A kernel's parameters, as a function that makes inputs sees them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from tile_dsl.ir.evaluate import known_value
from tile_dsl.ir.expr import Buffer, Expr, Var
from tile_dsl.ir.visit import variables


@dataclass(frozen=True)
class KernelParam:
    """A tensor or a scalar. A size or stride that is known only at run time is an expression, not an int."""

    dtype: str
    shape: list[int | Expr] = field(hash=False)
    name: str = ""
    strides: list[int | Expr] | None = field(default=None, hash=False)
    is_tensor: bool = True

    @staticmethod
    def of(parameter: Buffer | Var) -> KernelParam:
        if isinstance(parameter, Var):
            return KernelParam(parameter.dtype, [], parameter.name, is_tensor=False)
        return KernelParam(parameter.dtype, [*parameter.shape], parameter.name, [*parameter.strides]).sized({})

    @staticmethod
    def declared(tensor: Buffer) -> KernelParam:
        if not tensor.is_packed:
            return KernelParam.of(tensor)
        shape, strides = [*tensor.shape[:-1], tensor.shape[-1] * 2], [stride * 2 for stride in tensor.strides[:-1]]
        return KernelParam(tensor.holds, [*shape], tensor.name, [*strides, tensor.strides[-1]]).sized({})

    def sized(self, sizes: Mapping[str, int]) -> KernelParam:
        """With these values for the run-time sizes of those names."""
        strides = self.strides and [_value(stride, sizes) for stride in self.strides]
        return replace(self, shape=[_value(size, sizes) for size in self.shape], strides=strides)

    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    def is_scalar(self) -> bool:
        return not self.is_tensor

    def is_unsigned(self) -> bool:
        return self.dtype.startswith("uint")

    def is_float8(self) -> bool:
        return self.dtype.startswith("float8")

    def is_boolean(self) -> bool:
        return self.dtype == "bool"


def _value(size: int | Expr, sizes: Mapping[str, int]) -> int | Expr:
    if not isinstance(size, Expr):
        return size
    value = known_value(size, {var: sizes[var.name] for var in variables(size) if var.name in sizes})
    return size if value is None else int(value)
