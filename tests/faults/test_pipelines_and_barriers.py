import pytest
import torch

import tile_dsl
import tile_dsl.language as T

from .tensors import assert_exact, guarded, integers, matmul, surrounded

TRIPS = (0, 1, 2, 5)
ORDER = [3, 0, 4, 1, 1]
HAZARDS = ("none", "refilled", "conditional copy", "loaded index", "read after atomic")


@tile_dsl.jit
def looped(hazard, stages, constant_trips=None):
    @T.prim_func
    def program(
        A: T.Tensor((5, 64, 32), T.float16),
        B: T.Tensor((5, 32, 32), T.float16),
        Order: T.Tensor((5,), T.int32),
        Running: T.Tensor((64, 32), T.float16),
        C: T.Tensor((64, 32)),
        trips: T.int32,
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), T.float16), T.alloc_shared((32, 32), T.float16)
            c = T.alloc_fragment((64, 32))
            T.clear(c)
            for step in T.Pipelined(trips if constant_trips is None else constant_trips, num_stages=stages):
                T.copy(B[step, :, :], b)
                if hazard == "conditional copy":
                    if Order[step] > 1:
                        T.copy(A[step, :, :], a)
                elif hazard == "read after atomic":
                    for i, j in T.Parallel(64, 32):
                        T.atomic_add(Running[63 - i, j], A[step, 63 - i, j])
                    T.copy(Running, a)
                else:
                    T.copy(A[Order[step] if hazard == "loaded index" else step, :, :], a)
                T.gemm(a, b, c)
                if hazard == "refilled":
                    T.copy(A[4 - step, :, :], a)
                    T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    return program


def serial_result(hazard, a, b, trips):
    total, tile = torch.zeros(64, 32, dtype=torch.float64), None
    for step in range(trips):
        if hazard == "read after atomic":
            tile = a[: step + 1].sum(0)
        elif hazard != "conditional copy" or ORDER[step] > 1:
            tile = a[ORDER[step] if hazard == "loaded index" else step]
        total += matmul(tile, b[step]) + (matmul(a[4 - step], b[step].T) if hazard == "refilled" else 0)
    return total


def check_loop(kernel, hazard, trips, device):
    a, b = integers(5, 64, 32, device=device), integers(5, 32, 32, device=device)
    order = torch.tensor(ORDER, dtype=torch.int32, device=device)
    kernel(a, b, order, torch.zeros_like(a[0]), c := guarded(64, 32, device=device), trips)
    assert_exact(c, serial_result(hazard, a, b, trips))


@pytest.mark.parametrize("stages", range(5))
@pytest.mark.parametrize("hazard", HAZARDS)
def test_a_pipelined_loop_gives_the_serial_result(device, monkeypatch, hazard, stages):
    for trips in TRIPS:
        check_loop(looped(hazard, stages), hazard, trips, device)
    monkeypatch.setenv("TILE_EMULATOR_SEED", "1")
    check_loop(looped(hazard, stages), hazard, 5, device)


@pytest.mark.parametrize("trips", TRIPS)
def test_a_constant_trip_count_may_be_below_the_number_of_stages(device, trips):
    check_loop(looped("refilled", 3, trips), "refilled", trips, device)


def test_some_threads_exchange_values_through_shared_memory(device):
    @T.prim_func
    def program(X: T.Tensor((48,)), Y: T.Tensor((48,))):
        with T.Kernel(1, threads=128):
            s, t = T.alloc_shared((48,)), T.get_thread_binding()
            if t < 48:
                s[t] = X[t]
            if t < 48:
                Y[t] = s[47 - t]

    x = torch.arange(48.0, device=device)
    tile_dsl.compile(program)(x, y := guarded(48, device=device))
    assert_exact(y, x.flip(0))


def test_a_tile_cleared_in_the_memory_of_one_just_read_spoils_nothing(device, backend, monkeypatch):
    @T.prim_func
    def program(X: T.Tensor((32, 32)), Y: T.Tensor((32, 32))):
        with T.Kernel(1, threads=128):
            first, second, held = T.alloc_shared((32, 32)), T.alloc_shared((32, 32)), T.alloc_fragment((32, 32))
            T.copy(X, first)
            for i, j in T.Parallel(32, 32):
                held[i, j] = first[31 - j, i]
            T.clear(second)
            for i, j in T.Parallel(32, 32):
                Y[i, j] = held[i, j] + second[j, i]

    # The emulator reports a race whether or not it changed a value, so a few orders of the threads are enough.
    runs = 20 if backend == "emulator" else 1000
    kernel, x = tile_dsl.compile(program), torch.arange(1024.0, device=device).view(32, 32)
    results = guarded(runs, 32, 32, device=device)
    for run, y in enumerate(results):
        monkeypatch.setenv("TILE_EMULATOR_SEED", str(run))
        kernel(x, y)
    assert_exact(results, x.flip(0).T.expand(runs, 32, 32))


@pytest.mark.parametrize("pitch", [250, 256])
def test_rows_that_are_not_multiples_of_16_bytes_pass_through_a_pipeline(device, pitch):
    @T.prim_func
    def program(X: T.StridedTensor((40, 250), (pitch, 1)), Y: T.StridedTensor((40, 250), (pitch, 1))):
        with T.Kernel(2, threads=128) as block:
            tile = T.alloc_shared((32, 64))
            for step in T.Pipelined(4, num_stages=2):
                T.copy(X[block * 32, step * 64], tile)
                T.copy(tile, Y[block * 32, step * 64])

    x, y = surrounded(integers(40, pitch, dtype=torch.float32, device=device)), guarded(40, pitch, device=device)
    tile_dsl.compile(program)(x[:, :250], y[:, :250])
    assert y[:, 250:].isnan().all()
    y[:, 250:] = x[:, 250:]
    assert_exact(y, x)


@pytest.mark.parametrize("stages", [1, 2])
def test_a_stage_that_no_matmul_reads_is_released_only_once_all_lanes_have_it(device, monkeypatch, stages):
    @T.prim_func
    def program(A: T.Tensor((9, 64, 64), T.float16), C: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64))
            for step in T.Pipelined(9, num_stages=stages):
                T.copy(A[step, :, :], a)
                if step == 8:
                    T.gemm(a, a, c, clear_accum=True)
            T.copy(c, C)

    kernel, a = tile_dsl.compile(program), integers(9, 64, 64, device=device)
    for seed in range(10):
        monkeypatch.setenv("TILE_EMULATOR_SEED", str(seed))
        kernel(a, c := guarded(64, 64, device=device))
        assert_exact(c, matmul(a[8], a[8]))


@pytest.mark.parametrize(("stages", "rescales"), [(1, False), (1, True), (2, False), (2, True)])
def test_warpgroups_that_overlap_two_matmuls_an_iteration_give_the_serial_result(device, monkeypatch, stages, rescales):
    tiles = T.Tensor((5, 32, 32), T.float16)

    @T.prim_func
    def program(Q: T.Tensor((128, 32), T.float16), K: tiles, V: tiles, Out: T.Tensor((128, 32)), trips: T.int32):
        with T.Kernel(1, threads=256):
            q, weights = T.alloc_shared((128, 32), T.float16), T.alloc_fragment((128, 32), T.float16)
            k, v = T.alloc_shared((32, 32), T.float16), T.alloc_shared((32, 32), T.float16)
            scores, out = T.alloc_fragment((128, 32)), T.alloc_fragment((128, 32))
            T.copy(Q, q)
            T.clear(out)
            for step in T.Pipelined(trips, num_stages=stages):
                T.copy(K[step, :, :], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(128, 32):
                    weights[i, j] = T.if_then_else(step * 32 + j <= i + 40, scores[i, j], 0)
                if rescales:
                    for i, j in T.Parallel(128, 32):
                        out[i, j] *= 2
                T.copy(V[step, :, :], v)
                T.gemm(weights, v, out)
            T.copy(out, Out)

    kernel, q = tile_dsl.compile(program), integers(128, 32, device=device)
    k, v = integers(2, 5, 32, 32, device=device)
    for trips in TRIPS:
        monkeypatch.setenv("TILE_EMULATOR_SEED", str(trips))
        kernel(q, k, v, out := guarded(128, 32, device=device), trips)
        expected = torch.zeros(128, 32)
        for step in range(trips):
            expected = expected * (1 + rescales) + matmul(matmul(q, k[step].T).tril(40 - step * 32), v[step])
        assert_exact(out, expected)
