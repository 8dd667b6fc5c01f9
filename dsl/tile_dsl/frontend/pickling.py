"""What a pickle of a kernel holds: its program, and how it is differentiated."""

from __future__ import annotations

import importlib
import importlib.util
import marshal
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any, NoReturn

from tile_dsl.ir.errors import TileError
from tile_dsl.runtime import serial

VERSION = 1

_REMEDY = "Load it with the version that saved it, or make the kernel again from its source."


def check_version(version: int) -> None:
    if version != VERSION:
        raise TileError(
            f"This kernel was pickled in format {version}, and this version of tile_dsl reads format {VERSION}.",
            remedy=_REMEDY,
        )


def stored(value: Any) -> Deferred:
    """What unpickles as `value`, which holds IR."""
    return Deferred(restored, (VERSION, serial.dumps(value)))


def restored(version: int, data: bytes) -> Any:
    check_version(version)
    try:
        return pickle.loads(data)
    except (ImportError, AttributeError, TypeError) as error:
        raise TileError(f"This kernel was pickled by another version of tile_dsl: {error}.", remedy=_REMEDY) from None


class Deferred:
    """Unpickles as the result of a call."""

    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def by_name(value: Any) -> bytes | None:
    """A pickle that only names `value`, if it has a name."""
    with suppress(pickle.PicklingError, AttributeError):
        return pickle.dumps(value)
    return None


def portable(value: Any, done: dict[int, Deferred]) -> Any:
    """`value`, but a function that has no name to be found by, as most gradient rules have none, goes as its code."""
    if isinstance(value, ModuleType):
        return Deferred(importlib.import_module, (value.__name__,))
    if type(value) in (list, tuple):
        return type(value)(portable(item, done) for item in value)
    if type(value) is dict:
        return {key: portable(item, done) for key, item in value.items()}
    if type(value) is partial:
        return Deferred(_partial, portable((value.func, value.args, value.keywords), done))
    if not isinstance(value, FunctionType) or by_name(value):
        return value
    if id(value) not in done:
        state: list[Any] = []  # filled afterwards, since it may lead back to the function
        code = value.__globals__["__name__"], importlib.util.MAGIC_NUMBER, marshal.dumps(value.__code__)
        done[id(value)] = Deferred(_function, code, state, None, None, _fill)
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        state += portable([value.__defaults__, value.__kwdefaults__, cells], done)
    return done[id(value)]


def _partial(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return partial(function, *arguments, **keywords)


def _function(module: str, magic: bytes, code: bytes) -> Any:
    if magic != importlib.util.MAGIC_NUMBER:
        return partial(_refuse_call, "it was pickled by another version of Python")
    try:
        scope = vars(importlib.import_module(module))
    except ImportError:
        return partial(_refuse_call, f"its module `{module}` cannot be imported")
    loaded = marshal.loads(code)
    return FunctionType(loaded, scope, closure=tuple(CellType() for _ in loaded.co_freevars))


def _fill(function: Any, state: list[Any]) -> None:
    if isinstance(function, FunctionType):
        function.__defaults__, function.__kwdefaults__, values = state
        for cell, value in zip(function.__closure__ or (), values, strict=True):
            cell.cell_contents = value


def _refuse_call(reason: str, /, *arguments: Any, **keywords: Any) -> NoReturn:
    """The kernel itself needs none of its functions, so only the backward pass fails."""
    remedy = "Register the rule again with `@kernel.backward`."
    raise TileError(f"A function of this kernel's gradient did not survive pickling: {reason}.", remedy=remedy)
