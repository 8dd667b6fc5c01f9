"""Puts a refusal, an exception or a remark at its place in the open file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import FrameType, TracebackType

from tile_dsl.frontend.source import _frame_location
from tile_dsl.ir.errors import Location, TileError
from tile_dsl.tools.explanation import callers
from tile_dsl.tools.lsp.answers import Place, Problem, Question, Severity
from tile_dsl.tools.lsp.source import Source

_MOST_RELATED = 8


class Placer:
    """`files` are the user's, by path."""

    def __init__(self, question: Question, files: Mapping[str, Source]) -> None:
        self._source, self._files = question.source, files
        self._name = question.source.span_of_name(question.kernel.node)

    def own(self, location: Location | None) -> list[Location]:
        """It and its callers, as far as they are in the open file."""
        return [place for place in callers(location) if place.file == self._source.path]

    def problem(self, severity: Severity, message: str, location: Location | None = None) -> Problem:
        """At the innermost place in the open file, or else at the kernel's name. Other places are related to it."""
        chain = [place for place in callers(location) if place.file in self._files or self.own(place)[:1] == [place]]
        if not (own := self.own(location)):
            span, inside = self._name, len(chain)
        else:
            span, inside = self._source.span_of(own[0]), chain.index(own[0])
            span = self._name if span == self._source.whole_line(self._name.line) else span
        related = [
            Place(place.file, self._files.get(place.file, self._source).span_of(place), role)
            for at, place in enumerate(chain[:_MOST_RELATED])
            if at != inside and (role := "called from here" if at > inside else "through here" if at else "raised here")
        ]
        return Problem(span, severity, message, tuple(related))

    def of_error(self, severity: Severity, error: BaseException, advice: str = "") -> Problem:
        location = self._of_traceback(error.__traceback__)
        if isinstance(error, TileError):
            lines = [error.message, *([f"Remedy: {error.remedy}"] if error.remedy else [])]
            location = error.location if self.own(error.location) or not location else location
        elif isinstance(error, SyntaxError) and error.filename == self._source.path:
            lines, location = [f"SyntaxError: {error.msg}"], syntax_error_location(self._source, error)
        else:
            lines = [f"{type(error).__name__}: {error}".removeprefix("NotAllowed: ").removesuffix(": ")]
        return self.problem(severity, "\n".join(filter(None, [*lines, advice])), location)

    def of_frame(self, frame: FrameType | None) -> Location | None:
        """Where the user's code stands."""
        frames = []
        while frame:
            frames.append((frame, frame.f_lasti, frame.f_lineno))
            frame = frame.f_back
        return self._chain(reversed(frames))

    def _of_traceback(self, entry: TracebackType | None) -> Location | None:
        frames = []
        while entry:
            frames.append((entry.tb_frame, entry.tb_lasti, entry.tb_lineno))
            entry = entry.tb_next
        return self._chain(frames)

    def _chain(self, frames: Iterable[tuple[FrameType, int, int | None]]) -> Location | None:
        location = None
        for frame, offset, line in [each for each in frames if each[0].f_code.co_filename in self._files][-32:]:
            location = _frame_location(
                id(frame.f_code), frame.f_code, offset, line or frame.f_code.co_firstlineno, location
            )
        return location


def syntax_error_location(source: Source, error: SyntaxError) -> Location:
    line = min(error.lineno or 1, len(source.lines))
    column = max(0, min((error.offset or 1) - 1, len(source.line(line)) - 1))
    end = (error.end_offset or 0) - 1 if error.end_lineno == line else 0
    return Location(source.path, line, column, max(end, column + 1))
