"""The tiles that each kind of machine may use. Each that a program comes to use is one more compile."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from tile_dsl import cdiv, next_power_of_2
from tile_dsl.targets import Architecture, Machine
from tile_ops.ops.gemm.problem import LINE_BYTES, Problem, Tiling

_EPILOGUE_BYTES = 32 * 1024  # of shared memory, where the compiler stages the output
_MOST_STAGES = 16

# On Hopper: rows, columns, lines of K, threads; then the stages, unless they take all the memory that is left.
# A warpgroup multiplies 64 rows at a time. One that has 128 of them alternates with a second, which hides its epilogue.
_WGMMA_TILES = (
    *((128, n, 1, 256) for n in range(256, 32, -32)),
    *((128, n, 1, 128) for n in (192, 160, 128)),
    *((192, n, 1, 384) for n in (192, 128, 96, 64)),
    (256, 160, 1, 256),
    *((64, n, 1, 128) for n in (128, 96, 64)),
    (64, 32, 2, 128),
)
# As their transposes, tiles can have any multiple of 8 rows. The thinnest leave room for a second block.
_SWAPPED_TILES = (
    *((m, 256, 1, 256) for m in (176, 160, 144)),
    *((m, 128, 1, 256) for m in (256, 224, 208, 176, 144, 112, 96, 80, 48)),
    *((m, 128, 1, 128) for m in (192, 160)),
    *((m, 64, 1, 128) for m in (144, 112, 96, 80)),
    (48, 64, 2, 128),
    (16, 64, 2, 128),
    *((m, 64, 2, 128, 4) for m in (32, 16, 8)),
    *((m, 128, 1, 128, 5) for m in (32, 16, 8)),
)
_REALIGNING = Tiling(16, 64, 128, stages=2, threads=128, swap=True)  # three blocks hide each other's shifting
_MOST_REALIGNING_ROWS = 96  # of which three still fit
_REPACKED_IN_CACHE_BYTES = 16 * 2**20
_MMA_TILES = (  # rows, columns, depth, stages, threads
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
_FMA_TILES = ((128, 128, 16, 2, 256), (64, 64, 16, 2, 128), (16, 64, 32, 2, 128))
_FMA_TILES_WITH_TMA = (
    (128, 256, 16, 4, 256),
    (128, 192, 32, 4, 384),
    (128, 128, 16, 4, 256),
    (128, 64, 32, 5, 256),
    (64, 64, 32, 8, 256),
    (32, 64, 32, 10, 128),
    (16, 64, 32, 12, 128),
)
_AMD_TILES = ((256, 128, 64, 8), (128, 128, 64, 4), (128, 128, 32, 8), (64, 64, 64, 4), (16, 64, 128, 4))  # and waves
_CPU_TILES = ((128, 128, 128), (16, 128, 128))
# For few rows on a CPU, whose prefetcher keeps up only with long runs of a row. A tile's padding is free there.
_CPU_STREAMING = {True: (16, 64, 4096), False: (16, 768, 64)}  # by whether B's rows run along K

FEW_ROWS = 16
_DOT_SLOTS = 7  # blocks on an SM
# Dot products take instructions for each row, and tensor cores do not: beyond these, by B's order, those are faster.
_DOT_ROWS = {True: (2, 8), False: (1, 4)}  # at any size; and up to `_DOT_PRODUCTS`
_DOT_PRODUCTS = {True: 2.5e7, False: 8e6}


@cache
def tiles_for(machine: Machine, element_bytes: int, allows_tf32: bool) -> list[Tiling]:
    gpu = machine.gpu
    if gpu is None:
        return [Tiling(m, n, k, stages=0, threads=128) for m, n, k in _CPU_TILES]
    if machine.has_producer and (element_bytes == 2 or allows_tf32):
        return _wgmma_tiles(machine, element_bytes)
    if machine.has_producer:
        return [Tiling(*tile) for tile in _FMA_TILES_WITH_TMA]
    if element_bytes == 4:
        return fma_tiles(machine)
    if gpu.is_amd:
        return _amd_tiles(gpu)
    if machine.has_tcgen05:
        return [Tiling(*tile) for tile in _TCGEN05_TILES]
    if gpu.has_wgmma:  # Triton's blocks have sides that are powers of two, and one consumer
        sides = (128, 256), (128, 128), (128, 64), (64, 128), (64, 64), (FEW_ROWS, 64)
        tiles = _wgmma_tiles(machine, element_bytes)
        return [next(tile for tile in tiles if (tile.tile_m, tile.tile_n) == each) for each in sides]
    tilings = [Tiling(*tile) for tile in _MMA_TILES]
    return [tiling for tiling in tilings if tiling.shared_bytes(2) <= machine.shared_bytes]


def cpu_tiling(rows: int, a_is_k_major: bool, b_is_k_major: bool) -> Tiling:
    """Padding is skipped, so the largest tile is never wasteful."""
    many, few = _CPU_TILES
    sizes = many if rows > FEW_ROWS else _CPU_STREAMING[b_is_k_major] if a_is_k_major else few
    return Tiling(*sizes, stages=0, threads=128)


def fma_tiles(machine: Machine) -> list[Tiling]:
    assert machine.gpu
    accumulators = machine.gpu.registers // 4 - 1 if machine.uses_triton else 64  # Triton holds the operands there too
    return [Tiling(*tile) for tile in _FMA_TILES if tile[0] * tile[1] // tile[-1] <= accumulators]


def _wgmma_tiles(machine: Machine, element_bytes: int) -> list[Tiling]:
    def tiling(swap: bool, m: int, n: int, lines: int, threads: int, stages: int = _MOST_STAGES) -> Tiling:
        stages = min(stages, (machine.shared_bytes - _EPILOGUE_BYTES) // ((m + n) * lines * LINE_BYTES))
        return Tiling(m, n, lines * LINE_BYTES // element_bytes, stages, threads, swap=swap)

    tilings = [*(tiling(False, *tile) for tile in _WGMMA_TILES), *(tiling(True, *tile) for tile in _SWAPPED_TILES)]
    return [tiling for tiling in tilings if tiling.stages >= 2]


def _amd_tiles(gpu: Architecture) -> list[Tiling]:
    """The arriving stage waits in registers, and the others in LDS. The accumulator gets a quarter of the registers."""
    tilings = [Tiling(m, n, k, gpu.stages, waves * gpu.wave) for m, n, k, waves in _AMD_TILES]
    return [
        tiling
        for tiling in tilings
        if replace(tiling, stages=gpu.stages - 1).shared_bytes(2) <= gpu.shared_bytes
        and tiling.tile_m * tiling.tile_n // tiling.threads <= gpu.registers // 4
    ]


def for_few_rows(problem: Problem, machine: Machine) -> Tiling | None:
    """The tiling that streams B once, where TMA and tensor cores cannot take it as it is."""
    if machine.gpu is None or machine.uses_triton:
        return None
    if problem.m > FEW_ROWS:
        return _taller_realigning(problem, machine)
    is_k_major, is_exact = problem.b.is_k_major, problem.element_bytes == 4 and not problem.allows_tf32
    if problem.b.is_aligned and not is_exact:
        return None
    rows: int = next_power_of_2(problem.m)
    always, at_most = _DOT_ROWS[is_k_major]
    is_small = rows * problem.n * problem.k * problem.batch <= _DOT_PRODUCTS[is_k_major]
    if rows <= always or (rows <= at_most and (is_small or is_exact)):
        return _spread(problem, _dot_products(problem, rows, machine.sms), _DOT_SLOTS * machine.sms, machine.sms)
    if problem.element_bytes == 2 and machine.has_producer:
        return _spread(problem, _REALIGNING, 3 * machine.sms, 3 * machine.sms)
    return None


def _taller_realigning(problem: Problem, machine: Machine) -> Tiling | None:
    """Repacking a B that outgrows L2 would triple the traffic to memory, which bounds so few rows."""
    is_large = problem.batch * problem.n * problem.k * 2 >= _REPACKED_IN_CACHE_BYTES
    is_suited = machine.has_producer and problem.element_bytes == 2 and problem.m <= _MOST_REALIGNING_ROWS
    if problem.b.is_aligned or not (is_large and is_suited):
        return None
    rows = cdiv(problem.m, FEW_ROWS) * FEW_ROWS
    tiling = replace(_REALIGNING, tile_m=rows) if rows <= 32 else replace(_REALIGNING, tile_m=rows, tile_k=64, stages=3)
    return _spread(problem, tiling, 3 * machine.sms, 3 * machine.sms)


def _dot_products(problem: Problem, rows: int, sms: int) -> Tiling:
    """Each thread has 32 loads of B in flight, or fewer beside many rows of A. A small B takes a single launch."""
    if not problem.b.is_k_major:
        is_short = rows == 1 and problem.k <= 2048 and problem.n <= 16 * sms
        return Tiling(rows, 16, 512, 0, 256, lanes=16) if is_short else Tiling(rows, 64, 64, 0, 128, lanes=4)
    if rows > 2:
        return Tiling(rows, 16, 1024 // rows, 0, 128, lanes=32)
    return Tiling(rows, 8, 512, 0, 128, lanes=32) if problem.n >= 12 * sms else Tiling(rows, 4, 1024, 0, 128, lanes=128)


def _spread(problem: Problem, tiling: Tiling, slots: int, enough: int) -> Tiling:
    """Each tile gets blocks of its own: several, if a long sum would otherwise be left to fewer than `enough`."""
    tiles, iterations = problem.tiles(tiling), problem.iterations(tiling)
    is_busy = tiles >= (enough if problem.b.is_k_major else slots) or iterations <= 4
    splits = 1 if is_busy else max(1, min(slots // tiles, iterations))
    return replace(tiling, splits=splits, workers=tiles * splits)
