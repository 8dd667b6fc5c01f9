"""Lowers the loops that one thread runs as vectors, such as T.vectorized."""

from __future__ import annotations

from tile_dsl.analysis.effects import effects
from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.layout.iterations import Iterations
from tile_dsl.backends.cuda.lower.loops import lower_iterations
from tile_dsl.ir.expr import Expr, Var, as_expr, as_int
from tile_dsl.ir.stmt import Block, For, Parallel
from tile_dsl.transforms.tidy import inline_indices


class _InOneThread(Iterations):
    def __init__(self, context: Context, loop: For) -> None:
        count = as_int(loop.stop - loop.start)
        body = inline_indices(loop.body, {}, effects(loop.body).changed)
        super().__init__(context, Parallel((loop.var,), (as_expr(count),), body, location=loop.location))
        self.start, self.digits, self.batches, self.unrolled = loop.start, [count], as_expr(1), True

    def position(self, thread: Expr, iteration: Expr) -> dict[Var, Expr]:
        return {self.loop.vars[0]: self.start + iteration}

    def exists(self) -> list[Expr]:
        return []


def lower_vector_loop(context: Context, loop: For) -> Block:
    return lower_iterations(_InOneThread(context, loop), as_expr(0))
