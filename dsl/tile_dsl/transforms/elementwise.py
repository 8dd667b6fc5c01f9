"""Copies and fills as parallel loops, which is what they mean."""

from __future__ import annotations

from tile_dsl.ir.expr import TRUE, Expr, Load, Var, all_of, as_expr, binary, cast, or_padding
from tile_dsl.ir.stmt import Block, Copy, Fill, For, If, Parallel, Patches, Region, Stmt, Store
from tile_dsl.ir.visit import transform

_INDEX_NAMES = "ijklmn"


def index_variables(count: int) -> tuple[Var, ...]:
    return tuple(Var(_INDEX_NAMES[axis % len(_INDEX_NAMES)]) for axis in range(count))


def within_limits(region: Region, indices: tuple[Expr, ...]) -> Expr:
    """Whether the element at `indices` is before each of the region's run-time ends."""
    pairs = zip(indices, region.limits, strict=False)
    return all_of(binary("<", index, limit) for index, limit in pairs if limit is not None)


def as_parallel(stmt: Copy | Fill) -> Parallel:
    """The loop runs over the regions' `shape`, so it has no variables when they hold one element."""
    destination, location = stmt.destination, stmt.location
    offsets = index_variables(len(destination.shape))
    if isinstance(stmt, Fill):
        value = stmt.value
    else:
        indices = stmt.source.element(offsets)
        loaded = Load(stmt.source.buffer, indices, location)
        value = or_padding(within_limits(stmt.source, indices), loaded)
    indices = destination.element(offsets)
    body: Stmt = Store(destination.buffer, indices, cast(value, destination.buffer.dtype), location=location)
    wanted = within_limits(destination, indices)
    if wanted != TRUE:
        body = If(wanted, (body,), location=location)
    return Parallel(offsets, tuple(map(as_expr, destination.shape)), (body,), location=location)


def serially(loop: Parallel) -> Block:
    """The same iterations, all in the thread that meets the loop."""
    body = loop.body
    for var, extent in zip(reversed(loop.vars), reversed(loop.extents), strict=True):
        body = (For(var, cast(as_expr(0), var.dtype), extent, body, location=loop.location),)
    return body


def once(*body: Stmt) -> Parallel:
    """The statements, run by one thread."""
    return Parallel(index_variables(1), (as_expr(1),), body, location=body[0].location)


def gather_patches(body: Block) -> Block:
    """For a back end whose copies take only boxes."""
    return transform(body, lambda s: as_parallel(s) if isinstance(s, Copy) and isinstance(s.source, Patches) else s)
