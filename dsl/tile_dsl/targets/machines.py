"""The device that tiles are chosen for."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch

from tile_dsl.targets.architectures import Architecture, architecture_named
from tile_dsl.targets.selection import Target, triton_architecture

_EMULATED_SMS = 132


class Machine(NamedTuple):
    """On a CPU, `gpu` is None and `sms` counts cores. `shared_bytes` is the most that one block may have.

    `has_tcgen05` says that Triton takes the kernels whose tiles suit tcgen05, even where `uses_triton` is not set.
    """

    gpu: Architecture | None
    sms: int
    shared_bytes: int = 0
    uses_triton: bool = False
    has_tcgen05: bool = False

    @property
    def has_wgmma(self) -> bool:
        return self.gpu is not None and self.gpu.has_wgmma

    @property
    def has_producer(self) -> bool:
        """Whether our own lowering feeds wgmma by TMA."""
        return self.has_wgmma and not self.uses_triton

    @property
    def copies_operands(self) -> bool:
        """RDNA's operands take twice the registers, so it needs smaller tiles."""
        return self.gpu is not None and self.gpu.operand_copies > 1

    def for_tcgen05(self) -> Machine:
        """As an operator sees it for a problem that suits tcgen05."""
        return self._replace(uses_triton=True) if self.has_tcgen05 else self


def multiprocessors(ordinal: int | None = None) -> int:
    """Those of the GPU, or with no GPU those of the emulator."""
    return (
        torch.cuda.get_device_properties(ordinal).multi_processor_count if torch.cuda.is_available() else _EMULATED_SMS
    )


def describe_machine(target: Target, device: torch.device) -> Machine:
    """For a complete `target`, and tensors on `device`."""
    if target.kind == "cpu":
        return Machine(None, os.cpu_count() or 1)  # not torch's thread count, so that results do not change with it
    gpu, uses_triton = architecture_named(target.architecture), triton_architecture(target) is not None
    has_tcgen05 = gpu.has_tcgen05 and (uses_triton or target.kind == "auto")
    if device.type != "cuda":
        sms = gpu.sms if uses_triton or has_tcgen05 else _EMULATED_SMS
        return Machine(gpu, sms, gpu.shared_bytes, uses_triton, has_tcgen05)
    properties: Any = torch.cuda.get_device_properties(device)
    # The code may be for another architecture than the device's.
    limit = gpu.shared_bytes if uses_triton else properties.shared_memory_per_block_optin
    return Machine(gpu, properties.multi_processor_count, min(gpu.shared_bytes, limit), uses_triton, has_tcgen05)
