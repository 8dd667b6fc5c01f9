"""One configuration on its way through a search."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tile_dsl.autotuner.results import Status, Trial
from tile_dsl.ir.errors import TileError
from tile_dsl.jit.kernel import JITKernel
from tile_dsl.jit.pointers import taking_pointers
from tile_dsl.runtime import _launcher
from tile_dsl.runtime.placement import Placement
from tile_dsl.runtime.precompilation import Need


@dataclass(eq=False)
class Candidate:
    """`function` is timed, and `probe` gives the result that is checked. `kernel` is None for any other function."""

    trial: Trial
    function: Callable[..., Any]
    probe: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    written: Sequence[int] = ()
    kernel: JITKernel | None = None
    reference: Callable[..., Any] | None = None
    needs: list[Need] = field(default_factory=list)
    has_failed: bool = False

    @staticmethod
    def of(trial: Trial, kernel: JITKernel, arguments: tuple[Any, ...]) -> Candidate:
        return Candidate(trial, kernel.launch, _poisoning_launcher(kernel), arguments, kernel._written, kernel)

    def fail(self, status: Status, reason: str) -> None:
        self.has_failed, self.trial.status, self.trial.reason, self.trial.latency = True, status, reason, None


def reason_for(error: BaseException) -> str:
    if isinstance(error, TileError):
        return f"{error.message} ({error.location})" if error.location else error.message
    return str(error) if isinstance(error, AssertionError) and str(error) else f"{type(error).__name__}: {error}"


def poisoned(tensor: torch.Tensor) -> torch.Tensor:
    """With every bit set, which is NaN in each float type."""
    bits = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    bits.fill_(1 if tensor.dtype == torch.bool else 255)
    return tensor


def unwritten(tensor: torch.Tensor) -> torch.Tensor:
    """Where a float tensor is still `poisoned`. A NaN that was computed has other bits."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return (tensor.view(integers[tensor.itemsize]) == -1) & tensor.is_floating_point()


def _poisoning_launcher(kernel: JITKernel) -> Callable[..., Any]:
    """Otherwise a candidate that writes nothing could return the memory of one that was right."""
    compiler, target = kernel._executable._compiler, kernel._executable._target

    def place(tensor: torch.Tensor | None, index: int) -> Placement:
        placement = Placement(compiler, target, tensor, index)
        allocate = placement.allocate
        placement.allocate = lambda sizes, strides, dtype: poisoned(allocate(sizes, strides, dtype))
        return placement

    return taking_pointers(_launcher.Launcher(compiler.encoder.signature(), place), kernel._inputs)
