"""Emits statements as Triton. Control flow that differs between lanes becomes masks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tile_dsl.analysis.effects import effects
from tile_dsl.backends.interface import Site
from tile_dsl.backends.triton.codegen.accesses import Accessor, all_hold
from tile_dsl.backends.triton.codegen.expressions import COMPARISON, UNARY, Value
from tile_dsl.backends.triton.lanes import Lanes, block_shape, padded
from tile_dsl.backends.triton.passes.deep_matmuls import RolledLoop
from tile_dsl.backends.triton.passes.recurrences import has_matmul_recurrence
from tile_dsl.ir.dtypes import float16, float32, int32, int64
from tile_dsl.ir.errors import Remark
from tile_dsl.ir.expr import FALSE, TRUE, Buffer, Expr, Var, cast, conjuncts, const, known_int
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.reductions import identity
from tile_dsl.ir.stmt import (
    Allocate,
    Assert,
    Atomic,
    Barrier,
    Block,
    Copy,
    Cumsum,
    Effects,
    For,
    Gemm,
    If,
    Launch,
    Let,
    Parallel,
    Print,
    Reduce,
    Stmt,
    Store,
    While,
)
from tile_dsl.ir.visit import walk
from tile_dsl.targets.architectures import Architecture

_LONGEST_UNROLLED = 16


class StatementWriter(Accessor):
    def __init__(
        self, launch: Launch, ranges: Ranges, architecture: Architecture, fast_math: bool, allow_tf32: bool
    ) -> None:
        super().__init__(launch, ranges, architecture, fast_math)
        self.numberings: dict[tuple[str, str], str] = {}  # the name of each `tl.arange`, by its hint and its text
        self.descriptors: dict[tuple[Buffer, tuple[int, ...]], str] = {}
        self.stages: dict[str, int] = {}  # by the name of the constant, which a build lowers until the kernel fits
        self.reloading: set[Var] = set()  # the variables of loops in which every load must stay
        self.sites: list[Site] = []
        self.remarks: list[Remark] = []
        self._changed = effects(launch.body).changed
        self._thread = launch.thread
        self._allow_tf32 = allow_tf32

    @contextmanager
    def over(self, lanes: Lanes) -> Iterator[None]:
        outer, self.lanes = self.lanes, lanes
        for var, extent in lanes.extents.items():
            places = ", ".join(":" if each is var else "None" for each in lanes.extents)
            text = f"tl.arange(0, {padded(extent)})" + (f"[{places}]" if len(lanes.extents) > 1 else "")
            key = var.name, self.convert(Value(text), int32, var.dtype).text
            if key not in self.numberings:
                self.numberings[key] = self.fresh_name(var.name)
            self.values[var] = Value(self.numberings[key], frozenset([var]))
        yield
        self.lanes = outer

    def statements(self, block: Block) -> None:
        for stmt in block:
            self.loaded.clear()
            self._statement(stmt)
        self.loaded.clear()

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case Let():
                self.values[stmt.var] = self.named(stmt.var.name, self.emit(stmt.value))
            case Allocate() if stmt.buffer not in self.memory:
                self.blocks[stmt.buffer] = self.fresh_name(stmt.buffer.name)
                self.unset.add(stmt.buffer)
            case Allocate() | Barrier():
                pass  # each access to memory brings the barrier that it needs
            case Store():
                self.store(stmt)
            case Atomic():
                self.atomic(stmt)
            case Parallel():
                self.values.update((var, self.constant(const(0, var.dtype))) for var in stmt.vars)
                with self.over(Lanes.of(stmt)):
                    self.statements(stmt.body)
            case If():
                self._masked_branch(stmt) if self.spread(stmt.condition) else self._branch(stmt)
            case For():
                self._counted_loop(stmt)
            case While():
                self._open_loop(stmt)
            case Copy():
                self._described_copy(stmt)
            case Gemm():
                self._matmul(stmt)
            case Reduce():
                self._reduction(stmt)
            case Cumsum():
                tile, reverse = stmt.region.buffer, ", reverse=True" if stmt.reverse else ""
                self.assign(tile, f"tl.cumsum({self.block(tile)}, {stmt.region.axes.index(stmt.axis)}{reverse})")
            case Print():
                self._print(stmt)
            case Assert():
                self._assert(stmt)
            case _:
                raise NotImplementedError(f"cannot emit {type(stmt).__name__} as Triton")

    def _prepare(self, stmt: Stmt) -> Effects:
        """Binds the blocks that a branch or loop must find bound, and returns what it does to memory."""
        inside = effects([stmt])
        for tile in [tile for tile in self.blocks if tile in self.unset and tile in inside.touched]:
            self.block(tile)
        memory = frozenset(self.memory)
        return Effects(inside.reads & memory, inside.writes & memory, inside.updates & memory)

    def _branch(self, stmt: If) -> None:
        condition = self.emit(stmt.condition)
        self._prepare(stmt)
        before = self.pending
        body, orelse = stmt.body, stmt.orelse
        if not body:
            condition, body, orelse = Value(f"~{condition.at()}"), orelse, ()
        with self.suite(f"if {condition}"):
            self.statements(body)
        after, self.pending = self.pending, before
        if orelse:
            with self.suite("else"):
                self.statements(orelse)
        self.remember(after)

    def _masked_branch(self, stmt: If) -> None:
        outer = self.masks
        parts = [self.named("taken", self.emit(part)) for part in conjuncts(stmt.condition)]
        self.masks = outer + parts
        self.statements(stmt.body)
        taken = all_hold(parts)
        self.masks = [*outer, taken.wrapped(f"~{taken.at()}", UNARY)]
        self.statements(stmt.orelse)
        self.masks = outer

    @contextmanager
    def _repeating(self, head: str, memory: Effects) -> Iterator[None]:
        """Any access of the loop may be pending at the start of an iteration, and after the last."""
        self.remember(memory)
        before = self.pending
        with self.suite(head):
            yield
        self.pending = before

    def _counted_loop(self, loop: For) -> None:
        least, greatest = self.ranges.bounds(loop.stop)
        low, high = loop.var.dtype.limits
        may_wrap = greatest - 1 + loop.step > high if loop.step > 0 else least + 1 + loop.step < low
        dtype = int64 if may_wrap and abs(loop.step) > 1 else loop.var.dtype  # or the last step starts it anew
        emit = self.loose if dtype == int32 else self.part
        bounds = [emit(cast(bound, dtype)).text for bound in (loop.start, loop.stop)]
        if isinstance(loop, RolledLoop):
            bounds[1] = f"tl.where(tl.num_programs(0) > 0, {bounds[1]}, {bounds[0]})"
        if loop.step != 1:
            bounds.append(str(loop.step))
        memory = self._prepare(loop)
        self.synchronize(Effects(reads=memory.reads - memory.changed))  # once, and not in every iteration
        if loop.stages > 1 and memory.changed & memory.reads:
            self.remarks.append(Remark("this loop writes memory that it reads, so it is not pipelined", loop.location))
        elif loop.stages > 1 and self.architecture.has_tcgen05 and has_matmul_recurrence(loop):
            message = "this loop is not pipelined, since an accumulator that it carries also feeds a second matmul"
            self.remarks.append(Remark(message, loop.location))
        elif loop.stages > 1:
            self.stages[name := self.fresh_name("STAGES")] = min(loop.stages, self.architecture.stages)
            bounds.append(f"num_stages={name}")
        elif (
            loop.unroll
            and 1 < (iterations := (known_int(loop.stop - loop.start) or 0) // loop.step) <= _LONGEST_UNROLLED
        ):
            bounds.append(f"loop_unroll_factor={iterations}")
        counter, outer = Value(self.fresh_name(loop.var.name)), self.anchors
        if loop.var in self.reloading:
            bounds.append("disable_licm=True")  # which in Triton 3.6 binds only LLVM's passes
            self.anchors = [Value(f"{counter} != {dtype.limits[loop.step > 0]}", precedence=COMPARISON)]
        elif self.architecture.has_tcgen05 and any(isinstance(s, For) and s.stages for s in walk(loop.body)):
            bounds.append("disable_licm=True")  # or the epilogue's offsets would hold registers through the mainloop
        with self._repeating(f"for {counter} in tl.range({', '.join(bounds)})", memory):
            self.values[loop.var] = self.convert(counter, dtype, loop.var.dtype)
            self.statements(loop.body)
        self.anchors = outer

    def _open_loop(self, loop: While) -> None:
        """Where lanes differ, the loop runs until none of them is active."""
        memory = self._prepare(loop)
        outer_masks, outer_watched = self.masks, self.watched
        self.watched = self.watched | {buffer for buffer in memory.reads & self._changed if buffer.scope == "global"}
        axes = self.lanes.axes if self.masks or self.spread(loop.condition) else frozenset()
        condition = all_hold([*self.active(axes), self.part(loop.condition)])
        active = self.named("active", self.spread_over(condition, axes))
        flat = active.text if len(axes) == 1 else f"tl.ravel({active})"
        with self._repeating(f"while any_lane({flat})" if axes else f"while {active}", memory):
            self.masks = [active] if axes else []
            self.statements(loop.body)
            self.line(f"{active} = {all_hold([*self.masks, self.part(loop.condition)])}")
        self.masks, self.watched = outer_masks, outer_watched

    def _described_copy(self, copy: Copy) -> None:
        source, tile = copy.source, copy.destination.buffer
        key = source.buffer, source.extents
        if key not in self.descriptors:
            self.descriptors[key] = self.fresh_name(f"{source.buffer.name}_tiles")
        text = f"{self.descriptors[key]}.load([{', '.join(self.loose(start).text for start in source.starts)}])"
        self.assign(tile, text if source.extents == source.shape else f"{text}.reshape{source.shape}")

    def _matmul(self, matmul: Gemm) -> None:
        dtype, result = matmul.a.buffer.dtype, matmul.c.buffer
        dtypes = {dtype, matmul.b.buffer.dtype}
        in_fnuz = self.architecture.has_fnuz and all(each == "float8_e4m3fn" for each in dtypes)
        in_halves = any(map(self.is_kept_as_byte, dtypes))

        def operand(tile: Buffer, transposed: bool) -> str:
            value = Value(f"tl.trans({self.block(tile)})" if transposed else self.block(tile))
            if in_fnuz:
                return f"halved_as_fnuz({value})"
            return self.convert(value, tile.dtype, float16).text if in_halves else value.text

        arguments = [operand(matmul.a.buffer, matmul.transpose_a), operand(matmul.b.buffer, matmul.transpose_b)]
        old = None if matmul.clear == TRUE else self.block(result)
        if old and matmul.clear != FALSE:
            old = f"tl.where({self.part(matmul.clear)}, {self.constant(const(0, result.dtype))}, {old})"
        if old and not in_fnuz:
            arguments.append(old)
        if dtype == float32:
            precision = "tf32" if (self._allow_tf32 or matmul.is_tf32) and self.architecture.has_tf32 else "ieee"
            arguments.append(f'input_precision="{precision}"')
        if result.dtype == int32:
            arguments.append("out_dtype=tl.int32")
        text = f"tl.dot({', '.join(arguments)})"
        self.assign(result, (f"{old} + " if old else "") + f"{text} * 4.0" if in_fnuz else text)

    def _reduction(self, stmt: Reduce) -> None:
        result, op = stmt.destination.buffer, stmt.op
        source, axis = self.block(stmt.source.buffer), stmt.source.axes.index(stmt.axis)
        op = op if result.dtype.is_float else op[:3]  # type: ignore[assignment]
        text = f"tl.reduce({source}, {axis}, {op})" if op.endswith("_nan") else f"tl.{op}({source}, {axis})"
        old = None if stmt.clear else self.block(result)
        if old is None and op in ("max", "min") and result.dtype.is_float:  # for a row of nothing but NaN
            old = self.loose(identity(op, result.dtype)).text
        if old:
            combine = op if op.endswith("_nan") else f"tl.{op}imum"
            text = f"{old} + {text}" if op == "sum" else f"{combine}({old}, {text})"
        assert len(block_shape(result)) == len(stmt.source.axes) - 1
        self.assign(result, text)

    def _print(self, stmt: Print) -> None:
        """The first value says whether a lane is active. The interpreter prints only those, into the braces."""
        shown = [part for part in stmt.parts if isinstance(part, Expr)]
        values = [self.part(cast(part, float32) if part.dtype.is_narrow_float else part) for part in shown]
        is_shared = not self.masks and not self.spread(*shown) and self.lanes.axes <= {self._thread}
        axes = frozenset() if is_shared else self.lanes.axes
        active = self.spread_over(all_hold(self.active(axes) or [self.constant(TRUE)]), axes)
        pattern = "".join(
            "{}" if isinstance(part, Expr) else part.replace("{", "{{").replace("}", "}}") for part in stmt.parts
        )
        self.line(f"tl.device_print({', '.join([_printable(pattern), active.text, *map(str, values)])})")

    def _assert(self, stmt: Assert) -> None:
        condition = self.part(stmt.condition)
        masks = self.active(self.lanes.axes)
        text = f"{condition.at()} | ~{all_hold(masks).at()}" if masks else condition.text
        self.sites.append(Site(stmt.location))
        self.line(f"tl.device_assert({text}, {_printable(f'{stmt.location}: {stmt.message}')})")


def _printable(text: str) -> str:
    """A literal in the only characters that Triton prints."""
    return repr(text.encode("ascii", "backslashreplace").decode())
