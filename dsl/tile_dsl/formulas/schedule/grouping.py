"""Puts stores that share work into one launch, where their order allows."""

from __future__ import annotations

from collections.abc import Sequence

from tile_dsl.formulas.graph.arithmetic import all_of, compare, factors
from tile_dsl.formulas.graph.formula import Store
from tile_dsl.formulas.graph.nodes import Load, Node, Reduce, Tensor, elementwise, loads_in, walk
from tile_dsl.formulas.schedule.layouts import Setting, choose_layout, count_of, outer_reductions

_LARGE = 1024


def grouped(stores: Sequence[Store], setting: Setting) -> list[list[Store]]:
    groups: list[list[Store]] = []
    for store in stores:
        home = None
        for group in reversed(groups):
            if any(_must_follow(store, other) for other in group):
                break
            home = group if _gains(store, group, setting) else home
            if any(store.previous in (other.target, *other.reads) for other in group):
                break
        if home is None:
            groups.append([store])
        else:
            home.append(store)
    return groups


def _must_follow(store: Store, earlier: Store) -> bool:
    is_overwritten = store.previous in earlier.reads and not _reads_in_place(earlier, store)
    shares_target = store.target.name == earlier.target.name and not store.is_apart
    return earlier.target in store.reads or is_overwritten or shares_target


def _reads_in_place(reader: Store, writer: Store) -> bool:
    """Whether each iteration of `reader` reads only the element that the same iteration of `writer` replaces."""
    summed = loads_in(node for node in elementwise(reader.roots) if isinstance(node, Reduce))
    reads = [each for each in reader.loads if each.tensor is writer.previous]
    is_own = all(each.subscripts == writer.subscripts and each not in summed for each in reads)
    is_whole = {index for subscript in writer.subscripts for index in subscript.free} == set(reader.indices)
    return is_own and is_whole and writer.kind == "set" and reader.indices == writer.indices


def overwritten(groups: Sequence[Sequence[Store]]) -> Tensor | None:
    """A state of a tensor that is read after a store has replaced it, or while."""
    for number, group in enumerate(groups):
        for writer in group:
            for later in groups[number:]:
                readers = (reader for reader in later if writer.previous in reader.reads)
                if any(later is not group or not _reads_in_place(reader, writer) for reader in readers):
                    return writer.previous
    return None


def _work(stores: Sequence[Store]) -> set[Node]:
    """What is costly to get: reductions, and the tensors that they stream."""
    operands = (part for node in outer_reductions(stores) for part in factors(node.opened.body))
    sums = (node for store in stores for node in walk(store.roots) if isinstance(node, Reduce))
    return {*sums, *(part for part in operands if isinstance(part, Load) and len(part.uses) > 1)}


def _gains(store: Store, group: Sequence[Store], setting: Setting) -> bool:
    widest = max(group, key=lambda other: len(other.indices))
    own, theirs = _work([store]), _work(group)
    is_shared = bool(own & theirs)
    if is_shared and all(isinstance(each, Load) for each in own & theirs) and _is_large_matmul(store, setting):
        return False
    if set(store.indices) == set(widest.indices):
        is_plain = [not work for work in (own, theirs)]
        is_shared |= all(is_plain) or (any(is_plain) and any({*store.loads} & {*s.loads} for s in group))
    return is_shared and _runs_each_once([*group, store], setting)


def _is_large_matmul(store: Store, setting: Setting) -> bool:
    """Its own wide tile then loads no more than narrower ones that share an operand, and runs faster."""
    layout = choose_layout([store], setting) if setting.machine.gpu else None
    if layout is None or layout.kind != "matmul" or layout.is_inner:
        return False
    return setting.sizes.holds(
        all_of(*(compare("<=", _LARGE, count_of(axis)) for axis in (layout.rows, layout.columns)))
    )


def _runs_each_once(stores: Sequence[Store], setting: Setting) -> bool:
    """A store may lack only the columns that one block takes whole. Each new store can change which those are."""
    indices = set(max(stores, key=lambda store: len(store.indices)).indices)
    narrow = [set(store.indices) for store in stores if set(store.indices) != indices]
    if not narrow or not all(each < indices for each in narrow):
        return not narrow
    layout = choose_layout(stores, setting)
    return layout.is_inner and all(indices - each == set(layout.columns) for each in narrow)
