"""Proves that the accesses of different iterations, threads or blocks never meet."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import cached_property

from tile_dsl.ir.expr import Binary, Cast, Expr, Var, known_int
from tile_dsl.ir.linear import INDEX_DTYPES, Linear
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import Atomic, For, Launch, Let, Program, Stmt, Store
from tile_dsl.ir.visit import bound_variables, expressions, loads, rewrite, variables, walk

Plane = tuple[int | None, ...]  # the indices of a store that are constants

_HEAVIEST_DEFINITION = 200  # nodes


class Subscripts:
    def __init__(self, program: Program, launch: Launch) -> None:
        self._program, self._launch = program, launch
        self._definitions: dict[Expr, Expr] = {}
        self._from_memory: set[Var] = set()
        for stmt in walk(launch.body):
            if isinstance(stmt, Atomic) or (isinstance(stmt, Let | For) and self.reads_memory(expressions(stmt)[0])):
                self._from_memory.update(bound_variables(stmt))
            elif isinstance(stmt, Let) and stmt.var.dtype.is_integer:
                value = self.expanded(stmt.value)
                if value.weight <= _HEAVIEST_DEFINITION:
                    self._definitions[stmt.var] = value

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges.of(self._program, self._launch)

    def reads_memory(self, *exprs: Expr) -> bool:
        return bool(loads(*exprs)) or not self._from_memory.isdisjoint(variables(*exprs))

    def expanded(self, expr: Expr) -> Expr:
        """With the integers that it names written out, as far as they are not read from memory."""
        return rewrite(expr, lambda node: self._definitions.get(node, node) if isinstance(node, Var) else node)

    def told_apart(self, subscripts: Iterable[tuple[Expr, ...]], varying: Collection[Var]) -> set[Var]:
        """The variables that are equal in any two accesses that meet. Those not in `varying` are the same in all."""
        atoms: set[Expr] = set()
        for axis in zip(*set(subscripts), strict=True):
            sums = [linear_terms(self.expanded(index)) for index in axis]
            if all(each.terms == sums[0].terms for each in sums):
                offsets = [each.constant for each in sums]
                atoms |= self._digits(sums[0], max(offsets) - min(offsets), set(varying))
        found = {atom for atom in atoms if isinstance(atom, Var)}
        while split := {whole for atom in atoms if (whole := _rejoined(atom, atoms, varying))} - atoms:
            atoms |= split
            found |= {atom for atom in split if isinstance(atom, Var)}
        return found

    def _digits(self, index: Linear, spread: int, varying: set[Var]) -> set[Expr]:
        """The terms that the index's value gives away, as a number does its digits. `spread` is that of its offset."""
        terms = {atom: abs(factor) for atom, factor in index.terms.items() if variables(atom) & varying or loads(atom)}
        for atom, factor in terms.items():
            if isinstance(atom, Binary) and atom.op == "*" and not spread:  # rows of a run-time length
                for row, length in (atom.operands, atom.operands[::-1]):
                    rest = Linear({other: index.terms[other] for other in terms if other != atom})
                    if not (variables(length) & varying or loads(length)) and self._is_below(rest, length, factor):
                        return self._digits(linear_terms(row), 0, varying) | self._digits(rest, 0, varying)
        found: set[Expr] = set()
        for atom in sorted(terms, key=terms.__getitem__):
            found = found | {atom} if terms[atom] > spread else set()
            low, high = self.ranges.bounds(atom)
            spread += (high - low) * terms[atom]
        return found

    def _is_below(self, rest: Linear, length: Expr, factor: int) -> bool:
        room = Linear.of(length) * factor - rest - 1
        return bool(rest.terms) and self.ranges.is_nonnegative(rest) and self.ranges.is_nonnegative(room)


def plane_of(stmt: Stmt) -> Plane:
    return tuple(map(known_int, stmt.indices)) if isinstance(stmt, Store) else ()


def are_apart(first: Plane, second: Plane) -> bool:
    """Of one buffer."""
    return any(a != b and None not in (a, b) for a, b in zip(first, second, strict=False))


def linear_terms(index: Expr) -> Linear:
    """`Linear.of`, which also looks through widening."""
    linear = Linear.of(index)
    for atom, factor in linear.terms.items():
        if isinstance(atom, Cast) and (atom.value.dtype, atom.dtype) == INDEX_DTYPES:
            linear = linear.without(atom) + linear_terms(atom.value) * factor
    return linear


def _rejoined(atom: Expr, atoms: set[Expr], varying: Collection[Var]) -> Expr | None:
    """`x`, if `atom` is `x // c` for a `c` that does not vary, and `x % c` is known too."""
    is_quotient = isinstance(atom, Binary) and atom.op == "//" and known_int(atom.right) != 0
    is_quotient = is_quotient and not loads(atom.operands[1]) and variables(atom.operands[1]).isdisjoint(varying)
    return atom.operands[0] if is_quotient and atom.operands[0] % atom.operands[1] in atoms else None
