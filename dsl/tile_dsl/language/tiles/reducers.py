"""Reducers: fragments into which the iterations of parallel loops may all fold values.

Each such update goes to a buffer of partial results instead, which T.finalize_reducer folds in.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from tile_dsl.analysis.effects import own_effects
from tile_dsl.analysis.folds import as_fold
from tile_dsl.analysis.uniformity import Uniformity
from tile_dsl.frontend.arguments import as_shape
from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.tensors import Element, Tensor
from tile_dsl.frontend.values import Value, describe, operate
from tile_dsl.ir.errors import ProgramError
from tile_dsl.ir.expr import Binary, Buffer, Call, Cast, Expr, Load, as_int, known_int, tile_buffer
from tile_dsl.ir.reductions import UPDATES, identity, neutral, updated
from tile_dsl.ir.stmt import (
    Allocate,
    Atomic,
    Block,
    Fill,
    Launch,
    Parallel,
    Reduce,
    ReduceOp,
    Region,
    Stmt,
    Store,
    iteration_count,
    no_effects,
)
from tile_dsl.ir.visit import expressions, inner_variables, loads, map_blocks, rewrite, transform, variables
from tile_dsl.language.memory import allocate
from tile_dsl.language.tiles.copies import copy, fill
from tile_dsl.transforms.elementwise import index_variables

Op = Literal["sum", "max", "min", "bitand", "bitor", "bitxor"]

_OPERATORS = {"sum": "+", "max": "max", "min": "min", "bitand": "&", "bitor": "|", "bitxor": "^"}
_TILE_REDUCTIONS: dict[str, ReduceOp] = {"sum": "sum", "max": "max", "min": "min"}
_MOST_PARTIALS = 128  # in each thread's registers


class Reducer(Tensor):
    """What T.alloc_reducer gives."""

    op: Op

    @property
    def identity(self) -> Expr:
        dtype, kind = self._buffer.dtype, _TILE_REDUCTIONS.get(self.op)
        return identity(kind, dtype) if kind else neutral(UPDATES[_OPERATORS[self.op]], dtype)


@dataclass(frozen=True, eq=False)
class _Finalize(Stmt):
    """Marks where the updates of a reducer end."""

    buffer: Buffer

    effects = no_effects


def alloc_reducer(shape: Any, dtype: Any, op: Op = "sum", replication: str | None = None) -> Reducer:
    """A fragment that any iteration of a T.Parallel may update, as in `total[i] += x[i, j]`.

    Clear or fill it first, and call T.finalize_reducer before reading it. `replication` is a hint.
    """
    if op not in _OPERATORS:
        raise refuse(f"A reducer cannot be {op!r}.", f"Use one of {', '.join(_OPERATORS)}.")
    builder, fragment = in_kernel("T.alloc_reducer"), allocate("reducer", as_shape(shape), dtype, "fragment")
    reducer = Reducer(fragment.buffer, fragment.shape, builder.frame)
    reducer.op = op
    builder.expansions[lambda launch: _Expansion(reducer, launch).expanded()] = None
    return reducer


def _reducer(operand: Any, what: str) -> Reducer:
    if not isinstance(operand, Reducer):
        raise refuse(f"{what} takes a reducer, not {describe(operand)}.", "Make one with T.alloc_reducer.")
    return operand


def reducer_init(reducer: Reducer, init: Any = None) -> None:
    """Starts a reducer from `init`, or from the value that changes nothing."""
    fill(reducer, Value(_reducer(reducer, "T.reducer_init").identity) if init is None else init)


def reducer_update(target: Any, value: Any) -> None:
    """Folds `value` into one element of a reducer."""
    reducer = _reducer(target.tensor if isinstance(target, Element) else None, "T.reducer_update")
    reducer.store(target.point, operate(_OPERATORS[reducer.op], Element(reducer, target.point), value))


def finalize_reducer(reducer: Reducer, dst: Any = None, batch: int = 1, annotations: Any = None) -> None:
    """Completes the updates so far, so that the reducer can be read; and copies it to `dst`, if that is given."""
    in_kernel("T.finalize_reducer").emit(_Finalize(_reducer(reducer, "T.finalize_reducer").buffer))
    if dst is not None:
        copy(reducer, dst)


class _Expansion:
    def __init__(self, reducer: Reducer, launch: Launch) -> None:
        self.buffer, self.op, self.identity, self.launch = reducer._buffer, reducer.op, reducer.identity, launch
        self.uniformity = Uniformity(launch)
        self.partials: dict[Buffer, list[int]] = {}  # with the axes that each is folded over
        self.shared = self._tile(self.buffer.static_shape, "shared")  # for updates whose places follow no loop's axes
        self.is_pending = False

    def _tile(self, shape: tuple[int, ...], scope: Any = "fragment") -> Buffer:
        return tile_buffer(f"{self.buffer.name}_part", shape, self.buffer.dtype, scope, self.buffer.location)

    def expanded(self) -> Launch:
        return replace(self.launch, body=transform(self._redirected(self.launch.body, None), self._completed))

    def _redirected(self, block: Block, spread: Stmt | None) -> Block:
        """`spread` is the parallel loop around the block, or the statement that threads go through differently."""
        result = []
        for stmt in block:
            reads = self.buffer in own_effects(stmt).reads
            if isinstance(stmt, Store) and stmt.buffer is self.buffer and reads:
                stmt = self._update(stmt, spread) if spread or self.uniformity.differs(*expressions(stmt)) else stmt
            elif reads and self.is_pending:
                message = f"The reducer `{self.buffer.name}` is read before its updates are complete."
                raise ProgramError(message, stmt.location, "Call T.finalize_reducer on it first.")
            elif isinstance(stmt, _Finalize) and stmt.buffer is self.buffer:
                self.is_pending = False
            inner = spread or (stmt if isinstance(stmt, Parallel) or self.uniformity.diverges(stmt) else None)
            result.append(map_blocks(stmt, lambda child, inner=inner: self._redirected(child, inner)))  # type: ignore[misc]
        return tuple(result)

    def _folds(self, value: Expr, old: Load) -> bool:
        """Whether `value` is `old` with other values folded in."""
        holders = [operand for operand in value.operands if any(load.buffer is self.buffer for load in loads(operand))]
        if value == old or len(holders) != 1:
            return value == old
        name = value.op if isinstance(value, Binary) else value.function if isinstance(value, Call) else None
        subtracts = name == "-" and self.op == "sum" and holders[0] is value.operands[0]
        return (isinstance(value, Cast) or name == _OPERATORS[self.op] or subtracts) and self._folds(holders[0], old)

    def _update(self, store: Store, loop: Stmt | None) -> Stmt:
        old, self.is_pending = Load(self.buffer, store.indices), True
        if not self._folds(store.value, old):
            message = f"`{self.buffer.name}` is a {self.op} reducer, and this is no such update of it."
            raise ProgramError(message, store.location, "Write `T.reducer_update(reducer[i], value)`.")

        def from_(start: Expr) -> Expr:
            return rewrite(store.value, lambda node: start if node == old else node)

        if isinstance(loop, Parallel) and (folded := self._folded_axes(loop, store)) is not None:
            if not folded:
                return store
            partial = self._tile(tuple(map(as_int, loop.extents)))
            self.partials[partial] = folded
            return Store(partial, loop.vars, from_(Load(partial, loop.vars, store.location)), location=store.location)
        if isinstance(loop, Parallel) and self._is_one_reduction(loop, store):
            return store
        self.partials[self.shared] = []
        return Atomic(
            UPDATES[_OPERATORS[self.op]], self.shared, store.indices, from_(self.identity), location=store.location
        )

    def _can_reduce(self, loop: Parallel) -> bool:
        return self.op in _TILE_REDUCTIONS and 0 < (iteration_count(loop) or 0) <= _MOST_PARTIALS * self.launch.threads

    def _is_one_reduction(self, loop: Parallel, store: Store) -> bool:
        """Whether its other indices are set outside the loop. `r[g] += v` is then reduced as the loop ends."""
        others = [index for index in store.indices if index not in loop.vars]
        is_set = variables(*others).isdisjoint(inner_variables([loop])) and not loads(*others)
        return self._can_reduce(loop) and is_set and not self.uniformity.differs(*others) and bool(as_fold(store))

    def _folded_axes(self, loop: Parallel, store: Store) -> list[int] | None:
        """The loop's axes that the update ignores, if the others are those of the reducer, in order."""
        if not self._can_reduce(loop):
            return None
        axes = list(zip(loop.vars, map(known_int, loop.extents), strict=True))
        used = [(index, size) for index, size in zip(store.indices, self.buffer.static_shape, strict=True) if size > 1]
        is_ordered = [axis for axis in axes if axis in used] == used
        return [number for number, axis in enumerate(axes) if axis not in used] if is_ordered else None

    def _completed(self, stmt: Stmt) -> Iterator[Stmt]:
        where = stmt.location
        resets = [Fill(Region.whole(partial), self.identity, location=where) for partial in self.partials]
        if isinstance(stmt, _Finalize) and stmt.buffer is self.buffer:
            for partial, axes in self.partials.items():
                yield from (replace(step, location=where) for step in self._fold_in(partial, axes))
            yield from resets
            return
        yield stmt
        if isinstance(stmt, Allocate) and stmt.buffer is self.buffer:
            yield from (*(Allocate(partial, location=where) for partial in self.partials), *resets)
        elif isinstance(stmt, Fill) and stmt.destination.buffer is self.buffer and stmt.destination.is_whole:
            yield from resets

    def _fold_in(self, partial: Buffer, axes: list[int]) -> Iterator[Stmt]:
        if not axes:
            indices = index_variables(len(partial.shape))
            both = (Load(buffer, indices) for buffer in (self.buffer, partial))
            total = updated(UPDATES[_OPERATORS[self.op]], *both)
            yield Parallel(indices, partial.shape, (Store(self.buffer, indices, total),))
        for axis in reversed(axes):
            shape, is_last = partial.static_shape, axis == axes[0]
            result = self.buffer if is_last else self._tile(shape[:axis] + shape[axis + 1 :])
            yield from [] if is_last else [Allocate(result)]
            yield Reduce(
                _TILE_REDUCTIONS[self.op], Region.whole(partial), Region.whole(result), axis, clear=not is_last
            )
            partial = result
