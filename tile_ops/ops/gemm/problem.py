"""What the GEMM's tiles are chosen for, and what a choice consists of."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tile_dsl import cdiv
from tile_ops.kernels.gemm import Stream
from tile_ops.kernels.tiles import Tile

LINE_BYTES = 128  # of the cache
VECTOR_BYTES = 16


@dataclass(frozen=True)
class Tiling:
    """`workers` blocks run; 0 leaves their number to the model. About `splits` share each tile of the last wave.

    `swap` and `lanes` are as in `Tile`.
    """

    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    threads: int
    splits: int = 1
    workers: int = 0
    swap: bool = False
    lanes: int = field(default=0, metadata={"recorded": False})

    @property
    def tile(self) -> Tile:
        """The part that a kernel is compiled for."""
        sizes = self.tile_m, self.tile_n, self.tile_k
        return Tile(*sizes, self.stages, self.threads, self.splits > 1, self.swap, self.lanes)

    def shared_bytes(self, element_bytes: int) -> int:
        return self.stages * (self.tile_m + self.tile_n) * self.tile_k * element_bytes


class Storage(NamedTuple):
    """How an operand lies in memory. Its rows start at multiples of `alignment` bytes, which is a line at most."""

    is_k_major: bool
    alignment: int = LINE_BYTES

    @property
    def is_aligned(self) -> bool:
        return self.alignment >= VECTOR_BYTES


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    element_bytes: int
    a: Storage = Storage(is_k_major=True)
    b: Storage = Storage(is_k_major=False)
    allows_tf32: bool = False
    has_long_epilogue: bool = False  # one that takes many instructions and registers, as GELU or a load does
    seam: int = 0  # if B is several matrices, what the tile's width must divide
    head: int = 1  # and what it must be a multiple of

    def tiles(self, tiling: Tiling) -> int:
        per_matrix: int = cdiv(self.m, tiling.tile_m) * cdiv(self.n, tiling.tile_n)
        return self.batch * per_matrix

    def iterations(self, tiling: Tiling) -> int:
        return max(-(-self.k // tiling.tile_k), 1)

    def stream(self, tiling: Tiling) -> Stream:
        """Where there are blocks enough, all tiles are cut at the same places, so that blocks share operands."""
        tiles, iterations = self.tiles(tiling), self.iterations(tiling)
        rest = tiles % tiling.workers
        share = max(cdiv(rest * iterations, tiling.workers), cdiv(iterations, tiling.splits))
        parts = cdiv(iterations, share)
        return Stream(tiles - rest, parts * share if rest * parts <= tiling.workers else iterations, share)
