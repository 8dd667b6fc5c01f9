"""A deep matmul takes its operands in slices, where a thread would hold whole rows of them."""

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tests.faults.tensors import integers

pytestmark = pytest.mark.backends("triton:gfx1100", "triton")
ROWS, COLUMNS, DEPTH = 13, 27, 104  # in tiles of 16, 32 and 128


def deep_matmul(transposed=False, change="none"):
    def stored(*shape):
        return shape[::-1] if transposed else shape

    @T.prim_func
    def program(
        A: T.Tensor((2, *stored(ROWS, DEPTH))), B: T.Tensor(stored(DEPTH, COLUMNS)), C: T.Tensor((ROWS, COLUMNS))
    ):
        with T.Kernel(1, threads=512):
            a, b = T.alloc_shared(stored(16, 128)), T.alloc_shared(stored(128, 32))
            c = T.alloc_fragment((16, 32))
            T.copy(B[0, 0], b)
            if change == "operand":
                for i, j in T.Parallel(*b.shape):
                    b[i, j] *= 2
            T.fill(c, 1)
            for iteration in T.serial(2):
                if change == "branch":
                    if iteration == 0:
                        T.copy(A[iteration, 0, 0], a)
                else:
                    T.copy(A[iteration, 0, 0], a)
                T.gemm(a, b, c, transpose_A=transposed, transpose_B=transposed, clear_accum=change == "clear")
            T.copy(c, C[0, 0])

    return program


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("change", ["none", "clear", "operand", "branch"])
def test_only_operands_that_still_equal_their_source_are_sliced(device, transposed, change):
    a, b = integers(2, ROWS, DEPTH, device=device).float(), integers(DEPTH, COLUMNS, device=device).float()
    expected = {
        "none": 1 + a.sum(0) @ b,
        "clear": a[1] @ b,
        "operand": 1 + 2 * a.sum(0) @ b,
        "branch": 1 + 2 * a[0] @ b,
    }
    kernel = tile_dsl.compile(deep_matmul(transposed, change), out_idx=[2])
    assert torch.equal(kernel(*(each.mT.contiguous() if transposed else each for each in (a, b))), expected[change])
    source = tile_dsl.compile(deep_matmul(transposed, change), target="hip:gfx1100").get_kernel_source()
    assert ("a_slice" in source) == (change in ("none", "clear"))


def test_a_card_with_float32_matrix_instructions_takes_the_whole_depth(backend):
    assert "a_slice" not in tile_dsl.compile(deep_matmul(), target="hip:gfx942").get_kernel_source()
