"""Compiles many kernels at once, by making the calls that need them without launching anything."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from tile_dsl.backends.interface import Assumptions
from tile_dsl.runtime import _launcher
from tile_dsl.runtime.compilation import Compiler
from tile_dsl.targets.selection import Target

Progress = Callable[[int, int], object]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Need:
    """One build that a call asks for."""

    compiler: Compiler
    target: Target
    assumptions: Assumptions
    machine: Target

    @property
    def key(self) -> tuple[Target, Assumptions, Target]:
        return self.target, self.assumptions, self.machine


class _Builds:
    """The builds that one thread has started."""

    def __init__(self, progress: Progress | None) -> None:
        self.pool = ThreadPoolExecutor(usable_cores(), thread_name_prefix="tile-compile")
        self.builds: list[Future[Any]] = []
        self._progress = progress

    def start(self, build: Callable[[], Any]) -> Future[Any]:
        self.builds.append(self.pool.submit(build))
        self.report()
        return self.builds[-1]

    def report(self) -> None:
        if self._progress:
            self._progress(sum(build.done() for build in self.builds), len(self.builds))


class _Current(threading.local):
    listener: Callable[[Need], object] | None = None


current = _Current()


@contextmanager
def precompiling(listener: Callable[[Need], object]) -> Iterator[None]:
    """In this block the thread's kernel calls launch nothing, and tell `listener` of each build that is not loaded."""
    current.listener = listener
    _launcher.set_precompiling(True)
    try:
        # Otherwise a GPU's backward pass runs on a thread of its own.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _launcher.set_precompiling(False)
        current.listener = None


@contextmanager
def compile_ahead(progress: Progress | None = None) -> Iterator[None]:
    """In this block the thread's kernel calls launch nothing, and their outputs are uninitialised.

    The kernels that they need compile in parallel, and are ready when the block ends. `progress` is told how many
    builds are done and how many have been started. A build that fails raises when its kernel is really called.
    """
    if current.listener is not None:
        yield
        return
    started = _Builds(progress)
    try:
        with precompiling(lambda need: need.compiler.start(*need.key, started.start)):
            yield
        for _ in as_completed(started.builds):
            started.report()
    finally:
        started.pool.shutdown(cancel_futures=True)
