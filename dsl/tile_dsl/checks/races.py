"""Refuses races that can be shown by working out the indices.

The lanes that may race are the iterations of a `Parallel`, or the threads within one thread-dependent statement.
One block and the first iteration of each outer loop are looked at. Accesses whose place depends on memory are left
alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from tile_dsl.analysis.sampling import MIXER, Access, Facts, Loop, Path, Sample, accesses, children, extremes
from tile_dsl.analysis.uniformity import Uniformity
from tile_dsl.ir.errors import ProgramError, TileError
from tile_dsl.ir.evaluate import NotEvaluable, known_value
from tile_dsl.ir.explicit import Signal, SyncWarp, ThreadGroup
from tile_dsl.ir.expr import Binary, Buffer, Const, Expr, Var
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.stmt import Block, Launch, Parallel, Store
from tile_dsl.ir.visit import contains, expressions, inner_variables, loads, subexpressions, variables

_POINTS = 1 << 16
_INNER_ITERATIONS = 8
_LARGE = 1009


def check_races(launch: Launch, facts: Facts, uniformity: Uniformity) -> None:
    def visit(block: Block, path: Path, thread_group: ThreadGroup | None) -> None:
        for stmt in block:
            if isinstance(stmt, Parallel):
                _Lanes((stmt,), path, stmt.vars, facts, uniformity, thread_group).check()
            elif uniformity.diverges(stmt) or (isinstance(stmt, Store) and uniformity.differs(*expressions(stmt))):
                for stretch, inner in _unordered((stmt,), path):
                    _Lanes(stretch, inner, ((thread_group or launch).thread,), facts, uniformity, thread_group).check()
            else:
                for child, inner in children(stmt, path):
                    visit(child, inner, stmt if isinstance(stmt, ThreadGroup) else thread_group)

    visit(launch.body, (), None)


def _unordered(block: Block, path: Path) -> Iterator[tuple[Block, Path]]:
    """The stretches of a thread-dependent block that hold no barrier of the user's."""
    for orders, run in groupby(block, lambda stmt: contains([stmt], Signal, SyncWarp)):
        if orders:
            for child, inner in (pair for stmt in run for pair in children(stmt, path)):
                yield from _unordered(child, inner)
        else:
            yield tuple(run), path


@dataclass(frozen=True)
class _Touches:
    """Flat arrays with an entry for each time that an access happens. Equal `signatures` mean equal stored values."""

    access: Access
    addresses: Any
    lanes: Any
    signatures: Any
    shape: tuple[int, ...]


class _Lanes(Sample):
    def __init__(
        self,
        block: Block,
        path: Path,
        lanes: tuple[Var, ...],
        facts: Facts,
        uniformity: Uniformity,
        thread_group: ThreadGroup | None,
    ) -> None:
        super().__init__(facts, _POINTS)
        self.block, self.path, self.lanes, self.uniformity, self.thread_group = (
            block,
            path,
            lanes,
            uniformity,
            thread_group,
        )
        self.is_loop = isinstance(block[0], Parallel)
        self.inner = inner_variables(block)
        self.unknowns = 0
        self.evaluated: list[Expr] = []

    def value(self, expr: Expr) -> Any:
        self.evaluated.append(expr)
        return super().value(expr)

    def _has_empty_groups(self) -> bool:
        """Whether the stand-ins make a ratio of sizes 0, as no call would with `heads // groups`."""
        for node in [node for expr in self.evaluated for node in subexpressions(expr)]:
            if isinstance(node, Binary) and node.op in ("//", "quot") and not isinstance(node.right, Const):
                top, bottom = (known_value(each, self) for each in node.operands)
                if all(each is not None and np.size(each) == 1 for each in (top, bottom)) and _LARGE < top < bottom:
                    return True
        return False

    def _compute(self, var: Var) -> Any:
        if self.thread_group and var is self.uniformity.thread:
            return self[self.thread_group.thread] + self.thread_group.members.start
        return super()._compute(var)

    def iterations(self, loop: Loop, count: int) -> Any:
        if loop.var in self.lanes:
            later = len(self.lanes) - 1 - self.lanes.index(loop.var)
            return np.arange(min(count, max(self.points_left >> (4 * later), 2)))
        return np.arange(
            min(count, _INNER_ITERATIONS) if loop.var in self.inner and self.axes < len(self.lanes) + 2 else 1
        )

    def unknown(self, var: Var) -> Any:
        """A size, or a value that all lanes share, stands for any large number."""
        if var in self.inner or var in self.uniformity.varying or var.dtype.bits < 32:
            raise NotEvaluable
        self.unknowns += 1
        return _LARGE + 2048 * self.unknowns

    def check(self) -> None:
        by_buffer: dict[Buffer, list[Access]] = defaultdict(list)
        for access in accesses(self.block, self.path):
            # Threads may watch each other's atomics. Iterations may share a thread, and so may not.
            if access.buffer.scope != "local" and not access.extents and (self.is_loop or access.update is None):
                by_buffer[access.buffer].append(access)
        for group in by_buffer.values():
            kinds = {"store" if access.value is not None else access.update for access in group}
            if ("store" in kinds or len(kinds) > 1) and not self._is_one_to_one(group):
                self._check_buffer(group)

    def _is_one_to_one(self, group: list[Access]) -> bool:
        """The usual case, which needs no arrays: one subscript, in which each lane variable has an axis to itself."""
        indices = group[0].indices
        if any(access.indices != indices for access in group):
            return False
        separated: set[Expr] = set()
        for index in indices:
            atoms = [atom for atom in Linear.of(index).terms if loads(atom) or self._varies(atom)]
            separated.update(atoms if len(atoms) == 1 else ())
        return separated >= set(self.lanes)

    def _varies(self, expr: Expr) -> bool:
        return self.uniformity.differs(expr) or bool(variables(expr) & self.inner)

    def _check_buffer(self, group: list[Access]) -> None:
        touches = []
        for access in group:
            with suppress(NotEvaluable):
                touches.append(self._touches(access))
        with suppress(NotEvaluable):
            limits = [test for test in self.facts.limits if not variables(test).isdisjoint(self.known)]
            if not all(map(self.value, limits)):  # no call has these sizes
                return
        self._check_against([touch for touch in touches if touch.access.value is not None], touches)
        for op in sorted({access.update for access in group if access.update}):
            others = [touch for touch in touches if touch.access.update != op and touch.access.value is None]
            self._check_against([touch for touch in touches if touch.access.update == op], others)

    def _check_against(self, writes: list[_Touches], touches: list[_Touches]) -> None:
        writes = [touch for touch in writes if touch.addresses.size]
        if not writes:
            return
        addresses, lanes, signatures = (
            np.concatenate([getattr(touch, field) for touch in writes])
            for field in ("addresses", "lanes", "signatures")
        )
        places, slots = np.unique(addresses, return_inverse=True)
        first, last = extremes(lanes, slots, len(places))
        is_mixed = np.not_equal(*extremes(signatures, slots, len(places)))
        for touch in touches:
            slot = np.minimum(np.searchsorted(places, touch.addresses), len(places) - 1)
            clashes = (places[slot] == touch.addresses) & ((first[slot] != touch.lanes) | (last[slot] != touch.lanes))
            if touch.access.value is not None:
                clashes &= is_mixed[slot]
            if clashes.any() and not self._has_empty_groups():
                raise self._error(touch, int(touch.addresses[clashes][0]))

    def _touches(self, access: Access) -> _Touches:
        lane: Any = 0
        for var in self.lanes:
            lane = lane * MIXER + self[var]
        address, active, shape = self.address(access)
        signature = 0 if access.value is None else self._signature(access.value)
        for step in reversed(access.path[len(self.path) :]):
            if not self._compares_with_target(step, access, signature):
                active = active & self.holds(step)
        for step in self.path:
            try:
                active = active & self.holds(step)
            except NotEvaluable:  # no matter, if all lanes go through it alike
                bounds = (step.start, step.stop) if isinstance(step, Loop) else (step,) if step else ()
                if self.uniformity.differs(*bounds):
                    raise
        for var in self.lanes:
            active = active & self.in_range.get(var, True)
        self.facts.spend(4 * np.broadcast(active, address, lane, signature).size)
        active, *arrays = np.broadcast_arrays(active, address, lane, signature)
        addresses, lanes, signatures = (array[active] for array in arrays)
        return _Touches(access, addresses, lanes, signatures, shape)

    def _compares_with_target(self, step: Loop | Expr | None, access: Access, signature: Any) -> bool:
        """`if x[i] > best[0]: best[0] = x[i]` depends on memory, and races all the same."""
        if not isinstance(step, Expr) or access.value is None or np.size(signature) == 1:
            return False
        is_ordering = getattr(step, "op", None) in ("<", "<=")
        return is_ordering and any(
            (load.buffer, load.indices) == (access.buffer, access.indices) for load in loads(step)
        )

    def _signature(self, value: Expr) -> Any:
        """Mixes the integers that `value` is computed from."""
        signature: Any = np.zeros(1, np.int64)
        pending, seen = [value], set()
        while pending:
            node = pending.pop()
            if node in seen or not self._varies(node):
                continue
            seen.add(node)
            self.facts.spend(1000)
            try:
                signature = signature * MIXER + self.value(node)
            except NotEvaluable:
                definition = self.facts.definitions.get(node) if isinstance(node, Var) else None
                pending += node.operands if definition is None else (definition,)
        return signature if seen else signature + _constant_signature(value)

    def _error(self, touch: _Touches, address: int) -> TileError:
        place = ", ".join(str(index) for index in np.unravel_index(address, touch.shape))
        element = f"`{touch.access.buffer.name}[{place}]`"
        if self.is_loop:
            remedy = "To combine values use a reduction or an atomic; otherwise write to another buffer."
        elif touch.access.buffer.scope == "fragment":
            remedy = "Tile operations use this fragment as the block's. Keep a thread's own values in T.alloc_local."
        else:
            remedy = "Read and write in separate statements under no thread-dependent control flow, or use an atomic."
        lane, where = ("iteration", " of this T.Parallel loop") if self.is_loop else ("thread", "")
        if touch.access.update:
            message = f"One {lane}{where} updates {element} while another changes it in another way."
        elif touch.access.value is None:
            message = f"One {lane}{where} reads {element} while another writes it."
        else:
            message = f"Several {lane}s{where} write different values to {element}."
        return ProgramError(message, touch.access.location, remedy)


def _constant_signature(value: Expr) -> int:
    """Tells literals apart, and takes any other shared values to be equal."""
    return hash(value.value) % MIXER if isinstance(value, Const) and value.value == value.value else 0
