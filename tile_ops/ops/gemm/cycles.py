"""Describes the work of a tiling to the cost model."""

from __future__ import annotations

import math

from tile_dsl import cdiv
from tile_dsl.targets import MULTICAST_COST, Machine, Rates, Work, launch_cost, multicast_pays, straddling_cost
from tile_ops.ops.gemm.problem import LINE_BYTES, Problem, Storage, Tiling
from tile_ops.ops.machine import CPU_RATES

# Fitted to an H100, together with its rates, on models' matmuls and on those that `bench sweep` draws from other seeds.
_PADDING = 3.25  # what a row past the edge costs TMA, until every stage holds its zeros
_CLUSTER_CYCLES = 3400
_ALONE_CYCLES = 170  # a block that fills an SM cannot start under the end of the previous launch
_STORING, _STORING_PARTS = 2.4, 3.3  # over the time to load as many bytes
_NARROW_STORES = 0.8, 0.5  # what rows of a quarter and of half a line add to that, which no second consumer hides
_LONG_EPILOGUE = 2.0
_HIDDEN_EPILOGUE = 0.1  # the share that alternating consumers do not hide
_POWER_BOUND_CYCLES = (
    150_000  # of multiplying, after which power sets the clock, and idle SMs lend theirs to the others
)
_POWER_LENT = 0.7
_SWAPPED = 1.09  # its multiplies, over those of a tile that is not
_CACHED_BYTES = 24 * 2**20
# Of larger operands, the share of loads that go to memory: in later waves, and where tiles are cut at unlike places.
_REREAD, _UNEVEN_REREAD = 0.05, 0.63
_SPLIT_STRADDLING = 1.32  # parts far apart do not share the lines of B that its rows straddle
_MEMORY_CYCLES = 2000  # from a stage's release to its next use, when all SMs stream from memory
_SUMMED_BYTES = 960  # in a cycle, by the launch that adds the parts
_HELD_OPERAND_CYCLES = 480  # for a line of K, where an operand of TF32 goes through registers
_TURNED_OPERAND = 1.5  # where the other is transposed in shared memory too
_FMA_ALONG_K = 1.045  # for each operand whose rows run along K


def cycles(problem: Problem, tiling: Tiling, machine: Machine) -> float:
    """`tiling` has its number of workers."""
    gpu, is_narrow = machine.gpu, problem.element_bytes == 2
    if gpu and machine.has_producer:
        return _with_producer(problem, tiling, gpu.producer_rates, machine)
    if gpu and is_narrow:
        return _in_waves(problem, tiling, gpu.tcgen05_rates if machine.has_tcgen05 else gpu.mma_rates, machine.sms)
    return _in_waves(problem, tiling, gpu.fma_rates if gpu else CPU_RATES, machine.sms)


def repacking_cycles(size: int, machine: Machine) -> float:
    """For an operand of this many bytes."""
    assert machine.gpu
    rates = machine.gpu.producer_rates
    return rates.launch_delay + 2.3 * size / (rates.memory_bytes * machine.sms)


def resident_blocks(problem: Problem, tiling: Tiling, machine: Machine) -> int:
    if machine.has_producer:
        has_room = 2 * (tiling.shared_bytes(problem.element_bytes) + 10 * 1024) <= machine.shared_bytes
        return 2 if has_room and tiling.swap else 1
    return 2 if machine.gpu and problem.element_bytes == 4 else 1


def _in_waves(problem: Problem, tiling: Tiling, rates: Rates, sms: int) -> float:
    batch, m, n, k, element_bytes, *_ = problem
    iterations = cdiv(k, tiling.tile_k * tiling.splits)
    depth = iterations * tiling.tile_k
    work = Work(
        problem.tiles(tiling) * tiling.splits,
        iterations=iterations,
        multiplies=tiling.tile_m * tiling.tile_n * depth,
        loaded_bytes=(tiling.tile_m + tiling.tile_n) * depth * element_bytes,
        stored_bytes=min(tiling.tile_m, m) * min(tiling.tile_n, n) * (4 if tiling.splits > 1 else element_bytes),
        memory_bytes=batch * (m + n) * k * element_bytes,
    )
    total = launch_cost(work, rates, sms).cycles
    if tiling.splits > 1:
        total += launch_cost(Work(0, memory_bytes=4 * tiling.splits * batch * m * n), rates, sms).cycles
    return total


def _with_producer(problem: Problem, tiling: Tiling, rates: Rates, machine: Machine) -> float:
    """The busiest block stands for all."""
    tiles, steps, blocks, size = (
        problem.tiles(tiling),
        problem.iterations(tiling),
        tiling.workers,
        problem.element_bytes,
    )
    results = min(tiling.tile_m, problem.m) * tiling.tile_n
    whole, parts, startup = cdiv(tiles, blocks), 0, 0.0
    iterations = whole * steps
    if tiling.splits > 1:
        stream = problem.stream(tiling)
        whole, parts = stream.whole // blocks, 1 + (stream.span % stream.share > 0)
        iterations = whole * steps + stream.share
        summed = (tiles - stream.whole) * (stream.span / stream.share + parts - 1) * results * 4
        startup = rates.launch_delay + summed / _SUMMED_BYTES

    filling = min(1, tiling.stages * (whole + parts) / iterations)
    loads = [
        _loaded_bytes(problem.a, problem.m, tiling.tile_m, tiling.tile_k, size, filling),
        _loaded_bytes(problem.b, problem.n, tiling.tile_n, tiling.tile_k, size, filling),
    ]
    shared = int(problem.m > tiling.tile_m)  # neighbours lie in one column, if there are several rows
    tile_bytes = (tiling.tile_m, tiling.tile_n)[shared] * tiling.tile_k * size
    straddles = (problem.a, problem.b)[shared].alignment < LINE_BYTES
    if size == 2 and whole and straddles and multicast_pays(tile_bytes, iterations, blocks):
        loads[shared] *= MULTICAST_COST
        startup += _CLUSTER_CYCLES

    rows = tiling.tile_n if tiling.swap else tiling.tile_m
    alternates = tiling.threads == 128 and rows >= 128 and tiling.tile_m * tiling.tile_n >= 128 * 64
    epilogues = min(whole, 1) + (_HIDDEN_EPILOGUE if alternates else 1) * max(whole - 1, 0)
    narrow = _NARROW_STORES[0] if tiling.swap else _NARROW_STORES[1] if tiling.tile_n % 64 else 0
    stored = (epilogues + narrow * whole) * size * _STORING
    resident = resident_blocks(problem, tiling, machine)
    work = Work(
        blocks,
        resident,
        iterations=iterations,
        multiplies=iterations * _multiplies(problem, tiling, rates),
        loaded_bytes=iterations * sum(loads),
        stored_bytes=results
        * (stored * (_LONG_EPILOGUE if problem.has_long_epilogue else 1) + parts * 4 * _STORING_PARTS),
        stall_cycles=(epilogues + parts) * rates.block_delay,
        memory_bytes=_memory_bytes(problem, tiling, rates.memory_bytes * machine.sms, whole, parts),
        startup_cycles=startup - rates.block_delay + _ALONE_CYCLES * (resident == 1),
    )
    cost = launch_cost(work, rates, machine.sms)
    busy = max(tiles * steps / (iterations * machine.sms), 0.96) if cost.matmuls > _POWER_BOUND_CYCLES else 1
    return cost.cycles * math.pow(min(busy, 1), _POWER_LENT)


def _memory_bytes(problem: Problem, tiling: Tiling, bandwidth: float, whole: int, parts: int) -> float:
    """Or as many as would take as long. Each block has so many `whole` tiles, and `parts` of others."""
    total: float = problem.batch * (problem.m + problem.n) * problem.k * problem.element_bytes
    if total <= _CACHED_BYTES:
        return total
    drawn = tiling.workers * tiling.shared_bytes(problem.element_bytes) / _MEMORY_CYCLES  # by the stages in flight
    total *= max(1, bandwidth / drawn)
    if parts and not problem.b.is_k_major and problem.b.alignment < LINE_BYTES:
        total *= _SPLIT_STRADDLING
    tiles, is_uneven = problem.tiles(tiling), parts > 1 and problem.m > tiling.tile_m
    again = _REREAD * tiles * (whole > 1) + _UNEVEN_REREAD * (tiles % tiling.workers) * is_uneven
    return total + again * (tiling.tile_m + tiling.tile_n) * problem.k * problem.element_bytes


def _loaded_bytes(storage: Storage, extent: int, width: int, depth: int, size: int, filling: float) -> float:
    """For one iteration, counted in bytes of whole lines. Most of a row's cost does not depend on its length.

    `filling` is the share of iterations that load the padding too.
    """
    row_bytes = math.gcd((depth if storage.is_k_major else width) * size, LINE_BYTES)
    lines = width * depth * size / row_bytes * (row_bytes + 2 * LINE_BYTES) / 3
    padding = -extent % width / (extent + -extent % width)
    straddling = straddling_cost(storage.alignment) if storage.alignment < row_bytes else 1
    return lines * straddling * (1 + (_PADDING - 1) * padding * filling)


def _multiplies(problem: Problem, tiling: Tiling, rates: Rates) -> float:
    """For one iteration, counted in those of 16-bit floats that would take as long."""
    rows, columns = (tiling.tile_n, tiling.tile_m) if tiling.swap else (tiling.tile_m, tiling.tile_n)
    if problem.element_bytes == 4 and not problem.allows_tf32:
        # Each step of K loads a row and a column of a thread's block, which takes the place of multiplies.
        loading = 1 + 2 / math.sqrt(rows * columns / tiling.threads) + 16 / tiling.threads
        order: float = _FMA_ALONG_K ** (problem.a.is_k_major + problem.b.is_k_major)
        return rows * columns * tiling.tile_k * loading * order * rates.multiplies / (1.2 * rates.operations)
    depth = tiling.tile_k * problem.element_bytes / 2
    count = rows * max(columns, columns / 2 + 26) * depth  # a narrow wgmma waits for shared memory
    count *= _SWAPPED if tiling.swap and problem.element_bytes == 2 else 1
    held, read = (problem.b, problem.a) if tiling.swap else (problem.a, problem.b)
    if problem.element_bytes == 2 or (held.is_k_major and read.is_k_major):
        return count
    count = max(
        count, 0.45 * count + _HELD_OPERAND_CYCLES * depth / 64 * rates.multiplies * min(1, rows * columns / 2**14)
    )
    return count if read.is_k_major else math.inf if held.is_k_major else count * _TURNED_OPERAND
