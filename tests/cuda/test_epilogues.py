"""The end of a kernel: its stores are wide and in flight together, and another block runs meanwhile."""

import re

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tests.faults.tensors import integers
from tests.stress import short_loops
from tile_dsl.backends.cuda.memory import store_waits
from tile_dsl.runtime.precompilation import precompiling
from tile_dsl.transforms.integers import IntegerArithmetic

pytestmark = pytest.mark.backends("emulator", "cuda:sm_90a")


def assert_exact(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_a_short_loop_leaves_room_for_a_second_block(device):
    a, b = integers(150, 64, device=device), integers(320, 64, device=device)
    assert_exact(short_loops.five_products(a, b), short_loops.five_products_reference(a, b).half())
    source = short_loops.five_products.compile(a, b).get_kernel_source()
    assert "TILE_KERNEL(256, 2)" in source and "stage < 3" not in source
    assert "load_vector<8>(&result_in" in source and "load(&result[" not in source


@pytest.mark.parametrize("count", [3, 1021])
def test_a_guarded_load_reads_nothing_that_its_condition_excludes(count, device):
    @tile_dsl.jit
    def padded(X, count: T.int32):
        X: T.Tensor((1024,), T.float16)
        Y = T.empty((2048,), T.float16)
        with T.Kernel(1, threads=128):
            x = T.alloc_shared((1024,), T.float16)
            T.copy(X, x)
            for i in T.Parallel(2048):
                if i < count:
                    Y[i] = x[i]
                else:
                    Y[i] = 1
        return Y

    x = integers(1024, device=device)
    assert_exact(padded(x, count), torch.cat([x[:count], x.new_ones(2048 - count)]))


def test_an_epilogue_waits_only_for_the_stores_that_it_overwrites(device):
    a, b = integers(4, 64, 16, device=device), integers(16, 128, device=device)
    results = short_loops.overwritten_results(a, b, 4)
    for found, wanted in zip(results, short_loops.overwritten_results_reference(a, b), strict=True):
        assert_exact(found, wanted.half())
    source = short_loops.overwritten_results.compile(a, b, 4).get_kernel_source()
    assert re.findall(r"tma_wait<(\d+)>", source) == ["5"] * 3


@pytest.mark.backends("emulator")
def test_the_sanitizer_sees_a_wait_that_is_one_group_short(device, monkeypatch, tmp_path):
    monkeypatch.setenv("TILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store_waits, "atoms_of", lambda *_: 2.5)
    with pytest.raises(tile_dsl.TileError, match="race"):
        short_loops.overwritten_results(integers(3, 64, 16, device=device), integers(16, 128, device=device), 3)


@pytest.mark.parametrize("is_known", [True, False])
def test_two_stores_to_one_tensor_are_vectors_if_they_cannot_meet(is_known, device):
    @tile_dsl.jit
    def halves(X, Y, gap: T.int32):
        X: T.Tensor((8, 128), T.float16)
        Y: T.Tensor((8, 256), T.float16)
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(8, 128):
                Y[i, j] = X[i, j]
                Y[i, j + (128 if is_known else 128 * gap)] = -X[i, j]

    x, y = integers(8, 128, device=device), torch.zeros(8, 256, dtype=torch.float16, device=device)
    halves(x, y, 0)
    assert_exact(y, torch.cat([x, -x] if is_known else [-x, 0 * x], 1))
    assert ("tile::store(&Y" in halves.compile(x, y, 0).get_kernel_source()) != is_known


def test_long_indices_keep_tma(device, monkeypatch):
    """A count from memory makes a large tensor's indices long, along its rows too."""
    monkeypatch.setattr(IntegerArithmetic, "needs_long_indices", lambda *_: True)

    @tile_dsl.jit
    def counted(A, B, Count, workers: T.int32):
        M, N = T.dynamic("M, N")
        A: T.Tensor((M, 32), T.float16)
        B: T.Tensor((32, N), T.float16)
        Count: T.Tensor((1,), T.int32)
        C = T.empty((M, N), T.float16)
        with T.Kernel(workers, threads=128) as worker:
            a, b = T.alloc_shared((64, 16), T.float16), T.alloc_shared((16, 64), T.float16)
            c, rows = T.alloc_fragment((64, 64), T.float32), T.max(Count[0], 1)
            for number in T.serial(worker, rows * T.ceildiv(N, 64), workers):
                top, left = number % rows * 64, number // rows * 64
                T.clear(c)
                for k in T.Pipelined(2, num_stages=2):
                    T.copy(A[top, k * 16], a)
                    T.copy(B[k * 16, left], b)
                    T.gemm(a, b, c)
                T.copy(c, C[top, left])
        return C

    a, b, needs = integers(100, 32, device=device), integers(32, 136, device=device), []
    given = a, b, torch.tensor([2], dtype=torch.int32, device=device), 2
    with precompiling(needs.append):
        counted(*given)
    assert_exact(counted(*given), (a.double() @ b.double()).half())
    source = needs[0].compiler.lower(needs[0].target, needs[0].assumptions).source
    assert "i64 left" in source and source.count("tma_load(") >= 2 and "B_map" in source and "tma_store(" in source
