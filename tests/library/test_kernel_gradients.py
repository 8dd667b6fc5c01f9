"""Gradients come from a rule or a reference. Anything else raises: nothing is silently zero."""

from functools import partial

import pytest
import torch
from sample_kernels import accumulate, powered, scaler, shifted, sum_and_difference
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tile_dsl
import tile_dsl.language as T


def leaves(*shapes, device="cpu", dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same_gradients(ours, theirs, inputs):
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    found = [torch.autograd.grad(function(*inputs).sum(), wanted) for function in (ours, theirs)]
    torch.testing.assert_close(*found)


def test_gradients_match_torch_for_a_summed_output(device):
    x, gain, a, b = leaves((5, 8), (8,), (8,), (8,), device=device)
    assert_same_gradients(lambda x, gain: powered(x, gain, 3), lambda x, gain: x**3 * gain, (x, gain))
    assert_same_gradients(powered, lambda x, gain: x**2 * gain, (x, gain.detach()))
    assert_same_gradients(scaler(8, 2), lambda x: 2 * x, (x,))
    assert_same_gradients(lambda a, b: torch.mul(*sum_and_difference(a, b)), lambda a, b: a * a - b * b, (a, b))
    assert_same_gradients(lambda a: sum_and_difference(a, a)[0], lambda a: 2 * a, (a,))
    assert_same_gradients(powered.compile(x, gain), lambda x, gain: x**2 * gain, (x, gain))


def test_checkpointing_and_autocast_keep_the_gradient():
    inputs = leaves((5, 8), (8,))
    for reentrant in (False, True):
        checkpoint(powered, *inputs, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(inputs[0].grad, 4 * inputs[0] * inputs[1])
    with torch.autocast("cpu"):
        assert_same_gradients(powered, lambda x, gain: x**2 * gain, inputs)


def test_second_derivatives_are_right():
    x, gain = leaves((2, 3), (3,), dtype=torch.float64)
    assert torch.autograd.gradgradcheck(lambda x, gain: scaler(3, 2, "float64")(powered(x, gain, 3)), (x, gain))


def test_a_kernel_with_no_rule_runs_forward_and_raises_backward():
    y = shifted(*leaves((4,)))
    with pytest.raises(tile_dsl.TileError, match=r"(?s)`shifted` has no gradient.*@shifted.backward"):
        y.sum().backward()


def test_an_in_place_kernel_never_hides_a_gradient():
    (x,), total = leaves((4,)), torch.zeros(4)
    accumulate(x, total)
    with pytest.raises(tile_dsl.TileError, match="`accumulate` has no gradient"):
        (total + x).sum().backward()
    with pytest.raises(tile_dsl.TileError, match="a leaf tensor that requires a gradient"):
        accumulate(torch.ones(4), x)
    saved = torch.ones(4)
    product = x * saved
    accumulate(torch.ones(4), saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_transforms_are_right_or_raise():
    x, gain = torch.randn(2, 3, 8), torch.randn(8)
    torch.testing.assert_close(torch.vmap(powered, (0, None))(x, gain), x**2 * gain)
    for transform in (
        lambda f: torch.func.jvp(f, (x[0],), (x[1],)),
        lambda f: torch.vmap(torch.func.grad(lambda x: f(x).sum()))(x),
        lambda f: torch.func.grad(lambda x: torch.vmap(f)(x).sum())(x),
        lambda f: torch.func.hessian(lambda x: f(x).sum())(x[0]),
    ):
        torch.testing.assert_close(transform(lambda x: powered(x, gain)), transform(lambda x: x**2 * gain))
        with pytest.raises(tile_dsl.TileError, match="`scaler` has no forward-mode derivative.*\\n.*reference="):
            transform(scaler(8, 2))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x[0], x[1])
        torch.testing.assert_close(forward_ad.unpack_dual(powered(dual, gain)).tangent, 2 * x[0] * x[1] * gain)
        with pytest.raises(tile_dsl.TileError, match="no forward-mode derivative"):
            scaler(8, 2)(dual)


@pytest.fixture
def exponential():
    @tile_dsl.jit
    def exponential(X: T.Tensor((4,)), Bias=None, rate=2.0):
        Bias: T.Tensor((4,))
        Y = T.empty((4,))
        with T.Kernel(1):
            for i in T.Parallel(4):
                Y[i] = T.exp(X[i] * rate + (0 if Bias is None else Bias[i]))
        return Y

    return exponential


def test_a_rule_gets_what_it_names_and_only_that_is_saved(exponential):
    @exponential.backward
    def _(grad, output, rate, needs_grad):
        asked.append(needs_grad)
        return {"X": grad * output * rate, "Bias": grad * output}

    asked, (x, bias) = [], leaves((4,), (4,))
    assert_same_gradients(exponential, lambda x, bias: torch.exp(2 * x + bias), (x, bias))
    assert_same_gradients(lambda x: exponential(x, rate=0.5), lambda x: torch.exp(x / 2), (x,))
    assert asked == [{"X", "Bias"}, {"X"}]
    assert len(exponential(x, bias).grad_fn.saved_tensors) == 1


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda grad: grad, "returned 1 values for 2 tensors"),
        (lambda grad: (None, None), "gave no gradient for `X`"),
        (lambda grad: (grad[:2], None), r"gave shape \(2,\) for `X`"),
        (lambda grad, weight: None, "asks for `weight`"),
    ],
)
def test_a_faulty_rule_is_named(exponential, rule, message):
    exponential.backward(rule)
    with pytest.raises(tile_dsl.TileError, match=message):
        exponential(*leaves((4,))).sum().backward()


def test_a_partial_reference_gets_the_constants_that_it_has_not_bound():
    @tile_dsl.jit(reference=partial(lambda X, power, gain: gain * X**power, gain=2))
    def raised(X: T.Tensor((4,), T.float32), power: int, gain: int = 1):
        Y = T.empty((4,), T.float32)
        with T.Kernel(1):
            for i in T.Parallel(4):
                Y[i] = 2 * T.pow(X[i], power)
        return Y

    assert_same_gradients(lambda x: raised(x, 3), lambda x: 2 * x**3, leaves((4,)))


def test_an_argument_that_is_also_written_is_saved_as_it_was():
    @tile_dsl.jit(reference=lambda X, Y: X * X)
    def square_into(X: T.Tensor((3,), T.float32), Y: T.Tensor((3,), T.float32)):
        with T.Kernel(1):
            for i in T.Parallel(3):
                Y[i] = X[i] * X[i]

    x = torch.tensor([1.0, 2, 3], requires_grad=True)
    square_into(h := x * 1, h)
    assert torch.autograd.grad(h.sum(), x)[0].tolist() == [2, 4, 6]


class Softplus(torch.nn.Module):
    def forward(self, x, beta=1.0):
        return torch.nn.functional.softplus(x, beta)


@pytest.mark.parametrize("reference", [torch.nn.functional.softplus, Softplus(), Softplus().forward])
def test_any_kind_of_reference_gets_the_constants(reference):
    @tile_dsl.jit(reference=reference)
    def sharp_softplus(X: T.Tensor((1,), T.float32), beta: float = 1.0):
        Y = T.empty((1,), T.float32)
        with T.Kernel(1):
            Y[0] = T.log1p(T.exp(X[0] * beta)) / beta
        return Y

    x = torch.tensor([0.25], requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(sharp_softplus(x, 5.0), x)[0], (5 * x).sigmoid())


def test_a_rule_that_changes_a_constant_changes_no_later_call():
    @tile_dsl.jit
    def line(X: T.Tensor((1,), T.float32), terms):
        Y = T.empty((1,), T.float32)
        with T.Kernel(1):
            Y[0] = X[0] * terms[1] + terms[0]
        return Y

    line.backward(lambda gradient, terms: gradient * terms.pop())
    x = torch.zeros(1, requires_grad=True)
    assert [torch.autograd.grad(line(x, [3.0, 2.0]), x)[0].item() for _ in range(2)] == [2, 2]
