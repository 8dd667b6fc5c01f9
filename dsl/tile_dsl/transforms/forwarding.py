"""Lets a thread use the value that it has just stored to shared memory, with no barrier between the two."""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.ir.expr import Load, Var
from tile_dsl.ir.stmt import Block, If, Let, Parallel, Stmt, Store
from tile_dsl.ir.visit import loads, loads_of, map_blocks, rewrite_statement


def forward_stores(block: Block) -> Block:
    """Other threads that store to the same element must store the same value, or the program has a race."""
    result: list[Stmt] = []
    for stmt in block:
        last = result[-1] if result else None
        if isinstance(last, Store) and last.buffer.scope == "shared" and isinstance(stmt, Let | If):
            element, value = Load(last.buffer, last.indices), Var(last.buffer.name, last.buffer.dtype)
            is_fixed = all(load.buffer is not last.buffer for load in loads(*last.indices))
            if is_fixed and element in loads_of(stmt):
                result[-1:] = Let(value, last.value, location=last.location), replace(last, value=value)
                stmt = _with_value(stmt, element, value)
        result.append(stmt if isinstance(stmt, Parallel) else map_blocks(stmt, forward_stores))
    return tuple(result)


def _with_value(stmt: Stmt, element: Load, value: Var) -> Stmt:
    return rewrite_statement(stmt, lambda node: value if node == element else node)
