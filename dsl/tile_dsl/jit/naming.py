"""Names for the ops of a function, which are the same in every process."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from tile_dsl.frontend import source
from tile_dsl.jit.constants import literal
from tile_dsl.library.fingerprints import digest
from tile_dsl.library.schema import legal


def _captured(function: Callable[..., Any]) -> dict[str, Any]:
    """The values that tell apart the functions that one enclosing function makes."""
    if not isinstance(function, FunctionType) or "<locals>" not in function.__qualname__:
        return {}
    values = source.closure_values(function) | {"": (function.__defaults__, function.__kwdefaults__)}
    return {name: value for name, value in values.items() if not isinstance(value, ModuleType)}


def function_identity(function: Callable[..., Any]) -> tuple[str, str] | None:
    """Equal for a function and its redefinition. A closure has none: making another does not replace it."""
    if not isinstance(function, FunctionType) or function.__name__ == "<lambda>" or _captured(function).keys() - {""}:
        return None
    return function.__module__, function.__qualname__


def qualified_name(function: Callable[..., Any], name: str) -> str:
    """For use when the plain name is taken. A closure's does not depend on whether its module runs as a script."""
    captured = {key: literal(value) or getattr(value, "__qualname__", "") for key, value in _captured(function).items()}
    module = "" if captured.keys() - {""} else getattr(function, "__module__", "")
    return f"{legal(name)}_{digest(repr((module, getattr(function, '__qualname__', ''), captured)), 8)}"


def op_names(function: Callable[..., Any], name: str | None) -> tuple[str, list[str], object]:
    """The plain name of a function's op, the names that it may take, and its identity."""
    identity, given = function_identity(function), name or function.__name__
    names = [legal(given), qualified_name(function, given)]
    return names[0], names if identity is not None or name is not None else names[1:], identity
