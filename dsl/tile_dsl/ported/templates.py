"""Tile sizes to try for a matmul, in the form that TileLang's `carver` gives them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

from tile_dsl.frontend.values import ScalarType
from tile_dsl.math import cdiv
from tile_dsl.ported.devices import CUDA

_SIDES, _DEPTH_BYTES = (32, 64, 128, 256), (64, 128)
_MOST_ACCUMULATORS = 128 * 256


class NoRasterization:
    """Blocks run in the grid's own order."""


class Rasterization2DColumn:
    """Blocks run in panels: see `T.use_swizzle`."""


@dataclass(frozen=True)
class Hint:
    """The tiles of a block and of a warp, the step along K, and the stages."""

    block: list[int]
    warp: list[int]
    rstep: list[int]
    pipeline_stage: int
    rasterization_plan: type


@dataclass(frozen=True)
class MatmulTemplate:
    M: int
    N: int
    K: int
    trans_A: bool = False
    trans_B: bool = True
    in_dtype: Any = "float16"
    out_dtype: Any = "float16"
    accum_dtype: Any = "float16"
    with_bias: bool = False
    arch: CUDA | None = None

    def with_arch(self, arch: CUDA) -> MatmulTemplate:
        return replace(self, arch=arch)

    def equivalent_function(self) -> MatmulTemplate:
        """The template itself, which is all that describes the matmul here."""
        return self

    def recommend_hints(self, topk: int = 10) -> list[Hint]:
        """Those whose busiest multiprocessor has the least to load and multiply come first."""
        arch, size = self.arch or CUDA(), ScalarType(self.in_dtype).bytes
        ranked = []
        for rows, columns, depth, stages in itertools.product(_SIDES, _SIDES, _DEPTH_BYTES, (3, 2)):
            if rows * columns <= _MOST_ACCUMULATORS and (rows + columns) * depth * stages <= arch.max_smem_usage:
                waves = cdiv(cdiv(self.M, rows) * cdiv(self.N, columns), arch.compute_max_core)
                warps = 8 if rows * columns > _MOST_ACCUMULATORS // 2 else 4
                order = Rasterization2DColumn if waves > 1 else NoRasterization
                hint = Hint([rows, columns], [rows * 2 // warps, columns // 2], [depth // size], stages, order)
                ranked.append((waves * max(rows * columns, 64 * (rows + columns)), -depth, hint))
        return [hint for *_, hint in sorted(ranked, key=lambda entry: entry[:2])[:topk]]
