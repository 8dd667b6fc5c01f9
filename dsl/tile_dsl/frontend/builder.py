"""The program under construction: a stack of open blocks that statements are appended to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tile_dsl.frontend import limits
from tile_dsl.frontend.source import beyond_limit, here, refuse
from tile_dsl.frontend.watching import Watched
from tile_dsl.ir.errors import Location, ProgramError, TileError
from tile_dsl.ir.expr import Buffer, Const, Expr, Var
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import Allocate, Assert, Block, Break, Launch, Let, Stmt
from tile_dsl.ir.visit import loads, substitute, variables

_EXPANSIONS = 64

FrameKind = Literal["host", "launch", "branch", "loop", "parallel"]

# All but "program" want only the outputs' shapes, and skip the bodies of T.Kernel. Sizes may then be torch's symbolic
# integers; "specialised" makes each T.const a Python int all the same.
Mode = Literal["program", "symbolic", "specialised"]


@dataclass(eq=False)
class Frame:
    """An open block. `late` holds bindings that were found to be needed afterwards, by the position they precede."""

    kind: FrameKind
    parent: Frame | None
    location: Location | None
    depth: int
    statements: list[Stmt] = field(default_factory=list)
    late: dict[int, list[Let]] = field(default_factory=dict)
    outer_reads: set[object] = field(default_factory=set)
    watched: dict[int, Watched] = field(default_factory=dict)  # Python objects from outside, by identity
    is_open: bool = True
    has_break: bool = False  # whether a `Break` leaves it

    @property
    def is_control_flow(self) -> bool:
        return self.kind not in ("host", "launch")

    def chain(self) -> Iterator[Frame]:
        """This frame and those around it, innermost first."""
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent

    def block(self, start: int = 0) -> Block:
        """The statements from `start` on, with the late bindings between and after them."""
        result: list[Stmt] = []
        for position, stmt in enumerate(self.statements[start:], start + 1):
            result += [stmt, *self.late.pop(position, ())]
        return tuple(result)

    def describe(self) -> str:
        noun = {"launch": "T.Kernel block", "branch": "run-time `if`", "host": "kernel"}.get(self.kind, "device loop")
        return f"the {noun} at line {self.location.line}" if self.location else f"a {noun}"


def changed_once(what: str, frame: Frame, location: Location | None) -> TileError:
    return ProgramError(
        f"{what} is changed in {frame.describe()}, which is traced only once.",
        location,
        "Keep the values in T.alloc_local or T.alloc_var, or unroll the loop with `list(range(n))`.",
    )


@dataclass
class OpenLaunch:
    """`launch` is complete but for its body."""

    launch: Launch
    thread_shape: tuple[int, ...]
    cluster_shape: tuple[int, ...] = (1, 1, 1)
    meetings: dict[str, Any] = field(default_factory=dict)  # the barriers among its blocks, by kind
    wanted_threads: list[int] | None = None  # if it is a nest of bound loops: what those have asked for, by axis


class NoKernel(ProgramError):
    """Work for the host, which TVM would take."""


class Builder:
    def __init__(self, sizes: dict[str, Any] | None = None, mode: Mode = "program") -> None:
        self.frame = Frame("host", None, None, 0)
        self.mode, self.shapes_only = mode, mode != "program"
        self.sizes = sizes  # the known values of T.const, or None where there is no T.const
        self.size_names: set[str] = set()
        self.unknown_sizes: dict[Expr, str] = {}
        self.has_absent_tensors = False  # then a T.const may rightly stay unknown
        self.symbolic_sizes: dict[Var, Any] = {}
        self.is_tilelang = False  # whether the kernel has TileLang's meaning where that differs
        self.fast_math, self.flags = False, tuple[str, ...]()
        self.attributes: dict[str, Any] = {}
        self.solved_sizes: dict[Var, Any] = {}  # as `symbolic_sizes`, of those that are not bare
        self.requirements: list[Assert] = []
        self.outputs: list[Any] = []
        self.scratch: list[Buffer] = []
        # Where a name may become a variable: those that have, each with the types of what it is given.
        self.carried: dict[tuple[str, int], set[Any]] | None = None
        self.arms: list[dict[int, Watched]] = []  # as `Frame.watched`, for the open arms of conditional expressions
        self.bound_threads: dict[Location | None, list[int]] = {}  # `wanted_threads`, kept from trace to trace
        self.roots: dict[Buffer, Buffer] = {}  # for each view, the buffer whose memory it names
        self.addresses: dict[Buffer, Any] = {}
        self.layouts: dict[Var, dict[Buffer, Any]] = {}  # of tensors, by the thread index of their launch
        self.expansions: dict[Callable[[Launch], Launch], None] = {}  # of constructs that need to see a whole launch
        self.open_launch: OpenLaunch | None = None
        self.ranges = Ranges()
        self.epoch = 0  # advances whenever memory may have changed
        self.is_in_layout = False  # whose indices are no variables of the kernel, so that nothing may be bound
        self.macro_depth = 0
        self._step_count = 0
        self._statement_count = 0
        self._unnamed: dict[Var | Buffer, int] = {}  # with how many there had been before
        self.made = 0
        self._definitions: dict[Var, tuple[int, Expr]] = {}

    @property
    def can_bind(self) -> bool:
        return self.open_launch is not None and not self.is_in_layout

    @property
    def in_parallel(self) -> bool:
        return any(frame.kind == "parallel" for frame in self.frame.chain())

    def launch(self, what: str) -> OpenLaunch:
        if self.open_launch is None:
            raise NoKernel(f"{what} is outside any T.Kernel block.", here(), "Move it into `with T.Kernel(...):`.")
        return self.open_launch

    def emit(self, stmt: Stmt) -> None:
        if self.is_in_layout:
            raise refuse("A layout's function cannot hold a statement.", "Compute the place from the indices alone.")
        if not isinstance(stmt, Launch):
            self.launch("This statement")
        self._statement_count += 1
        if self._statement_count > limits.STATEMENTS:
            raise beyond_limit(
                f"The program unrolls to more than {limits.STATEMENTS} statements.",
                "Loop with `range` or T.serial, which stay loops, rather than over a Python sequence.",
            )
        self.frame.statements.append(stmt if stmt.location else replace(stmt, location=here()))
        if not isinstance(stmt, Let | Allocate):
            self.epoch += 1

    def emit_break(self) -> None:
        for frame in self.frame.chain():
            frame.has_break = True
            if frame.kind == "loop":
                break
        self.emit(Break())

    def count_step(self) -> None:
        self._step_count += 1
        if self._step_count > limits.PYTHON_STEPS:
            raise beyond_limit(
                f"Macros and the loops that Python unrolls have run more than {limits.PYTHON_STEPS} times.",
                "Loop with `range`, or on a variable made by T.alloc_var: those stay loops.",
            )

    def open(self, kind: FrameKind) -> Frame:
        if self.frame.depth > limits.NESTING:
            raise beyond_limit(
                f"Run-time loops and branches are nested more than {limits.NESTING} deep.",
                "Flatten them; a long `elif` chain can often be a table look-up.",
            )
        self.frame = Frame(kind, self.frame, here(), self.frame.depth + 1)
        self.epoch += 1
        return self.frame

    def close(self) -> Block:
        frame = self.frame
        assert frame.parent is not None
        for watched in frame.watched.values():
            if watched.has_changed:
                raise changed_once(f"What `{watched.name}` holds", frame, watched.location)
        frame.is_open, self.frame = False, frame.parent
        self.epoch += 1
        return (*frame.late.get(0, ()), *frame.block())

    def take_back(self, start: int) -> Block:
        """Removes the open block's statements from `start` on."""
        block = self.frame.block(start)
        del self.frame.statements[start:]
        return block

    def let(self, name: str, value: Expr) -> Expr:
        if isinstance(value, Const | Var):
            return value
        var = Var(name, value.dtype)
        self.emit(Let(var, value))
        self.ranges.define(var, value)
        if value.dtype.is_integer and not loads(value):
            self._definitions[var] = self._statement_count, value
        return var

    def snapshot(self, name: str, value: Expr) -> Expr:
        """`value` as it is now, whatever is stored later."""
        return self.let(name, value) if loads(value) else value

    def distance(self, start: Expr, end: Expr) -> int | None:
        """`end - start`, if that is a constant."""
        gap = end - start
        for _ in range(_EXPANSIONS):
            linear = Linear.of(gap)
            if not linear.terms:
                return linear.constant
            # Expanding the latest binding first lets earlier ones cancel before they grow.
            bound = [var for var in variables(*linear.terms) if var in self._definitions]
            if not bound or gap.weight > limits.EXPRESSION_NODES:
                break
            latest = max(bound, key=lambda var: self._definitions[var][0])
            gap = substitute(linear.expr(gap.dtype), {latest: self._definitions[latest][1]})
        return None

    def expanded(self, expr: Expr) -> Expr:
        """`expr` with the integers that it names written out, as far as they are not read from memory."""
        while expr.weight <= limits.EXPRESSION_NODES and (bound := variables(expr) & self._definitions.keys()):
            expr = substitute(expr, {var: self._definitions[var][1] for var in bound})
        return expr

    def root(self, buffer: Buffer) -> Buffer:
        return self.roots.get(buffer, buffer)

    def awaits_name(self, named: Var | Buffer) -> None:
        self._unnamed[named] = self.made
        self.made += 1

    def is_new(self, named: Var | Buffer, since: int) -> bool:
        """Whether it has no name yet, and did not exist when `made` was `since`."""
        return self._unnamed.get(named, -1) >= since

    def offer_name(self, named: Var | Buffer, name: str) -> bool:
        """A buffer or index is made before the assignment that names it. Only its first name counts."""
        if named not in self._unnamed:
            return False
        del self._unnamed[named]
        object.__setattr__(named, "name", name)
        return True


_current: ContextVar[Builder | None] = ContextVar("tile_builder", default=None)


def active() -> Builder | None:
    return _current.get()


def current(what: str = "This") -> Builder:
    builder = _current.get()
    if builder is None:
        raise refuse(f"{what} only works while a kernel is traced.", "Use it under @tile_dsl.jit or @T.prim_func.")
    return builder


def in_kernel(what: str) -> Builder:
    builder = current(what)
    builder.launch(what)
    return builder


@contextmanager
def building(builder: Builder) -> Iterator[Builder]:
    token = _current.set(builder)
    try:
        yield builder
    finally:
        _current.reset(token)
