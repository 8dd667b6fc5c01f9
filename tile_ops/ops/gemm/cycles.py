"""Describes the work of a tiling to the cost model."""

from __future__ import annotations

import math

from tile_dsl import cdiv
from tile_dsl.targets import Machine, Rates, Work, launch_cost, multicast_pays
from tile_ops.ops.gemm.problem import LINE_BYTES, Problem, Storage, Tiling
from tile_ops.ops.machine import CPU_RATES

# Fitted to an H200, together with its rates, on matmuls drawn as for `python -m bench sweep` with other seeds.
_STRADDLING = {16: 1.65, 32: 1.2, 64: 1.2}  # what a row costs TMA if it starts at only this multiple of bytes
_PADDING = 4.0  # what a row past the edge does
_MULTICAST = 0.6  # and a row that two blocks share
_CLUSTER_CYCLES = 1540
_ALONE_CYCLES = 240  # a block that fills an SM cannot start under the end of the previous launch
_STORING, _STORING_PARTS = 2.9, 3.2  # over the time to load as many bytes
_NARROW_STORES = 1.2, 0.4  # what rows of a quarter and of half a line add to that, which no second consumer hides
_LONG_EPILOGUE = 2.0
_HIDDEN_EPILOGUE = 0.15  # the share that alternating consumers do not hide
_POWER_BOUND_CYCLES = (
    150_000  # of multiplying, after which power sets the clock, and idle SMs lend theirs to the others
)
_POWER_LENT = 0.7
_CACHED_BYTES = 24 * 2**20
_MEMORY_CYCLES = 2000  # from a stage's release to its next use, when all SMs stream from memory
_SUMMED_BYTES = 1280  # in a cycle, by the launch that adds the parts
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

    loads = [
        _loaded_bytes(problem.a, problem.m, tiling.tile_m, tiling.tile_k, size),
        _loaded_bytes(problem.b, problem.n, tiling.tile_n, tiling.tile_k, size),
    ]
    shared = int(problem.m > tiling.tile_m)  # neighbours lie in one column, if there are several rows
    tile_bytes = (tiling.tile_m, tiling.tile_n)[shared] * tiling.tile_k * size
    straddles = (problem.a, problem.b)[shared].alignment < LINE_BYTES
    if size == 2 and whole and straddles and multicast_pays(tile_bytes, iterations, blocks):
        loads[shared] *= _MULTICAST
        startup += _CLUSTER_CYCLES

    rows = tiling.tile_n if tiling.swap else tiling.tile_m
    alternates = tiling.threads == 128 and rows >= 128 and tiling.tile_m * tiling.tile_n >= 128 * 64
    epilogues = min(whole, 1) + (_HIDDEN_EPILOGUE if alternates else 1) * max(whole - 1, 0)
    narrow = _NARROW_STORES[0] if tiling.swap else _NARROW_STORES[1] if tiling.tile_n % 64 else 0
    stored = (epilogues + narrow * whole) * size * _STORING
    resident = resident_blocks(problem, tiling, machine)
    operands = problem.batch * (problem.m + problem.n) * problem.k * size
    drawn = blocks * tiling.shared_bytes(size) / _MEMORY_CYCLES  # by the stages in flight
    starved = max(1, rates.memory_bytes * machine.sms / drawn) if operands > _CACHED_BYTES else 1
    work = Work(
        blocks,
        resident,
        iterations=iterations,
        multiplies=iterations * _multiplies(problem, tiling, rates),
        loaded_bytes=iterations * sum(loads),
        stored_bytes=results
        * (stored * (_LONG_EPILOGUE if problem.has_long_epilogue else 1) + parts * 4 * _STORING_PARTS),
        stall_cycles=(epilogues + parts) * rates.block_delay,
        memory_bytes=operands * starved,
        startup_cycles=startup - rates.block_delay + _ALONE_CYCLES * (resident == 1),
    )
    cost = launch_cost(work, rates, machine.sms)
    busy = max(tiles * steps / (iterations * machine.sms), 0.96) if cost.matmuls > _POWER_BOUND_CYCLES else 1
    return cost.cycles * math.pow(min(busy, 1), _POWER_LENT)


def _loaded_bytes(storage: Storage, extent: int, width: int, depth: int, size: int) -> float:
    """For one iteration, counted in bytes of whole lines. Half of a row's cost does not depend on its length."""
    row_bytes = math.gcd((depth if storage.is_k_major else width) * size, LINE_BYTES)
    lines = width * depth * size / row_bytes * (row_bytes + LINE_BYTES) / 2
    padding = -extent % width / (extent + -extent % width)
    straddling = _STRADDLING.get(storage.alignment, _STRADDLING[16]) if storage.alignment < row_bytes else 1
    return lines * straddling * (1 + (_PADDING - 1) * padding)


def _multiplies(problem: Problem, tiling: Tiling, rates: Rates) -> float:
    """For one iteration, counted in those of 16-bit floats that would take as long."""
    rows, columns = (tiling.tile_n, tiling.tile_m) if tiling.swap else (tiling.tile_m, tiling.tile_n)
    if problem.element_bytes == 4 and not problem.allows_tf32:
        # Each step of K loads a row and a column of a thread's block, which takes the place of multiplies.
        loading = 1 + 2 / math.sqrt(rows * columns / tiling.threads) + 16 / tiling.threads
        order: float = _FMA_ALONG_K ** (problem.a.is_k_major + problem.b.is_k_major)
        return rows * columns * tiling.tile_k * loading * order * rates.multiplies / (1.2 * rates.operations)
    depth = tiling.tile_k * problem.element_bytes / 2
    count = rows * max(columns, columns / 2 + 32) * depth  # a narrow wgmma waits for shared memory
    held, read = (problem.b, problem.a) if tiling.swap else (problem.a, problem.b)
    if problem.element_bytes == 2 or (held.is_k_major and read.is_k_major):
        return count
    count = max(
        count, 0.45 * count + _HELD_OPERAND_CYCLES * depth / 64 * rates.multiplies * min(1, rows * columns / 2**14)
    )
    return count if read.is_k_major else math.inf if held.is_k_major else count * _TURNED_OPERAND
