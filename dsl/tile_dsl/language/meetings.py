"""Barriers among blocks: those of a grid, or of a cluster. Each is a counter in scratch that only ever grows."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tile_dsl.frontend.builder import Builder, in_kernel
from tile_dsl.frontend.source import here
from tile_dsl.frontend.values import Value
from tile_dsl.ir.dtypes import int32
from tile_dsl.ir.expr import (
    TRUE,
    Buffer,
    Expr,
    Load,
    Var,
    as_expr,
    binary,
    cast,
    flat_index,
    product,
    tile_buffer,
    unravelled,
)
from tile_dsl.ir.stmt import Allocate, Atomic, Barrier, Break, If, Launch, Let, Store, While
from tile_dsl.language.launch import Kernel, get_block_bindings, get_block_extents
from tile_dsl.language.threads.warp_specialization import outside_parallel


class _Meeting:
    """Each run of `members` blocks, in the order of the launch, has a counter."""

    def __init__(self, builder: Builder, members: Expr, groups: Expr, is_grid: bool) -> None:
        where, self.thread = here(), builder.launch("A barrier").launch.thread
        self.members, self.is_grid, self.group = cast(members, int32), is_grid, Var("group")
        self.counters = Buffer("arrivals", (builder.expanded(groups),), int32, "global", (as_expr(1),), where)
        self.target = tile_buffer("awaited", (), int32, "local", where)
        builder.scratch.append(self.counters)
        block = Var("group")
        clearing = Store(self.counters, (block,), as_expr(0), location=where)
        host = list(builder.frame.chain())[-1]
        host.statements.append(Launch((block,), self.counters.shape, Var("thread"), 1, (clearing,), location=where))
        self.shape = builder.launch("A barrier").cluster_shape
        builder.expansions[self._prepared] = None

    def _prepared(self, launch: Launch) -> Launch:
        if launch.thread is not self.thread:
            return launch
        if not self.is_grid:
            launch = _in_cluster_order(launch, self.shape)
        group = as_expr(0) if self.is_grid else launch.blocks[0] // self.members
        start = Let(self.group, group), Allocate(self.target), Store(self.target, (), as_expr(0))
        body = (*(replace(stmt, location=launch.location) for stmt in start), *launch.body)
        is_cooperative = launch.is_cooperative or self.is_grid
        return replace(launch, body=body, is_cooperative=is_cooperative, has_block_barriers=True)

    def arrive(self, builder: Builder) -> None:
        builder.emit(Barrier())
        arrival = Atomic("add", self.counters, (self.group,), as_expr(1), None, True, location=here())
        builder.emit(If(binary("==", self.thread, 0), (arrival,)))

    def wait(self, builder: Builder) -> None:
        where, seen, target = here(), Var("seen"), Load(self.target, ())
        builder.emit(Store(self.target, (), target + self.members))
        look = Atomic("add", self.counters, (self.group,), as_expr(0), seen, True, location=where)
        leave = If(binary("<=", 0, seen - target), (Break(location=where),), location=where)
        builder.emit(If(binary("==", self.thread, 0), (While(TRUE, (look, leave), location=where),)))
        builder.emit(Barrier())


def _in_cluster_order(launch: Launch, shape: tuple[int, ...]) -> Launch:
    """A grid of one axis, on which the blocks of each cluster are neighbours, and so start together."""
    flat, sizes = Var("block"), shape[: len(launch.grid)]
    cluster, *within = unravelled(flat, sizes[::-1])
    counts = [extent // size for extent, size in zip(launch.grid, sizes, strict=True)]
    places = zip(launch.blocks, unravelled(cluster, counts[-2::-1])[::-1], within[::-1], sizes, strict=True)
    lets = (Let(var, cast(outer * size + inner, int32), location=launch.location) for var, outer, inner, size in places)
    return replace(launch, blocks=(flat,), grid=(product(launch.grid),), body=(*lets, *launch.body), raster_group=0)


def _meeting(what: str, is_grid: bool) -> tuple[Builder, _Meeting]:
    builder = outside_parallel(what)
    open_launch, kind = builder.launch(what), "grid" if is_grid else "cluster"
    if kind not in open_launch.meetings:
        blocks = product(open_launch.launch.grid)
        members = blocks if is_grid else as_expr(get_cluster_size())
        open_launch.meetings[kind] = _Meeting(builder, members, as_expr(1) if is_grid else blocks // members, is_grid)
    return builder, open_launch.meetings[kind]


def sync_grid() -> None:
    """Waits for every block, and sees what they wrote before. All of them must fit on the device at once."""
    builder, meeting = _meeting("T.sync_grid", is_grid=True)
    meeting.arrive(builder)
    meeting.wait(builder)


def cluster_arrive() -> None:
    """The first half of `T.cluster_sync`."""
    builder, meeting = _meeting("T.cluster_arrive", is_grid=False)
    meeting.arrive(builder)


def cluster_wait() -> None:
    """The second half of `T.cluster_sync`."""
    builder, meeting = _meeting("T.cluster_wait", is_grid=False)
    meeting.wait(builder)


def cluster_sync() -> None:
    """Waits for the blocks of this cluster, and sees what they wrote to tensors before."""
    cluster_arrive()
    cluster_wait()


def ClusterKernel(*blocks: Any, threads: Any = None, cluster_dims: Any = None, prelude: str | None = None) -> Kernel:
    """`T.Kernel`, whose blocks form clusters of `cluster_dims`."""
    return Kernel(*blocks, threads=threads, prelude=prelude, cluster_dims=cluster_dims)


def get_cluster_dims() -> list[int]:
    """The blocks of a cluster along all three axes."""
    return list(in_kernel("A cluster's shape").launch("A cluster's shape").cluster_shape)


def get_cluster_size() -> int:
    """The number of blocks in a cluster."""
    return math.prod(get_cluster_dims())


def get_cluster_ids() -> list[Any]:
    """This cluster's index along all three axes."""
    return [index // size for index, size in zip(get_block_bindings(), get_cluster_dims(), strict=True)]


def get_cluster_id(dim: int = 0) -> Any:
    """This cluster's index along one axis."""
    return get_cluster_ids()[dim]


def get_cluster_extents() -> list[Any]:
    """The number of clusters along all three axes."""
    return [extent // size for extent, size in zip(get_block_extents(), get_cluster_dims(), strict=True)]


def get_cluster_extent(dim: int = 0) -> Any:
    """The number of clusters along one axis."""
    return get_cluster_extents()[dim]


def block_rank_in_cluster() -> Value:
    """This block's number in its cluster, with the first axis fastest."""
    sizes = get_cluster_dims()[::-1]
    return Value(
        flat_index(((index % size).use() for index, size in zip(get_block_bindings()[::-1], sizes, strict=True)), sizes)
    )
