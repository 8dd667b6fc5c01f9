"""Products of 8-bit matrices with scales, and the quantising of activations for them."""

import pytest
import torch
from torch.testing import assert_close

import tile_ops
from tile_dsl import TileError
from tile_ops.ops.quant import tiling

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BLOCKS = {"tensor": (10**6, 10**6), "row": (1, 10**6), "1x128": (1, 128), "128x128": (128, 128)}


def spread(scales, granularity, shape):
    """Each element's scale."""
    rows, columns = (torch.arange(size) // step for size, step in zip(shape, BLOCKS[granularity], strict=True))
    return scales.cpu()[rows][:, columns]


def operand(rows, columns, granularity, dtype):
    """Small integers and scales whose sums are exact, and the matrix that they stand for."""
    values = torch.randint(-2, 3, (rows, columns)).float()
    shape = [-(-size // step) for size, step in zip(values.shape, BLOCKS[granularity], strict=True)]
    scales = torch.randint(1, 8, shape) / 4
    return values.to(dtype), scales, values.double() * spread(scales, granularity, values.shape)


def check_product(device, sizes, kinds, dtype=E4M3, has_bias=False, **options):
    m, n, k = sizes
    (a, scale_a, left), (b, scale_b, right) = operand(m, k, kinds[0], dtype), operand(n, k, kinds[1], dtype)
    bias = torch.randint(-9, 9, (n,)).bfloat16()
    tensors = [tensor.to(device) for tensor in (a, b.T, scale_a, scale_b.T, *[bias] * has_bias)]
    expected = (left @ right.T + bias * has_bias).to(options.get("out_dtype", torch.bfloat16))
    assert_close(tile_ops.scaled_mm(*tensors, **options).cpu(), expected, rtol=0, atol=0)


KINDS = [("tensor", "tensor"), ("row", "row"), ("1x128", "128x128")]


@pytest.mark.parametrize("kinds", KINDS, ids=lambda kinds: kinds[0])
def test_each_kind_of_scale_on_ragged_sizes(device, kinds):
    check_product(device, (70, 136, 272), kinds, has_bias=kinds[0] == "row")


@pytest.mark.backends("cpu", "emulator", "emulator:sm_80", "cuda")
def test_gradients_in_e5m2_meet_weights_in_e4m3(device):
    (a, scale_a, left), (b, scale_b, right) = operand(70, 272, "row", E5M2), operand(136, 272, "row", E4M3)
    found = tile_ops.scaled_mm(*(x.to(device) for x in (a, b.T, scale_a, scale_b.T)), out_dtype=torch.float32)
    assert_close(found.cpu().double(), left @ right.T, rtol=0, atol=0)


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("kinds", KINDS, ids=lambda kinds: kinds[0])
@pytest.mark.parametrize("fast", [False, True])
def test_large_matmuls(device, kinds, fast):
    check_product(device, (2100, 2056, 528), kinds, use_fast_accum=fast, out_dtype=torch.float32)


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("kinds", KINDS[1:], ids=lambda kinds: kinds[0])
def test_a_wide_tile_is_summed_in_two_pieces(device, kinds):
    with tiling.forced(tiling.Tiling(128, 256, 128, stages=2, threads=256)):
        check_product(device, (130, 264, 272), kinds)


@pytest.mark.backends("emulator:sm_80")
def test_a_gpu_without_fp8_matmuls(device):
    check_product(device, (19, 40, 144), KINDS[2])


def test_other_dtypes_and_one_sum(device):
    check_product(device, (3, 5, 33), ("row", "row"), torch.int8, out_dtype=torch.float32)
    check_product(device, (3, 8, 144), ("tensor", "row"), E5M2, out_dtype=torch.float16, use_fast_accum=True)


@pytest.mark.backends("cpu", "cuda")
def test_empty_sizes_row_major_operands_and_scalar_scales(device):
    ones, scale = torch.ones(16, 32, device=device).to(E4M3), torch.tensor(0.5, device=device)
    assert tile_ops.scaled_mm(ones.T, ones, scale, scale[None]).unique().tolist() == [4]
    assert tile_ops.scaled_mm(ones[:0], ones.T, scale, scale).shape == (0, 16)
    assert tile_ops.scaled_mm(ones[:, :0], ones.T[:0], scale, scale).unique().tolist() == [0]


@pytest.mark.backends("cuda")
def test_long_sums_keep_their_digits_as_in_torch(device):
    a, scale_a = tile_ops.quantize_activations(torch.rand(64, 16384, device=device), "tensor")
    b, scale_b = tile_ops.quantize_activations(torch.rand(64, 16384, device=device), "tensor")
    exact = a.double() @ b.double().T * scale_a * scale_b
    ours = tile_ops.scaled_mm(a, b.T, scale_a, scale_b, out_dtype=torch.float32)
    theirs = torch._scaled_mm(a, b.T, scale_a.squeeze(), scale_b.squeeze(), out_dtype=torch.float32)
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max() + 1e-5 * exact.max()


def check_quantizer(device, granularity, dtype, greatest):
    x = (torch.randn(130, 1100) * torch.logspace(-3, 3, 130)[:, None]).half()
    x[:128, :128], x[5] = 0, 0
    elements, scales = tile_ops.quantize_activations(x.to(device), granularity, dtype)
    rows, columns = BLOCKS[granularity]
    peaks = torch.tensor([[block.abs().max() for block in band.split(columns, 1)] for band in x.float().split(rows)])
    assert_close(scales.cpu(), (peaks / greatest).clamp(min=2**-126), rtol=1e-6, atol=0)
    ratio = x.float() / spread(scales, granularity, x.shape)
    expected = ratio.round() if dtype == torch.int8 else ratio.clamp(-greatest, greatest).to(dtype).float()
    assert elements.dtype == dtype and torch.equal(elements.cpu().float(), expected)


@pytest.mark.parametrize("granularity", BLOCKS)
def test_activations_are_scaled_to_the_greatest_value_and_rounded_as_in_torch(device, granularity):
    check_quantizer(device, granularity, E4M3, 448)


@pytest.mark.backends("cpu", "cuda")
def test_activations_of_other_dtypes_and_of_no_rows(device):
    check_quantizer(device, "row", torch.int8, 127)
    check_quantizer(device, "row", E5M2, 57344)
    elements, scales = tile_ops.quantize_activations(torch.ones(0, 200, device=device), "1x128")
    assert (elements.shape, scales.shape) == ((0, 200), (0, 2))


@pytest.mark.backends("cpu", "cuda")
def test_nan_and_infinity_reach_only_their_own_rows_of_the_matmul(device):
    x = torch.ones(4, 272, dtype=torch.float16, device=device)
    x[1, 5], x[2, 200] = torch.nan, torch.inf
    (a, scale_a), bias = tile_ops.quantize_activations(x), torch.zeros(2, dtype=torch.bfloat16, device=device)
    y = tile_ops.scaled_mm(a, a[::3].T, scale_a, scale_a[::3].T, bias)
    assert y[::3].unique().tolist() == [272] and not y[1:3].isfinite().any()


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("where", ["real", "meta"])
def test_errors_name_the_argument(device, where):
    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, device=device if where == "real" else "meta").to(dtype)

    good = {"a": ones(4, 256, dtype=E4M3), "b": ones(8, 256, dtype=E4M3).T, "scale_a": ones(), "scale_b": ones()}
    for change, message in [
        ({"a": ones(4, 256)}, "`a` is torch.float32"),
        ({"b": ones(256, 8, dtype=torch.int8)}, "`b` is torch.int8"),
        ({"b": good["b"].T}, r"`b` has shape \(8, 256\)"),
        ({"scale_a": ones(4)}, r"`scale_a` has shape \(4,\)(?s:.*)\(4, 1\) for a scale per row, or \(4, 2\)"),
        ({"scale_b": ones(8, 1)}, r"`scale_b` has shape \(8, 1\)(?s:.*)\(1, 8\) for a scale per column, or \(2, 1\)"),
        ({"scale_a": ones(dtype=torch.float16)}, "`scale_a` is torch.float16"),
        ({"bias": ones(4)}, "`bias` has shape"),
        ({"out_dtype": E4M3}, "`out_dtype` is torch.float8_e4m3fn"),
    ]:
        with pytest.raises(TileError, match=message):
            tile_ops.scaled_mm(**{**good, **change})
    for arguments, message in [
        ((ones(4),), "`x` has shape"),
        ((ones(4, 4), "column"), "`granularity` is 'column'"),
        ((ones(4, 4), "row", torch.uint8), "`dtype` is torch.uint8"),
    ]:
        with pytest.raises(TileError, match=message):
            tile_ops.quantize_activations(*arguments)
