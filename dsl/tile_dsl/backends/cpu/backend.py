"""The order of the CPU passes, and the build."""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.analysis.thread_groups import has_signals
from tile_dsl.backends import host_compiler
from tile_dsl.backends.cpu.bounds import drop_needless_checks
from tile_dsl.backends.cpu.folds import expand_folds
from tile_dsl.backends.cpu.masked_groups import shield_masked_groups
from tile_dsl.backends.cpu.operands import mark_operand_copies
from tile_dsl.backends.cpu.prefetch import prefetch_tiles
from tile_dsl.backends.cpu.thread_groups import serialise_coroutines
from tile_dsl.backends.cpu.threads import serialise_threads
from tile_dsl.backends.cpu.vector_loops import vectorise_loops
from tile_dsl.backends.cpu.waiting import mark_waiting_loops
from tile_dsl.backends.cpu.warps import expand_warp_operations
from tile_dsl.backends.cpu.widening import widen_operands
from tile_dsl.backends.cpu.writer import HostWriter
from tile_dsl.backends.interface import Assumptions, Built, Lowered, Options
from tile_dsl.ir.errors import TileError
from tile_dsl.ir.explicit import AllocateBarriers, Signal, ThreadGroup, at_once
from tile_dsl.ir.passes import PassRunner
from tile_dsl.ir.stmt import Program
from tile_dsl.ir.visit import contains, transform
from tile_dsl.targets.selection import Target
from tile_dsl.transforms.elementwise import gather_patches

# -O3 unrolls every short loop, and its time then grows with the square of the kernel: a minute for 1,000 loops.
_MOST_LOOPS_UNROLLED = 110


def generate(program: Program, target: Target, assumptions: Assumptions, options: Options) -> Lowered:
    """The code takes any alignment and any span, so it uses none of the `assumptions`."""
    writer = HostWriter(program)
    kernels = []
    for launch in program.launches:
        is_ordered_by_hand = has_signals(launch.body)
        run = PassRunner("cpu", program, launch)
        body = run(gather_patches, transform(run(expand_warp_operations, launch).body, at_once))
        launch = replace(launch, body=run(expand_folds, run(mark_waiting_loops, run(widen_operands, body))))
        # Ranges are known for variables, and the next pass turns some of them into arrays.
        launch = run(drop_needless_checks, program, launch)
        launch = run(prefetch_tiles, run(vectorise_loops, program, launch))
        has_coroutines = contains(launch.body, ThreadGroup, Signal, AllocateBarriers)
        serial = (
            run(serialise_coroutines, launch, is_ordered_by_hand) if has_coroutines else run(serialise_threads, launch)
        )
        kernels.append(writer.kernel(run(shield_masked_groups, run(mark_operand_copies, serial))))
    return Lowered(writer.source(), tuple(kernels), tuple(writer.sites))


def build(lowered: Lowered, target: Target, options: Options) -> Built:
    return Built(host_compiler.build_library(lowered.source, flags=_flags(lowered, options)))


def assembly(lowered: Lowered, target: Target, options: Options, form: str | None = None) -> str:
    if form is not None:
        raise TileError(f"a CPU kernel has no {form!r} form", remedy="leave `form` out, or compile for a CUDA target")
    return host_compiler.assembly(lowered.source, flags=_flags(lowered, options))


def toolchain(target: Target) -> str:
    return host_compiler.identity()


def _flags(lowered: Lowered, options: Options) -> list[str]:
    """`compile_flags` are written for the CUDA compiler, so they are left out."""
    level = ["-O3"] if lowered.source.count("for (") <= _MOST_LOOPS_UNROLLED else ["-O2", "-ftree-vectorize"]
    return [*level, "-fwrapv", "-Wno-psabi"] + (["-ffp-contract=fast"] if options.fast_math else [])
