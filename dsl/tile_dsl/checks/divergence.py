"""Refuses what the whole block must do together, where only some of its threads would do it."""

from __future__ import annotations

from tile_dsl.analysis.effects import effects
from tile_dsl.analysis.folds import as_fold
from tile_dsl.analysis.uniformity import Uniformity, inputs
from tile_dsl.ir.errors import ProgramError
from tile_dsl.ir.explicit import AsyncCopy, AsyncGemm
from tile_dsl.ir.expr import Buffer, Var
from tile_dsl.ir.stmt import (
    TILE_STATEMENTS,
    Allocate,
    Barrier,
    Block,
    Copy,
    Cumsum,
    Fill,
    Gemm,
    If,
    Launch,
    Let,
    Parallel,
    Reduce,
    Stmt,
    Store,
)
from tile_dsl.ir.visit import child_blocks, expressions, walk

_NAMES: dict[type, str] = {AsyncCopy: "T.tma_copy", AsyncGemm: "T.wgmma_gemm", Copy: "T.copy"}
_NAMES |= {Fill: "T.fill", Gemm: "T.gemm", Cumsum: "T.cumsum"}
_NAMES |= {Parallel: "T.Parallel", Barrier: "T.sync_threads", Reduce: "A reduction"}


def check_threads(launch: Launch, uniformity: Uniformity) -> None:
    _visit(launch.body, uniformity, None)


def _visit(block: Block, uniformity: Uniformity, divider: Stmt | None) -> None:
    """`divider` is the outermost statement around `block` that threads go through differently."""
    for stmt in block:
        if isinstance(stmt, (*TILE_STATEMENTS, Barrier)):
            _check_collective(stmt, uniformity, divider)
        if isinstance(stmt, Parallel):
            _check_subscripts(stmt, uniformity)
        if children := child_blocks(stmt):
            inner = divider or (stmt if isinstance(stmt, Parallel) or uniformity.diverges(stmt) else None)
            for child in children:
                _visit(child, uniformity, inner)


def _check_collective(stmt: Stmt, uniformity: Uniformity, divider: Stmt | None) -> None:
    operation = stmt.operation if isinstance(stmt, Parallel) else ""
    name = operation or next(name for kind, name in _NAMES.items() if isinstance(stmt, kind))
    line = f" at line {divider.location.line}" if divider and divider.location else ""
    if isinstance(divider, Parallel):
        raise ProgramError(
            f"{name} is run by the whole block, so it cannot be inside the T.Parallel loop{line}.",
            stmt.location,
            "Move it out of the loop, or write the work on single elements.",
        )
    if divider is not None:
        noun = "`if`" if isinstance(divider, If) else "loop"
        raise ProgramError(
            f"{name} is run by the whole block, but threads may take different paths through the {noun}{line}.",
            stmt.location,
            "Move it out, or make the condition the same for every thread, or true for a range of whole warps.",
        )
    if uniformity.differs(*expressions(stmt)) or (operation and uniformity.from_threads(stmt)):
        raise ProgramError(
            f"{name} is run by the whole block, but its operands differ between threads.",
            stmt.location,
            "For work of one thread, use a `range` loop over single elements, or copy to a T.alloc_local buffer.",
        )


def _check_subscripts(loop: Parallel, uniformity: Uniformity) -> None:
    """Which iterations a thread runs is the compiler's choice, so a thread's own part of a buffer is not a loop's."""
    spread: set[Var | Buffer] = set(loop.vars)
    by_thread = uniformity.from_threads(loop) - effects(loop.body).writes
    own = set()
    for stmt in walk(loop.body):
        if isinstance(stmt, Allocate):
            own.add(stmt.buffer)
        elif isinstance(stmt, Let):
            for marked in (spread, by_thread):
                marked |= {stmt.var} if not marked.isdisjoint(inputs(stmt.value)) else set()
        elif isinstance(stmt, Store) and stmt.buffer not in own and not spread.isdisjoint(inputs(*stmt.indices)):
            if stmt.buffer.scope == "local":
                raise ProgramError(
                    f"Each thread has its own `{stmt.buffer.name}`, so a T.Parallel loop would write only a part.",
                    stmt.location,
                    "Use T.alloc_fragment, or a serial loop.",
                )
            if not by_thread.isdisjoint(inputs(*stmt.indices)) and not as_fold(stmt):
                raise ProgramError(
                    "This subscript differs between threads, but each runs only a part of the T.Parallel loop.",
                    stmt.location,
                    "For work of one thread, use a `range` loop; or make the thread's index an axis of the loop.",
                )
