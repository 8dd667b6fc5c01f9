"""Refuses roles that touch the same element, where neither has a signal that could order it with the other."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, groupby, product
from typing import Any

import numpy as np

from tile_dsl.ir.errors import TileError
from tile_dsl.ir.evaluate import NotEvaluable
from tile_dsl.ir.explicit import Arrive, AsyncCopy, Await, ExternalCall, Meet, Team
from tile_dsl.ir.expr import Const
from tile_dsl.ir.stmt import Block, Copy, Fill, For, Gemm, If, Launch, Parallel, Reduce, Stmt, While
from tile_dsl.ir.visit import walk
from tile_dsl.passes.check_accesses import Access, Facts, Loop, Path, Sample, accesses, children, loops_of
from tile_dsl.passes.effects import own_effects
from tile_dsl.passes.teams import has_signals

_POINTS = 1 << 12


@dataclass(frozen=True)
class _Use:
    access: Access
    writes: bool
    may_have_waited: bool
    may_signal: bool

    def may_precede(self, other: _Use) -> bool:
        return self.may_signal and other.may_have_waited


def check_roles(launch: Launch, facts: Facts) -> None:
    def visit(block: Block, path: Path) -> None:
        for is_team, run in groupby(block, lambda stmt: isinstance(stmt, Team)):
            if is_team:
                _check_side_by_side([team for team in run if isinstance(team, Team)], path, facts)
            else:
                for child, inner in (pair for stmt in run if isinstance(stmt, If) for pair in children(stmt, path)):
                    visit(child, inner)

    if has_signals(launch.body):  # otherwise roles are ordered like statements
        visit(launch.body, loops_of(launch))


def _check_side_by_side(teams: list[Team], path: Path, facts: Facts) -> None:
    if any(set(a.members) & set(b.members) for a, b in combinations(teams, 2)):
        return  # the same threads may signal in a later role
    uses = [list(_uses(team.body, (*path, *loops_of(team)), False, False)) for team in teams]
    for first, second in (pair for a, b in combinations(uses, 2) for pair in product(a, b)):
        conflict = first.access.buffer is second.access.buffer and (first.writes or second.writes)
        is_same = isinstance(first.access.value, Const) and first.access.value == second.access.value
        if conflict and not (is_same or first.may_precede(second) or second.may_precede(first)):
            with suppress(NotEvaluable):
                if _meet(*(_Boxes(facts, _POINTS).of(use.access) for use in (first, second))):
                    line = f" at line {first.access.location.line}" if first.access.location else ""
                    raise TileError(
                        f"Another role uses `{first.access.buffer.name}`{line}, and no barrier orders this with that.",
                        second.access.location,
                        "Arrive at a barrier after the earlier of the two, and wait for it before the later.",
                    )


def _waits(stmt: Stmt) -> bool:
    return any(isinstance(s, Await | While | ExternalCall) or (isinstance(s, Meet) and s.waits) for s in walk([stmt]))


def _signals(stmt: Stmt) -> bool:
    tells = (Arrive, Meet, AsyncCopy, ExternalCall)
    return any(isinstance(inner, tells) or own_effects(inner).updates for inner in walk([stmt]))


def _uses(block: Block, path: Path, has_waited: bool, will_signal: bool) -> Iterator[_Use]:
    """Of the first turn of each loop. A later turn's signal may order it, but no later turn's wait."""
    last_signal = max((position for position, stmt in enumerate(block) if _signals(stmt)), default=-1)
    for position, stmt in enumerate(block):
        signals = will_signal or position < last_signal
        if isinstance(stmt, If | For | While | Team):
            repeats = isinstance(stmt, For | While) and _signals(stmt)
            for child, inner in children(stmt, path):
                yield from _uses(child, inner, has_waited, signals or repeats)
        else:
            effect = own_effects(stmt)
            for access in accesses((stmt,), path):
                is_tile_write = isinstance(stmt, Copy | Fill | Reduce | Gemm) and access.buffer in effect.writes
                is_plain = access.buffer.scope in ("shared", "global") and access.update is None
                if is_plain and (isinstance(stmt, Parallel) or not effect.reads & effect.writes & {access.buffer}):
                    writes = access.value is not None or is_tile_write
                    yield _Use(access, writes, has_waited, signals or _signals(stmt))
        has_waited = has_waited or _waits(stmt)


class _Boxes(Sample):
    def turns(self, loop: Loop, count: int) -> Any:
        return super().turns(loop, count) if loop.var in self.facts.spread else np.arange(1)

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
