"""Each shipped op with another GPU's source and tiles: AMD's interpreted, and older NVIDIA ones on a newer GPU."""

import pytest
import torch
import torch.nn.functional as F

import tile_ops
from tests.attention.attention_reference import assert_accurate, length_first, operands, reference
from tests.faults.tensors import integers, matmul
from tile_ops.nn import QuantLinear

AMD = "triton:gfx90a", "triton:gfx942", "triton:gfx950", "triton:gfx1100"
pytestmark = pytest.mark.backends(*AMD, "cuda:sm_80", "cuda:sm_86", "cuda:sm_89")


def with_gradients(function, dtype, tensors, pull):
    leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors]
    result = function(*leaves)
    return [each.to(tensors[0].dtype) for each in (result, *torch.autograd.grad(result, leaves, pull.to(result)))]


def test_linear_and_its_gradients_are_exact_on_ragged_tiles(device):
    *tensors, pull = (integers(*shape, device=device) for shape in [(140, 72), (200, 72), (200,), (140, 200)])
    ours = with_gradients(lambda *given: tile_ops.linear(*given, activation="relu"), torch.float16, tensors, pull)
    exact = with_gradients(lambda *given: F.linear(*given).relu(), torch.float64, tensors, pull)
    torch.testing.assert_close(ours, exact, rtol=0, atol=0)


def test_causal_attention_and_its_gradients(device):
    ours = length_first(tile_ops.flash_attn_func, causal=True, return_attn_probs=True)
    tensors = operands(device, torch.bfloat16, 1, 2, 1, 70, 100, 104)
    assert_accurate(ours, lambda *qkv: reference(*qkv, window=(-1, 0)), tensors)


@pytest.mark.backends("emulator:sm_80", "cuda:sm_80")
@pytest.mark.parametrize("window", [(-1, -1), (70, 20)])
def test_attention_in_tiles_whose_keys_are_no_power_of_two(device, window):
    ours = length_first(tile_ops.flash_attn_func, window_size=window, return_attn_probs=True)
    tensors = operands(device, torch.float16, 1, 2, 1, 150, 250, 128)
    assert_accurate(ours, lambda *qkv: reference(*qkv, window=window), tensors, gradients=False)


def test_decoding_from_pages_in_several_splits(device):
    q, k, v = operands(device, torch.float16, 1, 4, 2, 1, 128, 32)
    table = torch.tensor([[2, 0, 3, 1]], dtype=torch.int32, device=device)
    pages = [tensor[0].transpose(0, 1).reshape(4, 32, 2, 32)[table[0].argsort()] for tensor in (k, v)]
    out = tile_ops.flash_attn_with_kvcache(
        q.transpose(1, 2), *pages, cache_seqlens=100, block_table=table, num_splits=2
    )
    expected, _ = reference(q.float(), k[:, :, :100].float(), v[:, :, :100].float())
    torch.testing.assert_close(out.transpose(1, 2).float(), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("format", ["int4", "nf4", "fp8"])
def test_a_quantised_layer_multiplies_by_its_dense_weight(device, format):
    weight, x = (torch.randn(rows, 256, device=device).bfloat16() for rows in (70, 40))
    layer = QuantLinear.from_weight(weight, None, format, 128)
    dense = layer.dequantize().float()
    torch.testing.assert_close(layer(x).float(), x.float() @ dense.T, rtol=1e-2, atol=0.2)  # sums are about 16
    assert (dense - weight).norm() < 0.13 * weight.float().norm()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8])
def test_a_scaled_matmul_takes_every_byte(device, dtype):
    """gfx942 multiplies in a flavour of FP8 in which the same byte means half, and negative zero's byte means NaN."""
    column = torch.arange(256, device=device).to(torch.uint8).view(dtype)[:, None]
    b, one = torch.tensor([[1, -2, 0]], device=device).to(dtype), torch.ones(1, device=device)
    result = tile_ops.scaled_mm(column, b, one, one, out_dtype=torch.float32)
    torch.testing.assert_close(result.cpu().double(), matmul(column, b), rtol=0, atol=0, equal_nan=True)


def test_layers_and_their_gradients(device):
    def ours(x, weight, gate, up, head):
        x = tile_ops.gated_linear(tile_ops.layer_norm(x, weight), gate, up)
        x = tile_ops.softmax(tile_ops.rotary(x.view(1, 9, 1, 24), cos, sin).view(9, 24))
        return tile_ops.linear_cross_entropy(x, head, target, reduction="none")

    def plain(x, weight, gate, up, head):
        x = F.layer_norm(x, weight.shape, weight)
        x = F.silu(x @ gate.T) * (x @ up.T)
        x = (x * cos + torch.cat((-x[:, 12:], x[:, :12]), 1) * sin).softmax(-1)
        return F.cross_entropy(x @ head.T, target, reduction="none")

    shapes = (9, 24), (9, 24), (9,), (9, 40), (40,), (24, 40), (24, 40), (30, 24)
    cos, sin, pull, *tensors = (torch.randn(shape, device=device) / 2 for shape in shapes)
    target = torch.randint(30, (9,), device=device)
    found = with_gradients(ours, torch.float32, tensors, pull), with_gradients(plain, torch.float64, tensors, pull)
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
