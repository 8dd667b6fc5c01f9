"""Runs the GEMMs of the layers on real tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch

from tile_dsl import cdiv
from tile_ops.kernels.gated import gated_product, gated_product_gradient
from tile_ops.ops.gemm.launch import Launch
from tile_ops.ops.layers.rows import as_rows, dtype_of, example, machine_of
from tile_ops.ops.tiling import Machine, Tiling

Tensor = torch.Tensor


def gated_gemm(shape: tuple[int, ...], given: Sequence[Any], keep: bool) -> tuple[Tensor, ...]:
    """The result, of this shape, for `gated_linear`'s arguments. With `keep` the gate and the up projection follow."""
    x, gate_weight, up_weight, gate_bias, up_bias, activation = given
    if 0 in shape:
        return tuple(x.new_empty(shape) for _ in range(3))
    options = x.dtype, dtype_of(gate_bias), dtype_of(up_bias), activation, keep
    launch, workers = _plan(shape, machine_of(x), *options)
    biases = [bias for bias in (gate_bias, up_bias) if bias is not None]
    return tuple([result.resize_(shape) for result in launch(as_rows(x), gate_weight, up_weight, *biases, workers)])


def gated_gradient(gradient: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, ...]:
    found = _gradient_kernel(gate.dtype, activation)(as_rows(gradient), as_rows(gate), as_rows(up))
    return tuple(result.resize_(gate.shape) for result in found)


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


@lru_cache(maxsize=4096)
def _plan(shape: tuple[int, ...], machine: Machine, dtype: torch.dtype, *options: Any) -> tuple[Launch, int]:
    """The kernel for a result of this shape, and its number of blocks."""
    m, n = math.prod(shape[:-1]), shape[-1]
    tiling = _tiling(m, n, dtype.itemsize, machine)
    tiles = cdiv(m, tiling.tile_m) * cdiv(n, tiling.tile_n)
    # As for the plain product: the fewest blocks that need no further wave, or on a CPU one for each tile.
    workers = cdiv(tiles, cdiv(tiles, machine.processors)) if machine.architecture else tiles
    return _kernel(dtype, *options, tiling), workers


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
