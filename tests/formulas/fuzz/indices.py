"""Writes a short random formula whose subscripts, bounds and filters are integer expressions of any sign."""

import random

import torch

from tests.formulas.fuzz.generate import Case

_LINEAR = ("({} + {})", "({} + {})", "({} - {})", "({} * {c})", "({} + {c})", "({} - {c})")
_ROUNDED = ("({} // {c})", "({} % {c})", "({} // B)", "({} % B)", "({} * B + {})", "({} // window)", "({} % window)")
_OTHER = (
    *("min({}, {})", "max({}, {})", "abs({})", "({} * {})", "({} ^ {c})", "({} & {})", "({} >> 1)", "({} << 1)"),
    *("({} // -{c})", "({} % -{c})", "(-{})", "At[abs({}) % B]"),
)


class _Writer:
    def __init__(self, seed):
        self.random, self.count = random.Random(seed), 0

    def chance(self, share):
        return self.random.random() < share

    def integer(self, names, depth=2):
        """It uses an index if there is one, since a negative constant would count from the end."""
        if not depth or self.chance(0.25):
            return self.random.choice(names or ["A", "B", "window"])
        first = self.integer(names, depth - 1)
        second = self.integer(names if self.chance(0.7) else [], depth - 1)
        if self.chance(0.07):
            return f"({first} if {self.condition(names, depth - 1)} else {second})"
        form = self.random.choice(self.random.choice((_LINEAR, _LINEAR, _ROUNDED, _OTHER)))
        return form.format(first, second, c=self.random.randint(1, 4))

    def condition(self, names, depth=1):
        sign = self.random.choice(("<", "<=", "==", "!=", ">", ">="))
        other = self.integer(names, depth) if self.chance(0.6) else self.random.randint(0, 3)
        test = f"{self.integer(names, depth)} {sign} {other}"
        if self.chance(0.25):
            return f"({test} {self.random.choice(('and', 'or', 'and not'))} {self.condition(names, 0)})"
        return test

    def clause(self, names):
        """Gives the new index too."""
        self.count += 1
        bounds = [self.random.choice(("A + 1", "B + 1", "B - 1", "4"))]
        if self.chance(0.5):
            bounds = [self.random.choice(("0", "-2", "1", self.integer(names, 1))), self.integer(names, 1)]
            if self.chance(0.25):
                bounds = [*bounds, "2"] if self.chance(0.5) else [*bounds[::-1], self.random.choice(("-1", "-3"))]
        return f"i{self.count}", f"for i{self.count} in tile_range({', '.join(bounds)})"

    def element(self, name, rank, names):
        return f"{name}[{', '.join(self.integer(names, self.random.choice((0, 1, 2))) for _ in range(rank))}]"

    def value(self, names, may_reduce=True):
        if may_reduce and self.chance(0.5):
            index, clause = self.clause(names)
            inner = [*names, index, index]
            clause += f" if {self.condition(inner)}" * self.chance(0.3)
            form = "sum({} {})" if self.chance(0.8) else "max(({} {}), default=0.5)"
            return form.format(self.value(inner, False), clause)
        load = self.element(*self.random.choice((("P", 2), ("R", 1))), names)
        factor = self.random.choice((self.element("Q", 2, names), self.integer(names), "gain"))
        return f"{load} * {factor}"

    def source(self):
        lines, names = ["A, B = SizeA.shape[0], SizeB.shape[0]"], []
        rank = self.random.randint(1, 2)
        lines.append(f"Y = T.zeros({('(A * B,)', '(A + 2, B + 1)')[rank - 1]}, P.dtype)")
        for _ in range(self.random.randint(1, 2)):
            index, clause = self.clause(names)
            lines.append("    " * len(names) + f"{clause}:")
            names.append(index)
        indent = "    " * len(names)
        if self.chance(0.3):
            lines.append(f"{indent}if {self.condition(names)}:")
            indent += "    "
        target = f"Y[{', '.join(names)}]" if len(names) == rank and self.chance(0.4) else self.element("Y", rank, names)
        lines += [f"{indent}{target} {self.random.choice(('=', '+=', '+='))} {self.value(names)}", "return Y", ""]
        parameters = (
            "SizeA, SizeB, At: T.Tensor, P: T.Tensor, Q: T.Tensor, R: T.Tensor, gain: T.float32, window: T.int32"
        )
        return "\n    ".join([f"def formula({parameters}):", *lines])


def generate(seed):
    writer, generator = _Writer(seed), torch.Generator().manual_seed(seed)
    a, b = writer.random.choice((1, 3, 4, 7)), writer.random.choice((2, 5, 6, 17))
    floats = [
        torch.randn(shape, generator=generator, dtype=torch.float64) for shape in ((a + 3, b + 2), (b, b), (a * b,))
    ]
    sizes = [torch.zeros(size, dtype=torch.int8) for size in (a, b)]
    places = torch.randint(-1, b, (b,), generator=generator)
    return Case(writer.source(), [*sizes, places, *floats, 0.625, writer.random.randint(1, 4)])
