"""Writes reductions: as matmuls where they are, in one loop where they can share it, and online under a maximum."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from tile_dsl.formulas.emit.block import Axis, Tile, Where
from tile_dsl.formulas.emit.elements import Axes, only_where
from tile_dsl.formulas.emit.matmuls import Matmuls
from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import (
    all_of,
    compare,
    factors,
    function,
    is_positive,
    multiply,
    negative,
    product,
    stored,
    subtract,
)
from tile_dsl.formulas.graph.formula import Store, storing
from tile_dsl.formulas.graph.nodes import (
    ONE,
    REAL,
    ZERO,
    Index,
    Node,
    Reduce,
    closed,
    conjuncts,
    const,
    elementwise,
    loads_in,
    new_index,
    walk,
)
from tile_dsl.formulas.graph.reductions import identity
from tile_dsl.formulas.graph.rewriting import replacing
from tile_dsl.formulas.graph.shifts import online_rate
from tile_dsl.formulas.schedule.layouts import (
    contiguous_indices,
    count_of,
    linear_tests,
    not_looked_up,
    one_axis,
    short_width,
    span_for,
)
from tile_dsl.formulas.schedule.matmuls import inner_matmuls, sides_of
from tile_dsl.formulas.schedule.scratch import NeedsRewrite, in_parts
from tile_dsl.formulas.schedule.tiles import LEAST_SPLIT, width_up_to

_STREAMING_BLOCKS = 4  # for each SM, that keep memory busy with no pipeline
_WORDS = {"sum": "a sum", "max": "a maximum", "min": "a minimum"}
_SHORT_ROW = 512
_UNEVEN_WAVES = 4
_SPLIT_STEP = 256  # terms, of which each part of a reduction has a multiple


class _Member(NamedTuple):
    """A reduction in a loop. `follows` is the maximum that it runs under online, at `rate`."""

    node: Reduce
    axes: Axes
    is_matmul: bool
    follows: Reduce | None = None
    rate: Node = ZERO

    @property
    def is_serial(self) -> bool:
        """Both axes of its tile are taken, so its own index gets none."""
        return len(self.axes) == 2 and not self.is_matmul


class _Running(NamedTuple):
    """A maximum so far. `values` has the stand-ins for it and its terms, and `rescales` what each rate rescales by."""

    values: dict[Node, Node]
    previous: Tile
    old: Node
    rescales: dict[Node, Tile]


class Reductions(Matmuls):
    blocks: Node  # of the launch
    partials: Sequence[Store]
    addends: Mapping[Reduce, Reduce]

    def reduce_all(self, roots: Sequence[Node], where: Where, order: Axes) -> None:
        needs: dict[Reduce, list[Reduce]] = {}

        def ready_in(nodes: Sequence[Node], bound: frozenset[Index]) -> list[Reduce]:
            """The outermost reductions that can be worked out here, and have not been."""

            def is_pending(node: Node) -> bool:
                return node.height > 0 and not (node.free.isdisjoint(bound) and self.lookup(node, where))

            found = []
            for node in walk(nodes, lambda node: is_pending(node) and not isinstance(node, Reduce)):
                if isinstance(node, Reduce) and is_pending(node):
                    is_ready = node.free.isdisjoint(bound)
                    if not (is_ready and node in needs):
                        inner = ready_in(
                            node.children, frozenset(node.opened.indices) | (frozenset() if is_ready else bound)
                        )
                        needs.update({node: inner} if is_ready else {})
                    found += [node] if is_ready else inner
            return found

        outermost = ready_in(roots, frozenset())
        for nodes in (outermost, [node for inner in needs.values() for node in inner]):
            if repeated := [node for node in nodes if self._should_store(node, where)]:
                reason = "a reduction is stored, since several tiles would each repeat it"
                raise NeedsRewrite({node: stored(node) for node in repeated}, reason)
        if strided := [node for node in needs if self._strides_through(node, where, order)]:
            raise NeedsRewrite({node: stored(node) for node in strided}, "a reduction along memory has its own launch")
        while pending := [node for node in needs if not self.lookup(node, where)]:
            group = self._mates(pending, needs, where, order)
            with self.at(self.level(group[0].node, where)):
                self._reduce(group, where)

    def _strides_through(self, node: Reduce, where: Where, order: Axes) -> bool:
        """Whether each element of a tile would walk along a row of its own."""
        loads = [each for each in loads_in([node]) if each.subscripts and each.uses > node.uses]
        is_row = any(each.subscripts[-1] in node.opened.indices for each in loads)
        return is_row and self._member(node, where, order).is_serial and self._can_store(node)

    def _member(self, node: Reduce, where: Where, order: Axes) -> _Member:
        axes = self.axes_of(node, where, order)
        is_tileable = not self.untiled.issuperset(node.opened.indices)
        own = [[index for index in axis.indices if index in node.uses] for axis in axes]
        return _Member(node, axes, len(axes) == 2 and is_tileable and sides_of(node, *own) is not None)

    def _mates(
        self, pending: list[Reduce], needs: Mapping[Reduce, list[Reduce]], where: Where, order: Axes
    ) -> list[_Member]:
        """The first, and those that can share its loop."""
        group = [lead := self._member(pending[0], where, order)]
        for node in pending[1:]:
            member, waits = self._member(node, where, order), {need for need in needs[node] if need in pending}
            is_alike = node.opened.indices == lead.node.opened.indices and member.is_serial == lead.is_serial
            if not is_alike or self.level(node, where) is not self.level(lead.node, where):
                continue
            top = next((m.node for m in group if {m.node} == waits and m.node.op != "sum" and not m.is_serial), None)
            if top and not self.untiled.issuperset(node.opened.indices) and (rate := online_rate(top, node)):
                group.append(member._replace(follows=top, rate=rate))
            elif not waits and linear_tests(node) == linear_tests(lead.node):
                group.append(member)
        return group

    def _plan(self, group: list[_Member], tests: set[Node]) -> tuple[tuple[Index, ...], int, bool, bool]:
        """The indices that are tiled, the tile's size, whether it spans them, and whether a matmul is inside."""
        indices, nodes, tiles, ask = (
            group[0].node.opened.indices,
            [m.node for m in group],
            self.sizes,
            self.setting.width,
        )
        candidates = [] if group[0].is_serial else [index for index in indices if index not in self.untiled]
        candidates = [*not_looked_up(candidates, nodes, self.setting)] if self.stages_loads else candidates
        is_matmul = all(member.is_matmul for member in group)
        tiled = one_axis(candidates, sorted(tests, key=lambda test: test.order), nodes, self.setting, is_matmul)
        if not tiled:
            return (), 0, False, False
        tiled = self._with_outer(tiled, candidates, group)
        is_chain = any(inner_matmuls(m.node, axis.indices) for m in group for axis in m.axes)
        count, is_plain = count_of(tiled), not any(index.is_ragged or index.block_size for index in tiled)
        if is_chain:
            span = ask(span_for, count) if is_plain and (count.op == "const" or indices[1:]) else None
            return tiled, tiles.size(tiled, min(tiles.sweep, span or tiles.sweep)), False, True
        if any(member.is_matmul for member in group):
            span = ask(span_for, count) if is_plain and any(scope.is_summing for scope in self.scope.chain()) else None
            return tiled, span or tiles.size(tiled, tiles.depth), span is not None, False
        spanned = next((axis for axis in self._spans.values() if axis.indices == tiled), None)
        room = max(8, tiles.elements // max(math.prod(axis.size for axis in member.axes) for member in group))
        room = min(room, short_width(tiled, self.setting) or room)
        longest = 4096 if any(member.follows for member in group) else 2048  # each step of a maximum crosses warps
        span = spanned.size if spanned else ask(width_up_to(room), count) if is_plain and tiles.spans else None
        return tiled, span or tiles.size(tiled, min(room, longest)), span is not None and is_plain, False

    def _with_outer(self, tiled: tuple[Index, ...], candidates: list[Index], group: list[_Member]) -> tuple[Index, ...]:
        """A short row would leave most lanes idle, so it is merged with the axes before it in memory."""
        nodes = [member.node for member in group]
        if not self.setting.machine.gpu or self.stages_loads or any(len(member.axes) > 1 for member in group):
            return tiled
        tested = {index for node in nodes for index in node.opened.condition.free}
        plain = [i for i in candidates if i not in tested and not (i.is_ragged or i.block_size or i.parents)]
        places = {each.subscripts for each in loads_in(nodes) if not each.uses.isdisjoint(tiled)}
        while set(tiled) < set(plain) and {place[-len(tiled) :] for place in places} == {tiled}:
            before = {place[-len(tiled) - 1 :][0] for place in places}
            outer = next((index for index in plain if {index} == before and index not in tiled), None)
            if outer is None or not self.setting.sizes.holds(compare("<=", count_of(tiled), _SHORT_ROW)):
                break
            tiled = outer, *tiled
        return tiled

    def _reduce(self, group: list[_Member], outer: Where) -> None:
        indices = group[0].node.opened.indices
        tests = set.intersection(*(set(conjuncts(member.node.opened.condition)) for member in group))
        tiled, size, spans, is_chain = self._plan(group, tests)
        is_single = spans and len(tiled) == len(indices)
        group = group[:1] if is_single else group
        self._consider_splitting(group, tiled, is_single)
        is_online = any(member.follows for member in group)
        plain = {member.node for member in group if member.is_matmul and not member.follows}
        joined = {node: lead for node, lead in self.addends.items() if {node, lead} <= plain}
        totals = {m.node: self._start(m, outer, is_single) for m in group if m.node not in joined}
        wide: dict[Reduce, Tile] = {}
        outside = self.scope
        with self.summing(indices, tiled, size, spans, tests, outer) as (where, axis, implied):
            running: dict[Reduce, _Running] = {}
            matmuls = []
            for member in sorted(group, key=lambda member: member.is_matmul):
                node, total = member.node, totals[joined.get(member.node, member.node)]
                masks, body = (
                    [test for test in conjuncts(node.opened.condition) if test not in implied],
                    node.opened.body,
                )
                is_masked, rescaling = False, list[Tile]()
                if member.follows:
                    body, masks, is_masked = self._follow(member, masks, where, lead := running[member.follows])
                    rescaling = [lead.rescales[member.rate]]
                if axis and member.is_matmul:
                    steps = self._multiply(node, body, masks, total, axis, where, is_single, is_masked, rescaling)
                    matmuls.append(steps)
                    continue
                self._rescale(total, rescaling)
                order = member.axes if axis is None else _with_axis(member, axis, is_chain)
                inside = [axis.inside] if axis and not is_masked else []
                if node.op != "sum" and not is_chain:  # or the compiler would track which rows are padding
                    inside += [each.inside for each in member.axes]
                term = only_where(all_of(*masks, *inside), body, identity(node.op, node.dtype))
                if axis is None or not (is_single or is_chain or is_online):
                    if axis:  # each lane keeps its own total until the loop ends
                        with self.at(outside):
                            wide[node] = total = self.new_tile("parts", order, total.dtype)
                            neutral = self.scalar_text(identity(node.op, node.dtype), outer)
                            self.write(f"T.fill({self.mention(total)}, {neutral})")
                    self.prepare([term], where, order)
                    nan = ", nan_propagate=True" * (node.dtype is REAL)
                    self.assign(
                        total,
                        term,
                        where,
                        "{0} += {1}" if node.op == "sum" else f"{{0}} = T.{node.op}({{0}}, {{1}}{nan})",
                    )
                    continue
                terms = self.fill(term, where, order)
                followers = [other.node for other in group if other.follows is node]
                if followers:
                    previous = self.new_tile("previous", member.axes, total.dtype)
                    self.write(f"T.copy({self.mention(total)}, {self.mention(previous)})")
                self._fold(node, terms, total, order.index(axis), is_single)
                if followers:
                    running[node] = self._lead(member, followers, terms, total, previous, where)
            for _ in zip_longest(*matmuls):
                pass
        for node, parts in wide.items():
            self._fold(node, parts, totals[node], parts.axes.index(axis) if axis else 0, False)
        self.known |= {self.key(node, outer): total for node, total in totals.items()}
        self.known |= {self.key(node, outer): "0.0" for node in joined}
        self._note(group, size, spans, bool(implied) or any(test.op == ">=0" for test in tests))

    def _start(self, member: _Member, where: Where, is_single: bool) -> Tile:
        node = member.node
        stem = "products" if member.is_matmul else {"sum": "total", "max": "top", "min": "least"}[node.op]
        total = self.new_tile(stem, member.axes, self.printer(where, ()).type_of(node))
        total.is_accumulator = member.is_matmul
        if node.initial.args or node.initial.op == "scalar":
            self.prepare([node.initial], where, member.axes)
            self.assign(total, node.initial, where)
        elif not is_single or node.initial is not identity(node.op, node.dtype):
            start = self.scalar_text(node.initial, where)
            self.write(
                f"T.clear({self.mention(total)})" if node.op == "sum" else f"T.fill({self.mention(total)}, {start})"
            )
        return total

    def _fold(self, node: Reduce, terms: Tile, total: Tile, dim: int, is_single: bool) -> None:
        options = "" if is_single and node.initial is identity(node.op, node.dtype) else ", clear=False"
        options += ", nan_propagate=True" * (node.op != "sum" and node.dtype is REAL)
        self.write(f"T.reduce_{node.op}({self.mention(terms)}, {self.mention(total)}, dim={dim}{options})")

    def _lead(
        self, top: _Member, followers: list[Reduce], terms: Tile, total: Tile, previous: Tile, where: Where
    ) -> _Running:
        """The stand-ins for a running maximum and its terms. While it has met no term, 0 stands for it."""
        assert isinstance(where, dict)
        marker = new_index(ZERO, const(2))
        where[marker] = Axis((marker,), 0, ZERO, self.scope)
        self.assign(
            shift := self.new_tile("shift", top.axes, total.dtype), self._finite(top.node, total, marker, 0.0), where
        )
        values = {top.node: self.hold(shift, REAL, marker), top.node.opened.body: self.hold(terms, REAL, marker)}
        self.count_passes([replacing(values.get)(node.opened.body)] for node in followers)
        return _Running(values, previous, self.hold(previous, REAL, marker), {})

    def _finite(self, top: Reduce, tile: Tile, marker: Index, otherwise: float) -> Node:
        value = self.hold(tile, REAL, marker)
        return only_where(compare("==", value, identity(top.op, REAL)), const(otherwise), value)

    def _follow(
        self, member: _Member, masks: list[Node], where: Where, running: _Running
    ) -> tuple[Node, list[Node], bool]:
        """A sum's term under the maximum so far, the masks that it needs, and whether its padding is 0 already."""
        top, rate, (values, previous, old, rescales) = member.follows, member.rate, running
        assert top
        if rate not in rescales:
            factor = function("exp", multiply(subtract(values[top], old), rate))
            factor = only_where(compare("==", old, identity(top.op, REAL)), const(0.0), factor)
            self.prepare([rate], where, previous.axes)
            self.assign(rescale := self.new_tile("rescale", previous.axes, previous.dtype), factor, where)
            rescales[rate] = rescale
        body, terms = replacing(values.get)(member.node.opened.body), values[top.opened.body]
        rows = top.uses - _batch(member, where)
        own = [part for part in factors(body) if not part.uses.isdisjoint(rows & terms.uses)]
        falls = is_positive(product(list(factors(negative(rate) if top.op == "max" else rate))))
        is_zero = (
            len(own) == 1 and own[0].op in ("exp", "exp2") and falls and terms in walk(own)
        )  # where the terms are masked
        is_zero &= member.is_matmul or own == [body]
        # A test of no row also masks a matmul's other operand, whose hidden values may be anything.
        shown = rows if member.is_matmul else top.uses
        hidden = {test for test in conjuncts(top.opened.condition) if is_zero and not test.uses.isdisjoint(shown)}
        return body, [test for test in masks if test not in hidden], is_zero

    def _consider_splitting(self, group: list[_Member], tiled: tuple[Index, ...], is_single: bool) -> None:
        """Where there are too few tiles to fill a GPU, several blocks share a long reduction."""
        machine, indices = self.setting.machine, group[0].node.opened.indices
        tested = {index for member in group for index in member.node.opened.condition.free}
        is_decoding = any(self.is_one_tile(axis) for member in group for axis in member.axes)
        is_decoding &= not any(index.stop in self.setting.parts for index in tested)
        free = [i for i in indices if i.start is ZERO and (is_decoding or not (i in tested or i.is_ragged))]
        free = [index for index in free if index.parents.isdisjoint(indices)]
        if not machine.gpu or self.partials or any(scope.is_summing for scope in self.scope.chain()):
            return
        self._consider_storing_terms([member.node for member in group])
        if is_single or not free:
            return
        if any(storing(m.node, "", REAL) is None or any(i.is_ragged for i in m.node.free) for m in group):
            return
        slots = machine.sms * (1 if self.stages_loads else _STREAMING_BLOCKS)
        if is_decoding:  # an SM holds two such blocks, and uneven ranges need several waves to even out
            slots *= 2 * (_UNEVEN_WAVES if free[0].is_ragged else 1)
        is_few = compare("<=", integers.times(self.blocks, 2), slots)
        if self.setting.sizes.holds(all_of(is_few, compare("<=", LEAST_SPLIT, count_of(indices)))):
            step = _SPLIT_STEP if (free[0],) == tiled else 1
            wanted = integers.floordiv(slots, self.blocks)
            parts = integers.extreme(
                "greatest", 1, integers.extreme("least", wanted, integers.ceildiv(count_of(free[:1]), step))
            )
            if parts is ONE:
                return
            self.setting.parts.add(parts)
            reason = "a reduction is split among blocks, since its result has too few tiles to fill the GPU"
            raise NeedsRewrite(in_parts([member.node for member in group], free[0], parts, step), reason)

    def _consider_storing_terms(self, nodes: list[Reduce]) -> None:
        """Terms that each reduce a row of their own, as those of a mean loss do, get a block each."""
        changes: dict[Node, Node] = {}
        for node in () if self.stages_loads else nodes:
            indices, condition, body = node.opened
            inner = [each for each in elementwise([body]) if isinstance(each, Reduce) and each.uses & {*indices}]
            if inner and body.dtype is REAL and self._can_store(body):
                longest = integers.extreme("greatest", *(count_of(each.opened.indices) for each in inner))
                is_few = compare("<=", self.blocks, self.setting.machine.sms)
                if self.setting.sizes.holds(all_of(is_few, compare("<=", _SHORT_ROW, longest))):
                    changes[node] = closed(node.op, indices, condition, stored(body), node.initial)
        if changes:
            raise NeedsRewrite(changes, "a reduction's terms are stored, since each takes a block to work out")

    def _note(self, group: list[_Member], size: int, spans: bool, is_bounded: bool) -> None:
        kinds = ["a matmul" if m.is_matmul else _WORDS[m.node.op] for m in group]
        what = " and ".join(filter(None, (", ".join(kinds[:-1]), kinds[-1])))
        note = (
            f"{what} in one tile"
            if spans
            else f"{what} in {'one loop' if group[1:] else 'a loop'} of {size or 1} at a time"
        )
        note += ", online" * any(member.follows for member in group)
        self.notes[note + ", skipping hidden tiles" * (is_bounded and size > 0 and not spans)] = None
        has_matmul = any(
            sides_of(n, *(axis.indices for axis in m.axes)) for m in group if m.is_serial for n in walk([m.node])
        )
        if group[0].is_serial and not has_matmul and any(index.stop.op != "const" for index in group[0].node.bound):
            self.slow["a reduction for each element of a tile is no matmul, so it takes one term at a time"] = None


def _batch(member: _Member, where: Where) -> set[Index]:
    return {index for index, axis in where.items() if not axis.size}


def _with_axis(member: _Member, summed: Axis, is_chain: bool) -> Axes:
    """The axis that lies along memory comes last."""
    along = contiguous_indices([member.node])
    is_down = not is_chain and along.isdisjoint(summed.indices) and not summed.spans
    return (summed, *member.axes) if is_down else (*member.axes, summed)
