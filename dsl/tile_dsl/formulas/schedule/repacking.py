"""Copies a matmul's operand that TMA cannot read, since its tiles' rows do not start at multiples of 16 bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import compare, factors, load
from tile_dsl.formulas.graph.formula import Formula, Store, filling
from tile_dsl.formulas.graph.nodes import ONE, Index, Load, Node, Reduce, Tensor, Version, make, walk
from tile_dsl.formulas.graph.reductions import is_matmul
from tile_dsl.formulas.graph.rewriting import replacing
from tile_dsl.formulas.schedule.layouts import Setting, count_of
from tile_dsl.formulas.schedule.scratch import Scratch

_LINE = 64  # 16-bit elements
_LONG_ROW = 256  # below this, padding would outweigh the row
_LEAST_CHANNELS = 32
_LEAST_USES = 96  # products for each element, from which the copy pays


def with_operands_repacked(setting: Setting, scratch: Scratch, strided: Collection[str]) -> Formula:
    formula = setting.formula
    stores = [store.canonical() for store in formula.stores]
    operands: dict[Tensor, list[tuple[Load, Reduce]]] = defaultdict(list)
    for node in walk(root for store in stores for root in store.roots):
        if isinstance(node, Reduce) and is_matmul(node):
            parts = list(factors(node.opened.body))
            for part in (part for part in parts if isinstance(part, Load) and part.tensor.name not in strided):
                # A vector of scales has no index of the result to itself.
                if (part.uses & node.uses).difference(*(other.uses for other in parts if other is not part)):
                    operands[part.tensor].append((part, node))
    changes: dict[Node, Node] = {}
    for tensor, readers in operands.items():
        is_plain = not any(place.reads_memory for part, _ in readers for place in part.subscripts[-1:])
        if not (is_plain and tensor.dtype.is_float and tensor.dtype.bits == 16):
            continue
        channels = next(filter(None, (_channel_axis(part, setting) for part, _ in readers)), None)
        if channels is None and not setting.width(_line_for, tensor.shape[-1]):
            continue
        uses = (count_of([i for i in node.uses - part.uses if not i.is_ragged]) for part, node in readers)
        if channels is None and not setting.sizes.holds(compare("<=", _LEAST_USES, integers.plus(*uses))):
            continue
        order = sorted(range(len(tensor.shape)), key=lambda axis: axis == channels)
        copy = _copy(tensor, order, channels is None, scratch)
        first = next(at for at, store in enumerate(stores) if tensor in store.reads)
        stores.insert(first, replace(copy, location=stores[first].location))
        changes |= {part: load(copy.target, [part.subscripts[axis] for axis in order]) for part, _ in readers}
    return replace(formula, stores=tuple(s.rewritten(replacing(changes.get)) for s in stores)) if changes else formula


def _line_for(length: int) -> int | None:
    return _LINE if length >= _LONG_ROW and length % 8 else None


def _are_channels(length: int) -> int | None:
    return 1 if length >= _LEAST_CHANNELS and length % 8 == 0 else None


def _channel_axis(operand: Load, setting: Setting) -> int | None:
    """Where a window slides along the last axis, as over an NCHW image: the axis before those, which should be last."""
    *outer, last = operand.subscripts
    steps = [integers.coefficient(last, index) for index in last.uses]
    if len(steps) < 2 or not any(step and step[0] is ONE for step in steps):
        return None
    axis = max((at for at, place in enumerate(outer) if isinstance(place, Index)), default=0)
    return axis if axis and setting.sizes.ask(_are_channels, operand.tensor.shape[axis]) else None


def _copy(tensor: Tensor, order: list[int], is_padded: bool, scratch: Scratch) -> Store:
    """Padded rows are longer than the tensor's, but have zeros there, as a load past the end gives."""
    *outer, length = (tensor.shape[axis] for axis in order)
    shape = *outer, integers.times(integers.ceildiv(length, _LINE), _LINE) if is_padded else length
    version = Version(scratch.name(f"packed_{tensor.name}"), 0, "empty", padded_to=_LINE * is_padded)
    store = filling(make(Tensor, "tensor", shape, tensor.dtype, version), ONE)
    return replace(store, value=load(tensor, [store.indices[order.index(axis)] for axis in range(len(order))]))
