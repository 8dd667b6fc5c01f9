"""Makes the nodes of rewritten code."""

from __future__ import annotations

import ast
from typing import Any, TypeVar

N = TypeVar("N", ast.stmt, ast.expr)

SCOPE = "__tile__"  # the name that rewritten code has for its `Scope`


def at(new: N, place: ast.stmt | ast.expr | ast.arg) -> N:
    """Gives the new nodes under `new` the first line of `place`, where errors will point."""
    end = place.end_col_offset if place.end_lineno == place.lineno else 1000
    pending: list[ast.AST] = [new]
    while pending:
        node = pending.pop()
        if not hasattr(node, "lineno"):
            if isinstance(node, ast.stmt | ast.expr):
                node.lineno = node.end_lineno = place.lineno
                node.col_offset, node.end_col_offset = place.col_offset, end
            pending += ast.iter_child_nodes(node)
    return new


def call(owner: str, method: str, *arguments: Any) -> ast.expr:
    operands = [argument if isinstance(argument, ast.expr) else ast.Constant(argument) for argument in arguments]
    return ast.Call(ast.Attribute(load(owner), method, ast.Load()), operands, [])


def load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def assigning(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def deferred(value: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)


def listed(new: Any) -> list[Any]:
    return new if isinstance(new, list) else [new]
