"""Chooses tiles and grids from shapes alone, so that a result repeats bit for bit and a call never waits for the GPU.

To try another choice:

    with tiling.overrides["forward"].forced(Tiling(Tile(rows=128, columns=128, stages=2, threads=256))):
        tile_ops.scaled_dot_product_attention(query, key, value)
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from tile_dsl import cdiv, next_power_of_2
from tile_dsl.targets import Architecture, Machine, Rates, Work, launch_cost
from tile_ops.kernels.attention.constants import Tile, Variant
from tile_ops.ops import tuning
from tile_ops.ops.attention import hopper, triton_tiles

DECODE_ROWS = 64
_FEW_ROWS = 16
_WIDTH_STEP = 32
_FULL_ENOUGH = 0.92
_SHORT_KEYS = 1536
_AMPLE_SHARED_BYTES = 160 * 1024  # as an A100 has
_CACHED_BYTES = 24 * 2**20  # of the tensors that blocks share: about half of a large L2 cache
_LEAST_ITERATIONS_PER_SPLIT = 4
_MOST_SPLITS = 128
# Decoding waits for memory, so its time is counted in iterations. Starting and ending a block takes about four.
_DECODING = Rates(math.inf, math.inf, math.inf, iteration_delay=1, block_delay=4)
_SMALL_TILES = ((64, 64, 2), (64, 32, 2), (32, 32, 2), (32, 32, 1), (16, 16, 1), (8, 16, 1))
_PAGE_COLUMNS = (64, 32, 16)


class Tiling(NamedTuple):
    """A persistent grid has a block for each SM. A `together` or `splits` of 0 is left to the rules here."""

    tile: Tile
    persistent: bool = False
    together: int = 0  # heads whose tiles are taken in step
    splits: int = 0  # blocks that share the keys of one sequence, in decoding


class Problem(NamedTuple):
    """`is_heavy` says that a mask or dropout needs registers of its own."""

    variant: Variant
    element_bytes: int
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    is_packed: bool
    is_heavy: bool
    has_slopes: bool
    machine: Machine

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def row_bytes(self) -> int:
        """Of a key and its value."""
        return (self.variant.width + self.variant.value_width) * self.element_bytes

    @property
    def widest(self) -> int:
        return max(self.variant.width, self.variant.value_width)

    @property
    def triton_gpu(self) -> Architecture | None:
        return self.machine.gpu if self.machine.uses_triton else None

    @property
    def has_wgmma(self) -> bool:
        return self.machine.has_wgmma and self.element_bytes == 2 and not self.machine.uses_triton

    @property
    def has_mma(self) -> bool:
        return self.machine.gpu is not None and self.element_bytes == 2 and not self.has_wgmma

    @property
    def bends_scores(self) -> bool:
        """A cap or slopes need registers too, though fewer than a mask."""
        return self.variant.capped or self.has_slopes

    @property
    def is_even(self) -> bool:
        """Whether all tiles take the same time, so that a fixed share of them keeps every SM busy."""
        return not (self.variant.looks_ahead or self.variant.looks_back or self.is_packed)

    @property
    def is_triangle(self) -> bool:
        """Whether tiles grow steadily longer, so that a long one and a short one always add up to the same."""
        return self.variant.looks_ahead and not (self.variant.looks_back or self.is_packed)


overrides = {stage: tuning.Override[Tiling]() for stage in ("forward", "backward", "decode")}


def width(dim: int) -> int:
    return dim + -dim % _WIDTH_STEP


def _settled(stage: str, modelled: Tiling, problem: Problem, key: tuning.Key | None) -> Tiling:
    return overrides[stage].tiling or tuning.choice(key, lambda: _neighbours(stage, modelled, problem)) or modelled


def _neighbours(stage: str, modelled: Tiling, problem: Problem) -> list[Tiling]:
    """What is worth measuring beside the rules' own choice. Tiles that do not fit are refused, and so passed over."""
    tile = modelled.tile
    tiles = [tile, tile._replace(stages=tile.stages + (tile.stages > 0))]
    if stage == "decode":
        counts = [count for count in (1, 2, 4, 8, 16, 32, 64) if count <= cdiv(problem.keys, tile.columns)]
        padded = [tile._replace(rows=_FEW_ROWS)] if problem.machine.gpu is None and tile.rows < _FEW_ROWS else []
        splits = (Tiling(each, splits=count) for each in (tile, *padded) for count in counts)
        return [*map(Tiling, tiles + padded), *splits]
    if stage == "forward" and problem.has_wgmma:  # a warpgroup for each 64 rows
        sizes = ((128, 128), (128, 64), (192, 128), (192, 64), (256, 64), (64, 128), (64, 64))
        tiles += [Tile(rows, columns, stages=2, threads=2 * rows) for rows, columns in sizes]
        tiles.append(_forward_tile(problem)._replace(stages=3))
        return [modelled, *(Tiling(each, persistent) for each in tiles for persistent in (True, False))]
    tiles += [tile._replace(rows=rows) for rows in (tile.rows // 2, tile.rows * 2) if 16 <= rows <= 128]
    tiles += [tile._replace(columns=size) for size in (tile.columns // 2, tile.columns * 2) if 16 <= size <= 128]
    if stage == "backward" and problem.has_wgmma and problem.widest <= 64:
        tiles += [Tile(128, 128, stages=3, threads=256), Tile(128, 64, stages=2, threads=256)]
    return [modelled, *map(Tiling, tiles)]


def forward(problem: Problem, key: tuning.Key | None = None) -> Tiling:
    tile = _forward_tile(problem)
    # A persistent block loads its next tile under this one's end; but fixed shares of pairs can leave SMs idle.
    waves = problem.batch * problem.heads * cdiv(problem.queries, tile.rows) / (2 * problem.machine.sms)
    pairs_fill = problem.is_triangle and waves >= _FULL_ENOUGH * math.ceil(waves)
    modelled = Tiling(tile, problem.has_wgmma and (problem.is_even or pairs_fill))
    is_plain = (problem.is_even or problem.is_triangle) and not (problem.is_heavy or problem.bends_scores)
    if problem.has_wgmma and is_plain and problem.widest <= hopper.WIDEST:
        sizes = problem.batch * problem.heads, problem.queries, problem.keys, problem.widest
        modelled = Tiling(*hopper.fastest(*sizes, problem.is_triangle, problem.machine.sms))
    chosen = _settled("forward", modelled, problem, key)
    heads = max(1, _CACHED_BYTES // (problem.keys * problem.row_bytes)) * problem.group
    return chosen._replace(together=min(chosen.together or heads, problem.batch * problem.heads))


def _forward_tile(problem: Problem) -> Tile:
    if gpu := problem.triton_gpu:
        is_plain = not (problem.bends_scores or problem.is_packed)
        return triton_tiles.forward(gpu, problem.widest, problem.element_bytes, problem.is_heavy, is_plain)
    if problem.has_mma and problem.widest <= 128:
        return _mma_forward_tile(problem)
    if problem.has_mma:
        return Tile(64, 32, stages=2, threads=128)
    if not problem.has_wgmma:
        return _small_tile(problem, score_tiles=2)
    if problem.widest > 128 or problem.is_heavy:
        return Tile(128, 64, stages=2, threads=256)
    # Short sequences spend their time starting and ending tiles, which a fourth warpgroup hides best.
    if problem.widest <= 64 and problem.keys <= _SHORT_KEYS and -problem.queries % 256 <= problem.queries // 8:
        return Tile(256, 64, stages=2, threads=512)
    # A third warpgroup gains about a sixth, unless its rows are mostly padding.
    if problem.widest <= 64 and cdiv(problem.queries, 192) * 192 <= 1.15 * cdiv(problem.queries, 128) * 128:
        return Tile(192, 64 if problem.bends_scores else 128, stages=2, threads=384)
    return Tile(128, 128, stages=2, threads=256)


def _mma_forward_tile(problem: Problem) -> Tile:
    """The largest that fit the registers. With 32 rows to a warp, each key that it loads is used twice."""
    if problem.is_heavy:
        return Tile(64, 64, stages=2, threads=128)
    if problem.machine.shared_bytes < _AMPLE_SHARED_BYTES:
        return Tile(128, 64, stages=2, threads=128 if problem.widest <= 64 else 256)
    # At head size 128, two blocks of 48 columns also fit in an SM's shared memory.
    columns = 48 if problem.widest > 64 else 64 if problem.bends_scores else 128
    return Tile(128, columns, stages=2, threads=128)


def backward(problem: Problem, key: tuning.Key | None = None) -> Tiling:
    # With narrow heads there is room to load a persistent block's next keys under the end of its last.
    is_short = problem.has_wgmma and problem.keys <= _SHORT_KEYS and not problem.is_packed
    is_persistent = is_short and problem.widest <= 96 and (problem.is_even or problem.keys <= 512)
    chosen = _settled("backward", Tiling(_backward_tile(problem), is_persistent), problem, key)
    shared_by_blocks = problem.queries * problem.group * (problem.row_bytes + 4 * problem.variant.width)
    heads = max(1, _CACHED_BYTES // shared_by_blocks)
    return chosen._replace(together=min(chosen.together or heads, problem.batch * problem.key_heads))


def _backward_tile(problem: Problem) -> Tile:
    if gpu := problem.triton_gpu:
        is_heavy = problem.is_heavy or (gpu.has_tcgen05 and problem.variant.capped)
        return triton_tiles.backward(gpu, problem.widest, problem.element_bytes, is_heavy)
    if problem.has_mma and problem.widest <= 128:
        return Tile(32, 128 if problem.widest <= 64 else 64, stages=2, threads=256)  # the largest that never spill
    if not problem.has_wgmma:
        return _small_tile(problem, score_tiles=4)
    if problem.widest > 128:
        return Tile(64, 64, stages=2, threads=256)
    is_light = problem.widest <= 64 and not (problem.is_heavy or problem.bends_scores)
    is_ragged = problem.queries <= 512 and -problem.queries % 128 >= 64
    return Tile(128 if is_light and not is_ragged else 64, 128, stages=2, threads=256)


def backward_variant(problem: Problem) -> Variant:
    """Where two warpgroups share the columns of dK and dV, each half must be a whole number of swizzle atoms."""
    variant = problem.variant
    if not problem.has_wgmma or problem.widest <= 128:
        return variant
    return variant._replace(width=next_power_of_2(variant.width), value_width=next_power_of_2(variant.value_width))


def has_all_keys(problem: Problem, tile: Tile) -> bool:
    """Whether one block of the backward pass has the whole of dQ, which then needs no sum."""
    return problem.has_wgmma and not problem.is_packed and problem.keys <= tile.columns and problem.widest <= 128


def query_gradient(problem: Problem, tile: Tile, in_order: bool) -> Tile | None:
    """The tile of the kernel that sums dQ in order, or None if a backward kernel with `tile` is to use atomics."""
    if gpu := problem.triton_gpu:
        return triton_tiles.query_gradient(gpu, problem.widest, problem.element_bytes, problem.is_heavy)
    # Atomics cost more than two further matmuls on a CPU, and with the few keys in a tile of wide heads.
    if not in_order and problem.machine.gpu and problem.widest <= 128:
        return None
    if problem.has_wgmma:
        return Tile(128, 64 if problem.widest <= 128 else 32, stages=2, threads=256)
    return tile


def decode(problem: Problem, page: int, splits: int, key: tuning.Key | None = None) -> Tiling:
    """`page` is 0 unless the cache is paged; `splits` is 0 unless the caller chose it."""
    chosen = _settled("decode", Tiling(_decode_tile(problem, page)), problem, None if splits else key)
    tile = chosen.tile
    blocks = problem.batch * problem.key_heads * cdiv(problem.queries * problem.group, tile.rows)
    iterations = cdiv(problem.keys, tile.columns)
    return chosen._replace(
        splits=min(splits or chosen.splits or _splits(problem.machine, blocks, iterations), _MOST_SPLITS)
    )


def _decode_tile(problem: Problem, page: int) -> Tile:
    if gpu := problem.triton_gpu:
        tile = triton_tiles.decode(gpu, problem.widest, problem.element_bytes, problem.queries * problem.group)
    elif problem.has_wgmma and problem.queries * problem.group > DECODE_ROWS:
        tile = Tile(2 * DECODE_ROWS, 64, stages=2, threads=256)
    elif problem.has_wgmma:
        tile = Tile(DECODE_ROWS, 64, stages=2, threads=128)
    else:
        tile = _small_tile(problem, score_tiles=2)
        is_exact = problem.machine.gpu is None and problem.queries == 1  # a CPU pays for every row, used or not
        tile = tile._replace(rows=min(tile.rows, _FEW_ROWS, problem.group if is_exact else _FEW_ROWS))
    # A tile that lies within one page is one copy.
    columns = next((size for size in _PAGE_COLUMNS if size <= tile.columns and page % size == 0), tile.columns)
    return tile._replace(columns=columns, stages=tile.stages * tile.columns // columns)


@lru_cache(maxsize=1024)
def _splits(machine: Machine, blocks: int, iterations: int) -> int:
    """The fewest splits that fill whole waves of blocks about as well as any number would."""
    resident = 1 if machine.gpu is None else 2
    most = min(iterations // _LEAST_ITERATIONS_PER_SPLIT, _MOST_SPLITS, 8 * resident * machine.sms // blocks)
    counts = range(1, max(1, most) + 1)
    works = (Work(blocks * count, resident, cdiv(iterations, count)) for count in counts)
    times = [launch_cost(work, _DECODING, machine.sms).cycles for work in works]
    good_enough = 1.05 * min(times)
    return next(count for count, time in zip(counts, times, strict=True) if time <= good_enough)


def _small_tile(problem: Problem, score_tiles: int) -> Tile:
    """The largest tile that fits, where matmuls take all their operands from shared memory."""
    if problem.machine.gpu is None:
        return Tile(64, 64, stages=0, threads=128)
    for rows, columns, stages in _SMALL_TILES:
        operands = max(rows + stages * columns, columns + stages * rows) * problem.row_bytes
        if operands + score_tiles * rows * columns * 4 <= problem.machine.shared_bytes:
            break
    return Tile(rows, columns, stages, threads=256 if rows * problem.widest >= 64 * 64 else 128)


def workers(problem: Problem, tiling: Tiling, items: int) -> int:
    resident = hopper.resident_blocks(tiling.tile, problem.widest) if problem.has_wgmma else 1
    return min(items, problem.machine.sms * resident) if tiling.persistent else items
