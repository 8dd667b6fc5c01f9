"""The constants that a file's own calls pass to a function, read from the syntax tree. They make the best defaults."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property

from tile_dsl.frontend.names import in_scope
from tile_dsl.frontend.scalar_types import find_dtype
from tile_dsl.frontend.signature import last_name

_METHODS = ("compile", "get_tir", "get_kernel_source", "get_assembly", "get_tile_source", "tune")
_MOST_STEPS = 12  # from a name to what it stands for

_Scope = ast.Module | ast.FunctionDef


class _Unknown(Exception):
    pass


class Calls:
    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree

    @cached_property
    def _calls(self) -> list[tuple[ast.Call, _Scope]]:
        scopes: list[_Scope] = [self.tree, *(n for n in ast.walk(self.tree) if isinstance(n, ast.FunctionDef))]
        return [(node, scope) for scope in scopes for node in in_scope(scope.body) if isinstance(node, ast.Call)]

    def arguments(self, function: ast.FunctionDef) -> dict[str, str]:
        """From the call that tells the most, as expressions of literals. A launch gives `--grid` and `--block`."""
        found = []
        for given, scope in self._calls_of(function):
            found.append({name: text for name, value in given.items() if (text := self._text(value, scope))})
        return max(found, key=len, default={})

    def _calls_of(self, function: ast.FunctionDef) -> Iterator[tuple[dict[str, ast.expr], _Scope]]:
        names = [item.arg for item in (*function.args.posonlyargs, *function.args.args)]
        for call, scope in self._calls:
            callee, given = call.func, dict[str, ast.expr]()
            if isinstance(callee, ast.Attribute) and callee.attr in _METHODS:
                callee = callee.value
            if isinstance(callee, ast.Subscript) and isinstance(callee.slice, ast.Tuple):
                given, callee = dict(zip(("--grid", "--block"), callee.slice.elts, strict=False)), callee.value
            if isinstance(callee, ast.Name) and callee.id == function.name and scope is not function:
                stars = [at for at, value in enumerate(call.args) if isinstance(value, ast.Starred)]
                given |= zip(names, call.args[: min(stars, default=None)], strict=False)
                yield given | {item.arg: item.value for item in call.keywords if item.arg}, scope

    def _text(self, node: ast.expr, scope: _Scope) -> str | None:
        try:
            return ast.unparse(self._closed(node, scope, _MOST_STEPS))
        except _Unknown:
            return None

    def _closed(self, node: ast.expr, scope: _Scope, steps: int) -> ast.expr:
        def inner(each: ast.expr) -> ast.expr:
            return self._closed(each, scope, steps)

        match node:
            case ast.Constant():
                return node
            case ast.Tuple(items) | ast.List(items):
                return type(node)([inner(item) for item in items])
            case ast.BinOp(left, operator, right):
                return ast.BinOp(inner(left), operator, inner(right))
            case ast.UnaryOp(operator, operand):
                return ast.UnaryOp(operator, inner(operand))
            case ast.Attribute(ast.Name("T" | "torch"), name) if find_dtype(name):
                return node
            case ast.Name() | ast.Attribute(ast.Name("args")) if steps:
                for value, place in self._meanings(node, scope):
                    try:
                        return self._closed(value, place, steps - 1 if place is scope else steps // 2)
                    except _Unknown:
                        continue
        raise _Unknown

    def _meanings(self, node: ast.Name | ast.Attribute, scope: _Scope) -> Iterator[tuple[ast.expr, _Scope]]:
        """The last assignment before it; else a parameter's default, and what callers pass; else a global."""
        if isinstance(node, ast.Attribute):  # an option of the script
            for call, place in self._calls:
                flags = [str(getattr(item, "value", "")).lstrip("-").replace("-", "_") for item in call.args]
                if last_name(call.func) == "add_argument" and node.attr in flags:
                    yield from ((item.value, place) for item in call.keywords if item.arg == "default")
            return
        assigned = [value for name, value in _assignments(scope) if name.id == node.id and name.lineno < node.lineno]
        if assigned or isinstance(scope, ast.Module):
            yield from ((value, scope) for value in assigned[-1:] if value)
        elif node.id in (names := [item.arg for item in scope.args.args]):
            defaults = dict(zip(reversed(names), reversed(scope.args.defaults), strict=False))
            yield from [(defaults[node.id], self.tree)] if node.id in defaults else ()
            yield from ((given[node.id], place) for given, place in self._calls_of(scope) if node.id in given)
        else:
            yield from self._meanings(node, self.tree)


def _assignments(scope: _Scope) -> Iterator[tuple[ast.Name, ast.expr | None]]:
    """A loop's variable has its first value."""
    for node in in_scope(scope.body):
        if isinstance(node, ast.Assign):
            for target in node.targets:
                yield from _names(target, node.value)
        elif isinstance(node, ast.AnnAssign | ast.AugAssign):
            yield from _names(node.target, node.value if isinstance(node, ast.AnnAssign) else None)
        elif isinstance(node, ast.For):
            yield from _names(node.target, next(iter(getattr(node.iter, "elts", ())), None))


def _names(target: ast.expr, value: ast.expr | None) -> Iterator[tuple[ast.Name, ast.expr | None]]:
    if isinstance(target, ast.Name):
        yield target, value
    targets, values = getattr(target, "elts", ()), getattr(value, "elts", ())
    for at, item in enumerate(targets):
        yield from _names(item, values[at] if len(values) == len(targets) else None)
