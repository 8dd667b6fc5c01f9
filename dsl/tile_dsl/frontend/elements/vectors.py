"""Short vectors, such as a `bfloat16x2`. Each lane is a scalar of its own, which the device compiler packs again."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, ParamSpec, TypeVar

from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.values import Lanes, ScalarType, Value, constant, scalar

P = ParamSpec("P")
R = TypeVar("R")


def lanewise(function: Callable[P, R]) -> Callable[P, R]:
    """Lets a function of scalars take vectors too. Any other argument goes to every lane."""

    @functools.wraps(function)
    def apply(*arguments: Any, **keywords: Any) -> Any:
        if not any(isinstance(argument, Lanes) for argument in arguments):
            return function(*arguments, **keywords)
        given = [as_vector(item) if isinstance(item, Lanes) else item for item in arguments]
        counts = {len(item) for item in given if isinstance(item, Vector)}
        if len(counts) > 1:
            raise refuse(f"These vectors have {min(counts)} and {max(counts)} lanes.", "Give them equally many.")
        each = (
            [item.lanes[lane] if isinstance(item, Vector) else item for item in given] for lane in range(counts.pop())
        )
        of_scalars: Callable[..., Any] = function
        return Vector(of_scalars(*lane, **keywords) for lane in each)

    return apply


def _operator(function: Callable[..., Any], swap: bool = False) -> Callable[..., Any]:
    apply = lanewise(function)
    return (lambda self, other: apply(other, self)) if swap else (lambda self, *others: apply(self, *others))


class LanewiseOperators(Lanes):
    __array_ufunc__ = None

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, True)
    __and__, __rand__ = _operator(operator.and_), _operator(operator.and_, True)
    __or__, __ror__ = _operator(operator.or_), _operator(operator.or_, True)
    __xor__, __rxor__ = _operator(operator.xor), _operator(operator.xor, True)
    __lshift__, __rlshift__ = _operator(operator.lshift), _operator(operator.lshift, True)
    __rshift__, __rrshift__ = _operator(operator.rshift), _operator(operator.rshift, True)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __neg__, __abs__, __invert__ = _operator(operator.neg), _operator(abs), _operator(operator.invert)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)
    __hash__ = object.__hash__

    def astype(self, dtype: Any) -> Any:
        return ScalarType(dtype)(self)

    def __bool__(self) -> NoReturn:
        raise refuse("A scalar is needed here, not several elements.", "Index one, or use T.any_of or T.all_of.")


class Vector(LanewiseOperators):
    """With a `step`, it is a ramp: each lane is that much more than the one before."""

    place: Any = None  # the slice that it was read from, if it is a buffer's element

    def __init__(self, lanes: Iterable[Any], step: int | None = None) -> None:
        self.lanes = tuple(lane if isinstance(lane, Value) else Value(scalar(lane)) for lane in lanes)
        self.step = step

    @property
    def dtype(self) -> ScalarType:
        return ScalarType(f"{self.lanes[0].dtype}x{len(self)}")

    @property
    def description(self) -> str:
        return f"a {self.dtype} vector"

    def read_lanes(self) -> tuple[Value, ...]:
        return self.lanes

    def __len__(self) -> int:
        return len(self.lanes)

    def __iter__(self) -> Iterator[Value]:
        return iter(self.lanes)

    def __getitem__(self, lane: Any) -> Value:
        number = constant(lane, "A vector's lane")
        if not -len(self) <= number < len(self):
            raise refuse(f"A {self.dtype} has no lane {number}.", f"Count from 0 to {len(self) - 1}.")
        return self.lanes[number]


def as_vector(value: Any, count: int | None = None) -> Vector:
    """A vector, a slice or a tuple as a vector. A scalar goes to each of `count` lanes."""
    lanes = value.read_lanes() if isinstance(value, Lanes) else value
    vector = Vector(lanes if isinstance(lanes, tuple | list) else [value] * (count or 1))
    if count not in (None, len(vector)):
        raise refuse(f"This needs {count} lanes, not {len(vector)}.", "Check the lengths of the slices and vectors.")
    return vector
