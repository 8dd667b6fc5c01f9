"""Random control flow over a few reused names: a per-thread kernel gives what Python gives for each thread."""

import os
import random

import pytest
import torch
from snippets import run_cell

SEEDS = range(*map(int, os.environ.get("TILE_THREAD_SEEDS", "116:122").split(":")))
_NAMES, _THREADS = "abcj", 8


class _Writer:
    def __init__(self, seed):
        self.random, self.lines, self.stores = random.Random(seed), [], 0

    def one(self, *choices):
        return self.random.choice(choices)

    def term(self):
        return self.one(*_NAMES, *_NAMES, "t", "A[t]", "3", "0", *["peek()"] * self.has_closure)

    def value(self):
        form = self.one("{}", "{}", "({} + {}) % 11", "({} * 3 - {}) % 7", "({} if {} % 2 else 5)")
        return form.format(self.term(), self.term())

    def test(self):
        return self.one(f"{self.term()} > {self.term()}", f"{self.term()} % 3 == 0", "True", "False")

    def block(self, depth, in_loop):
        for _ in range(self.random.randint(1, 4)):
            kind, name, write = self.random.random(), self.one(*_NAMES), self.writer(depth)
            if kind < 0.3 or (depth > 3 and kind < 0.8):
                write(self.one(f"{name} = {self.value()}", f"{name} ^= {self.term()}", f"a, {name} = {name}, b"))
            elif kind < 0.55:
                write(f"if {self.test()}:")
                self.block(depth + 1, in_loop)
                if self.random.random() < 0.3:
                    write(f"    {self.one('break', 'continue') if in_loop else 'return'}")
                if self.random.random() < 0.4:
                    write("else:")
                    self.block(depth + 1, in_loop)
            elif kind < 0.7:
                write(f"for {self.one(name, '_')} in range({self.one('3', f'{self.term()} % 4')}):")
                self.block(depth + 1, True)
            elif kind < 0.8:
                write(f"left{depth} = {self.term()} % 3")
                write(f"while left{depth} > 0:")
                write(f"    left{depth} -= 1")
                self.block(depth + 1, True)
            else:
                write(f"Y[t, {self.stores}] = (Y[t, {self.stores}] * 5 + {name}) % 1009")
                self.stores += 1

    def writer(self, depth):
        return lambda line: self.lines.append("    " * depth + line)

    def source(self):
        self.has_closure, write = self.random.random() < 0.3, self.writer(1)
        write("t = thread(0)")
        write("a, b, c, j = 1, t, A[t], 2")
        write(f"def peek(): return {self.one(*_NAMES)}" if self.has_closure else "pass")
        self.block(1, False)
        self.block(1, False)
        write(f"Y[t, {self.stores}] = {self.one(*_NAMES)} + 16 * {self.one(*_NAMES)}")
        return "\n".join(["def kernel(A: T.Tensor, Y):", *self.lines, ""])


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("seed", SEEDS)
def test_it_means_its_python(seed, device):
    source = (writer := _Writer(seed)).source()
    a = torch.randint(11, (_THREADS,), dtype=torch.int32, generator=torch.Generator().manual_seed(seed))
    actual, expected = torch.zeros(2, _THREADS, writer.stores + 1, dtype=torch.int32)
    plain = run_cell(source)
    for thread in range(_THREADS):
        plain["thread"] = lambda axis, thread=thread: thread
        plain["kernel"](a.tolist(), expected)
    run_cell(f"thread = tile_dsl.thread_id\n@tile_dsl.kernel\n{source}")["kernel"][1, _THREADS](a, actual)
    assert torch.equal(actual, expected), source
