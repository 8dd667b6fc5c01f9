"""Defines `gated_linear`: activation(linear(x, gate_weight, gate_bias)) * linear(x, up_weight, up_bias)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch

from tile_dsl import cdiv
from tile_ops.kernels.gated import gated_product, gated_product_gradient
from tile_ops.ops.gemm.arguments import ACTIVATIONS
from tile_ops.ops.gemm.gradients import TORCH_ACTIVATIONS
from tile_ops.ops.gemm.launch import Launch
from tile_ops.ops.gemm.operators import linear, matmul
from tile_ops.ops.layers.add_product import add_product
from tile_ops.ops.layers.definition import Gradients, Rule, define, define_private
from tile_ops.ops.layers.rows import as_rows, check_beside, check_input, dtype_of, example, machine_of, refuse
from tile_ops.ops.tiling import Machine, Tiling

Tensor = torch.Tensor

_TENSORS = "Tensor x, Tensor gate_weight, Tensor up_weight"


class _Gated(Rule):
    name = "gated_linear"
    schema = f'({_TENSORS}, Tensor? gate_bias=None, Tensor? up_bias=None, str activation="silu") -> Tensor'

    def fake(self, *given: Any) -> Any:
        return given[0].new_empty(_check(*given))

    def run(self, *given: Any) -> Any:
        return _multiply(given, keep=False)[0]

    def formula(self, *given: Any) -> Any:
        x, gate_weight, up_weight, gate_bias, up_bias, activation = given
        return TORCH_ACTIVATIONS[activation](linear(x, gate_weight, gate_bias)) * linear(x, up_weight, up_bias)

    def forward(self, needs: Sequence[bool], *given: Any) -> tuple[Any, Sequence[Any], Gradients]:
        result, *kept = _with_factors(*given)
        return result, given, kept

    def backward(self, needs: Sequence[bool], given: Sequence[Any], kept: Any, *gradients: Any) -> Gradients:
        x, *weights, _, _, activation = given
        factors = _backward(*gradients, *kept, activation)
        found = [_sum_of_products(*factors, *weights) if needs[0] else None]
        rows = [as_rows(factor) for factor in factors]
        found += [matmul(rows[side].mT, as_rows(x)) if needs[1 + side] else None for side in range(2)]
        return found + [rows[side].sum(0) if needs[3 + side] else None for side in range(2)]

    def autocast_dtype(self, device_type: str) -> torch.dtype | None:
        return torch.get_autocast_dtype(device_type)


def check_activation(activation: str) -> None:
    if activation not in ACTIVATIONS[1:]:
        remedy = f"use one of {', '.join(map(repr, ACTIVATIONS[1:]))}"
        raise refuse(_Gated.name, f"`activation` is {activation!r}", remedy)


def _check(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, gate_bias: Tensor | None, up_bias: Tensor | None, activation: str
) -> tuple[int, ...]:
    """Gives the result's shape."""
    op, dtypes = _Gated.name, (x.dtype,)
    check_input(op, x)
    check_activation(activation)
    *leading, features = x.shape
    columns = gate_weight.shape[0] if gate_weight.dim() else 1
    check_beside(op, x, "gate_weight", gate_weight, (columns, features), dtypes)
    check_beside(op, x, "up_weight", up_weight, (columns, features), dtypes)
    check_beside(op, x, "gate_bias", gate_bias, (columns,), dtypes)
    check_beside(op, x, "up_bias", up_bias, (columns,), dtypes)
    return *leading, columns


def _tiling(m: int, n: int, element_bytes: int, machine: Machine) -> Tiling:
    """Each tile has two accumulators, so it is half as wide as that of a plain product."""
    if not machine.architecture:
        return Tiling(16 if m <= 16 else 128, 128, 128, stages=0, threads=128)
    if element_bytes == 4:
        return Tiling(64, 64, 16, stages=2, threads=128)
    if machine.is_rdna:
        return Tiling(128 if m > 64 else 64, 64, 32, stages=2, threads=256)
    is_hopper = machine.architecture == "sm_90a"
    if m > 64 and 2 * cdiv(m, 128) * cdiv(n, 128) > machine.processors:
        return Tiling(128, 128, 64 if is_hopper else 32, stages=4 if is_hopper else 3, threads=256)
    return Tiling(64, 64, 64, stages=8 if is_hopper else 3, threads=128)


def _multiply(given: Sequence[Any], keep: bool) -> tuple[Tensor, ...]:
    shape = _check(*given)
    x, gate_weight, up_weight, gate_bias, up_bias, activation = given
    if 0 in shape:
        return tuple(x.new_empty(shape) for _ in range(3))
    options = x.dtype, dtype_of(gate_bias), dtype_of(up_bias), activation, keep
    launch, workers = _plan(shape, machine_of(x), *options)
    biases = [bias for bias in (gate_bias, up_bias) if bias is not None]
    return tuple([result.resize_(shape) for result in launch(as_rows(x), gate_weight, up_weight, *biases, workers)])


@lru_cache(maxsize=4096)
def _plan(shape: tuple[int, ...], machine: Machine, dtype: torch.dtype, *options: Any) -> tuple[Launch, int]:
    """The kernel for a result of this shape, and its number of blocks."""
    m, n = math.prod(shape[:-1]), shape[-1]
    tiling = _tiling(m, n, dtype.itemsize, machine)
    tiles = cdiv(m, tiling.tile_m) * cdiv(n, tiling.tile_n)
    # As for the plain product: the fewest blocks that need no further wave, or on a CPU one for each tile.
    workers = cdiv(tiles, cdiv(tiles, machine.processors)) if machine.architecture else tiles
    return _kernel(dtype, *options, tiling), workers


def _run_backward(gradient: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, ...]:
    found = _gradient_kernel(gate.dtype, activation)(as_rows(gradient), as_rows(gate), as_rows(up))
    return tuple(result.resize_(gate.shape) for result in found)


def _run_sum_of_products(grad_gate: Tensor, grad_up: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    total: Tensor = matmul(grad_gate, gate_weight)
    add_product(as_rows(total), as_rows(grad_up), up_weight)
    return total


@cache
def _kernel(dtype: torch.dtype, gate_bias: Any, up_bias: Any, activation: str, keep: bool, tiling: Tiling) -> Launch:
    tensors = *[example(dtype, 1, 1)] * 3, example(gate_bias, 1), example(up_bias, 1)
    sizes = tiling.tile_m, tiling.tile_n, tiling.tile_k, tiling.stages, tiling.threads
    launch: Launch = gated_product.compile(*tensors, 1, activation, keep, *sizes).launch
    return launch


@cache
def _gradient_kernel(dtype: torch.dtype, activation: str) -> Launch:
    launch: Launch = gated_product_gradient.compile(*[example(dtype, 1, 1)] * 3, activation).launch
    return launch


_with_factors = define_private(
    "_gated_linear_with_factors",
    f"({_TENSORS}, Tensor? gate_bias, Tensor? up_bias, str activation) -> (Tensor, Tensor, Tensor)",
    lambda *given: _multiply(given, keep=True),
    lambda *given: tuple(given[0].new_empty(_check(*given)) for _ in range(3)),
)
_backward = define_private(
    "_gated_linear_backward",
    "(Tensor gradient, Tensor gate, Tensor up, str activation) -> (Tensor, Tensor)",
    _run_backward,
    lambda gradient, gate, up, activation: (gate.new_empty(gate.shape), gate.new_empty(gate.shape)),
)
_sum_of_products = define_private(
    "_gated_linear_input_gradient",
    "(Tensor grad_gate, Tensor grad_up, Tensor gate_weight, Tensor up_weight) -> Tensor",
    _run_sum_of_products,
    lambda grad_gate, grad_up, gate_weight, up_weight: grad_gate.new_empty(*grad_gate.shape[:-1], gate_weight.shape[1]),
)
gated_linear = define(_Gated())
