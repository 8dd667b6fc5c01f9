"""The Triton passes in order, and the module that they make.

The module has a function for each launch, and a table `KERNELS` of how to compile and launch each.
"""

from __future__ import annotations

import math
import pprint
import re
from dataclasses import replace
from typing import Any

from tile_dsl.analysis.effects import effects
from tile_dsl.analysis.uniformity import Uniformity
from tile_dsl.backends.cpp import identifier
from tile_dsl.backends.interface import (
    Argument,
    Assumptions,
    KernelPlan,
    Lowered,
    Options,
    PointerArgument,
    ScalarArgument,
    Site,
)
from tile_dsl.backends.rasterization import block_count
from tile_dsl.backends.triton.codegen.accesses import Memory, offset_type, stored_as
from tile_dsl.backends.triton.codegen.expressions import Value
from tile_dsl.backends.triton.codegen.helpers import helpers_for
from tile_dsl.backends.triton.codegen.statements import StatementWriter
from tile_dsl.backends.triton.lanes import Lanes, block_shape, padded
from tile_dsl.backends.triton.passes.control import bound_parallel_loops, remove_jumps, widen_locals
from tile_dsl.backends.triton.passes.deep_matmuls import slice_deep_matmuls
from tile_dsl.backends.triton.passes.descriptors import described_copies, descriptor_argument
from tile_dsl.backends.triton.passes.grid import bind_blocks, running_blocks
from tile_dsl.backends.triton.passes.homes import tiles_in_memory
from tile_dsl.backends.triton.passes.index_checks import assert_indices
from tile_dsl.backends.triton.passes.operands import isolate_operands, least_depth
from tile_dsl.backends.triton.passes.reloads import reload_operands
from tile_dsl.backends.triton.passes.thread_groups import dissolve_thread_groups
from tile_dsl.ir.dtypes import DType, float32, int32
from tile_dsl.ir.errors import Location, Remark, UnsupportedError
from tile_dsl.ir.explicit import AllocateBarriers, ExternalCall, ImportSource, Signal, WarpOperation, at_once
from tile_dsl.ir.expr import (
    ROUNDED_FUNCTIONS,
    Buffer,
    Call,
    Expr,
    Var,
    as_expr,
    cast,
    const,
    contiguous_strides,
    known_int,
)
from tile_dsl.ir.passes import PassRunner
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import Allocate, Assert, Block, Copy, Fill, For, Gemm, Launch, Parallel, Program, Stmt
from tile_dsl.ir.visit import contains, find_all, nodes_of, transform, walk
from tile_dsl.targets.architectures import TENSOR_ROWS, Architecture, architecture_named
from tile_dsl.targets.selection import Target, is_amd
from tile_dsl.transforms.elementwise import as_parallel, gather_patches
from tile_dsl.transforms.masks import peel_masks
from tile_dsl.transforms.scopes import sink_allocations
from tile_dsl.transforms.tidy import simplify_block, tidy

_IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
_LARGEST_BLOCK = 1 << 20  # Triton's limit, in elements
_MOST_THREADS = 1024
_SIGNATURE_TYPES = {"tl.bfloat16": "bf16", "tl.float8e4nv": "fp8e4nv", "tl.float8e5": "fp8e5"}


def lower_program(program: Program, target: Target, assumptions: Assumptions, options: Options) -> Lowered:
    launches = (replace(each, body=transform(each.body, _plainly)) for each in program.launches)
    program = replace(program, launches=tuple(map(dissolve_thread_groups, launches)))
    architecture = architecture_named(target.architecture)
    _check_roundings(program, target)
    _check_block_barriers(program)
    kernels = [
        _Kernel(program, launch, architecture, assumptions, options, f"_{number}" if len(program.launches) > 1 else "")
        for number, launch in enumerate(program.launches)
    ]
    functions = [kernel.text for kernel in kernels]
    table = pprint.pformat({kernel.plan.symbol: kernel.settings for kernel in kernels}, width=120, sort_dicts=False)
    source = "\n\n".join([_IMPORTS, *helpers_for("".join(functions)), *functions, f"KERNELS = {table}\n"])
    # The first site is the program's, for errors of the build.
    sites = (Site(program.location), *(site for kernel in kernels for site in kernel.sites))
    remarks = dict.fromkeys(remark for kernel in kernels for remark in kernel.remarks)
    return Lowered(source, tuple(kernel.plan for kernel in kernels), sites, tuple(remarks))


def _schedule(
    program: Program, launch: Launch, ranges: Ranges, architecture: Architecture, assumptions: Assumptions
) -> tuple[Launch, dict[Buffer, Location | None], set[Var], list[Remark]]:
    """The launch in the statements that the writer takes, the tiles that live in memory, and the loops that reload."""
    remarks: list[Remark] = []
    run = PassRunner("triton", program, launch)
    body = run(gather_patches, launch.body)
    ranges.bind_all(body)
    body = run(assert_indices, run(tidy, body, ranges), ranges)
    body = run(slice_deep_matmuls, body, architecture, assumptions.allow_tf32)
    ranges.bind_all(body)
    body, reloading = run(reload_operands, body, architecture)
    # A branch between two matmuls hides from Triton that one feeds the other. Only warpgroups keep whole rows anyway.
    pipelined = (loop for loop in find_all(body, For) if loop.stages)
    if architecture.has_warpgroups and not any(map(_resists_branches, pipelined)):
        body = run(peel_masks, body, ranges, Uniformity(replace(launch, body=body)))
    described = described_copies(program, body, ranges, assumptions) if architecture.has_triton_tma else set()
    launch = replace(launch, body=run(_as_loops, run(isolate_operands, body), ranges, described))
    launch = run(bound_parallel_loops, launch, ranges, remarks)
    launch = run(remove_jumps, launch)  # its flags and counters are local buffers
    launch = run(widen_locals, launch)
    in_memory = tiles_in_memory(launch, ranges)
    described = {copy for copy in find_all(launch.body, Copy) if copy.destination.buffer not in in_memory}
    if in_memory:
        launch = replace(launch, body=run(_as_loops, run(isolate_operands, launch.body, in_memory), ranges, described))
    for tile, location in in_memory.items():
        message = f"`{tile.name}` is kept in global memory, since this access is no reshaping of it"
        remarks.append(Remark(message, location))
    launch = replace(launch, body=run(sink_allocations, launch.body))
    _check_sizes(launch, in_memory)
    if architecture.has_tcgen05:
        _check_accumulators(launch, architecture.tensor_columns)
    return launch, in_memory, reloading, remarks


def _resists_branches(loop: For) -> bool:
    """Triton does not pipeline a load under a branch.

    Triton 3.6 fails where a branch uses what a pipelined load gave, or comes while two matmuls are in flight.
    """
    is_matmul = [isinstance(stmt, Gemm) for stmt in loop.body if isinstance(stmt, Gemm | Parallel)]
    if (True, True, False) in zip(is_matmul, is_matmul[1:], is_matmul[2:], strict=False):
        return True
    copied = {copy.destination.buffer for copy in find_all(loop.body, Copy) if copy.source.buffer.scope == "global"}
    read = effects(find_all(loop.body, Parallel)).reads
    return any(buffer in copied or buffer.scope == "global" for buffer in read)


def _k_pack(launch: Launch, architecture: Architecture) -> int:
    """Triton 3.6 packs a matmul that is too shallow for it all the same, and then adds every term twice, or fails."""
    matmuls = find_all(launch.body, Gemm)
    fits = all(each.sizes[2] >= architecture.k_pack * least_depth(each.a.buffer.dtype) for each in matmuls)
    return architecture.k_pack if fits else 1


def _check_roundings(program: Program, target: Target) -> None:
    """Only NVIDIA's math library rounds as it is told. The interpreter always rounds to nearest."""
    for stmt in walk(program.launches) if not target.architecture.startswith("sm_") else ():
        names = {node.function for node in nodes_of(stmt) if isinstance(node, Call)} & ROUNDED_FUNCTIONS.keys()
        if any(is_amd(target) or not name.endswith("_rn") for name in names):
            message = f"Triton cannot choose how arithmetic rounds on {target.architecture}."
            raise UnsupportedError(message, stmt.location, "Use the plain operators.")


def _check_block_barriers(program: Program) -> None:
    """Nothing here makes sure that the blocks run at once, so they could hang."""
    for launch in program.launches:
        if launch.has_block_barriers:
            remedy = "Start another T.Kernel where the blocks meet, or use the CUDA or CPU target."
            raise UnsupportedError("Triton has no barriers among blocks.", launch.location, remedy)


def _plainly(stmt: Stmt) -> Stmt | Block:
    """Copies and matmuls end at once here; barriers by hand and imported source have no meaning."""
    if isinstance(stmt, WarpOperation):
        raise UnsupportedError(
            "Triton has no warp operations.", stmt.location, "Use tile reductions, or the CUDA target."
        )
    if isinstance(stmt, Signal | AllocateBarriers | ImportSource | ExternalCall):
        what = "imported source" if isinstance(stmt, ImportSource | ExternalCall) else "barriers between thread groups"
        remedy = "Write the kernel with T.Pipelined and tile operations, or use the CUDA or CPU target."
        raise UnsupportedError(f"Triton has no {what}.", stmt.location, remedy)
    return at_once(stmt)


def _as_loops(body: Block, ranges: Ranges, kept: set[Copy]) -> Block:
    def rule(stmt: Stmt) -> Stmt:
        return as_parallel(stmt) if isinstance(stmt, Copy | Fill) and stmt not in kept else stmt

    body = transform(body, rule)
    ranges.bind_all(body)
    return simplify_block(body, ranges)


def _check_sizes(launch: Launch, in_memory: dict[Buffer, Location | None]) -> None:
    for stmt in walk(launch.body):
        shape: tuple[int, ...] = ()
        if isinstance(stmt, Parallel):
            shape = tuple(map(padded, Lanes.of(stmt).extents.values()))
        elif isinstance(stmt, Allocate) and stmt.buffer not in in_memory:
            shape = block_shape(stmt.buffer)
        if math.prod(shape) > _LARGEST_BLOCK:
            message = f"this makes a Triton block of shape {shape}; the limit is {_LARGEST_BLOCK} elements"
            raise UnsupportedError(message, stmt.location or launch.location, "use smaller tiles")


def _check_accumulators(launch: Launch, most: int) -> None:
    """Triton 3.6 fails an assertion on one that is too large by itself. Their sum is checked after compiling."""
    for matmul in find_all(launch.body, Gemm):
        if (columns := math.prod(block_shape(matmul.c.buffer)) // TENSOR_ROWS) > most:
            message = f"`{matmul.c.buffer.name}` needs {columns} columns of tensor memory, and there are {most}"
            raise UnsupportedError(message, matmul.location, "use a smaller accumulator")


class _Kernel:
    """One launch as a Triton function."""

    def __init__(
        self,
        program: Program,
        launch: Launch,
        architecture: Architecture,
        assumptions: Assumptions,
        options: Options,
        suffix: str,
    ) -> None:
        ranges = Ranges.of(program, launch)
        launch, in_memory, reloading, remarks = _schedule(program, launch, ranges, architecture, assumptions)
        self._program, self._assumptions = program, assumptions
        self._writer = writer = StatementWriter(launch, ranges, architecture, options.fast_math, assumptions.allow_tf32)
        writer.reloading = reloading
        self._parameters: dict[str, tuple[str, Argument]] = {}
        self._multiples: dict[str, int] = {}
        self._likely_multiples: dict[str, int] = {}
        symbol = writer.fresh_name(identifier(f"{program.name}_kernel") + suffix)
        self._declare_scalars()
        self._declare_tensors(effects(launch.body).touched)
        scratch = self._write_body(launch, list(in_memory))
        lines = [f"    {name} = {text}" for (_, text), name in writer.numberings.items()]
        body = "\n".join(writer.lines)
        used = set(re.findall(r"\w+", body))
        body = "\n".join([*(line for line in lines if line.split()[0] in used), body])
        for (tensor, box), name in writer.descriptors.items():
            kind = f"tensordesc<{self._signature_type(tensor.dtype)}{list(box)}>"
            self._parameters[name] = kind, descriptor_argument(program, tensor, box)
        parameters = {name: entry for name, entry in self._parameters.items() if name in used}
        names = [*parameters, *scratch, *(f"{name}: tl.constexpr" for name in writer.stages)]
        self.text = f"@triton.jit\ndef {symbol}({', '.join(names)}):\n{body}\n"
        warps = min(max(padded(launch.threads + 1) // 2 // architecture.wave, 1), _MOST_THREADS // architecture.wave)
        self.settings: dict[str, Any] = {
            "signature": {name: kind for name, (kind, _) in (parameters | scratch).items()},
            "multiples": {name: factor for name, factor in self._multiples.items() if name in used},
            "likely_multiples": {name: factor for name, factor in self._likely_multiples.items() if name in used},
            "small_tensors": [name for name in self._small_tensors(launch) if name in used],
            "scratch_bytes": [size for _, size in scratch.values()],
            "stages": writer.stages,
            "num_warps": warps,
            "k_pack": _k_pack(launch, architecture),
            "fast_math": options.fast_math,
            "debug": contains(launch.body, Assert),
        }
        grid = block_count(launch), as_expr(1), as_expr(1)
        arguments = tuple(argument for _, argument in parameters.values())
        self.plan = KernelPlan(symbol, grid, warps * architecture.wave, 0, arguments)
        self.sites, self.remarks = writer.sites, remarks + writer.remarks

    def _small_tensors(self, launch: Launch) -> list[str]:
        """Those promised to be in reach of AMD's buffer instructions. Atomics are left to Triton's proofs."""
        if not self._writer.architecture.is_amd or self._assumptions.wide:
            return []
        memory = self._writer.memory
        reached = memory.keys() - effects(launch.body).updates
        return [memory[tensor].pointer for tensor in self._program.tensors if tensor in reached]

    def _signature_type(self, dtype: DType) -> str:
        name = self._writer.type_name(stored_as(dtype))
        return _SIGNATURE_TYPES.get(name) or re.sub(r"tl\.(?:(u)int|(i)nt|float)", lambda m: m[1] or m[2] or "fp", name)

    def _declare_scalars(self) -> None:
        program, writer = self._program, self._writer
        for var in dict.fromkeys(var for var in (*program.parameters, *program.symbols) if isinstance(var, Var)):
            name = writer.fresh_name(var.name)
            passed = var.dtype if var.dtype.bits >= 32 else float32 if var.dtype.is_float else int32
            argument = ScalarArgument(var if var.dtype.is_float else cast(var, passed))
            self._parameters[name] = self._signature_type(passed), argument
            writer.values[var] = writer.convert(Value(name), passed, var.dtype)

    def _declare_tensors(self, touched: frozenset[Buffer]) -> None:
        """Triton moves 16 bytes at a time where it knows that addresses and masks change only at multiples of that."""
        writer, scalars = self._writer, self._parameters
        self._parameters = {}
        for number, (tensor, is_aligned) in enumerate(
            zip(self._program.tensors, self._assumptions.aligned, strict=True)
        ):
            if tensor not in touched:
                continue
            name, strides = writer.fresh_name(tensor.name), list(tensor.strides)
            self._parameters[name] = "*" + self._signature_type(tensor.dtype), PointerArgument(number)
            if is_aligned and strides:
                self._multiples[name] = 16
                if known_int(strides[-1]) is None:
                    strides[-1] = const(1, strides[-1].dtype)
                for stride in strides[:-1]:
                    self._note_multiple(self._multiples, stride, tensor)
                self._note_multiple(self._likely_multiples, tensor.shape[-1], tensor)
            writer.memory[tensor] = Memory(name, tuple(strides), offset_type(self._assumptions.wide))
        self._parameters |= scalars
        self._likely_multiples = {
            name: factor for name, factor in self._likely_multiples.items() if self._multiples.get(name, 1) < factor
        }

    def _note_multiple(self, table: dict[str, int], size: Expr, tensor: Buffer) -> None:
        if isinstance(size, Var):
            name = self._writer.values[size].text
            table[name] = max(table.get(name, 1), 16 // tensor.dtype.bytes)

    def _write_body(self, launch: Launch, in_memory: list[Buffer]) -> dict[str, tuple[str, int]]:
        """Returns the type of each scratch parameter, and its bytes for one program.

        A kernel with scratch memory loops over the blocks, so that a large grid needs no more of it than a small one.
        """
        writer, number = self._writer, Var("program")
        scratch = {}
        for tile in in_memory:
            parameter, pointer = writer.fresh_name(f"{tile.name}_scratch"), writer.fresh_name(tile.name)
            size = -(-tile.size // 16) * 16
            scratch[parameter] = "*" + self._signature_type(tile.dtype), size * tile.dtype.bytes
            self._multiples[parameter] = 16
            writer.line(f"{pointer} = {parameter} + tl.program_id(0).to(tl.int64) * {size}")
            writer.memory[tile] = Memory(pointer, contiguous_strides(tile.shape), int32)
        body = (*bind_blocks(launch, number, writer.architecture), *launch.body)
        writer.values[launch.thread] = writer.constant(const(0, launch.thread.dtype))
        with writer.over(Lanes.of(launch)):
            if scratch:
                writer.values[number] = Value(writer.fresh_name(number.name))
                count = writer.part(running_blocks(launch))
                with writer.suite(
                    f"for {writer.values[number]} in tl.range(tl.program_id(0), {count}, tl.num_programs(0))"
                ):
                    writer.statements(body)
                    writer.barrier()
            else:
                writer.values[number] = writer.named(number.name, Value("tl.program_id(0)"))
                writer.statements(body)
        return scratch
