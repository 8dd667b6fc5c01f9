"""Tensor annotations, and the arguments that they turn into buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from tile_dsl.frontend import limits
from tile_dsl.frontend.builder import Builder, current
from tile_dsl.frontend.scalar_types import find_dtype, find_packing, to_dtype
from tile_dsl.frontend.source import beyond_limit, here, refuse
from tile_dsl.frontend.tensors import Tensor
from tile_dsl.frontend.values import ScalarType, Value, describe, integer
from tile_dsl.frontend.views.packed import PackedTensor, byte_shape
from tile_dsl.ir.dtypes import DType, int64
from tile_dsl.ir.errors import Location, ProgramError
from tile_dsl.ir.expr import Buffer, Expr, Var, contiguous_strides, known_int
from tile_dsl.ir.visit import variables

Probe = tuple[str, str, int]  # a parameter, "shape" or "stride", and an axis


class Retrace(Exception):
    """The trace learned what it needed from its start, such as the value of a T.const, and so starts again."""


@dataclass(frozen=True, eq=False)
class TensorType:
    """The value of `T.Tensor(...)`. A size of `int` takes the argument's."""

    shape: tuple[Any, ...]
    dtype: DType
    strides: tuple[Any, ...] | None = None
    packing: str | None = None  # the type of the elements that `shape` counts, if `dtype` is only that of their bytes
    is_pointer: bool = False

    @staticmethod
    def of(shape: Any, dtype: Any, strides: Any = None) -> TensorType:
        sizes, packing = as_shape(shape), find_packing(dtype)
        if strides is None:
            return TensorType(sizes, to_dtype("uint8" if packing else dtype), packing=packing)
        steps = as_shape(strides)
        if len(sizes) != len(steps):
            raise refuse(f"There are {len(steps)} strides for {len(sizes)} axes.", "Give one stride for each axis.")
        return TensorType(sizes, to_dtype(dtype), steps)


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
    if kind.packing:
        storage = global_tensor(builder, name, replace(kind, shape=byte_shape(kind.shape), packing=None), location)
        return PackedTensor(storage, kind.shape, kind.packing)
    shape = size_expressions(kind.shape, "A size")
    strides = contiguous_strides(shape) if kind.strides is None else size_expressions(kind.strides, "A stride")
    host = list(builder.frame.chain())[-1]
    shape, strides = (tuple(map(builder.expanded, sizes)) for sizes in (shape, strides))
    buffer = (PointedAt if kind.is_pointer else Buffer)(name, shape, kind.dtype, "global", strides, location)
    return Tensor(buffer, kind.shape, host)


def _is_run_time(builder: Builder, size: Any) -> bool:
    return isinstance(size, Value) and not variables(size.use()) & builder.unknown_sizes.keys()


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
        found = find_dtype(self.example.dtype)
        if found is None:
            raise refuse(f"Argument `{self.name}` is {self.example.dtype}, which is not supported.", "Convert it.")
        return ScalarType(found)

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
        shape = self._resolve(builder, "shape", kind.shape, 2 if kind.packing else 1)
        strides = None if kind.strides is None else self._resolve(builder, "stride", kind.strides)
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
        if kind.packing and example.dtype != torch.uint8:
            message = f"Argument `{self.name}` is {example.dtype}, but {kind.packing} is passed as uint8 pairs."
            raise ProgramError(message, location, "Pass the packed tensor's `.view(torch.uint8)`.")
        if find_dtype(example.dtype) != kind.dtype:
            raise ProgramError(
                f"Argument `{self.name}` is {str(example.dtype).removeprefix('torch.')}, but must be {kind.dtype}.",
                location,
                f"Convert it with `.to(torch.{kind.dtype})`, or annotate it with `{self.name}.dtype`.",
            )

    def _resolve(self, builder: Builder, field: str, sizes: tuple[Any, ...], packed: int = 1) -> tuple[Any, ...]:
        """Gives each bare T.const its value; when only shapes are wanted, each bare T.dynamic too.

        Along the last axis, each of the argument's elements holds `packed` of the annotation's.
        """

        def probed(axis: int) -> Any:
            return self._probe(field, axis) * (packed if axis == len(sizes) - 1 else 1)

        stored = byte_shape(sizes) if packed > 1 and sizes and _is_run_time(builder, sizes[-1]) else sizes
        for axis, size in enumerate(stored):
            expr = size.use() if isinstance(size, Value) else None
            if isinstance(expr, Var) and builder.sizes is not None and self._example is not None:
                if expr in builder.unknown_sizes:
                    builder.sizes.setdefault(builder.unknown_sizes[expr], probed(axis))
                elif builder.shapes_only:
                    builder.symbolic_sizes.setdefault(expr, self._measure(field, axis))
        return tuple(probed(axis) if size is int else size for axis, size in enumerate(sizes))

    def declare_as_given(self, location: Location | None) -> Tensor:
        return self.declare(TensorType(self.shape, to_dtype(self.dtype)), location)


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
