"""The time of any program, estimated from its schedule. It is good for ranking variants, and for a roofline."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tile_dsl.backends.cuda.cost.work import Counts, count_work
from tile_dsl.backends.cuda.memory.allocate import live_registers
from tile_dsl.backends.cuda.nodes import Mma, Wgmma
from tile_dsl.backends.cuda.pipeline import Schedule, schedule
from tile_dsl.backends.cuda.schedule.occupancy import most_fragment_registers
from tile_dsl.backends.interface import Assumptions
from tile_dsl.ir.evaluate import NotEvaluable, evaluate
from tile_dsl.ir.expr import Buffer, Var
from tile_dsl.ir.stmt import Gemm, Program
from tile_dsl.ir.visit import walk
from tile_dsl.targets.architectures import Datasheet, architecture_named
from tile_dsl.targets.cost import Rates, Work, launch_cost
from tile_dsl.targets.selection import Target

ASSUMED_SIZE = 4096

# For one SM, in a clock cycle or in cycles.
_SHARED_BYTES = 128
_MMA_SYNC_MULTIPLIES = 1280  # the most without wgmma
_LOAD_DELAY = 700
_OTHER_REGISTERS = 32
_SPILL_COST = 24  # how many times longer the work on a spilled value takes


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
    matmul_seconds: float
    memory_seconds: float
    seconds: float
    bound: str
    is_guess: bool


def datasheet_for(architecture: str, sms: int | None = None) -> Datasheet:
    """That of a typical GPU of the architecture, with the number of SMs if that is known."""
    typical = architecture_named(architecture).datasheet
    return typical._replace(sms=sms or typical.sms)


def estimate(
    program: Program,
    target: Target,
    assumptions: Assumptions,
    sizes: Mapping[Var, int] | None = None,
    gpu: Datasheet | None = None,
) -> tuple[Estimate, ...]:
    """One for each launch. It raises what lowering would, where the program does not fit the target."""
    gpu = gpu or datasheet_for(target.architecture)
    schedules = [schedule(program, launch, target, assumptions) for launch in program.launches]
    return tuple(estimate_launch(each, sizes or {}, gpu) for each in schedules)


def estimate_launch(
    scheduled: Schedule, sizes: Mapping[Var, int], gpu: Datasheet, compiled: tuple[int, int] | None = None
) -> Estimate:
    """Run-time sizes that are not given count as `ASSUMED_SIZE`.

    `compiled` has ptxas's registers and spilled bytes of a thread. Without it, both are guessed from the fragments.
    """
    context = scheduled.context
    sizes = {**dict.fromkeys(context.program.symbols, ASSUMED_SIZE), **sizes}
    counts = count_work(context.launch, sizes)
    if compiled:
        registers, spilled_bytes = compiled
        spilled_share = spilled_bytes / (4 * registers + spilled_bytes)
    else:
        fragments, room = live_registers(context, scheduled.body), most_fragment_registers(context.threads)
        registers, spilled_share = min(fragments, room) + _OTHER_REGISTERS, max(0, 1 - room / max(1, fragments))
    resident = max(
        1, context.architecture.resident_blocks(scheduled.occupancy.threads, registers, scheduled.shared_bytes)
    )
    if context.pipelines and not compiled:
        resident = scheduled.occupancy.blocks  # ptxas will be held to it
    rates = context.architecture.mma_rates._replace(
        multiplies=gpu.multiplies, cache_bytes=gpu.cache_bytes, memory_bytes=gpu.memory_bandwidth / gpu.hertz / gpu.sms
    )

    multiplying, computing = _matmul_cycles(scheduled, counts, rates), counts.operations / rates.operations
    spilling = (multiplying + computing) * _SPILL_COST * spilled_share
    idle_lanes = max(0, rates.operations / context.threads - 1)  # for each that a small block fills
    moved = counts.moved_bytes
    work = Work(
        counts.blocks,
        resident,
        iterations=sum(runs for _, runs in counts.gemms),
        multiplies=multiplying * rates.multiplies,
        operations=counts.operations + spilling * rates.operations,
        loaded_bytes=sum(moved.values()),
        stall_cycles=computing * idle_lanes + _load_delays(scheduled, counts, multiplying + computing),
        memory_bytes=sum(min(count * counts.blocks, _bytes(tensor, sizes)) for tensor, count in moved.items()),
    )
    cost = launch_cost(work, rates, gpu.sms)
    exposed = rates.exposed * min(cost.matmuls, cost.cache)  # nominal rates are not reached while both are busy
    return Estimate(
        blocks=work.blocks,
        threads=scheduled.occupancy.threads,
        shared_bytes=scheduled.shared_bytes,
        registers=registers,
        resident=resident,
        waves=-(-work.blocks // (gpu.sms * resident)),
        flops=work.blocks * sum(2 * math.prod(gemm.sizes) * runs for gemm, runs in counts.gemms),
        loaded_bytes=work.blocks * work.loaded_bytes,
        memory_bytes=work.memory_bytes,
        matmul_seconds=work.blocks * multiplying / gpu.sms / gpu.hertz,
        memory_seconds=cost.memory / gpu.hertz,
        seconds=(cost.cycles + exposed) / gpu.hertz,
        bound="spills" if cost.bound == "arithmetic" and spilling > computing else cost.bound,
        is_guess=counts.is_guess,
    )


def _matmul_cycles(scheduled: Schedule, counts: Counts, rates: Rates) -> float:
    lowered = {stmt.location: stmt for stmt in walk(scheduled.body) if isinstance(stmt, Wgmma | Mma)}
    return sum(runs * _cycles_of(gemm, lowered.get(gemm.location), rates) for gemm, runs in counts.gemms)


def _cycles_of(gemm: Gemm, lowered: Gemm | None, rates: Rates) -> float:
    (m, n, k), size = gemm.sizes, gemm.a.buffer.dtype.bytes
    if lowered is None:
        return 2 * m * n * k / rates.operations
    # Each warpgroup, or warp, reads the rows and the columns of its share from shared memory.
    rows, columns = (lowered.rows, lowered.columns) if isinstance(lowered, Mma) else (64, min(n, 256))
    reading = size * ((gemm.a.buffer.scope == "shared") / columns + 1 / rows) / _SHARED_BYTES
    multiplies = min(rates.multiplies, _MMA_SYNC_MULTIPLIES) if isinstance(lowered, Mma) else rates.multiplies
    return m * n * k * max(size / 2 / multiplies, reading)


def _load_delays(scheduled: Schedule, counts: Counts, busy: float) -> float:
    """A pipeline issues its loads together, and hides them behind its other stages. Other copies wait one by one."""
    context, delays = scheduled.context, dict[object, float]()
    for location, stages, runs in counts.loads:
        ahead = 0 if location in context.unpipelined or not stages else stages - 1 + context.budget.inner_stages
        group = runs, None if ahead else location
        delays[group] = max(delays.get(group, 0), (runs * _LOAD_DELAY - ahead * busy) / (ahead + 1))
    return sum(delays.values())


def _bytes(tensor: Buffer, sizes: Mapping[Var, int]) -> float:
    try:
        return float(math.prod(evaluate(size, sizes) for size in tensor.shape) * tensor.dtype.bytes)
    except NotEvaluable:
        return math.inf
