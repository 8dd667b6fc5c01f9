"""Fetches by shuffles the elements of a fragment that other lanes of the same warp hold, such as a neighbour's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.layout.algebra import Layout, places
from tile_dsl.backends.cuda.nodes import LaidOut, site
from tile_dsl.ir.dtypes import int32
from tile_dsl.ir.evaluate import NotEvaluable, evaluate
from tile_dsl.ir.expr import Call, Expr, Load, Var, as_expr, binary, cast, const, select, tile_buffer
from tile_dsl.ir.stmt import Let, Stmt, Store
from tile_dsl.ir.visit import substitute
from tile_dsl.targets.architectures import WARP

_MOST_SHUFFLES = 2  # for each element that a thread reads


@dataclass(frozen=True, eq=False)
class Shuffled(LaidOut):
    """A loop whose one statement fills a fragment of its own layout from any element of another."""


def _holder(held: Layout, indices: Sequence[Any], thread: Any) -> Any:
    """The thread that has the element. Of several, the one that is the same copy as `thread`."""
    digits = (
        (thread // place if mode.axis is None else indices[mode.axis] // mode.stride) % mode.size * place
        for mode, place in places(held.threads)
    )
    return sum(digits, thread * 0)


def _sources(loop: LaidOut, indices: tuple[Expr, ...], held: Layout) -> list[tuple[list[int], bool]] | None:
    """For each of the loop's registers, those that its elements come from, and whether all are the thread's own.

    None unless all are in the warp. An element that does not exist is under a condition, so anything will do for it.
    """
    sizes = loop.layout.thread_count, loop.layout.register_count
    thread, register = np.indices(sizes, sparse=True)
    values = dict(zip(loop.vars, loop.layout.element(thread, register), strict=True))
    try:
        found = [np.broadcast_to(evaluate(index, values), sizes) for index in indices]
    except NotEvaluable:
        return None
    sides = (*zip(found, held.shape, strict=True), *zip(values.values(), loop.layout.shape, strict=True))
    exists = np.all([np.broadcast_to((index >= 0) & (index < extent), sizes) for index, extent in sides], axis=0)
    holders, registers = (np.broadcast_to(each, sizes) for each in (_holder(held, found, thread), held.register(found)))
    if (holders // WARP != thread // WARP)[exists].any():
        return None
    is_own = (holders == thread) | ~exists
    return [(np.unique(registers[exists[:, r], r]).tolist(), bool(is_own[:, r].all())) for r in range(sizes[1])]


def fetch_by_shuffles(context: Context, loop: LaidOut, load: Load, held: Layout) -> tuple[Shuffled, Load] | None:
    """The statement that must come before `loop`, and what then stands for `load` in it."""
    sources = None if context.threads % WARP or context.members.start % WARP else _sources(loop, load.indices, held)
    if sources is None or sum(len(registers) for registers, _ in sources) > _MOST_SHUFFLES * len(sources):
        return None
    near = tile_buffer(f"{load.buffer.name}_near", loop.layout.shape, load.dtype, "fragment", load.location)
    fresh = tuple(context.variable(var.name, extent) for var, extent in zip(loop.vars, loop.extents, strict=True))
    store = Store(near, fresh, substitute(load, dict(zip(loop.vars, fresh, strict=True))))
    fill = Shuffled(fresh, loop.extents, (store,), loop.layout, location=loop.location)
    return fill, Load(near, loop.vars, load.location)


def lower_shuffled(context: Context, loop: Shuffled) -> Iterator[Stmt]:
    (store,) = loop.body
    assert isinstance(store, Store) and isinstance(load := store.value, Load)
    held, target, source = context.layouts[load.buffer], context.registers(store.buffer), context.registers(load.buffer)
    for number, (registers, is_own) in enumerate(_sources(loop, load.indices, held) or ()):
        element = loop.layout.element(context.thread, as_expr(number))
        position = {var: cast(index, var.dtype) for var, index in zip(loop.vars, element, strict=True)}
        indices = [cast(substitute(index, position), int32) for index in load.indices]
        value: Expr = const(0, load.dtype)
        for count, register in enumerate(registers):
            taken: Expr = Load(source, (as_expr(register),))
            if not is_own:
                lane = _holder(held, indices, context.thread) % WARP
                yield Let(var := Var("taken", load.dtype), Call("shuffle", (taken, lane, site(loop)), load.dtype))
                taken = var
            value = select(binary("==", held.register(indices), register), taken, value) if count else taken
        yield Store(target, (as_expr(number),), value)
