"""Compiles generated CUDA source against the twins in `csrc/emulator`."""

from __future__ import annotations

import re
from dataclasses import replace

from tile_dsl.analysis.effects import effects
from tile_dsl.backends import host_compiler
from tile_dsl.backends.emulator.machine import machine_object
from tile_dsl.backends.interface import Assumptions, Built, KernelPlan, Lowered, Options
from tile_dsl.backends.temporary import temporary_folder
from tile_dsl.ir.errors import InternalError, TileError, UnsupportedError
from tile_dsl.ir.stmt import Launch, Program
from tile_dsl.targets.selection import Target

_DEFAULT_ARCHITECTURE = "sm_90a"

# CUDA's limit on a thread's local memory, which the fibers' stacks are sized for.
_MAX_FRAME_BYTES = 512 << 10

# The machine does the heavy work, so kernels are built for a short compile.
_FLAGS = ("-O1", f"-Werror=frame-larger-than={_MAX_FRAME_BYTES}")

# "emulator/device.h" stands in for both.
_REPLACED_HEADERS = ("cuda/device.cuh", "wgmma_shapes.cuh")

_KERNEL = re.compile(r"^\s*TILE_KERNEL\((?P<bounds>.*?)\)\s+(?P<name>\w+)\(", re.MULTILINE)

# Calls of the wrappers that the twins declare only for some architectures, and which architectures those are.
_LIMITED_WRAPPERS = (
    (r"Wgmma|wgmma_\w+|descriptor", range(90, 91)),
    (r"tma_\w+|mbarrier_\w*expect|mbarrier_wait|fence_proxy_\w+", range(90, 1000)),
    (r"store_matrices|elect|\w+_registers|\w+_grid", range(90, 1000)),
    (r"mma|load_matrices|copy_async\w*", range(80, 1000)),
)

_ENTRY = """
extern "C" __attribute__((visibility("default"))) int {name}_launch(tile::HostLaunch* launch) {{
  const auto body = [](void** arguments) {{ tile::emulator::call(kernels::{name}, arguments); }};
  return tile::emulator::launch(launch, {{body, TILE_ARCHITECTURE, {bounds}, {{{facts}}}}});
}}
"""


def generate(program: Program, target: Target, assumptions: Assumptions, options: Options) -> Lowered:
    from tile_dsl.backends import cuda  # a cache hit does not need it

    lowered = cuda.generate(program, Target("cuda", target.architecture or _DEFAULT_ARCHITECTURE), assumptions, options)
    pairs = zip(program.launches, lowered.kernels, strict=True)
    facts = ((f"{plan.symbol}.facts", _facts(program, launch, plan, lowered)) for launch, plan in pairs)
    return replace(lowered, headers=(*lowered.headers, *facts))


def _facts(program: Program, launch: Launch, plan: KernelPlan, lowered: Lowered) -> str:
    """The fields of `Facts` in "emulator/machine.h"."""
    changed = {program.owner(buffer) for buffer in effects(launch.body).changed}
    read_only = sum(1 << index for index, tensor in enumerate(program.operands[:64]) if tensor not in changed)
    return f"{read_only}ull, {plan.overlaps:d}, {'fence_memory' in lowered.source:d}"


def build(lowered: Lowered, target: Target, options: Options) -> Built:
    """The user's `compile_flags` are for NVRTC, and do not reach the host's compiler."""
    with temporary_folder("machine") as folder:
        machine = folder / "machine.o"
        machine.write_bytes(machine_object(toolchain(target)))
        source = _host_source(lowered, target)
        try:
            return Built(host_compiler.build_library(source, _host_headers(lowered), (*_FLAGS, str(machine))))
        except TileError as error:
            _refuse_missing_wrapper(lowered, target)
            if "[-Werror=frame-larger-than=]" not in error.message:
                raise
            raise UnsupportedError(
                f"each thread needs more than the {_MAX_FRAME_BYTES >> 10} KiB of local memory that CUDA allows",
                next((site.location for site in lowered.sites if site.location), None),
                "use smaller fragments and local arrays, or more threads",
            ) from None


def assembly(lowered: Lowered, target: Target, options: Options, form: str | None = None) -> str:
    if form is not None:
        raise TileError(
            f"the emulator has only the host's assembly, not {form!r}",
            remedy=f"set TILE_TARGET=cuda:{target.architecture or _DEFAULT_ARCHITECTURE}, which needs no GPU for this",
        )
    return host_compiler.assembly(_host_source(lowered, target), _host_headers(lowered), _FLAGS)


def toolchain(target: Target) -> str:
    return host_compiler.identity()


def _capability(target: Target) -> int:
    return int(re.sub(r"\D", "", target.architecture or _DEFAULT_ARCHITECTURE))


def _refuse_missing_wrapper(lowered: Lowered, target: Target) -> None:
    """Puts a failed build into words, if this is why it failed."""
    for names, capabilities in _LIMITED_WRAPPERS:
        call = re.search(rf"\b(?:{names})(?=[(<])", lowered.source)
        if call and _capability(target) not in capabilities:
            raise InternalError(
                f"the kernel uses `{call[0]}`, which {target.architecture} does not have",
                next((site.location for site in lowered.sites if site.location), None),
            ) from None


def _host_source(lowered: Lowered, target: Target) -> str:
    imported = (
        '#include "common/imported.h"\n' if "common/imported.h" in lowered.source else ""
    )  # not inside the namespace
    headers, kernels = dict(lowered.headers), (match.groupdict() for match in _KERNEL.finditer(lowered.source))
    return (
        f'#define TILE_ARCHITECTURE {_capability(target)}\n#include "emulator/device.h"\n{imported}'
        f'namespace kernels {{\n#line 1 "kernel.cu"\n{lowered.source}\n'
        + "".join(_ENTRY.format(**kernel, facts=headers.get(f"{kernel['name']}.facts", "")) for kernel in kernels)
        + "}\n"
    )


def _host_headers(lowered: Lowered) -> list[tuple[str, str]]:
    return list((dict(lowered.headers) | dict.fromkeys(_REPLACED_HEADERS, "")).items())
