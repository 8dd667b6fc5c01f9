"""Which threads run each statement, and whether the program orders them by hand."""

from __future__ import annotations

from collections.abc import Iterator

from tile_dsl.ir.explicit import Signal, ThreadGroup
from tile_dsl.ir.stmt import Block, Stmt
from tile_dsl.ir.visit import child_blocks, contains


def has_signals(body: Block) -> bool:
    return contains(body, Signal)


def by_thread_group(body: Block, members: range) -> Iterator[tuple[Stmt, range]]:
    """Every statement in source order, with the threads that run it."""
    for stmt in body:
        yield stmt, members
        for child in child_blocks(stmt):
            yield from by_thread_group(child, stmt.members if isinstance(stmt, ThreadGroup) else members)
