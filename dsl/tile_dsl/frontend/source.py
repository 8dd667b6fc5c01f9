"""The user's source: where tracing stands in it, and the syntax tree of a function."""

from __future__ import annotations

import ast
import linecache
import os
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any

from tile_dsl.ir.errors import Location, ProgramError, TileError, UnsupportedError

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CALL_CHAIN = 8

# The tree that each code object was compiled from, so that a later edit of the file cannot change a loaded kernel.
# Code objects compare by bytecode, which leaves out annotations: hence ids, with the objects kept alive.
_pinned: dict[int, tuple[CodeType, ast.Module]] = {}
_positions: dict[int, tuple[CodeType, list[tuple[Any, ...]]]] = {}


def run_traced(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Calls a kernel's function. The call chain of a location ends here."""
    return function(*arguments)


def here() -> Location | None:
    """The user's expression that is being run, with the macro and helper calls that led to it."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not run_traced.__code__:
        # A lambda or a comprehension is on the same line as its caller.
        repeats = frames and frames[-1].f_code.co_name.startswith("<") and frames[-1].f_lineno == frame.f_lineno
        if not (repeats or _is_machinery(frame)):
            frames.append(frame)
        frame = frame.f_back
    location = None
    for user in reversed(frames[: _CALL_CHAIN if frame is not None else 1]):
        location = _frame_location(id(user.f_code), user.f_code, user.f_lasti, user.f_lineno, location)
    return location


def _is_machinery(frame: FrameType) -> bool:
    if frame.f_code.co_filename.startswith(_PACKAGE):
        return True
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("contextlib", "functools", "importlib", "torch")


def refuse(message: str, remedy: str | None = None) -> TileError:
    return ProgramError(message, here(), remedy)


def beyond_limit(message: str, remedy: str) -> TileError:
    return UnsupportedError(message, here(), remedy)


def node_location(file: str, node: ast.stmt | ast.expr | ast.arg) -> Location:
    return _location(file, node.lineno, node.end_lineno, node.col_offset, node.end_col_offset)


@lru_cache(maxsize=1024)
def _frame_location(identity: int, code: CodeType, offset: int, first_line: int, caller: Location | None) -> Location:
    """Code objects of two files may be equal, hence `identity`."""
    if sys.version_info >= (3, 11):
        if id(code) not in _positions:
            _positions[id(code)] = code, list(code.co_positions())
        line, end_line, column, end_column = _positions[id(code)][1][offset // 2]
        if line is not None and column is not None:
            return replace(_location(code.co_filename, line, end_line, column, end_column), caller=caller)
    return Location(code.co_filename, first_line, caller=caller, offset=offset)


def _location(file: str, line: int, end_line: int | None, column: int, end_column: int | None) -> Location:
    """Python counts columns in UTF-8 bytes."""
    text = linecache.getline(file, line).encode()

    def characters(offset: int) -> int:
        return len(text[:offset].decode(errors="ignore"))

    return Location(file, line, characters(column), characters(end_column) if end_column and end_line == line else None)


@lru_cache(maxsize=64)
def _parse(text: str) -> ast.Module | None:
    try:
        return ast.parse(text)
    except SyntaxError:
        return None


def pin(code: CodeType, tree: ast.Module) -> None:
    _pinned[id(code)] = code, tree
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            pin(constant, tree)


def module_tree(function: FunctionType) -> ast.Module | None:
    code = function.__code__
    if id(code) not in _pinned:
        linecache.checkcache(code.co_filename)
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        tree = _parse(text) if text else None
        if tree is None:
            return None
        pin(code, tree)
    return _pinned[id(code)][1]


@lru_cache(maxsize=64)
def _definitions(tree: ast.Module) -> dict[tuple[str, int], ast.FunctionDef]:
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    return {(node.name, min([node.lineno] + [item.lineno for item in node.decorator_list])): node for node in nodes}


def find_definition(function: FunctionType) -> ast.FunctionDef | None:
    """The `def` of `function`. It is shared: copy it before changing it."""
    tree = module_tree(function)
    code = function.__code__
    return None if tree is None else _definitions(tree).get((code.co_name, code.co_firstlineno))


def definition(function: FunctionType) -> ast.FunctionDef:
    node = find_definition(function)
    if node is None:
        raise no_source(function)
    return node


def no_source(function: FunctionType) -> TileError:
    code = function.__code__
    return ProgramError(
        f"Python has no source for `{function.__name__}`, and a kernel is compiled from its source.",
        Location(code.co_filename, code.co_firstlineno),
        "Define it with `def` in a file or a notebook cell, not in `exec`, `python -c`, a lambda or the plain prompt. "
        "If its file has changed since it was imported, import it again.",
    )


def plain_function(function: Any, decorator: str) -> FunctionType:
    if not isinstance(function, FunctionType):
        raise refuse(f"{decorator} takes a Python function, not {type(function).__name__}.", "Put it on a `def`.")
    return function


def closure_values(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is still empty
            values[name] = cell.cell_contents
    return values


def visible_names(function: FunctionType) -> Mapping[str, Any]:
    return ChainMap(closure_values(function), function.__globals__)


def enclosing_locals(function: FunctionType) -> dict[str, Any]:
    """The locals of the running function that defines `function`. Deferred annotations may name them."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if any(constant is function.__code__ for constant in frame.f_code.co_consts):
            return {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
        frame = frame.f_back
    return {}
