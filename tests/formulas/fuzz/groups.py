"""Writes a random formula whose rows or keys come in groups, pages or masked blocks, as a served model's do."""

import random

import torch

from tests.formulas.fuzz.generate import Case

_MOST_STEPS = 200_000  # of the oracle's innermost loop


class _Writer:
    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.dtype, self.tensors = (torch.float16, torch.float32, torch.float16, torch.float64)[seed % 4], {}

    def one(self, *choices):
        return self.random.choice(choices)

    def floats(self, name, *shape):
        self.tensors[name] = (torch.randn(shape, generator=self.generator) / 2).to(self.dtype)

    def table(self, name, stop, *shape):
        """A few entries lie outside what they index."""
        values = torch.randint(self.one(0, 0, 0, -1), stop + self.one(0, 0, 1), shape, generator=self.generator)
        self.tensors[name] = values.to(self.one(torch.int32, torch.int32, torch.int64))

    def flags(self, name, *shape):
        self.tensors[name] = torch.rand(shape, generator=self.generator) < self.one(0.02, 0.3, 0.7)

    def matmul(self):
        size, rows, columns, depth = self.one(3, 16, 24, 64), self.one(1, 50, 130), self.one(5, 24), self.one(8, 20)
        groups = -(-rows // size) + self.one(0, 0, 0, -1)
        self.floats("X", rows, depth)
        self.floats("W", self.one(3, max(groups, 1)), columns, depth)
        self.table("Expert", len(self.tensors["W"]), max(groups, 1))
        divisor = self.one(size, size, "size")
        which = self.one(f"Expert[i // {divisor}]", f"Expert[i // {divisor}]", f"i // {divisor}")
        x = self.one("X[i, k]", "X[i, k]", "T.tanh(X[i, k])", "X[M - 1 - i, k]")
        value = f"sum({x} * W[{which}, j, k] for k in tile_range(K){self.one('', '', ' if k <= i', ' if k != j')})"
        store = self.one(
            f"Y[i, j] = {value}",
            f"Y[i, j] = T.sigmoid({value}) * X[i, 0]",
            f"Y[i % 7, j] += {value} / 4",
            f"Y[0, j] += T.tanh({value}) / 4",
            f"Y[i, j] = {value} + sum(X[i, t % K] * X[t, j % K] for t in tile_range(i // {size} * {size}, i + 1)) / 4",
        )
        lines = ["(M, K), N = X.shape, W.shape[1]", "Y = T.zeros((M, N), X.dtype)"]
        return [*lines, "for i in tile_range(M):", "    for j in tile_range(N):", f"        {store}", "return Y"], size

    def keys(self, heads, queries, keys, size):
        """The clauses of a generator, and the place of a key in its tensor."""
        kind, own = self.one("plain", "paged", "pages", "sparse", "blocks", "mask", "mask"), "h // group"
        self.table("Lengths", keys + 1, 1)
        clause = self.one("tile_range(S)", "tile_range(S)", "tile_range(Lengths[0])", "tile_range(S - L + i + 1)")
        clause, place, shape = f"for j in {clause}", f"{own}, j", (heads, keys)
        if kind in ("paged", "pages"):
            self.table("Table", 4, -(-keys // size))
            page = self.one(size, "K.shape[1]")
            place, shape = f"Table[j // {page}], j % {page}, {own}", (4, size, heads)
            if kind == "pages":
                clause = f"for n in tile_range(len(Table)) for j in tile_range({page}) if n * {page} + j < Lengths[0]"
                place = f"Table[n], j, {own}"
        elif kind == "sparse":
            self.table("Table", -(-keys // size), -(-queries // size), 2)
            self.table("Counts", 3, -(-queries // size))
            clause = f"for n in tile_range({self.one(2, f'Counts[i // {size}]')}) for j in tile_range({size})"
            place = f"{own}, Table[i // {size}, n] * {size} + j"
        elif kind == "blocks":
            self.flags("Mask", -(-queries // size), -(-keys // size) + self.one(0, 0, 0, 1))
            clause += f" if {self.one('', '', 'not ')}Mask[i // {size}, j // {size}]"
        elif kind == "mask":
            self.table("Document", 4, max(queries, keys))
            self.tensors["Document"] = self.tensors["Document"].sort().values
            self.flags("Mask", queries, keys)
            same = "Document[i] == Document[j]"
            others = "Document[i] < Document[j]", "Mask[i, j]", "j < 3 or i - j > 130", "j <= i or j < Lengths[0]"
            clause += f" if {self.one(same, f'{same} and Mask[i, j]', *others)}"
        clause += self.one("", "", "", " if j <= i + 40", " if j < Lengths[0]", " if i < Lengths[0]")
        return clause, place, shape

    def attention(self):
        heads, group, depth, size = self.one(1, 2), self.one(1, 2, 4), self.one(1, 2, 8), self.one(8, 16, 64, 128)
        while True:
            queries, keys = self.one(1, 1, 3, 70, 140), self.one(30, 150, 300, 2100)
            if heads * group * queries * max(keys, 2 * size) * depth * (depth + 2) <= _MOST_STEPS:
                break
        self.floats("Q", heads * group, queries, depth)
        clause, place, shape = self.keys(heads, queries, keys, size)
        self.floats("K", *shape, depth)
        self.floats("V", *shape, depth)
        self.floats("Bias", keys)
        indices = "n, j" if "for n" in clause else "j"
        score = f"sum(Q[h, i, d] * K[{place}, d] for d in tile_range(D)){self.one('', ' * 0.5', ' + Bias[j]')}"
        weight = self.one(f"T.exp(score({indices}) - top)", f"T.exp(score({indices}) - top)", f"score({indices})")
        lines = [
            "(H, L, D), S = Q.shape, len(Bias)",
            f"group = {self.one(group, f'H // K.shape[{len(shape) - 1 if shape[2:] else 0}]')}",
            "Y = T.empty(Q.shape, Q.dtype)",
            "for h, i in tile_grid(H, L):",
            f"    score = lambda {indices}: {score}",
            f"    top = max(score({indices}) {clause})",
            f"    total = sum(T.exp(score({indices}) - top) {clause})",
            "    for e in tile_range(D):",
            f"        Y[h, i, e] = sum({weight} * V[{place}, e] {clause}) / {'total' if 'top' in weight else 16}"
            " if total > 0 else 0.0",
            "return Y",
        ]
        return lines, size


def generate(seed):
    writer = _Writer(seed)
    lines, size = writer.one(writer.matmul, writer.attention, writer.attention, writer.attention)()
    parameters = ", ".join(f"{name}: T.Tensor" for name in writer.tensors)
    source = "\n    ".join([f"def formula({parameters}, gain: T.float32, size: T.int32):", *lines, ""])
    return Case(source, [*writer.tensors.values(), 1.0, size])
