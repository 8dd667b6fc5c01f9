"""Fetches the next iteration's tiles during a vectorised loop, a few cache lines at a time."""

from __future__ import annotations

import math
from dataclasses import replace

from tile_dsl.backends.cpu.nodes import Prefetch, VectorStore
from tile_dsl.ir.expr import Expr, Var, known_int
from tile_dsl.ir.stmt import Block, Copy, For, Launch, Let, Parallel, Region
from tile_dsl.ir.visit import contains, loads, substitute, transform, variables

_LINE_BYTES = 64
_LEAST_BYTES = 1024  # less is mostly what every block reads again, and so is cached
_MOST_LINES = 8  # in one iteration: more would wait for each other


def prefetch_tiles(launch: Launch) -> Launch:
    """A copy waits for memory with nothing else to do, and a loop that unpacks its tile leaves memory idle."""
    return replace(launch, body=transform(launch.body, lambda stmt: _loop(stmt) if isinstance(stmt, For) else stmt))


def _loop(loop: For) -> For:
    following: dict[Var, Expr] = {loop.var: loop.var + loop.step}
    boxes: list[Region] = []
    body = []
    for stmt in loop.body:
        if isinstance(stmt, Let) and variables(stmt.value) & following.keys():
            following[stmt.var] = substitute(stmt.value, following)
        elif isinstance(stmt, Copy) and (box := stmt.source).buffer.scope == "global":
            starts = tuple(substitute(start, following) for start in box.starts)
            is_large = math.prod(box.extents) * box.buffer.dtype.bytes >= _LEAST_BYTES
            if is_large and starts != box.starts and not loads(*starts):
                boxes.append(replace(box, starts=starts))
        elif isinstance(stmt, Parallel) and len(stmt.vars) == 1 and contains(stmt.body, VectorStore):
            stmt = replace(stmt, body=(*(each for box in boxes for each in _share(box, stmt)), *stmt.body))
            boxes = []
        body.append(stmt)
    return replace(loop, body=tuple(body))


def _share(box: Region, loop: Parallel) -> Block:
    """One iteration's lines of the box."""
    step = min(_LINE_BYTES // box.buffer.dtype.bytes, box.shape[-1])
    count = -(-math.prod(box.shape) // (step * (known_int(loop.extents[0]) or 1)))
    if count > _MOST_LINES:
        return ()
    sizes = [(math.prod(box.shape[axis + 1 :]), extent) for axis, extent in enumerate(box.shape)]
    places = ((loop.vars[0] * count + line) * step for line in range(count))
    return tuple(Prefetch(box.buffer, box.element(tuple(at // inner % size for inner, size in sizes))) for at in places)
