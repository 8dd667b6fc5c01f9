"""Rewrites the control flow and the per-thread variables that Triton has no words for."""

from __future__ import annotations

import math
from dataclasses import replace

from tile_dsl.analysis.effects import effects
from tile_dsl.analysis.uniformity import Uniformity
from tile_dsl.backends.triton.lanes import Lanes, padded
from tile_dsl.ir.dtypes import boolean, int64, promote
from tile_dsl.ir.errors import Remark
from tile_dsl.ir.expr import (
    FALSE,
    TRUE,
    Buffer,
    Expr,
    Load,
    Var,
    all_of,
    as_expr,
    binary,
    cast,
    known_int,
    product,
    tile_buffer,
    unravelled,
)
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import (
    Allocate,
    Block,
    Break,
    Continue,
    For,
    If,
    Launch,
    Let,
    Parallel,
    Stmt,
    Store,
    While,
)
from tile_dsl.ir.visit import allocated, child_blocks, map_blocks, rewrite_statement, substitute_block, transform, walk

_LANES_PER_THREAD = 8  # in one piece of a loop that is cut up
_MOST_LANES_PER_THREAD = 64  # in a loop that no tile holds together


def bound_parallel_loops(launch: Launch, ranges: Ranges, remarks: list[Remark]) -> Launch:
    """Leaves only parallel loops of constant, moderate extents that use nothing of a particular thread."""
    uniformity = Uniformity(launch)

    def rule(stmt: Stmt) -> Stmt | Block:
        if not isinstance(stmt, Parallel):
            return stmt
        own = allocated(stmt.body)
        touched = effects(stmt.body).touched - own
        if uses_threads(stmt, uniformity):
            remarks.append(
                Remark("this loop uses a thread's own variables, so it runs a thread at a time", stmt.location)
            )
            return dealt_to_threads(stmt, launch.thread, launch.threads, ranges)
        extents = [known_int(extent) for extent in stmt.extents]
        is_long = math.prod(padded(extent or 1) for extent in extents) > _MOST_LANES_PER_THREAD * padded(launch.threads)
        if None in extents or (is_long and all(buffer.scope == "global" for buffer in touched)):
            return _in_pieces(stmt, _LANES_PER_THREAD * padded(launch.threads), ranges)
        return stmt

    return replace(launch, body=transform(launch.body, rule))


def uses_threads(loop: Parallel, uniformity: Uniformity) -> bool:
    own = allocated(loop.body)
    return bool(uniformity.from_threads(loop) or uniformity.varying & effects(loop.body).writes - own)


def dealt_to_threads(loop: Parallel, thread: Var, threads: int, ranges: Ranges) -> Stmt:
    count = product(cast(binary("max", extent, 0), int64) for extent in loop.extents)
    iterations = cast((count + (threads - 1)) // threads, int64)
    iteration = ranges.bind(Var("iteration", int64), 0, iterations - 1)
    position = iteration * threads + thread
    _, *indices = unravelled(position, loop.extents)
    lets = [Let(var, cast(index, var.dtype)) for var, index in zip(loop.vars, indices, strict=True)]
    body = If(binary("<", position, count), (*reversed(lets), *loop.body), location=loop.location)
    return For(iteration, cast(as_expr(0), int64), iterations, (body,), location=loop.location)


def _in_pieces(loop: Parallel, lanes: int, ranges: Ranges) -> Block:
    """Serial loops over pieces, around a parallel loop over one piece. The last axes get the lanes first."""
    pieces: list[tuple[Var, Expr]] = []
    axes: list[tuple[Var, Expr]] = []
    values: dict[Var, Expr] = {}
    inside = []
    for var, extent in zip(reversed(loop.vars), reversed(loop.extents), strict=True):
        size = min(lanes, padded(max(ranges.bounds(extent)[1], 1)))
        lanes //= size
        if (known := known_int(extent)) is not None and known <= size:
            axes.insert(0, (var, extent))
            continue
        count = cast((cast(extent, int64) + (size - 1)) // size, var.dtype)
        piece = ranges.bind(Var(f"{var.name}_piece", var.dtype), 0, count - 1)
        lane = ranges.bind(Var(var.name), 0, size - 1)
        pieces.append((piece, count))
        axes.insert(0, (lane, as_expr(size)))
        values[var] = piece * size + lane
        inside.append(binary("<", values[var], extent))
    guarded = If(all_of(inside), substitute_block(loop.body, values), location=loop.location)
    body: Stmt = replace(loop, vars=tuple(var for var, _ in axes), extents=tuple(n for _, n in axes), body=(guarded,))
    for piece, count in pieces:
        body = For(piece, cast(as_expr(0), piece.dtype), count, (body,), location=loop.location)
    return (body,)


def remove_jumps(launch: Launch) -> Launch:
    """`break` and `continue` become flags. A `For` that ends early, or whose bounds vary, becomes a `While`."""
    uniformity = Uniformity(launch)

    def rule(loop: Stmt) -> Stmt | Block:
        if not isinstance(loop, For | While):
            return loop
        # Inner loops have been through this rule, so the jumps that are left are this loop's.
        jumps = {type(stmt) for stmt in walk(loop.body) if isinstance(stmt, Break | Continue)}
        looping, going = (tile_buffer(name, (), boolean, "local", loop.location) for name in ("looping", "going"))
        before: Block = (Allocate(looping), Store(looping, (), TRUE)) if Break in jumps else ()
        unbroken = Load(looping, ()) if Break in jumps else TRUE
        body = (Allocate(going), Store(going, (), TRUE), *_flagged(loop.body, looping, going)) if jumps else loop.body
        if isinstance(loop, While):
            return (*before, replace(loop, condition=binary("and", unbroken, loop.condition), body=body))
        if Break not in jumps and not uniformity.differs(loop.start, loop.stop):
            return replace(loop, body=body)
        # A wide counter cannot wrap on its last step.
        dtype = loop.var.dtype if abs(loop.step) == 1 else promote(loop.var.dtype, int64)
        counter = tile_buffer(f"next_{loop.var.name}", (), dtype, "local", loop.location)
        now = Load(counter, ())
        more = binary("<", now, loop.stop) if loop.step > 0 else binary("<", loop.stop, now)
        body = (Let(loop.var, cast(now, loop.var.dtype)), Store(counter, (), now + loop.step), *body)
        start = Allocate(counter), Store(counter, (), cast(loop.start, dtype))
        return (*before, *start, While(binary("and", unbroken, more), body, location=loop.location))

    return replace(launch, body=transform(launch.body, rule))


def _flagged(block: Block, looping: Buffer, going: Buffer) -> Block:
    for position, stmt in enumerate(block):
        if isinstance(stmt, Break | Continue):
            flags = (going, looping) if isinstance(stmt, Break) else (going,)
            return (*block[:position], *(Store(flag, (), FALSE) for flag in flags))
        if any(isinstance(inner, Break | Continue) for child in child_blocks(stmt) for inner in walk(child)):
            rest = _flagged(block[position + 1 :], looping, going)
            branch = map_blocks(stmt, lambda child: _flagged(child, looping, going))
            return (*block[:position], branch, *([If(Load(going, ()), rest)] if rest else []))
    return block


def widen_locals(launch: Launch) -> Launch:
    """A local buffer that differs between lanes gets leading axes for them, and is then a tile like any other."""
    varying = Uniformity(launch).varying
    wider: dict[Buffer, tuple[Buffer, tuple[Var, ...]]] = {}

    def load(node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer in wider:
            tile, axes = wider[node.buffer]
            return Load(tile, (*axes, *node.indices), node.location)
        return node

    def visit(stmt: Stmt, lanes: Lanes) -> Stmt:
        stmt = rewrite_statement(stmt, load)
        if isinstance(stmt, Allocate) and stmt.buffer.scope == "local" and stmt.buffer in varying:
            sizes = (as_expr(extent) for extent in lanes.extents.values())
            wider[stmt.buffer] = replace(stmt.buffer, shape=(*sizes, *stmt.buffer.shape)), tuple(lanes.extents)
            return replace(stmt, buffer=wider[stmt.buffer][0])
        if isinstance(stmt, Store) and stmt.buffer in wider:
            tile, axes = wider[stmt.buffer]
            return replace(stmt, buffer=tile, indices=(*axes, *stmt.indices))
        inner = Lanes.of(stmt) if isinstance(stmt, Parallel) else lanes
        return map_blocks(stmt, lambda block: tuple(visit(child, inner) for child in block))

    return replace(launch, body=tuple(visit(stmt, Lanes.of(launch)) for stmt in launch.body))
