"""The compiler's work grows in step with the program. It is counted in Python calls, which no other load changes."""

import sys

import pytest

import tile_dsl
import tile_dsl.language as T


@T.macro
def chained_variables(size, X, Y, iterations):
    chain = [T.alloc_var(T.int32) for _ in range(8 * size)]
    for _ in range(iterations):
        for link in list(range(len(chain) - 1)):
            chain[link] = chain[link + 1] + 1
        chain[-1] = T.get_thread_binding()
    Y[0, T.get_thread_binding()] = chain[0]


@T.macro
def nested_loops(size, X, Y, iterations, tile=None):
    tile = T.alloc_shared((128,)) if tile is None else tile
    for iteration in range(iterations):
        T.copy(X[iteration, :], tile)
        if size > 1:
            nested_loops(size - 1, X, Y, iterations, tile)
        else:
            T.copy(tile, Y[0, :])


@T.macro
def chained_fragments(size, X, Y, iterations):
    rows = T.alloc_fragment((8, 128))
    T.copy(X, rows)
    for _ in list(range(size)):
        before, rows, top = rows, T.alloc_fragment((8, 128)), T.alloc_fragment((8,))
        T.reduce_max(before, top)
        for i, j in T.Parallel(8, 128):
            rows[i, j] = before[i, j] - top[i]
    T.copy(rows, Y)


def calls_to_lower(body, size):
    count = 0

    def counted(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(counted)
    try:

        @T.prim_func
        def program(X: T.Tensor((8, 128)), Y: T.Tensor((8, 128)), iterations: T.int32):
            with T.Kernel(1, threads=128):
                body(size, X, Y, iterations)

        for target in ("cuda:sm_90a", "cpu"):
            tile_dsl.compile(program, target=target).get_kernel_source()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    "body", [chained_variables, nested_loops, chained_fragments], ids=["variables", "loops", "fragments"]
)
def test_four_times_the_program_takes_about_four_times_the_work(body):
    calls_to_lower(body, 1)  # imports the back ends
    assert calls_to_lower(body, 12) < 7 * calls_to_lower(body, 3)


@pytest.mark.parametrize(("side", "is_unrolled"), [(64, True), (65, False)])
def test_a_padded_matmul_by_multiply_add_stays_a_loop(side, is_unrolled):
    """Unrolled, its thousands of conditions take NVRTC minutes."""

    @T.prim_func
    def program(A: T.Tensor((side, 40)), C: T.Tensor((side, side))):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((side, 40)), T.alloc_fragment((side, side))
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    source = tile_dsl.compile(program, target="cuda:sm_90a").get_kernel_source()
    assert ("#pragma unroll for (int k = 0; k < 10;" in " ".join(source.split())) == is_unrolled
