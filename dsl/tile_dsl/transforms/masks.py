"""Applies a mask only to the tiles that it cuts.

A parallel loop that chooses by linear comparisons of its indices, such as `key <= query`, is split in two. One test on
the tile's worst corner shows that the mask lets the whole tile through, and picks a copy of the loop with no mask.
Unlike a split of the enclosing loop's range, this holds however the tile's position is computed.
"""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.analysis.uniformity import Uniformity
from tile_dsl.ir.dtypes import int32, int64
from tile_dsl.ir.expr import TRUE, Binary, Call, Cast, Expr, Load, Select, Var, all_of, as_int, binary, cast
from tile_dsl.ir.linear import INDEX_DTYPES, Linear
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.simplify import simplify
from tile_dsl.ir.stmt import Block, For, If, Parallel, Stmt, Store, iteration_count
from tile_dsl.ir.visit import inner_variables, loads, map_blocks, nodes_of, rewrite_block, transform, variables, walk
from tile_dsl.transforms.rename import renamed

_FARTHEST_ORIGIN = 2**30
_FEWEST_ITERATIONS = 1024  # a mask on less costs about as much as the test


def peel_masks(body: Block, ranges: Ranges, uniformity: Uniformity) -> Block:
    def visit(stmt: Stmt, pipelined: bool) -> Stmt:
        if isinstance(stmt, Parallel):
            worth_it = pipelined and (iteration_count(stmt) or 0) >= _FEWEST_ITERATIONS
            return _split(stmt, ranges, uniformity) if worth_it else stmt
        pipelined |= isinstance(stmt, For) and stmt.stages > 0
        return map_blocks(stmt, lambda block: tuple(visit(inner, pipelined) for inner in block))

    return tuple(visit(stmt, False) for stmt in body)


def _split(loop: Parallel, ranges: Ranges, uniformity: Uniformity) -> Stmt:
    inner = inner_variables(loop.body)
    nodes = (node for stmt in walk(loop.body) for node in nodes_of(stmt))
    tests: dict[Expr, None] = {}
    passing: dict[Expr, bool] = {}  # the value of each comparison in a tile that the mask does not cut

    def require(condition: Expr, value: bool) -> None:
        if isinstance(condition, Call) and condition.function == "not":
            require(condition.arguments[0], not value)
        elif isinstance(condition, Binary) and condition.op == ("and" if value else "or"):
            require(condition.left, value)
            require(condition.right, value)
        elif (corners := _worst_corners(loop, condition, value, ranges)) is not None:
            if variables(*corners) & inner or loads(*corners) or uniformity.differs(*corners):
                return
            tests.update(dict.fromkeys(corners))
            passing.setdefault(condition, value)

    for node in nodes:
        # The arm that is a constant is what the mask puts in.
        if isinstance(node, Select) and _is_constant(node.if_true) != _is_constant(node.if_false):
            require(node.condition, _is_constant(node.if_false))
    uncut = simplify(all_of(tests), ranges)
    if not passing or ranges.decide(uncut) is False:
        return loop
    decided = rewrite_block(
        loop.body, lambda node: replace(TRUE, value=int(passing[node])) if node in passing else node
    )
    plain = transform(rewrite_block(decided, lambda node: simplify(node, ranges)), _drop_idle)
    fast = renamed((replace(loop, body=plain),), ranges) if plain else ()
    return If(uncut, fast, (loop,), location=loop.location)


def holds_throughout(loop: Parallel, condition: Expr, ranges: Ranges) -> Expr | None:
    """A test, free of the loop's variables, that implies `condition` in every iteration; None if there is none."""
    if isinstance(condition, Binary) and condition.op == "and":
        parts = [holds_throughout(loop, part, ranges) for part in condition.operands]
        return None if None in parts else all_of(part for part in parts if part)
    if not variables(condition) & set(loop.vars):
        return condition
    corners = _worst_corners(loop, condition, True, ranges)
    return None if corners is None else all_of(corners)


class Origins:
    """Rewrites in 32 bits the indices that are long or may wrap. Where `tests` hold, no value changes."""

    def __init__(self, ranges: Ranges, moving: frozenset[Var]) -> None:
        self.ranges, self.moving = ranges, moving
        self.tests: dict[Expr, None] = {}

    def bounded(self, index: Expr) -> Expr:
        return self._narrowed(index)[0]

    def in_mask(self, mask: Expr) -> Expr:
        if not isinstance(mask, Binary) or mask.op not in ("and", "<", "<="):
            return mask
        return binary(
            mask.op, *(map(self.in_mask, mask.operands) if mask.op == "and" else self._narrowed(*mask.operands))
        )

    def _narrowed(self, *indices: Expr) -> tuple[Expr, ...]:
        """All of them in 32 bits, or all as they are."""
        is_long = indices[0].dtype == int64 and bool(variables(*indices) & self.moving)
        if indices[0].dtype not in INDEX_DTYPES or (all(map(self.ranges.is_exact, indices)) and not is_long):
            return indices
        results, tests = [], []
        for linear in map(Linear.of, indices):
            moving = {atom: factor for atom, factor in linear.terms.items() if variables(atom) & self.moving}
            steps = Linear({a.value if isinstance(a, Cast) else a: factor for a, factor in moving.items()})
            is_small = all(abs(end) < _FARTHEST_ORIGIN for end in self.ranges.linear_bounds(steps))
            if not is_small or any(atom.dtype != int32 for atom in steps.terms) or len(steps.terms) < len(moving):
                return indices
            origin = (linear - Linear(moving)).expr(indices[0].dtype)
            tests += [binary("<=", 0, origin), binary("<=", origin, _FARTHEST_ORIGIN)]
            results.append(cast(binary("max", binary("min", origin, _FARTHEST_ORIGIN), 0), int32) + steps.expr())
        self.tests |= dict.fromkeys(tests)
        return tuple(results)


def _is_constant(expr: Expr) -> bool:
    return not loads(expr) and not variables(expr)


def _drop_idle(stmt: Stmt) -> Stmt | Block:
    return () if isinstance(stmt, Store) and stmt.value == Load(stmt.buffer, stmt.indices) else stmt


def _worst_corners(loop: Parallel, condition: Expr, value: bool, ranges: Ranges) -> list[Expr] | None:
    """Tests, free of the loop's variables, that together give `condition` the `value` in every iteration."""
    if not (isinstance(condition, Binary) and condition.op in ("<", "<=") and condition.left.dtype in INDEX_DTYPES):
        return None
    if not variables(condition) & set(loop.vars) or not all(map(ranges.is_exact, condition.operands)):
        return None
    gap = Linear.slack(condition)
    last: dict[Var, int] = {var: as_int(extent) - 1 for var, extent in zip(loop.vars, loop.extents, strict=True)}
    waiting, tests = [gap if value else gap * -1 - 1], []
    while waiting:
        gap = waiting.pop()
        atom = next((atom for atom in gap.terms if variables(atom) & set(last)), None)
        if atom is None:
            # As a comparison of two sums, neither of which goes further than the user's own did.
            below = Linear({term: -factor for term, factor in gap.terms.items() if factor < 0}, -min(gap.constant, 0))
            dtype = condition.left.dtype
            tests.append(binary("<=", below.expr(dtype), (gap + below).expr(dtype)))
            continue
        factor, rest = gap.terms[atom], gap.without(atom)
        if isinstance(atom, Var):
            waiting.append(rest + min(0, factor * last[atom]))
        elif isinstance(atom, Binary) and atom.op in ("min", "max") and all(map(ranges.is_exact, atom.operands)):
            # Both arms must pass; or, the other way round, either may, and the first is as good a guess as any.
            arms = atom.operands if (atom.op == "min") == (factor > 0) else atom.operands[:1]
            waiting += [rest + Linear.of(arm) * factor for arm in arms]
        else:
            return None
    return tests
