"""Reductions and running sums of whole tiles."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from tile_dsl.frontend.boxes import Box, static_region
from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.elements.formats import value_type
from tile_dsl.frontend.loops import parallel_loop, serial_nest
from tile_dsl.frontend.source import here, refuse
from tile_dsl.frontend.tensors import Tensor, as_slice
from tile_dsl.frontend.values import Value, converted, truth
from tile_dsl.ir.dtypes import DType, boolean, float32, int64
from tile_dsl.ir.expr import Expr, Load, as_expr, binary, const
from tile_dsl.ir.reductions import combine
from tile_dsl.ir.stmt import Copy, Cumsum, Reduce, ReduceOp, Region, Store
from tile_dsl.language.memory import alloc_var, allocate
from tile_dsl.language.tiles.combining import axis_of, reduce_with, running_axis
from tile_dsl.language.tiles.copies import copy

_BITWISE = {"bitand": operator.and_, "bitor": operator.or_, "bitxor": operator.xor}


def _is_local(operand: Any) -> bool:
    return as_slice(operand, "The source of a reduction").tensor.buffer.scope == "local"


def _folded(op: ReduceOp, a: Value, b: Value) -> Value:
    return Value(combine(op if a.use().dtype.is_float else cast(ReduceOp, op.removesuffix("_nan")), a.use(), b.use()))


def _magnitude(value: Value, dtype: DType) -> Any:
    """Taken in a type that holds both the sign and the size, as int8 does not for -128."""
    own = value.use().dtype
    return abs(value.astype(dtype if dtype.kind != "uint" else own if own.is_float else int64)).astype(dtype)


def _magnitudes(src: Any, dtype: DType) -> Any:
    builder = in_kernel("A reduction")
    region = static_region(builder, src, "The source of a reduction")
    values, sizes = (allocate("sizes", region.extents, each, "fragment") for each in (region.buffer.dtype, dtype))
    builder.emit(Copy(region, Region.whole(values.buffer)))
    with parallel_loop(builder, list(map(as_expr, region.extents)), "A reduction") as place:
        sizes[tuple(map(Value, place))] = _magnitude(values[tuple(map(Value, place))], dtype)
    return sizes


def _reduce_in_thread(
    fold: Callable[..., Any], src: Any, out: Any, dim: Any, clear: Any, of_sizes: bool = False
) -> None:
    """Each thread reduces its own local buffer."""
    builder = in_kernel("A reduction")
    boxes = [Box.of(builder, operand, "An operand of a reduction") for operand in (src, out)]
    source, result = (box.region() for box in boxes)
    axis = axis_of(source, dim)
    others = [number for number in source.axes if number != axis]
    if not all(box.is_static for box in boxes) or result.shape != tuple(source.extents[number] for number in others):
        message = f"Reducing {source.extents} over axis {axis} does not give `{result.buffer.name}` {result.extents}."
        raise refuse(message, "Check `dim` and the shape of the result.")
    working = float32 if result.buffer.dtype.is_narrow_float else result.buffer.dtype
    with serial_nest(builder, list(map(as_expr, result.shape)), unroll=True) as offsets:

        def term(step: Expr) -> Any:
            moves = {**dict(zip(others, offsets, strict=True)), axis: step}
            place = tuple(start + moves.get(number, 0) for number, start in enumerate(source.starts))
            value = Value(Load(source.buffer, place, here()))
            return _magnitude(value, working) if of_sizes else value.astype(working)

        total, old = alloc_var(working, term(as_expr(0))), Load(result.buffer, result.element(offsets), here())
        with serial_nest(builder, [as_expr(source.extents[axis] - 1)], unroll=True) as (step,):
            total.write(fold(total.read(), term(step + 1)))
        if not clear:
            total.write(fold(Value(old).astype(working), total.read()))
        builder.emit(Store(old.buffer, old.indices, converted(total.read(), old.dtype)))


def _reduce_bits(name: str, buffer: Any, out: Any, dim: Any, clear: Any) -> None:
    fold, what = _BITWISE[name], f"T.reduce_{name}"
    if _is_local(buffer):
        _reduce_in_thread(fold, buffer, out, dim, clear)
        return
    buffer = as_slice(buffer, f"The source of {what}").with_every_axis()
    if clear:
        reduce_with(buffer, out, fold, dim, what)
    else:
        region = static_region(in_kernel(what), out, "The result of a reduction")
        both = allocate("both", (2, *region.extents), out.dtype, "shared")
        copy(out, both[0, ...])
        reduce_with(buffer, both[1, ...], fold, dim, what)
        reduce_with(both, out, fold, 0, what)


def _reduce(op: ReduceOp, src: Any, out: Any, dim: Any, clear: Any) -> None:
    builder = in_kernel("A reduction")
    if isinstance(src, Tensor) and src.format and src.buffer.scope != "global":
        coded, src = src, allocate("values", src.shape, value_type(src.format), src.buffer.scope)
        copy(coded, src)
    if _is_local(src):
        _reduce_in_thread(partial(_folded, op), src, out, dim, clear, op.startswith("abs"))
        return
    source = static_region(builder, src, "The source of a reduction")
    destination = static_region(builder, out, "The result of a reduction")
    axis = axis_of(source, dim)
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
    if op.startswith("abs") and destination.buffer.dtype.kind == "uint" != source.buffer.dtype.kind:
        source = Region.whole(_magnitudes(src, destination.buffer.dtype).buffer)  # back ends convert first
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


def reduce(
    buffer: Any,
    out: Any,
    reduce_type: str | Callable[..., Any],
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Any = None,
) -> None:
    """The reduction that `reduce_type` names, such as "sum"; or that of your own associative function.

    With a function, `buffer` and `out` may be tuples of tiles. It takes the earlier values and then the later ones.
    """
    kinds: tuple[ReduceOp, ...] = ("sum", "max", "min", "abssum", "absmax")
    if callable(reduce_type):
        if not clear:
            raise refuse("A reduction by your own function always starts afresh.", "Combine the old value afterwards.")
        reduce_with(buffer, out, reduce_type, dim)
    elif reduce_type in _BITWISE:
        _reduce_bits(reduce_type, buffer, out, dim, clear)
    elif nan_propagate and reduce_type in ("max", "min", "absmax"):
        named = {"max": reduce_max, "min": reduce_min, "absmax": reduce_absmax}[reduce_type]
        named(buffer, out, dim, clear, nan_propagate=True)
    elif reduce_type in kinds:
        _reduce(next(kind for kind in kinds if kind == reduce_type), buffer, out, dim, clear)
    else:
        raise refuse(f"There is no reduction {reduce_type!r}.", f"Use one of {', '.join((*kinds, *_BITWISE))}.")


def reduce_bitand(
    buffer: Any, out: Any, dim: int = -1, clear: bool = True, batch: int = 1, annotations: Any = None
) -> None:
    """The bits that all elements along `dim` have."""
    _reduce_bits("bitand", buffer, out, dim, clear)


def reduce_bitor(
    buffer: Any, out: Any, dim: int = -1, clear: bool = True, batch: int = 1, annotations: Any = None
) -> None:
    """The bits that any element along `dim` has."""
    _reduce_bits("bitor", buffer, out, dim, clear)


def reduce_bitxor(
    buffer: Any, out: Any, dim: int = -1, clear: bool = True, batch: int = 1, annotations: Any = None
) -> None:
    """The bits that an odd number of the elements along `dim` have."""
    _reduce_bits("bitxor", buffer, out, dim, clear)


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
    buffer: Any,
    out: Any,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Any = None,
) -> None:
    """The greatest magnitude along `dim`. NaN is skipped, unless `nan_propagate` is set."""
    if not (nan_propagate and as_slice(buffer, "The source of a reduction").tensor.buffer.dtype.is_float):
        _reduce("absmax", buffer, out, dim, clear)
    elif _is_local(buffer):
        _reduce_in_thread(partial(_folded, "max_nan"), buffer, out, dim, clear, of_sizes=True)
    else:
        source = static_region(in_kernel("T.reduce_absmax"), buffer, "The source of a reduction")
        _reduce("max_nan", _magnitudes(buffer, source.buffer.dtype), out, axis_of(source, dim), clear)


def cumsum(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    """An inclusive running sum along `dim` of `src`, in place unless `dst` is given."""
    builder = in_kernel("T.cumsum")
    region = static_region(builder, src, "The source of T.cumsum")
    axis = running_axis(src, region, dim, is_tilelangs=True)
    target = region if dst is None else static_region(builder, dst, "The destination of T.cumsum")
    if target.buffer.dtype == boolean:
        raise refuse("T.cumsum cannot accumulate in bool.", "Give it an int32 destination.")
    if target.buffer.dtype.is_narrow_float or (region.buffer.dtype.is_float and target.buffer.dtype.is_integer):
        dtype = region.buffer.dtype if region.buffer.dtype.bits == 64 and region.buffer.dtype.is_float else float32
        sums = allocate(f"{target.buffer.name}_wide", region.extents, dtype, "shared")
        cumsum(src, sums, axis, reverse)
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
    axis = running_axis(src, region, dim, is_tilelangs=True)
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
