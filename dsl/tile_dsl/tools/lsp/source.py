"""A file's text as Python and the protocol both count its lines, and the span that a location stands for."""

from __future__ import annotations

import ast
import difflib
import re
from functools import cached_property
from typing import NamedTuple

from tile_dsl.ir.errors import Location

BOM = "\ufeff"


class Span(NamedTuple):
    """Lines count from 1, and columns count characters from 0."""

    line: int
    column: int
    end_line: int
    end_column: int


class Source:
    def __init__(self, path: str, text: str) -> None:
        self.path, self.has_bom = path, text.startswith(BOM)
        self.lines = re.split(r"\r\n|\r|\n", text.removeprefix(BOM))  # `splitlines` would also split at a form feed
        self.text, self.newline = "\n".join(self.lines), "\r\n" if "\r\n" in text else "\n"

    @cached_property
    def tree(self) -> ast.Module:
        try:
            return ast.parse(self.text, self.path)
        except (ValueError, RecursionError, MemoryError) as error:  # a null byte, or nesting too deep for the parser
            raise SyntaxError(str(error) or "it is nested too deeply") from None

    def line(self, number: int) -> str:
        return self.lines[number - 1] if 0 < number <= len(self.lines) else ""

    def whole_line(self, number: int) -> Span:
        text = self.line(number)
        return Span(number, len(text) - len(text.lstrip()), number, max(len(text.rstrip()), 1))

    def span_of_name(self, node: ast.FunctionDef) -> Span:
        found = re.search(r"def\s+(\w+)", self.line(node.lineno))
        return Span(node.lineno, found.start(1), node.lineno, found.end(1)) if found else self.whole_line(node.lineno)

    def span_of(self, location: Location) -> Span:
        """A location has no end if it takes several lines, and the tree then tells where that is."""
        line, column = location.line, location.column
        if location.end_column is not None:
            return Span(line, column, line, location.end_column)
        nodes = (node for node in ast.walk(self.tree) if isinstance(node, ast.expr | ast.stmt) and node.lineno == line)
        spans = [self._span_of_node(node) for node in nodes if not hasattr(node, "body") or isinstance(node, ast.expr)]
        whole = self.whole_line(line)
        longer = [span for span in spans if span.column == column and span.end_line > line]
        return min(longer, default=whole._replace(column=max(column, whole.column)))

    def _span_of_node(self, node: ast.expr | ast.stmt) -> Span:
        def characters(line: int, offset: int) -> int:
            return len(self.line(line).encode()[:offset].decode(errors="ignore"))

        last = node.end_lineno or node.lineno
        return Span(
            node.lineno, characters(node.lineno, node.col_offset), last, characters(last, node.end_col_offset or 0)
        )

    def moves_from(self, earlier: Source) -> dict[int, int]:
        """Where each line of an earlier text is now. One that was edited in place has not moved."""
        moves: dict[int, int] = {}
        for _, start, stop, new_start, new_stop in difflib.SequenceMatcher(
            None, earlier.lines, self.lines
        ).get_opcodes():
            if stop - start == new_stop - new_start:
                moves |= zip(range(start + 1, stop + 1), range(new_start + 1, new_stop + 1), strict=True)
        return moves
