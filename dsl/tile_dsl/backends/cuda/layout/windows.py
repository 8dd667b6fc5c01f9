"""Loops over a window of a fragment, as loops over all of it with a test.

`f[i + 16 * s, j]` or `f[k, j]` lies in other registers for each `s` or `k`. Over the whole fragment each thread looks
at its own elements, and so nothing goes through shared memory.
"""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.analysis.effects import effects
from tile_dsl.backends.cuda.context import Context
from tile_dsl.ir.dtypes import int32
from tile_dsl.ir.expr import Expr, Load, Var, all_of, binary, is_between
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.stmt import Atomic, If, Parallel, Stmt, Store
from tile_dsl.ir.visit import (
    allocated,
    inner_variables,
    loads,
    loads_of,
    rewrite_statement,
    substitute_block,
    transform,
    used_variables,
    variables,
    walk,
)


def over_whole_fragment(context: Context, loop: Parallel) -> Parallel:
    """Unchanged, unless the loop uses all of its fragments under one subscript, and no thread's own state."""
    accesses = [
        access
        for stmt in walk(loop.body)
        for access in (*loads_of(stmt), *([stmt] if isinstance(stmt, Store | Atomic) else []))
        if access.buffer.scope == "fragment"
    ]
    places = {(access.indices, access.buffer.shape) for access in accesses}
    own_state = any(buffer.scope == "local" for buffer in effects(loop.body).touched - allocated(loop.body))
    if (
        len(places) != 1
        or own_state
        or context.as_written.from_threads(loop)
        or context.thread in used_variables([loop])
    ):
        return loop
    indices, shape = places.pop()
    extents, inner = dict(zip(loop.vars, loop.extents, strict=True)), inner_variables([loop])
    fresh = tuple(context.ranges.bind(Var("at"), 0, size - 1) for size in shape)
    values: dict[Var, Expr] = {}
    tests = []
    for index, at, size in zip(indices, fresh, shape, strict=True):
        var = next(iter(variables(index) & extents.keys() - values.keys()), None)
        start = (Linear.of(index) - (0 if var is None else Linear.of(var))).expr()
        if index.dtype != int32 or loads(start) or variables(start) & inner or (var and var.dtype != int32):
            return loop
        if var is None:
            tests.append(binary("==", at, start))
        else:
            values[var] = at - start
            tests += [] if index is var and extents[var] == size else [is_between(at - start, 0, extents[var])]
    if len(values) < len(extents) or not tests:
        return loop

    def whole(stmt: Stmt) -> Stmt:
        stmt = rewrite_statement(
            stmt, lambda node: replace(node, indices=fresh) if isinstance(node, Load) and node in accesses else node
        )
        is_fragment = isinstance(stmt, Store | Atomic) and stmt.buffer.scope == "fragment"
        return replace(stmt, indices=fresh) if isinstance(stmt, Store | Atomic) and is_fragment else stmt

    body = If(all_of(tests), substitute_block(transform(loop.body, whole), values), location=loop.location)
    return replace(loop, vars=fresh, extents=shape, body=(body,))
