"""Keeps GCC's vectoriser from the loops that it gets wrong.

Where one iteration loads neighbouring elements under one condition, GCC 12 masks every vector of them with the first
vector's mask. The neighbours may be the iterations of a short inner loop, which it unrolls first.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tile_dsl.backends.cpu.nodes import Opaque, UncheckedLoad
from tile_dsl.ir.expr import Buffer, Expr, Load, Select, Var, known_int
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.stmt import For, If, Launch, Let, Stmt
from tile_dsl.ir.visit import find_all, loads_of, nodes_of, transform, variables, walk

_LONGEST_UNROLLED = 16


def shield_masked_groups(launch: Launch) -> Launch:
    def shielded(stmt: Stmt) -> Stmt:
        return replace(stmt, body=(Opaque(), *stmt.body)) if isinstance(stmt, For) and _is_at_risk(stmt) else stmt

    return replace(launch, body=transform(launch.body, shielded))


def _is_at_risk(loop: For) -> bool:
    inner, statements = find_all(loop.body, For), list(walk(loop.body))
    if any((known_int(each.stop - each.start) or 0) // each.step > _LONGEST_UNROLLED for each in inner):
        return False
    read = [load for stmt in statements for load in loads_of(stmt) if load.indices]
    has_choice = any(isinstance(node, If | Select) for stmt in statements for node in (stmt, *nodes_of(stmt)))
    if not has_choice and all(isinstance(load, UncheckedLoad) for load in read):
        return False
    if inner:
        return True
    steps: dict[Expr, int | None] = {loop.var: loop.step}
    for let in find_all(loop.body, Let):
        steps[let.var] = _step(let.value, steps)
    places: dict[Buffer, set[tuple[Expr, ...]]] = defaultdict(set)
    for load in read:
        if _is_strided(load, steps):
            places[load.buffer].add(load.indices)
    return any(len(found) > 1 for found in places.values())


def _is_strided(load: Load, steps: dict[Expr, int | None]) -> bool:
    *others, last = (_step(index, steps) for index in load.indices)
    return last not in (-1, 0, 1) or any(step != 0 for step in others)


def _step(index: Expr, steps: dict[Expr, int | None]) -> int | None:
    """By how much it grows in each iteration, or None if that is not known."""
    total = 0
    for atom, factor in Linear.of(index).terms.items():
        if any(steps.get(var, 0) != 0 for var in variables(atom)):
            if not isinstance(atom, Var) or (step := steps[atom]) is None:
                return None
            total += factor * step
    return total
