"""Names, as the interpreter keeps them, and the syntax of the functions that it steps into."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from tile_dsl.formulas.tracing.values import refuse
from tile_dsl.frontend import source
from tile_dsl.frontend.signature import own_nodes
from tile_dsl.library.fingerprints import is_library

_BUILTINS = dict(vars(builtins))  # torch.export replaces `max` and `min` while it traces
UNSUPPORTED = (
    ast.Try,
    ast.With,
    ast.Match,
    ast.Yield,
    ast.YieldFrom,
    ast.Global,
    ast.Nonlocal,
    ast.ClassDef,
    ast.Await,
)


class Unusable(NamedTuple):
    """Stands for a name whose value Python would have and a formula has not."""

    message: str
    remedy: str


@dataclass(eq=False)
class Scope:
    file: str
    outer: Scope | Mapping[str, Any]
    names: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        if name not in self.names:
            try:
                return self.outer[name]
            except KeyError:
                if name in _BUILTINS:
                    return _BUILTINS[name]
                raise refuse(f"`{name}` is not defined here.", "Check its spelling, and its import.") from None
        value = self.names[name]
        if isinstance(value, Unusable):
            raise refuse(value.message.format(name), value.remedy)
        return value

    def inner(self) -> Scope:
        return Scope(self.file, self)


def assigned_names(statements: Iterable[ast.AST]) -> set[str]:
    found = set()
    pending = list(statements)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            found.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif not isinstance(node, ast.Lambda | ast.comprehension):
            pending += ast.iter_child_nodes(node)
    return found


def jumps(node: ast.stmt) -> bool:
    return any(isinstance(inner, ast.Return | ast.Continue | ast.Break) for inner in own_nodes(node))


def syntax_of(function: FunctionType) -> ast.FunctionDef | ast.Lambda | None:
    """None for a function that Python had better run itself."""
    tree, code = None if is_library(function.__module__) else source.module_tree(function), function.__code__
    if tree is None:
        return None
    if code.co_name != "<lambda>":
        node = source.find_definition(function)
        return None if node is None or any(isinstance(inner, UNSUPPORTED) for inner in ast.walk(node)) else node
    found = [node for node in ast.walk(tree) if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]
    return next((node for node in found if len(found) == 1 or _compiles_to(node, function)), None)


def _compiles_to(node: ast.Lambda, function: FunctionType) -> bool:
    """Tells apart the lambdas of one line."""
    code = function.__code__
    outer = compile(f"lambda {', '.join(code.co_freevars)}: {ast.unparse(node)}", "", "eval").co_consts[0]
    inner = next(each for each in reversed(outer.co_consts) if isinstance(each, type(code)))

    def essence(each: Any) -> Any:
        if not isinstance(each, type(code)):
            return repr(each)
        return each.co_code, each.co_names, each.co_varnames, each.co_freevars, [*map(essence, each.co_consts)]

    return bool(essence(inner) == essence(code))
