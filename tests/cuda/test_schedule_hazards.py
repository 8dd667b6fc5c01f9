"""Programs at the edge of what an optimisation may do. Each is wrong if one condition in the compiler is dropped."""

import re

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tests.faults.tensors import assert_exact, guarded, integers, matmul

pytestmark = pytest.mark.backends("emulator", "cuda")


def floats(*shape, device):
    return integers(*shape, dtype=torch.float32, device=device)


def test_a_stage_read_twice_is_kept_for_both(device):
    @T.prim_func
    def program(X: T.Tensor((5, 16, 32)), Y: T.Tensor((5, 16, 32))):
        with T.Kernel(1, threads=128):
            x, held = T.alloc_shared((16, 32)), T.alloc_fragment((16, 32))
            for step in T.Pipelined(5, num_stages=2):
                T.copy(X[step, :, :], x)
                T.copy(x, held)
                for i, j in T.Parallel(16, 32):
                    Y[step, i, j] = held[i, j] + 8 * x[15 - i, j]

    tile_dsl.compile(program)(x := floats(5, 16, 32, device=device), y := guarded(5, 16, 32, device=device))
    assert_exact(y, x + 8 * x.flip(1))


def test_an_operand_computed_on_each_iteration_is_ordered_with_its_matmul(device):
    @T.prim_func
    def program(A: T.Tensor((64, 32), T.float16), B: T.Tensor((3, 32, 32), T.float16), C: T.Tensor((64, 32))):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), T.float16), T.alloc_shared((32, 32), T.float16)
            c = T.alloc_fragment((64, 32))
            T.copy(A, a)
            T.clear(c)
            for step in T.Pipelined(3, num_stages=2):
                for k, j in T.Parallel(32, 32):
                    b[k, j] = B[step, k, j] * 2
                T.gemm(a, b, c)
            T.copy(c, C)

    a, b = integers(64, 32, device=device), integers(3, 32, 32, device=device)
    tile_dsl.compile(program)(a, b, c := guarded(64, 32, device=device))
    assert_exact(c, matmul(a, 2 * b.sum(0)))


def test_a_pipelined_slice_is_zero_past_its_end(device):
    @T.prim_func
    def program(X: T.Tensor((48, 32)), Y: T.Tensor((48, 32)), end: T.int32):
        with T.Kernel(1, threads=128):
            x = T.alloc_shared((16, 32))
            for step in T.Pipelined(3, num_stages=2):
                T.copy(X[step * 16 : T.min(step * 16 + 16, end), :], x)
                T.copy(x, Y[step * 16, 0])

    kernel, x = tile_dsl.compile(program), floats(48, 32, device=device)
    for end in (16, 31, 33):
        kernel(x, y := guarded(48, 32, device=device), end)
        assert_exact(y, x * (torch.arange(48, device=device) < end)[:, None])


def test_a_tile_read_on_every_iteration_keeps_its_memory(device):
    @T.prim_func
    def program(X: T.Tensor((4, 128)), Y: T.Tensor((3, 128))):
        with T.Kernel(1, threads=128):
            kept, fresh, held = T.alloc_shared((128,)), T.alloc_shared((128,)), T.alloc_fragment((128,))
            T.copy(X[3, :], kept)
            for step in T.serial(3):
                T.copy(kept, held)
                T.copy(X[step, :], fresh)
                for i in T.Parallel(128):
                    Y[step, i] = held[i] + 8 * fresh[127 - i]

    tile_dsl.compile(program)(x := floats(4, 128, device=device), y := guarded(3, 128, device=device))
    assert_exact(y, x[3] + 8 * x[:3].flip(1))


def test_the_producer_does_not_run_ahead_into_a_tile_in_use(device):
    @T.prim_func
    def program(X: T.Tensor((3, 16, 32)), Y: T.Tensor((3, 16, 32))):
        with T.Kernel(1, threads=128):
            early, x, held = T.alloc_shared((16, 32)), T.alloc_shared((16, 32)), T.alloc_fragment((16, 32))
            for i, j in T.Parallel(16, 32):
                early[15 - i, j] = 8 * i
            T.copy(early, held)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(X[step, :, :], x)
                for i, j in T.Parallel(16, 32):
                    Y[step, i, j] = held[i, j] + x[i, j]

    tile_dsl.compile(program)(x := floats(3, 16, 32, device=device), y := guarded(3, 16, 32, device=device))
    assert_exact(y, x + 8 * torch.arange(16, device=device).flip(0)[:, None])


def test_a_value_that_several_threads_hold_is_added_once(device):
    @T.prim_func
    def program(X: T.Tensor((4, 128)), Y: T.Tensor((4,))):
        with T.Kernel(1, threads=128):
            x, sums = T.alloc_fragment((4, 128)), T.alloc_fragment((4,))
            T.copy(X, x)
            T.reduce_sum(x, sums, dim=1)
            for i in T.Parallel(4):
                T.atomic_add(Y[i], sums[i])

    tile_dsl.compile(program)(x := floats(4, 128, device=device), y := guarded(4, device=device).zero_())
    assert_exact(y, x.sum(1))


def test_registers_that_pad_a_fragment_are_not_summed(device):
    @T.prim_func
    def program(X: T.Tensor((3, 229)), Y: T.Tensor((3,))):
        with T.Kernel(1, threads=128):
            x, sums = T.alloc_fragment((3, 229)), T.alloc_fragment((3,))
            T.copy(X, x)
            T.reduce_sum(x, sums, dim=1)
            T.copy(sums, Y)

    tile_dsl.compile(program)(x := floats(3, 229, device=device), y := guarded(3, device=device))
    assert_exact(y, x.sum(1))


def test_a_mask_that_cuts_one_corner_of_a_tile_is_applied(device):
    @T.prim_func
    def program(Y: T.Tensor((67, 32, 32))):
        with T.Kernel(1, threads=128):
            for step in T.Pipelined(67, num_stages=2):
                for i, j in T.Parallel(32, 32):
                    Y[step, i, j] = T.if_then_else(j <= i + step - 33, i + 1, 0)

    tile_dsl.compile(program)(y := guarded(67, 32, 32, device=device))
    rows = torch.arange(1, 33)[:, None].expand(32, 32)
    assert_exact(y, torch.stack([rows.tril(step - 33) for step in range(67)]))


def test_a_result_wider_than_its_staging_arrives_whole(device):
    @T.prim_func
    def program(A: T.Tensor((64, 16), T.float16), B: T.Tensor((16, 256), T.float16), C: T.Tensor((64, 256))):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 16), T.float16), T.alloc_shared((16, 256), T.float16)
            c = T.alloc_fragment((64, 256))
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True)
            for i, j in T.Parallel(64, 256):
                T.atomic_add(C[i, j], c[i, j])

    a, b = integers(64, 16, device=device), integers(16, 256, device=device)
    tile_dsl.compile(program)(a, b, c := guarded(64, 256, device=device).zero_())
    assert_exact(c, matmul(a, b))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("planes", [(0, 1), (1, 1)])
def test_results_that_memory_places_land_in_order(planes, dtype, device):
    """Tiles overlap, are cut short, start before the tensor, and lie where the next row's index would wrap."""
    most = torch.iinfo(getattr(torch, dtype)).max
    spans = [(3, 67), (40, 200), (60, 100), (-5, 64), (most - 70, most), (130, 194), (most - 10, 0), (7, 71)]

    @T.prim_func
    def program(
        A: T.Tensor((8, 64, 16), T.float16),
        B: T.Tensor((16, 64), T.float16),
        Spans: T.Tensor((8, 2), dtype),
        C: T.Tensor((2, 160, 64), T.float16),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 16), T.float16), T.alloc_shared((16, 64), T.float16)
            c = T.alloc_fragment((64, 64))
            T.copy(B, b)
            for step in T.Pipelined(8, num_stages=2):
                top, end = Spans[step, 0], Spans[step, 1]
                T.copy(A[step, :, :], a)
                T.gemm(a, b, c, clear_accum=True)
                for at, plane in enumerate(planes):
                    for i, j in T.Parallel(64, 64):
                        if top + i < end:
                            C[plane, top + i, j] = c[i, j] + at

    a, b, kernel = integers(8, 64, 16, device=device), integers(16, 64, device=device), tile_dsl.compile(program)
    c, expected = guarded(2, 160, 64, dtype=torch.float16, device=device).zero_(), torch.zeros(2, 160, 64)
    kernel(a, b, torch.tensor(spans, dtype=getattr(torch, dtype), device=device), c)
    for (top, end), product in zip(spans, matmul(a, b).float(), strict=True):
        for row in range(max(top, 0), min(top + 64, end, 160)):
            for at, plane in enumerate(planes):
                expected[plane, row] = product[row - top] + at
    assert_exact(c, expected)
    source = kernel.get_kernel_source()
    assert "tma_load" not in source or source.count("tma_store(") == (2 if planes == (0, 1) else 0)


@pytest.mark.parametrize("shape", [(16, 256), (1, 4096), (256, 16)])
def test_a_result_is_reduced_in_another_shape_where_it_lies(shape, device):
    square = T.Tensor((64, 64), T.float16)

    @T.prim_func
    def program(A: square, Y: T.Tensor(shape[:1])):
        with T.Kernel(1, threads=128):
            a, c, y = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64)), T.alloc_fragment(shape[:1])
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            T.reduce_sum(T.view(c, shape), y, dim=1)
            T.copy(y, Y)

    a, kernel = integers(64, 64, device=device), tile_dsl.compile(program)
    kernel(a, y := guarded(shape[0], device=device))
    assert_exact(y, matmul(a, a).view(shape).sum(1))
    assert not kernel.remarks()


def test_a_row_number_of_64_bits_is_not_cut_to_32(device):
    tops = [5, 2**32 + 3, -7, -(2**32), 90, 2**63 - 1, -(2**63)]

    @T.prim_func
    def program(X: T.Tensor((100, 32)), Tops: T.Tensor((7,), T.int64), Y: T.Tensor((7, 16, 32))):
        with T.Kernel(1, threads=128):
            x = T.alloc_shared((16, 32))
            for step in T.Pipelined(7, num_stages=2):
                top = Tops[step]
                T.copy(X[top, 0], x)
                T.copy(x, Y[step, :, :])

    kernel, x, y = tile_dsl.compile(program), floats(100, 32, device=device), guarded(7, 16, 32, device=device)
    kernel(x, torch.tensor(tops, device=device), y)
    rows = [x[row] if 0 <= row < 100 else 0 * x[0] for top in tops for row in range(top, top + 16)]
    assert_exact(y, torch.stack(rows).view_as(y))
    assert device == "cuda" or "tma_load" in kernel.get_kernel_source()


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_a_stage_is_trimmed_while_the_matmul_of_the_one_before_runs(stages, device):
    tall = T.Tensor((320, 64), T.float16)

    @T.prim_func
    def program(A: tall, B: tall, Ends: T.Tensor((5,), T.int32), C: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), T.float16), T.alloc_shared((64, 64), T.float16)
            c = T.alloc_fragment((64, 64))
            T.clear(c)
            for step in T.Pipelined(5, num_stages=stages):
                end = Ends[step]
                T.copy(A[step * 64 : end, :], a)
                T.copy(B[step * 64 : end, :], b)
                T.gemm(a, b, c, transpose_A=True)
            T.copy(c, C)

    a, b, kernel = integers(320, 64, device=device), integers(320, 64, device=device), tile_dsl.compile(program)
    ends = torch.tensor([64, 70, 129, 256, 300], dtype=torch.int32, device=device)
    kernel(a, b, ends, c := guarded(64, 64, device=device))
    kept = torch.arange(320, device=device) < ends.repeat_interleave(64)
    assert_exact(c, matmul(a[kept].T, b[kept]))
    source = kernel.get_kernel_source()
    assert "tma_load" not in source or ("wgmma_wait<1>" in source) == (stages > 1)


def test_a_matmul_is_not_put_off_past_an_iteration_that_overwrites_its_result(device):
    """The loop has the shape of attention's, but each iteration starts afresh the sum that its last matmul adds to."""
    tiles = T.Tensor((3, 32, 32), T.float16)

    @T.prim_func
    def program(Q: T.Tensor((64, 32), T.float16), K: tiles, V: tiles, Out: T.Tensor((64, 32))):
        with T.Kernel(1, threads=128):
            q, weights = T.alloc_shared((64, 32), T.float16), T.alloc_fragment((64, 32), T.float16)
            k, v = T.alloc_shared((32, 32), T.float16), T.alloc_shared((32, 32), T.float16)
            scores, out = T.alloc_fragment((64, 32)), T.alloc_fragment((64, 32))
            T.copy(Q, q)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(K[step, :, :], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                T.gemm(q, k, out, clear_accum=True)
                for i, j in T.Parallel(64, 32):
                    scores[i, j] = T.max(scores[i, j], 0)
                T.copy(scores, weights)
                T.copy(V[step, :, :], v)
                T.gemm(weights, v, out)
            T.copy(out, Out)

    q, (k, v) = integers(64, 32, device=device), integers(2, 3, 32, 32, device=device)
    tile_dsl.compile(program)(q, k, v, out := guarded(64, 32, device=device))
    assert_exact(out, matmul(q, k[2]) + matmul(matmul(q, k[2].T).relu(), v[2]))


def test_an_update_in_place_loads_nothing_that_the_program_does_not_read(device):
    """Threads with no iteration, and arms not taken, would read what others write: the sanitizer calls that a race."""

    @T.prim_func
    def program(X: T.Tensor((3, 16))):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(1):
                X[0, i] += 1
            for i, j in T.Parallel(3, 5):
                X[1, i * 5 + j] += 1
            for i in T.Parallel(15):
                X[2, i] = X[2, i + 1] if i == 14 else 7

    x = guarded(3, 16, device=device).copy_(torch.arange(16))
    tile_dsl.compile(program)(x)
    assert_exact(x, torch.tensor([[1, *range(1, 16)], [*range(1, 16), 15], [7] * 14 + [15, 15]]))


@pytest.mark.parametrize("stages", [0, 2])
def test_an_operand_in_registers_lasts_through_a_loop_that_makes_another(device, stages):
    """Left to itself, ptxas 13.0 gives both the same registers."""

    @T.prim_func
    def program(A: T.Tensor((64, 64), T.float16), B: T.Tensor((5, 64, 64), T.float16), C: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), T.float16), T.alloc_shared((64, 64), T.float16)
            held, made = T.alloc_fragment((64, 64), T.float16), T.alloc_fragment((64, 64), T.float16)
            first, second = T.alloc_fragment((64, 64)), T.alloc_fragment((64, 64))
            T.copy(A, a)
            T.copy(a, held)
            T.clear(second)
            for step in T.Pipelined(5, num_stages=stages):
                T.copy(B[step, :, :], b)
                T.gemm(held, b, first, clear_accum=True)
                T.copy(first, made)
                T.gemm(made, b, second)
            T.copy(second, C)

    a, b = integers(64, 64, device=device), integers(5, 64, 64, device=device)
    kernel = tile_dsl.compile(program)
    kernel(a, b, c := guarded(64, 64, device=device))
    assert_exact(c, matmul(matmul(a, b), b).sum(0))
    assert "import triton" in (source := kernel.get_kernel_source()) or "keep_alive(held)" in source


def test_the_next_operand_is_not_loaded_over_one_that_a_matmul_still_reads(device):
    """ptxas 13.0 may merge the copy of the slice away, so the matmul must end within its iteration."""

    @T.prim_func
    def program(A: T.Tensor((6, 128, 128), T.float16), B: T.Tensor((6, 128, 64), T.float16), C: T.Tensor((128, 128))):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_fragment((128, 128), T.float16), T.alloc_shared((128, 64), T.float16)
            c = T.alloc_fragment((128, 128))
            T.clear(c)
            for step in T.Pipelined(6, num_stages=2):
                T.copy(A[step, :, :], a)
                T.copy(B[step, :, :], b)
                T.gemm(a[:, :64], b, c, transpose_B=True)
            T.copy(c, C)

    a, b = integers(6, 128, 128, device=device), integers(6, 128, 64, device=device)
    kernel = tile_dsl.compile(program)
    kernel(a, b, c := guarded(128, 128, device=device))
    assert_exact(c, matmul(a[..., :64], b.mT).sum(0))
    source = kernel.get_kernel_source()
    assert "import triton" in source or re.search(r"wgmma_commit\(\);\s*tile::wgmma_wait<0>", source)


def test_a_load_is_not_prefetched_past_the_atomic_that_places_it(device):
    @T.prim_func
    def program(X: T.Tensor((8, 128)), Counts: T.Tensor((128,), "int32"), Y: T.Tensor((128,))):
        with T.Kernel(1, threads=128):
            total = T.alloc_fragment((128,))
            T.clear(total)
            for step in T.Pipelined(4, num_stages=2):
                for i in T.Parallel(128):
                    slot = T.atomic_add(Counts[i], 1, return_prev=True)
                    total[i] += X[step + slot, i]
            T.copy(total, Y)

    counts = torch.zeros(128, dtype=torch.int32, device=device)
    tile_dsl.compile(program)(x := floats(8, 128, device=device), counts, y := guarded(128, device=device))
    assert_exact(y, x[::2].sum(0))
