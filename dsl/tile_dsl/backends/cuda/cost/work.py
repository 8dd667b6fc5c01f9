"""How much work a block of a launch does on average, for given run-time sizes.

Nothing is unrolled. Block and loop indices are sampled, so a triangular loop or a skipped tile counts as it should.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tile_dsl.ir import stmt as ir
from tile_dsl.ir.errors import Location
from tile_dsl.ir.evaluate import known_value
from tile_dsl.ir.expr import Binary, Buffer, Call, Expr, Load, Var
from tile_dsl.ir.visit import child_blocks, nodes_of

_SAMPLES = 256
_GUESSED_ITERATIONS = 8
_FUNCTION_COST = 8  # of an exponential and its kin, in plain operations
_PLAIN_FUNCTIONS = ("neg", "not", "invert", "abs", "reinterpret", "fma", "max_nan", "min_nan")


@dataclass
class Counts:
    """Of one block. `is_guess` says that some loop's length is not known before the launch."""

    blocks: int = 0
    gemms: list[tuple[ir.Gemm, float]] = field(default_factory=list)  # and how often each runs
    # Of global memory: where a copy is (None for an element), the stages of its loop, and how often it runs.
    loads: list[tuple[Location | None, int, float]] = field(default_factory=list)
    moved_bytes: dict[Buffer, float] = field(default_factory=dict)
    operations: float = 0
    is_guess: bool = False


def count_work(launch: ir.Launch, sizes: Mapping[Var, int]) -> Counts:
    counter = _Counter(sizes)
    grid = [max(0, int(counter.extent(size))) for size in launch.grid]
    counter.counts.blocks = math.prod(grid)
    for var, extent in zip(launch.blocks, grid, strict=False):
        counter.values[var] = counter.sample(extent)
    counter.block(launch.body, np.ones(_SAMPLES), launch.threads, 0)
    return counter.counts


class _Counter:
    """`runs` is how often a statement runs in each sampled block, and `lanes` on how many elements at a time."""

    def __init__(self, sizes: Mapping[Var, int]) -> None:
        self.counts = Counts()
        self.values: dict[Var, Any] = dict(sizes)
        self._random = np.random.default_rng(0)

    def sample(self, extent: Any) -> Any:
        return ((self._random.permutation(_SAMPLES) + 0.5) / _SAMPLES * extent).astype(np.int64)

    def known(self, expr: Expr) -> Any:
        return known_value(expr, self.values)

    def extent(self, expr: Expr) -> Any:
        value = self.known(expr)
        self.counts.is_guess |= value is None
        return _GUESSED_ITERATIONS if value is None else value

    def block(self, block: ir.Block, runs: Any, lanes: float, stages: int) -> None:
        for stmt in block:
            self._own_work(stmt, float(np.mean(runs)), lanes, stages)
            match stmt:
                case ir.Let() if (value := self.known(stmt.value)) is not None:
                    self.values[stmt.var] = value
                case ir.For():
                    iterations = np.maximum(0, -(-self.extent(stmt.stop - stmt.start) // stmt.step))
                    if (start := self.known(stmt.start)) is not None:
                        self.values[stmt.var] = start + self.sample(iterations) * stmt.step
                    self.block(stmt.body, runs * iterations, lanes, stmt.stages or stages)
                case ir.While():
                    self.counts.is_guess = True
                    self.block(stmt.body, runs * _GUESSED_ITERATIONS, lanes, 0)
                case ir.If():
                    taken = self.known(stmt.condition)
                    self.block(stmt.body, runs if taken is None else runs * (taken != 0), lanes, stages)
                    self.block(stmt.orelse, runs if taken is None else runs * (taken == 0), lanes, stages)
                case ir.Parallel():
                    extents = [np.maximum(0, self.extent(extent)) for extent in stmt.extents]
                    self.values |= {var: self.sample(extent) for var, extent in zip(stmt.vars, extents, strict=True)}
                    self.block(stmt.body, runs, float(np.mean(math.prod(extents))), stages)
                case _:
                    for child in child_blocks(stmt):
                        self.block(child, runs, lanes, stages)

    def _own_work(self, stmt: ir.Stmt, runs: float, lanes: float, stages: int) -> None:
        counts = self.counts
        match stmt:
            case ir.Gemm():
                counts.gemms.append((stmt, runs))
            case ir.Copy():
                elements = runs * math.prod(stmt.source.extents)
                self._move(stmt.source.buffer, elements)
                self._move(stmt.destination.buffer, elements)
                if stmt.source.buffer.scope == "global":
                    counts.loads.append((stmt.location, stages, runs))
                if (stmt.source.buffer.scope, stmt.destination.buffer.scope) != ("global", "shared"):
                    counts.operations += elements
            case ir.Fill():
                self._move(stmt.destination.buffer, runs * math.prod(stmt.destination.extents))
                counts.operations += runs * math.prod(stmt.destination.extents)
            case ir.Reduce():
                counts.operations += runs * math.prod(stmt.source.extents)
            case ir.Cumsum():
                counts.operations += 2 * runs * math.prod(stmt.region.extents)
            case ir.Store() | ir.Atomic() | ir.Let():
                if not isinstance(stmt, ir.Let):
                    self._move(stmt.buffer, runs * lanes)
                nodes = nodes_of(stmt)
                counts.operations += runs * lanes * sum(map(_cost, nodes))
                read = [node.buffer for node in nodes if isinstance(node, Load) and node.buffer.scope == "global"]
                for buffer in read:
                    self._move(buffer, runs * lanes)
                if read:
                    counts.loads.append((None, 0, runs))

    def _move(self, buffer: Buffer, elements: float) -> None:
        if buffer.scope == "global":
            self.counts.moved_bytes[buffer] = self.counts.moved_bytes.get(buffer, 0) + elements * buffer.dtype.bytes


def _cost(node: Expr) -> float:
    """Integer arithmetic is mostly addresses, which are hoisted or folded."""
    if isinstance(node, Call):
        return 1 if node.function in _PLAIN_FUNCTIONS else _FUNCTION_COST
    if isinstance(node, Binary):
        return 1 if node.dtype.is_float else 0.25
    return 0
