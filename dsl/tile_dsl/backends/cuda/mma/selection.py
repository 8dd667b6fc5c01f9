"""Chooses the instruction for each matmul: wgmma, else mma.sync, else multiply-adds, which take any shape."""

from __future__ import annotations

import math
from dataclasses import replace

from tile_dsl.backends.cuda.context import VECTOR_BYTES, Context, Decisions
from tile_dsl.backends.cuda.layout.algebra import Layout, blocked, register_tiled
from tile_dsl.backends.cuda.mma import mma_sync, wgmma
from tile_dsl.backends.cuda.nodes import AsyncWgmma, SwappedWgmma, Wgmma
from tile_dsl.ir.dtypes import DType, float16, float32, int32
from tile_dsl.ir.explicit import AsyncGemm
from tile_dsl.ir.expr import (
    TRUE,
    Buffer,
    Expr,
    Load,
    Scope,
    cast,
    const,
    negate,
    tile_buffer,
)
from tile_dsl.ir.stmt import Allocate, Block, Copy, Fill, Gemm, Parallel, Reduce, Region, Stmt, Store
from tile_dsl.ir.visit import walk

_STEP = 4  # of K, that a matmul by multiply-add loads at a time
_MOST_UNROLLED, _MOST_UNROLLED_PADDED = 2048, 128  # multiply-adds of a thread


def choose_matmuls(context: Context, body: Block) -> tuple[Block, Decisions]:
    """Replaces each `Gemm`, and fixes the layouts of the fragments that go to tensor cores."""
    decided = Decisions()
    whole_rows = any(
        isinstance(stmt, Reduce) or (isinstance(stmt, Gemm) and stmt.a.buffer.scope == "fragment")
        for stmt in walk(body)
    )

    def rule(stmt: Stmt) -> Stmt | Block:
        return _Matmul(context, stmt, decided).choose(whole_rows) if isinstance(stmt, Gemm) else stmt

    body = context.transform(body, rule)
    sides = (math.isqrt(layout.register_count) for layout in decided.preferred_layouts.values())
    return body, replace(decided, operand_registers=_STEP * max(sides, default=0))


class _Matmul:
    """An operand or a result that is not where an instruction needs it is copied there."""

    def __init__(self, context: Context, gemm: Gemm, decided: Decisions) -> None:
        self.context, self.gemm, self.result, self.decided = context, gemm, gemm.c, decided
        self.dtype = gemm.a.buffer.dtype  # B may be the other FP8
        self.accum_dtype = gemm.accum_dtype
        self.before: list[Stmt] = []

    def choose(self, whole_rows: bool) -> Block:
        context, location = self.context, self.gemm.location
        rows, columns, depth = self.gemm.sizes
        if self.gemm.b.buffer.scope == "fragment":
            self.gemm = replace(self.gemm, b=self._moved(self.gemm.b, "shared", self.gemm.b.buffer.dtype))
        if self.gemm.transpose_a:
            self._share_left()
        reason = self._type_obstacle()
        groups = wgmma.Split.of(rows, columns, context.threads)
        slower = wgmma.obstacle(context, self.gemm) if context.architecture.has_wgmma and not reason else None
        # mma.sync has no FP8 before sm_89, and every FP8 value is a float16.
        held = float16 if self.dtype.is_float and self.dtype.bits == 8 else self.dtype
        warps = mma_sync.WarpSplit.of(rows, columns, context.threads, whole_rows)
        if slower and self.dtype.bits != 16 and (reordered := self._reordered(whole_rows)):
            matmul: Block = (reordered,)
        elif groups and context.architecture.has_wgmma and not reason and not slower:
            self._place(groups.operand_layout(depth, self.dtype), self.dtype, groups.accumulator_layout())
            matmul = ((AsyncWgmma if isinstance(self.gemm, AsyncGemm) else Wgmma)(**vars(self.gemm)),)
        elif warps and not reason and depth * held.bytes % mma_sync.DEPTH_BYTES == 0:
            if slower:
                self.decided.remark(f"this matmul uses mma.sync, not wgmma: {slower}", location)
            self._place(warps.operand_layout(depth, held), held, warps.accumulator_layout())
            matmul = self._clear() + mma_sync.by_steps(context, self.gemm, warps, held, self.decided.layouts)
        else:
            reason = reason or "they need whole warps, and multiples of 16 rows, 8 columns and 32 bytes of depth"
            self.decided.remark(f"this matmul runs without tensor cores: {reason}", location)
            self._share_left()
            if self.result.buffer.dtype != self.accum_dtype or not _is_matrix(self.result):
                self.gemm = replace(self.gemm, c=self._moved(self.result, "fragment", self.accum_dtype))
            layout = register_tiled(
                (rows, columns), context.threads, (self.gemm.transpose_a, not self.gemm.transpose_b)
            )
            self.decided.preferred_layouts.setdefault(self.gemm.c.buffer, layout)
            matmul = self._clear() + _multiply_add(context, self.gemm)
        after = [Copy(self.gemm.c, self.result, location=location)] if self.gemm.c is not self.result else []
        return (*self.before, *matmul, *after)

    def _reordered(self, whole_rows: bool) -> Wgmma | None:
        """Unless they are 16-bit, wgmma reads shared operands only along K. In registers, A may come from any order.

        So a B that lies across changes places with A, or else is copied as its transpose.
        """
        context, gemm = self.context, self.gemm
        if isinstance(gemm, AsyncGemm) or not (gemm.transpose_a or not gemm.transpose_b):
            return None
        attempts = [Wgmma(**vars(gemm))]
        if not (gemm.transpose_a or gemm.transpose_b or whole_rows) and gemm.c.buffer not in self.decided.layouts:
            swapped = replace(gemm, a=gemm.b, b=gemm.a, transpose_a=True, transpose_b=True)
            attempts.insert(0, SwappedWgmma(**vars(swapped)))
        for attempt in attempts:
            (rows, columns, depth), copies = attempt.sizes, list[tuple[Region, Buffer]]()
            dtype, right_dtype = attempt.a.buffer.dtype, attempt.b.buffer.dtype
            if attempt.transpose_a:
                left = tile_buffer(f"{attempt.a.buffer.name}_held", (rows, depth), dtype, "fragment", gemm.location)
                copies.append((attempt.a, left))
                attempt = replace(attempt, a=Region.whole(left), transpose_a=False)
            if not attempt.transpose_b and context.budget.adds_tiles:
                right = tile_buffer(
                    f"{gemm.b.buffer.name}_turned", (columns, depth), right_dtype, "shared", gemm.location
                )
                copies.append((attempt.b, right))
                attempt = replace(attempt, b=Region.whole(right), transpose_b=True)
            split = wgmma.Split.of(rows, columns, context.threads)
            if split and not wgmma.obstacle(context, attempt):
                for source, copy in copies:
                    self._transpose(source, copy)
                self.gemm, accumulator = attempt, split.accumulator_layout()
                is_swapped = isinstance(attempt, SwappedWgmma)
                operand = split.operand_layout(depth, dtype)
                self._place(operand, dtype, accumulator.transposed() if is_swapped else accumulator)
                return type(attempt)(**vars(self.gemm))
        return None

    def _transpose(self, source: Region, copy: Buffer) -> None:
        """Lanes read along the source's rows, and each writes 16 bytes of a row of its own: neither meets in a bank."""
        context, location, shape = self.context, self.gemm.location, copy.static_shape
        i, k = context.variable("i", shape[0]), context.variable("k", shape[1])
        *outer, row, column = source.starts
        held = copy
        if copy.scope == "shared":  # by way of registers, which can be filled while the last matmul still reads `copy`
            held = tile_buffer(f"{copy.name}_held", shape, copy.dtype, "fragment", location)
            across = math.gcd(shape[0], context.threads)
            spread = context.threads // across, across
            layout = blocked(shape, (1, 0), spread, VECTOR_BYTES // copy.dtype.bytes)
            self.decided.layouts[held] = Layout.of(shape, layout.threads[::-1], layout.registers)
        store = Store(held, (i, k), Load(source.buffer, (*outer, row + k, column + i), location), location=location)
        self.before += [Allocate(held), Parallel((i, k), held.shape, (store,), location=location)]
        if held is not copy:
            self.before += [Allocate(copy), Copy(Region.whole(held), Region.whole(copy), location=location)]

    def _type_obstacle(self) -> str | None:
        if self.dtype not in wgmma.PTX_TYPES or self.accum_dtype != (float32 if self.dtype.is_float else int32):
            return f"they do not sum {self.dtype} in {self.accum_dtype}"
        if self.dtype == float32 and not (self.context.assumptions.allow_tf32 or self.gemm.is_tf32):
            return "torch's settings do not allow TF32"
        return None

    def _moved(self, region: Region, scope: Scope, dtype: DType) -> Region:
        location = self.gemm.location
        copy = Region.whole(tile_buffer(f"{region.buffer.name}_{scope}", region.extents[-2:], dtype, scope, location))
        needed = negate(self.gemm.clear) if region is self.result else TRUE
        self.before += [Allocate(copy.buffer), *self.context.when(needed, [Copy(region, copy, location=location)])]
        return copy

    def _share_left(self) -> None:
        if self.gemm.a.buffer.scope == "fragment":
            self.gemm = replace(self.gemm, a=self._moved(self.gemm.a, "shared", self.dtype))

    def _place(self, operand: Layout, operand_dtype: DType, accumulator: Layout) -> None:
        def placed(region: Region, dtype: DType, layout: Layout) -> Region:
            layouts = self.decided.layouts
            if not (
                region.buffer.dtype == dtype and _is_matrix(region) and layouts.get(region.buffer, layout) == layout
            ):
                region = self._moved(region, "fragment", dtype)
            layouts[region.buffer] = layout
            return region

        if self.gemm.a.buffer.scope == "fragment":
            self.gemm = replace(self.gemm, a=placed(self.gemm.a, operand_dtype, operand))
        self.gemm = replace(self.gemm, c=placed(self.result, self.accum_dtype, accumulator))

    def _clear(self) -> Block:
        zero = Fill(self.gemm.c, const(0, self.accum_dtype), location=self.gemm.location)
        return self.context.when(self.gemm.clear, [zero])


def _is_matrix(region: Region) -> bool:
    return region.is_whole and len(region.extents) == 2


def _multiply_add(context: Context, gemm: Gemm) -> Block:
    rows, columns, depth = gemm.sizes
    c, location = gemm.c.buffer, gemm.location

    def operand(region: Region, first: Expr, second: Expr) -> Expr:
        *outer, row, column = region.starts
        return cast(Load(region.buffer, (*outer, row + first, column + second), location), c.dtype)

    def step(k: Expr) -> Block:
        i, j = context.variable("i", rows), context.variable("j", columns)
        a = operand(gemm.a, *((k, i) if gemm.transpose_a else (i, k)))
        b = operand(gemm.b, *((j, k) if gemm.transpose_b else (k, j)))
        store = Store(c, (i, j), Load(c, (i, j), location) + a * b, location=location)
        return (Parallel((i, j), c.shape, (store,), location=location),)

    # Within a vector of K, the assembler merges the loads of an operand whose rows run along it.
    width = math.gcd(depth, VECTOR_BYTES // gemm.a.buffer.dtype.bytes, _STEP)
    # In a padded layout each is under a condition, and thousands of those take NVRTC minutes.
    each = register_tiled((rows, columns), context.threads, (gemm.transpose_a, not gemm.transpose_b)).register_count
    unroll = each * depth <= (_MOST_UNROLLED if each * context.threads == rows * columns else _MOST_UNROLLED_PADDED)
    return context.loop(
        "k", depth // width, lambda k: context.loop("k", width, lambda lane: step(k * width + lane)), unroll
    )
