"""The cost model: from a launch's work to its time, cheaply enough to rank tilings while a call is planned.

The shipped operators describe their candidates to it, and the CUDA back end describes any scheduled program.
"""

from __future__ import annotations

from typing import NamedTuple

LEAST_MULTICAST_BYTES = 12 * 1024
LEAST_MULTICAST_ITERATIONS = 12
LEAST_MULTICAST_BLOCKS = 80
MULTICAST_COST = 0.54  # of a row that two blocks share


def straddling_cost(alignment: int) -> float:
    """Of a row of a cache line's length to TMA, if it starts at only this multiple of bytes. Fitted to an H100."""
    return 1.83 if alignment < 32 else 1.4 if alignment < 128 else 1


def multicast_pays(tile_bytes: int, iterations: int, blocks: int) -> bool:
    """For a tile whose rows straddle cache lines. Otherwise the cache keeps up, and a cluster only costs its start."""
    is_long = iterations >= LEAST_MULTICAST_ITERATIONS and blocks >= LEAST_MULTICAST_BLOCKS
    return is_long and tile_bytes >= LEAST_MULTICAST_BYTES


class Rates(NamedTuple):
    """What one SM does in a clock cycle, and its delays in cycles."""

    multiplies: float  # of 16-bit operands, on tensor cores
    cache_bytes: float  # from the L2 cache
    memory_bytes: float  # the SM's share of the memory's bandwidth
    operations: float = 128  # on its other units
    iteration_delay: float = 0
    block_delay: float = 0
    launch_delay: float = 0
    exposed: float = 0  # of the SMs' time and the memory's, the share of the lesser that the greater does not hide
    contention: float = 0  # the same for a block's loads and its arithmetic
    port_bytes: float = 0  # from the cache while other SMs are idle, if that is more than `cache_bytes`


class Work(NamedTuple):
    """Of one launch. Each tile of a persistent kernel counts as a block."""

    blocks: int
    resident: int = 1  # blocks that an SM runs at a time, which hide each other's delays
    # Of one block. The mainloop's loads overlap its multiplies and operations; the epilogue's stores follow them.
    iterations: float = 0
    multiplies: float = 0
    operations: float = 0
    loaded_bytes: float = 0
    stored_bytes: float = 0
    stall_cycles: float = 0  # beyond the usual delays
    # Of the whole launch.
    memory_bytes: float = 0  # that the cache cannot supply
    startup_cycles: float = 0  # which nothing overlaps


class Cost(NamedTuple):
    """In clock cycles: the launch's time, and then the time that each limit alone would allow."""

    cycles: float
    matmuls: float
    arithmetic: float
    cache: float
    memory: float
    latency: float

    @property
    def bound(self) -> str:
        """The name of the greatest limit."""
        return max(self._fields[1:], key=lambda limit: getattr(self, limit))


def launch_cost(work: Work, rates: Rates, sms: int) -> Cost:
    """The time of the busiest of `sms` SMs, unless memory cannot keep up."""
    share = -(-work.blocks // sms)
    waves = -(-share // work.resident)
    multiplying, computing = work.multiplies / rates.multiplies, work.operations / rates.operations
    crowd = max(1, min(work.blocks, sms))
    drawn = max(rates.cache_bytes, min(rates.port_bytes, rates.cache_bytes * sms / crowd))
    loading, storing = work.loaded_bytes / drawn, work.stored_bytes / rates.cache_bytes
    waiting = work.iterations * rates.iteration_delay + rates.block_delay + work.stall_cycles

    matmuls, arithmetic, cache = share * multiplying, share * computing, share * (loading + storing)
    lesser, greater = sorted((multiplying + computing, loading))
    alone = greater + rates.contention * lesser + storing + waiting
    busy = max(waves * alone, matmuls, arithmetic, cache)
    memory = work.memory_bytes / (rates.memory_bytes * sms)
    cycles = max(busy, memory) + rates.exposed * min(busy, memory) + work.startup_cycles + rates.launch_delay
    return Cost(cycles, matmuls, arithmetic, cache, memory, waves * waiting)
