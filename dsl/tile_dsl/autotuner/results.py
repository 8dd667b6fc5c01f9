"""What a search gives back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from tile_dsl.jit.kernel import JITKernel

Config = dict[str, Any]
Status = Literal["measured", "pruned", "refused", "wrong", "faulted", "timed out"]


@dataclass
class Trial:
    """What became of one configuration. `estimate` is the cost model's time, and both times are in milliseconds."""

    config: Config
    status: Status = "pruned"
    latency: float | None = None
    estimate: float | None = None
    reason: str = ""

    def __str__(self) -> str:
        detail = f"{self.latency:.4g} ms" if self.status == "measured" else self.reason
        guess = f" (estimate: {self.estimate:.4g} ms)" if self.estimate else ""
        return f"{self.config}: {self.status}" + (f": {detail}" if detail else "") + guess


@dataclass(frozen=True)
class AutotuneResult:
    """The chosen kernel. Times are in milliseconds. `trials` is empty if the choice came from a record."""

    kernel: JITKernel
    config: Config
    latency: float | None
    ref_latency: float | None
    trials: tuple[Trial, ...] = ()

    @property
    def libcode(self) -> str:
        """The kernel's generated source."""
        return self.kernel.get_kernel_source()
