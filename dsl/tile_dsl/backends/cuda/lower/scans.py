"""Running sums, in shared memory. Each line goes to a warp, or if there are many lines, to a thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.nodes import site
from tile_dsl.ir.expr import Call, Expr, Load, Var, as_expr, binary, const, select, tile_buffer
from tile_dsl.ir.stmt import Allocate, Block, Copy, Cumsum, For, If, Let, Parallel, Region, Stmt, Store
from tile_dsl.targets.architectures import WARP
from tile_dsl.transforms.elementwise import index_variables

_LONGEST_RUN = 7  # of one lane. An odd length spreads the lanes over the banks.
_LINES_FOR_EACH_WARP = 8

Element = Callable[[tuple[Expr, ...], Expr], Load]


def running_sum(context: Context, cumsum: Cumsum) -> Iterator[Stmt]:
    region, axis, location = cumsum.region, cumsum.axis, cumsum.location
    length, lines = region.extents[axis], region.extents[:axis] + region.extents[axis + 1 :]
    if length == 1:
        return
    if region.buffer.scope == "fragment":
        name = f"{region.buffer.name}_shared"
        region = Region.whole(tile_buffer(name, region.extents, region.buffer.dtype, "shared", location))
        yield from (Allocate(region.buffer), Copy(cumsum.region, region, location=location))

    def element(line: tuple[Expr, ...], position: Expr) -> Load:
        moves = (*line[:axis], length - 1 - position if cumsum.reverse else position, *line[axis:])
        return Load(region.buffer, tuple(a + b for a, b in zip(region.starts, moves, strict=True)), location)

    # Neighbouring threads read neighbouring lines without conflict, unless the lines run along memory.
    is_few = math.prod(lines) < _LINES_FOR_EACH_WARP * (context.threads // WARP) or axis == len(lines)
    by_warps = is_few and length > 8 and context.threads % WARP == 0
    yield (_by_warps if by_warps else _by_threads)(context, cumsum, element, lines, length)
    if region is not cumsum.region:
        yield Copy(region, cumsum.region, location=location)


def _by_threads(context: Context, cumsum: Cumsum, element: Element, lines: tuple[int, ...], length: int) -> Stmt:
    line, where = index_variables(len(lines)), cumsum.location
    total = tile_buffer("total", (), cumsum.region.buffer.dtype, "local")

    def step(position: Expr) -> Block:
        here = element(line, position + 1)
        return Store(total, (), Load(total, ()) + here), Store(
            here.buffer, here.indices, Load(total, ()), location=where
        )

    steps = context.loop("position", length - 1, step, unroll=length <= 64)
    body = Allocate(total), Store(total, (), element(line, as_expr(0))), *steps
    return Parallel(line, tuple(map(as_expr, lines)), body, location=where)


def _by_warps(context: Context, cumsum: Cumsum, element: Element, lines: tuple[int, ...], length: int) -> Stmt:
    """Each lane sums a short run, and a butterfly of shuffles gives it the sum of the runs before its own."""
    dtype, where = cumsum.region.buffer.dtype, cumsum.location
    zero, lane, run = const(-0.0, dtype), context.thread % WARP, min(-(-length // WARP), _LONGEST_RUN)
    sums, carried = tile_buffer("sums", [run], dtype, "local"), tile_buffer("carried", (), dtype, "local")
    number = context.variable("line", math.prod(lines))
    line = tuple(number // math.prod(lines[axis + 1 :]) % extent for axis, extent in enumerate(lines))

    def stretch(iteration: Expr) -> Iterator[Stmt]:
        places = [(iteration * WARP + lane) * run + step for step in range(run)]
        total: Expr = zero
        for step, place in enumerate(places):
            yield Store(sums, (as_expr(step),), total + select(binary("<", place, length), element(line, place), zero))
            total = Load(sums, (as_expr(step),))
        before: Expr = Load(carried, ())
        for distance in (1, 2, 4, 8, 16):
            other, both, earlier = (Var(name, dtype) for name in ("other", "both", "before"))
            yield Let(other, Call("shuffle_xor", (total, as_expr(distance), site(cumsum)), dtype))
            yield Let(earlier, select(binary("!=", binary("&", lane, distance), 0), before + other, before))
            yield Let(both, total + other)
            total, before = both, earlier
        for step, place in enumerate(places):
            here = element(line, place)
            store = Store(here.buffer, here.indices, before + Load(sums, (as_expr(step),)), location=where)
            yield If(binary("<", place, length), (store,), location=where)
        yield Store(carried, (), Load(carried, ()) + total)

    iterations = -(-length // (WARP * run))
    body = (
        Allocate(sums),
        Allocate(carried),
        Store(carried, (), zero),
        *context.loop("iteration", iterations, stretch, iterations <= 8),
    )
    # Its start differs between threads, so barriers go round the loop and not into it.
    return For(number, context.thread // WARP, as_expr(math.prod(lines)), body, context.threads // WARP, location=where)
