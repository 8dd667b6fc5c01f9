"""Which iterations of a parallel loop each thread runs, and in what order."""

from __future__ import annotations

import math

from tile_dsl.analysis.effects import effects
from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.layout.algebra import prime_modes
from tile_dsl.backends.cuda.layout.vectors import preferred_vector
from tile_dsl.backends.cuda.nodes import LaidOut
from tile_dsl.ir.dtypes import int32, int64
from tile_dsl.ir.expr import TRUE, Expr, Load, Var, as_expr, binary, cast, known_int, product
from tile_dsl.ir.stmt import For, Parallel, Stmt, Store, While
from tile_dsl.ir.visit import allocated, contains, map_expressions, rewrite, substitute, transform, used_variables

_BATCH = 32  # iterations whose loads are issued together
_FLAT_VECTORS = 4


class Iterations:
    """A thread runs `batches` batches of `batch` iterations, numbered by `iteration`."""

    batches: Expr
    digits: list[int]  # the sizes of the digits of an iteration's place in its batch
    unrolled: bool

    def __init__(self, context: Context, loop: Parallel) -> None:
        self.context, self.loop = context, loop

    @property
    def batch(self) -> int:
        return math.prod(self.digits)

    def position(self, thread: Expr, iteration: Expr) -> dict[Var, Expr]:
        raise NotImplementedError

    def exists(self) -> list[Expr]:
        """Conditions on the loop's variables that rule out padding."""
        raise NotImplementedError

    def is_owner(self) -> Expr:
        """Whether this thread is the one that changes memory for its iterations."""
        return TRUE

    def bind(self, expr: Expr, iteration: Expr, thread: Expr | None = None) -> Expr:
        """`expr` in one of a thread's iterations."""
        return substitute(expr, self.position(thread or self.context.thread, iteration))

    def bind_statement(self, stmt: Stmt, iteration: Expr) -> Stmt:
        return map_expressions(stmt, lambda expr: self.bind(expr, iteration))

    def bind_block(self, block: tuple[Stmt, ...], iteration: Expr) -> tuple[Stmt, ...]:
        return transform(block, lambda stmt: self.bind_statement(stmt, iteration))


class ByLayout(Iterations):
    """Iteration r is the layout's register r. `count` limits the loop to that many, so that it can be run in parts."""

    def __init__(self, context: Context, loop: LaidOut, count: int | None = None) -> None:
        super().__init__(context, loop)
        self.layout, self.digits, self.unrolled = loop.layout, [], True
        count = count or self.layout.register_count
        effect = effects(loop.body)
        in_registers = all(buffer.scope in ("fragment", "local") for buffer in effect.touched)
        # What a loop loads only to fill fragments afresh takes no more registers than they will.
        in_registers |= (
            all(buffer.scope == "fragment" for buffer in effect.changed) and not effect.changed & effect.reads
        )
        for mode in prime_modes(self.layout.registers):
            if self.batch * mode.size > (count if in_registers else min(count, _BATCH)):
                break
            self.digits.append(mode.size)
        self.batches = as_expr(count // self.batch)

    def position(self, thread: Expr, iteration: Expr) -> dict[Var, Expr]:
        indices = self.layout.element(thread, iteration)
        return {var: cast(index, var.dtype) for var, index in zip(self.loop.vars, indices, strict=True)}

    def exists(self) -> list[Expr]:
        extents = zip(self.loop.vars, self.layout.shape, self.layout.padded_shape, strict=True)
        return [binary("<", var, extent) for var, extent, padded in extents if padded > extent]

    def is_owner(self) -> Expr:
        return binary("==", self.layout.replica(self.context.thread), 0)

    def register(self, fragment: Load | Store, iteration: Expr) -> Expr:
        """Inference has shown that the index is the same in all threads, so thread 0's will do."""
        held = self.context.layouts[fragment.buffer]
        if held == self.layout and fragment.indices == self.loop.vars:
            return iteration
        return as_expr(
            held.register([cast(self.bind(index, iteration, as_expr(0)), int32) for index in fragment.indices])
        )

    def bind(self, expr: Expr, iteration: Expr, thread: Expr | None = None) -> Expr:
        def to_register(node: Expr) -> Expr:
            if isinstance(node, Load) and node.buffer.scope == "fragment":
                return Load(self.context.registers(node.buffer), (self.register(node, iteration),), node.location)
            return node

        return super().bind(rewrite(expr, to_register), iteration, thread)

    def bind_statement(self, stmt: Stmt, iteration: Expr) -> Stmt:
        if isinstance(stmt, Store) and stmt.buffer.scope == "fragment":
            registers, index = self.context.registers(stmt.buffer), self.register(stmt, iteration)
            return Store(registers, (index,), self.bind(stmt.value, iteration), location=stmt.location)
        return super().bind_statement(stmt, iteration)


class RoundRobin(Iterations):
    """For loops that use no fragment: threads take vectors of iterations in turn, so extents can be anything."""

    def __init__(self, context: Context, loop: Parallel) -> None:
        super().__init__(context, loop)
        inner, self.width = preferred_vector(context, loop)
        own = allocated(loop.body)
        keeps_state = any(buffer.scope == "local" for buffer in effects(loop.body).changed - own)
        if keeps_state or context.thread in used_variables(loop.body) or context.as_written.from_threads(loop):
            inner, self.width = len(loop.vars) - 1, 1  # the assignment shows, so it is the one that the CPU uses too
        is_long = contains(loop.body, For, While)
        self.width = 1 if is_long else self.width
        dtype = int64 if context.assumptions.wide and known_int(product(loop.extents)) is None else int32
        self.order = sorted(reversed(range(len(loop.vars))), key=lambda axis: axis != inner)
        self.counts = [context.simplify(binary("max", cast(loop.extents[axis], dtype), 0)) for axis in self.order]
        if self.counts:
            self.counts[0] = context.simplify((self.counts[0] + (self.width - 1)) // self.width)
        self.vectors = context.simplify(product(self.counts))
        rounds = context.simplify((self.vectors + (context.threads - 1)) // context.threads)
        known = 1 if is_long else known_int(rounds) or 1
        together = max(count for count in range(1, _FLAT_VECTORS + 1) if known % count == 0)
        self.digits = [2] * (self.width.bit_length() - 1) + [together]
        self.batches, self.unrolled = context.simplify(rounds // together), False

    def position(self, thread: Expr, iteration: Expr) -> dict[Var, Expr]:
        number, result = iteration // self.width * self.context.threads + thread, {}
        for axis, count in zip(self.order, self.counts, strict=True):
            index = number if axis == self.order[-1] else number % count
            index = index * self.width + iteration % self.width if axis == self.order[0] else index
            result[self.loop.vars[axis]] = cast(index, self.loop.vars[axis].dtype)
            number = number // count
        return result

    def exists(self) -> list[Expr]:
        if not self.order:
            return [binary("==", self.context.thread, 0)]
        ends = dict.fromkeys([self.order[-1], self.order[0]])
        return [binary("<", self.loop.vars[axis], self.loop.extents[axis]) for axis in ends]
