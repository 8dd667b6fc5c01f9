"""What the launcher needs in order to run a program on one device: an allocator, and loaded builds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tile_dsl.backends import triton
from tile_dsl.backends.interface import Assumptions, Site
from tile_dsl.backends.temporary import temporary_folder
from tile_dsl.compat import dispatcher
from tile_dsl.ir.dtypes import float32
from tile_dsl.ir.errors import TileError
from tile_dsl.ir.expr import as_int, known_int
from tile_dsl.ir.linear import factored
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import Gemm, Program
from tile_dsl.ir.visit import walk
from tile_dsl.runtime import _launcher, precompilation
from tile_dsl.runtime.backend_choice import multiplies
from tile_dsl.runtime.compilation import Artifact, Compiler
from tile_dsl.runtime.waiting import blocks_may_wait
from tile_dsl.targets import selection
from tile_dsl.targets.selection import Target, is_amd

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
Run = Callable[[str, int, list[Any]], None]

# Binaries are never unloaded, so each is loaded once for the process, however many kernel objects come and go.
_host_libraries: dict[str, _launcher.HostLibrary] = {}
_cuda_modules: dict[tuple[str, int], _launcher.CudaModule] = {}


class Placement:
    """`tensor` is the first tensor argument, if there is one; `Program.tensors[index]` is its parameter."""

    def __init__(self, compiler: Compiler, explicit: Target | None, tensor: torch.Tensor | None, index: int) -> None:
        self._compiler = compiler
        program = compiler.program
        device = None if tensor is None else tensor.device
        requested = selection.requested_target(explicit)
        if device is not None and requested is not None and device.type != selection.device_type(requested, device):
            parameter, needed = program.tensors[index], selection.device_type(requested, device)
            raise TileError(
                f"{program.name}: `{parameter.name}` is on {device}, but the target {requested} takes {needed} tensors",
                parameter.location or program.location,
                f'move the tensors with .to("{needed}"), or leave `target=` and TILE_TARGET unset',
            )
        self._target = self._machine = selection.resolve_target(explicit, device)
        self.ordinal = -1
        if selection.device_type(self._target, device) == "cuda":
            self.ordinal = selection.gpu_ordinal(device)
        if self._target.kind in ("auto", "cuda", "hip", "triton"):
            self._machine = selection.machine_for(self._target, device)
            selection.check_runs_on(self._target, self._machine)
        if self._target.kind == "auto" and not multiplies(program):  # so that the tuner can estimate it
            self._target = Target(self._machine.kind, self._target.architecture)
        self.allocate = allocator_for(self.ordinal)
        self.allows_tf32 = torch_allows_tf32 if can_use_tf32(program, self._target) else None
        self.counts_bytes = is_amd(self._target)

    def needs_long_indices(self, *slots: int) -> bool:
        return self._compiler.integers.needs_long_indices(self._compiler.encoder.values(slots))

    def load(self, aligned: tuple[bool, ...], *facts: bool) -> _launcher.Build | None:
        """Takes the fields of `Assumptions`. None during precompilation."""
        wanted = (
            self._target,
            _with_views(self._compiler.program, Assumptions(aligned, *facts)),
            self._machine,
        )
        if listener := precompilation.current.listener:
            listener(precompilation.Need(self._compiler, *wanted))
            return None
        artifact = self._compiler.compile(*wanted)
        program, machine = self._compiler.program, artifact.machine
        launches = list(zip(artifact.kernels, program.launches, strict=True))
        waiting = {kernel["symbol"] for kernel, launch in launches if self.ordinal >= 0 and blocks_may_wait(launch)}
        together = {kernel["symbol"] for kernel, launch in launches if self.ordinal >= 0 and launch.is_cooperative}
        if machine.kind in ("hip", "triton"):
            run = triton.load(artifact.binary, machine, self.ordinal, artifact.sites)
            if together:
                run = partial(_run_together, run, together, program, self.ordinal)
            if waiting and not is_amd(machine):
                run = partial(_run_if_room, run, waiting, program, self.ordinal)
            return _launcher.PythonBuild(artifact.kernels, run)
        if machine.kind != "cuda":
            report = partial(_report_fault, program, artifact.sites)
            return _launcher.HostBuild(_host_library(artifact), artifact.kernels, machine.kind != "cpu", report)
        key = artifact.identity, self.ordinal
        if key not in _cuda_modules:
            _cuda_modules.setdefault(key, _launcher.CudaModule(artifact.binary, self.ordinal))
        kernels = [
            {**kernel, "waits": kernel["symbol"] in waiting, "is_cooperative": kernel["symbol"] in together}
            for kernel in artifact.kernels
        ]
        return _launcher.CudaBuild(_cuda_modules[key], kernels, dispatcher.stream_getter(), program.location)


def _run_if_room(
    run: Run, waiting: set[str], program: Program, ordinal: int, symbol: str, blocks: int, arguments: list[Any]
) -> None:
    if symbol in waiting:
        stream = dispatcher.stream_getter()(ordinal)
        _launcher.check_room(ordinal, stream, program.name, blocks, program.location)
    run(symbol, blocks, arguments)


def _run_together(
    run: Run, together: set[str], program: Program, ordinal: int, symbol: str, blocks: int, arguments: list[Any]
) -> None:
    """Triton does not say how many blocks fit a multiprocessor, so only one is counted on."""
    if symbol in together and blocks > (room := torch.cuda.get_device_properties(ordinal).multi_processor_count):
        message = f"{program.name} has {blocks} blocks that meet at T.sync_grid, but only {room} surely run at once"
        raise TileError(message, program.location, f"launch at most {room} blocks, and loop over the rest of the work")
    run(symbol, blocks, arguments)


def _with_views(program: Program, seen: Assumptions) -> Assumptions:
    """Extends what the launcher saw of the operands to their views, which are contiguous and no larger."""
    aligned, wide = list(seen.aligned), seen.wide
    for view in program.views:
        tensor, base = view.buffer, view.base
        sizes = [known_int(size) for size in tensor.shape]
        strides = [stride for stride in tensor.strides if known_int(stride) is None]
        if view.is_absolute or base is None:
            aligned.append(not strides and tensor.dtype.bytes * as_int(tensor.strides[0]) == 16)
            wide = True
            continue
        promised = list(map(factored, base.strides[:-1])) if tensor.dtype.bits == base.dtype.bits else []
        unit = 16 // tensor.dtype.bytes
        fits = all(factored(stride) in promised or Ranges().is_multiple(stride, unit) for stride in strides)
        aligned.append(seen.aligned[program.operands.index(base)] and fits and 0 not in sizes)
        wide |= tensor.dtype.bits < base.dtype.bits and (None in sizes or tensor.size >= 2**31)
    return replace(seen, aligned=tuple(aligned), wide=wide or seen.long_indices)


def can_use_tf32(program: Program, target: Target) -> bool:
    gemms = (stmt for stmt in walk(program.launches) if isinstance(stmt, Gemm))
    return target.kind != "cpu" and any(gemm.a.buffer.dtype == float32 for gemm in gemms)


def torch_allows_tf32() -> bool:
    # This follows all of torch's switches, while `allow_tf32` raises once the old and the new ones are mixed.
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def allocator_for(ordinal: int) -> Allocator:
    device = torch.device("cpu") if ordinal < 0 else torch.device("cuda", ordinal)
    direct = dispatcher.direct_allocator(device.type)
    if direct is not None and (ordinal < 0 or torch.cuda.device_count() == 1):
        return direct
    return lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=device)


def _host_library(artifact: Artifact) -> _launcher.HostLibrary:
    """Loads a private copy, so that nothing done to the cache later can change code that is running."""
    if artifact.identity not in _host_libraries:
        with temporary_folder("load") as folder:
            path = folder / f"tile-{artifact.identity[:16]}.so"
            path.write_bytes(artifact.binary)
            _host_libraries[artifact.identity] = _launcher.HostLibrary(str(path))
    return _host_libraries[artifact.identity]


def _report_fault(program: Program, sites: tuple[Site, ...], fault: bytes, remedy: bytes, at: int, other: int) -> None:
    site, other_site = (sites[index] if 0 <= index < len(sites) else Site(None) for index in (at, other))
    message = fault.decode(errors="replace")
    buffer = site.buffer or other_site.buffer
    if buffer and f"`{buffer}`" not in message:
        message = f"`{buffer}`: {message}"
    if other_site.location:
        message += f"\nThe other access:\n{other_site.location.excerpt()}\nThis access:"
    raise TileError(message, site.location or program.location, remedy.decode(errors="replace") or None)
