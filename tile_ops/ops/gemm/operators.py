"""Defines `torch.ops.tile.matmul`, `matmul_relu` and `linear`, and the two private operators of their gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch._C import DispatchKeySet
from torch.autograd import forward_ad

from tile_ops.ops.dispatch import AUTOCAST_KEYS, WITHOUT_AUTOCAST, autocast_argument, has_tangent, reaches_device
from tile_ops.ops.gemm import gradients, launch
from tile_ops.ops.gemm.arguments import LINEAR, MATMUL, MATMUL_RELU, Signature, check
from tile_ops.ops.gemm.launch import product
from tile_ops.ops.registration import declare, implement, library

Tensor = torch.Tensor

_SCHEMAS = {
    "matmul": "(Tensor a, Tensor b) -> Tensor",
    "matmul_relu": "(Tensor a, Tensor b) -> Tensor",
    "linear": '(Tensor x, Tensor weight, Tensor? bias=None, str activation="none") -> Tensor',
    "_linear_with_preactivation": "(Tensor x, Tensor weight, Tensor? bias, str activation) -> (Tensor, Tensor)",
    "_activation_backward": "(Tensor gradient, Tensor? kept, str activation, bool sum_rows) -> (Tensor, Tensor)",
}


def _register(signature: Signature, default: str) -> Any:
    """The dispatcher leaves out arguments that have their default value, so `default` stands for the activation."""
    name = signature.op
    op = getattr(torch.ops.tile, name).default

    def on_device(a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str = default) -> Tensor:
        return product(signature, a, b, bias, activation)[0]

    def fake(a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str = default) -> Tensor:
        return a.new_empty(check(signature, a, b, bias, activation))

    def transformed(a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str = default) -> Tensor:
        a, b, bias = map(autocast_argument, (a, b, bias))
        return gradients.unfused(signature, a, b, bias, activation)

    def differentiable(
        keys: DispatchKeySet, a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str = default
    ) -> Any:
        if forward_ad._current_level >= 0 and any(map(has_tangent, (a, b, bias))):
            return gradients.unfused(signature, a, b, bias, activation)
        if (
            a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
        ) and torch.is_grad_enabled():
            return gradients.Fused.apply(signature, a, b, bias, activation)  # type: ignore[no-untyped-call]
        if reaches_device(keys.raw_repr()):
            # A second trip through the dispatcher would cost as much as the launch.
            return product(signature, a, b, bias, activation)[0]
        with torch._C._AutoDispatchBelowAutograd():
            return op(a, b, bias, activation) if signature is LINEAR else op(a, b)

    def autocast(*arguments: Any) -> Any:
        arguments = tuple(map(autocast_argument, arguments))
        with torch._C._ExcludeDispatchKeyGuard(WITHOUT_AUTOCAST):
            return op(*arguments)

    implement(name, on_device, fake)
    library.impl(name, differentiable, "Autograd", with_keyset=True)
    # An autograd.Function can serve torch.func only from above its interpreters.
    library.impl(name, transformed, "FuncTorchDynamicLayerFrontMode")
    for key in AUTOCAST_KEYS.values():
        library.impl(name, autocast, key.name)
    return getattr(torch.ops.tile, name)


def _with_preactivation(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> tuple[Tensor, ...]:
    return tuple(product(LINEAR, x, weight, bias, activation, keep_preactivation=True))


def _fake_with_preactivation(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> tuple[Tensor, ...]:
    shape = check(LINEAR, x, weight, bias, activation)
    return x.new_empty(shape), x.new_empty(shape)


def _fake_activation_backward(
    gradient: Tensor, kept: Tensor | None, activation: str, sum_rows: bool
) -> tuple[Tensor, ...]:
    pulled = gradient.new_empty(0 if kept is None else gradient.shape)
    return pulled, gradient.new_empty(gradient.shape[-1:] if sum_rows else 0)


declare(_SCHEMAS)
implement("_linear_with_preactivation", _with_preactivation, _fake_with_preactivation)
implement("_activation_backward", launch.activation_backward, _fake_activation_backward)

matmul = _register(MATMUL, "none")
matmul_relu = _register(MATMUL_RELU, "relu")
linear = _register(LINEAR, "none")
