"""An open file, and the latest answer for each of its kernels."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tile_dsl.tools.lsp.answers import Answer, Details, Problem, Question
from tile_dsl.tools.lsp.kernels import PACKAGES, Kernel, find_kernels, first_line
from tile_dsl.tools.lsp.problems import syntax_error_location
from tile_dsl.tools.lsp.settings import Settings
from tile_dsl.tools.lsp.source import Source
from tile_dsl.tools.lsp.workers import WorkerFailed, ask

_WORKERS = 2  # for one file, so that a slow kernel does not hold up the others


class Shown(NamedTuple):
    """`moves` has where the lines of the answer, and of its kernel, are now."""

    kernel: Kernel
    answer: Answer
    moves: dict[int, int]


@dataclass
class _Entry:
    """While a kernel is looked at anew, the `details` of an earlier text are still shown."""

    kernel: Kernel
    source: Source
    answer: Answer = field(default_factory=Answer)
    details: tuple[Kernel, Source, Details] | None = None
    is_complete: bool = False

    def differs_from(self, kernel: Kernel, source: Source) -> bool:
        return _text_of(self.kernel, self.source) != _text_of(kernel, source)

    @property
    def fingerprint(self) -> str | None:
        try:
            is_current = all(os.stat(path).st_mtime_ns == changed for path, changed in self.answer.imported)
        except OSError:
            return None
        return self.answer.fingerprint if self.is_complete and is_current else None


class Document:
    """`changed` is called whenever there is something new to show. All documents share the `slots` for workers."""

    def __init__(self, uri: str, changed: Callable[[Document], None], slots: asyncio.Semaphore) -> None:
        self.uri, self._changed, self._slots = uri, changed, slots
        self.source, self.version, self.edits = Source("", ""), 0, 0
        self.syntax_error: Problem | None = None
        self._entries: dict[tuple[str, int], _Entry] = {}
        self._moves: dict[Source, dict[int, int]] = {}
        self._task: asyncio.Task[None] | None = None

    def edit(self, source: Source, version: int) -> None:
        self.source, self.version, self._moves = source, version, {}
        self.edits += 1

    def analyse(self, settings: Settings, delay: float = 0) -> None:
        self.stop()
        self._task = asyncio.create_task(self._analyse(self.source, settings, delay))

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def settled(self) -> None:
        while self._task and not self._task.done():
            await asyncio.wait([self._task])

    def answers(self) -> Iterator[Shown]:
        return (Shown(each.kernel, each.answer, self._moved(each.source)) for each in self._entries.values())

    def details(self) -> Iterator[tuple[Kernel, Details, dict[int, int]]]:
        for kernel, source, details in (each.details for each in self._entries.values() if each.details):
            yield kernel, details, self._moved(source)

    def _moved(self, earlier: Source) -> dict[int, int]:
        if earlier not in self._moves:
            self._moves[earlier] = self.source.moves_from(earlier)
        return self._moves[earlier]

    async def _analyse(self, source: Source, settings: Settings, delay: float) -> None:
        await asyncio.sleep(delay)
        self.syntax_error = None
        try:
            is_ours = any(word in source.text for word in (*PACKAGES, "prim_func"))
            kernels = find_kernels(source.tree) if is_ours else []
        except SyntaxError as error:
            span = source.span_of(syntax_error_location(source, error))
            self.syntax_error = Problem(span, "Error", f"SyntaxError: {error.msg}")
            self._changed(self)
            return
        self._entries = {kernel.key: self._entries.get(kernel.key) or _Entry(kernel, source) for kernel in kernels}
        turns = asyncio.Semaphore(_WORKERS)

        edited = [kernel for kernel in kernels if self._entries[kernel.key].differs_from(kernel, source)]

        async def look_at(kernel: Kernel) -> None:
            """The edited kernel comes first. Of the others, all are checked before any is built."""
            entry = self._entries[kernel.key]
            for builds in [True] if kernel in edited[:1] or len(kernels) <= _WORKERS else [False, True]:
                async with turns, self._slots:
                    await self._ask(Question(source, kernel, settings, entry.fingerprint, builds))
                if entry.is_complete:
                    return

        await asyncio.gather(*map(look_at, dict.fromkeys([*edited, *kernels])))
        self._changed(self)

    async def _ask(self, question: Question) -> None:
        kernel, source, entry, answers = question.kernel, question.source, self._entries[question.kernel.key], []

        def receive(answer: Answer) -> None:
            entry.kernel, entry.source, entry.answer, entry.is_complete = kernel, source, answer, False
            entry.details = entry.details if answer.details is None else (kernel, source, answer.details)
            answers.append(answer)
            self._changed(self)

        try:
            await ask(question, receive)
        except (WorkerFailed, OSError) as failure:
            problem = Problem(source.span_of_name(kernel.node), "Warning", str(failure))
            known = answers[-1] if answers else Answer()
            receive(Answer((*known.problems, problem), known.defaults, known.details or Details()))
        # With no answer, nothing that the kernel needs has changed or moved.
        entry.kernel, entry.source, entry.is_complete = kernel, source, entry.answer.details is not None
        if entry.answer.details is not None:
            entry.details = kernel, source, entry.answer.details


def _text_of(kernel: Kernel, source: Source) -> list[str]:
    """With the line for its comment."""
    outermost = kernel.functions[0]
    return source.lines[max(0, first_line(outermost) - 2) : outermost.end_lineno]
