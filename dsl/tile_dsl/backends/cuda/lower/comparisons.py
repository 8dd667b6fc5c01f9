"""Rearranges the comparisons of an unrolled loop, so that each iteration compares one register with a constant."""

from __future__ import annotations

from functools import reduce

from tile_dsl.ir.dtypes import int32
from tile_dsl.ir.expr import Binary, Expr, Select, Var, binary, conjuncts, select
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.simplify import simplify
from tile_dsl.ir.stmt import Block
from tile_dsl.ir.visit import loads, rewrite_block, variables


def against_constants(body: Block, place: Var, ranges: Ranges) -> Block:
    """`place` is the unrolled loop's variable. Bounds on the same constant are merged into their least."""

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Select):
            return node
        checks = conjuncts(simplify(node.condition, ranges))
        gaps = [gap for check in checks if (gap := _gap(check, ranges))]
        if not gaps or len(gaps) < len(checks):
            return node
        # What must be at least zero is split into what all checks take away in this iteration, and what is left.
        common = {
            atom: factor
            for atom, factor in gaps[0].terms.items()
            if variables(atom) == {place} and all(gap.terms.get(atom) == factor for gap in gaps)
        }
        if not common:
            return node
        room = reduce(lambda a, b: binary("min", a, b), ((gap - Linear(common)).expr() for gap in gaps))
        return select(binary("<=", (Linear(common) * -1).expr(), room), node.if_true, node.if_false)

    return rewrite_block(body, rule)


def _gap(check: Expr, ranges: Ranges) -> Linear | None:
    if not (isinstance(check, Binary) and check.op in ("<", "<=") and check.left.dtype == int32) or loads(check):
        return None
    gap = Linear.slack(check)
    return gap if all(map(ranges.is_exact, (*check.operands, gap.expr()))) else None
