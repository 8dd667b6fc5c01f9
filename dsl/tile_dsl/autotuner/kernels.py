"""Tunes one kernel for one problem: from a record if there is one, and else by a search."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tile_dsl.analysis.effects import effects
from tile_dsl.autotuner.candidates import Candidate, reason_for
from tile_dsl.autotuner.describing import described, device_name
from tile_dsl.autotuner.inputs import Inputs
from tile_dsl.autotuner.records import Record, Slot
from tile_dsl.autotuner.results import AutotuneResult, Config, Trial
from tile_dsl.autotuner.search import all_failed, can_measure, search
from tile_dsl.autotuner.settings import Settings, constants_of
from tile_dsl.frontend.source import refuse
from tile_dsl.ir.stmt import Program
from tile_dsl.jit.kernel import JITKernel
from tile_dsl.jit.shapes import bind_sizes
from tile_dsl.library.fingerprints import digest
from tile_dsl.library.gradients import call_reference, constants_for
from tile_dsl.library.schema import as_list
from tile_dsl.runtime.placement import can_use_tf32, torch_allows_tf32
from tile_dsl.targets.selection import resolve_target


@dataclass
class Tuning:
    """`make` takes a configuration's constants. `function` is its source, and `problem` its other arguments."""

    name: str
    function: Callable[..., Any]
    make: Callable[..., JITKernel]
    configs: list[Config]
    problem: Any
    settings: Settings
    inputs: Inputs
    _errors: list[Exception] = field(default_factory=list)

    def run(self, known: dict[str, AutotuneResult]) -> AutotuneResult:
        """`known` remembers results by their records' keys. With no latency, nothing could be measured just now."""
        trials = [Trial(config) for config in self.configs]
        traced = self._traced(trials)
        first = next(traced, None)
        if first is None:
            # The same error from every configuration is a fault of the program or the call.
            raise self._errors[0] if len({trial.reason for trial in trials}) == 1 else all_failed(self.name, trials)
        trial, kernel = first
        device = self.inputs.device(kernel)
        if not can_measure(device) and kernel.program.symbols and not self.inputs.are_at_hand(kernel):
            return AutotuneResult(kernel, trial.config, None, None)
        slot = self._slot(kernel, device)
        result = known.get(slot.key) or self._recorded(slot)
        if result is None and not can_measure(device):
            return AutotuneResult(kernel, trial.config, None, None)
        known[slot.key] = result = result or self._search(slot, trials, [first, *traced], device)
        return result

    def _traced(self, trials: list[Trial]) -> Iterator[tuple[Trial, JITKernel]]:
        for trial in trials:
            try:
                yield trial, self.make(**constants_of(trial.config))
            except Exception as error:
                trial.status, trial.reason = "refused", reason_for(error)
                self._errors.append(error)

    def _slot(self, kernel: JITKernel, device: torch.device) -> Slot:
        """One traced program stands for all that the source reaches: closures, globals, macros and dtypes."""
        program, executable, settings = kernel.program, kernel._executable, self.settings
        target = resolve_target(executable._target, device)
        sizes = bind_sizes(kernel._inputs, self.inputs.of(kernel)) if program.symbols else {}
        dynamic = {size for tensor in program.tensors for size in tensor.shape if size in program.symbols}
        problem = {
            "arguments": self.problem,
            "sizes": {var.name: _size_class(sizes[var]) for var in program.symbols if var in dynamic},
            "target": str(target),
            "tf32": can_use_tf32(program, target) and torch_allows_tf32(),
        }
        reference = settings.ref_prog or kernel._operator.gradient.reference
        checks = reference, settings.manual_check_prog, settings.skip_check
        limits = settings.rtol, settings.atol, settings.max_mismatched_ratio, settings.prune, settings.backend
        source = self.function, kernel._text, self.configs, executable.options, checks, limits
        return Slot(self.name, device_name(target, device), problem, source)

    def _recorded(self, slot: Slot) -> AutotuneResult | None:
        for record in slot.read():
            position = record.position_in(self.configs)
            for trial, kernel in self._traced([] if position is None else [Trial(self.configs[position])]):
                if digest(kernel._text) == record.program:
                    return AutotuneResult(kernel, trial.config, record.latency, record.ref_latency)
        return None

    def _search(
        self, slot: Slot, trials: list[Trial], traced: list[tuple[Trial, JITKernel]], device: torch.device
    ) -> AutotuneResult:
        if not self.settings.skip_check and _writes_at_addresses(traced[0][1].program):
            message = f"`{self.name}` writes at addresses, and the tuner can neither check nor restore that memory."
            raise refuse(message, "Pass `skip_check=True`, and tune on inputs whose addresses lead to spare tensors.")
        candidates = [Candidate.of(trial, kernel, self.inputs.of(kernel)) for trial, kernel in traced]
        references: dict[str, Callable[..., Any] | None] = {}
        for candidate, (_, kernel) in zip(candidates, traced, strict=True):
            candidate.reference = self.settings.ref_prog or _own_reference(kernel, references)
        tensors = (each for each in candidates[0].arguments if isinstance(each, torch.Tensor))
        verdict = search(self.name, trials, candidates, self.settings, next((t.device for t in tensors), device))
        trial, kernel = traced[candidates.index(verdict.winner)]
        if not verdict.is_contested:  # so that the warning is not lost
            slot.write(Record(described(trial.config), trial.latency or 0, verdict.ref_latency, digest(kernel._text)))
        return AutotuneResult(kernel, trial.config, trial.latency, verdict.ref_latency, tuple(trials))


def _size_class(size: int) -> int:
    """The next power of two. Zero stands apart, since every candidate is right about an empty tensor."""
    return 1 << (size - 1).bit_length() if size else 0


def _writes_at_addresses(program: Program) -> bool:
    changed = effects(program.launches).changed
    return any(view.is_absolute and view.buffer in changed for view in program.views)


def _own_reference(kernel: JITKernel, shared: dict[str, Callable[..., Any] | None]) -> Callable[..., Any] | None:
    """That of `jit(reference=)`. Kernels that agree on the constants that it names share one, which then runs once."""
    gradient = kernel._operator.gradient
    if gradient.reference is None:
        return None
    order = [name for name, _ in gradient.order] or list(kernel._names)
    key = repr(constants_for(gradient.reference, order, kernel._constants))
    return shared.setdefault(key, partial(_call_reference, kernel, order))


def _call_reference(kernel: JITKernel, order: list[str], *arguments: Any) -> Any:
    assert kernel._operator.gradient.reference is not None
    result = call_reference(kernel._operator.gradient.reference, order, kernel._named(arguments))
    saved, outputs = kernel._operator.gradient.saved, as_list(result)
    # It need not return the saved outputs, and then those are not compared.
    return [*outputs, *(None for _ in saved)] if saved and len(outputs) + len(saved) == len(kernel.out_idx) else result


def labelled(kernel: JITKernel, result: AutotuneResult) -> JITKernel:
    kernel.config, kernel.latency, kernel.ref_latency = result.config, result.latency, result.ref_latency
    return kernel
