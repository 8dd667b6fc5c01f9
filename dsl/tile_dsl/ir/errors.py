"""Source locations, and the errors that refusals raise."""

from __future__ import annotations

import linecache
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Location:
    """A span of the user's source. Columns count characters from 0; `caller` is the enclosing macro call.

    Where Python keeps no columns, the bytecode's `offset` orders the calls of one line.
    """

    file: str
    line: int
    column: int = 0
    end_column: int | None = None
    caller: Location | None = None
    offset: int = field(default=0, compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def excerpt(self) -> str:
        """The location, its source line and carets under the span."""
        text = linecache.getline(self.file, self.line).rstrip()
        lines = [f'  File "{self.file}", line {self.line}']
        if text:
            indent = len(text) - len(text.lstrip())
            start = max(self.column, indent)
            end = min(self.end_column or len(text), len(text))
            lines += ["    " + text[indent:], "    " + " " * (start - indent) + "^" * max(1, end - start)]
        above = [self.caller.excerpt()] if self.caller else []
        return "\n".join(above + lines)


class TileError(Exception):
    """A program or a call was refused: what is wrong, where, and what to do instead."""

    def __init__(self, message: str, location: Location | None = None, remedy: str | None = None) -> None:
        super().__init__(message, location, remedy)
        self.message = message
        self.location = location
        self.remedy = remedy

    def __str__(self) -> str:
        parts = [self.message]
        if self.location:
            parts.append(self.location.excerpt())
        if self.remedy:
            parts.append(f"Remedy: {self.remedy}")
        return "\n".join(parts)


class ProgramError(TileError, ValueError):
    """The kernel is wrong as it is written, whatever it is compiled for."""


class UnknownKeywordError(TileError):
    """A call passes `keyword`, which is neither a parameter nor a T.const."""

    keyword: str


class UnsupportedError(TileError):
    """The kernel may be right, but this compiler or this target cannot run it."""


class InternalError(TileError):
    """A fault of the compiler."""

    def __init__(self, message: str, location: Location | None = None, remedy: str | None = None) -> None:
        super().__init__(message, location, remedy or "This is a fault of the compiler: report it with the kernel.")


@dataclass(frozen=True)
class Remark:
    """Something that costs speed but not correctness, such as a loop that could not be pipelined."""

    message: str
    location: Location | None = None

    def __str__(self) -> str:
        return f"{self.location}: {self.message}" if self.location else self.message
