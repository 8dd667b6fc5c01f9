"""What cannot have Python's meaning is refused at the user's line, with a remedy."""

import re
import sys

import pytest
import torch
from expecttest import assert_expected_inline
from snippets import assert_refused, cases, expectation, run_cell, traced

import tile_dsl
import tile_dsl.language as T

NAMES = """
v = A[t]
if v > 3:
    v = 3
A[t] = v  # `v` was assigned in the run-time `if` at line 6

x = 0
for i in range(4):
    x = x + A[i]  # cannot carry a value

x = 1
for i in range(4):
    A[i] = x
    if n > 0:
        x = 2  # cannot carry a value

x = 1
def helper():
    return x
for i in range(4):
    A[i] = helper()
    x = 2  # cannot carry a value

x = 1
def inner():
    return x  # has no value outside it
def outer():
    return inner()
if n > 0:
    x = 2
A[0] = outer()

x = 1
@T.macro
def inner():
    A[0] = x  # has no value outside it
if n > 0:
    x = 2
[inner][0]()

x = [1]
if n > 0:
    x = [2]
A[0] = sum([x for x in x])  # has no value outside it

import numpy
scale = numpy.ones(2)
for i in range(4):
    A[i] = scale[0]  # What `scale` holds is changed
    scale *= 2

class Cursor:
    at = 0
    def take(self):
        self.at += 1
        return self.at
cursor = Cursor()
for i in range(4):
    A[cursor.take()] = 0  # What `cursor` holds is changed

items = [1, 2]
A[0] = items.pop() if n > 0 else 0  # Python runs both arms

T.clear(A[:-n])  # Only a Python constant counts from the end

for i in range(4):
    pass
A[0] = i  # has no value outside it

if n > 0:
    S = T.alloc_shared((8,))
T.clear(S)  # has no value outside it

found = []
for i in range(4):
    found.append(1)  # A Python list is changed in the device loop

state = {"count": 0}
if n > 0:
    state["count"] += 1  # A Python dict is changed

kept = {}
def keep(value):
    kept[0] = value
for i in range(4):
    keep(A[i])
A[0] = kept[0]  # does not exist outside it

if (x := n):  # `:=` cannot be used
    pass
"""

CONTROL_FLOW = """
for i in range(4):
    if A[i] > 0:
        break
else:
    pass
# The error is on the loop: cannot have an `else`

while True:  # never ends
    A[0] = 1

for i in [1, 2]:
    if n > i:
        break  # cannot leave a loop that Python unrolls

for i, j in T.grid(2, 2):
    break  # only the last axis

for i in T.Parallel(8):
    continue  # iterations have no order

if n > 0:
    return  # `return` cannot leave

A[0] = max(n, 1)  # Python needs its truth

for i in range(2):
    A[i] = [5, 6][i]  # Python needs a plain integer

A[0] = n and n > 1  # takes booleans

def slot(wanted):
    return T.if_then_else(wanted, T.atomic_add(A[1], 1, return_prev=True), -1)  # would happen everywhere
Y[block, t] = slot(t < 5)

A[t] = T.atomic_add(A[0], T.shfl_xor(t, 1), return_prev=True) if t < 5 else 0  # Every lane must reach

for i in T.Parallel(4):
    Y[block, i] = A[-1 - i]  # only a Python constant counts from the end

values = iter([5, 6, 7, 8])
for j in range(4):
    A[j] = next(values)  # is changed in the device loop

queue = [5, 6]
def take(items):
    return items.pop()
for j in range(2):
    A[j] = take(queue)  # is changed in the device loop

def counter(count=0):
    def step():
        nonlocal count
        count += 1
        return count
    return step
step = counter()
if n > 0:
    A[0] = step()  # is changed in the run-time `if`

def helper():
    for i in T.Parallel(8):  # Put @T.macro
        pass
helper()

for i in range(0, 8, 0):  # cannot be 0
    pass

assert 2 > 3, "too small"  # Assertion failed: too small

with T.Kernel(1):  # cannot be nested
    pass
"""

SCALARS = """
@T.macro
def mark(i):
    A[i] = 1
    return 1
def pick(i):
    return T.if_then_else(i < 3, mark(i), 0)  # would happen everywhere
Y[block, t] = pick(t)

A[0] = n / 2  # `/` between integers

X[0, 0] = X[0, 1] % 2  # takes integers

A[0] = 1 if n in {5, 6} else 0  # a set or dict needs a constant key

A[0] = round(X[0, 0])  # Use T.round

A[0] = n // 0  # divides by zero

A[0] = n << 32  # leaves none of them

A[X[0, 0]] = 1  # must be an integer

A[0] = T.reinterpret(n, T.float16)  # Cannot reinterpret

A[0] = T.cast(n, "int5")  # not a supported element type

A[0] = 1 << 64  # does not fit in 64 bits

X += 1  # A scalar is needed here

X[0] = 1  # indexed with 1 index

T.gem(X, X, Y)  # The nearest names are T.gemm
"""

TILES = """
S = T.alloc_shared((8,))
T.clear(S[6:12])  # reaches the slice 6:12

S = T.alloc_shared((8,))
if A[0] > 0:
    S[8] = 1  # reaches index 8

f = T.alloc_fragment((8,))
for i in T.Parallel(8):
    Y[0, i] = f[i + 1]  # reaches index 8

S = T.alloc_shared((48,))
S[t] = 1  # reaches index 48

S = T.alloc_shared((32, 64))
T.copy(X[0:16, :], S)  # cannot pair `X` (16, 64) with `S` (32, 64)

S = T.alloc_shared((8, 8))
T.copy(A[0], S)  # has more axes

T.copy(X[0, 0:64:2], Y[0, 0:32])  # cannot have a step

T.copy(X[0:n, :], X[1 : n + 1, :])  # may overlap

S = T.alloc_shared((n,))  # must be a constant

S = T.alloc_shared((-1, 4))  # must be at least 0

a, b, c = T.alloc_shared((16, 32)), T.alloc_shared((16, 32)), T.alloc_fragment((16, 16))
T.gemm(a, b, c)  # transpose_B=True

a, b, c = T.alloc_shared((16, 16)), T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16))
T.gemm(a, b, c)  # are float32 and float16

c = T.alloc_fragment((64, 64))
T.gemm(X, Y, c)  # `X` is global

f, r = T.alloc_fragment((4, 8)), T.alloc_fragment((4,))
T.reduce_sum(f, r, dim=0)  # gives (8,)

f = T.alloc_fragment((4,))
T.atomic_add(f[0], X[0, 0])  # The destination comes first

T.annotate_layout({X: T.Layout((64, 64), lambda i, j: (j, i + 1))})  # which is larger than it is

V = T.reshape(X, (64, 65))  # does not fit

V = T.Tensor((64, 65), T.float32, X.data)  # does not fit

V = T.view(X[0:8, :], (512,))  # A view is of a whole buffer

V = T.make_tensor(A[0], (4,))  # An address is an int64

S = T.alloc_shared((8, 8))
V = T.reshape(S, (64,))
Y[0, 0] = V[64]  # this reaches index 64

V = T.reshape(Y, (4096,))
for i in T.Parallel(64):
    V[i + 1] = Y[0, i]  # while another writes it

S = T.alloc_shared((8, 8))
T.im2col(T.reshape(X, (1, 2, 64, 32)), S, 0, 0, 3, 1, 1, 0)  # The window does not fit

r = T.alloc_reducer(64, T.float32)
for i, j in T.Parallel(64, 64):
    r[i] += X[i, j]
T.copy(r, Y[0, :])  # is read before its updates are complete

r = T.alloc_reducer(64, T.float32, "max")
for i, j in T.Parallel(64, 64):
    r[i] += X[i, j]  # no such update

x = T.thread_binding(128, thread="threadIdx.x")  # counts past the 64 values

for x in T.thread_binding(64, thread="threadIdx.x"):
    break  # cannot be used

Y[0, 0] = T.rng_rand()  # has no random numbers yet

T.dp4a(A[0], A[4], A[8])  # cannot add int32 by int32

for k in T.Pipelined(4, order=[0, 1], stage=[0]):  # differ in length
    pass
"""

LIMITS = """
for _ in iter(int, 1):  # have run more than 100000 times
    pass

@T.macro
def fork(depth):
    if depth:
        fork(depth - 1), fork(depth - 1)  # have run more than 100000 times
fork(30)

@T.macro
def forever():
    forever()  # nested more than 32 deep
forever()

@T.macro
def nest(depth):
    if n > depth:
        if n > 0:  # nested more than 64 deep
            if n > 1:
                nest(depth + 1)
nest(0)

S = T.alloc_shared((4096, 4096))  # can hold 1048576 elements

for k in T.Pipelined(8, num_stages=1_000_000):  # up to 64 stages
    pass
"""

GROUPS = NAMES, CONTROL_FLOW, SCALARS, TILES, LIMITS
REFUSED = [case for group in GROUPS for case in cases(group)]


@pytest.mark.parametrize("case", REFUSED, ids=expectation)
def test_a_kernel_body_is_refused_at_its_line(case):
    assert_refused(case, traced)


WHOLE_KERNELS = """
@T.prim_func
def program():
    with T.Kernel(1, threads=-1):  # `threads` must be at least 1
        pass

@T.prim_func
def program():
    with T.Kernel(1, threads=(64, 32)):  # up to 1024 threads
        pass

@T.prim_func
def program(X):  # has no type
    pass

@T.prim_func
def program(A: T.Tensor((4,), "int32")):
    with T.Kernel(A[0]):  # outside any T.Kernel block
        pass

size = T.dynamic("size")
@T.prim_func
def program(X: T.Tensor((4,)), Y: T.Tensor((size,))):  # No argument gives the size `size` a value
    with T.Kernel(1):
        pass
tile_dsl.compile(program, out_idx=1)

@T.prim_func
def program(X: T.Tensor((4,))):  # must name distinct tensors
    with T.Kernel(1):
        pass
tile_dsl.compile(program, out_idx=[0, -1])

@tile_dsl.jit
def kernel(X):
    N = T.const("N")
    X: T.Tensor((2 * N,))
    with T.Kernel(N):  # Nothing gives the T.const `N` a value
        pass
kernel.compile()

@tile_dsl.jit
def kernel(X):
    N = T.dynamic("N")
    X: T.Tensor((N,))
    if N > 8:  # decided while compiling
        pass
kernel.compile()

@tile_dsl.jit
def kernel(X: T.Tensor((4,))):
    Y = T.empty((4,))  # `Y` is not returned
    with T.Kernel(1):
        pass
kernel.compile()

@tile_dsl.jit
def kernel(X: T.Tensor((4,))):
    with T.Kernel(1):
        pass
    return X  # and nothing else
kernel.compile()

@tile_dsl.jit(outs=[1])  # There is no option `outs`
def factory():
    pass

@tile_dsl.jit
def kernel(X: T.Tensor((4,))):
    Y = T.empty((4,))
    with T.Kernel(1):
        for i in T.Parallel(4):
            Y[i] += X[i]  # `Y` is uninitialised
    return Y
kernel.compile()

@T.prim_func
def program(X: T.Tensor((8, 4)), Y: T.Tensor((4,))):
    with T.Kernel(8) as block:
        T.atomic_add(Y, X[block, :])  # `Y` is uninitialised
tile_dsl.compile(program, out_idx=1)

@tile_dsl.jit
def kernel(X):
    N = T.dynamic("N")
    X: T.Tensor((N,))
    for _ in range(9):
        N = N * N  # more than 320 operations
kernel.compile()

@tile_dsl.jit
def factory(size):
    pass
factory(bytearray())  # not hashable
"""


@pytest.mark.parametrize("case", cases(WHOLE_KERNELS), ids=expectation)
def test_a_definition_is_refused_at_its_line(case):
    assert_refused(case, run_cell)


def test_the_size_of_an_unrolled_program_is_limited(monkeypatch):
    monkeypatch.setattr("tile_dsl.frontend.limits.STATEMENTS", 100)
    assert_refused("for i in list(range(200)):\n    A[0] = i  # more than 100 statements", traced)


@pytest.mark.parametrize("decorator", ["@T.prim_func", "@tile_dsl.jit"])
def test_a_function_with_no_source_says_so(decorator):
    text = f"{decorator}\ndef kernel(X):\n    with T.Kernel(1):\n        pass\nkernel(torch.ones(1))"
    with pytest.raises(tile_dsl.TileError, match="Python has no source for `kernel`"):
        exec(text, {"T": T, "tile_dsl": tile_dsl, "torch": torch})


def message_of(run):
    with pytest.raises(tile_dsl.TileError) as caught:
        run()
    return re.sub(r'File ".*"', "File", str(caught.value))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="older Pythons keep no columns")
def test_an_error_shows_the_call_chain_with_carets():
    body = """
        @T.macro
        def halve(größe):
            return größe + größe / 2
        A[0] = 1 + halve(n)
    """
    assert_expected_inline(
        message_of(lambda: traced(body)),
        """\
`/` between integers is ambiguous.
  File, line 8
    A[0] = 1 + halve(n)
               ^^^^^^^^
  File, line 7
    return größe + größe / 2
                   ^^^^^^^^^
Remedy: Use `//` or T.ceildiv, or cast one side to a float.""",
    )


@pytest.mark.skipif(sys.version_info < (3, 11), reason="older Pythons keep no columns")
def test_a_wrong_argument_is_named():
    kernel = run_cell("""
        @tile_dsl.jit
        def kernel(X, scale=1):
            N = T.const("N")
            X: T.Tensor((N,), T.float16)
            with T.Kernel(1):
                T.fill(X, scale)
    """)["kernel"]
    half = torch.ones(4).half()
    calls = [(torch.ones(4),), (half[None],), ([1.0],), (None,), (half, half), (), (half, 1, 2)]
    assert_expected_inline(
        "\n".join(message_of(lambda call=call: kernel(*call)).split("\n")[0] for call in calls),
        """\
Argument `X` is float32, but must be float16.
Argument `X` has shape (1, 4), but must have rank 1.
Argument `X` of `kernel` must be a tensor, not a list.
Argument `X` of `kernel` must be a tensor, not None.
A tensor was passed for a compile-time parameter. Nothing uses `scale` as a tensor.
Cannot call `kernel`: `X` is missing.
Cannot call `kernel`: there are too many arguments.""",
    )
    assert_expected_inline(
        message_of(lambda: kernel(torch.ones(4))),
        """\
Argument `X` is float32, but must be float16.
  File, line 5
    X: T.Tensor((N,), T.float16)
    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^
Remedy: Convert it with `.to(torch.float16)`, or annotate it with `X.dtype`.""",
    )
