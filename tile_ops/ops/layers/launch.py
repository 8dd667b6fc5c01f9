"""Runs the GEMMs of the layers on real tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from tile_dsl import cdiv, next_power_of_2
from tile_dsl.targets import Machine
from tile_ops.kernels import gated
from tile_ops.kernels.activations import ACTIVATIONS
from tile_ops.kernels.gemm import accumulating_gemm
from tile_ops.kernels.tiles import Tile
from tile_ops.ops import tuning
from tile_ops.ops.compiling import Launch, compiled, kind, present, run
from tile_ops.ops.gemm.candidates import FEW_ROWS, cpu_tiling
from tile_ops.ops.gemm.operators import matmul
from tile_ops.ops.gemm.problem import VECTOR_BYTES, Problem, Storage, Tiling
from tile_ops.ops.layers.rows import as_rows
from tile_ops.ops.machine import fewest_workers, machine_of
from tile_ops.ops.tiling import choose_unsplit, with_own_tile

Tensor = torch.Tensor

_ELEMENTWISE_TILE, _ADAPTED_TILE = Tile(8, 256, 0, stages=0, threads=128), Tile(64, 64, 0, stages=2, threads=128)
_GATE_GRADIENT_TILING = Tiling(128, 256, 64, stages=4, threads=256)


def gated_gemm(shape: tuple[int, ...], given: Sequence[Any], keep: bool) -> tuple[Tensor, ...]:
    """The result, of this shape, for `gated_linear`'s arguments. With `keep` the gate and the up projection follow."""
    x, gate_weight, up_weight, gate_bias, up_bias, activation, *adapters = given
    if 0 in shape:
        return tuple(x.new_empty(shape) for _ in range(3))
    tensors = as_rows(x), gate_weight, up_weight, gate_bias, up_bias, *_all_as_rows(adapters)
    launch, workers = _gated_plan(shape, machine_of(x), tuple(map(kind, tensors)), activation, keep)
    return tuple([result.resize_(shape) for result in launch(*present(*tensors), workers)])


def gate_projections(given: Sequence[Any], gradient: Tensor | None, activation: str, gate_first: bool) -> Tensor:
    """For the gate, the up projection and their adapters: the result, or from its `gradient` both of theirs."""
    gate, _, *adapters = given
    shape = *gate.shape[:-1], gate.shape[-1] * (1 if gradient is None else 2)
    if 0 in shape:
        return torch.empty(shape, dtype=gate.dtype, device=gate.device)
    tile = _ADAPTED_TILE if present(*adapters) else _ELEMENTWISE_TILE
    constants = {"tile": tile, "activation": ACTIVATIONS[activation], "gate_half": int(not gate_first)}
    return run(gated.gate_projections, _all_as_rows([*given, gradient]), (), **constants)[0].resize_(shape)


def _all_as_rows(tensors: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple([None if tensor is None else as_rows(tensor) for tensor in tensors])


def gated_gradient(gradient: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, ...]:
    results = gated.gated_gemm_gradient(as_rows(gradient), as_rows(gate), as_rows(up), activation)
    return tuple(result.resize_(gate.shape) for result in results)


def gate_gradient_gemm(gradient: Tensor, weight: Tensor, gate: Tensor, up: Tensor, activation: str) -> list[Tensor]:
    """`gated_gradient` of `gradient @ weight` in one launch; or nothing, where two are better."""
    tensors = as_rows(gradient), weight, as_rows(gate), as_rows(up)
    if not all(each.numel() and each.is_contiguous() and each.data_ptr() % VECTOR_BYTES == 0 for each in tensors):
        return []
    tiling = _gate_gradient_tiling(*tensors[2].shape, len(weight), gate.element_size(), machine_of(gate))
    if tiling is None:
        return []
    results = run(
        gated.gate_gradient_gemm, tensors, (tiling.workers,), tile=tiling.tile, activation=ACTIVATIONS[activation]
    )
    return [result.resize_(gate.shape) for result in results]


@lru_cache(maxsize=256)
def _gate_gradient_tiling(m: int, n: int, k: int, element_bytes: int, machine: Machine) -> Tiling | None:
    """Only a producer loads ahead for an epilogue, whose arithmetic needs two warpgroups."""
    if not machine.has_producer or element_bytes != 2 or n % 8 or k % 8:
        return None
    return with_own_tile(Problem(1, m, n, k, element_bytes), _GATE_GRADIENT_TILING, machine, m * n * element_bytes)


def _gated_tiling(m: int, n: int, element_bytes: int, machine: Machine) -> Tiling:
    """Each tile has two accumulators, so it is half as wide as that of a plain GEMM."""
    if machine.gpu is None:
        return cpu_tiling(m, a_is_k_major=True, b_is_k_major=True)
    if element_bytes == 4:
        return Tiling(64, 64, 16, stages=2, threads=128)
    if machine.copies_operands:
        return Tiling(128 if m > 64 else 64, 64, 32, stages=2, threads=256)
    if machine.has_producer and m <= 2 * FEW_ROWS:  # long runs of each row stream better than more stages
        return Tiling(max(FEW_ROWS, next_power_of_2(m)), 64, 128, 3 if m <= FEW_ROWS else 2, 128, swap=True)
    is_deep = machine.has_wgmma or machine.has_tcgen05
    if m > 64 and 2 * cdiv(m, 128) * cdiv(n, 128) > machine.sms:
        return Tiling(128, 128, 64, 4, threads=256) if is_deep else Tiling(128, 128, 32, 3, threads=256)
    return Tiling(64, 64, 64, stages=8 if is_deep else 3, threads=128)


@lru_cache(maxsize=4096)
def _gated_plan(
    shape: tuple[int, ...], machine: Machine, kinds: tuple[Any, ...], activation: str, keep: bool
) -> tuple[Launch, int]:
    """The kernel for a result of this shape and tensors of these kinds, and its number of blocks."""
    m, n = math.prod(shape[:-1]), shape[-1]
    tiling = _gated_tiling(m, n, kinds[0][1].itemsize, machine)
    if any(kinds[-4:]) and tiling.stages > 3:  # adapters need room, which would else be taken from the stores
        tiling = replace(tiling, stages=tiling.stages - 1)
    tiles = cdiv(m, tiling.tile_m) * cdiv(n, tiling.tile_n)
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
