"""Unaligned rows, rows that a table names, neighbours, and operands in the wrong order: right, and by the wide way."""

import itertools
import re
from functools import partial

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

pytestmark = pytest.mark.backends("emulator", "cuda:sm_90a")


def integers(*shape, device, dtype=torch.float16):
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def source_of(kernel, *arguments):
    return kernel.compile(*arguments).get_kernel_source()


def remarks_of(kernel, *arguments):
    return [remark.message for remark in kernel.compile(*arguments).remarks()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8, torch.float32])
def test_shifted_rows_are_read_in_aligned_chunks(device, dtype):
    @tile_dsl.jit
    def shifted(X, by: T.int32):
        X: T.Tensor((9, 203), X.dtype)
        Y = T.empty((9, 256), X.dtype)
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(9, 256):
                Y[i, j] = X[i, j + by]
        return Y

    x = integers(9 * 203 + 1, device=device, dtype=dtype)[1:].view(9, 203)
    for by in (-21, -1, 0, 3, 16, 202, 300):
        assert torch.equal(shifted(x, by), torch.nn.functional.pad(x, (32, 400))[:, 32 + by : 288 + by])
    assert "load_chunks" in source_of(shifted, x, 0)


@tile_dsl.jit
def matmul(A, B, transposed):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((K, M) if transposed[0] else (M, K), A.dtype)
    B: T.Tensor((N, K) if transposed[1] else (K, N), A.dtype)
    C = T.empty((M, N), A.dtype)
    with T.Kernel(1, threads=128):
        a = T.alloc_shared((32, 64) if transposed[0] else (64, 32), A.dtype)
        b = T.alloc_shared((64, 32) if transposed[1] else (32, 64), A.dtype)
        c = T.alloc_fragment((64, 64), T.float32)
        T.clear(c)
        for k in T.Pipelined(T.ceildiv(K, 32), num_stages=3):
            T.copy(A[k * 32, 0] if transposed[0] else A[0, k * 32], a)
            T.copy(B[0, k * 32] if transposed[1] else B[k * 32, 0], b)
            T.gemm(a, b, c, transpose_A=transposed[0], transpose_B=transposed[1])
        T.copy(c, C[0, 0])
    return C


def test_unaligned_operands_are_pipelined_and_never_mixed_with_their_neighbours(device):
    a, b = integers(61, 131, device=device), integers(131, 59, device=device)
    a[1], b[:, 58] = torch.inf, torch.nan
    torch.testing.assert_close(
        matmul(a, b, (False, False)), (a.float() @ b.float()).half(), rtol=0, atol=0, equal_nan=True
    )
    assert "copy_chunk_async" in source_of(matmul, a, b, (False, False))
    assert not any("not pipelined" in remark for remark in remarks_of(matmul, a, b, (False, False)))


@pytest.mark.parametrize("transposed", list(itertools.product((False, True), repeat=2)))
def test_tf32_takes_wgmma_in_every_layout(device, transposed, request):
    request.addfinalizer(partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision("high")
    a, b = (integers(*shape, device=device, dtype=torch.float32) for shape in ((60, 136), (136, 56)))
    given = [x.T.contiguous() if turned else x for x, turned in zip((a, b), transposed, strict=True)]
    assert torch.equal(matmul(*given, transposed).double(), a.double() @ b.double())
    assert "Wgmma" in source_of(matmul, *given, transposed) and not remarks_of(matmul, *given, transposed)


@tile_dsl.jit
def scatter_add(Out, Index, X):
    width = T.const("width")
    X: T.Tensor((64, width), X.dtype)
    Out: T.Tensor((5, width), X.dtype)
    Index: T.Tensor((64,), T.int32)
    with T.Kernel(4, threads=64) as block:
        for i, j in T.Parallel(16, width):
            T.atomic_add(Out[Index[block * 16 + i], j], X[block * 16 + i, j])


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 64), (torch.bfloat16, 64), (torch.float16, 64), (torch.float16, 63)]
)
def test_a_row_is_added_by_vector_atomics_unless_it_is_unaligned(device, dtype, width):
    index, x = torch.randint(-1, 6, (64,), device=device).int(), integers(64, width, device=device, dtype=dtype)
    out = torch.zeros(5, width, device=device, dtype=dtype)
    scatter_add(out, index, x)
    assert torch.equal(out, torch.stack([x[index == row].float().sum(0) for row in range(5)]).to(dtype))
    assert ("atomic_add_vector" in source_of(scatter_add, out, index, x)) == (width == 64)
    assert len(remarks_of(scatter_add, out, index, x)) == (width != 64)


def test_fragments_and_strided_vectors_are_loaded_ahead(device):
    @tile_dsl.jit
    def gated_sum(X, G, H):
        X: T.Tensor((160, 64), T.float16)
        G: T.Tensor((160, 3), T.float32)
        H: T.Tensor((160, 3), T.float16)
        Y = T.empty((32, 64), T.float32)
        with T.Kernel(1, threads=128):
            x, y = T.alloc_fragment((32, 64), T.float32), T.alloc_fragment((32, 64), T.float32)
            g, h = T.alloc_shared((32,), T.float32), T.alloc_shared((32,), T.float16)
            T.clear(y)
            for k in T.Pipelined(5, num_stages=2):
                T.copy(X[k * 32, 0], x)
                T.copy(G[k * 32 : k * 32 + 32, 1], g)
                T.copy(H[k * 32 : k * 32 + 32, 2], h)
                for i, j in T.Parallel(32, 64):
                    y[i, j] += x[i, j] * g[i] + h[i]
            T.copy(y, Y)
        return Y

    x, g, h = integers(160, 64, device=device), integers(160, 3, device=device).float(), integers(160, 3, device=device)
    assert torch.equal(gated_sum(x, g, h), (x * g[:, 1:2] + h[:, 2:]).view(5, 32, 64).sum(0))
    source = source_of(gated_sum, x, g, h)
    assert all(word in source for word in ("X_ahead", "copy_async<4>", "H_ahead")) and not remarks_of(
        gated_sum, x, g, h
    )


@pytest.mark.parametrize(("rows", "columns", "is_in_one_warp"), [(8, 128, True), (8, 256, True), (1, 1024, False)])
def test_a_neighbour_comes_by_shuffles_if_the_warp_holds_it(device, rows, columns, is_in_one_warp):
    @tile_dsl.jit
    def differences(X):
        X: T.Tensor((rows, columns), T.float32)
        Y = T.empty((rows, columns), T.float32)
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((rows, columns), T.float32)
            T.copy(X, x)
            for i, j in T.Parallel(rows, columns):
                Y[i, j] = x[i, j ^ 1] - T.if_then_else(j > 0, x[i, j - 1], 0.0)
        return Y

    x = torch.randn(rows, columns, device=device)
    assert torch.equal(differences(x), x.view(rows, -1, 2).flip(2).flatten(1) - torch.nn.functional.pad(x, (1, -1)))
    assert bool(remarks_of(differences, x)) != is_in_one_warp


@pytest.mark.parametrize(
    ("dtype", "width", "shift", "widest"),
    [(torch.float32, 64, 0, 4), (torch.float16, 64, 0, 4), (torch.float32, 64, 2, 2), (torch.float32, 63, 0, 0)],
)
def test_additions_to_neighbours_are_one_instruction_where_aligned(device, dtype, width, shift, widest):
    @tile_dsl.jit
    def scatter(X, Rows, Y):
        X: T.Tensor((8, 64), X.dtype)
        Rows: T.Tensor((8,), T.int32)
        Y: T.Tensor((5, width), X.dtype)
        with T.Kernel(2, threads=64):
            for i, j in T.Parallel(8, 16):
                T.atomic_addx4(Y[Rows[i], j * 4 + shift], X[i, j * 4])
            thread = T.get_thread_binding()
            if thread < 16:
                T.atomic_addx4(Y[4, thread * 4 + shift], X[0, thread * 4])

    x, rows = integers(8, 64, device=device, dtype=dtype), torch.tensor([0, 3, 3, -1, 5, 1, 3, 2], device=device)
    wanted = torch.zeros(7, 66, device=device, dtype=dtype)
    wanted[:, shift : 64 + shift].index_add_(0, torch.cat([rows, rows.new_tensor([4])]) % 7, 2 * torch.cat([x, x[:1]]))
    scatter(x, rows.int(), y := torch.zeros(5, width, device=device, dtype=dtype))
    assert torch.equal(y, wanted[:5, :width])
    found = re.findall(r"atomic_add_vector<(\d)>", source_of(scatter, x, rows.int(), y))
    assert max(map(int, found), default=0) == widest
