"""Places each wait for a matmul at the first statement that depends on it.

Matmuls end in the order in which they were issued. A stage that a matmul still reads is released when that matmul
ends. In a pipelined loop the last matmul of an iteration stays in flight until the next iteration has issued one, so
that the tensor cores always have work queued.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tile_dsl.analysis.effects import effects
from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.mma.wgmma import held_operands
from tile_dsl.backends.cuda.nodes import Acquire, AsyncWgmma, CopyAhead, CpAsyncWait, Release, TmaPipeline, Wait, Wgmma
from tile_dsl.ir.explicit import Arrive, AwaitMatmuls, NamedBarrier
from tile_dsl.ir.expr import Buffer, Expr, binary
from tile_dsl.ir.stmt import Block, For, Let, Stmt
from tile_dsl.ir.visit import child_blocks, contains, leaves_loop, map_blocks, walk


@dataclass(eq=False)
class _Flight:
    """`issued` is the condition under which a matmul of the previous iteration exists."""

    gemm: Wgmma
    releases: list[Release] = field(default_factory=list)
    issued: Expr | None = None
    spares: frozenset[Buffer] = frozenset()  # the register operands of the loop's other matmuls

    @property
    def operands(self) -> tuple[Buffer, ...]:
        return self.gemm.a.buffer, self.gemm.b.buffer, self.gemm.c.buffer

    def reads(self, pipeline: TmaPipeline) -> bool:
        return any(buffer in pipeline.buffers for buffer in self.operands)

    def blocks(self, stmt: Stmt) -> bool:
        a, b, c = self.operands
        if isinstance(stmt, Wgmma):  # matmuls may queue up on one accumulator, and share their inputs
            return stmt.a.buffer is c or stmt.c.buffer is a
        if isinstance(stmt, Acquire | Release) or (isinstance(stmt, CopyAhead) and stmt.steady):  # of another stage
            return False
        if contains([stmt], Arrive, NamedBarrier) and not isinstance(self.gemm, AsyncWgmma):
            return True  # other threads may now overwrite what it reads
        if isinstance(stmt, CpAsyncWait):  # the stage that it reads is about to be refilled
            return True
        effect = effects([stmt])
        if (
            self.issued is not None
            and a.scope == "fragment"
            and _makes_values(stmt)
            and not effect.changed & self.spares
        ):
            return True  # ptxas 13.0 makes a value that is later copied into `a` right there, while it is still read
        if a.scope == "fragment":  # ptxas has faults with these, so they stay in flight no longer than they must
            return c in effect.touched or a in effect.touched or b in effect.changed
        # Once the program has released a tile, that name means a later stage.
        released = {tile for release in self.releases for tile in release.pipeline.buffers}
        return c in effect.touched or not effect.changed.isdisjoint({a, b} - released)


def _makes_values(stmt: Stmt) -> bool:
    is_float = isinstance(stmt, Let) and stmt.var.dtype.is_float
    return is_float or any(buffer.scope in ("fragment", "local") for buffer in effects([stmt]).changed)


def place_waits(context: Context, block: Block) -> Block:
    """Nothing is in flight before or after `block`."""
    placer = _Placer(context, [])
    placer.run(block)
    placer.retire(len(placer.flights))
    return tuple(placer.result)


class _Placer:
    def __init__(self, context: Context, flights: list[_Flight]) -> None:
        self.context, self.flights = context, flights
        self.result: list[Stmt] = []

    def retire(self, count: int) -> None:
        """Waits for the oldest `count` matmuls."""
        ended, self.flights = self.flights[:count], self.flights[count:]
        if ended:
            operands = dict.fromkeys(buffer for flight in ended for buffer in flight.operands)
            busy = {buffer for flight in self.flights for buffer in flight.operands if buffer.scope == "fragment"}
            kept = tuple(buffer for buffer in operands if buffer not in busy)
            self.result.append(Wait(len(self.flights), kept, location=ended[-1].gemm.location))
        for flight in ended:
            if flight.releases:
                self.result += (
                    flight.releases if flight.issued is None else self.context.when(flight.issued, flight.releases)
                )

    def retire_through(self, chosen: list[bool]) -> None:
        self.retire(max((position + 1 for position, is_chosen in enumerate(chosen) if is_chosen), default=0))

    def run(self, block: Block) -> None:
        for stmt in block:
            if isinstance(stmt, Release) and (readers := [f for f in self.flights if f.reads(stmt.pipeline)]):
                if readers[-1].issued is None:
                    readers[-1].releases.append(replace(stmt, after_wait=True))
                    continue
                self.retire_through([flight is readers[-1] for flight in self.flights])
            elif isinstance(stmt, AwaitMatmuls):
                awaited = [flight for flight in self.flights if isinstance(flight.gemm, AsyncWgmma)]
                self.retire_through(
                    [flight in awaited[: max(len(awaited) - stmt.pending, 0)] for flight in self.flights]
                )
                continue
            elif isinstance(stmt, Acquire):
                # The producer cannot fill a stage until one is free.
                while (
                    sum(release.pipeline is stmt.pipeline for f in self.flights for release in f.releases)
                    >= stmt.pipeline.stages
                ):
                    self.retire(1)
            nested = (inner for child in child_blocks(stmt) for inner in walk(child))
            if leaves_loop((stmt,)) or any(
                isinstance(inner, Wgmma | Acquire | Release | CpAsyncWait | AwaitMatmuls) for inner in nested
            ):
                self.retire(len(self.flights))
                self.result += self._nested(stmt)
                continue
            self.retire_through([flight.blocks(stmt) for flight in self.flights])
            self.result.append(stmt)
            if isinstance(stmt, Wgmma):
                self.flights.append(_Flight(stmt))
                self.retire_through([flight.issued is not None for flight in self.flights])

    def _nested(self, stmt: Stmt) -> Block:
        context = self.context
        overlaps = isinstance(stmt, For) and (stmt.stages or any(isinstance(inner, AsyncWgmma) for inner in stmt.body))
        if not (isinstance(stmt, For) and overlaps and not leaves_loop(stmt.body)):
            return (map_blocks(stmt, lambda child: place_waits(context, child)),)
        first = _Placer(context, [])
        first.run(stmt.body)
        last = first.flights[-1] if first.flights else None
        # ptxas runs all of a kernel's matmuls one at a time if other code uses a result that crosses the loop's end.
        if (
            last is None
            or last.gemm.a.buffer in held_operands(stmt)
            # It may move what was loaded ahead into the operand's registers at the loop's end.
            or (last.gemm.a.buffer.scope == "fragment" and effects(stmt.body).touched & context.copied_to_registers)
            or any(last.gemm.c.buffer in effects([s]).touched for s in stmt.body if not isinstance(s, Wgmma))
        ):
            first.retire(len(first.flights))
            return (replace(stmt, body=tuple(first.result)),)
        operands = frozenset(inner.a.buffer for inner in stmt.body if isinstance(inner, Wgmma))
        earlier = _Flight(last.gemm, list(last.releases), binary("!=", stmt.var, stmt.start), operands)
        steady = _Placer(context, [earlier])
        steady.run(stmt.body)
        steady.retire(len(steady.flights) - 1)
        after = _Placer(context, [last])
        after.retire(1)
        runs = binary("<", *((stmt.start, stmt.stop) if stmt.step > 0 else (stmt.stop, stmt.start)))
        return context.when(runs, (replace(stmt, body=tuple(steady.result)), *after.result))
