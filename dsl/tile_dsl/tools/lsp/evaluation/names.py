"""Which names a statement reads from its scope, binds, or changes in place."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

from tile_dsl.frontend.rewriter import parameters

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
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
        elif isinstance(node, _FUNCTIONS):
            body = node.body if isinstance(node.body, list) else [node.body]
            shared = {
                name for each in in_scope(body) if isinstance(each, ast.Global | ast.Nonlocal) for name in each.names
            }
            variables = (parameter_names(node) | bound_by(*body)) - shared
            heading = node.args, *getattr(node, "decorator_list", ()), getattr(node, "returns", None)
            names |= (read_by(*body) - variables) | read_by(*heading)
        elif isinstance(node, _COMPREHENSIONS):
            indices = bound_by(*(loop.target for loop in node.generators))
            names |= (read_by(*ast.iter_child_nodes(node)) - indices) | read_by(node.generators[0].iter)
        else:
            names |= read_by(*ast.iter_child_nodes(node))
    return names


def parameter_names(function: _FUNCTIONS) -> set[str]:
    return {item.arg for item in parameters(function.args)}


def bound_by(*nodes: ast.AST) -> set[str]:
    names = set()
    for node in in_scope(nodes):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler) and node.name:
            names.add(node.name)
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


def in_scope(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """These and what is under them, in order, without going into what has a scope of its own."""
    pending = [*reversed(nodes)]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _FUNCTIONS | _COMPREHENSIONS | ast.ClassDef):
            pending += reversed([*ast.iter_child_nodes(node)])
