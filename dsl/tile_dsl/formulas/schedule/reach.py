"""A mask that is not linear, such as `Document[i] == Document[j]`, gets bounds: the first and last block that is seen.

Two small launches find them once for all the heads. Loops then skip what lies outside, as under a linear bound.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import all_of, compare, load, where
from tile_dsl.formulas.graph.formula import Formula, Store, storing
from tile_dsl.formulas.graph.groups import block_of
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
    in_order,
    is_static,
    new_index,
    walk,
)
from tile_dsl.formulas.graph.rewriting import replacing, substitute
from tile_dsl.formulas.schedule.matmuls import inner_matmuls
from tile_dsl.formulas.schedule.scratch import Scratch
from tile_dsl.ir.dtypes import int32
from tile_dsl.ir.errors import Location

_BLOCK = 128  # rows that share their bounds, and columns to which those are rounded


def with_reach_bounded(formula: Formula, scratch: Scratch) -> Formula:
    bounder = _Bounder(scratch)
    for store in formula.stores:
        bounded = store.rewritten(replacing(lambda _: None, partial(bounder.bounded, store.location)))
        bounder.stores.append(bounded)
    return replace(formula, stores=tuple(bounder.stores))


def _masks(node: Reduce) -> Iterator[tuple[Node, Index, Index]]:
    """The tests that are worth a search, each with its row and its column."""
    indices, condition, body = node.opened
    scores = [each for each in walk([body]) if isinstance(each, Reduce)]
    for test in (test for test in conjuncts(condition) if (test.reads_memory or test.op == "or") and not test.height):
        columns = test.uses.intersection(indices)
        rows = [index for index in test.uses - columns if inner_matmuls(node, [index])]
        if len(rows) != 1 or len(columns) != 1 or all(each.uses <= test.uses for each in scores):
            continue
        (row,), (column,) = rows, columns
        is_plain = all(index.start is ZERO and is_static(index.stop) and not index.block_size for index in test.free)
        # Two launches may round differently.
        is_exact = all(each.dtype is not REAL or each.op in ("load", "const") for each in walk([test]))
        if is_plain and is_exact and not (block_of(test, row) and block_of(test, column)):
            yield test, row, column


def _leaves_gaps(mask: Node, column: Index) -> bool:
    """Whether it joins ranges that may lie apart, as the first few keys and a window do."""
    lines = [arm.op == ">=0" and integers.coefficient(arm.args[0], column) for arm in mask.args]
    return mask.op == "or" and not (all(lines) and len({line[0] for line in lines if line} - {ZERO}) == 1)


class _Bounder:
    def __init__(self, scratch: Scratch) -> None:
        self.scratch, self.stores = scratch, list[Store]()
        self.ends: dict[tuple[Node, Index, Index], Node] = {}

    def bounded(self, location: Location | None, node: Node) -> Node:
        if not isinstance(node, Reduce) or node.height < 2 or not (masks := list(_masks(node))):
            return node
        self.ends |= {mask: self._search(*mask, location) for mask in masks if mask not in self.ends}
        indices, condition, body = node.opened
        return closed(node.op, indices, all_of(condition, *(self.ends[mask] for mask in masks)), body, node.initial)

    def _search(self, mask: Node, row: Index, column: Index, location: Location | None) -> Node:
        blocks = {index: new_index(ZERO, integers.ceildiv(index.stop, _BLOCK)) for index in (row, column)}
        lane = new_index(ZERO, const(_BLOCK**2))
        digits = zip(in_order(blocks, [mask]), (integers.floordiv, integers.mod), strict=True)
        places = {i: integers.plus(integers.times(blocks[i], _BLOCK), digit(lane, _BLOCK)) for i, digit in digits}
        shown = all_of(substitute(mask, places), *(compare("<", place, index.stop) for index, place in places.items()))
        seen = self._stored(closed("max", [lane], shown, ONE, ZERO), "Seen", location)
        # Each end is a distance from the other side, so that rows that see nothing get an empty range.
        side, block = new_index(ZERO, const(2)), blocks[column]
        distance = where(compare("==", side, ZERO), integers.minus(block.stop, block), integers.plus(block, 1))
        reach = self._stored(closed("max", [block], compare("<", 0, seen), distance, ZERO), "Reach", location)
        back, stop = (substitute(reach, {blocks[row]: integers.floordiv(row, _BLOCK), side: at}) for at in (ZERO, ONE))
        start = integers.times(integers.minus(block.stop, back), _BLOCK)
        ends = all_of(compare("<=", start, column), compare("<", column, integers.times(stop, _BLOCK)))
        if not _leaves_gaps(mask, column):  # a test in each iteration costs a sixth of a full tile's time
            return ends
        own = substitute(seen, {block: integers.floordiv(index, _BLOCK) for index, block in blocks.items()})
        return all_of(ends, compare("<", 0, own))

    def _stored(self, value: Node, stem: str, location: Location | None) -> Node:
        store = storing(value, self.scratch.name(stem), int32)
        assert store
        self.stores.append(replace(store, location=location))
        return load(store.target, store.subscripts)
