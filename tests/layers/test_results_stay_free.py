"""What a caller may do with an operator's result, as with torch's own."""

import pytest
import torch
import torch.nn.functional as F

import tile_ops


def operands():
    return torch.randn(2, 9, 64, requires_grad=True), torch.randn(32, 64) / 8, torch.randint(32, (2, 9))


@pytest.mark.parametrize("name", ["linear_cross_entropy", "qkv_linear", "linear_add", "gated_linear"])
def test_a_result_may_be_scaled_in_place(name):
    x, weight, target = operands()
    arguments = {
        "linear_cross_entropy": (target,),
        "qkv_linear": (weight, weight),
        "linear_add": (None, torch.zeros(2, 9, 32)),
        "gated_linear": (weight,),
    }[name]

    def gradient(scale):
        result = getattr(tile_ops, name)(x, weight, *arguments)
        return torch.autograd.grad(scale(result[0] if isinstance(result, tuple) else result).sum(), x)

    torch.testing.assert_close(gradient(lambda y: y.div_(4)), gradient(lambda y: y / 4))


def test_a_huge_soft_cap_changes_nothing():
    x, weight, target = operands()
    found = tile_ops.token_log_probs(x, weight, target, softcap=1e6)
    torch.testing.assert_close(found, -F.cross_entropy((x @ weight.T).mT, target, reduction="none"))


def test_a_vectorised_hessian_passes_through_a_gate():
    x, weight = torch.randn(1, 2, 8), torch.randn(8, 8, requires_grad=True)
    ours, theirs = (
        torch.autograd.functional.hessian(lambda w, f=f: f(x, w, weight).sum(), weight, vectorize=True)
        for f in (tile_ops.gated_linear, lambda x, gate, up: F.silu(x @ gate.T) * (x @ up.T))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
