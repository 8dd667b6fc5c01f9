"""The shipped products against torch, on every back end. Small integers make the comparisons exact."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import tile_ops
from tile_ops.ops import tiling
from tile_ops.ops.gemm import candidates

# One tiling that every back end can run keeps the number of compiles down where tile choice is not the subject.
SMALL = tiling.Tiling(tile_m=64, tile_n=64, tile_k=32, stages=2, threads=128)
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def integers(*shape, device, dtype=torch.float16):
    return torch.randint(-2, 3, shape, device=device).to(dtype)


def assert_matmul(a, b):
    actual, expected = tile_ops.matmul(a, b), (a.cpu().double() @ b.cpu().double()).to(a.dtype)
    assert actual.is_contiguous() and actual.dtype == a.dtype
    assert torch.equal(actual.cpu(), expected), (a.shape, a.stride(), b.shape, b.stride())


@pytest.fixture
def small_tiles():
    with tiling.forced(SMALL):
        yield


def test_odd_sizes_never_read_their_neighbours(device, small_tiles):
    def amid_nan(rows, columns):
        inside = torch.full((rows + 2, 144), torch.nan, device=device, dtype=torch.float16)[1:-1, 8 : 8 + columns]
        return inside.copy_(integers(rows, columns, device=device))

    for m, n, k in itertools.product((1, 17, 129), repeat=3):
        assert_matmul(amid_nan(m, k), amid_nan(k, n))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_each_dtype_with_the_tiles_that_the_model_picks(device, dtype):
    a, b = integers(200, 136, device=device, dtype=dtype), integers(136, 264, device=device, dtype=dtype)
    assert torch.equal(tile_ops.matmul_relu(a, b), (a.double() @ b.double()).relu().to(dtype))


def test_transposed_misaligned_and_expanded_operands(device, small_tiles):
    a, b = integers(72, 72, device=device), integers(72, 72, device=device)
    for left, right in itertools.product((a, a.T), (b, b.T)):
        assert_matmul(left, right)
    assert_matmul(a.flatten()[1:-71].view(71, 72), b)
    assert_matmul(a[::2], b[:, ::3])
    assert_matmul(a[:1].expand(5, 72), b[:, :1].expand(72, 9))
    assert_matmul(a.as_strided((1, 72), (7, 1)), b)
    assert_matmul(torch._neg_view(a), b)


def test_batches_broadcast_as_in_torch(device, small_tiles):
    for a, b in [
        ((3, 2, 5, 8), (8, 16)),
        ((5, 8), (3, 8, 16)),
        ((2, 3, 5, 8), (2, 3, 8, 16)),
        ((2, 1, 5, 8), (3, 8, 16)),
        ((1, 1, 5, 8), (1, 8, 16)),
        ((8,), (2, 8, 16)),
        ((2, 5, 8), (8,)),
        ((8,), (8,)),
    ]:
        assert_matmul(integers(*a, device=device), integers(*b, device=device))
    a, b = integers(4, 6, 8, device=device), integers(8, 16, device=device)
    assert_matmul(a[:, :5], b)
    assert_matmul(a[0], b.expand(3, 8, 16))
    assert_matmul(a[0].expand(3, 6, 8), b.expand(3, 8, 16))
    assert_matmul(a.view(2, 2, 6, 8).transpose(0, 1), b)


def test_empty_sizes(device, small_tiles):
    for a, b in [((0, 8), (8, 16)), ((5, 8), (8, 0)), ((5, 0), (0, 16)), ((0, 5, 8), (8, 16)), ((2, 5, 0), (0, 16))]:
        assert_matmul(integers(*a, device=device), integers(*b, device=device))
    x, weight, bias = (integers(*shape, device=device) for shape in [(3, 0), (8, 0), (8,)])
    assert torch.equal(tile_ops.linear(x, weight, bias, "relu"), bias.relu().expand(3, 8))


@pytest.mark.backends("cpu", "cuda")
def test_more_matrices_than_a_grid_axis_holds(device):
    assert_matmul(integers(65538, 2, 8, device=device), integers(65538, 8, 8, device=device))


def test_relu_lets_nan_and_infinity_through(device):
    a, b = (torch.ones(8, 8, device=device, dtype=torch.bfloat16) for _ in range(2))
    a[0, 0], a[1, 0], a[2, 0] = torch.nan, torch.inf, -torch.inf
    torch.testing.assert_close(tile_ops.matmul_relu(a, b), (a.float() @ b.float()).relu().bfloat16(), equal_nan=True)


def test_few_workers_visit_every_tile_once(device):
    with tiling.forced(tiling.Tiling(64, 64, 32, stages=2, threads=128, workers=4)):
        assert_matmul(integers(11 * 64 - 5, 72, device=device), integers(72, 3 * 64, device=device))


def test_a_thin_tile_is_multiplied_as_its_transpose(device):
    with tiling.forced(tiling.Tiling(16, 64, 32, stages=2, threads=128, swap=True)):
        x, weight, bias = (integers(*shape, device=device) for shape in [(19, 72), (136, 72), (136,)])
        expected = F.relu(F.linear(x.float(), weight.float(), bias.float()))
        assert torch.equal(tile_ops.linear(x, weight, bias, "relu").float(), expected)
        assert_matmul(x, weight.T.contiguous())


def test_split_k_is_exact_and_repeats_bit_for_bit(device):
    with tiling.forced(tiling.Tiling(64, 64, 32, stages=2, threads=128, splits=3, workers=5)):
        assert_matmul(integers(2, 70, 200, device=device), integers(2, 200, 136, device=device))
        x, weight, bias = (torch.randn(shape, device=device).half() for shape in [(5, 200), (136, 200), (136,)])
        first = tile_ops.linear(x, weight, bias, "silu")
        assert all(torch.equal(tile_ops.linear(x, weight, bias, "silu"), first) for _ in range(5))
    torch.testing.assert_close(first, F.silu(F.linear(x.float(), weight.float(), bias.float())).half())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear_and_its_gradients(device, activation, small_tiles):
    dtype = torch.float16 if activation == "gelu" else torch.float32
    inputs = [(torch.randn(shape, device=device) / 2).to(dtype) for shape in [(2, 35, 24), (136, 24), (136,)]]
    ours, exact = ([x.to(kind, copy=True).requires_grad_() for x in inputs] for kind in (dtype, torch.float64))
    actual, expected = tile_ops.linear(*ours, activation), ACTIVATIONS[activation](F.linear(*exact))
    gradient = torch.randn_like(actual)
    actual.backward(gradient)
    expected.backward(gradient.double())
    tolerance = 1e-2 if dtype == torch.float16 else 2e-5
    for got, wanted in zip((actual, *(x.grad for x in ours)), (expected, *(x.grad for x in exact)), strict=True):
        torch.testing.assert_close(got, wanted.to(dtype), rtol=tolerance, atol=tolerance)


@pytest.mark.backends("cuda")
def test_split_k_replays_in_a_graph_and_sees_new_data(device):
    x, weight = integers(1, 4096, device=device), integers(64, 4096, device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tile_ops.linear(x, weight)
    for _ in range(100):
        x.copy_(integers(1, 4096, device=device))
        graph.replay()
        assert torch.equal(y, (x.double() @ weight.double().T).half())


@pytest.mark.parametrize(("splits", "workers"), [(2, 4), (5, 4), (3, 7), (4, 3)])
def test_blocks_share_the_last_wave_in_any_proportion(device, splits, workers):
    with tiling.forced(tiling.Tiling(64, 64, 32, stages=2, threads=128, splits=splits, workers=workers)):
        assert_matmul(integers(130, 232, device=device), integers(232, 136, device=device))


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize(
    ("m", "n", "k", "layout"),
    [(1, 77, 301, "NT"), (3, 45, 701, "NN"), (11, 77, 301, "NT"), (37, 131, 301, "TN"), (70, 333, 300, "NN")],
)
def test_unaligned_operands_are_streamed_or_repacked(device, m, n, k, layout):
    a, b = integers(m, k, device=device), integers(k, n, device=device)
    assert_matmul(*(x.T.contiguous().T if letter == "T" else x for x, letter in zip((a, b), layout, strict=True)))


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize(("m", "n", "k", "layout"), [(21, 77, 1301, "NT"), (40, 131, 701, "TN"), (93, 71, 301, "NN")])
def test_dozens_of_rows_stream_a_large_unaligned_weight(device, monkeypatch, m, n, k, layout):
    monkeypatch.setattr(candidates, "_REPACKED_IN_CACHE_BYTES", 0)
    a, b = integers(m, k, device=device), integers(k, n, device=device)
    with mock.patch.object(candidates, "_spread", wraps=candidates._spread) as streamed:
        assert_matmul(*(x.T.contiguous().T if to == "T" else x for x, to in zip((a, b), layout, strict=True)))
    assert streamed.called


@pytest.mark.backends("cuda")
def test_both_gradients_of_an_unaligned_layer_compile_and_differentiate_again(device):
    x, weight = (integers(*shape, device=device).requires_grad_() for shape in [(2, 20, 16), (301, 16)])
    gradient = integers(2, 20, 301, device=device)
    expected = torch.autograd.grad(F.linear(x, weight), (x, weight), gradient)
    for linear in (tile_ops.linear, torch.compile(tile_ops.linear, fullgraph=True)):
        assert all(map(torch.equal, torch.autograd.grad(linear(x, weight), (x, weight), gradient), expected))
    (first,) = torch.autograd.grad(tile_ops.linear(x, weight), x, gradient.requires_grad_(), create_graph=True)
    assert torch.equal(torch.autograd.grad(first.sum(), gradient)[0], weight.sum(1).expand_as(gradient))
