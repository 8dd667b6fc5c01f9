"""Tells when a function that we stand for has been replaced, so that the replacement can be called."""

from __future__ import annotations

from types import BuiltinFunctionType
from typing import Any

import torch.nn.functional as F

from tile_ops.compat.checkpointing import as_in_forward

Bindings = tuple[tuple[Any, str, Any], ...]  # classes or modules, a name in each, and what we take it to mean


def is_rebound(bindings: Bindings, is_known: bool = False) -> bool:
    """Whether a name means something else now, or the caller knows of another that does."""
    for holder, name, value in bindings:
        if getattr(holder, name) is not value:
            is_known = True
    return as_in_forward(bindings[0][0], is_known)


def library_bindings(kind: type, *functions: str) -> Bindings:
    """For a `forward` that is known without being read, and these names in `F`. One already patched gets None."""
    owner: Any = next(base for base in kind.__mro__ if "forward" in vars(base))
    forward = _if_defined(owner.forward, owner.__module__, f"{owner.__qualname__}.forward")
    return (kind, "forward", forward), *(
        (F, name, _if_defined(getattr(F, name), F.__name__, name)) for name in functions
    )


def _if_defined(function: Any, module: str, name: str) -> Any:
    """A wrapper may copy a function's names, but not its globals."""
    if isinstance(function, BuiltinFunctionType):
        return function if function.__name__ == name else None
    is_own = getattr(function, "__globals__", {}).get("__name__") == module and function.__qualname__ == name
    return function if is_own else None
