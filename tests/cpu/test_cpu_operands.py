"""Matmuls read tensors in place and skip padding, and still give what the padded tiles would."""

import itertools

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

TRANSPOSES = list(itertools.product((False, True), repeat=2))


def tile_matmul(m, n, k, dtype, transpose_a=False, transpose_b=True, keeps_b=False):
    """Two sums into one tile, the first overwriting. Each operand starts at (start, start) of a tensor of any size."""
    a_shape, b_shape = (k, m) if transpose_a else (m, k), (n, k) if transpose_b else (k, n)
    sum_dtype = "int32" if dtype == "int8" else "float64" if dtype == "float64" else "float32"
    sizes = T.dynamic("a_rows, a_columns, b_rows, b_columns, a_pitch, a_step, b_pitch, b_step")

    @T.prim_func
    def program(
        A: T.StridedTensor(sizes[:2], sizes[4:6], dtype),
        B: T.StridedTensor(sizes[2:4], sizes[6:], dtype),
        start: T.int32,
        C: T.Tensor((m, n), sum_dtype),
        Kept: T.Tensor(b_shape, dtype),
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared(a_shape, dtype), T.alloc_shared(b_shape, dtype)
            c = T.alloc_fragment((m, n), sum_dtype)
            T.fill(c, 7)
            for step in T.serial(2):
                T.copy(A[start, start], a)
                T.copy(B[start, start], b)
                T.gemm(a, b, c, transpose_A=transpose_a, transpose_B=transpose_b, clear_accum=step == 0)
                if keeps_b:
                    T.copy(b, Kept)
            T.copy(c, C)

    return tile_dsl.compile(program, out_idx=[3, 4], target="cpu")


def padded(matrix, start, shape):
    wide = torch.nn.functional.pad(matrix.double(), (8, 200, 8, 200))
    return wide[8 + start : 8 + start + shape[0], 8 + start : 8 + start + shape[1]]


def check(m, n, k, dtype, transpose_a, transpose_b):
    kernel, generator = tile_matmul(m, n, k, dtype, transpose_a, transpose_b), torch.Generator().manual_seed(0)
    poison = 100 if dtype == "int8" else torch.nan

    def draw(*choices):
        return choices[torch.randint(len(choices), (), generator=generator)]

    def operand(rows, depth, is_depth_first):
        shape, step = (depth, rows) if is_depth_first else (rows, depth), draw(1, 1, 1, 2)
        whole = torch.full((shape[0] + 20, shape[1] * step + 20), poison, dtype=getattr(torch, dtype))
        view = whole[: shape[0], : shape[1] * step : step].copy_(torch.randint(-3, 4, shape, generator=generator))
        if dtype != "int8" and view.numel() and draw(False, False, True):
            view[draw(0, -1), draw(0, -1)] = draw(torch.inf, torch.nan)
        return view

    for _ in range(150):
        depth, start = draw(0, 1, 16, k - 3, k, k + 9), draw(0, 0, 0, 2, -3)
        a = operand(draw(0, 1, 2, 4, m - 1, m, m + 5), depth, transpose_a)
        b = operand(draw(0, 1, 17, n - 1, n, n + 5), draw(depth, depth, 16, k), not transpose_b)
        left, right = padded(a.T if transpose_a else a, start, (m, k)), padded(b if transpose_b else b.T, start, (n, k))
        expected = 2 * (left[:, None] * right).sum(-1)
        torch.testing.assert_close(kernel(a, b, start)[0].double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("transpose_a, transpose_b", TRANSPOSES)
@pytest.mark.parametrize("m, n, k, dtype", [(16, 64, 48, "float32"), (20, 43, 21, "float32"), (8, 36, 32, "bfloat16")])
def test_any_edge_gives_the_matmul_of_the_padded_tiles(m, n, k, dtype, transpose_a, transpose_b):
    check(m, n, k, dtype, transpose_a, transpose_b)


@pytest.mark.parametrize("dtype", ["int8", "float64"])
def test_other_types_of_dot_product(dtype):
    check(5, 20, 32, dtype, False, True)


def test_a_last_block_of_two_rows():
    check(14, 32, 16, "float16", False, False)
    check(26, 32, 16, "float32", False, True)


def test_a_tile_that_is_read_again_is_filled():
    a, b = torch.ones(2, 32), torch.arange(5.0 * 32).view(5, 32)
    assert tile_matmul(4, 8, 32, "float32").get_kernel_source().count("load_operand<true>") == 2
    assert torch.equal(tile_matmul(4, 8, 32, "float32", keeps_b=True)(a, b, 0)[1], padded(b, 0, (8, 32)).float())


def test_a_rows_sum_does_not_depend_on_the_other_rows():
    kernel, a, b = tile_matmul(16, 64, 48, "float32"), torch.randn(16, 48), torch.randn(64, 48)
    together = kernel(a, b, 0)[0]
    assert all(torch.equal(kernel(a[row : row + 1], b, 0)[0][0], together[row]) for row in range(16))
