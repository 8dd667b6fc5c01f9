"""Chooses the GEMM's tiling by the cost model. Unless tuning is asked for, a result repeats bit for bit.

To try another choice:

    with tiling.forced(Tiling(tile_m=128, tile_n=128, tile_k=64, stages=5, threads=256)):
        torch.ops.tile.matmul(a, b)
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product

from tile_dsl import cdiv
from tile_dsl.targets import Machine
from tile_ops.kernels.repack import LONG_ROW_BYTES
from tile_ops.ops import tuning
from tile_ops.ops.gemm.candidates import FEW_ROWS, cpu_tiling, fma_tiles, for_few_rows, tiles_for
from tile_ops.ops.gemm.cycles import cycles, repacking_cycles, resident_blocks
from tile_ops.ops.gemm.problem import LINE_BYTES, Problem, Storage, Tiling
from tile_ops.ops.machine import fewest_workers

__all__ = ["Problem", "Tiling", "choose", "forced", "repacked"]

_SPLITS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_LEAST_ITERATIONS_PER_SPLIT = 4
_LEAST_SPLIT_BYTES = 512  # of K, for each block that shares a tile
_MOST_MODELLED = 20
_FULL_WAVE = 0.85
_SHORT_ROW = 64
_CLEAR_GAIN = 1.03  # for which scratch is worth having

_override = tuning.Override[Tiling]()
forced = _override.forced


def repacked(problem: Problem, machine: Machine) -> tuple[Storage | None, Storage | None]:
    """For each operand, how it should lie in scratch; None to read it where it is."""
    gpu = machine.gpu
    if gpu is None or problem.k == 0:
        return None, None
    if for_few_rows(problem, machine):
        return (None if problem.a.is_aligned or problem.m <= FEW_ROWS else Storage(True)), None
    needs = [not problem.a.is_aligned, not problem.b.is_aligned and problem.m > FEW_ROWS]

    def choices(storage: Storage, extent: int, is_needed: bool) -> Iterator[Storage | None]:
        is_k_major = storage.is_k_major or extent < _SHORT_ROW  # padding would outweigh a short row
        length = (problem.k if is_k_major else extent) * problem.element_bytes
        if not is_needed:
            yield None
        if is_needed or (machine.has_producer and storage.alignment < LINE_BYTES and length >= LONG_ROW_BYTES):
            yield Storage(is_k_major)
        if (
            machine.has_producer
            and problem.element_bytes == 4
            and storage.is_k_major != problem.allows_tf32
            and extent >= _SHORT_ROW
        ):
            yield Storage(not storage.is_k_major)

    def total(choice: tuple[Storage | None, Storage | None]) -> float:
        packed = problem._replace(a=choice[0] or problem.a, b=choice[1] or problem.b)
        sizes = (extent for extent, storage in zip((problem.m, problem.n), choice, strict=True) if storage)
        copying = sum(
            repacking_cycles(problem.batch * extent * problem.k * problem.element_bytes, machine) for extent in sizes
        )
        return (_ranked(packed, machine)[0][0] + copying) * _CLEAR_GAIN ** sum(map(bool, choice))

    options = list(product(choices(problem.a, problem.m, needs[0]), choices(problem.b, problem.n, needs[1])))
    return min(options, key=total) if len(options) > 1 else options[0]


def choose(problem: Problem, machine: Machine, key: tuning.Key | None = None) -> Tiling:
    """The cheapest legal tiling, with its number of workers. The problem's result is not empty."""
    if _override.tiling is None and (thin := for_few_rows(problem, machine)):
        return thin
    machine = machine.for_tcgen05() if problem.element_bytes == 2 else machine
    tuned = _override.tiling or tuning.choice(key, lambda: _worth_measuring(problem, machine))
    return _staffed(problem, tuned or _ranked(problem, machine)[0][1], machine)


def choose_unsplit(problem: Problem, machine: Machine) -> Tiling:
    """For an epilogue that must have each tile's whole sum, as its threads hold it."""
    plain = (tiling for _, tiling in _ranked(problem, machine) if tiling.splits == 1 and not tiling.swap)
    return _staffed(problem, _override.tiling or next(plain), machine)


def choose_split(problem: Problem, machine: Machine) -> Tiling | None:
    """For one row of tiles that are all cut alike, where a second launch is needed anyway."""
    offered = [_override.tiling] if _override.tiling else [tiling for _, tiling in _ranked(problem, machine)]
    split = (_staffed(problem, each, machine) for each in offered if each.splits > 1 and each.tile_m >= problem.m)
    return next((each for each in split if problem.tiles(each) * each.splits <= each.workers), None)


def with_own_tile(problem: Problem, tiling: Tiling, machine: Machine, spared_bytes: int) -> Tiling | None:
    """For a kernel that needs this tile, if that costs less than the copy of so many bytes that the kernel spares."""
    staffed = _staffed(problem, tiling, machine)
    rival = _ranked(problem, machine)[0][0] + repacking_cycles(spared_bytes, machine)
    return staffed if cycles(problem, staffed, machine) < rival else None


def choose_joint(problem: Problem, widths: Sequence[int], machine: Machine) -> Tiling | None:
    """For one launch over several weights. None if a launch for each would be faster, as where only thin tiles fit."""
    ranked = _ranked(problem, machine) if machine.has_producer else []
    if (forced := _override.tiling) and ranked:
        return _staffed(problem, forced, machine) if _suits(problem, forced) else None
    apart = (_ranked(problem._replace(n=width, seam=0, head=1), machine)[0][0] for width in widths)
    return _staffed(problem, ranked[0][1], machine) if ranked and ranked[0][0] <= _CLEAR_GAIN * sum(apart) else None


@lru_cache(maxsize=64)
def _ranked(problem: Problem, machine: Machine) -> list[tuple[float, Tiling]]:
    def timed(tilings: Iterable[Tiling]) -> list[tuple[float, Tiling]]:
        candidates = (split for tiling in tilings for split in _with_splits(problem, tiling, machine))
        times = ((cycles(problem, _staffed(problem, each, machine), machine), each) for each in candidates)
        return sorted(times, key=lambda pair: pair[0])

    tilings = tiles_for(machine, problem.element_bytes, problem.allows_tf32)
    if machine.has_producer:
        tilings = sorted(
            (each for each in tilings if _suits(problem, each)), key=partial(_rough_cycles, problem, machine)
        )
        tilings = tilings[:_MOST_MODELLED]
    if machine.has_tcgen05 and problem.has_long_epilogue:  # Triton reads the whole accumulator into registers first
        tilings = [tiling for tiling in tilings if tiling.tile_m * tiling.tile_n <= 64 * tiling.threads]
    return timed(tilings if machine.gpu else [cpu_tiling(problem.m, problem.a.is_k_major, problem.b.is_k_major)])


def _suits(problem: Problem, tiling: Tiling) -> bool:
    """Weeds out what cannot win, or would spill."""
    most = 128 if problem.head > 1 else 160
    if problem.has_long_epilogue and tiling.tile_m * tiling.tile_n > most * tiling.threads:
        return False
    if problem.seam % tiling.tile_n or tiling.tile_n % problem.head:
        return False
    return tiling.tile_m <= max(2 * problem.m, 64) and (tiling.tile_m >= 48 or problem.m <= 2 * tiling.tile_m)


def _rough_cycles(problem: Problem, machine: Machine, tiling: Tiling) -> float:
    """For each element of K, halfway between whole waves and perfect shares. It only spares the model some work."""
    waves = problem.tiles(tiling) / machine.sms
    each = tiling.tile_m * tiling.tile_n / 2048 + (tiling.tile_m + tiling.tile_n) / 64
    return each * (waves + math.ceil(waves))


def _slots(problem: Problem, tiling: Tiling, machine: Machine) -> int:
    return machine.sms * resident_blocks(problem, tiling, machine)


def _staffed(problem: Problem, tiling: Tiling, machine: Machine) -> Tiling:
    tiles, slots = problem.tiles(tiling), _slots(problem, tiling, machine)
    # A CPU's threads draw blocks from a queue, which balances them better than a fixed share of the tiles would.
    # So does a GPU's scheduler, where Triton decides how many blocks fit on an SM.
    is_queued = machine.gpu is None or (machine.uses_triton and not (problem.element_bytes == 2 and machine.has_wgmma))
    most = tiles * min(tiling.splits, problem.iterations(tiling))
    if tiling.workers or is_queued:
        workers = min(tiling.workers or most, most)
    elif tiling.splits > 1:
        workers = min(most, slots)
    else:
        workers = fewest_workers(tiles, slots)
        workers += machine.has_producer and workers % 2 and 1 < workers < slots  # clusters take blocks in pairs
    return replace(tiling, workers=workers)


def _with_splits(problem: Problem, tiling: Tiling, machine: Machine) -> Iterator[Tiling]:
    """Splitting only serves to occupy idle SMs, which also bounds the workspace."""
    yield tiling
    slots, tiles = _slots(problem, tiling, machine), problem.tiles(tiling)
    if not machine.has_producer:
        yield from _even_splits(problem, tiling, slots)
    elif 0 < tiles % slots < _FULL_WAVE * slots:
        even, most = slots // (tiles % slots), problem.k * problem.element_bytes // _LEAST_SPLIT_BYTES
        counts = {min(count, most) for count in ((even + 1) // 2, even, even + 1)}
        yield from (replace(tiling, splits=count) for count in sorted(counts) if count > 1)


def _even_splits(problem: Problem, tiling: Tiling, slots: int) -> Iterator[Tiling]:
    most = min(slots // problem.tiles(tiling), cdiv(problem.k, tiling.tile_k) // _LEAST_ITERATIONS_PER_SPLIT)
    return (replace(tiling, splits=splits) for splits in _SPLITS if splits <= most)


def _worth_measuring(problem: Problem, machine: Machine) -> list[Tiling]:
    """The most promising come first, and only those are measured. A record may name any of them.

    The model does not know what a pipeline's depth, or the length of its iterations, is worth.
    """

    def variants(tiling: Tiling) -> list[Tiling]:
        longer = replace(tiling, tile_k=2 * tiling.tile_k, stages=max(min(tiling.stages, 2), tiling.stages // 2))
        return [tiling, longer, replace(tiling, stages=tiling.stages - (tiling.stages > 2))]

    ranked = [tiling for _, tiling in _ranked(problem, machine)]
    others = tiles_for(machine, problem.element_bytes, problem.allows_tf32)
    others = others + (fma_tiles(machine) if machine.has_producer and problem.element_bytes == 4 else [])
    split = (replace(tiling, splits=count) for tiling in others for count in (1, *_SPLITS))
    rest = [each for tiling in split if tiling.splits <= problem.iterations(tiling) for each in variants(tiling)]
    leading = variants(ranked[0]) if machine.gpu else [ranked[0], *variants(others[0]), *others[1:]]
    return [*leading, *ranked[1:], *rest]
