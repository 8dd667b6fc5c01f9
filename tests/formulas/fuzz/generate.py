"""Writes a random legal formula and its arguments. Small block sizes make several tiles of short axes."""

import itertools
import math
import random
from typing import NamedTuple

import torch

_MOST_STEPS = 6000  # of the innermost loops together, since the oracle is plain Python
_MOST_SUBSCRIPTS = 20
_DTYPES = [torch.float64] * 2 + [torch.float32] * 3 + [torch.float16]


class Loop(NamedTuple):
    index: str
    size: str


class Case(NamedTuple):
    source: str
    arguments: list


class _Writer:
    def __init__(self, seed, attempt):
        self.random, self.dtype = random.Random(f"{seed} {attempt}"), _DTYPES[seed % len(_DTYPES)]
        lengths = [self.random.choice(choices) for choices in ((1, 2, 3), (3, 5, 17, 19), (2, 7, 18, 33), (4, 9, 16))]
        lengths[self.random.randrange(4)] *= self.random.choice((1,) * 10 + (0, 9))
        self.sizes = dict(zip("ABCD", lengths, strict=True))
        self.tensors, self.temporaries, self.outputs, self.count = {}, {}, [], 0
        self.lines, self.indent, self.values = [], 1, []

    def chance(self, share):
        return self.random.random() < share

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def write(self, line):
        self.lines.append("    " * self.indent + line)

    def steps(self, loops):
        return math.prod(max(self.sizes[loop.size], 1) for loop in loops)

    def new_loop(self, loops):
        """None if the oracle would take too long."""
        fitting = [size for size in self.sizes if self.steps([*loops, Loop("", size)]) <= _MOST_STEPS]
        return Loop(self.name("i"), self.random.choice(fitting)) if fitting else None

    def range(self, loop, loops, is_plain=False):
        size, bounds = loop.size, [loop.size]
        if loops and not is_plain and self.chance(0.4):
            other = self.random.choice(loops)
            i = other.index
            bounds = [
                f"min({i} + 1, {size})",
                f"{i}, {size}",
                f"max({i} - window, 0), min({i} + 2, {size})",
                f"Starts{other.size}{size}[{i}], Starts{other.size}{size}[{i} + 1]",
                f"At{other.size}{size}[{i}]",
                f"{i} * 2, min({i} * 2 + 3, {size})",
                f"1, {size}, 2",
            ]
        block = f", block_size={self.random.choice((4, 8, 16))}" if self.chance(0.3) else ""
        return f"tile_range({self.random.choice(bounds)}{block})"

    def subscript(self, loop, loops):
        """And the size of its axis."""
        i, other, size = loop.index, self.random.choice(loops).index, self.random.choice("ABCD")
        if self.chance(0.75):
            return i, loop.size
        forms = [
            f"{i} - {other}",
            f"{i} + 1",
            f"{i} // 2",
            f"{i} % 3",
            f"{i} * 2 + {other}",
            f"{loop.size} - 1 - {i}",
            "0",
        ]
        return (f"At{loop.size}{size}[{i}]", size) if self.chance(0.3) else (self.random.choice(forms), loop.size)

    def load(self, loops, needed=()):
        others = [loop for loop in loops if loop not in needed and self.chance(0.3 if needed else 0.6)]
        chosen = [*others, *needed][-3:] or loops[-1:]
        if self.chance(0.3):
            self.random.shuffle(chosen)
        subscripts = [self.subscript(loop, loops) for loop in chosen]
        shape = tuple(size for _, size in subscripts)
        known = [name for name, other in (self.tensors | self.temporaries).items() if other == shape and name[0] != "W"]
        name = self.random.choice(known) if known and self.chance(0.6) else self.name("X")
        if name not in self.temporaries:
            self.tensors[name] = shape
        return f"{name}[{', '.join(text for text, _ in subscripts) or '()'}]"

    def condition(self, loops):
        a, b = (self.random.choice(loops).index if loops else "window" for _ in range(2))
        tests = [f"{a} <= {b}", f"{a} != {b}", f"{a} % 2 == 0", f"abs({a} - {b}) < window", f"{a} > 1 and {b} < 6"]
        return f"{self.load(loops)} > 0.1" if self.chance(0.3) else self.random.choice(tests)

    def value(self, loops, depth):
        kind = self.random.random() if depth else 0
        if kind < 0.15:
            if self.values and self.chance(0.5):
                return self.random.choice(self.values)
            return self.load(loops) if self.chance(0.85) else self.random.choice(("gain", "0.75", "-2"))
        if kind < 0.55 and (text := self.reduction(loops, depth)):
            return text
        a = self.value(loops, depth - 1)
        if kind < 0.7:
            unary = (
                "T.tanh({})",
                "T.sigmoid({})",
                "abs({})",
                "T.rsqrt(1 + {} ** 2)",
                "T.sin({})",
                "T.erf({})",
                "(-{})",
            )
            return self.random.choice(unary).format(f"({a})")
        forms = ["({} + {})", "({} - {})", "({} * {})", "({} * {})", "({} / (2 + T.tanh({})))", "max({}, {} + 0.01)"]
        form = f"({{}} if {self.condition(loops)} else {{}})" if self.chance(0.2) else self.random.choice(forms)
        return form.format(a, self.value(loops, depth - 1))

    def reduction(self, loops, depth):
        if not (loop := self.new_loop(loops)):
            return None
        inner, clause = [*loops, loop], f"for {loop.index} in {self.range(loop, loops)}"
        if self.chance(0.15) and (second := self.new_loop(inner)):
            clause += f" for {second.index} in {self.range(second, inner)}"
            inner.append(second)
        clause += f" if {self.condition(inner)}" * self.chance(0.2)
        own, scale = inner[len(loops) :], f" / {loop.size}" * (self.sizes[loop.size] > 9)
        if self.chance(0.55):
            cut = self.random.randint(0, len(loops))
            mixed = self.random.sample(loops, len(loops))
            sides = [self.load([*side, *own], [*side[:1], *own]) for side in (mixed[:cut], mixed[cut:])]
            if self.chance(0.4):
                sides[0] = f"({sides[0]} * {self.value([*mixed[:cut], *own], depth - 1)})"
            return f"(sum({' * '.join(sides)} {clause}){scale})"
        body = f"{self.value(inner, depth - 1)} + {self.load(inner, own)}"
        if self.chance(0.6):
            return f"(sum({body} {clause}){scale})"
        return f"{self.random.choice(('max', 'min'))}(({body} {clause}), default=0.5)"

    def softmax(self, loops):
        """Gives a function that writes a weighted sum for the loops inside."""
        if not (loop := self.new_loop([*loops, Loop("", "D"), Loop("", "A")])):
            return None
        score, keys, top, total = (self.name(stem) for stem in ("score", "keys", "top", "total"))
        j, inner = loop.index, [*loops, loop]
        body = self.chance(0.7) and self.reduction(inner, 1) or self.load(inner, [loop])
        self.write(f"{keys} = {self.range(loop, loops)}")
        self.write(f"{score} = lambda {j}: {body}{self.random.choice(('', ' * 0.5', ' * gain'))}")
        clause = f"for {j} in {keys}" + f" if {self.condition(inner)}" * self.chance(0.2)
        sink = self.load(loops[:1])
        self.write(f"{top} = max({sink}, max({score}({j}) {clause}))")
        self.write(f"{total} = T.exp({sink} - {top}) + sum(T.exp({score}({j}) - {top}) {clause})")
        self.values.append(f"({top} + T.log({total}))")

        def weighted(extra):
            weight, other = f"T.exp({score}({j}) - {top})", self.load([*loops[:-1], loop, *extra], [loop, *extra])
            forms = ("(sum({0} * {1} {2}) / {3})", "sum({0} / {3} * {1} {2})")
            return self.random.choice(forms).format(weight, other, clause, total)

        return weighted

    def store(self, loops, value, is_whole):
        """Gives the name and shape of a tensor that later loops may read."""
        mixed = self.random.sample(loops, len(loops)) if self.chance(0.3) else loops
        name, kind = self.name("Y"), self.random.random()
        subscripts, sign = [(loop.index, loop.size) for loop in mixed], "="
        if kind < 0.3 or not is_whole:
            subscripts, sign = [self.subscript(loop, loops) for loop in mixed if self.chance(0.7)], "+="
        elif kind < 0.4:
            size = self.random.choice("ABCD")
            subscripts[0] = f"At{mixed[0].size}{size}[{mixed[0].index}]", size
        shape, element = tuple(size for _, size in subscripts), f"[{', '.join(s for s, _ in subscripts) or '()'}]"
        if self.chance(0.12):
            name = self.name("W")
            self.tensors[name] = shape
            value = f"{name}{element} * {value}" if kind > 0.7 and sign == "=" else value
        else:
            self.outputs.append((name, shape))
        if self.chance(0.2):
            self.write(f"if {self.condition(loops)}:")
            self.write(f"    {name}{element} {sign} {value}")
            if self.chance(0.5):
                self.write("else:")
                self.write(f"    {name}{element} {sign} {self.value(loops, 1)}")
        else:
            self.write(f"{name}{element} {sign} {value}")
        return {name: shape} if name[0] == "Y" else {}

    def nest(self):
        loops, made, weighted, is_whole, self.values = [], {}, None, True, []
        for level in range(levels := self.random.randint(1, 3)):
            if not (loop := self.new_loop([*loops, Loop("", "D")])):
                break
            text = self.range(loop, loops, is_plain=self.chance(0.5))
            is_whole &= "," not in text.replace(", block", "") or "Starts" in text or self.chance(0.5)
            self.write(f"for {loop.index} in {text}:")
            self.indent += 1
            loops.append(loop)
            if level + 1 < levels and self.chance(0.5):
                self.write(f"{(name := self.name('value'))} = {self.value(loops, 2)}")
                self.values.append(name)
            if not weighted and level + 2 >= levels and self.chance(0.3):
                weighted, depth = self.softmax(loops), len(loops)
        for _ in range(self.random.choice((1, 1, 2)) if loops else 0):
            value = self.value(loops, self.random.randint(1, 3))
            value = f"{weighted(loops[depth:])}{f' + {value}' * self.chance(0.3)}" if weighted else value
            made |= self.store(loops, value, is_whole)
        self.indent = 1
        self.temporaries |= made

    def case(self, seed):
        self.tensors["First"] = ("A",)
        while not self.outputs or (self.count < 30 and self.chance(0.3)):
            self.nest()
        generator, body = torch.Generator().manual_seed(seed), "\n".join(self.lines)
        arguments = {f"Size{size}": torch.zeros(length, dtype=torch.int8) for size, length in self.sizes.items()}
        for name, shape in self.tensors.items():
            lengths = [self.sizes[size] for size in shape]
            tensor = torch.randn([*lengths, 2][::-1], generator=generator, dtype=torch.float64).to(self.dtype)[0]
            tensor = tensor.permute(*range(len(shape))[::-1]) if shape else tensor
            arguments[name] = tensor if self.chance(0.2) else tensor.contiguous()
        for a in self.sizes:
            for b, length in self.sizes.items():
                table = torch.randint(max(length, 1), (self.sizes[a] + 1,), generator=generator, dtype=torch.int32)
                arguments |= {f"At{a}{b}": table[1:].long()} if f"At{a}{b}" in body else {}
                arguments |= {f"Starts{a}{b}": table.sort().values} if f"Starts{a}{b}" in body else {}
        returned = [name for name, _ in self.outputs if name == self.outputs[-1][0] or self.chance(0.7)]
        names = [name if f"{name}[" in body or name[0] in "SF" else f"{name}: T.Tensor" for name in arguments]
        lines = [f"def formula({', '.join(names)}, gain: T.float32, window: T.int32):"]
        lines += [f"    {size} = Size{size}.shape[0]" for size in self.sizes]
        lines += [
            f"    {name} = T.zeros(({''.join(f'{s}, ' for s in shape)}), First.dtype)" for name, shape in self.outputs
        ]
        source = "\n".join([*lines, body, f"    return {', '.join(returned)}", ""])
        return Case(source, [*arguments.values(), 0.625, self.random.randint(1, 5)])


def generate(seed):
    """Each load adds launches to the backward pass, so long formulas are passed over."""
    cases = (_Writer(seed, attempt).case(seed) for attempt in itertools.count())
    return next(case for case in cases if case.source.count("[") <= _MOST_SUBSCRIPTS)
