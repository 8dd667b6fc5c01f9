"""Element types as users hold them."""

from __future__ import annotations

import numbers
from typing import Any

import torch

from tile_dsl.frontend.source import refuse
from tile_dsl.ir.dtypes import BY_NAME, DType

_ALIASES = {"float": "float32", "half": "float16", "double": "float64", "int": "int32", "long": "int64"}
_ALIASES |= {"short": "int16", "uint": "uint32"}
_ALIASES |= {"float8_e4m3": "float8_e4m3fn", "e4m3_float8": "float8_e4m3fn", "e5m2_float8": "float8_e5m2"}

PACKINGS = ("int4", "uint4", "float4_e2m1fn")  # types of buffers, not of values: see packed.py


class Pointer:
    """Annotates a tensor parameter that T.make_tensor will give a shape. As a dtype it is an address, an int64."""

    def __init__(self, dtype: Any = None, storage_scope: str = "global") -> None:
        """The arguments are hints."""


def find_dtype(dtype: Any) -> DType | None:
    if dtype is Pointer or isinstance(dtype, Pointer):
        return BY_NAME["int64"]
    if isinstance(dtype, torch.dtype):
        dtype = str(dtype).removeprefix("torch.")
    elif dtype is int or dtype is float or dtype is bool:
        dtype = dtype.__name__
    return BY_NAME.get(_ALIASES.get(dtype, dtype)) if isinstance(dtype, str) else None


def type_of_argument(value: Any) -> str:
    """The type of a scalar parameter with no annotation: that which a literal would have."""
    if isinstance(value, bool | torch.SymBool):
        return "bool"
    if isinstance(value, numbers.Integral):
        return "int32" if -(2**31) <= int(value) < 2**31 else "int64"
    return "int32" if isinstance(value, torch.SymInt) else "float32"


def find_packing(dtype: Any) -> str | None:
    return PACKINGS[PACKINGS.index(dtype)] if isinstance(dtype, str) and dtype in PACKINGS else None


def to_dtype(dtype: Any) -> DType:
    found = find_dtype(dtype)
    if find_packing(dtype):
        remedy = "Only contiguous tensors and tiles can be, and their elements are read as int32 or float32."
        raise refuse(f"This cannot be {dtype}.", remedy)
    if found is None:
        raise refuse(f"{dtype!r} is not a supported element type.", f"Use one of {', '.join(BY_NAME)}.")
    return found


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype)
    return found
