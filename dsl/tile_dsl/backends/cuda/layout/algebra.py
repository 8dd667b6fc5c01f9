"""Layouts: which thread holds each element of a fragment, and in which register.

A thread's index and a register's index are each read as digits. Each digit, a `Mode`, steps along one axis of the
fragment; a thread digit with no axis makes copies. The same value says which thread runs each iteration of a
parallel loop. An axis may be padded: its digits then count past its extent, and those positions hold nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Mode:
    size: int
    axis: int | None = None
    stride: int = 0

    def split(self, low: int) -> tuple[Mode, Mode]:
        """The same digit as two, of which the less significant has size `low`."""
        return Mode(low, self.axis, self.stride), Mode(self.size // low, self.axis, self.stride * low)


@dataclass(frozen=True)
class Layout:
    """Modes are listed least significant first. Build one with `Layout.of`, so that equal layouts compare equal.

    The methods that map positions take Python integers, numpy arrays or IR expressions alike.
    """

    shape: tuple[int, ...]
    threads: tuple[Mode, ...]
    registers: tuple[Mode, ...]

    @staticmethod
    def of(shape: Iterable[int], threads: Iterable[Mode], registers: Iterable[Mode]) -> Layout:
        return Layout(tuple(shape), _merged(threads), _merged(mode for mode in registers if mode.axis is not None))

    @property
    def thread_count(self) -> int:
        return math.prod(mode.size for mode in self.threads)

    @property
    def register_count(self) -> int:
        return math.prod(mode.size for mode in self.registers)

    @property
    def replicas(self) -> int:
        """How many threads hold each element."""
        return math.prod(mode.size for mode in self.threads if mode.axis is None)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        modes = self.threads + self.registers
        return tuple(math.prod(mode.size for mode in modes if mode.axis == axis) for axis in range(len(self.shape)))

    @property
    def is_valid(self) -> bool:
        """Whether the digits of each axis count through all of it, each position once."""
        for axis, extent in enumerate(self.shape):
            reached = 1
            for mode in sorted((m for m in self.threads + self.registers if m.axis == axis), key=lambda m: m.stride):
                if mode.stride != reached:
                    return False
                reached *= mode.size
            if reached < extent:
                return False
        return True

    def element(self, thread: Any, register: Any) -> tuple[Any, ...]:
        """The indices of what `thread` holds in `register`."""
        indices = [thread * 0 + register * 0] * len(self.shape)
        for number, modes in ((thread, self.threads), (register, self.registers)):
            for mode, place in places(modes):
                if mode.axis is not None:
                    indices[mode.axis] = indices[mode.axis] + number // place % mode.size * mode.stride
        return tuple(indices)

    def register(self, indices: Sequence[Any]) -> Any:
        """The register in which an element is held, by whichever threads hold it."""
        return sum(indices[mode.axis or 0] // mode.stride % mode.size * place for mode, place in places(self.registers))

    def replica(self, thread: Any) -> Any:
        """Zero in just one of the threads that hold each element."""
        return sum(
            (thread // place % mode.size for mode, place in places(self.threads) if mode.axis is None), thread * 0
        )

    def transposed(self) -> Layout:
        """The same elements in the same places, for a fragment whose two axes are swapped."""

        def moved(mode: Mode) -> Mode:
            return mode if mode.axis is None else Mode(mode.size, 1 - mode.axis, mode.stride)

        return Layout.of(self.shape[::-1], map(moved, self.threads), map(moved, self.registers))

    def without_axis(self, dropped: int) -> Layout:
        """The layout of a reduction's result: threads that differed along the axis now hold copies."""

        def moved(mode: Mode) -> Mode:
            if mode.axis is None or mode.axis == dropped:
                return Mode(mode.size)
            return Mode(mode.size, mode.axis - (mode.axis > dropped), mode.stride)

        shape = self.shape[:dropped] + self.shape[dropped + 1 :]
        return Layout.of(shape, map(moved, self.threads), map(moved, self.registers))


def places(modes: Iterable[Mode]) -> Iterator[tuple[Mode, int]]:
    """Each mode with its place value."""
    place = 1
    for mode in modes:
        yield mode, place
        place *= mode.size


def prime_modes(modes: Iterable[Mode]) -> Iterator[Mode]:
    """The same digits split as finely as can be, twos lowest."""
    for mode in modes:
        while mode.size > 1:
            low, mode = mode.split(next(factor for factor in range(2, mode.size + 1) if mode.size % factor == 0))
            yield low


def _merged(modes: Iterable[Mode]) -> tuple[Mode, ...]:
    result: list[Mode] = []
    for mode in modes:
        if mode.size == 1:
            continue
        if result and result[-1].axis == mode.axis and result[-1].stride * result[-1].size == mode.stride:
            result[-1] = Mode(result[-1].size * mode.size, mode.axis, result[-1].stride)
        else:
            result.append(mode)
    return tuple(result)


def replicated(shape: tuple[int, ...], threads: int) -> Layout:
    """Every thread holds everything."""
    return Layout.of(shape, [Mode(threads)], [Mode(shape[axis], axis, 1) for axis in reversed(range(len(shape)))])


def blocked(shape: tuple[int, ...], order: Sequence[int], spread: Sequence[int], vector: int) -> Layout:
    """`spread[n]` threads along axis `order[n]`, the first fastest and `vector` elements at a time."""
    threads, registers = [], [Mode(vector, order[0], 1)]
    for axis, count in zip(order, spread, strict=True):
        unit = vector if axis == order[0] else 1
        threads.append(Mode(count, axis, unit))
        registers.append(Mode(-(-shape[axis] // (unit * count)), axis, unit * count))
    return Layout.of(shape, threads, registers)


def _factorisations(number: int, count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield (number,)
        return
    for factor in range(1, number + 1):
        if number % factor == 0:
            yield from ((factor, *rest) for rest in _factorisations(number // factor, count - 1))


def coalesced(shape: tuple[int, ...], threads: int, inner: int, vector: int) -> Layout:
    """Neighbouring threads take neighbouring vectors along `inner`, with as little padding as that allows."""
    if math.prod(shape) == 1:
        return replicated(shape, threads)
    order = [inner, *(axis for axis in reversed(range(len(shape))) if axis != inner)]

    def cost(spread: tuple[int, ...]) -> tuple[float, int, int]:
        scattered = spread[0] * vector < min(shape[inner], 32)
        registers = blocked(shape, order, spread, vector).register_count
        # Within a tie a row stays inside one warp, where it can be reduced by shuffles.
        return registers * (2 if scattered else 1), -min(spread[0], 32), spread[0]

    return blocked(shape, order, min(_factorisations(threads, len(shape)), key=cost), vector)


def register_tiled(shape: tuple[int, int], threads: int, is_across: tuple[bool, bool]) -> Layout:
    """For matmuls by multiply-add: each thread holds a block as square as can be, which takes the fewest loads.

    On an axis along which its operand's rows run (`is_across`) a thread takes vectors. On the others neighbours take
    neighbouring rows, which lie in different banks. A warp is as square as can be too, so that its lanes share loads.
    """

    def tiled(spread: tuple[int, ...], vector: int) -> Layout:
        lanes = [math.gcd(spread[0], 4), math.gcd(spread[1], 8)]
        units = [vector if across else 1 for across in is_across]
        steps = [unit * count for unit, count in zip(units, spread, strict=True)]
        low, high = zip(*(Mode(spread[axis], axis, units[axis]).split(lanes[axis]) for axis in (1, 0)), strict=True)
        registers = [Mode(units[1], 1, 1), Mode(-(-shape[1] // steps[1]), 1, steps[1])]
        registers += [Mode(units[0], 0, 1), Mode(-(-shape[0] // steps[0]), 0, steps[0])]
        return Layout.of(shape, (*low, *high), registers)

    def cost(layout: Layout) -> tuple[int, int]:
        sides = [math.prod(mode.size for mode in layout.registers if mode.axis == axis) for axis in (0, 1)]
        return layout.register_count, sum(sides)

    return min((tiled(spread, vector) for vector in (4, 2, 1) for spread in _factorisations(threads, 2)), key=cost)
