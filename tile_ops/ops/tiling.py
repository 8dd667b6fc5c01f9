"""Lists the tilings of the GEMM for the cost model to rank. Unless tuning is asked for, a result repeats bit for bit.

To try another choice:

    with tiling.forced(Tiling(tile_m=128, tile_n=128, tile_k=64, stages=5, threads=256)):
        torch.ops.tile.matmul(a, b)
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from tile_dsl import cdiv
from tile_dsl.targets import Architecture, Rates, Work, launch_cost
from tile_ops.kernels.tiles import Tile
from tile_ops.ops import tuning
from tile_ops.ops.machine import CPU_RATES, Machine, fewest_workers

_EPILOGUE_BYTES = 32 * 1024  # of shared memory, where the compiler stages the output
_MOST_STAGES = 16
_SPLITS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_LEAST_ITERATIONS_PER_SPLIT = 4
_RESIDENT_FMA_BLOCKS = 2

_WGMMA_TILES = ((128, 256), (128, 128), (128, 64), (64, 128), (64, 64))
_THIN_TILE = (16, 64, 128)
_MMA_TILES = (  # and stages, and threads
    (128, 256, 64, 3, 256),
    (128, 256, 32, 4, 256),
    (128, 128, 32, 4, 128),
    (64, 64, 64, 4, 128),
    (16, 64, 64, 4, 128),
)
_TCGEN05_TILES = (  # the smaller ones leave room for a second block, whose mainloop hides this one's epilogue
    (128, 256, 64, 4, 256),
    (128, 128, 64, 3, 256),
    (128, 64, 64, 4, 128),
    (64, 64, 64, 6, 128),
    (16, 64, 64, 4, 128),  # too few rows for tcgen05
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

    @property
    def tile(self) -> Tile:
        """The part that a kernel is compiled for."""
        return Tile(self.tile_m, self.tile_n, self.tile_k, self.stages, self.threads, self.splits > 1, self.swap)

    def shared_bytes(self, element_bytes: int) -> int:
        return self.stages * (self.tile_m + self.tile_n) * self.tile_k * element_bytes


# For few rows on a CPU, whose prefetcher keeps up only with long runs of a row. A tile's padding is free there.
CPU_STREAMING = Tiling(16, 64, 4096, stages=0, threads=128)


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    element_bytes: int
    is_k_major: bool = False  # both operands' rows run along K, as in a linear layer
    has_long_epilogue: bool = False  # an activation that takes many registers

    def tiles(self, tiling: Tiling) -> int:
        per_matrix: int = cdiv(self.m, tiling.tile_m) * cdiv(self.n, tiling.tile_n)
        return self.batch * per_matrix * tiling.splits


_override = tuning.Override[Tiling]()
forced = _override.forced


def choose(problem: Problem, machine: Machine, key: tuning.Key | None = None) -> Tiling:
    """The cheapest legal tiling, with its number of workers. The problem's result is not empty."""
    gpu, uses_mma = machine.gpu, problem.element_bytes == 2
    rates = CPU_RATES if gpu is None else gpu.mma_rates if uses_mma else gpu.fma_rates
    if gpu and uses_mma and machine.has_tcgen05:
        machine, rates = machine.for_tcgen05(), gpu.tcgen05_rates
    slots = machine.sms * (1 if gpu is None or uses_mma else _RESIDENT_FMA_BLOCKS)

    def ranked(shapes: list[Tiling]) -> list[Tiling]:
        candidates = _with_splits(problem, shapes, slots)
        return sorted(candidates, key=lambda tiling: _cycles(problem, tiling, rates, machine.sms))

    shapes = _shapes(machine, uses_mma)
    if machine.has_tcgen05 and problem.has_long_epilogue:  # Triton reads the whole accumulator into registers first
        shapes = [shape for shape in shapes if shape.tile_m * shape.tile_n <= 64 * shape.threads]
    streams = gpu is None and problem.is_k_major and problem.m <= CPU_STREAMING.tile_m
    streaming = ranked([CPU_STREAMING])[:1] if streams else []
    tuned = _override.tiling or tuning.choice(key, lambda: streaming + _with_variants(ranked(shapes)))
    best = tuned or (streaming or ranked(shapes))[0]
    tiles = problem.tiles(best)
    # A CPU's threads draw blocks from a queue, which balances them better than a fixed share of the tiles would.
    # So does a GPU's scheduler, where Triton decides how many blocks fit on an SM.
    is_queued = gpu is None or (machine.uses_triton and not (uses_mma and machine.has_wgmma))
    return replace(best, workers=min(best.workers or (tiles if is_queued else fewest_workers(tiles, slots)), tiles))


@cache
def _shapes(machine: Machine, uses_mma: bool) -> list[Tiling]:
    """Few, since each is one more compile."""
    gpu = machine.gpu
    if gpu is None:
        return [Tiling(m, n, k, stages=0, threads=128) for m, n, k in _CPU_TILES]
    if not uses_mma:
        accumulators = gpu.registers // 4 - 1 if machine.uses_triton else 64  # Triton holds the operands there too
        return [Tiling(m, n, k, 2, threads) for m, n, k, threads in _FMA_TILES if m * n // threads <= accumulators]
    if gpu.is_amd:
        return _amd_shapes(gpu)
    if machine.has_tcgen05:
        return [Tiling(*tile) for tile in _TCGEN05_TILES]
    if not gpu.has_wgmma:
        tilings = [Tiling(*tile) for tile in _MMA_TILES]
        return [tiling for tiling in tilings if tiling.shared_bytes(2) <= machine.shared_bytes]
    # A warpgroup multiplies 64 rows, 64 elements of K fill a swizzled row, and stages take the memory that is left.
    singles = [Tiling(m, n, 64, stages=1, threads=2 * m) for m, n in _WGMMA_TILES]
    singles.append(Tiling(*_THIN_TILE, stages=1, threads=128, swap=True))
    room = machine.shared_bytes - _EPILOGUE_BYTES
    tilings = [replace(single, stages=min(room // single.shared_bytes(2), _MOST_STAGES)) for single in singles]
    return [tiling for tiling in tilings if tiling.stages >= 2]


def _amd_shapes(gpu: Architecture) -> list[Tiling]:
    """The arriving stage waits in registers, and the others in LDS. The accumulator gets a quarter of the registers."""
    tilings = [Tiling(m, n, k, gpu.stages, waves * gpu.wave) for m, n, k, waves in _AMD_TILES]
    return [
        tiling
        for tiling in tilings
        if replace(tiling, stages=gpu.stages - 1).shared_bytes(2) <= gpu.shared_bytes
        and tiling.tile_m * tiling.tile_n // tiling.threads <= gpu.registers // 4
    ]


def _with_splits(problem: Problem, shapes: list[Tiling], slots: int) -> Iterator[Tiling]:
    for shape in shapes:
        yield shape
        # Splitting only serves to occupy idle SMs, which also bounds the workspace.
        most = min(slots // problem.tiles(shape), cdiv(problem.k, shape.tile_k) // _LEAST_ITERATIONS_PER_SPLIT)
        yield from (replace(shape, splits=splits) for splits in _SPLITS if splits <= most)


def _with_variants(ranked: list[Tiling]) -> list[Tiling]:
    """The model does not know what a pipeline's depth, or the length of its iterations, is worth."""
    best = ranked[0]
    longer = replace(best, tile_k=2 * best.tile_k, stages=max(min(best.stages, 2), best.stages // 2))
    return [best, longer, replace(best, stages=best.stages - (best.stages > 2)), *ranked[1:]]


def _cycles(problem: Problem, tiling: Tiling, rates: Rates, sms: int) -> float:
    batch, m, n, k, element_bytes, *_ = problem
    iterations = cdiv(k, tiling.tile_k * tiling.splits)
    depth = iterations * tiling.tile_k
    work = Work(
        problem.tiles(tiling),
        iterations=iterations,
        multiplies=tiling.tile_m * tiling.tile_n * depth,
        loaded_bytes=(tiling.tile_m + tiling.tile_n) * depth * element_bytes,
        stored_bytes=min(tiling.tile_m, m) * min(tiling.tile_n, n) * (4 if tiling.splits > 1 else element_bytes),
        memory_bytes=batch * (m + n) * k * element_bytes,
    )
    cycles = launch_cost(work, rates, sms).cycles
    if tiling.splits > 1:
        cycles += launch_cost(Work(0, memory_bytes=4 * tiling.splits * batch * m * n), rates, sms).cycles
    return cycles
