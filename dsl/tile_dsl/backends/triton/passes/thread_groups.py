"""Runs thread groups one after another, which is what they mean when no barrier of the user's orders them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tile_dsl.analysis.effects import own_effects
from tile_dsl.analysis.thread_groups import by_thread_group
from tile_dsl.analysis.uniformity import Uniformity
from tile_dsl.backends.triton.passes.control import dealt_to_threads, uses_threads
from tile_dsl.checks.divergence import check_threads
from tile_dsl.ir.explicit import ThreadGroup
from tile_dsl.ir.expr import Buffer, Load, binary, const, is_between, tile_buffer
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import Allocate, Assert, Atomic, Block, If, Launch, Let, Parallel, Print, Stmt, Store
from tile_dsl.ir.visit import contains, expressions, map_blocks, substitute_block


def dissolve_thread_groups(launch: Launch) -> Launch:
    """The whole block does a thread group's tile statements, and its members alone do what a thread does for itself."""
    if not contains(launch.body, ThreadGroup):
        return launch
    uniformity, users = Uniformity(launch), defaultdict[Buffer, set[range]](set)
    for stmt, members in by_thread_group(launch.body, range(launch.threads)):
        for buffer in own_effects(stmt).reads:
            users[buffer].add(members)

    def visit(block: Block, thread_group: ThreadGroup | None) -> Block:
        return tuple(new for stmt in block for new in dissolve(stmt, thread_group))

    def dissolve(stmt: Stmt, thread_group: ThreadGroup | None) -> Iterator[Stmt]:
        if isinstance(stmt, ThreadGroup):
            own = binary("min", binary("max", launch.thread - stmt.members.start, 0), len(stmt.members) - 1)
            yield from substitute_block(visit(stmt.body, stmt), {stmt.thread: own})
        elif thread_group is None or not is_personal(stmt, thread_group):
            yield stmt if isinstance(stmt, Parallel) else map_blocks(stmt, lambda child: visit(child, thread_group))
        elif isinstance(stmt, Parallel):
            yield by_members(
                dealt_to_threads(stmt, thread_group.thread, len(thread_group.members), Ranges()), thread_group
            )
        elif isinstance(stmt, Atomic) and stmt.previous:
            kept, previous = tile_buffer("previous", (), stmt.buffer.dtype, "local"), replace(stmt.previous)
            yield from (Allocate(kept), Store(kept, (), const(0, kept.dtype)))
            yield replace(
                by_members(stmt, thread_group), body=(replace(stmt, previous=previous), Store(kept, (), previous))
            )
            yield Let(stmt.previous, Load(kept, ()))
        else:
            yield by_members(stmt, thread_group)

    def is_personal(stmt: Stmt, thread_group: ThreadGroup) -> bool:
        if isinstance(stmt, Parallel):
            return uses_threads(stmt, uniformity)
        if isinstance(stmt, Store) and stmt.buffer.scope == "local":
            return stmt.buffer in uniformity.varying or bool(users[stmt.buffer] - {thread_group.members})
        differs = isinstance(stmt, Store | Print | Assert) and uniformity.differs(*expressions(stmt))
        return differs or isinstance(stmt, Atomic) or uniformity.diverges(stmt)

    def by_members(stmt: Stmt, thread_group: ThreadGroup) -> If:
        is_member = is_between(launch.thread, thread_group.members.start, thread_group.members.stop)
        return If(is_member, (stmt,), location=stmt.location)

    result = replace(launch, body=visit(launch.body, None))
    check_threads(result, Uniformity(result))  # a variable that two thread groups set may now steer a tile statement
    return result
