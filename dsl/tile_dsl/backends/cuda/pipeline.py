"""The CUDA passes, in order."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

from tile_dsl.backends.cpp import identifier
from tile_dsl.backends.cuda.codegen.emit import CudaWriter
from tile_dsl.backends.cuda.context import Context, Decisions, SharedBudget
from tile_dsl.backends.cuda.layout.infer import infer_layouts
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.backends.cuda.layout.vectors import remark_on_additions
from tile_dsl.backends.cuda.lower.explicit import choose_async_copies
from tile_dsl.backends.cuda.lower.ptxas_faults import avoid_ptxas_faults
from tile_dsl.backends.cuda.lower.reductions import isolate_reductions
from tile_dsl.backends.cuda.lower.scalars import settle_scalar_code
from tile_dsl.backends.cuda.lower.stamps import place_stamps
from tile_dsl.backends.cuda.lower.warp_specialization import specialise_warps
from tile_dsl.backends.cuda.memory.allocate import allocate_shared, shared_bytes
from tile_dsl.backends.cuda.memory.barriers import place_barriers
from tile_dsl.backends.cuda.memory.base_pointers import split_addresses
from tile_dsl.backends.cuda.memory.epilogue import find_bulk_stores, find_staged_stores, gather_results
from tile_dsl.backends.cuda.memory.store_waits import relax_store_waits
from tile_dsl.backends.cuda.mma.mma_sync import lag_matmuls
from tile_dsl.backends.cuda.mma.selection import choose_matmuls
from tile_dsl.backends.cuda.mma.waits import place_waits
from tile_dsl.backends.cuda.mma.wgmma import Shape, wrappers
from tile_dsl.backends.cuda.nodes import Intrinsic, Mma, SwappedWgmma, Wgmma
from tile_dsl.backends.cuda.schedule.alternation import alternate_consumers
from tile_dsl.backends.cuda.schedule.async_copies import pipeline_copies
from tile_dsl.backends.cuda.schedule.grid import place_blocks
from tile_dsl.backends.cuda.schedule.interior import peel_interior
from tile_dsl.backends.cuda.schedule.lookahead import double_operands, prefetch_loads
from tile_dsl.backends.cuda.schedule.multicast import find_multicast
from tile_dsl.backends.cuda.schedule.multistage import find_tma_pipelines
from tile_dsl.backends.cuda.schedule.occupancy import Occupancy, may_double_threads, overflows, settle_occupancy
from tile_dsl.backends.cuda.schedule.ping_pong import ping_pong
from tile_dsl.backends.cuda.schedule.rotate import rotate_loops
from tile_dsl.backends.cuda.schedule.thread_groups import separate_thread_groups
from tile_dsl.backends.interface import Assumptions, KernelPlan, Lowered, Options
from tile_dsl.ir.errors import Remark, TileError, UnsupportedError
from tile_dsl.ir.explicit import ThreadGroup
from tile_dsl.ir.expr import FALSE, Template
from tile_dsl.ir.passes import PassRunner
from tile_dsl.ir.stmt import Block, Copy, Fill, Launch, Program
from tile_dsl.ir.visit import contains, find_all, transform, walk
from tile_dsl.targets.architectures import architecture_named
from tile_dsl.targets.selection import Target
from tile_dsl.transforms.elementwise import as_parallel
from tile_dsl.transforms.forwarding import forward_stores
from tile_dsl.transforms.masks import peel_masks
from tile_dsl.transforms.scopes import sink_allocations
from tile_dsl.transforms.tidy import tidy

# From the most generous down. The first that costs no resident block wins.
_BUDGETS = [SharedBudget(atoms, inner, outer) for outer in (1, 0) for inner in (1, 0) for atoms in (4, 2)]
_STAGING_ONLY, _FRUGAL = SharedBudget(1, 0, 0), SharedBudget(0, 0, 0)
_BUDGETS.append(_STAGING_ONLY)


@dataclass(frozen=True)
class Schedule:
    """A launch with every decision made, still in tile statements."""

    context: Context
    body: Block
    shared_bytes: int
    occupancy: Occupancy


def _tidy(context: Context, body: Block) -> Block:
    return tidy(body, context.ranges)


def _shorten_lives(context: Context, body: Block) -> Block:
    """Only where memory is short: tiles that take turns in the same bytes need more barriers."""
    is_in_order = not (context.is_ordered_by_hand or contains(body, ThreadGroup))
    return sink_allocations(body) if is_in_order and not context.budget.adds_tiles else body


def _forward_stores(context: Context, body: Block) -> Block:
    return forward_stores(body) if context.is_ordered_by_hand else body


def _peel_masks(context: Context, body: Block) -> Block:
    return peel_masks(body, context.ranges, context.uniformity(body))


def _expand_copies(context: Context, body: Block) -> Block:
    body = transform(body, lambda stmt: as_parallel(stmt) if type(stmt) in (Copy, Fill) else stmt)  # type: ignore[arg-type]
    context.ranges.bind_all(body)
    return body


_PASSES: tuple[Callable[[Context, Block], Block | tuple[Block, Decisions]], ...] = (
    _tidy,
    _shorten_lives,
    separate_thread_groups,
    _forward_stores,
    choose_async_copies,
    _peel_masks,
    choose_matmuls,
    isolate_reductions,
    find_tma_pipelines,  # while copies are still whole
    pipeline_copies,  # those that TMA cannot do
    lag_matmuls,
    gather_results,
    find_bulk_stores,
    _expand_copies,
    infer_layouts,
    settle_scalar_code,  # after inference, which moves some fragments to shared memory
    find_staged_stores,
    remark_on_additions,
    prefetch_loads,
    rotate_loops,
    double_operands,
    place_waits,  # before allocation: a matmul keeps its operands alive until its wait
    find_multicast,
    allocate_shared,
    place_barriers,  # after allocation, to see buffers that share bytes
    relax_store_waits,
    ping_pong,  # after barriers, which must not come while the lock is held
    alternate_consumers,
)


def _schedule_with(context: Context) -> Schedule:
    run, body = PassRunner("cuda", context.program, context.launch), context.launch.body
    for function in _PASSES:
        match run(function, context, body):
            case (tuple() as body, Decisions() as decided):
                context = context.knowing(decided)
            case result:
                body = result
    occupancy = settle_occupancy(context, body)
    return Schedule(context, run(peel_interior, context, body), context.shared_bytes, occupancy)


def schedule(program: Program, launch: Launch, target: Target, assumptions: Assumptions) -> Schedule:
    """A block whose matmuls cannot keep their fragments in registers gets twice the threads, if it could not tell."""
    result = _within_memory(program, launch, target, assumptions)
    if not (overflows(result.context, result.body) and may_double_threads(launch)):
        return result
    with suppress(UnsupportedError):
        doubled = _within_memory(program, replace(launch, threads=2 * launch.threads), target, assumptions)
        if not overflows(doubled.context, doubled.body):
            message = f"This block runs on {2 * launch.threads} threads: the registers of {launch.threads} would spill."
            return replace(
                doubled, context=doubled.context.knowing(Decisions(remarks=[Remark(message, launch.location)]))
            )
    return result


def _within_memory(program: Program, launch: Launch, target: Target, assumptions: Assumptions) -> Schedule:
    architecture = architecture_named(target.architecture)

    def attempt(budget: SharedBudget) -> Schedule:
        return _schedule_with(Context(program, launch, architecture, assumptions, budget))

    frugal = attempt(_FRUGAL)
    if frugal.shared_bytes > architecture.shared_bytes:
        barest = attempt(SharedBudget(0, 0, 0, adds_tiles=False))
        if barest.shared_bytes > architecture.shared_bytes:
            raise _too_much_shared(barest)
        return barest
    matmuls = {Wgmma if type(stmt) is SwappedWgmma else type(stmt) for stmt in walk(frugal.body)} & {Mma, Wgmma}
    if matmuls == {Mma} and frugal.context.stages:  # results can use the stages' memory afterwards, if it suits them
        result = attempt(_STAGING_ONLY)
        return result if result.shared_bytes <= frugal.shared_bytes else frugal
    if Wgmma not in matmuls:
        return frugal
    pipelines = frugal.context.pipelines.items()
    inner = sum(SharedLayout.of(tile).bytes for tile, pipeline in pipelines if pipeline.stages > 1)
    outer = sum(
        SharedLayout.of(tile).bytes for tile, pipeline in pipelines if pipeline.stages == 1 and pipeline.refilled
    )
    fixed = sum(shared_bytes(frugal.context, tile) for tile, _ in pipelines)
    # A second block that needs a trade of registers is worth less than a stage.
    blocks = 1 if frugal.occupancy.registers else frugal.occupancy.blocks
    for budget in _BUDGETS:
        least = fixed + budget.inner_stages * inner + budget.outer_stages * outer
        if least <= architecture.shared_bytes and (outer or not budget.outer_stages):
            result = attempt(budget)
            if result.shared_bytes <= architecture.shared_bytes and result.occupancy.blocks >= blocks:
                return result
    return frugal


def _too_much_shared(result: Schedule) -> TileError:
    context, limit = result.context, result.context.architecture.shared_bytes
    largest = sorted(context.offsets, key=lambda buffer: -shared_bytes(context, buffer))[:4]
    stages = {
        buffer: f" in {pipeline.stages} stages" for buffer, pipeline in context.stages.items() if pipeline.stages > 1
    }
    parts = [
        f"{b.name} {shared_bytes(context, b)}{stages.get(b, '')}" for b in largest if shared_bytes(context, b) > 1024
    ]
    return UnsupportedError(
        f"This kernel needs {result.shared_bytes} bytes of shared memory ({', '.join(parts)}), "
        f"and a block on {context.architecture.name} can have {limit} ({limit // 1024} KiB).",
        largest[0].location or context.launch.location,
        "Use smaller tiles or a lower num_stages.",
    )


def lower_program(program: Program, target: Target, assumptions: Assumptions, options: Options) -> Lowered:
    writer = CudaWriter()
    kernels: list[KernelPlan] = []
    remarks: dict[Remark, None] = {}
    shapes: dict[Template, None] = {}
    for number, launch in enumerate(program.launches):
        result = schedule(program, launch, target, assumptions)
        context, occupancy = result.context, result.occupancy
        grid, block_indices = place_blocks(context)
        run = PassRunner("cuda", program, launch, context.tensor_maps.values())
        body = run(specialise_warps, context, result.body, occupancy, block_indices)
        body = run(avoid_ptxas_faults, run(split_addresses, run(place_stamps, context, body)))
        symbol = identifier(f"{program.name}_kernel") + (f"_{number}" if len(program.launches) > 1 else "")
        arguments = writer.kernel(context, symbol, body, occupancy)
        overlaps = context.architecture.has_dependent_launch
        paired = context.multicast.pays if context.multicast else FALSE
        kernels.append(KernelPlan(symbol, grid, occupancy.threads, result.shared_bytes, arguments, overlaps, paired))
        remarks |= dict.fromkeys(
            [*context.remarks, *(Remark(why, where) for where, why in context.unpipelined.items())]
        )
        shapes |= {stmt.template: None for stmt in find_all(body, Intrinsic) if stmt.member}
    specialisations = "".join(wrappers(cast(Shape, shape)) for shape in shapes)
    headers = (("wgmma_shapes.cuh", f"namespace tile {{\n{specialisations}}}\n"),) if shapes else ()
    includes = "".join(f'#include "{name}"\n' for name in ("cuda/device.cuh", *(name for name, _ in headers)))
    return Lowered(
        includes + writer.imports() + writer.text(), tuple(kernels), tuple(writer.sites), tuple(remarks), headers
    )
