"""What kernels take from `tvm` that differs from the names of `T`: the builders of scalars, and targets."""

from __future__ import annotations

from typing import Any

from tile_dsl.frontend.tensors import Tensor as Buffer  # noqa: F401
from tile_dsl.frontend.values import ScalarType as DataType
from tile_dsl.frontend.values import Value, scalar
from tile_dsl.targets.selection import resolve_target as Target  # noqa: F401


def const(value: Any, dtype: Any = None) -> Any:
    return Value(scalar(value)) if dtype is None else DataType(dtype)(value)


def convert(value: Any) -> Any:
    return [convert(item) for item in value] if isinstance(value, list | tuple) else const(value)


def indexdiv(a: Any, b: Any) -> Any:
    return a // b


def indexmod(a: Any, b: Any) -> Any:
    return a % b
