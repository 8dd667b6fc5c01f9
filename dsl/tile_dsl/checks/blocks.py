"""Refuses blocks that race on a tensor, where working out the indices of some of them shows it.

Run-time sizes first get stand-ins. If those show a race, each call is checked with its own sizes.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from typing import Any

import numpy as np

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.analysis.overflow import run_time_integers
from tile_dsl.analysis.sampling import MIXER, Access, Facts, Loop, Sample, accesses, extremes
from tile_dsl.analysis.subscripts import Subscripts
from tile_dsl.analysis.uniformity import inputs
from tile_dsl.ir.errors import ProgramError, TileError
from tile_dsl.ir.evaluate import NotEvaluable
from tile_dsl.ir.explicit import ExternalCall
from tile_dsl.ir.expr import Buffer, Const, Expr, Load, Var, known_int
from tile_dsl.ir.stmt import Allocate, Block, Copy, Fill, For, If, Launch, Let, Program, Stmt, Store, While
from tile_dsl.ir.visit import expressions, inner_variables, leaves_loop, rewrite_block, transform, variables, walk
from tile_dsl.transforms.elementwise import as_parallel

_STAND_IN = 20011
_POINTS = 1 << 15
_BLOCKS = 64  # that are looked at, over all axes
_MOST_ACCESSES = 24  # of one tensor


def checked_for_block_races(program: Program) -> Program:
    large = {var: min(_STAND_IN, var.dtype.limits[1]) for var in run_time_integers(program)}
    # A stride or a modulus that the grid does not depend on makes blocks meet when it is small.
    in_grids = variables(*(size for launch in program.launches for size in launch.grid))
    small = large | dict.fromkeys(_placing_stores(program) & large.keys() - in_grids, 2)
    may_race = _races(program, large) or (small != large and _races(program, small))
    if may_race:
        check_blocks(program, {})  # it may show with no size at all
    return replace(program, may_race=may_race)


def _placing_stores(program: Program) -> set[Var]:
    """The variables behind the indices of global stores."""
    found: set[Var] = set()
    for stmt in reversed(list(walk(program.launches))):
        if isinstance(stmt, Store) and stmt.buffer.scope == "global":
            found |= variables(*stmt.indices)
        elif isinstance(stmt, Copy | Fill) and stmt.destination.buffer.scope == "global":
            found |= variables(*stmt.destination.starts)
        elif isinstance(stmt, Let) and stmt.var in found:
            found |= variables(stmt.value)
    return found


def _races(program: Program, values: Mapping[Var, int]) -> bool:
    try:
        check_blocks(program, values)
    except TileError:
        return True
    return False


def check_blocks(program: Program, values: Mapping[Var, int]) -> None:
    for launch in program.launches:
        blocks = {var for var, size in zip(launch.blocks, launch.grid, strict=True) if known_int(size) != 1}
        written = {buffer for buffer in effects(launch.body).writes if buffer.scope == "global"}
        if blocks and written:
            _Race(program, replace(launch, body=_before_any_wait(launch.body, written)), values).check(blocks, written)


def _before_any_wait(body: Block, written: set[Buffer]) -> Block:
    """With copies as loops. A block that has waited on memory may be ordered with any other."""
    changing = {buffer for buffer in effects(body).changed if buffer.scope == "global"}

    def waits(stmt: Stmt) -> bool:
        if not isinstance(stmt, For | While):
            return type(stmt) is ExternalCall
        tests = [inner.condition for inner in walk(stmt.body) if isinstance(inner, If) and leaves_loop((inner,))]
        tests += [stmt.condition] if isinstance(stmt, While) else []
        return bool(tests) and not _polled(stmt.body, changing).isdisjoint(inputs(*tests))

    def as_loop(stmt: Stmt) -> Stmt:
        is_wanted = isinstance(stmt, Copy | Fill) and not written.isdisjoint(own_effects(stmt).touched)
        return as_parallel(stmt) if is_wanted else stmt  # type: ignore[arg-type]

    early = tuple(takewhile(lambda stmt: not any(map(waits, walk([stmt]))), body))
    return transform(_named_constants(early), as_loop)


def _polled(body: Block, changing: set[Buffer]) -> set[Var | Buffer]:
    """The values and buffers that may depend on what a loop's body reads of the `changing` tensors."""
    seen: set[Var | Buffer] = set(changing)
    while True:
        count = len(seen)
        for stmt in walk(body):
            effect = own_effects(stmt)
            if not seen.isdisjoint([*effect.reads, *effect.updates, *inputs(*expressions(stmt))]):
                seen |= {*effects([stmt]).changed, *inner_variables([stmt])}
        if len(seen) == count:
            return seen


def _named_constants(body: Block) -> Block:
    """With a binding in place of each variable that is set once, where it is made."""
    writes = Counter(buffer for stmt in walk(body) for buffer in own_effects(stmt).changed)
    stores = (
        store
        for made, store in pairwise(walk(body))
        if isinstance(made, Allocate) and isinstance(store, Store) and made.buffer is store.buffer
    )
    names = {s.buffer: Var(s.buffer.name, s.buffer.dtype) for s in stores if not s.indices and writes[s.buffer] == 1}
    if not names:
        return body
    body = rewrite_block(body, lambda node: names.get(node.buffer, node) if isinstance(node, Load) else node)
    return transform(body, lambda s: Let(names[s.buffer], s.value) if isinstance(s, Store) and s.buffer in names else s)


@dataclass(frozen=True)
class _Touches:
    """Flat arrays with an entry for each time that an access happens.

    Stores of one access with equal `keys` and other `signatures` are taken to store other values.
    """

    access: Access
    addresses: Any
    blocks: Any
    keys: Any
    signatures: Any
    shape: tuple[int, ...]


class _Race:
    def __init__(self, program: Program, launch: Launch, values: Mapping[Var, int]) -> None:
        self.program, self.launch, self.values = program, launch, values
        self.facts = Facts(list(walk([launch])))
        self.spread = self.facts.spread | {launch.thread: 1}

    def check(self, blocks: set[Var], written: set[Buffer]) -> None:
        groups: dict[Buffer, list[Access]] = defaultdict(list)
        for access in accesses((self.launch,), ()):
            if access.buffer in written and not access.extents and not access.returns:
                groups[access.buffer].append(access)
        subscripts, varying = Subscripts(self.program, self.launch), inner_variables([self.launch])
        for group in groups.values():
            if not blocks <= subscripts.told_apart((access.indices for access in group), varying):
                self._check_tensor(group[:_MOST_ACCESSES], _Origins(self.launch, subscripts))

    def _check_tensor(self, group: list[Access], origins: _Origins) -> None:
        touches: list[_Touches] = []
        for access in group:
            with suppress(NotEvaluable):
                touches.append(_Blocks(self, access).touches(origins))
        stores = [touch for touch in touches if touch.access.value is not None]
        for store in stores:
            self._check_values(store)
        overlaps = False  # then a block may well read what it has itself stored, as all the others have
        for touch in touches:
            for store in stores:
                if touch.access.value is not None:
                    is_race = _are_different(touch.access.value, store.access.value)
                else:
                    is_race = touch.access.update is not None or not overlaps
                if is_race and (address := _meeting(touch, store)) is not None:
                    verb = "writes" if touch.access.value is not None or touch.access.update else "reads"
                    raise _error(touch, address, f"One block {verb} {{}} while another writes it.")
            overlaps |= touch.access.value is not None and _meeting(touch, touch) is not None

    def _check_values(self, store: _Touches) -> None:
        if store.addresses.size:
            keys, slots = np.unique(store.keys * MIXER + store.addresses, return_inverse=True)
            differ = (np.not_equal(*extremes(each, slots, len(keys))) for each in (store.blocks, store.signatures))
            if (clashes := np.logical_and(*differ)[slots]).any():
                raise _error(store, store.addresses[clashes][0], "Several blocks write different values to {}.")


def _are_different(first: Expr | None, second: Expr | None) -> bool:
    return first != second and Const in (type(first), type(second))


def _meeting(touch: _Touches, store: _Touches) -> int | None:
    """An address that both reach, in different blocks."""
    if not store.addresses.size:
        return None
    places, slots = np.unique(store.addresses, return_inverse=True)
    first, last = extremes(store.blocks, slots, len(places))
    slot = np.minimum(np.searchsorted(places, touch.addresses), len(places) - 1)
    meets = (places[slot] == touch.addresses) & ((first[slot] != touch.blocks) | (last[slot] != touch.blocks))
    return int(touch.addresses[meets][0]) if meets.any() else None


def _error(touch: _Touches, address: int, message: str) -> TileError:
    place = []
    for size in reversed(touch.shape):
        address, index = divmod(int(address), size)
        place.append(str(index))
    return ProgramError(
        message.format(f"`{touch.access.buffer.name}[{', '.join(reversed(place))}]`"),
        touch.access.location,
        "Blocks run in any order. Give each its own elements, combine with T.atomic_add, or use a second T.Kernel.",
    )


class _Origins:
    """For each stored value, some of the integers that it was computed from, and whether it went through a tile."""

    def __init__(self, launch: Launch, subscripts: Subscripts) -> None:
        self._subscripts = subscripts
        self._held: dict[Var | Buffer, set[Expr | None]] = {}  # None stands for a tile
        self.stored: dict[int, set[Expr | None]] = {}  # by the identity of the value
        for stmt in walk(launch.body):
            found = {origin for expr in self._inputs(stmt) for origin in self._of(expr)}
            if isinstance(stmt, Let):
                self._held[stmt.var] = found
            elif isinstance(stmt, Store) and stmt.buffer.scope == "global":
                self.stored[id(stmt.value)] = found
            else:
                effect = own_effects(stmt)
                found = found.union(*(self._held.get(buffer, ()) for buffer in effect.reads))
                is_one_value = isinstance(stmt, Fill) and stmt.destination.is_whole
                found = found if is_one_value else found | {None}
                self._held |= {buffer: found for buffer in effect.writes if buffer.scope != "global"}

    @staticmethod
    def _inputs(stmt: Stmt) -> tuple[Expr, ...]:
        if isinstance(stmt, Copy):
            return stmt.source.starts if stmt.source.buffer.scope == "global" else ()
        return (stmt.value,) if isinstance(stmt, Let | Store | Fill) else ()

    def _of(self, expr: Expr) -> Iterator[Expr | None]:
        pending, seen = [expr], set()
        while pending:
            node = pending.pop()
            if node in seen or isinstance(node, Const):
                continue
            seen.add(node)
            if not node.dtype.is_float and not self._subscripts.reads_memory(node):
                yield node
            elif isinstance(node, Load) and node.buffer.scope != "global":
                yield from self._held.get(node.buffer, (None,))
            elif isinstance(node, Var):
                yield from self._held.get(node, ())
            else:
                pending += node.operands


class _Blocks(Sample):
    """One access, in some of the blocks and iterations."""

    def __init__(self, race: _Race, access: Access) -> None:
        super().__init__(race.facts, _POINTS)
        self.race, self.access = race, access
        self.known.update(race.values)
        self.around = {step.var for step in access.path if isinstance(step, Loop)}

    def iterations(self, loop: Loop, count: int) -> Any:
        blocks = self.race.launch.blocks
        if loop.var in blocks:
            most = round(_BLOCKS ** (1 / len(blocks)))
            far = [count - 2, count - 1, *(2 ** np.arange(count.bit_length()))[::-1]][: most // 2]
            return (
                np.arange(count) if count <= most else np.unique(np.clip([*range(most - len(far)), *far], 0, count - 1))
            )
        if loop.var not in self.race.spread or loop.var not in self.around:
            return np.arange(min(count, 3 if loop.var in self.around and self.points_left > 2 else 1))
        part = max(min(self.points_left, 512 if self.race.spread[loop.var] == 1 else 24) // 3, 1)
        starts = (0, count // 2 - part // 2, count - part)
        return np.unique(np.clip(np.add.outer(starts, np.arange(part)), 0, count - 1))

    def touches(self, origins: _Origins) -> _Touches:
        block = self._mixed(self[var] for var in self.race.launch.blocks)
        address, active, shape = self.address(self.access)
        for step in reversed(self.access.path):
            active = active & self.holds(step)
        signature = key = 0
        if self.access.value is not None:
            placing = set(self.known)
            found = origins.stored.get(id(self.access.value), set())
            signature = self._mixed(self._values(origin for origin in found if origin is not None))
            # What a tile holds is known only as a whole, so it is compared where two blocks place it alike.
            others = self.around & self.known.keys() - {*self.race.launch.blocks}
            key = self._mixed(self[v] for v in others if v not in placing or (None in found and v in self.race.spread))
            for var in self.around & self.in_range.keys():
                active = active & self.in_range[var]
        self.facts.spend(4 * np.broadcast(active, address, block, key, signature).size)
        active, *arrays = np.broadcast_arrays(active, address, block, key, signature)
        addresses, blocks, keys, signatures = (array[active] for array in arrays)
        return _Touches(self.access, addresses, blocks, keys, signatures, shape)

    def _values(self, exprs: Iterator[Expr]) -> Iterator[Any]:
        for expr in exprs:
            with suppress(NotEvaluable):
                yield self.value(expr)

    @staticmethod
    def _mixed(values: Iterator[Any]) -> Any:
        mixed = np.zeros(1, np.int64)
        for value in values:
            mixed = mixed * MIXER + value
        return mixed
