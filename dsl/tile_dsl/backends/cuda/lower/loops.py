"""Lowers a parallel loop to one thread's code.

Iterations are independent, so a thread takes them a batch at a time: first the batch's loads, as vectors, then the
arithmetic, then the stores, as vectors.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, combinations

from tile_dsl.analysis.effects import effects
from tile_dsl.backends.cuda.context import VECTOR_BYTES, Context
from tile_dsl.backends.cuda.layout.iterations import ByLayout, Iterations, RoundRobin
from tile_dsl.backends.cuda.layout.vectors import Run, can_realign_loads, find_loose_run, find_run, is_vector_addition
from tile_dsl.backends.cuda.lower.comparisons import against_constants
from tile_dsl.backends.cuda.lower.pairs import gains_from_pairs, is_pairable, pair
from tile_dsl.backends.cuda.memory.addressing import element_address
from tile_dsl.backends.cuda.mma.ldmatrix import move_matrices
from tile_dsl.backends.cuda.nodes import LaidOut, address, call, site
from tile_dsl.ir.dtypes import float32, int32
from tile_dsl.ir.expr import (
    TRUE,
    Binary,
    Buffer,
    Call,
    Cast,
    Expr,
    Load,
    Select,
    Var,
    all_of,
    as_expr,
    binary,
    const,
    tile_buffer,
    total,
)
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.stmt import Allocate, Atomic, Block, For, If, Let, Parallel, Print, Stmt, Store
from tile_dsl.ir.visit import (
    expressions,
    find_all,
    inner_variables,
    loads,
    rewrite_block,
    substitute,
    transform,
    variables,
    walk,
)
from tile_dsl.transforms.rename import renamed

_LARGEST_PAIRED = 400  # nodes
_MOST_PARTS = 4  # stores to one tensor, whose values all wait in registers


def lower_parallel(context: Context, loop: Parallel) -> Block:
    iterations = ByLayout(context, loop) if isinstance(loop, LaidOut) else RoundRobin(context, loop)
    return lower_iterations(iterations, as_expr(0))


def lower_iterations(iterations: Iterations, first: Expr) -> Block:
    def batch(number: Expr) -> Block:
        return _Batch(iterations, first + number * iterations.batch).lower()

    return iterations.context.loop("batch", iterations.batches, batch, iterations.unrolled)


def _certain_loads(expr: Expr) -> Iterator[Load]:
    """The loads that evaluating `expr` always performs."""
    if isinstance(expr, Load):
        yield expr
    lazy = isinstance(expr, Select) or (isinstance(expr, Binary) and expr.op in ("and", "or"))
    for operand in expr.operands[:1] if lazy else expr.operands:
        yield from _certain_loads(operand)


class _Batch:
    def __init__(self, iterations: Iterations, first: Expr) -> None:
        self.iterations, self.context, self.first = iterations, iterations.context, first
        self.body = iterations.loop.body
        self.changed = effects(self.body).changed
        self.inner = inner_variables(self.body)
        self.place = self.context.variable("r", iterations.batch)
        self.before: list[Stmt] = []
        self.after: list[Stmt] = []
        self.fetched: set[Buffer] = set()  # the registers that hold gathered integers, which may be other rows' numbers

    def _at(self, expr: Expr, place: Expr) -> Expr:
        """`expr` in one of the batch's iterations."""
        return self.iterations.bind(substitute(expr, {self.place: place}), self.first + place)

    def lower(self) -> Block:
        body = self._gather_loads(self._guard_replicas(self.body))
        if body and (paired := self._in_pairs(body)):
            return (*self.before, *paired)
        body = self._gather_stores(body)
        exists = all_of(self.iterations.exists())
        body = body if exists == TRUE else (If(exists, body),)
        # A new copy of each inner variable, since what was known of the old ones assumed that the iteration exists.
        body = renamed(self.iterations.bind_block(body, self.first + self.place), self.context.ranges)
        body = against_constants(body, self.place, self.context.ranges)
        each = For(self.place, as_expr(0), as_expr(self.iterations.batch), body, unroll=True)
        return (*self.before, each, *self.after)

    def _guard_replicas(self, body: Block) -> Block:
        owner = self.iterations.is_owner()

        def rule(stmt: Stmt) -> Stmt:
            shows = isinstance(stmt, Print) or (
                isinstance(stmt, Store | Atomic) and stmt.buffer.scope in ("global", "shared")
            )
            return If(owner, (stmt,)) if shows else stmt

        return body if owner == TRUE else transform(body, rule)

    def _is_movable(self, *exprs: Expr) -> bool:
        """Whether the values are the same before and after the batch's arithmetic, and safe to compute there."""
        safe = all(
            load.buffer in self.fetched
            or (load.buffer.scope in ("global", "fragment") and load.buffer not in self.changed)
            for load in loads(*exprs)
        )
        return safe and not variables(*exprs) & self.inner

    def _may_load_unasked(self, buffer: Buffer) -> bool:
        """Whether a load that the program does not make can neither fault nor race with any block's writes."""
        return buffer.scope == "global" and buffer not in self.context.changed

    def _gather_loads(self, body: Block) -> Block:
        gathered: dict[Expr, Expr] = {}
        result: list[Stmt] = []
        stale = frozenset[Buffer]()
        for stmt in body:
            changes = effects([stmt]).changed
            simple = isinstance(stmt, Let | Store | Atomic)
            certain = {load for expr in expressions(stmt) for load in _certain_loads(expr)}
            stale |= frozenset() if simple else changes

            def rule(node: Expr, stale: frozenset[Buffer] = stale, certain: set[Load] = certain) -> Expr:
                if not isinstance(node, Load) or node.buffer in stale or not self._is_movable(*node.indices):
                    return node
                is_certain = node.buffer.scope in ("global", "shared") and node in certain
                if node not in gathered and (is_certain or self._may_load_unasked(node.buffer)):
                    gathered[node] = self._gather(node)
                return gathered.get(node, node)

            result += map(self._gather_guarded, rewrite_block([stmt], rule))
            stale |= changes
        return tuple(result)

    def _gather_guarded(self, stmt: Stmt) -> Stmt:
        """Shared memory may not be read unasked, so these loads take their condition with them."""
        if not isinstance(stmt, If) or any(loads(stmt.condition)) or not self._is_movable(stmt.condition):
            return stmt
        simple = (each for each in stmt.body if isinstance(each, Let | Store | Atomic))
        certain = dict.fromkeys(load for each in simple for expr in expressions(each) for load in _certain_loads(expr))
        gathered: dict[Expr, Expr] = {
            load: self._gather(load, stmt.condition)
            for load in certain
            if load.buffer.scope == "shared" and load.buffer not in self.changed and self._is_movable(*load.indices)
        }
        return replace(stmt, body=rewrite_block(stmt.body, lambda node: gathered.get(node, node)))

    def _gather(self, load: Load, condition: Expr = TRUE) -> Expr:
        """Loads each distinct element of the batch once, ahead of the arithmetic; returns what stands for the load."""
        context, buffer, used = self.context, load.buffer, variables(*load.indices)
        padding = [] if self._may_load_unasked(buffer) else self.iterations.exists()
        if buffer not in self.changed and self.iterations.loop.vars and self.place not in used:
            padding = [check for check in padding if variables(check) & used]
        guard = all_of([*padding, condition])
        slots = self._slots((guard, *load.indices))
        count = slots.count
        values = tile_buffer(f"{buffer.name}_in", [count], buffer.dtype, "local")
        if (
            count == self.iterations.batch
            and buffer not in self.changed
            and condition == TRUE
            and (blocks := move_matrices(self.iterations, self.first, load, values))
        ):
            self.before += [Allocate(values), *blocks]
            return Load(values, (self.place,))

        def bind(expr: Expr, slot: Expr) -> Expr:
            return self._at(expr, slots.place(slot))

        def zero(slot: Expr) -> Block:
            return (Store(values, (slot,), const(0, buffer.dtype)),)

        def one(slot: Expr) -> Block:
            fetch = Store(values, (slot,), bind(load, slot), location=load.location)
            return context.when(bind(guard, slot), [fetch], zero(slot))

        def vector(run: Run, slot: Expr) -> Block:
            source = element_address(context, buffer, run.indices, load.location)
            fetch = call(
                "load_vector",
                address(values, slot),
                source,
                site(load, buffer),
                template=(run.width,),
            )
            edge = context.loop("lane", run.width, lambda lane: (one if run.ragged else zero)(slot + lane))
            return context.when(run.whole, [fetch], edge)

        moves = self._vectors(buffer, load.indices, guard, count, bind, vector)
        moves = moves or self._realigned(load, guard, values, bind)
        if moves is None and buffer.scope == "shared":
            return load
        self.before += [Allocate(values), *(context.loop("r", count, one) if moves is None else moves)]
        self.fetched |= {values} if buffer.dtype.is_integer and count < self.iterations.batch else set()
        return Load(values, (slots.slot(self.place),))

    def _realigned(self, load: Load, guard: Expr, values: Buffer, bind: Callable[[Expr, Expr], Expr]) -> Block | None:
        """All the loads come before the first shift, so that they are waited for together."""
        context, tensor, width = self.context, load.buffer, VECTOR_BYTES // load.dtype.bytes
        if not can_realign_loads(context, tensor) or values.size % width:
            return None
        group = context.variable("v", values.size // width)
        run = find_loose_run(context, tensor, load.indices, guard, lambda expr, lane: bind(expr, group * width + lane))
        if run is None:
            return None
        chunks = tile_buffer(f"{tensor.name}_chunks", [2 * values.size], tensor.dtype, "local")
        source = element_address(context, tensor, run.indices, load.location)
        held, vector = address(chunks, group * 2 * width), address(values, group * width)
        fetch = call("load_chunks", held, source, run.first, run.end, site(load, tensor))
        shift = call("realign", vector, held, Call("misalignment", (source,), int32))
        bodies = (fetch,), (shift, call("trim", vector, run.first, run.end))
        loops = (For(group, as_expr(0), as_expr(values.size // width), body, unroll=True) for body in bodies)
        return Allocate(chunks), *(stmt for loop in loops for stmt in renamed((loop,), context.ranges))

    def _vectors(
        self,
        buffer: Buffer,
        indices: tuple[Expr, ...],
        guard: Expr,
        count: int,
        bind: Callable[[Expr, Expr], Expr],
        move: Callable[[Run, Expr], Block],
    ) -> Block | None:
        """A loop of the widest vector accesses that cover `count` slots, if there are any."""
        width = VECTOR_BYTES // buffer.dtype.bytes
        while width > 1:
            if count % width == 0:
                group = self.context.variable("v", count // width)
                slot = group * width
                run = find_run(self.context, buffer, indices, guard, width, lambda e, lane, s=slot: bind(e, s + lane))  # type: ignore[misc]
                if run:
                    return (For(group, as_expr(0), as_expr(count // width), move(run, slot), unroll=True),)
            width //= 2
        return None

    def _gather_stores(self, body: Block) -> Block:
        writers = Counter(stmt.buffer for stmt in walk(body) if isinstance(stmt, Store | Atomic))
        parted = {buffer for buffer, count in writers.items() if 1 < count <= _MOST_PARTS and self._is_parted(buffer)}

        def visit(stmt: Stmt, guard: Expr, later: frozenset[Buffer]) -> Stmt:
            """`later` is what the rest of the iteration touches."""
            if isinstance(stmt, If) and not stmt.orelse and self._is_movable(stmt.condition):
                inside = all_of([guard, stmt.condition])
                return replace(stmt, body=each(stmt.body, inside, later))
            if not isinstance(stmt, Store | Atomic):
                return stmt
            if stmt.buffer not in parted and (stmt.buffer in later or writers[stmt.buffer] > 1):
                return stmt
            is_plain = isinstance(stmt, Store) or is_vector_addition(self.context, stmt)
            return self._scatter(stmt, guard) if is_plain and self._is_movable(*stmt.indices) else stmt

        def each(block: Block, guard: Expr, later: frozenset[Buffer]) -> Block:
            after = [*accumulate((effects([stmt]).touched for stmt in block[:0:-1]), frozenset.union, initial=later)]
            return tuple(visit(stmt, guard, touched) for stmt, touched in zip(block, after[::-1], strict=False))

        return each(body, all_of(self.iterations.exists()), frozenset())

    def _is_parted(self, buffer: Buffer) -> bool:
        """Whether an iteration only stores to the buffer, and each time to another element."""
        effect, proves = effects(self.body), self.context.ranges.proves
        stores = [stmt for stmt in find_all(self.body, Store) if stmt.buffer is buffer]
        if buffer.scope != "global" or buffer in effect.reads | effect.updates:
            return False
        return all(self._is_movable(*store.indices) for store in stores) and all(
            any(
                a.dtype == b.dtype and proves(binary("!=", a, b))
                for a, b in zip(first.indices, second.indices, strict=True)
            )
            for first, second in combinations(stores, 2)
        )

    def _scatter(self, store: Store | Atomic, guard: Expr) -> Stmt:
        """Collects the batch's values in registers and writes them afterwards, where that allows wider stores."""
        context, buffer, count = self.context, store.buffer, self.iterations.batch
        rounds = (
            isinstance(store.value, Cast)
            and store.value.value.dtype == float32
            and buffer.dtype in ("float16", "bfloat16")
        )
        if buffer.scope == "fragment" and isinstance(self.iterations, ByLayout) and isinstance(store, Store):
            in_order = self.iterations.register(store, self.place) is self.place
            if rounds and in_order and guard == TRUE and count % 2 == 0:
                return self._round_in_pairs(store, context.registers(buffer), self.first)
        if buffer.scope not in ("global", "shared"):
            return store
        values = tile_buffer(f"{buffer.name}_out", [count], buffer.dtype, "local")

        bind = self._at

        def one(slot: Expr) -> Block:
            indices = tuple(bind(index, slot) for index in store.indices)
            return context.when(bind(guard, slot), [replace(store, indices=indices, value=Load(values, (slot,)))])

        def vector(run: Run, slot: Expr) -> Block:
            target = element_address(context, buffer, run.indices, store.location)
            function = "store_vector" if isinstance(store, Store) else "atomic_add_vector"
            write = call(function, target, address(values, slot), site(store, buffer), template=(run.width,))
            return context.when(
                run.whole, [write], context.loop("lane", run.width, lambda lane: one(slot + lane)) if run.ragged else ()
            )

        # In stmatrix one lane addresses what others hold, and they may just have read it.
        in_blocks = guard == TRUE and buffer not in effects(self.body).reads
        moves = (
            move_matrices(self.iterations, self.first, store, values)
            if in_blocks and isinstance(store, Store)
            else None
        )
        moves = moves or self._vectors(buffer, store.indices, guard, count, bind, vector)
        if moves is None:
            return store
        self.before.append(Allocate(values))
        if guard != TRUE:  # left undefined, the unwritten ones would stay alive round any enclosing loop
            self.before += context.loop("r", count, lambda slot: [Store(values, (slot,), const(0, buffer.dtype))])
            rounds = rounds and guard == all_of(self.iterations.exists())
        collect = (
            self._round_in_pairs(store, values, as_expr(0)) if rounds else Store(values, (self.place,), store.value)
        )
        self.after += moves
        return collect

    def _round_in_pairs(self, store: Store | Atomic, target: Buffer, first: Expr) -> Stmt:
        """One instruction rounds and packs two floats."""
        assert isinstance(store.value, Cast)
        wide = tile_buffer(f"{store.buffer.name}_wide", [self.iterations.batch], float32, "local")

        def convert(number: Expr) -> Block:
            both = (Load(wide, (number * 2 + half,)) for half in (0, 1))
            return (call("convert_pair", address(target, first + number * 2), *both),)

        self.before.append(Allocate(wide))
        self.after += self.context.loop("pair", wide.size // 2, convert)
        return Store(wide, (self.place,), store.value.value)

    def _in_pairs(self, body: Block) -> Block | None:
        """The arithmetic of a loop that only works out a 16-bit fragment, two registers at a time."""
        context, iterations = self.context, self.iterations
        *lets, store = body
        if not (isinstance(store, Store) and store.buffer.scope == "fragment" and is_pairable(store.buffer.dtype)):
            return None
        if not isinstance(iterations, ByLayout) or iterations.register(store, self.place) is not self.place:
            return None
        definitions: dict[Var, Expr] = {}
        for let in lets:
            if not isinstance(let, Let):
                return None
            definitions[let.var] = substitute(let.value, definitions)
        value = substitute(store.value, definitions)
        if iterations.exists() or iterations.batch % 2 or value.weight > _LARGEST_PAIRED or not gains_from_pairs(value):
            return None
        bound = iterations.bind(value, self.first + self.place)

        def two(number: Expr) -> Block:
            both = (context.simplify(substitute(bound, {self.place: number * 2 + half})) for half in (0, 1))
            return (
                call(
                    "store_pair",
                    address(context.registers(store.buffer), self.first + number * 2),
                    pair(context, *both),
                ),
            )

        return context.loop("pair", iterations.batch // 2, two)

    def _slots(self, exprs: tuple[Expr, ...]) -> _Slots:
        """Finds the digits of a place that `exprs` depend on. The last expression is the index along memory."""
        context, sizes = self.context, self.iterations.digits
        digits = [
            (context.variable("digit", size), size, math.prod(sizes[:number])) for number, size in enumerate(sizes)
        ]
        place = total(digit * weight for digit, _, weight in digits)
        bound = [context.simplify(self._at(expr, place)) for expr in exprs]
        used, steps = variables(*bound), Linear.of(bound[-1]).terms if bound else {}
        kept = [(size, weight) for digit, size, weight in digits if digit in used]
        # Digits that walk along memory come first, so that adjacent slots make a vector.
        along = sorted((step, size, weight) for digit, size, weight in digits if (step := steps.get(digit, 0)) > 0)
        first = [(size, weight) for _, size, weight in along]
        return _Slots(first + [digit for digit in kept if digit not in first])


@dataclass(frozen=True)
class _Slots:
    """Numbers the places of a batch that differ in some digits, each given by its size and its weight in a place."""

    digits: list[tuple[int, int]]

    @property
    def count(self) -> int:
        return math.prod(size for size, _ in self.digits)

    def _weights(self) -> list[tuple[int, int, int]]:
        """Each digit's size, and its weights in a place and in a slot; digits that stay adjacent count as one."""
        result: list[tuple[int, int, int]] = []
        count = 1
        for size, weight in self.digits:
            if result and result[-1][0] * result[-1][1] == weight:
                result[-1] = result[-1][0] * size, *result[-1][1:]
            else:
                result.append((size, weight, count))
            count *= size
        return result

    def slot(self, place: Expr) -> Expr:
        return total(place // old % size * new for size, old, new in self._weights())

    def place(self, slot: Expr) -> Expr:
        return total(slot // new % size * old for size, old, new in self._weights())
