"""Finds indices that run in groups: the heads that share their keys, or the rows that share a block of a table."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import factors
from tile_dsl.formulas.graph.nodes import REAL, ZERO, Index, Node, Reduce, is_static, new_index, walk
from tile_dsl.formulas.graph.rewriting import Rewrite, substituting


def quotient_in(roots: Sequence[Node], index: Index) -> Node | None:
    """`index // size`, if they use the index in no other way."""
    nodes = list(walk(roots, lambda node: index in node.uses))
    readers = [node for node in nodes if index in node.uses and index in node.children]
    if index in roots or len(readers) != 1 or index.start is not ZERO:
        return None
    return readers[0] if readers[0].op == "//" and is_static(readers[0].args[1]) else None


def can_split(index: Index, indices: Sequence[Index]) -> bool:
    """Whether it is one of them, and no range needs it whole, as `Starts[e]` to `Starts[e + 1]` does."""
    children = [each for each in indices if index in each.parents]
    return index in indices and all(quotient_in(each.args, index) for each in children)


def in_groups(quotient: Node, count: Node) -> tuple[Index, Index, Rewrite]:
    """For `index // size`: the indices of `count` groups and of their members, and what puts them in its place."""
    index, size = quotient.args
    assert isinstance(index, Index)
    group, member = new_index(ZERO, count), new_index(ZERO, size, index.block_size)
    value = integers.plus(integers.times(group, size), member)
    return group, member, substituting({quotient: group, index: value})


def block_of(test: Node, index: Index) -> int:
    """The constant by which it divides the index, or 0 if it has other uses for it."""
    quotient = quotient_in([test], index)
    return max(quotient.args[1].label, 0) if quotient and quotient.args[1].op == "const" else 0


def shared_quotients(node: Node) -> Iterator[tuple[Node, Collection[Index]]]:
    """Those whose groups multiply by one matrix each in this sum, with the rows that it has without them."""
    if not isinstance(node, Reduce) or node.op != "sum" or node.dtype is not REAL:
        return
    parts = list(factors(node.opened.body))
    for index, column in itertools.permutations(sorted(node.uses, key=lambda each: each.order), 2):
        matrix = [part for part in parts if column in part.uses]
        rest = {each for part in parts if part not in matrix for each in part.uses}
        if index in rest and (quotient := quotient_in(matrix, index)):
            yield quotient, (rest & node.uses).difference(*(part.free for part in matrix))


def is_matmul_by_groups(node: Node) -> bool:
    return any(shared_quotients(node))
