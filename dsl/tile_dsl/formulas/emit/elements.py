"""Writes what is worked out element by element, each value in the outermost scope that has its indices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tile_dsl.formulas.emit.block import INDENT, Axis, Block, Scope, Tile, Where
from tile_dsl.formulas.emit.printer import AND, ATOM, COMPARISON, Printer, Text, is_worth_a_name
from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import all_of, bounds_of, is_expensive
from tile_dsl.formulas.graph.formula import unique
from tile_dsl.formulas.graph.nodes import (
    REAL,
    TRUE,
    ZERO,
    Index,
    Load,
    Node,
    Reduce,
    Tensor,
    conjuncts,
    elementwise,
    make,
    scalar,
    walk,
)
from tile_dsl.ir.dtypes import DType, int32

LANES = ("i", "j")
Axes = tuple[Axis, ...]

_LONGEST_FLOAT, _LONGEST_INTEGER = 72, 400  # characters of an expression, beyond which its parts get names


def only_where(condition: Node, value: Node, filler: Node) -> Node:
    """As it stands: the algebra would move the condition elsewhere."""
    return value if condition is TRUE else make(Node, "where", (condition, value, filler), value.dtype)


def is_padded(tensor: Tensor, subscripts: Sequence[Node], axis: Axis) -> bool:
    """Whether the lanes past the axis's end lie outside the tensor, where loads give 0 and stores are dropped."""
    places, unit = list(zip(subscripts, tensor.shape, strict=True)), tensor.label.padded_to

    def ends_with(index: Index) -> bool:
        is_zero = unit and places[-1] == (index, integers.times(integers.ceildiv(index.stop, unit), unit))
        return bool(is_zero) or any(s is index and index.stop in _either_way(size) for s, size in places)

    return axis.inside is TRUE or all(map(ends_with, axis.overhanging))


def _either_way(size: Node) -> set[Node]:
    """A range or a shape is empty if its end is below 0, as if that were 0."""
    arms = [arm for arm in integers.arms("greatest", size) if arm is not ZERO]
    return {size, integers.extreme("greatest", size, 0), *arms[: len(arms) == 1]}


def is_strided(node: Node, axes: Iterable[Axis]) -> bool:
    """Whether it is a load that lies along none of the axes."""
    return isinstance(node, Load) and all(node.subscripts[-1].uses.isdisjoint(axis.indices) for axis in axes)


class Elements(Block):
    def __init__(self, taken: set[str], real: DType, names: Mapping[Node, str], stages_loads: bool) -> None:
        super().__init__(taken | set(LANES))
        self.real, self.names, self.stages_loads = real, names, stages_loads
        self.known: dict[Any, Tile | str] = {}
        self.shared: set[Node] = set()
        self.places: set[Node] = set()  # all that subscripts are made of
        self.held: dict[Node, Tile] = {}

    def reduce_all(self, roots: Sequence[Node], where: Where, order: Axes) -> None:
        """Makes the reductions in `roots` known."""
        raise NotImplementedError

    def consider_storing(self, node: Node, where: Where, axis: Axis) -> None:
        """For a vector that each iteration or block would gather or work out anew."""
        raise NotImplementedError

    def count_passes(self, passes: Iterable[Sequence[Node]]) -> None:
        """A value that several loops over a tile need is worth keeping between them."""
        passes = list(passes)
        counts = Counter(node for roots in passes for node in elementwise(roots))
        parents = (node for node in counts if not isinstance(node, Reduce))
        edges = {child for node in parents for child in node.children if counts[child] > counts[node]}
        edges |= {root for roots in passes for root in roots if counts[root] > 1}
        self.shared |= {node for node in edges if not (self.stages_loads and isinstance(node, Load))}

    def key(self, node: Node, where: Where) -> Any:
        return node, frozenset((index, where[index]) for index in node.free)

    def level(self, node: Node, where: Where) -> Scope:
        return max((where[index].scope for index in node.free), key=lambda scope: scope.depth, default=self.root)

    def axes_of(self, node: Node, where: Where, order: Axes) -> Axes:
        return tuple(axis for axis in order if any(where[index] is axis for index in node.uses))

    def lookup(self, node: Node, where: Where) -> Tile | str | None:
        return self.held.get(node) or (self.known.get(self.key(node, where)) if node.args else None)

    def hold(self, tile: Tile, dtype: DType, *indices: Index) -> Node:
        """A node for what `tile` holds just now. `indices` tie it to a loop."""
        node = make(Node, "held", (*(index for axis in tile.axes for index in axis.indices), *indices), dtype, tile.key)
        self.held[node] = tile
        return node

    def prepare(self, roots: Sequence[Node], where: Where, order: Axes) -> None:
        """Works out beforehand whatever a loop over `order` should not."""
        self.reduce_all(roots, where, order)

        def enters(node: Node) -> bool:
            return not (isinstance(node, Index) or self.lookup(node, where) or self._set_aside(node, where, order))

        for _ in walk(roots, enters):
            pass

    def _set_aside(self, node: Node, where: Where, order: Axes) -> bool:
        axes, level = self.axes_of(node, where, order), self.level(node, where)
        if not axes and is_worth_a_name(node):
            if not self.variables.isdisjoint(elementwise([node])):
                return False
            with self.at(level):
                self.prepare(node.children, where, ())
                text = self.printer(where, ()).spelled(node)[0]
                stem = _stem(node, "value") + "_" * isinstance(node, Load)  # no launch has a tile of that name
                self.known[self.key(node, where)] = name = self.name(self.names.get(node) or stem)
                self.write(f"{name} = {text}")
            return True
        is_streamed = self.stages_loads and level.is_summing and (node not in self.places or len(axes) == 2)
        if is_streamed and len(axes) == 1 and node.dtype is REAL and is_strided(node, axes):
            self.consider_storing(node, where, *axes)
        if axes and isinstance(node, Load) and is_streamed and self._box(node, where, axes):
            self.known[self.key(node, where)] = self.staged(node, where, axes)
            return True
        if not axes or node.dtype is not REAL:
            return False
        pending = list(walk([node], lambda each: not self.lookup(each, where) and not isinstance(each, Index)))
        pending = [
            each for each in pending if not self.lookup(each, where) and self.axes_of(each, where, order) == axes
        ]
        is_slow, loads = any(map(is_expensive, pending)), any(isinstance(each, Load) for each in pending)
        is_reused = (
            (node in self.shared and axes == order and not self.scope.is_summing)
            or (node in self.shared and is_slow)
            or (level is not self.scope and self.scope.is_summing)
        )
        if (is_slow or loads) and axes != order and is_streamed and node.op != "load":
            self.consider_storing(node, where, axes[-1])
        if (is_reused and (is_slow or loads)) or ((is_slow or is_strided(node, axes)) and axes != order):
            self.known[self.key(node, where)] = self.fill(node, where, axes, is_new=True)
            return True
        return False

    def fill(
        self,
        node: Node,
        where: Where,
        axes: Axes,
        dtype: DType | None = None,
        memory: str = "fragment",
        is_new: bool = False,
    ) -> Tile:
        """A tile of `node`. With `is_new` it is not itself set aside first."""
        dtype = dtype or (self.real if node.dtype is REAL else node.dtype)
        levels = self.level(node, where), *(axis.scope for axis in axes)
        with self.at(max(levels, key=lambda scope: scope.depth)):
            self.prepare(node.children if is_new else [node], where, axes)
            found = self.lookup(node, where)
            if isinstance(found, Tile) and (found.axes, found.dtype, found.memory, found.first_row) == (
                axes,
                dtype,
                memory,
                None,
            ):
                return found
            tile, line = self.new_tile(_stem(node, "terms"), axes, dtype, memory), len(self.scope.lines)
            self.assign(tile, node, where)
            self.successors += [
                (tile, source, line) for source in self.tiles if source.last_line == line and source is not tile
            ]
        return tile

    def assign(self, tile: Tile, node: Node, where: Where, form: str = "{0} = {1}") -> None:
        """`form` has the tile's element, and then the value."""
        self.parallel(tile.axes, [node], where, lambda text: [form.format(self.element(tile, tile.axes), text(node))])

    def element(self, tile: Tile, order: Axes) -> str:
        lanes = [
            LANES[order.index(axis)] + f" // {step}" * (step > 1)
            for axis, step in zip(tile.axes, tile.steps, strict=True)
        ]
        if tile.first_row:
            lanes[0] += f" + {tile.first_row}"
        return f"{self.mention(tile)}[{', '.join(lanes) or 0}]"

    def parallel(
        self,
        axes: Axes,
        roots: Sequence[Node],
        where: Where,
        body: Callable[[Printer], Iterable[str]],
        clipped: Axes = (),
    ) -> None:
        """A loop over `axes`, without the padding of `clipped`. Long or repeated parts of `roots` get names in it."""
        local: dict[Node, str] = {}
        text, lines = self.printer(where, axes, local), []
        nodes = list(walk(roots, lambda node: not self.lookup(node, where) and not isinstance(node, Index)))
        nodes = [node for node in nodes if node.args and not self.lookup(node, where) and not isinstance(node, Index)]
        uses = Counter(
            [*roots, *(child for node in nodes for child in node.children + node.args[:1] * node.op.endswith("0"))]
        )
        for node in nodes:
            is_float = node.dtype is REAL
            is_long = len(spelled := text(node)) > (_LONGEST_FLOAT if is_float else _LONGEST_INTEGER)
            if (is_long and node not in roots) or (is_float and uses[node] > 1):
                local[node] = unique(_stem(node, "part") + "_" * isinstance(node, Load), {*self.taken, *local.values()})
                lines.append(f"{local[node]} = {spelled}")
        lines += body(text)
        self.local_names |= set(local.values())
        ends = {axis: f"T.min({axis.size}, {text(integers.minus(axis.end, axis.origin))})" for axis in clipped}
        lanes, extents = ", ".join(LANES[: len(axes)]), ", ".join(ends.get(axis, str(axis.size)) for axis in axes)
        self.write(f"for {lanes or '_'} in T.Parallel({extents or 1}):", *(INDENT + line for line in lines))

    def printer(self, where: Where, order: Axes, local: Mapping[Node, str] | None = None) -> Printer:
        def lane(axis: Axis) -> Node:
            return scalar(LANES[order.index(axis)], int32) if axis in order else ZERO

        def special(node: Node) -> Text | None:
            if isinstance(node, Index):
                value = where[node].value_of(node, lane(where[node]))
                return special(value) or text.spelled(value)
            if node.op == "inside":
                axis = where[next(iter(node.uses))]
                tests = [f"{text(place)} < {text(end)}" for place, end in axis.ends(lane(axis))]
                return " and ".join(tests), AND if tests[1:] else COMPARISON
            found = (local or {}).get(node) or self.lookup(node, where)
            if isinstance(found, Tile):
                return text.widened(self.element(found, order), found.dtype, node)
            return (found, ATOM) if found else None

        text = Printer(self.real, self.names, special)
        return text

    def scalar_text(self, node: Node, where: Where) -> str:
        self.prepare(node.children if node.op in ("//", "least", "greatest") else [node], where, ())
        return self.printer(where, ())(node)

    def share_windows(self, roots: Sequence[Node], where: Where, order: Axes) -> None:
        """Loads that lie a few rows apart are made once, into a taller tile. So is a vector that all rows use."""
        (row,), groups = order[0].indices, dict[object, dict[int, Load]]()
        for node in elementwise(roots):
            axes = self.axes_of(node, where, order) if isinstance(node, Load) and not self.lookup(node, where) else ()
            if axes == order[1:] and node.dtype is REAL:
                if is_strided(node, axes):
                    self.consider_storing(node, where, *axes)
                self.known[self.key(node, where)] = self.fill(node, where, axes, is_new=True)
            elif axes == order and isinstance(node, Load):
                along = [each for each in node.subscripts if row in each.uses]
                is_plain = not any(each.reads_memory for each in node.subscripts)
                if is_plain and len(along) == 1 and (shift := integers.minus(along[0], row)).op == "const":
                    rest = tuple(None if each is along[0] else each for each in node.subscripts)
                    groups.setdefault((node.tensor, rest), {})[shift.label] = node
        for loads in groups.values():
            low, reach = min(loads), max(loads) - min(loads)
            if 0 < reach <= order[0].size // 2:
                taller = replace(order[0], size=order[0].size + reach)
                inner, axes = {**where, row: taller}, (taller, order[1])
                self.prepare(loads[low].subscripts, inner, axes)
                tile = self.new_tile(_stem(loads[low], ""), axes, loads[low].tensor.dtype)
                element = self.printer(inner, axes).element(loads[low].tensor.name, loads[low].subscripts)
                self.write(f"for i, j in T.Parallel{tile.shape}:", f"{INDENT}{self.element(tile, axes)} = {element}")
                for at, node in loads.items():
                    self.known[self.key(node, where)] = replace(tile, axes=order, first_row=at - low)

    def _box(self, node: Load, where: Where, axes: Axes) -> dict[int, tuple[Axis, int]] | None:
        """For each axis of the tensor that the tile runs along: its own axis, and the lanes that share an element."""
        found = {}
        for at, subscript in enumerate(node.subscripts):
            if not (own := self.axes_of(subscript, where, axes)):
                continue
            (index, *merged), step = own[0].indices, 1
            if subscript.op == "//" and subscript.args[0] is index and subscript.args[1].op == "const":
                subscript, step = index, subscript.args[1].label
            line = integers.coefficient(subscript, index)
            is_whole = step == 1 or (
                step > 1
                and own[0].size % step == 0
                and own[0].size > step
                and index.start is ZERO
                and not own[0].pads_first
            )
            if own[1:] or merged or not line or line[0].label != 1 or not is_whole or own[0].size == 1:
                return None
            if (start := integers.plus(line[1], own[0].origin)).op == "const" and start.label < 0:
                return None  # it would count from the end
            found[at] = own[0], step
        return found if len(found) == len({axis for axis, _ in found.values()}) == len(axes) else None

    def staged(
        self, node: Load, where: Where, axes: Axes, summed: Axis | None = None, tests: Sequence[Node] = ()
    ) -> Tile:
        """In shared memory, as it lies in its tensor. It is 0 past the end of a sum, and where a test fails."""
        ends = (axis for axis in axes if axis is summed or (axis.scope.is_summing and not axis.spans))
        tests = [test for test in tests if test not in conjuncts(bounds_of(node.tensor, node.subscripts))]
        stops = [stop for test in tests if summed and (stop := self._stop_of(test, summed, where, axes))]
        box = self._box(node, where, axes) if len(stops) == len(tests) else None
        box = None if box and stops and any(step > 1 for _, step in box.values()) else box
        is_spread = box and any(step > 1 for _, step in box.values())  # no matmul reads it, so its readers mask it
        cuts = [axis for axis in ends if not is_spread and not is_padded(node.tensor, node.subscripts, axis)]
        mask = all_of(*tests, *(axis.inside for axis in cuts))
        whole = only_where(mask, node, ZERO)
        key = self.key(whole, where), "shared"
        if isinstance(found := self.known.get(key), Tile) and set(found.axes) == set(axes):
            return found
        with self.at(
            max((axis.scope for axis in (*axes, *(where[i] for i in whole.free))), key=lambda scope: scope.depth)
        ):
            self.prepare([*node.subscripts, *tests], where, axes)
            last = self.axes_of(node.subscripts[-1], where, axes)
            order = tuple(axis for axis, _ in box.values()) if box else tuple(sorted(axes, key=last.__contains__))
            steps = [step for _, step in box.values()] if box else ()
            self.known[key] = tile = self.new_tile(_stem(node, ""), order, node.tensor.dtype, "shared", steps)
            self.scope.has_copies = True
            if box:
                limits = {axis: [axis.end] * (axis in cuts) + stops * (axis is summed) for axis in axes}
                self.write(f"T.copy({self._slices(node, where, box, limits)}, {self.mention(tile)})")
                return tile

            def gather(text: Printer) -> list[str]:
                element = text.element(node.tensor.name, node.subscripts)
                value = element if mask is TRUE else f"T.if_then_else({text(mask)}, {element}, T.{tile.dtype}(0))"
                return [f"{self.element(tile, order)} = {value}"]

            self.parallel(order, [mask, *node.subscripts], where, gather)
        return tile

    def _stop_of(self, test: Node, axis: Axis, where: Where, axes: Axes) -> Node | None:
        """`n`, of a test `j < n` that ends a slice for all of a tile's lanes."""
        line = integers.coefficient(test.args[0], axis.indices[0]) if test.op == ">=0" and not test.height else None
        is_end = line and line[0].label == -1 and not self.axes_of(line[1], where, axes)
        return integers.plus(line[1], 1) if line and is_end else None

    def _slices(
        self, node: Load, where: Where, box: Mapping[int, tuple[Axis, int]], ends: Mapping[Axis, Sequence[Node]]
    ) -> str:
        text, parts = self.printer(where, ()), []
        for at, subscript in enumerate(node.subscripts):
            if at not in box:
                parts.append(text(subscript))
                continue
            axis, step = box[at]
            offset = ZERO if step > 1 else integers.minus(subscript, axis.indices[0])
            start = integers.plus(integers.floordiv(axis.origin, step), offset)
            stop = text(integers.plus(start, axis.size // step))
            if ends[axis]:
                end = integers.plus(integers.extreme("least", *ends[axis]), offset)
                stop = f"T.min({stop}, {self.scalar_text(end, where)})"
            parts.append(f"{text(start)} : {stop}")
        return f"{node.tensor.name}[{', '.join(parts)}]"


def _stem(node: Node, default: str) -> str:
    if isinstance(node, Load):
        name = node.tensor.name
        return name.lower() if name != name.lower() else f"{name}_tile"
    return {"exp": "weights", "exp2": "weights", "where": "masked", "div": "ratio", "rsqrt": "scale"}.get(
        node.op, default
    )
