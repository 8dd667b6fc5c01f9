"""No barrier orders ordinary accesses to a tile before TMA's refill of it: that takes a proxy fence."""

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tests.faults.tensors import integers, matmul
from tests.stress.refills import HAND_OVERS, by_hand, row_sums, thin_gemm

pytestmark = pytest.mark.backends("emulator", "cuda")


def same(actual, expected):
    return torch.equal(actual.cpu().double(), expected.cpu().double())


def fences_after_set_up(kernel):
    """Up to the last release of a stage. The epilogue fences its own staging."""
    source = kernel.get_kernel_source().partition("wait_for_previous_grid")[2]
    return source.rpartition("mbarrier_arrive(")[0].count("fence_proxy_async()")


@pytest.mark.parametrize("stages", [1, 3])
def test_a_stage_that_ldmatrix_reads_is_fenced_once_before_its_release(device, stages):
    a, b = integers(32, 160, device=device), integers(128, 160, device=device)
    assert same(thin_gemm(a, b, stages), matmul(a, b.T))
    assert fences_after_set_up(thin_gemm.compile(a, b, stages)) == 1


def test_a_stage_that_only_wgmma_reads_is_not_fenced(device):
    a, b = integers(64, 160, device=device), integers(128, 160, device=device)
    assert same(thin_gemm(a, b, 2, 64, 128), matmul(a, b.T))
    kernel = thin_gemm.compile(a, b, 2, 64, 128)
    assert fences_after_set_up(kernel) == 0


@pytest.mark.parametrize("stages", [1, 2])
def test_stages_of_plain_loads_are_fenced_in_a_persistent_loop(device, stages):
    x, scale = (integers(*shape, dtype=torch.float32, device=device) for shape in [(96, 192), (96, 64)])
    assert same(row_sums(x, scale, stages, 2), x.view(96, 3, 64).sum(1).flip(1) * scale)


def test_a_stage_that_a_matmul_and_plain_loads_both_read_is_fenced(device):
    @tile_dsl.jit
    def program(A: T.Tensor((64, 128), T.float16), B: T.Tensor((128, 64), T.float16)):
        C = T.empty((64, 64), T.float32)
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), T.float16), T.alloc_shared((32, 64), T.float16)
            c, first = T.alloc_fragment((64, 64)), T.alloc_fragment((64, 64))
            T.clear(c)
            T.clear(first)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(A[0, step * 32], a)
                T.copy(B[step * 32, 0], b)
                for i, j in T.Parallel(64, 64):
                    first[i, j] += b[0, j]
                T.gemm(a, b, c)
            for i, j in T.Parallel(64, 64):
                C[i, j] = c[i, j] + first[i, j]
        return C

    a, b = integers(64, 128, device=device), integers(128, 64, device=device)
    assert same(program(a, b), matmul(a, b) + b[::32].cpu().float().sum(0))


@pytest.mark.parametrize("hand_over", HAND_OVERS)
def test_a_tile_handed_back_by_hand_is_fenced(device, hand_over):
    x = integers(32, 192, dtype=torch.float32, device=device)
    assert same(by_hand(x, hand_over), x.view(32, 3, 64).sum(1).flip(1))


def test_one_roles_writes_reach_anothers_matmul_across_the_blocks_barrier(device):
    @tile_dsl.jit
    def program(A: T.Tensor((64, 32), T.float16), B: T.Tensor((32, 64), T.float16)):
        C = T.empty((64, 64), T.float32)
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((64, 32), T.float16), T.alloc_shared((32, 64), T.float16)
            c, done = T.alloc_fragment((64, 64)), T.alloc_barrier(128)
            with T.ws(1):
                T.copy(A, a)
                T.copy(B, b)
            T.sync_threads()
            with T.ws(0):
                T.gemm(a, b, c, clear_accum=True)
                T.copy(c, C)
                T.barrier_arrive(done)
        return C

    a, b = integers(64, 32, device=device), integers(32, 64, device=device)
    assert same(program(a, b), matmul(a, b))
