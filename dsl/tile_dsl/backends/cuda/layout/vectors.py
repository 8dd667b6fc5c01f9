"""Finds the widest access that serves a run of a thread's iterations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tile_dsl.analysis.effects import effects
from tile_dsl.backends.cuda.context import VECTOR_BYTES, Context, Decisions
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.ir.dtypes import int32, int64
from tile_dsl.ir.expr import (
    Binary,
    Buffer,
    Expr,
    Var,
    all_of,
    as_expr,
    binary,
    cast,
    conjuncts,
    known_int,
    select,
)
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.stmt import Atomic, Block, Parallel, Stmt, Store, iteration_count
from tile_dsl.ir.visit import find_all, loads_of, substitute, variables, walk


def is_vector_addition(context: Context, stmt: Stmt) -> bool:
    """Whether it is an atomic that could be part of one instruction for a run of elements."""
    if not isinstance(stmt, Atomic) or stmt.op != "add" or stmt.previous or stmt.is_ordered:
        return False
    is_float = stmt.buffer.dtype in ("float16", "bfloat16", "float32") and stmt.value.dtype == stmt.buffer.dtype
    return context.architecture.has_vector_atomics and stmt.buffer.scope == "global" and is_float


def adjacent_additions(context: Context, block: Block, at: int) -> int:
    """How many statements from `at` on are such atomics on successive elements, and read nothing of their tensor."""
    first, count = block[at], 0
    if not isinstance(first, Atomic) or not first.indices:
        return 0
    for stmt in block[at:]:
        if not (isinstance(stmt, Atomic) and stmt.buffer is first.buffer and is_vector_addition(context, stmt)):
            break
        last, start = stmt.indices[-1], first.indices[-1]
        if stmt.indices[:-1] != first.indices[:-1] or last.dtype != start.dtype:
            break
        gap = Linear.of(last) - Linear.of(start)
        if gap.terms or gap.constant != count or any(load.buffer is first.buffer for load in loads_of(stmt)):
            break
        count += 1
    return count


def can_realign_loads(context: Context, tensor: Buffer) -> bool:
    return context.has_dense_rows(tensor) and tensor not in context.changed and tensor.dtype.bytes <= 4


def preferred_vector(context: Context, loop: Parallel) -> tuple[int, int]:
    """The axis along which the loop's memory is contiguous, and how many elements a thread should take at a time."""
    writes = [stmt for stmt in walk(loop.body) if isinstance(stmt, Store | Atomic)]
    accesses = [(s.buffer, s.indices) for s in writes if isinstance(s, Store) or is_vector_addition(context, s)]
    stored = [stmt.buffer for stmt in writes]
    accesses += [(load.buffer, load.indices) for stmt in walk(loop.body) for load in loads_of(stmt)]
    touched = effects(loop.body).touched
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
        has_vectors = any(adjacent_additions(context, loop.body, at) > 1 for at in range(len(loop.body)))
        axis, width = len(loop.vars) - 1, 1 if has_vectors else 4
    else:
        axis, first = candidates[0]
        sizes = [buffer.dtype.bytes for own, buffer in candidates if own == axis and buffer.scope == first.scope]
        width = VECTOR_BYTES // min(sizes)
        # Narrow elements are realigned, unless a thread's run would then have to be stored one by one.
        realigns = width > 4 and can_realign_loads(context, first) and all(b.scope != "fragment" for b in touched)
        realigns = realigns and all(b.scope != "global" or context.has_aligned_rows(b, width) for b in stored)
        while (
            first.scope == "global"
            and not realigns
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
        checks += conjuncts(context.simplify(all_of(context.bounds_checks(buffer, (*outer, last)))))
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


@dataclass(frozen=True)
class LooseRun:
    """An access to 16 bytes at any address. The elements from `first` up to `end` are wanted."""

    indices: tuple[Expr, ...]
    first: Expr
    end: Expr


def find_loose_run(
    context: Context, tensor: Buffer, indices: tuple[Expr, ...], guard: Expr, bind: Callable[[Expr, Expr], Expr]
) -> LooseRun | None:
    width = VECTOR_BYTES // tensor.dtype.bytes
    lane = context.variable("lane", width)
    *outer, last = (context.simplify(bind(index, lane)) for index in indices)
    start = context.simplify(last - lane)
    if lane in variables(*outer, start) or not context.ranges.is_exact(last):
        return None
    wanted = all_of([bind(guard, lane), *context.bounds_checks(tensor, (*outer, last))])
    first, end, others = as_expr(0), as_expr(width), []
    for check in conjuncts(context.simplify(wanted)):
        if lane not in variables(check):
            others.append(check)
            continue
        if _ends(context, check, lane, width) is None or not all(map(context.ranges.is_exact, check.operands)):
            return None
        assert isinstance(check, Binary)
        gap = Linear.slack(check)
        is_rising = gap.terms[lane] > 0
        edge = gap.without(lane) * -1 if is_rising else gap.without(lane) + 1
        narrow = edge.expr(check.left.dtype)
        wide = Linear({cast(atom, int64): factor for atom, factor in edge.terms.items()}, edge.constant).expr(int64)
        place = cast(binary("min", binary("max", narrow if context.ranges.is_exact(narrow) else wide, 0), width), int32)
        first, end = (binary("max", first, place), end) if is_rising else (first, binary("min", end, place))
    return LooseRun((*outer, start), context.simplify(first), context.simplify(select(all_of(others), end, as_expr(0))))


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


def remark_on_additions(context: Context, body: Block) -> tuple[Block, Decisions]:
    decided = Decisions()
    for loop in find_all(body, Parallel):
        for atomic in (stmt for stmt in find_all(loop.body, Atomic) if is_vector_addition(context, stmt)):
            walks_rows = atomic.indices and any(Linear.of(atomic.indices[-1]).terms.get(var) == 1 for var in loop.vars)
            if walks_rows and not context.has_aligned_rows(atomic.buffer, 2):
                decided.remark(
                    f"{atomic.buffer.name} is added to one element at a time: its rows are not aligned.",
                    atomic.location,
                )
    return body, decided
