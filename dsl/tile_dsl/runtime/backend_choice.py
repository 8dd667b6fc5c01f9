"""Settles the target "auto" for one build: Triton where that brings tcgen05, and else the CUDA back end."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tile_dsl.backends import triton
from tile_dsl.backends.interface import Assumptions, Lowered, Options
from tile_dsl.ir.errors import InternalError, Remark, UnsupportedError
from tile_dsl.ir.explicit import ThreadGroup
from tile_dsl.ir.stmt import Gemm, Print, Program
from tile_dsl.ir.visit import used_variables, walk
from tile_dsl.runtime.waiting import blocks_may_wait
from tile_dsl.targets.architectures import INTERPRETER, Architecture, architecture_named
from tile_dsl.targets.selection import Target

Lower = Callable[[Target, Assumptions], Lowered]

# tcgen05 takes no fewer rows. A narrower matmul waits for memory, and our own launcher then matters more.
_LEAST_ROWS, _LEAST_COLUMNS = 64, 32
_MOST_SPILLED_BYTES = 256  # of a thread: a small spill costs less than mma.sync would


def multiplies(program: Program) -> bool:
    return any(isinstance(stmt, Gemm) for stmt in walk(program.launches))


def choose_backend(
    program: Program, options: Options, target: Target, assumptions: Assumptions, lower: Lower
) -> tuple[Target, tuple[Remark, ...]]:
    """The target that builds the program, and a remark on why its matmuls do without tcgen05, if they do."""
    through_triton, through_cuda = Target("triton", target.architecture), Target("cuda", target.architecture)
    if not multiplies(program):
        return through_cuda, ()
    objection = (
        next(_as_written(program, options), None)
        or _of_matmuls(program, architecture_named(target.architecture), assumptions.allow_tf32)
        or _as_built(through_triton, assumptions, lower)
    )
    if objection is None:
        return through_triton, ()
    message = f"the CUDA back end builds this kernel, without tcgen05: {objection.message}"
    return through_cuda, (Remark(message, objection.location or program.location),)


def placed(chosen: Target, machine: Target) -> tuple[Target, Target]:
    """What to lower for and to build for. The `machine` of "auto" is a GPU, or for CPU tensors the emulator."""
    if machine.kind != "emulator":
        return chosen, Target(chosen.kind, machine.architecture)
    return (chosen, Target("triton", INTERPRETER)) if chosen.kind == "triton" else (machine, machine)


def _as_written(program: Program, options: Options) -> Iterator[Remark]:
    if options.compile_flags:
        yield Remark("its `compile_flags` are for NVRTC")
    for launch in program.launches:
        for stmt in walk(launch.body):
            if isinstance(stmt, ThreadGroup):
                yield Remark("Triton would run its thread groups one after another", stmt.location)
            if isinstance(stmt, Print):
                yield Remark("Triton would print in a format of its own", stmt.location)
        if launch.thread in used_variables(launch.body):
            yield Remark("it has code for single threads", launch.location)
        if blocks_may_wait(launch):  # a resident block may have to wait for another's tensor memory
            yield Remark("its blocks wait for each other", launch.location)


def _of_matmuls(program: Program, architecture: Architecture, allow_tf32: bool) -> Remark | None:
    matmuls = [stmt for stmt in walk(program.launches) if isinstance(stmt, Gemm)]
    large = [each for each in matmuls if each.sizes[0] >= _LEAST_ROWS and each.sizes[1] >= _LEAST_COLUMNS]
    if not large:
        return Remark(f"no accumulator has {_LEAST_ROWS} rows and {_LEAST_COLUMNS} columns", matmuls[0].location)
    dtypes = {"float16", "bfloat16", *architecture.float8_types}
    dtypes |= {name for name, is_on in (("float32", allow_tf32), ("int8", architecture.has_int8_tcgen05)) if is_on}
    if not any(each.a.buffer.dtype in dtypes or each.is_tf32 for each in large):
        dtype = large[0].a.buffer.dtype
        return Remark("TF32 is off" if dtype == "float32" else f"Triton has none for {dtype} here", large[0].location)
    return None


def _as_built(target: Target, assumptions: Assumptions, lower: Lower) -> Remark | None:
    """Triton's own decisions differ between its versions, so they are read from what it compiles."""
    try:
        lowered = lower(target, assumptions)
        if lowered.remarks:
            return Remark(f"through Triton, {lowered.remarks[0].message}", lowered.remarks[0].location)
        usages = triton.usage(lowered, target)
    except (UnsupportedError, InternalError) as error:
        return Remark(error.message.splitlines()[0].rstrip("."), error.location)
    for symbol, usage in usages.items():
        if usage.does_without:
            return Remark(f"through Triton, {symbol} does without {usage.does_without}")
        if usage.spilled_bytes > _MOST_SPILLED_BYTES:
            return Remark(f"through Triton, {symbol} spills {usage.spilled_bytes} bytes of registers for each thread")
        if usage.failed_to_pipeline:
            return Remark(f"Triton fails to pipeline {symbol}")
        if usage.has_tcgen05 and usage.stages > 1 and not usage.loads_ahead:
            return Remark(f"Triton cannot load the operands of {symbol} ahead, 16 aligned bytes at a time")
    if not any(usage.has_tcgen05 for usage in usages.values()):
        return Remark("this Triton has none for these types, or for other than 128 or 256 threads")
    return None
