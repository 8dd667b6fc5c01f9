"""A matmul's axis that is made of a window's several indices, such as an image's rows and columns, is tiled in boxes.

TMA loads a box whole, with the zeros round the image, where a run of merged indices would be gathered row by row.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cache, lru_cache, partial

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.nodes import ONE, ZERO, Index, Node, is_static, loads_in

_MOST_AXES = 5  # of a tensor map
# Within this many times the fewest tiles, the box with the longest rows wins.
_NEARLY = 1.03
_NEARLY_IF_STORED = 1.35  # where results lie along those rows


def is_box(indices: Sequence[Index], roots: Sequence[Node]) -> bool:
    """Whether every load that uses some of them has each in its own subscript, in order, and one slides."""
    if len(indices) < 2 or any(i.start is not ZERO or i.block_size or not is_static(i.stop) for i in indices):
        return False
    loads, slides = [each for each in loads_in(roots) if not each.uses.isdisjoint(indices)], False
    for each in loads:
        along = [subscript for subscript in each.subscripts if not subscript.uses.isdisjoint(indices)]
        if len(along) != len(indices) or each.subscripts[-1] in along or len(each.subscripts) > _MOST_AXES:
            return False
        for subscript, index in zip(along, indices, strict=True):
            step, rest = integers.coefficient(subscript, index) or (ZERO, ZERO)
            if step is not ONE or rest.reads_memory or not rest.uses.isdisjoint(indices):
                return False
            slides |= bool(rest.uses)
    return slides


@cache
def sides_for(size: int, is_stored_along: bool) -> partial[tuple[int, ...]]:
    """One object for each size, which is a power of two, so that a question is asked once."""
    return partial(_sides, size, _NEARLY_IF_STORED if is_stored_along else _NEARLY)


@lru_cache(maxsize=1024)
def _sides(size: int, nearly: float, *extents: int) -> tuple[int, ...]:
    powers = [1 << power for power in range(size.bit_length())]
    boxes = [box for box in itertools.product(powers, repeat=len(extents)) if math.prod(box) == size]
    tiles = {box: math.prod(-(-max(n, 0) // side) for n, side in zip(extents, box, strict=True)) for box in boxes}
    fewest = min(tiles.values())
    return max((box for box in boxes if tiles[box] <= nearly * fewest), key=lambda box: box[::-1])
