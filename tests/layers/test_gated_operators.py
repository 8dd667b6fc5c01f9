"""The gated operators with merged weights, adapters and quantised weights, against torch."""

import pytest
import torch
import torch.nn.functional as F

import tile_ops
from tile_dsl import TileError
from tile_ops.nn import QuantLinear
from tile_ops.ops.quant import tiling

ops = torch.ops.tile


def random(device, *shapes):
    """Only a CPU multiplies quantised weights by float32."""
    dtype = torch.float32 if device is None else torch.float16
    return [(torch.randn(shape) / 3).to(device, dtype).requires_grad_() for shape in shapes]


def swiglu(merged, lora_x, lora_b):
    up, gate = (merged + lora_x @ lora_b.T).chunk(2, -1)
    return F.silu(gate) * up


def assert_agree(function, reference, inputs):
    results = []
    for run, given in ((function, inputs), (reference, [each.double() for each in inputs])):
        y = run(*given)
        results.append([y.double(), *torch.autograd.grad(y.double().sin().sum(), inputs)])
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("rows", [35, 0])
def test_a_merged_weight_with_an_adapter(rows, device):
    assert_agree(
        lambda x, weight, bias, *adapter: ops.merged_gated_linear(x, weight, bias, "silu", False, *adapter),
        lambda x, weight, bias, *adapter: swiglu(F.linear(x, weight, bias), *adapter),
        random(device, (2, rows, 40), (144, 40), (144,), (2, rows, 24), (144, 24)),
    )


@pytest.mark.backends("emulator", "cuda")
def test_the_gate_alone_with_an_adapter(device):
    inputs = random(device, (70, 144), (70, 24), (144, 24))
    assert_agree(lambda both, *adapter: ops.apply_gate(both, None, "silu", False, *adapter), swiglu, inputs)


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("splits", [1, 2])
def test_two_quantised_weights_in_one_kernel(splits, device):
    x, *parameters = (each.detach() for each in random(device, (3, 300), (72, 300), (72,), (72, 300), (72,)))
    gate, up = QuantLinear.from_weight(*parameters[:2]), QuantLinear.from_weight(*parameters[2:])
    with tiling.forced(tiling.Tiling(16, 64, 128, 2, 128, splits)):
        found = ops.dequant_gated_linear(x, "silu", True, False, *gate._operands(), *up._operands())
    gate, up = (F.linear(x.float(), layer.dequantize(torch.float32), layer.bias.float()) for layer in (gate, up))
    torch.testing.assert_close(found.float(), F.silu(gate) * up, rtol=1e-2, atol=1e-2)


def quantized(outputs, seed=None):
    """With a seed, its columns are in an order of their own."""
    if seed is None:
        return QuantLinear.from_weight(torch.randn(outputs, 64) / 3, None, "int4", 32)
    words = (torch.randint(-(2**31), 2**31, shape).int() for shape in [(8, outputs), (2, outputs // 8)])
    groups = torch.randperm(64, generator=torch.Generator().manual_seed(seed)).int() // 32
    return QuantLinear.from_gptq(*words, torch.rand(2, outputs) / 8, groups, version=2)


@pytest.mark.parametrize("layers", [[(80,)], [(64, 0)], [(32, 0), (32, 1)]], ids=["ragged", "ordered", "two orders"])
def test_quantised_weights_whose_tiles_do_not_line_up(layers):
    layers, x = [quantized(*each) for each in layers], torch.randn(12, 64)
    gate, up = torch.cat([layer(x) for layer in layers], -1).chunk(2, -1)
    found = ops.dequant_gated_linear(x, "silu", True, False, *(each for layer in layers for each in layer._operands()))
    torch.testing.assert_close(found, F.silu(gate) * up, rtol=1e-4, atol=1e-4)


def test_opcheck():
    x, weight, both, lora_x, lora_b = random(None, (12, 64), (192, 64), (12, 192), (12, 8), (192, 8))
    torch.library.opcheck(ops.merged_gated_linear.default, (x, weight, None, "silu", False, lora_x, lora_b))
    torch.library.opcheck(ops.apply_gate.default, (both, None, "silu", False, lora_x, lora_b))
    torch.library.opcheck(ops.dequant_gated_linear.default, (x, "silu", True, False, *quantized(192)._operands()))


X, W = torch.ones(2, 64), torch.ones(4, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.merged_gated_linear(X, W[:3]), "`weight` has 3 outputs"),
        (lambda: ops.merged_gated_linear(X, W, lora_x=X), "only one of `lora_x` and `lora_b`"),
        (lambda: tile_ops.gated_linear(X, W, W, up_lora_x=X, up_lora_b=X), "`up_lora_b` has shape"),
        (lambda: ops.apply_gate(X, up_lora_x=X[:, :4], up_lora_b=W.T), "`up_lora_x` is given without `up`"),
        (
            lambda: ops.dequant_gated_linear(
                X, "silu", True, False, *quantized(8)._operands(), *quantized(4)._operands()
            ),
            "`up_layout` 4",
        ),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(TileError, match=message):
        call()
