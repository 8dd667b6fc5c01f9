"""Writes a random formula that keeps changing a few tensors, and uses what it read from them before the changes."""

import random

import torch

from tests.formulas.fuzz.generate import Case

_SHAPES = {"P": "AB", "Q": "AB", "Y": "AB", "Z": "AB", "R": "A", "S": "B"}
_ARGUMENTS = "PQR"
_INDEX = {"A": "i", "B": "j"}


class _Writer:
    def __init__(self, seed):
        self.random, self.lines, self.count = random.Random(seed), [], 0

    def chance(self, share):
        return self.random.random() < share

    def write(self, depth, line):
        self.lines.append("    " * (depth + 1) + line)

    def load(self, axes, written):
        """A tensor that this nest writes is read only in the iteration's own row, or at its own element."""
        name = self.random.choice(list(_SHAPES))
        own = [_INDEX[axis] if axis in axes else None for axis in _SHAPES[name]]
        if name in written and (not axes or _SHAPES[name][0] != axes[0] or len(own) < len(axes)):
            return self.load(axes, written)
        if name not in written and self.chance(0.3):
            own = [index and self.random.choice((index, f"{index} + 1", f"{index} // 2", "0")) for index in own]
        if None not in own:
            return f"{name}[{', '.join(own)}]"
        element = f"{name}[{', '.join(index or f'k{at}' for at, index in enumerate(own))}]"
        clauses = " ".join(f"for k{at} in tile_range({_SHAPES[name][at]})" for at, index in enumerate(own) if not index)
        return self.random.choice(("sum({} {}) / 4", "sum(T.sin({}) {}) / 4")).format(element, clauses)

    def value(self, axes, written, known, depth=2):
        if not depth or self.chance(0.3):
            return self.random.choice(known) if known and self.chance(0.5) else self.load(axes, written)
        forms = ("({} + {})", "({} - {})", "({} * T.tanh({}))", "T.sin({} * {})", "({} + gain * T.sigmoid({}))")
        return self.random.choice(forms).format(*(self.value(axes, written, known, depth - 1) for _ in range(2)))

    def condition(self, axes, written, known):
        index = _INDEX[axes[-1]]
        tests = (f"{index} % 2 == 0", f"{index} < window", f"{self.value(axes, written, known, 0)} > 0.123")
        return self.random.choice(tests)

    def keep(self, depth, value, known):
        self.count += 1
        self.write(depth, f"value{self.count} = {value}")
        known.append(f"value{self.count}")

    def statements(self, depth, axes, written, known, most):
        targets = [name for name in written if _SHAPES[name] == axes]
        for _ in range(self.random.randint(1, most)):
            kind = self.random.random()
            if kind < 0.35 or not targets:
                self.keep(depth, self.value(axes, written, known, self.random.randint(0, 1)), known)
            elif kind < 0.5 and most > 2:
                self.write(depth, f"if {self.condition(axes, written, known)}:")
                self.statements(depth + 1, axes, written, list(known), 2)
                if self.chance(0.5):
                    self.write(depth, "else:")
                    self.statements(depth + 1, axes, written, list(known), 2)
                if self.chance(0.25):
                    self.write(depth + 1, "continue")
            else:
                element = f"{self.random.choice(targets)}[{', '.join(_INDEX[axis] for axis in axes)}]"
                sign = self.random.choice(("=", "=", "+=", "+=", "-=", "*="))
                self.write(depth, f"{element} {sign} {self.value(axes, written, known, self.random.randint(0, 2))}")

    def nest(self, known):
        if self.chance(0.2):  # sums down the columns, or at places from memory
            self.write(0, "for i in tile_range(A):")
            self.write(1, "for j in tile_range(B):")
            name = self.random.choice("RS")
            place = self.random.choice(("At[j]", "j % 2", _INDEX[_SHAPES[name]]))
            return self.write(2, f"{name}[{place}] += {self.value('AB', [name], known, 1)} / 4")
        written, known = self.random.sample("PQYZR", self.random.randint(1, 3)), list(known)
        self.write(0, f"for i in tile_range({self.random.choice(('A', 'A', 'A', '1, A', '0, A, 2'))}):")
        for _ in range(self.random.choice((1, 1, 2))):
            if self.chance(0.5):
                self.statements(1, "A", written, known, 2)
            self.write(1, f"for j in tile_range({self.random.choice(('B', 'B', 'B', '1, B', 'min(i + 1, B)'))}):")
            self.statements(2, "AB", written, list(known), 4)
        return None

    def source(self):
        known = []
        self.write(0, "A, B = SizeA.shape[0], SizeB.shape[0]")
        for name in (name for name in _SHAPES if name not in _ARGUMENTS):
            self.write(0, f"{name} = T.zeros(({', '.join(_SHAPES[name])},), P.dtype)")
        self.write(0, "for i in tile_range(A):")
        self.write(1, "for j in tile_range(B):")
        self.write(2, "Y[i, j] = P[i, j] * Q[i, j] + R[i]")
        for _ in range(self.random.randint(1, 3)):
            if self.chance(0.3):
                self.keep(0, self.load("", []), known)
            self.nest(known)
        self.write(0, f"return Y{', Z' * self.chance(0.7)}{', S' * self.chance(0.5)}")
        parameters = "SizeA, SizeB, At: T.Tensor, P, Q, R, gain: T.float32, window: T.int32"
        return "\n".join([f"def formula({parameters}):", *self.lines, ""])


def generate(seed):
    writer, generator = _Writer(seed), torch.Generator().manual_seed(seed)
    sizes = {"A": writer.random.choice((1, 3, 6)), "B": writer.random.choice((2, 5, 19))}
    dtype = torch.float32 if seed % 3 == 0 else torch.float64
    floats = [
        torch.randn([sizes[axis] for axis in _SHAPES[name]], generator=generator).to(dtype) for name in _ARGUMENTS
    ]
    places = torch.randint(sizes["B"], (sizes["B"],), generator=generator)
    return Case(
        writer.source(), [*(torch.zeros(size, dtype=torch.int8) for size in sizes.values()), places, *floats, 0.625, 2]
    )
