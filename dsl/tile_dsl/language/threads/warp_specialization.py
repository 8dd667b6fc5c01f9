"""Warp specialisation by hand: thread groups, the barriers between them, and asynchronous copies and matmuls."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tile_dsl.frontend.boxes import Box, paired
from tile_dsl.frontend.builder import Builder, in_kernel
from tile_dsl.frontend.loops import guarded, serial_loop, serial_nest
from tile_dsl.frontend.source import beyond_limit, here, refuse
from tile_dsl.frontend.values import Value, constant, describe, integer, truth
from tile_dsl.ir.dtypes import int32, uint64
from tile_dsl.ir.explicit import (
    NAMED_BARRIERS,
    AllocateBarriers,
    Arrive,
    AsyncCopy,
    AsyncGemm,
    Await,
    AwaitCopies,
    AwaitMatmuls,
    CommitCopies,
    NamedBarrier,
    ThreadCopy,
)
from tile_dsl.ir.expr import (
    TRUE,
    Buffer,
    Expr,
    Load,
    as_expr,
    as_int,
    binary,
    cast,
    const,
    is_between,
    is_plain_constant,
    known_int,
    select,
    tile_buffer,
    unravelled,
)
from tile_dsl.ir.stmt import Assert, Barrier, If, Store
from tile_dsl.language.threads.extern import Pointer
from tile_dsl.language.tiles.copies import copy
from tile_dsl.language.tiles.matmuls import GemmWarpPolicy, gemm

_WARP, _WARPGROUP = 32, 128
_MOST_ARRIVALS = 2**20 - 1


@contextmanager
def ws(*warp_group_idx: int) -> Iterator[None]:
    """`with T.ws(g):` is run by threads `128 * g` to `128 * g + 127` alone, as if they were a block."""
    builder = in_kernel("T.ws")
    launch = builder.launch("T.ws").launch
    groups = sorted(constant(group, "A warp group", least=0) for group in warp_group_idx)
    if not groups or groups != list(range(groups[0], groups[-1] + 1)) or groups[-1] * _WARPGROUP >= launch.threads:
        raise refuse(
            f"T.ws needs adjacent groups of 128 among the block's {launch.threads} threads, not {groups}.",
            "Raise `threads=`, or write one `with T.ws(g):` for each group.",
        )
    first, end = groups[0] * _WARPGROUP, (groups[-1] + 1) * _WARPGROUP
    with guarded(builder, is_between(launch.thread, first, end)):
        yield


@dataclass(frozen=True, eq=False)
class Barriers:
    """The result of `T.alloc_barrier`; with an `index`, one of its entries."""

    buffer: Buffer
    index: Expr | None = None

    def __getitem__(self, key: Any) -> Barriers:
        if self.index is not None:
            raise refuse("A barrier cannot be indexed again.", "Index the result of T.alloc_barrier once.")
        index, count = integer(key, "A barrier's index"), self.buffer.size
        if not -count <= (known := as_int(index) if is_plain_constant(index) else 0) < count:
            raise refuse(f"There is no barrier {known} among {count}.", "Give T.alloc_barrier one count for each.")
        return Barriers(self.buffer, in_kernel("A barrier").snapshot("index", cast(index + count * (known < 0), int32)))

    def name_as(self, builder: Builder, name: str) -> None:
        builder.offer_name(self.buffer, name)


def alloc_barrier(arrive_count: int | Sequence[int]) -> Barriers:
    """One mbarrier, or one for each count of a list. A phase is over when that many threads have arrived."""
    builder = in_kernel("T.alloc_barrier")
    given = arrive_count if isinstance(arrive_count, Sequence) else [arrive_count]
    counts = tuple(constant(count, "`arrive_count`", least=1) for count in given)
    if not counts or max(counts) > _MOST_ARRIVALS:
        raise refuse(
            f"A barrier counts 1 to {_MOST_ARRIVALS} arrivals.", "Pass a number of threads, or a list of them."
        )
    if builder.frame.is_control_flow:
        raise refuse(f"T.alloc_barrier cannot be inside {builder.frame.describe()}.", "Move it to the kernel's top.")
    buffer = tile_buffer("barriers", [len(counts)], uint64, "shared", here())
    builder.awaits_name(buffer)
    builder.emit(AllocateBarriers(buffer, counts))
    return Barriers(buffer)


def outside_parallel(what: str) -> Builder:
    builder = in_kernel(what)
    if builder.in_parallel:
        raise refuse(f"{what} is for threads, not for the iterations of a T.Parallel loop.", "Move it out of the loop.")
    return builder


def _entry(barrier: Any, what: str) -> tuple[Buffer, Expr]:
    if not isinstance(barrier, Barriers):
        raise refuse(f"{what} needs a barrier, not {describe(barrier)}.", "Make one with T.alloc_barrier.")
    if barrier.index is None and barrier.buffer.size > 1:
        raise refuse(f"`{barrier.buffer.name}` holds {barrier.buffer.size} barriers.", "Pick one, as in `barriers[0]`.")
    return barrier.buffer, as_expr(0) if barrier.index is None else barrier.index


def barrier_arrive(mbarrier: Barriers, cta_id: Any = None) -> None:
    """Each thread that runs this counts as one arrival. Whoever waits for the phase sees what they wrote before."""
    if cta_id is not None:
        raise beyond_limit("A block cannot reach the barriers of another.", "Let the blocks meet at T.cluster_sync.")
    outside_parallel("T.barrier_arrive").emit(Arrive(*_entry(mbarrier, "T.barrier_arrive"), after_copies=False))


def mbarrier_arrive_expect_tx(mbarrier: Barriers, tx: Any) -> None:
    """`T.barrier_arrive`. Each `T.tma_copy` tells the barrier of its own bytes."""
    barrier_arrive(mbarrier)


def barrier_wait(mbarrier: Barriers, parity: Any) -> None:
    """Returns once the phase with this parity is over, so parity 1 passes on a fresh barrier."""
    builder = outside_parallel("T.barrier_wait")
    builder.emit(Await(*_entry(mbarrier, "T.barrier_wait"), binary("&", cast(integer(parity, "A parity"), int32), 1)))


def sync_threads(barrier_id: Any = None, arrive_count: int | None = None) -> None:
    """Waits for this block or thread group; with `barrier_id`, for `arrive_count` threads of any group."""
    if barrier_id is None and arrive_count is None:
        in_kernel("T.sync_threads").emit(Barrier())
    else:
        _meet("T.sync_threads", 0 if barrier_id is None else barrier_id, arrive_count, waits=True)


def named_barrier_arrive(barrier_id: Any, thread_count: int) -> None:
    """Counts towards `T.sync_threads(barrier_id, thread_count)`, and goes on without waiting."""
    _meet("T.named_barrier_arrive", barrier_id, thread_count, waits=False)


def _meet(what: str, number: Any, count: Any, waits: bool) -> None:
    builder = outside_parallel(what)
    threads = builder.launch(what).launch.threads
    if isinstance(number, Value) and known_int(chosen := integer(number, "`barrier_id`")) is None:
        builder.emit(Assert(is_between(chosen, 0, NAMED_BARRIERS), "there is no such barrier"))
        for candidate in range(NAMED_BARRIERS):
            if not builder.ranges.proves(binary("!=", chosen, candidate)):
                with guarded(builder, binary("==", chosen, candidate)):
                    _meet(what, candidate, count, waits)
        return
    number = constant(number, "`barrier_id`", least=0)
    count = threads if count is None else constant(count, "The number of threads", least=1)
    if number >= NAMED_BARRIERS or count > threads or (count % _WARP and count != threads):
        raise refuse(
            f"There is no barrier {number} for {count} of {threads} threads.",
            f"Barriers are numbered from 0 to {NAMED_BARRIERS - 1}, and count whole warps of {_WARP} threads.",
        )
    builder.emit(NamedBarrier(number, count, waits))


def tma_copy(src: Any, dst: Any, *, barrier: Barriers | None = None, **hints: Any) -> None:
    """Starts `T.copy`. A load has landed once the threads have arrived at `barrier`, and that phase is over."""
    builder = in_kernel("T.tma_copy")
    if hints.get("cluster_mask") or hints.get("multicast"):
        raise beyond_limit("A copy cannot reach the shared memory of another block.", "Let each block load the tile.")
    source, destination = paired(builder, src, dst, "T.tma_copy")
    if (team := hints.get("leader_scope_threads")) and team < builder.launch("T.tma_copy").launch.threads:
        _copy_in_team(builder, source, destination, constant(team, "`leader_scope_threads`", least=1))
    elif (source.buffer.scope, destination.buffer.scope) != ("global", "shared") or not source.is_static:
        copy(src, dst)
    elif not source.is_empty:
        builder.emit(AsyncCopy(source.region(), destination.region(), *_entry(barrier, "A load by T.tma_copy")))


def _copy_in_team(builder: Builder, source: Box, destination: Box, team: int) -> None:
    """Each run of `team` threads has operands of its own, and takes their elements in turn."""
    if not source.is_static:
        raise refuse("A copy by a part of the block must have a constant size.", "Slice it as `start:start + 64`.")
    shape, lane = source.region().shape or (1,), builder.launch("T.tma_copy").launch.thread % team
    with serial_loop(builder, lane, as_expr(math.prod(shape)), as_expr(team)) as position:
        offsets = unravelled(position, shape[1:])[: len(source.moving)]
        with guarded(builder, destination.holds(offsets)):
            value = cast(source.load(offsets), destination.buffer.dtype)
            builder.emit(Store(destination.buffer, destination.indices(offsets), value))


def wgmma_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    annotations: Any = None,
) -> None:
    """`T.gemm`, but other threads must leave its shared operands alone until `T.wait_wgmma`."""
    gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum)
    statements = in_kernel("T.wgmma_gemm").frame.statements
    statements[-1] = AsyncGemm(**vars(statements[-1]))


def wait_wgmma(id: int) -> None:
    """Waits until at most `id` of the matmuls of `T.wgmma_gemm` are pending."""
    outside_parallel("T.wait_wgmma").emit(AwaitMatmuls(constant(id, "The number of pending matmuls", least=0)))


def warpgroup_wait(num_mma: int) -> None:
    """`T.wait_wgmma`."""
    wait_wgmma(num_mma)


def ptx_cp_async(dst_access_ptr: Pointer, src_access_ptr: Pointer, num_elems: int, predicate: Any = None) -> None:
    """Starts one thread's copy of 4, 8 or 16 bytes from global to shared memory; of zeros if `predicate` is false."""
    builder = in_kernel("T.ptx_cp_async")
    count = constant(num_elems, "`num_elems`", least=1)
    source, destination = (
        replace(pointer.element, extents=(*pointer.element.extents[:-1], count))
        for pointer in (Pointer.of(src_access_ptr, "T.ptx_cp_async"), Pointer.of(dst_access_ptr, "T.ptx_cp_async"))
    )
    dtype = source.buffer.dtype
    if (source.buffer.scope, destination.buffer.scope, destination.buffer.dtype) != ("global", "shared", dtype):
        raise refuse("T.ptx_cp_async copies from a tensor to a shared tile of its dtype.", "The destination is first.")
    if count * dtype.bytes not in (1, 2, 4, 8, 16) or not source.starts:
        raise refuse(f"{count} elements of {dtype} are not 4, 8 or 16 bytes of a row.", "`num_elems` counts elements.")
    wanted = TRUE if predicate is None else builder.snapshot("wanted", truth(predicate))
    builder.open("branch")
    with serial_nest(builder, [as_expr(count)], unroll=True) as (offset,):
        at, to = ((*region.starts[:-1], region.starts[-1] + offset) for region in (source, destination))
        builder.emit(Store(destination.buffer, to, select(wanted, Load(source.buffer, at, here()), const(0, dtype))))
    plain = builder.close()
    builder.emit(If(TRUE, plain) if count * dtype.bytes < 4 else ThreadCopy(source, destination, wanted, plain))


def async_copy(src: Any, dst: Any, **hints: Any) -> None:
    """`T.copy`, as a group of its own for `T.ptx_wait_group`. It has landed when it returns."""
    copy(src, dst)
    ptx_commit_group()


def cp_async_barrier_noinc(barrier: Barriers) -> None:
    """Each thread arrives at `barrier` when its `T.ptx_cp_async` copies have landed."""
    what = "T.cp_async_barrier_noinc"
    outside_parallel(what).emit(Arrive(*_entry(barrier, what), after_copies=True))


def ptx_commit_group() -> None:
    """Closes this thread's group of `T.ptx_cp_async` copies."""
    outside_parallel("T.ptx_commit_group").emit(CommitCopies())


def ptx_wait_group(num: int) -> None:
    """Waits until all but this thread's last `num` groups of copies have landed."""
    outside_parallel("T.ptx_wait_group").emit(AwaitCopies(constant(num, "The number of pending groups", least=0)))


mbarrier_arrive, mbarrier_wait_parity = barrier_arrive, barrier_wait
