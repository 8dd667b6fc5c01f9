"""The loops that a `for` statement can run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tile_dsl.frontend import limits, loops
from tile_dsl.frontend.builder import Builder, in_kernel
from tile_dsl.frontend.loops import DeviceLoop
from tile_dsl.frontend.source import beyond_limit, refuse
from tile_dsl.frontend.values import constant, integer
from tile_dsl.ir.expr import Expr


def _extents(name: str, extents: Any) -> list[Expr]:
    if not isinstance(extents, list | tuple) or not extents:
        raise refuse(f"{name} needs the extent of at least one axis.", "Give one extent for each index.")
    return [integer(extent, f"An extent of {name}") for extent in extents]


def serial(start: Any, stop: Any = None, step: Any = None, *, annotations: Any = None) -> DeviceLoop:
    """A loop that runs in order, as `range` does."""
    return loops.serial(start, stop, step)


def unroll(
    start: Any,
    stop: Any = None,
    step: Any = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Any = None,
) -> DeviceLoop:
    """A serial loop that the device compiler is asked to unroll."""
    return loops.serial(start, stop, step, unroll=True)


def vectorized(start: Any, stop: Any = None, *, annotations: Any = None) -> DeviceLoop:
    """A short unrolled loop, whose neighbouring accesses become vector loads and stores."""
    return loops.serial(start, stop, unroll=True, vector=True)


def parallel(start: Any, stop: Any = None, *, annotations: Any = None) -> DeviceLoop:
    """T.Parallel over one axis, from `start` to `stop`."""
    first, last = (0, start) if stop is None else (start, stop)

    @contextmanager
    def enter(builder: Builder) -> Iterator[list[Expr]]:
        origin = builder.snapshot("start", integer(first, "A loop bound"))
        with loops.parallel_loop(builder, [integer(last, "A loop bound") - origin]) as (index,):
            yield [origin + index]

    return DeviceLoop("T.parallel", enter)


def loop_break() -> None:
    """`break`, for the innermost device loop."""
    builder = in_kernel("T.loop_break")
    if next((frame.kind for frame in builder.frame.chain() if frame.kind != "branch"), None) != "loop":
        raise refuse("There is no serial device loop here to leave.", "Put the rest of the body under an `if`.")
    builder.emit_break()


def grid(*extents: Any) -> DeviceLoop:
    """Serial loops inside one another, the last axis fastest."""
    return DeviceLoop("T.grid", lambda builder: loops.serial_nest(builder, _extents("T.grid", extents)))


def Parallel(
    *extents: Any,
    coalesced_width: int | None = None,
    loop_layout: Any = None,
    prefer_async: bool | None = None,
    annotations: Any = None,
) -> DeviceLoop:
    """Independent iterations, spread over the block's threads. The keywords are hints, and are ignored."""
    return DeviceLoop("T.Parallel", lambda builder: loops.parallel_loop(builder, _extents("T.Parallel", extents)))


def Pipelined(
    start: Any,
    stop: Any = None,
    num_stages: int = 0,
    order: Sequence[int] | None = None,
    stage: Sequence[int] | None = None,
    sync: Any = None,
    group: Any = None,
    annotations: Any = None,
    *,
    step: Any = None,
) -> DeviceLoop:
    """A serial loop whose copies may run `num_stages` iterations ahead. Of a manual schedule only the depth is used."""
    if len(order or ()) != len(stage or ()):
        raise refuse("`order` and `stage` differ in length.", "Give each an entry for every statement of the body.")
    places = [place for place in order or () if place >= 0]
    if len(set(places)) < len(places):
        raise refuse("`order` gives two statements the same place.", "Number the statements 0, 1, 2 and so on.")
    stages = max(constant(num_stages, "`num_stages`", least=0), *(lag + 1 for lag in stage or (-1,)))
    if stages > limits.STAGES:
        raise beyond_limit(f"A pipeline can have up to {limits.STAGES} stages, not {stages}.", "Two to four is usual.")
    return loops.serial(start, stop, stages=stages) if step is None else loops.strided(start, stop, step, stages)


def Persistent(
    domain: Sequence[Any],
    wave_size: Any,
    index: Any,
    group_size: Any = 8,
    num_stages: int = 0,
    *,
    annotations: Any = None,
) -> DeviceLoop:
    """The coordinates of tiles `index`, `index + wave_size`, ... of `domain`, whose last axis is cut into groups."""
    if isinstance(wave_size, int):
        constant(wave_size, "`wave_size`", least=1)
    return DeviceLoop(
        "T.Persistent",
        lambda builder: loops.persistent_loop(
            builder,
            _extents("T.Persistent", domain),
            integer(wave_size, "`wave_size`"),
            integer(index, "`index`"),
            integer(group_size, "`group_size`"),
            constant(num_stages, "`num_stages`", least=0),
        ),
    )
