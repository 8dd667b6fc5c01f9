"""A tile whose rows run through several axes of a tensor is loaded and stored by TMA."""

import pytest
import torch
import torch.nn.functional as F

import tile_dsl
import tile_dsl.language as T
from tests.faults.tensors import assert_exact, guarded, integers

HEIGHT, WIDTH, DEPTH = 11, 21, 64


def shifted_matmul(down, along, ends=None, is_column_major=False):
    """Each pixel sums its own product and those of two on its diagonal, one of which is before the image."""
    rows = down * along

    def pixel(i):
        return (i % down, i // down) if is_column_major else (i // along, i % along)

    @T.prim_func
    def program(
        X: T.Tensor((HEIGHT, WIDTH, DEPTH), T.float16),
        W: T.Tensor((DEPTH, 64), T.float16),
        Y: T.Tensor((HEIGHT, WIDTH, 64), T.float16),
    ):
        across = T.ceildiv(WIDTH, along)
        with T.Kernel(2, threads=128) as worker:
            x, w = T.alloc_shared((rows, DEPTH), T.float16), T.alloc_shared((DEPTH, 64), T.float16)
            y = T.alloc_fragment((rows, 64), T.float32)
            T.copy(W, w)
            for tile in T.serial(worker, T.ceildiv(HEIGHT, down) * across, 2):
                top, left = tile // across * down, tile % across * along
                T.clear(y)
                for shift in T.Pipelined(3, num_stages=2):
                    for i, j in T.Parallel(rows, DEPTH):
                        row, column = top + shift - 1 + pixel(i)[0], left + shift - 1 + pixel(i)[1]
                        if ends is None:
                            x[i, j] = X[row, column, j]
                        else:
                            x[i, j] = T.if_then_else(row < ends[0] and column <= ends[1] - 1, X[row, column, j], 0)
                    T.gemm(x, w, y)
                for i, j in T.Parallel(rows, 64):
                    Y[top + pixel(i)[0], left + pixel(i)[1], j] = y[i, j]

    return program


# The arguments, and whether TMA loads and stores.
CASES = [
    ((8, 8), True, True),
    ((2, 32), True, True),
    ((16, 4), True, True),
    ((8, 24), True, False),  # a warp's 16 rows are no box
    ((4, 16, (9, 18)), True, True),
    ((4, 16, None, True), False, False),
]


@pytest.mark.backends("emulator", "emulator:sm_80", "cuda")
@pytest.mark.parametrize("arguments", [case[0] for case in CASES], ids=str)
def test_values_are_exact(device, arguments):
    x, w = integers(HEIGHT, WIDTH, DEPTH, device=device), integers(DEPTH, 64, device=device)
    height, width = (arguments[2:] and arguments[2]) or (HEIGHT, WIDTH)
    products = F.pad(x[:height, :width].float() @ w.float(), (0, 0, 1, WIDTH + 1 - width, 1, HEIGHT + 1 - height))
    x[height:], x[:, width:] = torch.nan, torch.nan
    tile_dsl.compile(shifted_matmul(*arguments))(x, w, y := guarded(HEIGHT, WIDTH, 64, dtype=x.dtype, device=device))
    assert_exact(y, sum(products[shift : shift + HEIGHT, shift : shift + WIDTH] for shift in range(3)))


@pytest.mark.parametrize(("arguments", "loads", "stores"), CASES, ids=str)
def test_only_boxes_use_tma(arguments, loads, stores):
    source = tile_dsl.compile(shifted_matmul(*arguments), target="cuda:sm_90a").get_kernel_source()
    assert (", X_map," in source, "tma_store(Y_map" in source) == (loads, stores)
