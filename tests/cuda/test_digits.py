"""Subscripts that are the digits of one number are not divided out, and their near misses keep their meaning."""

import itertools

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

PLACES = {
    "three digits": lambda r, B, L, H: (r // (L * H), r // H % L, r % H),
    "two leading digits": lambda r, B, L, H: (r // L, r % L, 1),
    "two trailing digits": lambda r, B, L, H: (1, r // H, r % H),
    "another modulus": lambda r, B, L, H: (r // H, r % H, 0),
    "another number": lambda r, B, L, H: (r // L, (r + 1) % L, 0),
    "swapped": lambda r, B, L, H: (r // (L * H), r % L, r // L % H),
    "from below zero": lambda r, B, L, H: ((r - 3) // L, (r - 3) % L, 0),
}
ROWS = 48


def gather(place, is_strided=False):
    B, L, H, outer, middle = T.dynamic("B, L, H, outer, middle")
    strides = (outer, middle, 8, 1) if is_strided else (L * H * 8, H * 8, 8, 1)

    @T.prim_func
    def program(X: T.StridedTensor((B, L, H, 8), strides, T.float32), Y: T.Tensor((ROWS, 8), T.float32)):
        with T.Kernel(3, threads=32) as block:
            for i, j in T.Parallel(16, 8):
                Y[block * 16 + i, j] = X[(*place(block * 16 + i, B, L, H), j)]

    return tile_dsl.compile(program)


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize(("name", "is_strided"), [*((name, False) for name in PLACES), ("three digits", True)])
def test_digits_address_what_python_does(name, is_strided, device):
    kernel = gather(PLACES[name], is_strided)
    for shape in [(2, 5, 3), (3, 2, 7), (1, 1, 1), (0, 2, 2), (2, 0, 2)]:
        x = torch.randn(shape[0], shape[1] + is_strided, shape[2] + is_strided, 8, device=device)
        x, y = x[:, : shape[1], : shape[2]], torch.ones(ROWS, 8, device=device)
        kernel(x, y)
        expected, inside = torch.zeros_like(y), set(itertools.product(*map(range, shape)))
        for row in range(ROWS if inside else 0):
            if (place := PLACES[name](row, *shape)) in inside:
                expected[row] = x[place]
        assert torch.equal(y, expected), shape


@pytest.mark.parametrize("name", PLACES)
def test_only_digits_need_no_division(name, monkeypatch):
    monkeypatch.setenv("TILE_TARGET", "cuda:sm_90a")
    assert ("floor_" not in gather(PLACES[name]).get_kernel_source()) == ("digits" in name)
