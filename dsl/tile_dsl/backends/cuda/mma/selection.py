"""Chooses the instruction for each matmul: wgmma, else mma.sync, else multiply-adds, which take any shape."""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.backends.cuda.context import Context, Decisions
from tile_dsl.backends.cuda.layout.algebra import Layout, register_tiled
from tile_dsl.backends.cuda.mma import mma_sync, wgmma
from tile_dsl.backends.cuda.nodes import AsyncWgmma, Wgmma
from tile_dsl.ir.dtypes import DType, float16, float32, int32
from tile_dsl.ir.explicit import AsyncGemm
from tile_dsl.ir.expr import (
    TRUE,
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


def choose_matmuls(context: Context, body: Block) -> tuple[Block, Decisions]:
    """Replaces each `Gemm`, and fixes the layouts of the fragments that go to tensor cores."""
    decided = Decisions()
    whole_rows = any(
        isinstance(stmt, Reduce) or (isinstance(stmt, Gemm) and stmt.a.buffer.scope == "fragment")
        for stmt in walk(body)
    )

    def rule(stmt: Stmt) -> Stmt | Block:
        return _Matmul(context, stmt, decided).choose(whole_rows) if isinstance(stmt, Gemm) else stmt

    return context.transform(body, rule), decided


class _Matmul:
    """An operand or a result that is not where an instruction needs it is copied there."""

    def __init__(self, context: Context, gemm: Gemm, decided: Decisions) -> None:
        self.context, self.gemm, self.result, self.decided = context, gemm, gemm.c, decided
        self.dtype = gemm.a.buffer.dtype
        self.accum_dtype = gemm.accum_dtype
        self.before: list[Stmt] = []

    def choose(self, whole_rows: bool) -> Block:
        context, location = self.context, self.gemm.location
        rows, columns, depth = self.gemm.sizes
        if self.gemm.b.buffer.scope == "fragment":
            self.gemm = replace(self.gemm, b=self._moved(self.gemm.b, "shared", self.dtype))
        if self.gemm.transpose_a:
            self._share_left()
        reason = self._type_obstacle()
        groups = wgmma.Split.of(rows, columns, context.threads)
        slower = wgmma.obstacle(context, self.gemm) if context.architecture.has_wgmma and not reason else None
        # mma.sync has no FP8 before sm_89, and every FP8 value is a float16.
        held = float16 if self.dtype.is_float and self.dtype.bits == 8 else self.dtype
        warps = mma_sync.WarpSplit.of(rows, columns, context.threads, whole_rows)
        if groups and context.architecture.has_wgmma and not reason and not slower:
            self._place(groups.operand_layout(depth, self.dtype), self.dtype, groups.accumulator_layout())
            matmul: Block = ((AsyncWgmma if isinstance(self.gemm, AsyncGemm) else Wgmma)(**vars(self.gemm)),)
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
            self.decided.preferred_layouts.setdefault(
                self.gemm.c.buffer, register_tiled((rows, columns), context.threads)
            )
            matmul = self._clear() + _multiply_add(context, self.gemm)
        after = [Copy(self.gemm.c, self.result, location=location)] if self.gemm.c is not self.result else []
        return (*self.before, *matmul, *after)

    def _type_obstacle(self) -> str | None:
        if self.dtype not in wgmma.PTX_TYPES or self.accum_dtype != (float32 if self.dtype.is_float else int32):
            return f"they do not sum {self.dtype} in {self.accum_dtype}"
        if self.dtype == float32 and not self.context.assumptions.allow_tf32:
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

    return context.loop("k", depth, step, unroll=False)
