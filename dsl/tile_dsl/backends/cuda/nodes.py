"""The nodes that the CUDA passes add to the IR."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from tile_dsl.analysis.effects import own_effects
from tile_dsl.backends.cuda.layout.algebra import Layout
from tile_dsl.ir.dtypes import DType, int32
from tile_dsl.ir.errors import Location
from tile_dsl.ir.explicit import AsyncCopy
from tile_dsl.ir.expr import Buffer, Expr, Load, Template, as_expr
from tile_dsl.ir.stmt import Barrier, Copy, Effects, For, Gemm, Parallel, Region, Stmt, no_effects
from tile_dsl.ir.visit import loads_of

# The wrappers by which a thread itself moves elements, and what each does to the memory that it is given.
MOVES = dict.fromkeys(
    ("load", "load_vector", "load_chunks", "load_matrices", "copy_async", "copy_chunk_async"), "reads"
)
MOVES |= dict.fromkeys(("store", "store_vector", "store_matrices"), "writes")
MOVES |= dict.fromkeys(("atomic_add", "atomic_add_vector", "atomic_max", "atomic_min", "atomic_fold"), "updates")


@dataclass(frozen=True, eq=False)
class LaidOut(Parallel):
    """A parallel loop whose iterations run where `layout` says, and find their fragments' elements in registers."""

    layout: Layout


@dataclass(frozen=True, eq=False)
class StagedStore(LaidOut):
    """A loop that ends by writing or adding to `destination`: each warp first gathers its part in `staging`.

    That lies in `memory`, which stores of other types may share. Unless `by_tma`, the warp stores the rows itself.
    """

    destination: Region
    staging: Buffer
    memory: Buffer
    by_tma: bool
    groups_between: int = 0  # of TMA's, that other statements surely commit between two runs of this one


@dataclass(frozen=True, eq=False)
class BulkStore(Copy):
    """A copy of a whole shared tile to global memory by TMA."""


@dataclass(frozen=True, eq=False)
class Wgmma(Gemm):
    """An asynchronous matmul: one commit group, whose operands and result are off limits until a `Wait`."""


@dataclass(frozen=True, eq=False)
class AsyncWgmma(Wgmma):
    """One that the program itself waits for, before it lets other threads at the operands."""


@dataclass(frozen=True, eq=False)
class SwappedWgmma(Wgmma):
    """One whose `a @ b` is the transpose of `c`, which has the transposed layout."""

    @property
    def sizes(self) -> tuple[int, int, int]:
        rows, columns, depth = super().sizes
        return columns, rows, depth


@dataclass(frozen=True, eq=False)
class CopyByThread(Copy):
    """One thread's cp.async, of zeros unless `wanted`."""

    wanted: Expr


@dataclass(frozen=True, eq=False)
class Wait(Stmt):
    """Waits until at most `pending` matmuls are in flight. `operands` are the buffers of those that end here."""

    pending: int
    operands: tuple[Buffer, ...]

    def effects(self) -> Effects:
        return Effects.of(self.operands)


@dataclass(frozen=True, eq=False)
class Mma(Gemm):
    """One instruction's depth of a matmul by mma.sync, all in registers. Each warp has `rows` by `columns` of it."""

    rows: int
    columns: int


@dataclass(frozen=True, eq=False)
class MultiStageBuffer:
    """Shared tiles that exist in `stages` copies, used in turn. The variable `stage` says which one statements mean."""

    buffers: tuple[Buffer, ...]
    stages: int
    stage: Buffer


@dataclass(frozen=True, eq=False)
class TmaPipeline(MultiStageBuffer):
    """Stages that the producer fills.

    Both sides keep the stage of the latest acquire, and its phase; consumers also keep the next stage to release.
    A multi-stage buffer that is filled only once is never released.
    """

    phase: Buffer
    oldest: Buffer
    full: Buffer
    empty: Buffer
    refilled: bool


@dataclass(frozen=True, eq=False)
class Multicast:
    """Tiles of a pipeline that one load brings to both blocks of a cluster, whenever both want the same ones.

    The blocks issue those loads in turn, `run` at a time. The other one says on a barrier of the ring `ready` that its
    stage is free. The launch has clusters if it `pays` at the call's sizes.
    """

    pipeline: TmaPipeline
    tiles: tuple[Buffer, ...]
    ready: Buffer
    run: int
    pays: Expr


@dataclass(frozen=True, eq=False)
class Acquire(Stmt):
    """The producer loads `sources` into the next stage; consumers wait for it, and from now on read that one."""

    pipeline: TmaPipeline
    sources: tuple[Region, ...]

    def effects(self) -> Effects:
        return Effects.of((source.buffer for source in self.sources), self.pipeline.buffers)


@dataclass(frozen=True, eq=False)
class Release(Stmt):
    """Consumers give the multi-stage buffer's oldest stage back, after a proxy fence if `fence`.

    `after_wait`: a matmul that read it has just been waited for.
    """

    pipeline: TmaPipeline
    after_wait: bool = False
    fence: bool = False

    def effects(self) -> Effects:
        return Effects.of(writes=self.pipeline.buffers)  # the producer may now overwrite them


@dataclass(frozen=True, eq=False)
class Sync(Barrier):
    """A barrier, after a proxy fence (`fence`) or after all TMA stores are complete (`drain`)."""

    fence: bool = False
    drain: bool = False


@dataclass(frozen=True, eq=False)
class CopyAhead(Copy):
    """Starts a copy by cp.async into one stage of a tile. If `steady`, an earlier barrier has freed that stage.

    Unless its iteration `exists`, it fills the stage with zeros: a branch would keep it from being scheduled among
    matmuls.
    """

    stage: Expr
    exists: Expr
    steady: bool
    is_inside: bool = False  # its iteration exists, and all of its source does
    is_rare: bool = False  # it serves only the iterations at an edge


@dataclass(frozen=True, eq=False)
class CpAsyncWait(Sync):
    """A barrier, after each thread has waited for all but its last `pending` groups of cp.async."""

    pending: int = 0


@dataclass(frozen=True, eq=False)
class PingPong(Stmt):
    """Warpgroups pass a token round: "start" hands it to the first, "take" waits for it, and "give" passes it on."""

    action: Literal["start", "take", "give"]
    token: Literal["matmuls", "mainloop", "epilogue"] = "matmuls"  # the last two go between alternating consumers

    effects = no_effects


@dataclass(frozen=True, eq=False)
class Alternating(For):
    """A loop whose iterations two consumers take in turn."""


@dataclass(frozen=True, eq=False)
class Intrinsic(Stmt):
    """A call of a wrapper in `csrc/cuda`: `function<template>(arguments)`, or of that class's `member`."""

    function: str
    arguments: tuple[Expr, ...]
    template: Template = ()
    member: str = ""

    def effects(self) -> Effects:
        return Effects.of(writes=(item.buffer for item in self.arguments if isinstance(item, Address)))


@dataclass(frozen=True, eq=False)
class Address(Load):
    """A pointer to the element at a flat offset; with no index, the array itself."""


@dataclass(frozen=True, eq=False)
class SiteNumber(Expr):
    """The `site` argument of a wrapper."""

    location: Location | None
    buffer: str = ""
    dtype: DType = int32

    def _identity(self) -> tuple[Any, ...]:
        return self.location, self.buffer


def ordinary_reads(stmt: Stmt) -> frozenset[Buffer]:
    """What `stmt` itself reads other than by TMA or wgmma."""
    if isinstance(stmt, Wgmma | Wait | Acquire | BulkStore | AsyncCopy):
        return frozenset(load.buffer for load in loads_of(stmt))
    return own_effects(stmt).reads


def call(function: str, *arguments: Expr | int, template: Template = ()) -> Intrinsic:
    return Intrinsic(function, tuple(map(as_expr, arguments)), template)


def site(at: Stmt | Load, buffer: Buffer | None = None) -> SiteNumber:
    return SiteNumber(at.location, buffer.name if buffer else "")


def address(buffer: Buffer, offset: Expr | int | None = None) -> Address:
    return Address(buffer, () if offset is None else (as_expr(offset),))
