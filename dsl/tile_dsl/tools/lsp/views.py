"""A document's answers as the protocol's diagnostics, hints, hovers, lenses and actions."""

from __future__ import annotations

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from lsprotocol import types
from pygls.workspace import PositionCodec

from tile_dsl.library.fingerprints import digest
from tile_dsl.tools.lsp.answers import Listing, Place, Problem
from tile_dsl.tools.lsp.comments import MARK
from tile_dsl.tools.lsp.documents import Document
from tile_dsl.tools.lsp.kernels import Kernel, first_line
from tile_dsl.tools.lsp.settings import SECTION
from tile_dsl.tools.lsp.source import BOM, Span

OPEN_COMMAND = f"{SECTION}.openSource"

_HOW = f"For other values, write a comment above the kernel: {MARK} NAME=VALUE ..."
_MOST_HINTS = 3  # on one line, as a macro's may have many


class Files:
    """Generated sources and pictures, for the editor to open. They go when the server does."""

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="tile-lsp-")

    def delete(self) -> None:
        if "_folder" in vars(self):
            self._folder.cleanup()

    def uri_of(self, name: str, text: str) -> str:
        path = Path(self._folder.name, digest(text, 8), name)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        return path.as_uri()


class View:
    def __init__(self, document: Document, codec: PositionCodec) -> None:
        self._document, self._source, self._codec = document, document.source, codec

    def _position(self, line: int, column: int | None = None) -> types.Position:
        """By default the line's end."""
        before = BOM * (line == 1 and self._source.has_bom) + self._source.line(line)[:column]
        return types.Position(line - 1, self._codec.client_num_units(before))

    def _range(self, span: Span, moves: dict[int, int] | None = None) -> types.Range | None:
        if moves is not None and span.line not in moves:
            return None
        shift = moves[span.line] - span.line if moves else 0
        start, end = (
            self._position(span.line + shift, span.column),
            self._position(span.end_line + shift, span.end_column),
        )
        return types.Range(start, end)

    def diagnostics(self) -> list[types.Diagnostic]:
        document, found = self._document, list[types.Diagnostic]()
        problems: list[tuple[Problem, dict[int, int] | None]] = [
            (each, None) for each in [document.syntax_error] if each
        ]
        problems += [(problem, moves) for _, answer, moves in document.answers() for problem in answer.problems]
        problems += [(problem, moves) for _, details, moves in document.details() for problem in details.problems]
        for (span, severity, message, related), moves in problems:
            if (place := self._range(span, moves)) and not any((d.range, d.message) == (place, message) for d in found):
                others = [each for each in (self._related(other, moves) for other in related) if each]
                level = types.DiagnosticSeverity[severity]
                found.append(
                    types.Diagnostic(place, message, level, source=SECTION, related_information=others or None)
                )
        return found

    def _related(self, place: Place, moves: dict[int, int] | None) -> types.DiagnosticRelatedInformation | None:
        if place.path == self._source.path:
            uri, where = self._document.uri, self._range(place.span, moves)
        else:
            line, column, end_line, end_column = place.span
            start, end = types.Position(line - 1, column), types.Position(end_line - 1, end_column)
            uri, where = Path(place.path).absolute().as_uri(), types.Range(start, end)
        return types.DiagnosticRelatedInformation(types.Location(uri, where), place.role) if where else None

    def hints(self, wanted: types.Range) -> list[types.InlayHint]:
        lines: dict[int, dict[str, None]] = defaultdict(dict)
        hints = [
            types.InlayHint(
                self._position(line), f"defaults: {' '.join(answer.defaults)}", padding_left=True, tooltip=_HOW
            )
            for kernel, answer, moves in self._document.answers()
            if answer.defaults and (line := moves.get(kernel.node.lineno))
        ]
        for _, details, moves in self._document.details():
            for hint in (hint for hint in details.hints if hint.line in moves):
                lines[moves[hint.line]][hint.text] = None
        for line, texts in sorted(lines.items()):
            more = [f"and {len(texts) - _MOST_HINTS} more"] if len(texts) > _MOST_HINTS else []
            label = "; ".join([*list(texts)[:_MOST_HINTS], *more])
            hints.append(types.InlayHint(self._position(line), label, padding_left=True))
        hints.sort(key=lambda hint: hint.position.line)
        return [hint for hint in hints if wanted.start.line <= hint.position.line <= wanted.end.line]

    def hover(self, position: types.Position, files: Files) -> types.Hover | None:
        """The line's notes, a kernel's totals on its first line, and the picture of the tile that is pointed at."""
        line, word = position.line + 1, self._word_at(position)
        notes, blocks = dict[str, None](), list[str]()
        for kernel, details, moves in self._document.details():
            notes |= {f"- **{n.kind}**: {_escaped(n.text)}": None for n in details.notes if moves.get(n.line) == line}
            hinted = [hint for hint in details.hints if moves.get(hint.line) == line]
            if len(hinted) > _MOST_HINTS or not notes:
                notes |= {f"- **{hint.kind}**: {_escaped(hint.text)}": None for hint in hinted}
            if moves.get(kernel.node.lineno) == line:
                blocks += [f"```text\n{totals}\n```" for totals in details.totals]
            earlier = [each for each in details.pictures if moves.get(each.line, line + 1) <= line]
            named = [each for each in earlier if each.name == word and _holds(kernel, moves, line)]
            here = [each for each in earlier if moves[each.line] == line]
            for picture in (sorted(named, key=lambda each: each.line)[::-1] or here)[:1]:
                link = files.uri_of(f"{picture.name}.svg", picture.svg)
                blocks.append(f"```text\n{picture.text}\n```\n[The whole picture]({link})")
        text = "\n\n".join(filter(None, ["\n".join(notes), *dict.fromkeys(blocks)]))
        return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text)) if text else None

    def _word_at(self, position: types.Position) -> str | None:
        for word in re.finditer(r"(?<![.\w])\w+", self._source.line(position.line + 1)):
            start, end = (self._position(position.line + 1, column) for column in word.span())
            if start.character <= position.character <= end.character:
                return word[0]
        return None

    def listings(self) -> Iterator[tuple[Kernel, dict[int, int], Listing, types.Command]]:
        for kernel, details, moves in self._document.details():
            for listing in details.listings if kernel.node.lineno in moves else ():
                arguments = [self._document.uri, repr(kernel.key), listing.file_name]
                yield (
                    kernel,
                    moves,
                    listing,
                    types.Command(title=listing.title, command=OPEN_COMMAND, arguments=arguments),
                )

    def lenses(self) -> list[types.CodeLens]:
        lenses = []
        for kernel, moves, _, command in self.listings():
            line = moves.get(first_line(kernel.node), moves[kernel.node.lineno])
            start = self._position(line, self._source.whole_line(line).column)
            lenses.append(types.CodeLens(types.Range(start, self._position(line)), command))
        return lenses

    def actions(self, line: int) -> list[types.CodeAction]:
        """Some editors have no lenses, so those are actions too."""
        actions = []
        for kernel, answer, moves in self._document.answers():
            if answer.defaults and _holds(kernel, moves, line + 1) and (first := moves.get(first_line(kernel.node))):
                indent, start = (
                    self._source.line(first)[: self._source.whole_line(first).column],
                    self._position(first, 0),
                )
                comment = f"{indent}{MARK} {' '.join(answer.defaults)}{self._source.newline}"
                title = f"Write the defaults of {kernel.node.name} in a comment"
                edit = types.WorkspaceEdit({self._document.uri: [types.TextEdit(types.Range(start, start), comment)]})
                actions.append(types.CodeAction(title, types.CodeActionKind.RefactorRewrite, edit=edit))
        for kernel, moves, listing, command in self.listings():
            if _holds(kernel, moves, line + 1):
                title = f"Open {listing.file_name} ({listing.title})"
                actions.append(types.CodeAction(title, types.CodeActionKind.Source, command=command))
        return actions


def _holds(kernel: Kernel, moves: dict[int, int], line: int) -> bool:
    lines = [moves[old] for old in range(first_line(kernel.node), (kernel.node.end_lineno or 0) + 1) if old in moves]
    return bool(lines) and lines[0] <= line <= lines[-1]


def _escaped(text: str) -> str:
    """Markdown would take these for emphasis or tags, outside backticks."""
    return re.sub(r"`[^`]*`|([*<]|\b_)", lambda found: f"\\{found[1]}" if found[1] else found[0], text)
