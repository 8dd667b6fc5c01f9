"""Defines `torch.ops.tile.dequant_matmul`, and the private operator that gives its gradient the dense weight."""

from __future__ import annotations

from typing import Any

import torch
from torch._C import DispatchKeySet
from torch.autograd import forward_ad

from tile_ops.ops.dispatch import AUTOCAST_KEYS, WITHOUT_AUTOCAST, autocast_argument, has_tangent, reaches_device
from tile_ops.ops.gemm.operators import linear, matmul
from tile_ops.ops.quant.arguments import check_dequant_matmul
from tile_ops.ops.quant.launch import dense_tiles, dequant_gemm
from tile_ops.ops.registration import define, library
from tile_ops.quant.tiles import Tiles, parse_layout

Tensor = torch.Tensor

_TILES = "Tensor codes, Tensor scales, Tensor? zeros, Tensor? order, Tensor? shifts, str layout"


def _split(arguments: tuple[Any, ...]) -> tuple[Tiles, str, Tensor | None]:
    """The arguments after `x`. The dispatcher leaves out those that have their default value."""
    return Tiles(*arguments[:5]), arguments[5], arguments[6] if arguments[6:] else None


def _fake_product(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty(check_dequant_matmul(x, *_split(arguments)))


def _fake_dense(*arguments: Any) -> Tensor:
    layout = parse_layout(arguments[5])
    dense: Tensor = arguments[0].new_empty((layout.out_features, layout.in_features), dtype=arguments[6])
    return dense


def _weight_for(operand: Tensor, tiles: Tiles, layout: str) -> Tensor:
    """The dense weight, in the dtype of `operand` unless that cannot hold it."""
    overflows = operand.dtype == torch.float16 and tiles.shifts is not None
    weight: Tensor = dense_weight.default(*tiles, layout, torch.float32 if overflows else operand.dtype)
    return weight


class _Product(torch.autograd.Function):
    """It keeps only the tiles. The dense weight exists for the moment of the backward product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Any:
        tiles, ctx.layout, bias = _split(arguments)
        ctx.save_for_backward(*tiles)
        ctx.bias_dtype = None if bias is None else bias.dtype
        with torch._C._AutoDispatchBelowAutograd():
            return dequant_matmul.default(x, *arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[0]:
            weight = _weight_for(gradient, Tiles(*ctx.saved_tensors), ctx.layout)
            with torch._C._ExcludeDispatchKeyGuard(WITHOUT_AUTOCAST):
                gradients[0] = matmul.default(gradient.to(weight.dtype), weight).to(gradient.dtype)
        if ctx.bias_dtype is not None and ctx.needs_input_grad[7]:
            gradients[7] = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32).to(ctx.bias_dtype)
        return tuple(gradients)


def _unfused(x: Tensor, *arguments: Any) -> Tensor:
    """For forward-mode derivatives and torch.func, which the dense product knows."""
    x = autocast_argument(x)
    tiles, layout, bias = _split(arguments)
    check_dequant_matmul(x, tiles, layout, bias)
    weight = _weight_for(x, tiles, layout)
    with torch._C._ExcludeDispatchKeyGuard(WITHOUT_AUTOCAST):
        y: Tensor = linear.default(x.to(weight.dtype), weight, bias if bias is None else bias.to(weight))
    return y.to(x.dtype)


def _differentiable(keys: DispatchKeySet, x: Tensor, *arguments: Any) -> Any:
    bias = arguments[6] if len(arguments) > 6 else None
    if forward_ad._current_level >= 0 and (has_tangent(x) or has_tangent(bias)):
        return _unfused(x, *arguments)
    if (x.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled():
        return _Product.apply(x, *arguments)  # type: ignore[no-untyped-call]
    if reaches_device(keys.raw_repr()):
        return dequant_gemm(x, *arguments)  # a second trip through the dispatcher would cost as much as the launch
    with torch._C._AutoDispatchBelowAutograd():
        return dequant_matmul.default(x, *arguments)


def _under_autocast(x: Tensor, *arguments: Any) -> Any:
    x = autocast_argument(x)
    with torch._C._ExcludeDispatchKeyGuard(WITHOUT_AUTOCAST):
        return dequant_matmul.default(x, *arguments)


dense_weight = define("_dequantize_tiles", f"({_TILES}, ScalarType dtype) -> Tensor", dense_tiles, _fake_dense)
dequant_matmul = define(
    "dequant_matmul",
    f"(Tensor x, {_TILES}, Tensor? bias=None, bool batch_invariant=False) -> Tensor",
    dequant_gemm,
    _fake_product,
)
library.impl("dequant_matmul", _differentiable, "Autograd", with_keyset=True)
library.impl("dequant_matmul", _unfused, "FuncTorchDynamicLayerFrontMode")
for _key in AUTOCAST_KEYS.values():
    library.impl("dequant_matmul", _under_autocast, _key.name)
