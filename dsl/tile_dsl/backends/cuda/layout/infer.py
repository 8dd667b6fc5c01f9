"""Layout inference.

Matmuls have fixed some fragments' layouts. A loop takes its layout from a fragment that it uses, and passes it on to
the others; a reduction passes its source's on to its result; where nothing decides, the largest loop gets coalesced
accesses. A fragment that a statement then cannot reach in registers goes through shared memory for that statement.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.analysis.thread_groups import by_thread_group
from tile_dsl.analysis.uniformity import inputs
from tile_dsl.backends.cuda.context import Context, Decisions
from tile_dsl.backends.cuda.layout.access import Access, fragment_layout, is_served, loop_layout, loop_shape
from tile_dsl.backends.cuda.layout.algebra import Layout, blocked, coalesced, replicated
from tile_dsl.backends.cuda.layout.shuffles import Shuffled, fetch_by_shuffles
from tile_dsl.backends.cuda.layout.vectors import preferred_vector
from tile_dsl.backends.cuda.layout.windows import over_whole_fragment
from tile_dsl.backends.cuda.lower.reductions import cross_warps, laid_out_copy
from tile_dsl.backends.cuda.nodes import LaidOut
from tile_dsl.ir.errors import UnsupportedError
from tile_dsl.ir.explicit import ThreadGroup
from tile_dsl.ir.expr import Buffer, Expr, Load, Var, known_int, tile_buffer
from tile_dsl.ir.stmt import (
    Allocate,
    Atomic,
    Block,
    For,
    Let,
    Parallel,
    Reduce,
    Stmt,
    Store,
    While,
    iteration_count,
)
from tile_dsl.ir.visit import (
    allocated,
    expressions,
    loads_of,
    map_blocks,
    redirect,
    rewrite_block,
    transform,
    variables,
    walk,
)
from tile_dsl.transforms.accumulations import as_store

MOST_ELEMENTS_PER_THREAD = 1024
_LARGEST_REPLICATED = 16


def infer_layouts(context: Context, body: Block) -> tuple[Block, Decisions]:
    """Gives every fragment a layout, and makes a `LaidOut` of each loop that uses one in registers."""
    attempts = [_attempt(context, body, along_rows=False)]
    if attempts[0][1].remarks:  # this serves loops that mix rows
        attempts.append(_attempt(context, body, along_rows=True))
    costly = {remark.location for remark in min(attempts, key=_conversions)[1].remarks}
    widened: list[Stmt] = []

    def widen(stmt: Stmt) -> Stmt:
        if type(stmt) is not Parallel or stmt.location not in costly:
            return stmt
        whole = over_whole_fragment(context, stmt)
        widened.extend([] if whole is stmt else [whole])
        return whole

    if costly and (changed := context.transform(body, widen)) and widened:
        attempts.append(_attempt(context, changed, along_rows=False))
    return min(attempts, key=_conversions)


def _attempt(context: Context, body: Block, along_rows: bool) -> tuple[Block, Decisions]:
    decided = Decisions(layouts=dict(context.layouts))
    return _Inference(context, body, decided, {}, along_rows).apply(body), decided


def _conversions(attempt: tuple[Block, Decisions]) -> int:
    return len(attempt[1].remarks)


def _needs_one_owner(loop: Parallel) -> bool:
    """Whether it would show if several threads ran the same iteration."""
    own = allocated(loop.body)
    effect = effects(loop.body)
    returns = any(isinstance(stmt, Atomic) and stmt.previous for stmt in walk(loop.body))
    return returns or any(buffer.scope != "fragment" for buffer in (effect.reads & effect.changed) - own)


def _touches_tensor(loop: Parallel) -> bool:
    return any(buffer.scope == "global" for buffer in effects([loop]).touched)


class _Inference:
    """For the thread group at hand. `thread_groups` holds those of the others, as they are met."""

    def __init__(
        self,
        context: Context,
        body: Block,
        decided: Decisions,
        thread_groups: dict[range, _Inference],
        along_rows: bool,
    ) -> None:
        self.along_rows = along_rows
        self.context, self.body, self.thread_groups = context, body, thread_groups
        self.decided, self.layouts = decided, decided.layouts
        everything = list(by_thread_group(body, range(context.launch.threads)))
        statements = [stmt for stmt, members in everything if members == context.members]
        self.counters = {
            stmt.var: range(start, stop, stmt.step)
            for stmt, _ in everything
            if isinstance(stmt, For) and (start := known_int(stmt.start)) is not None
            if (stop := known_int(stmt.stop)) is not None
        }
        loops = [stmt for stmt in statements if isinstance(stmt, Parallel) and iteration_count(stmt)]
        loops.sort(key=lambda loop: (-(iteration_count(loop) or 0), not _touches_tensor(loop)))
        self.accesses = {loop: accesses for loop in loops if (accesses := self._accesses(loop.body))}
        self.reductions = [stmt for stmt in statements if isinstance(stmt, Reduce)]
        self.folded = {stmt.destination.buffer for stmt in self.reductions}
        used = {buffer for stmt in statements for buffer in own_effects(stmt).touched}
        self.fragments = [
            stmt.buffer
            for stmt, _ in everything
            if isinstance(stmt, Allocate) and stmt.buffer.scope == "fragment" and stmt.buffer in used
        ]
        self.chosen: dict[Parallel, Layout] = {}
        self.uniformity = context.uniformity(body)
        self.solve({fragment: layout for fragment, layout in context.preferred_layouts.items() if fragment in used})

    def _accesses(self, block: Block) -> list[Access]:
        found: dict[tuple[Buffer, tuple[Expr, ...], bool], None] = {}
        for stmt in walk(block):
            if isinstance(stmt, Store | Atomic):
                found[stmt.buffer, stmt.indices, True] = None
            found |= {(load.buffer, load.indices, False): None for load in loads_of(stmt)}
        return [Access.of(*key, self.counters) for key in found if key[0].scope == "fragment"]

    def solve(self, preferred: dict[Buffer, Layout]) -> None:
        self._propagate()
        for fragment, layout in preferred.items():
            self.layouts.setdefault(fragment, layout)
            self._propagate()
        for loop in self.accesses:
            if loop not in self.chosen:
                shape = loop_shape(loop)
                self._choose(loop, self._free_layout(shape, *preferred_vector(self.context, loop)))
                self._propagate()
        for fragment in self.fragments:
            if fragment not in self.layouts and fragment not in self.folded:
                shape, threads = fragment.static_shape, self.context.threads
                small = fragment.size <= _LARGEST_REPLICATED
                self.layouts[fragment] = (
                    replicated(shape, threads) if small else coalesced(shape, threads, len(shape) - 1, 1)
                )
                self._propagate()
        for fragment in self.fragments:
            if (count := self.layouts[fragment].register_count) > MOST_ELEMENTS_PER_THREAD:
                raise UnsupportedError(
                    f"{fragment.name} puts {count} elements in each thread; the limit is {MOST_ELEMENTS_PER_THREAD}.",
                    fragment.location,
                    "Use a smaller tile or more threads.",
                )

    def _free_layout(self, shape: tuple[int, ...], inner: int, vector: int) -> Layout:
        """`along_rows`, each thread takes whole columns, where there are enough."""
        threads = self.context.threads
        if not self.along_rows or len(shape) < 2 or shape[inner] % threads:
            return coalesced(shape, threads, inner, vector)
        order = [inner, *(axis for axis in reversed(range(len(shape))) if axis != inner)]
        return blocked(shape, order, [threads, *[1] * len(order[1:])], math.gcd(vector, shape[inner] // threads))

    def _propagate(self) -> None:
        """Always lays out the largest loop that can be, since smaller ones can follow it but not the reverse."""
        while True:
            for reduce in self.reductions:
                if reduce.source.buffer in self.layouts and reduce.destination.buffer not in self.layouts:
                    self.layouts[reduce.destination.buffer] = self.layouts[reduce.source.buffer].without_axis(
                        reduce.axis
                    )
            for loop in self.accesses:
                if loop not in self.chosen and (layout := self._best_layout(loop)):
                    self._choose(loop, layout)
                    break
            else:
                return

    def _best_layout(self, loop: Parallel) -> Layout | None:
        known = [access for access in self.accesses[loop] if access.fragment in self.layouts]
        proposals = dict.fromkeys(loop_layout(loop, access, self.layouts[access.fragment]) for access in known)
        choices = [layout for layout in proposals if layout and (layout.replicas == 1 or not _needs_one_owner(loop))]

        def cost(layout: Layout) -> int:
            missed = [a for a in known if not is_served(loop, layout, a, self.layouts[a.fragment])]
            return sum(access.fragment.size * (1 + access.writes) for access in missed)

        return min(choices, key=cost) if len(choices) > 1 else next(iter(choices), None)

    def _choose(self, loop: Parallel, layout: Layout) -> None:
        self.chosen[loop] = layout
        for access in self.accesses[loop]:
            if access.fragment not in self.layouts and access.fragment not in self.folded:
                proposal = fragment_layout(loop, layout, access)
                fits = proposal and proposal.register_count <= max(layout.register_count, 256)
                if proposal and fits and is_served(loop, layout, access, proposal):
                    self.layouts[access.fragment] = proposal

    def apply(self, block: Block) -> Block:
        return tuple(new for stmt in block for new in self._apply(stmt))

    def _apply(self, stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, ThreadGroup):
            with self.context.inside(stmt):
                if stmt.members not in self.thread_groups:
                    self.thread_groups[stmt.members] = _Inference(
                        self.context, self.body, self.decided, self.thread_groups, self.along_rows
                    )
                stmt = map_blocks(stmt, self.thread_groups[stmt.members].apply)
            yield stmt
        elif isinstance(stmt, Reduce):
            yield from cross_warps(self.context, stmt, self.layouts)
        elif isinstance(stmt, Parallel):
            yield from self._apply_to_loop(stmt)
        elif self.uniformity.diverges(stmt):
            yield from self._through_shared(
                stmt, self._unreachable(self._accesses((stmt,)), divergent=True), nested=True
            )
        else:
            own = self._accesses((map_blocks(stmt, lambda _: ()),))
            missed = self._unreachable(own, self.uniformity.differs(*expressions(stmt)))
            if missed and isinstance(stmt, While):  # the condition has to be fetched afresh on each iteration
                yield from self._apply(stmt.tested_inside())
            else:
                yield from self._through_shared(map_blocks(stmt, self.apply), missed, nested=False)

    def _unreachable(self, accesses: list[Access], divergent: bool) -> list[Buffer]:
        """Outside parallel loops a fragment is in reach only if every thread has all of it, and changes it alike."""
        threads = self.context.threads
        return list(
            dict.fromkeys(
                access.fragment
                for access in accesses
                if self.layouts[access.fragment].replicas < threads or (access.writes and divergent)
            )
        )

    def _apply_to_loop(self, loop: Parallel) -> Iterator[Stmt]:
        layout, accesses = self.chosen.get(loop), self._accesses(loop.body)
        if layout and ((layout.replicas > 1 and _needs_one_owner(loop)) or self._shows_threads(loop, layout)):
            layout = None
        threads = self.context.threads

        def reaches(access: Access) -> bool:
            held = self.layouts[access.fragment]
            if held.replicas == threads and not access.writes and not variables(*access.indices) & set(loop.vars):
                return layout is not None and self.context.thread not in variables(*access.indices)
            return layout is not None and is_served(loop, layout, access, held)

        if layout and (distant := [access for access in accesses if not reaches(access)]):
            loop, fetches = self._with_shuffles(loop, layout, distant)
            accesses = self._accesses(loop.body)
            yield from fetches
        missed = dict.fromkeys(access.fragment for access in accesses if not reaches(access))
        if layout and layout.replicas > 1 and any(a.writes and a.fragment in missed for a in accesses):
            # Copies of an iteration would race on what now lives in shared memory.
            missed = dict.fromkeys(access.fragment for access in accesses)
        if layout and any(access.fragment not in missed for access in accesses):
            indexing = {var for access in accesses if access.fragment not in missed for var in access.serial}

            def in_registers(stmt: Stmt) -> Stmt:
                if isinstance(stmt, Atomic) and stmt.buffer.scope == "fragment" and stmt.buffer not in missed:
                    return as_store(stmt)  # each thread updates only what it holds
                return replace(stmt, unroll=True) if isinstance(stmt, For) and stmt.var in indexing else stmt

            loop = LaidOut(loop.vars, loop.extents, transform(loop.body, in_registers), layout, location=loop.location)
        yield from self._through_shared(loop, list(missed), nested=True)

    def _with_shuffles(self, loop: Parallel, layout: Layout, distant: list[Access]) -> tuple[Parallel, Block]:
        """Only if shuffles can serve every such access to a fragment, which the loop must leave as it is."""
        placed, changed = LaidOut(loop.vars, loop.extents, (), layout, location=loop.location), effects([loop]).changed
        found = {
            load: fetch_by_shuffles(self.context, placed, load, self.layouts[load.buffer])
            for load in (Load(access.fragment, access.indices, loop.location) for access in distant)
        }
        failed = changed | {load.buffer for load, fetch in found.items() if fetch is None}
        fetches: dict[Expr, tuple[Shuffled, Load]] = {
            k: fetch for k, fetch in found.items() if fetch and k.buffer not in failed
        }
        self.layouts |= {near.buffer: layout for _, near in fetches.values()}
        body = rewrite_block(loop.body, lambda node: fetches[node][1] if node in fetches else node)
        before = tuple(stmt for fill, near in fetches.values() for stmt in (Allocate(near.buffer), fill))
        return replace(loop, body=body) if fetches else loop, before

    def _shows_threads(self, loop: Parallel, layout: Layout) -> bool:
        """Whether the result depends on which thread runs an iteration, and the layout does not deal them in turn."""
        own = self.uniformity.from_threads(loop) - effects(loop.body).writes
        values = (stmt.value for stmt in walk(loop.body) if isinstance(stmt, Let | Store | Atomic))
        if own.isdisjoint(inputs(*values)):  # a slot of the thread's own takes any share
            return False
        threads, registers = np.indices((layout.thread_count, layout.register_count), sparse=True)
        numbers = np.ravel_multi_index(np.broadcast_arrays(*layout.element(threads, registers)), layout.shape, "clip")
        return layout.padded_shape != layout.shape or bool((numbers % self.context.threads != threads).any())

    def _through_shared(self, stmt: Stmt, fragments: list[Buffer], nested: bool) -> Iterator[Stmt]:
        """`nested` says that the statements inside `stmt` use the shared copies too."""
        copies = {
            f: tile_buffer(f"{f.name}_shared", f.static_shape, f.dtype, "shared", stmt.location) for f in fragments
        }
        if not copies:
            yield stmt
            return
        effect = effects([stmt if nested else map_blocks(stmt, lambda _: ())])
        for fragment, copy in copies.items():
            message = (
                f"{fragment.name} goes through shared memory here: other threads hold the elements that this uses."
            )
            self.decided.remark(message, stmt.location)
            yield Allocate(copy)
            if fragment in effect.reads | effect.updates or not _overwrites(stmt, fragment):
                yield laid_out_copy(self.context, fragment, copy, self.layouts[fragment], stmt.location)
        yield from transform([stmt], lambda inner: redirect(inner, copies)) if nested else [redirect(stmt, copies)]
        for fragment, copy in copies.items():
            if fragment in effect.changed:
                yield laid_out_copy(self.context, copy, fragment, self.layouts[fragment], stmt.location)


def _overwrites(stmt: Stmt, fragment: Buffer) -> bool:
    if not isinstance(stmt, Parallel) or iteration_count(stmt) != fragment.size:
        return False
    stores = (inner for inner in stmt.body if isinstance(inner, Store) and inner.buffer is fragment)
    return any(
        len({i for i in store.indices if isinstance(i, Var)} & set(stmt.vars)) == len(stmt.vars) for store in stores
    )
