"""Runs the GEMMs of the layers on real tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from tile_dsl import cdiv
from tile_dsl.targets import Machine
from tile_ops.kernels import gated
from tile_ops.kernels.activations import ACTIVATIONS
from tile_ops.kernels.gemm import accumulating_gemm
from tile_ops.ops import tuning
from tile_ops.ops.compiling import Launch, compiled
from tile_ops.ops.gemm.candidates import cpu_tiling
from tile_ops.ops.gemm.operators import matmul
from tile_ops.ops.gemm.problem import Problem, Storage, Tiling
from tile_ops.ops.layers.rows import as_rows, dtype_of
from tile_ops.ops.machine import fewest_workers, machine_of
from tile_ops.ops.tiling import choose_unsplit

Tensor = torch.Tensor


def gated_gemm(shape: tuple[int, ...], given: Sequence[Any], keep: bool) -> tuple[Tensor, ...]:
    """The result, of this shape, for `gated_linear`'s arguments. With `keep` the gate and the up projection follow."""
    x, gate_weight, up_weight, gate_bias, up_bias, activation = given
    if 0 in shape:
        return tuple(x.new_empty(shape) for _ in range(3))
    bias_dtypes = dtype_of(gate_bias), dtype_of(up_bias)
    launch, workers = _gated_plan(shape, machine_of(x), x.dtype, bias_dtypes, activation, keep)
    biases = [bias for bias in (gate_bias, up_bias) if bias is not None]
    return tuple([result.resize_(shape) for result in launch(as_rows(x), gate_weight, up_weight, *biases, workers)])


def gated_gradient(gradient: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, ...]:
    results = gated.gated_gemm_gradient(as_rows(gradient), as_rows(gate), as_rows(up), activation)
    return tuple(result.resize_(gate.shape) for result in results)


def _gated_tiling(m: int, n: int, element_bytes: int, machine: Machine) -> Tiling:
    """Each tile has two accumulators, so it is half as wide as that of a plain GEMM."""
    if machine.gpu is None:
        return cpu_tiling(m, a_is_k_major=True, b_is_k_major=True)
    if element_bytes == 4:
        return Tiling(64, 64, 16, stages=2, threads=128)
    if machine.copies_operands:
        return Tiling(128 if m > 64 else 64, 64, 32, stages=2, threads=256)
    is_deep = machine.has_wgmma or machine.has_tcgen05
    if m > 64 and 2 * cdiv(m, 128) * cdiv(n, 128) > machine.sms:
        return Tiling(128, 128, 64, 4, threads=256) if is_deep else Tiling(128, 128, 32, 3, threads=256)
    return Tiling(64, 64, 64, stages=8 if is_deep else 3, threads=128)


@lru_cache(maxsize=4096)
def _gated_plan(
    shape: tuple[int, ...], machine: Machine, dtype: torch.dtype, biases: tuple[Any, Any], activation: str, keep: bool
) -> tuple[Launch, int]:
    """The kernel for a result of this shape and biases of these dtypes, and its number of blocks."""
    m, n = math.prod(shape[:-1]), shape[-1]
    tiling = _gated_tiling(m, n, dtype.itemsize, machine)
    tiles = cdiv(m, tiling.tile_m) * cdiv(n, tiling.tile_n)
    kinds = (2, dtype), (2, dtype), (2, dtype), *(bias and (1, bias) for bias in biases)
    launch = compiled(gated.gated_gemm, kinds, 1, activation=ACTIVATIONS[activation], keep=keep, tile=tiling.tile)
    return launch, tiles if machine.gpu is None else fewest_workers(tiles, machine.sms)


def add_matmul(total: Tensor, a: Tensor, b: Tensor, transpose_a: bool = False) -> None:
    """Adds `a @ b` to the matrix `total`."""
    problem = Problem(1, total.shape[0], total.shape[1], b.shape[0], a.element_size(), Storage(not transpose_a))
    is_aligned = a.shape[1] % 8 == 0 and b.shape[1] % 8 == 0 and total.numel() > 0
    if is_aligned and (tiling := _accumulating_tiling(problem, machine_of(total))):
        kinds = (2, a.dtype), (2, a.dtype), (2, total.dtype)
        compiled(accumulating_gemm, kinds, 1, transpose_a=transpose_a, tile=tiling.tile)(a, b, total, tiling.workers)
    else:
        total += matmul(a.mT if transpose_a else a, b)


@lru_cache(maxsize=256)
def _accumulating_tiling(problem: Problem, machine: Machine) -> Tiling | None:
    """None where a separate addition is faster: only TMA adds whole tiles to memory while the mainloop runs."""
    if machine.gpu is None or not machine.gpu.has_tma or machine.uses_triton or problem.element_bytes != 2:
        return None
    tiling = choose_unsplit(problem, machine)
    return tiling if tiling.splits == 1 and 2 * problem.tiles(tiling) > machine.sms else None


tuning.on_change(_accumulating_tiling.cache_clear)
