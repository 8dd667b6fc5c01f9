"""How many threads a block gets, and how the register file is shared among them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tile_dsl.analysis.thread_groups import has_signals
from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.memory.allocate import live_registers
from tile_dsl.backends.cuda.nodes import Wgmma, call
from tile_dsl.ir.explicit import ThreadGroup, WarpOperation
from tile_dsl.ir.stmt import Block, Launch
from tile_dsl.ir.visit import contains, expressions, find_all, variables, walk
from tile_dsl.targets.architectures import MOST_THREADS, REGISTER_FILE, RESERVED_SHARED_BYTES, WARP, WARPGROUP

_MOST_REGISTERS = 255
_SCRATCH_REGISTERS = 32  # addresses, counters and temporaries, on top of the fragments
_PRODUCER_REGISTERS = 40  # enough for a producer that works out which tile is next
_SCHEDULERS = 4
_MOST_BLOCKS = 4


@dataclass(frozen=True)
class Occupancy:
    """`registers` are the producer's and the consumers' shares, where they trade registers."""

    threads: int
    blocks: int
    registers: tuple[int, int] | None = None


def _registers_each(threads: int, blocks: int) -> int:
    """Each of an SM's schedulers has its own quarter of the file, so warps count in fours."""
    warps = -(-(-(-threads // WARP) * blocks) // _SCHEDULERS) * _SCHEDULERS
    return min(_MOST_REGISTERS, REGISTER_FILE // (warps * WARP) // 8 * 8)


def _traded_registers(groups: int) -> tuple[int, int]:
    """The shares of a producer warpgroup and of each of `groups` consumers."""
    each = _registers_each((groups + 1) * WARPGROUP, 1)
    share = (each * (groups + 1) - 24) // groups // 8 * 8
    return min(each * (groups + 1) - share * groups, each), share


def most_fragment_registers(threads: int) -> int:
    """How many registers the fragments of matmuls can have before they spill."""
    groups = threads // WARPGROUP
    most = _traded_registers(groups)[1] if 1 < groups < MOST_THREADS // WARPGROUP else _registers_each(threads, 1)
    return most - _SCRATCH_REGISTERS


def overflows(context: Context, body: Block) -> bool:
    """Whether the fragments leave no other register. With wgmma, which takes them whole, that is sure to spill."""
    most = most_fragment_registers(context.threads) + _SCRATCH_REGISTERS
    return contains(body, Wgmma) and live_registers(context, body) >= most


def may_double_threads(launch: Launch) -> bool:
    """Whether nothing in the program depends on their number, and twice as many would have more registers."""
    used = variables(*(expr for stmt in walk(launch.body) for expr in expressions(stmt)))
    is_by_hand = contains(launch.body, ThreadGroup, WarpOperation) or has_signals(launch.body)
    is_blind = launch.style == "tiles" and launch.thread not in used and not is_by_hand
    return is_blind and launch.threads == WARPGROUP and not launch.has_block_barriers


def share_registers(needs: list[tuple[int, int]], blocks: int) -> list[int] | None:
    """The share of each of the block's thread groups, given as its warpgroups and its fragments' registers.

    None if even shares will do.
    """
    groups = sum(count for count, _ in needs)
    even = _registers_each(groups * WARPGROUP, blocks)
    if max(fragments for _, fragments in needs) + 2 * _SCRATCH_REGISTERS <= even or even == _MOST_REGISTERS:
        return None
    shares, left = [_PRODUCER_REGISTERS] * len(needs), groups * (even - _PRODUCER_REGISTERS)
    while able := [n for n, (count, _) in enumerate(needs) if 8 * count <= left and shares[n] + 8 < _MOST_REGISTERS]:
        neediest = min(able, key=lambda n: shares[n] - needs[n][1])
        shares[neediest], left = shares[neediest] + 8, left - 8 * needs[neediest][0]
    return shares


def trading_groups(context: Context, body: Block) -> list[ThreadGroup]:
    """The thread groups that end the kernel, if they can trade registers among themselves."""
    groups: list[ThreadGroup] = []
    for stmt in reversed(body):
        if not isinstance(stmt, ThreadGroup) or any(set(stmt.members) & set(other.members) for other in groups):
            break
        groups.insert(0, stmt)
    sizes = [len(group.members) for group in groups]
    can_trade = context.architecture.has_setmaxnreg and not context.pipelines and sum(sizes) == context.threads
    return groups if can_trade and not any(size % WARPGROUP for size in sizes) else []


def needs_of(context: Context, groups: Iterable[ThreadGroup]) -> list[tuple[int, int]]:
    return [(len(group.members) // WARPGROUP, live_registers(context, group.body)) for group in groups]


def _can_start_two(context: Context, body: Block, threads: int) -> bool:
    """One instruction must fit the registers that a block starts with, before any are traded."""
    widest = max((min(stmt.sizes[1], 256) // 2 for stmt in find_all(body, Wgmma)), default=0)
    fits = 2 * (context.shared_bytes + RESERVED_SHARED_BYTES) <= context.architecture.shared_bytes
    return fits and widest > 0 and widest + _SCRATCH_REGISTERS <= _registers_each(threads, 2)


def settle_occupancy(context: Context, body: Block) -> Occupancy:
    """A warpgroup that is alone on its SM leaves it idle at each wait, so it trades registers to get a neighbour."""
    fragments = live_registers(context, body) + context.operand_registers
    occupancy, threads = plan_occupancy(context, fragments, context.shared_bytes), 2 * WARPGROUP
    if _has_room_for_two(context, body):
        return replace(occupancy, blocks=2)
    if context.pipelines and occupancy.blocks == 1 and context.threads * context.consumers == WARPGROUP:
        share = 2 * _registers_each(threads, 2) - _PRODUCER_REGISTERS
        if fragments + _SCRATCH_REGISTERS <= share and _can_start_two(context, body, threads):
            return Occupancy(threads, 2, (_PRODUCER_REGISTERS, share))
    return occupancy


def _has_room_for_two(context: Context, body: Block) -> bool:
    """Whether a second block of a hand-specialised kernel fits, once its groups have traded registers."""
    needs = needs_of(context, trading_groups(context, body))
    shares = share_registers(needs, 2) if needs and _can_start_two(context, body, context.threads) else None
    return shares is not None and all(
        share >= need + 1.5 * _SCRATCH_REGISTERS for share, (_, need) in zip(shares, needs, strict=True)
    )


def trade_registers(share: int, threads: int, blocks: int) -> Block:
    even = _registers_each(threads, blocks)
    return (call(f"{'grow' if share > even else 'shrink'}_registers", template=(share,)),) if share != even else ()


def plan_occupancy(context: Context, fragment_registers: int, shared_bytes: int) -> Occupancy:
    consumers, wanted = context.threads * context.consumers, fragment_registers + _SCRATCH_REGISTERS
    if not context.pipelines:
        return Occupancy(consumers, 1)
    room = (context.architecture.shared_bytes + RESERVED_SHARED_BYTES) // (shared_bytes + RESERVED_SHARED_BYTES)
    for blocks in range(min(room, _MOST_BLOCKS), 0, -1):
        if _registers_each(consumers + WARP, blocks) >= wanted + (blocks == 1) * _SCRATCH_REGISTERS:
            return Occupancy(consumers + WARP, blocks)
    threads = consumers + WARPGROUP
    if not context.architecture.has_setmaxnreg or consumers % WARPGROUP or not 2 * WARPGROUP < threads <= MOST_THREADS:
        return Occupancy(consumers + WARP, 1)
    # Only whole warpgroups can trade registers, so the producer becomes one.
    producer, consumer = _traded_registers(consumers // WARPGROUP)
    if producer < _PRODUCER_REGISTERS and consumer - 8 >= wanted + _SCRATCH_REGISTERS:
        producer, consumer = producer + 8 * (consumers // WARPGROUP), consumer - 8
    return Occupancy(threads, 1, (producer, consumer))
