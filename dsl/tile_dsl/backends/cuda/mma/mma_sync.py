"""Matmuls by mma.sync: tensor cores for every GPU from sm_80 on, and for tiles that wgmma cannot take."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tile_dsl.analysis.effects import own_effects
from tile_dsl.backends.cuda.context import Context, Decisions
from tile_dsl.backends.cuda.layout.algebra import Layout, Mode
from tile_dsl.backends.cuda.nodes import Mma, address, call, site
from tile_dsl.ir.dtypes import DType
from tile_dsl.ir.explicit import ThreadGroup
from tile_dsl.ir.expr import FALSE, Buffer, Expr, as_expr, const, tile_buffer
from tile_dsl.ir.stmt import Allocate, Block, Copy, Fill, For, Gemm, Region, Stmt
from tile_dsl.ir.visit import allocated, contains, find_all, transform, walk
from tile_dsl.targets.architectures import WARP

ROWS, COLUMNS, DEPTH_BYTES = 16, 8, 32  # of one instruction


@dataclass(frozen=True)
class WarpSplit:
    """How warps share an accumulator. Those left over repeat the others' work."""

    down: int
    across: int
    spare: int
    rows: int  # of one warp
    columns: int

    @staticmethod
    def of(rows: int, columns: int, threads: int, whole_rows: bool) -> WarpSplit | None:
        """Squares load the fewest operands; `whole_rows` suits results that are reduced, or feed another matmul."""
        if threads % WARP or rows % ROWS or columns % COLUMNS:
            return None
        warps = threads // WARP
        choices = [
            WarpSplit(down, across, warps // (down * across), rows // down, columns // across)
            for down in range(1, warps + 1)
            for across in range(1, warps + 1)
            if warps % (down * across) == 0 and rows // ROWS % down == 0 and columns // COLUMNS % across == 0
        ]
        return min(choices, key=lambda split: (split.spare, split.across if whole_rows else split.rows + split.columns))

    def accumulator_layout(self) -> Layout:
        return self._by_rows(self.columns * self.across, self.columns, 2, Mode(self.across, 1, self.columns))

    def operand_layout(self, depth: int, dtype: DType) -> Layout:
        return self._by_rows(depth, depth, 4 // dtype.bytes, Mode(self.across))

    def right_layout(self, dtype: DType) -> Layout:
        """Of one instruction's depth of B, as (N, K)."""
        run = 4 // dtype.bytes
        threads = [
            Mode(4, 1, run),
            Mode(8, 0, 1),
            Mode(self.down),
            Mode(self.across, 0, self.columns),
            Mode(self.spare),
        ]
        registers = [Mode(run, 1, 1), Mode(2, 1, 4 * run), Mode(self.columns // COLUMNS, 0, COLUMNS)]
        return Layout.of((self.columns * self.across, 8 * run), threads, registers)

    def _by_rows(self, width: int, own: int, run: int, across: Mode) -> Layout:
        threads = [Mode(4, 1, run), Mode(8, 0, 1), Mode(self.down, 0, self.rows), across, Mode(self.spare)]
        registers = [
            Mode(run, 1, 1),
            Mode(2, 0, 8),
            Mode(own // (4 * run), 1, 4 * run),
            Mode(self.rows // ROWS, 0, ROWS),
        ]
        return Layout.of((self.rows * self.down, width), threads, registers)


def by_steps(context: Context, gemm: Gemm, split: WarpSplit, dtype: DType, layouts: dict[Buffer, Layout]) -> Block:
    """A loop over the depth that copies shared operands to registers, as `dtype`, and multiplies them there."""
    step, location = DEPTH_BYTES // dtype.bytes, gemm.location

    def fetch(region: Region, depth_first: bool, layout: Layout, k: Expr, into: list[Stmt]) -> Region:
        layout = layout.transposed() if depth_first else layout
        held = Region.whole(tile_buffer(f"{region.buffer.name}_step", layout.shape, dtype, "fragment", location))
        layouts[held.buffer] = layout
        piece = region.narrowed(-1 - depth_first, k * step, step)
        into += [Allocate(held.buffer), Copy(piece, held, location=location)]
        return held

    def one_step(k: Expr) -> Block:
        copies: list[Stmt] = []
        if gemm.a.buffer.scope == "fragment":
            a = gemm.a.narrowed(-1, k * step, step)
        else:
            a = fetch(gemm.a, gemm.transpose_a, split.operand_layout(step, dtype), k, copies)
        b = fetch(gemm.b, not gemm.transpose_b, split.right_layout(dtype), k, copies)
        return (*copies, Mma(**vars(replace(gemm, a=a, b=b, clear=FALSE)), rows=split.rows, columns=split.columns))

    return context.loop("k", gemm.sizes[2] // step, one_step)


def lag_matmuls(context: Context, body: Block) -> tuple[Block, Decisions]:
    """Makes a pipelined loop multiply each step's operands while it loads the next step's, across iterations.

    The tensor cores then have work while the first loads after a barrier are under way. They start on zeros.
    """
    decided = Decisions()

    def rule(loop: Stmt) -> Stmt | Block:
        if not (isinstance(loop, For) and loop.stages > 1):
            return loop
        matmuls = find_all(loop.body, Mma)
        if len(matmuls) != 1 or contains(loop.body, ThreadGroup):
            return loop
        (mma,) = matmuls
        declared = allocated(loop.body)
        users = [stmt for stmt in walk(loop.body) if mma.c.buffer in own_effects(stmt).touched]
        if users != [mma] or mma.c.buffer in declared or mma.a.buffer not in declared or not mma.a.is_whole:
            return loop
        location = mma.location
        before: list[Stmt] = []

        def kept(step: Buffer) -> Region:
            held = tile_buffer(f"{step.name}_before", step.static_shape, step.dtype, "fragment", location)
            decided.layouts[held] = context.layouts[step]
            before.extend([Allocate(held), Fill(Region.whole(held), const(0, held.dtype), location=location)])
            return Region.whole(held)

        late = replace(mma, a=kept(mma.a.buffer), b=kept(mma.b.buffer))
        lagged = (late, Copy(mma.a, late.a, location=location), Copy(mma.b, late.b, location=location))
        steady = transform(loop.body, lambda stmt: lagged if stmt is mma else stmt)
        return (*before, replace(loop, body=steady), replace(late))

    return transform(body, rule), decided


def lower_mma(context: Context, mma: Mma) -> Block:
    def at(fragment: Buffer, first: Expr, second: Expr, swapped: bool) -> Expr:
        register = context.layouts[fragment].register((second, first) if swapped else (first, second))
        return address(context.registers(fragment), register)

    def issue(n: Expr, m: Expr) -> Block:
        d = at(mma.c.buffer, m * ROWS, n * COLUMNS, swapped=False)
        a = at(mma.a.buffer, m * ROWS, mma.a.starts[-1], mma.transpose_a)
        b = at(mma.b.buffer, n * COLUMNS, as_expr(0), not mma.transpose_b)
        return (call("mma", d, a, b, site(mma, mma.c.buffer)),)

    return context.loop(
        "n", mma.columns // COLUMNS, lambda n: context.loop("m", mma.rows // ROWS, lambda m: issue(n, m))
    )
