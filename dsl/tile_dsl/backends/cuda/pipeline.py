"""The CUDA passes, in order."""

from __future__ import annotations

from dataclasses import dataclass

from tile_dsl.backends.cpp import identifier
from tile_dsl.backends.cuda.codegen.emit import CudaWriter
from tile_dsl.backends.cuda.context import Context, Spending
from tile_dsl.backends.cuda.layout.infer import infer_layouts
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.backends.cuda.lower.explicit import choose_async_copies
from tile_dsl.backends.cuda.lower.reductions import isolate_reductions
from tile_dsl.backends.cuda.lower.scalars import settle_scalar_code
from tile_dsl.backends.cuda.lower.stamps import place_stamps
from tile_dsl.backends.cuda.lower.warp_specialization import lower_roles
from tile_dsl.backends.cuda.memory.allocate import allocate_shared, live_registers, shared_bytes
from tile_dsl.backends.cuda.memory.barriers import place_barriers
from tile_dsl.backends.cuda.memory.base_pointers import split_addresses
from tile_dsl.backends.cuda.memory.epilogue import find_bulk_stores, find_staged_stores, gather_results
from tile_dsl.backends.cuda.mma.mma_sync import lag_products
from tile_dsl.backends.cuda.mma.selection import choose_products
from tile_dsl.backends.cuda.mma.waits import place_waits
from tile_dsl.backends.cuda.nodes import Mma, StagedStore, Wgmma
from tile_dsl.backends.cuda.schedule.async_copies import pipeline_copies
from tile_dsl.backends.cuda.schedule.grid import place_blocks
from tile_dsl.backends.cuda.schedule.interior import peel_inner_turns
from tile_dsl.backends.cuda.schedule.lookahead import double_operands, prefetch_loads
from tile_dsl.backends.cuda.schedule.multistage import find_rings
from tile_dsl.backends.cuda.schedule.occupancy import Occupancy, plan_occupancy
from tile_dsl.backends.cuda.schedule.ping_pong import take_turns
from tile_dsl.backends.cuda.schedule.rotate import rotate_loops
from tile_dsl.backends.interface import Assumptions, KernelPlan, Lowered, Options
from tile_dsl.ir.errors import Remark, TileError
from tile_dsl.ir.stmt import Block, Copy, Fill, Launch, Program
from tile_dsl.ir.visit import transform, walk
from tile_dsl.targets.architectures import architecture_named
from tile_dsl.targets.selection import Target
from tile_dsl.transforms.elementwise import as_parallel
from tile_dsl.transforms.masks import peel_masks
from tile_dsl.transforms.tidy import tidy

# From the most generous down. The first that costs no resident block wins.
_SPENDINGS = [Spending(panels, inner, outer) for outer in (1, 0) for inner in (1, 0) for panels in (4, 2)]
_STAGING_ONLY, _FRUGAL = Spending(1, 0, 0), Spending(0, 0, 0)
_SPENDINGS.append(_STAGING_ONLY)


@dataclass(frozen=True)
class Schedule:
    """A launch with every decision made, still in tile statements."""

    context: Context
    body: Block
    shared_bytes: int
    occupancy: Occupancy


def _schedule_with(context: Context) -> Schedule:
    body = tidy(context.launch.body, context.ranges)
    body = choose_async_copies(context, body)
    body = peel_masks(body, context.ranges, context.uniformity(body))
    body, preferred_layouts = choose_products(context, body)
    body = isolate_reductions(context, body)
    body = find_rings(context, body)  # while copies are still whole
    body = pipeline_copies(context, body)  # those that TMA cannot do
    body = lag_products(context, body)
    body = gather_results(context, body)
    body = find_bulk_stores(context, body)
    body = transform(body, lambda stmt: as_parallel(stmt) if type(stmt) in (Copy, Fill) else stmt)  # type: ignore[arg-type]
    context.ranges.bind_all(body)
    body = infer_layouts(context, body, preferred_layouts)
    body = settle_scalar_code(context, body)  # after inference, which moves some fragments to shared memory
    body = find_staged_stores(context, body)
    body = double_operands(context, rotate_loops(context, prefetch_loads(context, body)))
    body = place_waits(context, body)  # before allocation: a product keeps its operands alive until its wait
    size = allocate_shared(context, body, {stmt.staging for stmt in walk(body) if isinstance(stmt, StagedStore)})
    body = place_barriers(context, body)  # after allocation, to see buffers that share bytes
    body = take_turns(context, body)  # after barriers, which must not fall inside a turn
    occupancy = plan_occupancy(context, live_registers(context, body), size)
    return Schedule(context, peel_inner_turns(context, body), size, occupancy)


def schedule(program: Program, launch: Launch, target: Target, assumptions: Assumptions) -> Schedule:
    architecture = architecture_named(target.architecture)
    frugal = _schedule_with(Context(program, launch, architecture, assumptions, _FRUGAL))
    if frugal.shared_bytes > architecture.shared_bytes:
        barest = _schedule_with(Context(program, launch, architecture, assumptions, Spending(0, 0, 0, gathers=False)))
        if barest.shared_bytes > architecture.shared_bytes:
            raise _too_much_shared(barest)
        return barest
    products = {type(stmt) for stmt in walk(frugal.body)} & {Mma, Wgmma}
    if products == {Mma} and frugal.context.stages:  # results can use the stages' memory afterwards, if it suits them
        result = _schedule_with(Context(program, launch, architecture, assumptions, _STAGING_ONLY))
        return result if result.shared_bytes <= frugal.shared_bytes else frugal
    if Wgmma not in products:
        return frugal
    rings = frugal.context.rings.items()
    inner = sum(SharedLayout.of(tile).bytes for tile, ring in rings if ring.stages > 1)
    outer = sum(SharedLayout.of(tile).bytes for tile, ring in rings if ring.stages == 1 and ring.refilled)
    fixed = sum(shared_bytes(frugal.context, tile) for tile, _ in rings)
    for spending in _SPENDINGS:
        least = fixed + spending.inner_stages * inner + spending.outer_stages * outer
        if least <= architecture.shared_bytes and (outer or not spending.outer_stages):
            result = _schedule_with(Context(program, launch, architecture, assumptions, spending))
            if result.shared_bytes <= architecture.shared_bytes and result.occupancy.blocks >= frugal.occupancy.blocks:
                return result
    return frugal


def _too_much_shared(result: Schedule) -> TileError:
    context, limit = result.context, result.context.architecture.shared_bytes
    largest = sorted(context.offsets, key=lambda buffer: -shared_bytes(context, buffer))[:4]
    stages = {buffer: f" in {ring.stages} stages" for buffer, ring in context.stages.items() if ring.stages > 1}
    parts = [
        f"{b.name} {shared_bytes(context, b)}{stages.get(b, '')}" for b in largest if shared_bytes(context, b) > 1024
    ]
    return TileError(
        f"This kernel needs {result.shared_bytes} bytes of shared memory ({', '.join(parts)}), "
        f"and a block on {context.architecture.name} can have {limit} ({limit // 1024} KiB).",
        largest[0].location or context.launch.location,
        "Use smaller tiles or a lower num_stages.",
    )


def lower_program(program: Program, target: Target, assumptions: Assumptions, options: Options) -> Lowered:
    writer = CudaWriter()
    kernels: list[KernelPlan] = []
    remarks: dict[Remark, None] = {}
    specialisations: dict[str, None] = {}
    for number, launch in enumerate(program.launches):
        result = schedule(program, launch, target, assumptions)
        context, occupancy = result.context, result.occupancy
        grid, block_indices = place_blocks(context)
        body = place_stamps(context, lower_roles(context, result.body, occupancy, block_indices))
        symbol = identifier(f"{program.name}_kernel") + (f"_{number}" if len(program.launches) > 1 else "")
        arguments = writer.kernel(context, symbol, split_addresses(body), occupancy)
        overlaps = context.architecture.has_dependent_launch
        kernels.append(KernelPlan(symbol, grid, occupancy.threads, result.shared_bytes, arguments, overlaps))
        remarks |= dict.fromkeys(
            [*context.remarks, *(Remark(why, where) for where, why in context.unpipelined.items())]
        )
        specialisations |= context.headers
    headers = (("wgmma_shapes.cuh", f"namespace tile {{\n{''.join(specialisations)}}}\n"),) if specialisations else ()
    includes = "".join(f'#include "{name}"\n' for name in ("cuda/device.cuh", *(name for name, _ in headers)))
    return Lowered(
        includes + writer.imports() + writer.text(), tuple(kernels), tuple(writer.sites), tuple(remarks), headers
    )
