"""Runs a loop that copies by cp.async without bounds checks, until the first iteration that needs them.

The checks and addresses otherwise take as many instructions as the matmuls do.
"""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.nodes import CopyAhead, Mma
from tile_dsl.backends.cuda.schedule.gathers import Rows
from tile_dsl.ir.expr import (
    Binary,
    Expr,
    Load,
    Var,
    all_of,
    as_expr,
    binary,
    bounds_checks,
    conjuncts,
    negate,
    select,
    tile_buffer,
)
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.stmt import Allocate, Block, Break, For, Let, Patches, Stmt, Store
from tile_dsl.ir.visit import contains, loads, transform, variables, walk
from tile_dsl.transforms.elementwise import within_limits


def peel_interior(context: Context, body: Block) -> Block:
    def rule(loop: Stmt) -> Stmt | Block:
        if not isinstance(loop, For) or not contains(loop.body, Mma):
            return loop
        copies = [stmt for stmt in loop.body if isinstance(stmt, CopyAhead) and loop.var in variables(stmt.exists)]
        copies = [copy for copy in copies if not isinstance(copy.source, Patches | Rows)]  # whose corners say nothing
        if not copies or any(isinstance(stmt, For) and stmt.stages for stmt in walk(loop.body)):
            return loop
        name, dtype = loop.var.name, loop.var.dtype
        iteration, stop = tile_buffer(f"{name}_next", [], dtype, "local"), Var(f"{name}_edge", dtype)
        edge, checks = _first_edge(loop, context.simplify(all_of(map(_is_inside, copies))))
        leave = context.when(negate(all_of(checks)), [Break(location=loop.location)])
        unchecked = (replace(stmt, is_inside=True) if stmt in copies else stmt for stmt in loop.body)
        checked = (replace(stmt, is_rare=True) if stmt in copies else stmt for stmt in loop.body)
        return (
            Allocate(iteration),
            Store(iteration, (), loop.start),
            Let(stop, edge),
            replace(loop, stop=stop, body=(*leave, *unchecked, Store(iteration, (), loop.var + loop.step))),
            replace(loop, start=Load(iteration, ()), body=tuple(checked)),
        )

    return transform(body, rule)


def _is_inside(copy: CopyAhead) -> Expr:
    source = copy.source
    first, last = (source.element(tuple(as_expr((size - 1) * end) for size in source.shape)) for end in (0, 1))
    checks = (*bounds_checks(source.buffer, first), *bounds_checks(source.buffer, last))
    return all_of([copy.exists, *checks, within_limits(source, last)])


def _first_edge(loop: For, condition: Expr) -> tuple[Expr, list[Expr]]:
    """A stop before which `condition` holds, given the checks that each iteration must still make.

    What is worked out once holds no registers while the loop runs.
    """
    stop, fixed, left = loop.stop, [], []
    for check in dict.fromkeys(conjuncts(condition)):
        if loads(check):
            left.append(check)
        elif loop.var not in variables(check):
            fixed.append(check)
        elif (failure := _first_failure(loop, check)) is not None:
            stop = binary("min", stop, failure)
        else:
            left.append(check)
    return select(all_of(fixed), stop, loop.start), left


def _first_failure(loop: For, check: Expr) -> Expr | None:
    """For an upper bound on a rising loop's variable, the least value that breaks it."""
    if not (isinstance(check, Binary) and check.op in ("<", "<=") and check.left.dtype == loop.var.dtype):
        return None
    slack = Linear.slack(check)
    rate, rest = -slack.terms.get(loop.var, 0), slack.without(loop.var).expr(loop.var.dtype)
    return rest // rate + 1 if loop.step > 0 and rate > 0 and loop.var not in variables(rest) else None
