"""The shipped products as PyTorch operators: autograd, transforms, autocast, compilation, export and errors."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tile_dsl
import tile_ops
from tile_ops.ops import tiling

pytestmark = pytest.mark.backends("cpu", "cuda")


@pytest.fixture(autouse=True)
def one_tiling():
    with tiling.forced(tiling.Tiling(tile_m=64, tile_n=64, tile_k=32, stages=2, threads=128)):
        yield


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def ours(x, weight, bias):
    return tile_ops.linear(x, weight, bias, "silu")


def theirs(x, weight, bias):
    return F.silu(F.linear(x, weight, bias))


def gradients(function, *inputs):
    """Through a sum, whose gradient has stride 0."""
    return torch.autograd.grad(function(*inputs).sum(), [x for x in inputs if x.requires_grad])


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **(kwargs or {}))


def test_gradients_of_broadcast_vector_and_empty_operands(device):
    for shapes in [
        ((5, 8), (8, 4)),
        ((2, 5, 8), (8, 4)),
        ((2, 1, 5, 8), (3, 8, 4)),
        ((8,), (2, 8, 4)),
        ((8,), (8, 4)),
        ((2, 5, 8), (8,)),
        ((8,), (8,)),
        ((0, 8), (8, 4)),
        ((5, 0), (0, 4)),
    ]:
        inputs = leaves(device, *shapes)
        assert_close(gradients(tile_ops.matmul_relu, *inputs), gradients(lambda a, b: (a @ b).relu(), *inputs))
    for x in [(8,), (0, 8)]:
        inputs = leaves(device, x, (4, 8), (4,))
        assert_close(gradients(ours, *inputs), gradients(theirs, *inputs))


def test_training_runs_on_our_kernels_and_keeps_only_what_it_needs(device):
    x, weight, bias = leaves(device, (5, 8), (4, 8), (4,))
    with Recorder() as training:
        frozen = gradients(ours, x, weight.detach(), bias)
    with Recorder() as inference, torch.no_grad():
        ours(x, weight, bias)
    assert_close(frozen, gradients(theirs, x, weight.detach(), bias))
    assert [name for name in training.names if name.startswith("tile") or "mm" in name] == [
        "tile::_linear_with_preactivation",
        "tile::_activation_backward",
        "tile::matmul",
    ]
    assert inference.names == ["tile::linear"]


def test_transposed_and_sliced_operands_are_not_copied(device):
    a, b = torch.randn(3, 16, 8, device=device), torch.randn(16, 32, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        tile_ops.matmul(a.mT, b[:, 8:24])
        tile_ops.matmul(a, b[:, :8].T.expand(3, 8, 16))
    names = {event.name for event in profile.events()}
    assert "tile::matmul" in names and "aten::copy_" not in names


def test_a_result_may_be_changed_in_place(device):
    inputs = leaves(device, (2, 5, 8), (4, 8), (4,))
    assert_close(gradients(lambda *xs: ours(*xs).mul_(2), *inputs), gradients(lambda *xs: theirs(*xs) * 2, *inputs))


def test_checkpointing(device):
    inputs = leaves(device, (5, 8), (4, 8), (4,))
    assert_close(gradients(lambda *xs: checkpoint(ours, *xs, use_reentrant=False), *inputs), gradients(theirs, *inputs))


def test_autocast(device):
    inputs = leaves(device, (5, 8), (4, 8), (4,))
    with torch.autocast(device, dtype=torch.bfloat16):
        actual, expected = ours(*inputs), theirs(*inputs)
    assert_close(actual, expected, rtol=0.03, atol=0.03)
    pulled = [torch.autograd.grad(y.sum(), inputs) for y in (actual, expected)]
    assert_close(*pulled, rtol=0.03, atol=0.05)


@pytest.mark.parametrize("activation", ["relu", "gelu_tanh", "silu"])
def test_second_derivatives(device, activation):
    def penalty(function):
        first = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(part.square().mean() for part in first), inputs)

    inputs = leaves(device, (5, 8), (4, 8), (4,))
    activate = {"relu": F.relu, "silu": F.silu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}[activation]
    expected = penalty(lambda *xs: activate(F.linear(*xs)))
    assert_close(penalty(lambda *xs: tile_ops.linear(*xs, activation)), expected, rtol=1e-4, atol=1e-3)


def test_function_transforms_and_forward_mode(device):
    def dual(function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(x, forward_ad.make_dual(weight, weight + 1), bias)).tangent

    def many_gradients(function):
        leaf = weight.clone().requires_grad_()
        return torch.autograd.grad(
            function(x, leaf, bias), leaf, torch.stack([x[:, :4], x[:, 4:]]), is_grads_batched=True
        )

    x, weight, bias = (torch.randn(shape, device=device) for shape in [(5, 8), (4, 8), (4,)])
    func = torch.func
    for transform in [
        lambda f: func.vmap(f, (1, None, None))(x.T, weight, bias),
        lambda f: func.vmap(f, (None, 0, 0))(x, torch.stack([weight, -weight]), torch.stack([bias, bias * 2])),
        lambda f: func.vmap(func.grad(lambda w, row: f(row, w, bias).sum()), (None, 0))(weight, x),
        lambda f: func.jvp(f, (x, weight, bias), (x, weight + 1, bias)),
        lambda f: func.hessian(lambda row: f(row, weight, bias).sum())(x[0]),
        dual,
        many_gradients,
    ]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            result = transform(ours)
        assert_close(result, transform(theirs), rtol=1e-4, atol=1e-4)
        assert not {event.name for event in profile.events()} & {"aten::mm", "aten::bmm", "aten::mv", "aten::addmm"}


def test_opcheck(device):
    a, b, empty, row, batch, bias = leaves(device, (5, 8), (8, 4), (0, 8), (1, 8), (2, 5, 8), (4,))
    weight = b.detach().T.requires_grad_()
    ops = torch.ops.tile
    for op, arguments in [
        (ops.matmul, (row, b)),
        (ops.matmul_relu, (empty, b)),
        (ops.linear, (batch, weight, bias, "silu")),
        (ops._activation_backward, (a.detach().T, a.detach().T, "silu", True)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_one_node_and_one_graph_for_every_row_count(device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(
        lambda a, b: torch.ops.tile.matmul_relu(a, b), fullgraph=True, dynamic=True, backend=counter
    )
    for rows in (2, 17, 300):
        inputs = leaves(device, (rows, 8), (8, 4))
        gradient = torch.randn(rows, 4, device=device)
        actual, expected = compiled(*inputs), tile_ops.matmul_relu(*inputs)
        assert torch.equal(actual, expected)
        assert_close(*(torch.autograd.grad(y, inputs, gradient) for y in (actual, expected)), rtol=0, atol=0)
    (graph,) = counter.graphs
    assert [node.target for node in graph.graph.nodes if node.op == "call_function"] == [torch.ops.tile.matmul_relu]


def test_an_exported_program_runs_in_a_new_process(device, tmp_path):
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return ours(x, self.weight, self.bias)

    layer, x = Layer(8, 4, device=device), torch.randn(7, 8, device=device)
    exported = torch.export.export(layer, (x[:3],), dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.export.save(exported, tmp_path / "layer.pt2")
    torch.save((x, theirs(x, layer.weight, layer.bias)), tmp_path / "case.pt")
    script = """
import sys, torch, tile_ops
x, expected = torch.load(sys.argv[1] + "/case.pt")
torch.testing.assert_close(torch.export.load(sys.argv[1] + "/layer.pt2").module()(x), expected)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=100)


@pytest.mark.parametrize("where", ["real", "meta"])
def test_errors_name_the_argument(device, where):
    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device=device if where == "real" else "meta")

    x, weight = ones(5, 8), ones(4, 8)
    for op, arguments, message in [
        (tile_ops.matmul, (x, weight), r"tile.matmul: `a` has shape \(5, 8\) and `b` .* inner sizes, 8 and 4, differ"),
        (tile_ops.matmul, (ones(2, 5, 8), ones(3, 8, 4)), "batch dimensions do not broadcast"),
        (tile_ops.matmul, (ones(), x), "`a` has no dimensions"),
        (tile_ops.matmul_relu, (x.double(), x.double().T), "`a` is torch.float64"),
        (tile_ops.linear, (x, weight.half()), "`weight` is torch.float16, but `x` is torch.float32"),
        (tile_ops.linear, (x[:0], weight.half()), "`weight` is torch.float16"),
        (tile_ops.linear, (x, weight[0]), r"`weight` has shape \(8,\)"),
        (tile_ops.linear, (x, weight, ones(5), "silu"), r"`bias` has shape \(5,\), but `weight` has 4 rows"),
        (tile_ops.linear, (x, weight, ones(4, dtype=torch.half), "silu"), "`bias` is torch.float16"),
        (tile_ops.linear, (x, weight, None, "tanh"), "`activation` is 'tanh'"),
        (tile_ops.linear, (x.to("meta"), torch.ones(4, 8)), "`weight` is on cpu, but `x` is on meta"),
    ]:
        with pytest.raises(tile_dsl.TileError, match=message):
            op(*arguments)
