"""Building many kernels at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from tile_dsl.ir.errors import TileError
from tile_dsl.jit.kernel import JITKernel
from tile_dsl.runtime.precompilation import usable_cores


def with_arguments(make: Callable[..., JITKernel], config: Any) -> Callable[[], JITKernel]:
    return partial(make, **config) if isinstance(config, Mapping) else partial(make, *config)


def build_all(
    makers: Sequence[Callable[[], JITKernel]], workers: int | None, ignores_refusals: bool
) -> list[JITKernel | None]:
    """Tracing and lowering hold the GIL, so only the outside compilers run side by side."""
    started: dict[int, JITKernel] = {}
    built: list[JITKernel | None] = [None] * len(makers)
    ignored = (TileError,) if ignores_refusals else ()
    with ThreadPoolExecutor(workers or usable_cores()) as pool:
        for position, make in enumerate(makers):
            with suppress(*ignored):
                started[position] = make()
                started[position]._executable.start(pool.submit)
        for position, kernel in started.items():
            with suppress(*ignored):
                kernel.remarks()
                built[position] = kernel
    return built
