"""Copies an operand whose rows do not start at multiples of 16 bytes, which TMA cannot read, into whole cache lines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import compare, factors, load
from tile_dsl.formulas.graph.formula import Formula, Store, filling
from tile_dsl.formulas.graph.nodes import Index, Load, Node, Reduce, Tensor, Version, make, walk
from tile_dsl.formulas.graph.reductions import is_matmul
from tile_dsl.formulas.graph.rewriting import replacing
from tile_dsl.formulas.schedule.layouts import Setting, count_of
from tile_dsl.formulas.schedule.scratch import Scratch

_LINE = 64  # 16-bit elements
_LONG_ROW = 256  # below this, padding would outweigh the row
_LEAST_USES = 96  # products for each element, from which the copy pays


def _line_for(length: int) -> int | None:
    return _LINE if length >= _LONG_ROW and length % 8 else None


def with_operands_repacked(setting: Setting, scratch: Scratch, strided: Collection[str]) -> Formula:
    """A copy is longer than its tensor, but has zeros there, as a load past the end gives."""
    formula = setting.formula
    stores = [store.canonical() for store in formula.stores]
    uses: dict[Tensor, list[Node]] = defaultdict(list)
    for node in walk(root for store in stores for root in store.roots):
        if isinstance(node, Reduce) and is_matmul(node):
            for part in (part for part in factors(node.opened.body) if isinstance(part, Load)):
                if len(part.uses) > 1 and isinstance(part.subscripts[-1], Index):
                    uses[part.tensor].append(
                        count_of([index for index in node.uses - part.uses if not index.is_ragged])
                    )
    copies: dict[Tensor, Store] = {}
    for tensor, counts in uses.items():
        is_given = tensor.origin == "input" and tensor.name not in (*strided, *(each.name for each in formula.written))
        if not (is_given and tensor.dtype.is_narrow_float and tensor.dtype.bits == 16):
            continue
        line = setting.width(_line_for, length := tensor.shape[-1])
        if line and setting.sizes.holds(compare("<=", _LEAST_USES, integers.plus(*counts))):
            shape = *tensor.shape[:-1], integers.times(integers.ceildiv(length, line), line)
            version = Version(scratch.name(f"packed_{tensor.name}"), 0, "empty", padded_to=line)
            copy = make(Tensor, "tensor", shape, tensor.dtype, version)
            copies[tensor] = filling(copy, tensor, formula.location)

    def from_copy(node: Node) -> Node:
        return (
            load(copies[node.tensor].target, node.subscripts)
            if isinstance(node, Load) and node.tensor in copies
            else node
        )

    later = (store.rewritten(replacing(lambda _: None, from_copy)) for store in stores)
    return replace(formula, stores=(*copies.values(), *later)) if copies else formula
