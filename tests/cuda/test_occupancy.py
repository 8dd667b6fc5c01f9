"""Threads and resident blocks follow the registers that a program needs."""

import re

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

pytestmark = pytest.mark.backends("emulator", "cuda:sm_90a")


def launch_bounds(kernel):
    return tuple(map(int, re.search(r"TILE_KERNEL\((\d+), (\d+)\)", kernel.get_kernel_source()).groups()))


@tile_dsl.jit
def chained(A, B, asks: bool):
    A: T.Tensor((128, 128), T.float16)
    B: T.Tensor((256, 128), T.float16)
    Y, Top = T.empty((128, 128), T.float32), T.empty((129,), T.float32)
    with T.Kernel(1, threads=128):
        a, b = T.alloc_shared((128, 128), T.float16), T.alloc_shared((128, 128), T.float16)
        scores, y = T.alloc_fragment((128, 128), T.float32), T.alloc_fragment((128, 128), T.float32)
        narrow, top = T.alloc_fragment((128, 128), T.float16), T.alloc_fragment((128,), T.float32)
        T.copy(A, a)
        T.clear(y)
        for step in T.Pipelined(2, num_stages=2):
            T.copy(B[step * 128, 0], b)
            T.gemm(a, b, scores, transpose_B=True, clear_accum=True)
            T.reduce_max(scores, top, dim=1)
            T.copy(scores, narrow)
            T.gemm(narrow, b, y)
        T.copy(y, Y)
        T.copy(top, Top[0])
        Top[128] = 0
        if asks:
            T.atomic_max(Top[128], T.get_thread_binding())
    return Y, Top


@pytest.mark.parametrize("asks", [False, True])
def test_a_block_that_would_spill_gets_more_threads_unless_it_can_tell(device, asks):
    a, b = (torch.randint(-2, 3, (rows, 128), device=device).half() for rows in (128, 256))
    y, top = chained(a, b, asks)
    scores = a.double() @ b.double().T
    assert torch.equal(y.double(), scores @ b.double())
    assert top.tolist() == [*scores[:, 128:].amax(1).tolist(), 127 * asks]
    kernel = chained.compile(a, b, asks)
    assert launch_bounds(kernel)[0] == (160 if asks else 384)
    assert any("runs on 256 threads" in remark.message for remark in kernel.remarks()) != asks


@pytest.mark.parametrize(("count", "blocks"), [(8, 4), (128, 2)])
def test_local_arrays_count_against_resident_blocks(device, count, blocks):
    @tile_dsl.jit
    def sums(X):
        X: T.Tensor((256, 128), T.float16)
        Y = T.empty((count, 128), T.float32)
        with T.Kernel(1, threads=128):
            x, own = T.alloc_shared((count, 128), T.float16), T.alloc_local(count, T.float32)
            thread = T.get_thread_binding()
            T.clear(own)
            for step in T.Pipelined(256 // count, num_stages=2):
                T.copy(X[step * count, 0], x)
                for i in T.unroll(count):
                    own[i] += x[i, thread]
            for i in T.unroll(count):
                Y[i, thread] = own[i]
        return Y

    x = torch.randint(-2, 3, (256, 128), device=device).half()
    assert torch.equal(sums(x), x.float().view(-1, count, 128).sum(0))
    assert launch_bounds(sums.compile(x)) == (160, blocks)
