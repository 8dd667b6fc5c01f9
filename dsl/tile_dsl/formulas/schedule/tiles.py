"""The sizes of a launch's tiles: a list from the most promising down, of which the first that fits is taken."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.formula import Store
from tile_dsl.formulas.graph.nodes import ZERO, Index, Reduce, walk
from tile_dsl.formulas.schedule.layouts import (
    FEW_ROWS,
    Layout,
    Setting,
    are_few,
    count_of,
    mask_blocks,
    outer_reductions,
    short_width,
    span_for,
)
from tile_dsl.formulas.schedule.matmuls import addends, sides_of
from tile_dsl.targets.cost import MULTICAST_COST, Work, launch_cost, multicast_pays, straddling_cost
from tile_dsl.targets.machines import Machine

_MATMULS = (
    (128, 256, 256),
    (128, 128, 256),
    (128, 64, 128),
    (64, 128, 128),
    (64, 64, 128),
    (64, 16, 128),
    (16, 64, 128),
)
_HOPPER_MATMULS = (_MATMULS[0], (256, 128, 256), (192, 192, 384), (128, 192, 256), *_MATMULS[1:])
_CHAINS = ((128, 128, 256), (128, 64, 256), (64, 64, 128), (64, 32, 128), (64, 32, 256), (32, 32, 128), (16, 16, 128))
# On Hopper. With narrow heads the work between the matmuls is the greater part, and a third warpgroup hides more of it.
_NARROW_CHAINS = ((192, 128, 384), (192, 96, 384), (128, 128, 256), (128, 96, 256))
_LONG_CHAINS = ((128, 256, 256),)  # where the only matmul is the inner one
_FULL_STAGE = 320  # rows and columns together, of a tile that needs no deeper steps
LEAST_SPLIT = 2048  # terms of a reduction that several blocks may share
_FEWEST_ELEMENTS = 2048  # of a block that keeps its rows in registers
_LONGEST_ROW = 2**14  # that a block keeps in registers
SUMMED_ELEMENTS = 8192  # for an SM, of rows whose columns are summed as well
_STREAMED = 4096  # elements of a tile that only passes through


class Tiles(NamedTuple):
    """A matmul's iteration takes `depth` of its sum, and that of a loop around a matmul `sweep`.

    Any other reduction takes up to `elements` at a time. With `spans`, one that fits in them needs no loop.
    """

    rows: int
    columns: int
    threads: int = 128
    depth: int = 64
    sweep: int = 64
    elements: int = _STREAMED
    spans: bool = False
    obeys: bool = True  # the user's block sizes
    slides: bool = False  # a thread has all the rows of its columns, so it can use one load for several

    def size(self, indices: Sequence[Index], default: int) -> int:
        return next((index.block_size for index in indices if index.block_size and self.obeys), default)


def power_of_two(most: int, length: int) -> int | None:
    """The least from 16 on that holds `length`, if that is not above `most`."""
    width = max(16, 1 << (length - 1).bit_length())
    return width if width <= most else None


@cache
def width_up_to(most: int) -> partial[int | None]:
    """One object for each limit, so that a question is asked once."""
    return partial(power_of_two, most)


def most_registers(machine: Machine, layout: Layout) -> int:
    """For a thread's tiles, beside its operands and addresses."""
    if layout.kind not in ("matmul", "chain"):
        return 128
    is_fast = layout.operands.bits <= 16 and not machine.copies_operands
    return (192 if machine.has_producer else 128) if is_fast else 64 * 32 // max(layout.operands.bits, 32)


def most_with_operands(threads: int) -> int:
    """Three warpgroups have fewer registers each."""
    return 224 if threads <= 256 else 152


def summing_blocks(width: int) -> int:
    return SUMMED_ELEMENTS // max(width, _FEWEST_ELEMENTS)


def candidates(stores: Sequence[Store], layout: Layout, setting: Setting) -> list[Tiles]:
    found = list((_on_gpu if setting.machine.gpu else _on_cpu)(stores, layout, setting))
    found = found[min(setting.variant, len(found) - 1) :]
    return [*found, found[-1]._replace(obeys=False)]


def _on_cpu(stores: Sequence[Store], layout: Layout, setting: Setting) -> Iterator[Tiles]:
    """A matmul's padding costs little there."""
    if layout.kind in ("matmul", "chain"):
        span = setting.width(span_for, count_of(layout.columns)) if layout.is_inner else None
        yield from (Tiles(rows, span or 128, depth=128, sweep=128) for rows in (64, 128, 32))
    else:
        columns = setting.width(width_up_to(128), count_of(layout.columns)) or 256
        is_rows = layout.kind == "rows"
        room = 4 * columns if layout.columns else 1024
        yield Tiles(4 if is_rows else 16, columns, elements=room if is_rows else _STREAMED, spans=is_rows)


def _on_gpu(stores: Sequence[Store], layout: Layout, setting: Setting) -> Iterator[Tiles]:
    sizes, depth = setting.sizes, 1024 // layout.operands.bits if layout.operands.bits <= 16 else 16
    span = setting.width(span_for, count_of(layout.columns)) if layout.is_inner and layout.kind != "rows" else None
    if layout.kind == "chain" or span:
        first = _LONG_CHAINS if not span else _NARROW_CHAINS if span <= 64 else ()
        chains = list(dict.fromkeys((*first, *_CHAINS) if setting.machine.has_producer else _CHAINS))
        if span and are_few(layout.rows, outer_reductions(stores), setting):
            chains = [each for each in chains if each[0] <= FEW_ROWS]
        elif (length := count_of(layout.rows)).op == "const":
            chains.sort(key=lambda each: each[0] > FEW_ROWS and -length.label % each[0] >= FEW_ROWS)
        for height, width in mask_blocks(stores, layout.rows):
            chains.sort(key=lambda each: each[0] < FEW_ROWS or bool(height % each[0] or width % each[1]))
        yield from (Tiles(rows, span or 0, threads, depth, sweep) for rows, sweep, threads in chains)
    elif layout.kind == "matmul":
        nodes = [node for node in walk(outer_reductions(stores)) if isinstance(node, Reduce)]
        held = [node for node in nodes if node.uses & {*layout.rows} and node.uses & {*layout.columns}]
        matmuls = [node for node in held if sides_of(node, layout.rows, layout.columns)]
        joined = addends([root for store in stores for root in store.roots])
        count, room = (
            len([node for node in held if node not in joined]),
            min(128, most_registers(setting.machine, layout)),
        )
        offered = _HOPPER_MATMULS if setting.machine.has_producer else _MATMULS
        shapes = tuple(shape for shape in offered if _has_room(shape, count, room)) or _MATMULS[-1:]
        others = [
            index for index in max((s.indices for s in stores), key=len) if index not in layout.rows + layout.columns
        ]
        batch = count_of([index for index in others if not any(index in row.parents for row in layout.rows)])
        summed = count_of(matmuls[0].opened.indices)
        fastest = partial(_fastest, shapes, setting.machine, layout.operands.bytes)
        pair = sides_of(matmuls[0], layout.rows, layout.columns)
        assert pair
        pitches = (side.raw.tensor.shape[-1] if side.raw else ZERO for side in pair)
        best = sizes.ask(fastest, batch, count_of(layout.rows), count_of(layout.columns), summed, *pitches)
        rest = [shape for shape in shapes if shape != best]
        rest.sort(key=lambda shape: shape[0] * shape[1] > best[0] * best[1])
        deeper = depth * max(1, 1 << (_FULL_STAGE // (best[0] + best[1])).bit_length() >> 1)
        innermost = count_of(matmuls[0].opened.indices[-1:])
        if deeper > depth and not setting.width(width_up_to(4 * deeper), innermost):  # or small tiles wait for memory
            yield Tiles(*best, deeper)
        yield from (Tiles(*shape, depth) for shape in (best, *rest))
    elif layout.kind == "rows":
        summed = integers.extreme("greatest", 1, *(count_of(node.opened.indices) for node in outer_reductions(stores)))
        width = setting.width(width_up_to(_LONGEST_ROW), summed) or 0
        rows = max(1, _FEWEST_ELEMENTS // width) if width and layout.rows else 1
        if any(store.kind == "partial" for store in stores):
            width = setting.width(width_up_to(SUMMED_ELEMENTS), count_of(layout.columns)) or 0
            rows = max(1, _FEWEST_ELEMENTS // width)
            yield Tiles(rows, width, rows * width // 16, elements=rows * width, spans=True, obeys=False)
            return
        for threads in (128, 256, 512) if width else ():
            if rows * width <= 32 * threads:
                columns = setting.width(width_up_to(width), count_of(layout.columns)) or width
                yield Tiles(rows, columns, threads, elements=rows * width, spans=True)
        yield Tiles(1, _STREAMED, 256)
        yield Tiles(1, 256, 256)  # where each column has a sum of its own
    elif layout.rows and _reuses_loads(stores, layout, setting):  # each thread uses what it loaded for many rows
        columns = setting.width(width_up_to(256), count_of(layout.columns)) or 256
        slides = columns == 256  # with 8 columns for each thread, registers would leave room for too few loads
        yield Tiles(_STREAMED // columns, columns, threads=64 if slides else 32, slides=slides)
    else:
        most = 1024 if layout.kind == "pointwise" and not _crosses(stores, layout) else 64 if layout.rows else 128
        if layout.rows and not setting.formula.lengths.isdisjoint(walk([count_of(layout.columns)])):
            most = 64
        elif layout.rows:
            most = min(most, 256)  # a wider tile would often be half empty
        elif any(index.is_ragged for node in outer_reductions(stores) for index in node.opened.indices):
            most = 32  # blocks cannot share such a range, so each iteration takes more of it
        columns = setting.width(width_up_to(most), count_of(layout.columns)) or most
        rows = min(_STREAMED // columns, short_width(layout.rows, setting) or _STREAMED)
        yield Tiles(rows, columns, 256 if rows * columns == _STREAMED else 128) if layout.rows else Tiles(1, columns)


def _has_room(shape: tuple[int, int, int], accumulators: int, registers: int) -> bool:
    rows, columns, threads = shape
    return accumulators * rows * columns <= threads * (registers if threads <= 256 else min(registers, 96))


def _reuses_loads(stores: Sequence[Store], layout: Layout, setting: Setting) -> bool:
    """Whether it gathers a vector, or slides a window down wide rows."""
    loads = {each for store in stores for each in store.loads}
    if any(each.uses == set(layout.columns) and not each.subscripts[-1].uses for each in loads):
        return True
    shifted = [
        each.tensor for each in loads if any(s.op == "+" and s.uses == set(layout.rows) for s in each.subscripts)
    ]
    is_window = len(shifted) > len(set(shifted)) and not layout.rows[1:] and layout.kind == "pointwise"
    return is_window and setting.width(width_up_to(128), count_of(layout.columns)) is None


def _crosses(stores: Sequence[Store], layout: Layout) -> bool:
    """Whether some load lies along the rows, as a transpose's does."""
    loads = [each for store in stores for each in store.loads if len(each.uses) > 1]
    return any(each.subscripts[-1].uses & set(layout.rows) and each.uses & set(layout.columns) for each in loads)


def _fastest(
    shapes: Sequence[tuple[int, int, int]],
    machine: Machine,
    size: int,
    batch: int,
    m: int,
    n: int,
    k: int,
    *pitches: int,
) -> tuple[int, int, int]:
    """`pitches` are the lengths of the operands' rows in memory."""
    assert machine.gpu
    rates = (
        machine.gpu.fma_rates
        if size > 2
        else machine.gpu.producer_rates
        if machine.has_producer
        else machine.gpu.mma_rates
    )

    def cycles(shape: tuple[int, int, int]) -> float:
        rows, columns, _ = shape
        tiles = max(batch * -(-m // rows) * -(-n // columns), 1)
        parts = max(machine.sms // tiles, 1) if k >= LEAST_SPLIT else 1
        left, right = (straddling_cost(math.gcd(pitch * size, 128)) if machine.has_producer else 1 for pitch in pitches)
        iterations = tiles * k // 64 // machine.sms
        if right > 1 and m > rows and multicast_pays(columns * 64 * size, iterations, min(tiles, machine.sms)):
            right *= MULTICAST_COST
        work = Work(
            tiles * parts,
            iterations=k / parts / 64,
            multiplies=max(rows, 64) * max(columns, columns / 2 + 32) * k / parts,
            loaded_bytes=(rows * left + columns * right) * k / parts * size,
            stored_bytes=rows * columns * (size if parts == 1 else 3 * 4),
            memory_bytes=batch * (m + n) * k * size,
            startup_cycles=rates.launch_delay * (parts > 1),
        )
        return launch_cost(work, rates, machine.sms).cycles

    return min(shapes, key=cycles)
