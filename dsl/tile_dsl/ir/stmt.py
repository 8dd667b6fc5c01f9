"""Statements and programs.

Outside a `Parallel`, every thread of a block runs each statement, and a statement sees all that earlier statements
wrote to memory unless both sit under one thread-dependent branch or loop. A `Store` that is the same for every
thread happens once; an `Atomic` happens once per thread. Tile statements (`Parallel`, `Copy`, `Fill`, `Gemm`,
`Reduce`, `Cumsum`) are run by the block together, so they, and `Barrier`, never sit inside a `Parallel` or under
control flow that differs between threads.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from tile_dsl.ir.dtypes import DType, float32, float64, int32, int64
from tile_dsl.ir.errors import Location
from tile_dsl.ir.expr import TRUE, Buffer, Expr, Var, as_expr, is_between, known_int, negate, select


@dataclass(frozen=True)
class Region:
    """A box of a buffer, with one entry per axis of the buffer. Only in a global buffer may it cross the edge.

    `limits` is empty, or holds for each axis None or a run-time end (exclusive, as an index into the buffer):
    past it a read gives 0 and a write is dropped. Only a `Copy` or a `Fill` has limits.
    """

    buffer: Buffer
    starts: tuple[Expr, ...]
    extents: tuple[int, ...]
    limits: tuple[Expr | None, ...] = ()

    @staticmethod
    def whole(buffer: Buffer) -> Region:
        return Region(buffer, (as_expr(0),) * len(buffer.shape), buffer.static_shape)

    @property
    def is_whole(self) -> bool:
        sizes = tuple(known_int(size) for size in self.buffer.shape)
        return sizes == self.extents and all(known_int(start) == 0 for start in self.starts) and not self.is_masked

    @property
    def own_variables(self) -> tuple[Var, ...]:
        """Those in `starts` that the region itself gives a meaning."""
        return ()

    @property
    def is_masked(self) -> bool:
        return any(limit is not None for limit in self.limits)

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes whose extent is not 1."""
        return tuple(axis for axis, extent in enumerate(self.extents) if extent != 1)

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents without unit axes."""
        return tuple(self.extents[axis] for axis in self.axes)

    def element(self, offsets: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """The buffer's indices for one position in `shape`."""
        by_axis = dict(zip(self.axes, offsets, strict=True))
        return tuple(start + by_axis.get(axis, 0) for axis, start in enumerate(self.starts))

    def narrowed(self, axis: int, offset: Expr, extent: int) -> Region:
        """The part that begins `offset` further along one of the buffer's axes."""
        starts, extents = list(self.starts), list(self.extents)
        starts[axis], extents[axis] = starts[axis] + offset, extent
        return replace(self, starts=tuple(starts), extents=tuple(extents))


@dataclass(frozen=True)
class Patches(Region):
    """A tile of the im2col matrix of an NHWC tensor, which only a `Copy` reads. The last two axes place the tile.

    Rows are (n, output row, output column), and columns (kernel row, kernel column, channel).
    """

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    @property
    def is_whole(self) -> bool:
        return False

    def window(self, offsets: tuple[Expr, ...]) -> tuple[tuple[Expr, ...], Expr, Expr]:
        """The indices of the window's first element in the right channel, and how far down and right to go."""
        *_, row, column = super().element(offsets)
        images, *sides, channels = self.buffer.shape
        reach = 2 * self.padding - (self.kernel - 1) * self.dilation - 1
        height, width = ((side + reach) // self.stride + 1 for side in sides)
        top, left = (place * self.stride - self.padding for place in (row // width % height, row % width))
        exists = is_between(column, 0, channels * self.kernel**2)
        tap = column // channels
        corner = select(exists, row // (height * width), images), top, left, column % channels
        return corner, tap // self.kernel % self.kernel * self.dilation, tap % self.kernel * self.dilation

    def element(self, offsets: tuple[Expr, ...]) -> tuple[Expr, ...]:
        (image, top, left, channel), down, right = self.window(offsets)
        return image, top + down, left + right, channel


@dataclass(frozen=True)
class Effects:
    """`updates` are the buffers changed by atomics; they are in `reads` or `writes` only if accessed plainly too."""

    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()
    updates: frozenset[Buffer] = frozenset()

    @staticmethod
    def of(reads: Iterable[Buffer] = (), writes: Iterable[Buffer] = (), updates: Iterable[Buffer] = ()) -> Effects:
        return Effects(frozenset(reads), frozenset(writes), frozenset(updates))

    @property
    def changed(self) -> frozenset[Buffer]:
        return self.writes | self.updates

    @property
    def touched(self) -> frozenset[Buffer]:
        return self.reads | self.writes | self.updates


def no_effects(stmt: Stmt) -> Effects:
    return Effects()


@dataclass(frozen=True, eq=False)
class Stmt:
    """Each kind of statement declares its `effects`, apart from the loads in its expressions and nested statements.

    A subclass of another kind is that statement done in a particular way, and so has its effects.
    """

    location: Location | None = field(default=None, kw_only=True)

    def __init_subclass__(cls) -> None:
        if cls.effects is Stmt.effects:
            raise TypeError(f"{cls.__name__} must define `effects`; `effects = no_effects` says that it has none")

    def effects(self) -> Effects:
        raise NotImplementedError


Block = tuple[Stmt, ...]


@dataclass(frozen=True, eq=False)
class Let(Stmt):
    """Binds `var` for the rest of the enclosing block."""

    var: Var
    value: Expr

    effects = no_effects


@dataclass(frozen=True, eq=False)
class Allocate(Stmt):
    """Brings an uninitialised buffer into scope for the rest of the enclosing block. In a `Parallel`: locals only."""

    buffer: Buffer

    effects = no_effects


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    """`value` has the buffer's dtype. A global store outside the tensor is dropped."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr

    def effects(self) -> Effects:
        return Effects.of(writes=[self.buffer])


AtomicOp = Literal[
    "add", "mul", "max", "min", "max_nan", "min_nan", "bit_and", "bit_or", "bit_xor", "exchange", "set_nibble"
]


@dataclass(frozen=True, eq=False)
class Atomic(Stmt):
    """An update of global or shared memory; binds `previous` like a `Let` (0 outside a global tensor).

    It may also update a fragment, and is then relaxed and has no `previous`.

    It is relaxed, unless it `is_ordered`: then other blocks see it after the block's earlier accesses, and before its
    later ones.

    An "exchange" with an `expected` value happens only if the element has just those bits. The value of a "set_nibble"
    is the new nibble, plus 16 for the upper one.
    """

    op: AtomicOp
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    previous: Var | None = None
    is_ordered: bool = False
    expected: Expr | None = field(default=None, kw_only=True)
    may_be_wider: ClassVar[bool] = False  # whether `value` may have another type than the buffer

    @property
    def is_fold(self) -> bool:
        """Whether updates of its kind give one result in any order."""
        return self.op not in ("exchange", "set_nibble")

    @property
    def overwrites(self) -> bool:
        return not self.is_fold and self.expected is None and self.previous is None

    def effects(self) -> Effects:
        return Effects.of(updates=[self.buffer])


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    body: Block
    orelse: Block = ()

    effects = no_effects


@dataclass(frozen=True, eq=False)
class For(Stmt):
    """`for var in range(start, stop, step)`. Bounds hold no `Load`. `stages` and `unroll` only affect speed.

    A `vector` loop is short and counts up by 1. It holds only bindings, stores and branches, uses no fragment, reads no
    memory that it writes, and counts as one statement between threads.
    """

    var: Var
    start: Expr
    stop: Expr
    body: Block
    step: int = 1
    stages: int = 0
    unroll: bool = False
    vector: bool = False

    effects = no_effects


@dataclass(frozen=True, eq=False)
class While(Stmt):
    condition: Expr
    body: Block

    def tested_inside(self, *first: Stmt) -> While:
        """The same loop with its test as a statement of the body, after `first`."""
        leave = If(negate(self.condition), (Break(),), location=self.location)
        return replace(self, condition=TRUE, body=(*first, leave, *self.body))

    effects = no_effects


@dataclass(frozen=True, eq=False)
class Break(Stmt):
    """Leaves the innermost `For` or `While`, which is never outside an enclosing `Parallel`."""

    effects = no_effects


@dataclass(frozen=True, eq=False)
class Continue(Stmt):
    """Skips to the next iteration of the innermost `For` or `While`, which is never outside an enclosing `Parallel`."""

    effects = no_effects


@dataclass(frozen=True, eq=False)
class Parallel(Stmt):
    """Independent iterations, each run once by some thread. Extents hold no `Load` and are the same for all threads.

    `operation` names the tile operation that the loop stands for, if the user did not write it.
    """

    vars: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Block
    operation: str = field(default="", kw_only=True)

    effects = no_effects


@dataclass(frozen=True, eq=False)
class Copy(Stmt):
    """Both regions have the same `shape`, and do not overlap; elements are cast. Neither is local."""

    source: Region
    destination: Region

    def effects(self) -> Effects:
        return Effects.of([self.source.buffer], [self.destination.buffer])


@dataclass(frozen=True, eq=False)
class Fill(Stmt):
    """`value` has the buffer's dtype and does not read it. The buffer is not local."""

    destination: Region
    value: Expr

    def effects(self) -> Effects:
        return Effects.of(writes=[self.destination.buffer])


@dataclass(frozen=True, eq=False)
class Gemm(Stmt):
    """`c = (0 if clear else c) + a @ b`, summed in at least 32 bits.

    The last two axes of each region are the matrix, and the others have extent 1. `a` and `b` have one dtype and are
    shared or fragments; `c` is another fragment. `transpose_a`: stored (K, M). `transpose_b`: stored (N, K).
    One that `is_tf32` may drop the last 13 bits of float32 operands, whatever torch's settings are.
    """

    a: Region
    b: Region
    c: Region
    transpose_a: bool
    transpose_b: bool
    clear: Expr
    is_tf32: bool = field(default=False, kw_only=True, metadata={"printed_if_set": True})

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        return self.c.extents[-2], self.c.extents[-1], self.a.extents[-2 if self.transpose_a else -1]

    @property
    def accum_dtype(self) -> DType:
        operand, result = self.a.buffer.dtype, self.c.buffer.dtype
        is_wide = 64 in (operand.bits, result.bits)
        return (float64 if is_wide else float32) if operand.is_float else int64 if is_wide else int32

    def effects(self) -> Effects:
        read = (self.a, self.b) if self.clear == TRUE else (self.a, self.b, self.c)
        return Effects.of((region.buffer for region in read), [self.c.buffer])


ReduceOp = Literal["sum", "max", "min", "abssum", "absmax", "max_nan", "min_nan"]


@dataclass(frozen=True, eq=False)
class Reduce(Stmt):
    """Folds `axis` (of the source buffer) in the destination's dtype; without `clear` the old value joins in once.

    The regions are in different shared or fragment buffers. The destination's `shape` is the source's without `axis`.
    """

    op: ReduceOp
    source: Region
    destination: Region
    axis: int
    clear: bool

    def effects(self) -> Effects:
        read = (self.source,) if self.clear else (self.source, self.destination)
        return Effects.of((region.buffer for region in read), [self.destination.buffer])


@dataclass(frozen=True, eq=False)
class Cumsum(Stmt):
    """An inclusive running sum, in place, along `axis` of a shared or fragment buffer."""

    region: Region
    axis: int
    reverse: bool

    def effects(self) -> Effects:
        return Effects.of([self.region.buffer], [self.region.buffer])


@dataclass(frozen=True, eq=False)
class Barrier(Stmt):
    """All threads of the block wait for each other."""

    effects = no_effects


@dataclass(frozen=True, eq=False)
class Print(Stmt):
    """Prints the parts on one line, after the block's index: once if nothing differs between threads."""

    parts: tuple[str | Expr, ...]

    effects = no_effects


@dataclass(frozen=True, eq=False)
class Assert(Stmt):
    condition: Expr
    message: str

    effects = no_effects


TILE_STATEMENTS = (Parallel, Copy, Fill, Gemm, Reduce, Cumsum)


@dataclass(frozen=True, eq=False)
class Launch(Stmt):
    """One grid of blocks. `grid` (one to three axes, the first fastest) depends on scalar parameters and sizes alone.

    `thread` is the flat index among `threads`. `raster_group` asks that blocks be run in rasterisation groups of that
    many, for locality. `style` says how its author counts: by "tiles", by tiles but with a "thread_index", or by
    "threads" alone. If it `is_cooperative`, all of its blocks must run at once.
    """

    blocks: tuple[Var, ...]
    grid: tuple[Expr, ...]
    thread: Var
    threads: int
    body: Block
    raster_group: int = 0
    raster_order: Literal["row", "column"] = "row"
    style: Literal["tiles", "thread_index", "threads"] = "tiles"
    is_cooperative: bool = False
    has_block_barriers: bool = False  # of its grid, or of its clusters

    effects = no_effects


@dataclass(frozen=True)
class View:
    """A global buffer that starts where `base` does. No launch changes the one and touches the other.

    One that `is_absolute` starts at address 0 instead, and `base` is the table of addresses that leads to it, if any.
    """

    buffer: Buffer
    base: Buffer | None
    is_absolute: bool = False


@dataclass(frozen=True, eq=False)
class Program:
    """Launches that run in order.

    `parameters` are global buffers and scalars. `outputs` indexes those that the runtime allocates and returns.
    `symbols` are the run-time sizes and strides: the shape or strides of some input give each, and it is never
    negative. `scratch` are further global buffers that the runtime allocates for one call. If it `may_race`,
    its blocks race at some run-time sizes, so each call's are checked. `fast_math` and `flags` add to those of `jit`.
    """

    name: str
    parameters: tuple[Buffer | Var, ...]
    symbols: tuple[Var, ...]
    launches: tuple[Launch, ...]
    outputs: tuple[int, ...] = ()
    scratch: tuple[Buffer, ...] = ()
    location: Location | None = None
    views: tuple[View, ...] = ()
    may_race: bool = False
    fast_math: bool = False
    flags: tuple[str, ...] = ()
    requirements: tuple[Assert, ...] = ()  # of the run-time sizes and integers, checked before each call

    @property
    def inputs(self) -> tuple[Buffer | Var, ...]:
        return tuple(item for position, item in enumerate(self.parameters) if position not in self.outputs)

    @property
    def operands(self) -> tuple[Buffer, ...]:
        """The global buffers that have memory of their own: the parameters, then the scratch."""
        return (*(parameter for parameter in self.parameters if isinstance(parameter, Buffer)), *self.scratch)

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        """Every global buffer: the operands, then the views."""
        return (*self.operands, *(view.buffer for view in self.views))

    def owner(self, buffer: Buffer) -> Buffer:
        """The operand that changes when `buffer` does."""
        return next((view.base or buffer for view in self.views if view.buffer is buffer), buffer)


def iteration_count(loop: Parallel) -> int | None:
    """The number of iterations, or None when an extent is known only at run time."""
    extents = [known_int(extent) for extent in loop.extents]
    return None if None in extents else math.prod(max(0, extent or 0) for extent in extents)
