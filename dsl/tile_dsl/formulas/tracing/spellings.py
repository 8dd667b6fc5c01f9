"""Brings other spellings of a formula into the forms in which matmuls and online reductions can be seen."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import all_of, bounds_of, compare
from tile_dsl.formulas.graph.formula import SHORT_WINDOW, Store
from tile_dsl.formulas.graph.nodes import (
    REAL,
    TRUE,
    ZERO,
    Index,
    Load,
    Node,
    Reduce,
    Tensor,
    conjuncts,
    elementwise,
    loads_in,
    new_index,
)
from tile_dsl.formulas.graph.rewriting import replacing, substitute, substituting
from tile_dsl.ir.dtypes import DType

Cast = Callable[[Node, DType], Node]


def by_position(indices: Sequence[Index], condition: Node, body: Node) -> tuple[Sequence[Index], Node, Node]:
    """A reduction over lags, of sums that read `K[i - lag]`, as one over `j = i - lag`. Those are then a matmul."""
    if len(indices) != 1 or (lag := indices[0]).is_ragged:
        return indices, condition, body
    sums = [node for node in elementwise([body]) if isinstance(node, Reduce) and lag in node.uses]
    places = {subscript for each in loads_in(sums) for subscript in each.subscripts if lag in subscript.uses}
    place = places.pop() if len(places) == 1 else lag
    step, rest = integers.coefficient(place, lag) or (ZERO, ZERO)
    first, last = (integers.static_bound(place, is_upper) for is_upper in (False, True))
    is_short = integers.is_nonnegative(integers.minus(SHORT_WINDOW, integers.extent(lag)))
    if is_short or step.label not in (1, -1) or not (first and last and rest.uses and rest.uses <= sums[0].uses):
        return indices, condition, body
    first = ZERO if compare("<=", 0, place) in conjuncts(condition) else first
    position = new_index(first, integers.plus(last, 1), lag.block_size)
    value = integers.times(integers.minus(position, rest), step)
    visit = substituting({lag: value})
    inside = all_of(visit(condition), compare("<=", lag.start, value), compare("<", value, lag.stop))
    return (position,), inside, visit(body)


def with_temporaries_inlined(stores: Sequence[Store], results: Collection[Tensor], cast: Cast) -> list[Store]:
    """A temporary that holds reductions is read as their value. The schedule stores them again where that pays."""
    stores = list(stores)
    for at in range(len(stores)):
        store = stores[at]
        if store.kind != "set" or not store.covers or not store.value.height or store.target in results:
            continue
        loads = [each for later in stores[at + 1 :] for each in later.loads if each.tensor is store.target]
        if store.value.dtype is REAL and all(
            bounds_of(each.tensor, each.subscripts) is TRUE and {*each.subscripts} <= each.uses for each in loads
        ):
            inlined = replacing(partial(_value_of, store.fresh(), cast))
            stores[at + 1 :] = [later.rewritten(inlined) for later in stores[at + 1 :]]
    return stores


def _value_of(store: Store, cast: Cast, node: Node) -> Node | None:
    if not isinstance(node, Load) or node.tensor is not store.target:
        return None
    names = {own: other for own, other in zip(store.subscripts, node.subscripts, strict=True) if own is not ZERO}
    return cast(substitute(store.value, names), store.target.dtype)
