"""Draws a map of a tile's elements as SVG: the whole from afar, and a part with a label in each cell."""

from __future__ import annotations

import colorsys
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

_MARGIN, _LINE, _RULER = 16, 20, 64
_LETTER = 7.3  # the width of one, at 12 pixels
_OVERVIEW_WIDTH, _OVERVIEW_HEIGHT = 640, 320
_LEGEND_ROWS = 16


@dataclass(frozen=True)
class Map:
    """`groups` and `lanes` are arrays of (rows, columns) that colour the overview and the cells; -1 is no element."""

    title: str
    captions: Sequence[str]
    groups: Any
    legend: Sequence[str]
    lanes: Any
    shows_threads: bool  # then groups are warps, whose colours must not be taken for those of lanes
    label: Callable[[int, int], tuple[str, ...]]
    row_name: Callable[[int], str]


def _colour(hue: float, lightness: float, saturation: float = 0.65) -> str:
    return "#" + "".join(f"{round(part * 255):02x}" for part in colorsys.hls_to_rgb(hue, lightness, saturation))


def _group_colour(tile: Map, group: int) -> str:
    """Eight hues, with neighbours far apart; further groups repeat them in other shades."""
    return (
        _colour(group * 3 % 8 / 8, (0.5, 0.72, 0.34, 0.87)[group // 8 % 4], 0.3)
        if tile.shows_threads
        else _lane_colour(4 * group)
    )


def _lane_colour(lane: int) -> str:
    """A hue for each four lanes or banks, and a shade for each of the four."""
    return _colour(lane // 4 * 3 % 8 / 8, 0.7 + lane % 4 * 0.07)


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}"{style and " " + style}>{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, style: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" {style}/>'


def _runs(values: Sequence[Any]) -> Iterator[tuple[int, int, Any]]:
    """The start, length and value of each run of equal values."""
    start = 0
    for value, run in itertools.groupby(values):
        yield start, (length := len(list(run))), value
        start += length


class _Page:
    def __init__(self) -> None:
        self.parts: list[str] = []
        self.width, self.height = 0.0, float(_MARGIN)

    def write(self, text: str, style: str = "") -> None:
        self.parts.append(_text(_MARGIN, self.height + 12, text, style))
        self.take(_MARGIN + len(text) * _LETTER, _LINE)

    def take(self, right: float, height: float) -> None:
        self.width, self.height = max(self.width, right), self.height + height

    def overview(self, tile: Map, rows: range, columns: range) -> None:
        height, width = tile.groups.shape
        across, down = min(16, _OVERVIEW_WIDTH / width), min(16, _OVERVIEW_HEIGHT / height)
        if min(across, down) >= 2:  # a tile is stretched only where square elements would blur
            across = down = min(across, down)
        left, top = _MARGIN + _RULER, self.height + _LINE
        self.parts.append('<g shape-rendering="crispEdges">')
        for row, count, groups in _runs(tile.groups.tolist()):
            for column, length, group in (run for run in _runs(groups) if run[2] >= 0):
                fill = f'fill="{_group_colour(tile, group)}"'
                self.parts.append(_box(left + column * across, top + row * down, length * across, count * down, fill))
        right, bottom, outline = left + width * across, top + height * down, 'fill="none" stroke="#000"'
        self.parts += ["</g>", _box(left, top, width * across, height * down, f'{outline} stroke-opacity="0.3"')]
        if len(rows) * len(columns) < tile.groups.size:
            frame = left + columns.start * across, top + rows.start * down, len(columns) * across, len(rows) * down
            self.parts.append(_box(*frame, f'{outline} stroke-width="2"'))
        ruler, ending = 'font-size="10" fill="#555"', 'font-size="10" fill="#555" text-anchor="end"'
        self.parts += [_text(left, top - 5, "0", ruler), _text(left - 6, top + 10, tile.row_name(0), ending)]
        if width > 2:
            self.parts.append(_text(right, top - 5, str(width - 1), ending))
        if height > 1:
            self.parts.append(_text(left - 6, bottom, tile.row_name(height - 1), ending))
        pitch = 30 + max(map(len, tile.legend)) * _LETTER
        for group, name in enumerate(tile.legend):
            x, y = right + 24 + group // _LEGEND_ROWS * pitch, top + group % _LEGEND_ROWS * _LINE
            self.parts += [_box(x, y, 14, 14, f'fill="{_group_colour(tile, group)}"'), _text(x + 20, y + 11, name)]
            self.take(x + pitch, 0)
        self.take(right, max(bottom - top, min(len(tile.legend), _LEGEND_ROWS) * _LINE) + 2 * _LINE)

    def cells(self, tile: Map, rows: range, columns: range) -> None:
        labels = {(r, c): tile.label(r, c) for r in rows for c in columns if tile.lanes[r, c] >= 0}
        longest = max(len(line) for label in [*labels.values(), (str(columns[-1]),)] for line in label)
        width, height = 6 * longest + 7, 11 * max(map(len, labels.values()), default=1) + 8
        left, top = _MARGIN + _RULER - columns.start * width, self.height + _LINE - rows.start * height
        self.parts.append('<g font-size="10" text-anchor="middle">')
        for column in columns:
            self.parts.append(_text(left + (column + 0.5) * width, self.height + 15, str(column), 'fill="#555"'))
        for row in rows:
            y = top + (row + 0.5) * height + 3
            self.parts.append(_text(_MARGIN + _RULER - 6, y, tile.row_name(row), 'fill="#555" text-anchor="end"'))
        for (row, column), label in labels.items():
            x, y = left + column * width, top + row * height
            self.parts.append(_box(x, y, width - 1, height - 1, f'fill="{_lane_colour(tile.lanes[row, column])}"'))
            self.parts += [_text(x + (width - 1) / 2, y + 12.5 + 11 * n, line) for n, line in enumerate(label)]
        self.parts.append("</g>")
        self.take(left + columns.stop * width, _LINE + len(rows) * height)


def draw(tile: Map, rows: range, columns: range) -> str:
    """`rows` and `columns` are the part that gets labels."""
    page = _Page()
    page.write(tile.title, 'font-weight="bold"')
    for caption in tile.captions:
        page.write(caption)
    is_part = len(rows) * len(columns) < tile.groups.size
    if is_part or len(tile.legend) > 1:
        page.overview(tile, rows, columns)
    page.write(
        ("The part in the frame" if is_part else "Each element")
        + (", coloured by lane" if tile.shows_threads else "")
        + ":"
    )
    page.cells(tile, rows, columns)
    width, height = round(page.width + _MARGIN), round(page.height + _MARGIN)
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    font = 'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="12"'
    head = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', _box(0, 0, width, height, 'fill="#fff"')]
    return "\n".join([*head, *page.parts, "</svg>\n"])
