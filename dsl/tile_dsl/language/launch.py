"""T.Kernel, and the indices of its blocks and threads."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tile_dsl.frontend import limits
from tile_dsl.frontend.builder import Builder, OpenLaunch, current
from tile_dsl.frontend.source import beyond_limit, here, refuse
from tile_dsl.frontend.values import Value, as_python, constant, integer
from tile_dsl.ir.dtypes import int32
from tile_dsl.ir.expr import Const, Expr, Var, as_expr, binary, known_int
from tile_dsl.ir.stmt import Assert, Launch
from tile_dsl.language.threads.extern import import_source
from tile_dsl.targets.architectures import WARP


class KernelLeft(BaseException):
    """Ends the tracing of a `T.Kernel` block, from a place that every thread reaches."""


class Kernel:
    """`with T.Kernel(x, y, threads=128) as (bx, by):` runs its body once for each block of the grid."""

    def __init__(self, *grid: Any, threads: Any = None, prelude: str | None = None, cluster_dims: Any = None) -> None:
        self._prelude, self._cluster = prelude, cluster_dims or 1
        self._grid, self._threads, self._location = grid or (1,), 128 if threads is None else threads, here()

    def __enter__(self) -> Any:
        builder = current("T.Kernel")
        if builder.open_launch is not None:
            raise refuse("T.Kernel blocks cannot be nested.", "Put one after the other: they run in order.")
        if builder.unknown_sizes and not builder.has_absent_tensors:
            name = next(iter(builder.unknown_sizes.values()))
            raise refuse(
                f"Nothing gives the T.const `{name}` a value.",
                f"Write a bare `{name}` in the shape or strides of a tensor parameter, or pass `{name}=` to `compile`.",
            )
        if len(self._grid) > 3:
            raise refuse(f"A grid has up to 3 axes, not {len(self._grid)}.", "Merge axes, and split with // and %.")
        grid = tuple(integer(size, "A grid size") for size in self._grid)
        if any((known_int(size) or 0) < 0 for size in grid):
            raise refuse("A grid size cannot be negative.", "Check how it is computed.")
        shape = (1,) if builder.shapes_only else self._thread_shape()
        blocks, thread = tuple(Var(f"block_{axis}") for axis in "xyz"[: len(grid)]), Var("thread")
        for var, size in (*zip(blocks, grid, strict=True), (thread, as_expr(math.prod(shape)))):
            builder.ranges.bind(var, 0, size - 1)
            builder.awaits_name(var)
        launch = Launch(blocks, grid, thread, math.prod(shape), (), location=self._location)
        launch = launch if builder.carried is None else replace(launch, style="threads")
        builder.open("launch")
        builder.open_launch = OpenLaunch(launch, shape)
        builder.open_launch.cluster_shape = self._cluster_shape(builder, grid)
        import_source(self._prelude)
        return Value(blocks[0]) if len(blocks) == 1 else [Value(block) for block in blocks]

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> bool:
        if error_type in (None, KernelLeft):
            builder = current()
            launch = replace(builder.launch("T.Kernel").launch, body=builder.close())
            builder.open_launch = None
            builder.emit(launch)
        return error_type is KernelLeft

    def _cluster_shape(self, builder: Builder, grid: tuple[Expr, ...]) -> tuple[int, ...]:
        given = self._cluster if isinstance(self._cluster, list | tuple) else (self._cluster,)
        shape = (*(constant(size, "`cluster_dims`", least=1) for size in given), 1, 1)[:3]
        for size, extent in zip(shape, (*grid, as_expr(1), as_expr(1)), strict=False):
            if known_int(rest := extent % size) is None and not builder.shapes_only:
                builder.emit(Assert(binary("==", rest, 0), "the grid is not made of whole clusters"))
            elif known_int(rest):
                raise refuse(f"{known_int(extent)} blocks do not form clusters of {size}.", "Round the grid up.")
        return shape

    def _thread_shape(self) -> tuple[int, ...]:
        given = self._threads if isinstance(self._threads, list | tuple) else (self._threads,)
        shape = tuple(constant(size, "`threads`", least=1) for size in given)
        if not 1 <= len(shape) <= 3 or math.prod(shape) > limits.THREADS:
            raise beyond_limit(
                f"A block has up to {limits.THREADS} threads on up to 3 axes, not {self._threads}.",
                "Use more blocks, or give each thread more work.",
            )
        return shape


def _axis(dim: Any) -> int:
    axis = constant(dim, "`dim`", least=0)
    if axis > 2:
        raise refuse(f"`dim` must be 0, 1 or 2, not {axis}.", "Threads and blocks have three axes.")
    return axis


def get_thread_binding(dim: int = 0) -> Value:
    """This thread's index along one axis of `threads=`."""
    thread, axis = flat_thread("T.get_thread_binding").use(), _axis(dim)
    shape = get_thread_extents()
    index = thread // math.prod(shape[:axis])
    return Value(index if math.prod(shape[axis + 1 :]) == 1 and shape[axis] > 1 else index % shape[axis])


def get_thread_bindings() -> list[Value]:
    """This thread's index along all three axes."""
    return [get_thread_binding(axis) for axis in range(3)]


def get_block_binding(dim: int = 0) -> Value:
    """This block's index along one axis of the grid."""
    blocks = current("T.get_block_binding").launch("T.get_block_binding").launch.blocks
    absent = Const(0, int32, is_folded=True)  # an index, not a Python constant
    return Value((*blocks, absent, absent)[_axis(dim)])


def get_block_bindings() -> list[Value]:
    """This block's index along all three axes."""
    return [get_block_binding(axis) for axis in range(3)]


def get_thread_extent(dim: int = 0) -> int:
    """The number of threads along one axis of the block. It is a constant, so it can size a shared tile."""
    return get_thread_extents()[_axis(dim)]


def get_thread_extents() -> list[int]:
    """The number of threads along all three axes."""
    return [*current("A block's shape").launch("A block's shape").thread_shape, 1, 1][:3]


def get_block_extent(dim: int = 0) -> Any:
    """The number of blocks along one axis of the grid."""
    return get_block_extents()[_axis(dim)]


def get_block_extents() -> list[Any]:
    """The number of blocks along all three axes."""
    return [*map(as_python, current("A grid's shape").launch("A grid's shape").launch.grid), 1, 1][:3]


def flat_thread(what: str) -> Value:
    open_launch = current(what).launch(what)
    if open_launch.launch.style == "tiles":
        open_launch.launch = replace(open_launch.launch, style="thread_index")
    return Value(open_launch.launch.thread)


def get_lane_idx(warp_size: int | None = None) -> Value:
    """This thread's index in its warp."""
    return flat_thread("T.get_lane_idx") % (warp_size or WARP)


def get_warp_idx(warp_size: int | None = None) -> Value:
    """The index of this thread's warp in the block."""
    return flat_thread("T.get_warp_idx") // (warp_size or WARP)


def get_warp_group_idx(warp_size: int | None = None, warps_per_group: int | None = None) -> Value:
    """The index of this thread's warpgroup in the block."""
    return flat_thread("T.get_warp_group_idx") // ((warp_size or WARP) * (warps_per_group or 4))


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Runs the blocks in rasterisation groups of `panel_size`, for the cache's sake. Only speed changes."""
    open_launch = current("T.use_swizzle").launch("T.use_swizzle")
    if order not in ("row", "col", "column"):
        raise refuse(f"{order!r} is not an order.", 'Use "row" or "column".')
    if enable:
        raster_group = constant(panel_size, "`panel_size`", least=0)
        open_launch.launch = replace(
            open_launch.launch, raster_group=raster_group, raster_order="row" if order == "row" else "column"
        )
