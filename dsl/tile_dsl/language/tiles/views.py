"""Other names for a buffer's memory: views, and tensors that are made from pointers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tile_dsl.frontend.arguments import Argument, TensorType, as_shape, size_expressions
from tile_dsl.frontend.builder import Builder, current
from tile_dsl.frontend.source import here, refuse
from tile_dsl.frontend.tensors import Data, Element, Tensor
from tile_dsl.frontend.values import Value, constant, describe
from tile_dsl.frontend.views.aliases import Address, bit_count
from tile_dsl.frontend.views.placements import is_contiguous
from tile_dsl.ir.dtypes import int64
from tile_dsl.ir.expr import Buffer, Expr, Scope, binary, cast, contiguous_strides, known_int
from tile_dsl.ir.stmt import Assert

_VECTOR_BYTES = 16


def _buffer(builder: Builder, kind: TensorType, scope: Scope, name: str) -> Buffer:
    def exprs(sizes: tuple[Any, ...], what: str) -> tuple[Expr, ...]:
        if scope != "global":
            sizes = tuple(constant(size, f"{what} of a view of a tile") for size in sizes)
        return tuple(builder.expanded(builder.snapshot("size", size)) for size in size_expressions(sizes, what))

    shape = exprs(kind.stored_shape, "A size")
    usual = contiguous_strides(shape)
    strides = usual if (steps := kind.stored_strides) is None else exprs(steps, "A stride")
    buffer = Buffer(name, shape, kind.dtype, scope, () if scope != "global" and strides == usual else strides, here())
    builder.awaits_name(buffer)
    return buffer


def alias(source: Any, kind: TensorType, is_whole: bool = False) -> Tensor:
    """A view from the start of `source`'s memory. If `is_whole`, it must have just as many bits."""
    builder = current("A view")
    source = source.tensor if isinstance(source, Data) else source
    if not isinstance(source, Tensor):
        raise refuse(f"A view is of a whole buffer, not of {describe(source)}.", "Make the view first, and slice that.")
    root = builder.root(source.buffer)
    if not is_contiguous(root) or (is_whole and kind.strides is None and not is_contiguous(source.buffer)):
        raise refuse(f"`{source.name}` is not contiguous, so it has no view.", "Annotate it with T.Tensor.")
    buffer = _buffer(builder, kind, root.scope, f"{source.name}_view")
    (bits, factors), (room, others) = bit_count(buffer), bit_count(source.buffer if is_whole else root)
    if factors == others and (bits != room if is_whole else bits > room and kind.strides is None):
        raise refuse(
            f"A view of shape {kind.shape} and type {kind.format or kind.dtype} does not fit `{source!r}`.",
            "Give it as many bits as the buffer has.",
        )
    builder.roots[buffer] = root
    return kind.tensor(buffer, builder.frame)


def view(src: Tensor, shape: Any = None, dtype: Any = None, strides: Any = None) -> Tensor:
    """The same bits under another shape, type or strides. Writes through either name show in both."""
    shape = getattr(src, "shape", ()) if shape is None else shape
    dtype = getattr(src, "dtype", "float32") if dtype is None else dtype
    return alias(src, TensorType.of(shape, dtype, strides), is_whole=True)


def reshape(src: Tensor, shape: Any) -> Tensor:
    """The same elements, in row-major order, under another shape."""
    return view(src, shape)


def make_tensor(ptr: Any, shape: Any, dtype: Any = "float32", strides: Any = None) -> Tensor:
    """The tensor that starts at a `T.ptr` parameter, at a buffer's `data`, or at an address read from a table."""
    kind = TensorType.of(as_shape(shape), dtype, strides)
    if isinstance(ptr, Argument):
        return ptr.declare(replace(kind, is_pointer=True)) if ptr.tensor is None else alias(ptr.tensor, kind)
    if not isinstance(ptr, Value):
        return alias(ptr, kind)
    builder = current("T.make_tensor")
    builder.launch("A tensor at an address")
    if ptr.dtype not in ("int64", "uint64"):
        raise refuse(f"An address is an int64, not {ptr.dtype}.", "Read it from a `T.Tensor(shape, T.ptr)`.")
    buffer = _buffer(builder, kind, "global", "tensor")
    # Where rows keep a vector's alignment, asking it of the start too lets every copy use vectors.
    row = known_int(buffer.shape[-1]) if len(buffer.shape) > 1 and is_contiguous(buffer) else None
    alignment = _VECTOR_BYTES if row and row * kind.dtype.bytes % _VECTOR_BYTES == 0 else kind.dtype.bytes
    address = builder.let("address", cast(ptr.use(), int64))
    builder.emit(Assert(binary("==", address % alignment, 0), f"the address is not a multiple of {alignment}"))
    table = ptr.tensor.buffer if isinstance(ptr, Element) and ptr.tensor.buffer.scope == "global" else None
    builder.roots[buffer] = buffer
    builder.addresses[buffer] = Address(builder.let("origin", address // alignment), alignment, table)
    return kind.tensor(buffer, builder.frame)


def make_tensor_from_addr(
    addr: Any, shape: Any, dtype: Any = "float32", strides: Any = None, storage_scope: str = "global"
) -> Tensor:
    """The tensor at an address in global memory."""
    if storage_scope != "global":
        raise refuse(f"Only global memory has addresses here, not {storage_scope!r}.", "Use T.view of the tile.")
    return make_tensor(addr, shape, dtype, strides)


def match_buffer(param: Any, shape: Any, dtype: Any = "float32", *, strides: Any = None, align: int = -1) -> Tensor:
    """Declares a `T.handle` parameter."""
    return make_tensor(param, shape, dtype, strides)
