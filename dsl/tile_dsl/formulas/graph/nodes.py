"""The nodes. Equal expressions are one object, up to the names of the indices that reductions bind.

An index has a range that is as plain as can be: it depends on another index only through a load. What else bounds it,
such as `j <= i`, is a condition, so that loops can be turned inside out by reading the condition the other way.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from tile_dsl.ir.dtypes import DType, boolean, float32, int32, int64

N = TypeVar("N", bound="Node")

REAL = float32  # the type of every float node; a formula beside float64 tensors is emitted with that in its place
_UNORDERED = ("+", "*", "and", "or", "least", "greatest")
_interned: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()
_serials = itertools.count()


class Node:
    """`uses` has the indices that the value depends on, and `free` also those that their ranges depend on.

    `height` counts nested reductions. `order` sorts nodes alike in every process.
    """

    def __init__(self, op: str, args: tuple[Node, ...], dtype: DType, label: Any) -> None:
        self.op, self.args, self.dtype, self.label = op, args, dtype, label
        self.uses: frozenset[Index] = frozenset().union(*(arg.uses for arg in args))
        self.free: frozenset[Index] = frozenset().union(*(arg.free for arg in args))
        self.height: int = max((arg.height for arg in args), default=0)
        self.reads_memory: bool = any(arg.reads_memory for arg in args)
        self.order: int = hash((zlib.crc32(f"{op}{label}".encode()), *(arg.order for arg in args)))

    def with_args(self: N, args: Iterable[Node]) -> N:
        return make(type(self), self.op, args, self.dtype, self.label)

    @property
    def children(self) -> tuple[Node, ...]:
        """The values that it is computed from, with a reduction's opened."""
        return self.args

    def __repr__(self) -> str:
        return f"{self.op}[{self.label}]{self.args}" if self.args else str(self.label)


def make(kind: type[N], op: str, args: Iterable[Node], dtype: DType, label: Any = None) -> N:
    args = tuple(sorted(args, key=lambda arg: arg.order) if op in _UNORDERED else args)
    key = op, args, dtype, repr(label)  # the text tells the zeros apart, and lets NaN equal itself
    found: Any = _interned.get(key)
    if found is None:
        found = _interned[key] = kind(op, args, dtype, label)
    result: N = found
    return result


def const(value: bool | int | float) -> Node:
    if isinstance(value, bool):
        return make(Node, "const", (), boolean, value)
    return make(Node, "const", (), REAL if isinstance(value, float) else int32 if abs(value) < 2**31 else int64, value)


TRUE, FALSE, ZERO, ONE = const(True), const(False), const(0), const(1)


def size(tensor: str, axis: int) -> Node:
    """Of an argument. It is at least 1, since a call with an empty tensor is traced with a constant in its place."""
    return make(Node, "size", (), int32, (tensor, axis))


def scalar(name: str, dtype: DType) -> Node:
    """A run-time parameter, or a variable of the emitted program."""
    return make(Node, "scalar", (), dtype, name)


class Index(Node):
    """Its label is what tells it from others of the same range, and the tile that the user asked for."""

    def __init__(self, op: str, args: tuple[Node, ...], dtype: DType, label: Any) -> None:
        super().__init__(op, args, dtype, label)
        self.start, self.stop = args
        self.block_size: int | None = label[1]
        self.parents, self.is_ragged, self.reads_memory = self.free, self.reads_memory or self.height > 0, False
        self.uses, self.free = frozenset({self}), self.free | {self}

    def tagged(self, tag: Any) -> Index:
        return make(Index, "index", self.args, self.dtype, (tag, self.block_size))

    def fresh(self) -> Index:
        return self.tagged(next(_serials))


def new_index(start: Node, stop: Node, block_size: int | None = None) -> Index:
    return make(Index, "index", (start, stop), int32, (next(_serials), block_size))


class Version(NamedTuple):
    name: str
    number: int
    origin: Literal["input", "empty", "zeros", "store"]
    padded_to: int = 0  # its rows are another tensor's, and then zeros up to a multiple of this


class Tensor(Node):
    """One state of a tensor: each store makes another. `dtype` is that of its elements."""

    label: Version

    @property
    def shape(self) -> tuple[Node, ...]:
        return self.args

    @property
    def name(self) -> str:
        return self.label.name

    @property
    def origin(self) -> str:
        return self.label.origin

    def following(self, step: int = 1) -> Tensor:
        version = self.label._replace(number=self.label.number + step, origin="store")
        return make(Tensor, "tensor", self.args, self.dtype, version)


def new_tensor(name: str, shape: Iterable[Node], dtype: DType, origin: Literal["input", "empty", "zeros"]) -> Tensor:
    return make(Tensor, "tensor", shape, dtype, Version(name, 0, origin))


class Load(Node):
    def __init__(self, op: str, args: tuple[Node, ...], dtype: DType, label: Any) -> None:
        super().__init__(op, args, dtype, label)
        assert isinstance(args[0], Tensor)
        self.tensor, self.subscripts, self.reads_memory = args[0], args[1:], True

    @property
    def children(self) -> tuple[Node, ...]:
        return self.subscripts


class Opened(NamedTuple):
    indices: tuple[Index, ...]
    condition: Node
    body: Node


class Reduce(Node):
    """A "sum", "max" or "min" that starts from `initial`. Its own indices are named by its height."""

    def __init__(self, op: str, args: tuple[Node, ...], dtype: DType, label: Any) -> None:
        super().__init__(op, args, dtype, label)
        self.initial = args[2]
        self.bound = tuple(arg for arg in args[3:] if isinstance(arg, Index))
        ends = frozenset().union(*(end.uses for index in self.bound for end in index.args))
        self.uses, self.free = (self.uses | ends) - set(self.bound), self.free - set(self.bound)
        self.height += 1

    @cached_property
    def opened(self) -> Opened:
        """With the first indices of these ranges that it does not use already, so that neighbours share them."""
        return self.opened_with(canonical_names(self.bound, self.free))

    def opened_with(self, names: Mapping[Index, Index]) -> Opened:
        condition, body = renamed(self.args[:2], names)
        return Opened(tuple(names[index] for index in self.bound), condition, body)

    @property
    def children(self) -> tuple[Node, ...]:
        indices, condition, body = self.opened
        return condition, body, self.initial, *indices


def closed(op: str, indices: Sequence[Index], condition: Node, body: Node, initial: Node) -> Reduce:
    height = max(node.height for node in (condition, body, initial, *indices))
    names = names_for(indices, lambda index, position: index.tagged((height, position)))
    return make(Reduce, op, (*renamed((condition, body), names), initial, *names.values()), body.dtype)


def names_for(indices: Iterable[Index], choose: Callable[[Index, int], Index]) -> dict[Index, Index]:
    """New indices, whose ranges depend on each other as the old ones' do. Parents come first in `indices`."""
    names: dict[Index, Index] = {}
    for position, index in enumerate(indices):
        names[index] = choose(index.with_args(renamed(index.args, names)), position)
    return names


def fresh_names(indices: Iterable[Index]) -> dict[Index, Index]:
    return names_for(indices, lambda index, _: index.fresh())


def canonical_names(indices: Iterable[Index], taken: Iterable[Index] = ()) -> dict[Index, Index]:
    used = set(taken)

    def choose(index: Index, _: int) -> Index:
        found = next(copy for n in itertools.count() if (copy := index.tagged(f"copy {n}")) not in used)
        used.add(found)
        return found

    return names_for(indices, choose)


def renamed(nodes: Iterable[Node], names: Mapping[Index, Index]) -> list[Node]:
    done: dict[Node, Node] = {old: new for old, new in names.items()}

    def visit(node: Node) -> Node:
        if node.free.isdisjoint(names):
            return node
        if node not in done:
            done[node] = node.with_args(map(visit, node.args))
        return done[node]

    return [visit(node) for node in nodes]


def walk(roots: Iterable[Node], enters: Callable[[Node], bool] = lambda _: True) -> Iterator[Node]:
    """Each node once, after its children."""
    seen: set[Node] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, is_done = pending.pop()
        if is_done:
            yield node
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += [(child, False) for child in reversed(node.children)] if enters(node) else []


def elementwise(roots: Iterable[Node]) -> Iterator[Node]:
    """`walk`, down to the outermost reductions."""
    return walk(roots, lambda node: not isinstance(node, Reduce) and node.op != "stored")


def loads_in(roots: Iterable[Node]) -> list[Load]:
    return [node for node in walk(roots) if isinstance(node, Load)]


def in_order(indices: Iterable[Index], roots: Iterable[Node]) -> tuple[Index, ...]:
    """As they first appear in the subscripts of `roots`, which puts parents first and contiguous ones last."""
    wanted, roots = set(indices), list(roots)
    widest = sorted(loads_in(roots), key=lambda load: -len(load.uses & wanted))
    rest = sorted(wanted, key=lambda index: index.order)
    return tuple(node for node in walk([*widest, *roots, *rest]) if isinstance(node, Index) and node in wanted)


def canonical(node: Node) -> tuple[Node, tuple[Index, ...]]:
    """One node for all that differ only in the names of their indices; and this one's indices in that one's order."""
    names = canonical_names(in_order(node.free, [node]))
    return renamed([node], names)[0], tuple(sorted(names, key=lambda index: names[index].order))


def conjuncts(condition: Node) -> tuple[Node, ...]:
    return () if condition is TRUE else condition.args if condition.op == "and" else (condition,)


def is_const(node: Node, value: float) -> bool:
    return node.op == "const" and node.label == value


def is_static(node: Node) -> bool:
    """Whether the host can work it out from sizes and integer arguments."""
    if node.free or node.reads_memory or node.height:
        return False
    return not any(each.op in ("scalar", "rand") and each.dtype is REAL for each in walk([node]))
