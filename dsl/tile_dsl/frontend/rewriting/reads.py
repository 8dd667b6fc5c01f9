"""Rewrites reads of a kernel's names, in its own body and in the scopes that are nested there."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tile_dsl.frontend.names import COMPREHENSIONS, FUNCTIONS, bound_by, in_scope, parameter_names
from tile_dsl.frontend.rewriting.syntax import SCOPE, assigning, at, call, listed, load


class Reads(ast.NodeTransformer):
    """Reports reads of the `tracked` names, also from inner scopes."""

    def __init__(self, tracked: set[str]) -> None:
        self.tracked = tracked

    @contextmanager
    def shadowing(self, names: Iterable[str]) -> Iterator[None]:
        before, self.tracked = self.tracked, self.tracked - set(names)
        yield
        self.tracked = before

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_read = isinstance(node.ctx, ast.Load) and node.id in self.tracked
        return at(call(SCOPE, "read", node.id, node), node) if is_read else node

    def visit_defaults(self, node: FUNCTIONS) -> None:
        node.args.defaults = list(map(self.visit, node.args.defaults))
        node.args.kw_defaults = [each and self.visit(each) for each in node.args.kw_defaults]

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        self.visit_defaults(node)
        with self.shadowing(parameter_names(node)):
            node.body = self.visit(node.body)
        return node

    def visit_comprehension_owner(self, node: COMPREHENSIONS) -> ast.AST:
        first = node.generators[0]
        outermost, first.iter = self.visit(first.iter), ast.copy_location(ast.Constant(None), first.iter)
        with self.shadowing(bound_by(*(generator.target for generator in node.generators))):
            self.generic_visit(node)
        first.iter = outermost
        return node

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_comprehension_owner

    def visit_definition(self, node: ast.FunctionDef | ast.ClassDef) -> list[ast.stmt]:
        """Its body stays plain Python. T.macro rewrites its own from the source."""
        declared = [each for each in in_scope(node.body) if isinstance(each, ast.Global | ast.Nonlocal)]
        shared = {name for each in declared if isinstance(each, ast.Nonlocal) for name in each.names}
        own = bound_by(*node.body) | {name for each in declared for name in each.names}
        if isinstance(node, ast.FunctionDef):
            self.visit_defaults(node)
            own |= parameter_names(node)
        inner = _Plain(self.tracked - (own - shared), shared & self.tracked)
        node.body = [new for statement in node.body for new in listed(inner.visit(statement))]
        return [node]

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.ClassDef) -> list[ast.stmt]:
        return self.visit_definition(node)

    visit_ClassDef = visit_FunctionDef


class _Plain(Reads):
    """For a nested function. What it assigns to a `shared` name is stored, if that is a variable."""

    def __init__(self, tracked: set[str], shared: set[str]) -> None:
        super().__init__(tracked)
        self.shared = shared

    def visit_assignment(self, node: ast.stmt) -> list[ast.AST]:
        names = sorted(bound_by(node) & self.shared)
        stores = (at(assigning(name, call(SCOPE, "rebound", name, load(name))), node) for name in names)
        return [self.generic_visit(node), *stores]

    visit_Assign = visit_AugAssign = visit_assignment

    def visit_MatchValue(self, node: ast.pattern) -> ast.pattern:
        """A pattern cannot hold a call."""
        return node

    visit_MatchClass = visit_MatchMapping = visit_MatchValue
