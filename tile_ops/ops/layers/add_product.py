"""Sums of products, for the operators' own use on real tensors."""

from __future__ import annotations

from functools import lru_cache

import torch

from tile_ops.kernels import add_product as kernels
from tile_ops.ops import tiling, tuning
from tile_ops.ops.gemm.launch import Launch
from tile_ops.ops.gemm.operators import matmul
from tile_ops.ops.layers.rows import example, machine_of

Tensor = torch.Tensor


def add_product(total: Tensor, a: Tensor, b: Tensor, transpose_a: bool = False) -> None:
    """Adds the product of two matrices to `total`."""
    problem = tiling.Problem(1, total.shape[0], total.shape[1], b.shape[0], a.element_size())
    is_aligned = a.shape[1] % 8 == 0 and b.shape[1] % 8 == 0 and total.numel() > 0
    if is_aligned and (chosen := _tiling(problem, machine_of(total))):
        _kernel(a.dtype, total.dtype, transpose_a, chosen)(a, b, total, chosen.workers)
    else:
        total += matmul(a.mT if transpose_a else a, b)


@lru_cache(maxsize=256)
def _tiling(problem: tiling.Problem, machine: tiling.Machine) -> tiling.Tiling | None:
    """None where a separate addition is faster: only Hopper adds whole tiles to memory while it multiplies."""
    if machine.architecture != "sm_90a" or machine.triton or problem.element_bytes != 2:
        return None
    chosen = tiling.choose(problem, machine)
    return None if chosen.splits > 1 or chosen.swap else chosen


tuning.on_change(_tiling.cache_clear)


@lru_cache(maxsize=256)
def _kernel(dtype: torch.dtype, total_dtype: torch.dtype, transpose_a: bool, chosen: tiling.Tiling) -> Launch:
    tensors = example(dtype, 1, 1), example(dtype, 1, 1), example(total_dtype, 1, 1)
    sizes = chosen.tile_m, chosen.tile_n, chosen.tile_k, chosen.stages, chosen.threads
    launch: Launch = kernels.add_product.compile(*tensors, 1, transpose_a, *sizes).launch
    return launch
