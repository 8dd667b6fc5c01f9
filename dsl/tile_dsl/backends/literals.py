"""Float32 constants, as generated source writes them."""

from __future__ import annotations

import ctypes
import math
import struct


def as_float32(value: float) -> float:
    return ctypes.c_float(value).value


def on_the_way_to_narrow(value: float) -> float:
    """A float32 that rounds to any narrower float as `value` itself does: it is never a tie that `value` is not."""
    near = as_float32(value)
    (bits,) = struct.unpack("I", struct.pack("f", near))
    if near == value or bits % 2**12 or not math.isfinite(near):
        return near
    return float(struct.unpack("f", struct.pack("I", bits + (1 if abs(value) > abs(near) else -1)))[0])


def shortest_float32(value: float) -> str:
    """The fewest digits that read back as `value`, which is a finite float32."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return repr(next(candidate for candidate in candidates if as_float32(candidate) == value))
