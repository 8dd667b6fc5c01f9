"""Puts the compiler's decisions into words, each with the place in the user's program that it is about."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tile_dsl.analysis.effects import own_effects
from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.layout.algebra import Layout
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.backends.cuda.memory.allocate import shared_bytes
from tile_dsl.backends.cuda.mma.mma_sync import COLUMNS, DEPTH_BYTES, ROWS
from tile_dsl.backends.cuda.nodes import (
    Acquire,
    Address,
    CopyAhead,
    CpAsyncWait,
    Intrinsic,
    LaidOut,
    Mma,
    PingPong,
    SiteNumber,
    StagedStore,
    Sync,
    Wait,
    Wgmma,
)
from tile_dsl.backends.cuda.pipeline import Schedule
from tile_dsl.backends.cuda.schedule.rotate import Rotated
from tile_dsl.ir.errors import Location
from tile_dsl.ir.explicit import AllocateBarriers, ThreadGroup
from tile_dsl.ir.expr import Buffer, Call
from tile_dsl.ir.stmt import Allocate, Block, For, Gemm, Parallel, Stmt
from tile_dsl.ir.visit import find_all, nodes_of, walk
from tile_dsl.targets.architectures import WARP
from tile_dsl.tools.accesses import Access
from tile_dsl.tools.wording import by, counted, in_bytes

# In the order of a line's notes.
KINDS = ("role", "layout", "pipeline", "barrier", "instruction", "memory", "wait", "remark")


@dataclass(frozen=True)
class Note:
    """`kind` is "role", "layout", "pipeline", "barrier", "instruction", "memory", "wait" or "remark".

    A formula also has "schedule", "saved" and "recomputed".
    """

    location: Location | None
    kind: str
    text: str


def take_notes(scheduled: Schedule, lowered: Block, accesses: list[Access]) -> list[Note]:
    context = scheduled.context
    notes = [
        *_buffers(context),
        *(note for stmt in walk(scheduled.body) for note in _statement(context, stmt)),
        *_matmuls(scheduled, lowered),
        *_instructions(context, lowered),
        *_accesses(accesses),
        *(Note(remark.location, "remark", remark.message) for remark in context.remarks),
        *(Note(location, "remark", why) for location, why in context.unpipelined.items()),
    ]
    return sorted(dict.fromkeys(notes), key=lambda note: KINDS.index(note.kind))


def describe_fragment(layout: Layout) -> str:
    def along(modes: Iterable[tuple[int, int | None]]) -> str:
        listed = list(modes)
        return by(math.prod(size for size, own in listed if own == axis) for axis in range(len(layout.shape)))

    threads, each = (along((mode.size, mode.axis) for mode in modes) for modes in (layout.threads, layout.registers))
    if layout.replicas == layout.thread_count:
        return f"whole in each of {counted(layout.replicas, 'thread')}"
    copies = f", in {layout.replicas} copies" if layout.replicas > 1 else ""
    padding = f", padded to {by(layout.padded_shape)}" if layout.padded_shape != layout.shape else ""
    return f"{threads} threads with {each} each{copies}{padding}"


def describe_shared(layout: SharedLayout) -> str:
    return f"{layout.swizzle}-byte swizzle" if layout.swizzle else "plain rows"


def _declared(context: Context) -> list[Buffer]:
    return [stmt.buffer for stmt in find_all(context.launch.body, Allocate)]


def _buffers(context: Context) -> Iterator[Note]:
    for buffer in _declared(context):
        if layout := context.layouts.get(buffer):
            words = counted(-(-layout.register_count * buffer.dtype.bytes // 4), "register")
            yield Note(buffer.location, "layout", f"{buffer.name}: {describe_fragment(layout)}; {words} a thread")
    barriers = [stmt.buffer for stmt in context.launch.body if isinstance(stmt, AllocateBarriers)]
    for buffer in context.offsets:
        if buffer in barriers:
            yield Note(buffer.location, "layout", f"{buffer.name}: {counted(buffer.size, 'mbarrier')}")
        elif buffer.location:
            stages = context.stages[buffer].stages if buffer in context.stages else 1
            size = (
                in_bytes(shared_bytes(context, buffer))
                + " of shared memory"
                + (f" in {stages} stages" if stages > 1 else "")
            )
            yield Note(buffer.location, "layout", f"{buffer.name}: {size}, {describe_shared(SharedLayout.of(buffer))}")


def _statement(context: Context, stmt: Stmt) -> Iterator[Note]:
    where = stmt.location
    match stmt:
        case LaidOut() if stmt.layout.shape:
            used = {getattr(node, "buffer", None) for s in walk(stmt.body) for node in (s, *nodes_of(s))}
            alike = [b.name for b in _declared(context) if b in used and context.layouts.get(b) == stmt.layout]
            if alike or any(isinstance(s, Parallel) and s.location == where for s in walk(context.launch.body)):
                yield Note(where, "layout", f"as {alike[0]}" if alike else describe_fragment(stmt.layout))
        case Parallel() if stmt.vars:
            yield Note(where, "layout", "threads take elements in turn")
        case ThreadGroup():
            first, last = stmt.members[0], stmt.members[-1]
            yield Note(where, "role", f"threads {first} to {last}" if first < last else f"thread {first}")
        case CpAsyncWait():
            yield Note(where, "barrier", "in each iteration and after the last, once cp.async has landed")
        case Sync():
            extras = [
                text for text, has in (("a proxy fence", stmt.fence), ("a wait for TMA stores", stmt.drain)) if has
            ]
            yield Note(where, "barrier", "before this" + (f", with {' and '.join(extras)}" if extras else ""))
        case PingPong():
            yield Note(where, "barrier", "ping-pong: warpgroups issue their matmuls one after another")
    if isinstance(stmt, Rotated):
        yield Note(where, "pipeline", "rotated: an iteration's last matmul runs under the next iteration's arithmetic")
    if isinstance(stmt, For) and stmt.stages:
        yield from _pipeline(context, stmt)
    if isinstance(stmt, StagedStore):
        yield Note(where, "instruction", f"each warp gathers its rows in {stmt.staging.name}")


def _pipeline(context: Context, loop: For) -> Iterator[Note]:
    loads = [stmt for stmt in walk(loop.body) if isinstance(stmt, Acquire | CopyAhead)]
    tiles = [load.pipeline.buffers[0] if isinstance(load, Acquire) else load.destination.buffer for load in loads]
    for stages in dict.fromkeys(context.stages[tile] for tile in tiles):
        how = "by a producer warp" if stages.buffers[0] in context.pipelines else "by the block's own threads"
        extra = f" ({loop.stages} asked for)" if stages.stages != loop.stages else ""
        names = " and ".join(tile.name for tile in stages.buffers)
        yield Note(loop.location, "pipeline", f"{names}: {counted(stages.stages, 'stage')}{extra}, filled {how}")
    if not tiles:
        yield Note(loop.location, "pipeline", "no tile is loaded ahead into shared memory")


def _matmuls(scheduled: Schedule, lowered: Block) -> Iterator[Note]:
    chosen = {stmt.location: stmt for stmt in walk(scheduled.body) if isinstance(stmt, Wgmma | Mma)}
    waits = find_all(scheduled.body, Wait)
    columns = {_site(stmt): stmt.template[0] for stmt in find_all(lowered, Intrinsic) if stmt.function == "Wgmma"}
    for written in find_all(scheduled.context.launch.body, Gemm):
        matmul, text = chosen.get(written.location), "multiply-adds, without tensor cores"
        if matmul is not None:
            dtype = matmul.a.buffer.dtype
            rest = f"k{DEPTH_BYTES // dtype.bytes} on {'tf32' if dtype == 'float32' else dtype}"
            if isinstance(matmul, Mma):
                text = f"mma.sync m{ROWS}n{COLUMNS}{rest}; a warp has {matmul.rows}x{matmul.columns} of the result"
            elif matmul.location in columns:
                home = "registers" if matmul.a.buffer.scope == "fragment" else "shared memory"
                text = f"wgmma m64n{columns[matmul.location]}{rest}, with {matmul.a.buffer.name} from {home}"
        yield Note(written.location, "instruction", text)
        if pending := [wait.pending for wait in waits if wait.location == written.location]:
            later = counted(max(pending), "later matmul") if max(pending) else "nothing else"
            yield Note(written.location, "wait", f"for its result, with {later} in flight")


def _site(instruction: Intrinsic | Call) -> Location | None:
    return next((item.location for item in instruction.arguments if isinstance(item, SiteNumber)), None)


def _instructions(context: Context, lowered: Block) -> Iterator[Note]:
    boxes: dict[object, list[int]]
    boxes = {var: [size for size in each.box[::-1] if size > 1] for each, var in context.tensor_maps.items()}
    effects = [(stmt.location, own_effects(stmt)) for stmt in walk(context.launch.body)]
    loads = [(where, effect.writes) for where, effect in effects if any(b.scope == "global" for b in effect.reads)]
    shuffles: dict[Location | None, set[object]] = defaultdict(set)
    for stmt in walk(lowered):
        for node in nodes_of(stmt):
            if isinstance(node, Call) and node.function == "shuffle_xor":
                shuffles[_site(node)].add(node.arguments[1])
        if not isinstance(stmt, Intrinsic):
            continue
        where, box = _site(stmt), next((by(boxes[item]) for item in stmt.arguments if item in boxes), "")
        if stmt.function == "tma_load":
            # Tiles that share a multi-stage buffer are loaded together, at the first one's line.
            tile = next(item.buffer for item in stmt.arguments if isinstance(item, Address))
            fills = [location for location, written in loads if tile in written]
            for fill in [where] if where in fills else [f for f in fills if f not in context.unpipelined] or [where]:
                yield Note(fill, "instruction", f"TMA load, in boxes of {box}")
        elif stmt.function in ("tma_store", "tma_reduce_add"):
            yield Note(
                where, "instruction", f"TMA {'store' if stmt.function == 'tma_store' else 'add'}, in boxes of {box}"
            )
    for where, masks in shuffles.items():
        yield Note(where, "instruction", f"shuffles among {min(WARP, 2 ** len(masks))} lanes")


def _accesses(accesses: list[Access]) -> Iterator[Note]:
    groups: dict[tuple[Location | None, str, str], list[Access]] = defaultdict(list)
    for access in accesses:
        groups[access.location, access.verb, access.buffer].append(access)
    for (where, verb, buffer), group in groups.items():
        forms = sorted({(access.bytes, access.instruction) for access in group}, reverse=True)
        (size, name), narrowest = forms[0], forms[-1][0]
        widest = [access for access in group if (access.bytes, access.instruction) == forms[0]]
        text = f"{verb} {buffer}: {counted(size, 'byte')} a lane" + (f" by {name}" if name else "")
        if narrowest < size:
            text += f" ({narrowest} in another branch)"
        ways = [access.ways for access in group if access.ways]
        shares = [access.efficiency for access in widest if access.efficiency]
        if ways:
            text += f", {max(ways)}-way bank conflict" if max(ways) > 1 else ", no bank conflict"
        elif shares:
            text += f", using {min(shares):.0%} of each sector" if min(shares) < 0.995 else ", coalesced"
        if not any(access.is_reached for access in group):
            text += ", in a branch that the first and the last block skip"
        elif any(access.is_reached and not (access.ways or access.efficiency) for access in widest):
            text += ", at addresses that depend on data"
        yield Note(where, "memory", text)
