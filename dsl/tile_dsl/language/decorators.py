"""The decorators that mark functions as tile code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tile_dsl.frontend.macros import Macro
from tile_dsl.frontend.tracer import PrimFunc


def prim_func(func: Callable[..., Any]) -> PrimFunc:
    """Traces a function whose parameters are all annotated. Compile the result, or return it from a jit factory."""
    return PrimFunc(func)


def macro(func: Callable[..., Any] | None = None) -> Any:
    """Marks a function that is inlined into kernels, and may loop and branch on run-time values."""
    return Macro if func is None else Macro(func)
