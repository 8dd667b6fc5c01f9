"""Which buffers a statement reads and writes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tile_dsl.ir.explicit import ExternalCall
from tile_dsl.ir.expr import TRUE, Buffer
from tile_dsl.ir.stmt import Atomic, Copy, Cumsum, Fill, Gemm, Program, Reduce, Region, Stmt, Store
from tile_dsl.ir.visit import expressions, loads, walk


@dataclass(frozen=True)
class Effects:
    """`updates` are the buffers changed by atomics; they are in `reads` or `writes` only if accessed plainly too."""

    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()
    updates: frozenset[Buffer] = frozenset()

    @property
    def changed(self) -> frozenset[Buffer]:
        return self.writes | self.updates

    @property
    def touched(self) -> frozenset[Buffer]:
        return self.reads | self.writes | self.updates


_own: WeakKeyDictionary[Stmt, Effects] = WeakKeyDictionary()  # nearly every pass asks


def own_effects(stmt: Stmt) -> Effects:
    """The effects of `stmt` apart from the statements nested in it."""
    if (known := _own.get(stmt)) is None:
        known = _own[stmt] = _own_effects(stmt)
    return known


def _own_effects(stmt: Stmt) -> Effects:
    reads = {load.buffer for load in loads(*expressions(stmt))}
    writes: set[Buffer] = set()
    match stmt:
        case Store():
            writes.add(stmt.buffer)
        case Atomic():
            return Effects(frozenset(reads), updates=frozenset([stmt.buffer]))
        case Fill():
            writes.add(stmt.destination.buffer)
        case Copy() | Reduce():
            reads.add(stmt.source.buffer)
            writes.add(stmt.destination.buffer)
            if isinstance(stmt, Reduce) and not stmt.clear:
                reads.add(stmt.destination.buffer)
        case Gemm():
            reads.update([stmt.a.buffer, stmt.b.buffer] + [stmt.c.buffer] * (stmt.clear != TRUE))
            writes.add(stmt.c.buffer)
        case ExternalCall():
            reads.update(argument.buffer for argument in stmt.arguments if isinstance(argument, Region))
            reads -= {buffer for buffer in stmt.written if buffer.scope == "local"}  # it may only fill those
            writes.update(stmt.written, [stmt.result] if stmt.result else [])
        case Cumsum():
            reads.add(stmt.region.buffer)
            writes.add(stmt.region.buffer)
    return Effects(frozenset(reads), frozenset(writes))


def effects(block: Iterable[Stmt]) -> Effects:
    parts = [own_effects(stmt) for stmt in walk(block)]
    return Effects(
        frozenset(buffer for part in parts for buffer in part.reads),
        frozenset(buffer for part in parts for buffer in part.writes),
        frozenset(buffer for part in parts for buffer in part.updates),
    )


def written_operands(program: Program) -> set[Buffer]:
    """Those that are changed under their own names, or through views."""
    return {program.owner(buffer) for buffer in effects(program.launches).changed}
