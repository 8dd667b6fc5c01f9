"""The `# tile-ops:` comments above a kernel, which hold the words of a command line."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from tile_dsl.ir.errors import Location, TileError
from tile_dsl.tools.lsp.kernels import Kernel, first_line
from tile_dsl.tools.lsp.source import Source

MARK = "# tile-ops:"
OPTIONS = ("--grid", "--block", "--target")

_COMMENT = re.compile(r"\s*#\s*tile-ops:")
_TOKEN = re.compile(r"""(["']).*?\1|(?P<end>,?\s*(#.*)?$)|(?P<gap>,?\s+)|.""")


class Word(NamedTuple):
    """The value of a name or of an option. One above an enclosing function is shared by all the kernels in that."""

    text: str
    location: Location
    is_shared: bool


def read_comments(source: Source, kernel: Kernel) -> dict[str, Word]:
    words = {}
    for function in kernel.functions:
        first = first_line(function)
        while source.line(first - 1).lstrip().startswith("#"):
            first -= 1
        for number in range(first, function.lineno):
            for name, text, location in _assignments(source, number):
                words[name] = Word(text, location, function is not kernel.node)
    return words


def _assignments(source: Source, number: int) -> Iterator[tuple[str, str, Location]]:
    line = source.line(number)
    spans = _words(line, mark.end()) if (mark := _COMMENT.match(line)) else iter(())
    for start, end in spans:
        if line[start:end] in OPTIONS:
            end = next(spans, (end, end))[1]
        word, location = line[start:end], Location(source.path, number, start, end)
        word = word[1:-1] if word[0] == word[-1] in "'\"" else word  # as it was quoted for a shell
        parts = re.fullmatch(rf"({'|'.join(OPTIONS)})[= ]\s*(.+)|([^\W\d]\w*)=(.+)", word)
        if not parts:
            remedy = f"Write such as M=4096 or X=float16[8,64], with no spaces around `=`; or {', '.join(OPTIONS)}."
            raise TileError(f"{word!r} is not NAME=VALUE, nor an option with its value.", location, remedy)
        yield parts[1] or parts[3], parts[2] or parts[4], location


def _words(line: str, position: int) -> Iterator[tuple[int, int]]:
    """Spaces part words, unless they are in brackets or quotes. A comma may follow a word, and `#` ends them all."""
    start, depth = None, 0
    for token in _TOKEN.finditer(line, position):
        if token["end"] is not None or (token["gap"] and depth <= 0):
            if start is not None:
                yield start, token.start()
            start = None
        else:
            start = token.start() if start is None else start
            depth += (token[0] in "([{") - (token[0] in ")]}")
