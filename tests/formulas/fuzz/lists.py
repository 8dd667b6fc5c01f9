"""Writes a random formula on lists of a row's values: Python's builtins, and exponentials with a maximum taken off."""

import random

import torch

from tests.formulas.fuzz.generate import Case


class _Writer:
    def __init__(self, seed):
        self.random, self.count, self.lines = random.Random(seed), 0, []
        self.lists, self.numbers = ["P[i]", "Q[i]", "R"], ["gain", "P[i, 0]"]

    def chance(self, share):
        return self.random.random() < share

    def one(self, *choices):
        return self.random.choice(choices)

    def named(self, stem, value):
        self.count += 1
        self.lines.append(f"{stem}{self.count} = {value}")
        return f"{stem}{self.count}"

    def recent(self, names):
        return self.random.choice(names[-2:] if self.chance(0.6) else names)

    def whole(self):
        """A list of all B values, no two of which tie."""
        x, y, c = self.recent(self.lists), self.random.choice(self.lists), self.recent(self.numbers)
        scale = self.one("0.5", "gain", "-0.25")
        return self.one(
            f"[a * gain + T.sin(b) for a, b in zip({x}, {y})]",
            f"[a * (2 + T.tanh({c})) for a in {x}]",
            f"[a - {c} for a in reversed({x})]",
            f"[a - 0.125 * abs(k - i) for k, a in enumerate({x}, {self.one(0, 1, -2)})]",
            f"list(map(lambda a, b: a + T.tanh(a * b) / 2, {x}, {y}))",
            f"[sum(P[i, d] * S[k, d] for d in tile_range(B)) * {scale} for k in tile_range(B)]",
            f"[{x}[k] + sum({y}[d] for d in tile_range(k)) / 4 for k in tile_range(B)]",
            f"[a if a > b else a * 0.5 + 1 for a, b in zip({x}, {y})]",
            f"[{x}[k] {self.one('*', '/')} {self.positive()} for k in tile_range(B)]",
            f"[sum(P[i, d] * S[k, d] for d in tile_range(B)) / {self.positive()} for k in tile_range(B)]",
            f"[{x}[k] - {y}[B - 1 - k] / 3 for k in tile_range(B)]",
        )

    def positive(self):
        return self.one("(k + 1) ** 0.5", "(i + 1)", "B**0.5", "(k % 2 + 1)", "(2 - (k > i))")

    def test(self):
        return self.one("k <= i", "k % 2 == 0", "k != 1", "abs(k - i) <= window", "Q[i, k] > -0.5 or k == 0")

    def shifted(self):
        """A function of weights, which may or may not depend on the maximum that was taken off."""
        x, y = self.recent(self.lists), self.random.choice(self.lists)
        is_masked, clause = self.chance(0.25), "for k in tile_range(B)"
        if is_masked:
            form = self.one("[{}[k] if k == 0 or {} else -inf {}]", "[{}[k] + (0 if k == 0 or {} else -inf) {}]")
            x = self.named("masked", form.format(x, self.test(), clause))
        filtered = f"{clause} if k == 0 or {self.test()}" if self.chance(0.3) else clause
        is_least = not is_masked and self.chance(0.2)
        top = f"{'min' if is_least else 'max'}({x}[k] {self.one(clause, filtered, filtered)})"
        top = self.named("top", self.one(top, top, top, f"max({top}, 0.25)", f"{top} + 0.5"))

        def weight():
            rate = self.one("", "", "", " * 2", " * gain", " / 3", f" / {self.positive()}")
            gap = f"{top} - {x}[k]" if is_least else f"{x}[k] - {top}"
            return f"T.exp(({gap}){rate})"

        first = weight()
        total = self.named("total", f"sum({first} {filtered})" + self.one("", "", " + 0.125", f" + T.exp(-{top})"))
        other = first if self.chance(0.6) else weight()
        return self.one(
            f"{top} + T.log({total})",
            f"sum({other} * {y}[k] {filtered}) / {total}",
            f"sum({other} / {total} * {y}[k] {self.one(clause, filtered)})",
            f"sum({other} ** 2 {filtered}) / {total} ** {self.one(1, 2)}",
            f"sum({other} * {y}[k] {filtered}) * T.rsqrt(sum({other} * {first} {filtered}))",
            f"sum(T.exp({x}[k] - ({top} + T.log({total}))) * {y}[k] {filtered})",
            f"max({other} {filtered}) / {total}",
            f"sum({other} * ({y}[k] - {top}) {filtered}) / {total}",
        )

    def number(self):
        if self.chance(0.45):
            return self.shifted()
        x, y, c = self.recent(self.lists), self.random.choice(self.lists), self.recent(self.numbers)
        extreme, some = self.one("max", "min"), f"[a for k, a in enumerate({x}) if {self.test()}]"
        return self.one(
            f"{extreme}({some}, default={c})",
            f"(sum({some}) / len({some}) if {some} else {c})",
            f"{y}[{extreme}(tile_range(B), key=lambda k: {x}[k])]",
            f"{extreme}({x}, key=abs)",
            f"{extreme}(zip({x}, {y}), key=lambda pair: pair[0])[1]",
            f"{c} * sum(a > 0.123 for a in {x}) / B",
            f"({c} if {self.one('any', 'all')}(a > {self.one(-1.5, 1.5)} for a in {x}) else {x}[B - 1])",
            f"sum(T.tanh(a - b) * b for a in {x} for b in {y}) / (B * B)",
            f"sum((a - sum({x}) / B) ** 2 for a in {x}) / B",
            f"sum({extreme}({x}[d] + {y}[k] for d in tile_range(k + 1)) for k in tile_range(B)) / B",
            f"sum({x}, {c}) / B",
        )

    def source(self):
        for _ in range(self.random.randint(1, 4)):
            if self.chance(0.4):
                self.lists.append(self.named("row", self.whole()))
            else:
                self.numbers.append(self.named("value", self.number()))
        last = self.number() if self.chance(0.5) else self.numbers[-1]
        self.lines += [f"Z[i] = {last}"] * self.chance(0.5)
        self.lines += [f"for j, a in enumerate({self.recent(self.lists)}):", f"    Y[i, j] = a * {self.numbers[-1]}"]
        head = ["A, B = P.shape", "Y, Z = T.zeros((A, B), P.dtype), T.zeros((A,), P.dtype)", "inf = float('inf')"]
        lines = [*head, "for i in tile_range(A):", *(f"    {line}" for line in self.lines), "return Y, Z", ""]
        parameters = "P, Q: T.Tensor, R: T.Tensor, S: T.Tensor, gain: T.float32, window: T.int32"
        return "\n    ".join([f"def formula({parameters}):", *lines])


def generate(seed):
    writer, generator = _Writer(seed), torch.Generator().manual_seed(seed)
    a, b = writer.random.choice((1, 3, 5)), writer.random.choice((1, 2, 7, 18))
    shapes = (a, b), (a, b), (b,), (b, b)
    dtype = (torch.float64, torch.float64, torch.float16)[seed % 3]
    floats = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    return Case(writer.source(), [*floats, 0.625, writer.random.randint(1, 4)])
