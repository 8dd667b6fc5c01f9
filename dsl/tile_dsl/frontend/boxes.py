"""The operands of tile statements: which elements of two buffers correspond, and loops over them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tile_dsl.frontend.builder import Builder
from tile_dsl.frontend.loops import parallel_loop, serial_nest
from tile_dsl.frontend.source import here, refuse
from tile_dsl.frontend.tensors import Element, as_slice
from tile_dsl.ir.expr import Buffer, Expr, Load, all_of, as_expr, binary, known_int, or_padding
from tile_dsl.ir.stmt import Region


@dataclass(frozen=True)
class Axis:
    """`extent` is None until the other operand gives one. `end` is the end of a slice of run-time length."""

    start: Expr
    extent: int | None
    end: Expr | None = None
    is_sliced: bool = True


@dataclass(frozen=True)
class Box:
    buffer: Buffer
    axes: tuple[Axis, ...]

    @staticmethod
    def of(builder: Builder, operand: Any, what: str) -> Box:
        view = as_slice(operand, what)
        axes = []
        for span in view.spans:
            end = None if span.extent is not None or span.end is None else builder.snapshot("end", span.end.use())
            axes.append(Axis(builder.snapshot("start", span.start.use()), span.extent, end, span.end is not None))
        return Box(view.tensor.buffer, tuple(axes))

    @property
    def moving(self) -> list[int]:
        return [position for position, axis in enumerate(self.axes) if axis.extent != 1]

    @property
    def is_static(self) -> bool:
        return all(axis.extent is not None for axis in self.axes)

    @property
    def is_empty(self) -> bool:
        return any(axis.extent == 0 for axis in self.axes)

    def describe(self) -> str:
        extents = ["?" if axis.extent is None else str(axis.extent) for axis in self.axes if axis.is_sliced]
        return f"`{self.buffer.name}` ({', '.join(extents)})"

    def with_extents(self, extents: dict[int, int | None]) -> Box:
        axes = [replace(axis, extent=extents.get(position, axis.extent)) for position, axis in enumerate(self.axes)]
        return replace(self, axes=tuple(axes))

    def bounded(self) -> Box:
        """A slice of a tile with a run-time end is the rest of the tile, masked."""
        rest = {
            position: size - start
            for position, axis in enumerate(self.axes)
            if axis.extent is None and self.buffer.scope != "global"
            if (start := known_int(axis.start)) is not None and start <= (size := self.buffer.static_shape[position])
        }
        return self.with_extents(dict(rest))

    def _limits(self) -> tuple[Expr | None, ...]:
        """The edge of a global tensor needs no limit of its own."""
        return tuple(
            None if axis.end == size else axis.end for axis, size in zip(self.axes, self.buffer.shape, strict=True)
        )

    def region(self) -> Region:
        extents = tuple(axis.extent or 0 for axis in self.axes)
        limits = self._limits()
        is_masked = any(limit is not None for limit in limits)
        return Region(self.buffer, tuple(axis.start for axis in self.axes), extents, limits if is_masked else ())

    def indices(self, offsets: tuple[Expr, ...]) -> tuple[Expr, ...]:
        by_axis = dict(zip(self.moving, offsets, strict=True))
        return tuple(axis.start + by_axis.get(position, 0) for position, axis in enumerate(self.axes))

    def holds(self, offsets: tuple[Expr, ...]) -> Expr:
        pairs = zip(self.indices(offsets), self._limits(), strict=True)
        return all_of(binary("<", index, limit) for index, limit in pairs if limit is not None)

    def load(self, offsets: tuple[Expr, ...]) -> Expr:
        return or_padding(self.holds(offsets), Load(self.buffer, self.indices(offsets), here()))


def static_region(builder: Builder, operand: Any, what: str, may_be_global: bool = False) -> Region:
    """An operand that is a whole shared tile or fragment, or a slice of constant size."""
    box = Box.of(builder, operand, what)
    if box.buffer.scope == "local" or (box.buffer.scope == "global" and not may_be_global):
        raise refuse(
            f"{what} must be a shared tile or a fragment, but `{box.buffer.name}` is {box.buffer.scope}.",
            "Allocate one with T.alloc_shared or T.alloc_fragment, and T.copy between them.",
        )
    if isinstance(operand, Element) or not box.is_static or box.is_empty:
        raise refuse(
            f"{what} must have a constant size above zero.", "Pass the whole tile, or slice it as `start:start + 64`."
        )
    return box.region()


def paired(builder: Builder, source: Any, destination: Any, operation: str) -> tuple[Box, Box]:
    """Two boxes whose moving axes correspond in order. A point is the origin of a box like the other one."""
    first = Box.of(builder, source, f"The source of {operation}")
    second = Box.of(builder, destination, f"The destination of {operation}")
    if isinstance(source, Element) != isinstance(destination, Element):
        if isinstance(source, Element):
            return _at_origin(first, second.bounded()), second.bounded()
        return first.bounded(), _ending_with(_at_origin(second, first.bounded()), first)
    for a, b in _pairings(first, second):
        extents = [(first.axes[i].extent, second.axes[j].extent) for i, j in zip(a, b, strict=True)]
        if all(x == y or x is None or y is None for x, y in extents):
            # An axis that is open on both sides takes what is left of a tile, if either side is one.
            rests = [
                (first.bounded().axes[i].extent, second.bounded().axes[j].extent) for i, j in zip(a, b, strict=True)
            ]
            common = [_common_extent(*given, *rest) for given, rest in zip(extents, rests, strict=True)]
            return first.with_extents(dict(zip(a, common, strict=True))), second.with_extents(
                dict(zip(b, common, strict=True))
            )
    raise refuse(
        f"{operation} cannot pair {first.describe()} with {second.describe()}.",
        "Apart from axes of size 1, the shapes must be equal. To fill a tile from a smaller tensor, "
        "give its origin, as in `A[row, 0]`.",
    )


def _common_extent(*candidates: int | None) -> int | None:
    given = [extent for extent in candidates[:2] if extent is not None]
    return min(given or [extent for extent in candidates[2:] if extent is not None], default=None)


def _pairings(first: Box, second: Box) -> Iterator[tuple[list[int], list[int]]]:
    """Without unit axes; failing that with them, since a run-time slice may stand against a tile of one row."""
    sliced = [[position for position, axis in enumerate(box.axes) if axis.is_sliced] for box in (first, second)]
    for a, b in ((first.moving, second.moving), (sliced[0], sliced[1])):
        if len(a) == len(b):
            yield a, b


def _at_origin(point: Box, tile: Box) -> Box:
    extents = [axis.extent for axis in tile.axes]
    while len(extents) > len(point.axes) and extents[0] == 1:
        del extents[0]
    if len(extents) > len(point.axes):
        raise refuse(
            f"{tile.describe()} has more axes than `{point.buffer.name}`, which has {len(point.axes)}.",
            "Slice the tile down to the axes that move.",
        )
    return point.with_extents(dict(enumerate(extents, start=len(point.axes) - len(extents))))


def _ending_with(point: Box, source: Box) -> Box:
    """A destination that is only an origin takes as many elements as the source slice has, and no padding."""
    axes = list(point.axes)
    for back, other in zip(range(1, len(axes) + 1), reversed(source.axes), strict=False):
        if other.end is not None:
            axes[-back] = replace(axes[-back], end=axes[-back].start + (other.end - other.start))
    return replace(point, axes=tuple(axes))


@contextmanager
def each_element(builder: Builder, operation: str, *boxes: Box) -> Iterator[tuple[Expr, ...]]:
    """Loops over paired boxes: in one thread if any is local. A run-time extent is the last box's that has one."""
    extents = []
    for positions in zip(*(box.moving for box in boxes), strict=True):
        axes = [box.axes[position] for box, position in zip(boxes, positions, strict=True)]
        lengths = [axis.end - axis.start for axis in axes if axis.end is not None]
        extents.append(lengths[-1] if axes[0].extent is None else as_expr(axes[0].extent))
    if any(box.buffer.scope == "local" for box in boxes):
        is_short = all(0 <= (known_int(extent) or -1) <= 64 for extent in extents)
        with serial_nest(builder, extents, unroll=is_short) as offsets:
            yield offsets
    else:
        with parallel_loop(builder, extents or [as_expr(1)], operation) as offsets:
            yield offsets[: len(extents)]
