"""Races, values that leak between iterations, and reads of what nothing wrote are refused at the user's line."""

import textwrap

import pytest
import torch
from snippets import assert_refused, cases, expectation, run_cell, traced

import tile_dsl

THREADS = """
count = T.alloc_var(T.int32)
for i in T.Parallel(128):
    count += 1
A[count] = 1  # Each thread has its own `count`

total = T.alloc_var(T.float32, 10)
for i in T.Parallel(64):
    total += X[0, i]
T.atomic_add(Y[block, 0], total)  # Each thread has its own `total`

total = T.alloc_var(T.float32)
for i in T.Parallel(64):
    total += X[0, i]
T.atomic_max(Y[block, 0], total)  # Each thread has its own `total`

total = T.alloc_var(T.float32)
for i in T.Parallel(64):
    total += X[0, i]
if n > 5:
    total = 0
if t == 0:
    Y[block, 0] = total  # Each thread has its own `total`

total = T.alloc_var(T.float32)
for i in T.Parallel(64):
    total += X[0, i]
of_warp = T.warp_reduce_sum(total)
if t == 0:
    Y[block, 0] = of_warp  # Each thread has its own `total`

found = T.alloc_var(T.int32)
for i in T.Parallel(64):
    if A[i] == 7:
        found = 1
if t == 0:
    if found == 1:
        Y[block, 0] = 1  # Each thread has its own `found`

v, test = T.alloc_var(T.float32), T.alloc_var(T.bool)
for i in T.Parallel(64):
    test = i == 3
    if test:
        v = 1
    test = i > 3
    if test:
        Y[block, i] = v  # Each thread has its own `v`

v = T.alloc_var(T.float32)
for k in range(2):
    for i in T.Parallel(64):
        Y[block, i] = v  # Each thread has its own `v`
    for i in T.Parallel(64):
        v = T.max(v, X[k, i])

v = T.alloc_var(T.float32)
for i in T.Parallel(64):
    if n > 5:
        v = 0
    v += 1
    Y[block, i] = v  # Each thread has its own `v`

if t < 20:
    T.sync_threads()  # threads may take different paths through the `if` at line 5

S = T.alloc_shared((64,))
for k in range(8):
    T.clear(S)  # threads may take different paths through the loop
    if A[t] > k:
        break

for i in T.Parallel(64):
    T.copy(X[i, :], Y[i, :])  # cannot be inside the T.Parallel loop

T.copy(X[t, :], Y[t, :])  # its operands differ between threads

own = T.alloc_local((8,))
for i in T.Parallel(8):
    own[i] = 0  # Each thread has its own

f, r = T.alloc_fragment((8, 8)), T.alloc_fragment((8,))
for i, j in T.Parallel(8, 8):
    r[i] = r[i] * 2 + f[i, j]  # reads `r[0]` while another writes it

for i, j in T.Parallel(64, 64):
    Y[i, 0] += X[i, j]
    X[i, j] = Y[i, 0]  # reads `Y[0, 0]` while another writes it

for i, j in T.Parallel(64, 64):
    Y[i, 0] += X[i, j]
    Y[i, 0] = T.max(Y[i, 0], X[i, j])  # changes it in another way

S = T.alloc_shared((65,))
for i in T.Parallel(64):
    S[i] = S[i + 1]  # reads `S[1]` while another writes it

for i, j in T.Parallel(64, 64):
    X[i, j] = X[j, i]  # while another writes it

for i, j in T.Parallel(64, 64):
    value = X[i, j] * 2
    Y[i // 2, j] = value  # write different values to `Y[0, 0]`

for i in T.Parallel(64):
    if X[0, i] > Y[0, 0]:  # while another writes it
        Y[0, 0] = X[0, i]
        A[0] = i

S = T.alloc_shared((48,))
if t < 48:
    S[t] = X[0, t]
    Y[0, t] = S[47 - t]  # One thread reads `S[47]` while another writes it

Y[block, 0] += X[block, t]  # while another writes it

total = T.alloc_var(T.float32)
for i in T.Parallel(64):
    total += X[block, i]
mean = total / 64
Y[block, 0] = mean  # Each thread has its own `total`

total = T.alloc_var(T.float32)
for i in T.Parallel(64):
    total += X[block, i]
    Y[block, i] = total  # saw only some iterations

found = T.alloc_var(T.int32)
for i in T.Parallel(64):
    if X[block, i] > 0:
        found = 1
if t == 0:
    A[block] = found  # Each thread has its own `found`

v = T.alloc_var(T.int32)
for i in T.Parallel(64):
    if A[i] > 0:
        v = A[i]
    Y[block, i] = v  # Each thread has its own `v`

seen = T.alloc_var(T.int32)
for i in T.Parallel(64):
    seen += 1
    if seen == 1:
        T.atomic_add(Y[block, 0], 1)  # Each thread has its own `seen`

v = T.alloc_var(T.int32)
for i in T.Parallel(64):
    v = A[i]
for i in T.Parallel(64):
    Y[block, i] = v  # Each thread has its own `v`

T.copy(X[t, 0:n], Y[t, 0:n])  # T.copy is run by the whole block

T.fill(Y[block, 0:t], 1)  # T.fill is run by the whole block

T.atomic_add(Y[block, :], X[t, 0])  # T.atomic_add is run by the whole block

S = T.alloc_shared((8, 8))
T.transpose(X[t : t + 8, 0:8], S)  # T.transpose is run by the whole block

for j in T.Parallel(64):
    Y[t, j] = 1  # This subscript differs between threads

T.atomic_add(Y[0, 0], X[block, 0])  # unclear whether each of them should add it
"""

ROLES = """
S, early, late = T.alloc_shared((64,)), T.alloc_barrier(32), T.alloc_barrier(32)
if t < 32:
    T.barrier_arrive(early)
    T.copy(X[0, :], S)
    T.barrier_arrive(late)
else:
    T.barrier_wait(early, 0)
    T.copy(S, Y[block, :])  # no barrier orders this with that

S = T.alloc_shared((64,))
if t < 32:
    for i in T.Parallel(64):
        S[i // 2] = X[0, i]  # write different values to `S[0]`

S, ready = T.alloc_shared((64,)), T.alloc_barrier(48)
if t < 48:
    T.barrier_arrive(ready)
    S[t] = X[0, t]
    Y[block, t] = S[47 - t]  # One thread reads `S[47]` while another writes it

S, ready = T.alloc_shared((64,)), T.alloc_barrier(32)
if t < 32:
    T.barrier_arrive(ready)
    T.copy(X[0, :], S)
else:
    T.barrier_wait(ready, 0)
    T.copy(S, Y[block, :])  # no barrier orders this with that
"""

BLOCKS = """
row = T.alloc_var(T.int32, 0)
for i in T.Parallel(64):
    Y[row, i] = X[block, i]  # Several blocks write different values to `Y[0, 0]`

iteration = T.alloc_var(T.int32)
while iteration < n:
    left = T.alloc_var(T.float32, Y[block, iteration])
    while left > 4:
        left -= 4
    Y[block, iteration] = left
    iteration += 1
A[0] = block  # Several blocks write different values to `A[0]`

for i in T.Parallel(64):
    Y[0, i] += 1  # One block reads `Y[0, 0]` while another writes it

f = T.alloc_fragment((64,))
T.copy(X[block, :], f)
T.copy(f, Y[block // 2, :])  # Several blocks write different values to `Y[0, 0]`

for i in T.Parallel(64):
    Y[block, i] = Y[block + 1, i]  # One block reads `Y[1, 0]` while another writes it

if block == 0:
    T.clear(Y)
T.atomic_add(Y, X)  # One block writes `Y[0, 0]` while another writes it

for i in T.Parallel(32):
    Y[0, block * 16 + i] = X[block, i]  # Several blocks write different values to `Y[0, 16]`
"""

UNWRITTEN = """
S = T.alloc_shared((64,), T.int32)
T.copy(A[0:32], S[0:32])
for i in T.Parallel(64):
    Y[block, i] = X[0, S[i]]  # `S` is uninitialised

f = T.alloc_fragment((64,))
if block == 0:
    T.clear(f)
T.copy(f, Y[block, :])  # `f` is uninitialised

S = T.alloc_shared((64,))
T.atomic_add(S[A[t]], 1)  # `S` is uninitialised

a, c = T.alloc_shared((64, 64)), T.alloc_fragment((64, 64))
T.copy(X, a)
for k in range(n):
    T.gemm(a, a, c, clear_accum=block == 1)  # `c` is uninitialised
T.copy(c, Y)

f, g = T.alloc_fragment((64,)), T.alloc_fragment((64,))
for k in range(64):
    for i in T.Parallel(64):
        g[i] = f[i] + X[k, i]  # `f` is uninitialised
    T.copy(g, f)
T.copy(f, Y[block, :])

f, total = T.alloc_fragment((64,)), T.alloc_fragment((1,))
T.copy(X[0, 0:48], f[0:48])
T.reduce_sum(f, total, dim=0)  # `f` is uninitialised
Y[block, 0] = total[0]

own = T.alloc_local((4,))
for k in range(3):
    own[k] = X[k, t]
Y[block, t] = own[3]  # `own` is uninitialised
"""


@pytest.mark.parametrize(
    "case", [case for group in (THREADS, ROLES, BLOCKS, UNWRITTEN) for case in cases(group)], ids=expectation
)
def test_a_fault_is_refused_at_its_line(case):
    assert_refused(case, traced)


ACCEPTED = """
S, total = T.alloc_shared((2,)), T.alloc_var(T.float32)
for k in range(2):
    total = 0
    for i in T.Parallel(64):
        total += X[k, i]
    total = T.warp_reduce_sum(total)
    if t % 32 == 0:
        S[t // 32] = total
        T.atomic_add(Y[block, 2], total)
    total = S[0] + S[1]
    if t == 0:
        Y[block, k] = total

best = T.alloc_var(T.float32, -1000)
for i in T.Parallel(64):
    best = T.max(best, X[0, i])
T.atomic_max(Y[block, 0], best)

def add(wanted):
    for k in [0, 1]:
        T.atomic_add(Y[block, t], T.if_then_else(wanted, k, 2))
    return T.if_then_else(T.atomic_add(A[0], 1, return_prev=True) > 0, 1, 2)
X[block, t] = add(t < 5)

for i, j in T.Parallel(64, 64):
    Y[i, 0] = X[i, 0]
    A[0] = 1

for i, j in T.Parallel(64, 64):
    if A[i] == j:
        Y[i, 0] -= X[i, j]

for i, j in T.Parallel(64, 64):
    if j == 0:
        Y[i, block] = Y[i, block] * X[i, j] + 1

for i in T.Parallel(64):
    for k in range(n):
        Y[i, block] += X[i, k]
    Y[A[i], 4] = i

for i in T.Parallel(128):
    Y[0, T.min(i, 63)] = X[0, T.min(i, 63)]

S = T.alloc_shared((64,))
S[t] = X[0, t]
for stride in [32, 16, 8]:
    if t < stride:
        S[t] += S[t + stride]
    T.sync_threads()
if t == 0:
    Y[0, 0] = S[0] + S[1]

S = T.alloc_shared((8,))
T.clear(S)
for i in T.Parallel(64):
    Y[0, i] = T.if_then_else(i < 8, S[i], 0) + (S[i - 1] if 0 < i <= 8 else 0)
    if i < n:
        Y[1, i] = S[i]
for k in range(16):
    if k >= 8:
        break
    S[k] = 0

total, scratch = T.alloc_var(T.float32), T.alloc_var(T.float32)
for i in T.Parallel(64):
    total += X[0, i]
    scratch = 0
    for k in range(64):
        scratch += X[k, i]
    Y[1, i] = scratch
T.atomic_add(Y[0, 0], total)
Y[2, t] = total
scratch = 1
Y[3, 0] = scratch

place = T.alloc_var(T.int32, -1)
for i in T.Parallel(64):
    if A[i] == n:
        place = i
if place >= 0:
    Y[0, 0] = place

v, w = T.alloc_var(T.float32), T.alloc_var(T.float32)
for i in T.Parallel(64):
    if A[i] > 0:
        v = 1
    else:
        v = 2
    if A[i] > 5:
        w = X[0, i]
    if A[i] > 5 and n > 0:
        Y[block, i] = v + w

f = T.alloc_fragment((32,))
T.copy(X[0, block * 8], f)
T.copy(f, Y[0, block * 8])

f = T.alloc_fragment((64,))
T.copy(X[block // 2, :], f)
T.copy(f, Y[block // 2, :])
T.copy(Y[block // 2, :], f)

a, c = T.alloc_shared((64, 64)), T.alloc_fragment((64, 64))
b = T.alloc_shared((64, 64))
T.copy(X[0:16, :], a[0:16, :])
T.copy(X, b)
for k in range(n):
    T.gemm(a, b, c, clear_accum=k == 0)
T.copy(c[0:16, :], Y[block * 16, 0])

f, old = T.alloc_fragment((64,)), T.alloc_fragment((64,))
for k in range(n):
    T.copy(f, old)
    for i in T.Parallel(64):
        f[i] = X[k, i] + (old[i] if k > 0 else 0)
    if A[k] > 0:
        T.copy(f, Y[block, :])

S, ready = T.alloc_shared((64,)), T.alloc_barrier(32)
if t >= 32:
    T.barrier_wait(ready, 0)
    T.copy(S, Y[block, :])
else:
    T.copy(X[0, :], S)
    T.barrier_arrive(ready)

x = 1
for i in range(4):
    x = A[i]
    x += 1
    Y[block, i] = x
"""


@pytest.mark.parametrize("case", cases(ACCEPTED))
def test_what_only_looks_like_a_fault_is_accepted(case):
    assert traced(case).launches[0].body


@pytest.mark.parametrize("body", ["if block >= 199:\n    Y[0] = block", "Y[block % 128] = block"])
def test_blocks_that_meet_far_into_the_grid_are_refused(body):
    body = textwrap.indent(body, " " * 8)
    with pytest.raises(tile_dsl.TileError, match="Several blocks write different values"):
        run_cell(f"@T.prim_func\ndef program(Y: T.Tensor((256,))):\n    with T.Kernel(201) as block:\n{body}")


def test_a_run_time_stride_is_checked_at_each_call():
    kernel = run_cell("""
        @tile_dsl.jit
        def kernel(Y: T.Tensor((256,)), stride: T.int32):
            with T.Kernel(4) as block:
                for i in T.Parallel(64):
                    Y[block * stride + i] += 1
    """)["kernel"]
    y = torch.zeros(256)
    kernel(y, 64)
    with pytest.raises(tile_dsl.TileError, match="while another writes it"):
        kernel(y, 32)
    assert y.tolist() == [1] * 256


def test_an_assertion_on_sizes_can_keep_iterations_apart():
    source = """
        @tile_dsl.jit
        def kernel(Y: T.Tensor((32,), T.int32), width: T.int32):
            assert width <= {}
            with T.Kernel(1):
                for i, j in T.Parallel(4, 16):
                    if j < width:
                        Y[i * 8 + j] = j
    """
    y = torch.zeros(32, dtype=torch.int32)
    run_cell(source.format(8))["kernel"](y, 8)
    assert y.tolist() == list(range(8)) * 4
    with pytest.raises(tile_dsl.TileError, match="Several iterations"):
        run_cell(source.format(2**20))["kernel"](y, 8)


def test_a_ratio_of_sizes_is_not_taken_for_zero():
    kernel = run_cell("""
        @tile_dsl.jit
        def kernel(X, Y):
            G, H = T.dynamic("G, H")
            X: T.Tensor((G,), T.int32)
            Y: T.Tensor((H,), T.int32)
            with T.Kernel(1):
                for i in T.Parallel(4):
                    Y[i * (H // G)] = X[i]
    """)["kernel"]
    y = torch.zeros(8, dtype=torch.int32)
    kernel(torch.arange(1, 5, dtype=torch.int32), y)
    assert y.tolist() == [1, 0, 2, 0, 3, 0, 4, 0]
