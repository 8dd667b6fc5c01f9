"""Parallel loops that gather rows of a tensor into a shared tile are pipelined."""

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tests.faults.tensors import assert_exact, guarded, integers, matmul

HALF = T.float16


def gathered_matmul(stages, rows=32):
    @T.prim_func
    def program(
        A: T.Tensor((96, 64), HALF),
        B: T.Tensor((2, 50, 72), HALF),
        Picks: T.Tensor((96,), T.int32),
        C: T.Tensor((64, 64)),
    ):
        with T.Kernel(1, threads=128):
            a, b, c = T.alloc_shared((rows, 64), HALF), T.alloc_shared((rows, 64), HALF), T.alloc_fragment((64, 64))
            T.clear(c)
            for step in T.Pipelined(3, num_stages=stages):
                for k, i in T.Parallel(rows, 64):
                    if k % 5 != step:
                        a[k, i] = A[step * rows + k, i]
                    else:
                        a[k, i] = 0
                for k, j in T.Parallel(rows, 64):
                    pick = Picks[step * rows + k]
                    b[k, j] = T.if_then_else(pick != 7, B[1, pick, j + 16], 0)
                T.gemm(a, b, c, transpose_A=True)
            T.copy(c, C)

    return program


@pytest.mark.backends("emulator", "emulator:sm_80", "cuda")
def test_masked_and_missing_rows_and_columns_are_zeros(device):
    a, b = integers(96, 64, device=device), integers(2, 50, 72, device=device)
    position = torch.arange(96, device=device)
    picks = position * 7 % 60 - 7
    tile_dsl.compile(gathered_matmul(2))(a, b, picks.int(), c := guarded(64, 64, device=device))
    picked = torch.nn.functional.pad(b[1, :, 16:], (0, 8, 0, 10))[picks] * (picks != 7)[:, None]
    assert_exact(c, matmul((a * (position % 32 % 5 != position // 32)[:, None]).T, picked))


@pytest.mark.parametrize(("stages", "rows", "is_pipelined"), [(3, 32, True), (8, 128, False)])
def test_they_are_copied_ahead_if_the_stages_fit(stages, rows, is_pipelined):
    source = tile_dsl.compile(gathered_matmul(stages, rows), target="cuda:sm_90a").get_kernel_source()
    assert source.count("copy_async<16>") == 2 * stages * is_pipelined
