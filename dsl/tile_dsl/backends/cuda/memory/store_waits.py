"""Lets the TMA stores of one epilogue be in flight together.

A staged store may write where it did in an earlier iteration, so that write must have ended. TMA's groups end in order,
and all those that were surely committed since then need not be waited for.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.memory.epilogue import atoms_of
from tile_dsl.backends.cuda.nodes import StagedStore, Sync
from tile_dsl.ir.stmt import Block, For, If, Stmt, While
from tile_dsl.ir.visit import contains, leaves_loop, map_blocks

_MOST_GROUPS = 16  # enough for any epilogue


def relax_store_waits(context: Context, body: Block) -> Block:
    def least_groups(stmt: Stmt) -> float:
        if isinstance(stmt, If):
            return min(sum(map(least_groups, arm)) for arm in (stmt.body, stmt.orelse))
        if isinstance(stmt, Sync) and stmt.drain:
            return math.inf
        return atoms_of(context, stmt) if isinstance(stmt, StagedStore) else 0

    def visit(block: Block, outside: float) -> Block:
        """`outside` counts those that the rest of the innermost loop commits."""
        groups, result = [least_groups(stmt) for stmt in block], []
        for position, stmt in enumerate(block):
            between = outside + sum(groups[:position]) + sum(groups[position + 1 :])
            if isinstance(stmt, StagedStore):
                stmt = replace(stmt, groups_between=int(min(between, _MOST_GROUPS)))
            elif isinstance(stmt, If):
                stmt = replace(stmt, body=visit(stmt.body, between), orelse=visit(stmt.orelse, between))
            elif isinstance(stmt, For | While) and not leaves_loop(stmt.body):
                stmt = map_blocks(stmt, lambda inner: visit(inner, 0))
            result.append(stmt)
        return tuple(result)

    return visit(body, 0) if contains(body, StagedStore) else body
