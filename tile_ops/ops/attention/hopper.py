"""Times of the forward kernel's tiles on Hopper, for plain attention. They were fitted to an H200, at lengths to 1,024.

With short sequences, starting and ending a tile takes as long as an iteration or two, so no one tile suits them all.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from tile_dsl import cdiv
from tile_dsl.targets import Rates, Work, launch_cost
from tile_ops.kernels.attention.constants import Tile

_BLOCK_CYCLES = 3000  # for a block that is not persistent, and so cannot load ahead
_UNEVEN = 1.03  # what is lost as such blocks end
_LONE_SHARE = 0.45  # of a block's time on a full SM, what it takes however few others are there


class _Fit(NamedTuple):
    """In cycles, with `resident` blocks on each SM."""

    rows: int
    columns: int
    iteration: int
    tile: int
    diagonal: int  # what a causal mask adds to a tile
    resident: int = 1


_FITS = {  # by the widest head
    64: (
        _Fit(64, 64, 1580, 2100, 70, resident=3),
        _Fit(128, 128, 2040, 1930, 960),
        _Fit(192, 64, 1590, 1860, 1350),
        _Fit(192, 128, 2625, 1900, 1900),
        _Fit(256, 64, 1900, 1950, 2300),
    ),
    96: (
        _Fit(128, 64, 1530, 2790, 760),
        _Fit(128, 128, 2730, 3330, 1000),
        _Fit(192, 64, 2100, 2350, 1490),
    ),
    128: (
        _Fit(64, 64, 1680, 2470, 60, resident=2),
        _Fit(128, 64, 1560, 2420, 850),
        _Fit(128, 128, 2700, 2610, 950),
        _Fit(192, 64, 2190, 2410, 1330),
    ),
}
WIDEST = max(_FITS)


def resident_blocks(tile: Tile, width: int) -> int:
    return next((fit.resident for fit in _fits(width) if (fit.rows, fit.columns) == tile[:2]), 1)


def fastest(heads: int, queries: int, keys: int, width: int, is_causal: bool, sms: int) -> tuple[Tile, bool]:
    """The tile, and whether its grid is persistent. `heads` counts those of the whole batch."""

    def timed(fit: _Fit) -> Iterator[tuple[float, Tile, bool]]:
        tile, tiles = Tile(fit.rows, fit.columns, stages=2, threads=2 * fit.rows), cdiv(queries, fit.rows)
        longest = mean = cdiv(keys, fit.columns)
        if is_causal:  # as in the kernel, the first tile takes the padding
            first = fit.rows - -queries % fit.rows // 64 * 64 + max(keys - queries, 0)
            ends = range(first, first + tiles * fit.rows, fit.rows)[:: cdiv(tiles, 64)]
            mean = sum(min(cdiv(end, fit.columns), longest) for end in ends) / len(ends)
        items, slots = heads * tiles, sms * fit.resident
        crowd = _LONE_SHARE + (1 - _LONE_SHARE) * min(cdiv(items, sms) / fit.resident, 1)
        rates = Rates(
            math.inf, math.inf, math.inf, iteration_delay=fit.iteration, block_delay=fit.tile + is_causal * fit.diagonal
        )
        together = 1 + is_causal  # a persistent block takes a long tile and a short one at a time
        work = Work(cdiv(items, together), iterations=together * mean, stall_cycles=(together - 1) * rates.block_delay)
        yield crowd * launch_cost(work, rates, slots).cycles, tile, True
        each, last = (count * fit.iteration + rates.block_delay + _BLOCK_CYCLES for count in (mean, longest))
        yield _UNEVEN * crowd * max(each * (items / slots + 0.5 * (items > slots)), last), tile, False

    return min(option for fit in _fits(width) for option in timed(fit))[1:]


def _fits(width: int) -> tuple[_Fit, ...]:
    return next((fits for widest, fits in _FITS.items() if width <= widest), ())
