"""Refuses reads of what nothing wrote.

A read is refused at once if no statement can have written its buffer. Otherwise a block is followed element by
element, and the read is refused if what it gave surely reaches a tensor. Garbage that is masked away harms nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.analysis.thread_groups import has_signals
from tile_dsl.ir.errors import ProgramError, TileError
from tile_dsl.ir.evaluate import NotEvaluable, evaluate
from tile_dsl.ir.explicit import ExternalCall, ThreadGroup, at_once
from tile_dsl.ir.expr import FALSE, Binary, Buffer, Expr, Load, Select, Var, known_int
from tile_dsl.ir.stmt import (
    Allocate,
    Atomic,
    Block,
    Copy,
    Cumsum,
    Fill,
    For,
    Gemm,
    If,
    Launch,
    Let,
    Parallel,
    Program,
    Reduce,
    Region,
    Stmt,
    Store,
    While,
    iteration_count,
)
from tile_dsl.ir.visit import child_blocks, leaves_loop, loads, subexpressions, transform, variables, walk
from tile_dsl.transforms.elementwise import as_parallel

_MOST_LANES = 1 << 18
_MOST_ITERATIONS = 16  # of a loop that is followed to its end
_WORK = 3000  # statements


def check_unwritten(program: Program) -> None:
    fresh = {*program.scratch, *(item for at in program.outputs if isinstance(item := program.parameters[at], Buffer))}
    absolute = {view.buffer for view in program.views if view.is_absolute}
    unwritten = {tensor for tensor in program.tensors if program.owner(tensor) in fresh} - absolute
    for launch in program.launches:
        body = transform(launch.body, at_once)
        statements = list(walk(body))
        started = {buffer for stmt in statements for buffer in _started(stmt)}
        # Where threads or blocks wait for each other, source order says nothing of time.
        hidden = {buffer for buffer in started if buffer.scope in ("shared", "global")} if has_signals(body) else set()
        hidden -= {
            buffer for stmt in statements if isinstance(stmt, ThreadGroup) for buffer in _own_tiles(stmt, statements)
        }
        if any(isinstance(stmt, While) or (isinstance(stmt, Atomic) and stmt.previous) for stmt in statements):
            hidden |= {buffer for buffer in started if buffer.scope == "global"}
        owners = {program.owner(buffer) for buffer in started}
        tiles = {stmt.buffer for stmt in statements if type(stmt) is Allocate}
        _check_order(body, (tiles | unwritten) - hidden)
        with suppress(_OutOfWork):
            state = dict.fromkeys(unwritten - hidden, _Garbage(np.True_))
            _Run(hidden, set(program.scratch)).block(body, _Lanes.of(launch), state)
            if (last := _last_block(launch, statements)) is not None:
                _Run(hidden, set(program.scratch)).block(body, _Lanes.of(launch).with_values(last), {})
        unwritten = {tensor for tensor in unwritten if program.owner(tensor) not in owners}


def _last_block(launch: Launch, statements: list[Stmt]) -> dict[Var, Any] | None:
    """Its indices, if a branch on them decides whether a tile is written."""
    last = {
        var: size - 1 for var, size in zip(launch.blocks, map(known_int, launch.grid), strict=True) if size and size > 1
    }
    branches = (stmt for stmt in statements if isinstance(stmt, If) and variables(stmt.condition) & last.keys())
    return last if any(buffer.scope != "global" for buffer in effects(branches).writes) else None


def _own_tiles(group: ThreadGroup, statements: list[Stmt]) -> set[Buffer]:
    """What no other thread group touches, if its threads all pass its barriers together."""
    parts = (stmt for stmt in walk(group.body) if isinstance(stmt, ThreadGroup | If))
    if any(has_signals((part,)) for part in parts):
        return set()
    inside = set(walk(group.body))
    others = {
        buffer
        for stmt in statements
        if stmt not in inside and type(stmt) is not Allocate
        for buffer in own_effects(stmt).touched
    }
    return {buffer for buffer in effects(group.body).writes - others if buffer.scope == "shared"}


def _check_order(block: Block, unwritten: set[Buffer]) -> None:
    for stmt in block:
        if isinstance(stmt, For) and known_int(stmt.stop - stmt.start) == 0:
            continue
        if isinstance(stmt, For | While):  # an iteration may read what an earlier one wrote further down
            unwritten.difference_update(*map(_started, walk(stmt.body)))
        effect = own_effects(stmt)
        unwritten -= _started(stmt)
        if buffers := (effect.reads | effect.updates) & unwritten:
            raise _error(min(buffers, key=lambda buffer: buffer.name), stmt, "nothing has written it")
        for child in child_blocks(stmt):
            _check_order(child, unwritten)


def _started(stmt: Stmt) -> frozenset[Buffer]:
    """The buffers that `stmt` may write without using their old values."""
    effect = own_effects(stmt)
    if isinstance(stmt, Atomic) and stmt.overwrites:
        return effect.updates
    if isinstance(stmt, Store) and stmt.buffer in effect.reads:
        may_skip = any(isinstance(node, Select) or _may_mask(node) for node in subexpressions(stmt.value))
    else:
        may_skip = isinstance(stmt, ExternalCall) or (isinstance(stmt, Gemm) and stmt.clear != FALSE)
    return effect.writes if may_skip else effect.writes - effect.reads


def _may_mask(node: Expr) -> bool:
    return isinstance(node, Binary) and node.op in ("and", "or", "&")


def _error(buffer: Buffer, stmt: Stmt, reason: str) -> TileError:
    if buffer.scope == "global":
        remedy = "T.empty and `out_idx` do not clear it. Clear it in an earlier T.Kernel, or pass it in as zeros."
    else:
        remedy = f"Call T.clear({buffer.name}) first" + (
            ", or pass clear_accum=True." if isinstance(stmt, Gemm) else "."
        )
    return ProgramError(f"`{buffer.name}` is uninitialised: it is read here, and {reason}.", stmt.location, remedy)


class _OutOfWork(Exception):
    pass


@dataclass(frozen=True)
class _Garbage:
    """Where a value or a buffer surely holds garbage; for a tensor, one flag. `origin` is the read that began it."""

    where: Any
    origin: tuple[Buffer, Stmt] | None = None

    def joined(self, other: _Garbage) -> _Garbage:
        return _Garbage(self.where | other.where, self.origin if self.where.any() else other.origin)

    def within(self, mask: Any) -> _Garbage:
        return replace(self, where=self.where & mask)


_CLEAN = _Garbage(np.False_)
_State = dict[Buffer, _Garbage]


@dataclass(frozen=True)
class _Lanes:
    """The threads, or a loop's iterations: their variables' values or garbage, and which `surely` and `possibly` run.

    While `is_early`, an iteration of a loop may yet write what a branch of unknown outcome reads.
    """

    values: dict[Var, Any]
    spoilt: dict[Var, _Garbage]
    surely: Any = np.True_
    possibly: Any = np.True_
    is_early: bool = False

    @staticmethod
    def of(launch: Launch) -> _Lanes:
        return _Lanes({**dict.fromkeys(launch.blocks, 0), launch.thread: np.arange(launch.threads)}, {})

    def dealt(self, values: dict[Var, Any]) -> _Lanes:
        """Other lanes, which keep what all of these agree on."""
        shared = {var: value for var, value in self.values.items() if np.ndim(value) == 0}
        spoilt = {var: replace(each, where=np.True_) for var, each in self.spoilt.items() if each.where.all()}
        return _Lanes(shared | values, spoilt, np.all(self.surely), np.True_, self.is_early)

    def value(self, expr: Expr) -> Any:
        """None if it is unknown."""
        try:
            return evaluate(expr, self.values)
        except (NotEvaluable, OverflowError):
            return None

    def where(self, holds: Any) -> _Lanes:
        if holds is None:
            return replace(self, surely=np.False_)
        return replace(self, surely=self.surely & (holds != 0), possibly=self.possibly & (holds != 0))

    def with_values(self, values: dict[Var, Any]) -> _Lanes:
        return replace(self, values=self.values | values, spoilt=dict(self.spoilt))


class _Run:
    """Each step changes `state`, which holds only what has garbage. In doubt, an element counts as written."""

    def __init__(self, hidden: set[Buffer], scratch: set[Buffer]) -> None:
        self.hidden, self.scratch = hidden, scratch
        self.work = _WORK
        self.has_skipped = False  # a write: a branch of unknown outcome may be taken only by blocks that make it

    def block(self, block: Block, lanes: _Lanes, state: _State) -> None:
        lanes = lanes.with_values({})
        for stmt in block:
            if type(stmt) is Allocate and stmt.buffer not in self.hidden:
                state[stmt.buffer] = _Garbage(np.ones(stmt.buffer.static_shape, bool))
            elif isinstance(stmt, Let):
                if not stmt.var.dtype.is_float and (value := lanes.value(stmt.value)) is not None:
                    lanes.values[stmt.var] = value
                if (state or lanes.spoilt) and (garbage := self._garbage(stmt.value, stmt, lanes, state)).where.any():
                    lanes.spoilt[stmt.var] = garbage
            elif lanes.spoilt or self._matters(stmt, state):
                self.work -= 1
                if self.work < 0:
                    raise _OutOfWork
                self._statement(stmt, lanes, state)
            if leaves_loop((stmt,)):
                lanes = lanes.where(None)

    @staticmethod
    def _matters(stmt: Stmt, state: _State) -> bool:
        if state and not state.keys().isdisjoint(effects([stmt]).touched):
            return True
        return any(isinstance(inner, Allocate) and inner.buffer.shape for inner in walk([stmt]))

    def _statement(self, stmt: Stmt, lanes: _Lanes, state: _State) -> None:
        match stmt:
            case Copy() | Fill() if stmt.destination.is_whole and not own_effects(stmt).reads & state.keys():
                state.pop(stmt.destination.buffer, None)
            case Copy() | Fill():
                self._statement(as_parallel(stmt), lanes, state)
            case Store() | Atomic():
                self._store(stmt, lanes, state)
            case Parallel() if 0 < (iteration_count(stmt) or 0) <= _MOST_LANES:
                places = np.indices([known_int(extent) or 0 for extent in stmt.extents], sparse=True)
                self.block(stmt.body, lanes.dealt(dict(zip(stmt.vars, places, strict=True))), state)
            case ThreadGroup():
                self.block(stmt.body, lanes.dealt({stmt.thread: np.arange(len(stmt.members))}), state)
            case If():
                self._branch(stmt, lanes, state)
            case For() | While() | Parallel():
                self._loop(stmt, lanes, state)
            case Gemm() | Reduce() | Cumsum():
                self._tile_arithmetic(stmt, lanes, state)
            case _:
                for buffer in effects([stmt]).writes:
                    state.pop(buffer, None)

    def _branch(self, branch: If, lanes: _Lanes, state: _State) -> None:
        self._require(self._garbage(branch.condition, branch, lanes, state), lanes.surely, lanes)
        holds = lanes.value(branch.condition)
        if holds is not None:
            for body, inner in ((branch.body, lanes.where(holds)), (branch.orelse, lanes.where(1 - holds))):
                if np.any(inner.possibly):
                    self.block(body, inner, state)
                else:
                    self.has_skipped |= not state.keys().isdisjoint(effects(body).writes)
            return
        for body in (branch.body, branch.orelse):
            self.block(body, lanes.where(None), state)

    def _loop(self, loop: For | While | Parallel, lanes: _Lanes, state: _State) -> None:
        """Follows the first iterations. For any others, it drops what some iteration might write."""
        if isinstance(loop, For) and (start := lanes.value(loop.start)) is not None:
            stop = lanes.value(loop.stop)
            count = None if stop is None else int(np.max(-((start - stop) // loop.step)))
            is_short = count is not None and count <= _MOST_ITERATIONS and not leaves_loop(loop.body)
            for iteration in range(max(count or 0, 0) if is_short else 1):
                value = start + iteration * loop.step
                holds = None if stop is None else (stop - value) * loop.step > 0
                runs = lanes if stop is None and not self.has_skipped else lanes.where(holds)
                if lanes.spoilt or self._matters(loop, state):
                    self.block(loop.body, replace(runs, is_early=True).with_values({loop.var: value}), state)
            if is_short:
                return
        counts = None
        while counts != (now := {buffer: int(np.sum(garbage.where)) for buffer, garbage in state.items()}):
            counts = now
            self.block(loop.body, replace(lanes.where(None), is_early=True), state)
        if not lanes.is_early:
            self.block(loop.body, lanes.where(None), state)

    def _garbage(self, expr: Expr, stmt: Stmt, lanes: _Lanes, state: _State) -> _Garbage:
        done: dict[int, _Garbage] = {}

        def visit(node: Expr) -> _Garbage:
            if id(node) not in done:
                done[id(node)] = compute(node)
            return done[id(node)]

        def compute(node: Expr) -> _Garbage:
            if isinstance(node, Var):
                return lanes.spoilt.get(node, _CLEAN)
            parts = [visit(operand) for operand in node.operands]
            if isinstance(node, Load):
                return reduce(_Garbage.joined, parts, self._loaded(node, stmt, lanes, state))
            if isinstance(node, Select):
                holds = lanes.value(node.condition)
                if holds is None:
                    return parts[0].joined(parts[1].within(parts[2].where))
                return parts[1].within(holds != 0).joined(parts[2].within(holds == 0))
            return parts[0].within(parts[1].where) if _may_mask(node) else reduce(_Garbage.joined, parts, _CLEAN)

        return visit(expr)

    def _loaded(self, load: Load, stmt: Stmt, lanes: _Lanes, state: _State) -> _Garbage:
        if (held := state.get(load.buffer)) is None:
            return _CLEAN
        place, inside = _place(load.buffer, load.indices, lanes)
        if load.buffer.scope == "global":
            where = held.where & (inside if inside is not None else True)
        else:
            where = held.where.all() if place is None else held.where[place] & inside
        return _Garbage(np.asarray(where), held.origin or (load.buffer, stmt))

    def _store(self, store: Store | Atomic, lanes: _Lanes, state: _State) -> None:
        buffer, value = store.buffer, self._garbage(store.value, store, lanes, state)
        old = Load(buffer, store.indices)
        is_update = isinstance(store, Atomic) and not store.overwrites
        if is_update:
            value = value.joined(self._loaded(old, store, lanes, state))
        place, inside = _place(buffer, store.indices, lanes)
        if buffer.scope == "global":
            # Padding may be garbage, so where the edge is unknown, only a tile that has nothing else is refused.
            is_known = inside is not None and buffer not in self.scratch
            self._require(value, lanes.surely & inside if is_known else np.False_, lanes)
            for index in store.indices:
                self._require(self._garbage(index, store, lanes, state), lanes.surely, lanes)
            if not is_update:
                state.pop(buffer, None)
            return
        held = state.get(buffer, _Garbage(np.zeros(buffer.static_shape, bool)))
        if place is None:
            keeps = is_update or (buffer not in _started(store) and loads(store.value).count(old))
            _put(state, buffer, held if keeps else _CLEAN)
            return
        surely = np.all(lanes.surely) if buffer.scope == "local" else lanes.surely  # one array stands for all threads'
        spoils, cleans = value.where & surely & inside, ~value.where & lanes.possibly & inside
        where, (spoils, cleans, *indices) = held.where.copy(), np.broadcast_arrays(spoils, cleans, *place)
        for chosen, flag in ((spoils, True), (cleans, False)):
            if chosen.any():
                where[tuple(index[chosen] for index in indices)] = flag
        _put(state, buffer, _Garbage(where, value.origin if value.where.any() else held.origin))

    def _require(self, value: _Garbage, surely: Any, lanes: _Lanes) -> None:
        where, surely, possibly = np.broadcast_arrays(value.where, surely, lanes.possibly)
        is_reached = np.any(lanes.surely) or not (lanes.is_early or self.has_skipped)
        is_all = is_reached and possibly.any() and where[possibly].all()
        if value.origin and (is_all or (where & surely).any()):
            raise _error(*value.origin, "nothing has written all that this uses")

    def _tile_arithmetic(self, stmt: Gemm | Reduce | Cumsum, lanes: _Lanes, state: _State) -> None:
        def read(region: Region, then: Callable[[Any], Any]) -> _Garbage:
            held, box = state.get(region.buffer), _box(region, lanes)
            if held is None:
                return _CLEAN
            where = np.full(region.extents, held.where.all()) if box is None else held.where[box]
            return _Garbage(then(where), held.origin or (region.buffer, stmt))

        if isinstance(stmt, Gemm):
            target, keeps = stmt.c, lanes.value(stmt.clear) == 0
            rows = read(stmt.a, lambda a: a.any(-2 if stmt.transpose_a else -1).reshape(-1, 1))
            value = rows.joined(read(stmt.b, lambda b: b.any(-1 if stmt.transpose_b else -2).reshape(1, -1)))
        elif isinstance(stmt, Reduce):
            target, keeps = stmt.destination, not stmt.clear
            value = read(stmt.source, lambda x: x.any(stmt.axis).reshape(stmt.destination.extents))
        else:
            target, keeps = stmt.region, False
            flipped = (stmt.axis,) if stmt.reverse else ()
            value = read(target, lambda x: np.flip(np.logical_or.accumulate(np.flip(x, flipped), stmt.axis), flipped))
        value = read(target, lambda old: old).joined(value) if keeps else value
        held = state.get(target.buffer, _Garbage(np.zeros(target.buffer.static_shape, bool)))
        if (box := _box(target, lanes)) is None:
            _put(state, target.buffer, held if keeps else _CLEAN)
            return
        where = held.where.copy()
        where[box] = value.where if np.all(lanes.surely) else where[box] & value.where
        _put(state, target.buffer, _Garbage(where, value.origin if value.where.any() else held.origin))


def _put(state: _State, key: Buffer, garbage: _Garbage) -> None:
    if garbage.where.any():
        state[key] = garbage
    else:
        state.pop(key, None)


def _place(buffer: Buffer, indices: tuple[Expr, ...], lanes: _Lanes) -> tuple[tuple[Any, ...] | None, Any]:
    """The indices, held within the buffer, and where they were within it anyway. Each is None if it is unknown."""
    values, sizes = [lanes.value(index) for index in indices], [known_int(size) for size in buffer.shape]
    if any(value is None for value in values):
        return None, None
    inside: Any = np.True_
    for value, size in zip(values, sizes, strict=True):
        inside = inside & (value >= 0) & (value < (1 if size is None else size))
    return tuple(np.clip(value, 0, (size or 1) - 1) for value, size in zip(values, sizes, strict=True)), inside


def _box(region: Region, lanes: _Lanes) -> tuple[slice, ...] | None:
    starts = [lanes.value(start) for start in region.starts]
    if any(start is None or np.ndim(start) for start in starts):
        return None
    sides = list(zip(starts, region.extents, region.buffer.static_shape, strict=True))
    is_inside = all(0 <= start <= size - extent for start, extent, size in sides)
    return tuple(slice(int(start), int(start) + extent) for start, extent, _ in sides) if is_inside else None
