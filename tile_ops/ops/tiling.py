"""Chooses tiles and split-K from a cost model. Unless tuning is asked for, a result repeats bit for bit.

To try another choice:

    with tiling.forced(Tiling(tile_m=128, tile_n=128, tile_k=64, stages=5, threads=256)):
        torch.ops.tile.matmul(a, b)
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

import tile_dsl
from tile_ops.ops import tuning

_KIB = 1024
_OUTPUT_STAGING = 32 * _KIB  # shared memory left for the compiler, which stages the output there
_MOST_STAGES = 16
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_LEAST_STEPS_PER_SPLIT = 4

_HOPPER_TILES = ((128, 256), (128, 128), (128, 64), (64, 128), (64, 64))
_THIN_TILE = (16, 64, 128)
_MMA_TILES = (  # and stages, and threads
    (128, 256, 64, 3, 256),
    (128, 256, 32, 4, 256),
    (128, 128, 32, 4, 128),
    (64, 64, 64, 4, 128),
    (16, 64, 64, 4, 128),
)
_FMA_TILES = ((128, 128, 16, 256), (64, 64, 16, 128), (16, 64, 32, 128))
_AMD_TILES = ((256, 128, 64, 8), (128, 128, 64, 4), (128, 128, 32, 8), (64, 64, 64, 4), (16, 64, 128, 4))  # and waves
_CPU_TILES = ((128, 128, 128), (16, 128, 128))


@dataclass(frozen=True)
class Tiling:
    """`splits` blocks share the sum over K for one tile. `workers` blocks run; 0 leaves their number to the model.

    `swap` multiplies the tile as its transpose.
    """

    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    threads: int
    splits: int = 1
    workers: int = 0
    swap: bool = False

    def shared_bytes(self, element_bytes: int) -> int:
        return self.stages * (self.tile_m + self.tile_n) * self.tile_k * element_bytes


@dataclass(frozen=True)
class Problem:
    batch: int
    m: int
    n: int
    k: int
    element_bytes: int

    def tiles(self, tiling: Tiling) -> int:
        per_matrix: int = tile_dsl.cdiv(self.m, tiling.tile_m) * tile_dsl.cdiv(self.n, tiling.tile_n)
        return self.batch * per_matrix * tiling.splits


@dataclass(frozen=True)
class Machine:
    """`architecture` is empty for a CPU. `shared_bytes` is the most that one block may have."""

    architecture: str
    processors: int
    shared_bytes: int = 0
    triton: tile_dsl.targets.Architecture | None = None  # where Triton compiles the kernels

    @property
    def is_rdna(self) -> bool:
        """Its operands take twice the registers, so it needs smaller tiles."""
        return self.triton is not None and self.triton.operand_copies > 1


@dataclass(frozen=True)
class _Rates:
    """Rough figures per clock cycle, and delays in cycles. They only have to rank tilings."""

    multiplies: float  # of one processor
    cache_bytes: float  # from the last cache into one processor
    memory_bytes: float  # from memory, as one processor's share
    step_delay: float
    tile_delay: float
    launch_delay: float
    resident: int = 1  # blocks that one processor runs at a time


_WGMMA = _Rates(multiplies=2048, cache_bytes=56, memory_bytes=18, step_delay=30, tile_delay=600, launch_delay=4000)
_MMA = _Rates(multiplies=1024, cache_bytes=32, memory_bytes=10, step_delay=60, tile_delay=2000, launch_delay=4000)
_FMA = _Rates(
    multiplies=64, cache_bytes=16, memory_bytes=10, step_delay=200, tile_delay=600, launch_delay=4000, resident=2
)
_CPU = _Rates(multiplies=24, cache_bytes=8, memory_bytes=4, step_delay=200, tile_delay=200, launch_delay=20000)

_override = tuning.Override[Tiling]()
forced = _override.forced


def machine_for(device: torch.device) -> Machine:
    target = tile_dsl.resolve_target(None, device)
    if target.kind == "cpu":
        # Not torch's thread count, so that results do not change with it.
        return Machine("", os.cpu_count() or 1)
    if triton := tile_dsl.triton_architecture(target):
        count = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 0
        return Machine(target.architecture, count or triton.sms, triton.shared_bytes, triton)
    shared_bytes = {"sm_80": 163 * _KIB, "sm_90a": 227 * _KIB}.get(target.architecture, 99 * _KIB)
    if device.type != "cuda":
        return Machine(target.architecture, 132, shared_bytes)
    card: Any = torch.cuda.get_device_properties(device)
    return Machine(
        target.architecture, card.multi_processor_count, min(shared_bytes, card.shared_memory_per_block_optin)
    )


def choose(problem: Problem, machine: Machine, topic: tuning.Topic | None = None) -> Tiling:
    """The cheapest legal tiling, with its number of workers. The problem's result is not empty."""
    rates = _rates(problem, machine)

    def cycles(tiling: Tiling) -> float:
        return _cycles(problem, tiling, machine, rates)

    def candidates() -> list[Tiling]:
        return _with_variants(sorted(_legal(problem, machine, rates), key=cycles))

    best = _override.tiling or tuning.choice(topic, candidates) or min(_legal(problem, machine, rates), key=cycles)
    # A CPU's threads draw blocks from a queue, which balances them better than a fixed share of the tiles would.
    # So does a GPU's scheduler, where Triton decides how many blocks fit on a processor.
    is_queued = not machine.architecture or (machine.triton is not None and rates is not _WGMMA)
    slots = problem.tiles(best) if is_queued else machine.processors * rates.resident
    # The fewest blocks that need no further wave: each then has more of the cache's bandwidth, and of the power.
    fewest = tile_dsl.cdiv(problem.tiles(best), tile_dsl.cdiv(problem.tiles(best), slots))
    return replace(best, workers=min(best.workers or fewest, problem.tiles(best)))


def _rates(problem: Problem, machine: Machine) -> _Rates:
    if not machine.architecture:
        return _CPU
    if problem.element_bytes != 2:
        return _FMA
    return _WGMMA if machine.architecture == "sm_90a" else _MMA


def _shapes(machine: Machine, rates: _Rates) -> list[Tiling]:
    """Few, since each is one more compile."""
    if rates is _CPU:
        return [Tiling(m, n, k, stages=0, threads=128) for m, n, k in _CPU_TILES]
    if rates is _FMA:
        most_sums = machine.triton.registers // 4 - 1 if machine.triton else 64  # Triton holds a step's operands too
        return [Tiling(m, n, k, 2, threads) for m, n, k, threads in _FMA_TILES if m * n // threads <= most_sums]
    if machine.triton and machine.triton.is_amd:
        return _amd_shapes(machine.triton)
    if rates is _MMA:
        tilings = [Tiling(*tile) for tile in _MMA_TILES]
        return [tiling for tiling in tilings if tiling.shared_bytes(2) <= machine.shared_bytes]
    # A warpgroup multiplies 64 rows, 64 elements of K fill a swizzled row, and stages take the memory that is left.
    singles = [Tiling(m, n, 64, stages=1, threads=2 * m) for m, n in _HOPPER_TILES]
    singles.append(Tiling(*_THIN_TILE, stages=1, threads=128, swap=True))
    room = machine.shared_bytes - _OUTPUT_STAGING
    tilings = [replace(single, stages=min(room // single.shared_bytes(2), _MOST_STAGES)) for single in singles]
    return [tiling for tiling in tilings if tiling.stages >= 2]


def _amd_shapes(card: tile_dsl.targets.Architecture) -> list[Tiling]:
    """The stage that is arriving waits in registers, and the others in LDS. Sums get a quarter of the registers."""
    tilings = [Tiling(m, n, k, card.stages, waves * card.wave) for m, n, k, waves in _AMD_TILES]
    return [
        tiling
        for tiling in tilings
        if replace(tiling, stages=card.stages - 1).shared_bytes(2) <= card.shared_bytes
        and tiling.tile_m * tiling.tile_n // tiling.threads <= card.registers // 4
    ]


def _legal(problem: Problem, machine: Machine, rates: _Rates) -> Iterator[Tiling]:
    for shape in _shapes(machine, rates):
        yield shape
        steps = tile_dsl.cdiv(problem.k, shape.tile_k)
        for splits in _SPLITS[1:]:
            # Splitting only serves to occupy idle processors, which also bounds the workspace.
            fits = problem.tiles(shape) * splits <= machine.processors * rates.resident
            if fits and steps >= splits * _LEAST_STEPS_PER_SPLIT:
                yield replace(shape, splits=splits)


def _with_variants(ranked: list[Tiling]) -> list[Tiling]:
    """The model does not know what a pipeline's depth, or the length of its steps, is worth."""
    best = ranked[0]
    deeper_steps = replace(best, tile_k=2 * best.tile_k, stages=max(min(best.stages, 2), best.stages // 2))
    return [best, deeper_steps, replace(best, stages=best.stages - (best.stages > 2)), *ranked[1:]]


def _cycles(problem: Problem, tiling: Tiling, machine: Machine, rates: _Rates) -> float:
    """The time of the busiest processor, unless memory cannot keep up; and then the second launch of split-K."""
    rows, columns = min(tiling.tile_m, problem.m), min(tiling.tile_n, problem.n)
    multiplying = tiling.tile_m * tiling.tile_n * tiling.tile_k / rates.multiplies
    loading = (tiling.tile_m + tiling.tile_n) * tiling.tile_k * problem.element_bytes / rates.cache_bytes
    steps = tile_dsl.cdiv(problem.k, tiling.tile_k * tiling.splits)
    storing = rows * columns * (4 if tiling.splits > 1 else problem.element_bytes) / rates.cache_bytes
    per_tile = steps * (max(multiplying, loading) + rates.step_delay) + storing + rates.tile_delay
    waves = tile_dsl.cdiv(problem.tiles(tiling), machine.processors)

    operand_bytes = problem.batch * (problem.m + problem.n) * problem.k * problem.element_bytes
    busy, streaming = waves * per_tile, operand_bytes / (rates.memory_bytes * machine.processors)
    # The lesser of the two is never hidden entirely, which also settles ties.
    cycles = max(busy, streaming) + 0.1 * min(busy, streaming)
    if tiling.splits > 1:
        workspace_bytes = 4 * tiling.splits * problem.batch * problem.m * problem.n
        cycles += rates.launch_delay + workspace_bytes / (rates.memory_bytes * machine.processors)
    return cycles
