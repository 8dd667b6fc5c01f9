"""What a kernel says about itself, where that is more than a hint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tile_dsl.frontend.builder import current, in_kernel
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.tensors import Tensor
from tile_dsl.frontend.values import converted, describe
from tile_dsl.ir.explicit import AsyncCopy, ThreadCopy
from tile_dsl.ir.expr import Const, Expr, Load, all_of, bounds_checks, select
from tile_dsl.ir.stmt import Copy, Launch, Stmt
from tile_dsl.ir.visit import rewrite_block, transform
from tile_dsl.language.options import read_options
from tile_dsl.transforms.elementwise import as_parallel


def annotate_safe_value(safe_value_map: Mapping[Any, Any]) -> None:
    """What a load outside each of these tensors gives in place of 0, throughout this T.Kernel block."""
    builder = in_kernel("T.annotate_safe_value")
    thread, values = builder.launch("T.annotate_safe_value").launch.thread, {}
    for tensor, value in safe_value_map.items():
        if type(tensor) is not Tensor or tensor.buffer.scope != "global":
            raise refuse(f"Only a tensor of plain numbers has a safe value, not {describe(tensor)}.", "Pass {A: 1.0}.")
        values[tensor.buffer] = converted(value, tensor.buffer.dtype)
        if not all(isinstance(each, Const) for each in values[tensor.buffer].operands or [values[tensor.buffer]]):
            raise refuse("A safe value must be a constant.", "Choose a run-time one with T.if_then_else.")

    def by_element(stmt: Stmt) -> Stmt:
        if isinstance(stmt, AsyncCopy | ThreadCopy) and stmt.source.buffer in values:
            raise refuse(f"An asynchronous copy pads `{stmt.source.buffer.name}` only with 0.", "Use T.copy.")
        return as_parallel(stmt) if isinstance(stmt, Copy) and stmt.source.buffer in values else stmt

    def padded(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer not in values:
            return node
        return select(all_of(bounds_checks(node.buffer, node.indices)), node, values[node.buffer])

    def expand(launch: Launch) -> Launch:
        if launch.thread is not thread:
            return launch
        return replace(launch, body=rewrite_block(transform(launch.body, by_element), padded))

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
