"""Loops that GCC 12 vectorises wrongly, unless it is kept from them."""

import pytest
import torch

import tile_dsl
import tile_dsl.language as T


@tile_dsl.jit
def with_earlier_rows(X, reach: int, is_spelt_out: bool):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), T.float32)
    Y = T.empty((M, N), T.float32)
    with T.Kernel(1, threads=32):
        x, y = T.alloc_shared((M, N), T.float32), T.alloc_shared((M, N), T.float32)
        T.copy(X, x)
        for i in T.Parallel(M):
            for j in list(range(N)) if is_spelt_out else T.serial(N):
                if i < reach:
                    y[i, j] = x[i, j]
                else:
                    y[i, j] = x[i - reach, j] + x[i, j]
        T.copy(y, Y)
    return Y


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(("width", "reach", "is_spelt_out"), [(4, 2, False), (5, 4, True)])
def test_neighbours_loaded_under_one_condition(device, width, reach, is_spelt_out):
    x = torch.randn(10, width)
    expected = x + torch.cat([torch.zeros(reach, width), x[:-reach]])
    assert torch.equal(with_earlier_rows(x, reach, is_spelt_out), expected)
