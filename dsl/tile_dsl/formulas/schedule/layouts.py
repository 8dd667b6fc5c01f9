"""Which of a launch's indices become the rows and the columns of a block's tile. The rest count blocks."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import compare, factors
from tile_dsl.formulas.graph.formula import Formula, Store, segment_of
from tile_dsl.formulas.graph.groups import block_of
from tile_dsl.formulas.graph.nodes import Index, Node, Reduce, conjuncts, elementwise, is_static, loads_in, walk
from tile_dsl.formulas.graph.reductions import is_matmul
from tile_dsl.formulas.graph.sizes import Sizes
from tile_dsl.formulas.schedule.boxes import is_box
from tile_dsl.formulas.schedule.matmuls import Side, inner_matmuls, operand_type, sides_of
from tile_dsl.ir.dtypes import DType, float32
from tile_dsl.targets.machines import Machine

_SPANS = (16, 32, 64, 96, 128, 192, 256)  # the widths at which one tile of a matmul takes a whole axis
_LEAST_TILE, _WELL_FILLED = 64, 0.6  # merged indices are gathered, at a fraction of the speed of a box
_WIDE_ROW, _SHORT_SEGMENT, _LONG_RANGE = 256, 32, 4096
FEW_ROWS = 64


@dataclass
class Setting:
    """What a formula is scheduled for. `variant` picks another of the tilings than the best estimate."""

    formula: Formula
    sizes: Sizes
    machine: Machine
    variant: int = 0
    stored: set[Node] = field(default_factory=set)  # what has been put in scratch, or cannot be, in canonical form
    copies: set[str] = field(default_factory=set)  # the scratch that only holds another tensor's elements
    parts: set[Node] = field(default_factory=set)  # the numbers of parts into which reductions have been split

    def width(self, function: Callable[[int], int | None], count: Node) -> int | None:
        """A tile's, to span `count`. None for a batch or a length, so that those compile nothing new."""
        return self.sizes.ask(function, count) if self.formula.lengths.isdisjoint(walk([count])) else None


class Layout(NamedTuple):
    """Several indices on one axis are merged. With `is_inner` one block takes all the columns of its rows.

    A "matmul" is the tile's own, and a "chain" has one inside another's loop. Otherwise reductions run along "rows" or
    down "columns" of memory, or there are none.
    """

    kind: Literal["matmul", "chain", "rows", "columns", "pointwise"]
    rows: tuple[Index, ...]
    columns: tuple[Index, ...] = ()
    is_inner: bool = False
    operands: DType = float32


def span_for(length: int) -> int | None:
    return next((span for span in _SPANS if length <= span), None)


def count_of(indices: Sequence[Index]) -> Node:
    """Of their iterations together. A range from memory counts as the most that it can be, or as long."""
    return integers.times(*(integers.static_bound(integers.extent(index), True) or 2**12 for index in indices))


def are_few(rows: Collection[Index], sums: Sequence[Reduce], setting: Setting) -> bool:
    """As a decoding step's queries are. Rows as long as another axis are not asked, so self-attention builds once."""
    others = {index for node in sums for index in (*node.uses, *node.opened.indices)}.difference(rows)
    ends = {arm for index in others for arm in integers.arms("least", index.stop)}
    if any(index.is_ragged or (index.stop in ends and index.stop.op != "const") for index in rows):
        return False
    return setting.sizes.holds(compare("<=", count_of(list(rows)), FEW_ROWS))


def short_width(indices: Sequence[Index], setting: Setting) -> int | None:
    """For ranges from memory whose mean is short, as a graph's edges are."""
    if not (segments := [each for index in indices if (each := segment_of(index))]):
        return None
    is_short = compare("<=", count_of(indices), integers.times(count_of(segments), _SHORT_SEGMENT))
    return _SHORT_SEGMENT if setting.sizes.holds(is_short) else None


def contiguous_indices(roots: Sequence[Node]) -> set[Index]:
    """Those along which the largest loads lie."""
    loads = [each for each in loads_in(roots) if each.subscripts]
    rank = max((len(each.uses) for each in loads), default=0)
    return {index for each in loads if len(each.uses) == rank for index in each.subscripts[-1].uses}


def _fills_tiles(length: int) -> bool:
    return length >= _WELL_FILLED * (length + -length % _LEAST_TILE)


def _is_better_tile(length: int, other: int) -> bool:
    """As queries are, beside the few heads that share their keys."""
    return other < min(length, _WELL_FILLED * _LEAST_TILE)


def _if_wide(length: int) -> int | None:
    return _WIDE_ROW if length >= _WIDE_ROW else None


def _is_long(length: int) -> bool:
    return length >= _SPANS[0]


def one_axis(
    candidates: Sequence[Index], tests: Sequence[Node], roots: Sequence[Node], setting: Setting, in_matmul: bool = False
) -> tuple[Index, ...]:
    """The indices that make one axis of a tile: a single one where that wastes little, since then tiles are boxes."""
    uneven = [index for index in candidates if index.is_ragged or not is_static(integers.extent(index))]
    if len(candidates) < 2 or uneven:
        return tuple(uneven[-1:] or candidates)
    bounds = [test for test in tests if test.op == ">=0" and all(index.stop.op != "const" for index in test.uses)]
    bounded = [index for index in candidates if any(index in test.uses for test in bounds)]
    if bounded and (bounded != list(candidates[: len(bounded)]) or len(bounded) == len(candidates)):
        return (bounded[-1],)
    rest = [index for index in candidates if index not in bounded]
    if in_matmul and bounded and setting.sizes.ask(_is_better_tile, count_of(bounded[-1:]), count_of(rest)):
        return (bounded[-1],)
    if in_matmul and setting.machine.has_producer and is_box(rest, roots):
        return tuple(rest)
    lasts = {each.subscripts[-1] for each in loads_in(roots) if len(each.uses) > 1}
    for index in reversed(rest):
        if index in lasts and setting.sizes.ask(_is_long, integers.extent(index)):
            return (index,)
    for index in reversed(rest) if setting.machine.gpu else ():
        if setting.sizes.ask(_fills_tiles, integers.extent(index)):
            return (index,)
    return tuple(rest)


def not_looked_up(candidates: Sequence[Index], roots: Sequence[Node], setting: Setting) -> Sequence[Index]:
    """Of a block's number in a table and the place within that block, only the place gives tiles that are boxes."""
    tables = loads_in(subscript for each in loads_in(roots) for subscript in each.subscripts)
    direct = [index for index in candidates if not any(index in table.uses for table in tables)]
    is_better = 0 < len(direct) < len(candidates) and setting.sizes.ask(_is_long, count_of(direct))
    return direct if is_better else candidates


def untiled_in(stores: Sequence[Store]) -> set[Index]:
    """The indices each of whose values has a range of its own: one in memory, or a chunk of a reduction."""
    nodes = list(walk(root for store in stores for root in store.roots))
    found = {parent for node in nodes if isinstance(node, Index) for parent in node.parents}
    for node in (node for node in nodes if isinstance(node, Reduce)):
        for test in (test for test in conjuncts(node.opened.condition) if test.op == ">=0"):
            lines = {
                index: integers.coefficient(test.args[0], index)
                for index in test.uses & node.uses - node.opened.body.uses
            }
            found |= {index for index, line in lines.items() if line and line[0].label not in (1, -1)}
    return found


def outer_reductions(stores: Sequence[Store]) -> list[Reduce]:
    return [node for node in elementwise(root for store in stores for root in store.roots) if isinstance(node, Reduce)]


def linear_tests(node: Reduce) -> frozenset[Node]:
    """They bound its loop, so only reductions that have the same ones share a loop."""
    return frozenset(test for test in conjuncts(node.opened.condition) if test.op == ">=0")


def mask_blocks(stores: Sequence[Store], rows: Sequence[Index]) -> list[tuple[int, int]]:
    """The heights and widths of the blocks that masks in memory hide whole."""
    tests = ((node, test) for node in outer_reductions(stores) for test in conjuncts(node.opened.condition))
    blocks = [(block_of(test, rows[0]), node, test) for node, test in tests if test.reads_memory and rows]
    return [(height, block_of(test, node.opened.indices[-1]) or height) for height, node, test in blocks if height]


def choose_layout(stores: Sequence[Store], setting: Setting) -> Layout:
    widest = max(stores, key=lambda store: len(store.indices))
    untiled = untiled_in(stores)
    indices = [index for index in widest.indices if index not in untiled]
    along = [index for index in indices if widest.subscripts and index in widest.subscripts[-1].uses]
    indices.sort(key=along.__contains__)
    reductions = sorted(outer_reductions(stores), key=lambda node: (-len(node.uses), -node.height))
    for node in reductions:
        if layout := _as_matmul(node, indices, reductions, setting):
            return layout
    for node in reductions:
        if layout := _around_matmul(node, indices, reductions, setting):
            return layout
    whole = [node for node in reductions if node.free >= set(indices)]
    for node in whole:
        for index in reversed(indices):
            if pairs := inner_matmuls(node, [index]):
                rows = _same_side(indices, *pairs[0])
                axis = one_axis(rows, conjuncts(node.opened.condition), [node], setting)
                return Layout("chain", axis, operands=operand_type(pairs[0], setting.formula))
    if not indices:
        return Layout("rows", ())
    *others, last = indices
    if any(_runs_along_memory(node) for node in whole):
        return Layout("rows", _merged(indices, setting))
    if whole and not any(node.free >= set(others) for node in reductions if node not in whole):
        return Layout("columns", (), (max(reversed(indices), key=contiguous_indices(whole).__contains__),))
    statistics = [node for node in reductions if node.free >= set(others) and last not in node.free]
    is_plain = not any(inner_matmuls(node, [index]) for node in statistics for index in others)
    if any(map(_runs_along_memory, statistics)) and is_plain:
        return Layout("rows", _merged(others, setting), (last,), is_inner=True)
    is_shifted = any(
        s.op == "+" and s.uses & {*others[-1:]} for store in stores for x in store.loads for s in x.subscripts
    )
    return Layout(
        "pointwise",
        _merged(others[-1:] if is_shifted and setting.width(_if_wide, count_of([last])) else others, setting),
        (last,),
    )


def _merged(indices: Sequence[Index], setting: Setting) -> tuple[Index, ...]:
    """A CPU checks a box's bounds once and skips its padding, but would check each element of merged rows."""
    return tuple(
        [index for index in indices if index.is_ragged][-1:] or (indices if setting.machine.gpu else indices[-1:])
    )


def _runs_along_memory(node: Reduce) -> bool:
    """Or is long and loads nothing, so that its own terms fill a block."""
    own, count = set(node.opened.indices), count_of(node.opened.indices)
    is_long = count.op == "const" and count.label > _LONG_RANGE
    return bool(contiguous_indices([node]) & own) or (is_long and not any(x.uses & own for x in loads_in([node])))


def _same_side(indices: Collection[Index], own: Side, other: Side) -> list[Index]:
    foreign = {index for node in (*other.parts, *other.tests) for index in node.uses}
    return [index for index in indices if index not in foreign and any(index in part.uses for part in own.parts)]


def _around_matmul(
    node: Reduce, indices: Sequence[Index], reductions: Sequence[Reduce], setting: Setting
) -> Layout | None:
    """A reduction whose terms are whole matmuls, such as one over heads, unless its own index is the longer axis."""
    for inner in (inner for inner in walk([node]) if isinstance(inner, Reduce) and inner is not node):
        if (layout := _as_matmul(inner, indices, reductions, setting)) and not layout.is_inner:
            own = count_of(node.opened.indices)
            if all(setting.sizes.holds(compare("<=", own, count_of(axis))) for axis in (layout.rows, layout.columns)):
                return layout
    return None


def _as_matmul(node: Reduce, indices: Sequence[Index], reductions: Sequence[Reduce], setting: Setting) -> Layout | None:
    pairs = (sides_of(node, [row], [column]) for column in reversed(indices) for row in reversed(indices))
    pair = next(filter(None, pairs), None)
    if pair is None:
        return None
    if pair[0].raw and not pair[1].raw:  # only the left operand can stay in registers
        pair = pair[::-1]
    tests = conjuncts(node.opened.condition)
    own = [_same_side(indices, Side(a.parts, ()), Side(b.parts, ())) for a, b in (pair, pair[::-1])]
    matmuls = [other for other in reductions if other.uses == node.uses and is_matmul(other)]
    batch = {i for other in matmuls for i in other.uses if all(i in part.uses for part in factors(other.opened.body))}
    own = [[index for index in each if index not in batch] or each for each in own]  # so that all stay matmuls
    own = [[*not_looked_up(each, [node], setting)] for each in own]
    rows, columns = (one_axis(each, tests, [node], setting, in_matmul=True) for each in own)
    if setting.machine.gpu and own[0][1:] and inner_matmuls(node, own[0]) and are_few(own[0], [node], setting):
        rows = tuple(own[0])  # one block then loads the keys for all of them
    if not rows or not columns or not (pair := sides_of(node, rows, columns)):
        return None
    shared = [n for n in walk(reductions) if isinstance(n, Reduce) and n.uses.isdisjoint(columns) and n.uses & {*rows}]
    is_chain = any(inner_matmuls(each, rows) for each in reductions)
    is_inner = bool(shared) and not columns[0].is_ragged and setting.width(span_for, count_of(columns)) is not None
    return Layout(
        "chain" if is_chain and is_inner else "matmul", rows, columns, is_inner, operand_type(pair, setting.formula)
    )
