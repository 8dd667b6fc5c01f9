"""FP8, int8 and 4-bit types in the language."""

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


@tile_dsl.jit
def float8_casts(X, Bytes):
    N = T.const("N")
    X: T.Tensor((N,), T.float32)
    Bytes: T.Tensor((256,), T.uint8)
    Narrow = T.empty((N,), T.float8_e4m3)
    Wide = T.empty((N,), "e5m2_float8")
    Values = T.empty((3, 256), T.float32)
    with T.Kernel(T.ceildiv(N, 1024), threads=128) as block:
        x = T.alloc_fragment((1024,), T.float32)
        T.copy(X[block * 1024], x)
        T.copy(x, Narrow[block * 1024])
        for i in T.Parallel(1024):
            Wide[block * 1024 + i] = x[i]
        if block == 0:
            for i in T.Parallel(256):
                narrow, wide = T.reinterpret(Bytes[i], T.float8_e4m3fn), T.reinterpret(Bytes[i], T.float8_e5m2)
                Values[0, i] = narrow
                Values[1, i] = wide
                Values[2, i] = narrow + wide
    return Narrow, Wide, Values


def same(actual, expected):
    torch.testing.assert_close(actual.cpu().float(), expected.float(), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.cpu().float().nan_to_num().signbit(), expected.float().nan_to_num().signbit())


def test_float8_casts_match_torch(device):
    # Every bfloat16, which includes each tie, and the floats just beside them.
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    x, codes = torch.cat([bits, bits + 1, bits + 0xFFFF]).view(torch.float32), torch.arange(256).to(torch.uint8)
    narrow, wide, values = float8_casts(x.to(device), codes.to(device))
    same(narrow, x.clamp(-448, 448).to(torch.float8_e4m3fn))  # older torch gives NaN past the range
    same(wide, x.to(torch.float8_e5m2))
    first, second = codes.view(torch.float8_e4m3fn).half(), codes.view(torch.float8_e5m2).half()
    same(values, torch.stack([first, second, first + second]))


@tile_dsl.jit
def eight_bit_product(A, B):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), A.dtype)
    B: T.Tensor((N, K), A.dtype)
    dtype = T.int32 if A.dtype == T.int8 else T.float32
    C = T.empty((M, N), dtype)
    with T.Kernel(1, threads=128):
        a = T.alloc_shared((64, 64), A.dtype)
        held = T.alloc_fragment((64, 64), A.dtype)
        b = T.alloc_shared((48, 64), A.dtype)
        turned = T.alloc_shared((64, 48), A.dtype)
        c = T.alloc_fragment((64, 48), dtype)
        T.clear(c)
        for step in T.Pipelined(T.ceildiv(K, 64), num_stages=2):
            T.copy(A[0, step * 64], a)
            T.copy(B[0, step * 64], b)
            T.gemm(a, b, c, transpose_B=True)
            T.copy(a, held)
            T.gemm(held, b, c, transpose_B=True)
            for k, n in T.Parallel(64, 48):
                turned[k, n] = b[n, k]
            T.gemm(a, turned, c)
        T.copy(c, C[0, 0])
    return C


@pytest.mark.backends("cpu", "emulator", "emulator:sm_80", "cuda")
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8], ids=str)
def test_eight_bit_matmuls_from_shared_memory_registers_and_across(device, dtype):
    greatest = 127 if dtype == torch.int8 else 2
    a, b = (torch.randint(-greatest, greatest + 1, (rows, 144)) for rows in (61, 45))
    c = eight_bit_product(a.to(dtype).to(device), b.to(dtype).to(device))
    assert torch.equal(c.cpu().long(), 3 * a @ b.T)


@tile_dsl.jit
def unpacked(Signed, Unsigned, Floats):
    N, K = T.const("N, K")
    pairs = T.dynamic("pairs")
    Signed: T.Tensor((N, K), T.int4)
    Unsigned: T.Tensor((N, 2 * pairs), T.uint4)
    Floats: T.Tensor((N, int), "float4_e2m1fn")
    Values = T.empty((4, N, 64), T.float16)
    Moved = T.empty((N, K), T.int4)
    with T.Kernel(1, threads=128):
        codes = T.alloc_shared((8, 64), Signed.dtype)
        tile = T.alloc_fragment((8, 64), T.float16)
        T.copy(Signed[0, 0], codes)
        T.copy(codes, tile)
        T.copy(tile, Values[0, 0, 0])
        T.copy(codes, Moved[0, 0])
        T.copy(Floats[0, 1], tile)
        T.copy(tile, Values[1, 0, 0])
        for n, k in T.Parallel(N, 64):
            Values[2, n, k] = Unsigned[n, k]
            Values[3, n, k] = codes[n, k] * Signed[n, -1]
    return Values, Moved


def test_four_bit_elements_are_read_low_nibble_first(device):
    packed = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2] * 3, dtype=torch.uint8, device=device)
    values, moved = unpacked(packed, packed, packed)
    signed = [*range(8), *range(-8, 0)] * 2 + [0] * 32
    expected = [signed, (E2M1 * 2)[1:] + [0] * 33, [*range(16)] * 2 + [0] * 32, [-value for value in signed]]
    assert values[:, 2].tolist() == expected
    assert torch.equal(moved, packed)


def test_four_bit_outputs_have_their_shape_when_traced():
    packed = torch.empty((3, 16), dtype=torch.uint8, device="meta")
    assert [tuple(each.shape) for each in unpacked(packed, packed, packed)] == [(4, 3, 64), (3, 16)]


MISUSES = {
    "cannot convert to int4": lambda X, codes, tile: T.copy(tile, codes),
    "start of a copy .* must be even": lambda X, codes, tile: T.copy(X[0, 1], codes),
    "length of a copy .* must be even": lambda X, codes, tile: T.copy(X[0:8, 0:3], codes[:, 0:3]),
    "last size must be even": lambda X, codes, tile: T.alloc_shared((8, 7), T.uint4),
    "T.atomic_add cannot be int4": lambda X, codes, tile: T.atomic_add(X[0, 0], 1),
    "cannot be uint4": lambda X, codes, tile: T.cast(tile[0, 0], T.uint4),
    "has no infinity": lambda X, codes, tile: T.infinity(T.float8_e4m3fn),
}


@pytest.mark.parametrize("message", MISUSES)
def test_what_cannot_be_right_is_refused_at_its_line(message):
    with pytest.raises(tile_dsl.TileError, match=message) as refusal:

        @T.prim_func
        def program(X: T.Tensor((8, 64), T.int4)):
            with T.Kernel(1):
                MISUSES[message](X, T.alloc_shared((8, 8), T.int4), T.alloc_fragment((8, 8), T.int32))

    assert refusal.value.location.line == MISUSES[message].__code__.co_firstlineno


def test_four_bit_arguments_are_bytes():
    packed = torch.zeros((3, 16), dtype=torch.uint8)
    with pytest.raises(tile_dsl.TileError, match="`Signed` is torch.bool, but int4 is passed as its bytes"):
        unpacked(packed.view(torch.bool), packed, packed)
