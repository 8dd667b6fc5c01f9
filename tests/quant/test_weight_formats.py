"""Each format's codes, its rounding, and its products."""

import pytest
import torch
from quant_reference import LEVELS, checkpoint, decoded, on
from torch import nn
from torch.testing import assert_close

import tile_ops
from tile_dsl import TileError
from tile_ops.nn import QuantLinear
from tile_ops.ops.quant import tiling
from tile_ops.quant import FORMATS

# The widest gap between levels, as a share of a group's greatest magnitude. mxfp4 clips 8 to 6, which is half of it.
STEPS = {"int4": 2 / 15, "int8": 1 / 127, "nf4": 0.304, "mxfp4": 1 / 2, "fp8": 32 / 448}


def assert_multiplies(layer, x, weight):
    """Each weight may be rounded to the input's dtype, and so is the result."""
    y, x = layer(x).detach().cpu().double(), x.cpu().double()
    bias = 0 if layer.bias is None else layer.bias.detach().cpu().double()
    expected = x @ weight.T + bias
    spread = (x.square() @ weight.square().T).sqrt()
    assert ((y - expected).abs() <= torch.finfo(layer.dequantize().dtype).eps * (4 * spread + expected.abs())).all()


def check_format(device, format, dtype, rows, inputs=328, outputs=50, group_size=128):
    linear = nn.Linear(inputs, outputs, dtype=dtype)
    with torch.no_grad():
        linear.weight.normal_().mul_(torch.logspace(-2, 1, outputs)[:, None])
        linear.weight[1], linear.weight[2], linear.weight[3] = 0, 0.75, -linear.weight[3].abs() - 1
    original = linear.weight.detach().double()
    layer = QuantLinear.from_linear(linear.to(device), format, group_size)
    weight = decoded(layer.state_dict())
    size = inputs if layer.group_size == -1 else layer.group_size
    for ours, theirs in zip(weight.split(size, 1), original.split(size, 1), strict=True):
        assert ((ours - theirs).abs() <= 0.51 * STEPS[format] * theirs.abs().amax(1, keepdim=True)).all()
    assert_close(layer.dequantize().cpu(), weight.to(dtype), rtol=torch.finfo(dtype).eps * 8, atol=0)
    assert_multiplies(layer, torch.randn(rows, inputs, dtype=dtype, device=device), weight)


@pytest.mark.parametrize("format", FORMATS)
def test_a_layer_rounds_to_nearest_and_multiplies_by_what_it_saves(device, backend, format):
    check_format(device, format, torch.float16 if backend == "cpu" else torch.bfloat16, rows=3)


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("rows", "group_size"), [(16, 32), (300, -1)])
def test_large_layers(device, format, rows, group_size):
    check_format(device, format, torch.float16, rows, 2056, 1001, group_size)


@pytest.mark.backends("emulator", "cuda")
def test_seven_warps_scale_their_accumulators_over_several_iterations(device):
    with tiling.forced(tiling.Tiling(16, 224, 256, stages=2, threads=224, splits=2, slice_k=128)):
        check_format(device, "int4", torch.bfloat16, rows=13, inputs=1160, outputs=250)


@pytest.mark.backends("cuda")
@pytest.mark.parametrize(("format", "group_size"), [("int4", 128), ("int4", 16), ("mxfp4", 32), ("int8", 128)])
@pytest.mark.parametrize(("rows", "outputs"), [(16, 28672), (1, 14336), (32, 32768), (64, 32768), (16, 8192)])
def test_the_tiles_of_wide_layers(device, format, group_size, rows, outputs):
    check_format(device, format, torch.bfloat16, rows, 520, outputs, group_size)


@pytest.mark.backends("cpu", "cuda")
def test_odd_sizes(device):
    check_format(device, "int4", torch.float16, rows=1, inputs=131, outputs=5)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("format", FORMATS)
def test_every_code_has_its_documented_value(device, format):
    codes = torch.arange(256).to(torch.uint8).view(1, 256)
    levels = LEVELS[format] - {"int4": 8, "int8": 128}.get(format, 0)
    expected = levels if len(levels) == 256 else torch.stack([levels.repeat(16), levels.repeat_interleave(16)], 1)
    scales = torch.full((1, 16), 126, dtype=torch.uint8) if format == "mxfp4" else torch.tensor([[0.5]]).half()
    weight = tile_ops.dequantize(codes.to(device), scales.to(device), None, format, -1, dtype=torch.float32)
    assert_close(weight.cpu(), expected.view(1, -1) / 2, rtol=0, atol=1e-7, equal_nan=True)


@pytest.mark.backends("cpu", "cuda")
def test_nf4_agrees_with_bitsandbytes(device):
    """`quantize_4bit` and `dequantize_4bit` of bitsandbytes 0.50.2, whose bytes have the high nibble first."""
    theirs = "0a2d4e71b2d5f81c3e6f91c4e70a2d4f81b3e5f91c3e60a2d4e71b2d5f91c3e6"
    weight = ((torch.arange(64) * 37 % 64 - 30) / 8).half().view(1, 64)
    codes, scales, zeros = tile_ops.quantize(weight.to(device), "nf4")
    assert "".join(f"{byte:02x}"[::-1] for byte in codes[0].tolist()) == theirs
    assert (scales.item(), zeros) == (4.125, None)
    values = tile_ops.dequantize(codes, scales, None, "nf4", dtype=torch.float32).half()[0, :6].tolist()
    assert values == [-4.125, 1.015625, -2.166015625, 2.3203125, -1.1728515625, 2.982421875]


@pytest.mark.backends("cpu", "cuda")
def test_mxfp4_agrees_with_torchao_on_every_tie(device):
    """`to_mx` of torchao 0.18.0."""
    half = torch.tensor([0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7.5, 0.26, 0.74, 1.3, 2.4, 2.6, 4.9, 5.1])
    codes, scales, _ = tile_ops.quantize((torch.cat([half, -half]) / 8).half().view(1, 32).to(device), "mxfp4")
    assert (bytes(codes[0].tolist()).hex(), scales.item()) == ("002244661731547688aaccee9fb9dcfe", 124)


@pytest.mark.backends("cpu", "cuda")
def test_eight_bit_formats_round_as_torch_does(device):
    weight = torch.randn(20, 128).half()
    for format, rounded in (("int8", lambda x: x.round() + 128), ("fp8", lambda x: x.to(torch.float8_e4m3fn))):
        codes, scales, _ = tile_ops.quantize(weight.to(device), format)
        expected = rounded(weight.float() / scales.cpu().float())
        assert torch.equal(codes.cpu(), expected.to(torch.uint8) if format == "int8" else expected.view(torch.uint8))


@pytest.mark.backends("cpu", "cuda")
def test_stand_alone_operators_match_the_layer(device):
    weight = torch.randn(131, 5).half().to(device).T
    layer, parts = QuantLinear.from_weight(weight), tile_ops.quantize(weight)
    assert_close(parts, tuple(layer.state_dict()[name] for name in ("codes", "scales", "zeros")), rtol=0, atol=0)
    assert torch.equal(tile_ops.dequantize(*parts, in_features=131), layer.dequantize())
    assert tile_ops.dequantize(*tile_ops.quantize(weight[:0, :128])).shape == (0, 128)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("format", FORMATS)
def test_the_greatest_and_least_weights_stay_finite_and_alive(device, format):
    weight = torch.zeros(3, 200, dtype=torch.float16)
    weight[0, :2], weight[1, :2], weight[2] = torch.tensor([65504, -65504]), torch.tensor([-65504, 12000]), 2**-22
    dense = QuantLinear.from_weight(weight.to(device), format=format).dequantize().cpu()
    assert_close(dense[:, 0], weight[:, 0], rtol=0.26, atol=0)
    assert dense.isfinite().all()


def test_accumulators_do_not_overflow_where_a_dense_layer_would_not(device):
    """Codes times inputs pass float16 before the scale, and partial sums pass it before they cancel."""
    weight = torch.ones(48, 256) * 15 / 1024
    weight[:, 128:] *= -1
    weight[:, 255] = 0
    codes, scales = (weight.abs().T * 1024).long(), torch.tensor([[1.0], [-1.0]]).expand(2, 48) / 1024
    qweight = (codes.view(32, 8, 48) << torch.arange(0, 32, 4)[:, None]).sum(1).int()
    tensors = {"qweight": qweight, "qzeros": torch.zeros(2, 6, dtype=torch.int32), "scales": scales.half()}
    layer = QuantLinear.from_gptq(**on(device, tensors), version=2)
    assert layer(torch.full((1, 256), 61440.0, dtype=torch.float16, device=device)).unique().tolist() == [900]


def test_weights_past_float16_serve_float16_inputs(device):
    tensors, weight = checkpoint(200, 48, unit=4096.0)
    layer, x = QuantLinear.from_gptq(**on(device, tensors)), (torch.randint(-2, 3, (3, 200)) / 1024).half()
    assert weight.abs().max() > 65504
    assert torch.equal(layer(x.to(device)).cpu(), (x.double() @ weight.double().T).half())


@pytest.mark.backends("cpu", "cuda")
def test_what_cannot_be_quantised_is_refused_by_name(device):
    def linear(*sizes, value=1.0, dtype=torch.float16):
        layer = nn.Linear(*sizes or (256, 8), dtype=dtype, device=device)
        layer.weight.data[-1:, -1:] = value
        return layer

    codes, scales, zeros = tile_ops.quantize(linear().weight.detach())
    for call, message in [
        (lambda: QuantLinear.from_linear(linear(), "int3"), "`format` is 'int3'"),
        (lambda: QuantLinear.from_linear(linear(), group_size=0), "`group_size` is 0"),
        (lambda: QuantLinear.from_linear(linear(), group_size=24), "`group_size` is 24"),
        (lambda: QuantLinear.from_linear(linear(dtype=torch.float64)), "`weight` is torch.float64"),
        (lambda: QuantLinear.from_linear(nn.ReLU()), "`linear` is a ReLU"),
        (lambda: QuantLinear.from_linear(tile_ops.nn.Linear(256, 8, activation="relu")), "`linear` applies 'relu'"),
        (lambda: QuantLinear.from_weight(torch.ones(8, 0, device=device).half()), "`in_features` is 0"),
        (lambda: QuantLinear(8, 0), "`out_features` is 0"),
        (lambda: tile_ops.quantize(scales[0]), "`weight` has shape"),
        (lambda: tile_ops.dequantize(codes, scales[:, :1], zeros), "`scales` has shape"),
        (lambda: tile_ops.dequantize(codes, scales, zeros, "nf4"), "`zeros` is given, but nf4 has none"),
        (lambda: tile_ops.dequantize(codes, scales, zeros, in_features=250), "`codes` has shape"),
        (lambda: tile_ops.dequantize(codes, scales, zeros, dtype=torch.int8), "`dtype` is torch.int8"),
        (lambda: tile_ops.dequantize(codes, scales.requires_grad_(), zeros).sum().backward(), "has no gradient"),
    ]:
        with pytest.raises(TileError, match=message):
            call()
    for format in FORMATS:
        for value in (torch.nan, -torch.inf):
            with pytest.raises(TileError, match="`weight` holds NaN or infinity"):
                QuantLinear.from_linear(linear(value=value), format)
