"""The 8-bit float types by their formats."""

from __future__ import annotations

from typing import Any

import torch

from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.values import ScalarType

__all__ = ["determine_fp8_type", "determine_torch_fp8_type"]


def determine_fp8_type(fp8_format: str = "e4m3", device: Any = None) -> ScalarType:
    """The type for "e4m3" or "e5m2". It is the same on every device."""
    if fp8_format not in ("e4m3", "e5m2"):
        raise refuse(f"{fp8_format!r} is not an 8-bit float format.", 'Use "e4m3" or "e5m2".')
    return ScalarType(f"float8_{fp8_format}")


def determine_torch_fp8_type(fp8_format: str = "e4m3", device: Any = None) -> torch.dtype:
    """`determine_fp8_type`, as torch's dtype."""
    return determine_fp8_type(fp8_format).as_torch()
