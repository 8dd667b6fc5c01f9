"""Questions about an object that run none of its own code, but for `answers`."""

from __future__ import annotations

import sys
import threading
import weakref
from contextlib import suppress
from types import FunctionType
from typing import Any

from tile_dsl.library.fingerprints import is_library


def is_ours(value: Any) -> bool:
    return str(type(value).__module__).startswith("tile_dsl.")


def is_followed(function: Any) -> bool:
    """Whether it is a function of the user's, or one that `dataclass` wrote for them."""
    if not isinstance(function, FunctionType):
        return False
    return not is_library(function.__globals__.get("__name__")) or function.__code__.co_filename == "<string>"


def is_library_class(kind: type) -> bool:
    """Those of `make_dataclass` claim to come from `types`."""
    module = kind.__module__ if isinstance(kind.__module__, str) else "builtins"
    return is_library(module) and (module not in ("types", "abc") or hasattr(sys.modules[module], kind.__name__))


def own_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not is_library_class(base)]


def instance_dict(value: Any) -> dict[str, Any]:
    with suppress(AttributeError, TypeError):
        if isinstance(found := object.__getattribute__(value, "__dict__"), dict):
            return found
    return {}


def has_hook(value: Any) -> bool:
    """Whether attributes may come from elsewhere than its dictionary and its classes."""
    kind = type(value)
    is_proxy = issubclass(kind, (threading.local, *weakref.ProxyTypes))
    return is_proxy or hasattr(kind, "__getattr__") or isinstance(kind.__getattribute__, FunctionType)


def is_method(item: Any) -> bool:
    return isinstance(item, FunctionType | staticmethod | classmethod) or is_ours(item)


def answers(value: Any, name: str) -> bool:
    """Whether a hook has this attribute. What a library's class defines holds no state of the user's."""
    with suppress(Exception):
        return not hasattr(type(value), name) and hasattr(value, name)
    return False
