"""Random inputs for kernels, and a comparison that lets a share of the elements differ."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import torch

from tile_dsl.ir.errors import TileError
from tile_dsl.ir.expr import Expr
from tile_dsl.ir.printer import format_expr
from tile_dsl.targets.selection import device_type, resolve_target
from tile_dsl.utils.parameters import KernelParam

__all__ = ["TensorSupplyType", "get_tensor_supply", "is_float8_dtype", "map_torch_type", "torch_assert_close"]

_HOW_TO_SUPPLY = (
    "Pass the arguments yourself: `input_tensors=` to a profiler; `set_autotune_inputs(...)` or `supply_prog=` to "
    "the tuner."
)


class TensorSupplyType(enum.Enum):
    """What fills an input. `Auto` is `Uniform` for floats, and `Integer` for the rest."""

    Integer = 1  # -2 to 2, as far as the dtype goes
    Uniform = 2  # -1 to 1
    Normal = 3  # mean -1, deviation 1
    Randn = 4  # mean 0, deviation 1
    Zero = 5
    One = 6
    Auto = 7


def is_float8_dtype(dtype: torch.dtype) -> bool:
    return str(dtype).startswith("torch.float8")


def map_torch_type(dtype: str) -> torch.dtype:
    """torch's dtype for an element type or its name."""
    found = getattr(torch, {"float8_e4m3": "float8_e4m3fn"}.get(dtype, dtype), None)
    if not isinstance(found, torch.dtype):
        raise TileError(f"torch has no dtype for {dtype!r}.", remedy='Pass a name such as "float16".')
    return found


def get_tensor_supply(
    supply_type: TensorSupplyType = TensorSupplyType.Integer, device: torch.device | str | None = None
) -> Callable[[KernelParam], torch.Tensor]:
    """A function that makes a tensor for one of `kernel.params`, by default on the device of the current target."""
    if not isinstance(supply_type, TensorSupplyType):
        raise TileError(f"{supply_type!r} is not a kind of input.", remedy="Pass one such as TensorSupplyType.Normal.")

    def supply(param: KernelParam) -> torch.Tensor:
        if param.is_scalar():
            raise TileError(f"No value can be made up for the scalar `{param.name}`.", remedy=_HOW_TO_SUPPLY)
        for size in param.shape:
            if isinstance(size, Expr):
                message = f"`{param.name}` cannot be made up, since its size {format_expr(size)} is dynamic."
                raise TileError(message, remedy=_HOW_TO_SUPPLY)
        shape: list[Any] = param.shape
        dtype, where = param.torch_dtype(), device or device_type(resolve_target(None))
        values = _filled(torch.empty(shape, device=where), supply_type, dtype).to(dtype)
        strides: list[Any] = param.strides or [] if isinstance(param, KernelParam) else []
        if not strides or 0 in strides or any(isinstance(stride, Expr) for stride in strides):
            return values
        if tuple(strides) == values.stride():
            return values
        return torch.empty_strided(shape, strides, dtype=dtype, device=where).copy_(values)

    return supply


def _filled(values: torch.Tensor, kind: TensorSupplyType, dtype: torch.dtype) -> torch.Tensor:
    if kind in (TensorSupplyType.Zero, TensorSupplyType.One):
        return values.fill_(kind is TensorSupplyType.One)
    if kind is TensorSupplyType.Integer or not dtype.is_floating_point:
        return values.random_(0, 2) if dtype == torch.bool else values.random_(-2 if dtype.is_signed else 0, 3)
    if kind in (TensorSupplyType.Normal, TensorSupplyType.Randn):
        return values.normal_(-1 if kind is TensorSupplyType.Normal else 0)
    return values.uniform_(-1, 1)


def torch_assert_close(
    tensor_a: torch.Tensor,
    tensor_b: torch.Tensor,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "LHS",
    ref_name: str = "RHS",
) -> bool:
    """Raises AssertionError if `|a - b| > atol + rtol * |b|` for more than `max_mismatched_ratio` of the elements."""
    facts = {"shape": True, "device": check_device, "dtype": check_dtype, "layout": check_layout}
    pairs = {name: (getattr(tensor_a, name), getattr(tensor_b, name)) for name, is_on in facts.items() if is_on}
    if check_stride:
        pairs["stride"] = tensor_a.stride(), tensor_b.stride()
    for name, (left, right) in pairs.items():
        if left != right:
            raise AssertionError(f"{base_name} has the {name} {left}, but {ref_name} has {right}.")
    wide = torch.float32 if all(t.is_floating_point() and t.itemsize <= 4 for t in (tensor_a, tensor_b)) else None
    wide = wide or (torch.complex128 if tensor_a.is_complex() or tensor_b.is_complex() else torch.float64)
    actual, expected = (t.detach().to_dense().to(tensor_a.device, wide) for t in (tensor_a, tensor_b))
    differs = ~torch.isclose(actual, expected, rtol, atol, equal_nan)
    count, allowed = int(differs.sum()), int(differs.numel() * max_mismatched_ratio)
    summary = f"{count} of {differs.numel()} elements differ (rtol {rtol:g}, atol {atol:g}), and {allowed} may."
    if verbose:
        print(summary)
    if count > allowed:
        errors = torch.where(differs, (actual - expected).abs().nan_to_num(torch.inf), -1)
        worst = tuple(int(index) for index in torch.unravel_index(errors.argmax(), errors.shape))
        values = f"{base_name} has {actual[worst].item():g}, and {ref_name} has {expected[worst].item():g}"
        raise AssertionError(f"{summary} The worst is at {worst}: {values}.")
    return True
