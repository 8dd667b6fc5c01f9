"""Keeps the loops and branches that are open, and turns accesses to tensors into stores that run one after another.

That splits each loop by statement, which keeps Python's meaning only if iterations are independent: others are refused.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tile_dsl.formulas.graph import arithmetic, integers, overlap
from tile_dsl.formulas.graph.arithmetic import all_of, any_of, compare, where
from tile_dsl.formulas.graph.formula import Requirement, Store, unique
from tile_dsl.formulas.graph.nodes import (
    FALSE,
    TRUE,
    ZERO,
    Index,
    Load,
    Node,
    Tensor,
    canonical,
    canonical_names,
    conjuncts,
    in_order,
    is_static,
    make,
    new_tensor,
    renamed,
)
from tile_dsl.formulas.graph.rewriting import replacing
from tile_dsl.formulas.graph.sizes import Sizes
from tile_dsl.ir.dtypes import DType, float32, float64, int64, uint64
from tile_dsl.ir.errors import Location, ProgramError, TileError

CARRIED = (
    "A formula's iterations are independent. Write a reduction as `sum(... for k in tile_range(n))`, "
    "and a recurrence as a tile program, with T.Kernel."
)
_UNBOUNDED = 2**24  # iterations, for numbering those of a range that only memory bounds


@dataclass(eq=False)
class Variable:
    """A tensor as Python sees it. It takes the first name that it is assigned to."""

    shape: tuple[Node, ...]
    dtype: DType
    origin: Literal["input", "empty", "zeros"]
    location: Location | None
    name: str = ""
    state: Tensor | None = None


class _Access(NamedTuple):
    variable: Variable
    subscripts: tuple[Node, ...]
    kind: str  # "load", "set" or "add"
    loops: tuple[Index, ...]
    branches: int
    location: Location | None


def _range_of(index: Index) -> Node:
    return canonical(make(Node, "range", index.args, index.dtype))[0]


class Recorder:
    def __init__(self, sizes: Sizes, locate: Callable[[], Location | None], is_wide: bool) -> None:
        self.sizes, self.locate, self.is_wide = sizes, locate, is_wide
        self.stores: list[Store] = []
        self.requirements: dict[tuple[Node, ...], Requirement] = {}
        self.names: dict[Node, str] = {}
        self.taken: set[str] = set()
        self.regions: list[object] = []  # the open loops and branches whose course is known only at run time
        self._loops: tuple[Index, ...] = ()
        self._conditions: list[Node] = []
        self._branches = 0
        self._accesses: list[_Access] = []
        self._read: set[Tensor] = set()
        self._limits: dict[Node, list[Node]] = defaultdict(list)

    def refuse(self, message: str, remedy: str) -> TileError:
        return ProgramError(message, self.locate(), remedy)

    @property
    def is_unreached(self) -> bool:
        return any(integers.extent(index) is ZERO for index in self._loops)

    @contextmanager
    def branch(self, condition: Node) -> Iterator[None]:
        self._branches += 1
        with self.loop((), condition):
            yield
        self._branches -= 1

    @contextmanager
    def loop(self, indices: Sequence[Index], condition: Node) -> Iterator[None]:
        outer, first = self._loops, len(self._accesses)
        self._loops += tuple(indices)
        self._conditions.append(condition)
        self.regions.append(object())
        yield
        self.regions.pop()
        self._conditions.pop()
        self._loops = outer
        for access in (access for access in self._accesses[first:] if access.branches == self._branches):
            for subscript, size in zip(access.subscripts, access.variable.shape, strict=True):
                if isinstance(subscript, Index) and subscript in indices and subscript.is_ragged:
                    self._limits[_range_of(subscript)].append(size)

    @contextmanager
    def watching(self) -> Iterator[Callable[[], list[str]]]:
        """Gives a function that names the tensors which were accessed inside, and have been stored to since."""
        first = len(self._accesses)

        def written() -> list[str]:
            read = {access.variable for access in self._accesses[first:last]}
            return [
                each.variable.name for each in self._accesses[last:] if each.kind != "load" and each.variable in read
            ]

        yield written
        last = len(self._accesses)

    def _clipped(self, node: Node) -> Node | None:
        """A range from memory ends with the tensors that it indexes, where Python would raise."""
        if not isinstance(node, Index) or not (sizes := self._limits.get(_range_of(node))):
            return None
        start, stop = map(replacing(self._clipped), node.args)
        return node.with_args((integers.extreme("greatest", start, 0), integers.extreme("least", stop, *sizes)))

    def state_of(self, variable: Variable) -> Tensor:
        if variable.state is None:
            variable.name = unique(variable.name or "Result", self.taken)
            self.taken.add(variable.name)
            variable.state = new_tensor(variable.name, variable.shape, variable.dtype, variable.origin)
        return variable.state

    def cast(self, value: Node, dtype: DType) -> Node:
        """Only a narrow tensor's element stays marked as widened, which keeps its matmul wide."""
        self.is_wide |= dtype is float64
        is_narrow = isinstance(value, Load) and value.tensor.dtype.is_narrow_float
        if dtype is float64 or (dtype is float32 and not (self.is_wide or is_narrow)):
            return arithmetic.real(value)
        return arithmetic.cast(value, dtype)

    def load(self, variable: Variable, subscripts: tuple[Node, ...]) -> Node:
        if variable.dtype is uint64:
            message = f"`{variable.name}` is uint64, whose values a formula's 64-bit signed integers cannot all hold."
            raise self.refuse(message, "Use int64: `x.view(torch.int64)` keeps the bits.")
        tensor = self._access(variable, subscripts, "load")
        last = self._last_store(tensor, subscripts)
        is_inside = all(
            isinstance(s, Index) and s.args == (ZERO, n) for s, n in zip(subscripts, tensor.shape, strict=True)
        )
        if last and is_inside and set(conjuncts(last.condition)) <= set(conjuncts(all_of(*self._conditions))):
            return self.cast(last.value, tensor.dtype)
        self._read.add(tensor)
        return arithmetic.load(tensor, subscripts)

    def store(self, variable: Variable, subscripts: tuple[Node, ...], value: Node, kind: Literal["set", "add"]) -> None:
        self.check_open([value])
        tensor, condition = self._access(variable, subscripts, kind), all_of(*self._conditions)
        value = arithmetic.real(value) if tensor.dtype.is_float else arithmetic.cast(value, tensor.dtype)
        last = self._last_store(tensor, subscripts)
        if last and kind == "set" and last.indices == self._loops and tensor not in self._read:
            chosen = all_of(*set(conjuncts(condition)) - set(conjuncts(last.condition)))
            self.stores.remove(last)
            merged = replace(last, condition=any_of(last.condition, condition), value=where(chosen, value, last.value))
            self.stores.append(
                merged if chosen is not TRUE else replace(merged, value=where(condition, value, last.value))
            )
        elif condition is not FALSE:
            variable.state = tensor.following()
            place = self.locate()
            self.stores.append(
                Store(tensor, variable.state, self._loops, condition, subscripts, value, kind, False, place)
            )

    def _last_store(self, tensor: Tensor, subscripts: tuple[Node, ...]) -> Store | None:
        """The one that made `tensor`, if it set this element in this iteration."""
        last = next((store for store in self.stores if store.target is tensor), None)
        is_here = (
            last and last.kind == "set" and last.subscripts == subscripts and set(last.indices) <= set(self._loops)
        )
        return last if is_here else None

    def check_open(self, nodes: Iterable[Node]) -> None:
        if any(not node.free <= set(self._loops) for node in nodes):
            raise self.refuse("This uses a value from a loop that has ended.", CARRIED)

    def _access(self, variable: Variable, subscripts: tuple[Node, ...], kind: str) -> Tensor:
        self.check_open(subscripts)
        tensor = self.state_of(variable)
        access = _Access(variable, subscripts, kind, self._loops, self._branches, self.locate())
        if tensor.origin == "empty" and kind != "set":
            raise self.refuse(
                f"Nothing has written `{tensor.name}` yet.", "Make it with T.zeros, or store to it first."
            )
        for other in self._accesses:
            if other.variable is variable and ("set" in (kind, other.kind) or kind != other.kind):
                self._check_independent(other, access)
        self._accesses.append(access)
        if not self._branches and (variable.origin == "input" or kind != "load"):
            self._require(tensor, subscripts)
        return tensor

    def _check_independent(self, earlier: _Access, later: _Access) -> None:
        common = [index for index in earlier.loops if index in later.loops]
        if not common or overlap.are_disjoint(earlier.subscripts, later.subscripts, self.sizes):
            return
        state = self.state_of(later.variable)
        is_again = (earlier.kind, earlier.subscripts, earlier.loops) == (later.kind, later.subscripts, later.loops)
        if is_again and state not in self._read and self._last_store(state, later.subscripts):
            return  # the two become one store
        first, second = (
            renamed(
                subscripts, canonical_names(in_order({i for s in subscripts for i in s.free} - {*common}, subscripts))
            )
            for subscripts in (earlier.subscripts, later.subscripts)
        )
        if overlap.determined(first, second, common, self.sizes) != set(common):
            verb, line = "reads" if earlier.kind == "load" else "writes", earlier.location and earlier.location.line
            message = f"Another iteration may reach this element of `{later.variable.name}`, which line {line} {verb}."
            raise self.refuse(message, CARRIED)

    def _require(self, tensor: Tensor, subscripts: tuple[Node, ...]) -> None:
        """An axis must fit a loop over another tensor's size. Any other index outside a tensor reads 0."""
        for axis, subscript in enumerate(subscripts):
            index = subscript.args[0] if subscript.op == "//" and is_static(subscript.args[1]) else subscript
            if isinstance(index, Index) and index.stop.op == "size" and subscript is not tensor.shape[axis]:
                last = integers.static_bound(subscript, True)
                if last and not integers.is_nonnegative(integers.minus(tensor.shape[axis], integers.plus(last, 1))):
                    requirement = Requirement(tensor, axis, last, index.stop, self.locate())
                    self.requirements.setdefault((tensor.shape[axis], last), requirement)

    def finished(self) -> list[Store]:
        result: list[Store] = []
        for store in self.stores:
            store = store.rewritten(replacing(self._clipped)) if self._limits else store
            if any(integers.extent(index) is ZERO for index in store.indices):
                store = replace(store, condition=FALSE)
            earlier = [other.subscripts for other in result if other.target.name == store.target.name]
            is_apart = all(overlap.are_disjoint(other, store.subscripts, self.sizes) for other in earlier)
            store = replace(store, is_apart=is_apart)
            result += self._once_each(store) if store.kind == "set" and store.condition is not FALSE else [store]
        return result

    def _once_each(self, store: Store) -> list[Store]:
        """Where only the data can tell whether iterations collide, the last one wins, as in Python."""
        subscripts = store.subscripts
        unknown = set(store.indices) - overlap.determined(subscripts, subscripts, store.indices, self.sizes)
        if not unknown:
            return [store]
        if overlap.surely_collide(subscripts, unknown - store.condition.free, self.sizes):
            remedy = "Use every loop's index in the subscript, or add with `+=`, or reduce with `sum` or `max`."
            raise ProgramError(
                f"Several iterations store to one element of `{store.target.name}`.", store.location, remedy
            )
        tests = conjuncts(store.condition)
        while (
            grown := unknown.union(*(n.free for n in (*subscripts, *tests, *store.indices) if n.free & unknown))
        ) != unknown:
            unknown = grown
        indices = tuple(index for index in store.indices if index in unknown)
        place = [(s, size) for s, size in zip(subscripts, store.target.shape, strict=True) if s.free & unknown]
        turn = ZERO
        for index in indices:
            most = integers.static_bound(integers.extent(index), True) or arithmetic.as_node(_UNBOUNDED)
            step = arithmetic.cast(integers.minus(index, index.start), int64)
            turn = integers.plus(integers.times(turn, most), step, 1 if index is indices[-1] else 0)
        name = unique(f"{store.target.name}_last", self.taken)
        self.taken.add(name)
        table, at = new_tensor(name, (size for _, size in place), int64, "zeros"), tuple(s for s, _ in place)
        own = all_of(*(test for test in tests if test.free & unknown))
        claim = Store(table, table.following(), indices, own, at, turn, "max", location=store.location)
        is_last = compare("==", arithmetic.load(claim.target, at), turn)
        return [claim, replace(store, condition=all_of(store.condition, is_last))]
