"""What the passes over one launch are given, and what they give back."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType

from tile_dsl.analysis.digits import Span, spans
from tile_dsl.analysis.effects import effects
from tile_dsl.analysis.thread_groups import has_signals
from tile_dsl.analysis.uniformity import Uniformity
from tile_dsl.backends.cuda.layout.algebra import Layout
from tile_dsl.backends.cuda.nodes import Multicast, MultiStageBuffer, TmaPipeline
from tile_dsl.backends.interface import Assumptions, TensorMapArgument
from tile_dsl.ir.errors import Location, Remark, UnsupportedError
from tile_dsl.ir.explicit import ThreadGroup
from tile_dsl.ir.expr import FALSE, TRUE, Buffer, Expr, Var, as_expr, known_int, tile_buffer
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.simplify import simplify
from tile_dsl.ir.stmt import Block, For, If, Launch, Program, Stmt
from tile_dsl.ir.visit import allocated, map_blocks
from tile_dsl.targets.architectures import WARP, Architecture

VECTOR_BYTES = 16
_NAMED_BARRIERS = 16
_MOST_REGISTER_BYTES = 4 * 255


@dataclass(frozen=True)
class SharedBudget:
    """How much shared memory the compiler may use, beyond what the program asks for, to gain speed."""

    staging_atoms: int
    inner_stages: int  # added to the multi-stage buffers of pipelined loops
    outer_stages: int  # added to the other multi-stage buffers that are refilled
    adds_tiles: bool = True  # stages for gathered or unaligned rows, and transposed copies of operands


@dataclass(frozen=True)
class Decisions:
    """What one pass has decided, beyond the statements that it returns."""

    layouts: dict[Buffer, Layout] = field(default_factory=dict)
    preferred_layouts: dict[Buffer, Layout] = field(default_factory=dict)  # should nothing else decide
    stages: dict[Buffer, MultiStageBuffer] = field(default_factory=dict)
    tma_obstacles: dict[Location | None, str] = field(default_factory=dict)  # why TMA does not pipeline each such copy
    copied_ahead: set[Location | None] = field(default_factory=set)  # the copies that cp.async or registers pipeline
    copied_to_registers: set[Buffer] = field(default_factory=set)  # the fragments that hold the latter
    offsets: dict[Buffer, int] = field(default_factory=dict)  # of shared buffers, in bytes
    shared_bytes: int = 0
    operand_registers: int = 0  # that matmuls by multiply-add hold, beside the fragments
    multicast: list[Multicast] = field(default_factory=list)  # one at most
    alternates: bool = False  # two consumers take the iterations of a persistent loop in turn
    remarks: list[Remark] = field(default_factory=list)

    def remark(self, message: str, location: Location | None) -> None:
        self.remarks.append(Remark(message, location))

    def __or__(self, later: Decisions) -> Decisions:
        pairs = zip(vars(self).values(), vars(later).values(), strict=True)
        return Decisions(*(old | new if isinstance(old, dict | set) else old + new for old, new in pairs))


class Context:
    """Facts, the decisions of earlier passes, and builders. No pass changes a decision: see `knowing`.

    `thread`, `threads` and `warp` are those of the thread group at hand: at first the block, but for its producer.
    """

    def __init__(
        self,
        program: Program,
        launch: Launch,
        architecture: Architecture,
        assumptions: Assumptions,
        budget: SharedBudget,
    ) -> None:
        self.program, self.launch = program, launch
        self.architecture, self.assumptions, self.budget = architecture, assumptions, budget
        self.thread, self.members = launch.thread, range(launch.threads)
        self.is_ordered_by_hand = has_signals(launch.body)
        self.changed = effects(launch.body).changed
        self._know(Decisions())
        # Names, which are handed out at their first use.
        self.tensor_maps: dict[TensorMapArgument, Var] = {}
        self._warps: dict[range, Var] = {}
        self._barrier_numbers: dict[object, int] = {}
        self._registers: dict[Buffer, Buffer] = {}
        self._aligned = {tensor for tensor, ok in zip(program.tensors, assumptions.aligned, strict=True) if ok}
        self.ranges = Ranges()
        self.consumer = self.variable("consumer", 2)  # the one that a thread is in, where two alternate
        for tensor in self._aligned:
            for stride in tensor.strides[:-1]:
                if known_int(stride) is None:
                    self.ranges.bind_divisor(stride, VECTOR_BYTES // tensor.dtype.bytes)
        self.ranges.bind_launch(program, launch)

    def knowing(self, decided: Decisions) -> Context:
        """The context of the passes that follow one which has decided this."""
        later = copy.copy(self)
        later._know(self._decided | decided)
        return later

    def _know(self, decided: Decisions) -> None:
        self._decided, self.shared_bytes, self.remarks = decided, decided.shared_bytes, tuple(decided.remarks)
        self.layouts, self.preferred_layouts = map(MappingProxyType, (decided.layouts, decided.preferred_layouts))
        self.stages, self.offsets = MappingProxyType(decided.stages), MappingProxyType(decided.offsets)
        self.operand_registers, self.copied_to_registers = decided.operand_registers, decided.copied_to_registers
        self.multicast, self.consumers = next(iter(decided.multicast), None), 2 if decided.alternates else 1
        self.pipelines = MappingProxyType(
            {tile: pipeline for tile, pipeline in decided.stages.items() if isinstance(pipeline, TmaPipeline)}
        )
        self.unpipelined = MappingProxyType(
            {where: why for where, why in decided.tma_obstacles.items() if where not in decided.copied_ahead}
        )

    @property
    def threads(self) -> int:
        return len(self.members)

    @property
    def warp(self) -> Var:
        """The same as `thread // 32`, but the assembler knows that it is uniform within a warp."""
        return self.warp_of(self.members)

    def warp_of(self, members: range) -> Var:
        if members not in self._warps:
            self._warps[members] = self.variable("warp", -(-len(members) // WARP))
        return self._warps[members]

    @property
    def is_in_thread_group(self) -> bool:
        return self.threads < self.launch.threads

    @contextmanager
    def inside(self, stmt: Stmt) -> Iterator[None]:
        """If `stmt` is a thread group, it is the one at hand meanwhile."""
        around = self.thread, self.members
        self.thread, self.members = (stmt.thread, stmt.members) if isinstance(stmt, ThreadGroup) else around
        try:
            yield
        finally:
            self.thread, self.members = around

    def transform(self, block: Block, rule: Callable[[Stmt], Stmt | Iterable[Stmt]]) -> Block:
        """`visit.transform`, with each statement's own thread group at hand."""
        result: list[Stmt] = []
        for stmt in block:
            with self.inside(stmt):
                stmt = map_blocks(stmt, lambda child: self.transform(child, rule))
            new = rule(stmt)
            result.extend([new] if isinstance(new, Stmt) else new)
        return tuple(result)

    def barrier_number(self, key: object, user: Stmt) -> int:
        """One of the hardware's named barriers. The first is for the whole block, producer included."""
        number = self._barrier_numbers.setdefault(key, len(self._barrier_numbers) + 1)
        if number >= _NAMED_BARRIERS:
            message = (
                f"This kernel's thread groups and named barriers need more than a block's {_NAMED_BARRIERS} barriers."
            )
            raise UnsupportedError(message, user.location, "Use fewer of them, or T.alloc_barrier.")
        return number

    def simplify(self, expr: Expr | int) -> Expr:
        return simplify(as_expr(expr), self.ranges)

    @cached_property
    def as_written(self) -> Uniformity:
        """Of the user's own variables."""
        return Uniformity(self.launch)

    @cached_property
    def local_arrays(self) -> frozenset[Buffer]:
        """The user's own, that are small enough to be held in registers."""
        arrays = (buffer for buffer in allocated(self.launch.body) if buffer.scope == "local" and buffer.size > 1)
        return frozenset(buffer for buffer in arrays if buffer.size * buffer.dtype.bytes <= _MOST_REGISTER_BYTES)

    def uniformity(self, body: Block, sources: Iterable[Buffer] = ()) -> Uniformity:
        return Uniformity(replace(self.launch, body=body), sources)

    def variable(self, name: str, extent: Expr | int) -> Var:
        return self.ranges.bind(Var(name, as_expr(extent).dtype), 0, extent - 1)

    def loop(self, name: str, extent: Expr | int, body: Callable[[Expr], Iterable[Stmt]], unroll: bool = True) -> Block:
        """A counted loop, or just its body when it would run once."""
        if known_int(as_expr(extent)) == 1:
            return tuple(body(as_expr(0)))
        var = self.variable(name, extent)
        return (For(var, as_expr(0), as_expr(extent), tuple(body(var)), unroll=unroll),)

    def when(self, condition: Expr, body: Iterable[Stmt], orelse: Iterable[Stmt] = ()) -> Block:
        condition = self.simplify(condition)
        if condition in (TRUE, FALSE):
            return tuple(body if condition == TRUE else orelse)
        return (If(condition, tuple(body), tuple(orelse)),)

    def registers(self, fragment: Buffer) -> Buffer:
        """The array in which a thread holds its part of `fragment`."""
        if fragment not in self._registers:
            count = self.layouts[fragment].register_count
            self._registers[fragment] = tile_buffer(fragment.name, [count], fragment.dtype, "local", fragment.location)
        return self._registers[fragment]

    def strides(self, tensor: Buffer) -> tuple[Expr, ...]:
        if tensor in self._aligned and tensor.strides and known_int(tensor.strides[-1]) is None:
            return (*tensor.strides[:-1], as_expr(1))
        return tensor.strides

    def spans(self, tensor: Buffer, indices: tuple[Expr, ...]) -> Iterable[Span]:
        """Axes are merged only where the product of their extents cannot overflow."""
        strides = self.strides(tensor)
        if self.assumptions.wide:
            return map(Span, indices, zip(tensor.shape), strides)
        return spans(tensor, indices, strides, self.ranges)

    def bounds_checks(self, tensor: Buffer, indices: tuple[Expr, ...]) -> list[Expr]:
        return [check for span in self.spans(tensor, indices) for check in span.checks(self.ranges)]

    def has_dense_rows(self, tensor: Buffer) -> bool:
        return tensor.scope == "global" and bool(tensor.shape) and known_int(self.strides(tensor)[-1]) == 1

    def has_aligned_rows(self, tensor: Buffer, width: int) -> bool:
        """Whether the last axis is contiguous, and every row starts at a multiple of `width` elements."""
        if tensor not in self._aligned or not tensor.shape or known_int(self.strides(tensor)[-1]) != 1:
            return False
        outer = zip(tensor.shape[:-1], tensor.strides, strict=False)
        return all(known_int(size) == 1 or self.ranges.is_multiple(stride, width) for size, stride in outer)
