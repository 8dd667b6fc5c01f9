"""Finds work that additions share, while they still have the indices that they were written with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import (
    add,
    all_of,
    compare,
    factors,
    is_expensive,
    masked,
    product,
    reciprocal,
    stored,
    where,
)
from tile_dsl.formulas.graph.formula import Formula, Store, storing
from tile_dsl.formulas.graph.groups import is_matmul_by_groups
from tile_dsl.formulas.graph.nodes import (
    REAL,
    TRUE,
    ZERO,
    Index,
    Load,
    Node,
    Reduce,
    canonical,
    conjuncts,
    const,
    elementwise,
    fresh_names,
    loads_in,
    renamed,
    walk,
)
from tile_dsl.formulas.graph.reductions import is_matmul, reduction
from tile_dsl.formulas.graph.rewriting import replacing, substituting
from tile_dsl.formulas.graph.sizes import Sizes
from tile_dsl.formulas.schedule.layouts import outer_reductions
from tile_dsl.ir.dtypes import bfloat16

_MOST_OPERAND_ELEMENTS = 2**33


def with_shared_marked(formula: Formula) -> list[Store]:
    """Solving for a window's or a group's owner would give each reader its own spelling of such a value."""
    is_narrow = {tensor.dtype for tensor in formula.data} == {bfloat16} and not formula.is_wide
    found = {node for store in formula.stores if store.kind == "add" for node in _repeated(store)}
    kinds, keys = {(node.op, len(node.free)) for node in found}, {canonical(node)[0] for node in found}

    def marked(node: Node) -> Node | None:
        if node.op == "stored":
            return node
        if (node.op, len(node.free)) in kinds and canonical(node)[0] in keys:
            return stored(node, bfloat16 if is_narrow and not isinstance(node, Reduce) else None)
        return None

    return [store.canonical().rewritten(replacing(marked)) for store in formula.stores] if found else [*formula.stores]


def _repeated(store: Store) -> Iterator[Node]:
    """Costly factors that lack an index, and row sums. None is larger than a tensor that it reads."""
    if all(isinstance(each, Index) for each in store.subscripts) or any(s.reads_memory for s in store.subscripts):
        return
    parts = [part for part in factors(store.value) if any(map(is_expensive, elementwise([part])))]
    parts = [part for part in parts if any(part.free == each.free and each.uses for each in loads_in([part]))]
    sums = [node for node in walk([store.value]) if isinstance(node, Reduce) and node.op == "sum" and node.height == 1]
    sums = [node for node in sums if any(node.free < each.free for each in loads_in([node]))]
    sums = [node for node in sums if not is_matmul(node) and not is_matmul_by_groups(node)]
    is_window = any(len(each.uses) > 1 for each in store.subscripts)
    for node in parts if is_window else sums:
        is_large = node.free < set(store.indices) and len(node.free) >= len(store.subscripts) if is_window else True
        if node.dtype is REAL and node.free and is_large and storing(node, "", REAL):
            yield node


def with_scatters_joined(run: Sequence[Store], sizes: Sizes) -> list[Store]:
    """Adding `c[m] * X[m, k]` to row `target[m]` is a matmul by a one-hot operand, and joins any other by X."""
    stores = list(run)
    for scatter in (store for store in run if sum(each.reads_memory for each in store.subscripts) == 1):
        for at, other in enumerate(stores):
            if value := _joined(other, scatter, sizes):
                stores[at] = replace(other, value=value)
                stores.remove(scatter)
                break
    stores[0] = replace(stores[0], previous=run[0].previous)
    stores[-1] = replace(stores[-1], target=run[-1].target)
    return stores


def _unguarded(node: Node) -> tuple[Node, ...]:
    if node.op not in ("mul0", "div0") or node.args[1].free:
        return (node,)
    return node.args if node.op == "mul0" else (node.args[0], reciprocal(node.args[1]))


def _joined(whole: Store, scatter: Store, sizes: Sizes) -> Node | None:
    # A scale that has left a sum with no terms goes back in.
    parts = [each for part in factors(whole.value) for arg in _unguarded(part) for each in factors(arg)]
    scales, sums = [part for part in parts if not part.free], [part for part in parts if part.free]
    if not whole.covers or len(sums) != 1 or not isinstance(node := sums[0], Reduce) or not is_matmul(node):
        return None
    (indices, condition, body), pairs = node.opened, list(zip(scatter.subscripts, whole.subscripts, strict=True))
    ((place, owner),) = (pair for pair in pairs if pair[0].reads_memory)
    kept = [pair for pair in pairs if pair[0] is not place]
    summed = [index for index in scatter.indices if index not in dict(kept)]
    names = {
        own: theirs
        for own, theirs in (*kept, *zip(summed, indices, strict=False))
        if isinstance(own, Index) and isinstance(theirs, Index) and own.args == theirs.args
    }
    if len(summed) != len(indices) or not len(names) == len(scatter.indices) == len(kept) + len(indices):
        return None
    value, test, place = renamed((scatter.value, scatter.condition, place), names)
    if not set(conjuncts(condition)) <= set(conjuncts(test)):
        return None
    test = all_of(*(each for each in conjuncts(test) if each not in conjuncts(condition)))
    own, theirs, columns = list(factors(value)), list(factors(body)), {index for _, index in kept}
    shared = [part for part in theirs if not part.uses.isdisjoint(columns)]
    if len(shared) != 1 or not isinstance(operand := shared[0], Load) or operand not in own or owner in operand.uses:
        return None
    own.remove(operand)
    theirs.remove(operand)
    if any(not each.uses.isdisjoint(columns) for each in (*own, test, place)):
        return None
    for at, part in enumerate(theirs):  # on its own, since other matmuls may read it
        if part.height and owner in part.uses and (store := storing(part, "", REAL)):
            if not sizes.holds(compare("<=", integers.times(*store.target.shape), _MOST_OPERAND_ELEMENTS)):
                return None
            theirs[at] = stored(part, operand.tensor.dtype if operand.tensor.dtype is bfloat16 else None)
    one_hot = where(all_of(test, compare("==", place, owner)), product(own), 0.0)
    return reduction("sum", indices, condition, product([add(product([*scales, *theirs]), one_hot), operand]))


def with_gathers_joined(formula: Formula) -> Formula:
    """Adding `c[m] * W[target[m], k]` to a matmul by W is the mirror image of such a scatter.

    Where both give one operand, as in a cross entropy's two gradients, it is stored whole, and neither computes it.
    """
    stores, changes = [store.canonical() for store in formula.stores], dict[Node, Node]()
    scattered = {
        canonical(part)[0]: (node, part)
        for node in outer_reductions(stores)
        for part in factors(node.opened.body)
        if node.op == "sum" and part.op == "add" and any(each.op == "stored" for each in factors(part.args[0]))
    }
    for at, store in enumerate(stores if scattered else ()):
        shown, value = masked(store.value, const(0.0))
        for node in (node for node in elementwise([value]) if node.op == "add"):
            found = _with_gather(*node.args) or _with_gather(*node.args[::-1])
            if found is None or canonical(found[1])[0] not in scattered:
                continue
            (index, operand, other), (matmul, twin) = found, scattered[canonical(found[1])[0]]
            indices, condition, body = matmul.opened
            names = dict(zip(canonical(twin)[1], canonical(operand)[1], strict=True))
            if not set(conjuncts(*renamed([condition], names))) <= set(conjuncts(shown)):
                continue
            # Rows that a condition hides from both are stored as zeros, so that no mainloop masks them.
            whole = stored(where(condition, _unmarked(twin), 0.0), bfloat16)
            rest = [part for part in factors(body) if part is not twin]
            rest = rest if condition is TRUE else [stored(where(condition, product(rest), 0.0), bfloat16)]
            joined = reduction("sum", [index], TRUE, product([*renamed([whole], names), other]))
            stores[at] = store.rewritten(replacing({node: joined}.get))
            changes[matmul] = reduction("sum", indices, TRUE, product([whole, *rest]))
            break
    return replace(formula, stores=tuple(s.rewritten(replacing(changes.get)) for s in stores)) if changes else formula


def _unmarked(value: Node) -> Node:
    return replacing(lambda node: node.args[0] if node.op == "stored" else None)(value)


def _with_gather(scaled: Node, gathered: Node) -> tuple[Index, Node, Load] | None:
    """The summed index and the two operands of the matmul that equals the sum of the two."""
    scales, own = list(factors(scaled)), list(factors(gathered))
    node = next((part for part in scales if is_matmul(part)), None)
    if not isinstance(node, Reduce) or len(node.bound) != 1 or node.opened.condition is not TRUE:
        return None
    (index,), _, body = node.opened_with(fresh_names(node.bound))
    scales.remove(node)
    match sorted(factors(body), key=lambda part: isinstance(part, Load)):
        case [terms, Load() as other] if other.tensor.dtype is bfloat16 and index in other.subscripts:
            axis, columns = other.subscripts.index(index), other.uses - {index}
        case _:
            return None
    row = next((part for part in own if isinstance(part, Load) and part.tensor is other.tensor), None)
    if row is None or index.args != (ZERO, other.tensor.shape[axis]):  # so a target outside adds nothing either way
        return None
    place = row.subscripts[axis]
    own.remove(row)
    if substituting({index: place})(other) is not row or any(x.uses & columns for x in (*scales, *own, terms, place)):
        return None
    one_hot = where(compare("==", place, index), product(own), 0.0)
    return index, add(product([*scales, stored(terms, bfloat16)]), one_hot), other
