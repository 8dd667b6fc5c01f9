"""The stages of a search: estimate, and then in batches compile, try apart, check and time."""

from __future__ import annotations

import importlib
import logging
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tile_dsl.autotuner import guard, pruning, timing
from tile_dsl.autotuner.candidates import Candidate, reason_for
from tile_dsl.autotuner.judge import Judge
from tile_dsl.autotuner.results import Trial
from tile_dsl.autotuner.settings import Settings
from tile_dsl.autotuner.workers import Failure, in_processes
from tile_dsl.backends import cache
from tile_dsl.frontend.source import refuse
from tile_dsl.profiler.clocks import Clock
from tile_dsl.runtime import precompilation
from tile_dsl.runtime.compilation import Artifact
from tile_dsl.utils.log import logger

_MOST_PROCESSES = 32
_ESTIMATES_PER_PROCESS = 8  # fewer would not pay for the fork
_REASONS_SHOWN = 5


@dataclass(frozen=True)
class Verdict:
    """`is_contested` says that nothing showed the winner's result to be the right one."""

    winner: Candidate
    ref_latency: float | None
    is_contested: bool


def can_measure(device: torch.device) -> bool:
    """Nothing may be waited for during a graph capture, and nothing runs in `compile_ahead`."""
    return precompilation.current.listener is None and not (
        device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    )


def all_failed(name: str, trials: Sequence[Trial]) -> Exception:
    by_reason = {trial.reason: trial for trial in reversed(trials)}
    shown = sorted(by_reason.values(), key=trials.index)[:_REASONS_SHOWN]
    lines = [f"None of the {len(trials)} configurations of `{name}` works.", *(f"  {trial}" for trial in shown)]
    return refuse("\n".join(lines), "Call it with one of them given as arguments, to see that error in full.")


def search(
    name: str, trials: Sequence[Trial], candidates: list[Candidate], settings: Settings, device: torch.device
) -> Verdict:
    """`trials` also has the configurations that gave no candidate."""
    # Autocast would lower the reference's precision, and not the kernel's.
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        verdict = _Search(name, candidates, settings, device).run()
    for trial in trials:
        logger.debug("%s: %s", name, trial)
    if verdict is None:
        raise all_failed(name, trials)
    logger.info("%s: chose %s", name, verdict.winner.trial)
    if verdict.is_contested:
        wrong = next(trial for trial in trials if trial.status == "wrong")
        message = f"The configurations of `{name}` give different results, and no majority supports the one chosen. "
        warnings.warn(f"{message}Pass `ref_prog=`, or `skip_check=True`.\n  {wrong}", RuntimeWarning, stacklevel=2)
    return verdict


class _Search:
    def __init__(self, name: str, candidates: list[Candidate], settings: Settings, device: torch.device) -> None:
        self.name, self.candidates, self.settings, self.device = name, candidates, settings, device
        self.judge, self.clock = Judge(settings, candidates), Clock(device, settings.backend)
        self.processes = min(precompilation.usable_cores(), _MOST_PROCESSES)

    def run(self) -> Verdict | None:
        for candidate in self.candidates:
            try:
                with precompilation.precompiling(candidate.needs.append):
                    candidate.probe(*candidate.arguments)
            except Exception as error:
                candidate.fail("refused", reason_for(error))
        if any(guard.is_needed(candidate, self.device) for candidate in _alive(self.candidates)):
            with suppress(OSError):  # `run_apart` reports it
                guard.start(self.device)
        if self.settings.prune and len(_alive(self.candidates)) > pruning.FIRST_BATCH:
            self._estimate([candidate for candidate in _alive(self.candidates) if pruning.can_estimate(candidate)])
        waiting, right = _alive(self.candidates), list[Candidate]()
        while batch := pruning.next_batch(waiting, right):
            waiting = [candidate for candidate in waiting if candidate not in batch]
            self._compile([candidate for candidate in batch if candidate.needs])
            self._try_apart([candidate for candidate in _alive(batch) if guard.is_needed(candidate, self.device)])
            self._measure(_alive(batch))
            outvoted = self.judge.outvoted()
            right = [each for each in self.candidates if each.trial.status == "measured" and each not in outvoted]
        for candidate, reason in self.judge.outvoted().items():
            candidate.fail("wrong", reason)
        if not right:
            return None
        winner = timing.run_final(right, self.clock, self.settings)
        reference = winner.reference
        ref_latency = None if reference is None else timing.time_briefly(reference, winner, self.clock)
        return Verdict(winner, ref_latency, self.judge.is_contested())

    def _progress(self, stage: str, steps: Iterable[Any], total: int) -> Iterable[Any]:
        from tqdm.auto import tqdm  # slow to import, and a record does not need it

        is_quiet = not total or logger.getEffectiveLevel() > logging.WARNING
        bar: Iterable[Any] = tqdm(steps, f"{self.name}: {stage}", total, leave=False, disable=is_quiet)
        return bar

    def _estimate(self, candidates: list[Candidate]) -> None:
        processes = min(self.processes, len(candidates) // _ESTIMATES_PER_PROCESS)
        task = partial(pruning.estimated_time, pruning.sms_of(self.device))
        results = in_processes(task, candidates, processes if processes > 1 else 0, self.settings.timeout)
        for candidate, result in self._progress("estimating", results, len(candidates)):
            # One that fails here is compiled, so that only the compiler itself refuses anything.
            candidate.trial.estimate = None if isinstance(result, Failure) else result

    def _compile(self, candidates: list[Candidate]) -> None:
        # What each process would otherwise do for itself.
        cache.make_key()
        importlib.import_module("filelock")
        if any(need.target.kind in ("cuda", "emulator") for candidate in candidates for need in candidate.needs):
            importlib.import_module("tile_dsl.backends.cuda.pipeline")
        results = in_processes(_build, candidates, self.processes, self.settings.timeout)
        for candidate, result in self._progress("compiling", results, len(candidates)):
            if isinstance(result, Failure):
                candidate.fail(result.status, result.reason)
            else:
                for need, artifact in zip(candidate.needs, result, strict=True):
                    need.compiler.received[need.key] = artifact

    def _try_apart(self, candidates: list[Candidate]) -> None:
        results = guard.run_apart(candidates, self.device, self.settings.timeout) if candidates else ()
        for candidate, failure in self._progress("trying", results, len(candidates)):
            if failure is not None:
                candidate.fail(failure.status, failure.reason)

    def _measure(self, candidates: list[Candidate]) -> None:
        for candidate in self._progress("measuring", candidates, len(candidates)):
            self.judge.examine(candidate)
            if not candidate.has_failed:
                candidate.trial.latency = timing.time_briefly(candidate.function, candidate, self.clock)
                candidate.trial.status = "measured"


def _alive(candidates: Iterable[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if not candidate.has_failed]


def _build(candidate: Candidate) -> list[Artifact]:
    return [need.compiler.compile(*need.key) for need in candidate.needs]
