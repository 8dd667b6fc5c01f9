"""Gives each thread group of a hand-ordered program its own copy of the loops that it shares with the others.

Each can then have registers to its own needs, and keep its matmuls in flight across iterations.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tile_dsl.backends.cuda.context import Context
from tile_dsl.ir.explicit import ThreadGroup
from tile_dsl.ir.expr import Var
from tile_dsl.ir.stmt import Block, For, If, Let, Stmt
from tile_dsl.ir.visit import child_blocks, expressions, leaves_loop, loads_of, map_blocks, variables, walk
from tile_dsl.transforms.rename import renamed


def separate_thread_groups(context: Context, body: Block) -> Block:
    """It takes the end of the program, from where the whole block has nothing more to do together."""
    start = len(body)
    while start and _is_only_control(body[start - 1], context.thread):
        start -= 1
    while start < len(body) and isinstance(body[start], Let):
        start += 1
    outermost = walk(body[start:], but_inside=(ThreadGroup,))
    groups = {stmt.members: stmt for stmt in outermost if isinstance(stmt, ThreadGroup)}
    members = [thread for each in groups for thread in each]
    is_shared = any(not isinstance(stmt, ThreadGroup) for stmt in body[start:])
    if not (context.is_ordered_by_hand and is_shared and len(groups) > 1 and len(members) == len(set(members))):
        return body

    def share(block: Block, own: range) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, ThreadGroup):
                yield from stmt.body if stmt.members == own else ()
            elif isinstance(stmt := map_blocks(stmt, lambda child: tuple(share(child, own))), Let) or any(
                child_blocks(stmt)
            ):
                yield stmt

    copies = (
        replace(group, body=renamed(tuple(share(body[start:], own)), context.ranges)) for own, group in groups.items()
    )
    return *body[:start], *copies


def _is_only_control(stmt: Stmt, thread: Var) -> bool:
    if isinstance(stmt, ThreadGroup):
        return not leaves_loop(stmt.body)
    inner = (each for child in child_blocks(stmt) for each in child)
    is_plain = not loads_of(stmt) and thread not in variables(*expressions(stmt))
    return isinstance(stmt, Let | If | For) and is_plain and all(_is_only_control(each, thread) for each in inner)
