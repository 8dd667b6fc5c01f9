"""Element types as users hold them."""

from __future__ import annotations

import numbers
import re
from typing import Any

import torch

from tile_dsl.frontend.source import refuse
from tile_dsl.ir.dtypes import BY_NAME, PACKINGS, DType

_ALIASES = {"float": "float32", "half": "float16", "double": "float64", "int": "int32", "long": "int64"}
_ALIASES |= {"short": "int16", "uint": "uint32"}
_ALIASES |= {"float8_e4m3": "float8_e4m3fn", "e4m3_float8": "float8_e4m3fn", "e5m2_float8": "float8_e5m2"}
_ALIASES |= {"handle": "int64"}

BYTE_FORMATS = ("float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz")
FORMATS = (*PACKINGS, *BYTE_FORMATS)  # stored as codes: see elements/formats.py
UNPACKED_FP4 = "float4_e2m1_unpacked"  # one to a byte, in Blackwell's shared memory
# TileLang names these too, so a program may mention them. Nothing here can hold one.
ABSENT_TYPES = ("float8_e3m4", "float8_e4m3b11fnuz", "float6_e2m3fn", "float6_e3m2fn", UNPACKED_FP4)
_SCALARS = (*BY_NAME, *FORMATS, *ABSENT_TYPES, "tfloat32", "float8_e4m3")
_VECTORS = (f"{name}x{2**bits}" for name in _SCALARS if name != UNPACKED_FP4 for bits in range(1, 7))
NAMED_TYPES = (*map(str, _SCALARS), *_VECTORS)
_ALIASES[f"custom[{UNPACKED_FP4}]8"] = UNPACKED_FP4


class Pointer:
    """Annotates a tensor parameter that T.make_tensor will give a shape. As a dtype it is an address, an int64."""

    def __init__(self, dtype: Any = None, storage_scope: str = "global") -> None:
        """The arguments are hints."""


def find_dtype(dtype: Any) -> DType | None:
    if dtype is Pointer or isinstance(dtype, Pointer):
        return BY_NAME["int64"]
    name = _spelt(dtype)
    return BY_NAME.get("float32" if name == "tfloat32" else name)


def torch_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _spelt(dtype: Any) -> str:
    if isinstance(dtype, torch.dtype):
        return torch_name(dtype).replace("_x2", "x2")
    if dtype is int or dtype is float or dtype is bool:
        dtype = dtype.__name__
    return _ALIASES.get(dtype, str.__str__(dtype)) if isinstance(dtype, str) else ""


def split_lanes(dtype: Any) -> tuple[Any, int]:
    """The type of a vector's lanes, and their number; 1 for any other type."""
    match = re.fullmatch(r"(\w+)x(\d+)", _spelt(dtype))
    return (match[1], int(match[2])) if match else (dtype, 1)


def type_name(dtype: Any) -> str:
    """The one spelling of any type."""
    base, lanes = split_lanes(dtype)
    name = _spelt(base) if _spelt(base) in (*FORMATS, *ABSENT_TYPES, "tfloat32") else str(to_dtype(base))
    return name if lanes == 1 else f"{name}x{lanes}"


def type_of_argument(value: Any) -> str:
    """The type of a scalar parameter with no annotation: that which a literal would have."""
    if isinstance(value, bool | torch.SymBool):
        return "bool"
    if isinstance(value, numbers.Integral):
        return "int32" if -(2**31) <= int(value) < 2**31 else "int64"
    return "int32" if isinstance(value, torch.SymInt) else "float32"


def find_format(dtype: Any) -> str | None:
    return name if (name := _spelt(dtype)) in FORMATS else None


def to_dtype(dtype: Any) -> DType:
    found = find_dtype(dtype)
    if found is None and (find_format(dtype) or split_lanes(dtype)[1] > 1):
        raise refuse(f"This cannot be {dtype}.", "Only buffers, variables and casts can be. Use int32 or float32 here.")
    if found is None:
        raise refuse(f"{dtype!r} is not a supported element type.", f"Use one of {', '.join([*BY_NAME, *FORMATS])}.")
    return found


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype)
    return found
