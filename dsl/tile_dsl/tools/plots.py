"""`plot_layout`: which thread and register hold each element of a fragment, and which bank each of a shared tile."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tile_dsl.backends.cuda.layout.algebra import Layout
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.backends.cuda.pipeline import schedule
from tile_dsl.ir.errors import TileError
from tile_dsl.ir.evaluate import evaluate
from tile_dsl.ir.expr import Var
from tile_dsl.language.tiles import layouts
from tile_dsl.targets.architectures import WARP
from tile_dsl.targets.selection import Target
from tile_dsl.tools.accesses import BANK_BYTES, BANKS
from tile_dsl.tools.buffers import BufferReport, find_buffers
from tile_dsl.tools.notes import describe_fragment, describe_shared
from tile_dsl.tools.subject import Subject, find_subject
from tile_dsl.tools.svg import Map, draw
from tile_dsl.tools.wording import by, counted

_Region = tuple[slice, slice] | None
_IGNORED = ("colormap", "verbose", "formats")  # keywords that TileLang has for a layout
_LINE_LENGTH = 32  # of a tile with one axis, which is wrapped
_ROWS, _MOST_ROWS = 16, 32  # that get labels by default: of a large tile, and of one that then has them all


@dataclass(frozen=True)
class Picture:
    """A notebook shows it. `holders` has the tile's shape: each element's (thread, register), bank or place."""

    svg: str = field(repr=False)
    holders: Any = field(repr=False, compare=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg


def plot_layout(
    kernel: Any,
    /,
    *arguments: Any,
    buffer: str | None = None,
    region: tuple[slice, slice] | None = None,
    save_directory: str | os.PathLike[str] | None = None,
    target: str | None = None,
    **keywords: Any,
) -> dict[str, Picture]:
    """A picture of each fragment and shared tile of a kernel, by name. It takes the arguments of `explain`.

    A T.Fragment or a T.Layout may stand for the kernel: `plot_layout(layout, save_directory="./tmp", name="layout")`.

    Args:
        buffer: The name of the only one to draw.
        region: The rows and the columns that get labels. By default all of a small tile, or a corner of a large one.
        save_directory: Where to write each as `<name>.svg`.
    """
    if isinstance(kernel, layouts.Layout):
        named = dict(zip(("save_directory", "name"), arguments, strict=False)) | keywords
        for key in sorted(named.keys() - {"save_directory", "name", *_IGNORED}):
            raise TileError(f"A picture of a layout takes no `{key}`.", remedy="Pass save_directory, name or region.")
        name, save_directory = named.get("name", "layout"), named.get("save_directory", save_directory or "tmp")
        pictures = {name: _written_picture(name, kernel, region)}
    else:
        subject = find_subject(kernel, arguments, keywords)
        pictures = _kernel_pictures(subject, subject.cuda_target(target), buffer, region)
    if save_directory is not None:
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        for name, picture in pictures.items():
            picture.save(Path(save_directory, f"{name}.svg"))
    return pictures


def _kernel_pictures(subject: Subject, chosen: Target, buffer: str | None, region: _Region) -> dict[str, Picture]:
    tiles: dict[str, BufferReport] = {}
    for launch in subject.program.launches:
        context = schedule(subject.program, launch, chosen, subject.assumptions(chosen)).context
        for tile in (tile for tile in find_buffers(launch, context) if tile.layout):
            count = sum(other.name == tile.name for other in tiles.values())
            tiles[tile.name + (f".{count + 1}" if count > 0 else "")] = tile
    if not tiles:
        raise TileError(
            f"`{subject.name}` uses no fragment and no shared tile.", remedy="`explain` shows its accesses."
        )
    if buffer is not None and buffer not in tiles:
        message = f"`{subject.name}` uses no fragment or shared tile named `{buffer}`."
        raise TileError(message, remedy=f"Choose from {', '.join(tiles)}.")
    pictures = {}
    for name, tile in tiles.items():
        if buffer in (None, name):
            title = f"{name}: {by(tile.shape)} {tile.dtype}, in {subject.name} on {chosen.architecture}"
            drawn, holders = map_of(title, tile)
            pictures[name] = Picture(as_svg(drawn, region), holders)
    return pictures


def _written_picture(name: str, layout: layouts.Layout, region: _Region) -> Picture:
    """The user's function is called for each element."""
    shape, title = tuple(layout.shape), f"{name}: {by(layout.shape)}"
    if not shape or not all(isinstance(size, int) and size > 0 for size in shape):
        raise TileError(f"The layout {name} has no fixed shape to draw.", remedy="Give it sizes that are integers.")
    copy = (0,) if isinstance(layout, layouts.Fragment) and layout.replicate_size > 1 else ()
    stored = np.array([np.hstack(layout(*index, *copy)) for index in np.ndindex(shape)]).reshape(*shape, -1)
    if isinstance(layout, layouts.Fragment):
        holders = np.stack([stored[..., 0], _flattened(stored[..., 1:])], -1)
        tile = _fragment_map(
            title, f"the first of {layout.replicate_size} copies" if copy else "as written", holders, []
        )
    else:
        holders = _flattened(stored)
        tile = _place_map(title, holders)
    return Picture(draw(tile, *_labelled(tile, region, 32)), holders)


def _flattened(indices: Any) -> Any:
    """Row-major places in the least array that has these indices, which run along the last axis."""
    parts = tuple(np.moveaxis(indices, -1, 0))
    return np.ravel_multi_index(parts, [part.max() + 1 for part in parts])


def map_of(title: str, tile: BufferReport) -> tuple[Map, Any]:
    """Of a tile that has a layout; and the `holders` of its picture."""
    if isinstance(layout := tile.layout, SharedLayout):
        holders = _banks(layout)
        return _shared_map(title, describe_shared(layout), holders, layout.element_bytes), holders
    assert layout is not None
    holders, copies = _holders(layout)
    holders[..., 0] += tile.first_thread
    return _fragment_map(title, describe_fragment(layout), holders, copies), holders


def as_svg(tile: Map, region: _Region = None) -> str:
    return draw(tile, *_labelled(tile, region, 32 if tile.shows_threads else 64))


def _holders(layout: Layout) -> tuple[Any, list[int]]:
    """Each element's first thread and its register; and how far after that thread the others that hold it come."""
    threads, registers = (part.ravel() for part in np.mgrid[: layout.thread_count, : layout.register_count])
    is_first = layout.replica(threads) == 0
    holders = np.zeros((*layout.padded_shape, 2), np.int64)
    holders[layout.element(threads[is_first], registers[is_first])] = np.stack([threads, registers], -1)[is_first]
    copies = [thread for thread in range(1, layout.thread_count) if not any(layout.element(thread, 0))]
    return holders[tuple(map(slice, layout.shape))], copies


def _banks(layout: SharedLayout) -> Any:
    indices = tuple(Var("index") for _ in layout.shape)
    offsets = evaluate(layout.offset(indices), dict(zip(indices, np.indices(layout.shape), strict=True)))
    return offsets * layout.element_bytes // BANK_BYTES % BANKS


def _as_rows(values: Any) -> Any:
    if values.ndim > 1:
        return values.reshape(-1, values.shape[-1])
    length = min(values.size, _LINE_LENGTH)
    return np.pad(values.ravel(), (0, -values.size % length), constant_values=-1).reshape(-1, length)


def _row_names(shape: tuple[int, ...]) -> Callable[[int], str]:
    if len(shape) < 2:
        return lambda row: f"{row * _LINE_LENGTH} +"
    return lambda row: ",".join(map(str, np.unravel_index(row, shape[:-1])))


def _fragment_map(title: str, description: str, holders: Any, copies: list[int]) -> Map:
    threads, registers = _as_rows(holders[..., 0]), _as_rows(holders[..., 1])
    captions = [
        f"A fragment: {description}.",
        "T is the thread, and r its register. Registers count elements, whatever their width.",
    ]
    if copies:
        listed = [f"T+{step}" for step in copies]
        captions.append(f"Also held by {', '.join(listed if len(listed) < 8 else [*listed[:4], '...', listed[-1]])}.")
    warps = np.unique(threads[threads >= 0] // WARP)
    return Map(
        title,
        captions,
        groups=np.where(threads < 0, -1, np.searchsorted(warps, threads // WARP)),
        legend=[f"warp {warp}" for warp in warps],
        lanes=np.where(threads < 0, -1, threads % WARP),
        shows_threads=True,
        label=lambda row, column: (f"T{threads[row, column]}", f"r{registers[row, column]}"),
        row_name=_row_names(holders.shape[:-1]),
    )


def _shared_map(title: str, description: str, holders: Any, element_bytes: int) -> Map:
    banks, span = _as_rows(holders), math.ceil(element_bytes / BANK_BYTES)
    first = f" the first of {counted(span, 'bank')}" if span > 1 else " its bank"
    return Map(
        title,
        [f"A shared tile: {description}.", f"Each element shows{first}, of {BANKS} that are {BANK_BYTES} bytes wide."],
        groups=banks // 4,
        legend=[f"banks {bank}-{bank + 3}" for bank in range(0, int(banks.max()) + 1, 4)],
        lanes=banks,
        shows_threads=False,
        label=lambda row, column: (str(banks[row, column]),),
        row_name=_row_names(holders.shape),
    )


def _place_map(title: str, holders: Any) -> Map:
    places, size = _as_rows(holders), -(-(int(holders.max()) + 1) // 8)
    return Map(
        title,
        ["Each element shows its place in memory."],
        groups=places // size,
        legend=[f"from {start}" for start in range(0, int(holders.max()) + 1, size)],
        lanes=np.where(places < 0, -1, places // size * 4 + places % size * 4 // size),
        shows_threads=False,
        label=lambda row, column: (str(places[row, column]),),
        row_name=_row_names(holders.shape),
    )


def _labelled(tile: Map, region: _Region, widest: int) -> tuple[range, range]:
    height, width = tile.groups.shape
    if region is None:
        return range(height if height <= _MOST_ROWS else _ROWS), range(min(width, widest))
    remedy = f"Give a slice of its {counted(height, 'row')} and one of its {counted(width, 'column')}, with no steps."
    if not (isinstance(region, tuple) and len(region) == 2 and all(isinstance(part, slice) for part in region)):
        raise TileError(f"`region` is {region!r}.", remedy=remedy)
    rows, columns = range(height)[region[0]], range(width)[region[1]]
    if not rows or not columns or (rows.step, columns.step) != (1, 1):
        raise TileError(f"The region is no part of {tile.title}.", remedy=remedy)
    return rows, columns
