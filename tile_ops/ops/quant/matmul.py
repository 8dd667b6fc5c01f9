"""Defines `torch.ops.tile.dequant_matmul`, and the private operator that gives its gradient the dense weight."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import torch
from torch._C import DispatchKeySet
from torch.autograd import forward_ad

from tile_dsl import TileError
from tile_ops.kernels.quant.codes import TILE_COLUMNS
from tile_ops.kernels.quant.matmul import dequantizing_product
from tile_ops.kernels.quant.weights import dequantize_tiles, gather_columns
from tile_ops.ops import tuning
from tile_ops.ops.dispatch import AUTOCAST_KEYS, WITHOUT_AUTOCAST, autocast_argument, has_tangent, reaches_device
from tile_ops.ops.gemm.launch import Launch, environment
from tile_ops.ops.gemm.operators import linear, matmul
from tile_ops.ops.quant import tiling
from tile_ops.ops.quant.compiling import compiled, dtype_name, present, run
from tile_ops.ops.registration import define, library
from tile_ops.ops.tiling import machine_for
from tile_ops.quant.formats import FLOAT_DTYPES, check_shape, check_tensor
from tile_ops.quant.tiles import Tiles, parse_layout

Tensor = torch.Tensor

_TILES = "Tensor codes, Tensor scales, Tensor? zeros, Tensor? order, Tensor? shifts, str layout"
_MOST_PLANS = 4096


def _check(x: Tensor, tiles: Tiles, text: str, bias: Tensor | None) -> tuple[int, ...]:
    """Refuses what cannot be multiplied, and gives the result's shape."""
    layout = parse_layout(text)
    _check_input(x.shape, x.dtype, x.device, layout.in_features)
    if x.device != tiles.codes.device:
        message = f"`x` is on {x.device}, but the weight is on {tiles.codes.device}"
        raise TileError(message, remedy="move the input or the layer with `.to`")
    tiles.check(layout, x.device)
    if bias is not None:
        check_tensor("bias", bias, (layout.out_features,), FLOAT_DTYPES, x.device)
    return (*x.shape[:-1], layout.out_features)


def _check_input(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, in_features: int) -> None:
    if dtype not in FLOAT_DTYPES or (dtype == torch.float32 and device.type == "cuda"):
        remedy = "use float16 or bfloat16, or torch.autocast; on a CPU float32 works too"
        raise TileError(f"`x` is {dtype}, on {device}", remedy=remedy)
    if not shape or shape[-1] != in_features:
        message = f"`x` has shape {tuple(shape)}, but the weight has {in_features} inputs"
        raise TileError(message, remedy=f"make the last dimension of `x` {in_features}")


@lru_cache(maxsize=_MOST_PLANS)
def _plan(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    text: str,
    codes_shape: tuple[int, ...],
    has_zeros: bool,
    has_order: bool,
    has_shifts: bool,
    bias_dtype: torch.dtype | None,
    batch_invariant: bool,
    target: bytes | None,  # only a key: the tiling depends on it
) -> tuple[Launch | None, int, int]:
    """The launch, which is None for an empty result, and its scalars. This checks what the launcher cannot."""
    layout = parse_layout(text)
    _check_input(shape, dtype, device, layout.in_features)
    m, n, machine = math.prod(shape[:-1]), layout.out_features, machine_for(device)
    check_shape("codes", codes_shape, layout.codes_shape(has_order))
    if bias_dtype not in (None, *FLOAT_DTYPES):
        raise TileError(f"`bias` is {bias_dtype}", remedy="use float16, bfloat16 or float32")
    if m == 0:
        return None, n, 0
    topic = tuning.Topic("dequant_matmul", device, (tuning.rounded(m), text, dtype, has_zeros, has_shifts))
    chosen = tiling.for_weights(m, codes_shape[1] * TILE_COLUMNS, layout, machine, batch_invariant, topic)
    kinds = (
        (2, dtype),
        (4, torch.int32),
        (3, torch.uint8 if layout.scale_dtype == "uint8" else torch.int32),
        (3, torch.uint8) if has_zeros else None,
        (1, torch.uint8) if has_shifts else None,
        bias_dtype and (1, bias_dtype),
    )
    launch = compiled(
        dequantizing_product,
        kinds,
        scalars=2,
        format=layout.format,
        span=layout.span,
        scale_dtype=layout.scale_dtype,
        use_pairs=bool(machine.architecture) and not machine.triton and dtype != torch.float32,
        scale_sums=chosen.scales_sums(layout.span) and not has_shifts,
        split_k=chosen.splits > 1,
        tile_m=chosen.tile_m,
        tile_n=chosen.tile_n,
        tile_k=chosen.tile_k,
        slice_k=chosen.slice_k or chosen.tile_k,
        stages=chosen.stages,
        threads=chosen.threads,
    )
    return launch, n, chosen.splits


tuning.on_change(_plan.cache_clear)


@tuning.searchable
def _product(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    order: Tensor | None,
    shifts: Tensor | None,
    layout: str,
    bias: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    shape, dtype = x.shape, x.dtype
    needed_shifts = shifts if dtype == torch.float16 else None
    launch, n, splits = _plan(
        shape,
        dtype,
        x.device,
        layout,
        codes.shape,
        zeros is not None,
        order is not None,
        needed_shifts is not None,
        None if bias is None else bias.dtype,
        batch_invariant,
        environment.get(b"TILE_TARGET"),
    )
    if launch is None:
        return x.new_empty(_check(x, Tiles(codes, scales, zeros, order, shifts), layout, bias))
    try:
        rows = x if len(shape) == 2 else x.reshape(-1, shape[-1])
        if order is not None:
            check_tensor("order", order, (codes.shape[1] * TILE_COLUMNS,), [torch.int32])
            (rows,) = run(gather_columns, (rows, order), ())
        (y,) = launch(rows, codes, scales, *present(zeros, needed_shifts, bias), n, splits)
    except TileError:
        # The launcher compares shapes and devices at no cost, but it knows the arguments by the kernel's names.
        try:
            _check(x, Tiles(codes, scales, zeros, order, shifts), layout, bias)
        except TileError as named:
            raise named from None
        raise
    # Not a view, which autograd would not let the caller change in place.
    return y if len(shape) == 2 else y.resize_((*shape[:-1], n))


def _split(arguments: tuple[Any, ...]) -> tuple[Tiles, str, Tensor | None]:
    """The arguments after `x`. The dispatcher leaves out those that have their default value."""
    return Tiles(*arguments[:5]), arguments[5], arguments[6] if arguments[6:] else None


def _fake_product(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty(_check(x, *_split(arguments)))


def _dense(*arguments: Any) -> Tensor:
    tiles, layout, dtype = Tiles(*arguments[:5]), parse_layout(arguments[5]), arguments[6]
    tiles.check(layout, tiles.codes.device)
    sizes = layout.out_features, layout.in_features
    constants = {"format": layout.format, "span": layout.span, "scale_dtype": layout.scale_dtype}
    return run(dequantize_tiles, tiles[:4], sizes, dtype=dtype_name(dtype), **constants)[0]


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
    _check(x, tiles, layout, bias)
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
        return _product(x, *arguments)  # a second trip through the dispatcher would cost as much as the launch
    with torch._C._AutoDispatchBelowAutograd():
        return dequant_matmul.default(x, *arguments)


def _under_autocast(x: Tensor, *arguments: Any) -> Any:
    x = autocast_argument(x)
    with torch._C._ExcludeDispatchKeyGuard(WITHOUT_AUTOCAST):
        return dequant_matmul.default(x, *arguments)


dense_weight = define("_dequantize_tiles", f"({_TILES}, ScalarType dtype) -> Tensor", _dense, _fake_dense)
dequant_matmul = define(
    "dequant_matmul",
    f"(Tensor x, {_TILES}, Tensor? bias=None, bool batch_invariant=False) -> Tensor",
    _product,
    _fake_product,
)
library.impl("dequant_matmul", _differentiable, "Autograd", with_keyset=True)
library.impl("dequant_matmul", _unfused, "FuncTorchDynamicLayerFrontMode")
for _key in AUTOCAST_KEYS.values():
    library.impl("dequant_matmul", _under_autocast, _key.name)
