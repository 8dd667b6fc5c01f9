"""Statements for programs that split their threads into groups, order them by hand, or call imported source.

Each may be run more synchronously than it is written: a copy or a matmul that ends at once is always right.
"""

from __future__ import annotations

from dataclasses import dataclass

from tile_dsl.ir.expr import Buffer, Expr, Var
from tile_dsl.ir.stmt import Allocate, Block, Copy, Effects, Gemm, Region, Stmt, no_effects

NAMED_BARRIERS = 16


@dataclass(frozen=True, eq=False)
class ThreadGroup(Stmt):
    """The block's threads in `members` run `body` as if they were a block; `thread` counts from the first of them.

    They are whole warps, or one thread. All thread groups of the same members share one `thread`. Thread groups are
    ordered with the statements around them; with each other, only if the launch has no `Signal`.
    """

    thread: Var
    members: range
    body: Block

    effects = no_effects


@dataclass(frozen=True, eq=False)
class AllocateBarriers(Allocate):
    """One mbarrier for each of `counts`, which a phase needs of arrivals. Only at the top level of a launch."""

    counts: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Signal(Stmt):
    """What each thread that reaches it does to a barrier of the user's. Never inside a `Parallel`."""

    effects = no_effects


@dataclass(frozen=True, eq=False)
class Arrive(Signal):
    """With `after_copies`, the arrival counts once the thread's `ThreadCopy`s have landed."""

    barriers: Buffer
    index: Expr
    after_copies: bool


@dataclass(frozen=True, eq=False)
class Await(Signal):
    """Returns once the phase of this parity is over."""

    barriers: Buffer
    index: Expr
    parity: Expr


@dataclass(frozen=True, eq=False)
class NamedBarrier(Signal):
    """Arrives at the named barrier `number`, which opens for each `count` threads, and `waits` for that or not."""

    number: int
    count: int
    waits: bool


@dataclass(frozen=True, eq=False)
class AsyncCopy(Copy):
    """A load of a shared tile, which has landed when the barrier's current phase is over."""

    barriers: Buffer
    index: Expr


@dataclass(frozen=True, eq=False)
class AsyncGemm(Gemm):
    """A matmul that may still be reading its shared operands until an `AwaitMatmuls`."""


@dataclass(frozen=True, eq=False)
class AwaitMatmuls(Stmt):
    pending: int

    effects = no_effects


@dataclass(frozen=True, eq=False)
class ThreadCopy(Stmt):
    """One thread's asynchronous copy of adjacent elements, or of zeros unless `wanted`. `body` does it at once."""

    source: Region
    destination: Region
    wanted: Expr
    body: Block

    effects = no_effects


@dataclass(frozen=True, eq=False)
class CommitCopies(Stmt):
    """Closes the thread's group of `ThreadCopy`s."""

    effects = no_effects


@dataclass(frozen=True, eq=False)
class AwaitCopies(Stmt):
    """Waits until all but the thread's last `pending` groups have landed."""

    pending: int

    effects = no_effects


@dataclass(frozen=True, eq=False)
class ImportSource(Stmt):
    """C++ that goes before the kernel."""

    text: str

    effects = no_effects


@dataclass(frozen=True, eq=False)
class ExternalCall(Stmt):
    """Each thread calls `function`. A region among the `arguments` passes the address of its first element.

    The function may read those buffers and write the `written` ones. Its result goes to a local variable.
    """

    function: str
    arguments: tuple[Expr | Region, ...]
    written: tuple[Buffer, ...]
    result: Buffer | None

    def effects(self) -> Effects:
        passed = {argument.buffer for argument in self.arguments if isinstance(argument, Region)}
        filled = {buffer for buffer in self.written if buffer.scope == "local"}  # it may only fill those
        return Effects.of(passed - filled, (*self.written, self.result) if self.result else self.written)


@dataclass(frozen=True, eq=False)
class WarpOperation(ExternalCall):
    """A call that all the threads of a warp reach together. Never inside a `Parallel`."""


@dataclass(frozen=True, eq=False)
class Shuffle(WarpOperation):
    """The `arguments` are a value and a lane. The result is the value that this lane gave."""

    arguments: tuple[Expr, Expr]
    result: Buffer


@dataclass(frozen=True, eq=False)
class WarpMatmul(WarpOperation):
    """Adds a 16-row by 8-column matmul to the first of three local buffers. `csrc/cuda/mma.cuh` has their layouts."""

    arguments: tuple[Region, Region, Region]

    def effects(self) -> Effects:
        return Effects.of((region.buffer for region in self.arguments), self.written)


@dataclass(frozen=True, eq=False)
class SyncWarp(WarpOperation):
    """Orders the memory accesses of a warp's threads."""


def at_once(stmt: Stmt) -> Stmt | Block:
    """For a back end on which every copy and matmul ends at once."""
    if isinstance(stmt, AwaitMatmuls | CommitCopies | AwaitCopies):
        return ()
    return stmt.body if isinstance(stmt, ThreadCopy) else stmt
