"""Finds the loops that Triton pipelines wrongly on tensor memory.

It may start a matmul of the next iteration before this one's have ended. That is right unless an accumulator which
passes between iterations also reaches a second matmul: two matmuls into one accumulator, or linear attention's state.
"""

from __future__ import annotations

from tile_dsl.analysis.effects import effects
from tile_dsl.ir.expr import Buffer
from tile_dsl.ir.stmt import Block, For, Gemm, Parallel
from tile_dsl.ir.visit import allocated, find_all, walk
from tile_dsl.transforms.scopes import is_private


def has_matmul_recurrence(loop: For) -> bool:
    matmuls, own = find_all(loop.body, Gemm), allocated(loop.body)
    repeated = set(walk(inner for inner in find_all(loop.body, For) if inner.unroll))
    for matmul in matmuls:
        reached = _reached_from(matmul.c.buffer, loop.body)
        others = (each for each in matmuls if each is not matmul or each in repeated)
        read = {matmul.a.buffer, matmul.b.buffer} | effects(others).reads
        if reached & read and not all(is_private(loop, tile) for tile in reached - own):
            return True
    return False


def _reached_from(accumulator: Buffer, body: Block) -> set[Buffer]:
    """The tiles that take its elements. A reduction's result, as in an online softmax, is never in tensor memory."""
    steps = [effects([stmt]) for stmt in find_all(body, Parallel)]
    reached = {accumulator}
    while more := {b for step in steps if step.reads & reached for b in step.changed if b.scope != "global"} - reached:
        reached |= more
    return reached
