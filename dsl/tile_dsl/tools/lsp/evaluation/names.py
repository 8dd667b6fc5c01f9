"""Which names a statement reads from its scope, or changes in place."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from tile_dsl.frontend.names import COMPREHENSIONS, FUNCTIONS, bound_by, in_scope, parameter_names

# The only methods whose calls are run as statements: they fill a container or a parser of arguments.
_FILLING = ("append", "extend", "insert", "add", "update", "setdefault", "add_argument", "set_defaults")


def read_by(*nodes: ast.AST | None) -> set[str]:
    """A function's own variables do not count, so a script's `x` is not needed by a kernel that has an `x`."""
    names: set[str] = set()
    for node in filter(None, nodes):
        if isinstance(node, ast.Name):
            names |= {node.id} if isinstance(node.ctx, ast.Load) else set()
        elif isinstance(node, ast.AugAssign):
            names |= read_by(node.target, node.value) | bound_by(node.target)
        elif isinstance(node, FUNCTIONS):
            body = node.body if isinstance(node.body, list) else [node.body]
            shared = {
                name for each in in_scope(body) if isinstance(each, ast.Global | ast.Nonlocal) for name in each.names
            }
            variables = (parameter_names(node) | bound_by(*body)) - shared
            heading = node.args, *getattr(node, "decorator_list", ()), getattr(node, "returns", None)
            names |= (read_by(*body) - variables) | read_by(*heading)
        elif isinstance(node, COMPREHENSIONS):
            indices = bound_by(*(loop.target for loop in node.generators))
            names |= (read_by(*ast.iter_child_nodes(node)) - indices) | read_by(node.generators[0].iter)
        else:
            names |= read_by(*ast.iter_child_nodes(node))
    return names


def changed_by(statement: ast.AST) -> set[str]:
    """`table` for `table[key] = value` and for `table.update(...)`."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(owner, method))) if method in _FILLING:
            return _roots([owner])
        case ast.Assign(targets):
            return _roots(target for target in targets if not isinstance(target, ast.Name))
        case ast.AugAssign(target) if not isinstance(target, ast.Name):
            return _roots([target])
    return set()


def _roots(nodes: Iterable[ast.expr]) -> set[str]:
    names = set()
    for node in nodes:
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        names |= {node.id} if isinstance(node, ast.Name) else set()
    return names
