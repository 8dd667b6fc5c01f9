"""Lets measurements, or the user, choose the tiles of the shipped ops in place of the cost model.

An op plans from shapes alone, and remembers its plans. So where a plan needs a search, `choice` raises `_Unsearched`,
and the op's entry, which has the tensors, runs the search and starts again.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch

import tile_dsl
from tile_dsl import TileError
from tile_dsl.autotuner import Choice
from tile_dsl.library import forget_replays

F = TypeVar("F", bound=Callable[..., Any])
Tiling = TypeVar("Tiling")

_MODES = ("off", "records", "search")
_MOST_CANDIDATES = 16
# Part of each record's key. Replace it with any new text when a kernel changes enough to outdate what was measured.
_KERNEL_REVISION = "146895e18ea8220f746742b141299595ea88e2c24403331a37bb98ff76df74b5"

_mode: str | None = None  # None leaves it to TILE_TUNING
_chosen: dict[Hashable, Any] = {}
_listeners: list[Callable[[], None]] = []


class Key(NamedTuple):
    """Calls with one key share a choice. `problem` holds all that may change which tiling is the fastest."""

    name: str
    device: torch.device
    problem: tuple[Any, ...]
    compared: int = 0  # how many of the results must agree between tilings, if not all


class set_tuning:
    """Says how the shipped ops choose their tiles, from now on or within a `with` block. TILE_TUNING is the default.

    "off" uses the cost model alone, "records" prefers what was measured before on this kind of GPU, and "search"
    also measures each new problem at its first call.
    """

    def __init__(self, mode: str) -> None:
        self._previous = _mode
        _switch(_checked(mode, "`mode`"))

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        _switch(self._previous)


class Override(Generic[Tiling]):
    """A tiling that one family of ops takes in place of any modelled or measured one."""

    tiling: Tiling | None = None

    @contextmanager
    def forced(self, tiling: Tiling) -> Iterator[None]:
        """Makes those ops use `tiling` in the whole process, for experiments and tests."""
        previous, self.tiling = self.tiling, tiling
        _forget_plans()
        try:
            yield
        finally:
            self.tiling = previous
            _forget_plans()


def _checked(mode: str, origin: str) -> str:
    if mode not in _MODES:
        raise TileError(f"{origin} is {mode!r}, which is not a tuning mode", remedy=f"use one of {', '.join(_MODES)}")
    return mode


def _switch(mode: str | None) -> None:
    global _mode
    _mode = mode
    _chosen.clear()
    _forget_plans()


def on_change(listener: Callable[[], None]) -> None:
    """`listener` is called whenever earlier choices of tilings stop holding."""
    _listeners.append(listener)


def _forget_plans() -> None:
    forget_replays()
    for listener in _listeners:
        listener()


def rounded(size: int) -> int:
    """Up to 1, 2, 3, 4, 6, 8, 12 and so on, for sizes that change from call to call."""
    step = 1 << max(0, size.bit_length() - 2)
    return size + -size % step


def choice(key: Key | None, candidates: Callable[[], Iterable[Tiling]]) -> Tiling | None:
    """The measured tiling, or None. `candidates` gives the most promising first, and runs only if tuning is on."""
    mode = _mode or _checked(os.environ.get("TILE_TUNING") or "off", "TILE_TUNING")
    if key is None or mode == "off":
        return None
    slot = key, tile_dsl.resolve_target(None, key.device)
    if slot not in _chosen:
        tilings = list(dict.fromkeys(candidates()))
        if len(tilings) == 1:
            return None
        options = Choice(key.name, key.problem, _KERNEL_REVISION, [_plain(each) for each in tilings], key.device)
        position = options.recorded()
        if position is None and mode == "search":
            raise _Unsearched(slot, options, tilings, key.compared)
        _chosen[slot] = None if position is None else tilings[position]
    return cast(Tiling | None, _chosen[slot])


def _plain(tiling: Any) -> dict[str, Any]:
    if not is_dataclass(type(tiling)):
        return dict(tiling._asdict())
    return {each.name: getattr(tiling, each.name) for each in fields(tiling) if each.metadata.get("recorded", True)}


class _Unsearched(Exception):
    def __init__(self, slot: Hashable, options: Choice, tilings: list[Any], compared: int) -> None:
        self.slot, self.options, self.tilings, self.compared = slot, options, tilings, compared

    def resolve(self, call: Callable[[], Any]) -> Any:
        def run(position: int | None) -> Any:
            tiling = None if position is None else self.tilings[position]
            if _chosen.get(self.slot, self) is not tiling:
                _chosen[self.slot] = tiling
                _forget_plans()
            return call()

        def results(position: int) -> Any:
            return run(position)[: self.compared] if self.compared else run(position)

        position = None
        try:
            with tile_dsl.compile_ahead():  # so that bad arguments get their own error, and not each candidate's
                run(None)
            position = self.options.search(results, _MOST_CANDIDATES)
            return run(position)
        finally:
            if position is None:  # a later call may be able to measure
                _chosen.pop(self.slot, None)
                _forget_plans()


def searchable(entry: F) -> F:
    """For a function that plans, launches, and returns new tensors."""

    @functools.wraps(entry)
    def searching(*arguments: Any, **keywords: Any) -> Any:
        try:
            return entry(*arguments, **keywords)
        except _Unsearched as raised:
            unsearched = raised
        return unsearched.resolve(functools.partial(entry, *arguments, **keywords))

    return cast(F, searching)
