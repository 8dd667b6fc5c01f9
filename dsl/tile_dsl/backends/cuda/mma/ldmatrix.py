"""ldmatrix and stmatrix, which move blocks of 8 rows by 16 bytes between shared memory and a matmul's registers."""

from __future__ import annotations

from functools import partial

from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.layout.algebra import Mode, prime_modes
from tile_dsl.backends.cuda.layout.iterations import ByLayout, Iterations
from tile_dsl.backends.cuda.layout.shared import PATTERN_ROWS, SharedLayout
from tile_dsl.backends.cuda.layout.vectors import find_run
from tile_dsl.backends.cuda.memory.addressing import flat_offset, stage_offset
from tile_dsl.backends.cuda.nodes import address, call, site
from tile_dsl.ir.expr import TRUE, Buffer, Expr, Load, Var, all_of, as_expr, binary, bounds_checks
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.stmt import Block, For, Store
from tile_dsl.ir.visit import loads, substitute, variables
from tile_dsl.targets.architectures import WARP


def move_matrices(iterations: Iterations, first: Expr, access: Load | Store, values: Buffer) -> Block | None:
    """Moves a batch's `values`, one for each iteration from `first` on, if the layout is one that these fit."""
    context, buffer, stores = iterations.context, access.buffer, isinstance(access, Store)
    if not isinstance(iterations, ByLayout) or buffer.scope != "shared" or buffer.dtype.bytes > 4:
        return None
    layout, thread, run = iterations.layout, context.thread, 4 // buffer.dtype.bytes
    if context.threads % WARP or len(layout.shape) != 2 or iterations.exists() or values.size % run:
        return None
    count = next(count for count in (4, 2, 1) if values.size // run % count == 0)
    if stores and not (context.architecture.has_stmatrix and count == 4 and run == 2):
        return None
    # A block gives each lane 4 bytes of a row, and each 4 lanes a row.
    columns = layout.threads[0].axis or 0
    lanes = [Mode(4, columns, run), Mode(8, 1 - columns, 1)]
    registers = list(prime_modes([Mode(run, columns, 1)]))
    if list(prime_modes(layout.threads))[:5] != list(prime_modes(lanes)):
        return None
    if list(prime_modes(layout.registers))[: len(registers)] != registers:
        return None
    if loads(*access.indices) or thread in variables(*access.indices):
        return None
    group = context.variable("v", values.size // (run * count))
    # Lane l gives the address of row l % 8 of block l // 8; a block starts at the first lane's element.
    corner = iterations.position(thread // WARP * WARP, first + (group * count + thread // 8 % count) * run)

    def bind(along: Var, across: Var, expr: Expr, lane: Expr) -> Expr:
        return substitute(expr, {along: corner[along] + lane, across: corner[across] + thread % 8})

    for transposed in (False, True)[: 1 + (run == 2)]:
        along, across = (iterations.loop.vars[axis ^ transposed] for axis in (columns, 1 - columns))
        if found := find_run(context, buffer, access.indices, TRUE, 4 * run, partial(bind, along, across)):
            offset = _from_lane_offset(context, buffer, found.indices)
            row = address(buffer, offset or flat_offset(context, buffer, found.indices, access.location))
            held, flag = address(values, group * (run * count)), bool(transposed)
            where = site(access, buffer)
            if stores:
                move = call("store_matrices", row, held, where, template=(flag,))
            else:
                move = call("load_matrices", held, row, where, template=(count, flag))
            return (For(group, as_expr(0), as_expr(values.size // (run * count)), (move,), unroll=True),)
    return None


def _from_lane_offset(context: Context, tile: Buffer, indices: tuple[Expr, ...]) -> Expr | None:
    """A swizzled offset as the lane's own, with the same bits flipped in every lane, plus a part that all share.

    One register then serves all of a matmul's loads, where the plain form keeps one for each column of a swizzle atom.
    """
    layout, ranges = SharedLayout.of(tile), context.ranges
    if not layout.swizzle or not ranges.proves(all_of(bounds_checks(tile, indices))):
        return None

    def split(index: Expr) -> tuple[Expr, Expr]:
        whole = Linear.of(context.simplify(index))
        own = Linear({atom: factor for atom, factor in whole.terms.items() if context.thread in variables(atom)}, 0)
        return own.expr(), (whole - own).expr()

    (own_row, row), (own_column, column) = split(layout.row(indices)), split(indices[-1])
    width = layout.atom_columns
    reach = 1 << ranges.bounds(context.simplify(own_column % width))[1].bit_length()
    is_positive = all(ranges.bounds(part)[0] >= 0 for part in (own_row, row, own_column, column))
    if not (is_positive and ranges.is_multiple(row, PATTERN_ROWS) and ranges.is_multiple(column, reach)):
        return None
    own = stage_offset(context, tile) + layout.place(own_row, own_column, permuted=True)
    return context.simplify(binary("^", own, column % width) + layout.place(row, column // width * width))
