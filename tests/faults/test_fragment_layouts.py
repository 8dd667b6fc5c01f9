import pytest
import torch

import tile_dsl
import tile_dsl.language as T

from .tensors import assert_exact, guarded, integers, matmul, surrounded


@pytest.mark.parametrize("width", [192, 229])
def test_a_fragment_need_not_divide_among_its_threads(device, width):
    @T.prim_func
    def program(X: T.Tensor((3, width)), Y: T.Tensor((3, width))):
        with T.Kernel(1, threads=128):
            x, first = T.alloc_fragment((3, width)), T.alloc_fragment((width,))
            T.copy(X, x)
            T.copy(X[0, :], first)
            for j in T.Parallel(width):
                first[j] += j
            for i, j in T.Parallel(3, width):
                x[i, j] = x[i, j] * 2 + first[j]
            T.copy(x, Y)

    x = surrounded(integers(3, width, dtype=torch.float32, device=device))
    tile_dsl.compile(program)(x, y := guarded(3, width, device=device))
    assert_exact(y, x * 2 + x[0] + torch.arange(width, device=device))


@pytest.mark.parametrize(("rows", "threads"), [(64, 128), (64, 256), (128, 256)])
def test_a_result_feeds_the_next_matmul_and_two_matmuls_share_an_accumulator(device, rows, threads):
    @T.prim_func
    def program(A: T.Tensor((rows, 64), T.float16), B: T.Tensor((64, 64), T.float16), C: T.Tensor((rows, 64))):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((rows, 64), T.float16), T.alloc_shared((64, 64), T.float16)
            first, second = T.alloc_fragment((rows, 64)), T.alloc_fragment((rows, 64))
            narrow = T.alloc_fragment((rows, 64), T.float16)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, first, clear_accum=True)
            T.copy(first, narrow)
            T.gemm(narrow, b, second, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            T.gemm(a, b, second, transpose_B=True, policy=T.GemmWarpPolicy.FullCol)
            T.copy(second, C)

    a, b = integers(rows, 64, device=device), integers(64, 64, device=device)
    tile_dsl.compile(program)(a, b, c := guarded(rows, 64, device=device))
    assert_exact(c, matmul(matmul(a, b), b) + matmul(a, b.T))


@pytest.mark.parametrize("origin", ["matmul", "copy"])
def test_a_fragment_can_be_sliced_transposed_and_read_in_a_serial_loop(device, origin):
    @T.prim_func
    def program(A: T.Tensor((64, 64), T.float16), Sliced: T.Tensor((24, 32)), Out: T.Tensor((3, 64, 64))):
        with T.Kernel(1, threads=128):
            a, f, g = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64)), T.alloc_fragment((64, 64))
            T.copy(A, a)
            if origin == "matmul":
                T.gemm(a, a, f, clear_accum=True)
            else:
                T.copy(a, f)
            T.copy(f[5:29, 16:48], Sliced)
            for i, j in T.Parallel(64, 64):
                g[i, j] = f[i, j] + 2 * f[j, i]
            T.copy(g, Out[0, :, :])
            for i in T.Parallel(64):
                total = T.alloc_var(T.float32, 0)
                for j in range(64):
                    total += f[i, j]
                    Out[1, i, j] = total
            for row in range(64):
                for j in T.Parallel(64):
                    Out[2, row, j] = f[63 - row, j] - f[3, 7]

    a = integers(64, 64, device=device)
    tile_dsl.compile(program)(a, sliced := guarded(24, 32, device=device), out := guarded(3, 64, 64, device=device))
    f = matmul(a, a) if origin == "matmul" else a.double()
    assert_exact(sliced, f[5:29, 16:48])
    assert_exact(out, torch.stack([f + 2 * f.T, f.cumsum(1), f.flip(0) - f[3, 7]]))


def test_a_result_can_be_added_into_a_shared_tile_in_place(device):
    @T.prim_func
    def program(A: T.Tensor((64, 64), T.float16), Out: T.Tensor((64, 64), T.float16)):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64))
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                a[i, j] += c[i, j]
            T.copy(a, Out)

    a = integers(64, 64, device=device)
    tile_dsl.compile(program)(a, out := guarded(64, 64, dtype=torch.float16, device=device))
    assert_exact(out, matmul(a, a) + a.cpu())
