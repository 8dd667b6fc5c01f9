"""Keeps the zeros that pad a copy from winning a maximum or a minimum.

A tile that may hold padding when such an operation reads it gets variables, which say where its real elements begin
and end. Each copy sets them and any other write clears them, so they hold across branches and loops.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

from tile_dsl.ir.dtypes import int32
from tile_dsl.ir.errors import TileError
from tile_dsl.ir.explicit import Team
from tile_dsl.ir.expr import (
    TRUE,
    Binary,
    Buffer,
    Cast,
    Expr,
    Load,
    Select,
    all_of,
    as_expr,
    binary,
    bounds_checks,
    cast,
    conjuncts,
    known_int,
    select,
    tile_buffer,
)
from tile_dsl.ir.reductions import identity
from tile_dsl.ir.stmt import (
    Allocate,
    Atomic,
    Block,
    Copy,
    Fill,
    For,
    Launch,
    Let,
    Parallel,
    Patches,
    Reduce,
    Region,
    Stmt,
    Store,
    While,
)
from tile_dsl.ir.visit import child_blocks, inner_variables, loads, map_blocks, variables, walk
from tile_dsl.passes.effects import effects, own_effects
from tile_dsl.passes.elementwise import as_parallel, index_variables, serially
from tile_dsl.passes.extremes import EXTREMES, has_extremes, loaded, skipping
from tile_dsl.passes.subscripts import Subscripts, linear_terms
from tile_dsl.passes.uniformity import Uniformity

_WHOLE = -1  # stands for an axis of one element, so that a tile which is all padding has an edge too

_Slot = tuple[Expr, ...]
_Later = Callable[[], Expr]  # working a position out asks for the records that it reads


class _Edge(NamedTuple):
    """Padding lies before it, or from it on if it `is_end`. The first `slots` axes pick a slice with its own edges."""

    tile: Buffer
    slots: int
    axis: int
    is_end: bool

    @property
    def unpadded(self) -> Expr:
        return as_expr((1 if self.axis == _WHOLE else self.tile.static_shape[self.axis]) * self.is_end)


@dataclass(frozen=True)
class _Move:
    """`store` for each value of the variables in `extents`. Its value is `source`, where all of `limits` hold."""

    store: Store
    extents: dict[Expr, int]
    source: Load | None
    limits: tuple[Expr, ...] = ()
    folded: int | None = None  # the axis of the source that a reduction has dropped


def skip_padding(launch: Launch, subscripts: Subscripts, uniformity: Uniformity) -> Launch:
    if not has_extremes(launch.body):
        return launch
    tracker = _Tracker(launch, subscripts, uniformity)
    while True:  # a read asks for the edges that earlier copies must then record
        count, body = len(tracker.records), tracker.block(launch.body, set(), is_spread=False)
        if len(tracker.records) == count:
            return replace(launch, body=body)


class _Tracker:
    """`padded` is the edges that may have padding beyond them. Each step updates it in place."""

    def __init__(self, launch: Launch, subscripts: Subscripts, uniformity: Uniformity) -> None:
        self.subscripts, self.uniformity = subscripts, uniformity
        self.has_teams = any(isinstance(stmt, Team) for stmt in walk(launch.body))
        self.records: dict[_Edge, Buffer] = {}
        self.pieces: dict[_Edge, Stmt] = {}  # copies into a part of a tile, whose edges cannot be recorded
        self.named: dict[Expr, Load] = {}

    def block(self, block: Block, padded: set[_Edge], is_spread: bool) -> Block:
        return tuple(new for stmt in block for new in self._statement(stmt, padded, is_spread))

    def _statement(self, stmt: Stmt, padded: set[_Edge], is_spread: bool) -> Iterator[Stmt]:
        if isinstance(stmt, Let) and (load := loaded(stmt.value, self.named)):
            self.named[stmt.var] = load
        if type(stmt) is Allocate:
            records = [record for edge, record in self.records.items() if edge.tile is stmt.buffer]
            yield from (stmt, *map(Allocate, records), *self._cleared(stmt.buffer, None, ()))
            return
        spreads = isinstance(stmt, Parallel) or self.uniformity.diverges(stmt)
        moves = {move.store.buffer: move for move in self._moves(stmt)}
        written = (effects([stmt]) if spreads or moves else own_effects(stmt)).changed
        # What threads do apart to a tile of the block is recorded once they are together again.
        written = frozenset(b for b in written if b.scope == "local" or (b.scope != "global" and not is_spread))
        written -= {b for b in written if b.scope == "local" and b not in moves and child_blocks(stmt)}
        edges = {tile: self._edges(moves[tile], stmt, padded) for tile in written if tile in moves}
        if isinstance(stmt, Reduce) and stmt.op in EXTREMES:
            yield from self._reduction(stmt, padded)
        else:
            stmt = skipping(stmt, self.named, lambda load: self._is_real(load, padded))
            yield self._nested(stmt, padded, is_spread or spreads)
        for tile in sorted(written, key=lambda buffer: buffer.name):
            slot, values = edges.get(tile, (None, {}))
            self.named = {var: load for var, load in self.named.items() if load.buffer is not tile}
            padded -= {edge for edge in padded if edge.tile is tile and not (slot and len(slot) == edge.slots)}
            padded.update(values)
            yield from self._cleared(tile, slot, values)
            for edge, value in values.items():
                if edge in self.records:
                    yield Store(self.records[edge], self._slot(edge, slot or ()), value(), location=stmt.location)

    def _nested(self, stmt: Stmt, padded: set[_Edge], is_spread: bool) -> Stmt:
        exits: list[set[_Edge]] = []

        def visit(block: Block) -> Block:
            exits.append(set(padded))
            return self.block(block, exits[-1], is_spread)

        result = map_blocks(stmt, visit)
        if isinstance(stmt, For | While) and not exits[0] <= padded:
            padded |= exits[0]
            return self._nested(stmt, padded, is_spread)
        if exits and not isinstance(stmt, For | While):
            padded.clear()
            padded.update(*exits)
        return result

    def _slot(self, edge: _Edge, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return indices[: edge.slots] or (as_expr(0),) * len(self.records[edge].shape)

    def _cleared(self, tile: Buffer, slot: _Slot | None, but: Container[_Edge]) -> Iterator[Stmt]:
        for edge, record in self.records.items():
            if edge.tile is not tile or edge in but:
                continue
            if not edge.slots or (slot and len(slot) == edge.slots):
                yield Store(record, self._slot(edge, slot or ()), edge.unpadded, location=tile.location)
            else:
                yield from serially(as_parallel(Fill(Region.whole(record), edge.unpadded, location=tile.location)))

    def _position(self, edge: _Edge, indices: tuple[Expr, ...]) -> Expr:
        if edge in self.pieces:
            raise TileError(
                f"This fills part of `{edge.tile.name}` and may pad it, and a maximum or minimum then reads the tile.",
                self.pieces[edge].location,
                "Copy the whole tile at once, or write it in a T.Parallel loop that masks what is past the edge.",
            )
        if edge not in self.records:
            is_shared = self.has_teams and edge.tile.scope == "shared"
            shape = edge.tile.static_shape[: edge.slots] or (1,) * is_shared
            name = f"{edge.tile.name}_{'end' if edge.is_end else 'begin'}"
            self.records[edge] = tile_buffer(name, shape, int32, "shared" if is_shared else "local")
        return Load(self.records[edge], self._slot(edge, indices))

    def _edges_of(self, tile: Buffer, padded: set[_Edge]) -> list[_Edge]:
        return sorted((edge for edge in padded if edge.tile is tile), key=lambda edge: edge[1:])

    def _is_real(self, load: Load, padded: set[_Edge], axis: int | None = None) -> Expr:
        """Whether the element is no padding; with `axis`, as far as that axis goes."""
        if load.buffer.scope == "global":
            checks = bounds_checks(load.buffer, load.indices)
            return all_of(check for check in checks if not self.subscripts.ranges.proves(check))
        edges = (edge for edge in self._edges_of(load.buffer, padded) if axis in (None, edge.axis))
        return all_of(self._is_within(edge, load.indices) for edge in edges)

    def _is_within(self, edge: _Edge, indices: tuple[Expr, ...]) -> Expr:
        index, position = (0 if edge.axis == _WHOLE else indices[edge.axis]), self._position(edge, indices)
        return binary("<", index, position) if edge.is_end else binary("<=", position, index)

    def _reduction(self, reduce: Reduce, padded: set[_Edge]) -> Iterator[Stmt]:
        """A line that is padding by another axis gives 0, itself padding, unless it joins an old value."""
        source, dtype, where = reduce.source, reduce.destination.buffer.dtype, reduce.location
        offsets = index_variables(len(source.extents))
        load = Load(source.buffer, tuple(a + b for a, b in zip(source.starts, offsets, strict=True)), where)
        is_real = self._is_real(load, padded, reduce.axis if reduce.clear else None)
        if is_real == TRUE:
            yield reduce
            return
        masked = tile_buffer(f"{source.buffer.name}_real", source.extents, dtype, "fragment", where)
        store = Store(masked, offsets, select(is_real, cast(load, dtype), identity(reduce.op, dtype)), location=where)
        yield from (Allocate(masked, location=where), Parallel(offsets, masked.shape, (store,), location=where))
        yield replace(reduce, source=Region.whole(masked))

    def _moves(self, stmt: Stmt) -> Iterator[_Move]:
        if isinstance(stmt, Reduce) and stmt.op in EXTREMES and stmt.clear:
            line = stmt.source.narrowed(stmt.axis, as_expr(0), 1)
            yield from (replace(move, folded=stmt.axis) for move in self._moves(Copy(line, stmt.destination)))
            return
        is_copy = isinstance(stmt, Copy | Fill) and not isinstance(getattr(stmt, "source", None), Patches)
        loop = as_parallel(stmt) if isinstance(stmt, Copy | Fill) and is_copy else stmt
        extents: dict[Expr, int | None] = {}
        body: Block = (loop,)
        if isinstance(loop, Parallel):
            extents, body = dict(zip(loop.vars, map(known_int, loop.extents), strict=True)), loop.body
            is_copy |= bool(loop.operation)
        while len(body) == 1 and isinstance(nest := body[0], For) and (known_int(nest.start), nest.step) == (0, 1):
            extents[nest.var], body = known_int(nest.stop), nest.body
        if (loop is stmt and not extents) or None in extents.values():
            return
        stores = [inner for inner in walk(body) if isinstance(inner, Store | Atomic)]
        for store in (inner for inner in body if isinstance(inner, Store) and inner.buffer.scope != "global"):
            if sum(other.buffer is store.buffer for other in stores) > 1:
                continue
            value, limits = store.value, []
            while isinstance(value, Cast) or (isinstance(value, Select) and is_copy):
                limits += conjuncts(value.condition) if isinstance(value, Select) else []
                value = value.if_true if isinstance(value, Select) else value.value
            source = value if isinstance(value, Load) and value.buffer is not store.buffer else None
            if source or is_copy:
                yield _Move(store, extents, source, tuple(limits))  # type: ignore[arg-type]

    def _edges(self, move: _Move, stmt: Stmt, padded: set[_Edge]) -> tuple[_Slot | None, dict[_Edge, _Later]]:
        """The slot that a move fills, and the position of each edge that may have padding beyond it."""
        tile, inner = move.store.buffer, inner_variables([stmt]) | move.extents.keys()
        indices = tuple(map(self.subscripts.expanded, move.store.indices))

        def is_fixed(*exprs: Expr) -> bool:
            reads = {load.buffer for load in loads(*exprs)}
            may_differ = tile.scope != "local" and self.uniformity.differs(*exprs)
            return inner.isdisjoint(variables(*exprs)) and reads.isdisjoint(effects([stmt]).changed) and not may_differ

        sides = list(zip(indices, tile.static_shape, strict=True))
        slots = max((axis + 1 for axis, (index, size) in enumerate(sides) if size > 1 and is_fixed(index)), default=0)
        is_slice = is_fixed(*indices[:slots])
        is_slice &= all(size == 1 or move.extents.get(index) == size for index, size in sides[slots:])
        axes = {atom: axis for axis, index in enumerate(indices) for atom in linear_terms(index).terms if atom in inner}
        terms: dict[_Edge, list[_Later]] = defaultdict(list)
        for index, is_end, position in self._bounds(move, padded):
            linear = linear_terms(self.subscripts.expanded(index))
            var = next((atom for atom in linear.terms if atom in axes and linear.terms[atom] == 1), None)
            origin = linear.without(var).expr(index.dtype) if var else linear.expr(index.dtype)
            if not is_fixed(origin):
                continue
            if var:
                edge = _Edge(tile, slots, axes[var], is_end)
                terms[edge].append(partial(_moved, position, origin, move.extents[var]))
            else:
                terms[_Edge(tile, slots, _WHOLE, True)].append(partial(_flag, position, origin, is_end))
        if not is_slice:
            terms = {edge._replace(slots=-1): later for edge, later in terms.items()}
            self.pieces |= dict.fromkeys(terms, stmt)
        return indices[:slots] if is_slice else None, {
            edge: partial(_tightest, edge, later) for edge, later in terms.items()
        }

    def _bounds(self, move: _Move, padded: set[_Edge]) -> Iterator[tuple[Expr, bool, _Later]]:
        """Each index of the source that may pass an edge, with whether that is an end, and where it is."""
        source, ranges = move.source, self.subscripts.ranges
        if source is None:
            return
        for var, extent in move.extents.items():
            ranges.bind(var, 0, extent - 1)  # type: ignore[arg-type]
        checks = bounds_checks(source.buffer, source.indices) if source.buffer.scope == "global" else []
        for check in (*checks, *move.limits):
            if isinstance(check, Binary) and not ranges.proves(check):
                index, position = check.operands if check.op == "<" else check.operands[::-1]
                yield index, check.op == "<", partial(cast, position, position.dtype)
        for edge in self._edges_of(source.buffer, padded):
            if edge.axis != move.folded:
                index = as_expr(0) if edge.axis == _WHOLE else source.indices[edge.axis]
                yield index, edge.is_end, partial(self._position, edge, source.indices)


def _moved(position: _Later, origin: Expr, extent: int) -> Expr:
    return cast(binary("min", binary("max", position() - origin, 0), extent), int32)


def _flag(position: _Later, index: Expr, is_end: bool) -> Expr:
    return cast(binary("<", index, position()) if is_end else binary("<=", position(), index), int32)


def _tightest(edge: _Edge, positions: list[_Later]) -> Expr:
    return reduce(partial(binary, "min" if edge.is_end else "max"), (position() for position in positions))
