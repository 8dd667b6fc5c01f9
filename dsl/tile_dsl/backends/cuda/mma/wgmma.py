"""Matmuls by wgmma: which ones it takes, how warpgroups share them, and their instructions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from tile_dsl.analysis.effects import effects
from tile_dsl.backends.cpp import instantiated, type_name
from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.layout.algebra import Layout, Mode
from tile_dsl.backends.cuda.layout.shared import CHUNK_BYTES, PATTERN_ROWS, SharedLayout
from tile_dsl.backends.cuda.memory.addressing import stage_offset
from tile_dsl.backends.cuda.nodes import Intrinsic, LaidOut, Wait, Wgmma, address, call, site
from tile_dsl.ir.dtypes import DType, int32, uint64
from tile_dsl.ir.expr import Buffer, Call, Expr, Var, as_expr, binary, cast, negate
from tile_dsl.ir.stmt import Block, For, Gemm, Let, Region, Stmt, Store, While
from tile_dsl.ir.visit import walk
from tile_dsl.targets.architectures import REGISTER_FILE, WARP, WARPGROUP

_ROWS = 64  # of one instruction
_DEPTH_BYTES = 32
_MOST_COLUMNS = 256
PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32", "int8": "s8", "uint8": "u8"}
PTX_TYPES |= {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


class Shape(NamedTuple):
    """One instruction. `major_m` and `major_n` say that an operand's rows run along M or N, and not along K."""

    columns: int
    dtype: DType
    accum_dtype: DType
    major_m: bool
    major_n: bool
    right_dtype: DType


@dataclass(frozen=True)
class Split:
    """How warpgroups share an accumulator. It follows from the shape alone, so matmuls into one never disagree."""

    row_groups: int
    column_groups: int
    rows: int  # of one warpgroup
    columns: int

    @staticmethod
    def of(rows: int, columns: int, threads: int) -> Split | None:
        if threads % WARPGROUP or rows % _ROWS:
            return None
        # Whole rows come first: they keep row reductions inside a warp, and let a result feed the next matmul.
        row_groups = math.gcd(threads // WARPGROUP, rows // _ROWS)
        column_groups = threads // WARPGROUP // row_groups
        if columns % (8 * column_groups):
            return None
        return Split(row_groups, column_groups, rows // row_groups, columns // column_groups)

    @property
    def instruction_columns(self) -> int:
        return max(count for count in range(8, _MOST_COLUMNS + 1, 8) if self.columns % count == 0)

    def accumulator_layout(self) -> Layout:
        return self._layout(self.columns, 2, Mode(self.column_groups, 1, self.columns))

    def operand_layout(self, depth: int, dtype: DType) -> Layout:
        return self._layout(depth, 4 // dtype.bytes, Mode(self.column_groups))

    def _layout(self, columns: int, run: int, across: Mode) -> Layout:
        """Each lane holds runs of `run` elements from two rows that are 8 apart."""
        shape = self.rows * self.row_groups, columns * (across.size if across.axis else 1)
        threads = [Mode(4, 1, run), Mode(8, 0, 1), Mode(4, 0, 16), Mode(self.row_groups, 0, self.rows), across]
        registers = [Mode(run, 1, 1), Mode(2, 0, 8), Mode(columns // (4 * run), 1, 4 * run)]
        return Layout.of(shape, threads, [*registers, Mode(self.rows // _ROWS, 0, _ROWS)])


def obstacle(context: Context, gemm: Gemm) -> str | None:
    """Why wgmma cannot do a matmul whose types suit tensor cores; None if it can."""
    rows, columns, depth = gemm.sizes
    dtype, split = gemm.a.buffer.dtype, Split.of(rows, columns, context.threads)
    if not split or (dtype.is_integer and split.instruction_columns % 16):
        return f"a {rows}x{columns} result does not divide into 64-row pieces among warpgroups of 128 threads"
    if context.members.start % WARPGROUP:
        return f"threads {context.members.start} to {context.members.stop - 1} are not whole warpgroups"
    if depth * dtype.bytes % _DEPTH_BYTES:
        return f"a depth of {depth} is not a multiple of {_DEPTH_BYTES // dtype.bytes}"
    if split.instruction_columns // 2 + 24 > _register_ceiling(context):
        return f"{context.threads} threads leave too few registers for the accumulator"
    for region, across, piece in (
        (gemm.a, gemm.transpose_a, _ROWS),
        (gemm.b, not gemm.transpose_b, split.instruction_columns),
    ):
        if region.buffer.scope == "shared" and not _is_describable(context, region, across, piece):
            return f"wgmma cannot read {region.buffer.name} in this shape, position or order"
    return None


def _register_ceiling(context: Context) -> int:
    """The fewest registers that a thread may be left with, should a producer join the block."""
    return min(255, REGISTER_FILE // (context.launch.threads + WARPGROUP * (not context.is_ordered_by_hand)) // 8 * 8)


def _is_describable(context: Context, region: Region, across: bool, piece: int) -> bool:
    """`across` says that the rows run along M or N, `piece` elements of which go to each instruction."""
    layout, dtype = SharedLayout.of(region.buffer), region.buffer.dtype
    if not layout.swizzle or not context.ranges.is_multiple(layout.row(region.starts), PATTERN_ROWS):
        return False
    if not across:
        return context.ranges.is_multiple(region.starts[-1], _DEPTH_BYTES // dtype.bytes)
    width = layout.atom_columns
    fits = piece % width == 0 or width % piece == 0 or piece == region.extents[-1]
    unit = piece if width % piece == 0 else width
    return dtype.bits == 16 and fits and context.ranges.is_multiple(region.starts[-1], unit)


def lower_wgmma(context: Context, gemm: Wgmma) -> Block:
    rows, columns, depth = gemm.sizes
    split = Split.of(rows, columns, context.threads)
    assert split is not None
    dtype, piece = gemm.a.buffer.dtype, split.instruction_columns
    step = _DEPTH_BYTES // dtype.bytes
    group = context.warp // (WARPGROUP // WARP)
    in_registers = gemm.a.buffer.scope == "fragment"
    accumulator = context.registers(gemm.c.buffer)
    shape = Shape(piece, dtype, accumulator.dtype, gemm.transpose_a, not gemm.transpose_b, gemm.b.buffer.dtype)
    setup: list[Stmt] = []
    top, left = group % split.row_groups * split.rows, group // split.row_groups * split.columns
    a = None if in_registers else _Descriptor(context, gemm.a, gemm.transpose_a, top, setup)
    b = _Descriptor(context, gemm.b, not gemm.transpose_b, left, setup)
    keeps = Var("accumulate", gemm.clear.dtype)
    setup.append(Let(keeps, negate(gemm.clear)))

    def issue(k: Expr, m: Expr, n: Expr) -> Block:
        if a:
            first = a.at(m * _ROWS, k * step)
        else:
            first = address(context.registers(gemm.a.buffer), (m * (depth // step) + k) * (step // 2))
        second = b.at(n * piece, k * step)
        target = address(accumulator, (m * split.columns + n * piece) // 2)
        accumulate = binary("or", keeps, binary("<", 0, k))
        arguments = target, first, second, accumulate, site(gemm, gemm.c.buffer)
        return (Intrinsic("Wgmma", arguments, shape, "registers" if in_registers else "shared"),)

    def each_piece(k: Expr) -> Block:
        count = split.columns // piece
        return context.loop("m", split.rows // _ROWS, lambda m: context.loop("n", count, lambda n: issue(k, m, n)))

    pins = _pins(context, (gemm.a.buffer, gemm.c.buffer))
    return (*setup, *pins, call("wgmma_fence"), *context.loop("k", depth // step, each_piece), call("wgmma_commit"))


def lower_wait(context: Context, wait: Wait) -> Block:
    return call("wgmma_wait", template=(wait.pending,)), *_pins(context, wait.operands)


def held_operands(loop: For | While) -> list[Buffer]:
    """The register operands of the loop's own matmuls that an iteration may leave as it found them."""
    own = walk(loop.body, but_inside=(For, While))
    operands = dict.fromkeys(stmt.a.buffer for stmt in own if isinstance(stmt, Wgmma))
    return [a for a in operands if a.scope == "fragment" and not any(defines(stmt, a) for stmt in loop.body)]


def defines(stmt: Stmt, fragment: Buffer) -> bool:
    """Whether `stmt` writes all of the fragment without reading it."""
    if not isinstance(stmt, LaidOut) or stmt.extents != fragment.shape or fragment in effects([stmt]).reads:
        return False
    return any(
        isinstance(store, Store) and (store.buffer, store.indices) == (fragment, stmt.vars) for store in stmt.body
    )


def _pins(context: Context, buffers: tuple[Buffer, ...]) -> Block:
    return tuple(call("pin", address(context.registers(buffer))) for buffer in buffers if buffer.scope == "fragment")


class _Descriptor:
    """A shared operand's matrix descriptor, made once for a warpgroup's `share`, then moved along it."""

    def __init__(self, context: Context, region: Region, across: bool, share: Expr, setup: list[Stmt]) -> None:
        self.context, self.region, self.across, self.share = context, region, across, share
        self.layout = layout = SharedLayout.of(region.buffer)
        self.var = Var(f"{region.buffer.name}_descriptor", uint64)
        # Groups of 8 rows follow each other; only an instruction that reads across ever steps to the next swizzle atom.
        offsets = layout.rows * layout.swizzle if across else CHUNK_BYTES, PATTERN_ROWS * layout.swizzle
        self.origin = self._offset(as_expr(0), as_expr(0))
        start = address(region.buffer, stage_offset(context, region.buffer) + self.origin)
        setup.append(Let(self.var, Call("descriptor", (start, *map(as_expr, (*offsets, layout.swizzle))), uint64)))

    def _offset(self, outer: Expr, depth: Expr) -> Expr:
        row, column = (depth, self.share + outer) if self.across else (self.share + outer, depth)
        offset = self.layout.place(self.layout.row(self.region.starts) + row, self.region.starts[-1] + column)
        return self.context.simplify(cast(offset, int32))

    def at(self, outer: Expr, depth: Expr) -> Expr:
        chunks = (self._offset(outer, depth) - self.origin) // (CHUNK_BYTES // self.layout.element_bytes)
        return self.var + cast(chunks, uint64)


def wrappers(shape: Shape) -> str:
    """The C++ of one instruction, for the generated header."""
    columns, dtype, accum_dtype, major_m, major_n, right_dtype = shape
    element, total = type_name(dtype), type_name(accum_dtype)
    count, kinds = columns // 2, f"{PTX_TYPES[dtype]}.{PTX_TYPES[right_dtype]}"
    suffix = f"m64n{columns}k{_DEPTH_BYTES // dtype.bytes}.{'f32' if dtype.is_float else 's32'}.{kinds}"
    results = ", ".join(f"%{index}" for index in range(count))
    outputs = ", ".join(f'"+{"f" if dtype.is_float else "r"}"(d[{index}])' for index in range(count))

    def wrapper(head: str, inputs: list[str], majors: list[bool]) -> str:
        a = ", ".join(f"%{count + index}" for index in range(len(inputs)))
        a, b = f"{{{a}}}" if len(inputs) > 1 else a, count + len(inputs)
        flags = [1, 1] if dtype.is_float else []
        if dtype.bits == 16:
            flags += map(int, majors)
        return (
            f"  static TILE_INLINE void {head}, u64 b, bool accumulate, int site) {{\n"
            f'    asm volatile("{{.reg .pred p; setp.ne.b32 p, %{b + 1}, 0; wgmma.mma_async.sync.aligned.{suffix} "\n'
            f'      "{{{results}}}, {a}, %{b}, {", ".join(map(str, ["p", *flags]))};}}"\n'
            f'      : {outputs}\n      : {", ".join(inputs)}, "l"(b), "r"(int(accumulate)));\n  }}\n'
        )

    words = [f'"r"(reinterpret_cast<const u32*>(a)[{index}])' for index in range(4)]
    shared = wrapper(f"shared({total}* d, u64 a", ['"l"(a)'], [major_m, major_n])
    registers = wrapper(f"registers({total}* d, const {element}* a", words, [major_n])
    return f"template <>\nstruct {instantiated('Wgmma', shape)} {{\n{shared}{registers}}};\n"
