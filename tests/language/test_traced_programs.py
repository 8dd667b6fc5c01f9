"""The IR that each construct becomes."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from expecttest import assert_expected_inline
from snippets import printed, traced

from tile_dsl.ir.dtypes import float32
from tile_dsl.ir.expr import Var, const
from tile_dsl.ir.printer import format_program
from tile_dsl.ir.stmt import Barrier, Break, Parallel, Store
from tile_dsl.ir.verifier import InvalidIR, verify
from tile_dsl.ir.visit import expressions, loads, walk

PIPELINE = """
    a, b = T.alloc_shared((16, 32), T.float16), T.alloc_shared((2, 16, 32), T.float16)
    c, top = T.alloc_fragment((16, 16)), T.alloc_fragment((16, 1))
    T.use_swizzle(4, order="column")
    T.annotate_layout({a: T.Layout((16, 32), lambda i, j: (j, i))})
    for step in T.Pipelined(T.ceildiv(n, 32), num_stages=3):
        first = step * 32
        T.copy(X[block * 16, first], a)
        T.copy(Y[block * 16 : (block + 1) * 16, first : first + 32], b[step % 2, :, :])
        T.gemm(a, b[step % 2, :, :], c, transpose_B=True, clear_accum=step == 0, policy=T.GemmWarpPolicy.FullRow)
    T.reduce_max(c, top, nan_propagate=True)
    T.cumsum(c, dim=-1, reverse=True)
    T.atomic_add(Y[0, 0], c)
"""


def test_a_program_prints_whole():
    assert_expected_inline(
        format_program(traced(PIPELINE)),
        """\
program program:
  parameter A: global int32[64]
  parameter X: global float32[64, 64]
  parameter Y: global float32[64, 64]
  parameter n: int32
  launch block in grid(4), t in threads(64) panel 4 column:
    allocate a: shared float16[16, 32]
    allocate b: shared float16[2, 16, 32]
    allocate c: fragment float32[16, 16]
    allocate top: fragment float32[16, 1]
    for step in range(0, (n + 31) // 32) stages 3:
      first: int32 = step * 32
      copy(X[block * 16 +: 16, first +: 32], a)
      copy(Y[block * 16 +: 16, first +: 32], b[step % 2, 0 +: 16, 0 +: 32])
      gemm(a, b[step % 2, 0 +: 16, 0 +: 32], c, transpose_a=False, transpose_b=True, clear=step == 0)
    reduce(op='max_nan', c, top, axis=1, clear=True)
    cumsum(c, axis=1, reverse=True)
    for i, i.2 in parallel(16, 16):
      atomic_add(Y[i, i.2], c[i, i.2])
""",
    )


def test_the_text_is_the_same_in_another_process():
    script = "import test_traced_programs as t; print(t.format_program(t.traced(t.PIPELINE)), end='')"
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.stdout == format_program(traced(PIPELINE)), done.stderr


def test_every_statement_and_load_has_a_location():
    statements = list(walk(traced(PIPELINE + "    A[t] = T.alloc_var('int32', A[t])", blocks=1).launches))
    reads = [load for stmt in statements for load in loads(*expressions(stmt))]
    assert reads and all(node.location.file.startswith("<cell") for node in statements + reads)


def test_literals_and_mixed_types_promote():
    body = """
        h, b, u, wide = T.float16(n), T.bfloat16(n), T.uint8(n), T.float64(n)
        by_float, by_int, most, mixed, by_long = h * 2.5, h * 2, T.max(h, 0.0), h + b, h + T.int64(n)
        plus, shifted, masked, too_wide, tie = u + 1, u << 4, n & 0xFFFF0000, u & 0x1FF, n + T.uint32(n)
        large, digits, count, chosen = n + 2**31, wide * 0.1, (n > 0) + (n > 1), n if n > 0 else 0.5
        annotated: T.int32 = h * h
        folded = T.int32(6) * T.ceildiv(-36, 5)
        A[0] = len([0] * -folded)
    """
    assert_expected_inline(
        printed(body),
        """\
h: float16 = cast(n, float16)
b: bfloat16 = cast(n, bfloat16)
u: uint8 = cast(n, uint8)
wide: float64 = cast(n, float64)
by_float: float32 = cast(h, float32) * 2.5
by_int: float16 = h * float16(2.0)
most: float32 = max(cast(h, float32), 0.0)
mixed: float16 = h + cast(b, float16)
by_long: float16 = cast(cast(h, float32) + cast(cast(n, int64), float32), float16)
plus: int32 = cast(u, int32) + 1
shifted: uint8 = u << uint8(4)
masked: int32 = n & -65536
too_wide: int32 = cast(u, int32) & 511
tie: uint32 = cast(n, uint32) + cast(n, uint32)
large: int64 = cast(n, int64) + int64(2147483648)
digits: float64 = wide * float64(0.1)
count: int32 = cast(0 < n, int32) + cast(1 < n, int32)
chosen: float32 = select(0 < n, cast(n, float32), 0.5)
annotated: float16 = h * h
A[0] = 42
""",
    )


def test_a_value_is_bound_before_memory_changes():
    body = """
        pair = [A[0], A[1] + 1]
        A[0] = 5
        for i in range(A[2]):
            A[2] = pair[0]
        row = X[A[3], :]
        A[3] = pair[1]
        T.fill(row, X[0, 0])
    """
    assert_expected_inline(
        printed(body),
        """\
earlier: int32 = A[0]
earlier.2: int32 = A[1] + 1
A[0] = 5
stop: int32 = A[2]
for i in range(0, stop):
  A[2] = earlier
earlier.3: int32 = A[3]
A[3] = earlier.2
filler: float32 = X[0, 0]
fill(X[earlier.3, 0 +: 64], value=filler)
""",
    )


def test_copies_take_the_form_that_their_operands_need():
    body = """
        S, row, own = T.alloc_shared((8, 64)), T.alloc_shared((1, 64)), T.alloc_local((4,))
        T.copy(X[block:n, :], S)
        T.copy(X[block:n, :], row)
        T.copy(S[:n, :], Y[block:, :])
        T.copy(X[:n, 0], Y[:n, 1])
        T.copy(X[t, 4:8], own)
        T.copy(S[0:4, :], S[2:6, :])
        T.copy(S[0:4, :], S[4:8, :])
        T.copy(X[-1, -2], Y[0, 0])
    """
    assert_expected_inline(
        printed(body),
        """\
allocate S: shared float32[8, 64]
allocate row: shared float32[1, 64]
allocate own: local float32[4]
copy(X[block +: 8 until n, 0 +: 64], S)
copy(X[block until n, 0 +: 64], row)
copy(S[0 +: 8 until n, 0 +: 64], Y[block +: 8, 0 +: 64])
for i in parallel(n):
  if i < n:
    Y[i, 1] = select(i < n, X[i, 0], 0.0)
for i.2 in range(0, 4) unroll vector:
  own[i.2] = X[t, 4 + i.2]
allocate S_copy: fragment float32[4, 64]
copy(S[0 +: 4, 0 +: 64], S_copy)
copy(S_copy, S[2 +: 4, 0 +: 64])
copy(S[0 +: 4, 0 +: 64], S[4 +: 4, 0 +: 64])
Y[0, 0] = X[63, 62]
""",
    )


def test_parallel_nests_merge_or_iteration_serial():
    body = """
        for i in T.Parallel(64):
            row = i * 1 + block
            for j in T.Parallel(64):
                Y[row, j] = 0
        for i in T.Parallel(64):
            first = Y[i, 0]
            for j in T.Parallel(64):
                Y[i, j] -= first
    """
    assert_expected_inline(
        printed(body),
        """\
for i, j in parallel(64, 64):
  row: int32 = i + block
  Y[row, j] = 0.0
for i.2 in parallel(64):
  first: float32 = Y[i.2, 0]
  for j.2 in range(0, 64):
    Y[i.2, j.2] = Y[i.2, j.2] - first
""",
    )


def test_a_persistent_loop_is_a_loop_and_a_branch():
    assert_expected_inline(
        printed("for i, j in T.Persistent((3, 9), 4, block, 4):\n    Y[i, j] = 1"),
        """\
for tile in range(block, 36, 4):
  if tile // 4 // 3 * 4 + tile % 4 < 9:
    i: int32 = tile // 4 % 3
    j: int32 = tile // 4 // 3 * 4 + tile % 4
    Y[i, j] = 1.0
""",
    )


def test_a_long_expression_is_cut_into_bindings():
    program = traced("def grown(x):\n    for _ in range(200):\n        x = x * x + 1\n    return x\nA[0] = grown(n)")
    assert max(expr.weight for stmt in walk(program.launches) for expr in expressions(stmt)) < 300


def test_the_verifier_rejects_broken_programs():
    program = traced("A[t] = 1")
    (launch,), (store,) = program.launches, program.launches[0].body
    faults = {
        "not in scope": replace(store, indices=(Var("stray"),)),
        "types differ": replace(store, value=const(1, float32)),
        "another rank": Store(store.buffer, (), store.value),
        "outside a loop": Break(),
        "inside a Parallel": Parallel((Var("i"),), (store.value,), (Barrier(),)),
        "bound twice": Parallel((launch.thread,), (store.value,), ()),
    }
    for problem, stmt in faults.items():
        with pytest.raises(InvalidIR, match=problem):
            verify(replace(program, launches=(replace(launch, body=(stmt,)),)))
