"""Arithmetic gives Python's value, in the type that it meets."""

import math

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

from .kernels import EVERY_BACKEND, run

pytestmark = EVERY_BACKEND


def results(device, dtype, expressions, **inputs):
    """The expressions see each input as the element of a tensor, so that nothing is folded."""
    tensors = {name.upper(): torch.tensor([value], dtype=kind) for name, (value, kind) in inputs.items()}
    lines = [f"{name} = {name.upper()}[0]" for name in inputs]
    lines += [f"value = {text}\nOut[{place}] = value" for place, text in enumerate(expressions)]
    out = run("\n".join(lines), device, threads=1, **tensors, Out=torch.zeros(len(expressions), dtype=dtype))
    return dict(zip(expressions, out.tolist(), strict=True))


def test_integers_stay_exact_in_math_functions(device):
    big = 2**53 + 1
    expected = {
        "T.pow(a, 7)": 257**7,
        "T.pow(-a, n) + 1": -(257**7) + 1,
        "T.pow(a, n) % 1000": 257**7 % 1000,
        "T.pow(2, -n) * 256": 2,
        "T.exp2(n * 8) - 1": 2**56 - 1,
        "T.fmod(-b, 10)": -3,
        "T.fmod(b, 2) == 1": 1,
        "T.fma(b, 3, n)": big * 3 + 7,
        "T.copysign(b, -n)": -big,
        "T.floor(T.sqrt(a * a * 10000 - 1))": 25699,
        "T.ceil(T.log2(n - 7 + 16777217))": 25,
    }
    inputs = dict(a=(257, torch.int64), n=(7, torch.int32), b=(big, torch.int64))
    assert results(device, torch.int64, expected, **inputs) == expected


def test_a_power_of_integers_is_a_float_where_it_meets_one(device):
    expected = {"T.pow(2, -n)": 2**-7, "T.pow(n - 5, 100)": 2.0**100, "T.fmod(n, 4) / 2": 1.5}
    assert results(device, torch.float32, expected, n=(7, torch.int32)) == pytest.approx(expected, rel=1e-6)


def test_a_shifted_narrow_integer_keeps_its_bits(device):
    expected = {
        "(u << 8) | u": 0xABAB,
        "(u << 4) >> 4": 0xAB,
        "(u << 4) > 255": 1,
        "(T.uint16(h) << 20) + T.int64(0)": 0x4321 << 20,
        "(h << 4) * 2": 0x4321 << 5,
        "T.int8(u) << 12 >> 1": (0xAB - 256) << 11,
        "T.uint8(u << 4)": 0xB0,
        "(T.int8(u) << 4) >> 4": -5,  # the idiom that extends a field's sign
        "T.reinterpret((T.uint16(u) - T.uint16(44)) << 7, T.bfloat16)": 1,
    }
    assert results(device, torch.int64, expected, u=(0xAB, torch.uint8), h=(0x4321, torch.int16)) == expected


def test_overflow_long_shifts_and_wild_floats_have_a_value(device):
    most = 2**31 - 1
    expected = {
        "m + 1 > m": 0,
        "m * 2 // 2": -1,
        "m << n": 0,
        "-m >> n": -1,
        "T.uint32(m) >> T.uint32(n)": 0,
        "T.int32(x)": most,
        "T.int8(-x)": -128,
        "T.uint8(-x)": 0,
        "T.int64(x * x)": 2**63 - 1,
        "T.int32(T.sqrt(-x))": 0,
    }
    inputs = dict(m=(most, torch.int32), n=(33, torch.int32), x=(1e30, torch.float32))
    assert results(device, torch.int64, expected, **inputs) == expected


def test_literals_reach_float64_whole(device):
    expected = {
        "x * (0.1 if x > 0 else 0.2)": 0.1,
        "-T.if_then_else(x > 0, 1e100, 0) / 3": -1e100 / 3,
        "x * (n * 0.1)": 7 * 0.1,
        "x * T.sqrt(2.0)": math.sqrt(2),
        "T.max(0.1, 0.3 if n > 0 else 0.0)": 0.3,
        "T.float32(0.1) * x": torch.tensor(0.1).item(),
    }
    assert results(device, torch.float64, expected, x=(1, torch.float64), n=(7, torch.int32)) == expected


def test_a_literal_is_rounded_once_to_a_narrow_float(device):
    above_a_tie = 1 + 2**-11 + 2**-30
    expected = {f"{above_a_tie!r}": 1 + 2**-10, f"{above_a_tie!r} if n > 0 else 0.0": 1 + 2**-10}
    assert results(device, torch.float16, expected, n=(7, torch.int32)) == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sums_of_16_bit_floats_run_in_float32(dtype, device):
    body = """
        x, total = T.alloc_shared((8192,), X.dtype), T.alloc_fragment((1,), X.dtype)
        T.copy(X[0], x)
        T.reduce_sum(x, total, dim=0)
        T.cumsum(x, reverse=True)
        T.copy(x, X[0])
        X[8191] = total[0]
    """
    expected = torch.tensor([*range(8192, 1, -1), 8192]).to(dtype)
    assert torch.equal(run(body, device, threads=32, X=torch.ones(8192, dtype=dtype)), expected)


@pytest.mark.parametrize("rows", [1, 2])
def test_an_index_is_out_of_range_at_every_size(rows, device):
    body = f"""
        row = block % {rows}
        above = row - 1
        if block == 0:
            for j in T.Parallel(4):
                Y[0, j] = X[block - 1, j] + X[above, j] + X[-1 if row == 0 else 0, j] + X[T.min(row, 0) - 1, j]
        Y[1, 0] = X[-1, -1]
    """
    x = torch.arange(1.0, 1 + rows * 4).view(rows, 4)
    assert run(body, device, blocks=rows, X=x, Y=torch.zeros(2, 4)).tolist() == [[0] * 4, [rows * 4, 0, 0, 0]]


@pytest.mark.parametrize("count", [1, 2])
def test_an_index_that_is_constant_at_one_size_stays_exact(count, device):
    body = f"""
        for i in T.Parallel(2):
            at = i % {count}
            big = (at + 3) * 2**30
            Y[i, 0] = big
            Y[i, 1] = 1 if big * 2 + i > 0 else 2
            Y[i, 2] = (at + 2**30 + 2**30) // 1000003
            Y[i, 3] = (at - 2**30 - 2**30 + 1 - 2**30) % 7
            Y[i, 4] = (at + 5) << 30
            Y[i, 5] = (X[0] * big) >> 8
    """
    y = run(body, device, X=torch.tensor([3], dtype=torch.int32), Y=torch.zeros(2, 6, dtype=torch.int64))
    for i, row in enumerate(y.tolist()):
        at, big = i % count, (i % count + 3) * 2**30
        wrapped = (3 * big + 2**31) % 2**32 - 2**31
        assert row == [big, 1, (at + 2**31) // 1000003, (at - 3 * 2**30 + 1) % 7, (at + 5) << 30, wrapped >> 8]


def test_arithmetic_on_sizes_is_exact_at_every_size(device):
    @tile_dsl.jit
    def shares(total: T.int32, Y: T.Tensor((2, 100), T.int64)):
        with T.Kernel(100, threads=32) as block:
            Y[0, block] = block * total // 100
            Y[1, block] = block * 2**26 + 1

    y = torch.zeros(2, 100, dtype=torch.int64, device=device)
    for total in (1000, 2**31 - 1, -(2**30), 7):
        shares(total, y)
        assert y.tolist() == [[b * total // 100 for b in range(100)], [b * 2**26 + 1 for b in range(100)]]


@pytest.mark.backends("cpu", "emulator", "cuda")
def test_indices_reach_the_end_of_a_tensor_past_two_to_the_31(device):
    @tile_dsl.jit
    def mark(X, Rows: T.Tensor((1,), T.int32)):
        N = T.const("N")
        X: T.Tensor((N,), T.int8)
        with T.Kernel(T.ceildiv(N, 2**28), threads=32) as block:
            ones, at = T.alloc_shared((64,), T.int8), T.alloc_var(T.int32, Rows[0] * 2**20)
            T.fill(ones, 1)
            T.copy(ones, X[block * 2**28 + 64])
            for i in T.Parallel(32):
                if block * 2**28 + i < N:
                    X[block * 2**28 + i] = 2
            at += 200
            X[at] = 3

    x = torch.empty(2**31 + 256, dtype=torch.int8, device=device)  # only the pages that are touched take memory
    x[2**31 :] = 0
    mark(x, torch.tensor([2**11], dtype=torch.int32, device=device))
    assert x[2**31 :].tolist() == [2] * 32 + [0] * 32 + [1] * 64 + [0] * 72 + [3] + [0] * 55


def test_a_mask_of_a_signed_byte_is_not_negative(device):
    expected = {"a & 0xFF": 0xAB, "(a & 0xF0) >> 4": 0xA, "(a & 0xFF) > 127": 1, "T.int8(a & 0xFF)": -85}
    assert results(device, torch.int32, expected, a=(-85, torch.int8)) == expected


def test_a_shifted_byte_keeps_its_bits_beside_a_16_bit_integer(device):
    expected = {"u if u == a << 8 else a << 8": -12544, "(T.uint8(a) << 12) | u": 0xCF005, "u > a << 8": 1}
    assert results(device, torch.int32, expected, a=(-49, torch.int8), u=(5, torch.uint16)) == expected


@pytest.mark.parametrize("bits", [8, 32, 64])
def test_a_negative_integer_is_less_than_an_unsigned_one(bits, device):
    expected = {"u > -1": 1, "u > s": 1, "s <= u": 1, "u < s": 0, "u <= -s": 0, "u > -s": 1, "u >= -9 * s": 0}
    signed, unsigned = getattr(torch, f"int{bits}"), getattr(torch, f"uint{bits}")
    assert results(device, torch.int32, expected, s=(-2, signed), u=(5, unsigned)) == expected


@pytest.mark.parametrize("bits", [8, 32, 64])
def test_extremes_of_signed_and_unsigned_integers(bits, device):
    top = 2 ** (bits - 1)
    expected = {"T.max(s, u)": 5, "T.min(u, s)": -2, "T.max(u, -1)": 5, "T.min(u, -1)": -1, "T.min(big, -s)": 2}
    expected |= {"T.max(big, -s)": top, "T.min(big, 7)": 7, "T.clamp(s, u, big)": 5}
    signed, unsigned = getattr(torch, f"int{bits}"), getattr(torch, f"uint{bits}")
    assert results(device, torch.float64, expected, s=(-2, signed), u=(5, unsigned), big=(top, unsigned)) == expected


@pytest.mark.parametrize("op", ["max", "min"])
@pytest.mark.parametrize(("term", "total"), [("uint8", "int8"), ("int8", "uint8")])
def test_such_extremes_accumulate(op, term, total, device):
    x = torch.tensor([3, 100, 7, 50], dtype=getattr(torch, term))
    body = f"for i in T.Parallel(4):\n    Y[i % 2] = T.{op}(Y[i % 2], X[i])"
    got = run(body, device, X=x, Y=torch.tensor([5, 60], dtype=getattr(torch, total)))
    assert got.tolist() == ([7, 100] if op == "max" else [3, 50])


@pytest.mark.parametrize(("total", "term"), [("int32", "uint32"), ("uint32", "int32")])
def test_a_reducer_takes_terms_of_the_other_sign(total, term, device):
    body = f"""
        r = T.alloc_reducer((1,), T.{total}, op="max")
        T.reducer_init(r)
        for i in T.Parallel(4):
            T.reducer_update(r[0], X[i])
        T.finalize_reducer(r)
        Y[0] = r[0]
    """
    x = torch.tensor([3, 100, 7, -5 if term == "int32" else 5], dtype=getattr(torch, term))
    assert run(body, device, X=x, Y=torch.zeros(1)).item() == 100


@pytest.mark.parametrize("update", ["T.atomic_{}(Y, X)", "for i in T.Parallel(2): T.atomic_{}(Y[i], X[i])"])
@pytest.mark.parametrize(
    ("op", "total", "term", "terms", "wanted"),
    [("max", "uint32", "int32", [-1, 9], [5, 9]), ("min", "int32", "int64", [2**32 + 1, -3], [5, -3])],
)
def test_a_term_that_loses_an_atomic_extreme_does_not_wrap(update, op, total, term, terms, wanted, device):
    x, y = torch.tensor(terms, dtype=getattr(torch, term)), torch.tensor([5, 5], dtype=getattr(torch, total))
    assert run(update.format(op), device, X=x, Y=y).tolist() == wanted


def test_a_tiny_addend_breaks_the_tie_of_a_bfloat16_product(device):
    expected = {"T.ieee_fmaf(a, a, z)": 2.0**-7 * 145, "T.ieee_fmaf(a, a, -z)": 2.0**-7 * 144}
    expected |= {"T.ieee_fmaf(a, a, z - z)": 2.0**-7 * 144, "T.ieee_fmaf(a, a / (z - z), -z)": math.inf}
    inputs = dict(a=(17 / 16, torch.bfloat16), z=(2.0**-100, torch.bfloat16))
    assert results(device, torch.float32, expected, **inputs) == expected


def test_a_cast_to_nearest_rounds_once(device):
    expected = {"T.cast(d, T.float16, round='rn')": 1 + 2.0**-10, "T.cast(-d, T.float16, round='rn')": -1 - 2.0**-10}
    expected |= {
        "T.cast(n, T.bfloat16, round='rn')": 2**30 + 2**23,
        "T.cast(d * 1e300, T.bfloat16, round='rn')": math.inf,
    }
    expected |= {"T.cast(d * 1e-300, T.bfloat16, round='rn')": 0}
    inputs = dict(d=(1 + 2.0**-11 + 2.0**-40, torch.float64), n=(2**30 + 2**22 + 1, torch.int32))
    assert results(device, torch.float32, expected, **inputs) == expected


@pytest.mark.parametrize("bounds", [(-(2**31) + 9, 2**31 - 9, 2**30), (2 * 10**9, -2 * 10**9, -(10**9) - 1)])
def test_a_loop_spans_more_than_its_type(bounds, device):
    body = "for i in T.serial(B[0], B[1], B[2]):\n    Y[0] += 1\n    Y[1] = i"
    got = run(body, device, threads=1, B=torch.tensor(bounds, dtype=torch.int32), Y=torch.zeros(2, dtype=torch.int64))
    assert got.tolist() == [len(range(*bounds)), range(*bounds)[-1]]


def test_an_index_agrees_with_the_float_that_it_came_from(device):
    body = "for i in T.Parallel(256):\n    x = T.floor(i * 0.7)\n    F[i] = x\n    Y[i] = T.int32(x) - F[i]"
    assert not run(body, device, F=torch.zeros(256), Y=torch.ones(256)).any()


def test_a_literal_that_a_narrow_type_cannot_hold_keeps_its_value(device):
    expected = {"200 >> n": 100, "h * 100000": 50000}
    assert results(device, torch.float32, expected, n=(1, torch.int8), h=(0.5, torch.float16)) == expected


def test_a_scan_of_floats_into_integers_converts_the_sums(device):
    body = "x, y = T.alloc_shared((64,)), T.alloc_shared((64,), T.int32)\nT.fill(x, 0.5)\nT.cumsum(x, y)\nT.copy(y, Y)"
    assert run(body, device, Y=torch.zeros(64).int()).tolist() == [(i + 1) // 2 for i in range(64)]


def test_shifted_bits_survive_arms_counts_and_wide_words(device):
    @T.macro
    def raised(v):
        w = v + v - v
        return w << 8

    body = """
    Out[0] = raised(U[0]) if U[0] > 0 else 0
    Out[1] = T.popcount(U[0] << 4)
    for j in range(7):
        Out[2] |= U[0] << (8 * j)
    Out[3] = T.fmod(T.uint64(Out[3] - 1), 10)
    """
    out = run(
        body, device, threads=1, names={"raised": raised}, U=torch.tensor([0xAB]).byte(), Out=torch.zeros(4).long()
    )
    assert out.tolist() == [0xAB00, 5, 0xABABABABABABAB, (2**64 - 1) % 10]


@pytest.mark.backends("cpu", "emulator", "cuda")
def test_shifted_bits_survive_warp_operations(device):
    body = "Out[0] = T.shfl_sync(U[0] << 8, 0)\nOut[1] = T.warp_reduce_sum(U[0] << 8)"
    out = run(body, device, threads=32, U=torch.tensor([0xAB]).byte(), Out=torch.zeros(2).int())
    assert out.tolist() == [0xAB00, 0xAB00 * 32]


def test_a_name_that_becomes_a_variable_keeps_bits_and_digits(device):
    @T.macro
    def double(value: T.Ref):
        value *= 2

    @tile_dsl.kernel
    def carried(Bytes, Out):
        word, scale, cube = Bytes[0], 0.1, 0
        for j in range(1, 3):
            word = (word << 8) | Bytes[j]
        if Bytes[0] > 0:
            scale, cube = 0.2, T.pow(Bytes[0] + 256, 3)
        double(scale)
        Out[0], Out[1], Out[2] = word, scale, cube

    out = torch.zeros(3, dtype=torch.float64, device=device)
    carried[1, 1](torch.tensor([1, 2, 3], dtype=torch.uint8, device=device), out)
    assert out.tolist() == [0x010203, 0.4, 257**3]


def test_an_integer_is_not_rounded_to_the_half_that_it_meets(device):
    expected = {"h / n": 0.25, "h < n - 98303": 1, "T.pow(b, n + 1)": -1, "T.max(h, 100000)": 100000}
    inputs = dict(h=(32768, torch.float16), b=(-1, torch.bfloat16), n=(131072, torch.int32))
    assert results(device, torch.float32, expected, **inputs) == expected


@pytest.mark.backends("cpu", "emulator", "cuda")
def test_a_flat_index_from_memory_reaches_the_end_of_a_large_tensor(device):
    @tile_dsl.jit
    def mark(X: T.Tensor((2049, 2**20), T.int8), Row: T.Tensor((1,), T.int32)):
        with T.Kernel(1, threads=1):
            at, held = Row[0] * 2**20 + 1, T.alloc_local((1,), T.int32)
            X[at // 2**20, at % 2**20] = 1
            held[0] = Row[0] * 2**20
            T.reshape(X, (2049 * 2**20,))[held[0]] = 2

    x = torch.empty(2049, 2**20, dtype=torch.int8, device=device)
    x[2048, :3] = 0
    mark(x, torch.tensor([2048], dtype=torch.int32, device=device))
    assert x[2048, :3].tolist() == [2, 1, 0]


def test_an_axis_that_the_grid_lacks_does_not_count_from_the_end(device):
    out = run("Out[0] = X[T.get_block_binding(1) - 1]", device, X=torch.arange(1.0, 5), Out=torch.ones(1))
    assert out.item() == 0


@pytest.mark.backends("cpu", "emulator", "cuda")
def test_an_index_of_a_role_does_not_wrap(device):
    body = """
    t, f = T.get_thread_binding(), T.alloc_fragment((32,))
    if t >= 32:
        T.clear(f)
        Out[t - 32] = X[t % 2 * 2**30 * 4]
    """
    assert run(body, device, X=torch.ones(4), Out=torch.ones(32)).tolist() == [1, 0] * 16


def test_a_16_bit_result_wraps_before_it_is_widened(device):
    expected = dict.fromkeys(
        ["-a", "T.abs(a)", "T.int16(0) - a", "a * T.int16(-1)", "T.cast(-T.cast(a, T.int32), T.int16)"], -32768
    )
    assert results(device, torch.int32, expected, a=(-32768, torch.int16)) == expected


@pytest.mark.parametrize("join", ["|", "^"])
def test_joined_flags_are_tested_beside_another_condition(join, device):
    body = f"""
    for i in T.Parallel(64):
        flags = T.if_then_else(i >= N[0], 1, 0) {join} T.if_then_else(i % 8 > N[1], 2, 0)
        Out[i] = T.if_then_else(flags == 0 or i % 16 > 12, i, -7)
    """
    out = run(body, device, N=torch.tensor([40, 3]).int(), Out=torch.zeros(64).int())
    assert out.tolist() == [i if (i < 40 and i % 8 <= 3) or i % 16 > 12 else -7 for i in range(64)]
