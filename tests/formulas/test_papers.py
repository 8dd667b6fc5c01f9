"""Formulas written from papers have the values and gradients of their torch versions."""

import pytest
import torch

from examples.formulas_from_papers import PAPERS


def value_and_gradients(function, arguments, grad=None):
    arguments = [x.detach().requires_grad_(x.is_floating_point()) for x in arguments]
    value = function(*arguments)
    grad = torch.randn_like(value) if grad is None else grad.to(value.dtype)
    return grad, [value, *torch.autograd.grad(value, [x for x in arguments if x.requires_grad], grad)]


def check(name, dtype, device, tolerance):
    formula, reference, make_inputs = PAPERS[name]
    arguments = make_inputs(0, dtype, device)
    grad, ours = value_and_gradients(formula, arguments)
    _, exact = value_and_gradients(reference, [x.double() if x.is_floating_point() else x for x in arguments], grad)
    for actual, expected in zip(ours, exact, strict=True):
        # Sums cancel, so an error is measured against the largest element.
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("name", PAPERS)
def test_formula_matches_torch(name, device):
    check(name, torch.float64, device, 1e-11)


@pytest.mark.backends("emulator")
@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("forgetting_attention", torch.float16, 3e-3),
        ("normed_rotary", torch.bfloat16, 2e-2),
        ("chebyshev_kan", torch.bfloat16, 2e-2),
    ],
)
def test_16_bit_formula_matches_torch(name, dtype, tolerance, device):
    check(name, dtype, device, tolerance)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("name", ["forgetting_attention", "graph_attention"])
def test_attention_saves_no_wide_copy_of_its_result(name, device):
    formula, _, make_inputs = PAPERS[name]
    saved, arguments = [], [x.requires_grad_(x.is_floating_point()) for x in make_inputs(0, torch.bfloat16, device)]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = formula(*arguments)
    assert {x.dtype for x in saved if x.numel() >= result.numel() and x.is_floating_point()} == {torch.bfloat16}
