"""The part of a program that decides which stages are acquired, and when."""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.analysis.uniformity import inputs
from tile_dsl.backends.cuda.nodes import Acquire
from tile_dsl.ir.expr import Buffer, Var
from tile_dsl.ir.stmt import Allocate, Block, Break, Continue, For, If, Let, Stmt, Store, While
from tile_dsl.ir.visit import child_blocks, expressions, map_blocks


def acquires_of(body: Block) -> Block:
    """The acquires, with just the control flow and the scalars that they depend on."""
    needed: set[Var | Buffer] = set()

    def keep(block: Block, exits: bool) -> Block:
        """`exits` says that the loop around the block is kept, and so must be the ways out of it."""
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, For | While):
                wanted = bool(keep(stmt.body, False))
                stmt = replace(stmt, body=keep(stmt.body, True)) if wanted else stmt
            elif isinstance(stmt, If):
                stmt = map_blocks(stmt, lambda child: keep(child, exits))
                wanted = any(child_blocks(stmt))
            elif isinstance(stmt, Let):
                wanted = stmt.var in needed
            elif isinstance(stmt, Store | Allocate):
                wanted = stmt.buffer in needed
            else:
                wanted = isinstance(stmt, Acquire) or (exits and isinstance(stmt, Break | Continue))
            if wanted:
                result.append(stmt)
                needed.update(inputs(*expressions(stmt)))
        return tuple(result)

    while True:
        before, result = len(needed), keep(body, False)
        if len(needed) == before:
            return result
