"""Index expressions as sums of terms."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from tile_dsl.ir.dtypes import DType, int32, int64
from tile_dsl.ir.expr import Binary, Call, Cast, Expr, binary, const, known_int

INDEX_DTYPES = (int32, int64)


@dataclass(frozen=True)
class Linear:
    """`constant + sum(coefficient * atom)`, where an atom is any expression that is not itself such a sum."""

    terms: dict[Expr, int]
    constant: int = 0

    @staticmethod
    def of(expr: Expr) -> Linear:
        """Equal to `expr` unless its arithmetic wraps."""
        if not isinstance(expr, Binary):
            return Linear._of(expr)
        # The simplifier asks again for each node above this one.
        if (linear := expr.__dict__.get("_linear")) is None:
            linear = expr.__dict__["_linear"] = Linear._of(expr)
        return linear

    @staticmethod
    def _of(expr: Expr) -> Linear:
        known = known_int(expr)
        if known is not None:
            return Linear({}, known)
        if expr.dtype in INDEX_DTYPES:
            match expr:
                case Binary(op="+"):
                    return Linear.of(expr.left) + Linear.of(expr.right)
                case Binary(op="-"):
                    return Linear.of(expr.left) - Linear.of(expr.right)
                case Binary(op="*") if (factor := known_int(expr.right)) is not None:
                    return Linear.of(expr.left) * factor
                case Binary(op="*") if (factor := known_int(expr.left)) is not None:
                    return Linear.of(expr.right) * factor
                case Call(function="neg"):
                    return Linear.of(expr.arguments[0]) * -1
        return Linear({expr: 1})

    @staticmethod
    def slack(comparison: Binary) -> Linear:
        """What is at least 0 just where a `<` or `<=` holds, unless its arithmetic wraps."""
        return Linear.of(comparison.right) - Linear.of(comparison.left) - (comparison.op == "<")

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient
        return Linear({atom: factor for atom, factor in terms.items() if factor}, self.constant + other.constant)

    def __sub__(self, other: Linear | int) -> Linear:
        return self + other * -1

    def __mul__(self, factor: int) -> Linear:
        return Linear({atom: own * factor for atom, own in self.terms.items() if factor}, self.constant * factor)

    def without(self, atom: Expr) -> Linear:
        return Linear({other: factor for other, factor in self.terms.items() if other != atom}, self.constant)

    def split(self, divisor: int) -> tuple[Linear, Linear]:
        """`(quotient, rest)` with `self == quotient * divisor + rest`; terms that do not divide stay in the rest."""
        whole = {atom: factor // divisor for atom, factor in self.terms.items() if factor % divisor == 0}
        rest = {atom: factor for atom, factor in self.terms.items() if factor % divisor}
        return Linear(whole, self.constant // divisor), Linear(rest, self.constant % divisor)

    def expr(self, dtype: DType = int32) -> Expr:
        """Positive terms first, in their order, and the constant last, where it can become an address offset."""
        result: Expr = const(0, dtype)
        constant = self.constant
        if all(factor < 0 for factor in self.terms.values()):
            result, constant = const(constant, dtype), 0
        for atom, factor in sorted(self.terms.items(), key=lambda term: term[1] < 0):
            result = binary("+" if factor > 0 else "-", result, atom * const(abs(factor), dtype))
        return binary("+" if constant >= 0 else "-", result, const(abs(constant), dtype))


def factored(*sizes: Expr) -> tuple[int, Counter[Expr]]:
    """Their product as a constant times run-time factors, so that two spellings of it can be compared."""
    constant, factors, pending = 1, Counter[Expr](), list(sizes)
    for size in pending:
        if (known := known_int(size)) is not None:
            constant *= known
        elif (isinstance(size, Binary) and size.op == "*") or isinstance(size, Cast):
            pending += size.operands
        else:
            factors[size] += 1
    return constant, factors
