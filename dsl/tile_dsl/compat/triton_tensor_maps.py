"""Gives Triton 3.6 NVIDIA's workaround for a fault of Blackwell's drivers, which later versions apply themselves.

The driver sets bit 85 in the tensor map of a small tensor that has gaps, and TMA may then fault past its end.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

_SMALL_BYTES = 128 * 1024
_MAP_BYTES = 128  # and its alignment, in an object that holds nothing else


@cache
def mend_tensor_maps() -> None:
    import triton

    utilities = triton.runtime.driver.active.utils
    if triton.__version__.startswith("3.6."):
        utilities.fill_tma_descriptor = partial(mended, utilities.fill_tma_descriptor)


def mended(fill: Callable[..., Any], *arguments: Any) -> Any:
    made = fill(*arguments)
    _, _, element_bytes, _, _, sizes, strides, _ = arguments
    span = element_bytes * (1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)))
    if span < _SMALL_BYTES and type(made).__basicsize__ == 2 * _MAP_BYTES:
        (ctypes.c_uint64 * 2).from_address(id(made) + _MAP_BYTES)[1] &= ~(1 << 21)
    return made
