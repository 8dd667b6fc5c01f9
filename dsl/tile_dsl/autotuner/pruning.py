"""Chooses the candidates that are worth compiling, by the cost model and by how well it has done so far."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

import torch

from tile_dsl.autotuner.candidates import Candidate
from tile_dsl.jit.shapes import bind_sizes
from tile_dsl.runtime.stack import call_with_room

FIRST_BATCH = 12
_BENEFIT_OF_DOUBT = 0.85


def can_estimate(candidate: Candidate) -> bool:
    if candidate.kernel is None or not candidate.needs or candidate.needs[0].target.kind not in ("cuda", "emulator"):
        return False
    importlib.import_module("tile_dsl.backends.cuda.cost.estimate")  # once, and not in each process
    return True


def sms_of(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else None


def estimated_time(sms: int | None, candidate: Candidate) -> float | None:
    """In milliseconds; None if the work depends on the data. It raises if the program does not fit the target."""
    from tile_dsl.backends.cuda.cost.estimate import datasheet_for, estimate

    assert candidate.kernel is not None
    need, values = candidate.needs[0], bind_sizes(candidate.kernel._inputs, candidate.arguments)
    sizes = {var: value for var, value in values.items() if isinstance(value, int)}
    gpu = datasheet_for(need.machine.architecture, sms)
    launches = call_with_room(estimate, need.compiler.program, need.target, need.assumptions, sizes, gpu)
    return None if any(launch.is_guess for launch in launches) else 1e3 * sum(launch.seconds for launch in launches)


def next_batch(waiting: Sequence[Candidate], measured: Sequence[Candidate]) -> list[Candidate]:
    """The most promising first; after that, all that would win if the model wronged them as much as any so far."""
    unknown = [candidate for candidate in waiting if candidate.trial.estimate is None]
    ranked = sorted((each for each in waiting if each not in unknown), key=lambda each: each.trial.estimate or 0)
    times = [(each.trial.latency, each.trial.estimate) for each in measured if each.trial.latency is not None]
    ratios = [latency / estimate for latency, estimate in times if estimate]
    if not ratios:
        return unknown + ranked[:FIRST_BATCH]
    bound = min(latency for latency, _ in times) / (min(ratios) * _BENEFIT_OF_DOUBT)
    return unknown + [candidate for candidate in ranked if (candidate.trial.estimate or 0) <= bound]
