"""Work in child processes, so that a crash, a hang or a poisoned CUDA context costs only that piece of work.

Children are forked, which saves importing torch again. So a parent must never start CUDA itself.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_FORK = multiprocessing.get_context("fork")


class ChildFailed(Exception):
    pass


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


class Child(Generic[T]):
    """Starts `work` at once. Iterating gives what it yields, then raises `ChildFailed` unless it ended well in time."""

    def __init__(self, work: Callable[[], Iterable[T]], seconds: float) -> None:
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._receiver, sender = _FORK.Pipe(duplex=False)
        self._process = _FORK.Process(target=_serve, args=(work, sender))
        self._process.start()
        sender.close()

    def __iter__(self) -> Iterator[T]:
        try:
            while self._receiver.poll(max(0, self._deadline - time.monotonic())):
                kind, value = self._receiver.recv()
                if kind == "done":
                    return
                if kind == "failed":
                    raise ChildFailed(value)
                yield value
            raise ChildFailed(f"stopped after {self._seconds:.0f} s")
        except EOFError:
            self._process.join(5)
            raise ChildFailed(f"the process died with status {self._process.exitcode}") from None
        finally:
            self.stop()

    def stop(self) -> None:
        """Ends the child, and the compilers that it started."""
        assert self._process.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()


def run_in_parallel(tasks: Sequence[Callable[[], object]], seconds: float) -> None:
    """Runs `tasks` for their side effects, in order of starting, on as many processes as there are cores."""
    taken = _FORK.Value("i", 0)

    def work() -> Iterator[None]:
        while True:
            with taken.get_lock():
                index, taken.value = taken.value, taken.value + 1
            if index >= len(tasks):
                return
            with suppress(Exception):  # it fails again when it is measured, and is reported then
                tasks[index]()
            yield None

    children = [Child(work, seconds) for _ in range(min(len(tasks), len(os.sched_getaffinity(0)), 16))]
    try:
        for child in children:
            with suppress(ChildFailed):
                list(child)
    except KeyboardInterrupt:
        for child in children:
            child.stop()
        raise


def in_turns(
    items: Sequence[U], prepare: Callable[[U], object], finish: Callable[[U], Iterable[T]], seconds: float
) -> Iterator[tuple[int, T]]:
    """Processes `prepare` their shares of the items side by side. When all have, they `finish` them one at a time."""
    count = min(len(items), len(os.sched_getaffinity(0)), 16)
    prepared, turn = _FORK.Barrier(count), _FORK.Lock()

    def work(first: int) -> Iterator[tuple[int, T]]:
        numbers = range(first, len(items), count)
        for number in numbers:
            with suppress(Exception):  # it fails again when it is finished, and is reported then
                prepare(items[number])
        prepared.wait()
        with turn:
            results = [(number, result) for number in numbers for result in finish(items[number])]
        yield from results

    with ExitStack() as stack:
        children = [Child(partial(work, first), seconds) for first in range(count)]
        for child in children:
            stack.callback(child.stop)
        yield from (result for child in children for result in child)


def _serve(work: Callable[[], Iterable[object]], sender: Connection) -> None:
    os.setpgrp()
    try:
        for value in work():
            sender.send(("value", value))
        sender.send(("done", None))
    except Exception as error:
        traceback.print_exc(limit=-4)
        sender.send(("failed", summary(error)))
