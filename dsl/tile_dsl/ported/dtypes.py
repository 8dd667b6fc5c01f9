"""Questions about element types."""

from __future__ import annotations

from typing import Any

import torch

from tile_dsl.frontend.scalar_types import BYTE_FORMATS, NAMED_TYPES
from tile_dsl.frontend.values import ScalarType
from tile_dsl.ir.dtypes import BY_NAME

get_tvm_dtype = ScalarType
AnyDType = str | torch.dtype | type

# Kernels in the wild import these two, private though they are.
_all_dtypes = list(NAMED_TYPES)
_TORCH_DTYPE_TO_STR = {getattr(torch, name): name for name in map(str, (*BY_NAME, *BYTE_FORMATS))}


def resolve_torch_storage_dtype(value: Any) -> ScalarType:
    """The type of the tensors that hold it."""
    return ScalarType(ScalarType(value).as_torch())


def is_float4_e2m1fn(value: Any) -> bool:
    return ScalarType(value).is_float4_e2m1fn()


def is_float4_e2m1_unpacked(value: Any) -> bool:
    return ScalarType(value).is_float4_e2m1_unpacked()


def is_float4(value: Any) -> bool:
    return ScalarType(value).startswith("float4")


def is_f8f6f4_family(value: Any) -> bool:
    return ScalarType(value).startswith(("float4_", "float6_", "float8_"))
