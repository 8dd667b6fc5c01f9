"""Loops that are bound to the threads and blocks of a launch. Outside T.Kernel, a nest of them is one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tile_dsl.frontend.arguments import Retrace
from tile_dsl.frontend.builder import Builder, current
from tile_dsl.frontend.loops import DeviceLoop, guarded
from tile_dsl.frontend.source import here, refuse
from tile_dsl.frontend.values import Value, constant, integer
from tile_dsl.ir.expr import Expr, binary, known_int
from tile_dsl.ir.simplify import simplify
from tile_dsl.ir.visit import variables
from tile_dsl.language.launch import Kernel, get_block_binding, get_block_extent, get_thread_binding, get_thread_extent


class _Binding(Value, DeviceLoop):
    """An index, and also a loop of which each thread or block runs the one iteration that is its own."""

    def __init__(self, index: Expr, stop: Expr) -> None:
        @contextmanager
        def enter(builder: Builder) -> Iterator[list[Expr]]:
            with guarded(builder, simplify(binary("<", index, stop), builder.ranges)):
                yield [index]

        Value.__init__(self, index)
        DeviceLoop.__init__(self, "T.thread_binding", enter)


class _Nest(DeviceLoop):
    """The outermost bound loop. The trace starts again whenever an inner one asks for more threads."""

    def __init__(self, start: Any, stop: Any, thread: str) -> None:
        self.name, self.bounds, self.location = "T.thread_binding", (start, stop, thread), here()

    @contextmanager
    def enter(self) -> Iterator[list[Expr]]:
        builder = current(self.name)
        threads = builder.bound_threads.setdefault(self.location, [1, 1, 1])
        with Kernel(1, 1, 1, threads=threads):
            builder.launch(self.name).wanted_threads = threads
            with thread_binding(*self.bounds).enter() as indices:
                yield indices


def _grow(builder: Builder, thread: str, count: Expr) -> None:
    nest, axis = builder.launch("T.thread_binding"), "xyz".index(thread[-1])
    if nest.wanted_threads is None:
        return
    if thread.startswith("thread"):
        if (threads := constant(Value(count), "The number of threads")) > nest.wanted_threads[axis]:
            nest.wanted_threads[axis] = threads
            raise Retrace
    elif known_int(nest.launch.grid[axis]) == 1 and known_int(count) != 1:
        is_first = not builder.frame.statements and builder.frame.kind == "launch"
        if not is_first or variables(count) & {*nest.launch.blocks, nest.launch.thread}:
            raise refuse("The loops over blocks must open their nest.", "Move this one up, or use T.Kernel.")
        nest.launch = replace(nest.launch, grid=(*nest.launch.grid[:axis], count, *nest.launch.grid[axis + 1 :]))
        builder.ranges.bind(nest.launch.blocks[axis], 0, count - 1)


def thread_binding(start: Any, stop: Any = None, thread: str | None = None, *, annotations: Any = None) -> Any:
    """`start` plus the index that `thread` names, such as "threadIdx.x". As a loop, it skips those from `stop` on."""
    if isinstance(stop, str):
        stop, thread = None, stop
    if thread not in [f"{kind}Idx.{axis}" for kind in ("thread", "block") for axis in "xyz"]:
        raise refuse(f"{thread!r} is no index of a launch.", 'Pass `thread="threadIdx.x"`, or another such name.')
    builder, axis = current("T.thread_binding"), "xyz".index(thread[-1])
    if builder.open_launch is None:
        return _Nest(start, stop, thread)
    first, last = (
        builder.snapshot("bound", integer(bound, "A bound"))
        for bound in ((0, start) if stop is None else (start, stop))
    )
    _grow(builder, thread, last - first)
    index, extent = (
        (get_thread_binding(axis), get_thread_extent(axis))
        if thread.startswith("thread")
        else (get_block_binding(axis), get_block_extent(axis))
    )
    if (builder.distance(integer(extent, "A size"), last - first) or 0) > 0:
        raise refuse(f"This counts past the {extent} values of {thread}.", "Give T.Kernel that many, or loop serially.")
    return _Binding(first + index.use(), last)
