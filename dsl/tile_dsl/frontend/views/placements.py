"""Where the elements of a view lie in the buffer that really holds them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

from tile_dsl.ir.dtypes import BY_NAME, DType, boolean, int32, int64, uint32, uint64
from tile_dsl.ir.errors import ProgramError
from tile_dsl.ir.expr import (
    TRUE,
    Buffer,
    Call,
    Expr,
    Load,
    Var,
    all_of,
    as_expr,
    binary,
    bounds_checks,
    cast,
    const,
    contiguous_strides,
    known_int,
    select,
    total,
    unravelled,
)
from tile_dsl.ir.stmt import Atomic, If, Let, Stmt, Store
from tile_dsl.ir.visit import loads, map_blocks, rewrite_block

Indices = tuple[Expr, ...]
Offset = Callable[[Indices], Expr]


def is_contiguous(buffer: Buffer) -> bool:
    axes = zip(buffer.shape, buffer.strides, contiguous_strides(buffer.shape), strict=False)
    return all(known_int(size) == 1 or stride == usual for size, stride, usual in axes)


def offset_in(buffer: Buffer) -> Offset:
    """How many elements lie before the one at some indices."""
    strides = buffer.strides or contiguous_strides(buffer.shape)
    sizes = [known_int(size) for size in buffer.shape + strides]
    is_small = None not in sizes and math.prod(buffer.static_shape) < 2**28 and is_contiguous(buffer)
    dtype = int32 if is_small or buffer.scope != "global" else int64
    return lambda indices: total(cast(index, dtype) * step for index, step in zip(indices, strides, strict=True))


def _reinterpreted(value: Expr, dtype: DType) -> Expr:
    if value.dtype == dtype:
        return value
    if boolean in (value.dtype, dtype):
        return _reinterpreted(cast(value, BY_NAME["uint8"]), dtype) if dtype != boolean else cast(_bits(value), dtype)
    return Call("reinterpret", (value,), dtype)


def _bits(value: Expr) -> Expr:
    return _reinterpreted(value, BY_NAME[f"uint{value.dtype.bits}"])


def _field(word: Expr, number: Expr, dtype: DType) -> Expr:
    """The value of `dtype` that comes at that place in the bytes of `word`."""
    wide = uint64 if word.dtype.bits == 64 else uint32
    shifted = binary(">>", cast(_bits(word), wide), cast(number * dtype.bits, wide))
    return _reinterpreted(cast(shifted, BY_NAME[f"uint{dtype.bits}"]), dtype)


def _joined(parts: list[Expr], dtype: DType) -> Expr:
    wide = uint64 if dtype.bits == 64 else uint32
    shifted = (
        binary("<<", cast(_bits(part), wide), const(number * part.dtype.bits, wide))
        for number, part in enumerate(parts)
    )
    return _reinterpreted(cast(reduce(lambda a, b: binary("|", a, b), shifted), BY_NAME[f"uint{dtype.bits}"]), dtype)


@dataclass(frozen=True)
class Placement:
    """The view's elements count from element `origin` of `storage`. With no `offset`, that is only a first index."""

    view: Buffer
    storage: Buffer
    offset: Offset | None
    origin: Expr
    is_absolute: bool = False  # whether the storage is all of memory, so that its own bounds protect nothing

    def pieces(self, indices: Indices) -> list[Indices]:
        """The elements of the storage that hold any of one element's bits."""
        if self.offset is None:
            return [(self.origin, *indices)]
        own, stored = self.view.dtype.bits, self.storage.dtype.bits
        first = self.offset(indices) * (own // stored) if own >= stored else self.offset(indices) // (stored // own)
        return [self._unravelled(self.origin + first + piece) for piece in range(max(1, own // stored))]

    def _unravelled(self, offset: Expr) -> Indices:
        return unravelled(offset, self.storage.shape[1:]) if self.storage.shape else ()

    def _holds(self, indices: Indices) -> Expr:
        """A view of a tensor is checked on its own axes."""
        if self.offset is None or self.view.scope != "global":
            return TRUE
        return all_of(bounds_checks(self.view, indices))

    def read(self, load: Load) -> Expr:
        dtype, stored = self.view.dtype, self.storage.dtype
        pieces, holds = self.pieces(load.indices), self._holds(load.indices)
        if self.is_absolute:  # a back end may load before it tests a condition, so the index itself must be safe
            pieces, holds = [(select(holds, first, as_expr(-1)),) for (first,) in pieces], TRUE
        parts: list[Expr] = [type(load)(self.storage, piece, load.location) for piece in pieces]
        if dtype.bits == stored.bits:
            value = _reinterpreted(parts[0], dtype)
        elif dtype.bits > stored.bits:
            value = _joined(parts, dtype)
        else:
            assert self.offset is not None
            value = _field(parts[0], self.offset(load.indices) % (stored.bits // dtype.bits), dtype)
        return select(holds, value, const(0, dtype))

    def folded(self, stmt: Stmt, store: Store) -> Stmt:
        """`stmt`, which folds a value into an element by `store`, in a form that is still known for a fold."""
        if self.storage.dtype != self.view.dtype:
            if loads(*store.indices):  # no check could tell whether two iterations meet
                raise self._mixed_types("at indices from memory", store)
            return stmt
        (indices,), holds = self.pieces(store.indices), self._holds(store.indices)
        if self.is_absolute and self.offset is not None:
            indices, holds = (select(holds, indices[0], as_expr(-1)),), TRUE
        old, moved = Load(store.buffer, store.indices), replace(store, buffer=self.storage, indices=indices)
        stmt = moved if stmt is store else map_blocks(stmt, lambda block: block and (moved,))
        new = Load(self.storage, indices, store.location)
        block = rewrite_block([stmt], lambda node: new if node == old else node)
        return block[0] if holds == TRUE else If(holds, block, location=store.location)

    def _mixed_types(self, how: str, stmt: Stmt) -> ProgramError:
        message = f"`{self.view.name}` is updated {how}, while its memory is also written as {self.storage.dtype}."
        return ProgramError(message, stmt.location, "Write it in one type within each T.Kernel block.")

    def write(self, stmt: Store | Atomic) -> Iterator[Stmt]:
        pieces, holds, where = self.pieces(stmt.indices), self._holds(stmt.indices), stmt.location
        stored = self.storage.dtype
        if isinstance(stmt, Atomic):
            if stored != self.view.dtype:
                raise self._mixed_types("atomically", stmt)
            # Outside the view it goes outside the storage, so that the old value is 0.
            first, *others = pieces[0]
            yield replace(stmt, buffer=self.storage, indices=(select(holds, first, as_expr(-1)), *others))
            return
        values = [_reinterpreted(stmt.value, stored)] if len(pieces) == 1 else []
        if not values:
            whole = Var("whole", stmt.value.dtype)
            yield Let(whole, stmt.value, location=where)
            values = [_field(whole, as_expr(number), stored) for number in range(len(pieces))]
        stores = tuple(Store(self.storage, *pair, location=where) for pair in zip(pieces, values, strict=True))
        yield from stores if holds == TRUE else [If(holds, stores, location=where)]
