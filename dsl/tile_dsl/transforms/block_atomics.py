"""Decides how often an atomic add happens whose operands are the same in all threads.

A literal, or an add that returns the old value, counts threads. A value that the block has worked out is added once.
Where the program does not show which is meant, it is refused.
"""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.analysis.uniformity import Uniformity, inputs
from tile_dsl.ir.errors import ProgramError
from tile_dsl.ir.explicit import ThreadGroup
from tile_dsl.ir.expr import Buffer, Var
from tile_dsl.ir.stmt import Atomic, Block, Launch, Let, Parallel, Stmt, Store
from tile_dsl.ir.visit import contains, expressions, map_blocks, walk
from tile_dsl.transforms.elementwise import once


def settle_atomics(launch: Launch, uniformity: Uniformity) -> Launch:
    def visit(block: Block) -> Block:
        return tuple(map(settle, block))

    def settle(stmt: Stmt) -> Stmt:
        is_alone = isinstance(stmt, ThreadGroup) and len(stmt.members) == 1
        if is_alone or isinstance(stmt, Parallel) or uniformity.diverges(stmt):
            return stmt
        if isinstance(stmt, Atomic) and stmt.op in ("add", "bit_xor") and stmt.previous is None:
            return stmt if uniformity.differs(*expressions(stmt)) else _settled(stmt, launch)
        return map_blocks(stmt, visit)

    if launch.style == "threads" or launch.threads == 1 or not contains(launch.body, Atomic):
        return launch
    return replace(launch, body=visit(launch.body))


def _settled(add: Atomic, launch: Launch) -> Stmt:
    sources = set(inputs(add.value))
    for stmt in reversed(list(walk(launch.body))):
        target = stmt.var if isinstance(stmt, Let) else stmt.buffer if isinstance(stmt, Store) else None
        if target in sources and (isinstance(target, Var) or target.scope == "local"):
            sources.update(inputs(*expressions(stmt)))
    if not sources:
        return add
    scopes = {source.scope for source in sources if isinstance(source, Buffer)} - {"local"}
    if "fragment" in scopes or (scopes and launch.style == "tiles"):
        return once(add)
    raise ProgramError(
        "All threads have the same value here, so it is unclear whether each of them should add it, or the block once.",
        add.location,
        "To add it once, put it under `if T.get_thread_binding() == 0:`. Otherwise multiply it by the threads too.",
    )
