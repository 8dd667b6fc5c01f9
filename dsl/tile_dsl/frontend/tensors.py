"""Buffers as Python sees them while tracing, and what indexing them gives: elements, slices and references."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from tile_dsl.frontend.builder import Frame, current, in_kernel
from tile_dsl.frontend.elements.formats import Rounded
from tile_dsl.frontend.elements.vectors import LanewiseOperators, Vector, as_vector
from tile_dsl.frontend.loops import serial_nest
from tile_dsl.frontend.missing import MissingName
from tile_dsl.frontend.source import here, refuse
from tile_dsl.frontend.values import ScalarType, Value, as_python, constant, converted, describe, integer, is_literal
from tile_dsl.ir.expr import (
    Buffer,
    Expr,
    Load,
    as_expr,
    as_int,
    binary,
    is_plain_constant,
    known_int,
    select,
    tile_buffer,
)
from tile_dsl.ir.stmt import Allocate, Store
from tile_dsl.ir.visit import loads

SCOPE_NOUNS = {"global": "tensor", "shared": "shared tile", "fragment": "fragment", "local": "local buffer"}
_MOST_LANES = 64


class _NoArithmetic:
    description: str

    def _refuse(self, *_: Any) -> NoReturn:
        raise refuse(
            f"A scalar is needed here, not {self.description}.",
            "Arithmetic works on single elements: index the buffer inside a T.Parallel loop.",
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __neg__ = _refuse
    __floordiv__ = __mod__ = __pow__ = __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __bool__ = _refuse
    __hash__ = object.__hash__

    def __matmul__(self, other: Any) -> NoReturn:
        raise refuse("`@` does not work on buffers.", "Use T.gemm(a, b, accumulator).")

    def __iter__(self) -> NoReturn:
        raise refuse(f"Cannot iterate over {self.description}.", "Loop over its indices with T.Parallel or `range`.")


class Tensor(_NoArithmetic):
    """A global tensor, shared tile, fragment or local buffer."""

    format = ""  # the elements' type, if the buffer holds only codes for them

    def __init__(self, buffer: Buffer, shape: tuple[Any, ...], frame: Frame, is_tf32: bool = False) -> None:
        self._buffer, self._frame = buffer, frame
        self.shape, self.is_tf32 = shape, is_tf32

    @property
    def buffer(self) -> Buffer:
        if not self._frame.is_open:
            raise refuse(
                f"`{self.name}` was allocated in {self._frame.describe()}, and does not exist outside it.",
                "Allocate it before that line, or use a global tensor to pass data between T.Kernel blocks.",
            )
        return self._buffer

    @property
    def name(self) -> str:
        return self._buffer.name

    @property
    def dtype(self) -> ScalarType:
        return ScalarType(self.format or ("tfloat32" if self.is_tf32 else self._buffer.dtype))

    def scope(self) -> str:
        """TileLang's name for its memory."""
        return {"shared": "shared.dyn", "fragment": "local.fragment"}.get(self._buffer.scope, self._buffer.scope)

    def whole(self) -> Slice:
        return Slice(self, tuple(self._span(axis, slice(None)) for axis in range(self.ndim)))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def strides(self) -> tuple[Any, ...]:
        return tuple(as_python(stride) for stride in self._buffer.strides)

    @property
    def data(self) -> Data:
        """Its memory, of which `T.Tensor(shape, dtype, data)` makes a view."""
        return Data(self)

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"the {SCOPE_NOUNS[self._buffer.scope]} `{self.name}`"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise MissingName(
            f"Inside a kernel, `{self.name}` has no attribute `{name}`.",
            here(),
            "A buffer has `shape`, `strides`, `ndim`, `dtype` and `data`; everything else is a function of T.",
        )

    def __repr__(self) -> str:
        return f"{self.name}: {self._buffer.scope} {self.dtype}{list(self.shape)}"

    def __getitem__(self, key: Any) -> Any:
        keys = self._keys(key)
        if any(isinstance(key, Vector) for key in keys):
            places = self._lane_keys(keys)
            return self[places].read() if isinstance(places, tuple) else Vector(self[place] for place in places)
        if any(isinstance(key, slice) for key in keys):
            return Slice(self, tuple(self._span(axis, key) for axis, key in enumerate(keys)))
        return Element(self, self._point(keys))

    def __setitem__(self, key: Any, value: Any) -> None:
        keys = self._keys(key)
        if any(isinstance(key, Vector) for key in keys):
            if isinstance(places := self._lane_keys(keys), tuple):
                self[places] = value
                return
            for place, lane in zip(places, as_vector(value, len(places)), strict=True):
                self[place] = lane
        elif any(isinstance(key, slice) for key in keys):
            self[keys].write(value)
        else:
            self.store(self._point(keys), value)

    def _lane_keys(self, keys: tuple[Any, ...]) -> tuple[Any, ...] | list[tuple[Any, ...]]:
        """A slice's keys for a ramp along the last axis, or else each lane's. A negative lane counts from the end."""
        *outer, last = keys
        count, ranges = max(len(key) for key in keys if isinstance(key, Vector)), current().ranges
        is_run = isinstance(last, Vector) and last.step == 1 and not any(isinstance(key, Vector) for key in outer)
        if is_run and ranges.bounds(last[0].use())[0] >= 0:
            return (*outer, slice(last[0], last[0] + count))

        def wrapped(lane: Value, size: Any) -> Value:
            index = integer(lane, "An index")
            return Value(select(binary("<", index, 0), index + integer(size, "A size"), index))

        axes = (
            [wrapped(lane, size) for lane in as_vector(key, count)] if isinstance(key, Vector) else [key] * count
            for key, size in zip(keys, self.shape, strict=True)
        )
        return list(zip(*axes, strict=True))

    def load(self, point: tuple[Value, ...]) -> Expr:
        in_kernel(f"A read of `{self.name}`")
        return Load(self.buffer, indices_of(point), here())

    def store(self, point: tuple[Value, ...], value: Any) -> None:
        builder = in_kernel(f"A write to `{self.name}`")
        builder.emit(Store(self.buffer, indices_of(point), converted(value, self.buffer.dtype)))

    def _keys(self, key: Any) -> tuple[Any, ...]:
        keys = key if isinstance(key, tuple) else tuple(key) if isinstance(key, list) else (key,)
        dots = [position for position, item in enumerate(keys) if item is Ellipsis]
        if dots:
            keys = (*keys[: dots[0]], *[slice(None)] * (self.ndim + 1 - len(keys)), *keys[dots[0] + 1 :])
        if self.ndim == 0 and len(keys) == 1 and is_literal(keys[0]) and keys[0] == 0:
            return ()
        if len(keys) != self.ndim:
            raise refuse(
                f"`{self.name}` has rank {self.ndim}, but is indexed with {len(keys)} "
                + ("index." if len(keys) == 1 else "indices."),
                "Give an index or a slice for every axis; `:` takes a whole one.",
            )
        return keys

    def _point(self, keys: tuple[Any, ...]) -> tuple[Value, ...]:
        return tuple(Value(self._position(axis, key)) for axis, key in enumerate(keys))

    def _position(self, axis: int, key: Any) -> Expr:
        """Only a constant counts from the end, and not one that is a constant at this size alone."""
        index = integer(key, "An index")
        return index + self.buffer.shape[axis] if is_plain_constant(index) and as_int(index) < 0 else index

    def _span(self, axis: int, key: Any) -> Span:
        if not isinstance(key, slice):
            return Span(Value(self._position(axis, key)), None, 1)
        if key.step is not None and constant(key.step, "The step of a slice") != 1:
            raise refuse("A slice cannot have a step.", "Move strided elements in a T.Parallel loop.")
        start = self._position(axis, 0 if key.start is None else key.start)
        end = self.buffer.shape[axis] if key.stop is None else self._position(axis, key.stop)
        extent = current().distance(start, end)
        if extent is not None and extent < 0:
            raise refuse(f"This slice of `{self.name}` ends {-extent} before it starts.", "Write it as start:end.")
        return Span(Value(start), Value(end), extent)


@dataclass(frozen=True, eq=False)
class Data:
    tensor: Tensor


@dataclass(frozen=True, eq=False)
class Span:
    """One axis of a slice. A scalar index has no `end`; `extent` is None when it is known only at run time."""

    start: Value
    end: Value | None
    extent: int | None


class Slice(LanewiseOperators, _NoArithmetic):
    """A box of a buffer. It is an alias: it holds positions, not contents. In arithmetic, a short one is a vector."""

    def __init__(self, tensor: Tensor, spans: tuple[Span, ...], lanes: int = 1) -> None:
        """In a buffer of vectors, the last span counts their `lanes`."""
        self.tensor, self.spans, self.lanes = tensor, spans, lanes
        self.description = f"a slice of `{tensor.name}`"

    @property
    def dtype(self) -> ScalarType:
        return self.tensor.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """It has an entry for each axis of the buffer: 1 where that has a plain index."""
        sizes: tuple[Any, ...] = tuple(
            span.extent if span.end is None or span.extent is not None else span.end - span.start for span in self.spans
        )
        return sizes if self.lanes == 1 else (*sizes[:-1], sizes[-1] // self.lanes)

    @property
    def ndim(self) -> int:
        return len(self.spans)

    def with_every_axis(self) -> Slice:
        """A plain index becomes a slice of one element."""
        spans = (Span(span.start, span.start + 1, 1) if span.end is None else span for span in self.spans)
        return Slice(self.tensor, tuple(spans), self.lanes)

    def _run(self) -> tuple[int, int]:
        """The one axis that it runs along, and its length."""
        moving = [(axis, span.extent) for axis, span in enumerate(self.spans) if span.extent != 1] or [(-1, 1)]
        axis, count = moving[0]
        if len(moving) > 1 or count is None or not 0 < count <= _MOST_LANES:
            raise refuse(
                f"A scalar is needed here, or a vector of up to {_MOST_LANES} elements, not {self.description}.",
                "Use T.copy or T.fill, or index the buffer inside a T.Parallel loop.",
            )
        return axis % len(self.spans), count

    def _lane(self, lane: Any) -> tuple[Value, ...]:
        axis = self._run()[0]
        return tuple(span.start + lane if number == axis else span.start for number, span in enumerate(self.spans))

    def _staging(self, count: int) -> Tensor | None:
        """Registers between which and the memory a loop moves the lanes, if that loop can become vectors."""
        builder, buffer = current(), self.tensor.buffer
        if buffer.scope not in ("global", "shared") or self.tensor.format or builder.in_parallel or count == 1:
            return None
        registers = tile_buffer("lanes", [count], buffer.dtype, "local", here())
        builder.emit(Allocate(registers))
        return Tensor(registers, (count,), builder.frame)

    def read_lanes(self) -> tuple[Value, ...]:
        count = self._run()[1]
        if (registers := self._staging(count)) is None:
            return tuple(Element(self.tensor, self._lane(lane)) for lane in range(count))
        with serial_nest(current(), [as_expr(count)], unroll=True) as (lane,):
            registers[Value(lane)] = Element(self.tensor, self._lane(Value(lane)))
        return tuple(registers[lane] for lane in range(count))

    def read(self) -> Vector:
        """What it holds now."""
        vector = Vector(self.read_lanes())
        vector.place = self
        return vector

    def _as_own_updates(self, lanes: Vector) -> list[Store] | None:
        """If no lane reads what another writes, none needs a snapshot, which would hide `Y[k, 0:4] += v` as a fold."""
        builder, buffer = current(), self.tensor.buffer
        if not builder.in_parallel or self.tensor.format:
            return None
        stores = [
            Store(buffer, indices_of(self._lane(lane)), converted(item, buffer.dtype))
            for lane, item in enumerate(lanes)
        ]
        for store in stores:
            shared = {
                each for each in loads(store.value, *store.indices) if builder.root(each.buffer) is builder.root(buffer)
            }
            if not shared <= {Load(buffer, store.indices)}:
                return None
        return stores

    def write(self, value: Any) -> None:
        """Stores a vector, or one scalar in every lane."""
        count = self._run()[1]
        lanes, registers = as_vector(value, count), self._staging(count)
        if stores := self._as_own_updates(lanes):
            for store in stores:
                current().emit(store)
            return
        for lane, item in enumerate(lanes):
            if registers is None:
                self.tensor.store(self._lane(lane), item)
            else:
                registers[lane] = item
        if registers is not None:
            with serial_nest(current(), [as_expr(count)], unroll=True) as (index,):
                self.tensor.store(self._lane(Value(index)), registers[Value(index)])

    def __getitem__(self, key: Any, *_: Any) -> NoReturn:
        raise refuse("A slice cannot be indexed again.", f"Index `{self.tensor.name}` itself.")

    __setitem__ = __getitem__


class Element(Value):
    """`buffer[indices]`: a value, and for copies and atomics also a place."""

    _may_be_place = True

    def __init__(self, tensor: Tensor, point: tuple[Value, ...]) -> None:
        super().__init__(tensor.load(point))
        self.tensor, self.point = tensor, point

    @property
    def dtype(self) -> ScalarType:
        return ScalarType(self.tensor.format if self.tensor.format.startswith("float") else self._expr.dtype)

    def bound_to(self, expr: Expr) -> Any:
        return Rounded(expr, self.dtype) if self.dtype == self.tensor.format else as_python(expr)

    def __getitem__(self, key: Any) -> Any:
        return self._variable()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._variable()[key] = value

    def __iter__(self) -> NoReturn:
        raise refuse("A scalar cannot be unpacked or iterated over.", "Give it a single name.")

    def _variable(self) -> Tensor:
        if self.point:
            raise refuse(f"An element of `{self.tensor.name}` cannot be indexed.", "Give all indices in one bracket.")
        return self.tensor


class Reference(Element):
    """A mutable variable or a T.Ref parameter: it reads the element anew at each use, and assignment stores."""

    def __init__(self, tensor: Tensor, point: tuple[Value, ...]) -> None:
        self.tensor, self.point = tensor, point
        self._expr = tensor.load(point)

    def use(self) -> Expr:
        return self.tensor.load(self.point)

    def read(self) -> Value:
        return Element(self.tensor, self.point)

    def write(self, value: Any) -> None:
        self.tensor.store(self.point, value)


def indices_of(point: tuple[Value, ...]) -> tuple[Expr, ...]:
    return tuple(index.use() for index in point)


def as_slice(operand: Any, what: str) -> Slice:
    """A buffer, a slice or an element as a slice."""
    operand = operand.whole() if isinstance(operand, Tensor) else operand
    operand = operand.place if isinstance(operand, Vector) and operand.place is not None else operand
    tensor = operand.tensor if isinstance(operand, Slice | Element) else None
    if tensor is not None and tensor.format:
        raise refuse(f"{what} cannot be {tensor.dtype}.", f"T.copy `{tensor.name}` to a tile of a wider type first.")
    if isinstance(operand, Slice):
        return operand
    if isinstance(operand, Element):
        return Slice(operand.tensor, tuple(Span(index, None, 1) for index in operand.point))
    raise refuse(
        f"{what} must be a buffer or a slice of one, not {describe(operand)}.",
        "`x = A[i]` names the element's value, not its place: write the subscript here.",
    )


def neighbours(operand: Any, count: int, what: str) -> list[Element]:
    """The first element of a buffer, a slice or an element, and those that follow it along the last axis."""
    first = as_slice(operand, what)
    if not first.spans and count == 1:
        return [Element(first.tensor, ())]
    if not first.spans or (known_int(first.tensor.buffer.shape[-1]) or count) < count:
        raise refuse(f"{what} must have {count} elements along its last axis.", "Use T.reshape to lengthen it.")
    *outer, last = (span.start for span in first.spans)
    return [Element(first.tensor, (*outer, last + step)) for step in range(count)]
