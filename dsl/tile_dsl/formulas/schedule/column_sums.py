"""Sums down the columns, such as the gradient of a norm's weight, join a launch that reads the same rows anyway."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import load
from tile_dsl.formulas.graph.formula import Store
from tile_dsl.formulas.graph.nodes import (
    REAL,
    TRUE,
    ZERO,
    Index,
    Node,
    Reduce,
    loads_in,
    new_index,
    new_tensor,
    renamed,
)
from tile_dsl.formulas.graph.reductions import reduction
from tile_dsl.formulas.graph.rewriting import replacing
from tile_dsl.formulas.schedule.layouts import Layout, Setting, choose_layout, count_of, outer_reductions
from tile_dsl.formulas.schedule.scratch import Scratch
from tile_dsl.formulas.schedule.tiles import SUMMED_ELEMENTS, summing_blocks, width_up_to

_MOST_SUMS = 2  # each takes as many registers as a row


def with_column_sums(groups: Sequence[list[Store]], setting: Setting, scratch: Scratch) -> list[list[Store]]:
    """Each block then takes many rows, and stores its own totals. A later launch adds those."""
    stores = [store for group in groups for store in group]
    needed = {tensor for store in stores for tensor in (store.previous, *store.reads)}
    movable = [group for group in groups if all(store.target not in needed and store.covers for store in group)]
    if not setting.machine.gpu or setting.formula.written or len(groups) < 2:
        return list(groups)
    for host in groups:
        if not any(outer_reductions(group) and len(group[0].indices) == 1 for group in movable if group is not host):
            continue
        layout = choose_layout(host, setting)
        if layout.kind != "rows" or not layout.is_inner or not layout.rows:
            continue
        indices, found = (*layout.rows, *layout.columns), dict[Node, Node]()
        if any(index.is_ragged or index.parents for index in indices) or any(set(s.indices) - {*indices} for s in host):
            continue
        guests = []
        for group in (group for group in movable if group is not host):
            terms = {node: _term(node, layout, host) for node in outer_reductions(group)}
            if terms and all(terms.values()) and len(found | terms) <= _MOST_SUMS:
                found |= {node: term for node, term in terms.items() if term}
                guests.append(group)
        if not guests or not (width := setting.width(width_up_to(SUMMED_ELEMENTS), count_of(layout.columns))):
            continue
        blocks = integers.extreme("least", count_of(layout.rows), setting.machine.sms * summing_blocks(width))
        partial, totals = [], {}
        for node, term in found.items():
            parts = new_tensor(scratch.name("Sums"), (blocks, layout.columns[0].stop), scratch.real, "empty")
            partial.append(Store(parts, parts.following(), indices, TRUE, layout.columns, term, "partial"))
            part = new_index(ZERO, blocks)
            totals[node] = reduction("sum", [part], TRUE, load(parts.following(), (part, *node.free)))
        last = [[store.rewritten(replacing(totals.get)) for store in group] for group in guests]
        joined = [*host, *(replace(store, location=host[0].location) for store in partial)]
        return [*(joined if group is host else group for group in groups if group not in guests), *last]
    return list(groups)


def _term(node: Reduce, layout: Layout, host: Sequence[Store]) -> Node | None:
    """In the host's indices, if it is summed over all the host's rows, and reads a matrix that the host does."""
    indices, condition, body = node.opened
    own: tuple[Index, ...] = (*indices, *node.free)
    theirs = *layout.rows, *layout.columns
    is_plain = node.op == "sum" and node.dtype is REAL and node.height == 1 and condition is TRUE
    if not is_plain or len(node.free) != 1 or [index.args for index in own] != [index.args for index in theirs]:
        return None
    (term,) = renamed([body], dict(zip(own, theirs, strict=True)))
    loads, shared = loads_in([term]), {each for store in host for each in store.loads if each.uses == {*theirs}}
    is_ready = all(each.tensor.origin == "input" for each in loads) and layout.columns[0].start is ZERO
    return term if is_ready and not shared.isdisjoint(loads) else None
