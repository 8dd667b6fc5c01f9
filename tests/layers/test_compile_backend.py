"""`torch.compile(backend="tile")` puts our operators where they mean the same, and nowhere else."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tile_ops.compiler import rewrite


class TileCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "tile":
            activation = [item for item in arguments if isinstance(item, str)]
            self.names[" ".join([op._opname, *activation])] += 1
        return op(*arguments, **options or {})


def rewritten_calls(function, *inputs, **options):
    """Checks the rewritten graph's results, and counts its calls. Inductor is left out, for speed."""
    calls = TileCalls()

    def backend(graph, _):
        rewrite(graph)
        return lambda *given: run(graph, given)

    def run(graph, given):
        with calls:
            return graph(*given)

    torch.compiler.reset()
    with torch.no_grad():
        actual = torch.compile(function, backend=backend, fullgraph=True, **options)(*map(torch.clone, inputs))
        torch.testing.assert_close(actual, function(*map(torch.clone, inputs)), rtol=1e-4, atol=1e-4)
    return calls.names


def written_norm(x, weight, eps=1e-6, axis=-1):
    wide = x.to(torch.float32)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(axis, keepdim=True) + eps)).to(x.dtype)


def matmul_used_twice(x, w, b):
    y = F.linear(x, w)
    return F.relu(y), y


def input_written_before_the_activation(x, w, b):
    y = F.linear(x, w)
    x.zero_()
    return F.relu(y)


def attention_then_view(x, w, b):
    heads = x.view(1, 4, 2, 32).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).view(4, 64)


CASES = {
    "relu in place": (lambda x, w, b: F.relu(F.linear(x, w, bias=b), inplace=True), {"linear relu": 1}),
    "tanh gelu": (lambda x, w, b: F.gelu(F.linear(x, w, b), approximate="tanh"), {"linear gelu_tanh": 1}),
    "gated": (lambda x, w, b: F.linear(x, w) * F.silu(F.linear(x, w)), {"gated_linear": 1}),
    "gated on two inputs": (lambda x, w, b: F.linear(w, w) * F.linear(w, w.abs()), {"linear": 2}),
    "used twice": (matmul_used_twice, {"linear": 1}),
    "input written": (input_written_before_the_activation, {"linear": 1}),
    "Conv1D": (lambda x, w, b: torch.addmm(b, x, w.T), {"linear": 1}),
    "scaled addmm": (lambda x, w, b: torch.addmm(b, x, w.T, alpha=2), {}),
    "broadcast bias": (lambda x, w, b: F.linear(x, w, b[:1]), {}),
    "float64": (lambda x, w, b: F.linear(x.double(), w.double()), {}),
    "norm of two axes": (lambda x, w, b: F.layer_norm(x.view(4, 2, 32), (2, 32)), {"layer_norm": 1}),
    "default eps": (lambda x, w, b: F.rms_norm(x * 1e-4, (64,), b), {"rms_norm": 1}),
    "written norm": (lambda x, w, b: written_norm(x, b), {"rms_norm": 1}),
    "norm of columns": (lambda x, w, b: written_norm(x, b, axis=0), {}),
    "attention": (attention_then_view, {"attention": 1}),
    "wide heads": (lambda x, w, b: F.scaled_dot_product_attention(*[w.view(1, 1, 8, 512) / 8] * 3), {}),
}


@pytest.mark.parametrize(("function", "expected"), CASES.values(), ids=CASES)
def test_what_is_rewritten(function, expected):
    assert rewritten_calls(function, torch.randn(4, 64), torch.randn(64, 64), torch.randn(64)) == expected


def test_floats_that_dynamo_makes_symbolic_do_not_hide_a_norm():
    norm = nn.RMSNorm(64, 1e-3)
    both = lambda x: written_norm(norm(x), norm.weight, norm.eps)  # noqa: E731
    assert rewritten_calls(both, torch.randn(4, 64), dynamic=True) == {"rms_norm": 2}


@pytest.mark.backends("cpu", "cuda")
def test_a_transformer_layer_trains_through_the_entry_point(device):
    layer = nn.TransformerEncoderLayer(64, 2, 64, dropout=0.0, batch_first=True, device=device)

    def model(x):
        return checkpoint(layer.linear1, layer(x), use_reentrant=False)

    torch.compiler.reset()
    options = {"cpp.vec_isa_ok": True}  # spares Inductor a trial compile for each instruction set
    compiled = torch.compile(model, backend="tile", fullgraph=True, dynamic=True, options=options)
    for length, stance in ((5, "default"), (9, "fail_on_recompile")):
        x, gradient = torch.randn(3, length, 64, device=device), torch.randn(3, length, 64, device=device)
        with torch.compiler.set_stance(stance):
            results = compiled(x), model(x)
        found = [(y, *torch.autograd.grad(y, [*layer.parameters()], gradient)) for y in results]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x)
    names = Counter(event.name for event in profile.events())
    assert names["tile::attention"] and names["tile::layer_norm"] >= 2 and names["tile::linear"] >= 5
    assert not names["aten::mm"] and not names["aten::addmm"]
