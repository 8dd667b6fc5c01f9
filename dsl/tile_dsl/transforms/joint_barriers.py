"""Lets the block meet where each of its thread groups has a `T.sync_threads()`, as `__syncthreads()` does in CUDA.

Elsewhere that is a group's own barrier. Joining them only adds order, and cannot hang if no group has waited before.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby, takewhile

from tile_dsl.analysis.thread_groups import has_signals
from tile_dsl.ir.explicit import NAMED_BARRIERS, Await, ExternalCall, NamedBarrier, ThreadGroup
from tile_dsl.ir.stmt import Barrier, Block, Launch, Stmt, While
from tile_dsl.ir.visit import contains, find_all, leaves_loop, map_blocks


def join_barriers(launch: Launch, after_waits: bool) -> Launch:
    free = set(range(NAMED_BARRIERS)) - {stmt.number for stmt in find_all(launch.body, NamedBarrier)}
    if not has_signals(launch.body) or not free:  # without signals, thread groups are ordered like statements
        return launch

    def joined(groups: list[ThreadGroup]) -> list[ThreadGroup]:
        if len(groups) < 2 or sorted(each for group in groups for each in group.members) != [*range(launch.threads)]:
            return groups
        found = [_barriers(group.body, after_waits) for group in groups]
        if len(set(map(len, found))) > 1 or leaves_loop(tuple(groups)):
            return groups
        meeting = NamedBarrier(min(free), launch.threads, True)
        return [
            replace(g, body=tuple(replace(meeting, location=s.location) if s in own else s for s in g.body))
            for g, own in zip(groups, found, strict=True)
        ]

    def visit(block: Block) -> Block:
        result: list[Stmt] = []
        for is_group, run in groupby(block, lambda stmt: isinstance(stmt, ThreadGroup)):
            if is_group:
                result += joined([stmt for stmt in run if isinstance(stmt, ThreadGroup)])
            else:
                result += (map_blocks(stmt, visit) for stmt in run)
        return tuple(result)

    return replace(launch, body=visit(launch.body))


def _barriers(body: Block, after_waits: bool) -> list[Stmt]:
    early = takewhile(lambda stmt: after_waits or not contains([stmt], Await, NamedBarrier, While, ExternalCall), body)
    return [stmt for stmt in early if isinstance(stmt, Barrier)]
