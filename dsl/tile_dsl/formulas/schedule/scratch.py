"""What a launch may find that it needs first: values in scratch, or a long reduction cut into parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import (
    all_of,
    compare,
    factors,
    function,
    load,
    multiply,
    stored,
    subtract,
    where,
    zero,
)
from tile_dsl.formulas.graph.formula import Store, filling, storing, unique
from tile_dsl.formulas.graph.nodes import (
    REAL,
    ZERO,
    Index,
    Load,
    Node,
    Reduce,
    Tensor,
    canonical,
    canonical_names,
    closed,
    is_const,
    new_index,
    new_tensor,
    renamed,
    walk,
)
from tile_dsl.formulas.graph.reductions import combine, identity, reduction
from tile_dsl.formulas.graph.rewriting import replacing, substituting
from tile_dsl.formulas.graph.shifts import online_rate
from tile_dsl.ir.dtypes import DType
from tile_dsl.ir.errors import Location, UnsupportedError


@dataclass
class NeedsRewrite(Exception):
    """A launch asks for these nodes in the place of those, and for another try."""

    changes: dict[Node, Node]
    reason: str


class _Made(NamedTuple):
    """A value's scratch, and its element for the value's `indices`."""

    store: Store
    subscripts: tuple[Node, ...]
    indices: tuple[Index, ...]


class Scratch:
    def __init__(self, real: DType, taken: set[str]) -> None:
        self.real, self.taken = real, taken
        self.made: dict[Node, _Made] = {}  # by the value's canonical form

    def name(self, stem: str) -> str:
        self.taken.add(name := unique(stem, self.taken))
        return name

    def with_marked_stored(self, stores: list[Store]) -> list[Store]:
        """Each value that is marked as stored gets a store as early as can be, which all its uses then load."""
        position = 0
        while position < len(stores):
            store = stores[position]
            marked = [node for node in walk(store.roots, lambda node: node.op != "stored") if node.op == "stored"]
            earlier, new, found = {each.target for each in stores[:position]}, list[Store](), dict[Node, _Made]()
            for node in sorted(marked, key=lambda node: -len(node.free)):
                key, dtype = canonical(node.args[0])[0], node.label or (self.real if node.dtype is REAL else node.dtype)
                made = found.get(key) or self.made.get(key)
                if key not in found and not (
                    made and made.store.target in earlier and made.store.target.dtype is dtype
                ):
                    made = self._new(node, dtype, store.location)
                    ready = (*new, *(each.store for each in self.made.values() if each.store.target in earlier))
                    twin = next((each for each in ready if _contents(each) == _contents(made.store)), None)
                    self.made[key] = made._replace(store=twin or made.store)
                    new += [] if twin else [made.store]
                found[key] = self.made[key]
            if marked:
                later = [each.rewritten(replacing(partial(self._loaded, found))) for each in stores[position:]]
                needed = {tensor for each in new for tensor in each.reads}
                first = max((at + 1 for at in range(position) if stores[at].target in needed), default=0)
                stores, position = [*stores[:first], *new, *stores[first:position], *later], first
            else:
                position += 1
        return stores

    def _loaded(self, found: dict[Node, _Made], node: Node) -> Node | None:
        """A reduction that is not marked is loaded too, if it was stored whole."""
        value = node.args[0] if node.op == "stored" else node
        if value is node and not isinstance(node, Reduce):
            return None
        key, indices = canonical(value)
        if key not in found or (value is node and found[key].store.target.dtype.is_narrow_float):
            return None
        store, subscripts, own = found[key]
        return load(store.target, renamed(subscripts, dict(zip(own, indices, strict=True))))

    def _new(self, marked: Node, dtype: DType, location: Location | None) -> _Made:
        value, *along = marked.args
        name = self.name({"sum": "Sums", "max": "Maxima", "min": "Minima"}.get(value.op, "Terms"))
        if marked.label and not along and (found := _as_whole_tensor(value, name, dtype)):
            store, subscripts = found
        elif made := storing(value, name, dtype, along):
            store, subscripts = made, made.subscripts
        else:
            message = "To find which terms equal their maximum they must be stored, but only memory bounds their range."
            raise UnsupportedError(message, location, "Index a tensor with the range's own index.")
        return _Made(replace(store, location=location).canonical(), subscripts, canonical(value)[1])

    def with_snapshot(self, stores: Sequence[Store], tensor: Tensor) -> list[Store]:
        """Whatever reads this state of a tensor reads a copy."""
        copy = filling(new_tensor(self.name(f"old_{tensor.name}"), tensor.shape, tensor.dtype, "empty"), tensor)
        first = next(at for at, store in enumerate(stores) if tensor in (store.previous, *store.reads))
        later = [store.fresh().rewritten(substituting({tensor: copy.target})).canonical() for store in stores[first:]]
        return [*stores[:first], replace(copy, location=stores[first].location).canonical(), *later]


def _contents(store: Store) -> tuple[object, ...]:
    """Equal for two stores that fill their scratch alike, however they spell their ranges."""
    if store.subscripts != store.indices or any(index.parents for index in store.indices):
        return (store.target,)
    places = canonical_names(filling(store.target, ZERO).indices).values()
    return store.target.shape, store.target.dtype, renamed([store.value], dict(zip(store.indices, places, strict=True)))


def _as_whole_tensor(value: Node, name: str, dtype: DType) -> tuple[Store, tuple[Node, ...]] | None:
    """A function of elements at one place, which is 0 of zeros, is stored once however often it is gathered."""
    leaves = [node for node in walk([value], lambda node: not isinstance(node, Load)) if node.uses]
    loads = [node for node in leaves if isinstance(node, Load)]
    places = {
        (tuple(integers.extreme("greatest", size, 0) for size in each.tensor.shape), each.subscripts) for each in loads
    }
    is_own_copy = isinstance(value, Load) and value.tensor.dtype is dtype  # it would be asked for again, for ever
    if len(places) != 1 or is_own_copy or any(isinstance(node, Index | Reduce) for node in leaves):
        return None
    ((shape, subscripts),) = places
    at_zero = replacing({each: zero(each.dtype) for each in loads}.get)(value)
    if all(isinstance(each, Index) for each in subscripts) or not any(is_const(part, 0) for part in factors(at_zero)):
        return None
    store = filling(new_tensor(name, shape, dtype, "empty"), value)
    element = replacing({each: load(each.tensor, store.indices) for each in loads}.get)(value)
    return replace(store, value=element), subscripts


def in_parts(reductions: Sequence[Reduce], index: Index, parts: Node, step: int) -> dict[Node, Node]:
    """Reductions that share a loop, each over `parts` of `index` that are multiples of `step` long.

    A sum that follows a maximum online follows each part's own, and is rescaled when the parts are added.
    """
    part = new_index(ZERO, parts)
    length = integers.times(integers.ceildiv(index.stop, integers.times(parts, step)), step)
    first = integers.times(part, length)
    inside = all_of(compare("<=", first, index), compare("<", index, integers.plus(first, length)))
    partials: dict[Node, Node] = {}
    wholes: dict[Node, Node] = {}
    for node in reductions:
        indices, condition, body = node.opened
        neutral = identity(node.op, node.dtype)
        tops = [top for top in reductions if top in partials and top in walk([body])]
        local = replacing({top: partials[top] for top in tops}.get)(body)
        partials[node] = closed(node.op, indices, all_of(condition, inside), local, neutral)
        term = stored(partials[node])
        for top in tops:
            own, rate = stored(partials[top]), online_rate(top, node)
            assert rate
            rescaled = multiply(term, function("exp", multiply(rate, subtract(wholes[top], own))))
            term = where(compare("==", own, identity(top.op, top.dtype)), 0.0, rescaled)
        wholes[node] = combine(node.op, node.initial, reduction(node.op, [part], all_of(), term))
    return wholes
