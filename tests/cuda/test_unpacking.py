"""Codes that are unpacked by shifts, masks and casts become packed instructions, and keep their exact values."""

import re

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

ROWS, WORDS = 256, 128
CASES = [
    (4, "float16", 1),
    (4, "bfloat16", 1),
    (4, "bfloat16", 2**-6),
    (2, "float16", 2**-9),
    (8, "bfloat16", 1),
    (8, "bfloat16", 2**-7),
    (8, "float16", 0.5),
]


@tile_dsl.jit
def unpacked(Words, Zeros, bits: int, dtype: str, factor: float):
    """Neighbouring codes are in the two halves of a word."""
    count = 32 // bits
    Words: T.Tensor((ROWS, WORDS), T.int32)
    Zeros: T.Tensor((ROWS,), T.uint8)
    Out = T.empty((ROWS, WORDS * count), dtype)
    with T.Kernel(ROWS // 8, threads=128) as block:
        values = T.alloc_fragment((8, WORDS * count), dtype)
        for i, j in T.Parallel(8, WORDS * count):
            code = (Words[block * 8 + i, j // count] >> (j % count // 2 * bits + j % 2 * 16)) & (2**bits - 1)
            value = T.cast(code - (T.cast(Zeros[block * 8 + i], T.int32) & (2**bits - 1)), dtype)
            values[i, j] = value if factor == 1 else value * T.cast(factor, dtype)
        T.copy(values, Out[block * 8, 0])
    return Out


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize(("bits", "dtype", "factor"), CASES)
def test_every_code_less_every_zero_is_exact(device, bits, dtype, factor):
    words = torch.randint(-(2**31), 2**31, (ROWS, WORDS)).int()
    zeros = torch.arange(ROWS).byte()
    shifts = torch.arange(32 // bits) // 2 * bits + torch.arange(32 // bits) % 2 * 16
    codes = (words[..., None] >> shifts & 2**bits - 1).flatten(1)
    expected = ((codes - (zeros[:, None] & 2**bits - 1)) * factor).to(getattr(torch, dtype))
    actual = unpacked(words.to(device), zeros.to(device), bits, dtype, factor).cpu()
    assert torch.equal(actual.view(torch.int16), expected.view(torch.int16))


@pytest.mark.parametrize(("bits", "dtype", "factor"), CASES)
def test_no_code_is_converted_on_its_own(monkeypatch, bits, dtype, factor):
    monkeypatch.setenv("TILE_TARGET", "cuda:sm_90a")
    source = unpacked.compile(bits=bits, dtype=dtype, factor=factor).get_kernel_source()
    assert re.search("pair_fma|mask_and_set", source) and "pair_rounded" not in source


@tile_dsl.jit
def scaled_fields(Bytes, Scales, bits: int, zero: int):
    """Neighbouring codes are next to each other, and the product is written in float32."""
    count = 8 // bits
    Bytes: T.Tensor((8, 256), T.uint8)
    Scales: T.Tensor((8,), Scales.dtype)
    Out = T.empty((8, 256 * count), Scales.dtype)
    with T.Kernel(1, threads=128):
        values = T.alloc_fragment((8, 256 * count), Scales.dtype)
        for i, j in T.Parallel(8, 256 * count):
            code = (T.int32(Bytes[i, j // count]) >> j % count * bits) & (2**bits - 1)
            values[i, j] = T.float32(code - zero) * T.float32(Scales[i])
        T.copy(values, Out)
    return Out


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("bits", "zero"), [(4, 8), (2, 1), (1, 0), (8, 128), (4, 3001)])
def test_a_float32_product_with_a_code_rounds_once(device, dtype, bits, zero):
    limits = torch.finfo(dtype)
    scales = torch.tensor([1.37, -0.0123, 77.7, -0.0, limits.max / 3, limits.tiny / 4, limits.tiny, -3.1]).to(dtype)
    given = torch.arange(256).byte().repeat(8, 1)
    codes = (given[..., None].int() >> torch.arange(0, 8, bits) & 2**bits - 1).flatten(1)
    expected = ((codes - zero) * scales[:, None].float()).to(dtype)
    actual = scaled_fields(given.to(device), scales.to(device), bits, zero).cpu()
    assert torch.equal(actual.view(torch.int16), expected.view(torch.int16))


@pytest.mark.parametrize(("zero", "is_packed"), [(8, True), (3001, False)])
def test_that_product_is_packed_where_the_code_is_exact(monkeypatch, zero, is_packed):
    monkeypatch.setenv("TILE_TARGET", "cuda:sm_90a")
    tensors = torch.empty(8, 256, dtype=torch.uint8), torch.empty(8, dtype=torch.bfloat16)
    source = scaled_fields.get_kernel_source(*tensors, 4, zero)
    assert ("mask_and_set" in source, "pair_multiply" in source) == (is_packed, is_packed)
