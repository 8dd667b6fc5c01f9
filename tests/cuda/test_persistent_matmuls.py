"""A plain persistent loop gets clusters and a second consumer where they are right, and the sanitizer guards both."""

from unittest import mock

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tile_dsl.backends.cuda.lower import producer
from tile_dsl.backends.cuda.nodes import Intrinsic
from tile_dsl.backends.cuda.pipeline import lower_program
from tile_dsl.backends.cuda.schedule import multicast
from tile_dsl.backends.interface import Assumptions, Options
from tile_dsl.ir.evaluate import evaluate
from tile_dsl.targets.selection import Target

on_hopper = pytest.mark.backends("emulator", "cuda:sm_90a")


def persistent(threads=128, carries=False, shrinks=False):
    """With `shrinks`, later tiles have shorter sums, so that the blocks of a cluster fall out of step."""
    M, N, K = T.dynamic("M, N, K")

    @T.prim_func
    def program(
        A: T.Tensor((M, K), T.float16), B: T.Tensor((N, K), T.float16), C: T.Tensor((M, N), T.float16), workers: T.int32
    ):
        with T.Kernel(workers, threads=threads) as worker:
            a, b = T.alloc_shared((128, 64), T.float16), T.alloc_shared((128, 64), T.float16)
            c = T.alloc_fragment((128, 128), T.float32)
            rows = T.ceildiv(M, 128)
            if carries:
                T.clear(c)
            for number in T.serial(worker, rows * T.ceildiv(N, 128), workers):
                if not carries:
                    T.clear(c)
                for k in T.Pipelined(T.ceildiv(K, 64) - (number // 3 if shrinks else 0), num_stages=4):
                    T.copy(A[number % rows * 128, k * 64], a)
                    T.copy(B[number // rows * 128, k * 64], b)
                    T.gemm(a, b, c, transpose_B=True)
                T.copy(c, C[number % rows * 128, number // rows * 128])

    return program


def lowered(program):
    traced = tile_dsl.compile(program, target="cuda:sm_90a").program
    return traced, lower_program(traced, Target("cuda", "sm_90a"), Assumptions((True,) * 3), Options())


@pytest.fixture
def small_clusters():
    with mock.patch.multiple(multicast, LEAST_MULTICAST_BLOCKS=2, LEAST_MULTICAST_ITERATIONS=0):
        yield


def run(program, device, workers=2, m=384, n=256, k=328):
    a, b = (torch.randint(-2, 3, (rows, k), device=device).half() for rows in (m, n))
    c = torch.zeros(m, n, dtype=torch.float16, device=device)
    tile_dsl.compile(program)(a, b, c, workers)
    return a.float(), b.float(), c.float()


def test_only_a_lone_warpgroup_whose_tiles_are_independent_gets_a_second():
    threads = [
        lowered(each)[1].kernels[0].threads for each in (persistent(), persistent(carries=True), persistent(256))
    ]
    assert threads == [384, 160, 288]


@pytest.mark.parametrize(
    ("sizes", "is_paired"),
    [
        ({}, True),
        ({"K": 4096}, False),  # its rows start at cache lines
        ({"workers": 131}, False),
        ({"workers": 8}, False),
        ({"M": 2048, "N": 1024, "K": 72}, False),
    ],
)
def test_a_launch_has_clusters_where_they_pay(sizes, is_paired):
    program, result = lowered(persistent())
    values = {"M": 4096, "N": 4096, "K": 4104, "workers": 132} | sizes
    known = {var: values[var.name] for var in (*program.symbols, program.parameters[-1])}
    assert evaluate(result.kernels[0].paired, known) == is_paired


@pytest.mark.parametrize(("depth", "is_paired"), [(4096, True), (2048, False)])
def test_deep_tiles_that_memory_places_get_clusters(depth, is_paired):
    @T.prim_func
    def program(A: T.Tensor((4096, depth), T.float16), Tops: T.Tensor((264,), T.int32), C: T.Tensor((264, 128, 128))):
        with T.Kernel(132, threads=256) as worker:
            a, c = T.alloc_shared((128, 64), T.float16), T.alloc_fragment((128, 128), T.float32)
            for number in T.serial(worker, 264, 132):
                top = Tops[number]
                T.clear(c)
                for k in T.Pipelined(depth // 64, num_stages=4):
                    T.copy(A[top, k * 64], a)
                    T.gemm(a, a, c, transpose_B=True)
                T.copy(c, C[number, :, :])

    assert evaluate(lowered(program)[1].kernels[0].paired, {}) == is_paired


@on_hopper
@pytest.mark.parametrize("workers", [1, 2, 4])
def test_blocks_that_fall_out_of_step_load_for_themselves(device, small_clusters, workers):
    a, b, c = run(persistent(shrinks=True), device, workers)
    assert torch.equal(c[:, :128], a @ b[:128].T)
    assert torch.equal(c[:, 128:], a[:, :320] @ b[128:, :320].T)


@pytest.mark.backends("emulator")
@pytest.mark.parametrize(
    ("dropped", "report"),
    [
        (
            lambda call: call.function == "mbarrier_wait" and "ready" in call.arguments[0].buffer.name,
            "of the peer block|all its 1 arrivals",
        ),
        (lambda call: call.function == "fence_mbarrier_init", "its peer's mbarrier at byte \\d+ before it is known"),
    ],
    ids=["the wait for the peer", "the fence"],
)
def test_the_sanitizer_sees_a_missing_step(device, small_clusters, monkeypatch, tmp_path, dropped, report):
    made = producer.call
    monkeypatch.setenv("TILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        producer, "call", lambda *given: Intrinsic("allow_next_grid", ()) if dropped(call := made(*given)) else call
    )
    with pytest.raises(tile_dsl.TileError, match=report):
        run(persistent(256), device, m=256)
