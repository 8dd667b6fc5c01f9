"""Any tensor that a caller may pass gives the right answer, or is refused by name."""

import pytest
import torch
from expecttest import assert_expected_inline

import tile_dsl
import tile_dsl.language as T
from tile_dsl import TileError

M, N, K = T.dynamic("M"), T.dynamic("N"), T.dynamic("K")
ROW_STRIDE, COLUMN_STRIDE = T.dynamic("row_stride", "int64"), T.dynamic("column_stride", "int64")


def copier(dtype, strides=None):
    source = T.Tensor((M, N), dtype) if strides is None else T.StridedTensor((M, N), strides, dtype)

    @T.prim_func
    def copy(X: source, Y: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(M, 8), T.ceildiv(N, 64), threads=64) as (row, column):
            tile = T.alloc_shared((8, 64), dtype)
            T.copy(X[row * 8, column * 64], tile)
            T.copy(tile, Y[row * 8, column * 64])

    return tile_dsl.compile(copy, out_idx=[1])


@tile_dsl.jit
def add_reversed(X, Y):
    X: T.Tensor((M, 8), T.float32)
    Y: T.Tensor((M, 8), T.float32)
    with T.Kernel(M, threads=32) as row:
        for j in T.Parallel(8):
            Y[row, j] += X[M - 1 - row, j]


@tile_dsl.jit
def swap(X, Y):
    X: T.Tensor((M, 8), T.float32)
    Y: T.Tensor((M, 8), T.float32)
    with T.Kernel(M, threads=32) as row:
        for j in T.Parallel(8):
            kept = X[row, j]
            X[row, j] = Y[row, j]
            Y[row, j] = kept


def numbered(*shape, device):
    return torch.arange(torch.Size(shape).numel(), device=device, dtype=torch.float32).view(shape)


def refusal(call, *arguments):
    with pytest.raises(TileError) as caught:
        call(*arguments)
    return caught.value


@pytest.mark.parametrize(
    "strides", [None, (ROW_STRIDE, 1), (ROW_STRIDE, COLUMN_STRIDE)], ids=["contiguous", "rows", "any"]
)
def test_views_are_read_right_after_an_aligned_call(device, strides):
    kernel = copier("float32", strides)
    base = numbered(20, 72, device=device)
    views = {
        "aligned": base,
        "transposed": base.T,
        "expanded": base[:1].expand(9, 72),
        "expanded columns": base[:, :1].expand(20, 12),
        "misaligned": base.flatten()[1:721].view(10, 72),
        "columns": base[:, 1:68],
        "every other": base[::2, ::2],
        "one row of odd stride": base.as_strided((1, 72), (7, 1)),
        "one column of odd stride": base.as_strided((20, 1), (72, 5)),
        "negated": torch._neg_view(base),
        "no rows": base[:0],
        "no columns": base[:, :0],
    }
    for name, view in views.items():
        result = kernel(view)
        assert torch.equal(result, view), name
        assert result.stride() == torch.empty(view.shape).stride(), name


def test_index_width_follows_the_span(device):
    kernel = copier("int8", (ROW_STRIDE, 1))
    rows = torch.arange(3 * 48, device=device).view(3, 48).to(torch.int8)
    assert torch.equal(kernel(rows), rows)
    far_apart = torch.empty_strided((3, 48), (1_200_000_000, 1), dtype=torch.int8, device=device).copy_(rows)
    assert torch.equal(kernel(far_apart), rows)


def test_an_empty_sum_is_zero(device):
    @tile_dsl.jit
    def gemm(X, W):
        X: T.Tensor((M, K), T.float16)
        W: T.Tensor((K, 64), T.float16)
        Y = T.empty((M, 64), T.float32)
        with T.Kernel(T.ceildiv(M, 64), threads=128) as row:
            x = T.alloc_shared((64, 32), T.float16)
            w = T.alloc_shared((32, 64), T.float16)
            y = T.alloc_fragment((64, 64), T.float32)
            T.clear(y)
            for step in T.Pipelined(T.ceildiv(K, 32), num_stages=2):
                T.copy(X[row * 64, step * 32], x)
                T.copy(W[step * 32, 0], w)
                T.gemm(x, w, y)
            T.copy(y, Y[row * 64, 0])
        return Y

    for m, k in [(70, 64), (70, 0), (0, 64)]:
        x, w = (torch.ones(shape, dtype=torch.float16, device=device) for shape in [(m, k), (k, 64)])
        assert torch.equal(gemm(x, w), torch.full((m, 64), float(k), device=device))


def test_an_outer_grid_axis_may_pass_65535(device):
    @tile_dsl.jit
    def number_blocks(Y):
        Y: T.Tensor((M,), T.int32)
        with T.Kernel(1, M, threads=1) as (_, block):
            Y[block] = block

    y = torch.zeros(65538, dtype=torch.int32, device=device)
    number_blocks(y)
    assert torch.equal(y, torch.arange(65538, device=device))


def test_writes_reach_the_callers_view_and_nothing_else(device):
    x = numbered(5, 8, device=device)
    for view in (lambda t: t[:8, :5].T, lambda t: t[1:6, 3:11], lambda t: torch._neg_view(t[:5, :8])):
        actual, expected = numbered(9, 12, device=device), numbered(9, 12, device=device)
        add_reversed(x, view(actual))
        view(expected).add_(x.flip(0))
        assert torch.equal(actual, expected)


def test_an_input_that_is_also_written_is_read_as_it_was(device):
    for read, written in [(slice(0, 40), slice(0, 40)), (slice(0, 40), slice(3, 43))]:
        actual, expected = numbered(43, 8, device=device), numbered(43, 8, device=device)
        add_reversed(actual[read], actual[written])
        expected[written] += expected[read].flip(0)
        assert torch.equal(actual, expected)


def test_written_slices_may_interleave(device):
    for first, second in [(lambda t: t[:, :8], lambda t: t[:, 8:]), (lambda t: t[:, ::2], lambda t: t[:, 1::2])]:
        before = numbered(6, 16, device=device)
        after = before.clone()
        swap(first(after), second(after))
        assert torch.equal(first(after), second(before)) and torch.equal(second(after), first(before))


def test_scalars_arrive_in_their_own_types(device):
    @T.prim_func
    def store(a: T.int8, b: T.int64, c: T.bool, d: T.float16, e: T.float64, Y: T.Tensor((5,), T.float64)):
        with T.Kernel(1, threads=32):
            for position, value in enumerate([a, b, c, d, e]):
                Y[position] = T.cast(value, T.float64)

    kernel = tile_dsl.compile(store)
    y = torch.zeros(5, dtype=torch.float64, device=device)
    kernel(-128, 2**40 + 1, True, 1.5, 0.1, y)
    assert y.tolist() == [-128, 2**40 + 1, 1, 1.5, 0.1]
    assert "`a` is 128, which does not fit int8" in refusal(kernel, 128, 0, True, 0.0, 0.0, y).message


def test_bad_arguments_are_refused_by_name():
    @T.prim_func
    def pair(X: T.Tensor((M, 8), T.float32), Y: T.Tensor((M, 2 * M), T.float32)):
        with T.Kernel(1, threads=32):
            Y[0, 0] = X[0, 0]

    kernel, x, y = tile_dsl.compile(pair), torch.ones(4, 8), torch.ones(4, 8)
    errors = [
        refusal(kernel, x.half(), y),
        refusal(kernel, x[0], y),
        refusal(kernel, x[:, :7], y),
        refusal(kernel, x, y[:3]),
        refusal(kernel, x, y[:, :7]),
        refusal(kernel, x, 1.0),
        refusal(kernel, x[:1].expand(2**31, 8), y),
        refusal(kernel, x, y[:1].expand(4, 8)),
        refusal(swap, x[:3], x[1:]),
    ]
    assert all(error.location.file == __file__ for error in errors)
    assert_expected_inline(
        "".join(f"{error.message}\n  {error.remedy}\n" for error in errors),
        """\
pair: `X` has dtype torch.float16, but is declared as float32
  convert it with .to(torch.float32)
pair: `X` has shape (8,), but is declared as (M, 8)
  pass a tensor of the declared shape
pair: `X` has shape (4, 7), but is declared as (M, 8)
  pass a tensor of the declared shape
pair: `Y` has shape (3, 8), but is declared as (M, 2 * M), and `X` makes M = 4
  pass a tensor of the declared shape
pair: `Y` has shape (4, 7), but is declared as (M, 2 * M), so axis 1 must be 8
  pass a tensor of the declared shape
Argument `Y` of `pair` must be a tensor, not a float.
  Check the order of the arguments.
pair: `X` makes M = 2147483648, which does not fit int32
  declare it as T.dynamic("M", "int64")
pair: `Y` is written, but with strides (0, 1) its elements can share memory
  pass a .clone() of it
swap: `X` and `Y` are both written, and can share memory
  pass separate tensors
""",
    )


def test_scratch_may_outnumber_the_bits_of_a_word(device):
    @tile_dsl.jit
    def relay(X, count: int):
        X: T.Tensor((4,), T.float32)
        Y, Stops = T.empty((4,), T.float32), [T.alloc_global((4,), T.float32) for _ in range(count)]
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                for Before, After in zip([X, *Stops], [*Stops, Y], strict=True):
                    After[i] = Before[i] + 1
        return Y

    x = torch.arange(5.0, device=device)
    for given in (x[:4], x[1:]):
        assert torch.equal(relay(given, 70), given + 71)
    with pytest.raises(TileError, match="uses 255 tensors; the limit is 254"):
        relay(x[:4], 253)
