import itertools

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

from .tensors import assert_exact, guarded, integers, matmul, surrounded


@tile_dsl.jit
def gemm(m, n, k, rows=64, columns=64, depth=32, threads=128):
    m, n, k = (T.dynamic(size) if isinstance(size, str) else size for size in (m, n, k))

    @T.prim_func
    def program(A: T.Tensor((m, k), T.float16), B: T.Tensor((k, n), T.float16), C: T.Tensor((m, n), T.float16)):
        with T.Kernel(T.ceildiv(m, rows), T.ceildiv(n, columns), threads=threads) as (row, column):
            a = T.alloc_shared((rows, depth), T.float16)
            b = T.alloc_shared((depth, columns), T.float16)
            c = T.alloc_fragment((rows, columns), T.float32)
            T.clear(c)
            for step in T.Pipelined(T.ceildiv(k, depth), num_stages=2):
                T.copy(A[row * rows, step * depth], a)
                T.copy(B[step * depth, column * columns], b)
                T.gemm(a, b, c)
            T.copy(c, C[row * rows, column * columns])

    return program


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "threads"),
    [(64, 64, 24, 128), (192, 104, 32, 384), (64, 104, 32, 384), (64, 40, 32, 128)],
)
def test_tiles_that_instructions_do_not_divide_lose_no_term(device, rows, columns, depth, threads):
    kernel = gemm(rows, columns, depth, rows, columns, depth, threads)
    a, b = integers(rows, depth, device=device), integers(depth, columns, device=device)
    for left, right in ((torch.ones_like(a), torch.ones_like(b)), (a, b)):
        kernel(left, right, c := guarded(rows, columns, dtype=torch.float16, device=device))
        assert_exact(c, matmul(left, right))


def check_matmul(kernel, m, n, k, device):
    a, b = surrounded(integers(m, k, device=device)), surrounded(integers(k, n, device=device))
    kernel(a, b, c := guarded(m, n, dtype=torch.float16, device=device))
    assert_exact(c, matmul(a, b))


def test_ragged_run_time_sizes_are_exact_and_touch_no_neighbour(device):
    kernel = gemm("m", "n", "k")
    for m, n, k in [*itertools.product([1, 17, 129], repeat=3), (17, 72, 40), (129, 8, 8)]:
        check_matmul(kernel, m, n, k, device)


@pytest.mark.parametrize("sizes", [(1, 17, 129), (17, 129, 1), (129, 1, 17), (129, 72, 40)])
def test_ragged_constant_sizes_are_exact_and_touch_no_neighbour(device, sizes):
    check_matmul(gemm(*sizes), *sizes, device)


@pytest.mark.parametrize("threads", [128, 96])
def test_padding_never_counts_in_a_maximum(device, threads):
    """A copy pads with zeros, which the program masks; the padding of a fragment's layout is the compiler's to hide."""

    @T.prim_func
    def program(X: T.Tensor((4, 100)), Tops: T.Tensor((3, 4))):
        with T.Kernel(1, threads=threads):
            exact, wide = T.alloc_fragment((4, 100)), T.alloc_fragment((4, 128))
            top = T.alloc_fragment((4,))
            T.copy(X, exact)
            T.reduce_max(exact, top)
            T.copy(top, Tops[0, :])
            T.copy(X[0, 0], wide)
            T.reduce_max(wide[:, :100], top)
            T.copy(top, Tops[1, :])
            for i, j in T.Parallel(4, 128):
                wide[i, j] = T.if_then_else(j < 100, wide[i, j], -T.infinity(T.float32))
            T.reduce_max(wide, top)
            T.copy(top, Tops[2, :])

    tile_dsl.compile(program)(
        surrounded(torch.full((4, 100), -5.0, device=device)), tops := guarded(3, 4, device=device)
    )
    assert_exact(tops, torch.full((3, 4), -5))


@pytest.mark.parametrize(("rows", "columns"), [(3, 9), (9, 3), ("rows", "columns")])
def test_persistent_and_swizzled_grids_visit_each_tile_once(device, rows, columns):
    shape = (3, 9) if rows == "rows" else (rows, columns)
    rows, columns = (T.dynamic(size) if isinstance(size, str) else size for size in (rows, columns))

    @T.macro
    def visit(Visits, kind, row, column):
        if T.get_thread_binding() == 0:
            T.atomic_add(Visits[kind, row, column], 1)
            T.atomic_add(Visits[5, 0, 0], 1)  # counts visits outside the grid too

    @T.prim_func
    def program(Visits: T.Tensor((6, rows, columns), T.int32)):
        with T.Kernel(4, threads=32) as block:
            for row, column in T.Persistent([rows, columns], 4, block):
                visit(Visits, 0, row, column)
            for row, column in T.Persistent([rows, columns], 4, block, group_size=2):
                visit(Visits, 1, row, column)
        with T.Kernel(rows, columns, threads=32) as (row, column):
            T.use_swizzle(2)
            visit(Visits, 2, row, column)
        with T.Kernel(rows, columns, threads=32) as (row, column):
            T.use_swizzle(4, order="column")
            visit(Visits, 3, row, column)
        with T.Kernel(rows, columns, threads=32) as (row, column):
            T.use_swizzle(10)
            visit(Visits, 4, row, column)

    tile_dsl.compile(program)(visits := torch.zeros(6, *shape, dtype=torch.int32, device=device))
    assert (visits[:5] == 1).all() and visits[5, 0, 0] == 5 * 27


def test_a_loop_ends_where_its_last_step_would_overflow(device):
    @T.prim_func
    def program(Counts: T.Tensor((2,), T.int32), end: T.int32):
        with T.Kernel(1, threads=1):
            for _ in range(end - 600, end, 256):
                Counts[0] += 1
            for _ in range(600 - end, -end, -256):
                Counts[1] += 1

    tile_dsl.compile(program)(counts := torch.zeros(2, dtype=torch.int32, device=device), 2**31 - 1)
    assert counts.tolist() == [3, 3]
