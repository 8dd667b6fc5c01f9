"""Tiles that hang over a tensor's end are loaded in part, and their padding is zero all the same."""

import re

import pytest
import torch
import torch.nn.functional as F

import tile_dsl
import tile_dsl.language as T

pytestmark = pytest.mark.backends("emulator", "cuda:sm_90a")


@tile_dsl.jit
def padded_matmul(A, B, workers: T.int32, width: int, is_k_major: bool, writes: bool = False):
    """It keeps the padding's results too. A block takes inner and outer tiles by turns."""
    M, N, K = T.dynamic("M, N, K")
    A: T.Tensor((M, K) if is_k_major else (K, M), T.float16)
    B: T.Tensor((N, K) if is_k_major else (K, N), T.float16)
    rows, columns = T.ceildiv(M, 128), T.ceildiv(N, width)
    C = T.empty((rows * 128, columns * width), T.float32)
    with T.Kernel(workers, threads=256) as worker:
        a = T.alloc_shared((128, 64) if is_k_major else (64, 128), T.float16)
        b = T.alloc_shared((width, 64) if is_k_major else (64, width), T.float16)
        c = T.alloc_fragment((128, width), T.float32)
        for number in T.serial(worker, rows * columns, workers):
            top, left = number % rows * 128, number // rows * width
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, 64), num_stages=3):
                T.copy(A[top, k * 64] if is_k_major else A[k * 64, top], a)
                T.copy(B[left, k * 64] if is_k_major else B[k * 64, left], b)
                if writes:
                    for i, j in T.Parallel(*b.shape):
                        b[i, j] += 1
                T.gemm(a, b, c, transpose_A=not is_k_major, transpose_B=is_k_major)
            T.copy(c, C[top, left])
    return C


def check(device, m, n, k, workers, width, is_k_major, writes=False):
    a, b = (torch.randint(1, 4, (rows, k), device=device).half() for rows in (m, n))
    given = [each if is_k_major else each.T.contiguous() for each in (a, b)]
    found = padded_matmul(*given, workers, width, is_k_major, writes)
    padded = F.pad(a, (0, 0, 0, -m % 128)), F.pad(b, (0, 0, 0, -n % width)) + writes
    assert torch.equal(found.double(), padded[0].double() @ padded[1].double().T)
    return padded_matmul.compile(*given, workers, width, is_k_major, writes).get_kernel_source()


@pytest.mark.parametrize(("width", "is_k_major"), [(128, True), (128, False), (96, False), (80, False)])
def test_padding_stays_zero_between_whole_tiles(device, width, is_k_major):
    for m, n in [(129, 131) if is_k_major else (136, width + 8), (248, 2 * width - 24), (192, 64)]:
        source = check(device, m, n, 456, 1, width, is_k_major)
    assert "A_edge_map" in source and "B_edge_map" in source


def test_a_tile_that_the_block_changes_is_loaded_whole(device):
    assert "B_edge_map" not in check(device, 100, 72, 384, 1, 128, True, writes=True)


def test_paired_blocks_agree_on_what_they_share(device):
    """Their rows straddle cache lines. With an odd number of rows of tiles, they share some tiles and not others."""
    assert re.search(r"tma_multicast\(.*B_edge_map", check(device, 300, 7000, 456, 80, 128, True))
