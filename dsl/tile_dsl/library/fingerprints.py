"""Digests of Python code, which keep torch.compile's caches from outliving an edit.

Those caches know an op by its name alone, so the code behind each op goes into `torch.compiler.config.cache_key_tag`.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from tile_dsl.compat import dynamo

_LIBRARIES = {"torch", "numpy", "tile_dsl", *sys.stdlib_module_names}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_OUR_TAG = re.compile(r"\+tile-[0-9a-f]+")

_parts: dict[str, str] = {}
_graph_parts: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()  # by tracing context


def digest(text: str, length: int = 16) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:length]


def fingerprint(*objects: Any) -> str:
    """A digest of functions or kernels, with the functions and values that they name. It is alike in every process."""
    seen: dict[int, Any] = {}
    pending, words = list(objects), []
    while pending:
        item = pending.pop()
        if item is None or isinstance(item, bool | int | float | str | bytes | torch.dtype):
            words.append(repr(item))
        elif id(item) not in seen:
            seen[id(item)] = item
            words.append(type(item).__name__)
            pending += _contents(item)
    return digest("\n".join(words))


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _contents(item: Any) -> list[Any]:
    if hasattr(type(item), "__tile_sources__"):
        return list(item.__tile_sources__())
    match item:
        case CodeType():
            return [item.co_code, item.co_names, item.co_varnames, item.co_consts]
        case FunctionType() if not is_library(item.__module__):
            return _function_contents(item)
        case MethodType():
            return [item.__func__, item.__self__]
        case staticmethod() | classmethod():
            return [item.__func__]
        case functools.partial():
            return [item.func, item.args, item.keywords]
        case tuple() | list():
            return [len(item), *item]
        case dict():
            return [len(item), *item, *item.values()]
        case set() | frozenset():
            return sorted(_ADDRESS.sub("", repr(member)) for member in item)
        case torch.Tensor():
            return [item.dtype, tuple(item.shape)]
        case ModuleType():
            return [item.__name__]
        case type() if not is_library(item.__module__):
            return [item.__qualname__, *(value for name, value in vars(item).items() if not name.startswith("_"))]
    if not isinstance(item, type) and not is_library(type(item).__module__):
        return [type(item), getattr(item, "__dict__", None)]
    return [getattr(item, "__wrapped__", None), getattr(item, "__qualname__", None) or _ADDRESS.sub("", repr(item))]


def _function_contents(function: FunctionType) -> list[Any]:
    names = sorted(set(_names(function.__code__)))
    named = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the cell is still empty
            named.append(cell.cell_contents)
    modules = [item for item in named if isinstance(item, ModuleType) and not is_library(item.__name__)]
    for module in modules:
        members = [vars(module)[name] for name in names if name in vars(module)]
        modules += [item for item in members if inspect.ismodule(item) and item not in modules]
        named += members
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *named]


@functools.cache
def _own_digest() -> str:
    package = Path(__file__).parent.parent
    return digest("".join(path.read_text(encoding="utf-8") for path in sorted(package.rglob("*.py"))))


def tag_compile_caches(owner: str, code_digest: str) -> None:
    """Records the code behind one op or package."""
    _parts[owner] = code_digest


def guard_graph(op: str, read: Callable[[], Any]) -> None:
    """Has this graph compiled again, and not from torch's disk cache, once what `read` gives has changed."""
    # Read again: tracing may since have changed it, and Dynamo insists that a new guard holds.
    dynamo.guard(lambda: read().compiled(), f"the Python state that the tile op `{op}` reads is unchanged")
    # Objects are left out of the digest, since their contents follow.
    pending, words = [reading.value for reading in read()], []
    while pending:
        item = pending.pop()
        if type(item) in (tuple, list, torch.Size):
            pending += [*item, len(item)]
        elif isinstance(item, int | float | str | bytes | torch.dtype | np.generic | enum.Enum | CodeType | type):
            words.append(fingerprint(item) if isinstance(item, CodeType) else _ADDRESS.sub("", repr(item)))
        else:
            words.append(item.__qualname__ if inspect.isroutine(item) else type(item).__name__)
    _graph_parts.setdefault(dynamo.tracing_context(), set()).add(digest("\n".join(words)))


def _tag(given: str) -> str:
    """The user's own tag, and ours."""
    theirs = _OUR_TAG.sub("", given)
    context = dynamo.tracing_context()
    parts = [*sorted(_parts.copy().items()), *sorted(_graph_parts.get(context, ()) if context else ())]
    return f"{theirs}+tile-{digest(_own_digest() + repr(parts))}" if parts else theirs


dynamo.extend_cache_key_tag(_tag)
