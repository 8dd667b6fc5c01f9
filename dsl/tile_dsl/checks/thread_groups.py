"""Refuses thread groups that touch the same element, where neither has a signal that could order it with the other."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, combinations, groupby, product
from typing import Any

import numpy as np

from tile_dsl.analysis.effects import own_effects
from tile_dsl.analysis.sampling import Access, Facts, Loop, Path, Sample, accesses, children, loops_of
from tile_dsl.analysis.thread_groups import has_signals
from tile_dsl.ir.errors import ProgramError
from tile_dsl.ir.evaluate import NotEvaluable
from tile_dsl.ir.explicit import Arrive, AsyncCopy, Await, ExternalCall, NamedBarrier, ThreadGroup
from tile_dsl.ir.expr import Buffer, Const
from tile_dsl.ir.stmt import Block, Copy, Fill, For, Gemm, If, Launch, Parallel, Reduce, Stmt, While
from tile_dsl.ir.visit import walk

_POINTS = 1 << 12

_Channels = frozenset[Buffer | int | None]  # mbarriers, the numbers of named barriers, and None for memory


@dataclass(frozen=True)
class _Use:
    access: Access
    writes: bool
    waited: _Channels
    signalled: _Channels

    def may_precede(self, other: _Use, is_direct: bool) -> bool:
        """Unless `is_direct`, a third thread group may pass a signal on."""
        if not (self.signalled and other.waited):
            return False
        return not is_direct or None in self.signalled | other.waited or bool(self.signalled & other.waited)


def check_groups(launch: Launch, facts: Facts) -> None:
    def visit(block: Block, path: Path) -> None:
        for is_thread_group, run in groupby(block, lambda stmt: isinstance(stmt, ThreadGroup)):
            if is_thread_group:
                _check_side_by_side(
                    [thread_group for thread_group in run if isinstance(thread_group, ThreadGroup)],
                    launch.threads,
                    path,
                    facts,
                )
            else:
                for child, inner in (pair for stmt in run if isinstance(stmt, If) for pair in children(stmt, path)):
                    visit(child, inner)

    if has_signals(launch.body):  # otherwise thread groups are ordered like statements
        visit(launch.body, loops_of(launch))


def _check_side_by_side(thread_groups: list[ThreadGroup], threads: int, path: Path, facts: Facts) -> None:
    if any(set(a.members) & set(b.members) for a, b in combinations(thread_groups, 2)):
        return  # the same threads may signal in a later thread group
    uses = [
        list(_uses(thread_group.body, (*path, *loops_of(thread_group)), frozenset(), frozenset()))
        for thread_group in thread_groups
    ]
    is_direct = len(thread_groups) == 2 and sum(len(thread_group.members) for thread_group in thread_groups) == threads
    for first, second in (pair for a, b in combinations(uses, 2) for pair in product(a, b)):
        conflict = first.access.buffer is second.access.buffer and (first.writes or second.writes)
        is_same = isinstance(first.access.value, Const) and first.access.value == second.access.value
        if conflict and not (is_same or first.may_precede(second, is_direct) or second.may_precede(first, is_direct)):
            with suppress(NotEvaluable):
                if _meet(*(_Boxes(facts, _POINTS).of(use.access) for use in (first, second))):
                    line = f" at line {first.access.location.line}" if first.access.location else ""
                    raise ProgramError(
                        f"Another thread group uses `{first.access.buffer.name}`{line}, "
                        "and no barrier orders this with that.",
                        second.access.location,
                        "Arrive at a barrier after the earlier of the two, and wait for it before the later.",
                    )


def _channel(stmt: Stmt) -> Buffer | int | None:
    return stmt.barriers if isinstance(stmt, Arrive | Await | AsyncCopy) else getattr(stmt, "number", None)


def _waits(stmt: Stmt) -> _Channels:
    kinds = (Await, While, ExternalCall)
    return frozenset(
        _channel(s) for s in walk([stmt]) if isinstance(s, kinds) or (isinstance(s, NamedBarrier) and s.waits)
    )


def _signals(stmt: Stmt) -> _Channels:
    kinds = (Arrive, NamedBarrier, AsyncCopy, ExternalCall)
    return frozenset(_channel(s) for s in walk([stmt]) if isinstance(s, kinds) or own_effects(s).updates)


def _uses(block: Block, path: Path, waited: _Channels, signalled: _Channels) -> Iterator[_Use]:
    """Of the first iteration of each loop. A later iteration's signal may order it, but no later iteration's wait."""
    later = [*accumulate(map(_signals, reversed(block)), frozenset.union, initial=signalled)]
    for stmt, signals in zip(block, reversed(later[:-1]), strict=True):
        if isinstance(stmt, If | For | While | ThreadGroup):
            repeats = _signals(stmt) if isinstance(stmt, For | While) else frozenset()
            for child, inner in children(stmt, path):
                yield from _uses(child, inner, waited, signals | repeats)
        else:
            effect = own_effects(stmt)
            for access in accesses((stmt,), path):
                is_tile_write = isinstance(stmt, Copy | Fill | Reduce | Gemm) and access.buffer in effect.writes
                is_plain = access.buffer.scope in ("shared", "global") and access.update is None
                if is_plain and (isinstance(stmt, Parallel) or not effect.reads & effect.writes & {access.buffer}):
                    writes = access.value is not None or is_tile_write
                    yield _Use(access, writes, waited, signals | _signals(stmt))
        waited |= _waits(stmt)


class _Boxes(Sample):
    def iterations(self, loop: Loop, count: int) -> Any:
        return super().iterations(loop, count) if loop.var in self.facts.spread else np.arange(1)

    def of(self, access: Access) -> tuple[Any, Any]:
        """The first and the last indices of some of the boxes that it touches, as rows."""
        if access.is_masked:
            raise NotEvaluable
        starts = [self.value(index) for index in access.indices]
        _, active, _ = self.address(access)
        for step in reversed(access.path):
            active = active & self.holds(step)
        active, *starts = np.broadcast_arrays(np.atleast_1d(active), *starts)
        first = np.stack([start[active] for start in starts], -1)[:256]
        return first, first + np.array(access.extents or 1) - 1


def _meet(a: tuple[Any, Any], b: tuple[Any, Any]) -> bool:
    return bool(((a[0][:, None] <= b[1]) & (b[0] <= a[1][:, None])).all(-1).any())
