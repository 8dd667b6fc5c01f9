"""`@tile_dsl.kernel`: a function of one thread, launched as `kernel[grid, block](...)`."""

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tile_dsl import TileError


@tile_dsl.kernel
def thread_axpy(A, B, C, size, scale=1):
    i = tile_dsl.program_id(0) * tile_dsl.num_threads(0) + tile_dsl.thread_id(0)
    if i >= size:
        return
    C[i] = A[i] * scale + B[i]


@T.macro
def element(source, row, column):
    return source[row, column]


@tile_dsl.kernel
def thread_transpose(X, Y):
    side = tile_dsl.num_threads(0)
    x, y = tile_dsl.thread_id(0), tile_dsl.thread_id(1)
    row, column = tile_dsl.program_id(1) * side, tile_dsl.program_id(0) * side
    tile = T.alloc_shared((side, side), Y.dtype)
    tile[y, x] = element(X, row + y, column + x)
    T.sync_threads()
    Y[column + y, row + x] = tile[x, y] + tile_dsl.num_programs(1)


@tile_dsl.kernel
def thread_matmul(A, B, C, depth):
    row, column = tile_dsl.program_id(0), tile_dsl.thread_id(0)
    total = 0
    while depth > 0:
        depth -= 1
        total += A[row, depth] * B[depth * B.shape[1] + column]
    if total < 0:  # noqa: SIM108
        result = 0
    else:
        result = total
    C[row * C.shape[1] + column] = result


@pytest.mark.backends("cpu", "cuda")
def test_names_carry_values_and_one_index_counts_through_all_axes(device):
    a, b, c = (torch.randint(-8, 8, shape, device=device) / 2 for shape in ((3, 5), (5, 7), (3, 7)))
    thread_matmul[3, 7](a, b, c, 5)
    assert torch.equal(c, (a @ b).relu())


def test_one_compile_serves_every_size_and_grid(device):
    for size in (1, 70, 200):
        a, b, c = torch.randn(3, 200, device=device)
        expected = torch.cat([(a + b)[:size], c[size:]])
        assert thread_axpy[tile_dsl.cdiv(size, 64), 64](a, b, c, size) is None
        assert torch.equal(c, expected)
    assert thread_axpy[1, 64].compile(a, b, c, 1) is thread_axpy[(9,), (64,)].compile(a[:5], b, c, 7)


@pytest.mark.backends("cpu")
def test_a_scalar_has_the_type_of_its_argument(backend):
    a, b, c = torch.full((3, 4), 2**24 + 1, dtype=torch.int64)
    for scale, expected in ((1, 2**25 + 2), (1.0, 2**25), (2**32, (2**24 + 1) * (2**32 + 1))):
        thread_axpy[1, 64](a, b, c, 4, scale=scale)
        assert c.tolist() == [expected] * 4


def test_two_axes_with_shared_memory(device):
    x, y = torch.randn(13, 21, device=device), torch.zeros(13, 21, device=device).T
    thread_transpose[(3, 2), (8, 8)](x, y)
    assert torch.equal(y, x.T + 2)


@pytest.mark.backends("cpu", "cuda")
def test_it_is_an_op_that_compiles_into_one_graph(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    def add(a, b):
        c = torch.empty_like(a)
        thread_axpy[tile_dsl.cdiv(a.shape[0], 64), 64](a, b, c, a.shape[0])
        return c * 2

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(add, fullgraph=True, dynamic=True, backend=counter)
    for size in (70, 200):
        a, b = torch.randn(size, device=device), torch.randn(size, device=device)
        assert torch.equal(compiled(a, b), (a + b) * 2)
    assert counter.frame_count == 1
    arguments = torch.ops.tile.thread_axpy.default._schema.arguments
    assert [argument.name for argument in arguments if argument.is_write] == ["C"]


def test_a_wrong_launch_is_refused():
    a = torch.ones(4)
    for launch, message in [
        (lambda: thread_axpy(a, a, a, 4), "needs a grid and a block"),
        (lambda: thread_axpy[4], "needs a grid and a block"),
        (lambda: thread_axpy[4 / 3, 64], "grid must be one to three integers"),
        (lambda: thread_axpy[1, 0], "block must be"),
        (lambda: thread_axpy[1, 2048](a, a, a, 4), "up to 1024 threads"),
        (lambda: thread_axpy[1, 64](a, a, a), "`size` is missing"),
        (lambda: thread_axpy[1, 64](a, a, a, a), "`size` of `thread_axpy` must be a number"),
        (lambda: thread_axpy[1, 64](a, 4, a, 4), "`B` of `thread_axpy` must be a tensor"),
    ]:
        with pytest.raises(TileError, match=message):
            launch()


def test_a_loop_s_index_can_be_reassigned(device):
    @tile_dsl.kernel
    def stencil(A, Y, size):
        i, total = tile_dsl.thread_id(0), 0.0
        for j in range(i - 1, i + 2):
            if j < 0:
                j = 0
            while j >= size:
                j -= 1
            total += A[j]
        Y[i] = total

    a, y = torch.tensor([1.0, 2, 4, 8], device=device), torch.empty(4, device=device)
    stencil[1, 4](a, y, 4)
    assert y.tolist() == [4, 7, 14, 20]


def test_a_carried_name_keeps_the_digits_of_each_use(device):
    @tile_dsl.kernel
    def kernel(Large, Halves, Out, count):
        v = Large[0]
        Out[0] = v + 1
        v = Halves[0]
        if v > 0:
            v = -v
        Out[1] = v
        least, total = float("inf"), 0
        wide: T.int64 = 0
        ones: T.float32 = 0
        for k in range(3):
            if Large[k] < least:
                least = Large[k]
            wide += Large[k]
            total += 1
        for k in range(count):
            ones += Halves[k]
        mixed = count
        if ones < 0:
            mixed = Halves[0]
        Out[2], Out[3], Out[4], Out[5] = least, wide + total, ones, mixed

    large = torch.tensor([2**30 + 3, 2**30 + 1, 2**30 + 2], dtype=torch.int32, device=device)
    out = torch.empty(6, dtype=torch.int64, device=device)
    kernel[1, 1](large, torch.ones(301, dtype=torch.bfloat16, device=device), out, 301)
    assert out.tolist() == [2**30 + 4, -1, 2**30 + 1, 3 * 2**30 + 9, 301, 301]
