"""Copies of code, with variables of their own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tile_dsl.ir.expr import Expr, Var
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import Atomic, Block, For, Let, Parallel, Stmt
from tile_dsl.ir.visit import map_blocks, substitute_statement


def renamed(block: Block, ranges: Ranges, values: Mapping[Var, Expr] | None = None) -> Block:
    """`block` with a new variable for each that it binds, recorded in `ranges`, and with `values` put in."""
    mapping = dict(values or {})

    def fresh(var: Var) -> Var:
        mapping[var] = new = Var(var.name, var.dtype)
        return new

    def visit(stmt: Stmt) -> Stmt:
        stmt = substitute_statement(stmt, mapping)
        if isinstance(stmt, Let | For):
            stmt = replace(stmt, var=fresh(stmt.var))
        elif isinstance(stmt, Parallel):
            stmt = replace(stmt, vars=tuple(map(fresh, stmt.vars)))
        elif isinstance(stmt, Atomic) and stmt.previous:
            stmt = replace(stmt, previous=fresh(stmt.previous))
        return map_blocks(stmt, lambda child: tuple(map(visit, child)))

    result = tuple(map(visit, block))
    ranges.bind_all(result)
    return result
