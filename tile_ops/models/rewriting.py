"""Compiles a `forward` again with some of its statements replaced, so that work can move between children."""

from __future__ import annotations

import ast
import copy
import inspect
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any

from tile_ops.models.forwards import syntax_of


def rewritten(function: Any, rewrite: Callable[[ast.FunctionDef], Any]) -> tuple[CodeType, Any] | None:
    """The code after `rewrite` has edited the syntax in place, and what that returned. None if that is false."""
    inner = inspect.unwrap(function)
    tree = syntax_of(inner) if isinstance(inner, FunctionType) and not inner.__closure__ else None
    if tree is None or not tree.args.args or tree.args.args[0].arg != "self":
        return None
    tree, original = copy.deepcopy(tree), inner.__code__
    ast.increment_lineno(tree, original.co_firstlineno - 1)
    # The file may have been edited since it was imported.
    if _meaning(_compiled(tree, original)) != _meaning(original) or stores([tree], "self"):
        return None
    found = rewrite(tree)
    return (_compiled(tree, original), found) if found else None


def _compiled(tree: ast.FunctionDef, original: CodeType) -> CodeType:
    module = compile(ast.Module([tree], []), original.co_filename, "exec", dont_inherit=True)
    return next(item for item in module.co_consts if isinstance(item, CodeType) and item.co_name == tree.name)


def _meaning(code: CodeType) -> list[Any]:
    """Not the bytecode, which calls a function of an imported module otherwise. A docstring loses its indentation."""
    constants = (_meaning(item) if isinstance(item, CodeType) else item for item in code.co_consts)
    return [code.co_names, code.co_varnames, *(item for item in constants if not isinstance(item, str))]


def statements(template: str, at: ast.stmt, **holes: ast.AST | list[Any]) -> list[ast.stmt]:
    """The template's statements, on the lines of `at`. A name in `holes` stands for an expression or statements."""

    class Filling(ast.NodeTransformer):
        def visit_Expr(self, node: ast.Expr) -> Any:
            hole = holes.get(node.value.id) if isinstance(node.value, ast.Name) else None
            return hole if isinstance(hole, list) else self.generic_visit(node)

        def visit_Name(self, node: ast.Name) -> Any:
            return holes.get(node.id, node)

    tree = ast.parse(template)
    for node in ast.walk(tree):
        ast.copy_location(node, at)
    body: list[ast.stmt] = Filling().visit(tree).body
    return body


def child_called(node: ast.AST | None) -> str | None:
    """Of `self.name(...)`: the name."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), name)):
            return name
    return None


def mentions(nodes: Iterable[ast.AST], name: str) -> list[ast.Name]:
    return [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name) and each.id == name]


def stores(nodes: Iterable[ast.AST], name: str) -> bool:
    return any(not isinstance(each.ctx, ast.Load) for each in mentions(nodes, name))
