"""Turns accesses by indices into accesses by address, with the bounds checks that cannot be proven away."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.backends.cuda.nodes import Address, SiteNumber, address, call, site
from tile_dsl.ir.dtypes import int32, int64, uint32
from tile_dsl.ir.errors import Location
from tile_dsl.ir.explicit import ExternalCall
from tile_dsl.ir.expr import (
    FALSE,
    TRUE,
    Binary,
    Buffer,
    Call,
    Const,
    Expr,
    Load,
    all_of,
    as_expr,
    binary,
    cast,
    const,
    flat_index,
    select,
    total,
)
from tile_dsl.ir.stmt import Atomic, Block, If, Let, Region, Stmt, Store
from tile_dsl.ir.visit import map_blocks, map_expressions, rewrite, rewrite_block


def stage_offset(context: Context, tile: Buffer) -> Expr:
    """Where the current copy of a shared tile starts, in elements."""
    copies = context.stages.get(tile)
    if copies is None or copies.stages == 1:
        return as_expr(0)
    return Load(copies.stage, ()) * (SharedLayout.of(tile).bytes // tile.dtype.bytes)


def flat_offset(context: Context, buffer: Buffer, indices: tuple[Expr, ...], location: Location | None) -> Expr:
    if buffer.scope == "global":
        dtype = int64 if context.assumptions.wide else int32
        spans = context.spans(buffer, indices)
        return context.simplify(total(cast(span.place, dtype) * cast(span.stride, dtype) for span in spans))

    def checked(index: Expr, extent: Expr) -> Expr:
        index = context.simplify(cast(index, int32))
        if context.ranges.proves(binary("<=", 0, index)) and context.ranges.proves(binary("<", index, extent)):
            return index
        return Call("checked", (index, extent, SiteNumber(location, buffer.name)), int32)

    indices = tuple(checked(index, extent) for index, extent in zip(indices, buffer.shape, strict=True))
    if buffer.scope == "shared":
        return context.simplify(stage_offset(context, buffer) + SharedLayout.of(buffer).offset(indices))
    return context.simplify(flat_index(indices, buffer.shape))


def element_address(context: Context, buffer: Buffer, indices: tuple[Expr, ...], location: Location | None) -> Address:
    return address(buffer, flat_offset(context, buffer, indices, location))


def flatten(context: Context, block: Block) -> Block:
    """Afterwards only local buffers are loaded and stored, by one index; memory is reached through the wrappers."""
    return rewrite_block(_flatten_all(context, block), partial(_unsigned_division, context))


def _flatten_all(context: Context, block: Block) -> Block:
    return tuple(new for stmt in block for new in _flatten(context, stmt))


def _guard(context: Context, buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
    return context.simplify(all_of(context.bounds_checks(buffer, indices))) if buffer.scope == "global" else TRUE


def _unsigned_division(context: Context, node: Expr) -> Expr:
    """Dividing by a run-time value takes about half the instructions when no signs have to be handled."""
    if not (isinstance(node, Binary) and node.op in ("//", "%", "quot", "rem") and node.dtype == int32):
        return node
    if isinstance(node.right, Const):
        return node
    if node.op in ("//", "%") and any(context.ranges.bounds(operand)[0] < 0 for operand in node.operands):
        return node
    return cast(binary(node.op, cast(node.left, uint32), cast(node.right, uint32)), int32)


def _flatten(context: Context, stmt: Stmt) -> Iterator[Stmt]:
    def flatten_load(node: Expr) -> Expr:
        if not isinstance(node, Load) or isinstance(node, Address):
            return node
        buffer, offset = node.buffer, flat_offset(context, node.buffer, node.indices, node.location)
        if buffer.scope == "local":
            return Load(buffer, (offset,))
        value = Call("load", (address(buffer, offset), site(node, buffer)), buffer.dtype)
        return select(_guard(context, buffer, node.indices), value, const(0, buffer.dtype))

    def pointed_at(item: Expr | Region) -> Expr:
        if not isinstance(item, Region):
            return item
        return (
            element_address(context, item.buffer, item.starts, stmt.location) if item.starts else address(item.buffer)
        )

    if isinstance(stmt, Atomic) and stmt.is_ordered:
        yield from (call("fence_memory"), *_flatten(context, replace(stmt, is_ordered=False)), call("fence_memory"))
        return
    condition = context.simplify(stmt.condition) if isinstance(stmt, If) else None
    stmt = map_expressions(stmt, lambda expr: rewrite(context.simplify(expr), flatten_load))
    match stmt:
        case If() if condition in (TRUE, FALSE):
            yield from _flatten_all(context, stmt.body if condition == TRUE else stmt.orelse)
        case If():
            with context.ranges.assuming(condition or TRUE):
                body = _flatten_all(context, stmt.body)
            yield replace(stmt, body=body, orelse=_flatten_all(context, stmt.orelse))
        case Store() if stmt.buffer.scope == "local":
            yield replace(stmt, indices=(flat_offset(context, stmt.buffer, stmt.indices, stmt.location),))
        case ExternalCall():
            yield replace(stmt, arguments=tuple(map(pointed_at, stmt.arguments)))
        case Store() | Atomic():
            place = element_address(context, stmt.buffer, stmt.indices, stmt.location)
            arguments: tuple[Expr, ...] = place, stmt.value, site(stmt, stmt.buffer)
            guard, function, template = _guard(context, stmt.buffer, stmt.indices), "store", tuple[str, ...]()
            if isinstance(stmt, Atomic):
                function = f"atomic_{stmt.op}"
                if stmt.expected is not None:
                    function, arguments = "atomic_swap", (place, stmt.expected, *arguments[1:])
                elif stmt.op not in ("add", "max", "min"):
                    function, template = "atomic_fold", (f"tile::Update::{stmt.op}",)
                if stmt.previous:
                    dtype = stmt.buffer.dtype
                    yield Let(stmt.previous, select(guard, Call(function, arguments, dtype, template), const(0, dtype)))
                    return
            yield from context.when(guard, [call(function, *arguments, template=template)])
        case _:
            yield map_blocks(stmt, lambda child: _flatten_all(context, child))
