"""Runs a trace, and then finds what it read."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tile_dsl.compat import dispatcher, dynamo
from tile_dsl.frontend.signature import Definition, last_name
from tile_dsl.ir.errors import TileError
from tile_dsl.jit.reads import libraries
from tile_dsl.jit.reads.checks import Checks
from tile_dsl.jit.reads.tensors import RANDOM_NUMBERS, TensorWatch
from tile_dsl.jit.reads.walker import Walker


class Recording:
    """Of one run of `traced`, an eager-style kernel or a factory's function, on the compile-time arguments `given`."""

    def __init__(self, traced: Definition | Any, given: Mapping[str, Any]) -> None:
        self._traced, self._given = traced, given
        self._tensors = TensorWatch()
        self._has_drawn: bool | None = None  # from a global generator; None until it has run

    @contextmanager
    def running(self) -> Iterator[None]:
        """The tensors that the trace meets are real ones, even in a fake."""
        before = libraries.generator_states()
        with dynamo.with_real_tensors(), dispatcher.with_function_modes(), self._tensors:
            yield
        self._has_drawn = libraries.generator_states() != before

    def checks(self, shapes_only: bool = False) -> Checks:
        """Of the state as it is now, so that the trace's own changes, as to a memo, do not make it stale.

        `shapes_only` leaves out the bodies of T.Kernel blocks.
        """
        walker, traced = Walker(), self._traced
        if isinstance(traced, Definition):
            walker.definition(traced, self._given, _kernel_bodies(traced) if shapes_only else [])
        else:
            walker.root(traced, self._given)
        walker.finish()
        for generator, location in walker.draws:
            if self._has_drawn if libraries.is_global_generator(generator) else self._has_drawn is not None:
                raise TileError(RANDOM_NUMBERS[0], location, RANDOM_NUMBERS[1])
        with dynamo.with_real_tensors():
            self._tensors.add_to(walker.checks, walker.has_reached)
        return walker.checks


def _kernel_bodies(definition: Definition) -> list[range]:
    blocks = [node for node in definition.nodes if isinstance(node, ast.With)]
    return [
        range(max(block.body[0].lineno, (block.items[0].context_expr.end_lineno or 0) + 1), (block.end_lineno or 0) + 1)
        for block in blocks
        if last_name(block.items[0].context_expr) == "Kernel" and not isinstance(block.body[-1], ast.Return)
    ]
