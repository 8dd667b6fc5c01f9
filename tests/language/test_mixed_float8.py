"""The operands of a matmul may be the two kinds of FP8, in any order and wherever they are held."""

import pytest
import torch

import tile_dsl
import tile_dsl.language as T


@tile_dsl.jit
def product(A, B, transpose_a: bool, transpose_b: bool, allocate_a):
    A: T.Tensor((64, 64), A.dtype)
    B: T.Tensor((64, 64), B.dtype)
    C = T.empty((64, 64), T.float32)
    with T.Kernel(1, threads=128):
        a, b = allocate_a((64, 64), A.dtype), T.alloc_shared((64, 64), B.dtype)
        c = T.alloc_fragment((64, 64), T.float32)
        T.copy(A, a)
        T.copy(B, b)
        T.gemm(a, b, c, transpose_a, transpose_b, clear_accum=True)
        T.copy(c, C)
    return C


@pytest.mark.parametrize(
    ("left", "right", "transposed", "allocate_a"),
    [
        (torch.float8_e4m3fn, torch.float8_e5m2, (False, False), T.alloc_shared),
        (torch.float8_e5m2, torch.float8_e4m3fn, (True, False), T.alloc_fragment),
    ],
)
def test_each_operand_is_read_in_its_own_format(device, left, right, transposed, allocate_a):
    a, b = (torch.randint(-6, 7, (64, 64)) / 4 for _ in range(2))
    found = product(a.to(device, left), b.to(device, right), *transposed, allocate_a)
    assert torch.equal(found.cpu(), (a.T if transposed[0] else a) @ b)
