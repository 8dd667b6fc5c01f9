"""Ops with `replay=True`: later calls skip the Python, and give what it would."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import tile_dsl
import tile_dsl.language as T
import tile_ops
from tile_dsl import TileError
from tile_dsl.library import forget_replays
from tile_ops.ops.gemm import operators

OFTEN = 8


@tile_dsl.jit
def product(X, Y, factor: T.float32):
    M, N, A, B, C, D = T.dynamic("M, N, A, B, C, D")
    X: T.StridedTensor((M, N), (A, B), T.float32)
    Y: T.StridedTensor((M, N), (C, D), T.float32)
    Out = T.empty((M, N), T.float32)
    with T.Kernel(M) as row:
        for column in T.serial(N):
            Out[row, column] = X[row, column] * Y[row, column] * factor
    return Out


def replayed(body):
    """An op of two tensors and a float, and the list to which each run of its Python adds."""
    runs = []

    def times(x, y, factor=1.0):
        return product(x, y, factor)

    @tile_dsl.custom_op(replay=True)
    def op(x: Tensor, y: Tensor, factor: float = 1.0) -> Tensor:
        runs.append("forward")
        return body(times, x, y, factor)

    @op.backward
    def _(grad, x, y, factor):
        runs.append("backward")
        return times(grad, y, factor), times(grad, x, factor)

    return op, runs


def plain(times, x, y, factor):
    return times(x, y, factor)


def test_later_calls_run_no_python(device):
    op, runs = replayed(lambda times, x, y, factor: times(times(x[1:], y.mT[:-1]), x[:-1], factor).mT)
    for _ in range(OFTEN):
        x, y = torch.randn(4, 3, device=device), torch.randn(3, 4, device=device)
        torch.testing.assert_close(op(x, y, 2.0), (x[1:] * y.mT[:-1] * x[:-1] * 2).mT)
        torch.testing.assert_close(op.op(x, y, 2.0), (x[1:] * y.mT[:-1] * x[:-1] * 2).mT)
    assert len(runs) == 3
    forget_replays()
    op(x, y, 2.0)
    assert len(runs) == 4


def test_each_kind_of_call_has_its_own_launches():
    op, runs = replayed(plain)
    base = torch.randn(9, 8)
    kinds = [(base[:4], base[4:8], 1.0), (base[:4], base[4:8], -1.0), (base[:3], base[4:7], 1.0)]
    kinds += [(base[::2][:4], base[:4], 1.0), (base.flatten()[1:33].view(4, 8), base[:4], 1.0)]
    kinds += [(*[base[:4]] * 2, 1.0), (base[:4], base[:1].expand(4, 8), 1.0)]
    for _ in range(OFTEN):
        base.normal_()
        for x, y, factor in kinds:
            torch.testing.assert_close(op(x, y, factor), x * y * factor)
    assert len(runs) == 3 * len(kinds)
    torch.testing.assert_close(op(torch._neg_view(base[:4]), base[4:8]), -base[:4] * base[4:8])
    with pytest.raises(TileError, match="dtype"):
        op(base[:4].int(), base[4:8])


OUTSIDE = torch.ones(4, 8)
BODIES = {
    "arithmetic": (lambda times, x, y, _: times(x + 1, y), lambda x, y: (x + 1) * y),
    "in place": (lambda times, x, y, _: times(x, y).add_(1), lambda x, y: x * y + 1),
    "a copy": (lambda times, x, y, _: times(x.mT.contiguous().mT, y), lambda x, y: x * y),
    "a gather": (lambda times, x, y, _: times(x[[3, 2, 1, 0]], y), lambda x, y: x.flip(0) * y),
    "a value": (lambda times, x, y, _: times(x, y, x.tolist()[0][0]), lambda x, y: x * y * x[0, 0]),
    "another tensor": (lambda times, x, y, _: times(x, OUTSIDE), lambda x, y: x * OUTSIDE),
    "part of a result": (lambda times, x, y, _: times(x, y)[1:], lambda x, y: (x * y)[1:]),
}


@pytest.mark.parametrize("name", BODIES)
def test_what_cannot_be_replayed_always_runs(name):
    op, runs = replayed(BODIES[name][0])
    for _ in range(OFTEN):
        x, y = torch.randn(2, 4, 8)
        OUTSIDE.normal_()
        torch.testing.assert_close(op(x, y), BODIES[name][1](x, y))
    assert len(runs) == OFTEN


def test_the_backward_pass_is_replayed_too(device):
    op, runs = replayed(plain)
    for step in range(2 * OFTEN):
        x, y, grad = (torch.randn(4, 8, device=device) for _ in range(3))
        op(x.requires_grad_(), y.requires_grad_(step % 2 == 0), 3.0).backward(grad)
        torch.testing.assert_close(x.grad, 3 * grad * y)
        assert y.grad is None if step % 2 else torch.allclose(y.grad, 3 * grad * x)
    assert (runs.count("forward"), runs.count("backward")) == (6, 12)

    result = op(x, y, 3.0)
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward(grad)

    op.backward(lambda grad: (grad, grad))
    assert torch.equal(torch.autograd.grad(op(x, y, 3.0), x, grad)[0], grad)


def test_no_tensor_is_kept():
    op, _ = replayed(plain)
    seen = []
    for _ in range(OFTEN):
        x, y, grad = (torch.randn(4, 8, requires_grad=True) for _ in range(3))
        result = op(x, y)
        result.backward(grad.detach())
        seen += map(weakref.ref, (x, y, result, x.grad))
    del x, y, result
    gc.collect()
    assert [each for each in seen if each() is not None] == []


def test_an_observer_sees_every_call():
    op, _ = replayed(plain)
    x = torch.randn(4, 8)
    for _ in range(OFTEN):
        op(x, x)
    with torch.profiler.profile() as profile:
        for _ in range(OFTEN):
            op(x, x)
    assert sum(event.name == op.op.name() for event in profile.events()) == OFTEN


def test_an_op_that_writes_is_refused():
    with pytest.raises(TileError, match="cannot be replayed"):

        @tile_dsl.custom_op(writes=["x"], replay=True)
        def overwrite(x: Tensor) -> None: ...


def block(ops, x, weight, bias, scale):
    linear, norm, attend = ops
    heads = linear(norm(x, scale), weight, bias).unflatten(-1, (3, 1, 16)).permute(2, 0, 3, 1, 4)
    return attend(*heads, is_causal=True)


OURS = (
    lambda *given: operators.linear_op(*given, "gelu"),
    lambda x, scale: torch.ops.tile.layer_norm(x, scale),
    tile_ops.scaled_dot_product_attention,
)
THEIRS = (
    lambda *given: F.gelu(F.linear(*given)),
    lambda x, scale: F.layer_norm(x, scale.shape, scale),
    F.scaled_dot_product_attention,
)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("way", ["plain", "checkpointed", "autocast"])
def test_shipped_ops_train_alike_before_and_after(device, way, monkeypatch):
    forget_replays()
    for step in range(OFTEN):
        if step == OFTEN - 1:
            monkeypatch.setattr(operators, "gemm", None)  # by now nothing calls it
        given = [torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 40, 16), (48, 16), 48, 16]]
        with torch.autocast(device, torch.bfloat16, way == "autocast"):
            found = (
                checkpoint(block, OURS, *given, use_reentrant=False) if way == "checkpointed" else block(OURS, *given)
            )
        wanted, grad = block(THEIRS, *given), torch.randn_like(found)
        results = [(each, *torch.autograd.grad(each, given, grad.to(each.dtype))) for each in (found, wanted)]
        for ours, theirs in zip(*results, strict=True):
            assert (ours - theirs).norm() <= (0.1 if way == "autocast" else 1e-4) * theirs.norm()


def test_second_derivatives_pass_through_a_replayed_call():
    for _ in range(OFTEN):
        x, weight = (torch.randn(8, 8, requires_grad=True) for _ in range(2))
        results = []
        for y in (operators.linear_op(x, weight, None, "silu"), F.silu(F.linear(x, weight))):
            (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            results.append(torch.autograd.grad(first.square().sum(), (x, weight)))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.backends("emulator", "cuda")
def test_a_change_of_precision_is_followed(device, request):
    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    a = torch.full((64, 64), 1 + 2**-14, device=device)
    for precision, value in (("high", 1), ("highest", 1 + 2**-14)):
        torch.set_float32_matmul_precision(precision)
        for _ in range(OFTEN):
            assert (torch.ops.tile.matmul(a, torch.eye(64, device=device)) == value).all()
