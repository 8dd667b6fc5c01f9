"""Questions about the device and the target. With no GPU, the answers are the emulator's."""

from __future__ import annotations

from typing import Any

import torch

from tile_dsl.runtime.precompilation import usable_cores as get_available_cpu_count  # noqa: F401
from tile_dsl.targets.architectures import Architecture, architecture_named
from tile_dsl.targets.machines import multiprocessors
from tile_dsl.targets.selection import Target, gpu_target, is_amd, resolve_target

_UNITS = {"bytes": 1, "kb": 2**10, "mb": 2**20}
_STATIC_SHARED_BYTES, _REGISTERS = 48 * 2**10, 2**16


def get_current_device() -> Any:
    """The ordinal of the current GPU, or "cpu"."""
    return torch.cuda.current_device() if torch.cuda.is_available() else "cpu"


def device_synchronize(device: Any = None) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize(device)


def determine_target(target: Any = "auto", return_object: bool = False) -> Any:
    """The kind of target that a call would use, such as "cuda"; or all of it."""
    found = resolve_target(target)
    return found if return_object else "cuda" if found.kind == "auto" else found.kind


def _architecture(target: Any) -> str:
    return resolve_target(target).architecture


def _capability(target: Any) -> int:
    name = _architecture(target)
    return int(name[3:].rstrip("a")) if name.startswith("sm_") else 0


def check_cuda_availability() -> bool:
    return torch.cuda.is_available() and not torch.version.hip


def check_hip_availability() -> bool:
    return torch.cuda.is_available() and bool(torch.version.hip)


def target_is_cuda(target: Any) -> bool:
    return _capability(target) > 0


def target_is_hip(target: Any) -> bool:
    return is_amd(resolve_target(target))


def target_is_cdna(target: Any) -> bool:
    return _architecture(target).startswith("gfx9")


def target_is_gfx950(target: Any) -> bool:
    return _architecture(target) == "gfx950"


def _between(first: int, end: int) -> Any:
    return lambda target, is_m16n8=False: first <= _capability(target) < end


target_is_volta, target_is_turing, target_is_ampere = _between(70, 75), _between(75, 80), _between(80, 90)
target_is_hopper, target_is_sm100, target_is_sm120 = _between(90, 100), _between(100, 120), _between(120, 130)
target_has_async_copy = target_has_ldmatrix = _between(80, 1000)
target_has_stmatrix = target_has_bulk_copy = _between(90, 1000)


def _gpu(device_id: int = 0) -> Architecture:
    target: Target = gpu_target(device_id) if torch.cuda.is_available() else resolve_target(None)
    return architecture_named(target.architecture or resolve_target("emulator").architecture)


def get_num_sms(device_id: int = 0) -> int:
    return multiprocessors(device_id)


def get_cuda_device_properties(device_id: int = 0) -> Any:
    return torch.cuda.get_device_properties(device_id) if torch.cuda.is_available() else None


def get_device_name(device_id: int = 0) -> str | None:
    return torch.cuda.get_device_name(device_id) if torch.cuda.is_available() else None


def get_shared_memory_per_block(device_id: int = 0, format: str = "bytes") -> int:
    """What a block gets without asking for more. Our kernels always ask."""
    return _STATIC_SHARED_BYTES // _UNITS[format]


def get_max_dynamic_shared_size_bytes(device_id: int = 0, format: str = "bytes") -> int:
    return _gpu(device_id).shared_bytes // _UNITS[format]


def get_registers_per_block(device_id: int = 0) -> int:
    return _REGISTERS


class CUDA:
    """A GPU, for `Analyzer` and the tile templates."""

    def __init__(self, target: Any = "cuda") -> None:
        is_named = target not in ("auto", "cuda", "hip") or torch.cuda.is_available()
        self.target = resolve_target(target if is_named else None)
        gpu = architecture_named(self.target.architecture) if self.target.architecture else _gpu()
        self.name, self.sm_version = gpu.name, _capability(f"cuda:{gpu.name}") if gpu.name.startswith("sm_") else 0
        self.compute_capability, self.compute_max_core = str(self.sm_version or ""), multiprocessors()
        self.smem_cap, self.max_smem_usage, self.reg_cap = _STATIC_SHARED_BYTES, gpu.shared_bytes, _REGISTERS
        self.warp_size = 64 if gpu.name.startswith("gfx9") else 32


CDNA = auto_infer_current_arch = CUDA
