"""The back end's entry points. They import Triton only when they need it.

A build is the generated source itself. Triton keeps the binaries, in a folder of our cache.
"""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable
from typing import Any

from tile_dsl.backends.interface import Assumptions, Built, Lowered, Options, Site
from tile_dsl.backends.triton.resources import Usage
from tile_dsl.ir.errors import TileError
from tile_dsl.ir.stmt import Program
from tile_dsl.targets.architectures import INTERPRETER, architecture_named
from tile_dsl.targets.selection import Target


def generate(program: Program, target: Target, assumptions: Assumptions, options: Options) -> Lowered:
    from tile_dsl.backends.triton.pipeline import lower_program

    return lower_program(program, target, assumptions, options)


def build(lowered: Lowered, target: Target, options: Options) -> Built:
    if target.architecture == INTERPRETER:
        return Built(lowered.source.encode())
    from tile_dsl.backends.triton.compiling import Module

    module = Module(lowered.source, architecture_named(target.architecture), lowered.sites[0].location)
    return Built(lowered.source.encode(), tuple(remark for name in module.kernels for remark in module.remarks(name)))


def load(
    binary: bytes, machine: Target, ordinal: int, sites: tuple[Site, ...]
) -> Callable[[str, int, list[Any]], None]:
    """What launches the kernels of a build: it takes a kernel's name, its number of blocks and its arguments."""
    if machine.architecture == INTERPRETER:
        from tile_dsl.backends.triton.interpreting import InterpretedModule

        return InterpretedModule(binary.decode(), sites)
    from tile_dsl.backends.triton.launching import GpuModule

    return GpuModule(binary.decode(), architecture_named(machine.architecture), ordinal, sites[0].location)


def assembly(lowered: Lowered, target: Target, options: Options, form: str | None = None) -> str:
    """`form` is "amdgcn" on AMD and "ptx" on NVIDIA by default; also "ttir", "ttgir", "llir", and on NVIDIA "sass"."""
    if target.architecture == INTERPRETER:
        remedy = 'name an architecture, as in "hip:gfx942" or "triton:sm_90a"'
        raise TileError("Triton's interpreter runs the source, so there is no assembly", remedy=remedy)
    architecture = architecture_named(target.architecture)
    forms = ("amdgcn", "ttir", "ttgir", "llir") if architecture.is_amd else ("ptx", "sass", "ttir", "ttgir", "llir")
    if form not in (None, *forms):
        raise TileError(f"a kernel for {target} has no {form!r} form", remedy=f"use one of {', '.join(forms)}")
    toolchain(target)
    from tile_dsl.backends.triton.compiling import Module

    module = Module(lowered.source, architecture, lowered.sites[0].location)
    return "\n".join(module.compiled(name).asm[form or forms[0]] for name in module.kernels)


def usage(lowered: Lowered, target: Target) -> dict[str, Usage]:
    """Of each kernel, on an NVIDIA GPU."""
    from tile_dsl.backends.triton.compiling import Module

    module = Module(lowered.source, architecture_named(target.architecture), lowered.sites[0].location)
    return {name: module.usage(name) for name in module.kernels}


def toolchain(target: Target) -> str:
    found = importlib.util.find_spec("triton")
    if found is None or found.origin is None:
        raise TileError(
            f"the target {target} needs Triton, which is not installed",
            remedy='run: pip install "tile-ops[triton]"; a ROCm or CUDA build of torch brings its own',
        )
    status = os.stat(found.origin)
    return f"{found.origin} {status.st_size} {status.st_mtime_ns}"
