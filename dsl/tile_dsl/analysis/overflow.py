"""Which integer arithmetic may leave its type, given intervals for a program's run-time sizes and scalars.

`Ranges` trusts that arithmetic on sizes does not overflow. This is what makes that true.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from tile_dsl.ir.dtypes import int32
from tile_dsl.ir.explicit import ThreadGroup
from tile_dsl.ir.expr import COMPARISONS, Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Var, as_expr
from tile_dsl.ir.ranges import Interval, binary_bounds
from tile_dsl.ir.stmt import Atomic, For, Launch, Let, Parallel, Program, Stmt, Store
from tile_dsl.ir.visit import bound_variables, expressions, loads_of, nodes_of, regions_of, walk

_LONG_AXIS = 2**30  # from here on, an index that is only a little past the end may not fit
_HUGE = 2**64


def run_time_integers(program: Program) -> list[Var]:
    scalars = (parameter for parameter in program.parameters if isinstance(parameter, Var))
    return [var for var in dict.fromkeys([*scalars, *program.symbols]) if var.dtype.is_integer]


def whole_ranges(program: Program) -> dict[Var, Interval]:
    symbols = set(program.symbols)
    return {
        var: (0 if var in symbols else var.dtype.limits[0], var.dtype.limits[1]) for var in run_time_integers(program)
    }


class Overflow:
    """An int32 expression is *exact* if it reads no memory: it then has Python's value, however large.

    `long` holds those that may not fit 32 bits, and all the arithmetic behind the indices of a very long axis.
    """

    def __init__(self, program: Program, given: Mapping[Var, Interval]) -> None:
        self._intervals: dict[Expr, Interval] = dict(given)  # type: ignore[arg-type]
        self._exact: set[Expr] = set(given)
        self.long: set[Expr | Buffer] = set()
        self.wrapping: set[Expr] = set()  # the other arithmetic that may leave its type
        self._sources: dict[Expr | Buffer, list[Expr]] = defaultdict(list)
        self._statements = list(walk(program.launches))
        self._sizes = [size for tensor in program.tensors for size in tensor.shape + tensor.strides]
        for size in self._sizes:
            self.bounds(size)
        for stmt in self._statements:
            self._visit(stmt)
        axes = [(buffer.shape[axis], index) for buffer, axis, index in self._indices() if buffer.scope == "global"]
        far = self._behind((index for size, index in axes if self.bounds(size)[1] >= _LONG_AXIS), through_masks=False)
        far |= self._behind(self._flat_indices(), through_masks=False)
        self.long |= {node for node in far if node.dtype == int32 and (node in self.wrapping or node in self._sources)}
        self.long -= {node for node in self._exact if self._fits(node)}

    def is_exact(self, expr: Expr) -> bool:
        return expr in self._exact

    def bounds(self, expr: Expr) -> Interval:
        if (interval := self._intervals.get(expr)) is None:
            parts = [self.bounds(operand) for operand in expr.operands]
            interval = self._intervals[expr] = self._bounds(expr, parts) if not expr.dtype.is_float else (0, 0)
        return interval

    def addressing(self) -> set[Expr | Buffer]:
        """All that places an access, bounds a loop, or is compared with an index or a size."""
        roots = [*self._sizes, *(index for _, _, index in self._indices())]
        for stmt in self._statements:
            roots += expressions(stmt) if isinstance(stmt, For | Parallel | Launch) else ()
            for node in nodes_of(stmt):
                if isinstance(node, Binary) and node.op in COMPARISONS and node.left.dtype.is_integer:
                    sources = self._behind(node.operands, through_masks=False)
                    roots += node.operands if any(isinstance(s, Var) and s in self._exact for s in sources) else ()
        return self._behind(roots, through_masks=True)

    def _flat_indices(self) -> Iterator[Expr]:
        """The products that are divided into the indices of a very large tensor, as in `X[at // n, at % n]`."""
        tensors = {buffer for buffer, _, _ in self._indices() if buffer.scope == "global"}
        large = {buffer for buffer in tensors if math.prod(self.bounds(n)[1] for n in buffer.shape) >= _LONG_AXIS}
        indices = (index for buffer, _, index in self._indices() if buffer in large)
        for node in self._behind(indices, through_masks=False):
            if isinstance(node, Binary) and node.op in ("//", ">>"):
                parts = self._behind([node.left], through_masks=False) & self.wrapping
                yield from [node.left] if any(getattr(part, "op", None) in ("*", "<<") for part in parts) else ()

    def _fits(self, expr: Expr) -> bool:
        (low, high), (least, greatest) = self._intervals[expr], expr.dtype.limits
        return least <= low and high <= greatest

    def _bounds(self, expr: Expr, parts: list[Interval]) -> Interval:
        least, greatest = expr.dtype.limits
        low, high = _unwrapped(expr, parts)
        operands = expr.operands[1:] if isinstance(expr, Select) else expr.operands
        is_arithmetic = isinstance(expr, Const | Binary | Select) or _is_unary(expr)
        if expr.dtype == int32 and is_arithmetic and all(operand in self._exact for operand in operands):
            self._exact.add(expr)
            if low < least or high > greatest:
                self.long.add(expr)
            return max(low, -_HUGE), min(high, _HUGE)
        if least <= low and high <= greatest:
            return low, high
        if is_arithmetic:
            self.wrapping.add(expr)
        return least, greatest

    def _visit(self, stmt: Stmt) -> None:
        for expr in expressions(stmt):
            self.bounds(expr)
        for region in regions_of(stmt):
            for start, length in zip(region.starts, region.extents, strict=True):
                self.bounds(start + (length - 1))
        zero = as_expr(0)
        match stmt:
            case Let() if not stmt.var.dtype.is_float:
                self._bind(stmt.var, self.bounds(stmt.value), stmt.value)
            case For():
                (low, _), (_, high) = map(self.bounds, (stmt.start, stmt.stop)[:: 1 if stmt.step > 0 else -1])
                reach = (low, max(low, high - 1)) if stmt.step > 0 else (min(low + 1, high), high)
                self._bind(stmt.var, reach, stmt.start, stmt.stop)
            case Parallel() | Launch():
                for var, extent in zip(bound_variables(stmt), expressions(stmt), strict=False):
                    self._bind(var, (0, max(self.bounds(extent)[1] - 1, 0)), extent)
            case Store() if stmt.buffer.scope == "local" and stmt.buffer.size == 1 and not stmt.buffer.is_addressed:
                self._sources[stmt.buffer].append(stmt.value)
        if isinstance(stmt, Launch | ThreadGroup):
            self._bind(stmt.thread, (0, (stmt.threads if isinstance(stmt, Launch) else len(stmt.members)) - 1), zero)

    def _bind(self, var: Var, interval: Interval, *sources: Expr) -> None:
        self._intervals[var], self._sources[var] = interval, list(sources)
        if all(isinstance(source, Const) or source in self._exact for source in sources):
            self._exact.add(var)
            if var.dtype == int32 and not self._fits(var):
                self.long.add(var)

    def _indices(self) -> Iterator[tuple[Buffer, int, Expr]]:
        for stmt in self._statements:
            accesses: list[Load | Store | Atomic] = [*loads_of(stmt)]
            accesses += [stmt] if isinstance(stmt, Store | Atomic) else []
            for access in accesses:
                yield from ((access.buffer, axis, index) for axis, index in enumerate(access.indices))
            for region in regions_of(stmt):
                for ends in (region.starts, region.limits):
                    yield from ((region.buffer, axis, end) for axis, end in enumerate(ends) if end is not None)

    def _behind(self, roots: Iterable[Expr], through_masks: bool) -> set[Expr | Buffer]:
        """What `roots` are computed from. A mask or a remainder ends that, since a hash is meant to wrap."""
        found: set[Expr | Buffer] = set()
        pending: list[Expr | Buffer] = [*roots]
        while pending:
            node = pending.pop()
            if node in found:
                continue
            found.add(node)
            if isinstance(node, Var | Buffer):
                pending += self._sources.get(node, ())
            elif isinstance(node, Load):
                pending += [node.buffer] if node.buffer in self._sources else []
            elif isinstance(node, Select):
                pending += node.operands[1:]
            elif node.dtype.is_integer and (through_masks or getattr(node, "op", None) not in ("%", "&", "^")):
                pending += node.operands
        return found


def _is_unary(expr: Expr) -> bool:
    return isinstance(expr, Call) and expr.function in ("neg", "abs", "invert")


def _unwrapped(expr: Expr, parts: list[Interval]) -> Interval:
    match expr:
        case Const():
            return int(expr.value), int(expr.value)
        case Cast() if not expr.value.dtype.is_float and expr.dtype.is_integer:
            return parts[0]
        case Select():
            return min(parts[1][0], parts[2][0]), max(parts[1][1], parts[2][1])
        case Call() if _is_unary(expr):
            low, high = parts[0]
            return {"neg": (-high, -low), "invert": (~high, ~low)}.get(expr.function, (0, max(-low, high)))
        case Binary() if expr.dtype.is_integer:
            return binary_bounds(expr.op, *parts) or _roughly(expr.op, *parts)
    return expr.dtype.limits


def _roughly(op: str, left: Interval, right: Interval) -> Interval:
    """For operands of any sign, and shifts by any count."""
    size, other = (max(-low, high) for low, high in (left, right))
    if op == "<<":
        return tuple(end << min(max(right[1], 0), 64) for end in (min(left[0], 0), max(left[1], 0)))  # type: ignore[return-value]
    if op == ">>":
        return min(left[0], 0), max(left[1], 0)
    if op in ("//", "%"):
        return (-size, size) if op == "//" else (1 - other, max(other - 1, 0))
    bits = max(end.bit_length() for interval in (left, right) for end in (max(~interval[0], 0), max(interval[1], 0)))
    return -(2**bits), 2**bits - 1
