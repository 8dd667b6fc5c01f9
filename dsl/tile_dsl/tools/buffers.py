"""Each buffer of a program as the user declared it, with the layout that it was given."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tile_dsl.analysis.effects import effects
from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.layout.algebra import Layout
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.ir.errors import Location
from tile_dsl.ir.explicit import AllocateBarriers, ThreadGroup
from tile_dsl.ir.expr import Buffer, known_int
from tile_dsl.ir.printer import format_expr
from tile_dsl.ir.stmt import Allocate, Launch
from tile_dsl.ir.visit import find_all
from tile_dsl.tools.notes import describe_fragment, describe_shared


@dataclass(frozen=True)
class BufferReport:
    """A run-time size is its expression's text. `first_thread` is that of the thread group which holds a fragment."""

    location: Location | None
    name: str
    shape: tuple[int | str, ...]
    dtype: str
    scope: str
    layout: Layout | SharedLayout | None = field(default=None, repr=False)
    stages: int = 1
    first_thread: int = 0

    @staticmethod
    def of(buffer: Buffer) -> BufferReport:
        shape = tuple(format_expr(size) if (known := known_int(size)) is None else known for size in buffer.shape)
        dtype = f"uint8 of {buffer.holds}" if buffer.holds else str(buffer.dtype)
        return BufferReport(buffer.location, buffer.name, shape, dtype, buffer.scope)

    @property
    def layout_in_words(self) -> str | None:
        if isinstance(self.layout, SharedLayout):
            return ("in shared memory, " if self.scope != "shared" else "") + describe_shared(self.layout)
        return describe_fragment(self.layout) if self.layout else None


def find_buffers(launch: Launch, context: Context | None = None) -> Iterator[BufferReport]:
    """Those that the launch allocates. They have layouts only with the `context` of its schedule."""
    # A fragment that had to move to shared memory is a new buffer with the same place in the source.
    shared = {tile.location: tile for tile in context.offsets if tile.location} if context else {}
    groups = [(stmt.members.start, effects(stmt.body).touched) for stmt in find_all(launch.body, ThreadGroup)]
    for allocation in find_all(launch.body, Allocate):
        report = BufferReport.of(tile := allocation.buffer)
        if isinstance(allocation, AllocateBarriers):
            report = replace(report, dtype="mbarrier")
        elif context and (tile in context.layouts or tile.location in shared):
            report = replace(
                report,
                layout=context.layouts.get(tile) or SharedLayout.of(tile),
                stages=context.stages[tile].stages if tile in context.stages else 1,
                first_thread=next((start for start, used in reversed(groups) if tile in used), 0),
            )
        yield report
