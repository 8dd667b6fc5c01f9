"""What the table of constructs is too small to show: pointer parameters, run-time sizes, speed and order."""

import pytest
import torch

import tile_dsl
import tile_dsl.language as T


@tile_dsl.jit(
    compile_flags=["-O3", "--expt-relaxed-constexpr"],
    pass_configs={tile_dsl.PassConfigKey.TL_DEVICE_COMPILE_FLAGS: "--use_fast_math"},
)
def roots(width):
    @T.prim_func
    def program(x: T.ptr, y: T.ptr, rows: T.int32):
        X, Y = T.make_tensor(x, (rows, width), T.half), T.make_tensor(y, (rows, width), T.half)
        with T.Kernel(rows, threads=32) as row:
            own = T.alloc_local((8,), T.float32)
            T.copy(X[row, T.get_lane_idx() * 8], own)
            for k in T.vectorized(8):
                Y[row, T.get_lane_idx() * 8 + k] = T.sqrt(own[k])

    return program


@pytest.mark.backends("cpu", "cuda")
def test_a_pointer_takes_any_tensor_that_is_large_enough(device):
    x, y = torch.full((3, 4, 64), 9.0, device=device).half(), torch.zeros(600, device=device).half()
    roots.compile(248)(x, y, 2)
    assert y.tolist() == [3] * 496 + [0] * 104 and y._version == 1
    with pytest.raises(tile_dsl.TileError, match=r"`y` is used as float16 of shape \(3, 248\)"):
        roots(248)(x, y, 3)
    assert tile_dsl.compile(roots.get_tir(248)).program.name == "program"


def test_a_threads_neighbouring_accesses_are_vectors_with_no_barrier(monkeypatch):
    monkeypatch.setenv("TILE_TARGET", "cuda:sm_90a")
    words = roots(248).get_assembly().split()
    accesses = [word for word in words if word.startswith(("ld.global", "st.global", "bar."))]
    assert len(accesses) == 2 and all(".v4." in word for word in accesses)
    assert any(word.startswith("sqrt.approx") for word in words)


@tile_dsl.jit
def interleave(X, Y):
    M = T.dynamic("M")
    X: T.Tensor((M, 4), T.int32)
    Y: T.Tensor((M, 4), T.int32)
    with T.Kernel(M) as row:
        T.annotate_layout({Y: lambda i, j: (i // 2, j, i % 2)})
        for j in T.Parallel(5):
            Y[row, j] = X[row, j]
    with T.Kernel(1):
        T.atomic_add(T.view(Y, (2, M * 2))[1, 0], 100)


@pytest.mark.backends("cpu", "cuda")
def test_a_layout_holds_for_one_launch_and_views_take_run_time_sizes(device):
    x = torch.arange(24, dtype=torch.int32, device=device).view(6, 4)
    y, expected = torch.zeros_like(x), x.view(3, 2, 4).transpose(1, 2).flatten()
    expected[12] += 100 * 128
    interleave(x, y)
    assert torch.equal(y.flatten(), expected)


@tile_dsl.jit
def chained_sums(X: T.Tensor((4, 500), T.int32), Done: T.Tensor((1,), T.int32)):
    Y = T.empty((4, 500), T.int32)
    with T.Kernel(4, threads=96) as block:
        x, seen = T.alloc_fragment((500,), T.int32), T.alloc_var(T.int32)
        T.copy(X[block, :], x)
        T.cumsum(x)
        if T.get_thread_binding() == 0:
            while seen < block:
                seen = T.atomic_load(Done[0], "acquire")
        for i in T.Parallel(500):
            Y[block, i] = x[i] + (Y[block - 1, 499] if block > 0 else 0)
        if T.get_thread_binding() == 0:
            T.atomic_add(Done[0], 1, memory_order="release")
    return Y


@pytest.mark.backends("emulator", "cuda")
def test_ordered_atomics_pass_a_blocks_results_to_the_next(device):
    x = torch.randint(100, (4, 500), dtype=torch.int32, device=device)
    assert torch.equal(chained_sums(x, x.new_zeros(1)).flatten(), x.flatten().cumsum(0).int())


@tile_dsl.jit
def noise(seed: T.int64):
    Y = T.empty((3, 4096), T.float64)
    with T.Kernel(2, threads=64) as block:
        T.rng_init(seed)
        for i in T.Parallel(2048):
            for kind, (bits, distribution) in enumerate([(32, "uniform"), (64, "uniform"), (32, "normal")]):
                Y[kind, block * 2048 + i] = T.rng_rand_float(bits, distribution)
    return Y


@pytest.mark.backends("cpu", "cuda")
def test_random_floats_have_their_distributions_and_are_independent(backend):
    y = noise(7).cpu()
    torch.testing.assert_close(y.mean(1), y.new_tensor([0.5, 0.5, 0]), atol=0.05, rtol=0)
    torch.testing.assert_close(y.var(1), y.new_tensor([1 / 12, 1 / 12, 1]), atol=0, rtol=0.08)
    assert y[1].unique().numel() == 4096 and (y.corrcoef() - torch.eye(3)).abs().max() < 0.06


def test_an_atomic_at_a_long_subscript_does_not_read_its_place(device):
    @tile_dsl.jit
    def count(n: T.int32, Y):
        Y: T.Tensor((7, 7, 7), T.int32)
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64):
                T.atomic_add(Y[tuple(sum((i + k) % n for k in list(range(m, m + 15))) % 7 for m in list(range(3)))], 1)

    count(5, y := torch.zeros(7, 7, 7, dtype=torch.int32, device=device))
    assert y[2, 2, 2] == y.sum() == 64
