"""Lets one iteration of a pipelined loop start on the next one's work."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.backends.cuda.context import Context, Decisions
from tile_dsl.backends.cuda.layout.access import loop_shape
from tile_dsl.backends.cuda.layout.algebra import coalesced
from tile_dsl.backends.cuda.layout.infer import MOST_ELEMENTS_PER_THREAD
from tile_dsl.backends.cuda.layout.vectors import preferred_vector
from tile_dsl.backends.cuda.memory.allocate import live_registers, shared_bytes
from tile_dsl.backends.cuda.mma.wgmma import defines
from tile_dsl.backends.cuda.nodes import Acquire, LaidOut, Wgmma
from tile_dsl.backends.cuda.schedule.occupancy import most_fragment_registers
from tile_dsl.ir.explicit import ThreadGroup
from tile_dsl.ir.expr import Expr, Load, Var, as_expr, binary, tile_buffer
from tile_dsl.ir.stmt import Allocate, Block, For, Let, Parallel, Region, Stmt, Store, iteration_count
from tile_dsl.ir.visit import (
    contains,
    find_all,
    inner_variables,
    leaves_loop,
    loads,
    loads_of,
    rewrite_block,
    substitute,
    transform,
    variables,
    walk,
)
from tile_dsl.transforms.rename import renamed

_MOST_PREFETCHED_REGISTERS = 8
_MARGIN = 16
_MOST_COPIED_REGISTERS = 64  # for all of a loop's plain copies
_SPARE_REGISTERS = 64  # so few fragment registers never cost a resident block


def _is_simple_pipeline(stmt: Stmt) -> bool:
    return (
        isinstance(stmt, For)
        and stmt.stages > 1
        and stmt.step == 1
        and not leaves_loop(stmt.body)
        and not contains(stmt.body, ThreadGroup)
    )


def prefetch_loads(context: Context, body: Block) -> tuple[Block, Decisions]:
    """Loads into registers an iteration ahead: a few values such as scales, and the copies that have no stages.

    Each is loaded as soon as the iteration has used the previous one. A second set of registers would let it start
    sooner, but the copy between the sets waits for the load, wherever ptxas puts it. Global loads are bounds-checked,
    so the one past the last iteration is harmless.
    """
    changed, decided = effects(body).changed, Decisions()

    def rule(loop: Stmt) -> Stmt | Block:
        if not (isinstance(loop, For) and _is_simple_pipeline(loop)):
            return loop
        inner = inner_variables(loop.body)
        definitions: dict[Var, Expr] = {}
        before: list[Stmt] = []
        reloads: list[Stmt] = []
        room = min(
            _MOST_COPIED_REGISTERS, most_fragment_registers(context.threads) - _MARGIN - live_registers(context, body)
        )

        def early(user: LaidOut, load: Load) -> Expr:
            nonlocal room
            value = substitute(load, definitions)
            used = variables(value)
            layout = user.layout
            for axis in reversed(range(len(user.vars))):
                layout = layout if user.vars[axis] in used else layout.without_axis(axis)
            if (
                loop.var not in used
                or (used - set(user.vars)) & inner
                or len(loads(value)) > 1
                or context.thread in used
            ):
                return load
            if layout.register_count > _MOST_PREFETCHED_REGISTERS:
                words = -(-layout.register_count * load.dtype.bytes // 4)
                if not _is_copy(user):
                    return load
                if words > room:
                    decided.remark(
                        f"{load.buffer.name} is not loaded ahead: too few registers are left to hold it", load.location
                    )
                    return load
                room -= words
            indices = tuple(var for var in user.vars if var in used)
            held = tile_buffer(f"{load.buffer.name}_ahead", layout.shape, load.dtype, "fragment")
            decided.layouts[held] = layout
            if _is_copy(user):
                decided.copied_ahead.add(user.location)
                decided.copied_to_registers.add(held)

            def fill(iteration: Expr) -> Block:
                store = Store(held, indices, value, location=load.location)
                return renamed((LaidOut(indices, held.shape, (store,), layout),), context.ranges, {loop.var: iteration})

            before.extend(fill(loop.start))
            reloads.extend(fill(loop.var + 1))
            return Load(held, indices, load.location)

        statements: list[Stmt] = []
        for stmt in loop.body:
            if isinstance(stmt, Let) and not loads(stmt.value):
                definitions[stmt.var] = substitute(stmt.value, definitions)
            placed = _placed(context, stmt) if type(stmt) is Parallel and _is_copy(stmt) else stmt
            if isinstance(placed, LaidOut):
                found = dict.fromkeys(load for inside in walk(placed.body) for load in loads_of(inside))
                ahead: dict[Expr, Expr] = {
                    load: early(placed, load)
                    for load in found
                    if load.buffer.scope == "global" and load.buffer not in changed
                }
                stmt = replace(placed, body=_replaced(placed.body, ahead)) if reloads else stmt
            statements += [stmt, *reloads]
            reloads.clear()
        return (*before, replace(loop, body=tuple(statements)))

    return context.transform(body, rule), decided


def _is_copy(loop: Parallel) -> bool:
    """Whether all that it does is to fill a tile from a tensor, perhaps with some arithmetic on the way."""
    match loop.body:
        case (Store(buffer=tile) as store,) if tile.scope in ("fragment", "shared"):
            return [load.buffer.scope for load in loads_of(store)] == ["global"]
    return False


def _placed(context: Context, loop: Parallel) -> Stmt:
    if (
        not 0 < (iteration_count(loop) or 0) <= MOST_ELEMENTS_PER_THREAD * context.threads
        or context.as_written.from_threads(loop)
        or not loop.vars
    ):
        return loop
    layout = coalesced(loop_shape(loop), context.threads, *preferred_vector(context, loop))
    return LaidOut(loop.vars, loop.extents, loop.body, layout, location=loop.location)


def _replaced(block: Block, values: dict[Expr, Expr]) -> Block:
    return rewrite_block(block, lambda node: values.get(node, node))


def double_operands(context: Context, body: Block) -> tuple[Block, Decisions]:
    """Gives successive matmuls two register operands in turn: one is then written while the other is multiplied.

    A loop with an odd number of matmuls runs two iterations at a time.
    """
    decided = Decisions()

    def rule(loop: Stmt) -> Stmt | Block:
        if not (isinstance(loop, For) and _is_simple_pipeline(loop)):
            return loop
        matmuls = find_all(loop.body, Wgmma)
        if not matmuls or matmuls[0].a.buffer in decided.layouts or not _is_worth_doubling(context, matmuls[0]):
            return loop
        operand, result = matmuls[0].a.buffer, matmuls[0].c.buffer
        users = [stmt for stmt in loop.body if {operand, result} & effects([stmt]).touched]
        if users[1::2] != matmuls or len(users) % 2 or not all(defines(stmt, operand) for stmt in users[::2]):
            return loop
        if sum(operand in own_effects(stmt).touched for stmt in walk(body)) != len(users):
            return loop
        if any(gemm.a.buffer is not operand for gemm in matmuls) or result in effects(users[::2]).touched:
            return loop
        # ptxas serialises matmuls unless a basic block ends between each two; waiting for a stage ends one.
        marks = [stmt for stmt in loop.body if isinstance(stmt, Acquire | Wgmma)]
        if any(isinstance(marks[position - 1], Wgmma) for position, stmt in enumerate(marks) if stmt in matmuls):
            return loop
        spare = tile_buffer(operand.name, operand.static_shape, operand.dtype, "fragment", operand.location)
        decided.layouts[spare] = context.layouts[operand]

        def into_spare(stmt: Stmt) -> Stmt:
            if isinstance(stmt, Store) and stmt.buffer is operand:
                return replace(stmt, buffer=spare)
            return replace(stmt, a=Region.whole(spare)) if isinstance(stmt, Wgmma) else stmt

        def alternated(block: Block) -> Iterator[Stmt]:
            issued = 0
            for stmt in block:
                yield from transform([stmt], into_spare) if issued % 2 else [stmt]
                issued += isinstance(stmt, Wgmma)

        if len(matmuls) % 2 == 0:
            return replace(loop, body=tuple(alternated(loop.body)))
        declarations = tuple(stmt for stmt in loop.body if isinstance(stmt, Allocate))
        work = tuple(stmt for stmt in loop.body if not isinstance(stmt, Allocate))

        def at(iteration: Expr) -> Block:
            return renamed(work, context.ranges, {loop.var: iteration})

        iterations = context.simplify(binary("max", loop.stop - loop.start, 0))
        number = context.variable(f"{loop.var.name}_pair", iterations // 2)
        both = tuple(alternated(at(loop.start + number * 2) + at(loop.start + number * 2 + 1)))
        pairs = For(number, as_expr(0), iterations // 2, both, stages=loop.stages, location=loop.location)
        return (
            *declarations,
            pairs,
            *context.when(binary("==", iterations % 2, 1), tuple(alternated(at(loop.stop - 1)))),
        )

    return context.transform(body, rule), decided


def _is_worth_doubling(context: Context, gemm: Wgmma) -> bool:
    """Where several blocks share an SM they already fill each other's waits, and registers decide how many do."""
    if gemm.a.buffer.scope != "fragment":
        return False
    operand, result = (context.layouts[b].register_count * b.dtype.bytes // 4 for b in (gemm.a.buffer, gemm.c.buffer))
    is_alone = 2 * sum(shared_bytes(context, tile) for tile in context.stages) > context.architecture.shared_bytes
    return 2 * operand + result <= (most_fragment_registers(context.threads) if is_alone else _SPARE_REGISTERS)
