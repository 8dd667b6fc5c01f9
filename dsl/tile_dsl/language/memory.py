"""Tensor annotations, sizes, and allocation."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from tile_dsl.frontend import limits
from tile_dsl.frontend.arguments import TensorType, as_shape, global_tensor
from tile_dsl.frontend.builder import current, in_kernel
from tile_dsl.frontend.elements.conversions import convert
from tile_dsl.frontend.elements.vector_tensors import VectorTensor, VectorVariable
from tile_dsl.frontend.scalar_types import Pointer, find_dtype, to_dtype
from tile_dsl.frontend.source import here, refuse
from tile_dsl.frontend.tensors import SCOPE_NOUNS, Reference
from tile_dsl.frontend.tensors import Tensor as TracedTensor
from tile_dsl.frontend.values import ScalarType, Value, constant
from tile_dsl.ir.dtypes import int32, int64
from tile_dsl.ir.expr import Scope, tile_buffer
from tile_dsl.ir.expr import Var as Variable
from tile_dsl.ir.stmt import Allocate
from tile_dsl.language.tiles.views import make_tensor


class _Annotation:
    def __getitem__(self, arguments: Any) -> Any:
        """`T.Tensor[[M, N], dtype]` is `T.Tensor((M, N), dtype)`."""
        last = arguments[-1] if isinstance(arguments, tuple) and arguments else None
        has_dtype = isinstance(last, str | torch.dtype) or last is Pointer
        return self(*arguments) if has_dtype else self(arguments)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    from_ptr = staticmethod(make_tensor)


class _ContiguousAnnotation(_Annotation):
    """`T.Tensor(shape, dtype)` annotates a contiguous tensor. With `data=X.data` it makes a view of X."""

    def __call__(
        self,
        shape: Any,
        dtype: Any = "float32",
        data: Any = None,
        strides: Any = None,
        scope: str | None = None,
        *,
        align: int = 0,
        offset_factor: int = 0,
    ) -> Any:
        kind = TensorType.of(shape, dtype, strides)
        return kind if data is None else make_tensor(data, shape, dtype, strides)


class _StridedAnnotation(_Annotation):
    """`T.StridedTensor(shape, strides, dtype)` annotates a tensor with those strides, in elements."""

    def __call__(
        self, shape: Any, strides: Any, dtype: Any = "float32", scope: str | None = None, *, data: Any = None
    ) -> Any:
        return Tensor(shape, dtype, data, strides)


class _TileAnnotation(_ContiguousAnnotation):
    """Documents a macro's parameter that is a shared tile, a fragment or a local buffer. It is not checked."""


Tensor = Buffer = _ContiguousAnnotation()
SharedBuffer = FragmentBuffer = LocalBuffer = _TileAnnotation()
StridedTensor = _StridedAnnotation()


class Ref:
    """Annotates a macro's parameter that writes through to the caller's variable or element."""


def _names(text: Any) -> list[str]:
    names = [name for name in re.split(r"[,\s]+", text) if name] if isinstance(text, str) else []
    if not names or not all(name.isidentifier() for name in names):
        raise refuse(f"{text!r} is not a list of names.", 'Write it as "M" or "M, N".')
    return names


def const(name: str, dtype: Any = "int32") -> Any:
    """Sizes taken from the arguments' shapes or strides. Each is a Python int, and each value compiles anew."""
    builder = current("T.const")
    if builder.sizes is None:
        raise refuse("T.const only works in an eager-style kernel.", "Use an argument of the factory, or T.dynamic.")
    sizes = []
    for each in _names(name):
        builder.size_names.add(each)
        if each in builder.sizes:
            sizes.append(builder.sizes[each])
        else:
            unknown = Variable(each, to_dtype(dtype))
            builder.unknown_sizes[unknown] = each
            sizes.append(Value(unknown))
    return sizes[0] if len(sizes) == 1 else tuple(sizes)


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """Sizes taken from the arguments' shapes or strides at each call. One compile serves every value."""
    if to_dtype(dtype) not in (int32, int64):
        raise refuse(f"A run-time size cannot be {dtype}.", "Use int32 or int64.")
    sizes = [Value(Variable(each, to_dtype(dtype))) for each in _names(name)]
    return sizes[0] if len(sizes) == 1 else tuple(sizes)


class _Named(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Value) and isinstance(instance.use(), Variable)


class Var(metaclass=_Named):
    """`T.dynamic`. As the annotation of a macro's parameter, it is `T.Ref`."""

    def __new__(cls, name: str, dtype: Any = "int32") -> Any:
        return dynamic(name, dtype)


def _new_global(name: str, shape: Any, dtype: Any) -> TracedTensor:
    builder = current(f"T.{name}")
    if builder.frame.is_control_flow:
        raise refuse(f"T.{name} cannot be under run-time control flow.", "Move it above T.Kernel.")
    tensor = global_tensor(builder, "tensor", TensorType.of(shape, dtype), here())
    builder.awaits_name(tensor.buffer)
    return tensor


def empty(*shape: Any, dtype: Any = None) -> TracedTensor:
    """An uninitialised output, which the kernel must return: `T.empty((M, N), dtype)` or `T.empty(M, N, dtype=...)`."""
    if dtype is None and shape and (isinstance(shape[-1], str | torch.dtype) or find_dtype(shape[-1])):
        shape, dtype = shape[:-1], shape[-1]
    tensor = _new_global("empty", shape[0] if len(shape) == 1 else shape, "float32" if dtype is None else dtype)
    current().outputs.append(tensor)
    return tensor


def alloc_global(shape: Any, dtype: Any = "float32", scope: str | None = None) -> TracedTensor:
    """Uninitialised scratch in global memory, shared by the launches of one call."""
    tensor = _new_global("alloc_global", shape, dtype)
    current().scratch.append(tensor.buffer)
    return tensor


def allocate(name: str, shape: Sequence[Any], dtype: Any, scope: Scope) -> TracedTensor:
    noun = SCOPE_NOUNS[scope]
    builder = in_kernel(f"A {noun}")
    sizes = tuple(constant(size, f"The size of a {noun}", least=1) for size in shape)
    kind = TensorType.of(sizes or ((1,) if scope != "local" else ()), dtype)
    sizes = kind.stored_shape
    limit = limits.LOCAL_ELEMENTS if scope == "local" else limits.TILE_ELEMENTS
    if math.prod(sizes) > limit:
        raise refuse(f"A {noun} can hold {limit} elements, not {math.prod(sizes)}.", "Loop over smaller tiles.")
    if scope != "local" and builder.in_parallel:
        raise refuse(f"A {noun} cannot be allocated inside T.Parallel.", "Allocate it before the loop.")
    buffer = tile_buffer(name, sizes, kind.dtype, scope, here())
    builder.awaits_name(buffer)
    builder.emit(Allocate(buffer))
    return kind.tensor(buffer, builder.frame)


class _Empty:
    """A buffer of no elements, which programs allocate for a configuration that does not use it."""

    description = "a buffer of no elements"

    def __getitem__(self, *_: Any) -> Any:
        raise refuse("This buffer has no elements.", "Each of its sizes must be at least 1.")

    __setitem__ = __getitem__


def _allocate_any(name: str, shape: Any, dtype: Any, scope: Scope) -> Any:
    sizes = [constant(size, f"The size of a {SCOPE_NOUNS[scope]}", least=0) for size in as_shape(shape)]
    return allocate(name, sizes, dtype, scope) if all(sizes) else _Empty()


def alloc_shared(shape: Any, dtype: Any = "float32", scope: str | None = None) -> Any:
    """An uninitialised tile in the block's shared memory. `scope` is a hint, and is ignored."""
    return _allocate_any("tile", shape, dtype, "shared")


def alloc_fragment(shape: Any, dtype: Any = "float32", scope: str | None = None) -> Any:
    """An uninitialised tile that is spread over the registers of the block's threads; a local if `scope` is "local"."""
    kind: Scope = "local" if scope == "local" else "fragment"
    return _allocate_any(kind, shape, dtype, kind)


def alloc_local(shape: Any, dtype: Any = "float32", scope: str | None = None) -> Any:
    """An uninitialised array of which each thread has its own."""
    return _allocate_any("local", shape, dtype, "local")


def alloc_buffer(shape: Any, dtype: Any = "float32", *, scope: str = "global", annotations: Any = None) -> TracedTensor:
    """An uninitialised buffer in the memory that `scope` names: "global", "shared", "local.fragment" or "local"."""
    kinds: dict[str, Scope] = {
        "shared": "shared",
        "shared.dyn": "shared",
        "local.fragment": "fragment",
        "local": "local",
    }
    if scope != "global" and scope not in kinds:
        raise refuse(f"There is no scope {scope!r}.", f"Use one of global, {', '.join(kinds)}.")
    return alloc_global(shape, dtype) if scope == "global" else allocate("buffer", as_shape(shape), dtype, kinds[scope])


def alloc_var(dtype: Any, init: Any = None, scope: str | None = None) -> Any:
    """A mutable scalar of which each thread has its own. It is set to `init`, or to 0, each time this line runs."""
    first = convert(ScalarType(dtype), 0 if init is None or isinstance(init, str) else init)
    tensor = allocate("variable", (), dtype, "local")
    variable = VectorVariable(tensor) if isinstance(tensor, VectorTensor) else Reference(tensor, ())
    variable.write(first)
    return variable
