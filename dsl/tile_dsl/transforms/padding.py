"""Keeps the zeros that pad a copy from winning a maximum or a minimum.

An element is padding until it is written, and stays so through copies and casts. A tile whose padding may reach such
an operation gets a second tile of flags, which every write keeps up to date. A flag has a bit for each axis along
which its element is past an edge. Other tiles cost nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

from tile_dsl.analysis.digits import spans
from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.analysis.extremes import EXTREMES, Extremes, rivals_of
from tile_dsl.analysis.subscripts import Subscripts
from tile_dsl.ir.dtypes import boolean, uint8
from tile_dsl.ir.explicit import Signal, ThreadCopy, ThreadGroup
from tile_dsl.ir.expr import (
    Buffer,
    Cast,
    Const,
    Expr,
    Load,
    Select,
    Var,
    all_of,
    as_expr,
    binary,
    bounds_checks,
    cast,
    conjuncts,
    const,
    known_int,
    negate,
    or_padding,
    select,
    tile_buffer,
)
from tile_dsl.ir.reductions import identity
from tile_dsl.ir.stmt import (
    Allocate,
    Atomic,
    Block,
    Break,
    Continue,
    Copy,
    Fill,
    For,
    If,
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
from tile_dsl.ir.visit import (
    child_blocks,
    contains,
    leaves_loop,
    loads,
    loads_of,
    map_blocks,
    regions_of,
    transform,
    variables,
)
from tile_dsl.transforms.elementwise import as_parallel, index_variables, serially
from tile_dsl.transforms.rename import renamed

_NO_AXIS = 7  # the bit for a tile that is all padding
_MOST_FLAGS = 256  # in each thread's registers
_SENTINEL = 1e4  # a start this far from 0 stands for infinity
_REAL: Expr = const(0, uint8)

_Padded = dict[Buffer, frozenset[int]]  # the bits that each tile's flags may have


@dataclass(frozen=True)
class _Cause:
    """One way for a value to be padding. `holds` is put off, since working it out asks for the flags that it reads."""

    varies_with: frozenset[Var]
    holds: Callable[[], Expr]

    def where(self, condition: Callable[[], Expr]) -> _Cause:
        return replace(self, holds=lambda: binary("and", condition(), self.holds()))


def skip_padding(launch: Launch, subscripts: Subscripts) -> Launch:
    extremes = Extremes(launch.body)
    if not extremes.exist:
        return launch
    tracker = _Tracker(launch, subscripts, extremes)
    while True:  # a read asks for the flags that earlier writes must then keep
        known, body = tracker.progress, tracker.block(launch.body, {})
        if tracker.progress == known:
            return replace(launch, body=body) if tracker.flags or tracker.tests or tracker.has_masked else launch


class _Tracker:
    """Each step updates `padded` in place."""

    def __init__(self, launch: Launch, subscripts: Subscripts, extremes: Extremes) -> None:
        self.launch, self.subscripts, self.extremes = launch, subscripts, extremes
        self.flags: dict[Buffer, Buffer] = {}
        self.tests: dict[tuple[Var, int], Var] = {}  # whether each cause holds for a named value
        self.has_masked = False
        self._has_thread_groups = contains(launch.body, ThreadGroup, Signal, ThreadCopy)
        self._named: dict[Expr, list[_Cause]] = {}
        self._elements: dict[Expr, Load] = {}  # the names of tensors' elements, which a later mask may keep inside
        self._copies: dict[Buffer, Copy] = {}  # the tiles that are still as a copy from a tensor left them
        self._behind: dict[Var, frozenset[Var]] = {}
        self._shared: _Padded = {}  # what any thread group may have left in shared memory
        self._at_exits: _Padded = {}  # where an iteration of a loop is left early
        self._starts: dict[Buffer, Expr] = {}  # the stand-ins for infinity that tiles were filled with

    @property
    def progress(self) -> tuple[int, int, _Padded]:
        return len(self.flags), len(self.tests), dict(self._shared)

    def block(self, block: Block, padded: _Padded, whole: dict[Expr, int | None] | None = None) -> Block:
        """`whole` has the extents of the loops that the block is directly in."""
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, For | While):
                self._forget_copies([stmt])
            result += self._statement(stmt, padded, whole or {})
            self._forget_copies([stmt])
            if isinstance(stmt, Copy) and stmt.source.buffer.scope == "global" and stmt.destination.is_whole:
                self._copies[stmt.destination.buffer] = stmt
        return tuple(result)

    def _forget_copies(self, block: Iterable[Stmt]) -> None:
        for tile in effects(block).changed if self._copies else ():
            self._copies.pop(tile, None)

    def _excluded_bits(self, element: Load) -> set[int]:
        """The axes along which an element that is as it was copied is known to be inside, as it is under a mask."""
        copy = self._copies.get(element.buffer)
        if copy is None or self._has_thread_groups or isinstance(copy.source, Patches) or loads_of(copy):
            return set()
        source, axes = copy.source, copy.destination.axes
        indices = source.element(tuple(element.indices[axis] for axis in axes))
        limits = source.limits or (None,) * len(indices)

        def is_inside(axis: int) -> bool:
            ends = (end for end in (source.buffer.shape[axis], limits[axis]) if end is not None)
            checks = [binary("<=", 0, indices[axis]), *(binary("<", indices[axis], end) for end in ends)]
            return all(map(self.subscripts.ranges.proves, checks))

        return {own for own, axis in zip(axes, source.axes, strict=True) if own < _NO_AXIS - 1 and is_inside(axis)}

    def _statement(self, stmt: Stmt, padded: _Padded, whole: dict[Expr, int | None]) -> Iterator[Stmt]:
        traced, stmt = stmt, self.extremes.skipping(stmt, partial(self._is_real, padded))
        if isinstance(stmt, Break | Continue):
            _merge(self._at_exits, padded)
        if isinstance(stmt, Signal):  # the thread group that it waits for may come later in the source
            _merge(padded, self._shared)
        if isinstance(stmt, Fill) and isinstance(stmt.value, Const) and abs(stmt.value.value) >= _SENTINEL:
            self._starts[stmt.destination.buffer] = stmt.value
        match stmt, traced:
            case Allocate(), _ if stmt.buffer in self.flags:
                yield from (stmt, Allocate(self.flags[stmt.buffer]))
                if (
                    stmt.buffer.scope != "fragment" or not self._has_thread_groups
                ):  # only its own thread group may touch a fragment
                    yield from self._reset(Region.whole(stmt.buffer), stmt)
            case Let(), Let():
                causes = self._causes(traced.value, padded)
                for number, cause in enumerate(causes):
                    if test := self.tests.get((stmt.var, number)):
                        yield Let(test, cause.holds(), location=stmt.location)
                self._named[stmt.var] = [
                    replace(c, holds=partial(self._test, stmt.var, n)) for n, c in enumerate(causes)
                ]
                element = traced.value.value if isinstance(traced.value, Cast) else traced.value
                if causes and isinstance(element, Load) and element.buffer.scope == "global":
                    self._elements[stmt.var] = element
                self._behind[stmt.var] = self._variables(stmt.value)
                yield stmt
            case Store(), Store() if stmt.buffer.scope != "global":
                yield from self._store(stmt, self._causes(traced.value, padded), padded, whole)
            case Atomic(), _ if stmt.buffer in self.flags:
                yield from (stmt, Store(self.flags[stmt.buffer], stmt.indices, _REAL, location=stmt.location))
            case Copy() | Fill(), _ if stmt.destination.buffer.scope != "global":
                loop = as_parallel(stmt)
                self.subscripts.ranges.bind_all([loop])
                yield from (stmt, *self._flags_of((loop,), stmt.destination.buffer, padded))
            case ThreadCopy(), _:
                yield from (stmt, *self._flags_of(stmt.body, stmt.destination.buffer, padded))
            case Reduce(), _ if stmt.op in EXTREMES and padded.get(stmt.source.buffer):
                yield from self._reduction(stmt, padded)
            case _ if child_blocks(stmt):
                yield self._nested(stmt, padded, whole)
            case _:
                yield stmt
                for region in (r for r in regions_of(stmt) if r.buffer in own_effects(stmt).writes):
                    yield from self._written(region, stmt, padded)

    def _nested(self, stmt: Stmt, padded: _Padded, whole: dict[Expr, int | None]) -> Stmt:
        if isinstance(stmt, If):
            other = dict(padded)
            with self.subscripts.ranges.assuming(stmt.condition):
                body = self.block(stmt.body, padded)
            self._forget_copies(stmt.body)
            stmt = replace(stmt, body=body, orelse=self.block(stmt.orelse, other))
            _merge(padded, other)
            return stmt
        if isinstance(stmt, Parallel):
            whole = dict(zip(stmt.vars, map(known_int, stmt.extents), strict=True))
        elif isinstance(stmt, For) and (known_int(stmt.start), stmt.step) == (0, 1):
            whole = whole | {stmt.var: known_int(stmt.stop)}
        while True:
            entry, result = dict(padded), map_blocks(stmt, lambda body: self.block(body, padded, whole))
            if not isinstance(stmt, For | While):
                return result
            _merge(padded, self._at_exits if leaves_loop(stmt.body) else {})
            _merge(padded, entry)
            if padded == entry:
                return result

    def _store(
        self, store: Store, causes: list[_Cause], padded: _Padded, whole: dict[Expr, int | None]
    ) -> Iterator[Stmt]:
        tile, axes = store.buffer, [self._variables(index) for index in store.indices]
        bits = [
            {min(a, _NO_AXIS - 1) for a, own in enumerate(axes) if own & c.varies_with} or {_NO_AXIS} for c in causes
        ]
        masks = (const(sum(1 << bit for bit in each), uint8) for each in bits)
        if tile in self.flags:
            flag = Var("flag", uint8)
            parts = (select(cause.holds(), mask, _REAL) for cause, mask in zip(causes, masks, strict=True))
            yield Let(flag, reduce(partial(binary, "|"), parts, _REAL), location=store.location)
            yield Store(self.flags[tile], store.indices, flag, location=store.location)
        yield store
        sides = [(index, size) for index, size in zip(store.indices, tile.static_shape, strict=True) if size > 1]
        fills = all(whole.get(index) == size for index, size in sides) and len(dict(sides)) == len(sides)
        padded[tile] = (frozenset() if fills else padded.get(tile, frozenset())).union(*bits)
        if tile.scope == "shared" and bits:
            _merge(self._shared, {tile: padded[tile]})

    def _flags_of(self, block: Block, tile: Buffer, padded: _Padded) -> Block:
        """What `block`, which writes `tile`, does to the flags alone."""
        both = self.block(block, padded)
        return (
            transform(both, lambda s: () if isinstance(s, Store) and s.buffer is tile else s)
            if tile in self.flags
            else ()
        )

    def _written(self, region: Region, stmt: Stmt, padded: _Padded) -> Block:
        if region.is_whole:
            padded.pop(region.buffer, None)
        return self._reset(region, stmt) if region.buffer in self.flags else ()

    def _reset(self, region: Region, stmt: Stmt) -> Block:
        fill = Fill(replace(region, buffer=self.flags[region.buffer]), _REAL, location=stmt.location)
        return serially(as_parallel(fill)) if region.buffer.scope == "local" else (fill,)

    def _reduction(self, stmt: Reduce, padded: _Padded) -> Iterator[Stmt]:
        """A line that is padding by another axis gives 0, itself padding, unless it joins a real old value.

        Were it left at minus infinity, `exp(x - top)` would be infinite there, and a sum over the lines NaN.
        """
        source, dtype, where = stmt.source, stmt.destination.buffer.dtype, stmt.location
        offsets = index_variables(len(source.extents))
        load = Load(source.buffer, tuple(a + b for a, b in zip(source.starts, offsets, strict=True)), where)
        bits = padded[source.buffer]
        skipped = bits & {min(stmt.axis, _NO_AXIS - 1)} if stmt.clear else bits

        def loop(indices: tuple[Var, ...], extents: tuple[Expr, ...], store: Store) -> Block:
            return renamed((Parallel(indices, extents, (store,), location=where),), self.subscripts.ranges, {})

        def reduced(name: str, value: Expr, into: Reduce) -> Iterator[Stmt]:
            tile = tile_buffer(f"{source.buffer.name}_{name}", source.extents, value.dtype, "fragment", where)
            store = Store(tile, offsets, value, location=where)
            yield from (Allocate(tile, location=where), *loop(offsets, tile.shape, store))
            yield replace(into, source=Region.whole(tile))

        result = stmt.destination
        places = index_variables(len(result.extents))
        old = Load(result.buffer, tuple(a + b for a, b in zip(result.starts, places, strict=True)), where)
        start = cast(self._starts.get(result.buffer, identity(stmt.op, dtype)), dtype)

        def rewritten(value: Expr) -> Block:
            store = Store(result.buffer, old.indices, value, location=where)
            return loop(places, tuple(map(as_expr, result.extents)), store)

        if not stmt.clear and padded.get(result.buffer):
            yield from rewritten(select(self._is_real(padded, old), old, start))
        if skipped:
            value = select(self._has(load, skipped), identity(stmt.op, dtype), cast(load, dtype))
            yield from reduced("real", value, stmt)
        else:
            yield stmt
        yield from self._written(stmt.destination, stmt, padded)
        across = bits - {min(stmt.axis, _NO_AXIS - 1)}
        if across and not stmt.clear and dtype.is_float and result.buffer in self._starts:
            lines = tile_buffer(f"{source.buffer.name}_lines", result.extents, uint8, "fragment", where)
            yield Allocate(lines, location=where)
            flag = cast(self._has(load, across), uint8)
            yield from reduced("outside", flag, replace(stmt, op="min", destination=Region.whole(lines), clear=True))
            is_empty = all_of([binary("!=", Load(lines, places, where), _REAL), binary("==", old, start)])
            yield from self.block(rewritten(or_padding(negate(is_empty), old)), padded)
        elif kept := bits - skipped:
            lines = tile_buffer(f"{source.buffer.name}_lines", stmt.destination.extents, uint8, "fragment", where)
            axes = frozenset(min(axis, _NO_AXIS - 1) for axis in stmt.destination.axes) | {_NO_AXIS}
            padded[stmt.destination.buffer] = padded.get(stmt.destination.buffer, frozenset()) | axes
            if flags := self.flags.get(stmt.destination.buffer):
                flag = select(self._has(load, kept), const(sum(1 << bit for bit in axes), uint8), _REAL)
                yield Allocate(lines, location=where)
                yield from reduced("outside", flag, replace(stmt, op="min", destination=Region.whole(lines)))
                yield Copy(Region.whole(lines), replace(stmt.destination, buffer=flags), location=where)

    def _is_real(self, padded: _Padded, value: Expr) -> Expr:
        causes = self._causes(value, padded)
        self.has_masked |= bool(causes)
        return all_of(negate(cause.holds()) for cause in causes)

    def _causes(self, value: Expr, padded: _Padded) -> list[_Cause]:
        ranges = self.subscripts.ranges
        match value:
            case Cast():
                return self._causes(value.value, padded)
            case Load() if value.buffer.scope == "global":
                merged = spans(value.buffer, value.indices, value.buffer.strides, ranges)
                is_inside = all(ranges.proves(check) for span in merged for check in span.checks(ranges))
                return [] if is_inside else self._failing(bounds_checks(value.buffer, value.indices))
            case Load():
                along = [*(self._variables(index) for index in value.indices), *[frozenset[Var]()] * (_NO_AXIS + 1)]
                bits = sorted(padded.get(value.buffer, frozenset()) - self._excluded_bits(value))
                return [_Cause(along[bit], partial(self._has, value, frozenset([bit]))) for bit in bits]
            case Select():
                with ranges.assuming(value.condition):
                    first = [cause.where(lambda: value.condition) for cause in self._causes(value.if_true, padded)]
                if isinstance(value.if_false, Const) and value.if_false.is_padding:
                    if all(load.buffer.scope == "global" for load in loads(value.if_true)):
                        first = self._causes(value.if_true, padded)  # a corner is past both edges
                    return first + self._failing(conjuncts(value.condition))
                otherwise = partial(negate, value.condition)
                return first + [cause.where(otherwise) for cause in self._causes(value.if_false, padded)]
        if rivals := rivals_of(value):  # of nothing but padding
            causes = [self._causes(rival, padded) for rival in rivals]
            return [cause.where(partial(_all_padding, causes)) for cause in causes[0]] if all(causes) else []
        is_masked = value in self._elements and not self._causes(self._elements[value], padded)
        return [] if is_masked else self._named.get(value, [])

    def _failing(self, checks: list[Expr]) -> list[_Cause]:
        unproven = (check for check in checks if not self.subscripts.ranges.proves(check))
        return [_Cause(self._variables(check), partial(negate, check)) for check in unproven]

    def _variables(self, expr: Expr) -> frozenset[Var]:
        return frozenset(source for var in variables(expr) for source in self._behind.get(var, (var,)))

    def _test(self, var: Var, number: int) -> Expr:
        return self.tests.setdefault((var, number), Var(f"{var.name}_is_padding", boolean))

    def _has(self, element: Load, bits: frozenset[int]) -> Expr:
        tile = element.buffer
        if tile not in self.flags:
            scope = "fragment" if tile.scope == "shared" and self._suits_registers(tile) else tile.scope
            self.flags[tile] = tile_buffer(f"{tile.name}_padding", tile.static_shape, uint8, scope, tile.location)
        flag = Load(self.flags[tile], element.indices, element.location)
        return binary("!=", binary("&", flag, const(sum(1 << bit for bit in bits), uint8)), _REAL)

    def _suits_registers(self, tile: Buffer) -> bool:
        """Whether only the whole block's tile operations and parallel loops use it."""

        def is_tiled(block: Block) -> bool:
            scalar = (stmt for stmt in block if not isinstance(stmt, Parallel) and not any(regions_of(stmt)))
            return all(tile not in own_effects(s).touched and all(map(is_tiled, child_blocks(s))) for s in scalar)

        return (
            not self._has_thread_groups
            and tile.size <= _MOST_FLAGS * self.launch.threads
            and is_tiled(self.launch.body)
        )


def _all_padding(values: list[list[_Cause]]) -> Expr:
    return all_of(negate(all_of(negate(cause.holds()) for cause in causes)) for causes in values)


def _merge(padded: _Padded, other: _Padded) -> None:
    padded |= {tile: bits | padded.get(tile, bits) for tile, bits in other.items()}
