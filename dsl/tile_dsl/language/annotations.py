"""What a kernel says about itself, where that is more than a hint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tile_dsl.analysis.folds import as_fold
from tile_dsl.frontend.builder import current, in_kernel
from tile_dsl.frontend.source import here, refuse
from tile_dsl.frontend.tensors import Tensor
from tile_dsl.frontend.values import converted, describe
from tile_dsl.ir.errors import ProgramError
from tile_dsl.ir.explicit import AsyncCopy, ThreadCopy
from tile_dsl.ir.expr import Buffer, Expr, Load, Var, all_of, bounds_checks, cast, select
from tile_dsl.ir.stmt import Atomic, Block, Copy, Launch, Let, Stmt
from tile_dsl.ir.visit import (
    bound_variables,
    loads,
    map_blocks,
    rewrite_block,
    rewrite_statement,
    transform,
    variables,
    walk,
)
from tile_dsl.language.options import read_options
from tile_dsl.transforms.elementwise import as_parallel


def annotate_safe_value(safe_value_map: Mapping[Any, Any]) -> None:
    """What a load outside each of these tensors gives in place of 0, throughout this T.Kernel block."""
    builder = in_kernel("T.annotate_safe_value")
    thread, values, location = builder.launch("T.annotate_safe_value").launch.thread, {}, here()
    for tensor, value in safe_value_map.items():
        if type(tensor) is not Tensor or tensor.buffer.scope != "global":
            raise refuse(f"Only a tensor of plain numbers has a safe value, not {describe(tensor)}.", "Pass {A: 1.0}.")
        values[builder.root(tensor.buffer)] = converted(value, tensor.buffer.dtype)

    def safe_for(buffer: Buffer) -> Expr | None:
        value = values.get(builder.root(buffer))
        return None if value is None else cast(value, buffer.dtype)

    def padded(node: Expr, own: Load | None = None) -> Expr:
        if not isinstance(node, Load) or node == own or (safe := safe_for(node.buffer)) is None:
            return node
        return select(all_of(bounds_checks(node.buffer, node.indices)), node, safe)

    def by_element(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Copy | AsyncCopy | ThreadCopy) or safe_for(stmt.source.buffer) is None:
            return stmt
        if not isinstance(stmt, Copy):
            raise refuse(f"An asynchronous copy pads `{stmt.source.buffer.name}` only with 0.", "Use T.copy.")
        return as_parallel(stmt)

    def with_padding(block: Block) -> Block:
        return tuple(each for stmt in block for each in padded_statement(stmt))

    def padded_statement(stmt: Stmt) -> Block:
        if fold := as_fold(stmt):  # it stores nothing outside the tensor, and padding its old value would hide it
            store = rewrite_statement(fold.store, padded)
            return rewrite_block([stmt], partial(padded, own=Load(store.buffer, store.indices)))
        stmt = rewrite_statement(map_blocks(stmt, with_padding), padded)
        if not isinstance(stmt, Atomic) or stmt.previous is None or (safe := safe_for(stmt.buffer)) is None:
            return (stmt,)
        found, is_inside = Var("found", safe.dtype), all_of(bounds_checks(stmt.buffer, stmt.indices))
        test = Let(Var("is_inside", is_inside.dtype), is_inside, location=stmt.location)
        return (
            test,
            replace(stmt, previous=found),
            replace(test, var=stmt.previous, value=select(test.var, found, safe)),
        )

    def expand(launch: Launch) -> Launch:
        if launch.thread is not thread:
            return launch
        inner = {var for stmt in walk([launch]) for var in bound_variables(stmt)}
        if loads(*values.values()) or variables(*values.values()) & inner:
            message = "A safe value must be a constant, or come from scalar parameters and sizes."
            raise ProgramError(message, location, "Choose any other with T.if_then_else.")
        return replace(launch, body=with_padding(transform(launch.body, by_element)))

    builder.expansions[expand] = None


def _add_options(label: str, given: Any, pass_configs: Any = None, flags: Any = None) -> None:
    builder, options = current(f"T.annotate_{label}"), read_options(pass_configs, flags)
    builder.attributes[f"tilelang_{label}"] = given
    builder.fast_math, builder.flags = builder.fast_math or options.fast_math, builder.flags + options.compile_flags


def annotate_pass_configs(configs: Mapping[Any, Any]) -> None:
    """Adds to the `pass_configs` of `jit`."""
    _add_options("pass_configs", configs, pass_configs=configs)


def annotate_compile_flags(flags: str | Sequence[str]) -> None:
    """Adds to the `compile_flags` of `jit`."""
    _add_options("compile_flags", flags, flags=flags)


def func_attr(attrs: Mapping[str, Any]) -> None:
    """Labels, which a program's `attrs` shows. They change nothing."""
    current("T.func_attr").attributes.update(attrs)
