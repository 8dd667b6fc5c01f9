"""Reads and writes of elements, for all lanes at once: of blocks by reshaping, and of memory through pointers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from tile_dsl.backends.triton.codegen.expressions import (
    COMPARISON,
    UNARY,
    ExpressionWriter,
    Value,
    applied,
    joined,
    unsigned_like,
)
from tile_dsl.backends.triton.lanes import Axes, Digit, Lanes, Spread, bits_of, block_shape, digits_of, padded
from tile_dsl.ir.dtypes import DType, boolean, int32, int64, uint8, uint32, uint64
from tile_dsl.ir.expr import (
    TRUE,
    Buffer,
    Call,
    Const,
    Expr,
    Load,
    Var,
    binary,
    bounds_checks,
    cast,
    conjuncts,
    const,
    flat_index,
    select,
    total,
)
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.reductions import updated
from tile_dsl.ir.stmt import Atomic, Effects, Launch, Store
from tile_dsl.targets.architectures import Architecture

_NATIVE_ATOMICS = ("add", "max", "min", "bit_and", "bit_or", "bit_xor")
_AND = 9  # the precedence of `&`


@dataclass(frozen=True)
class Memory:
    """A buffer behind a pointer. Offsets are computed in `offset_type`."""

    pointer: str
    strides: tuple[Expr, ...]
    offset_type: DType


def stored_as(dtype: DType) -> DType:
    return uint8 if dtype == boolean else dtype


def all_hold(conditions: list[Value]) -> Value:
    def both(a: Value, b: Value) -> Value:
        return joined(f"{a.text if a.precedence == _AND else a.at(UNARY)} & {b.at(UNARY)}", a, b, precedence=_AND)

    return reduce(both, conditions)


def _expanded(text: str, present: list[bool]) -> str:
    """`text` with a unit axis for each False."""
    return text if all(present) else f"{text}[{', '.join(':' if is_there else 'None' for is_there in present)}]"


def _permuted(text: str, order: list[int]) -> str:
    if order == sorted(order):
        return text
    return f"tl.trans({text})" if len(order) == 2 else f"tl.permute({text}, {tuple(order)})"


def _reshaped(text: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    return text if shape == wanted else f"tl.reshape({text}, {wanted})"


class Accessor(ExpressionWriter):
    """`masks` say which of `lanes` are active, apart from those that only pad."""

    def __init__(self, launch: Launch, ranges: Ranges, architecture: Architecture, fast_math: bool) -> None:
        super().__init__(architecture, fast_math)
        self.ranges = ranges
        self.spread = Spread(launch)
        self.lanes = Lanes({})
        self.masks: list[Value] = []
        self.anchors: list[Value] = []  # always true, but of a loop's counter, so that no load is hoisted from it
        self.memory: dict[Buffer, Memory] = {}
        self.blocks: dict[Buffer, str] = {}
        self.unset: set[Buffer] = set()  # blocks whose names are not bound yet
        self.watched: frozenset[Buffer] = frozenset()  # what another block may change while a loop waits for it
        self.pending = Effects()  # accesses to memory since the last barrier
        self.loaded: dict[tuple[Load, Expr | None], Value] = {}  # by the statement at hand

    def synchronize(self, coming: Effects) -> None:
        """Triton gives a lane to different threads in different statements, so every conflict needs a barrier."""
        done = self.pending
        if (
            done.writes & coming.touched
            or done.touched & coming.writes
            or (done.reads & coming.updates or done.updates & coming.reads)
        ):
            self.barrier()
        self.remember(coming)

    def remember(self, more: Effects) -> None:
        done = self.pending
        self.pending = Effects(done.reads | more.reads, done.writes | more.writes, done.updates | more.updates)

    def barrier(self) -> None:
        self.line("tl.debug_barrier()")
        self.pending = Effects()

    def block(self, tile: Buffer) -> str:
        """The name of a tile's block, for reading."""
        if tile in self.unset:
            self.assign(tile, self.constant(const(0, tile.dtype), block_shape(tile)).text)
        return self.blocks[tile]

    def assign(self, tile: Buffer, text: str) -> None:
        self.line(f"{self.blocks[tile]} = {text}")
        self.unset.discard(tile)

    def spread_over(self, value: Value, axes: Axes) -> Value:
        return value if value.axes == axes else Value(f"tl.broadcast_to({value}, {self.lanes.shape(axes)})", axes)

    def active(self, axes: Axes) -> list[Value]:
        """The masks that vary along no other axes than these."""
        padding = [self.not_padding(var) for var in self.lanes.extents if var in axes]
        return [mask for mask in (*padding, *self.masks) if mask and mask.axes <= axes]

    def not_padding(self, var: Var) -> Value | None:
        extent = self.lanes.extents[var]
        lane = self.values[var]
        return lane.wrapped(f"{lane} < {extent}", COMPARISON) if extent & (extent - 1) else None

    def load(self, load: Load, wanted: Expr | None = None) -> Value:
        if (load, wanted) not in self.loaded:
            read = self._load_memory if load.buffer in self.memory else self._load_block
            self.loaded[load, wanted] = read(load, wanted)
        return self.loaded[load, wanted]

    def store(self, store: Store) -> None:
        if store.buffer not in self.memory:
            return self._store_block(store)
        value = self.convert(self.part(store.value), store.buffer.dtype, stored_as(store.buffer.dtype))
        pointer, mask = self._place(store, value.axes.union(*(mask.axes for mask in self.masks)))
        self.synchronize(Effects(writes=frozenset([store.buffer])))
        self.line(f"tl.store({pointer}, {value}{mask and f', mask={mask}' or ''})")

    def atomic(self, atomic: Atomic) -> None:
        dtype = atomic.buffer.dtype
        value = self.spread_over(self.part(atomic.value), self.lanes.axes)
        pointer, mask = self._place(atomic, self.lanes.axes)
        self.synchronize(Effects(updates=frozenset([atomic.buffer])))
        order = "acq_rel" if atomic.is_ordered else "relaxed"
        if atomic.is_ordered:  # the order holds for the block, and not only for the threads that make the update
            self.line("tl.debug_barrier()")
        is_native = dtype.bits >= 32 or (atomic.op == "add" and dtype.is_float and dtype.bits == 16)
        is_native &= not (dtype.is_float and atomic.op in ("max", "min"))  # Triton compares bits, so NaN would win
        if is_native and atomic.op in _NATIVE_ATOMICS:
            masked = f", mask={mask}" if mask else ""
            call = f'tl.atomic_{atomic.op.removeprefix("bit_")}({pointer}, {value}{masked}, sem="{order}")'
        else:
            call = self._compare_and_swap(atomic, pointer, value, mask, order).text
        if atomic.previous is None:
            self.line(call)
        else:
            previous = self.values[atomic.previous] = self.named(atomic.previous.name, Value(call, self.lanes.axes))
            if mask:
                self.line(f"{previous} = tl.where({mask}, {previous}, {self.constant(const(0, dtype))})")
        if atomic.is_ordered:
            self.line("tl.debug_barrier()")

    def _compare_and_swap(self, atomic: Atomic, pointer: Value, value: Value, mask: Value | None, order: str) -> Value:
        """Updates each element within the word that holds it, and returns the old ones."""
        dtype, axes = atomic.buffer.dtype, self.lanes.axes
        bits, word = unsigned_like(dtype), uint64 if dtype.bits == 64 else uint32
        active = self.named("waiting", self.spread_over(mask or self.constant(TRUE), axes))
        address = self.named("address", pointer.wrapped(f"{pointer.at()}.to(tl.int64)"))
        if axes:  # idle lanes swap a word of an active one for itself
            self.line(
                f"{address} = tl.where({active}, {address}, tl.max(tl.ravel(tl.where({active}, {address}, 0)), 0))"
            )
        words = self.named("words", Value(f"({address} & -{word.bytes}).to(tl.pointer_type(tl.{word}))", axes))
        shift = self.named("shift", Value(f"(({address} & {word.bytes - 1}) * 8).to(tl.{word})", axes))
        seen, old = (self.named(name, Value(f"tl.zeros_like({shift})", axes)) for name in ("seen", "old"))
        before, term, expected = (Var(name, dtype) for name in ("before", "term", "expected"))
        self.values[term] = self.named("term", value)
        if atomic.expected is not None:
            self.values[expected] = self.named("expected", self.part(atomic.expected))
        with self.suite(f"while any_lane(tl.ravel({active}))" if axes else f"while {active}"):
            self.line(f"{old} = tl.where({active}, {seen} >> {shift}, {old})")
            own = self.named("own", Value(f"{old}.to(tl.{bits})", axes))
            self.values[before] = self.named("before", self.reinterpret(own, bits, dtype))
            after = updated(atomic.op, before, term)
            if atomic.expected is not None:
                both = (Call("reinterpret", (each,), bits) for each in (before, expected))
                after = select(binary("==", *both), after, before)
            new = self.reinterpret(self.part(after), dtype, bits)
            changed = f"tl.where({active}, {seen} ^ (({new.at()} ^ {own}).to(tl.{word}) << {shift}), {seen})"
            found = self.named("found", Value(f'tl.atomic_cas({words}, {seen}, {changed}, sem="{order}")', axes))
            self.line(f"{active} = {active} & ({found} != {seen})")
            self.line(f"{seen} = {found}")
        return self.reinterpret(Value(f"{old}.to(tl.{bits})", axes), bits, dtype)

    def _place(self, access: Load | Store | Atomic, axes: Axes, *wanted: Expr) -> tuple[Value, Value | None]:
        """The pointers of an access, along `axes` at least, and the mask of the lanes that make it."""
        memory = self.memory[access.buffer]
        claims = [*wanted, *bounds_checks(access.buffer, access.indices)]
        conditions = [self.part(claim) for claim in dict.fromkeys(claims) if not self.ranges.proves(claim)]
        terms = zip(access.indices, memory.strides, strict=True)
        offset = total(cast(index, memory.offset_type) * cast(stride, memory.offset_type) for index, stride in terms)
        pointer = Value(memory.pointer)
        if offset != const(0, offset.dtype):
            distance = self.loose(offset)
            pointer = distance.wrapped(f"{pointer} + {distance.at(UNARY)}", UNARY - 2)
        axes = axes.union(pointer.axes, *(condition.axes for condition in conditions))
        conditions = self.active(axes) + conditions + (self.anchors if isinstance(access, Load) else [])
        mask = self.named("inside", all_hold(conditions)) if conditions else None
        return self.spread_over(pointer, axes), mask

    def _load_memory(self, load: Load, wanted: Expr | None) -> Value:
        pointer, mask = self._place(load, frozenset(), *conjuncts(wanted or TRUE))
        self.synchronize(Effects(reads=frozenset([load.buffer])))
        options = f", mask={mask}, other={'0.0' if load.dtype.is_float else 0}" if mask else ""
        if load.buffer in self.watched:
            options += ", volatile=True"
            if self.architecture.is_amd:  # where Triton 3.6 heeds only the cache modifier
                pointer, options = applied("opaque", pointer), options + ', cache_modifier=".cv"'
        value = self.named(f"from_{load.buffer.name}", pointer.wrapped(f"tl.load({pointer}{options})"))
        if load.dtype == boolean:  # compared as bytes, Triton 3.9 puts the flags in shared memory, and then fails
            return self.convert(self.convert(value, uint8, int32), int32, boolean)
        return value

    def _lane_order(self, digits: list[Digit]) -> list[Digit]:
        axes = list(self.lanes.extents)
        return sorted((digit for digit in digits if digit.var), key=lambda d: (axes.index(d.var or axes[0]), -d.shift))

    def _chosen(self, digits: list[Digit], axis: int) -> str:
        """Where a block with an axis for each digit has the fixed value of one."""
        digit = digits[axis]
        assert digit.fixed is not None
        numbers = _expanded(f"tl.arange(0, {digit.size})", [each == axis for each in range(len(digits))])
        return f"{numbers} == {self.loose(digit.fixed).at(UNARY)}"

    def _load_block(self, load: Load, wanted: Expr | None) -> Value:
        digits = digits_of(load.buffer, load.indices, self.lanes, self.spread, self.ranges)
        value = self._look_up(load) if digits is None else self._rearranged(load, digits)
        return applied("tl.where", self.part(wanted), value, self.constant(const(0, load.dtype))) if wanted else value

    def _look_up(self, load: Load) -> Value:
        """An irregular read of a small block. Idle lanes may have any index, so it wraps around."""
        tile = load.buffer
        sizes = [padded(size) for size in tile.static_shape]
        position = flat_index((cast(i, int32) % size for i, size in zip(load.indices, sizes, strict=True)), sizes)
        places, bits = self.spread_over(self.part(position), self.spread(*load.indices)), unsigned_like(tile.dtype)
        table = self.reinterpret(Value(self.block(tile)), tile.dtype, bits)
        found = f"tl.gather(tl.ravel({table}), tl.ravel({places}), 0).reshape({self.lanes.shape(places.axes)})"
        return self.named(f"of_{tile.name}", self.reinterpret(places.wrapped(found), bits, tile.dtype))

    def _rearranged(self, load: Load, digits: list[Digit]) -> Value:
        dtype = load.dtype
        text = _reshaped(self.block(load.buffer), block_shape(load.buffer), tuple(digit.size for digit in digits))
        for axis in reversed([axis for axis, digit in enumerate(digits) if digit.var is None]):
            block = self.convert(Value(text), dtype, stored_as(dtype))
            picked = f"pick({block}, {self._chosen(digits, axis)}, {axis}, tl.{unsigned_like(dtype)})"
            text = self.named(f"of_{load.buffer.name}", self.convert(Value(picked), stored_as(dtype), dtype)).text
            del digits[axis]
        return self._to_lanes(text, digits) if digits else Value(text)

    def _to_lanes(self, text: str, digits: list[Digit]) -> Value:
        """Bits of a lane's number that no digit holds do not matter, so the block is repeated along them."""
        ordered, axes = self._lane_order(digits), frozenset(digit.var for digit in digits if digit.var)
        pieces: list[tuple[int, bool]] = []
        for var, extent in self.lanes.extents.items():
            top = bits_of(extent) if var in axes else 0
            for digit in (digit for digit in ordered if digit.var is var):
                missing = top - digit.shift - digit.bits
                pieces += ([(1 << missing, False)] if missing > 0 else []) + [(digit.size, True)]
                top = digit.shift
            if top > 0 or var not in axes:
                pieces.append((1 << top, False))
        text = _expanded(_permuted(text, [digits.index(digit) for digit in ordered]), [held for _, held in pieces])
        shape = tuple(size for size, _ in pieces)
        if any(size > 1 and not held for size, held in pieces):
            text = f"tl.broadcast_to({text}, {shape})"
        return Value(_reshaped(text, shape, self.lanes.shape(axes)), axes)

    def _store_block(self, store: Store) -> None:
        tile, digits = store.buffer, digits_of(store.buffer, store.indices, self.lanes, self.spread, self.ranges)
        assert digits is not None, "a tile with an irregular write lives in memory"
        ordered, axes = self._lane_order(digits), frozenset(digit.var for digit in digits if digit.var)
        sizes, shape = tuple(digit.size for digit in digits), block_shape(tile)

        def to_tile(value: Value) -> Value:
            if not value.axes:
                return Value(f"tl.broadcast_to({value}, {shape})") if shape else value
            value = self.spread_over(value, axes)
            text = _reshaped(value.text, self.lanes.shape(axes), tuple(digit.size for digit in ordered))
            text = _permuted(text, [ordered.index(digit) for digit in digits if digit.var])
            if len(ordered) < len(digits):
                text = value.at() if text == value.text else text
                text = f"tl.broadcast_to({_expanded(text, [digit.var is not None for digit in digits])}, {sizes})"
            text = _reshaped(text, sizes, shape)
            return value if text == value.text else Value(text)

        # Padding lanes that can only reach the tile's own padding need no mask.
        sides = zip(store.indices, tile.static_shape, strict=True)
        harmless = {index for index, size in sides if isinstance(index, Var) and self.lanes.extents.get(index) == size}
        masks = [mask for var in axes - harmless if (mask := self.not_padding(var))]
        masks = sorted(masks, key=str) + self.masks
        conditions = [to_tile(all_hold(masks))] if masks else []
        for axis in (axis for axis, digit in enumerate(digits) if digit.var is None):
            conditions.append(Value(_reshaped(f"tl.broadcast_to({self._chosen(digits, axis)}, {sizes})", sizes, shape)))
        is_constant = isinstance(store.value, Const)
        value = self.constant(store.value, shape) if is_constant else to_tile(self.emit(store.value))  # type: ignore[arg-type]
        self.assign(
            tile, f"tl.where({all_hold(conditions)}, {value}, {self.block(tile)})" if conditions else value.text
        )


def offset_type(is_wide: bool) -> DType:
    """In a tensor of under 2**31 elements every offset that counts fits 32 bits, however its terms wrap."""
    return int64 if is_wide else int32
