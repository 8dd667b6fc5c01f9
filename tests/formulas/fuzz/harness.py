"""Compares a formula with its own source run as plain Python: values, gradients and tangents."""

import runpy
from functools import partial
from unittest.mock import patch

import torch
from torch.autograd import forward_ad

from tests.formulas import plain
from tile_dsl.compat import dispatcher

HEADER = (
    "import tile_dsl\nimport tile_dsl.language as T\nfrom tile_dsl import tile_grid, tile_range\n\n\n@tile_dsl.jit\n"
)
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-2}


def _poisoned(device, sizes, strides, dtype):
    """Fresh memory is mostly zeros and denormals, which would pass for an empty sum."""
    tensor = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    return tensor.fill_(torch.nan if dtype.is_floating_point else 101)


@patch.object(dispatcher, "direct_allocator", lambda device: partial(_poisoned, device))
def check(case, file, device="cpu"):
    """Raises AssertionError if it is wrong. The source is saved as `file`."""
    file.write_text(HEADER + case.source)
    kernel, generator = runpy.run_path(str(file), run_name=file.stem)["formula"], torch.Generator().manual_seed(0)
    floats = {at: x for at, x in enumerate(case.arguments) if isinstance(x, torch.Tensor) and x.is_floating_point()}
    directions = {at: torch.randn(x.shape, generator=generator, dtype=torch.float64) for at, x in floats.items()}
    expected, tolerance = plain.run(case.source, case.arguments, directions), _TOLERANCES[floats[min(floats)].dtype]

    def call(leaves):
        given = [leaves.get(at, x) for at, x in enumerate(case.arguments)]
        given = [x.to(device, copy=True) if isinstance(x, torch.Tensor) else x for x in given]
        found = kernel(*given)
        return [*(found if isinstance(found, tuple) else [found]), *given[:-2]]

    def results(leaves):
        found = call(leaves)
        for number, (actual, (values, _)) in enumerate(zip(found, expected, strict=True)):
            scale = 1 + values.abs().max() if values.numel() else 1
            assert ((actual.detach().cpu().double() - values).abs() <= tolerance * scale).all(), (
                f"result {number} is wrong"
            )
        return found

    if len(case.source) % 3 == 0:  # with no gradient it is another program
        results({})
    if len(case.source) % 3 == 1:
        with forward_ad.dual_level():
            duals = {at: forward_ad.make_dual(x.contiguous(), directions[at].to(x.dtype)) for at, x in floats.items()}
            for number, (actual, (_, slopes)) in enumerate(zip(results(duals), expected, strict=True)):
                tangent, right = forward_ad.unpack_dual(actual).tangent, slopes.sum(0)
                error = (right if tangent is None else tangent.cpu() - right).norm()
                assert error <= 2 * tolerance * (1 + slopes.norm()), f"the tangent of result {number} is wrong"
    leaves = {at: x.clone().requires_grad_() for at, x in floats.items()}
    pairs = [
        (actual, slopes) for actual, (_, slopes) in zip(results(leaves), expected, strict=True) if actual.requires_grad
    ]
    weights = [torch.randn(actual.shape, generator=generator).to(actual.dtype) for actual, _ in pairs]
    seeds = [weight.to(device) for weight in weights]
    gradients = torch.autograd.grad([actual for actual, _ in pairs], list(leaves.values()), seeds)
    for number, (at, gradient) in enumerate(zip(leaves, gradients, strict=True)):
        terms = torch.cat([(slopes[number] * w).flatten() for (_, slopes), w in zip(pairs, weights, strict=True)])
        own = gradient.double() * directions[at]
        error, scale = (own.sum() - terms.sum()).abs(), 1 + own.norm() + terms.norm()
        assert error <= tolerance * scale, f"the gradient of argument {at} is off by {error / scale:.2g}"
    if len(case.source) % 6 == 2 and all(x.dtype is torch.float64 for x in floats.values()):
        _check_second_derivative(call, floats, directions)


def _check_second_derivative(call, floats, directions, step=1e-6):
    """Against a difference of first derivatives, which the oracle has confirmed."""

    def gradients(distance):
        leaves = {at: (x + distance * directions[at]).requires_grad_() for at, x in floats.items()}
        loss = sum(each.sin().sum() for each in call(leaves) if each.requires_grad)
        return list(leaves.values()), torch.autograd.grad(loss, list(leaves.values()), create_graph=not distance)

    leaves, first = gradients(0)
    products = torch.autograd.grad(first, leaves, list(directions.values()))
    for at, actual, above, below in zip(floats, products, gradients(step)[1], gradients(-step)[1], strict=True):
        right = (above - below) / (2 * step)
        assert (actual - right).norm() <= 1e-4 * (1 + right.norm()), f"the second derivative of argument {at} is wrong"
