"""Runs a compiler's pass clear of two of CPython's costs: the chunks of its stack, and its cycle collector.

From 3.11 on, CPython keeps frames in chunks of 16 KiB, and maps and unmaps one each time a call crosses a chunk's end.
With the end in the middle of a recursive pass, that can triple the time of a compile. The collector would walk all of
torch's objects several times, for about a tenth of it.
"""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

_FRAME_WORDS = 1 << 15  # just over a power of two with the frame's header, so half of its chunk stays free


def call_with_room(function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)`, from a frame so large that it gets a chunk of its own, with room for those above it."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return function(*arguments)
    finally:
        if was_collecting:
            gc.enable()


call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=_FRAME_WORDS)
