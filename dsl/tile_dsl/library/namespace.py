"""Who holds which name in `torch.ops.tile`."""

from __future__ import annotations

import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

from tile_dsl.compat import dispatcher
from tile_dsl.library.fingerprints import tag_compile_caches

NAMESPACE = "tile"


class Holder(Protocol):
    """An op that is defined on first use, under the first of `names()` that is free.

    It takes over the name of an earlier one with the same `identity`.
    """

    stem: str
    name: str | None
    names: Callable[[], list[str]]
    identity: object
    is_reserved: bool

    def define(self) -> Any: ...

    def undefine(self) -> None: ...


lock = threading.RLock()
operators: weakref.WeakValueDictionary[str, Holder] = weakref.WeakValueDictionary()  # by token, defined or not

# Each factory's op names start with its prefix. Given the rest of a name, the function makes that kernel.
factories: dict[str, Callable[[str], object]] = {}

_holders: dict[str, Holder] = {}
_reserved: set[str] = set()
_ops = getattr(torch.ops, NAMESPACE)


def new_library() -> Any:
    """A handle for registrations in the namespace, which last as long as it does."""
    return torch.library.Library(NAMESPACE, "FRAGMENT")  # type: ignore[no-untyped-call]


def _is_defined(name: str) -> bool:
    return name in vars(_ops) or hasattr(type(_ops), name) or dispatcher.is_defined(f"{NAMESPACE}::{name}")


def claim(operator: Holder, names: list[str]) -> str:
    """Takes the first name that is free, or that an earlier definition of the same function holds."""
    if operator.is_reserved:
        reserve(names[0])
        return names[0]
    for name in itertools.chain(names, (f"{names[-1]}_{count}" for count in itertools.count(2))):
        holder = _holders.get(name)
        if holder is not None and holder.identity is not None and holder.identity == operator.identity:
            _evict(name)
        if name not in _reserved and not _is_defined(name):
            break
    if names[0] in _reserved:
        _warn_shipped(names[0], name)
    _holders[name] = operator
    return name


def _evict(name: str) -> Holder:
    holder = _holders.pop(name)
    holder.identity = None  # if it is used again, it takes another name
    holder.undefine()
    return holder


def rename(operator: Holder, name: str) -> None:
    """Frees the operator's name. It is defined under the new one when it is next used."""
    with lock:
        if operator.name is not None:
            _evict(operator.name)
        operator.names = lambda: [name]


def _warn_shipped(name: str, instead: str) -> None:
    message = (
        f"torch.ops.tile.{name} is a shipped op, so the kernel `{name}` is torch.ops.tile.{instead} (`{name}.op`)."
    )
    warnings.warn(message, stacklevel=2)


def reserve(names: Iterable[str], fingerprint: str = "") -> None:
    """Keeps kernels off these names in `torch.ops.tile`, for ops that the caller defines with `torch.library`.

    A kernel that already has one is renamed, with a warning. `fingerprint` should change whenever the fakes or the
    gradients of those ops do: it keeps torch.compile's disk cache from going stale.
    """
    names = sorted([names] if isinstance(names, str) else names)
    with lock:
        _reserved.update(names)
        for name in names:
            if name in _holders:
                _evict(name).define()
        if fingerprint:
            tag_compile_caches(",".join(names), fingerprint)


def _find(name: str) -> Any:
    """Defines an op on first mention, as when an exported program is loaded. Also resolves a kernel's plain name."""
    with lock:
        if not (name.startswith("__") or name in _reserved or name in _holders or _is_defined(name)):
            for prefix, make in list(factories.items()):
                if name.startswith(prefix):
                    make(name.removeprefix(prefix))
            related = [operator for operator in operators.values() if name.startswith(operator.stem)]
            for operator in related:
                if operator.name is None and name != operator.stem and name in operator.names():
                    operator.define()
                    break
            namesakes = [operator for operator in related if operator.stem == name]
            if len(namesakes) == 1 and not _is_defined(name):
                return namesakes[0].define().overloadpacket
    raise AttributeError(name)  # torch's own look-up comes next


dispatcher.on_missing_op(NAMESPACE, _find)
