"""The fused loss with a bias, a cap, a scale and smoothing, and the log-probabilities that come from it."""

import pytest
import torch
import torch.nn.functional as F

import tile_ops
from tile_dsl import TileError


def inputs(device):
    """The classes are no multiple of 8, so their padding must stay out of the smoothed mean."""
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 12, 64), (97, 64), (97,)]]
    target = torch.randint(97, (2, 12), device=device)
    target[0, :3] = -100
    return leaves, target


def logits_of(leaves, softcap):
    logits = F.linear(*(each.double() for each in leaves)) * 0.5
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def assert_same(ours, theirs, leaves):
    given = torch.rand_like(ours)
    found, wanted = ([each.float(), *torch.autograd.grad(each, leaves, given)] for each in (ours, theirs))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("softcap", [0.0, 5.0])
def test_a_shaped_and_smoothed_loss(device, softcap):
    leaves, target = inputs(device)
    options = {"bias": leaves[2], "softcap": softcap, "logit_scale": 0.5, "label_smoothing": 0.1}
    theirs = F.cross_entropy(logits_of(leaves, softcap).mT, target, label_smoothing=0.1)
    assert_same(tile_ops.linear_cross_entropy(*leaves[:2], target, **options), theirs, leaves)


@pytest.mark.backends("cpu", "cuda")
def test_log_probabilities_in_one_graph(device):
    leaves, target = inputs(device)
    compiled = torch.compile(tile_ops.token_log_probs, backend="aot_eager", fullgraph=True)
    theirs = logits_of(leaves, 5.0).log_softmax(-1).gather(-1, target.clamp(min=0)[..., None])[..., 0] * (target >= 0)
    assert_same(compiled(*leaves[:2], target, leaves[2], softcap=5.0, logit_scale=0.5), theirs, leaves)


@pytest.mark.parametrize("name, value", [("softcap", -1.0), ("label_smoothing", 1.5), ("bias", torch.zeros(3))])
def test_a_wrong_option_is_named(name, value):
    leaves, target = inputs("cpu")
    with pytest.raises(TileError, match=f"`{name}`"):
        tile_ops.linear_cross_entropy(*leaves[:2], target, **{name: value})
