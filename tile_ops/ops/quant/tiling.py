"""Lists the tilings of the quantised GEMMs for the cost model to rank. Nothing is timed unless tuning is asked for.

To try another choice, for `dequant_matmul` or for `scaled_mm`:

    with tiling.forced(Tiling(tile_m=16, tile_n=128, tile_k=256, stages=3, threads=256, splits=2)):
        layer(x)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch

from tile_dsl import cdiv
from tile_dsl.targets import Architecture, Machine, Work, launch_cost
from tile_ops.kernels.quant.codes import BITS, TABLE_COPIES, TABLES, TILE_COLUMNS, TILE_ROWS
from tile_ops.kernels.quant.matmul import FEW_TOKENS, Unpacking
from tile_ops.kernels.tiles import Tile
from tile_ops.ops import tuning
from tile_ops.quant.tiles import Layout


@dataclass(frozen=True)
class Tiling:
    """Tokens, outputs and inputs of one iteration. Weights are unpacked `slice_k` inputs at a time, or with 0 all."""

    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    threads: int
    splits: int = 1
    slice_k: int = 0

    @property
    def tile(self) -> Tile:
        return Tile(self.tile_m, self.tile_n, self.tile_k, self.stages, self.threads, self.splits > 1)


# Outputs, inputs, stages and threads. Seven warps suit the many layers whose width is a multiple of 7.
_FEW_TOKEN_TILES = ((64, 256, 3, 128), (64, 512, 2, 128), (128, 256, 4, 256), (224, 256, 4, 224), (256, 256, 3, 512))
_WGMMA = (
    *(
        Tiling(tokens, outputs, inputs, stages, threads, slice_k=128)
        for tokens in (8, 16, 32)
        for outputs, inputs, stages, threads in _FEW_TOKEN_TILES
        if tokens <= 16 or (outputs % 64 == 0 and inputs == 256)
    ),
    Tiling(64, 64, 128, stages=4, threads=128),
    Tiling(64, 128, 128, stages=4, threads=256),
    Tiling(64, 256, 256, stages=3, threads=512, slice_k=128),
    Tiling(128, 128, 128, stages=4, threads=256),
    Tiling(256, 128, 128, stages=4, threads=256, slice_k=64),
)
_WGMMA_SCALED = (
    Tiling(128, 256, 128, stages=4, threads=256),
    Tiling(128, 128, 128, stages=6, threads=256),
    Tiling(64, 64, 128, stages=8, threads=128),
)
_MMA = (
    Tiling(16, 64, 128, stages=3, threads=128),
    Tiling(64, 64, 128, stages=2, threads=128),
    Tiling(128, 128, 128, stages=2, threads=256, slice_k=64),
)
_TCGEN05 = (  # with no slices, since Triton cannot pipeline two matmuls into one accumulator there
    *_MMA[:2],
    Tiling(128, 128, 128, stages=3, threads=256),
    Tiling(256, 128, 128, stages=2, threads=256),
)
_TCGEN05_SCALED = (Tiling(128, 128, 128, stages=4, threads=256), Tiling(64, 64, 128, stages=6, threads=128))
_RDNA = (
    Tiling(16, 64, 128, stages=2, threads=128),
    Tiling(64, 64, 128, stages=2, threads=256, slice_k=64),
    Tiling(128, 64, 128, stages=2, threads=256, slice_k=64),
)
# With up to four tokens a CPU unpacks straight into dot products, and one tile of rows keeps its reads in order.
_CPU_FEW_TOKENS = tuple(Tiling(tokens, TILE_ROWS, 128, stages=0, threads=128) for tokens in (1, 2, 4))
_CPU = tuple(Tiling(tokens, outputs, 128, stages=0, threads=128) for outputs in (96, 64) for tokens in (8, 16, 32, 128))
_SPLITS = (1, 2, 4, 8)
_BUSY_ENOUGH = 0.8
_NARROWEST = 64
_FEWEST_TOKENS = 16
_LEAST_DEEP_ITERATIONS = 8
_LEAST_DEPTH_PER_SPLIT = 512
_INVARIANT_TOKENS, _CPU_INVARIANT_TOKENS = 64, 16
_SPARE_SHARED_BYTES = 4096  # for barriers and alignment
_FIRST_ITERATION_WEIGHTS = 150  # loaded and unpacked in a cycle, before the pipeline is full
_THREADS_TO_HIDE_LATENCY = 240
_PARTIAL_SUM_BYTES = 16 / 3  # written and read back in float32, partly in the cache

_override = tuning.Override[Tiling]()
forced = _override.forced


def for_weights(
    m: int,
    k: int,
    layout: Layout,
    machine: Machine,
    batch_invariant: bool,
    key: tuning.Key | None = None,
    weights: int = 1,
    seam: int = 0,
    head: int = 1,
) -> Tiling:
    """Of `dequant_matmul`. A batch-invariant one is the same for any `m`, so each row is summed in one order.

    A block takes the same rows of so many `weights`. The tile's width divides `seam` and is a multiple of `head`.
    """
    m, n = _INVARIANT_TOKENS if batch_invariant else m, layout.out_features
    splits = [count for count in _SPLITS if count == 1 or k >= count * _LEAST_DEPTH_PER_SPLIT]
    if weights > 1 and cdiv(n, _NARROWEST) >= _BUSY_ENOUGH * machine.sms:
        splits = [1]  # every SM has a block, so the second launch is spared
    shapes = _shapes(layout.format, layout.span, layout.scale_dtype, machine, weights)
    shapes = [shape for shape in shapes if fits_heads(shape, seam, head)]

    def ranked() -> list[Tiling]:
        tilings = [_split(shape, count) for shape in shapes for count in splits]
        return sorted(tilings, key=lambda tiling: _cycles(m, n, k, BITS[layout.format], tiling, machine))

    if machine.gpu is None:
        tokens = _CPU_INVARIANT_TOKENS if batch_invariant else min(m, _CPU[-1].tile_m)
        best = next(shape for shape in shapes if shape.tile_m >= tokens)
    elif m <= FEW_TOKENS and machine.has_wgmma and not machine.uses_triton:
        tokens = min(shape.tile_m for shape in shapes if shape.tile_m >= m)
        fitting = [shape for shape in shapes if shape.tile_m == tokens]
        if weights > 1 and tokens <= _FEWEST_TOKENS:  # each stage is as deep as two
            fitting = [replace(fitting[0], stages=max(2, fitting[0].stages - 1))]
        best = _streaming(n, k, fitting, splits, machine.sms)
    else:
        best = ranked()[0]
    return _override.tiling or tuning.choice(None if batch_invariant else key, lambda: [best, *ranked()]) or best


def fits_heads(tiling: Tiling, seam: int, head: int) -> bool:
    return seam % tiling.tile_n == 0 and tiling.tile_n % head == 0


def for_segments(tokens: int, element_bytes: int, layout: Layout, machine: Machine) -> Tiling:
    """Of experts that each have up to so many tokens in a tile. For a few, two blocks on an SM beat more stages."""
    shapes = [
        each for each in _shapes(layout.format, layout.span, layout.scale_dtype, machine) if each.tile_m >= tokens
    ]
    width = 64 if tokens < FEW_TOKENS and not machine.has_producer else 128
    best = min(shapes, key=lambda shape: (shape.tile_m, abs(shape.tile_n - width)))
    if machine.has_producer:  # which loads the next tile meanwhile, so that the result needs room of its own
        return replace(best, stages=max(2, best.stages - (2 if tokens < FEW_TOKENS else 1)))
    is_large = machine.gpu is not None and element_bytes == 4 and tokens >= FEW_TOKENS
    return replace(best, stages=1) if is_large else best


def unpacking_for(chosen: Tiling, layout: Layout, dtype: torch.dtype, has_shifts: bool, machine: Machine) -> Unpacking:
    slice_k = chosen.slice_k or chosen.tile_k
    use_pairs = machine.gpu is not None and not machine.uses_triton and dtype != torch.float32
    # Scaling the accumulator after each span then takes fewer operations than scaling pairs of weights.
    scale_accumulator = slice_k == layout.span and 2 * chosen.tile_m < layout.span and not has_shifts
    return Unpacking(layout.format, layout.span, layout.scale_dtype, slice_k, use_pairs, scale_accumulator)


def _streaming(n: int, k: int, shapes: list[Tiling], splits: list[int], sms: int) -> Tiling:
    """Wide tiles reload the tokens least, if they keep the SMs busy. Else narrow ones do, two on each."""

    def busy_share(shape: Tiling) -> float:
        waves: int = cdiv(cdiv(n, shape.tile_n), sms)
        return n / (shape.tile_n * sms * waves)

    narrowest = min(shape.tile_n for shape in shapes)
    if wide := [shape for shape in shapes if shape.tile_n > narrowest and busy_share(shape) >= _BUSY_ENOUGH]:
        return max(wide, key=lambda shape: (busy_share(shape), shape.tile_n))
    count = max((count for count in splits if count * cdiv(n, narrowest) <= 2 * sms), default=1)
    narrow = [shape for shape in shapes if shape.tile_n == narrowest]
    deep = [shape for shape in narrow if shape.tile_k * count * _LEAST_DEEP_ITERATIONS <= k]
    return _split((deep or narrow[:1])[-1], count)


@cache
def _shapes(format: str, span: int, scale_dtype: str, machine: Machine, weights: int = 1) -> Sequence[Tiling]:
    if machine.gpu is None:
        return [*(replace(shape, slice_k=span) for shape in _CPU_FEW_TOKENS), *_CPU]
    if machine.uses_triton:
        return _TCGEN05 if machine.has_tcgen05 else _RDNA if machine.copies_operands else _MMA
    bits, has_table, shapes = BITS[format], format in TABLES, []
    weight_bytes = weights * (bits / 8 + (getattr(torch, scale_dtype).itemsize + 1) / span)
    room = machine.shared_bytes - _SPARE_SHARED_BYTES - (1024 * TABLE_COPIES if has_table else 0)
    for shape in _WGMMA if machine.has_wgmma else _MMA:
        if bits == 8 and shape.tile_k > TILE_COLUMNS:  # iterations of the same size in bytes
            shape = replace(shape, tile_k=shape.tile_k // 2, stages=shape.stages + 1)
        tokens = shape.tile_m * (shape.tile_k if shape.tile_m <= FEW_TOKENS else shape.slice_k or shape.tile_k)
        stages = min(shape.stages, int(room // (shape.tile_n * shape.tile_k * weight_bytes + 2 * tokens)))
        # mma.sync loads the tokens into registers, which competes with a table's look-ups.
        if stages >= 2 and not (has_table and shape.tile_n % 64):
            shapes.append(replace(shape, stages=stages))
    return shapes


@cache
def _split(shape: Tiling, splits: int) -> Tiling:
    """Remembered, since `replace` takes as long as the cost model."""
    return replace(shape, splits=splits)


def _cycles(m: int, n: int, k: int, bits: int, tiling: Tiling, machine: Machine) -> float:
    rates, sms = (machine.gpu or Architecture).unpacking_rates, machine.sms  # a CPU has no figures of its own
    tiles = cdiv(m, tiling.tile_m) * cdiv(n, tiling.tile_n) * tiling.splits
    weights = tiling.tile_n * cdiv(k, tiling.tile_k * tiling.splits) * tiling.tile_k
    utilisation = min(1, cdiv(tiles, sms) * tiling.threads / _THREADS_TO_HIDE_LATENCY) ** 0.5
    work = Work(
        tiles,
        multiplies=weights * tiling.tile_m,
        operations=weights * bits / 4 / utilisation,
        memory_bytes=n * k * bits / 8,
        startup_cycles=tiling.tile_n * tiling.tile_k / _FIRST_ITERATION_WEIGHTS,
    )
    cycles = launch_cost(work, rates, sms).cycles
    if tiling.splits > 1:
        cycles += launch_cost(Work(0, memory_bytes=_PARTIAL_SUM_BYTES * tiling.splits * m * n), rates, sms).cycles
    return cycles


def for_scaled(m: int, n: int, machine: Machine, key: tuning.Key | None = None) -> Tiling:
    """Of `scaled_mm`."""
    gpu, shapes = machine.gpu, list[Tiling]()
    if gpu is None:
        best = Tiling(128, 128, 128, stages=0, threads=128)
    elif machine.copies_operands:
        best = Tiling(32, 64, 128, stages=2, threads=256)
    elif machine.has_tcgen05:
        shapes += _TCGEN05_SCALED
        rates = gpu.tcgen05_rates._replace(block_delay=0, launch_delay=0)
        best = min(shapes, key=lambda tiling: launch_cost(_steady_work(m, n, tiling), rates, machine.sms).cycles)
    elif not gpu.has_wgmma:
        best = Tiling(64, 64, 128, stages=2, threads=128)
    else:
        # Triton has no way to add to a part of a block, as the widest tile does.
        shapes += _WGMMA_SCALED[1:] if machine.uses_triton else _WGMMA_SCALED
        rates = gpu.mma_rates._replace(block_delay=0, launch_delay=0)
        best = min(shapes, key=lambda tiling: launch_cost(_steady_work(m, n, tiling), rates, machine.sms).cycles)

    def candidates() -> list[Tiling]:
        resized = [replace(best, tile_m=rows) for rows in (64, 128)]
        return [best, *shapes, *resized, replace(best, stages=best.stages - (best.stages > 2))]

    return _override.tiling or tuning.choice(key, candidates) or best


def _steady_work(m: int, n: int, tiling: Tiling) -> Work:
    """For one element of K, in the midst of the mainloop. A multiply of 8 bits counts as half of one of 16."""
    tiles, loaded_bytes = cdiv(m, tiling.tile_m) * cdiv(n, tiling.tile_n), min(m, tiling.tile_m) + tiling.tile_n
    return Work(tiles, multiplies=tiling.tile_m * tiling.tile_n / 2, loaded_bytes=loaded_bytes)
