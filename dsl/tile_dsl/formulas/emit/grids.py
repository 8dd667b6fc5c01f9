"""Writes a launch's grid: which tiles each block takes, and in what order."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from tile_dsl.formulas.emit.block import Axis
from tile_dsl.formulas.emit.printer import Printer
from tile_dsl.formulas.emit.reductions import Reductions
from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.formula import Store, segment_of
from tile_dsl.formulas.graph.nodes import ZERO, Index, Node, conjuncts, const, is_static
from tile_dsl.formulas.schedule.layouts import Layout, count_of, mask_blocks, outer_reductions
from tile_dsl.targets.machines import Machine

_LANES = 8  # blocks that share a range whose length only memory tells
_GROUP_ROWS = 16
_WARPGROUP_ROWS = 64
_FEW_WAVES = 6


class Grids(Reductions):
    stores: Sequence[Store]
    layout: Layout
    machine: Machine
    host: Printer  # for what is worked out before the launch

    def _grid(self, axes: list[tuple[tuple[Index, ...], int]], where: dict[Index, Axis], stack: ExitStack) -> str:
        """Binds the blocks' indices, and gives the `with` line. Blocks share out a range from memory in a loop."""
        counts = [self._count(indices, size) for indices, size in axes]
        names = [self.variable(self.stem_of(indices) + "_tile" * (size > 0)) for indices, size in axes]
        self.blocks = integers.times(*counts)
        grid = list(zip(counts, (name.label for name in names), strict=True))
        is_even = not any(indices[0].is_ragged for indices, _ in axes)
        is_plain = self.layout.kind == "matmul" and not self.layout.is_inner and is_even
        slope = self._slope(self.layout.rows[0]) if self.layout.rows else 0
        if is_plain and self.machine.has_producer:
            worker, tile = self.name("worker"), self.variable("tile")
            domain = f"[{self.host(self.blocks)}], {self._workers()}, {worker}"
            stack.enter_context(self.loop(tile.label, domain, iterator="T.Persistent"))
            self._rasterise(tile, grid[-2], [*grid[:-2], grid[-1]])
            header = self._persistent(self._workers(), worker)
        elif is_even and slope and self._is_alone_on_its_sm():
            header = self._balanced(grid, stack)
        elif is_even and self.layout.is_inner and self._is_alone_on_its_sm() and not self._has_ranges_from_memory():
            worker, tile = self.name("worker"), self.variable("tile")
            stack.enter_context(self.loop(tile.label, f"{worker}, {self.host(self.blocks)}, {self.machine.sms}"))
            self._unravel(tile, grid[::-1])
            header = self._persistent(self._workers(), worker)
        elif self.partials:
            self.worker, workers = self.variable("worker"), self.host(self.partials[0].target.shape[0])
            turns = integers.ceildiv(integers.minus(self.blocks, self.worker), self.partials[0].target.shape[0])
            turn = self.name("turn")
            stack.enter_context(self.loop(turn, self.host(turns), loads_ahead=True))
            self.write(f"{grid[0][1]} = {self.worker.label} + {turn} * {workers}")
            header = self._persistent(workers, self.worker.label)
        else:
            header = self._kernel(grid[::-1])
            self.write(*["T.use_swizzle(8)"] * (is_plain and self.machine.gpu is not None))
        for (indices, size), name, count in sorted(
            zip(axes, names, counts, strict=True),
            key=lambda each: (each[0][0][0].is_ragged, len(each[0][0][0].parents)),
        ):
            base = indices[0].start if len(indices) == 1 else ZERO
            if indices[0].is_ragged:
                last = integers.ceildiv(integers.minus(indices[0].stop, base), size or 1)
                bounds, name = (
                    f"{name.label}, {self.scalar_text(last, where)}, {self.host(count)}",
                    self.variable("turn"),
                )
                stack.enter_context(self.loop(name.label, bounds))
            elif indices == self.layout.rows and slope > 0:
                name = integers.minus(integers.minus(count, 1), name)  # the longest go first
                if self._pads_first(indices, size):
                    spare = integers.floordiv(
                        integers.minus(integers.times(count, size), indices[0].stop), _WARPGROUP_ROWS
                    )
                    start = integers.minus(integers.times(name, size), integers.times(spare, _WARPGROUP_ROWS))
                    self._bind(self.scope, indices, size, start, where).pads_first = True
                    continue
            self._bind_tile(self.scope, indices, size, base, name, where)
        return header

    def _workers(self) -> str:
        return self.host(integers.extreme("least", self.blocks, self.machine.sms))

    def _persistent(self, workers: str, worker: str) -> str:
        return f"with T.Kernel({workers}, threads={self.sizes.threads}) as {worker}:"

    def _is_alone_on_its_sm(self) -> bool:
        """Then nothing hides the start and the end of a block, unless it is persistent."""
        return self.layout.kind == "chain" and self.machine.has_producer and self.sizes.threads >= 256

    def _has_ranges_from_memory(self) -> bool:
        """Their tiles take unknown times, which the GPU's own dealing of blocks evens out."""
        sums = [node.opened for node in outer_reductions(self.stores)]
        tests = [test for each in sums for test in conjuncts(each.condition) if test.op == ">=0"]
        ends = (end for each in sums for index in each.indices for end in index.args)
        return any(x.reads_memory for x in (*tests, *ends)) or bool(mask_blocks(self.stores, self.layout.rows))

    def _pads_first(self, indices: tuple[Index, ...], size: int) -> bool:
        """Whether whole warpgroups of padding go to the first tile, whose loop is the shortest.

        Lengths are often powers of two, which fill the other tiles.
        """
        is_simple = len(indices) == 1 and indices[0].start is ZERO and is_static(indices[0].stop)
        return is_simple and self._is_alone_on_its_sm() and size % _WARPGROUP_ROWS == 0 and size.bit_count() > 1

    def _balanced(self, grid: list[tuple[Node, str]], stack: ExitStack) -> str:
        """Deals out tiles whose loops get shorter along the rows. Each layer, such as a head, has a full set of them.

        Few tiles go longest first, to and fro over the blocks. Many would not find their layer in the cache that way,
        so they go layer by layer, in pairs of a long and a short one.
        """
        (count, name), sms = grid[-1], self.machine.sms
        worker, turn, tiles, layers, few, item, place, lane = map(
            self.name, ("worker", "turn", "tiles", "layers", "is_few", "item", "place", "lane")
        )
        layer, items = self.variable("layer"), f"{tiles} * {layers}"
        waves, left = f"{items} // {sms}", f"{items} - 2 * {worker}"
        self.write(
            f"{tiles} = T.max({self.host(count)}, 1)",
            f"{layers} = T.max({self.host(integers.times(*(each for each, _ in grid[:-1])))}, 1)",
            f"{few} = {items} <= {_FEW_WAVES * sms}",
            f"{lane} = T.if_then_else({waves} % 2 == 0, {worker}, {sms - 1} - {worker})",
        )
        singles = f"T.ceildiv({items} - {lane}, {sms})"
        pairs = f"T.ceildiv({left}, {2 * sms}) + T.ceildiv({left} - 1, {2 * sms})"
        stack.enter_context(self.loop(turn, f"T.if_then_else({few}, {singles}, {pairs})"))
        single = f"{turn} * {sms} + T.if_then_else({turn} % 2 == 0, {worker}, {sms - 1} - {worker})"
        paired = f"T.if_then_else({place} % 2 == 0, {place} // 2, {tiles} - 1 - {place} // 2)"
        self.write(
            f"{item} = T.if_then_else({few}, {single}, ({turn} // 2 * {sms} + {worker}) * 2 + {turn} % 2)",
            f"{layer.label} = T.if_then_else({few}, {item} % {layers}, {item} // {tiles})",
            # Every second layer runs backwards, so that two middle tiles make a pair.
            f"{place} = T.if_then_else({layer.label} % 2 == 0, {item} % {tiles}, {tiles} - 1 - {item} % {tiles})",
            f"{name} = T.max(T.min(T.if_then_else({few}, {item} // {layers}, {paired}), {tiles} - 1), 0)",
        )
        self._unravel(layer, grid[-2::-1])
        return self._persistent(self._workers(), worker)

    def _rasterise(self, tile: Node, rows: tuple[Node, str], others: list[tuple[Node, str]]) -> None:
        """Down groups of rows. `T.Persistent` would pad the last group, whose gaps can cost a further wave."""
        first, place, height = (self.variable(stem) for stem in ("first", "place", "height"))
        group = integers.times(_GROUP_ROWS, *(count for count, _ in others))
        self.write(
            f"{first.label} = {tile.label} // ({self.host(group)}) * {_GROUP_ROWS}",
            f"{place.label} = {tile.label} % ({self.host(group)})",
            f"{height.label} = T.max(T.min({self.host(integers.minus(rows[0], first))}, {_GROUP_ROWS}), 1)",
            f"{rows[1]} = {first.label} + {place.label} % {height.label}",
        )
        self._unravel(integers.floordiv(place, height), others[::-1])

    def _unravel(self, number: Node, digits: list[tuple[Node, str]]) -> None:
        """The first of these counts and names changes fastest."""
        for at, (count, name) in enumerate(digits):
            digit = integers.floordiv(number, integers.times(*(each for each, _ in digits[:at])))
            self.write(f"{name} = {self.host(digit if at == len(digits) - 1 else integers.mod(digit, count))}")

    def _kernel(self, grid: list[tuple[Node, str]]) -> str:
        if len(grid) > 3:
            rest, folded = self.variable("rest"), grid[2:]
            self._unravel(rest, folded)
            grid = [*grid[:2], (integers.times(*(count for count, _ in folded)), rest.label)]
        names = ", ".join(name for _, name in grid)
        target = f" as ({names})" if grid[1:] else f" as {names}" * bool(grid)
        counts = ", ".join(self.host(count) for count, _ in grid)
        return f"with T.Kernel({counts or 1}, threads={self.sizes.threads}){target}:"

    def _count(self, indices: tuple[Index, ...], size: int) -> Node:
        if not indices[0].is_ragged:
            return self.tile_count(indices, size) or integers.ceildiv(count_of(indices), size or 1)
        if (most := integers.static_bound(integers.extent(indices[0]), True)) is None:
            return const(_LANES)
        if segments := segment_of(indices[0]):  # enough for twice the mean length
            most = integers.extreme("least", most, integers.ceildiv(integers.times(most, 2), count_of([segments])))
        return integers.extreme("greatest", integers.ceildiv(most, size or 1), 1)

    def _slope(self, index: Index) -> int:
        """1 if the loops grow along the index, as under a causal mask; -1 if they shrink; or 0."""
        tests = (test for node in outer_reductions(self.stores) for test in conjuncts(node.opened.condition))
        steps = {line[0] for test in tests if test.op == ">=0" and (line := integers.coefficient(test.args[0], index))}
        return next((slope for slope in (1, -1) if steps - {ZERO} == {const(slope)}), 0)
