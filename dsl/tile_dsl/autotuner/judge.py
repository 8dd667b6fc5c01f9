"""Decides which candidates are right: by a reference if there is one, and else by their agreement."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from tile_dsl.autotuner.candidates import Candidate, poisoned, reason_for, unwritten
from tile_dsl.autotuner.settings import Settings
from tile_dsl.profiler.comparing import Outcome, copied, outcome_of, paired, reference_outcome
from tile_dsl.utils.tensor import torch_assert_close

_GROSS = 5  # no element of an agreeing result is off by more than this many times `atol` of the largest


@dataclass
class _Party:
    """Candidates that gave about the same `result`."""

    result: list[torch.Tensor]
    members: list[Candidate]
    difference: str  # from another party

    @cached_property
    def holes(self) -> int:
        return sum(int(unwritten(tensor).sum()) for tensor in self.result)


class Judge:
    def __init__(self, settings: Settings, order: list[Candidate]) -> None:
        self._settings, self._order = settings, order
        self._expected: dict[tuple[int, int], Outcome] = {}
        self._parties: dict[Any, list[_Party]] = {}  # among candidates whose inputs and shapes allow a comparison

    def examine(self, candidate: Candidate) -> None:
        """Runs it once. It may still be outvoted later."""
        try:
            outcome = outcome_of(candidate.probe, candidate.arguments, candidate.written)
        except Exception as error:
            candidate.fail("faulted", reason_for(error))
            return
        if self._settings.skip_check:
            return
        if candidate.reference is None:
            self._vote(candidate, outcome.tensors)
        else:
            key = id(candidate.reference), id(candidate.arguments)
            if key not in self._expected:
                self._expected[key] = reference_outcome(candidate.reference, candidate.arguments, candidate.written)
            try:
                self._check(*paired(outcome, self._expected[key]))
            except AssertionError as error:
                candidate.fail("wrong", reason_for(error))
        if candidate.kernel is None:  # the next one is likely to get this memory
            for tensor in outcome.returned:
                poisoned(tensor)

    def _check(self, results: list[torch.Tensor], expected: list[Any]) -> None:
        settings = self._settings
        if settings.manual_check_prog is not None:
            settings.manual_check_prog(results, expected)
            return
        for actual, wanted in zip(results, expected, strict=True):
            if wanted is not None:
                self._compare(actual, wanted, settings.atol, settings.max_mismatched_ratio, "the reference")
                if count := int((unwritten(actual) & ~wanted.float().isnan().to(actual.device)).sum()):
                    raise AssertionError(f"It leaves {count} elements of its result unwritten.")

    def _compare(
        self, actual: torch.Tensor, wanted: torch.Tensor, atol: float, ratio: float, name: str, exact: bool = False
    ) -> None:
        options: dict[str, Any] = {"check_dtype": False, "check_device": False, "base_name": "it", "ref_name": name}
        torch_assert_close(actual, wanted, 0 if exact else self._settings.rtol, atol, ratio, **options)

    def _vote(self, candidate: Candidate, result: list[torch.Tensor]) -> None:
        kinds = tuple((tensor.shape, tensor.dtype) for tensor in result)
        parties = self._parties.setdefault((id(candidate.arguments), kinds), [])
        difference = ""
        for party in parties:
            try:
                self._check_agreement(result, party.result)
            except AssertionError as error:
                difference = difference or reason_for(error)
                party.difference = party.difference or reason_for(error)
            else:
                party.members.append(candidate)
                return
        parties.append(_Party([copied(tensor) for tensor in result], [candidate], difference))

    def _check_agreement(self, result: list[torch.Tensor], other: list[torch.Tensor]) -> None:
        """Here `atol` is a share of the typical value, since nobody has chosen it for these results."""
        settings = self._settings
        if settings.manual_check_prog is not None:
            settings.manual_check_prog(result, other)
            return
        for actual, wanted in zip(result, other, strict=True):
            if not wanted.is_floating_point():  # an index or a count is not nearly right
                self._compare(actual, wanted, 0, settings.max_mismatched_ratio, "another", exact=True)
            elif wanted.numel():
                sizes = wanted.float().abs().nan_to_num(0, 0)
                typical, largest = settings.atol * float(sizes.mean()), settings.atol * float(sizes.max())
                self._compare(actual, wanted, typical, settings.max_mismatched_ratio, "another")
                self._compare(actual, wanted, _GROSS * largest, 0, "another")

    def _ranked(self, parties: list[_Party]) -> list[_Party]:
        """Results with fewer unwritten elements come first, then larger parties, then those listed earlier."""
        position = self._order.index
        return sorted(parties, key=lambda party: (party.holes, -len(party.members), min(map(position, party.members))))

    def outvoted(self) -> dict[Candidate, str]:
        return {
            member: f"It disagrees with {parties[0].members[0].trial.config}. {party.difference}"
            for parties in map(self._ranked, self._parties.values())
            for party in parties[1:]
            for member in party.members
        }

    def is_contested(self) -> bool:
        """Whether some result was taken for right only because it was listed earlier."""
        ranked = map(self._ranked, self._parties.values())
        standings = [[(party.holes, len(party.members)) for party in parties] for parties in ranked]
        return any(first in others for first, *others in standings)
