"""Cuts a module or a function down to the statements that give some names their values.

The rest is its script, and is dropped: calls that stand alone, assertions, returns, and whatever is under
`if __name__ == "__main__"`.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from tile_dsl.frontend.names import bound_by, parameter_names, parameters
from tile_dsl.tools.lsp.evaluation.names import changed_by, read_by
from tile_dsl.tools.lsp.kernels import Kernel

RESULT = "__kernel__"  # the name that the sliced code gives to the kernel, or to the function that returns it

_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_Node = TypeVar("_Node", bound=ast.AST)


@dataclass(eq=False)
class Step:
    """A simple statement, a definition, or the heading of a statement whose `blocks` hold further steps."""

    node: Any
    parent: Step | None
    blocks: dict[str, list[Step]]

    @cached_property
    def _heading(self) -> list[ast.AST]:
        inner = {id(item) for name in self.blocks for item in getattr(self.node, name)}
        return [item for item in ast.iter_child_nodes(self.node) if id(item) not in inner] if inner else [self.node]

    @cached_property
    def reads(self) -> set[str]:
        return read_by(*self._heading)

    @cached_property
    def binds(self) -> set[str]:
        return set(self.node.names) if isinstance(self.node, ast.Global | ast.Nonlocal) else bound_by(*self._heading)

    @cached_property
    def changes(self) -> set[str]:
        return changed_by(self.node)

    def walk(self) -> Iterator[Step]:
        yield self
        for block in self.blocks.values():
            for step in block:
                yield from step.walk()

    def pruned(self, chosen: Collection[Step]) -> Any:
        node = copy.copy(self.node)
        for name, block in self.blocks.items():
            kept = [step.pruned(chosen) for step in block if step in chosen]
            setattr(node, name, kept or [ast.copy_location(ast.Pass(), item.node) for item in block[:1]])
        return node


class Scope:
    """If it holds a kernel, the statement `anchor` is replaced by `definition`, whose value goes to RESULT."""

    def __init__(
        self, body: Sequence[ast.stmt], anchor: ast.stmt | None = None, definition: ast.FunctionDef | None = None
    ) -> None:
        self._anchor, self._definition = anchor, definition
        self.top = list(self._steps(body, None))
        self.steps = [step for top in self.top for step in top.walk()]
        self.names = {name for step in self.steps for name in step.binds}

    def _steps(self, body: Sequence[Any], parent: Step | None) -> Iterator[Step]:
        for node in body:
            if self._anchor and self._definition and node is self._anchor:
                yield Step(self._definition, parent, {})
                yield Step(_parsed(f"{RESULT} = {self._definition.name}", self._anchor), parent, {})
            elif isinstance(node, ast.Import | ast.ImportFrom):  # each name apart, since only some may be needed
                yield from (Step(_with(node, names=[alias]), parent, {}) for alias in node.names)
            elif not (_is_main_guard(node) and all(each is not self._anchor for each in ast.walk(node))):
                step = Step(node, parent, {})
                for name in (name for name in _BLOCKS if hasattr(node, name) and not isinstance(node, _DEFINITIONS)):
                    steps = list(self._steps(getattr(node, name), step))
                    step.blocks[name] = steps or [
                        Step(_parsed("pass", node), step, {}) for _ in getattr(node, name)[:1]
                    ]
                if _is_main_guard(node):
                    step.node = _with(node, test=ast.copy_location(ast.Constant(True), node))
                yield step

    def select(
        self, wanted: Collection[str], given: Collection[str] = (), earlier: Collection[str] = ()
    ) -> tuple[set[Step], set[str]]:
        """The steps that are needed, and all the names that those read.

        Names that are `given` need no step. The `earlier` ones have a value at the start, as parameters do.
        """
        chosen, names = set[Step](), set[str]()

        def need(name: str) -> None:
            if name not in names:
                names.add(name)
                for step in self._sources(name, name in earlier) if name not in given else ():
                    take(step)

        def take(step: Step) -> None:
            if step not in chosen:
                chosen.add(step)
                for other in self._companions(step):
                    take(other)
                for name in step.reads if RESULT not in step.binds else ():
                    need(name)

        for name in wanted:
            need(name)
        for step in (step for step in self.steps if _prepares_imports(step.node)):
            take(step)
        return chosen, names

    def _sources(self, name: str, is_earlier: bool) -> list[Step]:
        """A name keeps the value that it has where the kernel is defined: to bind it again later is the script's."""
        binding = [step for step in self.steps if name in step.binds]
        before = [step for step in binding if self._anchor and getattr(step.node, "lineno", 0) <= self._anchor.lineno]
        return (before if before or is_earlier else binding) + [step for step in self.steps if name in step.changes]

    def _companions(self, step: Step) -> Iterator[Step]:
        """Those without which a step would not mean the same."""
        if step.parent:
            yield step.parent
        if RESULT in step.binds:
            yield self.steps[self.steps.index(step) - 1]
        if isinstance(step.node, ast.For | ast.While):
            yield from (inner for inner in step.walk() if isinstance(inner.node, ast.Break | ast.Continue))
        if "handlers" in step.blocks:  # what it tries is often an import
            yield from (inner for inner in step.blocks["body"] if isinstance(inner.node, ast.Import | ast.ImportFrom))
        yield from (*step.blocks.get("handlers", ()), *step.blocks.get("cases", ()))


def isolate(tree: ast.Module, kernel: Kernel, given: Collection[str]) -> Scope:
    """The module's scope, where each function around the kernel only defines the next, and returns that.

    Such a function takes by name the parameters that this needs, and those of its variables that are `given`.
    """
    # A decorator that is not ours may do anything. One that does nothing takes its line, by which source is found.
    others = [_parsed("lambda it: it", each).value for each in kernel.node.decorator_list[: -len(kernel.decorators)]]
    anchor: ast.stmt = kernel.node
    definition = _with(kernel.node, decorator_list=[*others, *kernel.decorators])
    for outer in reversed(kernel.enclosing):
        if isinstance(outer, ast.FunctionDef):
            definition = _returning(outer, Scope(outer.body, anchor, definition), given)
        anchor = outer
    return Scope(tree.body, anchor, definition)


def _returning(function: ast.FunctionDef, scope: Scope, given: Collection[str]) -> ast.FunctionDef:
    arguments, own = function.args, parameter_names(function)
    chosen, names = scope.select([RESULT], scope.names.intersection(given) - own, own)
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
    defaults |= {item: value for item, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if value}
    listed = [item for item in parameters(arguments) if item not in (arguments.vararg, arguments.kwarg)]
    taken: dict[str, ast.expr | None] = {name: None for name in sorted(scope.names.intersection(given) & names)}
    taken |= {item.arg: defaults.get(item) for item in listed if item.arg in names}
    vararg, kwarg = (item and ast.arg(item.arg) for item in (arguments.vararg, arguments.kwarg))
    keywords = ast.arguments([], [], vararg, [ast.arg(name) for name in taken], list(taken.values()), kwarg, [])
    body = [step.pruned(chosen) for step in scope.top if step in chosen]
    body = [_parsed(f"{RESULT} = None", function), *body, _parsed(f"return {RESULT}", function)]
    sliced = _with(function, name=f"{function.name}_sliced", args=keywords, body=body, decorator_list=[], returns=None)
    return ast.fix_missing_locations(sliced)


def _with(node: _Node, **fields: Any) -> _Node:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _parsed(text: str, place: ast.AST) -> Any:
    (statement,) = ast.parse(text).body
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


def _is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and {"__name__", "==", "'__main__'"} <= set(ast.unparse(node.test).split())


def is_star_import(node: ast.AST) -> bool:
    return isinstance(node, ast.ImportFrom) and node.names[0].name == "*"


def _prepares_imports(node: ast.AST) -> bool:
    """No name tells what these are needed for."""
    if isinstance(node, ast.Import):
        return node.names[0].name == "tile_dsl.as_tilelang"
    return is_star_import(node) or ("sys" in changed_by(node) and ast.unparse(node).startswith("sys.path"))
