"""Finds the loops that may wait for another block, which a few host threads would otherwise never get to run."""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.backends.cpu.nodes import Pause
from tile_dsl.ir.stmt import Atomic, Block, Stmt, Store, While
from tile_dsl.ir.visit import transform, walk


def mark_waiting_loops(block: Block) -> Block:
    """Starts with a `Pause` each `While` whose end may depend on global memory that the launch changes."""
    changing = {buffer for buffer in effects(block).changed if buffer.scope == "global"}

    def observes(stmt: Stmt) -> bool:
        if isinstance(stmt, Atomic):
            return stmt.previous is not None and stmt.buffer in changing
        updates_in_place = isinstance(stmt, Store) and stmt.buffer in changing
        return not updates_in_place and not changing.isdisjoint(own_effects(stmt).reads)

    def mark(stmt: Stmt) -> Stmt:
        if isinstance(stmt, While) and any(map(observes, walk([stmt]))):
            return replace(stmt, body=(Pause(), *stmt.body))
        return stmt

    return transform(block, mark)
