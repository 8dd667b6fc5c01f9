"""A program's work and time in a few numbers, under the names that TileLang gives them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tile_dsl.backends.cuda.cost.estimate import estimate
from tile_dsl.ir.errors import TileError
from tile_dsl.tools.explanation import local_datasheet
from tile_dsl.tools.subject import find_subject


@dataclass(frozen=True)
class AnalysisResult:
    """The matmuls' operations, the bytes that all blocks move, the time in seconds, and the GPU's two peaks."""

    total_flops: int
    total_global_bytes: int
    estimated_time: float
    expected_tflops: float
    expected_bandwidth_GBps: float


class Analyzer:
    """The figures of `explain`'s estimate. Nothing is compiled."""

    def __init__(self, fn: Any, device: Any = None) -> None:
        """`device` is a target such as "cuda:sm_80", an object with a `compute_capability`, or None for the default."""
        if capability := getattr(device, "compute_capability", None):
            device = f"sm_{''.join(map(str, capability)) if isinstance(capability, tuple) else capability}"
        if device is not None and not isinstance(device, str):
            raise TileError(f"A {type(device).__name__} does not name a GPU.", remedy='Pass a target, as "cuda:sm_80".')
        self._subject = find_subject(fn, (), {})
        self._target = self._subject.cuda_target(device and device.replace(".", ""))

    def ir_pass(self) -> Analyzer:
        """For code that chains it before `calculate`, which does all the work."""
        return self

    def calculate(self) -> AnalysisResult:
        datasheet = local_datasheet(self._target)
        launches = estimate(self._subject.program, self._target, self._subject.assumptions(self._target), {}, datasheet)
        return AnalysisResult(
            total_flops=round(sum(launch.flops for launch in launches)),
            total_global_bytes=round(sum(launch.loaded_bytes for launch in launches)),
            estimated_time=sum(launch.seconds for launch in launches),
            expected_tflops=round(datasheet.peak_flops / 1e12, 1),
            expected_bandwidth_GBps=datasheet.memory_bandwidth / 1e9,
        )

    @classmethod
    def analysis(cls, fn: Any, device: Any = None) -> AnalysisResult:
        """Analyses a @T.prim_func or a compiled kernel. Run-time sizes count as 4096."""
        return cls(fn, device).calculate()
