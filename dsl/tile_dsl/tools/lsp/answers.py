"""What a worker is asked about one kernel, and what it answers. Lines are those of the text that it was given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tile_dsl.tools.lsp.kernels import Kernel
from tile_dsl.tools.lsp.settings import Settings
from tile_dsl.tools.lsp.source import Source, Span

Severity = Literal["Error", "Warning", "Information", "Hint"]


class Question(NamedTuple):
    """The worker answers nothing if the kernel's fingerprint is `known`. Unless it `builds`, it only checks."""

    source: Source
    kernel: Kernel
    settings: Settings
    known: str | None
    builds: bool


class Place(NamedTuple):
    path: str
    span: Span
    role: str


class Problem(NamedTuple):
    span: Span
    severity: Severity
    message: str
    related: tuple[Place, ...] = ()


class LineNote(NamedTuple):
    """Text about a line. Its `kind` is that of one of `explain`'s notes."""

    line: int
    kind: str
    text: str


class Picture(NamedTuple):
    """Of the tile that is allocated at `line`."""

    line: int
    name: str
    text: str
    svg: str


class Listing(NamedTuple):
    """Generated source, and the title of the lens that opens it."""

    title: str
    file_name: str
    text: str


@dataclass(frozen=True)
class Details:
    """`problems` are those that only a whole build finds, such as spills."""

    hints: tuple[LineNote, ...] = ()
    notes: tuple[LineNote, ...] = ()
    totals: tuple[str, ...] = ()
    pictures: tuple[Picture, ...] = ()
    listings: tuple[Listing, ...] = ()
    problems: tuple[Problem, ...] = ()

    def __add__(self, other: Details) -> Details:
        return Details(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class Answer:
    """A worker sends several, each in place of the last. `details` are None until it has looked for them.

    `defaults` are the values that no comment gave. The answer holds while the `fingerprint` of the statements
    that were needed stays the same, and each of the `imported` files keeps its time of change.
    """

    problems: tuple[Problem, ...] = ()
    defaults: tuple[str, ...] = ()
    details: Details | None = None
    fingerprint: str | None = None
    imported: tuple[tuple[str, int], ...] = ()
