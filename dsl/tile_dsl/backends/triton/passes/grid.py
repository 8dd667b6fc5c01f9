"""From the program's grid to Triton's, which here has one axis."""

from __future__ import annotations

from tile_dsl.backends.rasterization import UNEVEN_GROUP, BlockOrder, divide
from tile_dsl.ir.dtypes import int32
from tile_dsl.ir.expr import Expr, Var, as_expr, binary, cast, product
from tile_dsl.ir.stmt import Block, For, Gemm, Launch, Let, While
from tile_dsl.ir.visit import variables, walk
from tile_dsl.targets.architectures import Architecture


def running_blocks(launch: Launch) -> Expr:
    """The `block_count` inside the kernel, where it is known to be positive and to fit."""
    return product(cast(size, int32) for size in launch.grid)


def bind_blocks(launch: Launch, number: Var, architecture: Architecture) -> Block:
    """The statements that work out the program's block indices from the `number` of a Triton program."""
    order = BlockOrder()
    width, height = (cast(size, int32) for size in (*launch.grid, as_expr(1))[:2])
    kinds = {type(stmt) for stmt in walk(launch.body)}
    may_reorder = Gemm in kinds and While not in kinds  # a block may wait for those before it
    place: Expr = number
    if may_reorder and architecture.dies > 1:
        # Programs are dealt to the dies in turn. Each die gets a run of neighbours, which share operands in its cache.
        iteration, die = divide(number, architecture.dies)
        share, spare = divide(running_blocks(launch), architecture.dies)
        place = order.named("place", die * share + binary("min", die, spare) + iteration)
    layer, place = divide(place, width * height) if len(launch.grid) > 2 else (as_expr(0), place)
    is_uneven = may_reorder and _loops_grow_with_first_axis(launch)
    raster_group = (launch.raster_group or UNEVEN_GROUP * is_uneven) if len(launch.grid) > 1 else 0
    if raster_group:
        column, row = order.rasterised(order.named("in_layer", place), width, height, raster_group, launch.raster_order)
    else:
        row, column = divide(place, width) if len(launch.grid) > 1 else (as_expr(0), place)
    return order.bound(launch, (width - 1 - column if is_uneven else column, row, layer))


def _loops_grow_with_first_axis(launch: Launch) -> bool:
    """As under a causal mask. The long blocks then go first, so that short ones fill the end."""
    following = {launch.blocks[0]}
    for stmt in launch.body:
        if isinstance(stmt, Let) and variables(stmt.value) & following:
            following.add(stmt.var)
        if isinstance(stmt, For) and stmt.stages and variables(stmt.stop) & following:
            return not variables(stmt.start) & following
    return False
