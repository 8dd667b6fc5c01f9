"""The layers' operators give torch's values and gradients on every back end."""

import pytest
import torch
import torch.nn.functional as F

import tile_ops
from tile_dsl import TileError
from tile_ops.kernels.gemm import accumulating_gemm
from tile_ops.kernels.tiles import Tile
from tile_ops.ops.layers import cross_entropy
from tile_ops.ops.layers.launch import add_matmul

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
TOLERANCES = {HALF: 3e-3, BRAIN: 2e-2, SINGLE: 2e-5}


def compare(ours, theirs, *inputs):
    """Results and gradients against float64, to a share of each one's largest value."""
    tolerance = TOLERANCES[inputs[0].dtype]
    found = []
    for function, convert in ((ours, torch.clone), (theirs, torch.Tensor.double)):
        leaves = [convert(tensor).requires_grad_() for tensor in inputs]
        results = function(*leaves)
        results = results if isinstance(results, tuple) else (results,)
        torch.manual_seed(1)
        weights = [torch.randn(result.shape).to(inputs[0].dtype).to(result) for result in results]
        found.append([*results, *torch.autograd.grad(results, leaves, weights)])
    for actual, expected in zip(*found, strict=True):
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


def random(device, dtype, *shapes):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


@pytest.mark.parametrize(("dtype", "shape"), [(BRAIN, (3, 7, 576)), (SINGLE, (5, 16411))])
def test_layer_norm_with_a_residual(device, dtype, shape):
    x, residual, weight, bias = random(device, dtype, shape, shape, shape[-1], shape[-1])
    compare(
        tile_ops.add_layer_norm,
        lambda x, residual, weight, bias: (F.layer_norm(x + residual, shape[-1:], weight, bias), x + residual),
        *(x + 2, residual, weight, bias),
    )


@pytest.mark.parametrize(("dtype", "width"), [(SINGLE, 768), (BRAIN, 576), (HALF, 576), (SINGLE, 16411)])
def test_layer_norm_of_rows_whose_mean_dwarfs_their_spread(device, dtype, width):
    x = torch.tensor([77.7, -1234.567, 0.1, 6e4, 3.3], device=device).to(dtype)[:, None].repeat(1, width)
    assert not tile_ops.layer_norm(x, eps=1e-12).any()
    assert not tile_ops.add_layer_norm(x, x.flip(0) / 16, eps=1e-12)[0].any()
    # Steps of the last digit: in no column, in the first, in another, and in all.
    steps = torch.zeros_like(x, dtype=torch.int32 if dtype == SINGLE else torch.int16)
    steps[1, 0], steps[2, 5], steps[3:] = 1, -1, torch.randint(-3, 4, (2, width))
    for row in (x.view(steps.dtype) + steps).view(dtype)[int(dtype == HALF) :]:  # float16 cannot hold a gradient of 1e6
        compare(
            lambda x, weight: tile_ops.layer_norm(x, weight, None, 1e-12),
            lambda x, weight: F.layer_norm(x - x[0].detach(), (width,), weight, None, 1e-12),
            *(row, torch.full_like(row, 2**-8)),
        )


def test_rms_norm_with_a_wider_weight_and_no_eps(device):
    x, weight = torch.randn(2, 37, 100, device=device).half(), torch.randn(100, device=device)
    compare(lambda x, w: tile_ops.rms_norm(x, w, 0.0), lambda x, w: F.rms_norm(x, (100,), w, 0.0), x, weight)


@pytest.mark.backends("cpu", "cuda")
def test_norm_gradients_sum_over_more_rows_than_there_are_blocks(device):
    x, weight = torch.randn(20000, 100, device=device).half(), torch.randn(100, device=device)
    compare(tile_ops.rms_norm, lambda x, w: F.rms_norm(x, (100,), w, 1e-6), x, weight)


@pytest.mark.parametrize(("dtype", "shape"), [(HALF, (2, 5, 200)), (SINGLE, (3, 33001))])
def test_softmax_with_large_and_masked_values(device, dtype, shape):
    x = (torch.randn(shape, device=device) * 3 - 300).to(dtype)
    x[0, ..., : shape[-1] // 2] = -torch.inf
    compare(tile_ops.softmax, lambda x: x.softmax(-1), x)
    x[1], x[0, ..., -1] = -torch.inf, torch.nan
    assert torch.equal(tile_ops.softmax(x).isnan(), x.softmax(-1).isnan())


@pytest.mark.parametrize("batch", [(), (1,), (2,)])
def test_rotary(device, batch):
    def rotated(x):
        return x * cos.unsqueeze(-2) + torch.cat((-x[..., 24:], x[..., :24]), -1) * sin.unsqueeze(-2)

    cos, sin = random(device, SINGLE, (*batch, 9, 48), (*batch, 9, 48))
    compare(lambda x: tile_ops.rotary(x, cos, sin), rotated, *random(device, BRAIN, (2, 9, 5, 48)))


def test_gated_linear(device):
    inputs = random(device, BRAIN, (2, 35, 72), (136, 72), (136, 72), 136, 136)
    compare(tile_ops.gated_linear, lambda x, g, u, a, b: F.silu(F.linear(x, g, a)) * F.linear(x, u, b), *inputs)


@pytest.mark.backends("emulator", "cuda")
def test_gated_linear_on_its_large_tile(device):
    x, gate, up = random(device, BRAIN, (130, 72), (4300, 72), (4300, 72))
    expected = F.gelu(x.float() @ gate.float().T) * (x.float() @ up.float().T)
    torch.testing.assert_close(
        tile_ops.gated_linear(x, gate, up, activation="gelu").float(), expected, rtol=1e-2, atol=1e-3
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_linear_cross_entropy_in_several_chunks(device, monkeypatch, reduction):
    monkeypatch.setattr(cross_entropy, "CHUNK_ROWS", 8 if reduction == "sum" else 16)
    target = torch.randint(-1, 197, (2, 20), device=device)
    target[0, :3] = -1
    x, weight = random(device, BRAIN, (2, 20, 32), (197, 32))
    compare(
        lambda x, weight: tile_ops.linear_cross_entropy(x, weight, target, -1, reduction),
        lambda x, weight: F.cross_entropy((x @ weight.T).mT, target, ignore_index=-1, reduction=reduction),
        *(x, weight / 4),
    )


@pytest.mark.backends("cpu", "cuda")
def test_loss_scaling_keeps_float16_gradients_of_a_large_vocabulary(device):
    x, weight = random(device, HALF, (300, 16), (20000, 16))
    target = torch.randint(20000, (300,), device=device)
    gradients = []
    for function, leaf in ((tile_ops.linear_cross_entropy, weight / 8), (None, weight.double() / 8)):
        leaf.requires_grad_()
        loss = function(x, leaf, target) if function else F.cross_entropy(x.double() @ leaf.T, target)
        (loss * 4096).backward()
        gradients.append(leaf.grad.double())
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-2)
    unseen = torch.ones(20000, dtype=torch.bool, device=device).index_fill(0, target, False)
    assert (gradients[0] - gradients[1])[unseen].norm() < 0.01 * gradients[1][unseen].norm()


@pytest.mark.backends("cpu", "emulator")
def test_a_target_outside_the_classes_is_refused(device):
    x, weight = random(device, BRAIN, (2, 32), (200, 32))
    with pytest.raises(TileError, match="neither a class nor `ignore_index`"):
        tile_ops.linear_cross_entropy(x.requires_grad_(), weight, torch.tensor([3, 200]))


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize(("dtype", "transpose_a"), [(BRAIN, False), (SINGLE, True)])
def test_a_matmul_is_added_in_place_up_to_ragged_edges(device, dtype, transpose_a):
    a, b = (torch.randint(-1, 2, shape, device=device).to(BRAIN) for shape in ((200, 72), (72, 136)))
    total = torch.randint(-9, 9, (201, 136), device=device).to(dtype)
    expected = total + F.pad(a.float() @ b.float(), (0, 0, 0, 1)).to(dtype)
    add_matmul(total[:200], a.T.contiguous() if transpose_a else a, b, transpose_a)
    assert torch.equal(total, expected)


def test_sixteen_bit_matmuls_are_added_by_tma_on_hopper(monkeypatch):
    monkeypatch.setenv("TILE_TARGET", "cuda:sm_90a")
    matrices = [torch.empty(1, 1, dtype=BRAIN, device="meta")] * 3
    assembly = accumulating_gemm.compile(*matrices, 1, Tile(64, 64, 64, 4, 128), False).get_assembly()
    assert "cp.reduce.async.bulk.tensor" in assembly and "atom." not in assembly
