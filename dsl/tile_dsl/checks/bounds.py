"""Refuses accesses to tiles and local buffers that are sure to go out of range. Global ones are masked instead."""

from __future__ import annotations

from typing import Any

import numpy as np

from tile_dsl.analysis.sampling import Access, Facts, Sample, accesses
from tile_dsl.ir.errors import ProgramError, TileError
from tile_dsl.ir.evaluate import NotEvaluable
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import Launch, Program

_POINTS = 1 << 16


def check_bounds(program: Program, launch: Launch, facts: Facts) -> None:
    ranges = Ranges.of(program, launch)
    for access in accesses((launch,), ()):
        if access.buffer.scope == "global":
            continue
        for axis, size in enumerate(access.buffer.static_shape):
            extent = access.extents[axis] if access.extents else 1
            low, high = ranges.bounds(access.indices[axis])
            if low < 0 or high + extent > size:
                always = low if low + extent > size else high if high < 0 else None
                start = _stray_start(access, axis, size - extent, always, Sample(facts, _POINTS))
                if start is not None:
                    raise _error(access, axis, start, extent)


def _stray_start(access: Access, axis: int, last: int, always: int | None, sample: Sample) -> int | None:
    """An index outside 0 to `last` that the access reaches. If every index is outside, it need only be reachable."""
    try:
        starts = sample.value(access.indices[axis])
    except NotEvaluable:
        starts = always
    if starts is None:
        return None
    strays: Any = np.asarray((starts < 0) | (starts > last))
    for step in reversed(access.path):  # inner steps first, as they may give outer loops an axis
        try:
            strays = strays & sample.holds(step)
        except NotEvaluable:
            if always is None:
                return None
    return int(np.broadcast_to(starts, strays.shape)[strays][0]) if strays.any() else None


def _error(access: Access, axis: int, start: int, extent: int) -> TileError:
    buffer = access.buffer
    what = f"index {start}" if extent == 1 else f"the slice {start}:{start + extent}"
    return ProgramError(
        f"`{buffer.name}` has {buffer.static_shape[axis]} elements on axis {axis}, but this reaches {what}.",
        access.location,
        "Only global tensors are padded: enlarge the buffer, or guard the access with an `if`.",
    )
