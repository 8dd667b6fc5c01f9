"""Finds the loops that Triton pipelines wrongly on tensor memory.

It may start a matmul of the next iteration before this one's have ended. That is right unless an accumulator which
passes between iterations also reaches a second matmul: two matmuls into one accumulator, or linear attention's state.
"""

from __future__ import annotations

from collections.abc import Iterator

from tile_dsl.analysis.effects import effects
from tile_dsl.backends.triton.passes.homes import is_private
from tile_dsl.ir.expr import Buffer
from tile_dsl.ir.stmt import Allocate, Block, For, Gemm, Parallel, Reduce, Stmt
from tile_dsl.ir.visit import child_blocks, walk


def has_matmul_recurrence(loop: For) -> bool:
    inside = list(walk(loop.body))
    matmuls = [stmt for stmt in inside if isinstance(stmt, Gemm)]
    own = {stmt.buffer for stmt in inside if isinstance(stmt, Allocate)}
    repeated = set(walk(stmt for stmt in inside if isinstance(stmt, For) and stmt.unroll))
    for matmul in matmuls:
        reached = _reached_from(matmul.c.buffer, loop.body)
        others = (each for each in matmuls if each is not matmul or each in repeated)
        read = {matmul.a.buffer, matmul.b.buffer} | effects(others).reads
        if reached & read and not all(is_private(loop, tile) for tile in reached - own):
            return True
    return False


def _reached_from(accumulator: Buffer, body: Block) -> set[Buffer]:
    """The tiles that take its elements. A reduction's result, as in an online softmax, is never in tensor memory."""
    steps = [effects([stmt]) for stmt in _elementwise(body)]
    reached = {accumulator}
    while more := {b for step in steps if step.reads & reached for b in step.changed if b.scope != "global"} - reached:
        reached |= more
    return reached


def _elementwise(block: Block) -> Iterator[Stmt]:
    for stmt in block:
        if isinstance(stmt, Parallel):
            yield stmt
        elif not isinstance(stmt, Gemm | Reduce):
            for child in child_blocks(stmt):
                yield from _elementwise(child)
