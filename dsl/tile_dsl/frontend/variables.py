"""The variables that the tracer makes by itself, to carry a value out of a branch or round a loop."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tile_dsl.frontend.builder import Builder
from tile_dsl.frontend.source import here
from tile_dsl.frontend.tensors import Reference, Tensor
from tile_dsl.frontend.values import Provisional, Value, is_literal, is_rounded, scalar
from tile_dsl.ir.dtypes import DType, float32, float64, int64, promote
from tile_dsl.ir.expr import Expr, cast, tile_buffer
from tile_dsl.ir.stmt import Allocate


@dataclass(frozen=True)
class VariableType:
    dtype: DType
    is_provisional: bool = False
    is_rounded: bool = False
    literal: float | None = None

    @staticmethod
    def of(value: Any) -> VariableType:
        dtype = value._expr.dtype if isinstance(value, Value) else scalar(value).dtype
        is_provisional = isinstance(value, Provisional) or (is_literal(value) and dtype.is_float)
        return VariableType(dtype, is_provisional, is_rounded(value), float(value) if is_literal(value) else None)

    @staticmethod
    def common(types: Iterable[VariableType]) -> VariableType:
        """One shifted integer has bits to keep, but one real float settles the precision."""
        types = list(types)
        dtype = reduce(promote, (each.dtype for each in types))
        if dtype.is_float and any(each.dtype.is_integer and each.literal is None for each in types):
            if all(math.isinf(each.literal or 0) for each in types if each.dtype.is_float):
                return VariableType(float64)  # the best of some integers, which float32 would round
            if dtype.bits < 32:
                return VariableType(float32)
        same = [each.is_provisional for each in types if each.dtype.is_float == dtype.is_float]
        is_provisional = all(same) if dtype.is_float else any(same) and dtype.bits < 32
        return VariableType(dtype, is_provisional, is_provisional and any(each.is_rounded for each in types))


class _Twins(Reference):
    """Holds a provisional value twice: in its default type, and in 64 bits. One that is not read costs nothing."""

    def __init__(self, default: Reference, wide: Reference, kind: VariableType) -> None:
        super().__init__(default.tensor, ())
        self._wide, self._kind = wide, kind

    def read(self) -> Provisional:
        default, wide, kind = super().read(), self._wide.read(), self._kind

        def redo(wanted: DType) -> Expr:
            is_precise = not kind.dtype.is_float or wanted == float64 or (wanted.is_integer and not kind.is_rounded)
            return cast((wide if is_precise else default).use(), wanted)

        value = Provisional(default.use(), redo, None, ())
        value.is_rounded, value.variable = kind.is_rounded, self
        return value

    def write(self, value: Any) -> None:
        value = value.read() if isinstance(value, Reference) else value
        self._wide.write(value)
        super().write(value)


def variable(builder: Builder, name: str, kind: VariableType) -> Reference:
    """It starts at 0."""
    if kind.is_provisional:
        default, wide = (VariableType(dtype) for dtype in (kind.dtype, float64 if kind.dtype.is_float else int64))
        return _Twins(variable(builder, name, default), variable(builder, f"{name}_wide", wide), kind)
    buffer = tile_buffer(name, (), kind.dtype, "local", here())
    builder.emit(Allocate(buffer))
    result = Reference(Tensor(buffer, (), builder.frame), ())
    result.write(0)
    return result
