"""Makes a lowered kernel record when each warp turns from one activity to another.

The first lane of a warp writes a stamp at each change, so its spans follow each other without gaps. No stamp falls
between a matmul's fence and its commit, and none touches a fragment or branches: matmuls stay asynchronous.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum

from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.nodes import MOVES, Address, Intrinsic, SiteNumber, address, call
from tile_dsl.ir.dtypes import int32, int64
from tile_dsl.ir.expr import (
    Buffer,
    Call,
    Expr,
    Load,
    Var,
    as_expr,
    binary,
    cast,
    contiguous_strides,
    flat_index,
    product,
    select,
    tile_buffer,
)
from tile_dsl.ir.stmt import Allocate, Block, Break, Continue, If, Let, Program, Stmt, Store
from tile_dsl.ir.visit import child_blocks, find_all, map_blocks, nodes_of, walk
from tile_dsl.targets.architectures import MOST_THREADS, WARP, WARPGROUP


class Activity(IntEnum):
    """Where one statement does several of the first four, the greatest names it."""

    COMPUTE = 0
    LOAD = 1
    STORE = 2
    MULTIPLY = 3
    ISSUE_MATMUL = 4
    WAIT_FOR_MATMUL = 5
    WAIT_FOR_LOAD = 6
    WAIT_FOR_FREE_STAGE = 7
    WAIT_AT_BARRIER = 8
    WAIT_FOR_PREVIOUS_KERNEL = 9
    END = 10


# A warp's track starts with these words. Its stamps follow.
BLOCK, STARTED, ENDED, COUNT, HEADER_WORDS = range(5)

# A stamp's event is three digits: its site, the matmuls that a wait leaves in flight, and its activity.
DIGIT = 16

_WRAPPERS = {
    Activity.COMPUTE: ("store_pair",),
    Activity.ISSUE_MATMUL: ("wgmma_fence", "wgmma_commit", "Wgmma"),
    Activity.WAIT_FOR_MATMUL: ("wgmma_wait",),
    Activity.MULTIPLY: ("mma",),
    Activity.WAIT_FOR_LOAD: ("copy_async_wait",),
    Activity.LOAD: ("tma_load", "tma_multicast", "copy_async", "copy_chunk_async"),
    Activity.STORE: ("tma_store", "tma_reduce_add"),
    Activity.WAIT_AT_BARRIER: ("sync", "sync_cluster", "mbarrier_wait", "mbarrier_wait_or_trap"),
    Activity.WAIT_FOR_PREVIOUS_KERNEL: ("wait_for_previous_grid",),
}
_ACTIVITIES = {function: activity for activity, functions in _WRAPPERS.items() for function in functions}
_TMA = {
    "tma_load",
    "tma_multicast",
    "tma_store",
    "tma_reduce_add",
    "tma_commit",
    "tma_wait",
    "tma_wait_read",
    "tma_prefetch_map",
}


@dataclass(frozen=True, eq=False)
class Records(Buffer):
    """The parameter that asks for stamps, and takes them: (launches, blocks, warps, words of a track)."""


def with_records(program: Program, blocks: int, stamps: int) -> tuple[Program, Records]:
    """The program with a last parameter, for that many stamps of each warp of that many blocks."""
    threads = max(launch.threads for launch in program.launches)
    warps = min(2 * threads + WARPGROUP, MOST_THREADS) // WARP  # a second consumer and a producer may join
    shape = tuple(map(as_expr, (len(program.launches), blocks, warps, HEADER_WORDS + stamps)))
    # No parameter of the user's can have this name, so the cache tells the two programs apart.
    records = Records("<records>", shape, int64, "global", contiguous_strides(shape))
    return replace(program, parameters=(*program.parameters, records)), records


def place_stamps(context: Context, body: Block) -> Block:
    """`body` itself, unless the program has `Records`. It starts by binding the thread's and the block's indices."""
    records = context.program.parameters[-1] if context.program.parameters else None
    if not isinstance(records, Records):
        return body
    stamper = _Stamper(context, records)
    bound = next((position for position, stmt in enumerate(body) if not isinstance(stmt, Let)), len(body))
    return (*body[:bound], *stamper.start(), *_ending_with(stamper.block(body[bound:]), stamper.end()))


def _ending_with(block: Block, ending: Block) -> Block:
    """Thread groups that have traded registers must not meet again, so each branch gets its own ending."""
    if block and isinstance(last := block[-1], If):
        return (*block[:-1], map_blocks(last, lambda branch: _ending_with(branch, ending)))
    return block + ending


class _Stamper:
    def __init__(self, context: Context, records: Records) -> None:
        self.context, self.records = context, records
        self.cursor = tile_buffer("stamp_cursor", [], int32, "local")
        self.limit = Var("stamp_limit")  # the end of this thread's track; 0 if it has none
        self.words = records.static_shape[-1]

    def start(self) -> Block:
        """The recorded blocks are spread evenly, from the first to about the last."""
        launch, (_, blocks, warps, _) = self.context.launch, self.records.static_shape
        grid = [cast(size, int64) for size in launch.grid]
        number, thread = flat_index(launch.blocks[::-1], grid[::-1]), Call("thread_index", (), int32)
        step = binary("max", (product(grid) - 1) // max(1, blocks - 1), 1)
        slot = cast(number // step, int32) + self.context.program.launches.index(launch) * blocks
        is_sampled = binary("and", binary("==", number % step, 0), binary("<", number // step, blocks))
        is_chosen = binary("and", is_sampled, binary("==", thread % WARP, 0))
        limit = select(is_chosen, (slot * warps + thread // WARP + 1) * self.words, as_expr(0))
        return (
            Let(self.limit, limit),
            Allocate(self.cursor),
            Store(self.cursor, (), binary("max", self.limit - (self.words - HEADER_WORDS), 0)),
            self._header({BLOCK: number, STARTED: Call("nanoseconds", (), int64)}),
            self._stamp(Activity.COMPUTE, SiteNumber(launch.location)),
        )

    def end(self) -> Block:
        count = Load(self.cursor, ()) - self.limit + (self.words - HEADER_WORDS)
        ended = self._header({ENDED: Call("nanoseconds", (), int64), COUNT: count})
        return self._stamp(Activity.END, SiteNumber(None)), ended

    def _header(self, words: dict[int, Expr]) -> Stmt:
        writes = (
            call("record", address(self.records), self.limit - (self.words - word), cast(value, int64))
            for word, value in words.items()
        )
        return If(binary("<", 0, self.limit), tuple(writes))

    def _stamp(self, activity: Activity, where: SiteNumber, pending: int = 0) -> Stmt:
        event = where * DIGIT**2 + (min(pending, DIGIT - 1) * DIGIT + activity)
        return call("stamp", address(self.records), address(self.cursor), self.limit, event)

    def block(self, block: Block) -> Block:
        result: list[Stmt] = []
        current: Activity | None = None
        for position, stmt in enumerate(block):
            found = {activity for inner in walk([stmt]) if (activity := self._activity(inner)) is not None}
            activity, function = max(found, default=None), stmt.function if isinstance(stmt, Intrinsic) else ""
            if activity is not None and self._is_divided(stmt, activity):
                stmt, current = map_blocks(stmt, self.block), None
            elif activity is not None and (activity != current or _always_stamped(activity, function)):
                pending = int(stmt.template[0]) if isinstance(stmt, Intrinsic) and function == "wgmma_wait" else 0
                result.append(self._stamp(activity, self._site(block[position:], activity), pending))
                current = activity
            result.append(stmt)
        return tuple(result)

    @staticmethod
    def _is_divided(stmt: Stmt, activity: Activity) -> bool:
        """Loops of loads, stores, arithmetic and mma.sync are one span: stamps inside would cost more than they do."""
        calls = [inner.function for inner in find_all([stmt], Intrinsic)]
        if isinstance(stmt, If) and not _TMA.isdisjoint(calls):
            return True  # only some warps take the branch
        is_one_matmul = activity == Activity.ISSUE_MATMUL and "wgmma_commit" not in calls
        return bool(child_blocks(stmt)) and activity > Activity.MULTIPLY and not is_one_matmul

    def _activity(self, stmt: Stmt) -> Activity | None:
        """Of the statement without those nested in it. None if it takes next to no time."""
        function = stmt.function if isinstance(stmt, Intrinsic) else ""
        pointed = [node.buffer for node in nodes_of(stmt) if isinstance(node, Address)]
        for pipeline in self.context.pipelines.values() if function == "mbarrier_wait" else ():
            if pointed[0] in (pipeline.full, pipeline.empty):
                return Activity.WAIT_FOR_LOAD if pointed[0] is pipeline.full else Activity.WAIT_FOR_FREE_STAGE
        if function in _ACTIVITIES:
            return _ACTIVITIES[function]
        if any(buffer.scope == "global" for buffer in pointed):
            writes = MOVES.get(function, "reads") != "reads" and pointed[0].scope == "global"
            return Activity.STORE if writes else Activity.LOAD
        is_scalar = isinstance(stmt, Store) and not stmt.buffer.shape
        # A wrapper that moves no tile's elements counts towards whatever came before: it ends that, or is brief.
        is_brief = (
            is_scalar or isinstance(stmt, Let | Allocate | Break | Continue | Intrinsic) and function not in MOVES
        )
        return None if is_brief or child_blocks(stmt) else Activity.COMPUTE

    def _site(self, rest: Block, activity: Activity) -> SiteNumber:
        """The first place in the user's program that the span which starts with `rest` comes from."""
        for stmt in rest:
            own = [inner for inner in walk([stmt]) if self._activity(inner) is not None]
            if own and max(self._activity(inner) or 0 for inner in own) != activity:
                break
            for inner in (inner for inner in own if self._activity(inner) == activity):
                if activity == Activity.COMPUTE and inner.location:
                    return SiteNumber(inner.location)
                if sites := [node for node in nodes_of(inner) if isinstance(node, SiteNumber) and node.location]:
                    return SiteNumber(sites[0].location) if activity == Activity.COMPUTE else sites[0]
        return SiteNumber(None)


def _always_stamped(activity: Activity, function: str) -> bool:
    """Each wait and each matmul is a span of its own."""
    return activity > Activity.ISSUE_MATMUL or function == "wgmma_fence"
