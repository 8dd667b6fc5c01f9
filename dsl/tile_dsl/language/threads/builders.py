"""TVM's names for the operators and constants. They are plain functions of values here."""

from __future__ import annotations

import operator
from typing import Any

from tile_dsl.frontend.control import logical_not
from tile_dsl.frontend.values import ScalarType, scalar
from tile_dsl.language.threads import bits, functions, scalars

Add, Sub, Mul, FloorDiv, FloorMod = operator.add, operator.sub, operator.mul, scalars.floordiv, scalars.floormod
EQ, NE, LT, LE, GT, GE = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge
And, Or, Not, Min, Max = scalars.all, scalars.any, logical_not, scalars.min, scalars.max


def Div(a: Any, b: Any) -> Any:
    """`/` of floats; of integers, rounded towards zero as in C."""
    return a / b if scalar(a).dtype.is_float or scalar(b).dtype.is_float else bits.truncdiv(a, b)


def Mod(a: Any, b: Any) -> Any:
    """The remainder of `T.Div`."""
    return functions.fmod(a, b) if scalar(a).dtype.is_float or scalar(b).dtype.is_float else bits.truncmod(a, b)


def IntImm(dtype: Any, value: Any) -> Any:
    """A constant of this type."""
    return ScalarType(dtype)(value)


FloatImm = IntImm
