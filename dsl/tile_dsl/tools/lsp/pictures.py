"""A corner of a layout's picture as text, which every editor can show in a hover."""

from __future__ import annotations

from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.tools.buffers import BufferReport
from tile_dsl.tools.lsp.answers import Picture
from tile_dsl.tools.plots import as_svg, map_of
from tile_dsl.tools.wording import by

_ROWS, _COLUMNS = 10, 10  # enough to see a matmul's layout, or a swizzle, start again
_CHUNK_BYTES = 16  # that a swizzle keeps together


def picture_of(line: int, tile: BufferReport) -> Picture:
    drawn, _ = map_of(f"{tile.name}: {by(tile.shape)} {tile.dtype}", tile)
    (height, width), layout = drawn.groups.shape, tile.layout
    step = _CHUNK_BYTES // layout.element_bytes if isinstance(layout, SharedLayout) and layout.swizzle else 1
    columns = range(0, width, step)[:_COLUMNS]
    table = [["", *map(str, columns)]]
    for row in range(min(height, _ROWS)):
        cells = (":".join(drawn.label(row, column)) if drawn.lanes[row, column] >= 0 else "" for column in columns)
        table.append([drawn.row_name(row), *cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    grid = [" ".join(cell.rjust(size) for cell, size in zip(row, widths, strict=True)).rstrip() for row in table]
    title = f"{drawn.title}, {'thread and register' if drawn.shows_threads else 'bank'} of each element"
    return Picture(line, tile.name, "\n".join([title, *drawn.captions[2:], *grid]), as_svg(drawn))
