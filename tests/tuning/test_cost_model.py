"""The estimate counts a program's work, ranks its variants, and keeps the hopeless ones from being compiled."""

import itertools

import pytest
import torch
from tunable_kernels import FAST, SLOW, statuses, tuned_double, values

import tile_dsl
import tile_dsl.language as T
from examples.gemm import relu_gemm
from tile_dsl.autotuner import Trial, pruning
from tile_dsl.autotuner.candidates import Candidate
from tile_dsl.backends.cuda.cost.estimate import estimate
from tile_dsl.backends.interface import Assumptions
from tile_dsl.targets import Rates, Work, launch_cost
from tile_dsl.targets.selection import Target


def estimated(kernel, architecture="sm_90a", **sizes):
    program = kernel.program
    known = {var: sizes[var.name] for var in program.symbols}
    (result,) = estimate(program, Target("cuda", architecture), Assumptions((True,) * len(program.tensors)), known)
    return result


def gemm(size=4096, architecture="sm_90a", **tile):
    return estimated(relu_gemm.compile(M=size, N=size, K=size, **tile), architecture)


@tile_dsl.jit
def row_sums(X, Lengths, kind: str, tile: int = 128):
    N = T.dynamic("N")
    X: T.Tensor((N, N), T.float32)
    Lengths: T.Tensor((N,), T.int32)
    Y = T.empty((N, tile), T.float32)
    with T.Kernel(N) as row:
        total = T.alloc_fragment((tile,), T.float32)
        T.clear(total)
        length = {"whole": N, "triangle": row + 1, "data": Lengths[row]}[kind]
        for step in T.serial(T.ceildiv(length, tile)):
            for i in T.Parallel(tile):
                total[i] += X[row, step * tile + i]
        T.copy(total, Y[row, 0])
    return Y


RATES = Rates(multiplies=100, cache_bytes=10, memory_bytes=1, operations=10, block_delay=50, launch_delay=7)


@pytest.mark.parametrize(
    ("work", "cycles", "bound"),
    [
        (Work(4, multiplies=10_000, loaded_bytes=900), 157, "matmuls"),  # loads overlap the multiplies
        (Work(4, multiplies=10_000, stored_bytes=900), 247, "matmuls"),  # stores do not
        (Work(5, multiplies=10_000), 307, "matmuls"),  # one block more is a whole wave more
        (Work(8, resident=2, multiplies=10_000), 207, "matmuls"),  # two blocks hide each other's delays
        (Work(4, multiplies=10_000, operations=2000), 357, "arithmetic"),
        (Work(4, multiplies=10_000, loaded_bytes=3000), 357, "cache"),
        (Work(4, multiplies=10_000, memory_bytes=4000), 1007, "memory"),
        (Work(4, multiplies=10_000, stall_cycles=200), 357, "latency"),
    ],
)
def test_a_launch_takes_as_long_as_its_greatest_limit_allows(work, cycles, bound):
    cost = launch_cost(work, RATES, sms=4)
    assert (cost.cycles, cost.bound) == (cycles, bound)


@pytest.mark.parametrize("architecture", ["sm_90a", "sm_80"])
def test_a_matmul_is_counted_exactly(architecture):
    result = gemm(architecture=architecture, tile_m=128, tile_n=256, tile_k=64, threads=256)
    assert (result.blocks, result.flops, result.memory_bytes) == (512, 2 * 4096**3, 3 * 2 * 4096**2)
    assert result.loaded_bytes == 512 * 2 * ((128 + 256) * 4096 + 128 * 256)
    assert result.bound == "matmuls" and result.matmul_seconds < result.seconds < 2 * result.matmul_seconds


def test_small_tiles_missing_stages_spills_and_idle_sms_all_cost_time():
    good = {"tile_m": 128, "tile_n": 256, "tile_k": 64, "stages": 3, "threads": 256}
    for change, bound in [({"tile_m": 64, "tile_n": 64}, "cache"), ({"tile_m": 256}, "spills"), ({"stages": 0}, None)]:
        worse = gemm(**good | change)
        assert worse.seconds > 1.3 * gemm(**good).seconds and bound in (None, worse.bound)
    assert gemm(512, **good).seconds > 1.3 * gemm(512, **good | {"tile_m": 64, "tile_n": 64}).seconds


def test_loop_lengths_may_depend_on_the_block_or_on_data():
    whole, triangle, data = (estimated(row_sums.compile(kind=kind), N=8192) for kind in ("whole", "triangle", "data"))
    assert triangle.loaded_bytes == pytest.approx(whole.loaded_bytes / 2, rel=0.05)
    assert whole.memory_bytes == 4 * 8192 * (8192 + 128)
    assert [whole.is_guess, triangle.is_guess, data.is_guess] == [False, False, True]


def candidate(estimate, latency=None):
    return Candidate(Trial({}, latency=latency, estimate=estimate), print, print)


def test_the_worse_the_model_does_the_less_it_prunes():
    waiting = [candidate(estimate) for estimate in (None, 1.1, 2, 5)]
    assert pruning.next_batch(waiting, [candidate(1, 10), candidate(1.5, 15)]) == waiting[:2]
    assert pruning.next_batch(waiting, [candidate(1, 30), candidate(2, 15)]) == waiting[:3]


@pytest.mark.backends("emulator")
def test_hopeless_candidates_are_never_compiled(backend, monkeypatch):
    monkeypatch.setattr(pruning, "FIRST_BATCH", 1)
    result = tuned_double([SLOW, FAST]).tune(values())
    assert statuses(result) == ["pruned", "measured"] and result.trials[0].estimate > result.trials[1].estimate


@pytest.mark.backends("cuda:sm_90a")  # whose candidates the model prunes
def test_a_matmul_is_tuned_on_a_gpu(device):
    grid = itertools.product((64, 128), (64, 256), (32, 128), (0, 4), (128, 256))
    configs = [dict(zip(("tile_m", "tile_n", "tile_k", "stages", "threads"), each, strict=True)) for each in grid]
    x, w = torch.randn(2, 2048, 2048, device=device, dtype=torch.float16)
    kernel = tile_dsl.autotune(configs=configs, rep=5)(relu_gemm)
    torch.testing.assert_close(kernel(x, w), torch.relu(x @ w), rtol=0.01, atol=0.1)
    seen = {trial.status for trial in kernel.tune(x, w).trials}
    assert {"measured", "pruned"} <= seen <= {"measured", "pruned", "refused"}
