"""The register-blocked matmul: every dtype, transpose, remainder and vector width."""

import ctypes
import itertools
import platform

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tile_dsl.backends import host_compiler

TRANSPOSES = list(itertools.product((False, True), repeat=2))


def every_transpose(m, n, k, dtype, sum_dtype):
    """Multiplies slices in the middle of larger tiles, once to overwrite and once to add."""

    @T.macro
    def multiply(X, Y, case, transpose_a, transpose_b):
        a = T.alloc_shared((96, 96), dtype)
        c = T.alloc_fragment((m + 2, n + 3), sum_dtype)
        b = T.alloc_shared((2, 96, 96), dtype)
        T.copy(X[0, :, :], a)
        T.copy(X, b)
        T.fill(c, 1)
        a_rows, a_columns = (k, m) if transpose_a else (m, k)
        b_rows, b_columns = (n, k) if transpose_b else (k, n)
        for turn in T.serial(2):
            T.gemm(
                a[1 : 1 + a_rows, turn : turn + a_columns],
                b[1, 3 : 3 + b_rows, 5 : 5 + b_columns],
                c[1 : 1 + m, 2 : 2 + n],
                transpose_A=transpose_a,
                transpose_B=transpose_b,
                clear_accum=turn == 0,
            )
        T.copy(c, Y[case, 0, 0])

    @T.prim_func
    def program(X: T.Tensor((2, 96, 96), dtype), Y: T.Tensor((4, m + 2, n + 3), sum_dtype)):
        with T.Kernel(1):
            multiply(X, Y, 0, *TRANSPOSES[0])
            multiply(X, Y, 1, *TRANSPOSES[1])
            multiply(X, Y, 2, *TRANSPOSES[2])
            multiply(X, Y, 3, *TRANSPOSES[3])

    return tile_dsl.compile(program, out_idx=1, target="cpu")


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "sum_dtype"),
    [
        (14, 80, 32, "float32", "float32"),
        (7, 19, 21, "float32", "float32"),
        (13, 72, 24, "float16", "float16"),
        (1, 1, 1, "bfloat16", "float32"),
        (6, 33, 17, "int8", "int32"),
        (5, 40, 9, "float64", "float64"),
    ],
)
def test_matmuls_of_slices_are_exact_and_leave_the_rest_alone(m, n, k, dtype, sum_dtype):
    x = torch.randint(-3, 4, (2, 96, 96))
    expected = torch.ones(4, m + 2, n + 3, dtype=torch.int64)
    for case, (transpose_a, transpose_b) in enumerate(TRANSPOSES):
        a = x[0, 1:, :-1] + x[0, 1:, 1:]
        b = x[1, 3:, 5:]
        expected[case, 1:-1, 2:-1] = (a.T if transpose_a else a)[:m, :k] @ (b.T if transpose_b else b)[:k, :n]
    actual = every_transpose(m, n, k, dtype, sum_dtype)(x.to(getattr(torch, dtype)))
    assert torch.equal(actual.long(), expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx", "-D__AVX512F__"])
@pytest.mark.parametrize("k", [19, 32])  # the second is summed as dot products
def test_other_vector_widths_give_the_same_result(flag, k, tmp_path):
    source = (
        f"#define DEPTH {k}"
        + """
        #include "cpu/gemm.h"
        extern "C" __attribute__((visibility("default"))) void product(float* a, float* b, float* c) {
          static tile::u8 scratch[1 << 16];
          tile::gemm<float, 13, 27, DEPTH, false, true>(tile::matrix<DEPTH>(a), tile::matrix<DEPTH>(b),
                                                        tile::matrix<27>(c), true, scratch);
        }
    """
    )
    library = tmp_path / "product.so"
    library.write_bytes(host_compiler.build_library(source, flags=["-O3", flag]))
    a, b, c = (torch.randint(-3, 4, shape).float() for shape in [(13, k), (27, k), (13, 27)])
    ctypes.CDLL(str(library)).product(*(ctypes.c_void_p(tensor.data_ptr()) for tensor in (a, b, c)))
    assert torch.equal(c, a @ b.T)
