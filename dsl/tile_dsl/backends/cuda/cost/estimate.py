"""The time of any program, estimated from its schedule. It is good for ranking variants, and for a roofline."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tile_dsl.backends.cuda.cost.work import Work, count_work
from tile_dsl.backends.cuda.memory.allocate import live_registers
from tile_dsl.backends.cuda.nodes import Mma, Wgmma
from tile_dsl.backends.cuda.pipeline import Schedule, schedule
from tile_dsl.backends.cuda.schedule.occupancy import most_fragment_registers
from tile_dsl.backends.interface import Assumptions
from tile_dsl.ir.evaluate import NotEvaluable, evaluate
from tile_dsl.ir.expr import Buffer, Var
from tile_dsl.ir.stmt import Gemm, Program
from tile_dsl.ir.visit import walk
from tile_dsl.targets.architectures import REGISTER_FILE, RESERVED_SHARED_BYTES
from tile_dsl.targets.selection import Target

ASSUMED_SIZE = 4096

# For one processor, in a clock cycle or in cycles.
_LANES = 128
_SHARED_BYTES = 128
_LOAD_DELAY = 700
_PRODUCT_DELAY = 40
_BLOCK_DELAY = 1000
_LAUNCH_DELAY = 2000
_MOST_THREADS, _MOST_BLOCKS = 2048, 32
_OTHER_REGISTERS = 32
_SPILL_COST = 24  # how many times longer the work on a spilled value takes


@dataclass(frozen=True)
class Card:
    """Nominal figures. `multiplies` (16-bit) and `cache_bytes` are one processor's, in a clock cycle."""

    name: str
    processors: int
    hertz: float
    multiplies: int
    cache_bytes: float
    memory_bandwidth: float

    @property
    def peak_flops(self) -> float:
        return 2 * self.multiplies * self.processors * self.hertz


_CARDS = {
    "sm_80": Card("A100", 108, 1.41e9, 1024, 32, 2.0e12),
    "sm_86": Card("A10", 72, 1.7e9, 512, 24, 0.6e12),
    "sm_89": Card("L40S", 142, 2.5e9, 512, 24, 0.86e12),
    "sm_90a": Card("H100 SXM", 132, 1.83e9, 2048, 56, 3.35e12),
}


@dataclass(frozen=True)
class Estimate:
    """Of one launch. `loaded_bytes` pass through the L2 cache; `memory_bytes` count each tensor once at most."""

    blocks: int
    threads: int
    shared_bytes: int
    registers: int
    resident: int
    waves: int
    flops: float
    loaded_bytes: float
    memory_bytes: float
    product_seconds: float
    memory_seconds: float
    seconds: float
    bound: str
    is_guess: bool


def card_for(architecture: str, processors: int | None = None) -> Card:
    """A typical card of the architecture, or of the nearest one that is listed."""
    card = _CARDS.get(architecture) or _CARDS["sm_89" if architecture.startswith("sm_12") else "sm_80"]
    return replace(card, processors=processors or card.processors)


def estimate(
    program: Program,
    target: Target,
    assumptions: Assumptions,
    sizes: Mapping[Var, int] | None = None,
    card: Card | None = None,
) -> tuple[Estimate, ...]:
    """One for each launch. It raises what lowering would, where the program does not fit the target."""
    card = card or card_for(target.architecture)
    schedules = [schedule(program, launch, target, assumptions) for launch in program.launches]
    return tuple(estimate_launch(each, sizes or {}, card) for each in schedules)


def estimate_launch(scheduled: Schedule, sizes: Mapping[Var, int], card: Card) -> Estimate:
    """Run-time sizes that are not given count as `ASSUMED_SIZE`."""
    context = scheduled.context
    sizes = {**dict.fromkeys(context.program.symbols, ASSUMED_SIZE), **sizes}
    work = count_work(context.launch, sizes)
    fragments, room = live_registers(context, scheduled.body), most_fragment_registers(context.threads)
    registers = min(fragments, room) + _OTHER_REGISTERS
    resident = _resident(scheduled, registers)
    each = -(-work.blocks // card.processors)

    moved = sum(work.moved_bytes.values())
    multiplying, loading = _product_cycles(scheduled, work, card), moved / card.cache_bytes
    computing = work.operations / _LANES
    waiting = _BLOCK_DELAY + _PRODUCT_DELAY * sum(runs for _, runs in work.products)
    waiting += _load_delays(scheduled, work, multiplying + computing)
    # A block alone waits for all of its own delays, and fills only as many lanes as it has threads.
    alone = multiplying + computing * max(1, _LANES / context.threads) + waiting
    waves = -(-each // resident)
    memory_bytes = sum(min(count * work.blocks, _bytes(tensor, sizes)) for tensor, count in work.moved_bytes.items())
    bounds = {
        "products": each * multiplying,
        "arithmetic": each * computing,
        "cache": each * loading,
        "memory": memory_bytes / card.memory_bandwidth * card.hertz,
        "latency": waves * waiting,
        "spills": each * (multiplying + computing) * _SPILL_COST * max(0, 1 - room / max(1, fragments)),
    }
    # What is not the limit is never hidden entirely, which also settles ties.
    cycles = max(*bounds.values(), waves * alone) + 0.1 * sum(sorted(bounds.values())[:-1]) + bounds["spills"]
    return Estimate(
        blocks=work.blocks,
        threads=scheduled.occupancy.threads,
        shared_bytes=scheduled.shared_bytes,
        registers=registers,
        resident=resident,
        waves=waves,
        flops=work.blocks * sum(2 * math.prod(product.sizes) * runs for product, runs in work.products),
        loaded_bytes=work.blocks * moved,
        memory_bytes=memory_bytes,
        product_seconds=work.blocks * multiplying / card.processors / card.hertz,
        memory_seconds=memory_bytes / card.memory_bandwidth,
        seconds=(cycles + _LAUNCH_DELAY) / card.hertz,
        bound=max(bounds, key=bounds.__getitem__),
        is_guess=work.is_guess,
    )


def _resident(scheduled: Schedule, registers: int) -> int:
    if scheduled.context.rings:
        return scheduled.occupancy.blocks
    threads, reserved = scheduled.occupancy.threads, RESERVED_SHARED_BYTES
    by_memory = (scheduled.context.architecture.shared_bytes + reserved) // (scheduled.shared_bytes + reserved)
    return max(1, min(by_memory, REGISTER_FILE // (registers * threads), _MOST_THREADS // threads, _MOST_BLOCKS))


def _product_cycles(scheduled: Schedule, work: Work, card: Card) -> float:
    rungs = {stmt.location: stmt for stmt in walk(scheduled.body) if isinstance(stmt, Wgmma | Mma)}
    return sum(runs * _cycles_of(product, rungs.get(product.location), card) for product, runs in work.products)


def _cycles_of(product: Gemm, lowered: Gemm | None, card: Card) -> float:
    (m, n, k), size = product.sizes, product.a.buffer.dtype.bytes
    if lowered is None:
        return 2 * m * n * k / _LANES
    # Each warpgroup, or warp, reads the rows and the columns of its share from shared memory.
    rows, columns = (lowered.rows, lowered.columns) if isinstance(lowered, Mma) else (64, min(n, 256))
    reading = size * ((product.a.buffer.scope == "shared") / columns + 1 / rows) / _SHARED_BYTES
    multiplies = min(card.multiplies, 1280) if isinstance(lowered, Mma) else card.multiplies
    return m * n * k * max(size / 2 / multiplies, reading)


def _load_delays(scheduled: Schedule, work: Work, busy: float) -> float:
    """A pipeline issues its loads together, and hides them behind its other stages. Other copies wait one by one."""
    context, delays = scheduled.context, dict[object, float]()
    for location, stages, runs in work.loads:
        ahead = 0 if location in context.unpipelined or not stages else stages - 1 + context.spending.inner_stages
        group = runs, None if ahead else location
        delays[group] = max(delays.get(group, 0), (runs * _LOAD_DELAY - ahead * busy) / (ahead + 1))
    return sum(delays.values())


def _bytes(tensor: Buffer, sizes: Mapping[Var, int]) -> float:
    try:
        return float(math.prod(evaluate(size, sizes) for size in tensor.shape) * tensor.dtype.bytes)
    except NotEvaluable:
        return math.inf
