"""Copies of a library's functions in which some global names mean ours. Every other caller keeps the original."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from functools import update_wrapper
from types import CellType, CodeType, FunctionType
from typing import Any

import torch.nn.functional as F

from tile_ops.compat.patches import is_rebound


def globals_of(function: Any) -> dict[str, Any]:
    """The globals that the function names, inside its decorators."""
    inner = inspect.unwrap(function)
    names = inner.__code__.co_names if isinstance(inner, FunctionType) else ()
    return {name: inner.__globals__[name] for name in names if name in inner.__globals__}


def with_globals(
    function: Any,
    ours: dict[str, Any],
    code: CodeType | None = None,
    otherwise: Any = None,
    replaced: Iterable[Any] = (),
) -> Callable[..., Any] | None:
    """None if a decorator hides the function. `code` replaces its own.

    Once someone patches a global that it names, or that one of the `replaced` functions of its module does, `otherwise`
    runs, which by default is the original.
    """
    inner = inspect.unwrap(function)
    module = sys.modules.get(inner.__globals__.get("__name__", "")) if isinstance(inner, FunctionType) else None
    if module is None or vars(module) is not inner.__globals__:
        return None
    # Given a `__name__`, Dynamo would look names up in that module.
    copy = _copy(function, {name: value for name, value in vars(module).items() if name != "__name__"} | ours, code)
    if copy is None:
        return None
    used = {
        name: value for each in (function, *map(_function_in, replaced)) for name, value in globals_of(each).items()
    }
    own = {name: value for name, value in used.items() if vars(module).get(name) is value}
    seen = tuple((module, name, value) for name, value in own.items() if callable(value) or name in ours)

    def call(*args: Any, **named: Any) -> Any:
        return ((otherwise or function) if is_rebound(seen) else copy)(*args, **named)

    return named_as(function, call)


def _function_in(wrapper: Any) -> Any:
    """The package `kernels` turns a function into a module, whose `forward` encloses it."""
    cells = getattr(getattr(wrapper, "forward", None), "__closure__", None) or ()
    return next((cell.cell_contents for cell in cells if isinstance(cell.cell_contents, FunctionType)), wrapper)


def with_code(function: Any, code: CodeType) -> Callable[..., Any] | None:
    """None if a decorator hides the function."""
    return _copy(function, inspect.unwrap(function).__globals__, code)


class Redirected:
    """A table of functions, with ours in the place of one of theirs. One that someone else put there stays."""

    def __init__(self, table: Any, theirs: Any, ours: Any) -> None:
        self.table, self.theirs, self.ours = table, theirs, ours

    def get_interface(self, name: str, default: Any) -> Any:
        return self.ours if (found := self.table.get_interface(name, default)) is self.theirs else found

    def __getitem__(self, name: str) -> Any:
        return self.ours if (found := self.table[name]) is self.theirs else found

    def __getattr__(self, name: str) -> Any:
        return getattr(self.table, name)


def multi_head_attention_with(**ours: Any) -> Any:
    """`F.multi_head_attention_forward`, in which `linear` and `scaled_dot_product_attention` may mean ours."""
    scope = vars(F) | ours
    for name in ("_in_projection", "_in_projection_packed", "multi_head_attention_forward"):
        scope[name] = _copy(scope[name], scope)
    return scope["multi_head_attention_forward"]


def named_as(original: Any, function: Any) -> Callable[..., Any]:
    """A copy of `function` that shows the name and signature of `original`, which `generate` and `Trainer` read."""
    result = _function_like(function, function.__globals__, function.__closure__)
    return update_wrapper(result, original, ("__name__", "__qualname__", "__doc__"))


def _copy(function: Any, scope: dict[str, Any], code: CodeType | None = None) -> FunctionType | None:
    """The function with other globals, inside copies of its decorators."""
    if not isinstance(function, FunctionType):
        return None
    cells, attributes = function.__closure__ or (), dict(vars(function))
    if wrapped := attributes.get("__wrapped__"):
        inner = attributes["__wrapped__"] = _copy(wrapped, scope, code)
        if inner is None or not any(cell.cell_contents is wrapped for cell in cells):
            return None
        cells = tuple(CellType(inner) if cell.cell_contents is wrapped else cell for cell in cells)
        scope, code = function.__globals__, None
    result = _function_like(function, scope, cells)
    if code is not None:  # the keywords that it adds default to None
        added = code.co_varnames[code.co_argcount + function.__code__.co_kwonlyargcount :]
        count = code.co_kwonlyargcount - function.__code__.co_kwonlyargcount
        result.__code__, result.__kwdefaults__ = code, (function.__kwdefaults__ or {}) | dict.fromkeys(added[:count])
    vars(result).update(attributes)
    return result


def _function_like(function: FunctionType, scope: dict[str, Any], cells: Any) -> FunctionType:
    """Its code is a new object, since Dynamo keeps graphs with the code and their names in the globals."""
    result = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
    result.__kwdefaults__, result.__module__ = function.__kwdefaults__, function.__module__
    return result
