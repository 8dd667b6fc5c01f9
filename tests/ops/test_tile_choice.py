"""The cost model, which needs no device."""

import itertools
from dataclasses import replace

import pytest
import torch

from tile_dsl.targets import Machine, architecture_named
from tile_ops.ops.layers.launch import _accumulating_tiling
from tile_ops.ops.machine import machine_for
from tile_ops.ops.tiling import Problem, Tiling, choose, forced


def gpu(name, sms, shared_bytes):
    return Machine(architecture_named(name), sms, shared_bytes)


HOPPER = gpu("sm_90a", 132, 227 * 1024)
SIZES = (1, 100, 1024, 50257)


@pytest.mark.parametrize("machine", [HOPPER, gpu("sm_89", 128, 99 * 1024), gpu("sm_86", 20, 64 * 1024)])
def test_every_choice_fits_its_gpu_and_has_a_small_workspace(machine):
    for m, n, k, batch, element_bytes in itertools.product(SIZES, SIZES, (0, *SIZES), (1, 70), (2, 4)):
        problem = Problem(batch, m, n, k, element_bytes)
        tiling = choose(problem, machine)
        assert tiling.shared_bytes(element_bytes) + 32 * 1024 * (machine is HOPPER) <= machine.shared_bytes
        assert 1 <= tiling.workers <= problem.tiles(tiling) * tiling.splits + 1
        slots = tiling.workers + problem.tiles(tiling) - problem.stream(tiling).whole
        assert tiling.splits == 1 or slots * min(m, tiling.tile_m) * tiling.tile_n * 4 <= 48 * 2**20


def test_large_matmuls_get_large_tiles_and_small_ones_fill_the_gpu():
    assert choose(Problem(1, 4096, 4096, 4096, 2), HOPPER) == Tiling(128, 256, 64, 4, 256, workers=128)
    for m, n, k in [(1024, 1024, 1024), (16, 14336, 4096), (128, 128, 65536)]:
        assert choose(Problem(1, m, n, k, 2), HOPPER).workers > 64


@pytest.mark.parametrize("machine", [HOPPER, gpu("sm_80", 108, 163 * 1024), Machine(None, 16)])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (14336, 4096), (4096, 14336)])
def test_decoding_needs_few_compiles(machine, n, k):
    tilings = [choose(Problem(1, m, n, k, 2), machine) for m in range(1, 513)]
    assert len({replace(tiling, workers=0, splits=min(tiling.splits, 2)) for tiling in tilings}) <= (
        24 if machine is HOPPER else 6
    )


@pytest.mark.parametrize(("name", "kibibytes"), [("sm_86", 99), ("sm_87", 163), ("sm_100", 227)])
def test_operators_plan_with_all_the_shared_memory(name, kibibytes, monkeypatch):
    monkeypatch.setenv("TILE_TARGET", f"emulator:{name}")
    assert machine_for(torch.device("cpu")).shared_bytes == kibibytes * 1024


def test_a_forced_tiling_holds_only_inside_its_block():
    problem, odd = Problem(1, 640, 640, 640, 2), Tiling(64, 80, 32, 3, 128, splits=2)
    with forced(odd):
        assert choose(problem, HOPPER) == replace(odd, workers=132)
    assert choose(problem, HOPPER).tile_n != 80


def test_an_accumulating_matmul_remembers_no_tiling_across_a_forced_block():
    problem = Problem(1, 4096, 4096, 4096, 2)
    modelled = _accumulating_tiling(problem, HOPPER)
    with forced(Tiling(64, 80, 32, 3, 128)):
        assert _accumulating_tiling(problem, HOPPER).tile_n == 80
    assert _accumulating_tiling(problem, HOPPER) == modelled
