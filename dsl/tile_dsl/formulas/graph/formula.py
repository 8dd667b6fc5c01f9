"""A formula: a list of stores, each of which runs whole before the next."""

from __future__ import annotations

import keyword
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import load
from tile_dsl.formulas.graph.nodes import (
    ONE,
    TRUE,
    ZERO,
    Index,
    Load,
    Node,
    Tensor,
    canonical_names,
    fresh_names,
    in_order,
    loads_in,
    new_index,
    new_tensor,
    renamed,
)
from tile_dsl.formulas.graph.rewriting import Rewrite, substitute, substituting
from tile_dsl.ir.dtypes import DType
from tile_dsl.ir.errors import Location

RESERVED = {"T", "tile_dsl", "float", "i", "j", "_", *keyword.kwlist}  # in tile source
SHORT_WINDOW = 16  # taps, up to which a filter's length is a constant


@dataclass(frozen=True, eq=False)
class Store:
    """For all `indices` that meet `condition`, it sets or updates an element of `previous`, and so makes `target`.

    No two iterations "set" or "add" to one element, whereas several may "scatter", which adds, or raise a "max". A
    "partial" store gives each block a row, with the sum of that block's values for each subscript.
    `is_apart` says that no earlier store reaches these elements.
    """

    previous: Tensor
    target: Tensor
    indices: tuple[Index, ...]
    condition: Node
    subscripts: tuple[Node, ...]
    value: Node
    kind: Literal["set", "add", "scatter", "max", "partial"] = "set"
    is_apart: bool = False
    location: Location | None = None

    @property
    def roots(self) -> tuple[Node, ...]:
        return self.value, self.condition, *self.subscripts, *self.indices

    @cached_property
    def loads(self) -> list[Load]:
        return loads_in(self.roots)

    @cached_property
    def reads(self) -> set[Tensor]:
        return {each.tensor for each in self.loads}

    @property
    def covers(self) -> bool:
        """Whether it reaches each element once."""
        pairs = [pair for pair in zip(self.subscripts, self.target.shape, strict=True) if pair != (ZERO, ONE)]
        is_whole = all(isinstance(index, Index) and index.args == (ZERO, size) for index, size in pairs)
        return is_whole and self.condition is TRUE and len({i for i, _ in pairs}) == len(pairs) == len(self.indices)

    def rewritten(self, visit: Rewrite) -> Store:
        changed: dict[str, Any] = {name: visit(getattr(self, name)) for name in ("condition", "value")}
        changed |= {name: tuple(map(visit, getattr(self, name))) for name in ("indices", "subscripts")}
        return replace(self, **changed)

    def named(self, names: Mapping[Index, Index]) -> Store:
        value, condition, *subscripts = renamed((self.value, self.condition, *self.subscripts), names)
        indices = tuple(names.values())
        return replace(self, indices=indices, condition=condition, subscripts=tuple(subscripts), value=value)

    def fresh(self) -> Store:
        return self.named(fresh_names(self.indices))

    def canonical(self) -> Store:
        """With the indices that other stores and reductions of these ranges have, so that they share nodes."""
        return self.named(canonical_names(in_order(self.indices, self.subscripts) if self.indices else ()))


def filling(tensor: Tensor, value: Node | Tensor, location: Location | None = None) -> Store:
    """Sets every element, to a constant or as in another tensor."""
    indices = tuple(new_index(ZERO, size) for size in tensor.shape)
    element = load(value, indices) if isinstance(value, Tensor) else value
    return Store(tensor, tensor.following(), indices, TRUE, indices, element, location=location)


class Requirement(NamedTuple):
    """An argument's axis must be longer than `last`, or the call is refused."""

    tensor: Tensor
    axis: int
    last: Node
    source: Node  # the other argument's size
    location: Location | None


@dataclass(frozen=True, eq=False)
class Formula:
    """`outputs` and `written` are the last states of new tensors, and of inputs.

    `given` names the user's own tensors. `windows` are the lengths of filters that slide, and `names` what the user
    calls sizes. For each output of a backward pass, `twins` has the first one that equals it if their shapes do.
    """

    name: str
    parameters: tuple[Node, ...]
    stores: tuple[Store, ...]
    outputs: tuple[Tensor, ...]
    written: tuple[Tensor, ...] = ()
    is_wide: bool = False  # it is worked out in float64
    given: frozenset[str] = frozenset()
    windows: frozenset[Node] = frozenset()
    names: Mapping[Node, str] = field(default_factory=dict)
    location: Location | None = None
    twins: tuple[int, ...] = ()

    @property
    def inputs(self) -> list[Tensor]:
        return [item for item in self.parameters if isinstance(item, Tensor)]

    @property
    def data(self) -> list[Tensor]:
        """The user's float inputs of the highest rank, as opposed to scales and biases."""
        floats = [tensor for tensor in self.inputs if tensor.dtype.is_float and tensor.name in self.given]
        return [tensor for tensor in floats if len(tensor.shape) == max(len(each.shape) for each in floats)]

    @cached_property
    def lengths(self) -> set[Node]:
        """The sizes that are taken to differ between calls: of vectors, and the first matrix's but for its last."""
        shapes = [tensor.shape for tensor in self.inputs if tensor.name in self.given]
        matrices = [shape for shape in shapes if shape[1:]]
        vectors = {shape[0] for shape in shapes if len(shape) == 1} - {size for shape in matrices for size in shape}
        return vectors | ({size for shape in matrices[:1] for size in shape} - {shape[-1] for shape in matrices})

    @property
    def tensor_names(self) -> set[str]:
        return {tensor.name for tensor in (*self.inputs, *self.outputs, *(store.target for store in self.stores))}

    @cached_property
    def reads(self) -> set[Tensor]:
        return {tensor for store in self.stores for tensor in (*store.reads, store.previous)}


def live(stores: Sequence[Store], results: Iterable[Tensor]) -> tuple[Store, ...]:
    """Those on which `results` depend."""
    needed, dead = set(results), set()
    for store in reversed(stores):
        if store.target in needed:
            needed |= store.reads if store.kind == "set" and store.covers else {*store.reads, store.previous}
        else:
            dead.add(store)
    return without(stores, dead)


def without(stores: Sequence[Store], dropped: Container[Store]) -> tuple[Store, ...]:
    """The states stay linked: a store's `previous` is the one that it really replaces, which may still be read."""
    kept, states = [], dict[Node, Tensor]()
    for store in stores:
        previous = states.get(store.previous, store.previous)
        if store in dropped:
            states[store.target] = previous
            continue
        if not store.reads.isdisjoint(states):
            store = store.fresh().rewritten(substituting(states))
        kept.append(store if previous is store.previous else replace(store, previous=previous))
    return tuple(kept)


def spelled(name: str) -> str:
    """A user's name as tile source has it."""
    return f"given_{name}" if name in RESERVED else name


def unique(name: str, taken: Container[str]) -> str:
    candidates = (name if number == 1 else f"{name}_{number}" for number in range(1, 2**31))
    return next(candidate for candidate in candidates if candidate not in taken)


def segment_of(index: Index) -> Index | None:
    """The `e` of a range within `S[e]` to `S[e + 1]`. Such ranges do not overlap, so the index tells its `e`."""
    for start in integers.arms("greatest", index.start):
        parent = start.subscripts[-1] if isinstance(start, Load) and start.subscripts else None
        if isinstance(parent, Index) and not any(parent in other.uses for other in start.args[:-1]):
            following = substitute(start, {parent: integers.plus(parent, 1)})
            if following in integers.arms("least", index.stop) and start.uses == {parent}:
                return parent
    return None


def storing(node: Node, name: str, dtype: DType, along: Sequence[Node] = ()) -> Store | None:
    """Into a new tensor with an axis for each index, `along` last. None if a range has no bound but in memory."""
    indices = in_order(node.free, [node])
    implied = {segment_of(index) for index in indices}
    shape, subscripts = [], []
    loaded = {index for each in loads_in([node]) for index in each.uses}
    for index in sorted((index for index in indices if index not in implied), key=lambda i: (i in along, i in loaded)):
        first, last = integers.static_bound(index, False), integers.static_bound(index, True)
        if first is None or last is None:
            return None
        shape.append(integers.extreme("greatest", integers.plus(integers.minus(last, first), 1), 0))
        subscripts.append(integers.minus(index, first))
    tensor = new_tensor(name, shape, dtype, "empty")
    return Store(tensor, tensor.following(), indices, TRUE, tuple(subscripts), node)
