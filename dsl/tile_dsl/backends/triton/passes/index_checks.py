"""Asserts the indices into tiles that cannot be proven to be in range. Triton would wrap them around, or mask them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tile_dsl.analysis.sampling import accesses
from tile_dsl.ir.expr import Expr, all_of, binary, negate
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import Assert, Block, Copy, Fill, If, Stmt, While
from tile_dsl.ir.visit import map_blocks, regions_of
from tile_dsl.transforms.elementwise import as_parallel


def assert_indices(block: Block, ranges: Ranges) -> Block:
    result: list[Stmt] = []
    for stmt in block:
        if isinstance(stmt, Copy | Fill) and any(r.is_masked and r.buffer.scope != "global" for r in regions_of(stmt)):
            stmt = as_parallel(stmt)  # only what is before its ends need be inside
            ranges.bind_all([stmt])
        checks = list(_checks(map_blocks(stmt, lambda _: ()), ranges))
        if isinstance(stmt, While) and checks:
            stmt, checks = stmt.tested_inside(), []
        if isinstance(stmt, If):
            with ranges.assuming(stmt.condition):
                body = assert_indices(stmt.body, ranges)
            result += [*checks, replace(stmt, body=body, orelse=assert_indices(stmt.orelse, ranges))]
        else:
            result += [*checks, map_blocks(stmt, lambda child: assert_indices(child, ranges))]
    return tuple(result)


def _checks(stmt: Stmt, ranges: Ranges) -> Iterator[Stmt]:
    for access in accesses((stmt,), ()):
        if access.buffer.scope == "global":
            continue
        guard = all_of(step for step in access.path if isinstance(step, Expr))
        for axis, (index, size) in enumerate(zip(access.indices, access.buffer.static_shape, strict=True)):
            last = size - (access.extents[axis] if access.extents else 1)
            with ranges.assuming(guard):
                claims = [c for c in (binary("<=", 0, index), binary("<=", index, last)) if not ranges.proves(c)]
            if claims:
                message = f"out of bounds: `{access.buffer.name}` has {size} elements on axis {axis}"
                yield Assert(binary("or", negate(guard), all_of(claims)), message, location=access.location)
