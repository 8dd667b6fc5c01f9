"""Loops that unpack are vector code, alone or fused with a matmul, and give what one iteration at a time would."""

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

ROWS, COLUMNS = 5, 256


def nibble(packed, n, k):
    return T.cast(packed[n, k // 2] >> (k % 2 * 4), T.int32) & 15


def nibbles(packed):
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2).long()


def elementwise(value, source_dtype, dtype, table_size=16, table_dtype="float32"):
    @T.prim_func
    def program(
        X: T.Tensor((ROWS, COLUMNS), source_dtype),
        Table: T.Tensor((table_size,), table_dtype),
        Y: T.Tensor((ROWS, COLUMNS), dtype),
    ):
        with T.Kernel(1):
            for n, k in T.Parallel(ROWS, COLUMNS):
                Y[n, k] = value(X, Table, n, k)

    kernel = tile_dsl.compile(program, out_idx=[2], target="cpu")
    assert "lanes::store" in kernel.get_kernel_source()
    return kernel


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


BYTES = (torch.arange(ROWS * COLUMNS).view(ROWS, COLUMNS) * 37 % 257 % 256).to(torch.uint8)
K = torch.arange(COLUMNS)


@pytest.mark.parametrize("size, dtype", [(5, "bfloat16"), (16, "float32"), (256, "float16")])
def test_a_table_of_any_size(size, dtype):
    def value(X, Table, n, k):
        return Table[T.min(T.cast(X[n, k], T.int32), size - 1)]

    table = torch.randn(size).to(getattr(torch, dtype))
    found = elementwise(value, "uint8", dtype, size, dtype)(BYTES, table)
    assert_same(found, table[BYTES.long().clamp(max=size - 1)])


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_every_float_of_eight_bits(dtype):
    kernel = elementwise(lambda X, _, n, k: T.cast(X[n, k], T.float32), dtype, "float32")
    x = BYTES.view(getattr(torch, dtype))
    assert_same(kernel(x, torch.zeros(16)), x.float())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_each_narrow_operation_rounds(dtype):
    def value(X, Table, n, k):
        return T.cast(T.cast(X[n, k // 8], T.int32) * 13, dtype) * Table[k // 16] + T.cast(nibble(X, n, k), dtype)

    table = torch.tensor([1e-7, 6e4, torch.nan, -torch.inf, *torch.randn(12)]).to(getattr(torch, dtype))
    expected = (BYTES[:, K // 8].int() * 13).to(table) * table[K // 16] + nibbles(BYTES)[:, :COLUMNS].to(table)
    assert_same(elementwise(value, "uint8", dtype, 16, dtype)(BYTES, table), expected)


def test_small_integers_wrap():
    def value(X, _, n, k):
        return T.if_then_else(X[n, k // 4] < X[n, k ^ 5], X[n, k // 4] * X[n, k], X[n, k] >> T.cast(k % 8, T.int8))

    x = BYTES.view(torch.int8)
    expected = torch.where(x[:, K // 4] < x[:, K ^ 5], x[:, K // 4] * x, x >> (K % 8).to(x))
    assert_same(elementwise(value, "int8", "int8")(x, torch.zeros(16)), expected)


def unpacking_matmul(tokens, dtype, weights_first, keeps_weights=False):
    outputs, size = 13, T.dynamic("size")
    shape = (outputs, tokens) if weights_first else (tokens, outputs)

    @T.prim_func
    def program(
        X: T.Tensor((tokens, 2 * COLUMNS), dtype),
        Packed: T.Tensor((size, COLUMNS), "uint8"),
        Y: T.Tensor(shape, "float32"),
        Kept: T.Tensor((outputs, COLUMNS), dtype),
    ):
        with T.Kernel(1, threads=256):
            x, w = T.alloc_shared((tokens, COLUMNS), dtype), T.alloc_fragment((outputs, COLUMNS), dtype)
            y = T.alloc_fragment(shape, "float32")
            T.fill(y, 7)
            for step in T.serial(2):
                T.copy(X[0, step * COLUMNS], x)
                for n, k in T.Parallel(outputs, COLUMNS):
                    w[n, k] = T.cast(nibble(Packed, n, step * COLUMNS + k) * 37 - 8, dtype)
                T.gemm(*((w, x) if weights_first else (x, w)), y, transpose_B=True, clear_accum=step == 0)
            if keeps_weights:
                T.copy(w, Kept)
            elif weights_first:
                with T.ws(1):  # the block then runs as two coroutines, of which only one may add
                    T.fill(Kept, 0)
            T.copy(y, Y)

    return tile_dsl.compile(program, out_idx=[2, 3], target="cpu")


@pytest.mark.parametrize(
    "tokens, dtype, weights_first, keeps_weights, is_fused",
    [
        (1, "float32", True, False, True),
        (3, "bfloat16", False, False, True),
        (8, "bfloat16", True, False, False),
        (2, "bfloat16", True, True, False),
    ],
)
def test_a_matmul_of_unpacked_weights(tokens, dtype, weights_first, keeps_weights, is_fused):
    kernel = unpacking_matmul(tokens, dtype, weights_first, keeps_weights)
    assert ("add_totals" in kernel.get_kernel_source()) == is_fused
    x = torch.randint(-3, 4, (tokens, 2 * COLUMNS)).to(getattr(torch, dtype))
    for size in (13, 6):  # the second is a tile on the edge
        packed = torch.randint(256, (13, COLUMNS), dtype=torch.uint8)
        packed[size:] = 0
        weights = (nibbles(packed) * 37 - 8).to(x)
        y, kept = kernel(x, packed[:size])
        assert_same(y.T if weights_first else y, x.float() @ weights.float().T)
        assert not keeps_weights or torch.equal(kept, weights[:, COLUMNS:])


def test_a_loop_on_the_edge_stores_only_inside():
    rows, columns = T.dynamic("rows, columns")

    @T.prim_func
    def program(X: T.Tensor((9, 40), "float32"), Y: T.Tensor((rows, columns), "float32"), start: T.int32):
        with T.Kernel(1):
            for i, j in T.Parallel(8, 32):
                column = start + j
                Y[start + i, column] = X[i, column] + 1

    kernel, x = tile_dsl.compile(program, target="cpu"), torch.rand(9, 40)
    for start, shape in [(0, (8, 32)), (0, (3, 50)), (2, (20, 7)), (-3, (4, 9)), (12, (30, 43)), (9, (5, 5))]:
        y, expected = torch.zeros(shape), torch.zeros(70, 70)
        expected[8 + start : 16 + start, 8 + start : 40 + start] = 1
        expected[8 + start : 16 + start, 8 + max(start, 0) : 8 + min(start + 32, 40)] += x[
            :8, max(start, 0) : start + 32
        ]
        kernel(x, y, start)
        assert_same(y, expected[8 : 8 + shape[0], 8 : 8 + shape[1]])


@pytest.mark.parametrize("length, dtype", [(13, "float16"), (77, "float32")])
def test_a_row_of_any_length_is_reduced(length, dtype):
    @T.prim_func
    def program(X: T.Tensor((3, length), dtype), Y: T.Tensor((3, 3), "float32")):
        with T.Kernel(1):
            x, y = T.alloc_fragment((3, length), dtype), T.alloc_fragment((3,), "float32")
            T.copy(X, x)
            T.reduce_abssum(x, y, dim=1)
            T.copy(y, Y[0, :])
            T.reduce_max(x, y, dim=1)
            T.copy(y, Y[1, :])
            T.reduce_min(x, y, dim=1, nan_propagate=True)
            T.copy(y, Y[2, :])

    x = torch.randint(-99, 0, (3, length)).float()
    x[1, 0] = x[2, -1] = torch.nan
    found = tile_dsl.compile(program, out_idx=[1], target="cpu")(x.to(getattr(torch, dtype)))
    assert_same(found, torch.stack((x.abs().sum(1), x.nan_to_num(-torch.inf).amax(1), x.amin(1))))
