"""Tensor annotations, and the arguments that they turn into buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from tile_dsl.frontend import limits
from tile_dsl.frontend.builder import Builder, Frame, current
from tile_dsl.frontend.elements.coded import CodedTensor, byte_shape, byte_strides
from tile_dsl.frontend.elements.vector_tensors import VectorTensor, lane_shape
from tile_dsl.frontend.scalar_types import find_dtype, find_format, split_lanes, to_dtype, torch_name, type_name
from tile_dsl.frontend.source import beyond_limit, here, refuse
from tile_dsl.frontend.tensors import Tensor
from tile_dsl.frontend.values import ScalarType, Value, describe, integer
from tile_dsl.ir.dtypes import PACKINGS, DType, int64
from tile_dsl.ir.errors import Location, ProgramError
from tile_dsl.ir.expr import Buffer, Expr, Var, contiguous_strides, known_int
from tile_dsl.ir.sizes import size_of, solved_for
from tile_dsl.ir.visit import variables

Probe = tuple[str, str, int]  # a parameter, "shape" or "stride", and an axis


class Retrace(Exception):
    """The trace learned what it needed from its start, such as the value of a T.const, and so starts again."""


@dataclass(frozen=True, eq=False)
class TensorType:
    """The value of `T.Tensor(...)`. A size of `int` takes the argument's. Sizes and strides count a vector's lanes."""

    shape: tuple[Any, ...]
    dtype: DType
    strides: tuple[Any, ...] | None = None
    format: str = ""  # the type of the elements that `shape` counts, if `dtype` is only that of their bytes
    is_pointer: bool = False
    lanes: int = 1
    is_tf32: bool = False

    @staticmethod
    def of(shape: Any, dtype: Any, strides: Any = None) -> TensorType:
        sizes, steps = as_shape(shape), None if strides is None else as_shape(strides)
        base, lanes = split_lanes(dtype)
        if steps is not None and len(sizes) != len(steps):
            raise refuse(f"There are {len(steps)} strides for {len(sizes)} axes.", "Give one stride for each axis.")
        if steps and lanes > 1:
            if not (isinstance(steps[-1], int) and steps[-1] == 1):
                raise refuse("The last stride of a tensor of vectors must be 1.", "Declare its lanes as an axis.")
            steps = (*(step * lanes for step in steps[:-1]), 1)
        format = find_format(base) or ""
        stored = to_dtype("uint8" if format else base)
        return TensorType(lane_shape(sizes, lanes), stored, steps, format, False, lanes, type_name(base) == "tfloat32")

    @property
    def stored_shape(self) -> tuple[Any, ...]:
        return byte_shape(self.shape, self.format)

    @property
    def stored_strides(self) -> tuple[Any, ...] | None:
        return self.strides and byte_strides(self.strides, self.format)

    def example(self) -> torch.Tensor:
        """A tensor of this type, with no memory."""
        dtype = ScalarType(self.format or self.dtype).as_torch()
        if self.format in PACKINGS or not all(isinstance(size, int) for size in (*self.shape, *(self.strides or ()))):
            raise refuse("Only a type with constant sizes and whole bytes can stand for a tensor.", "Pass the tensor.")
        like = torch.empty(self.shape, dtype=dtype, device="meta")
        return (
            like if self.strides is None else torch.empty_strided(self.shape, self.strides, dtype=dtype, device="meta")
        )

    def tensor(self, buffer: Buffer, frame: Frame) -> Tensor:
        """What the user sees of a buffer of this type."""
        tensor = Tensor(buffer, self.stored_shape, frame, self.is_tf32)
        tensor = CodedTensor(tensor, self.shape, self.format) if self.format else tensor
        return VectorTensor(tensor, self.lanes) if self.lanes > 1 else tensor


@dataclass(frozen=True, eq=False)
class TensorListType:
    """The value of `T.TensorList(...)`. `view` makes what the kernel sees, given the list's argument."""

    dtype: DType
    shape: tuple[int, ...] | None
    like: str | None
    view: Callable[[ListArgument], Any]


class PointedAt(Buffer):
    """What T.make_tensor makes of a pointer parameter."""


def as_shape(shape: Any) -> tuple[Any, ...]:
    sizes = tuple(shape) if isinstance(shape, list | tuple) else (shape,)
    if len(sizes) > limits.RANK:
        raise beyond_limit(f"A buffer can have {limits.RANK} axes, not {len(sizes)}.", "Merge some of its axes.")
    return sizes


def size_expressions(sizes: tuple[Any, ...], what: str) -> tuple[Expr, ...]:
    exprs = tuple(integer(size, what) for size in sizes)
    for expr in exprs:
        if (known_int(expr) or 0) < 0:
            raise refuse(f"{what} cannot be negative, and this one is {known_int(expr)}.", "Check how it is computed.")
    return exprs


def global_tensor(builder: Builder, name: str, kind: TensorType, location: Location | None) -> Tensor:
    shape = size_expressions(kind.stored_shape, "A size")
    steps = kind.stored_strides
    strides = contiguous_strides(shape) if steps is None else size_expressions(steps, "A stride")
    host = list(builder.frame.chain())[-1]
    shape, strides = (tuple(map(builder.expanded, sizes)) for sizes in (shape, strides))
    buffer = (PointedAt if kind.is_pointer else Buffer)(name, shape, kind.dtype, "global", strides, location)
    if kind.format:
        is_plain = kind.format in PACKINGS and kind.lanes == 1 and not builder.is_tilelang
        returned_as = "" if is_plain else torch_name(ScalarType(kind.format).as_torch())
        buffer = replace(buffer, holds=kind.format, returned_as=returned_as)
    return kind.tensor(buffer, host)


class Argument:
    """A tensor argument that has not met its annotation yet. Whatever is read from it specialises the kernel."""

    def __init__(self, name: str, example: torch.Tensor | None, probes: set[Probe]) -> None:
        self.name, self._example, self._probes = name, example, probes
        self.description = f"the parameter `{name}`, which has not been annotated yet"
        self.tensor: Tensor | None = None

    @property
    def example(self) -> torch.Tensor:
        if self._example is None:
            raise refuse(f"This needs to see the tensor `{self.name}`.", f"Pass `{self.name}` to `compile`.")
        return self._example

    @property
    def dtype(self) -> ScalarType:
        found = find_dtype(self.example.dtype) or find_format(split_lanes(self.example.dtype)[0])
        if found is None:
            raise refuse(f"Argument `{self.name}` is {self.example.dtype}, which is not supported.", "Convert it.")
        return ScalarType(self.example.dtype)

    @property
    def ndim(self) -> int:
        return self.example.ndim

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self._probe("shape", axis) for axis in range(self.ndim))

    @property
    def strides(self) -> tuple[Any, ...]:
        return tuple(self._probe("stride", axis) for axis in range(self.ndim))

    def __getitem__(self, *_: Any) -> NoReturn:
        raise refuse(
            f"`{self.name}` is used before its annotation.",
            f"Put `{self.name}: T.Tensor(...)` above this, or for a pointer use T.make_tensor.",
        )

    __setitem__ = __getitem__

    def _probe(self, field: str, axis: int) -> Any:
        self._probes.add((self.name, field, axis))
        size = self._measure(field, axis)
        return size if current().mode == "symbolic" else int(size)

    def _measure(self, field: str, axis: int) -> Any:
        return self.example.shape[axis] if field == "shape" else self.example.stride(axis)

    def declare(self, kind: Any, location: Location | None = None) -> Tensor:
        builder, location = current(), location or here()
        if not isinstance(kind, TensorType):
            raise ProgramError(
                f"The annotation of `{self.name}` is {describe(kind)}.", location, "Write T.Tensor(shape, dtype)."
            )
        if builder.frame.is_control_flow:
            raise refuse("A parameter cannot be annotated under run-time control flow.", "Move it above T.Kernel.")
        if self._example is not None and not kind.is_pointer:
            self._check(kind, location)
        is_packed = kind.format in PACKINGS
        shape = self._resolve(builder, "shape", kind.shape, is_packed)
        strides = None if kind.strides is None else self._resolve(builder, "stride", kind.strides, is_packed)
        if builder.sizes is not None and any(name in builder.sizes for name in builder.unknown_sizes.values()):
            raise Retrace
        self.tensor = global_tensor(builder, self.name, replace(kind, shape=shape, strides=strides), location)
        for size in (*self.tensor.buffer.shape, *(self.tensor.buffer.strides if strides else ())):
            if isinstance(size, Var):
                builder.ranges.bind_size(size)
        return self.tensor

    def _check(self, kind: TensorType, location: Location | None) -> None:
        example = self.example
        if example.ndim != len(kind.shape):
            raise ProgramError(
                f"Argument `{self.name}` has shape {tuple(example.shape)}, but must have rank {len(kind.shape)}.",
                location,
                "Reshape it, or change the annotation.",
            )
        if kind.format:
            if example.dtype not in (
                ScalarType(kind.format).as_torch(),
                torch.uint8,
                *[torch.int8] * (kind.format in PACKINGS),
            ):
                message = f"Argument `{self.name}` is {example.dtype}, but {kind.format} is passed as its bytes."
                raise ProgramError(message, location, "Pass the tensor's `.view(torch.uint8)`.")
        elif find_dtype(example.dtype) != kind.dtype:
            raise ProgramError(
                f"Argument `{self.name}` is {torch_name(example.dtype)}, but must be {kind.dtype}.",
                location,
                f"Convert it with `.to(torch.{kind.dtype})`, or annotate it with `{self.name}.dtype`.",
            )

    def _resolve(self, builder: Builder, field: str, sizes: tuple[Any, ...], is_packed: bool) -> tuple[Any, ...]:
        """Gives a value to each T.const that a size shows; when only shapes are wanted, to each T.dynamic too."""
        resolved = []
        for axis, size in enumerate(sizes):
            factor = 2 if is_packed and (axis == len(sizes) - 1) == (field == "shape") else 1
            resolved.append(self._probe(field, axis) * factor if size is int else size)
            if not isinstance(size, Value) or builder.sizes is None or self._example is None:
                continue
            expr = size.use()
            var = next(iter(names)) if len(names := variables(expr)) == 1 else None
            if var is None or (value := solved_for(var, expr, var)) is None:
                continue
            if var in builder.unknown_sizes:
                builder.sizes.setdefault(
                    builder.unknown_sizes[var], size_of(value, {var: self._probe(field, axis) * factor})
                )
            elif builder.shapes_only:
                known = builder.symbolic_sizes if expr is var and factor == 1 else builder.solved_sizes
                known.setdefault(var, size_of(value, {var: self._measure(field, axis) * factor}))
        return tuple(resolved)

    def declare_as_given(self, location: Location | None) -> Tensor:
        return self.declare(TensorType.of(self.shape, self.dtype), location)


class ListArgument(Argument):
    """A list of tensors. The program takes a table of them, as `tensor`, and the number of all their elements.

    Each row of the table has a tensor's address, its number of elements, and that of the tensors before it.
    """

    def __init__(self, name: str, tensors: Sequence[torch.Tensor]) -> None:
        # Only the dtype may be looked at, since one program serves every length and size.
        super().__init__(name, torch.empty(0, dtype=tensors[0].dtype if tensors else None, device="meta"), set())
        self.tensors, self.total = tensors, Var(f"{name}_numel", int64)

    def _probe(self, field: str, axis: int) -> NoReturn:
        raise refuse(f"`{self.name}` is a list of tensors, and has no {field}.", f"Use `{self.name}[index].shape`.")

    def declare(self, kind: Any, location: Location | None = None) -> Any:
        builder, location = current(), location or here()
        if not isinstance(kind, TensorListType):
            message = f"The annotation of `{self.name}` is {describe(kind)}."
            raise ProgramError(message, location, "Write T.TensorList(dtype).")
        count = Var(f"{self.name}_count")
        self.tensor = global_tensor(builder, self.name, TensorType((Value(count), 3), int64), location)
        builder.ranges.bind_size(count)
        builder.symbolic_sizes |= {count: len(self.tensors), self.total: sum(item.numel() for item in self.tensors)}
        self.kind, self.location = kind, location
        self.declared = kind.view(self)
        return self.declared
