"""Readings of Python state, and the function that takes them again.

That function runs on every call of a kernel, so it is written out: a reading that gives the same object costs a few
nanoseconds.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import BuiltinMethodType, CodeType, MethodType
from typing import Any

import numpy as np
import torch

MISSING: Any = type("Missing", (), {})()

# How to read each kind of thing, from its owner `{0}` and its key `{1}`.
_READERS = {
    "attribute": "getattr({0}, {1}, MISSING)",
    "present attribute": "{0}.{2}",
    "entry": "{0}.get({1}, MISSING)",
    "present entry": "{0}[{1}]",
    "item": "{0}[{1}]",
    "length": "len({0})",
    "contents": "{0}",
    "call": "{1}({0})",
}
_BY_VALUE = (int, str, bytes, range, torch.device)


def same(new: Any, old: Any) -> bool:
    """Whether no trace could tell them apart: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind = type(old)
    if new is old or type(new) is not kind:
        return new is old
    if kind is float:
        return (new == old and math.copysign(1, new) == math.copysign(1, old)) or (new != new and old != old)
    if kind in _BY_VALUE or kind is MethodType or kind is BuiltinMethodType:
        return bool(new == old)
    if kind is tuple or kind is list or kind is torch.Size:
        return len(new) == len(old) and (all(map(operator.is_, new, old)) or all(map(same, new, old)))
    if kind is functools.partial:  # a macro that is a method
        return same(*((item.func, item.args, tuple(item.keywords.items())) for item in (new, old)))
    return isinstance(old, np.generic) and new.tobytes() == old.tobytes()


@dataclass(frozen=True)
class Reading:
    kind: str
    owner: Any
    key: Any
    value: Any

    def test(self, number: int) -> str:
        is_plain = self.kind == "entry" and type(self.owner) is dict
        is_plain |= self.kind == "attribute" and self.key.isascii() and self.key.isidentifier()
        kind = f"present {self.kind}" if is_plain and self.value is not MISSING else self.kind
        read = _READERS[kind].format(f"o{number}", f"k{number}", self.key if kind == "present attribute" else "")
        return f"    if (x := {read}) is not v{number} and not same(x, v{number}): return False\n"


class Checks:
    """A set of readings. Each method takes one, and gives what it read."""

    def __init__(self) -> None:
        self._readings: dict[Any, Reading] = {}
        self.tensors: list[torch.Tensor] = []  # those whose values may be read; only running the trace can tell

    def __iter__(self) -> Iterator[Reading]:
        return iter(self._readings.values())

    def _add(self, kind: str, owner: Any, key: Any, value: Any) -> Any:
        return self._readings.setdefault((kind, id(owner), key), Reading(kind, owner, key, value)).value

    def attribute(self, owner: Any, name: str) -> Any:
        return self._add("attribute", owner, name, getattr(owner, name, MISSING))

    def entry(self, owner: dict[Any, Any], key: Any) -> Any:
        return self._add("entry", owner, key, owner.get(key, MISSING))

    def item(self, owner: list[Any], index: int) -> Any:
        return self._add("item", owner, index, owner[index])

    def length(self, owner: Any) -> Any:
        return self._add("length", owner, None, len(owner))

    def contents(self, owner: list[Any]) -> Any:
        return self._add("contents", owner, None, list(owner))

    def call(self, reader: Callable[[Any], Any], owner: Any) -> Any:
        return self._add("call", owner, reader, reader(owner))

    def compiled(self) -> Callable[[], bool]:
        """A function that says whether every reading would give the same now."""
        scope = {"__name__": __name__, "same": same, "MISSING": MISSING}
        for number, reading in enumerate(self):
            scope |= {f"o{number}": reading.owner, f"k{number}": reading.key, f"v{number}": reading.value}
        exec(_code("".join(reading.test(number) for number, reading in enumerate(self))), scope)
        unchanged: Callable[[], bool] = scope["unchanged"]
        return unchanged


@functools.lru_cache(maxsize=256)
def _code(tests: str) -> CodeType:
    text = f"def unchanged():\n  try:\n{tests}    return True\n  except Exception:\n    return False\n"
    return compile(text, __file__ + ".generated", "exec")
