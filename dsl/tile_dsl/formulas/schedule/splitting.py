"""Makes two indices of one whose groups share a matrix, as in `W[Expert[i // 128], j, k]`. A group is then a matmul."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import all_of, compare
from tile_dsl.formulas.graph.formula import Formula, Store
from tile_dsl.formulas.graph.groups import can_split, in_groups, quotient_in, shared_quotients
from tile_dsl.formulas.graph.nodes import TRUE, Index, Node, Reduce, fresh_names, loads_in, walk
from tile_dsl.formulas.graph.reductions import identity, is_matmul, reduction
from tile_dsl.formulas.graph.rewriting import Rewrite, replacing, starting_from
from tile_dsl.formulas.schedule.layouts import Setting, are_few

_LEAST_TILE, _LEAST_SWEEP = 16, 64


class _Split(NamedTuple):
    indices: tuple[Index, ...]
    test: Node
    visit: Rewrite


def with_groups_split(setting: Setting) -> Formula:
    def in_reduction(node: Node) -> Node:
        if not isinstance(node, Reduce) or node.height < 2:
            return node
        indices, condition, body = node.opened_with(fresh_names(node.bound))
        if (split := _split(indices, [*_quotients([body], setting), *_pages(body, setting)], setting)) is None:
            return node
        result = reduction(node.op, split.indices, all_of(split.visit(condition), split.test), split.visit(body))
        is_plain = node.initial is identity(node.op, node.dtype)
        return result if is_plain else starting_from(node.op, node.initial, result)

    def in_store(store: Store) -> Store:
        fresh = store.fresh()
        if (split := _split(fresh.indices, _quotients(fresh.roots, setting), setting)) is None:
            return store.rewritten(replacing(lambda _: None, in_reduction))
        moved = replace(fresh, indices=()).rewritten(split.visit)
        return in_store(replace(moved, indices=split.indices, condition=all_of(moved.condition, split.test)))

    return replace(setting.formula, stores=tuple(map(in_store, setting.formula.stores)))


def _quotients(roots: Sequence[Node], setting: Setting) -> list[Node]:
    """A matmul that has rows enough of its own is left as it is."""
    return [
        quotient
        for node in walk(roots)
        if isinstance(node, Reduce)
        for quotient, rows in shared_quotients(node)
        if not rows or (setting.machine.gpu and are_few(rows, [node], setting))
    ]


def _pages(body: Node, setting: Setting) -> Iterator[Node]:
    """`j // page`, of a matmul's operand `K[Table[j // page], j % page]`. Tiles of one page are boxes.

    Short pages make short sweeps, which only few rows have the time for.
    """
    for node in (node for node in walk([body]) if isinstance(node, Reduce) and is_matmul(node) and setting.machine.gpu):
        for each, rest in ((x, s) for x in loads_in([node]) for s in x.subscripts if s.op == "%"):
            (index, page), others = rest.args, [subscript for subscript in each.subscripts if subscript is not rest]
            quotient = quotient_in(others, index) if isinstance(index, Index) else None
            if quotient and quotient.args == rest.args and any(other.reads_memory for other in others):
                least = _LEAST_TILE if are_few(node.uses - each.free, [node], setting) else _LEAST_SWEEP
                yield from [quotient] * setting.sizes.holds(compare("<=", least, page))


def _split(indices: Sequence[Index], quotients: Sequence[Node], setting: Setting) -> _Split | None:
    sizes, least = setting.sizes, 1 if setting.machine.gpu else _LEAST_TILE  # a GPU waits for the matrix anyway
    for quotient in quotients:
        index, size = quotient.args
        if not isinstance(index, Index) or not can_split(index, indices):
            continue
        if not sizes.holds(compare("<=", least, size)):
            continue
        # As many groups as `H // (H // G)` says are often G. A length must not ask, or it would compile anew.
        is_even = size.op == "//" and size.args[0] is index.stop
        is_even = is_even and sizes.holds(compare("==", integers.mod(*size.args), 0))
        group, member, visit = in_groups(quotient, size.args[1] if is_even else integers.ceildiv(index.stop, size))
        at = indices.index(index)
        later: list[Any] = [visit(each) for each in indices[at + 1 :]]
        test = TRUE if is_even else compare("<", visit(index), index.stop)
        return _Split((*indices[:at], group, member, *later), test, visit)
    return None
