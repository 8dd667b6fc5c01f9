"""Finds the widest access that serves a run of a thread's iterations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tile_dsl.backends.cuda.context import VECTOR_BYTES, Context
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.ir.expr import (
    Binary,
    Buffer,
    Expr,
    Var,
    all_of,
    as_expr,
    binary,
    bounds_checks,
    conjuncts,
    known_int,
)
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.stmt import Parallel, Store, iteration_count
from tile_dsl.ir.visit import expressions, loads, substitute, variables, walk


def preferred_vector(context: Context, loop: Parallel) -> tuple[int, int]:
    """The axis along which the loop's memory is contiguous, and how many elements a thread should take at a time."""
    accesses = [(stmt.buffer, stmt.indices) for stmt in walk(loop.body) if isinstance(stmt, Store)]
    accesses += [(load.buffer, load.indices) for stmt in walk(loop.body) for load in loads(*expressions(stmt))]
    # What the loop only broadcasts along some axis is little memory, and has no say beside what it walks in full.
    in_memory = [(buffer, indices) for buffer, indices in accesses if buffer.scope in ("global", "shared")]
    accesses = [access for access in in_memory if variables(*access[1]) >= set(loop.vars)] or in_memory
    candidates = [
        (axis, buffer)
        for scope in ("global", "shared")
        for buffer, indices in accesses
        for axis, var in enumerate(loop.vars)
        if buffer.scope == scope and indices and Linear.of(indices[-1]).terms.get(var) == 1
    ]
    if not candidates:
        axis, width = len(loop.vars) - 1, 4
    else:
        axis, first = candidates[0]
        sizes = [buffer.dtype.bytes for own, buffer in candidates if own == axis and buffer.scope == first.scope]
        width = VECTOR_BYTES // min(sizes)
        while (
            first.scope == "global"
            and width > 1
            and not context.has_aligned_rows(first, min(width, VECTOR_BYTES // first.dtype.bytes))
        ):
            width //= 2
    count, extent = iteration_count(loop), known_int(loop.extents[axis]) if loop.vars else 1
    while width > 1 and ((extent or 0) % width or (count is not None and count < width * context.threads)):
        width //= 2
    return axis, width


@dataclass(frozen=True)
class Run:
    """An access to `width` adjacent elements, from `indices` on.

    All of them are wanted where `whole` holds. Elsewhere none is, unless the run is `ragged`.
    """

    width: int
    indices: tuple[Expr, ...]
    whole: Expr
    ragged: bool


def find_run(
    context: Context,
    buffer: Buffer,
    indices: tuple[Expr, ...],
    guard: Expr,
    width: int,
    bind: Callable[[Expr, Expr], Expr],
) -> Run | None:
    """`bind(expr, lane)` gives `expr` in the iteration that is `lane` places into the run."""
    if not indices or not _rows_allow(context, buffer, width):
        return None
    lane = context.variable("lane", width)
    *outer, last = (context.simplify(bind(index, lane)) for index in indices)
    start = context.simplify(last - lane)
    if lane in variables(*outer, start) or not context.ranges.is_multiple(start, width):
        return None
    checks = conjuncts(context.simplify(bind(guard, lane)))
    if buffer.scope == "global":
        checks += conjuncts(context.simplify(all_of(bounds_checks(buffer, (*outer, last)))))
    whole, ragged = [], False
    for check in checks:
        if lane not in variables(check):
            whole.append(check)
            continue
        ends = _ends(context, check, lane, width)
        if ends is None:
            return None
        whole.append(ends[0])
        ragged |= not ends[1]
    return Run(width, (*outer, start), all_of(dict.fromkeys(whole)), ragged)


def _rows_allow(context: Context, buffer: Buffer, width: int) -> bool:
    if buffer.scope == "global":
        return context.has_aligned_rows(buffer, width)
    layout = SharedLayout.of(buffer)
    return layout.rows == 1 or layout.shape[-1] % width == 0


def _ends(context: Context, check: Expr, lane: Var, width: int) -> tuple[Expr, bool] | None:
    """For a comparison that is linear in `lane`: its form at the lane where it fails first, and whether all agree."""
    if not (isinstance(check, Binary) and check.op in ("<", "<=") and check.left.dtype.kind == "int"):
        return None
    gap = Linear.slack(check)
    slope, rest = gap.terms.get(lane, 0), gap.without(lane)
    if abs(slope) != 1 or lane in variables(*rest.terms):
        return None
    agree = context.ranges.is_multiple((rest + (slope < 0)).expr(check.left.dtype), width)
    worst = as_expr(0 if slope > 0 or agree else width - 1)
    return context.simplify(binary(check.op, *(substitute(side, {lane: worst}) for side in check.operands))), agree
