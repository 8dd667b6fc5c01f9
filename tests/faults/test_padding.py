"""The zeros that pad a copy never win a maximum or a minimum."""

import math

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

from .kernels import EVERY_BACKEND, kernel_of, run

pytestmark = EVERY_BACKEND

TILES = """
x, s = T.alloc_fragment((4, 64), T.float32), T.alloc_shared((4, 64), T.float16)
top = T.alloc_fragment((4,), T.float32)
T.fill(top, -1000)
"""
ROW_MAXIMA = {
    "through shared memory, in a pipeline": """
for k in T.Pipelined(3, num_stages=2):
    T.copy(X[0, k * 64], s)
    T.copy(s, x)
    T.reduce_max(x, top, dim=1, clear=False)
""",
    "from before the start": """
for k in range(2):
    T.copy(X[0, k * 64 - 10], s)
    T.reduce_max(s, top, dim=1, clear=False, nan_propagate=True)
""",
    "element by element first": """
T.fill(x, -1000)
for k in range(2):
    T.copy(X[0, k * 64], s)
    for i, j in T.Parallel(4, 64):
        value = s[i, j]
        x[i, j] = T.max(x[i, j], value)
T.reduce_max(x, top, dim=1)
""",
    "in a parallel loop": """
for i, j in T.Parallel(4, 128):
    top[i] = T.max(top[i], X[i, j])
""",
    "by comparison": """
for k in range(2):
    for i, j in T.Parallel(4, 64):
        s[i, j] = X[i, k * 64 + j]
    for i in T.Parallel(4):
        for j in range(64):
            if s[i, j] > top[i]:
                top[i] = s[i, j]
""",
    "by passing over the lesser": """
for i in T.Parallel(4):
    for j in range(128):
        if X[i, j] <= top[i]:
            continue
        top[i] = X[i, j]
""",
    "an iteration after the copy": """
slots = T.alloc_shared((2, 4, 64), T.float16)
T.copy(X[0, 0], slots[0, :, :])
for k in range(2):
    T.copy(X[0, k * 64 + 64], slots[(k + 1) % 2, :, :])
    T.reduce_max(slots[k % 2, :, :], top, dim=2, clear=False)
""",
    "copied in a branch": """
for k in range(2):
    if X[0, 0] * k < 0:
        T.copy(X[0, 64], x)
    else:
        T.copy(X[0, 0], x)
    T.reduce_max(x, top, dim=1, clear=False)
""",
    "with its place, ties going to the first": """
wide = T.alloc_shared((4, 128), T.float16)
T.copy(X[0, 0], wide)
for i in T.Parallel(4):
    best, at = T.alloc_var(T.float32, -1000), T.alloc_var(T.int32)
    for j in range(128):
        is_better = wide[i, j] > best or (wide[i, j] == best and j < at)
        if is_better:
            best, at = wide[i, j], j
    top[i] = X[i, at]
""",
    "in two halves, through a view": """
halves = T.alloc_shared((8, 64), T.float16)
T.copy(X[0:4, 0:64], T.reshape(halves, (4, 128))[:, 0:64])
T.copy(X[0:4, 64:128], T.reshape(halves, (4, 128))[:, 64:128])
T.reduce_max(T.reshape(halves, (4, 128)), top, dim=1)
""",
    "of two tiles, strided": """
for i, j in T.Parallel(4, 64):
    x[i, j], s[i, j] = X[i, 2 * j], X[i, 2 * j + 1]
for i, j in T.Parallel(4, 64):
    x[i, j] = T.max(x[i, j], s[i, j])
T.reduce_max(x, top, dim=1)
""",
    "by a tree of threads": """
line, t = T.alloc_shared((4, 128), T.float32), T.get_thread_binding()
T.copy(X[0, 0], line)
for reach in [64, 32, 16, 8, 4, 2, 1]:
    if t < reach:
        for i in range(4):
            line[i, t] = T.max(line[i, t], line[i, t + reach])
T.copy(line[:, 0], top)
""",
    "in a thread's own array": """
for i in T.Parallel(4):
    mine, best = T.alloc_local((128,), T.float32), T.alloc_var(T.float32, -1000)
    T.copy(X[i, 0], mine)
    for j in range(128):
        best = T.max(best, mine[j])
    top[i] = best
""",
}


def negative(*shape):
    return -torch.randperm(math.prod(shape)).view(shape).half() - 1


@pytest.mark.parametrize("form", ROW_MAXIMA)
def test_a_rows_maximum_skips_padding(form, device):
    x = negative(4, 104)
    assert torch.equal(
        run(TILES + ROW_MAXIMA[form] + "T.copy(top, Y)", device, X=x, Y=torch.zeros(4)), x.amax(1).float()
    )


def test_a_minimum_skips_what_lies_past_a_run_time_end(device):
    body = "x, low = T.alloc_fragment((64,), T.int8), T.alloc_fragment((1,), T.int32)\n"
    body += "T.copy(X[0:N[0]], x)\nT.reduce_min(x, low, dim=0)\nT.copy(low, Y)"
    x = torch.arange(100, 0, -1).char()
    assert run(body, device, X=x, N=torch.tensor([10]), Y=torch.zeros(1).int()).item() == 91


def test_padded_rows_stay_zero_and_out_of_a_second_maximum(device):
    body = TILES + "T.copy(X[0, 0], x)\nT.reduce_max(x, top, dim=1)\nT.copy(top, Y[0])\n"
    body += "one = T.alloc_fragment((1,))\nT.reduce_max(top, one, dim=0)\nT.copy(one, Y[4])\nT.atomic_max(Y[5], top)"
    x = negative(3, 50)
    rows = x.amax(1).tolist()
    assert run(body, device, X=x, Y=torch.full((9,), -999.0)).tolist() == [*rows, 0, max(rows), *rows, -999]


def test_a_running_maximum_from_the_end_skips_padding(device):
    body = "x = T.alloc_fragment((64,))\nT.copy(X[0], x)\nT.cummax(x, reverse=True)\nT.copy(x, X[0])"
    x = negative(50).float()
    assert torch.equal(run(body, device, X=x), x.flip(0).cummax(0)[0].flip(0))


def test_a_window_skips_padding_and_a_clamp_leaves_it_zero(device):
    body = """
        x, total = T.alloc_fragment((64,)), T.alloc_fragment((1,))
        for i in T.Parallel(50):
            Y[i] = T.max(X[i - 1], X[i], X[i + 1])
        T.copy(X[0], x)
        for i in T.Parallel(64):
            x[i] = T.clamp(x[i], -1.0, 1.0)
        T.reduce_sum(x, total, dim=0)
        Y[50] = total[0]
    """
    x = negative(50).float()
    assert run(body, device, X=x, Y=torch.zeros(51)).tolist() == [*torch.max_pool1d(x[None], 3, 1, 1)[0].tolist(), -50]


def test_the_second_greatest_is_no_padding_either(device):
    body = TILES + "T.copy(X[0, 0], x)\nT.reduce_max(x, top)\nfor i, j in T.Parallel(4, 64):\n"
    body += "    x[i, j] = -T.infinity(T.float32) if x[i, j] == top[i] else x[i, j]\n"
    body += "T.reduce_max(x, top)\nT.copy(top, Y)"
    x = negative(4, 50)
    assert torch.equal(run(body, device, X=x, Y=torch.zeros(4)), x.topk(2).values[:, 1].float())


def test_what_the_program_writes_over_padding_counts(device):
    body = TILES + "T.copy(X[0, 0], x)\nfor i in T.Parallel(4):\n    x[i, 60] = 0\nT.reduce_max(x, top)\nT.copy(top, Y)"
    assert run(body, device, X=negative(4, 50), Y=torch.ones(4)).tolist() == [0] * 4


@pytest.mark.backends("cpu", "emulator", "cuda")
def test_a_role_skips_the_padding_that_another_copied(device):
    @tile_dsl.jit
    def row_max(X):
        N = T.dynamic("N")
        X: T.Tensor((8, N), T.float32)
        Y = T.empty((8,), T.float32)
        with T.Kernel(1, threads=256):
            x, top, full = T.alloc_shared((8, 64), T.float32), T.alloc_fragment((8,), T.float32), T.alloc_barrier(128)
            with T.ws(1):
                T.tma_copy(X[0, 0], x, barrier=full)
                T.barrier_arrive(full)
            with T.ws(0):
                T.barrier_wait(full, 0)
                T.reduce_max(x, top, dim=1)
                T.copy(top, Y)
        return Y

    x = negative(8, 40).float().to(device)
    assert torch.equal(row_max(x), x.amax(1))


def test_padded_rows_of_a_running_maximum_bring_no_nan(device):
    body = """
        x, top, out = T.alloc_fragment((4, 64)), T.alloc_fragment((4,)), T.alloc_fragment((64,))
        T.copy(X[0, 0], x)
        T.fill(top, -T.infinity(T.float32))
        T.reduce_max(x, top, dim=1, clear=False)
        for i, j in T.Parallel(4, 64):
            x[i, j] = T.exp(x[i, j] - top[i]) * W[i]
        T.reduce_sum(x, out, dim=0)
        T.copy(out, Y)
    """
    assert run(body, device, X=torch.ones(3, 64), W=torch.ones(3), Y=torch.zeros(64)).tolist() == [3] * 64


@pytest.mark.parametrize("start", ["k * 4", "4 - k * 4"])
def test_rows_that_are_padding_in_one_iteration_keep_the_other_iterations_maximum(start, device):
    body = TILES + "T.fill(top, -T.infinity(T.float32))\nfor k in range(2):\n"
    body += f"    T.copy(X[{start}, 0], x)\n    T.reduce_max(x, top, dim=1, clear=False)\nT.copy(top, Y)"
    x = negative(6, 64)
    assert run(body, device, X=x, Y=torch.zeros(4)).tolist() == [x[row::4].max().item() for row in range(4)]


@pytest.mark.backends("cpu", "emulator", "cuda")
def test_padding_is_skipped_where_the_consumer_comes_first_in_the_source(device):
    body = """
        x, top, full = T.alloc_shared((8, 64), T.float32), T.alloc_fragment((8,), T.float32), T.alloc_barrier(128)
        with T.ws(0):
            T.barrier_wait(full, 0)
            T.reduce_max(x, top, dim=1)
            T.copy(top, Y)
        with T.ws(1):
            T.copy(X[0, 0], x)
            T.barrier_arrive(full)
    """
    x = negative(8, 40).float()
    assert torch.equal(run(body, device, threads=256, X=x, Y=torch.zeros(8)), x.amax(1))


def test_a_role_skips_padding_in_a_fragment_from_outside_it(device):
    body = """
        x = T.alloc_fragment((100, 64), T.float32)
        if T.get_thread_binding() < 64:
            T.copy(X[0, 0], x)
            T.atomic_max(Y, x)
    """
    x, y = negative(100, 48).float(), torch.full((100, 64), -1e6)
    assert torch.equal(run(body, device, threads=96, X=x, Y=y), torch.cat([x, y[:, 48:]], 1))


@pytest.mark.backends("cpu", "emulator", "cuda")
def test_padding_is_still_padding_after_a_break(device):
    body = """
        s, top = T.alloc_shared((64,)), T.alloc_fragment((1,))
        for k in range(2):
            T.copy(X[0], s)
            if X[0] < 0:
                break
            T.fill(s, 3)
        T.reduce_max(s, top, dim=0)
        T.copy(top, Y)
    """
    assert run(body, device, X=-torch.ones(50), Y=torch.zeros(1)).item() == -1


def test_columns_past_the_edge_stay_padding_in_rows_past_a_run_time_end(device):
    body = """
        x, columns, top = T.alloc_fragment((64, 8)), T.alloc_fragment((8,)), T.alloc_fragment((1,))
        T.copy(X[0 : N[0], 0:8], x)
        T.reduce_max(x, columns, dim=0)
        T.reduce_max(columns, top, dim=0)
        T.copy(top, Y)
    """
    assert run(body, device, X=-torch.ones(64, 3), N=torch.tensor([49]), Y=torch.zeros(1)).item() == -1


@pytest.mark.backends("cpu", "emulator", "cuda")
def test_a_warp_reduction_skips_padding(device):
    body = """
    x, t = T.alloc_shared((32,)), T.get_thread_binding()
    T.copy(X[0], x)
    Y[0] = T.warp_reduce_max(x[t])
    Y[1] = T.warp_reduce_min(P[t])
    """
    x = torch.arange(1.0, 21)
    assert run(body, device, threads=32, X=-x, P=x.int(), Y=torch.zeros(2)).tolist() == [-1, 1]


@pytest.mark.parametrize("mask, needs_flags", [("j < N", False), ("j < N + 1", True), ("i < N", True)])
def test_padding_that_is_masked_by_hand_costs_nothing(mask, needs_flags, device):
    body = f"""
    x, top = T.alloc_fragment((4, 64)), T.alloc_fragment((4,))
    T.copy(X[0, 0], x)
    for i, j in T.Parallel(4, 64):
        x[i, j] = T.if_then_else({mask}, x[i, j], -1000)
    T.reduce_max(x, top, dim=1)
    T.copy(top, Y)
    """
    x, y = -torch.arange(1.0, 201, device=device).view(4, 50), torch.zeros(4, device=device)
    kernel = kernel_of(body, {"X": x, "Y": y}, N=50)
    kernel(x, y)
    assert torch.equal(y, x.amax(1))
    assert ("x_padding" in kernel.get_kernel_source(x, y)) == needs_flags


@pytest.mark.backends("cpu", "emulator", "cuda")
def test_padding_passes_through_a_threads_own_array(device):
    body = """
    own, s, thread = T.alloc_local((2,), T.float32), T.alloc_shared((64, 2), T.float32), T.get_thread_binding()
    T.copy(X[thread, 0:2], own)
    own[0] += 1
    T.copy(own, s[thread, 0:2])
    T.atomic_min(Y[0:64, 0:2], s)
    """
    found = run(body, device, X=torch.full((63, 2), 5.0), Y=torch.full((64, 2), 9.0))
    assert found[-2:].tolist() == [[6, 5], [1, 9]]
