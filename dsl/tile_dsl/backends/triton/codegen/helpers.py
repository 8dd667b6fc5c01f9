"""The small Triton functions that generated code may call. A module holds only those that it uses."""

from __future__ import annotations

import re

_TEXT = '''
def floor_divide(a, b):
    """Python's `//`. A zero divisor gives 0."""
    by = tl.where(b == 0, 1, b).to(b.dtype)
    quotient = a // by
    inexact = (quotient * by != a) & ((a < 0) != (by < 0))
    return tl.where(b == 0, 0, quotient - inexact.to(a.dtype)).to(a.dtype)


def floor_modulo(a, b):
    """Python's `%`. A zero divisor gives 0."""
    by = tl.where(b == 0, 1, b).to(b.dtype)
    remainder = a % by
    return tl.where((remainder != 0) & ((remainder < 0) != (by < 0)), remainder + by, remainder)


def truncated(x, least, greatest):
    """A float as the nearest integer of their type, towards zero. NaN gives 0."""
    is_low, is_high = x <= least.to(x.dtype), x >= greatest.to(x.dtype)
    inside = tl.where(is_low | is_high | (x != x), 0, x).to(least.dtype)
    return tl.where(is_low, least, tl.where(is_high, greatest, inside))


def opaque(pointer):
    """Triton would make a buffer load of a volatile one, and so drop the loop that waits on it."""
    return (pointer.to(tl.int64) & 0x7FFFFFFFFFFFFFFF).to(pointer.dtype)  # the casts alone would cancel


def any_lane(active):
    return tl.max(active.to(tl.int32), 0) != 0


def pick(block, chosen, axis: tl.constexpr, BITS: tl.constexpr):
    """The slice of `block` where `chosen` holds, bit for bit."""
    bits = tl.where(chosen, block.to(BITS, bitcast=True), 0)
    return tl.sum(bits, axis).to(BITS).to(block.dtype, bitcast=True)


def count_ones(x):
    """Of a uint64."""
    x = x - ((x >> 1) & 0x5555555555555555)
    x = (x & 0x3333333333333333) + ((x >> 2) & 0x3333333333333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101) >> 56


def bit_length(x):
    """Of a uint64."""
    for step in tl.static_range(6):
        x = x | (x >> (1 << step))
    return count_ones(x)


def max_nan(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


def min_nan(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


def from_float8_e5m2(byte):
    return (byte.to(tl.uint16) << 8).to(tl.float16, bitcast=True)


def from_float8_e4m3fn(byte):
    bits = byte.to(tl.uint16)
    magnitude = bits & 0x7F
    magnitude += (magnitude + 1) & 0x80  # only NaN carries, which fills the exponent
    moved = ((bits & 0x80) << 8) | (magnitude << 7)
    return moved.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0


def halved_as_fnuz(byte):
    """A float8_e4m3fn in the flavour whose bias is one higher, and whose NaN stands where negative zero does."""
    bits = tl.where((byte & 0x7F) == 0x7F, 0x80, tl.where(byte == 0x80, 0, byte))
    return bits.to(tl.uint8).to(tl.float8e4b8, bitcast=True)


def to_float8(x, MANTISSA: tl.constexpr, BIAS: tl.constexpr, GREATEST: tl.constexpr):
    """The byte nearest to a float32, ties to even. What is too large counts as GREATEST."""
    size = tl.minimum(tl.abs(x), GREATEST)
    bits = size.to(tl.int32, bitcast=True)
    rounded = (bits + ((1 << (22 - MANTISSA)) - 1) + ((bits >> (23 - MANTISSA)) & 1)) >> (23 - MANTISSA)
    # Adding a large power of two rounds a small number to a multiple of the least subnormal.
    subnormal = (size + 2.0 ** (24 - BIAS - MANTISSA)).to(tl.int32, bitcast=True) & 0xFF
    byte = tl.where(size < 2.0 ** (1 - BIAS), subnormal, rounded - ((127 - BIAS) << MANTISSA))
    return (tl.where(x != x, 0x7F, byte) | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
'''

HELPERS = {text[4 : text.index("(")]: text for text in _TEXT.strip().split("\n\n\n")}


def helpers_for(code: str) -> list[str]:
    """The definitions that `code` needs, directly or through each other."""
    needed: list[str] = []
    for name, text in reversed(HELPERS.items()):  # each calls only those above it
        if re.search(rf"\b{name}\b", code):
            needed.insert(0, f"@triton.jit\n{text}\n")
            code += text
    return needed
