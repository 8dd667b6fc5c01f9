"""Gives matmuls, reductions and running sums whole blocks to work on, padded with what changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace

from tile_dsl.backends.triton.lanes import padded
from tile_dsl.ir.dtypes import DType, float32, float64, int8, int32
from tile_dsl.ir.errors import Location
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
    cast,
    const,
    select,
    tile_buffer,
)
from tile_dsl.ir.reductions import identity
from tile_dsl.ir.stmt import Allocate, Block, Cumsum, For, Gemm, Parallel, Reduce, ReduceOp, Region, Stmt, Store
from tile_dsl.ir.visit import transform
from tile_dsl.transforms.elementwise import index_variables

_SMALLEST_SIDE = 16  # of a matrix instruction


def least_depth(operand: DType) -> int:
    return max(_SMALLEST_SIDE, 32 // operand.bytes)


def isolate_operands(body: Block, in_memory: Container[Buffer] = ()) -> Block:
    """Afterwards each such statement has whole tiles of the dtype that it sums in, none of them `in_memory`.

    The axis that it sums along is a power of two. A `Reduce` has no `abs`, and for a reduction or running sum that axis
    has more than one element.
    """

    def rule(stmt: Stmt) -> Stmt | Block:
        if not isinstance(stmt, Gemm | Reduce | Cumsum):
            return stmt
        staging = _Staging(stmt.location, in_memory)
        if isinstance(stmt, Gemm):
            core = _matmul(stmt, staging)
        else:
            core = _reduction(stmt, staging) if isinstance(stmt, Reduce) else _running_sum(stmt, staging)
        return (*staging.before, core, *staging.after)

    return transform(body, rule)


def _summed_in(dtype: DType) -> DType:
    return dtype if dtype.bits >= 32 else float32 if dtype.is_float else int32


class _Staging:
    """The copies around one statement."""

    def __init__(self, location: Location | None, in_memory: Container[Buffer]) -> None:
        self.before: list[Stmt] = []
        self.after: list[Stmt] = []
        self.location = location
        self._in_memory = in_memory

    def stand_in(
        self,
        region: Region,
        shape: tuple[int, ...],
        dtype: DType,
        padding: Expr | None = None,
        convert: Callable[[Expr], Expr] | None = None,
        read: bool = True,
        written: bool = False,
    ) -> Region:
        """`region` as a whole tile. `shape` has an entry for each of its axes."""
        buffer = region.buffer
        is_block = region.is_whole and buffer not in self._in_memory
        if is_block and convert is None and (shape, dtype) == (region.extents, buffer.dtype):
            return region
        tile = tile_buffer(f"{buffer.name}_block", shape, dtype, "fragment", self.location)
        self.before.append(Allocate(tile))
        if read:
            offsets = index_variables(len(shape))
            value: Expr = Load(buffer, _indices(region, offsets), self.location)
            value = cast(convert(value) if convert else value, dtype)
            sides = zip(offsets, region.extents, shape, strict=True)
            inside = all_of(binary("<", offset, extent) for offset, extent, side in sides if extent < side)
            self.before.append(
                self.loop(offsets, shape, tile, offsets, select(inside, value, padding or const(0, dtype)))
            )
        if written:
            offsets = index_variables(len(shape))
            result = cast(Load(tile, offsets), buffer.dtype)
            self.after.append(self.loop(offsets, region.extents, buffer, _indices(region, offsets), result))
        return Region.whole(tile)

    def loop(
        self, offsets: tuple[Var, ...], shape: tuple[int, ...], tile: Buffer, indices: tuple[Expr, ...], value: Expr
    ) -> Parallel:
        store = Store(tile, indices, value, location=self.location)
        return Parallel(offsets, tuple(map(as_expr, shape)), (store,), location=self.location)


def _indices(region: Region, offsets: tuple[Var, ...]) -> tuple[Expr, ...]:
    parts = zip(region.starts, offsets, region.extents, strict=True)
    return tuple(start + offset if extent > 1 else start for start, offset, extent in parts)


def _matmul(stmt: Gemm, staging: _Staging) -> Stmt:
    operand, result = stmt.a.buffer.dtype, stmt.c.buffer.dtype
    has_instruction = (operand.is_float and operand != float64) or operand == int8
    if not has_instruction or _summed_in(result) != (float32 if operand.is_float else int32):
        return _outer_products(stmt, staging)
    m, n, k = stmt.sizes
    m, n, k = max(m, _SMALLEST_SIDE), max(n, _SMALLEST_SIDE), max(padded(k), least_depth(operand))

    def matrix(region: Region, rows: int, columns: int, dtype: DType, **how: bool) -> Region:
        return staging.stand_in(region, (*region.extents[:-2], rows, columns), dtype, None, None, **how)

    a = matrix(stmt.a, *((k, m) if stmt.transpose_a else (m, k)), operand)
    b = matrix(stmt.b, *((n, k) if stmt.transpose_b else (k, n)), stmt.b.buffer.dtype)
    return replace(stmt, a=a, b=b, c=matrix(stmt.c, m, n, _summed_in(result), read=stmt.clear != TRUE, written=True))


def _outer_products(stmt: Gemm, staging: _Staging) -> Stmt:
    """For the types that `tl.dot` does not take."""
    (m, n, depth), dtype, result = stmt.sizes, stmt.accum_dtype, stmt.c.buffer.dtype
    shape = stmt.c.extents
    sums = staging.stand_in(
        stmt.c, shape, dtype, convert=lambda old: select(stmt.clear, const(0, result), old), written=True
    ).buffer
    offsets, k = index_variables(len(shape)), Var("k")

    def element(region: Region, row: Var, column: Var, transposed: bool) -> Expr:
        *outer, top, left = region.starts
        row, column = (column, row) if transposed else (row, column)
        return cast(Load(region.buffer, (*outer, top + row, left + column), stmt.location), dtype)

    term = element(stmt.a, offsets[-2], k, stmt.transpose_a) * element(stmt.b, k, offsets[-1], stmt.transpose_b)
    step = staging.loop(offsets, (*shape[:-2], m, n), sums, offsets, Load(sums, offsets) + term)
    return For(k, as_expr(0), as_expr(depth), (step,), location=stmt.location)


def _padded_along(region: Region, axis: int) -> tuple[int, ...]:
    return tuple(max(padded(extent), 2) if each == axis else extent for each, extent in enumerate(region.extents))


def _reduction(stmt: Reduce, staging: _Staging) -> Stmt:
    declared = stmt.destination.buffer.dtype
    dtype, is_absolute = _summed_in(declared), stmt.op.startswith("abs")

    def convert(value: Expr) -> Expr:
        value = cast(value, declared)
        return Call("abs", (value,), declared) if is_absolute and declared.kind in ("int", "float") else value

    shape, padding = _padded_along(stmt.source, stmt.axis), cast(identity(stmt.op, declared), dtype)
    is_plain = not is_absolute and stmt.source.buffer.dtype == declared
    source = staging.stand_in(stmt.source, shape, dtype, padding, None if is_plain else convert)
    result = staging.stand_in(stmt.destination, stmt.destination.extents, dtype, read=not stmt.clear, written=True)
    op: ReduceOp = "sum" if stmt.op == "abssum" else "max" if stmt.op == "absmax" else stmt.op
    if stmt.op == "absmax" and stmt.clear:  # it starts from 0
        offsets, extents = index_variables(len(result.extents)), result.extents
        staging.before.append(staging.loop(offsets, extents, result.buffer, offsets, const(0, dtype)))
    return replace(stmt, op=op, source=source, destination=result, clear=stmt.clear and stmt.op != "absmax")


def _running_sum(stmt: Cumsum, staging: _Staging) -> Stmt:
    shape, dtype = _padded_along(stmt.region, stmt.axis), _summed_in(stmt.region.buffer.dtype)
    return replace(stmt, region=staging.stand_in(stmt.region, shape, dtype, written=True))
