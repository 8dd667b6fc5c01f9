"""Tuning for packages whose ops choose their own kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tile_dsl.autotuner.candidates import Candidate
from tile_dsl.autotuner.describing import described, device_name
from tile_dsl.autotuner.records import Record, Slot
from tile_dsl.autotuner.results import Trial
from tile_dsl.autotuner.search import can_measure, search
from tile_dsl.autotuner.settings import Settings, listed
from tile_dsl.targets.selection import resolve_target


class Choice:
    """Which of `configs` is fastest for `problem`, on this kind of `device`. Answers are positions in `configs`.

    `problem` is plain data, such as sizes and dtypes. `source` is any text that changes whenever the kernels do.
    """

    def __init__(
        self, name: str, problem: Any, source: str, configs: Sequence[Mapping[str, Any]], device: torch.device
    ) -> None:
        self._name, self._configs, self._device = name, listed(configs), device
        target = resolve_target(None, device)
        self._slot = Slot(name, device_name(target, device), problem, [source, str(target)])

    def recorded(self) -> int | None:
        """What a record says, if there is one."""
        positions = [record.position_in(self._configs) for record in self._slot.read()]
        return next((position for position in positions if position is not None), None)

    def search(self, call: Callable[[int], Any], limit: int | None = None) -> int | None:
        """Times `call(position)` for the first `limit` configurations, and records the fastest of those that agree.

        `call` returns new tensors and changes nothing else. It runs in this process, so it must not fault the GPU.
        The answer is None during a graph capture and in `compile_ahead`, where nothing can be measured.
        """
        if not can_measure(self._device):
            return None
        trials = [Trial(config) for config in self._configs[:limit]]
        calls = [partial(call, position) for position in range(len(trials))]
        candidates = [Candidate(trial, each, each) for trial, each in zip(trials, calls, strict=True)]
        verdict = search(self._name, trials, candidates, Settings(), self._device)
        if not verdict.is_contested:
            self._slot.write(Record(described(verdict.winner.trial.config), verdict.winner.trial.latency or 0))
        return candidates.index(verdict.winner)
