"""How a loop's layout and a fragment's layout bear on each other through one access.

Proposals are made from the shape of the indices. `is_served` then checks them on every thread and register, so a
pattern that fools a proposal costs speed, never correctness.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tile_dsl.backends.cuda.layout.algebra import Layout, Mode, prime_modes
from tile_dsl.ir.evaluate import NotEvaluable, evaluate
from tile_dsl.ir.expr import Buffer, Expr, Var, as_int
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.stmt import Parallel
from tile_dsl.ir.visit import variables

_MOST_POINTS = 1 << 22


@dataclass(frozen=True)
class Access:
    """`serial` gives the values of the serial loops' variables that the indices use."""

    fragment: Buffer
    indices: tuple[Expr, ...]
    writes: bool
    serial: Mapping[Var, range]

    @staticmethod
    def of(fragment: Buffer, indices: tuple[Expr, ...], writes: bool, counters: Mapping[Var, range]) -> Access:
        used = variables(*indices)
        return Access(fragment, indices, writes, {var: values for var, values in counters.items() if var in used})


def loop_shape(loop: Parallel) -> tuple[int, ...]:
    return tuple(as_int(extent) for extent in loop.extents)


def is_served(loop: Parallel, layout: Layout, access: Access, held: Layout) -> bool:
    """Whether each thread finds the element in its own registers, at an index that is the same in all threads.

    A write must also reach every copy of the element.
    """
    if access.writes and layout.replicas != held.replicas:
        return False
    if layout == held and access.indices == loop.vars:
        return True
    sizes = [layout.thread_count, layout.register_count, *map(len, access.serial.values())]
    if not 0 < math.prod(sizes) <= _MOST_POINTS:
        return False
    thread, register, *counts = np.indices(sizes, sparse=True)
    values = dict(zip(loop.vars, layout.element(thread, register), strict=True))
    runs = np.ones(sizes, dtype=bool)
    for var, extent in zip(loop.vars, layout.shape, strict=True):
        runs &= values[var] < extent
    for (var, steps), count in zip(access.serial.items(), counts, strict=True):
        values[var] = steps.start + count * steps.step
    try:
        indices = [np.broadcast_to(evaluate(index, values), sizes) for index in access.indices]
    except NotEvaluable:
        return False
    found = held.element(thread, held.register([index[:1] for index in indices]))
    checks = zip(indices, found, held.shape, strict=True)
    return all(bool(((index == own) & (index < extent))[runs].all()) for index, own, extent in checks)


def fragment_layout(loop: Parallel, layout: Layout, access: Access) -> Layout | None:
    """The layout that puts each element where the iterations that use it run."""
    origin: dict[Var, Any] = dict.fromkeys(loop.vars, 0) | {
        var: min(steps, default=0) for var, steps in access.serial.items()
    }

    def moved(mode: Mode, var: Var | None) -> Mode:
        if var is None:
            return Mode(mode.size)
        there = origin | {var: origin[var] + mode.stride}
        steps = [evaluate(index, there) - evaluate(index, origin) for index in access.indices]
        return next((Mode(mode.size, axis, step) for axis, step in enumerate(steps) if step), Mode(mode.size))

    def all_moved(modes: tuple[Mode, ...]) -> list[Mode]:
        return [moved(mode, None if mode.axis is None else loop.vars[mode.axis]) for mode in prime_modes(modes)]

    try:
        serial = [moved(Mode(len(steps), 0, abs(steps.step)), var) for var, steps in access.serial.items()]
        threads, registers = all_moved(layout.threads), serial[::-1] + all_moved(layout.registers)
    except NotEvaluable:
        return None
    result = Layout.of(access.fragment.static_shape, threads, registers)
    if result.replicas == 1:  # a loop over one block of the fragment: its other blocks follow, in further registers
        sides = enumerate(zip(result.shape, result.padded_shape, strict=True))
        blocks = [Mode(extent // side, axis, side) for axis, (extent, side) in sides if extent % side == 0]
        result = Layout.of(result.shape, threads, registers + blocks[::-1])
    return result if result.is_valid else None


def loop_layout(loop: Parallel, access: Access, held: Layout) -> Layout | None:
    """The layout that runs each iteration where its element is held."""
    shape = loop_shape(loop)
    spans: list[tuple[int, int, int, float]] = []  # loop axis, fragment axis, and the strides that the variable covers
    for axis, index in enumerate(access.indices):
        for atom, factor in Linear.of(index).terms.items():
            if atom in loop.vars and factor > 0:
                own = loop.vars.index(atom)
                reaches_end = factor * shape[own] >= held.shape[axis]
                spans.append((own, axis, factor, math.inf if reaches_end else factor * shape[own]))

    def moved(mode: Mode) -> Mode:
        for own, axis, low, high in spans:
            if mode.axis == axis and low <= mode.stride < high and mode.stride % low == 0:
                return Mode(mode.size, own, mode.stride // low)
        return Mode(mode.size)

    def cut(modes: tuple[Mode, ...]) -> list[Mode]:
        """Splits the modes where a variable's span starts or ends inside one."""
        result = []
        for mode in modes:
            for edge in sorted(int(e) for _, axis, *ends in spans for e in ends if axis == mode.axis and e < math.inf):
                if (
                    edge % mode.stride == 0
                    and 1 < edge // mode.stride < mode.size
                    and mode.size % (edge // mode.stride) == 0
                ):
                    low_part, mode = mode.split(edge // mode.stride)
                    result.append(low_part)
            result.append(mode)
        return [moved(mode) for mode in result]

    result = Layout.of(shape, cut(held.threads), cut(held.registers))
    return result if result.is_valid else _reshaped(loop, access, held)


def _reshaped(loop: Parallel, access: Access, held: Layout) -> Layout | None:
    """For a loop over a view of another shape, whose quotients and remainders only regroup the indices' digits."""
    shape, origin = loop_shape(loop), dict.fromkeys(loop.vars, 0)
    if math.prod(shape) != access.fragment.size:
        return None
    digits: dict[Mode, Mode] = {}
    try:
        for digit in prime_modes(Mode(extent, axis, 1) for axis, extent in enumerate(shape)):
            there = origin | {loop.vars[digit.axis or 0]: digit.stride}
            steps = (evaluate(index, there) - evaluate(index, origin) for index in access.indices)
            digits |= {Mode(digit.size, axis, int(step)): digit for axis, step in enumerate(steps) if step}
    except NotEvaluable:
        return None
    threads, registers = (
        [digits.get(mode, Mode(mode.size)) for mode in prime_modes(modes)] for modes in (held.threads, held.registers)
    )
    result = Layout.of(shape, threads, registers)
    return result if result.is_valid and is_served(loop, result, access, held) else None
