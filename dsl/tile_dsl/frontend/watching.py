"""Notices Python objects that change in a device loop or branch, whose body is traced once however often it runs."""

from __future__ import annotations

import dis
import numbers
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from tile_dsl.frontend.source import closure_values
from tile_dsl.ir.errors import Location

_DEPTH = 3  # of objects inside objects
_LONGEST = 256  # items of one container that are looked into

_Contents = dict[Any, Any]


@dataclass(frozen=True)
class Watched:
    name: str
    location: Location | None
    parts: list[tuple[Any, _Contents]]

    @staticmethod
    def of(name: str, value: Any, location: Location | None) -> Watched:
        return Watched(name, location, list(_parts(value, _DEPTH, set())))

    @property
    def has_changed(self) -> bool:
        """A new key or attribute does not count, since that is how a helper keeps what it has worked out."""
        for owner, before in self.parts:
            now = _contents(owner) or {}
            if not all(key in now and _is_same(item, now[key]) for key, item in before.items()):
                return True
        return False


def may_change(value: Any) -> bool:
    return not isinstance(value, numbers.Number | str | ModuleType | type) and not _is_ours(value)


def _is_ours(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in ("tile_dsl", "torch")


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, int | str | bytes) and first == second)


def _parts(value: Any, depth: int, seen: set[int]) -> Iterator[tuple[Any, _Contents]]:
    if id(value) in seen or not may_change(value) or (contents := _contents(value)) is None:
        return
    seen.add(id(value))
    yield value, contents
    inner = [*contents.values()][:_LONGEST]
    if isinstance(value, FunctionType):
        inner = list(closure_values(value).values())
    for item in inner if depth > 1 else ():
        yield from _parts(item, depth - 1, seen)


def _contents(value: Any) -> _Contents | None:
    if isinstance(value, list | tuple | deque | set):
        return {"length": len(value), **dict(enumerate(value if not isinstance(value, set) else ()))}
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, random.Random):
        return {"state": hash(value.getstate())}
    if isinstance(value, MethodType):
        return {"self": value.__self__}
    if isinstance(value, FunctionType):  # the kernel itself may rebind the other names that it captures
        return {name: item for name, item in closure_values(value).items() if name in _rebound(value.__code__)}
    if isinstance(value, np.ndarray):
        return {"bytes": value.tobytes()}
    kinds = [kind for kind in reversed(type(value).__mro__) if kind.__module__ != "builtins"]
    declared = {name: item for kind in kinds for name, item in vars(kind).items() if not name.startswith("__")}
    slots = {name: getattr(value, name, None) for name, item in declared.items() if type(item) is MemberDescriptorType}
    defaults = {name: item for name, item in declared.items() if isinstance(item, numbers.Number)}
    return defaults | slots | getattr(value, "__dict__", {})


@lru_cache(maxsize=256)
def _rebound(code: CodeType) -> frozenset[str]:
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF")
