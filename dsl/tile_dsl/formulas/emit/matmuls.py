"""Writes matmuls, and finds the operands and other values that had better be stored than computed again."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from tile_dsl.formulas.emit.block import Axis, Tile, Where
from tile_dsl.formulas.emit.elements import Axes, is_strided, only_where
from tile_dsl.formulas.emit.loops import Loops
from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import (
    all_of,
    compare,
    factors,
    is_expensive,
    product,
    stored,
    zero,
)
from tile_dsl.formulas.graph.formula import storing
from tile_dsl.formulas.graph.nodes import (
    REAL,
    Index,
    Load,
    Node,
    Reduce,
    canonical,
    closed,
    conjuncts,
    const,
    elementwise,
    loads_in,
    walk,
)
from tile_dsl.formulas.schedule.layouts import Setting
from tile_dsl.formulas.schedule.matmuls import Side, operand_type, sides
from tile_dsl.formulas.schedule.scratch import NeedsRewrite
from tile_dsl.formulas.schedule.tiles import Tiles
from tile_dsl.ir.dtypes import DType, float32, float64

_MOST_STORED = 2**31 - 1  # elements of one value; an operand may have more, since it is used a chunk at a time


class Matmuls(Loops):
    def __init__(
        self, setting: Setting, tiles: Tiles, untiled: set[Index], taken: set[str], names: Mapping[Node, str]
    ) -> None:
        super().__init__(taken, float64 if setting.formula.is_wide else float32, names, False)
        self.setting, self.sizes, self.untiled, self._spans = setting, tiles, untiled, {}
        self.notes, self.slow = dict[str, None](), dict[str, None]()

    def consider_storing(self, node: Node, where: Where, axis: Axis) -> None:
        """A copy is not copied again, or two readers that want other orders would take turns for ever."""
        is_copy = isinstance(node, Load) and node.tensor.name in self.setting.copies
        if not is_copy and self._should_store(node, where):
            along = [index for index in axis.indices if index in node.uses]
            raise NeedsRewrite(
                {node: stored(node, None, along)}, "a vector is stored, so that its readers need only load it"
            )

    def _should_store(self, node: Node, where: Where, is_operand: bool = False) -> bool:
        """Whether several blocks or iterations would compute it, and there is room for it."""
        level = self.level(node, where)
        apart = self.untiled if level.is_summing else ()  # each of their values has other iterations of the loop
        around = [(i, axis) for scope in level.chain() for axis in scope.axes for i in axis.indices if i not in apart]
        is_repeated = any(
            where[index] is not axis if index in node.free else not self.is_one_tile(axis) for index, axis in around
        )
        return is_repeated and self._can_store(node, is_operand)

    def is_one_tile(self, axis: Axis) -> bool:
        raise NotImplementedError

    def _can_store(self, node: Node, is_operand: bool = False) -> bool:
        """An operand may ask for scratch that exists already, since the launch that fills that does not multiply it."""
        is_stored = canonical(node)[0] in self.setting.stored and not is_operand
        if is_stored or any(each.op == "held" for each in walk([node])):
            return False
        store = storing(node, "", REAL)
        most = _MOST_STORED * (4 if is_operand else 1)
        if store and not self.setting.sizes.holds(compare("<=", integers.times(*store.target.shape), most)):
            self.slow["a value is too large to store, so each tile that needs it computes it anew"] = None
            return False
        return store is not None

    def _rescale(self, total: Tile, rescaling: list[Tile]) -> None:
        lines = (f"{self.element(total, total.axes)} *= {self.element(by, total.axes)}" for by in rescaling)
        if rescaling:
            self.parallel(total.axes, [], {}, lambda _: lines)

    def _multiply(
        self,
        node: Reduce,
        body: Node,
        masks: list[Node],
        total: Tile,
        summed: Axis,
        where: Where,
        is_single: bool,
        is_masked: bool,
        rescaling: list[Tile],
    ) -> Iterator[None]:
        """It pauses after the matmuls that its operand needs, and before its own, so that several can keep in step."""
        rows, columns = ([index for index in axis.indices if where.get(index) is axis] for axis in total.axes)
        pair = sides(body, all_of(*masks), rows, columns)
        assert pair
        dtype = operand_type(pair, self.setting.formula)
        if (
            self.setting.machine.gpu
            and dtype is float32
            and all(each.dtype.bits < 32 for each in self.setting.formula.data)
        ):
            self.slow["a matmul is in float32, since neither factor is a 16-bit tensor"] = None
        wanted = (total.axes[0], summed), (summed, total.axes[1])
        if dtype.is_float:
            self._consider_operands(node, pair, wanted, dtype, where)
        self.reduce_all(pair[0].parts, where, wanted[0])
        yield
        left = self._operand(pair, wanted[0], summed, dtype, where, "fragment", is_masked)
        self._rescale(total, rescaling)  # as late as can be, since it waits for the matmul before
        right = self._operand((pair[1], pair[0]), wanted[1], summed, dtype, where, "shared", is_masked)
        yield
        options = ", transpose_A=True" * (left.axes != wanted[0]) + ", transpose_B=True" * (right.axes != wanted[1])
        tiles = ", ".join(map(self.mention, (left, right, total)))
        self.write(f"T.gemm({tiles}{options}{', clear_accum=True' * is_single})")

    def _operand(
        self,
        pair: tuple[Side, Side],
        axes: Axes,
        summed: Axis,
        dtype: DType,
        where: Where,
        memory: str,
        is_masked: bool,
    ) -> Tile:
        """Of the first of the `pair`."""
        side, other = pair
        if side.raw and side.raw.tensor.dtype is dtype and self.axes_of(side.raw, where, axes) == axes:
            tile = self.staged(side.raw, where, axes, summed, side.tests)
            if set(tile.steps) == {1}:
                return tile
        is_padding_zero = is_masked and any(node.op == "held" for node in walk(side.parts))
        tests = [test for test in side.tests if not (is_padding_zero and test in other.tests)]
        mask = all_of(*tests, *[summed.inside] * (not is_padding_zero))
        value = only_where(mask, side.raw or product(side.parts), zero(dtype))
        key = self.key(value, where), axes, dtype, memory
        if not isinstance(found := self.known.get(key), Tile):
            self.known[key] = found = self.fill(value, where, axes, dtype, memory)
            found.name = "operand" if found.dtype is not self.real else found.name
        return found

    def _consider_operands(
        self, node: Reduce, pair: tuple[Side, Side], axes: tuple[Axes, Axes], dtype: DType, where: Where
    ) -> None:
        """An operand that is strided, or costs more to compute than to load, is stored if several tiles need it."""
        for side, own in zip(pair, axes, strict=True):
            tests = [test for test in side.tests if test.reads_memory and self.axes_of(test, where, own) == own]
            whole = [part for part in side.parts if self.axes_of(part, where, own) == own]
            inner = [each for each in elementwise([*whole, *tests]) if self.axes_of(each, where, own) == own]
            loaded = sum(_bytes_for_each(each) for each in inner if isinstance(each, Load))
            has_sums = any(isinstance(each, Reduce) and not self.lookup(each, where) for each in inner)
            strides = any(is_strided(each, own) for each in inner)
            gathered = [each for each in inner if self.stages_loads and _is_gathered_anew(each, node, own)]
            if not (has_sums or strides or gathered or loaded > dtype.bytes or any(map(is_expensive, inner))):
                continue
            parts = whole if has_sums else side.parts
            costly = only_where(all_of(*tests), product(parts), const(0.0))
            if self._should_store(costly, where, is_operand=True):
                indices, condition, whole_body = node.opened
                along = [i for axis in own for i in axis.indices if strides and i in indices and i in costly.uses]
                along = along or [i for each in gathered[:1] for i in each.args[-1].uses]
                rest = list(factors(whole_body))  # with the maximum itself, where `pair` has the one so far
                for part in parts:
                    rest.remove(part)
                body = product([stored(costly, dtype, along), *rest])
                left = all_of(*(test for test in conjuncts(condition) if test not in tests))
                reason = "an operand is stored, since each tile of the result would compute it anew"
                raise NeedsRewrite({node: closed("sum", indices, left, body, node.initial)}, reason)


def _is_gathered_anew(node: Node, matmul: Reduce, axes: Axes) -> bool:
    """Whether each iteration of a mainloop would first have to load the places of its rows. A box has just one."""
    places = loads_in(node.subscripts[:-1]) if isinstance(node, Load) else []
    tiled, summed = {index for axis in axes for index in axis.indices}, set(matmul.opened.indices)
    return any(place.uses & summed for place in places) and any(place.uses & tiled for place in places)


def _bytes_for_each(node: Load) -> float:
    """For each lane. Several share an element that is found by a quotient."""
    divisors = (s.args[1] for s in node.subscripts if s.op == "//" and s.uses)
    return float(
        node.tensor.dtype.bytes / math.prod(each.label if each.op == "const" else math.inf for each in divisors)
    )
