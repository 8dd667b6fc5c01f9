"""Finds the launches whose blocks may wait for each other, and so may need to run all at once."""

from __future__ import annotations

from tile_dsl.analysis.effects import effects
from tile_dsl.ir.expr import Buffer
from tile_dsl.ir.stmt import Atomic, Launch, While
from tile_dsl.ir.visit import walk


def blocks_may_wait(launch: Launch) -> bool:
    changing = {buffer for buffer in effects(launch.body).changed if buffer.scope == "global"}
    return any(isinstance(stmt, While) and _only_polls(stmt, changing) for stmt in walk(launch.body))


def _only_polls(loop: While, changing: set[Buffer]) -> bool:
    """A loop that takes work from a queue also watches a counter, but it has something to show for each iteration."""
    seen = effects([loop])
    polled = {stmt.buffer for stmt in walk([loop]) if isinstance(stmt, Atomic) and stmt.previous is not None}
    works = any(buffer.scope == "global" for buffer in seen.writes | (seen.updates - polled))
    return not works and not changing.isdisjoint(seen.reads | polled)
