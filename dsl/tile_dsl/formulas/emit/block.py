"""The body of one T.Kernel as it is being written: its scopes, its tiles, and where each index stands."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.formula import unique
from tile_dsl.formulas.graph.nodes import TRUE, ZERO, Index, Node, const, make, scalar
from tile_dsl.ir.dtypes import DType, boolean, int32

INDENT = "    "


@dataclass(eq=False)
class Scope:
    """An inner scope's lines join these when it closes. So whatever is added here meanwhile is hoisted above it."""

    parent: Scope | None
    depth: int = 0
    lines: list[str] = field(default_factory=list)
    axes: list[Axis] = field(default_factory=list)  # those that differ between its iterations, or blocks
    is_summing: bool = False  # a reduction's loop
    loads_ahead: bool = False  # a loop that may be pipelined
    has_copies: bool = False
    has_pipeline: bool = False
    guard: tuple[int, str] | None = None  # from this line on, an iteration runs only if this holds

    def chain(self) -> Iterator[Scope]:
        yield self
        yield from self.parent.chain() if self.parent else ()


@dataclass(eq=False)
class Axis:
    """A tile of `size` values from `origin`, or with a size of 0 that one value. Several indices count as one.

    With `sides` they do not: the tile is a box of them, whose first element is `corner`.
    """

    indices: tuple[Index, ...]
    size: int
    origin: Node
    scope: Scope
    spans: bool = False
    sides: tuple[int, ...] = ()
    corner: tuple[Node, ...] = ()
    pads_first: bool = False  # the first tile may start below 0

    @property
    def end(self) -> Node:
        return self.indices[0].stop if len(self.indices) == 1 else integers.times(*map(integers.extent, self.indices))

    def value_of(self, index: Index, lane: Node) -> Node:
        if self.sides:
            at = self.indices.index(index)
            digit = integers.floordiv(lane, math.prod(self.sides[at + 1 :]))
            is_first = math.prod(self.sides[at:]) == self.size
            step = ZERO if self.sides[at] == 1 else digit if is_first else integers.mod(digit, self.sides[at])
            return integers.plus(self.corner[at], step)
        flat = integers.plus(self.origin, lane)
        return flat if len(self.indices) == 1 else digit_of(flat, self.indices, index)

    @property
    def overhanging(self) -> tuple[Index, ...]:
        """The indices whose ends its padding lies past."""
        pairs = zip(self.indices, self.sides, strict=False)
        ragged = tuple(index for index, side in pairs if integers.mod(index.stop, side) is not ZERO)
        return ragged if self.sides else self.indices[:1]

    def ends(self, lane: Node) -> list[tuple[Node, Node]]:
        """A lane is `inside` where the first of each pair is below the second."""
        if self.sides:
            return [(self.value_of(index, lane), index.stop) for index in self.overhanging]
        place = integers.plus(self.origin, lane)
        return [(const(-1), place)] * self.pads_first + [(place, self.end)]

    @property
    def inside(self) -> Node:
        """Whether a lane is within the range, and not padding."""
        count = integers.times(*map(integers.extent, self.indices))
        may_be_empty = self.spans and count.op != "const"
        is_full = not self.size or (integers.mod(count, self.size) is ZERO and not may_be_empty)
        is_full = not self.overhanging if self.sides else is_full
        return TRUE if is_full else make(Node, "inside", self.indices[:1], boolean)


def digit_of(flat: Node, indices: Sequence[Index], index: Index) -> Node:
    """The first index takes whatever is too large."""
    at = indices.index(index)
    digit = integers.floordiv(flat, integers.times(*map(integers.extent, indices[at + 1 :])))
    return integers.plus(index.start, integers.mod(digit, integers.extent(index)) if at else digit)


Where = Mapping[Index, Axis]


@dataclass(eq=False)
class Tile:
    """Lines call it by `key`, so that it can still take another's place. `steps` values share each element."""

    key: str
    name: str
    axes: tuple[Axis, ...]
    dtype: DType
    memory: str
    scope: Scope
    steps: tuple[int, ...]
    is_accumulator: bool = False  # of a matmul
    last_line: float = -1  # of its scope, that mentions it
    reuses: Tile | None = None
    first_row: int | None = None  # where it is a window on the taller tile of the same key

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size // step for axis, step in zip(self.axes, self.steps, strict=True)) or (1,)

    @property
    def home(self) -> Tile:
        return self.reuses.home if self.reuses else self


_kind = attrgetter("axes", "steps", "dtype", "memory", "scope")


class Block:
    def __init__(self, taken: set[str]) -> None:
        self.taken = set(taken)
        self.root = self.scope = Scope(None)
        self.tiles: list[Tile] = []
        self.local_names: set[str] = set()  # which each parallel loop may use again
        self.variables: set[Node] = set()  # of the loops and the grid
        self.successors: list[tuple[Tile, Tile, int]] = []  # a tile, one that it is computed from, and on which line

    def name(self, stem: str) -> str:
        name = unique(stem, self.taken | self.local_names)
        self.taken.add(name)
        return name

    def variable(self, stem: str) -> Node:
        self.variables.add(variable := scalar(self.name(stem), int32))
        return variable

    def write(self, *lines: str) -> None:
        self.scope.lines += lines

    def new_tile(
        self, stem: str, axes: Sequence[Axis], dtype: DType, memory: str = "fragment", steps: Sequence[int] = ()
    ) -> Tile:
        steps = tuple(steps) or (1,) * len(axes)
        self.tiles.append(Tile(f"tile{len(self.tiles)}", stem, tuple(axes), dtype, memory, self.scope, steps))
        return self.tiles[-1]

    def mention(self, tile: Tile) -> str:
        tile.last_line = max(tile.last_line, len(self.scope.lines) if tile.scope is self.scope else math.inf)
        return f"{{{tile.key}}}"

    @contextmanager
    def at(self, scope: Scope) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        yield
        self.scope = outer

    @contextmanager
    def loop(
        self,
        variable: str,
        bounds: str,
        is_summing: bool = False,
        iterator: str = "T.serial",
        loads_ahead: bool = False,
    ) -> Iterator[Scope]:
        """The innermost loop that copies tiles is pipelined."""
        outer = self.scope
        with self.at(
            inner := Scope(outer, outer.depth + 1, is_summing=is_summing, loads_ahead=is_summing or loads_ahead)
        ):
            yield inner
        inner.has_copies &= inner.loads_ahead and not inner.has_pipeline
        outer.has_pipeline |= inner.has_copies or inner.has_pipeline
        header = f"T.Pipelined({bounds}, num_stages={{stages}})" if inner.has_copies else f"{iterator}({bounds})"
        if inner.guard:
            at, test = inner.guard
            inner.lines[at:] = [f"if {test}:", *(INDENT + line for line in inner.lines[at:])]
        self.write(f"for {variable} in {header}:", *(INDENT + line for line in inner.lines or ["pass"]))

    def settle_tiles(self) -> list[Tile]:
        """Those that need memory. A tile takes the place of one that is last read to compute it."""
        for tile, source, line in self.successors:
            if (
                _kind(tile) == _kind(source)
                and source.last_line == line
                and not tile.reuses
                and all(t.reuses is not source for t in self.tiles)
            ):
                tile.reuses = source
        homes = [tile for tile in self.tiles if not tile.reuses]
        for tile in homes:
            tile.name = self.name(tile.name)
        return homes
