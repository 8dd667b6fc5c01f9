"""The reference's numbers and memory. Everything is held as float64, so integers stay below 2**53."""

from dataclasses import dataclass

import numpy as np
import torch

# Every integer up to this magnitude is exact. Tensor cores align their terms, so fp32 gets two bits to spare.
EXACT = {"float8_e4m3fn": 2**4, "bfloat16": 2**8, "float16": 2**11, "float32": 2**22, "float64": 2**50}
INTEGERS = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]
RANKING = INTEGERS + list(EXACT)
LARGEST = 2**53 - 1

# What a value was computed from. A Python constant has none of these.
INDEX, THREAD, CAST, MEMORY, FRAGMENT, VARIABLE = (
    frozenset([source]) for source in ("index", "thread", "cast", "memory", "fragment", "variable")
)

WIDENED = frozenset(["a narrow integer that was shifted left"])

# An element is padding if any bit is set: bit n for lying past the edge on axis n, or one of these.
OTHER_AXIS = 1 << 8  # one that the tile does not have
PERHAPS = 1 << 9  # the language leaves open whether it still counts as padding


class Illegal(Exception):
    """The program has no single right answer: it rounds a sum, races, or reads what it may not."""


class Fault(Illegal):
    """A mistake of a kind that the compiler refuses, wherever it can be proved."""


def require(condition, reason, kind=Illegal):
    if not np.all(condition):
        raise kind(reason)


def limits(dtype):
    info = np.iinfo("uint8" if dtype == "bool" else dtype)
    return info.min, info.max


def fits(data, dtype):
    if dtype in EXACT:
        return ((np.abs(data) <= EXACT[dtype]) & (data == np.trunc(data))) | np.isinf(data)
    low, high = limits(dtype)
    return (data >= max(low, -LARGEST)) & (data <= min(high, LARGEST))


def cast(data, dtype, origin):
    """To a float, the nearest value. To an integer, an integer wraps; a float truncates and saturates, and NaN is 0."""
    if dtype == origin or dtype == "float64":
        return data
    if dtype in INTEGERS:
        if origin in EXACT:
            data = np.clip(np.trunc(np.where(np.isnan(data), 0, data)), *limits(dtype))
        require(np.abs(data) <= LARGEST, "too large to hold")
        return np.asarray(data).astype(np.int64).astype(dtype).astype(np.float64)
    if dtype == "float8_e4m3fn":
        require(fits(data, dtype) & np.isfinite(data), f"out of range for {dtype}")
        return data
    require(dtype == "float32" or fits(data, "float32"), "rounded twice")
    rounded = torch.from_numpy(np.array(data, np.float64)).to(getattr(torch, dtype)).double().numpy()
    require(np.isinf(rounded) == np.isinf(data), "overflow")
    return rounded


@dataclass
class Value:
    """One number, or one for each lane: a thread, or an iteration of a parallel loop."""

    data: np.ndarray
    dtype: str
    sources: frozenset = INDEX
    precise: np.ndarray | None = None  # a float made of literals and integers, as float64 works it out
    padding: np.ndarray | int = 0
    is_rounded_product: bool = False
    extending_shifts: range = range(0)  # after a narrow `<<`, the counts for which `>>` may mean sign extension

    def __post_init__(self):
        self.data = np.asarray(self.data, dtype=np.float64)
        if self.data.ndim and self.data.size and (self.data == self.data[0]).all():
            self.data = np.asarray(self.data[0])


@dataclass(eq=False)
class Memory:
    """NaN marks what was never written. A local buffer has a leading axis over the lanes that allocated it."""

    data: np.ndarray
    dtype: str
    scope: str
    padding: np.ndarray | None = None
    sources: frozenset = frozenset()  # of all that a local buffer has held
    loop: object = None  # the parallel loop whose iterations each have this local buffer
    unwritten: str = "a read of what nothing wrote"

    def mark(self, where, padding):
        """After a write. Whether the rest of the tile keeps its padding is left open."""
        if self.scope != "global" and (self.padding is not None or np.any(padding)):
            self.padding = np.zeros(self.data.shape, int) if self.padding is None else doubted(self.padding)
            self.padding[where] = padding


def doubted(padding):
    return np.where(padding, PERHAPS, 0)


def renumbered(padding, axes):
    """`axes` maps old numbers to new ones."""
    result = padding & (OTHER_AXIS | PERHAPS)
    for old in range(int(np.max(padding % OTHER_AXIS, initial=0)).bit_length()):
        result = result | (padding >> old & 1) * (1 << axes[old] if old in axes else OTHER_AXIS)
    return result


@dataclass
class View:
    """A box of a buffer. An extent of None is an axis indexed by a scalar. `note` hears of each access."""

    memory: Memory
    starts: list[int]
    extents: list[int | None]
    note: object

    @property
    def shape(self):
        return tuple(extent for extent in self.extents if extent is not None)

    @property
    def axes(self):
        return [axis for axis, extent in enumerate(self.extents) if extent is not None]

    @property
    def dtype(self):
        return self.memory.dtype

    @property
    def is_whole(self):
        return self.shape == self.memory.data.shape

    def resized(self, shape):
        """The same origin with other extents; from a point, they run along the last axes."""
        sizes = dict(zip(self.axes or range(len(self.starts))[-len(shape) :], shape, strict=True))
        return View(self.memory, self.starts, [sizes.get(axis) for axis in range(len(self.starts))], self.note)

    def _overlap(self):
        """A box, and the part that lies inside the buffer, as slices of the box and of the buffer."""
        box = [1 if extent is None else extent for extent in self.extents]
        own, held = [], []
        for start, extent, size in zip(self.starts, box, self.memory.data.shape, strict=True):
            low, high = min(max(start, 0), size), min(max(start + extent, 0), size)
            require(self.memory.scope == "global" or high - low == extent, "past the edge of a tile")
            own.append(slice(low - start, high - start) if high > low else slice(0))
            held.append(slice(low, high))
        return box, tuple(own), tuple(held)

    def read(self, dtype=None):
        box, own, held = self._overlap()
        result = np.zeros(box)
        result[own] = self.memory.data[held]
        require(~np.isnan(result), self.memory.unwritten, Fault)
        self.note(self.memory, held, "read")
        return cast(result.reshape(self.shape), dtype or self.dtype, self.dtype)

    def padding(self):
        box, own, held = self._overlap()
        result = np.zeros(box, int) if self.memory.padding is None else self.memory.padding[held]
        for axis, inside in enumerate(own if self.memory.scope == "global" else ()):
            result |= 1 << axis
            result[(slice(None),) * axis + (inside,)] ^= 1 << axis
        return renumbered(result, {axis: position for position, axis in enumerate(self.axes)}).reshape(self.shape)

    def write(self, data, origin="float64", padding=0):
        box, own, held = self._overlap()
        self.memory.data[held] = data = np.broadcast_to(cast(data, self.dtype, origin), self.shape).reshape(box)[own]
        self.note(self.memory, held, "store", data)
        padding = renumbered(padding, dict(enumerate(self.axes))) if self.is_whole else doubted(padding)
        self.memory.mark(held, np.broadcast_to(padding, self.shape).reshape(box)[own])
