"""Counter-based random numbers: pure functions of a seed and a position, the same on every back end."""

from __future__ import annotations

from typing import Any

from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.values import Value, numeric
from tile_dsl.ir.dtypes import DType, float32, uint32, uint64
from tile_dsl.ir.expr import Expr, binary, cast, const

# From Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_FLOAT_DIGITS = 24


def _bits(value: Any, dtype: DType, what: str) -> Expr:
    expr = numeric(value)
    if expr.dtype.is_float:
        raise refuse(f"{what} must be an integer, not {expr.dtype}.", "Draw seeds with torch.randint.")
    return cast(expr, dtype)


def _halves(value: Expr) -> tuple[Expr, Expr]:
    return cast(value, uint32), cast(binary(">>", value, const(32, uint64)), uint32)


def philox(seed: Any, c0: Any, c1: Any = 0, c2: Any = 0, c3: Any = 0) -> tuple[Value, ...]:
    """Four random uint32 values: Philox 4x32-10 of the low 32 bits of four counters, under a 64-bit seed."""
    builder = in_kernel("T.philox")
    key = _halves(builder.let("seed", _bits(seed, uint64, "A seed")))
    words = [builder.let("counter", _bits(counter, uint32, "A counter")) for counter in (c0, c1, c2, c3)]
    for number in range(_ROUNDS):
        (low_0, high_0), (low_1, high_1) = (
            _halves(builder.let("product", cast(word, uint64) * const(multiplier, uint64)))
            for word, multiplier in zip(words[::2], _MULTIPLIERS, strict=True)
        )
        key_0, key_1 = (half + const(number * step % 2**32, uint32) for half, step in zip(key, _KEY_STEPS, strict=True))
        mixed_0 = builder.let("mixed", binary("^", binary("^", high_1, words[1]), key_0))
        mixed_1 = builder.let("mixed", binary("^", binary("^", high_0, words[3]), key_1))
        words = [mixed_0, low_1, mixed_1, low_0]
    return tuple(Value(word) for word in words)


def rand(seed: Any, position: Any) -> Value:
    """A float32 drawn evenly from [0, 1). Each 64-bit position gives an independent one."""
    low, high = _halves(_bits(position, uint64, "A position"))
    word = philox(seed, Value(low), Value(high))[0]
    return Value(cast((word >> 32 - _FLOAT_DIGITS).use(), float32)) * 2.0**-_FLOAT_DIGITS
