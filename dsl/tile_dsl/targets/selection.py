"""Which back end and architecture a call uses."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from tile_dsl.ir.errors import TileError, UnsupportedError
from tile_dsl.targets.architectures import INTERPRETER, Architecture, architecture_named, has_tcgen05
from tile_dsl.targets.triton_support import triton_shortfall

_OLDEST_CAPABILITY = 80
_EMULATED_BY_DEFAULT = "sm_90a"
_CHOICES = (
    'use "auto", "cpu", "cuda", "emulator", "hip" or "triton"; '
    'all but "cpu" may name an architecture, as in "cuda:sm_90a" or "hip:gfx942"'
)


@dataclass(frozen=True)
class Target:
    """`kind` names a back end, or is "hip"; `architecture` is such as "sm_90a" or "gfx942", and empty for "cpu".

    The kind "auto" is a GPU's default. It survives `resolve_target` only where each build chooses its own back end.
    """

    kind: str
    architecture: str = ""

    def __str__(self) -> str:
        return f"{self.kind}:{self.architecture}" if self.architecture else self.kind


def is_amd(target: Target) -> bool:
    return target.architecture.startswith("gfx")


def spelt(name: Any) -> str:
    """TileLang's targets are `{"kind": "cuda", "arch": "sm_90"}` and "cuda -arch=sm_90"; its CPU is "llvm" or "c"."""
    if isinstance(name, Mapping):
        kind, architecture = name.get("kind"), name.get("arch") or name.get("mcpu")
    elif match := re.fullmatch(r"(\w+) +--?(?:arch|mcpu)=(\w+)", str(name)):
        kind, architecture = match.groups()
    else:
        kind, architecture = name, None
    kind = {"llvm": "cpu", "c": "cpu", "rocm": "hip"}.get(str(kind), str(kind))
    return f"{kind}:{architecture}" if architecture and kind != "cpu" else kind


def parse_target(name: Any, origin: str = "target") -> Target | None:
    """The target that `name` stands for, or None when it leaves the choice to the tensors."""
    if name is None or (name := spelt(name)) in ("", "auto"):
        return None
    if match := re.fullmatch(
        rf"(hip|triton)(?::(gfx[0-9a-f]+)(?::\w+[+-])*)?|triton:({INTERPRETER})", str(name).strip()
    ):
        return Target(match[1] or "triton", match[2] or match[3] or "")
    match = re.fullmatch(r"cpu|(auto|cuda|emulator|triton)(?::sm_(\d{2,3})a?)?", str(name).strip())
    if not match:
        raise TileError(f"{origin} is {name!r}, which is not a known target", remedy=_CHOICES)
    return Target(match[1] or "cpu", _architecture(int(match[2])) if match[2] else "")


def requested_target(explicit: str | Target | None) -> Target | None:
    """`explicit`, else TILE_TARGET. A bare "cuda" still lets the variable name an architecture or the emulator."""
    target = parse_target(explicit)
    if target is not None and target not in (Target("cuda"), Target("hip")):
        return target
    override = parse_target(os.environ.get("TILE_TARGET"), "TILE_TARGET")
    if target and override and override.kind == "auto":
        return Target("cuda", override.architecture)
    return target if target and (override is None or override.kind == "cpu") else override


def device_type(target: Target, device: torch.device | None = None) -> str:
    """The kind of torch device whose tensors `target` takes. Triton and "auto" take both, and follow `device`."""
    if target.kind in ("triton", "auto") and target.architecture != INTERPRETER:
        return "cuda" if (torch.cuda.is_available() if device is None else device.type != "cpu") else "cpu"
    return "cuda" if target.kind in ("cuda", "hip") else "cpu"  # a ROCm build of torch calls its GPUs "cuda" too


def resolve_target(explicit: str | Target | None, device: torch.device | None = None) -> Target:
    """The complete target for tensors on `device`. With no device, a GPU is preferred if there is one."""
    target = requested_target(explicit)
    if target is None:
        kind = device.type if device is not None else "cuda" if torch.cuda.is_available() else "cpu"
        if kind not in ("cpu", "cuda"):
            raise UnsupportedError(f"there is no back end for {kind} tensors", remedy="use a CPU or a CUDA device")
        target = Target(kind) if kind == "cpu" else gpu_target(gpu_ordinal(device))
        target = Target("auto", target.architecture) if target.kind == "cuda" else target
    if target.kind == "auto" and (not has_tcgen05(target.architecture) or triton_shortfall(target.architecture)):
        return Target("emulator" if device is not None and device.type == "cpu" else "cuda", target.architecture)
    if target.architecture or target.kind == "cpu":
        return target
    if target.kind == "emulator":
        return Target("emulator", _EMULATED_BY_DEFAULT)
    return machine_for(target, device)


def default_device(explicit: str | Target | None) -> torch.device:
    """Where a call with no tensor runs."""
    is_gpu = device_type(resolve_target(explicit)) == "cuda"
    return torch.device("cuda", gpu_ordinal(None)) if is_gpu else torch.device("cpu")


def machine_for(target: Target, device: torch.device | None) -> Target:
    """What would run the code of a CUDA, HIP, Triton or "auto" `target`, for tensors on `device`."""
    if device_type(target, device) == "cpu":
        return Target("emulator", target.architecture) if target.kind == "auto" else Target("triton", INTERPRETER)
    machine = gpu_target(gpu_ordinal(device))
    if target.kind == "hip" and machine.kind != "hip":
        raise TileError(
            "the target is hip, but this build of torch is for NVIDIA GPUs",
            remedy='use "triton" to run the same code on this GPU; to only compile, name an architecture',
        )
    return Target("triton", machine.architecture) if (target.kind, machine.kind) == ("triton", "cuda") else machine


def triton_architecture(target: Target) -> Architecture | None:
    """What the GPU of a complete HIP or Triton target offers, for choosing tiles; None for any other target."""
    return architecture_named(target.architecture) if target.kind in ("hip", "triton") else None


def gpu_ordinal(device: torch.device | None) -> int:
    """The index of `device` if it names a GPU, else that of torch's current one."""
    if device is not None and device.type == "cuda" and device.index is not None:
        return device.index
    if not torch.cuda.is_available():
        raise TileError(
            "the target is cuda, but torch sees no GPU",
            remedy='run on "emulator" or "cpu"; to only compile, name an architecture, as in "cuda:sm_90a"',
        )
    return torch.cuda.current_device()


@cache
def gpu_target(ordinal: int) -> Target:
    if torch.version.hip:
        # The name comes with the GPU's features, as in "gfx942:sramecc+:xnack-".
        return Target("hip", torch.cuda.get_device_properties(ordinal).gcnArchName.split(":")[0])
    major, minor = torch.cuda.get_device_capability(ordinal)
    return Target("cuda", _architecture(10 * major + minor))


def check_runs_on(target: Target, machine: Target) -> None:
    """Code for an older architecture can be built for a newer GPU, except where it uses Hopper's own instructions."""
    if machine.architecture in (INTERPRETER, target.architecture):
        return
    has_amd = is_amd(target) or is_amd(machine)
    if has_amd or _capability(target) > _capability(machine) or target.architecture.endswith("a"):
        raise TileError(
            f"the target is {target}, which cannot run on this {machine.architecture} GPU",
            remedy='leave the architecture out, or run on "emulator"',
        )


def _capability(target: Target) -> int:
    return int(target.architecture.removeprefix("sm_").removesuffix("a"))


def _architecture(capability: int) -> str:
    if capability < _OLDEST_CAPABILITY:
        raise UnsupportedError(
            f"sm_{capability} is too old: the CUDA back end needs sm_{_OLDEST_CAPABILITY} or later",
            remedy="use a newer GPU, or CPU tensors",
        )
    return "sm_90a" if capability == 90 else f"sm_{capability}"
