"""Places a barrier between any two statements that may touch the same memory from different threads, one writing.

It runs after shared memory is placed, so that it also sees buffers that take over another's bytes. What ordinary
stores wrote gets a proxy fence too, before TMA or wgmma touches it; so does a stage that ordinary loads have read,
before it is released. No barrier orders either: TMA can refill a stage while loads from it are still queued.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.analysis.subscripts import Plane, are_apart, plane_of
from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.memory.allocate import shared_bytes
from tile_dsl.backends.cuda.memory.stacked import box_of
from tile_dsl.backends.cuda.nodes import (
    Acquire,
    BulkStore,
    CopyAhead,
    CopyByThread,
    Release,
    StagedStore,
    Sync,
    Wgmma,
    ordinary_reads,
)
from tile_dsl.ir.explicit import Arrive, AsyncCopy, Await, AwaitCopies, NamedBarrier, ThreadGroup
from tile_dsl.ir.expr import Buffer
from tile_dsl.ir.stmt import Atomic, AtomicOp, Barrier, Block, Effects, For, If, Parallel, Stmt, Store, While
from tile_dsl.ir.visit import child_blocks, inner_variables, leaves_loop, map_blocks, regions_of, walk

# "staged": a staging buffer, which orders its own uses. "sent": a tensor that TMA is writing, which a barrier alone
# does not wait for. "unfenced": written by ordinary stores since the last proxy fence. "engine": used by TMA or wgmma.
# "landing": written by a copy that the program itself waits for. "loaded": a multi-stage buffer's tile, read by
# ordinary loads since the last proxy fence.
Kind = AtomicOp | Literal["read", "write", "staged", "sent", "unfenced", "loaded", "engine", "landing"]


@dataclass(frozen=True)
class _Use:
    """Uses with the same `owner` never conflict: that statement always gives an element to the same thread.

    `group` stands for the threads of a use, where those are fewer than the ones at hand. One that `is_settled`
    is behind a barrier of those threads, which orders it for them alone.
    """

    buffer: Buffer
    kind: Kind
    owner: Stmt | None = None
    group: range | Stmt | None = None
    is_settled: bool = False
    plane: Plane = ()  # of a write to a tensor


_Uses = frozenset[_Use]
_LASTING = ("unfenced", "loaded", "sent")  # a plain barrier does not end these
_NOTHING: _Uses = frozenset()


def place_barriers(context: Context, body: Block) -> Block:
    return _Placer(context, body).block(body, _NOTHING)[0]


def _is_one_step(stmt: Stmt) -> bool:
    return stmt.vector if isinstance(stmt, For) else not isinstance(stmt, If | While)


class _Placer:
    def __init__(self, context: Context, body: Block) -> None:
        self.context = context
        self.changed = effects(body).changed
        self.uniformity = context.uniformity(body)
        self.landing = {stmt.destination.buffer for stmt in walk(body) if isinstance(stmt, CopyByThread)}
        engines = (stmt for stmt in walk(body) if isinstance(stmt, Wgmma | AsyncCopy | BulkStore))
        self.asynchronous = {
            region.buffer for stmt in engines for region in regions_of(stmt)
        } | context.pipelines.keys()
        self.groups = [stmt for stmt in walk(body) if self.group_of(stmt)]
        # What each loop leaves pending, for each entry that its barriers already serve.
        self.settled: dict[Stmt, dict[_Uses, _Uses]] = {}

    def group_of(self, stmt: Stmt) -> range | Stmt | None:
        if isinstance(stmt, ThreadGroup):
            return stmt.members
        is_uneven = self.context.is_ordered_by_hand and self.uniformity.diverges(stmt)
        return stmt if is_uneven and any(isinstance(inner, Await | NamedBarrier) for inner in walk([stmt])) else None

    def arrives_for_others(self, stmt: Stmt) -> bool:
        """Whether a few threads tell other thread groups that all of those at hand are done."""
        if not self.context.is_ordered_by_hand or not (isinstance(stmt, ThreadGroup) or self.uniformity.diverges(stmt)):
            return False
        return any(isinstance(inner, Arrive) for inner in walk([stmt]))

    def own_uses(self, stmt: Stmt) -> set[_Use]:
        if isinstance(stmt, CopyAhead) and stmt.steady:
            return set()
        # A stage's own mbarriers order the producer's writes.
        effect = Effects() if isinstance(stmt, Acquire | Release) else own_effects(stmt)
        uses = {_Use(buffer, "read") for buffer in effect.reads}
        uses |= {_Use(b, "write", plane=plane_of(stmt) if b.scope == "global" else ()) for b in effect.writes}
        uses |= {_Use(buffer, "unfenced") for buffer in effect.changed & self.asynchronous if buffer.scope == "shared"}
        uses |= {_Use(buffer, "loaded") for buffer in ordinary_reads(stmt) if buffer in self.context.pipelines}
        match stmt:
            case Atomic():  # folds of one kind commute, unless the old value is looked at
                uses.add(_Use(stmt.buffer, stmt.op if stmt.is_fold and not stmt.previous else "write"))
                # Another thread group may wait for this to use a tile, as another block may to use a tensor.
                handed = ("global", "shared") if self.context.is_ordered_by_hand else ("global",)
                uses |= {_Use(buffer, "write") for buffer in self.changed if stmt.is_ordered and buffer.scope in handed}
            case Wgmma():
                uses |= {_Use(stmt.a.buffer, "engine"), _Use(stmt.b.buffer, "engine")}
            case AsyncCopy() | CopyByThread():
                tile = stmt.destination.buffer
                uses -= {_Use(tile, "write"), _Use(tile, "unfenced")}
                uses.add(_Use(tile, "landing"))
                if isinstance(stmt, AsyncCopy):
                    uses.add(_Use(tile, "engine"))
            case AwaitCopies():
                uses |= {_Use(tile, kind) for tile in self.landing for kind in ("write", "unfenced")}
            case Release():
                uses |= {_Use(buffer, "engine") for buffer in stmt.pipeline.buffers}
            case BulkStore():
                uses |= {_Use(stmt.source.buffer, "engine"), _Use(stmt.destination.buffer, "sent")}
            case StagedStore():
                uses.add(_Use(stmt.memory, "staged"))
                if isinstance(stmt.body[-1], Store) and stmt.by_tma:
                    uses.add(_Use(stmt.destination.buffer, "sent", plane=plane_of(stmt.body[-1])))
        return {
            use
            for use in uses
            if use.buffer.scope == "shared" or (use.buffer.scope == "global" and use.buffer in self.changed)
        }

    def all_uses(self, stmt: Stmt) -> _Uses:
        uses = self.own_uses(stmt).union(*(self.all_uses(inner) for child in child_blocks(stmt) for inner in child))
        tiled = self.tiled_writes(stmt) if isinstance(stmt, Parallel) else set()
        uses = {replace(use, group=group) for use in uses} if (group := self.group_of(stmt)) else uses
        return frozenset(replace(use, owner=stmt) if use.buffer in tiled else use for use in uses)

    def tiled_writes(self, loop: Parallel) -> set[Buffer]:
        """The tensors that the loop only writes, to tiles that from one run to the next coincide or do not meet."""
        ranges, effect = self.context.ranges, effects([loop])
        stores = [stmt for stmt in walk(loop.body) if isinstance(stmt, Store) and stmt.buffer.scope == "global"]
        inner = inner_variables(loop.body)

        def is_tiled(store: Store) -> bool:
            region = box_of(loop, store.buffer, store.indices, ranges, inner)
            others = (other for other in stores if other.buffer is store.buffer and other is not store)
            return (
                region is not None
                and all(are_apart(plane_of(store), plane_of(other)) for other in others)
                and all(map(ranges.is_multiple, region.starts, region.extents))
                and not self.uniformity.differs(*region.starts)
            )

        untiled = {store.buffer for store in stores if not is_tiled(store)}
        return {store.buffer for store in stores} - untiled - effect.reads - effect.updates

    def overlap(self, first: Buffer, second: Buffer) -> bool:
        if first is second or "global" in (first.scope, second.scope):
            return first is second
        low, high = sorted((first, second), key=self.context.offsets.__getitem__)
        return self.context.offsets[high] < self.context.offsets[low] + shared_bytes(self.context, low)

    def needed(self, pending: _Uses, uses: _Uses, stmt: Stmt) -> Sync | None:
        conflict = fence = drain = False
        for old in pending:
            for new in uses:
                if not self.overlap(old.buffer, new.buffer) or (old.owner and old.owner is new.owner):
                    continue
                if are_apart(old.plane, new.plane):
                    continue
                if old.kind in ("landing", "loaded") or (
                    old.group and new.group and (old.group == new.group or self.context.is_ordered_by_hand)
                ):
                    continue
                if old.kind == "unfenced":
                    fence |= new.kind == "engine" and old.buffer is new.buffer
                elif old.kind == "sent":
                    drain = True
                elif old.kind != "engine" and new.kind not in ("engine", "unfenced", "loaded"):
                    conflict |= not (old.kind == new.kind == "read" or (old == new and old.kind != "write"))
        return Sync(fence, drain, location=stmt.location) if conflict or fence or drain else None

    @staticmethod
    def after(pending: _Uses, sync: Sync) -> _Uses:
        ended = {"unfenced": sync.fence, "loaded": sync.fence, "sent": sync.drain}
        return frozenset(use for use in pending if not ended.get(use.kind, True))

    def block(self, block: Block, pending: _Uses) -> tuple[Block, _Uses]:
        result: list[Stmt] = []

        def order(uses: _Uses, stmt: Stmt) -> None:
            nonlocal pending
            if sync := self.needed(pending, uses, stmt):
                if result and isinstance(previous := result[-1], Sync) and type(previous) is Sync:
                    sync = Sync(
                        sync.fence or previous.fence, sync.drain or previous.drain, location=result.pop().location
                    )
                result.append(sync)
                pending = self.after(pending, sync)

        for stmt in block:
            if self.arrives_for_others(stmt) and any(use.group is None and use.kind not in _LASTING for use in pending):
                result.append(sync := Sync(location=stmt.location))
                pending = self.after(pending, sync)
            if isinstance(stmt, Barrier):
                stmt = stmt if isinstance(stmt, Sync) else Sync(location=stmt.location)
                pending = self.after(pending, stmt)
            elif self.group_of(stmt):
                # Once one thread group has started, a barrier for all of them might never open.
                everyone = (
                    self.groups if self.context.is_ordered_by_hand and not self.context.is_in_thread_group else [stmt]
                )
                order(frozenset().union(*map(self.all_uses, everyone)), stmt)
                stmt, pending = (
                    self.thread_group(stmt, pending)
                    if isinstance(stmt, ThreadGroup)
                    else (stmt, pending | self.all_uses(stmt))
                )
            elif isinstance(stmt, Release):
                order(uses := self.all_uses(stmt), stmt)
                stmt, pending = self.release(stmt, pending | uses)
            elif _is_one_step(stmt) or self.uniformity.diverges(stmt):
                order(uses := self.all_uses(stmt), stmt)
                pending |= uses
            elif isinstance(stmt, If):
                order(uses := frozenset(self.own_uses(stmt)), stmt)
                (body, first), (orelse, second) = (
                    self.branch(part, pending | uses, stmt) for part in (stmt.body, stmt.orelse)
                )
                stmt, pending = replace(stmt, body=body, orelse=orelse), first | second
            elif isinstance(stmt, For | While):
                order(self.all_uses(stmt), stmt)  # once before the loop, rather than on every iteration
                stmt, pending = self.loop(stmt, pending)
            result.append(stmt)
        return tuple(result), pending

    @staticmethod
    def release(release: Release, pending: _Uses) -> tuple[Stmt, _Uses]:
        """Every thread fences its own loads, so one fence serves all multi-stage buffers."""
        loaded = {use for use in pending if use.kind == "loaded"}
        if release.fence or any(use.buffer in release.pipeline.buffers for use in loaded):
            return replace(release, fence=True), pending - loaded
        return release, pending

    def thread_group(self, thread_group: ThreadGroup, pending: _Uses) -> tuple[Stmt, _Uses]:
        own = frozenset(use for use in pending if use.group == thread_group.members and not use.is_settled)
        with self.context.inside(thread_group):
            body, left = self.block(thread_group.body, frozenset(replace(use, group=None) for use in own))
        settled = {
            replace(use, is_settled=True) for use in own | self.all_uses(thread_group) if use.kind not in _LASTING
        }
        return replace(thread_group, body=body), pending - own | settled | {
            replace(use, group=thread_group.members) for use in left
        }

    def branch(self, block: Block, pending: _Uses, owner: Stmt) -> tuple[Block, _Uses]:
        """A branch that patches a pipelined tile is rarely taken, so it pays for its own barrier."""
        block, left = self.block(block, pending)
        if any(use.kind == "unfenced" and use.buffer in self.context.pipelines for use in left - pending):
            sync = Sync(fence=True, location=owner.location)
            return (*block, sync), self.after(left, sync)
        return block, left

    def loop(self, loop: For | While, pending: _Uses) -> tuple[Stmt, _Uses]:
        """An enclosing loop comes back until it has settled too, so without the record a nest takes 2^depth passes."""
        known = self.settled.get(loop, {})
        if pending in known:
            return loop, known[pending]
        result, left = self.settle(loop, pending)
        self.settled[result] = known | {pending: left}
        return result, left

    def settle(self, loop: For | While, pending: _Uses) -> tuple[Stmt, _Uses]:
        if isinstance(loop, While) and self.own_uses(loop):  # the condition is read on every iteration
            loop = loop.tested_inside()
        if leaves_loop(loop.body):  # an iteration can end anywhere
            pending |= self.all_uses(loop)
        while True:
            body, left = self.block(loop.body, pending)
            loop = map_blocks(loop, lambda _: body)  # noqa: B023
            if left <= pending:
                return loop, pending
            pending |= left
