"""Finds the element accesses that need no check, so that loops over them vectorise."""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.analysis.uniformity import Uniformity
from tile_dsl.backends.cpu.nodes import UncheckedLoad, UncheckedStore
from tile_dsl.ir.dtypes import int64
from tile_dsl.ir.expr import FALSE, TRUE, Buffer, Expr, Load, Var, all_of, binary, cast
from tile_dsl.ir.linear import INDEX_DTYPES, Linear
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import Block, If, Launch, Let, Parallel, Program, Stmt, Store
from tile_dsl.ir.visit import (
    inner_variables,
    loads,
    loads_of,
    map_blocks,
    rewrite_statement,
    substitute,
    variables,
    walk,
)

# A term with a wider range than this, such as an index read from memory, is better checked where it is used.
_WIDEST_TERM = 1 << 24
_HEAVIEST_DEFINITION = 64


def drop_needless_checks(program: Program, launch: Launch) -> Launch:
    """Marks the accesses that are provably inside their buffer.

    A `Parallel` whose global accesses are all inside when its corners are gets a second, unchecked copy, which runs
    for every tile but those on the edge. There, a loop that only stores in tensors stops where they end.
    """
    return replace(launch, body=_Prover(program, launch).block(launch.body))


class _Prover:
    def __init__(self, program: Program, launch: Launch) -> None:
        self._ranges = Ranges.of(program, launch)
        self._uniformity = Uniformity(launch)
        self._definitions: dict[Var, Expr] = {}
        # While the unchecked copy of a loop is being made: that loop, what it binds, and what it takes for granted.
        self._loop: Parallel | None = None
        self._bound: frozenset[Var] = frozenset()
        self._premises: dict[Expr, None] = {}

    def block(self, block: Block) -> Block:
        return tuple(self._statement(stmt) for stmt in block)

    def _statement(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, Let) and self._loop is not None and not loads(stmt.value):
            value = substitute(stmt.value, self._definitions)
            if value.dtype in INDEX_DTYPES and value.weight <= _HEAVIEST_DEFINITION:
                self._definitions[stmt.var] = value
        marked = rewrite_statement(stmt, self._load)
        match marked:
            case Store() if (indices := self._inside(marked.buffer, marked.indices)) is not None:
                return UncheckedStore(marked.buffer, indices, marked.value, location=marked.location)
            case If():
                with self._ranges.assuming(marked.condition):
                    body = self.block(marked.body)
                return replace(marked, body=body, orelse=self.block(marked.orelse))
            case Parallel():
                return self._parallel(marked)
        return map_blocks(marked, self.block)

    def _parallel(self, loop: Parallel) -> Stmt:
        interior, premises = self._interior(loop)
        if not premises and _is_unchecked(interior):
            return interior
        ends = self._ends(loop) if _is_unchecked(interior, but_in_tensors=True) else {}
        edge = self._clipped(loop, ends) if ends else map_blocks(loop, self.block)
        if ends and not _is_unchecked(interior):
            return edge  # no tile is wholly inside
        return If(all_of(premises), (interior,), (edge,), location=loop.location) if premises else interior

    def _interior(self, loop: Parallel) -> tuple[Parallel, list[Expr]]:
        self._loop, self._premises = loop, {}
        self._bound = inner_variables(loop.body)
        interior = map_blocks(loop, self.block)
        self._loop, self._definitions = None, {}
        return interior, list(self._premises)

    def _clipped(self, loop: Parallel, ends: dict[Var, Expr]) -> Stmt:
        extents = tuple(
            cast(binary("max", binary("min", ends[var], extent), 0), var.dtype) if var in ends else extent
            for var, extent in zip(loop.vars, loop.extents, strict=True)
        )
        loop = replace(loop, extents=extents)
        interior, premises = self._interior(loop)
        checked = map_blocks(loop, self.block)
        return If(all_of(premises), (interior,), (checked,), location=loop.location) if premises else interior

    def _ends(self, loop: Parallel) -> dict[Var, Expr]:
        """For some of the loop's variables, the value from which on an iteration does nothing."""
        values: dict[Var, Expr] = {}
        found = []
        for stmt in loop.body:
            if isinstance(stmt, Store) and stmt.buffer.scope == "global":
                found.append(self._store_ends(stmt.buffer, [substitute(at, values) for at in stmt.indices], loop))
            elif not isinstance(stmt, Let):
                return {}
            elif (value := substitute(stmt.value, values)).weight <= _HEAVIEST_DEFINITION:
                values[stmt.var] = value
        if not found or self._uniformity.from_threads(loop):  # the extents decide which thread runs an iteration
            return {}
        return {var: end for var, end in found[0].items() if all(other.get(var) == end for other in found)}

    def _store_ends(self, tensor: Buffer, indices: list[Expr], loop: Parallel) -> dict[Var, Expr]:
        ends = {}
        for index, size in zip(indices, tensor.shape, strict=True):
            if index.dtype not in INDEX_DTYPES or not self._ranges.is_exact(index):
                continue
            linear = Linear.of(index)
            for var in loop.vars:
                start = linear.without(var).expr(int64)
                is_known = not (loads(start) or self._uniformity.differs(start) or variables(start) & self._bound)
                if linear.terms.get(var) == 1 and is_known and not self._ranges.proves(binary("<", index, size)):
                    ends[var] = size - start
        return ends

    def _load(self, node: Expr) -> Expr:
        if isinstance(node, Load) and (indices := self._inside(node.buffer, node.indices)) is not None:
            return UncheckedLoad(node.buffer, indices, node.location)
        return node

    def _inside(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Expr, ...] | None:
        """The indices to use with no check, or None if the access needs one."""
        indices = tuple(substitute(index, self._definitions) for index in indices)
        premises = []
        for index, size in zip(indices, buffer.shape, strict=True):
            for is_upper, claim in enumerate([binary("<=", 0, index), binary("<", index, size)]):
                if self._ranges.proves(claim):
                    continue
                end = self._extreme(index, bool(is_upper)) if buffer.scope == "global" else None
                if end is None:
                    return None
                premises.append(binary("<", end, size) if is_upper else binary("<=", 0, end))
        if any(premise == FALSE or self._ranges.decide(premise) is False for premise in premises):
            return None
        self._premises.update((premise, None) for premise in premises if premise != TRUE)
        return tuple(map(self._widen, indices)) if buffer.scope == "global" else indices

    def _widen(self, index: Expr) -> Expr:
        """Sums in 64 bits: the compiler does not vectorise over an index that it thinks may wrap."""
        if index.dtype in INDEX_DTYPES and self._ranges.is_exact(index):
            return Linear.of(index).expr(int64)
        return cast(index, int64)

    def _extreme(self, index: Expr, greatest: bool) -> Expr | None:
        """A bound on `index` over the whole loop, in terms of what is known before it."""
        if self._loop is None or index.dtype not in INDEX_DTYPES or not self._ranges.is_exact(index):
            return None
        extents: dict[Expr, Expr] = dict(zip(self._loop.vars, self._loop.extents, strict=True))
        linear = Linear.of(index)
        bound = Linear({}, linear.constant)
        for atom, factor in linear.terms.items():
            upwards = greatest == (factor > 0)
            if atom in extents:
                bound += Linear.of(cast(extents[atom], int64) - 1) * (factor * upwards)
            elif not (loads(atom) or self._uniformity.differs(atom) or variables(atom) & self._bound):
                bound += Linear({atom: factor})
            else:
                low, high = self._ranges.bounds(atom)
                if high - low > _WIDEST_TERM:
                    return None
                bound += (high if upwards else low) * factor
        return bound.expr(int64)


def _is_unchecked(loop: Parallel, but_in_tensors: bool = False) -> bool:
    for stmt in walk(loop.body):
        accesses: list[Load | Store] = [*loads_of(stmt), *([stmt] if isinstance(stmt, Store) else [])]
        checked = (access for access in accesses if not isinstance(access, UncheckedLoad | UncheckedStore))
        if not all(but_in_tensors and access.buffer.scope == "global" for access in checked):
            return False
    return True
