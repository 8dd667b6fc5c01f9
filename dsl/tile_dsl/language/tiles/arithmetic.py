"""Arithmetic on whole tiles: matmuls, reductions and running sums."""

from __future__ import annotations

import enum
import math
import operator
from typing import Any

from tile_dsl.frontend.boxes import Box, static_region
from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.loops import parallel_loop, serial_nest
from tile_dsl.frontend.source import here, refuse
from tile_dsl.frontend.values import Value, constant, truth
from tile_dsl.ir.dtypes import boolean, float32
from tile_dsl.ir.expr import Load, as_expr, binary, const
from tile_dsl.ir.stmt import Copy, Cumsum, Gemm, Reduce, ReduceOp, Region, Store
from tile_dsl.language.memory import alloc_var, allocate
from tile_dsl.language.tiles.copies import copy


class GemmWarpPolicy(enum.IntEnum):
    """How a matmul might be split among warps. It is a hint: the compiler chooses from how the result is used."""

    Square = 0
    FullRow = 1
    FullCol = 2


def _matrix(region: Region, transposed: bool) -> tuple[int, int]:
    if len(region.extents) < 2 or any(extent != 1 for extent in region.extents[:-2]):
        raise refuse(
            f"T.gemm needs matrices, but `{region.buffer.name}` has shape {region.extents}.",
            "The last two axes are the matrix; index any others with a scalar, as in `tiles[k, :, :]`.",
        )
    rows, columns = region.extents[-2:]
    return (columns, rows) if transposed else (rows, columns)


def gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    annotations: Any = None,
) -> None:
    """`C += A @ B`, or `C = A @ B` with `clear_accum`. `transpose_B` says that B is stored as (N, K)."""
    builder = in_kernel("T.gemm")
    a, b = (static_region(builder, operand, "An operand of T.gemm") for operand in (A, B))
    c = static_region(builder, C, "The accumulator of T.gemm")
    if c.buffer.scope != "fragment" or c.buffer in (a.buffer, b.buffer):
        raise refuse(
            f"The accumulator `{c.buffer.name}` must be a fragment, and not one of the operands.",
            "Accumulate in a T.alloc_fragment of its own, and T.copy the result.",
        )
    (m, k), (depth, n), result = _matrix(a, bool(transpose_A)), _matrix(b, bool(transpose_B)), _matrix(c, False)
    if k != depth or result != (m, n):
        raise refuse(
            f"T.gemm cannot add a {m}x{k} by {depth}x{n} matmul to a {result[0]}x{result[1]} accumulator.",
            "A is (M, K), B is (K, N) and C is (M, N); if B is stored as (N, K), pass transpose_B=True.",
        )
    dtype = a.buffer.dtype
    if dtype != b.buffer.dtype:
        raise refuse(
            f"The operands of T.gemm are {dtype} and {b.buffer.dtype}.", "T.copy one to a tile of the other's type."
        )
    if boolean in (dtype, c.buffer.dtype) or dtype.is_float != c.buffer.dtype.is_float:
        raise refuse(
            f"T.gemm cannot accumulate {dtype} matmuls in {c.buffer.dtype}.",
            "Accumulate floats in float32, and integers in int32.",
        )
    clear = builder.snapshot("clear", truth(clear_accum))
    builder.emit(Gemm(a, b, c, bool(transpose_A), bool(transpose_B), clear))


def _axis(region: Region, dim: Any) -> int:
    axis, rank = constant(dim, "`dim`"), len(region.extents)
    if not -rank <= axis < rank:
        raise refuse(f"`{region.buffer.name}` has no axis {axis}.", f"Give a `dim` from {-rank} to {rank - 1}.")
    return axis % rank


def _reduce(op: ReduceOp, src: Any, out: Any, dim: Any, clear: Any) -> None:
    builder = in_kernel("A reduction")
    source = static_region(builder, src, "The source of a reduction")
    destination = static_region(builder, out, "The result of a reduction")
    axis = _axis(source, dim)
    expected = source.extents[:axis] + source.extents[axis + 1 :]
    if destination.shape != tuple(extent for extent in expected if extent != 1):
        raise refuse(
            f"Reducing {source.extents} over axis {axis} gives {expected}, "
            f"but `{destination.buffer.name}` is {destination.extents}.",
            "Check `dim` and the shape of the result.",
        )
    if source.buffer is destination.buffer:
        raise refuse("A reduction cannot write to the buffer that it reads.", "Reduce into another fragment.")
    if destination.buffer.dtype == boolean:
        raise refuse("A reduction cannot accumulate in bool.", "Reduce into an int32 fragment.")
    if not destination.buffer.dtype.is_float and op in ("max_nan", "min_nan"):
        op = "max" if op == "max_nan" else "min"
    if not (destination.buffer.dtype.is_narrow_float and op.endswith("sum")):
        builder.emit(Reduce(op, source, destination, axis, bool(clear)))
        return
    sums = Region.whole(allocate(f"{destination.buffer.name}_wide", destination.extents, float32, "fragment").buffer)
    if not clear:
        builder.emit(Copy(destination, sums))
    builder.emit(Reduce(op, source, sums, axis, bool(clear)))
    builder.emit(Copy(sums, destination))


def reduce(buffer: Any, out: Any, reduce_type: str, dim: int = -1, clear: bool = True, batch: int = 1) -> None:
    """The reduction that `reduce_type` names: "sum", "max", "min", "abssum" or "absmax"."""
    kinds: tuple[ReduceOp, ...] = ("sum", "max", "min", "abssum", "absmax")
    if reduce_type not in kinds:
        raise refuse(f"There is no reduction {reduce_type!r}.", f"Use one of {', '.join(kinds)}.")
    _reduce(next(kind for kind in kinds if kind == reduce_type), buffer, out, dim, clear)


def reduce_sum(
    buffer: Any, out: Any, dim: int = -1, clear: bool = True, batch: int = 1, annotations: Any = None
) -> None:
    """Sums along `dim`, in the dtype of `out` or float32. Without `clear` the old value of `out` is added once."""
    _reduce("sum", buffer, out, dim, clear)


def reduce_max(
    buffer: Any,
    out: Any,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Any = None,
) -> None:
    """The greatest value along `dim`. NaN is skipped, unless `nan_propagate` is set."""
    _reduce("max_nan" if nan_propagate else "max", buffer, out, dim, clear)


def reduce_min(
    buffer: Any,
    out: Any,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Any = None,
) -> None:
    """The least value along `dim`. NaN is skipped, unless `nan_propagate` is set."""
    _reduce("min_nan" if nan_propagate else "min", buffer, out, dim, clear)


def reduce_abssum(buffer: Any, out: Any, dim: int = -1, batch: int = 1, annotations: Any = None) -> None:
    """The sum of magnitudes along `dim`."""
    _reduce("abssum", buffer, out, dim, True)


def reduce_absmax(
    buffer: Any, out: Any, dim: int = -1, clear: bool = True, batch: int = 1, annotations: Any = None
) -> None:
    """The greatest magnitude along `dim`. NaN is skipped."""
    _reduce("absmax", buffer, out, dim, clear)


def cumsum(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    """An inclusive running sum along `dim` of `src`, in place unless `dst` is given."""
    builder = in_kernel("T.cumsum")
    region = static_region(builder, src, "The source of T.cumsum")
    axis = _axis(region, dim)
    target = region if dst is None else static_region(builder, dst, "The destination of T.cumsum")
    if target.buffer.dtype == boolean:
        raise refuse("T.cumsum cannot accumulate in bool.", "Give it an int32 destination.")
    if target.buffer.dtype.is_narrow_float or (region.buffer.dtype.is_float and target.buffer.dtype.is_integer):
        dtype = region.buffer.dtype if region.buffer.dtype.bits == 64 and region.buffer.dtype.is_float else float32
        sums = allocate(f"{target.buffer.name}_wide", region.extents, dtype, "shared")
        cumsum(src, sums, dim, reverse)
        copy(sums, src if dst is None else dst)
        return
    if dst is not None and dst is not src:
        copy(src, dst)
        if axis not in region.axes:
            return
        axis = target.axes[region.axes.index(axis)]
    builder.emit(Cumsum(target, axis, bool(reverse)))


def cummax(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    """An inclusive running maximum along `dim` of `src`, in place unless `dst` is given. NaN is skipped."""
    builder = in_kernel("T.cummax")
    region = static_region(builder, src, "The source of T.cummax")
    axis = _axis(region, dim)
    old, new = (allocate("maxima", region.extents, region.buffer.dtype, "shared") for _ in range(2))
    dtype = region.buffer.dtype
    with parallel_loop(builder, [as_expr(extent) for extent in region.extents], "T.cummax") as place:
        # As a running maximum of one element, so that a copy's padding is skipped.
        builder.emit(Store(old.buffer, place, const(math.nan if dtype.is_float else dtype.limits[0], dtype)))
        element = Load(region.buffer, tuple(map(operator.add, region.starts, place)), here())
        builder.emit(Store(old.buffer, place, binary("max", Load(old.buffer, place), element)))
    length = region.extents[axis]
    for level in range((length - 1).bit_length()):  # each doubles the stretch that an element has seen
        with parallel_loop(builder, [as_expr(extent) for extent in region.extents]) as place:
            own, reach = place[axis], 2**level
            other = binary("min", own + reach, length - 1) if reverse else binary("max", own - reach, 0)
            both = (Load(old.buffer, (*place[:axis], index, *place[axis + 1 :]), here()) for index in (own, other))
            builder.emit(Store(new.buffer, place, binary("max", *both)))
        old, new = new, old
    copy(old, src if dst is None else dst)


def _holds_for(what: str, buffer: Any, is_any: bool) -> Value:
    builder = in_kernel(what)
    box = Box.of(builder, buffer, f"The operand of {what}")
    if not box.is_static:
        raise refuse(f"The operand of {what} must have a constant size.", "Slice it as `start:start + 4`.")
    result = alloc_var("bool", not is_any)
    with serial_nest(builder, [as_expr(extent) for extent in box.region().shape]) as offsets:
        result.write(Value(binary("or" if is_any else "and", result.use(), truth(Value(box.load(offsets))))))
    return Value(builder.let("holds", result.use()))


def any_of(buffer: Any) -> Value:
    """Whether some element of a buffer or slice is not zero. Each thread reads them all."""
    return _holds_for("T.any_of", buffer, is_any=True)


def all_of(buffer: Any) -> Value:
    """Whether no element of a buffer or slice is zero. Each thread reads them all."""
    return _holds_for("T.all_of", buffer, is_any=False)
