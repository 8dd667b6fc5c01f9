"""Statements outside parallel loops, which every thread runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tile_dsl.backends.cuda.context import Context
from tile_dsl.ir.expr import Var, binary
from tile_dsl.ir.stmt import Atomic, Block, If, Let, Parallel, Print, Stmt, Store
from tile_dsl.ir.visit import expressions, loads, map_blocks


def settle_scalar_code(context: Context, body: Block) -> Block:
    """What is the same in all threads is written by one; a statement's reads come before any thread's write."""
    uniformity = context.uniformity(body)

    def visit(block: Block) -> Block:
        return tuple(new for stmt in block for new in settle(stmt))

    def settle(stmt: Stmt) -> Iterator[Stmt]:
        to_memory = isinstance(stmt, Store) and stmt.buffer.scope in ("global", "shared")
        if isinstance(stmt, Parallel) or uniformity.diverges(stmt):
            yield stmt
        elif (to_memory or isinstance(stmt, Print)) and not uniformity.differs(*expressions(stmt)):
            yield If(binary("==", context.thread, 0), (stmt,), location=stmt.location)
        elif isinstance(stmt, Store | Atomic) and stmt.buffer.scope in ("global", "shared"):
            operands = [*stmt.indices, stmt.value]
            for position, operand in enumerate(operands):
                own = [load for load in loads(operand) if load.buffer is stmt.buffer]
                if any(isinstance(stmt, Atomic) or load.indices != stmt.indices for load in own):
                    operands[position] = var = Var("before", operand.dtype)
                    yield Let(var, operand, location=stmt.location)  # barrier placement parts it from the write
            yield replace(stmt, indices=tuple(operands[:-1]), value=operands[-1])
        else:
            with context.inside(stmt):
                stmt = map_blocks(stmt, visit)
            yield stmt

    return visit(body)
