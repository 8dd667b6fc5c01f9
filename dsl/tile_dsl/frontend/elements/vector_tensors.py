"""Buffers of vectors. The IR sees only their lanes, which lengthen the last axis."""

from __future__ import annotations

from typing import Any, NoReturn

from tile_dsl.frontend.elements.vectors import Vector
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.tensors import Element, Reference, Slice, Tensor
from tile_dsl.frontend.values import ScalarType, Value, as_python, integer


def lane_shape(shape: tuple[Any, ...], lanes: int) -> tuple[Any, ...]:
    return shape if lanes == 1 else (*shape[:-1], (shape[-1] if shape else 1) * lanes)


class VectorTensor(Tensor):
    def __init__(self, scalars: Tensor, lanes: int) -> None:
        *outer, last = scalars.shape
        super().__init__(scalars.buffer, (*outer, as_python(integer(last // lanes, "A size"))), scalars._frame)
        self.scalars, self.lanes = scalars, lanes

    @property
    def dtype(self) -> ScalarType:
        return ScalarType(f"{self.scalars.dtype}x{self.lanes}")

    @property
    def strides(self) -> tuple[Any, ...]:
        return (*(stride // self.lanes for stride in self.scalars.strides[:-1]), 1)

    def whole(self) -> Slice:
        return Slice(self.scalars, self.scalars.whole().spans, self.lanes)

    def __getitem__(self, key: Any) -> Any:
        keys = self._keys(key)
        lanes = self._lanes_at(keys)
        is_sliced = any(isinstance(key, slice) for key in keys)
        return Slice(lanes.tensor, lanes.spans, self.lanes) if is_sliced else VectorElement(lanes)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._lanes_at(self._keys(key)).write(value)

    def _lanes_at(self, keys: tuple[Any, ...]) -> Slice:
        *outer, last = keys
        if not isinstance(last, slice):
            last = last + self.shape[-1] if isinstance(last, int) and last < 0 else last
            last = slice(last, last + 1)
        start, stop = (None if end is None else end * self.lanes for end in (last.start, last.stop))
        lanes: Slice = self.scalars[(*outer, slice(start, stop, last.step))]
        return lanes


class VectorElement(Vector):
    """`buffer[indices]`: a vector, and for copies and atomics also a place."""

    def __init__(self, place: Slice) -> None:
        super().__init__(place.read_lanes())
        self.place = place


class _VariableValue(VectorElement):
    """As with a scalar variable, `v[0]` is the variable and not its first lane."""

    def __init__(self, tensor: VectorTensor) -> None:
        super().__init__(tensor.scalars.whole())
        self.tensor = tensor

    def __getitem__(self, key: Any) -> Any:
        if not (isinstance(key, int) and key == 0):
            raise refuse("A variable has only the index 0, which is all of it.", "Take a lane with T.extract_lane.")
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tensor[key] = value


class VectorVariable(Reference):
    tensor: VectorTensor

    def __init__(self, tensor: VectorTensor) -> None:
        self.tensor, self.point = tensor, ()

    def use(self) -> NoReturn:
        raise refuse(f"A scalar is needed here, not a {self.tensor.dtype} vector.", "Take one with T.extract_lane.")

    def read(self) -> Any:
        return _VariableValue(self.tensor)

    def write(self, value: Any) -> None:
        self.tensor[0] = value


def as_scalars(operand: Any, is_origin: bool = False) -> Any:
    """An operand of a copy or an atomic in terms of its lanes. An element that `is_origin` stands for a tile."""
    if isinstance(operand, VectorElement):
        starts: tuple[Value, ...] = tuple(span.start for span in operand.place.spans)
        return Element(operand.place.tensor, starts) if is_origin else operand.place
    return operand.scalars if isinstance(operand, VectorTensor) else operand
