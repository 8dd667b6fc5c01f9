"""Tiles whose rows run through several axes of a tensor, as in `X[y + i // 8, x + i % 8, j]`. Each is a box to TMA."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tile_dsl.ir.expr import Binary, Buffer, Expr, Var, conjuncts, const, known_int, unravelled
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import Parallel, Region
from tile_dsl.ir.visit import loads, substitute, variables
from tile_dsl.transforms.tidy import region_of

_MOST_ROWS = 1024


@dataclass(frozen=True)
class Stacked(Region):
    """A box as a matrix. Its columns are the buffer's last axis, and its rows all the others, in row-major order."""

    @property
    def shape(self) -> tuple[int, ...]:
        return math.prod(self.extents[:-1]), self.extents[-1]

    def element(self, offsets: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return super().element((*unravelled(offsets[0], super().shape[1:-1]), offsets[1]))


def box_of(
    loop: Parallel, buffer: Buffer, indices: tuple[Expr, ...], ranges: Ranges, inner: frozenset[Var] = frozenset()
) -> Region | None:
    """As `region_of`, but it may be `Stacked`."""
    return region_of(loop, buffer, indices, ranges, inner) or _stacked(loop, buffer, indices, ranges, inner)


def _stacked(
    loop: Parallel, buffer: Buffer, indices: tuple[Expr, ...], ranges: Ranges, inner: frozenset[Var]
) -> Stacked | None:
    """Digits have many spellings, so each index is worked out for every row."""
    sizes = [known_int(extent) or 0 for extent in loop.extents]
    if len(sizes) != 2 or min(sizes) < 2 or sizes[0] > _MOST_ROWS or len(indices) < 3 or loads(*indices):
        return None
    (row, column), lines = loop.vars, [Linear.of(index) for index in indices]
    digits = [Linear({atom: c for atom, c in line.terms.items() if variables(atom) == {row}}) for line in lines[:-1]]
    origins = (line - part for line, part in zip(lines, [*digits, Linear({column: 1})], strict=True))
    starts = tuple(origin.expr(index.dtype) for origin, index in zip(origins, indices, strict=True))
    if variables(*starts) & {row, column, *inner} or not all(map(ranges.is_exact, indices)):
        return None
    parts = [digit.expr(index.dtype) for digit, index in zip(digits, indices, strict=False)]

    def place(number: int) -> list[int | None]:
        return [known_int(substitute(part, {row: const(number, row.dtype)})) for part in parts]

    extents = [(last or 0) + 1 for last in place(sizes[0] - 1)]
    if min(extents) < 1 or math.prod(extents) != sizes[0]:
        return None
    steps = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
    if any(place(n) != [n // step % side for step, side in zip(steps, extents, strict=True)] for n in range(sizes[0])):
        return None
    return Stacked(buffer, starts, (*extents, sizes[1]))


def with_limits(
    region: Region, indices: tuple[Expr, ...], wanted: Expr, loop: Parallel, ranges: Ranges
) -> Region | None:
    """If all that `wanted` asks is that some of the `indices`, which sweep the region, be before an end."""
    limits: list[Expr | None] = [None] * len(indices)
    for test in conjuncts(wanted):
        if not (isinstance(test, Binary) and test.op in ("<", "<=") and all(map(ranges.is_exact, test.operands))):
            return None
        ends = {
            axis: (Linear.slack(test) + Linear.of(indices[axis]) + 1).expr(test.left.dtype)
            for axis in region.axes
            if indices[axis].dtype == test.left.dtype and limits[axis] is None
        }
        axis = next((axis for axis, end in ends.items() if variables(end).isdisjoint(loop.vars)), None)
        if axis is None or loads(ends[axis]) or not ranges.is_exact(ends[axis]):
            return None
        limits[axis] = ends[axis]
    return replace(region, limits=tuple(limits))


def part_of(region: Region, shape: tuple[int, int], starts: tuple[Expr, ...]) -> Region | None:
    """A piece of a matrix that starts at a multiple of its own `shape`, if that is a box too."""
    if not isinstance(region, Stacked):
        sizes = dict(zip(region.axes, shape, strict=True))
        return Region(region.buffer, starts, tuple(sizes.get(axis, 1) for axis in range(len(starts))))
    rows, extents = shape[0], [shape[1]]
    for extent in reversed(region.extents[:-1]):
        if max(extent, rows) % (side := min(extent, rows)):
            return None
        extents.insert(0, side)
        rows //= side
    return Stacked(region.buffer, starts, tuple(extents))
