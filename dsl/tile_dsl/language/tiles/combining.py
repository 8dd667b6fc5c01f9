"""Reductions and scans with the user's own combiner, over one tile or several.

The combiner need only be associative: elements keep their order. Each thread folds a run of neighbours, and the runs'
totals are then combined in shared memory, doubling the reach at each step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tile_dsl.frontend.boxes import static_region
from tile_dsl.frontend.builder import Builder, in_kernel
from tile_dsl.frontend.loops import guarded, parallel_loop, serial_nest
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.tensors import Element, Tensor, as_slice
from tile_dsl.frontend.values import Value, constant, named, truth
from tile_dsl.ir.expr import as_expr
from tile_dsl.ir.stmt import Region
from tile_dsl.language.memory import alloc_var, allocate
from tile_dsl.language.threads import scalars
from tile_dsl.language.tiles.copies import copy

Combine = Callable[..., Any]
_SHORTEST_RUN = 4


def axis_of(region: Region, dim: Any) -> int:
    """As in TileLang, `dim` counts every axis of the buffer."""
    axis, rank = constant(dim, "`dim`"), len(region.extents)
    if not -rank <= axis < rank:
        raise refuse(f"`{region.buffer.name}` has no axis {axis}.", f"Give a `dim` from {-rank} to {rank - 1}.")
    return axis % rank


def running_axis(operand: Any, region: Region, dim: Any, is_tilelangs: bool = False) -> int:
    """Torch would not count an axis with a plain index. Where only one of the two readings runs along a line, that."""
    axis, given = axis_of(region, dim), constant(dim, "`dim`")
    view = as_slice(operand, "A source")
    if view.lanes > 1 and (axis == view.ndim - 1 or not is_tilelangs):
        remedy = "Use a T.view of scalars, with the lanes as its last axis."
        raise refuse(f"This would mix the lanes of the vectors in `{region.buffer.name}`.", remedy)
    sliced = [number for number, span in enumerate(view.spans) if span.end is not None]
    by_torch = sliced[given] if -len(sliced) <= given < len(sliced) else axis
    if axis not in sliced:
        return by_torch
    if by_torch != axis and not is_tilelangs:
        raise refuse(
            f"`dim={given}` may or may not count the axes of `{region.buffer.name}` that have a plain index.",
            "Slice those axes too, as in `r:r + 1`, and count them.",
        )
    return axis


class Lines:
    """The lines along one axis of tiles of one shape, and loops over tiles that differ only in that axis."""

    def __init__(self, builder: Builder, name: str, sources: Sequence[Any], dim: Any) -> None:
        regions = [static_region(builder, source, f"The source of {name}") for source in sources]
        if len({region.extents for region in regions}) != 1:
            raise refuse(f"The sources of {name} differ in shape.", "Give it tiles of one shape.")
        self.builder, self.name, self.extents = builder, name, regions[0].extents
        self.axis = running_axis(sources[0], regions[0], dim)
        self.length = self.extents[self.axis]

    def shape(self, length: int) -> tuple[int, ...]:
        return (*self.extents[: self.axis], length, *self.extents[self.axis + 1 :])

    def tile(self, name: str, length: int, dtype: Any, scope: Any = "shared") -> Tensor:
        return allocate(name, self.shape(length), dtype, scope)

    @contextmanager
    def each(self, length: int) -> Iterator[tuple[Value, Callable[[Any], tuple[Any, ...]]]]:
        """A parallel loop. It gives the position in the line, and what makes the indices for any position in it."""
        with parallel_loop(self.builder, list(map(as_expr, self.shape(length))), self.name) as indices:
            place = tuple(map(Value, indices))
            yield place[self.axis], lambda position: (*place[: self.axis], position, *place[self.axis + 1 :])

    def give_firsts(self, tile: Tensor, result: Any) -> None:
        """The first element of each line. An origin stands for a tile that lacks the lines' axis."""
        firsts = tile[tuple(slice(0, extent) for extent in self.shape(1))]
        if isinstance(result, Element):
            shape = self.extents[: self.axis] + self.extents[self.axis + 1 :]
            copy(firsts, firsts := allocate("result", shape or (1,), tile.dtype, "fragment"))
        copy(firsts, result)


class _Combining(Lines):
    def __init__(self, name: str, sources: Any, results: Any, combine: Combine, dim: Any) -> None:
        sources, self.results = _several(sources), _several(results)
        super().__init__(in_kernel(name), name, sources, dim)
        if len(sources) != len(self.results):
            raise refuse(f"{name} has {len(sources)} sources and {len(self.results)} results.", "Give one for each.")
        self.combine: Combine = scalars.max if combine is max else scalars.min if combine is min else combine
        self.dtypes = [
            "float32" if "float" in each.dtype and each.dtype.bits < 32 else each.dtype for each in self.results
        ]
        lines, threads = math.prod(self.extents) // self.length, self.builder.launch(name).launch.threads
        self.run = min(self.length, max(_SHORTEST_RUN, -(-self.length * lines // threads)))
        self.runs = -(-self.length // self.run)
        self.elements = self.tiles("elements", self.length)
        for source, tile in zip(sources, self.elements, strict=True):
            copy(source, tile)

    def tiles(self, name: str, length: int) -> list[Tensor]:
        return [self.tile(name, length, dtype) for dtype in self.dtypes]

    def combined(self, earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        result = self.combine(*earlier, *later)
        if len(values := _several(result)) != len(earlier):
            message = f"The combiner of {self.name} returns {len(values)} values, not {len(earlier)}."
            raise refuse(
                message, "It takes the earlier values and then the later ones, and returns one for each source."
            )
        return [Value(named("combined", old.dtype(new).use())) for old, new in zip(earlier, values, strict=True)]

    def totals(self, place: Callable[[Any], Any], keeps_steps: bool) -> list[Tensor]:
        """Of each run. With `keeps_steps`, each element becomes the total of its run so far."""
        totals = self.tiles("totals", self.runs)
        with self.each(self.runs) as (run, at):
            running = [alloc_var(tile.dtype, tile[at(place(run * self.run))]) for tile in self.elements]
            with serial_nest(self.builder, [as_expr(self.run - 1)]) as (step,):
                position = run * self.run + Value(step) + 1
                with guarded(self.builder, truth(self.length % self.run == 0 or position < self.length)):
                    values = self.combined([each.read() for each in running], _read(self.elements, at(place(position))))
                    for variable, value in zip(running, values, strict=True):
                        variable.write(value)
                    if keeps_steps:
                        _write(self.elements, at(place(position)), values)
            _write(totals, at(run), [each.read() for each in running])
        return totals


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, tuple | list) else [given]


def _read(tiles: Sequence[Tensor], indices: tuple[Any, ...]) -> list[Value]:
    return [tile[indices] for tile in tiles]


def _write(tiles: Sequence[Tensor], indices: tuple[Any, ...], values: Sequence[Value]) -> None:
    for tile, value in zip(tiles, values, strict=True):
        tile[indices] = value


def reduce_with(sources: Any, results: Any, combine: Combine, dim: Any, name: str = "T.reduce") -> None:
    work = _Combining(name, sources, results, combine, dim)
    totals, reach = work.totals(lambda position: position, keeps_steps=False), 1
    while reach < work.runs:
        with work.each(-(-(work.runs - reach) // (2 * reach))) as (pair, at):
            first = at(pair * 2 * reach)
            _write(totals, first, work.combined(_read(totals, first), _read(totals, at(pair * 2 * reach + reach))))
        reach *= 2
    for total, result in zip(totals, work.results, strict=True):
        work.give_firsts(total, result)


def scan(src: Any, dst: Any, combine: Combine, dim: int = -1, reverse: bool = False) -> None:
    """An inclusive scan along `dim` of a tile, or of a tuple of tiles together. `dst` may be `src`.

    `combine(*earlier, *later)` returns a value for each tile, and must be associative.
    """
    work = _Combining("T.scan", src, dst, combine, dim)

    def place(position: Any) -> Any:
        return work.length - 1 - position if reverse else position

    totals, spare, reach = work.totals(place, keeps_steps=True), work.tiles("totals", work.runs), 1
    while reach < work.runs:
        with work.each(work.runs) as (run, at):
            with guarded(work.builder, truth(run < reach)):
                _write(spare, at(run), _read(totals, at(run)))
            with guarded(work.builder, truth(run >= reach)):
                _write(spare, at(run), work.combined(_read(totals, at(run - reach)), _read(totals, at(run))))
        totals, spare, reach = spare, totals, reach * 2
    if work.runs > 1:
        with work.each(work.length) as (position, at), guarded(work.builder, truth(place(position) >= work.run)):
            before = _read(totals, at(place(position) // work.run - 1))
            _write(work.elements, at(position), work.combined(before, _read(work.elements, at(position))))
    for tile, result in zip(work.elements, work.results, strict=True):
        copy(tile, result)
