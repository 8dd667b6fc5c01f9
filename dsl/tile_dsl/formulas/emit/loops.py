"""Writes the loops of a reduction. Linear conditions become their bounds, so that hidden tiles are skipped."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tile_dsl.formulas.emit.block import Axis, Scope, Where, digit_of
from tile_dsl.formulas.emit.elements import Elements
from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import all_of, is_positive, real
from tile_dsl.formulas.graph.groups import block_of
from tile_dsl.formulas.graph.nodes import ONE, ZERO, Index, Node
from tile_dsl.formulas.graph.rewriting import substitute


class Limits(NamedTuple):
    """`implied` are the tests that hold wherever the loop goes."""

    start: Node
    stop: Node
    implied: set[Node]


def _line(gap: Node, index: Index) -> tuple[Node, Node, Node]:
    """`step * (index // unit) + rest`, or a step of 0."""
    for atom in (atom for atoms in integers.terms(gap) for atom in atoms):
        if atom.op == "//" and atom.args[0] is index and is_positive(real(unit := atom.args[1])) and not unit.free:
            step, rest = integers.split_multiple(gap, atom)
            if index not in rest.uses:
                return step, rest, unit
    return *(integers.coefficient(gap, index) or (ZERO, ZERO)), ONE


def _for_whole_tile(node: Node, where: Where) -> Node | None:
    """Its one value, if it is looked up for blocks that hold whole tiles, as an entry of a block mask is."""
    if not node.reads_memory or node.height or not node.free <= where.keys():
        return None
    axes = {index: where[index] for index in node.free if where[index].size}
    for index, axis in axes.items():
        if not (block := block_of(node, index)) or block % axis.size or axis.indices[1:] or axis.pads_first:
            return None
    return substitute(node, {index: axis.origin for index, axis in axes.items()})


class Loops(Elements):
    def sides(self, indices: tuple[Index, ...], size: int) -> tuple[int, ...]:
        """Of the boxes in which these indices are tiled, if they are."""
        raise NotImplementedError

    def tile_count(self, indices: tuple[Index, ...], size: int) -> Node | None:
        """If they are tiled in boxes."""
        counts = [
            integers.ceildiv(integers.extent(i), n) for i, n in zip(indices, self.sides(indices, size), strict=False)
        ]
        return integers.times(*counts) if counts else None

    def stem_of(self, indices: Sequence[Index]) -> str:
        stops = (arm for arm in integers.arms("least", indices[-1].stop) if arm in self.names)
        name = self.names.get(next(stops, ZERO), "") if len(indices) == 1 else ""
        return name.lower() if name != name.lower() and "_" not in name else "index"

    def limits(self, index: Index, tests: Collection[Node], where: Where, size: int) -> Limits:
        """Of an index that takes `size` values at a time, for all the lanes of the tiles around it."""

        def varies(other: Index) -> bool:
            return other not in where or where[other].size > 0

        def extremes(atom: Node) -> tuple[Node | None, Node | None] | None:
            if not any(map(varies, atom.free)):
                return None
            if isinstance(atom, Index) and atom in where and len(where[atom].indices) == 1:
                return where[atom].origin, integers.plus(where[atom].origin, where[atom].size - 1)
            is_plain = isinstance(atom, Index) and not any(map(varies, atom.parents))
            return integers.whole_range(atom) if is_plain else (None, None)

        starts, stops, implied = [index.start], [index.stop], set()
        for test in (test for test in tests if test.op in (">=0", "==0")):
            for gap in (test.args[0], integers.times(test.args[0], -1))[: 1 + (test.op == "==0")]:
                step, rest, unit = _line(gap, index)
                rest = _for_whole_tile(rest, where) or rest
                if step is ZERO or step.op != "const" or (most := integers.bound(rest, True, extremes)) is None:
                    continue
                room = integers.floordiv(most, abs(step.label))
                end = integers.times(integers.times(room, -1) if step.label > 0 else integers.plus(room, 1), unit)
                (starts if step.label > 0 else stops).append(end)
                if most is rest and test.op == ">=0" and integers.mod(integers.minus(end, index.start), size) is ZERO:
                    implied.add(test)
        return Limits(integers.extreme("greatest", *starts), integers.extreme("least", *stops), implied)

    def spanning(self, indices: tuple[Index, ...], size: int, where: Where) -> Axis:
        """One axis for each range and size, so that all its users share their tiles."""
        scope = max((self.level(end, where) for index in indices for end in index.args), key=lambda each: each.depth)
        key = indices, size, scope, tuple(where[parent] for index in indices for parent in index.parents)
        if key not in self._spans:
            self.prepare([end for index in indices for end in index.args], where, ())
            self._spans[key] = Axis(indices, size, indices[0].start if len(indices) == 1 else ZERO, scope, spans=True)
        return self._spans[key]

    _spans: dict[object, Axis]

    def _bounds(self, start: Node, stop: Node, where: Where) -> str:
        return ", ".join(self.scalar_text(end, where) for end in ((stop,) if start is ZERO else (start, stop)))

    def _bind(self, scope: Scope, indices: tuple[Index, ...], size: int, value: Node, where: dict[Index, Axis]) -> Axis:
        self.prepare([integers.extent(index) for index in indices[1:]], where, ())
        if value.args:
            text, value = self.printer(where, ())(value), self.variable(self.stem_of(indices) + "_start" * (size > 0))
            self.write(f"{value.label} = {text}")
        scope.axes.append(axis := Axis(indices, size, value, scope))
        where |= dict.fromkeys(indices, axis)
        return axis

    def _bind_tile(
        self, scope: Scope, indices: tuple[Index, ...], size: int, base: Node, number: Node, where: dict[Index, Axis]
    ) -> Axis:
        if not (sides := self.sides(indices, size)):
            return self._bind(scope, indices, size, integers.plus(base, integers.times(number, size or 1)), where)
        corner = list[Node]()
        for index, side in reversed(list(zip(indices, sides, strict=True))):
            count = integers.extreme("greatest", integers.ceildiv(index.stop, side), 1)
            place = integers.times(number if index is indices[0] else integers.mod(number, count), side)
            corner.insert(0, self.variable(self.stem_of([index]) + "_start"))
            self.write(f"{corner[0].label} = {self.printer(where, ())(place)}")
            number = integers.floordiv(number, count)
        scope.axes.append(axis := Axis(indices, size, ZERO, scope, sides=sides, corner=tuple(corner)))
        where |= dict.fromkeys(indices, axis)
        return axis

    def _guard(self, index: Index, tests: set[Node], where: Where) -> set[Node]:
        """The loop of this index skips the iterations that some of the tests hide whole. Gives those tests."""
        whole = {test: value for test in tests if index in test.uses and (value := _for_whole_tile(test, where))}
        if whole:
            text = self.scalar_text(all_of(*whole.values()), where)
            self.scope.guard = len(self.scope.lines), text
        return set(whole)

    @contextmanager
    def summing(
        self, indices: Sequence[Index], tiled: tuple[Index, ...], size: int, spans: bool, tests: set[Node], outer: Where
    ) -> Iterator[tuple[Where, Axis | None, set[Node]]]:
        """Gives where the indices stand inside, the axis of `tiled`, and the tests that need no mask."""
        where = {index: axis for index, axis in outer.items() if index not in indices}
        serial, implied, axis = [index for index in indices if index not in tiled], set[Node](), None
        # A window's tap is hidden from few whole boxes.
        boxed = {index for index, axis in where.items() if axis.sides}
        bounding = [test for test in tests if test.uses.isdisjoint(boxed)]
        is_free = not any(index.is_ragged or any(index in test.uses for test in bounding) for index in serial)
        is_flat = bool(tiled) and not spans and is_free and all(index.parents.isdisjoint(serial) for index in tiled)
        with ExitStack() as stack:
            for index in () if is_flat else serial:
                start, stop, found = self.limits(index, tests, where, 1)
                variable, implied = self.variable(self.stem_of([index])), implied | found
                scope = stack.enter_context(self.loop(variable.label, self._bounds(start, stop, where), True))
                self._bind(scope, (index,), 0, variable, where)
                implied |= self._guard(index, tests - implied, where) if tiled else set()
            if spans:
                where |= dict.fromkeys(tiled, axis := self.spanning(tiled, size, where))
            elif tiled:
                base, first, last = ZERO, ZERO, integers.times(*map(integers.extent, tiled))
                if len(tiled) == 1:
                    base, (start, stop, found) = tiled[0].start, self.limits(tiled[0], tests, where, size)
                    first, last, implied = integers.minus(start, base), integers.minus(stop, base), implied | found
                first, last = (
                    integers.floordiv(first, size),
                    self.tile_count(tiled, size) or integers.ceildiv(last, size),
                )
                counter = step = self.variable("step")
                if is_flat and serial:  # one pipeline runs through them all
                    count = integers.extreme("greatest", integers.minus(last, first), 0)
                    step, turn = integers.plus(first, integers.mod(counter, count)), integers.floordiv(counter, count)
                    first, last = ZERO, integers.times(count, *map(integers.extent, serial))
                self.prepare([base, *(end for index in tiled for end in index.args)], where, ())
                scope = stack.enter_context(self.loop(counter.label, self._bounds(first, last, where), True))
                for index in serial if is_flat else ():
                    self._bind(scope, (index,), 0, digit_of(turn, serial, index), where)
                axis = self._bind_tile(scope, tiled, size, base, step, where)
                implied |= self._guard(tiled[0], tests - implied, where)
            yield where, axis, implied
