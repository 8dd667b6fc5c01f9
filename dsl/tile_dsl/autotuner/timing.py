"""Times candidates: all of them briefly, and then the close ones alternately."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tile_dsl.autotuner.candidates import Candidate
from tile_dsl.autotuner.settings import Settings
from tile_dsl.profiler.clocks import Clock
from tile_dsl.profiler.comparing import copied

_ROUND = 5  # calls
_CLOSE = 1.15
_MOST_FINALISTS = 8
_MOST_MILLISECONDS = 250  # for each finalist


def times_of(function: Callable[..., Any], candidate: Candidate, clock: Clock, count: int) -> list[float]:
    """Written arguments are restored before each call, since a kernel may count on their contents to end at all."""
    copies = {position: copied(candidate.arguments[position]) for position in candidate.written}
    arguments = [copies.get(position, argument) for position, argument in enumerate(candidate.arguments)]

    def restore() -> None:
        for position, copy in copies.items():
            copy.copy_(candidate.arguments[position])

    return clock.times(partial(function, *arguments), count, restore if copies else None)


def time_briefly(function: Callable[..., Any], candidate: Candidate, clock: Clock) -> float:
    (first, *_) = times_of(function, candidate, clock, 1)
    return min(first, *times_of(function, candidate, clock, 1 if first > _MOST_MILLISECONDS / _ROUND else _ROUND - 1))


def run_final(candidates: Sequence[Candidate], clock: Clock, settings: Settings) -> Candidate:
    """The winner. A device slows as it heats, so finalists alternate; each ends with its median as its latency."""
    ranked = sorted(candidates, key=lambda candidate: candidate.trial.latency or 0)
    best = max(ranked[0].trial.latency or 0, 1e-6)
    finalists = [each for each in ranked[:_MOST_FINALISTS] if (each.trial.latency or 0) <= _CLOSE * best]
    affordable = max(1, int(_MOST_MILLISECONDS / best))
    if warmup := min(int(settings.warmup), affordable // 4):
        times_of(finalists[0].function, finalists[0], clock, warmup)
    samples: dict[Candidate, list[float]] = {finalist: [] for finalist in finalists}
    count = max(1, min(int(settings.rep), affordable))
    for done in range(0, count, _ROUND):
        for finalist in finalists:
            samples[finalist] += times_of(finalist.function, finalist, clock, min(_ROUND, count - done))
    for finalist in finalists:
        finalist.trial.latency = statistics.median(samples[finalist])
    return min(finalists, key=lambda finalist: finalist.trial.latency or 0)
