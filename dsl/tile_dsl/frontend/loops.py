"""Device loops. Each opens its blocks and yields its indices; the body is traced once; then it is closed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from tile_dsl.analysis.effects import effects
from tile_dsl.frontend.builder import Builder, in_kernel
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.values import integer
from tile_dsl.ir.dtypes import int32, int64, promote
from tile_dsl.ir.expr import TRUE, Expr, Var, as_expr, binary, cast, known_int, unravelled
from tile_dsl.ir.stmt import For, If, Let, Parallel, Store
from tile_dsl.ir.visit import loads, transform, variables, walk
from tile_dsl.transforms.elementwise import serially

_LONGEST_VECTOR = 64


class DeviceLoop:
    """What `for` is given by T.serial, T.Parallel and their like. `enter` yields the loop's indices."""

    def __init__(self, name: str, enter: Callable[[Builder], AbstractContextManager[Sequence[Expr]]]) -> None:
        self.name, self._enter = name, enter

    def enter(self) -> AbstractContextManager[Sequence[Expr]]:
        return self._enter(in_kernel(self.name))

    def __iter__(self) -> NoReturn:
        raise refuse(
            f"{self.name} is a device loop, which only a `for` statement in a kernel or macro can run.",
            "Put @T.macro on the function that holds this line.",
        )


def serial(
    start: Any, stop: Any = None, step: Any = None, *, stages: int = 0, unroll: bool = False, vector: bool = False
) -> DeviceLoop:
    """The device loop over `range(start, stop, step)`."""
    bounds = (0, start) if stop is None else (start, stop)

    @contextmanager
    def enter(builder: Builder) -> Iterator[list[Expr]]:
        first, last, stride = (integer(bound, "A loop bound") for bound in (*bounds, 1 if step is None else step))
        with serial_loop(builder, first, last, stride, stages, unroll, vector) as index:
            yield [index]

    return DeviceLoop("This loop", enter)


def strided(start: Any, stop: Any, step: Any, stages: int) -> DeviceLoop:
    """A pipelined loop with a step. It counts its iterations, as the stages do."""
    bounds = (0, start) if stop is None else (start, stop)

    @contextmanager
    def enter(builder: Builder) -> Iterator[list[Expr]]:
        first, last, stride = (builder.snapshot("bound", integer(bound, "A loop bound")) for bound in (*bounds, step))
        with _counted_loop(builder, first, last, stride, stages, False) as index:
            yield [index]

    return DeviceLoop("This loop", enter)


@contextmanager
def _counted_loop(builder: Builder, start: Expr, stop: Expr, step: Expr, stages: int, unroll: bool) -> Iterator[Expr]:
    if known_int(step) == 0:
        raise refuse("The step of a loop cannot be 0.", "Give a positive or a negative step.")
    count = as_expr(0) - (start - stop) // step
    may_span_far = any(builder.ranges.bounds(end)[0] < 0 for end in (start, stop))
    if may_span_far and known_int(step) is None and count.dtype == int32:  # their distance may need 33 bits
        count = cast(as_expr(0) - (cast(start, int64) - stop) // step, int32)
    with serial_loop(builder, as_expr(0), count, as_expr(1), stages, unroll) as iteration:
        yield start + iteration * step


def _index(builder: Builder, *bounds: Expr) -> Var:
    var = Var("i", promote(bounds[0].dtype, bounds[-1].dtype))
    builder.awaits_name(var)
    return var


@contextmanager
def serial_loop(
    builder: Builder, start: Expr, stop: Expr, step: Expr, stages: int = 0, unroll: bool = False, vector: bool = False
) -> Iterator[Expr]:
    start, stop, step = builder.snapshot("start", start), builder.snapshot("stop", stop), builder.snapshot("step", step)
    stride = known_int(step)
    if not stride:
        with _counted_loop(builder, start, stop, step, stages, unroll) as index:
            yield index
        return
    var = _index(builder, start, stop)
    start, stop = cast(start, var.dtype), cast(stop, var.dtype)
    builder.ranges.bind(var, *((start, stop - 1) if stride > 0 else (stop + 1, start)))
    frame = builder.open("loop")
    yield var
    loop = For(var, start, stop, builder.close(), stride, stages, unroll, location=frame.location)
    builder.emit(replace(loop, vector=True) if vector and _can_be_vector(builder, loop) else loop)


def _can_be_vector(builder: Builder, loop: For) -> bool:
    if builder.in_parallel or loop.step != 1 or not 1 < (known_int(loop.stop - loop.start) or 0) <= _LONGEST_VECTOR:
        return False
    effect = effects(loop.body)
    read, written = (
        {builder.root(b) for b in buffers if b.scope != "local"} for buffers in (effect.reads, effect.writes)
    )
    is_plain = all(type(stmt) in (Let, Store, If) for stmt in walk(loop.body))
    return is_plain and not read & written and all(buffer.scope != "fragment" for buffer in read | written)


@contextmanager
def serial_nest(builder: Builder, extents: Sequence[Expr], unroll: bool = False) -> Iterator[tuple[Expr, ...]]:
    extents = [builder.snapshot("extent", extent) for extent in extents]
    if not extents:
        yield ()
        return
    with (
        serial_loop(builder, as_expr(0), extents[0], as_expr(1), unroll=unroll, vector=unroll) as outer,
        serial_nest(builder, extents[1:], unroll) as inner,
    ):
        yield (outer, *inner)


@contextmanager
def guarded(builder: Builder, condition: Expr) -> Iterator[None]:
    if known_int(condition):
        yield
        return
    frame = builder.open("branch")
    yield
    builder.emit(If(condition, builder.close(), location=frame.location))


@contextmanager
def parallel_loop(builder: Builder, extents: Sequence[Expr], operation: str = "") -> Iterator[tuple[Expr, ...]]:
    extents = [builder.snapshot("extent", extent) for extent in extents]
    indices = tuple(builder.ranges.bind(_index(builder, extent), 0, extent - 1) for extent in extents)
    frame = builder.open("parallel")
    yield indices
    loop = Parallel(indices, tuple(extents), builder.close(), operation=operation, location=frame.location)
    builder.emit(loop if builder.in_parallel else _flattened(loop))


def _flattened(loop: Parallel) -> Parallel:
    """Merges a perfect nest. Any other inner parallel loop runs serially in the thread that meets it."""
    while loop.body and isinstance(inner := loop.body[-1], Parallel):
        lets = [stmt for stmt in loop.body[:-1] if isinstance(stmt, Let)]
        read = {load.buffer for let in lets for load in loads(let.value)}
        depends = variables(*inner.extents) & {*loop.vars, *(let.var for let in lets)}
        if len(lets) < len(loop.body) - 1 or depends or read & effects(inner.body).changed:
            break
        loop = replace(
            loop, vars=loop.vars + inner.vars, extents=loop.extents + inner.extents, body=(*lets, *inner.body)
        )
    return replace(loop, body=transform(loop.body, lambda stmt: serially(stmt) if isinstance(stmt, Parallel) else stmt))


@contextmanager
def persistent_loop(
    builder: Builder, domain: Sequence[Expr], wave_size: Expr, index: Expr, group_size: Expr, stages: int = 0
) -> Iterator[list[Expr]]:
    """Tiles are numbered by group of the last axis, then by the other axes, then by position in the group."""
    *others, last = (binary("max", builder.snapshot("extent", size), 0) for size in domain)
    group = builder.let("group", binary("max", binary("min", group_size, last), 1))
    tiles = (last + group - 1) // group * group if others else last
    for size in others:
        tiles *= size
    with serial_loop(builder, index, tiles, wave_size, stages) as tile:
        if not others:
            yield [tile]
            return
        if isinstance(tile, Var):
            builder.offer_name(tile, "tile")
        rest, *coordinates = unravelled(tile // group, others)
        coordinates.append(rest * group + tile % group)
        is_padded = known_int(last % group) != 0
        with guarded(builder, binary("<", coordinates[-1], last) if is_padded else TRUE):
            yield coordinates
