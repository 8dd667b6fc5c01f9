"""Loads only the inside of a tile that hangs over its tensor's end, once every stage holds the zeros for the rest.

When many blocks ask TMA for rows that lie outside a tensor, each costs as much as about four rows inside.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tile_dsl.analysis.effects import own_effects
from tile_dsl.backends.cuda.context import VECTOR_BYTES, Context
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.backends.cuda.memory import tma
from tile_dsl.backends.cuda.nodes import Acquire, Release, Wgmma
from tile_dsl.ir.dtypes import boolean, int32
from tile_dsl.ir.expr import Buffer, Const, Expr, Load, Var, all_of, as_expr, binary, cast, select, tile_buffer
from tile_dsl.ir.stmt import Block, For, Let, Region, Stmt, Store
from tile_dsl.ir.visit import child_blocks, find_all, loads, variables, walk


@dataclass(frozen=True)
class Edge:
    """Along one axis of a tile, the last one in the tensor begins at `start` and has `length` of its `extent` inside.

    `streak` counts the latest loads that were of such a tile; downwards, if they were shared with another block.
    """

    tile: Buffer
    is_along_rows: bool  # rather than across them
    extent: int
    start: Expr
    length: Expr
    streak: Buffer

    def axis(self, source: Region) -> int:
        return _axis(source, self.is_along_rows)

    def count(self, context: Context, source: Region, is_shared: Expr) -> tuple[Var, Block]:
        """Whether this load can be short. Blocks that share a whole streak agree on that."""
        stages, streak = context.pipelines[self.tile].stages, Load(self.streak, ())
        given = source.starts[self.axis(source)]
        is_last = all_of([binary("==", given, cast(self.start, given.dtype)), binary("<", self.length, self.extent)])
        before = binary("max", select(is_shared, 0 - streak, streak), 0)
        count, is_short = Var(f"{self.tile.name}_in_a_row", int32), Var(f"{self.tile.name}_is_short", boolean)
        return is_short, (
            Let(count, context.simplify(select(is_last, binary("min", before, stages) + 1, as_expr(0)))),
            Store(self.streak, (), context.simplify(select(is_shared, 0 - count, count))),
            Let(is_short, binary("<", stages, count)),
        )

    @property
    def missing_bytes(self) -> Expr:
        return (self.extent - self.length) * (self.tile.size // self.extent * self.tile.dtype.bytes)

    def loads(self, context: Context, source: Region, load: Callable[[tma.Box], Stmt]) -> Iterator[Stmt]:
        """The boxes that are inside, and one that is cut short."""
        axis, layout = self.axis(source), SharedLayout.of(self.tile)
        side = tma.box_shape(source, layout)[axis]
        rest = context.simplify((self.length - 1) % side + 1)
        for box, short in zip(
            tma.boxes(context, source, layout), tma.boxes(context, source, layout, (axis, rest)), strict=True
        ):
            first = box.column if self.is_along_rows else box.row
            if side == self.extent:
                yield load(short)
            else:
                partly = context.when(binary("<", first, self.length), [load(short)])
                yield from context.when(binary("<=", first + side, self.length), [load(box)], partly)


def _axis(source: Region, is_along_rows: bool) -> int:
    return len(source.extents) - 1 if is_along_rows else source.axes[0]


def find_edges(context: Context, body: Block, steps: Block) -> dict[Buffer, Edge]:
    """For the operands of wgmma that only the producer's `steps` fill."""
    operands = {region.buffer for stmt in find_all(body, Wgmma) for region in (stmt.a, stmt.b)}
    written = {tile for stmt in walk(body) if not _keeps_zeros(stmt) for tile in own_effects(stmt).changed}
    uses: dict[Buffer, list[tuple[int, Region, set[Var]]]] = defaultdict(list)
    for depth, acquire, moving in _acquires(steps, 0, set()):
        for tile, source in zip(acquire.pipeline.buffers, acquire.sources, strict=True):
            uses[tile].append((depth, source, moving))
    edges = {}
    for tile, found in uses.items():
        depth, deepest, moving = max(found, key=lambda use: use[0])
        sources = [source for _, source, _ in found]
        if not depth or tile in written or tile not in operands or not SharedLayout.of(tile).swizzle:
            continue
        if any(type(source) is not Region or len(source.axes) != 2 for source in sources):
            continue
        for is_along_rows in (False, True):
            start = deepest.starts[_axis(deepest, is_along_rows)]
            is_still = variables(start).isdisjoint(moving) and not loads(start)
            if is_still and (edge := _edge(context, tile, sources, is_along_rows)):
                edges[tile] = edge
                break
    return edges


def _keeps_zeros(stmt: Stmt) -> bool:
    is_zero = isinstance(stmt, Store) and isinstance(stmt.value, Const) and str(stmt.value.value) in ("0", "0.0")
    return is_zero or isinstance(stmt, Acquire | Release)


def _acquires(block: Block, depth: int, moving: set[Var]) -> Iterator[tuple[int, Acquire, set[Var]]]:
    """Each with the number of loops around it, and the variables that change within the innermost."""
    for stmt in block:
        if isinstance(stmt, Acquire):
            yield depth, stmt, moving
        elif isinstance(stmt, Let) and (variables(stmt.value) & moving or loads(stmt.value)):
            moving = moving | {stmt.var}
        for child in child_blocks(stmt):
            yield from _acquires(child, *((depth + 1, {stmt.var}) if isinstance(stmt, For) else (depth, moving)))


def _edge(context: Context, tile: Buffer, sources: list[Region], is_along_rows: bool) -> Edge | None:
    """None unless the sources all end alike, at a place that their tiles may well hang over."""
    axes = [_axis(source, is_along_rows) for source in sources]
    sizes = {source.buffer.shape[axis] for source, axis in zip(sources, axes, strict=True)}
    extent, unit = sources[0].extents[axes[0]], VECTOR_BYTES // tile.dtype.bytes if is_along_rows else 1
    on_grid = (context.ranges.is_multiple(s.starts[axis], extent) for s, axis in zip(sources, axes, strict=True))
    if len(sizes) > 1 or not all(on_grid):
        return None
    last = (binary("max", cast(sizes.pop(), int32), 1) - 1) // unit * unit
    start, length = context.simplify(last // extent * extent), context.simplify(last % extent + unit)
    if context.ranges.proves(binary("==", length, extent)):
        return None
    return Edge(tile, is_along_rows, extent, start, length, tile_buffer(f"{tile.name}_streak", [], int32, "local"))
