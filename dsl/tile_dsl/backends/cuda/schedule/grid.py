"""From the program's grid to the hardware's."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.rasterization import UNEVEN_GROUP, BlockOrder, block_count, divide
from tile_dsl.ir.dtypes import int32
from tile_dsl.ir.evaluate import NotEvaluable, evaluate
from tile_dsl.ir.expr import Call, Expr, Var, as_expr, cast
from tile_dsl.ir.stmt import Block, For, Launch, Let

_LONGEST_OUTER_AXIS = 65535
_SAMPLE_SIZE = 4096


def place_blocks(context: Context) -> tuple[tuple[Expr, Expr, Expr], Block]:
    """The grid to launch, and the statements that bind the program's block indices.

    Where blocks differ in length, the long ones go first, a rasterisation group of rows at a time: short ones then fill
    the end.
    """
    launch, trend = context.launch, _length_trend(context)
    if trend and not launch.raster_group:
        launch = replace(launch, raster_group=UNEVEN_GROUP, raster_order="row")
    grid, lets = _bind_indices(context, launch)
    if trend > 0:
        first, size = launch.blocks[0], launch.grid[0]
        lets = tuple(
            replace(let, value=cast(size - 1 - let.value, first.dtype)) if let.var is first else let for let in lets
        )
    return grid, lets


def _length_trend(context: Context) -> int:
    """Whether the pipelined loops get longer (1) or shorter (-1) along the grid's first axis, at one sample size."""
    program, launch = context.program, context.launch
    sizes = (var for var in (*program.symbols, *program.parameters) if isinstance(var, Var))
    sample = dict.fromkeys(sizes, _SAMPLE_SIZE) | dict.fromkeys(launch.blocks, 0)

    def length(at_end: bool) -> int:
        values, iterations = sample | {launch.blocks[0]: at_end * (evaluate(launch.grid[0], sample) - 1)}, 0
        for stmt in launch.body:
            with suppress(NotEvaluable):
                if isinstance(stmt, Let):
                    values[stmt.var] = evaluate(stmt.value, values)
                elif isinstance(stmt, For) and stmt.stages:
                    iterations += evaluate(stmt.stop - stmt.start, values) // stmt.step
        return iterations

    try:
        first, last = length(False), length(True)
    except NotEvaluable:
        return 0
    return (last > 2 * first) - (first > 2 * last)


def _bind_indices(context: Context, launch: Launch) -> tuple[tuple[Expr, Expr, Expr], tuple[Let, ...]]:
    one, order = as_expr(1), BlockOrder()
    x, y, z = (*launch.grid, one, one)[:3]
    hardware = [Call(f"block_{axis}", (), int32) for axis in "xyz"]
    context.ranges.bind_size(hardware[0])
    raster_group = launch.raster_group if len(launch.grid) > 1 else 0
    if not raster_group and all(context.ranges.bounds(size)[1] <= _LONGEST_OUTER_AXIS for size in (y, z)):
        return (x, y, z), order.bound(launch, hardware)
    width, height = cast(x, int32), cast(y, int32)
    layer, place = divide(hardware[0], width * height) if len(launch.grid) > 2 else (as_expr(0), hardware[0])
    if raster_group:
        column, row = order.rasterised(order.named("place", place), width, height, raster_group, launch.raster_order)
    else:
        row, column = divide(place, width)
    return (block_count(launch), one, one), order.bound(launch, (column, row, layer))
