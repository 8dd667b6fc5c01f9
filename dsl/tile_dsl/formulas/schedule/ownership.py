"""Turns `+=` into sums that the target's own elements own, so that atomics are left only for indices from memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import all_of, compare, load, where, working_type, zero
from tile_dsl.formulas.graph.formula import Formula, Store, filling, storing, unique
from tile_dsl.formulas.graph.groups import can_split, in_groups
from tile_dsl.formulas.graph.nodes import (
    ONE,
    REAL,
    TRUE,
    ZERO,
    Index,
    Load,
    Node,
    Tensor,
    conjuncts,
    in_order,
    is_static,
    new_index,
    new_tensor,
    walk,
)
from tile_dsl.formulas.graph.overlap import determined
from tile_dsl.formulas.graph.reductions import is_matmul, reduction
from tile_dsl.formulas.graph.rewriting import substituting, total
from tile_dsl.formulas.graph.sizes import Sizes
from tile_dsl.formulas.schedule.sharing import with_scatters_joined
from tile_dsl.ir.dtypes import DType, float64

_SHARED_RUNS = range(4, 33)  # additions to one tensor; each takes scratch, and a program only so many tensors
_MANY_LOADS = 3
_FEW_PLACES = 256  # up to which each looks for its groups sooner than a group's matmul is added with atomics


class _Solution(NamedTuple):
    """Values for some indices, by which a subscript equals its owner. They may bring `new` indices, and a `test`."""

    values: dict[Index, Node]
    new: tuple[Index, ...] = ()
    test: Node = TRUE


def with_owners(formula: Formula, sizes: Sizes, is_deterministic: bool) -> Formula:
    """Additions to a tensor, between which nothing reads it, are summed in full precision and rounded once."""
    read, taken = {tensor for store in formula.stores for tensor in store.reads}, formula.tensor_names
    added_to = {store.previous for store in formula.stores if store.kind == "add"}
    stores, runs = list[Store](), dict[Tensor, list[Store]]()
    for store in formula.stores:
        if store.kind != "add":
            stores.append(store)
        elif store.target in added_to and store.target not in read:
            runs[store.target] = [*runs.pop(store.previous, []), store]
        else:
            run = with_scatters_joined([each.fresh() for each in (*runs.pop(store.previous, []), store)], sizes)
            for at, each in enumerate(run if len(run) in _SHARED_RUNS else ()):
                if terms := _costly_terms(each, unique("Terms", taken), float64 if formula.is_wide else REAL):
                    stores.append(terms)
                    taken.add(terms.target.name)
                    run[at] = replace(each, condition=TRUE, value=load(terms.target, terms.subscripts))
            run = [_owned(each, sizes, is_deterministic) for each in run]
            stores += _summed(run, unique(f"{store.target.name}_sums", taken), formula.is_wide)
            taken |= {each.target.name for each in stores}
    return replace(formula, stores=tuple(stores))


def _costly_terms(store: Store, name: str, dtype: DType) -> Store | None:
    """A window's contributions share their work where they are made, and would not where each element gathers them."""
    is_shifted = not all(isinstance(subscript, Index) for subscript in store.subscripts)
    if not is_shifted or store.value.dtype is not REAL or store.value.height or len(store.loads) < _MANY_LOADS:
        return None
    terms = storing(where(store.condition, store.value, 0.0), name, dtype)
    return terms and replace(terms, location=store.location)


def _summed(run: list[Store], name: str, is_wide: bool) -> Iterator[Store]:
    previous, target, location = run[0].previous, run[-1].target, run[-1].location
    whole = [store for store in run if replace(store, condition=TRUE).covers]
    rest = [store for store in run if store not in whole]
    working = float64 if is_wide and target.dtype.is_float else working_type(target.dtype)
    if not whole and len(rest) == 1 and rest[0].kind == "add":
        yield replace(rest[0], kind="set" if previous.origin == "zeros" else "add")
        return
    state = new_tensor(name, target.shape, working, "zeros") if rest and target.dtype is not working else previous
    is_apart = state is not previous
    if whole or (is_apart and previous.origin != "zeros"):
        first = filling(state, previous, location)
        parts = []
        for store in whole:
            names = {
                index: own for index, own in zip(store.subscripts, first.indices, strict=True) if index is not ZERO
            }
            parts.append(substituting(names)(where(store.condition, store.value, zero(store.value.dtype))))
        state = first.target if rest else target
        yield replace(first, target=state, value=total(parts, first.value))
    for store in rest:
        following = target if store is rest[-1] and not is_apart else state.following()
        yield replace(store, previous=state, target=following, is_apart=False)
        state = following
    if is_apart:
        yield replace(filling(previous, state, location), target=target)


def _is_injective(store: Store, sizes: Sizes) -> bool:
    return determined(store.subscripts, store.subscripts, store.indices, sizes) == set(store.indices)


def _summed_out(store: Store) -> Store:
    """Over the indices that the subscripts do not need."""
    kept = {index for subscript in store.subscripts for index in subscript.free}
    summed = in_order(set(store.indices) - kept, [store.value])
    inner = [part for part in conjuncts(store.condition) if not part.free <= kept]
    outer = all_of(*(part for part in conjuncts(store.condition) if part not in inner))
    value = reduction("sum", summed, all_of(*inner), store.value)
    return replace(store, indices=in_order(kept, store.subscripts), condition=outer, value=value)


def _owned(store: Store, sizes: Sizes, is_deterministic: bool) -> Store:
    direct = _summed_out(store)
    is_bare = all(isinstance(subscript, Index) for subscript in store.subscripts)
    # One that reaches only a part of the target, at great cost for each element, keeps its own loops.
    if _is_injective(direct, sizes) and (
        replace(direct, condition=TRUE).covers or (direct.value.height and not is_bare)
    ):
        return direct
    is_grouped = any(isinstance(x, Load) and any(s.op == "//" for s in x.subscripts) for x in store.subscripts)
    store, owners = _with_groups_split(store, sizes), set[Index]()
    for axis in sorted(
        range(len(store.subscripts)), key=lambda axis: any(i.is_ragged for i in store.subscripts[axis].uses)
    ):
        subscript, size = store.subscripts[axis], store.target.shape[axis]
        owner = new_index(ZERO, size, subscript.block_size if isinstance(subscript, Index) else None)
        solution = _solve(subscript, owner, owners, sizes)
        if solution and (subscript, size) != (ZERO, ONE):
            store, owners = _with_owner(store, axis, owner, solution), owners | {owner}
    owned = _summed_out(store)
    if _is_injective(owned, sizes):
        return owned
    places = integers.times(*(n for s, n in zip(store.subscripts, store.target.shape, strict=True) if s not in owners))
    is_cheap = is_grouped and is_matmul(owned.value) and sizes.holds(compare("<=", places, _FEW_PLACES))
    if not ((is_deterministic or is_cheap) and store.target.dtype.is_float):
        return replace(owned, kind="scatter")
    for axis, size in enumerate(store.target.shape):  # each element looks through all the iterations, in order
        if store.subscripts[axis] not in owners:
            owner = new_index(ZERO, size)
            store = _with_owner(store, axis, owner, _Solution({}, (), compare("==", store.subscripts[axis], owner)))
    return _summed_out(store)


def _with_groups_split(store: Store, sizes: Sizes) -> Store:
    """`c // G * G + k` is linear in the quotient and the remainder of `c`. A group adds to `Table[c // G]` once."""
    compound = [each for each in store.subscripts if each.op in ("+", "*") or each.reads_memory]
    for atom in (atom for atom in walk(compound) if atom.op == "//"):
        index, divisor = atom.args
        if not isinstance(index, Index) or index.start is not ZERO or index.is_ragged:
            continue
        if can_split(index, store.indices) and is_static(divisor) and sizes.holds(compare("<", 0, divisor)):
            group, member, visit = in_groups(atom, integers.ceildiv(index.stop, divisor))
            moved = replace(store, indices=tuple(each for each in store.indices if each is not index)).rewritten(visit)
            condition = all_of(moved.condition, compare("<", visit(index), index.stop))
            return _with_groups_split(
                replace(moved, indices=(group, member, *moved.indices), condition=condition), sizes
            )
    return store


def _with_owner(store: Store, axis: int, owner: Index, solution: _Solution) -> Store:
    visit, tests = substituting(solution.values), [solution.test]
    for index, value in solution.values.items():
        tests += [compare("<=", visit(index.start), value), compare("<", value, visit(index.stop))]
    kept = tuple(index for index in store.indices if index not in solution.values)
    moved = replace(store, indices=kept).rewritten(visit)
    subscripts = *moved.subscripts[:axis], owner, *moved.subscripts[axis + 1 :]
    indices = owner, *solution.new, *moved.indices
    return replace(moved, indices=indices, subscripts=subscripts, condition=all_of(moved.condition, *tests))


def _solve(subscript: Node, owner: Node, known: set[Index], sizes: Sizes) -> _Solution | None:
    """None if it takes an index from memory."""
    unknown = in_order(subscript.uses - known, [subscript])
    if not unknown:
        return _Solution({}, (), compare("==", subscript, owner))

    def is_positive(node: Node) -> bool:
        return is_static(node) and sizes.holds(compare("<", 0, node))

    if subscript.op in ("//", "%") and is_positive(divisor := subscript.args[1]):
        top = subscript.args[0]
        first, last = (integers.static_bound(integers.floordiv(top, divisor), end) for end in (False, True))
        if subscript.op == "//":
            other = new_index(ZERO, divisor)
            inner, test = integers.plus(integers.times(owner, divisor), other), TRUE
        elif first and last:
            other = new_index(first, integers.plus(last, 1))
            inner, test = integers.plus(integers.times(other, divisor), owner), compare("<", owner, divisor)
        else:
            return None
        found = _solve(top, inner, known, sizes)
        return found and _Solution(found.values, (other, *found.new), all_of(test, found.test))
    lines: dict[Index, Any] = {index: integers.coefficient(subscript, index) for index in unknown}
    if not all(line and is_static(line[0]) and index.parents <= known for index, line in lines.items()):
        return None
    # A window's index is short, and stays summed.
    for index in sorted(unknown, key=lambda index: (index.stop.op == "const", lines[index][0] is ONE)):
        step, rest = lines[index]
        sign = 1 if is_positive(step) else -1
        step, gap = integers.times(step, sign), integers.times(integers.minus(owner, rest), sign)
        if not is_positive(step):
            continue
        digits = (other for other in unknown if other is not index and other.args == (ZERO, step))
        for digit in (other for other in digits if lines[other][0] is ONE and sign > 0):
            whole = integers.plus(gap, digit)
            return _Solution({index: integers.floordiv(whole, step), digit: integers.mod(whole, step)})
        return _Solution({index: integers.floordiv(gap, step)}, (), compare("==", integers.mod(gap, step), 0))
    return None
