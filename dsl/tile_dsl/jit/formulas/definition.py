"""What a formula's source says before it is run."""

from __future__ import annotations

import ast
import inspect
from dataclasses import replace
from functools import cached_property
from types import FunctionType

import torch

from tile_dsl.frontend import source
from tile_dsl.frontend.signature import Definition, Parameter, last_name
from tile_dsl.jit.writes import indexed_parameters
from tile_dsl.language.formulas import tile_grid, tile_range
from tile_dsl.library.fingerprints import is_library


def is_formula(function: FunctionType) -> bool:
    """Whether it, or a helper that it calls by name, has a formula's loops and no launch."""
    pending, seen, loops = [function], {function}, False
    while pending:
        current = pending.pop()
        names = source.visible_names(current)
        for node in ast.walk(source.find_definition(current) or ast.Pass()):
            called = names.get(node.id) if isinstance(node, ast.Name) else None
            spelled = last_name(node) if isinstance(node, ast.Name | ast.Attribute) else None
            if spelled in ("Kernel", "prim_func"):
                return False
            loops |= spelled in ("tile_range", "tile_grid") or called is tile_range or called is tile_grid
            if isinstance(called, FunctionType) and called not in seen and not is_library(called.__module__):
                seen.add(called)
                pending.append(called)
    return loops


def _takes_rows(call: ast.Call) -> bool:
    name = getattr(call.func, "id", None)
    return name == "zip" or (name in ("sum", "max", "min", "any", "all") and len(call.args) == 1)


class FormulaDefinition(Definition):
    """A parameter with no annotation is a tensor if it is used as one, and otherwise a constant."""

    @cached_property
    def _tensors(self) -> set[str]:
        owners = (n.value for n in ast.walk(self.node) if isinstance(n, ast.Attribute) and n.attr in ("dtype", "size"))
        calls = (node for node in ast.walk(self.node) if isinstance(node, ast.Call))
        rows = (row for call in calls if _takes_rows(call) for row in call.args)
        return indexed_parameters(self.function) | {each.id for each in (*owners, *rows) if isinstance(each, ast.Name)}

    def _parameter(self, parameter: inspect.Parameter) -> Parameter:
        found = super()._parameter(parameter)
        if found.is_list:
            raise source.refuse("A formula cannot take a list of tensors.", "Stack them, or write a tile program.")
        is_bare = parameter.annotation is parameter.empty and parameter.default in (None, parameter.empty)
        is_tensor = found.annotation == torch.Tensor | None or (is_bare and found.name in self._tensors)
        return replace(found, kind="tensor") if is_tensor and found.kind == "constant" else found

    def _names(self, value: ast.expr | None) -> tuple[str, ...] | None:
        if not isinstance(value, ast.Name):
            return super()._names(value)
        assigned = [
            made
            for node in self.nodes
            if isinstance(node, ast.Assign)
            for target in node.targets
            for name, made in zip(
                getattr(target, "elts", [target]), getattr(node.value, "elts", [node.value]), strict=False
            )
            if getattr(name, "id", None) == value.id
        ]
        return (value.id,) if assigned and all(last_name(made) in ("empty", "zeros") for made in assigned) else None
