"""Writes one T.Kernel for a group of stores, with the first tiles that fit the GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import NamedTuple

from tile_dsl.formulas.emit.block import INDENT, Axis, Tile, Where
from tile_dsl.formulas.emit.elements import Axes, is_padded, only_where
from tile_dsl.formulas.emit.grids import Grids
from tile_dsl.formulas.emit.printer import Printer
from tile_dsl.formulas.graph.arithmetic import all_of, stored
from tile_dsl.formulas.graph.formula import Store
from tile_dsl.formulas.graph.nodes import TRUE, Index, Node, Reduce, const, loads_in, walk
from tile_dsl.formulas.schedule.boxes import is_box, sides_for
from tile_dsl.formulas.schedule.layouts import (
    FEW_ROWS,
    Layout,
    Setting,
    are_few,
    choose_layout,
    count_of,
    outer_reductions,
    untiled_in,
)
from tile_dsl.formulas.schedule.matmuls import addends
from tile_dsl.formulas.schedule.preparing import with_totals_in_exponents
from tile_dsl.formulas.schedule.scratch import NeedsRewrite
from tile_dsl.formulas.schedule.tiles import (
    Tiles,
    candidates,
    most_registers,
    most_with_operands,
    summing_blocks,
    width_up_to,
)

_EPILOGUE_BYTES = 32 * 1024  # of shared memory, which the compiler wants for staging results
_STREAMED_BYTES = 64 * 1024  # that a block with few rows has in flight


class Launch(NamedTuple):
    lines: list[str]
    notes: list[str]
    slow: list[str]  # why it is far from what the GPU can do


def write_launch(stores: Sequence[Store], setting: Setting, taken: set[str], names: Mapping[Node, str]) -> Launch:
    layout = choose_layout([store for store in stores if store.kind != "partial"], setting)
    if layout.kind == "chain" and layout.is_inner and layout.operands.bits == 16:
        changes: dict[Node, Node] = {node: with_totals_in_exponents(node) for node in outer_reductions(stores)}
        if any(new is not node for node, new in changes.items()):
            raise NeedsRewrite(changes, "weights are divided by their total within the exponent")
    for tiles in candidates(stores, layout, setting):
        writer = _Writer(stores, layout, setting, tiles, taken, names)
        launch, fits = writer.launch()
        if fits:
            break
    return launch


class _Writer(Grids):
    def __init__(
        self,
        stores: Sequence[Store],
        layout: Layout,
        setting: Setting,
        tiles: Tiles,
        taken: set[str],
        names: Mapping[Node, str],
    ) -> None:
        super().__init__(setting, tiles, untiled_in(stores), taken, names)
        self.stores, self.layout, self.machine = [s for s in stores if s.kind != "partial"], layout, setting.machine
        self.partials = [store for store in stores if store.kind == "partial"]
        self.stages_loads = layout.kind in ("matmul", "chain") and self.machine.gpu is not None
        self.host = Printer(self.real, names)
        roots = [root for store in self.stores for root in store.roots]
        self.addends = addends(roots)
        self.places = set(walk(chain(*(each.subscripts for each in stores), *(x.subscripts for x in loads_in(roots)))))
        self.count_passes(
            [
                roots,
                *([store.value] for store in self.partials),
                *(node.opened[1:] for node in walk(roots) if isinstance(node, Reduce)),
            ]
        )

    def launch(self) -> tuple[Launch, bool]:
        """And whether it fits."""
        layout, tiles = self.layout, self.sizes
        indices = max((store.indices for store in self.stores), key=len)
        shape = [
            (axis, tiles.size(axis, size))
            for axis, size in ((layout.rows, tiles.rows), (layout.columns, tiles.columns))
            if axis
        ]
        if layout.is_inner and layout.kind != "rows":
            shape[-1] = layout.columns, tiles.columns
        outer: list[tuple[tuple[Index, ...], int]]
        outer = [((index,), 0) for index in indices if index not in layout.rows + layout.columns]
        outer += shape[: len(shape) - layout.is_inner]
        where: dict[Index, Axis] = {}
        with ExitStack() as stack:
            header = self._grid(outer, where, stack)
            full = [store for store in self.stores if len(store.indices) == len(indices)]
            if layout.is_inner and self._spans_columns(shape[-1][1]):
                where |= dict.fromkeys(layout.columns, self.spanning(*shape[-1], where))
                self._load_ahead(where)
                if layout.kind == "chain":  # so that sums for each row share the matmuls' loop
                    self.reduce_all([store.value for store in self.stores], where, self._order(where))
                self._store(full, where)
            elif layout.is_inner:
                with self.summing(layout.columns, *shape[-1], False, set(), where) as (inside, _, _):
                    self.scope.is_summing = False
                    self._store(full, inside)
            else:
                self._consider_transposing(full)
                self._store(full, where)
            self._store([store for store in self.stores if store not in full], where)
            sums = [self._add_rows(store, where) for store in self.partials]
        for store, parts in zip(self.partials, sums, strict=True):
            self._store_totals(store, parts, where)
        return self._finished(header, [size for _, size in shape])

    def sides(self, indices: tuple[Index, ...], size: int) -> tuple[int, ...]:
        sums = [node for node in outer_reductions(self.stores) if node.opened.body.uses.issuperset(indices)]
        if not (self.stages_loads and self.machine.has_producer and size.bit_count() == 1 and is_box(indices, sums)):
            return ()
        if self._holds_all(indices, size):
            return ()
        is_stored_along = any(indices[-1] in store.subscripts[-1].uses for store in self.stores if store.subscripts)
        return self.setting.sizes.ask(sides_for(size, is_stored_along), *(index.stop for index in indices))

    def is_one_tile(self, axis: Axis) -> bool:
        return self._holds_all(axis.indices, axis.size)

    def _holds_all(self, indices: tuple[Index, ...], size: int) -> bool:
        """Whether they are a chain's rows, and one tile of this size has them all."""
        if indices != self.layout.rows or self.layout.kind != "chain" or not self.machine.gpu:
            return False
        if (count := count_of(indices)).op == "const":
            return not indices[0].is_ragged and count.label <= size
        return size >= FEW_ROWS and are_few(indices, outer_reductions(self.stores), self.setting)

    def _order(self, where: Where) -> Axes:
        return tuple(where[axis[0]] for axis in (self.layout.rows, self.layout.columns) if axis and axis[0] in where)

    def _consider_transposing(self, stores: Sequence[Store]) -> None:
        """A matmul's tile that lies along no row of its target would touch a sector for each element."""
        tiled = {*self.layout.rows, *self.layout.columns}
        lasts = [store.subscripts[-1].uses for store in stores if store.subscripts]
        if (
            self.stages_loads
            and self.layout.kind == "matmul"
            and any(last and last.isdisjoint(tiled) for last in lasts)
        ):
            sums = [node for node in outer_reductions(stores) if node.uses >= tiled and self._can_store(node)]
            reason = "a matmul is stored, and another launch transposes it"
            if sums:
                raise NeedsRewrite({node: stored(node, None, self.layout.columns) for node in sums}, reason)

    def _load_ahead(self, where: Where) -> None:
        """A block that takes many rows in turn has too few loads in flight, unless it pipelines them."""
        order = self._order(where)
        for each in dict.fromkeys(each for store in (*self.stores, *self.partials) for each in store.loads):
            if self.partials and each.free == where.keys() and not any(place.reads_memory for place in each.subscripts):
                self.known[self.key(each, where)] = self.staged(each, where, order)

    def _add_rows(self, store: Store, where: Where) -> Tile:
        order = self._order(where)
        with self.at(self.root):
            self.write(f"T.clear({self.mention(parts := self.new_tile('parts', order, self.real))})")
        term = only_where(order[0].inside, store.value, const(0.0))
        self.prepare([term], where, order)
        self.assign(parts, term, where, "{0} += {1}")
        return parts

    def _store_totals(self, store: Store, parts: Tile, where: Where) -> None:
        total = self.new_tile("total", parts.axes[1:], self.real)
        self.write(f"T.reduce_sum({self.mention(parts)}, {self.mention(total)}, dim=0)")
        place, value = (self.worker, *store.subscripts), self.element(total, total.axes)
        self.parallel(total.axes, [], where, lambda text: [f"{text.element(store.target.name, place)} = {value}"])
        self.notes["each block sums the columns of its rows too"] = None

    def _spans_columns(self, size: int) -> bool:
        if self.layout.kind != "rows":
            return True
        is_possible = self.sizes.spans and not self.layout.columns[0].is_ragged
        return is_possible and bool(self.setting.width(width_up_to(size), count_of(self.layout.columns)))

    def _store(self, stores: Sequence[Store], where: Where) -> None:
        if not stores:
            return
        order = tuple(axis for axis in self._order(where) if axis.indices[0] in stores[0].indices)
        values = [store.value for store in stores]
        overhanging = [[axis for axis in order if not is_padded(s.target, s.subscripts, axis)] for s in stores]
        masks = [
            all_of(s.condition, *(axis.inside for axis in own)) for s, own in zip(stores, overhanging, strict=True)
        ]
        roots = [*values, *masks, *(subscript for store in stores for subscript in store.subscripts)]
        if self.sizes.slides and len(order) == 2 and len(order[0].indices) == 1:
            self.share_windows(values, where, order)
        self.prepare(roots, where, order)
        clipped = (
            () if self.machine.gpu or self.tiles else tuple(a for a in order if any(a in own for own in overhanging))
        )
        masks = [store.condition for store in stores] if clipped else masks  # a CPU has no vectors for masked stores
        is_in_turn = any(store.previous in other.reads for store in stores for other in stores if other is not store)
        # The compiler stages only a loop's last store, and makes no vectors of two stores to one tensor.
        is_apart = self.stages_loads or len({store.target.name for store in stores}) < len(stores)
        if stores[1:] and is_apart and not is_in_turn:
            for store in stores:
                self._store([store], where)
            return

        def body(text: Printer) -> list[str]:
            lines, texts = (
                [],
                [
                    [text(value), text(mask), text.element(store.target.name, store.subscripts)]
                    for store, value, mask in zip(stores, values, masks, strict=True)
                ],
            )
            if is_in_turn:
                for parts, mask in zip(texts, masks, strict=True):  # all are read before any is written
                    for at in (0, 1)[: 1 + (mask is not TRUE)]:
                        lines.append(f"{(name := self.name('new'))} = {parts[at]}")
                        parts[at] = name
            for store, mask, (value, test, element) in zip(stores, masks, texts, strict=True):
                forms = {
                    "set": "{} = {}",
                    "add": "{} += {}",
                    "scatter": "T.atomic_add({}, {})",
                    "max": "T.atomic_max({}, {})",
                }
                line = forms[store.kind].format(element, value)
                lines += [line] if mask is TRUE else [f"if {test}:", INDENT + line]
            return lines

        self.parallel(order, roots, where, body, clipped)

    def _finished(self, header: str, shape: list[int]) -> tuple[Launch, bool]:
        homes, machine, threads = self.settle_tiles(), self.machine, self.sizes.threads
        sizes = {tile: math.prod(tile.shape) * tile.dtype.bytes for tile in homes}
        staged = sum(
            size
            for tile, size in sizes.items()
            if tile.memory == "shared" and tile.scope.has_copies and tile.scope.loads_ahead
        )
        fixed = sum(size for tile, size in sizes.items() if tile.memory == "shared") - staged
        is_matmul = self.layout.kind in ("matmul", "chain")
        fragments = {tile: size for tile, size in sizes.items() if tile.memory == "fragment"}
        held = [size for tile, size in fragments.items() if tile.is_accumulator or not is_matmul]
        registers = sum(held if is_matmul else sorted(held)[-4:]) // 4 // threads
        operands = sum(size for tile, size in fragments.items() if tile.axes[1:] and tile.dtype.bits == 16)
        stages, fits = 2, True
        if machine.gpu:
            room = (
                machine.shared_bytes
                - fixed
                - (_EPILOGUE_BYTES if machine.has_producer and self.layout.kind == "matmul" else 4096)
            )
            is_deep = self.layout.kind == "matmul" or not self.layout.columns  # its mainloop does little else
            stages = min(room // max(staged, 1), min(machine.gpu.stages, 6) if is_deep else 2)
            if not is_deep and self._holds_all(self.layout.rows, shape[0]):  # short sweeps would wait for memory
                stages = max(stages, min(min(room, _STREAMED_BYTES) // max(staged, 1), 6))
            stages = min(room // summing_blocks(shape[-1]) // max(staged, 1), 3) if self.partials else stages
            fits = stages >= 2 and registers <= most_registers(machine, self.layout)
            fits &= not is_matmul or registers + operands // 4 // threads <= most_with_operands(threads)
        keys = {tile.key: tile.home.name for tile in self.tiles}
        lines = [f"{tile.name} = T.alloc_{tile.memory}({tile.shape}, T.{tile.dtype})" for tile in homes]
        lines += [line.format(stages=max(stages, 1), **keys) for line in self.root.lines]
        targets = ", ".join(dict.fromkeys(store.target.name for store in self.stores))
        notes = [f"{targets}, in tiles of {' by '.join(map(str, shape)) or 1}", *self.notes]
        notes += ["it adds with atomics, since its indices come from memory or have no inverse"] * any(
            s.kind == "scatter" for s in self.stores
        )
        notes += ["a block size does not fit, and is not used"] * (
            not self.sizes.obeys and any(i.block_size for i in self.stores[0].indices)
        )
        return Launch([header, *(INDENT + line for line in lines)], notes, list(self.slow)), fits
