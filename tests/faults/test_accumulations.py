"""`r[g] += v` and its kin give the serial loop's result, however many iterations share a `g`."""

import math
import operator

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

from .kernels import EVERY_BACKEND, kernel_of, run
from .tensors import integers

pytestmark = EVERY_BACKEND

HOMES = {
    "fragment": ("r = T.alloc_fragment((16,), R.dtype); T.copy(R, r)", "T.copy(r, R)"),
    "shared": ("r = T.alloc_shared((16,), R.dtype); T.copy(R, r)", "T.copy(r, R)"),
    "tensor": ("r = R", ""),
}


def accumulated(update, home, device, x, keys, start):
    before, after = HOMES[home]
    loop = f"for i, j in T.Parallel(12, 32):\n    {update}"
    body = f"x = T.alloc_fragment((12, 32), X.dtype)\nT.copy(X, x)\n{before}\n{loop}\n{after}"
    return run(body, device, X=x, K=keys, R=start)


def serially(fold, place, x, keys, start):
    r = start.tolist()
    for i in range(12):
        for j in range(32):
            g = eval(place, {"i": i, "j": j, "K": keys})
            r[g] = fold(r[g], x[i, j].item())
    return torch.tensor(r).to(start.dtype)


@pytest.mark.parametrize(
    "place, home",
    [("i", "fragment"), ("j % 16", "shared"), ("3", "tensor"), ("(i + j) % 5", "fragment")]
    + [("K[i, j]", home) for home in HOMES],
)
def test_a_sum_takes_in_every_iteration(place, home, device):
    given = integers(12, 32, dtype=torch.float32, device="cpu"), torch.randint(16, (12, 32)), torch.arange(16.0)
    result = accumulated(f"r[{place}] += x[i, j]", home, device, *given)
    assert torch.equal(result, serially(operator.add, place, *given))


@pytest.mark.parametrize(
    "update, fold, dtype",
    [
        ("r[g] = T.max(r[g], x[i, j])", max, torch.float16),
        ("r[g] = T.min(x[i, j], r[g], nan_propagate=True)", min, torch.float32),
        ("old = r[g]; new = old - x[i, j] + 1; r[g] = new", lambda r, x: r - x + 1, torch.int8),
        ("r[g] = T.fma(x[i, j], 2.0, r[g])", lambda r, x: r + 2 * x, torch.float64),
        ("r[g] = r[g] + x[i, j] if x[i, j] > 0 else r[g]", lambda r, x: r + max(x, 0), torch.int64),
        ("if x[i, j] > r[g]: r[g] = x[i, j]", max, torch.float32),
        ("r[g] *= 1 - 2 * (x[i, j] < 0)", lambda r, x: -r if x < 0 else r, torch.float32),
        ("r[g] |= 1 << x[i, j] + 3", lambda r, x: r | 1 << x + 3, torch.int32),
        ("r[g] += T.float32(x[i, j])", operator.add, torch.int32),
        ("r[g] ^= x[i, j]", operator.xor, torch.int16),
    ],
)
def test_each_kind_of_update_is_a_reduction(update, fold, dtype, device):
    given = integers(12, 32, dtype=dtype, device="cpu"), torch.randint(16, (12, 32)), torch.arange(-8, 8).to(dtype)
    result = accumulated(f"g = K[i, j]\n    {update}", "shared", device, *given)
    assert torch.equal(result, serially(fold, "K[i, j]", *given))


def test_a_guard_keeps_a_reduction_inside_its_tile(device):
    body = """
        r = T.alloc_shared((5,), T.bfloat16)
        T.clear(r)
        for i, j in T.Parallel(8, 512):
            if i < 5:
                r[i] += 1
        T.copy(r, R)
    """
    assert run(body, device, R=torch.zeros(5)).tolist() == [512] * 5


def test_iterations_that_read_the_count_see_it_as_a_serial_loop_would(device):
    body = """
        for i in T.Parallel(100):
            slot = Counts[K[i]]
            Counts[K[i]] = slot + 1
            Lists[K[i], slot] = i
    """
    keys = torch.randint(4, (100,))
    lists = run(body, device, K=keys, Counts=torch.zeros(4).int(), Lists=torch.full((4, 100), -1))
    assert [row[row >= 0].tolist() for row in lists] == [(keys == k).nonzero()[:, 0].tolist() for k in range(4)]


def test_threads_and_blocks_add_at_indices_from_memory(device):
    body = """
        thread = T.get_thread_binding()
        Y[0, K[block, thread]] += 1
        Y[1, K[block, 0]] += 1
        for j in T.Parallel(4):
            Y[2 + K[block, 1], j] += 1
    """
    keys = torch.randint(4, (200, 64))
    rows = [keys.flatten().bincount(), keys[:, 0].bincount(), *keys[:, 1].bincount()[:, None].expand(4, 4)]
    assert torch.equal(run(body, device, blocks=200, K=keys, Y=torch.zeros(6, 4).long()), torch.stack(rows))


BY_OWNER = """
    a, x = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
    parts = T.alloc_fragment((128,), T.float32)
    if T.get_thread_binding() < 128:
        T.copy(A, a)
        T.gemm(a, a, x, clear_accum=True)
        T.clear(parts)
        for i, j in T.Parallel(64, 64):
            parts[i // 16 * 32 + i % 8 * 4 + j % 8 // 2] += x[i, j]
        T.copy(parts, Y)
"""


def test_a_sum_by_the_thread_that_holds_each_term_is_right(device):
    a = integers(64, 64, device="cpu")
    expected = (a.float() @ a.float()).view(4, 2, 8, 8, 4, 2).sum((1, 3, 5)).flatten()
    assert torch.equal(run(BY_OWNER, device, threads=256, A=a, Y=torch.zeros(128)), expected)


@pytest.mark.backends("emulator")
def test_a_sum_by_the_thread_that_holds_each_term_stays_in_registers(backend):
    kernel = kernel_of(BY_OWNER, {"A": torch.zeros(64, 64).half(), "Y": torch.zeros(128)}, threads=256).compile()
    assert "atomic" not in kernel.get_kernel_source() and "parts_shared" not in kernel.get_kernel_source()


def test_a_value_of_the_block_is_added_once_and_a_literal_by_each_thread(device):
    body = """
        x, total = T.alloc_fragment((128,), T.float32), T.alloc_fragment((1,), T.float32)
        T.copy(X[block * 128], x)
        T.reduce_sum(x, total, dim=0)
        T.atomic_add(Y[0], total[0] * 2)
        first = X[block]
        T.atomic_add(Y[1], first)
        T.atomic_add(Y[2], 1)
    """
    assert run(body, device, blocks=2, X=torch.ones(256), Y=torch.zeros(3)).tolist() == [512, 2, 128]


def test_each_thread_of_a_per_thread_kernel_adds(device):
    @tile_dsl.kernel
    def weigh(W, Y):
        T.atomic_add(Y[0], W[0])
        Y[1] += 1

    y = torch.zeros(2, device=device)
    weigh[2, 64](torch.full((1,), 3.0, device=device), y)
    assert y.tolist() == [384, 128]


def test_a_threads_own_value_lands_in_the_same_place_on_every_back_end(device):
    body = """
        thread, x = T.get_thread_binding() * 3, T.alloc_fragment((256,), T.float32)
        T.copy(X, x)
        for i in T.Parallel(256):
            x[i] += thread
        T.copy(x, X)
    """
    assert torch.equal(run(body, device, X=torch.zeros(256)), torch.arange(256.0) % 64 * 3)


def test_roles_keep_their_own_threads_and_variables(device):
    body = """
        thread, total = T.get_thread_binding(), T.alloc_var(T.int32, 1)
        s = T.alloc_shared((256,), T.int32)
        T.clear(s)
        if thread >= 32:
            total += 2
            for i in T.Parallel(100):
                s[i] = thread
            s[100 + T.atomic_add(Y[255], 1, return_prev=True)] = total
        else:
            T.fill(s[200:210], 7)
            s[210 + thread] = total
        T.copy(s[0:255], Y[0:255])
    """
    expected = [32 + i % 64 for i in range(100)] + [3] * 64 + [0] * 36 + [7] * 10 + [1] * 32 + [0] * 13 + [64]
    assert run(body, device, threads=96, Y=torch.zeros(256).int()).tolist() == expected


def test_blocks_that_race_only_at_some_sizes_are_refused_at_those(device):
    @tile_dsl.jit
    def total(X, Y: T.Tensor((1,), T.float32)):
        N = T.dynamic("N")
        X: T.Tensor((N,), T.float32)
        with T.Kernel(T.ceildiv(N, 64), threads=64) as block:
            x, part = T.alloc_fragment((64,), T.float32), T.alloc_fragment((1,), T.float32)
            T.copy(X[block * 64], x)
            T.reduce_sum(x, part, dim=0)
            T.copy(part, Y)

    y = torch.full((1,), math.nan, device=device)
    with pytest.raises(tile_dsl.TileError, match=r"Several blocks write different values to `Y\[0\]`"):
        total(torch.ones(65, device=device), y)
    assert y.isnan().all()
    total(torch.ones(64, device=device), y)
    assert y.item() == 64


@pytest.mark.parametrize(
    ("update", "term", "dtype", "expected"),
    [
        ("Y[I[i]] + X[i]", -0.5, torch.int32, [9, -10, 0, 99]),
        ("Y[I[i]] + X[i]", 0.5, torch.int32, [10, -9, 0, 100]),
        ("T.min(Y[I[i]], X[i])", 2**40, torch.int32, [10, -10, 0, 100]),
        ("T.max(Y[I[i]], X[i])", -300, torch.int8, [10, -10, 0, 100]),
        ("T.int8(Y[I[i]] + X[i])", 100, torch.int32, [110, 90, 100, -56]),
    ],
)
def test_a_term_meets_the_old_value_before_it_is_converted(update, term, dtype, expected, device):
    body, y = f"for i in T.Parallel(4):\n    Y[I[i]] = {update}", torch.tensor([10, -10, 0, 100], dtype=dtype)
    assert run(body, device, I=torch.tensor([2, 0, 3, 1]), X=torch.full((4,), term), Y=y).tolist() == expected


@pytest.mark.parametrize(
    "lines",
    [
        "a = T.alloc_local((1,))\na[0] = 0\nfor i in T.Parallel(128):\n    if i == 3:\n        a[0] = 1\n"
        "    Y[i] = a[0]",
        "a = T.alloc_local((2,))\na[1] = 0\nfor i in T.Parallel(128):\n    a[0] = i\n    a[1] += a[0]\n    Y[i] = a[1]",
        "a = T.alloc_var(T.float32)\nfor i in T.Parallel(128):\n    a += 1\n"
        "if T.get_thread_binding() == 0:\n    T.atomic_add(Y[0], a)",
    ],
)
def test_a_threads_share_of_a_loop_is_refused_as_a_result(lines, device):
    with pytest.raises(tile_dsl.TileError, match="Each thread has its own `a`"):
        run(lines, device, Y=torch.zeros(128))


def test_a_variable_that_every_iteration_sets_is_accepted(device):
    body = """
        a, b = T.alloc_var(T.float32), T.alloc_var(T.float32)
        for i in T.Parallel(128):
            for j in range(4):
                if j == 0:
                    a = 0
                a += 1
            if i < 64:
                b = 1
            if i >= 64:
                b = 2
            Y[i] = a + b
    """
    assert run(body, device, Y=torch.zeros(128)).tolist() == [5] * 64 + [6] * 64


def test_blocks_that_copy_their_own_number_to_overlapping_boxes_are_refused(device):
    @tile_dsl.jit
    def overlap(Y: T.Tensor((32,), T.float32)):
        with T.Kernel(3, threads=32) as block:
            s = T.alloc_shared((8,), T.float32)
            T.fill(s, block)
            T.copy(s, Y[block * 6])

    with pytest.raises(tile_dsl.TileError, match="Several blocks write different values"):
        overlap(torch.zeros(32, device=device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_wider_term_is_added_before_it_is_rounded(dtype, device):
    x, start = torch.randn(64) * 100, (torch.randn(64) * 100).to(dtype)
    x[:2], start[:2] = torch.tensor([70000, 1000.3]), torch.tensor([-60000, -1000])
    keys = torch.arange(64)
    result = run("for i in T.Parallel(64):\n    R[K[i]] += X[i]", device, K=keys, X=x, R=start)
    assert torch.equal(result, (start + x).to(dtype))


@pytest.mark.parametrize("memory", [None, "alloc_shared", "alloc_fragment"])
def test_a_wider_factor_multiplies_before_it_is_rounded(memory, device):
    start, x = torch.tensor([2.0**15, 2.0**-14, 3, 0]).half(), torch.tensor([2.0**-30, 2.0**20, 2, 5] + [2.0] * 4)
    body = "for i in T.Parallel(8):\n    R[K[i]] *= X[i]"
    if memory:
        body = f"r = T.{memory}((4,), T.float16)\nT.copy(R, r)\n{body.replace('R[', 'r[')}\nT.copy(r, R)"
    result = run(body, device, K=torch.tensor([0, 1, 2, 3, 2, 2, 2, 1]), X=x, R=start)
    assert result.tolist() == [2.0**-15, 128, 48, 0]


def test_a_guarded_maximum_leaves_other_elements_alone(device):
    body = "for i, j in T.Parallel(2, 8):\n    if i < 1:\n        R[i] = T.max(R[i], X[j])"
    result = run(body, device, X=torch.arange(8.0), R=torch.full((2,), math.nan))
    assert result[0] == 7 and result[1].isnan()


def test_threads_and_blocks_may_meet_through_a_run_time_modulus(device):
    @tile_dsl.kernel
    def sums(X, Y, groups):
        i = tile_dsl.program_id(0) * tile_dsl.num_threads(0) + tile_dsl.thread_id(0)
        Y[i % groups] += X[i]

    y = torch.zeros(4, device=device)
    sums[2, 64](torch.ones(128, device=device), y, 4)
    assert y.tolist() == [32] * 4


def test_a_maximum_keeps_its_terms_own_conversions(device):
    body = """
for i in T.Parallel(2):
    if T.uint8(X[i]) > R[K[i]]:
        R[K[i]] = T.uint8(X[i])
for i in T.Parallel(2):
    R[K[i]] = T.max(R[K[i]], F[i])
"""
    x, keys, start = (torch.tensor(each, dtype=torch.int32) for each in ([300, 5, 0], [0, 1], [0, 0]))
    assert run(body, device, X=x, K=keys, F=torch.tensor([math.nan, 9.5]), R=start).tolist() == [44, 9]
