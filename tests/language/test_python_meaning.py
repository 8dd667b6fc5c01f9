"""Kernels compute what the same lines would in Python, on every back end."""

import math

import pytest
import torch

import tile_dsl
import tile_dsl.language as T


@T.macro
def replace(place: T.Ref, value):
    old = place
    place = value
    return old, value


@T.macro
def factorial(n):
    if n == 0:
        return 1
    return n * factorial(n - 1)


def test_names_hold_snapshots_and_variables_hold_state(device):
    @tile_dsl.jit
    def kernel(A: T.Tensor((8,), T.int32)):
        Out = T.empty((12,), T.int32)
        with T.Kernel(1, threads=32):
            before, held = A[0], (A[1] + 1,)
            A[0], A[1] = A[1], A[0]
            Out[0], Out[1] = before, held[0]
            Out[2], Out[3] = replace(A[2], A[2] + 100)
            a, b = T.alloc_var(T.int32, 1), T.alloc_var(T.int32, init=1)
            for _ in range(6):
                a, b = b, a + b
            Out[4] = a + replace(a, 0)[0] + a
            for k in T.serial(3):
                fresh = T.alloc_var(T.int32)
                fresh += k
                Out[5] = fresh[0]
            sums = [T.alloc_var(T.int32) for _ in range(2)]

            @T.macro
            def add(value):
                nonlocal b
                b += value

            for k in range(7, 0, -3):
                sums[0] += k
                sums[1] = k
                add(k)
            Out[6], Out[7], Out[8] = *sums, b
            for k in range(2):
                Out[9 + k] = A[7 - k]
            Out[11] = factorial(4)
        return Out

    a = torch.arange(10, 18, dtype=torch.int32, device=device)
    assert kernel(a).tolist() == [10, 12, 12, 112, 26, 2, 12, 1, 33, 17, 16, 24]
    assert a[:3].tolist() == [11, 10, 112]


def control_flow(x, step, Out, variable):
    total = variable(0)
    for k in range(x, 20, step):
        if k % 3 == 0:
            continue
        elif 10 < k <= 14 and not x < 0:
            break
        total += k
    Out[0] = total
    for k in range(2):
        Out[1] = k
    else:
        Out[2] = 7
    left, iterations = variable(abs(x) + 1), variable(0)
    while True:
        if left == 1 or iterations > 50:
            break
        left = left // 2 if left % 2 == 0 else 3 * left + 1
        iterations += 1
    Out[3] = iterations
    width = 8
    while width > 1:
        width //= 2
        iterations += width
    for position, weight in enumerate((3, 5, 7)):
        if position == 2:
            break
        iterations += weight * x
    Out[4] = iterations
    Out[5], Out[6], Out[7] = x // step, x % step, (x + step - 1) // step


def test_control_flow_and_division_match_python(device):
    inlined = T.macro(control_flow)

    @tile_dsl.jit
    def kernel(Cases: T.Tensor((32, 2), T.int32)):
        Out = T.empty((32, 8), T.int32)
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            results = T.alloc_local((8,), T.int32)
            inlined(Cases[t, 0], Cases[t, 1], results, lambda first: T.alloc_var(T.int32, first))
            T.copy(results, Out[t, :])
        return Out

    cases = [(x, step) for x in (-36, -7, -1, 0, 1, 6, 11, 27) for step in (1, 2, 5, -3)]
    expected = [[0] * 8 for _ in cases]
    for case, row in zip(cases, expected, strict=True):
        control_flow(*case, row, int)
    assert kernel(torch.tensor(cases, dtype=torch.int32, device=device)).tolist() == expected
    assert (T.floordiv(-7, 2), T.floormod(-7, 2), T.ceildiv(-36, 5)) == (-4, 1, -7)


FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf sigmoid sin cos tan asin acos atan sinh cosh tanh"
FUNCTIONS += " asinh acosh atanh floor ceil trunc round abs isnan isinf isfinite"
PAIRS = [(getattr(T, name), getattr(torch, name)) for name in FUNCTIONS.split()] + [
    (lambda x: T.max(x, 0), lambda x: torch.fmax(x, torch.zeros(()))),
    (lambda x: T.max(x, 0, nan_propagate=True), torch.relu),
    (lambda x: T.clamp(x, -1, 0.5, nan_propagate=True), lambda x: x.clamp(-1, 0.5)),
    (lambda x: T.cast(x * 1.001, T.bfloat16), lambda x: (x * 1.001).bfloat16()),
    (lambda x: T.int8(T.clamp(x, -3, 3)), lambda x: x.nan_to_num(-3).clamp(-3, 3).to(torch.int8)),
    (lambda x: T.reinterpret(T.int32, x) >> 23 & 255, lambda x: x.view(torch.int32) >> 23 & 255),
    (lambda x: T.pow(2, x) + T.exp10(x), lambda x: 2**x + 10**x),
    (lambda x: T.copysign(T.fmod(x, 2), -x), lambda x: torch.copysign(torch.fmod(x, 2), -x)),
    (lambda x: T.fma(x, 2, T.atan2(x, 3)), lambda x: x * 2 + torch.atan2(x, torch.tensor(3.0))),
]


def test_scalar_functions_match_torch(device):
    @tile_dsl.jit
    def kernel(X: T.Tensor((10,))):
        Out = T.empty((len(PAIRS), 10))
        with T.Kernel(1, threads=32):
            for i in T.Parallel(10):
                for row, (function, _) in enumerate(PAIRS):
                    Out[row, i] = function(X[i])
        return Out

    x = torch.tensor([-2.5, -0.75, 0.0, 0.5, 1.5, 2.5, 3.25, math.inf, -math.inf, math.nan])
    expected = torch.stack([function(x).float() for _, function in PAIRS])
    torch.testing.assert_close(kernel(x.to(device)).cpu(), expected, equal_nan=True, rtol=1e-5, atol=1e-6)


def test_slices_mask_overlap_and_accumulate(device):
    @tile_dsl.jit
    def kernel(X: T.Tensor((8, 16)), Out: T.Tensor((6, 8, 16)), n: T.int32):
        with T.Kernel(1, threads=32):
            tile, sums = T.alloc_shared((8, 16)), T.alloc_fragment((8, 16))
            T.copy(X[1:n, :], tile)
            T.copy(tile, Out[0, :, :])
            T.copy(tile, Out[1, 2:n, :])
            T.copy(X[:n, :n], Out[2, :n, :n])
            T.copy(tile[: n - 3, :], Out[2, 6, 0])
            T.copy(tile[: n - 4, :], Out[1, 0, 0])
            T.copy(X, tile)
            T.copy(tile[0:7, :], tile[1:8, :])
            T.atomic_add(Out[3, 0, 0], tile)
            T.atomic_max(Out[4, :n, :], X[:n, :])
            T.cumsum(tile, sums, dim=1, reverse=True)
            T.copy(sums, Out[5, ...])
            T.fill(Out[5, n:, 0], 9)

    x, out = torch.arange(128.0).view(8, 16), torch.full((6, 8, 16), 20.0, device=device)
    expected, moved = out.cpu().clone(), torch.cat([x[:1], x[:7]])
    expected[0] = torch.cat([x[1:5], torch.zeros(4, 16)])
    expected[1, 2:5], expected[2, :5, :5], expected[3] = x[1:4], x[:5, :5], moved + 20
    expected[4, :5], expected[5] = x[:5].clamp(min=20), moved.flip(1).cumsum(1).flip(1)
    expected[5, 5:, 0], expected[2, 6:], expected[1, 0] = 9, x[1:3], x[1]
    kernel(x.to(device), out, 5)
    assert torch.equal(out.cpu(), expected)


def test_each_tile_and_thread_is_visited_once(device):
    @tile_dsl.jit
    def kernel(Order, Visits, Threads: T.Tensor((2, 4, 8), T.int32)):
        rows, columns = T.dynamic("rows columns")
        Order: T.Tensor((rows, columns), T.int32)
        Visits: T.Tensor((rows, columns), T.int32)
        with T.Kernel(4, threads=32) as block:
            wave = T.alloc_var(T.int32)
            for i, j in T.Persistent([rows, columns], 4, block, group_size=4):
                Order[i, j] = wave * 4 + block
                wave += 1
                for _ in T.Parallel(1):
                    T.atomic_add(Visits[i, j], 1)
        with T.Kernel(columns, rows, threads=(8, 4, 2)) as (j, i):
            T.use_swizzle(2)
            x, y, z = T.get_thread_bindings()
            T.atomic_add(Threads[z, y, x], 1)
            if x + y + z == 0:
                Visits[i, j] += 10

    order, visits = (torch.zeros(3, 9, dtype=torch.int32, device=device) for _ in range(2))
    threads = torch.zeros(2, 4, 8, dtype=torch.int32, device=device)
    kernel(order, visits, threads)
    assert visits.unique().tolist() == [11] and threads.unique().tolist() == [27]
    assert order[:, :8].tolist() == [[j // 4 * 12 + i * 4 + j % 4 for j in range(8)] for i in range(3)]


@pytest.mark.backends("cpu", "emulator")
def test_print_and_assert_reach_the_user(device, capfd):
    @tile_dsl.jit
    def kernel(A: T.Tensor((2,), T.int32)):
        with T.Kernel(1, threads=32):
            T.print(A, msg="input")
            T.print(A[0] + A[1], "sum")
            assert A[0] < A[1], "not sorted"

    kernel(torch.tensor([3, 4], dtype=torch.int32))
    lines = capfd.readouterr().out.splitlines()
    assert [line[line.index(word) :] for line, word in zip(lines, ("input", "input", "sum"), strict=True)] == [
        "input A[0] = 3",
        "input A[1] = 4",
        "sum 7",
    ]
    with pytest.raises(tile_dsl.TileError, match="not sorted"):
        kernel(torch.tensor([4, 3], dtype=torch.int32))


def test_a_variable_is_read_from_a_container_as_from_a_name(device):
    @tile_dsl.jit
    def kernel(A: T.Tensor((8,), T.int32)):
        Out = T.empty((7,), T.int32)
        with T.Kernel(1, threads=32):
            state, pair, total = {"best": T.alloc_var(T.int32)}, [], T.alloc_var(T.int32)
            for k in (1, 2):
                pair.append(T.alloc_var(T.int32, init=A[k]))

            def add(value):
                nonlocal total
                total += value

            frozen = lambda value=total: value  # noqa: E731
            before = state["best"]
            state["best"] = 9
            pair[0], pair[1] = pair[1], pair[0]
            Out[0], Out[1], Out[2] = before, pair[0], pair[1]
            for k in range(4):
                old = [pair[0], pair[1]]
                pair[0] = old[1]
                pair[1] = old[0] + old[1]
                add(A[k])
            for each in state.values():
                each += 1
            Out[3], Out[4], Out[5], Out[6] = pair[1], total, frozen(), state["best"]
        return Out

    assert kernel(torch.arange(8, dtype=torch.int32, device=device)).tolist() == [0, 2, 1, 11, 6, 0, 9]


def test_a_copy_of_a_container_keeps_its_values(device):
    @tile_dsl.jit
    def kernel(A: T.Tensor((4,), T.int32)):
        Out = T.empty((7,), T.int32)
        with T.Kernel(1, threads=1):
            pair = list(T.alloc_var(T.int32, init=1) for _ in range(1))  # noqa: C400
            pair = [*pair, T.alloc_var(T.int32, init=1)]
            state, alias = {"sum": T.alloc_var(T.int32, init=5)}, pair
            sliced = pair[:]
            starred = [*pair]
            named = state.copy()
            for k in range(4):
                old = list(pair)
                pair[0] = old[1]
                pair[1] = old[0] + old[1]
                state["sum"] += A[k]
            sliced[0] = 7
            for at, value in enumerate([*alias, sliced[0], sliced[1], starred[1], named["sum"], state["sum"]]):
                Out[at] = value
        return Out

    assert kernel(torch.arange(4, dtype=torch.int32, device=device)).tolist() == [5, 8, 7, 1, 1, 5, 11]


def test_a_hash_of_an_index_wraps(device):
    @tile_dsl.jit
    def kernel(Y: T.Tensor((T.dynamic("N"), 3), T.int32)):
        with T.Kernel(Y.shape[0], threads=32) as i:
            short, long = T.int32(i * 2654435761), T.int64(i) * 2000000011 * 2000000033 * 7 + 1
            Y[i, 0], Y[i, 1], Y[i, 2] = short % 7, long < 0, long % 7

    kernel(y := torch.zeros(5, 3, dtype=torch.int32, device=device))
    index = torch.arange(5, device=device)
    short, long = (index * 2654435761).int(), index * 2000000011 * 2000000033 * 7 + 1
    assert torch.equal(y, torch.stack([short % 7, long < 0, long % 7], 1).int())
