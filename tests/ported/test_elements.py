"""Vectors, coded floats, and arithmetic whose rounding the program chooses."""

import math
from fractions import Fraction

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tests.faults.kernels import run

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@tile_dsl.jit
def in_pairs(X: T.Tensor((32, 8), T.bfloat16)):
    Y, Words = T.empty((32, 8), T.bfloat16), T.empty((32, 4), T.int32)
    with T.Kernel(1, threads=32):
        t, pairs, top = T.get_thread_binding(), T.alloc_local((4,), T.bfloat16x2), T.alloc_var(T.bfloat16x2)
        T.copy(T.view(X, (32, 4), T.bfloat16x2)[t, :], pairs)
        for k in T.serial(4):
            top = T.max2(top, T.abs2(pairs[k]))
        Y[t, 0:2] = top
        Y[t, T.Ramp(2, 2, 2)] = X[t, 0:2] * 2 + T.Broadcast(X[t, 7], 2) if t < 16 else T.bfloat16x2(1, 2)
        Y[t, 3], Y[t, 5] = T.extract_lane(top, 1), T.Shuffle([top, pairs[1]], [2])
        Y[t, 6:8] = T.reinterpret(T.ldg32(X[t, 2], pred=t % 2 == 0), T.bfloat16x2)
        T.stg128(Words[t, 0], T.ldg128(X[t, 0]))
    return Y, Words


def test_vectors(device):
    x = torch.randint(-9, 9, (32, 8), device=device).bfloat16()
    y, words = in_pairs(x)
    top, expected = x.view(32, 4, 2).abs().amax(1), torch.zeros_like(x)
    expected[:, :2], expected[:, 3], expected[:, 5], expected[::2, 6:] = top, top[:, 1], x[:, 2], x[::2, 2:4]
    expected[:16, 2:5:2], expected[16:, 2], expected[16:, 4] = x[:16, :2] * 2 + x[:16, 7:], 1, 2
    assert torch.equal(y, expected) and torch.equal(words, x.view(torch.int32))


@tile_dsl.jit
def to_fp4(X, Scattered, Places):
    N, S = T.dynamic("N, S")
    X: T.Tensor((4, N), T.float32)
    Scattered: T.StridedTensor((4, N), (S, 1), T.float4_e2m1fn)
    Places: T.Tensor((N,), T.int32)
    Codes, Back = T.empty((4, N), T.float4_e2m1fn), T.empty((4, N), T.float32)
    with T.Kernel(T.ceildiv(N, 32), threads=32) as block:
        codes = T.alloc_fragment((4, 32), T.float4_e2m1fn)
        for i, j in T.Parallel(4, 32):
            codes[i, j] = X[i, block * 32 + j]
        T.copy(codes, Codes[0, block * 32])
        for i, j in T.Parallel(4, 32):
            if block * 32 + j < N:
                Back[i, block * 32 + j] = T.cast(X[i, block * 32 + j], T.float4_e2m1fn)
                Scattered[i, Places[block * 32 + j]] = codes[i, j]
    return Codes, Back


def test_fp4_rounds_to_even_and_saturates(device):
    x = (torch.arange(-80, 80) / 8).view(4, 40)
    distances = (x.abs()[..., None].clamp(max=6) - E2M1).abs() + torch.arange(8) % 2 * 1e-3
    codes, places = distances.argmin(-1) + 8 * (x < 0), torch.randperm(40, dtype=torch.int32)
    scattered = torch.zeros(4, 24, dtype=torch.int8, device=device)
    packed, back = to_fp4(x.to(device), scattered[:, :20], places.to(device))

    def pairs(codes):
        return (codes[:, ::2] + codes[:, 1::2] * 16).to(device, torch.uint8)

    assert torch.equal(packed, pairs(codes)) and torch.equal(back.cpu(), E2M1[codes % 8] * x.sign())
    assert (
        torch.equal(scattered[:, :20].view(torch.uint8), pairs(codes[:, places.argsort()]))
        and not scattered[:, 20:].any()
    )


@tile_dsl.jit
def scales(X: T.Tensor((8,), T.float32), Given: T.Tensor((8,), T.float8_e8m0fnu)):
    Scales, Y = T.empty((8,), T.float8_e8m0fnu), T.empty((2, 8), T.float32)
    with T.Kernel(1, threads=32):
        T.copy(X, Scales)
        for i in T.Parallel(8):
            scale = Given[i]
            Y[0, i], Y[1, i] = scale, T.reinterpret(scale, T.uint8)
    return Scales, Y


def test_e8m0_rounds_up(device):
    x = torch.tensor([0, 1, 1.01, -3, 2.0**-126, 3e38, math.inf, math.nan], device=device)
    codes = torch.tensor([0, 127, 128, 129, 1, 254, 254, 255], dtype=torch.uint8, device=device)
    found, y = scales(x, given := codes.view(torch.float8_e8m0fnu))
    assert found.dtype == given.dtype and torch.equal(found.view(torch.uint8), codes)
    torch.testing.assert_close(y, torch.stack([given.float(), codes.float()]), rtol=0, atol=0, equal_nan=True)


@tile_dsl.jit
def recoded(X, Given, factor: T.float8_e4m3fnuz, dtype):
    X: T.Tensor((T.const("N"),), T.float32)
    Given: T.Tensor((16, 16), dtype)
    Codes, Values, Squares = T.empty(X.shape, dtype), T.empty((16, 16), T.float32), T.empty((16, 16), T.float32)
    Unsaturated = T.empty(X.shape, T.float8_e4m3fn)
    with T.Kernel(1, threads=512):
        given, squares = T.alloc_shared((16, 16), dtype), T.alloc_fragment((16, 16), T.float32)
        for i in T.Parallel(X.shape[0]):
            Codes[i], Unsaturated[i] = X[i], T.cast(X[i], T.float8_e4m3fn, sat=False)
        T.copy(Given, given)
        for i, j in T.Parallel(16, 16):
            Values[i, j] = given[i, j] * factor
        T.gemm(given, given, squares, transpose_B=True, clear_accum=True)
        T.copy(squares, Squares)
    return Codes, Values, Squares, Unsaturated


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_fnuz_floats_round_as_torch_does_and_saturate(device, dtype):
    given, most = torch.arange(256, dtype=torch.uint8).view(dtype).view(16, 16), torch.finfo(dtype).max
    exact = given.float()
    steps = exact.flatten()[:128]
    ties = (steps[1:] + steps[:-1]) / 2
    x = torch.cat([steps, ties, ties * 1.001, ties * 0.999, torch.tensor([464, 465, 1e-30, 1e30, math.inf, math.nan])])
    x = torch.cat([x, -x])
    codes, values, squares, unsaturated = (y.cpu() for y in recoded(x.to(device), given.to(device), 2.1, dtype))
    assert codes.dtype == dtype and torch.equal(
        codes.view(torch.uint8), x.clamp(-most, most).to(dtype).view(torch.uint8)
    )
    torch.testing.assert_close(values, exact * 2, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(squares, exact @ exact.T, rtol=1e-5, atol=0, equal_nan=True)
    wanted = torch.where(x.abs() > 464, math.nan, x).to(torch.float8_e4m3fn).float()
    torch.testing.assert_close(unsaturated.float(), wanted, rtol=0, atol=0, equal_nan=True)


@tile_dsl.jit
def directed(X: T.Tensor((3, 32), T.float32)):
    Y = T.empty((4, 5, 32), T.float32)
    with T.Kernel(1, threads=32):
        for i in T.Parallel(32):
            a, b, c = X[0, i], X[1, i], X[2, i]
            for row, (mode, way) in enumerate(zip(("rn", "rz", "ru", "rd"), ("rn", "rz", "rp", "rm"), strict=True)):
                results = (
                    T.ieee_sub(a, b, mode),
                    T.ieee_mul(a, b, mode),
                    T.ieee_fdiv(a, b, mode),
                    T.ieee_fmaf(a, b, c, mode),
                )
                for column, value in enumerate((*results, T.cast(a, T.bfloat16, round=way))):
                    Y[row, column, i] = value
    return Y


def rounded(exact, digits, way):
    unit = Fraction(2) ** (math.floor(math.log2(abs(exact))) - digits + 1)
    return float(way(exact / unit) * unit)


@pytest.mark.backends("cpu", "emulator", "cuda", "cuda:sm_80")
def test_each_rounding(device, backend):
    if backend == "triton" and device == "cpu":
        pytest.skip("Triton's interpreter only rounds to nearest")
    x = torch.randn(3, 32) * torch.tensor([[1], [1e-3], [1e-9]])
    columns = [[Fraction(each) for each in column] for column in x.T.tolist()]
    exact = [((a - b, 24), (a * b, 24), (a / b, 24), (a * b + c, 24), (a, 8)) for a, b, c in columns]
    ways = round, math.trunc, math.ceil, math.floor
    expected = torch.tensor([[[rounded(*pair, way) for pair in line] for line in exact] for way in ways])
    assert torch.equal(directed(x.to(device)).cpu(), expected.transpose(1, 2))


@tile_dsl.jit
def functions(X: T.Tensor((32,), T.float32), N: T.Tensor((32,), T.int32)):
    Y, Whole = T.empty((9, 32), T.float32), T.empty((4, 32), T.int64)
    with T.Kernel(1, threads=32):
        for i in T.Parallel(32):
            x, n = X[i], N[i]
            reals = T.__exp(x), T.__log2(x), T.__sin(x), T.fast_rcp(x), x**2, x**-1.5, 2**x, T.hypot(x * 1e30, 3e30)
            for row, value in enumerate((*reals, T.ldexp(x, n % 40 - 20))):
                Y[row, i] = value
            chosen = T.Or(T.And(n > 5, T.Not(n % 2 == 0), x > 1), n == 0)
            for row, value in enumerate((T.int64(n) ** 5, T.__ffs(n), T.__fns(n, 1, 2), chosen)):
                Whole[row, i] = value
    return Y, Whole


def test_fast_math_powers_and_bits(device):
    x, n = torch.rand(32, device=device) + 0.5, torch.arange(32, device=device) * 111
    y, whole = functions(x, n.int())
    reals = x.exp(), x.log2(), x.sin(), 1 / x, x * x, x**-1.5, 2**x, (x * x + 9).sqrt() * 1e30, x * 2.0 ** (n % 40 - 20)
    torch.testing.assert_close(y, torch.stack(reals), rtol=1e-5, atol=1e-6)
    second = [[*(bit for bit in range(1, 32) if each >> bit & 1), 2**32 - 1, 2**32 - 1][1] for each in n.tolist()]
    assert whole[1:3].tolist() == [[(each & -each).bit_length() for each in n.tolist()], second]
    assert torch.equal(whole[0], n**5) and torch.equal(whole[3].bool(), (n > 5) & (n % 2 == 1) & (x > 1) | (n == 0))


@tile_dsl.jit
def of_nibbles(A: T.Tensor((32, 64), T.int4), B: T.Tensor((16, 64), T.int4)):
    C = T.empty((32, 16), T.int32)
    with T.Kernel(1, threads=64):
        a, b = T.alloc_shared((32, 64), T.int4), T.alloc_shared((16, 64), T.int4)
        c = T.alloc_fragment((32, 16), T.int32)
        T.copy(A, a)
        T.copy(B, b)
        T.gemm(a, b, c, transpose_B=True, clear_accum=True)
        T.copy(c, C)
    return C


def test_a_matmul_of_int4(device):
    a, b = torch.randint(-8, 8, (32, 64)), torch.randint(-8, 8, (16, 64))
    packed = ((x[:, ::2] & 15 | (x[:, 1::2] & 15) << 4).to(torch.uint8).to(device) for x in (a, b))
    assert of_nibbles(*packed).tolist() == (a @ b.T).tolist()


def test_vectors_are_values_and_fold_like_scalars(device):
    body = """
        V = T.view(Y, (4, 2), "float32x2")
        for i in T.Parallel(4):
            X[i, T.Ramp(0, 1, 4)], X[i, T.Ramp(4, 1, 4)] = X[i, T.Ramp(4, 1, 4)], X[i, T.Ramp(0, 1, 4)]
        for i in T.Parallel(4):
            Y[i // 4, 0:4] += X[i, 0:4]
        for i in T.Parallel(1):
            v = T.alloc_var("float32x2")
            v[0] = 2 ** X[0, 4:6]
            V[1, 0], V[1, 1] = v[0], T.float32x2(V[0:2, 0:2].shape[1], V.strides[0])
    """
    x = torch.arange(32.0).view(4, 8)
    assert run(body, device, X=x, Y=torch.zeros(4, 4))[:2].tolist() == [x[:, 4:].sum(0).tolist(), [1, 2, 2, 2]]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("T.cumsum(T.alloc_shared((4, 4), 'float32x2'), dim=1)", "mix the lanes"),
        ("T.atomic_cas(T.view(X, (2,), 'int32x2')[0], T.int32x2(0, 0), T.int32x2(1, 1))", "not a vector"),
        ("X[0] = T.ldg32(T.view(X, (32,), T.int4)[1])", "middle of a byte"),
        ("T.annotate_safe_value({X: X[0]})", "must be a constant"),
    ],
)
def test_what_has_no_meaning_for_such_elements_is_refused(line, words):
    with pytest.raises(tile_dsl.TileError, match=words):
        run(line, "cpu", X=torch.zeros(4, dtype=torch.int32))


def test_a_safe_value_reaches_views_and_atomics_and_leaves_folds(device):
    body = """
        T.annotate_safe_value({H: 7})
        for i in T.Parallel(64):
            H[K[i]] += 1
        for i in T.Parallel(6):
            Y[0, i] = T.reshape(H, (2, 2))[i // 2, i % 2]
        for i in T.Parallel(6):
            Y[1, i] = T.atomic_add(H[i], 1, return_prev=True)
    """
    keys, counts, found = torch.arange(64) % 8, torch.zeros(4).int(), torch.zeros(2, 6).int()
    assert run(body, device, K=keys, H=counts, Y=found).tolist() == [[8, 8, 8, 8, 7, 7]] * 2


def test_nibbles_change_in_place_and_show_through_views(device):
    body = """
        q, turned = T.alloc_shared((2, 4), T.int4), T.alloc_shared((4, 2), T.int4)
        T.copy(T.view(X, (2, 4), T.int4), q)
        for i, j in T.Parallel(2, 4):
            q[i, j] = -q[i, j]
        for i, j in T.Parallel(2, 4):
            turned[j, i] = q[i, j]
        T.copy(turned, Y[0:4, :])
        for i in T.Parallel(2):
            for j in range(4):
                q[i, j] = j
                Y[4 + j, i] = T.view(q, (2, 2), T.uint8)[i, j // 2] >> (j % 2 * 4) & 15
    """
    x = torch.tensor([[0x21, 0x43], [0x65, 0x17]], dtype=torch.uint8)
    expected = [[-1, -5], [-2, -6], [-3, -7], [-4, -1], *([j, j] for j in range(4))]
    assert run(body, device, X=x, Y=torch.zeros(8, 2).int()).tolist() == expected


def test_a_load_outside_a_tensor_of_codes_is_padding(device):
    body = """
        x, top = T.alloc_fragment((8,), T.float32), T.alloc_fragment((1,), T.float32)
        for i in T.Parallel(8):
            x[i] = T.view(X, (4,), T.float4_e2m1fn)[i]
        T.reduce_max(x, top)
        T.copy(top, Y)
    """
    assert run(body, device, X=torch.tensor([0xAB, 0xCD], dtype=torch.uint8), Y=torch.zeros(1)).item() == -1


def test_a_long_integer_rounds_to_nearest_once(device):
    tie = 2**60 + 2**52
    body = "for i in T.Parallel(5):\n    Y[i] = T.cast(X[i], T.bfloat16, round='rn')"
    found = run(body, device, X=torch.tensor([tie + 1, tie, -tie - 1, -tie + 1, 259]), Y=torch.zeros(5))
    assert found.tolist() == [2**60 + 2**53, 2**60, -(2**60) - 2**53, -(2**60), 260]


def test_python_reads_a_narrow_constant_as_it_is_rounded(device):
    body = "Y[0], Y[1] = float(T.float16(2048.0) + T.float16(1.0)), float(T.bfloat16(0.1))"
    assert run(body, device, Y=torch.zeros(2)).tolist() == [2048, torch.tensor(0.1).bfloat16().item()]


def test_casts_to_scales_and_e5m2_take_their_keywords(device):
    lines = [f"Y[{n}, i] = T.cast(X[i], T.float8_e8m0fnu, round={mode!r})" for n, mode in enumerate(("rn", "rz", "rp"))]
    body = "for i in T.Parallel(4):\n    " + "\n    ".join([*lines, "Y[3, i] = T.cast(X[i], T.float8_e5m2, sat=True)"])
    found = run(body, device, X=torch.tensor([1.1, 1.5, 4, 2**20]), Y=torch.zeros(4, 4))
    assert found.tolist() == [[1, 2, 4, 2**20], [1, 1, 4, 2**20], [2, 2, 4, 2**20], [1, 1.5, 4, 57344]]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("V[K[i] // 2, K[i] % 2] += 1", [8, 8, 8, 8]),
        ("H[K[i]] = T.max(H[K[i]], i)", [56, 57, 58, 59]),
        ("if H[K[i]] < i: H[K[i]] = i", [56, 57, 58, 59]),
        ("V[0, i % 2] += 1", [32, 32, 0, 0]),
    ],
)
def test_a_fold_stays_one_beside_a_view_of_its_tensor(device, line, expected):
    body = f"""
        V = T.reshape(H, (2, 2))
        for i in T.Parallel(64):
            {line}
        for i in T.Parallel(4):
            Y[i] = (V[i // 2, i % 2] + H[i]) // 2
    """
    counts = torch.zeros(4, dtype=torch.int32)
    assert run(body, device, K=torch.arange(64) % 8, H=counts, Y=counts).tolist() == expected


def test_a_scattered_fold_in_memory_that_is_written_in_a_narrower_type_is_refused():
    body = "T.clear(T.view(H, (16,), T.uint8))\nfor i in T.Parallel(64):\n    H[K[i]] += 1"
    with pytest.raises(tile_dsl.TileError, match="also written as uint8"):
        run(body, "cpu", K=torch.arange(64) % 4, H=torch.zeros(4, dtype=torch.int32))


def test_signs_survive_unsigned_and_narrow_types(device):
    body = """
        x = T.alloc_fragment((4,), T.int8)
        wide, small = T.alloc_fragment((1,), T.int32), T.alloc_fragment((1,), T.uint16)
        T.copy(X, x)
        T.reduce_absmax(x, wide, nan_propagate=True)
        T.reduce_abssum(x, small)
        Y[0], Y[1], Y[2] = wide[0], small[0], T.ieee_sub(1.0, T.cast(X[1], T.uint8))
    """
    assert run(body, device, X=torch.tensor([-128, 3, -4, 5]), Y=torch.zeros(3)).tolist() == [128, 140, -2]


def test_a_fill_repeats_a_vector(device):
    body = """
        V = T.view(Y, (3, 2), "float32x2")
        T.fill(V, T.float32x2(1, 2))
        T.fill(V[1:, 1], T.float32x2(3, 4))
        T.fill(V[2, 0], V[2, 1] + 2)
    """
    assert run(body, device, Y=torch.zeros(3, 4)).tolist() == [[1, 2, 1, 2], [1, 2, 3, 4], [5, 6, 3, 4]]


def test_flags_move_as_words(device):
    flags = torch.arange(16) % 3 == 0
    assert run("for i in T.Parallel(2): T.stg64(Y[i * 8], T.ldg64(X[i * 8]))", device, X=flags, Y=~flags).equal(flags)
