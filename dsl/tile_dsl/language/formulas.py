"""What only formulas use. A formula's trace gives these their meaning; elsewhere they are plain Python."""

from __future__ import annotations

import itertools
from typing import Any

from tile_dsl.frontend.builder import active
from tile_dsl.frontend.source import refuse


def _outside_tile_programs(name: str, remedy: str) -> None:
    if active() is not None:
        raise refuse(f"`{name}` belongs in a formula, which has no T.Kernel.", remedy)


def tile_range(*bounds: Any, block_size: int | None = None) -> Any:
    """`range`, whose iterations the compiler may tile and reorder. `block_size` fixes the tile."""
    _outside_tile_programs("tile_range", "Use T.Parallel or T.serial here.")
    return range(*bounds)


def tile_grid(*extents: Any, block_size: Any = None) -> Any:
    """A `tile_range` for each extent, nested. `block_size` is one size, or one for each."""
    _outside_tile_programs("tile_grid", "Use T.Parallel or T.grid here.")
    return list(itertools.product(*map(range, extents)))


def zeros(*shape: Any, dtype: Any = None) -> Any:
    """In a formula, `T.empty` that starts as zeros."""
    raise refuse("T.zeros belongs in a formula, which has no T.Kernel.", "Use T.empty, and clear it in a launch.")
