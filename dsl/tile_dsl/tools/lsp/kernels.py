"""Finds the kernels of a file in its syntax tree, at any depth."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tile_dsl.frontend.signature import last_name

PACKAGES = ("tile_dsl", "tilelang")
_DECORATORS = ("jit", "kernel", "prim_func", "autotune")

Enclosing = ast.FunctionDef | ast.ClassDef


@dataclass(frozen=True, eq=False)
class Kernel:
    """`key` tells it from the file's others across edits. Its `decorators` are ours, and any that stand below those."""

    key: tuple[str, int]
    node: ast.FunctionDef
    enclosing: tuple[Enclosing, ...]
    decorators: tuple[ast.expr, ...]

    @property
    def functions(self) -> list[ast.FunctionDef]:
        """From the outermost to its own."""
        return [node for node in (*self.enclosing, self.node) if isinstance(node, ast.FunctionDef)]


def first_line(node: ast.FunctionDef) -> int:
    return node.decorator_list[0].lineno if node.decorator_list else node.lineno


def find_kernels(tree: ast.Module) -> list[Kernel]:
    """The programs inside a jit function are that function's, and not kernels of their own."""
    ours, counts = _our_names(tree), Counter[str]()

    def is_ours(decorator: ast.expr) -> bool:
        spelled = ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator)
        root, dot, rest = spelled.partition(".")
        is_imported = root in ours and (ours[root] + dot + rest).rpartition(".")[2] in _DECORATORS
        return is_imported or last_name(decorator) == "prim_func"  # no other package has one

    def visit(parent: ast.AST, enclosing: tuple[Enclosing, ...]) -> Iterator[Kernel]:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.FunctionDef) and any(marks := [is_ours(each) for each in node.decorator_list]):
                counts[name := ".".join(each.name for each in (*enclosing, node))] += 1
                yield Kernel((name, counts[name]), node, enclosing, tuple(node.decorator_list[marks.index(True) :]))
            elif isinstance(node, Enclosing):
                yield from visit(node, (*enclosing, node))
            elif not isinstance(node, ast.expr | ast.AsyncFunctionDef):
                yield from visit(node, enclosing)

    return list(visit(tree, ()))


def _our_names(tree: ast.Module) -> dict[str, str]:
    """What each name is that is imported from us, so that `triton.jit` is not taken for ours."""
    names: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found = (alias for alias in node.names if alias.name.partition(".")[0] in PACKAGES)
            names |= {alias.asname or alias.name.partition(".")[0]: alias.name for alias in found}
        elif isinstance(node, ast.ImportFrom) and str(node.module).partition(".")[0] in PACKAGES:
            names |= {alias.asname or alias.name: alias.name for alias in node.names}
    return {name: name for name in _DECORATORS if "*" in names} | names
