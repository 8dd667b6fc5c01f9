"""Which buffers a statement reads and writes."""

from __future__ import annotations

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from tile_dsl.ir.expr import Buffer
from tile_dsl.ir.stmt import Effects, Program, Stmt
from tile_dsl.ir.visit import loads_of, walk

_own: WeakKeyDictionary[Stmt, Effects] = WeakKeyDictionary()  # nearly every pass asks


def own_effects(stmt: Stmt) -> Effects:
    """The effects of `stmt` apart from the statements nested in it."""
    if (known := _own.get(stmt)) is None:
        declared = stmt.effects()
        loaded = (load.buffer for load in loads_of(stmt))
        known = _own[stmt] = Effects(declared.reads.union(loaded), declared.writes, declared.updates)
    return known


def effects(block: Iterable[Stmt]) -> Effects:
    parts = [own_effects(stmt) for stmt in walk(block)]
    return Effects(
        frozenset(buffer for part in parts for buffer in part.reads),
        frozenset(buffer for part in parts for buffer in part.writes),
        frozenset(buffer for part in parts for buffer in part.updates),
    )


def written_operands(program: Program) -> set[Buffer]:
    """Those that are changed under their own names, or through views."""
    return {program.owner(buffer) for buffer in effects(program.launches).changed}
