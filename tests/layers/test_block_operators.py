"""The GEMMs with a block's other work in their epilogues. Small integers make every sum exact."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tile_ops
from tile_dsl import TileError
from tile_ops.nn import QuantLinear
from tile_ops.ops import tiling
from tile_ops.ops.layers import blocks_quantized, gated_mlp, launch, projections, residual_norm
from tile_ops.ops.machine import machine_of
from tile_ops.ops.quant import tiling as quant_tiling


def integers(*shape, device="cpu", dtype=torch.float16):
    return torch.randint(-2, 3, shape).to(device, dtype)


def projected(x, *given):
    results = [F.linear(x, *pair) for pair in zip(given[:3], given[3:6], strict=True)]
    if given[6] is not None:
        cos, sin = (table.unsqueeze(-2) for table in given[6:])
        for index, heads in enumerate(each.unflatten(-1, (-1, cos.shape[-1])) for each in results[:2]):
            low, high = heads.chunk(2, -1)
            results[index] = (heads * cos + torch.cat((-high, low), -1) * sin).flatten(-2)
    return results


def projection_arguments(device, length, widths, head, tables=(1,), depth=136, dtype=torch.float16):
    shapes = [(2, length, depth), *((width, depth) for width in widths), widths[:1], None, widths[2:]]
    shapes += [(*tables, length, head) if head else None] * 2
    return [shape and integers(*shape, device=device, dtype=dtype) for shape in shapes]


def assert_exact(ours, plain, given, trained):
    def run(function, convert):
        tensors = [each if each is None else convert(each.clone()) for each in given]
        leaves = [each.requires_grad_() for each in tensors[:trained] if each is not None]
        results = function(*tensors)
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        pulls = [(torch.arange(each.numel()) % 3 - 1).view(each.shape).to(each) for each in results]
        return [
            each.double().cpu() for each in (*results, *(torch.autograd.grad(results, leaves, pulls) if leaves else ()))
        ]

    assert_close(run(ours, lambda each: each), run(plain, torch.Tensor.double), rtol=0, atol=0)


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float16), (70, torch.float32), (0, torch.float16)])
def test_a_residual_is_added_in_its_own_dtype(device, rows, dtype):
    given = [integers(*shape, device=device) for shape in ((2, rows, 136), (72, 136), (72,))]
    given.append(integers(2, rows, 72, device=device, dtype=dtype) + (dtype == torch.float32) * 2**-12)
    assert_exact(tile_ops.linear_add, lambda *given: F.linear(*given[:3]) + given[3], given, 4 * (rows > 1))


def test_projections_and_their_gradients(device):
    assert_exact(tile_ops.qkv_linear, projected, projection_arguments(device, 35, (128, 64, 72), 32), 7)


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize(
    ("chosen", "length", "head", "tables"),
    [
        (tiling.Tiling(128, 128, 64, 4, 256), 75, 64, (2,)),
        (tiling.Tiling(8, 128, 64, 5, 128, splits=2, swap=True), 3, 128, ()),
        (tiling.Tiling(16, 64, 128, 4, 128, swap=True), 1, 32, (1,)),
        (tiling.Tiling(64, 64, 64, 4, 128), 20, 0, ()),
    ],
)
def test_one_launch_projects_and_rotates(device, monkeypatch, chosen, length, head, tables):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper joins the projections")
    monkeypatch.setattr(projections, "_apart", None)
    with tiling.forced(chosen):
        assert_exact(
            tile_ops.qkv_linear, projected, projection_arguments(device, length, (256, 128, 136), head, tables), 0
        )


def quantised(inputs, outputs, device, format="int4"):
    weight, bias = torch.randn(outputs, inputs).half().to(device), torch.randn(outputs).half().to(device)
    return QuantLinear.from_weight(weight, bias, format).requires_grad_(False)


@pytest.mark.parametrize("splits", [1, 2])
def test_a_quantised_layer_adds_a_residual(device, splits):
    layer, x, residual = (
        quantised(520, 72, device),
        integers(2, 3, 520, device=device),
        integers(2, 3, 72, device=device),
    )
    with quant_tiling.forced(quant_tiling.Tiling(16, 64, 128, 2, 128, splits)):
        found = blocks_quantized.dequant_linear_add(x, residual, *layer._operands())
    assert_close(found, residual + F.linear(x, layer.dequantize(), layer.bias), rtol=2e-3, atol=0.06)


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize(("format", "depth", "head"), [("int4", 1032, 128), ("nf4", 256, 32)])
def test_one_launch_projects_and_rotates_quantised_weights(device, monkeypatch, format, depth, head):
    """The deeper one is split."""
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper joins the projections")
    layers = [quantised(depth, width, device, format) for width in (256, 128, 136)]
    x, tables = integers(2, 3, depth, device=device), [integers(2, 3, head, device=device) / 2 for _ in range(2)]
    monkeypatch.setattr(blocks_quantized, "_apart", None)
    found = blocks_quantized.dequant_qkv_linear(x, *tables, *(part for layer in layers for part in layer._operands()))
    dense = x, *(layer.dequantize() for layer in layers), *(layer.bias for layer in layers), *tables
    assert_close([each.float() for each in found], projected(*(each.float() for each in dense)), rtol=2e-3, atol=0.1)


@pytest.mark.backends("cpu", "cuda")
def test_they_are_operators(device):
    given = projection_arguments(device, 3, (32, 16, 24), 16, depth=8, dtype=torch.float32)
    for each in filter(torch.is_tensor, given[:7]):
        each.requires_grad_()
    torch.library.opcheck(tile_ops.qkv_linear.default, given)
    residual = integers(2, 3, 32, device=device, dtype=torch.float32).requires_grad_()
    torch.library.opcheck(tile_ops.linear_add.default, (*given[:2], given[4], residual))
    with torch.autocast(device, torch.bfloat16):
        assert tile_ops.linear_add(*given[:2], None, residual).dtype == torch.float32
        assert tile_ops.qkv_linear(*given)[0].dtype == torch.bfloat16

    def second_derivative(function):
        (first,) = torch.autograd.grad(sum(y.square().sum() for y in function(*given)), given[0], create_graph=True)
        return torch.autograd.grad(first.square().sum(), given[2])

    assert_close(second_derivative(tile_ops.qkv_linear), second_derivative(projected))


def test_errors_name_the_argument():
    x, weight, table = torch.ones(2, 3, 8), torch.ones(16, 8), torch.ones(3, 8)
    for message, call in {
        "`residual` has shape": lambda: tile_ops.linear_add(x, weight, None, x),
        "`residual` is torch.float16": lambda: tile_ops.linear_add(x, weight[:8], None, x.half()),
        "`k_weight` has shape": lambda: tile_ops.qkv_linear(x, weight, weight.T, weight),
        "are 16 and 12 wide": lambda: tile_ops.qkv_linear(x, weight, weight[:12], weight, cos=table, sin=table),
        "`sin` has shape": lambda: tile_ops.qkv_linear(x, *[weight] * 3, cos=table, sin=table[:2]),
        "requires a gradient": lambda: tile_ops.qkv_linear(x, *[weight] * 3, cos=table, sin=table.requires_grad_()),
    }.items():
        with pytest.raises(TileError, match=message):
            call()


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize(
    ("format", "rows", "width", "centre"), [(None, 1, 1096, False), (None, 5, 72, True), ("int4", 3, 200, False)]
)
def test_the_end_of_a_split_sum_applies_the_next_norm(device, monkeypatch, format, rows, width, centre):
    x, residual = integers(1, rows, 1032, device=device), integers(1, rows, width, device=device)
    norm = torch.randn(width, device=device), torch.randn(width, device=device).half() if centre else None
    for name in ("_dense_apart", "_quantized_apart"):
        monkeypatch.delattr(residual_norm, name)
    if format:
        layer = quantised(1032, width, device, format)
        weight, bias = layer.dequantize(), layer.bias
        with quant_tiling.forced(quant_tiling.Tiling(16, 64, 128, 2, 128, 2)):
            total, normed = residual_norm.dequant_linear_add_norm(x, residual, *norm, 1e-3, centre, *layer._operands())
    else:
        weight, bias = integers(width, 1032, device=device), integers(width, device=device)
        with tiling.forced(tiling.Tiling(16, 64, 64, 2, 128, splits=3)):
            total, normed = residual_norm.linear_add_norm(x, residual, *norm, 1e-3, centre, weight, bias)
    wanted = residual + F.linear(x.double(), weight.double(), bias.double())
    assert_close(total.double(), wanted, rtol=2e-3 * bool(format), atol=0.06 * bool(format))
    exact, scale = total.double(), norm[0].double()
    wanted = (
        F.layer_norm(exact, [width], scale, norm[1].double(), 1e-3)
        if centre
        else F.rms_norm(exact, [width], scale, 1e-3)
    )
    assert_close(normed, wanted.half())


@pytest.mark.parametrize("adds", [False, True])
def test_a_whole_gated_mlp_and_its_gradients(device, adds, monkeypatch):
    shapes = [(2, 35, 40), (136, 40), (136, 40), (136,), None, (24, 136), (24,), (2, 35, 24) if adds else None]
    given = [shape and integers(*shape, device=device) * (torch.rand(shape, device=device) < 0.3) for shape in shapes]

    def plain(x, gate, up, gate_bias, _, down, down_bias, residual):
        result = F.linear(F.linear(x, gate, gate_bias).relu() * F.linear(x, up), down, down_bias)
        return result + residual if adds else result

    if machine_of(given[0]).has_producer:
        monkeypatch.delattr(gated_mlp, "gated_gradient")
        monkeypatch.setattr(launch, "_gate_gradient_tiling", lambda *_: tiling.Tiling(128, 128, 64, 2, 256, workers=1))
    assert_exact(lambda *each: gated_mlp.gated_mlp_op(*each[:5], "relu", *each[5:]), plain, given, len(given))
