"""Runs the experts' kernels on real tensors. Tiles depend on shapes alone, since the host never sees the routing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from tile_dsl import cdiv, next_power_of_2
from tile_dsl.targets import Machine
from tile_ops.kernels.experts import gates, gemm, quantized, routing
from tile_ops.kernels.experts.gates import Gate
from tile_ops.kernels.quant.codes import TILE_ROWS
from tile_ops.kernels.tiles import Tile
from tile_ops.ops.compiling import run
from tile_ops.ops.gemm.candidates import FEW_ROWS, cpu_tiling
from tile_ops.ops.machine import machine_of
from tile_ops.ops.quant import tiling
from tile_ops.quant.tiles import parse_layout

Tensor = torch.Tensor

_EPILOGUE_BYTES = 32 * 1024
_TALL = 128  # rows of the largest tiles
_MANY_PAIRS = 65536  # from which the widest blocks sort faster
_FEW_PAIRS = 1024  # which one narrow tile of the sort takes in a few steps


class Routing(NamedTuple):
    """See `kernels/experts/routing.py`."""

    ends: Tensor
    tiles: Tensor
    pairs: Tensor
    tokens: Tensor
    slots: Tensor


class Rows(NamedTuple):
    """A grouped GEMM's `slots` rows, in tiles of `height`: those of `tiles`, or else one for each pair of `choices`."""

    slots: int
    height: int
    tiles: Tensor | None
    choices: Tensor | None = None

    def most_tiles(self, experts: int) -> int:
        return self.slots if self.tiles is None else min(self.slots, self.slots // self.height + experts)


class Stack(NamedTuple):
    """The tiles of experts' quantised weights, one above the other. Each has `rows`, and is padded to whole tiles."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    shifts: Tensor | None
    layout: str
    rows: int

    @property
    def shape(self) -> tuple[int, int, int]:
        layout = parse_layout(self.layout)
        return layout.out_features // padded_rows(self.rows), self.rows, layout.in_features


def padded_rows(rows: int) -> int:
    return rows + -rows % TILE_ROWS


def height_for(slots: int, experts: int, like: Tensor) -> int:
    """Of a tile, from an expert's mean number of slots."""
    machine, mean = machine_of(like), slots / min(slots, experts)
    if mean <= FEW_ROWS * (1 if machine.gpu is None else 0.75):
        return FEW_ROWS
    return _TALL if machine.gpu is None or (mean > 96 and like.element_size() == 2) else 64


def table_rows(slots: int, experts: int) -> int:
    """Enough for tiles of any height, so that a fake need not know the machine."""
    return slots // FEW_ROWS + experts


def is_worth_sorting(index: Tensor, experts: int) -> bool:
    """Otherwise few pairs share an expert, and reading its weight twice costs less than the sort's launches."""
    return index.shape[0] > 1 and 4 * index.numel() > experts


def route(index: Tensor, experts: int, height: int) -> Routing:
    slots = index.numel()
    scalars = experts, index.shape[1], table_rows(slots, experts), height
    is_long = slots >= _MANY_PAIRS and machine_of(index).has_producer
    width = 128 if slots <= _FEW_PAIRS else 16384 if is_long else 4096
    return Routing(*run(routing.route, (index.reshape(-1),), scalars, width=width))


def in_order(x: Tensor, routed: Routing | None, height: int) -> tuple[Tensor, Tensor | None]:
    """Where matmuls are bound by their rate, each slot's row is copied first: only TMA's loads keep wgmma busy."""
    if routed is None or height < _TALL or not machine_of(x).has_wgmma:
        return x, routed.tokens if routed else None
    return run(routing.spread_rows, (x, routed.slots.view(len(x), -1)), ())[0], None


def cut_into_tiles(ends: Tensor, slots: int, height: int) -> Rows:
    (tiles,) = run(routing.cut_into_tiles, (ends,), (slots, table_rows(slots, len(ends)), height))
    return Rows(slots, height, tiles)


@cache
def _tile(height: int, element_bytes: int, machine: Machine) -> Tile:
    if machine.gpu is None:
        return cpu_tiling(height, True, True).tile._replace(n=128, k=512 if height == FEW_ROWS else 128)
    if element_bytes == 4:
        return Tile(height, 64, 32 if height == FEW_ROWS else 16, 2, 128)
    if machine.gpu.is_amd:
        return Tile(height, 64 if machine.copies_operands or height == FEW_ROWS else 128, 32, 2, 256)
    if height == FEW_ROWS:
        n, k, threads = 64, 128, 128
    else:
        n, k, threads = 256 if machine.has_wgmma and height == _TALL else 128, 64, 2 * height
    room = (machine.shared_bytes - _EPILOGUE_BYTES) // _blocks_per_sm(height)
    return Tile(height, n, k, max(2, min(4, room // (2 * k * (height + n)))), threads)


def _blocks_per_sm(height: int) -> int:
    return 2 if height <= FEW_ROWS else 1


def _workers(tiles: int, tile: Tile, machine: Machine) -> int:
    return min(tiles, machine.sms * _blocks_per_sm(tile.m)) if machine.has_producer else tiles


def grouped_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rows: Rows,
    tokens: Tensor | None = None,
    gate: Gate | None = None,
    keep: bool = False,
) -> list[Tensor]:
    """`weight` is (experts, out, in), stored in either order."""
    machine, parts = machine_of(x), 2 if gate and gate.layout == "concatenated" else 1
    tile, is_k_major = _tile(rows.height, x.element_size(), machine), not is_transposed(weight)
    workers = _workers(rows.most_tiles(len(weight)) * cdiv(weight.shape[1] // parts, tile.n // parts), tile, machine)
    weight, bias = (
        torch.unflatten(weight, 1, (parts, -1)),
        None if bias is None else torch.unflatten(bias, 1, (parts, -1)),
    )
    tensors = x, weight if is_k_major else weight.mT, bias, tokens, rows.tiles, rows.choices
    scalars = rows.slots, rows.slots // len(x), workers
    result, *kept = run(gemm.grouped_gemm, tensors, scalars, tile=tile, is_k_major=is_k_major, gate=gate, keep=keep)
    return [result, *(each.flatten(1) for each in kept)]


def dequantizing_gemm(
    x: Tensor,
    stack: Stack,
    bias: Tensor | None,
    rows: Rows,
    tokens: Tensor | None = None,
    gate: Gate | None = None,
    keep: bool = False,
) -> list[Tensor]:
    """As `grouped_gemm`, but it keeps nothing."""
    machine, layout = machine_of(x), parse_layout(stack.layout)
    machine = machine.for_tcgen05() if rows.height == _TALL and x.element_size() == 2 else machine
    shifts = stack.shifts if x.dtype == torch.float16 else None
    chosen = tiling.for_segments(1 if rows.tiles is None else rows.height, x.element_size(), layout, machine)
    unpacking = tiling.unpacking_for(chosen, layout, x.dtype, shifts is not None, machine)
    tensors = x, stack.codes, stack.scales, stack.zeros, shifts, bias, tokens, rows.tiles, rows.choices
    count, width, _ = stack.shape
    workers = _workers(rows.most_tiles(count) * cdiv(width, chosen.tile_n), chosen.tile, machine)
    scalars = rows.slots, width // (gate.parts if gate else 1), count, rows.slots // len(x), workers
    return run(quantized.grouped_dequantizing_gemm, tensors, scalars, tile=chosen.tile, unpacking=unpacking, gate=gate)


def mix(
    multiply: Callable[..., list[Tensor]], choices: Sequence[Tensor], projections: Sequence[Any], gate: Gate, keep: bool
) -> list[Tensor]:
    """A whole layer. With `keep`, its result is followed by the first projection's and by the routing."""
    (x, index, shares), (up, down, up_bias, down_bias) = choices, projections
    count, slots = up.shape[0], index.numel()
    height = height_for(slots, count, x)
    routed = route(index, count, height) if keep or is_worth_sorting(index, count) else None
    rows = Rows(slots, height, routed.tiles) if routed else Rows(slots, height, None, index)
    (x, tokens), places = in_order(x, routed, height), routed.slots if routed else None
    hidden, *kept = multiply(x, up, up_bias, rows, tokens, gate, keep)
    del x
    result = combine(multiply(hidden, down, down_bias, rows)[0], index, places, shares, count)
    return [result, *kept, *routed] if routed and keep else [result]


def is_transposed(weight: Tensor) -> bool:
    return bool(weight.stride(1) == 1 and weight.stride(2) != 1)


def outer_gemm(a: Tensor, b: Tensor, a_tokens: Tensor | None, b_tokens: Tensor | None, ends: Tensor) -> Tensor:
    machine = machine_of(a)
    tile = _tile(_TALL if machine.gpu is None or a.element_size() == 2 else 64, a.element_size(), machine)
    workers = _workers(len(ends) * cdiv(a.shape[1], tile.m) * cdiv(b.shape[1], tile.n), tile, machine)
    return run(gemm.grouped_outer_gemm, (a, b, a_tokens, b_tokens, ends), (workers,), tile=tile)[0]


def weight_gradient(
    weight: Tensor, gradient: Tensor, x: Tensor, gradient_tokens: Tensor | None, x_tokens: Tensor | None, ends: Tensor
) -> Tensor:
    """Laid out as the weight is."""
    if is_transposed(weight):
        return outer_gemm(x, gradient, x_tokens, gradient_tokens, ends).mT
    return outer_gemm(gradient, x, gradient_tokens, x_tokens, ends)


def clear_after(rows: Tensor, ends: Tensor) -> Tensor:
    """Zeroes the rows that are no expert's."""
    run(routing.clear_after, (rows, ends), ())
    return rows


def bias_gradient(gradient: Tensor, ends: Tensor, *weighting: Tensor) -> Tensor:
    """In float32. `weighting` may give each slot's token and pair, and the flat shares."""
    return run(gemm.grouped_sum, (gradient, *(weighting or [None] * 3), ends), ())[0]


def gate_gradient(gradient: Tensor, projected: Tensor, shares: Tensor, routed: Routing, gate: Gate) -> list[Tensor]:
    tensors = gradient, projected.view(gate.shape(*gradient.shape)), shares.reshape(-1), routed.pairs, routed.ends
    return run(gates.gate_gradient, tensors, (), gate=gate, rows=4, width=256)


def combine(rows: Tensor, index: Tensor, slots: Tensor | None, shares: Tensor | None, experts: int) -> Tensor:
    width = min(max(next_power_of_2(rows.shape[1]), 128), 1024)
    return run(routing.combine, (rows, index, slots, shares), (experts,), top_k=index.shape[1], width=width)[0]
