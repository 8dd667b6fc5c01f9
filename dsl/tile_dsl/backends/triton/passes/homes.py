"""Where each tile lives: in a Triton block if its accesses are regular, else in scratch memory."""

from __future__ import annotations

from tile_dsl.backends.triton.lanes import Axes, Lanes, Spread, covered_axes, digits_of
from tile_dsl.ir.errors import Location
from tile_dsl.ir.expr import Buffer
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import (
    Atomic,
    If,
    Launch,
    Parallel,
    Stmt,
    Store,
    While,
)
from tile_dsl.ir.visit import child_blocks, loads_of

_LARGEST_TABLE = 256  # elements of a block that may be read at any indices


def tiles_in_memory(launch: Launch, ranges: Ranges) -> dict[Buffer, Location | None]:
    """The tiles that cannot be blocks, each with the first access that is to blame."""
    spread = Spread(launch)
    found: dict[Buffer, Location | None] = {}

    def visit(stmt: Stmt, lanes: Lanes, masked: Axes) -> None:
        for load in loads_of(stmt):
            is_tile = load.buffer.scope != "global" and load.buffer.size > _LARGEST_TABLE
            if is_tile and digits_of(load.buffer, load.indices, lanes, spread, ranges) is None:
                found.setdefault(load.buffer, load.location or stmt.location)
        if isinstance(stmt, Store | Atomic) and stmt.buffer.scope != "global":
            digits = digits_of(stmt.buffer, stmt.indices, lanes, spread, ranges)
            axes = None if digits is None or isinstance(stmt, Atomic) else covered_axes(digits, lanes)
            if axes is None or not (masked | spread(stmt.value)) <= axes:
                found.setdefault(stmt.buffer, stmt.location)
        if isinstance(stmt, Parallel):
            lanes = Lanes.of(stmt)
        elif isinstance(stmt, If):
            masked |= spread(stmt.condition)
        elif isinstance(stmt, While) and (masked or spread(stmt.condition)):
            masked = lanes.axes
        for child in child_blocks(stmt):
            for inner in child:
                visit(inner, lanes, masked)

    for stmt in launch.body:
        visit(stmt, Lanes.of(launch), frozenset())
    return found
