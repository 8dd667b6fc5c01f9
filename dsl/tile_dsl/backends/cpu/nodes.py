"""What the CPU passes add to the IR. A plain `Load` or `Store` is checked when it runs."""

from __future__ import annotations

from dataclasses import dataclass

from tile_dsl.ir.explicit import NamedBarrier
from tile_dsl.ir.expr import Buffer, Expr, Load, Var
from tile_dsl.ir.stmt import Allocate, Block, Copy, Effects, Gemm, Let, Stmt, Store, no_effects


@dataclass(frozen=True, eq=False)
class UncheckedLoad(Load):
    """A load that is known to be inside its buffer."""


@dataclass(frozen=True, eq=False)
class UncheckedStore(Store):
    """A store that is known to be inside its buffer."""


@dataclass(frozen=True, eq=False)
class VectorLet(Let):
    """Binds a vector, each of whose lanes has the variable's dtype."""


@dataclass(frozen=True, eq=False)
class VectorStore(Store):
    """Stores a vector's lanes in adjacent elements, which are inside the buffer. The vector is `value`'s operand."""


@dataclass(frozen=True, eq=False)
class AddTotals(Stmt):
    """`c = (0 if clear else c) + sums.sum(-1)`, where the last axis of `sums` is one vector."""

    sums: Buffer
    c: Buffer
    clear: Expr

    def effects(self) -> Effects:
        return Effects.of([self.sums, self.c], [self.c])


@dataclass(frozen=True, eq=False)
class Prefetch(Stmt):
    """Asks for an element of a tensor to be cached. It may lie outside."""

    tensor: Buffer
    indices: tuple[Expr, ...]

    effects = no_effects


@dataclass(frozen=True, eq=False)
class Opaque(Stmt):
    """Does nothing, but the host's compiler cannot vectorise a loop that holds it."""

    effects = no_effects


@dataclass(frozen=True, eq=False)
class AllocatePerThread(Allocate):
    """One copy of a local buffer for each thread. An access means the copy of the launch's `thread`."""


@dataclass(frozen=True, eq=False)
class OperandCopy(Copy):
    """Loads an operand of a `LoadedGemm`. With `in_place` only those read the tile, so it need not be filled."""

    in_place: bool


@dataclass(frozen=True, eq=False)
class LoadedGemm(Gemm):
    """`loaded` says for A and for B whether it is what the latest `OperandCopy` to its tile gave."""

    loaded: tuple[bool, bool]


@dataclass(frozen=True, eq=False)
class Pause(Stmt):
    """Lets other blocks run, and makes what they wrote visible."""

    effects = no_effects


@dataclass(frozen=True, eq=False)
class Coroutines(Stmt):
    """Runs `body` as a coroutine for the threads from each of `edges` to the next, which it calls `first` and `end`."""

    first: Var
    end: Var
    edges: tuple[int, ...]
    body: Block

    effects = no_effects


@dataclass(frozen=True, eq=False)
class Gather(Stmt):
    """A coroutine of `threads` threads waits for the other coroutines among `members`."""

    members: range
    threads: Expr

    effects = no_effects


@dataclass(frozen=True, eq=False)
class NamedBarrierAs(NamedBarrier):
    """On behalf of `threads` threads."""

    threads: Expr


@dataclass(frozen=True, eq=False)
class Yield(Stmt):
    """Lets the block's other coroutines run."""

    effects = no_effects
