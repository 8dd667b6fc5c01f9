"""What is known about integers: their bounds, what divides them, and which comparisons must hold.

Every variable is bound once, so one `Ranges` serves a whole launch. Arithmetic on run-time sizes, and on indices that
run up to them, does not overflow (see `transforms/integers.py`); any other arithmetic may wrap, and then nothing is
known of its result.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tile_dsl.ir.explicit import ThreadGroup
from tile_dsl.ir.expr import Binary, Call, Cast, Const, Expr, Load, Select, Var, as_expr, known_int
from tile_dsl.ir.linear import INDEX_DTYPES, Linear
from tile_dsl.ir.stmt import For, Launch, Let, Parallel, Program, Stmt
from tile_dsl.ir.visit import loads, subexpressions, walk

Interval = tuple[int, int]

_HASH_FACTOR = 1 << 31
_PROOF_DEPTH = 4
_PROOF_STEPS = 40  # proofs take under 20, and a false claim takes them all
_ANY_DIVISOR = 1 << 40  # stands for "divisible by everything", which holds for 0


class Ranges:
    def __init__(self) -> None:
        self._intervals: dict[Expr, Interval] = {}
        self._symbolic: dict[Expr, tuple[Expr, Expr]] = {}
        self._definitions: dict[Expr, Expr] = {}
        self._divisors: dict[Expr, int] = {}
        self._sized: set[Expr] = set()
        self._scales: dict[Expr, int] = {}
        self._facts: list[Linear] = []
        self._steps = 0
        self._unproven: set[object] = set()  # claims, with their facts, on which a long search was lost

    @staticmethod
    def of(program: Program, launch: Launch) -> Ranges:
        ranges = Ranges()
        ranges.bind_launch(program, launch)
        return ranges

    def bind_launch(self, program: Program, launch: Launch) -> None:
        for symbol in program.symbols:
            self.bind_size(symbol)
        self._sized.update(parameter for parameter in program.parameters if isinstance(parameter, Var))
        for size in launch.grid:
            if isinstance(size, Var):  # or no block would be running
                self._intervals[size] = 1, size.dtype.limits[1]
        for block, size in zip(launch.blocks, launch.grid, strict=True):
            self.bind(block, 0, size - 1)
        self.bind(launch.thread, 0, launch.threads - 1)
        self.bind_all(launch.body)

    def bind(self, var: Var, low: Expr | int, high: Expr | int) -> Var:
        """Records `low <= var <= high`, before `var` is first asked about."""
        low, high = as_expr(low), as_expr(high)
        least = self.bounds(low)[0]
        self._intervals[var] = least, max(least, self.bounds(high)[1])
        if not (isinstance(low, Const) and isinstance(high, Const)) and not loads(low, high):
            self._symbolic[var] = low, high
            if self._is_sized(low) or self._is_sized(high):
                self._sized.add(var)
        return var

    def bind_size(self, symbol: Expr) -> None:
        self._intervals[symbol] = 0, symbol.dtype.limits[1]
        self._sized.add(symbol)

    def bind_divisor(self, expr: Expr, divisor: int) -> None:
        self._divisors[expr] = math.lcm(divisor, self._divisors.get(expr, 1))

    def define(self, var: Var, value: Expr) -> None:
        if var.dtype.is_float:
            return
        self._intervals[var], self._divisors[var] = self.bounds(value), self.divisor(value)
        if not loads(value):
            self._definitions[var] = value
            if self._is_sized(value):
                self._sized.add(var)

    def definition(self, value: Expr) -> Expr:
        """What a name stands for, if that reads no memory."""
        while isinstance(value, Var) and value in self._definitions:
            value = self._definitions[value]
        return value

    def bind_all(self, block: Iterable[Stmt]) -> None:
        """Records every variable that the block binds."""
        for stmt in walk(block):
            if isinstance(stmt, Let):
                self.define(stmt.var, stmt.value)
            elif isinstance(stmt, ThreadGroup):
                self.bind(stmt.thread, 0, len(stmt.members) - 1)
            elif isinstance(stmt, Parallel):
                for var, extent in zip(stmt.vars, stmt.extents, strict=True):
                    self.bind(var, 0, extent - 1)
            elif isinstance(stmt, For):
                self.bind(stmt.var, *((stmt.start, stmt.stop - 1) if stmt.step > 0 else (stmt.stop + 1, stmt.start)))
                self._divisors[stmt.var] = math.gcd(self.divisor(stmt.start), stmt.step)

    @contextmanager
    def assuming(self, condition: Expr) -> Iterator[None]:
        """Lets `proves` use `condition`, which holds in the code at hand."""
        before = len(self._facts)
        self._facts.extend(self._inequalities(condition))
        try:
            yield
        finally:
            del self._facts[before:]

    def bounds(self, expr: Expr) -> Interval:
        """The least and greatest value that an integer or boolean can have."""
        if isinstance(expr, Const):
            return int(expr.value), int(expr.value)
        interval = self._intervals.get(expr)
        if interval is None:
            low, high = self._unwrapped_bounds(expr)
            least, greatest = expr.dtype.limits
            if not least <= low <= high <= greatest:
                trusted = expr.dtype in INDEX_DTYPES and self._is_sized(expr) and low <= greatest and high >= least
                low, high = (max(low, least), min(high, greatest)) if trusted else (least, greatest)
            interval = self._intervals[expr] = low, high
        return interval

    def is_exact(self, expr: Expr) -> bool:
        """Whether `Linear.of(expr)` has the value of `expr`, and not merely its low bits."""
        if expr.dtype not in INDEX_DTYPES:
            return not expr.dtype.is_float
        low, high = self.linear_bounds(Linear.of(expr))
        least, greatest = expr.dtype.limits
        return (least <= low and high <= greatest) or self._is_sized(expr)

    def linear_bounds(self, linear: Linear) -> Interval:
        low = high = linear.constant
        for atom, factor in linear.terms.items():
            least, greatest = self.bounds(atom)
            if factor < 0:
                least, greatest = greatest, least
            low, high = low + least * factor, high + greatest * factor
        return low, high

    def divisor(self, expr: Expr) -> int:
        """A number that divides every value of `expr`."""
        if expr not in self._divisors:
            divisor = self._unwrapped_divisor(expr) or _ANY_DIVISOR
            may_wrap = not isinstance(expr, Const) and self.bounds(expr) == expr.dtype.limits
            self._divisors[expr] = divisor & -divisor if may_wrap else divisor
        return self._divisors[expr]

    def is_multiple(self, expr: Expr, factor: int) -> bool:
        return known_int(expr) == 0 or self.divisor(expr) % factor == 0

    def proves(self, condition: Expr) -> bool:
        """True only if `condition` always holds."""
        return self.decide(condition) is True

    def decide(self, condition: Expr) -> bool | None:
        """The value of `condition` if it always has the same one."""
        match condition:
            case Const():
                return bool(condition.value)
            case Var() if condition in self._definitions:
                low, high = self.bounds(condition)
                return bool(low) if low == high else None
            case Call(function="not"):
                inner = self.decide(condition.arguments[0])
                return None if inner is None else not inner
            case Binary(op="and" | "or"):
                results = {self.decide(condition.left), self.decide(condition.right)}
                decisive = condition.op == "or"
                return decisive if decisive in results else None if None in results else not decisive
            case Binary(op="<" | "<=" | "==" | "!=") if condition.left.dtype.is_integer:
                gap = self._exact(condition.right) - self._exact(condition.left)
                if condition.op in ("<", "<="):
                    gap -= condition.op == "<"
                    return True if self.is_nonnegative(gap) else False if self.is_nonnegative(gap * -1 - 1) else None
                if self.is_nonnegative(gap - 1) or self.is_nonnegative(gap * -1 - 1):
                    return condition.op == "!="
                if self.linear_bounds(gap) == (0, 0):
                    return condition.op == "=="
        return None

    def is_nonnegative(self, linear: Linear) -> bool:
        if self.linear_bounds(linear)[0] >= 0:
            return True
        claim = tuple((*each.terms.items(), each.constant) for each in (linear, *self._facts))
        if claim in self._unproven:
            return False
        self._steps = _PROOF_STEPS
        if not (holds := self._nonnegative(linear, _PROOF_DEPTH)) and self._steps < _PROOF_STEPS // 2:
            self._unproven.add(claim)
        return holds

    def _nonnegative(self, linear: Linear, depth: int) -> bool:
        """Eliminates one atom at a time in favour of its symbolic bounds."""
        low, high = self.linear_bounds(linear)
        related = (fact for fact in self._facts if not fact.terms.keys().isdisjoint(linear.terms))
        if low >= 0 or any(self.linear_bounds(linear - fact)[0] >= 0 for fact in related):
            return True
        self._steps -= 1
        if high < 0 or depth == 0 or self._steps < 0:
            return False
        for atom, factor in linear.terms.items():
            rest = linear.without(atom)
            if atom in self._definitions:
                if self._nonnegative(rest + self._exact(self._definitions[atom]) * factor, depth):
                    return True
            elif atom in self._symbolic:
                if self._nonnegative(rest + self._exact(self._symbolic[atom][factor < 0]) * factor, depth - 1):
                    return True
            elif isinstance(atom, Binary) and atom.op in ("min", "max"):
                cases = (self._nonnegative(rest + self._exact(arm) * factor, depth - 1) for arm in atom.operands)
                if (all if (atom.op == "min") == (factor > 0) else any)(cases):
                    return True
            elif isinstance(atom, Binary) and atom.op in ("//", "quot") and (by := known_int(atom.right) or 0) > 0:
                scaled = self._exact(atom.left) - (by - 1 if factor > 0 else 0)
                if self._nonnegative(rest * by + scaled * factor + (by - 1), depth - 1):
                    return True
            elif isinstance(atom, Binary) and atom.op in ("%", "rem") and factor < 0:
                positive = self.bounds(atom.right)[0] > 0
                if positive and self._nonnegative(rest + (self._exact(atom.right) - 1) * factor, depth - 1):
                    return True
        return False

    def _exact(self, expr: Expr) -> Linear:
        return Linear.of(expr) if self.is_exact(expr) else Linear({expr: 1})

    def _inequalities(self, condition: Expr) -> list[Linear]:
        """Sums that `condition` shows to be non-negative."""
        match condition:
            case Binary(op="and"):
                return self._inequalities(condition.left) + self._inequalities(condition.right)
            case Binary(op="<" | "<=") if condition.left.dtype.is_integer and not loads(condition):
                end = self._definitions.get(condition.right, condition.right)
                ends = (condition.right, *(end.operands if isinstance(end, Binary) and end.op == "min" else ()))
                return [self._exact(each) - self._exact(condition.left) - (condition.op == "<") for each in ends]
        return []

    def _is_sized(self, expr: Expr) -> bool:
        nodes = list(subexpressions(expr))
        return any(node in self._sized for node in nodes) and not any(map(self._is_data, nodes))

    def _is_data(self, node: Expr) -> bool:
        """A load, or a hash: 64 bits hold any product of sizes, but not its multiples by such constants."""
        is_product = isinstance(node, Binary) and node.op in ("*", "<<") and node.dtype.bits == 64
        return isinstance(node, Load) or (is_product and self._scale(node) >= _HASH_FACTOR)

    def _scale(self, expr: Expr) -> int:
        """Roughly its magnitude, where every size and index is 1."""
        if isinstance(expr, Const):
            return abs(int(expr.value)) if expr.dtype.is_integer else 1
        if expr not in self._scales:
            defined, op = self._definitions.get(expr), getattr(expr, "op", None)
            parts = [self._scale(each) for each in (expr.operands if defined is None else [defined])]
            if op in ("*", "<<"):
                parts = [parts[0] * (parts[1] if op == "*" else 2 ** min(parts[1], 64))]
            self._scales[expr] = min(parts) if op in ("%", "&", "//", ">>", "min") else max(parts, default=1)
        return self._scales[expr]

    def _unwrapped_bounds(self, expr: Expr) -> Interval:
        linear = Linear.of(expr)
        if expr not in linear.terms:
            return self.linear_bounds(linear)
        match expr:
            case Cast() if not expr.value.dtype.is_float and expr.dtype.is_integer:
                low, high = self.bounds(expr.value)
                fits = expr.dtype.limits[0] <= low and high <= expr.dtype.limits[1]
                return (low, high) if fits or expr.value.dtype in INDEX_DTYPES else expr.dtype.limits
            case Select():
                arms = self.bounds(expr.if_true) + self.bounds(expr.if_false)
                return min(arms), max(arms)
            case Binary() if expr.dtype.is_integer:
                return binary_bounds(expr.op, self.bounds(expr.left), self.bounds(expr.right)) or expr.dtype.limits
        return expr.dtype.limits

    def _unwrapped_divisor(self, expr: Expr) -> int:
        match expr:
            case Const():
                return abs(int(expr.value))
            case Cast() if expr.value.dtype.is_integer and expr.dtype.is_integer:
                return self.divisor(expr.value)
            case Select():
                return self._common_divisor(expr.if_true, expr.if_false)
            case Binary(op="+" | "-" | "min" | "max" | "%" | "rem"):
                return self._common_divisor(expr.left, expr.right)
            case Binary(op="*"):
                return self.divisor(expr.left) * self.divisor(expr.right)
            case Binary(op="//" | "quot") if (by := known_int(expr.right)) and self.divisor(expr.left) % by == 0:
                return self.divisor(expr.left) // abs(by)
            case Binary(op="^" | "|"):
                common = self._common_divisor(expr.left, expr.right)
                return common & -common
        return 1

    def _common_divisor(self, *exprs: Expr) -> int:
        return math.gcd(*(0 if known_int(expr) == 0 else self.divisor(expr) for expr in exprs))


def binary_bounds(op: str, left: Interval, right: Interval) -> Interval | None:
    (a, b), (c, d) = left, right
    if op in ("+", "-"):
        return (a + c, b + d) if op == "+" else (a - d, b - c)
    if op in ("min", "max"):
        return (min(a, c), min(b, d)) if op == "min" else (max(a, c), max(b, d))
    if op in ("%", "rem"):
        return (0, max(0, min(b, d - 1) if a >= 0 else d - 1)) if c >= 0 else None
    if op == "&":
        tops = [top for bottom, top in (left, right) if bottom >= 0]
        return (0, min(tops)) if tops else None
    if op in ("|", "^"):
        return (0, (1 << max(b, d).bit_length()) - 1) if a >= 0 and c >= 0 else None
    if op == "*":
        corners = [x * y for x in left for y in right]
    elif op in ("//", "quot") and c >= 0:
        corners = [x // max(y, 1) for x in left for y in right] + ([0] if c == 0 else [])
    elif op in ("<<", ">>") and c >= 0 and d < 32:
        corners = [x << y if op == "<<" else x >> y for x in left for y in right]
    else:
        return None
    return min(corners), max(corners)
