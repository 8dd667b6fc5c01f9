"""Launches the kernels of a generated module on a GPU, through Triton's own launcher."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tile_dsl.backends.triton.compiling import Module, own_cache
from tile_dsl.compat.dispatcher import stream_getter
from tile_dsl.compat.triton_tensor_maps import mend_tensor_maps
from tile_dsl.ir.errors import Location, UnsupportedError
from tile_dsl.targets.architectures import Architecture

_SCRATCH_PROGRAMS = 2048  # more than any GPU runs at once
_MOST_HIP_THREADS = 2**32 - 1


@dataclass(frozen=True)
class _Address:
    """As much of a tensor as a descriptor needs."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


def descriptor(address: int, element_bytes: int, sizes: list[int], strides: list[int], box: list[int]) -> Any:
    """From the launcher's description, whose axes run innermost first and whose strides are in bytes."""
    steps = [stride // element_bytes for stride in reversed(strides)]
    return TensorDescriptor(_Address(address, _UNSIGNED[element_bytes]), sizes[::-1], [*steps, 1], box[::-1])


def scratch_for(settings: dict[str, Any], programs: int, device: torch.device) -> list[torch.Tensor]:
    return [torch.empty(programs * size, dtype=torch.uint8, device=device) for size in settings["scratch_bytes"]]


class GpuModule:
    def __init__(self, source: str, architecture: Architecture, ordinal: int, location: Location | None) -> None:
        self._module = Module(source, architecture, location)
        self._architecture, self._ordinal, self._location = architecture, ordinal, location
        self._loaded: dict[tuple[str, frozenset[str]], Any] = {}
        self._likely = {
            name: [(size, list(kernel["signature"]).index(size), by) for size, by in kernel["likely_multiples"].items()]
            for name, kernel in self._module.kernels.items()
        }

    def __call__(self, name: str, blocks: int, arguments: list[Any]) -> None:
        """Pointers are addresses, and a tuple describes a tensor's tiles."""
        settings = self._module.kernels[name]
        uneven = frozenset(size for size, position, by in self._likely[name] if arguments[position] % by)
        arguments = [descriptor(*argument) if type(argument) is tuple else argument for argument in arguments]
        if settings["scratch_bytes"]:
            blocks = min(blocks, _SCRATCH_PROGRAMS)
            arguments += scratch_for(settings, blocks, torch.device("cuda", self._ordinal))
        if self._architecture.is_amd and blocks * settings["num_warps"] * self._architecture.wave > _MOST_HIP_THREADS:
            message = f"{name} needs {blocks} blocks, and an AMD GPU takes fewer than 2**32 threads in one launch"
            raise UnsupportedError(message, self._location, "give each block more work")
        with torch.cuda.device(self._ordinal):
            kernel = self._loaded.get((name, uneven)) or self._load(name, uneven)
            if self._architecture.has_triton_tma:
                # Triton encodes descriptors before it gives a new thread its CUDA context. Any query gives it one.
                torch.cuda.is_current_stream_capturing()
            stream = stream_getter()(self._ordinal)
            kernel[blocks, 1, 1](*arguments, *kernel.src.constants.values(), stream=stream)

    def _load(self, name: str, uneven: frozenset[str]) -> Any:
        kernel = self._module.compiled(name, uneven)
        with own_cache():  # Triton builds its launcher with the host's C compiler
            kernel[1, 1, 1]  # loads the binary on the current device, and launches nothing
            if self._architecture.has_tcgen05:
                mend_tensor_maps()
        self._loaded[name, uneven] = kernel
        return kernel
