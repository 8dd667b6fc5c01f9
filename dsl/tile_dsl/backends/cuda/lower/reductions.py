"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.layout.algebra import Layout, Mode, places, prime_modes
from tile_dsl.backends.cuda.lower.scans import running_sum
from tile_dsl.backends.cuda.nodes import LaidOut, site
from tile_dsl.ir.errors import Location
from tile_dsl.ir.expr import Buffer, Call, Expr, Load, all_of, as_expr, binary, cast, const, tile_buffer
from tile_dsl.ir.reductions import combine, identity
from tile_dsl.ir.stmt import Allocate, Block, Copy, Cumsum, Parallel, Reduce, Region, Stmt, Store
from tile_dsl.targets.architectures import WARP
from tile_dsl.transforms.elementwise import index_variables

_MOST_HELD = 256  # elements of a shared tile in one thread, which is more than its registers


def isolate_reductions(context: Context, body: Block) -> Block:
    """Leaves only reductions of a whole fragment into a new one, which is free to take the layout that results."""

    def rule(stmt: Stmt) -> Stmt | Iterator[Stmt]:
        if isinstance(stmt, Cumsum):
            return running_sum(context, stmt)
        return _isolate(context, stmt) if isinstance(stmt, Reduce) else stmt

    return context.transform(body, rule)


def _isolate(context: Context, reduce: Reduce) -> Iterator[Stmt]:
    source, destination, axis, location = reduce.source, reduce.destination, reduce.axis, reduce.location
    if source.buffer.scope == "shared" and math.prod(source.extents) > _MOST_HELD * context.threads:
        for half in _halves(reduce):
            yield from _isolate(context, half)
        return
    if source.buffer.scope != "fragment" or not source.is_whole:
        name = f"{source.buffer.name}_fragment"
        source = Region.whole(tile_buffer(name, source.extents, source.buffer.dtype, "fragment", location))
        yield from (Allocate(source.buffer), Copy(reduce.source, source, location=location))
    shape = source.extents[:axis] + source.extents[axis + 1 :]
    target = destination.buffer
    folded = Region.whole(tile_buffer(f"{target.name}_folded", shape, target.dtype, "fragment", location))
    yield from (Allocate(folded.buffer), Reduce(reduce.op, source, folded, axis, True, location=location))
    offsets = index_variables(len(folded.shape))
    indices = destination.element(offsets)
    value: Expr = Load(folded.buffer, folded.element(offsets), location)
    if not reduce.clear:
        value = combine(reduce.op, Load(target, indices, location), value)
    store = Store(target, indices, value, location=location)
    yield Parallel(offsets, tuple(map(as_expr, folded.shape)), (store,), location=location)


def _halves(reduce: Reduce) -> Iterator[Reduce]:
    source, result = reduce.source, reduce.destination
    axis = max(source.axes, key=lambda axis: source.extents[axis])
    first = 2 ** (source.extents[axis] - 1).bit_length() // 2
    for offset, extent in ((0, first), (first, source.extents[axis] - first)):
        part = replace(reduce, source=source.narrowed(axis, as_expr(offset), extent))
        if axis == reduce.axis:
            yield replace(part, clear=reduce.clear and not offset)
        else:
            kept = result.axes[[other for other in source.axes if other != reduce.axis].index(axis)]
            yield replace(part, destination=result.narrowed(kept, as_expr(offset), extent))


def laid_out_copy(
    context: Context, source: Buffer, destination: Buffer, layout: Layout, location: Location | None
) -> LaidOut:
    """A copy between a fragment and a shared tile of its shape, by the threads that hold it."""
    indices = tuple(context.variable("ijk"[axis % 3], extent) for axis, extent in enumerate(layout.shape))
    store = Store(destination, indices, Load(source, indices, location), location=location)
    return LaidOut(indices, source.shape, (store,), layout, location=location)


def _shuffled(context: Context, mode: Mode, place: int) -> bool:
    """Whether a prime thread digit is one bit of the lane number."""
    return mode.size == 2 and place < WARP and place & (place - 1) == 0 and context.threads % WARP == 0


def cross_warps(context: Context, reduce: Reduce, layouts: dict[Buffer, Layout]) -> Iterator[Stmt]:
    """Where shuffles cannot reach all threads along the axis, they exchange partial results in shared memory.

    The `Reduce` that is left gives a fragment with a leading axis over those groups of threads.
    """
    result, axis, location = reduce.destination.buffer, reduce.axis, reduce.location
    source = layouts[reduce.source.buffer]

    def shifted(mode: Mode) -> Mode:
        if mode.axis is None or mode.axis == axis:
            return Mode(mode.size)
        return Mode(mode.size, mode.axis + (mode.axis < axis), mode.stride)

    groups, threads = 1, []
    for mode, place in places(prime_modes(source.threads)):
        distant = mode.axis == axis and not _shuffled(context, mode, place)
        threads.append(Mode(mode.size, 0, groups) if distant else shifted(mode))
        groups *= mode.size if distant else 1
    if groups == 1:
        yield reduce
        return
    shape = (groups, *result.static_shape)
    partial = tile_buffer(f"{result.name}_part", shape, result.dtype, "fragment", location)
    exchange = tile_buffer(f"{result.name}_parts", shape, result.dtype, "shared", location)
    layouts[partial] = Layout.of(shape, threads, map(shifted, source.registers))
    yield from (Allocate(partial), Allocate(exchange))
    yield Reduce(reduce.op, reduce.source, Region.whole(partial), axis, True, location=location)
    yield laid_out_copy(context, partial, exchange, layouts[partial], location)
    indices = tuple(context.variable("i", extent) for extent in result.static_shape)

    def fold(group: Expr) -> Block:
        value = combine(reduce.op, Load(result, indices), Load(exchange, (group + 1, *indices), location))
        return (Store(result, indices, value, location=location),)

    first = Store(result, indices, Load(exchange, (as_expr(0), *indices), location), location=location)
    rest = context.loop("group", groups - 1, fold, unroll=groups <= 32)
    yield LaidOut(indices, result.shape, (first, *rest), layouts[result], location=location)


def lower_reduce(context: Context, reduce: Reduce) -> Block:
    """Folds each thread's registers, and then the lanes of a warp."""
    op, axis = reduce.op, reduce.axis
    layout = context.layouts[reduce.source.buffer]
    folded = layout.without_axis(axis)
    source, result = context.registers(reduce.source.buffer), context.registers(reduce.destination.buffer)

    def update(register: Expr, value: Expr) -> Stmt:
        return Store(result, (register,), combine(op, Load(result, (register,)), value))

    def fold_register(register: Expr) -> Block:
        value = cast(Load(source, (register,)), result.dtype)
        value = Call("abs", (value,), value.dtype) if op.startswith("abs") else value
        indices = layout.element(as_expr(0), register)
        target = as_expr(folded.register(indices[:axis] + indices[axis + 1 :]))
        held = zip(layout.element(context.thread, register), layout.shape, strict=True)
        return context.when(all_of(binary("<", index, extent) for index, extent in held), [update(target, value)])

    def fold_lanes(register: Expr) -> Iterator[Stmt]:
        for mode, place in places(prime_modes(layout.threads)):
            if mode.axis == axis and _shuffled(context, mode, place):
                arguments = Load(result, (register,)), as_expr(place), site(reduce, reduce.source.buffer)
                yield update(register, Call("shuffle_xor", arguments, result.dtype))

    # Adding -0.0 changes nothing, not even a sign, so it compiles to nothing.
    neutral = const(-0.0, result.dtype) if op.endswith("sum") else identity(op, result.dtype)
    start = context.loop("r", result.size, lambda register: [Store(result, (register,), neutral)])
    return start + context.loop("r", source.size, fold_register) + context.loop("r", result.size, fold_lanes)
