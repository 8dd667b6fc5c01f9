"""Questions about a call's sizes. What was built on the answers serves every call that gives the same ones."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any, TypeVar

import torch

from tile_dsl.formulas.graph.arithmetic import BITWISE
from tile_dsl.formulas.graph.nodes import Node

A = TypeVar("A")
Values = Mapping[Node, Any]  # of sizes and scalars: Python's numbers, or torch's symbolic ones

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **BITWISE,
    "+": lambda *parts: sum(parts),
    **dict.fromkeys(("*", "times", "mul", "mul0"), lambda *parts: math.prod(parts)),
    "//": lambda a, b: 0 if type(b) is int and b == 0 else a // b,
    "%": lambda a, b: 0 if type(b) is int and b == 0 else a % b,
    **dict.fromkeys(("least", "min", "fmin"), lambda *parts: reduce(torch.sym_min, parts)),
    **dict.fromkeys(("greatest", "max", "fmax"), lambda *parts: reduce(torch.sym_max, parts)),
    ">=0": partial(operator.le, 0),
    "==0": partial(operator.eq, 0),
    "and": lambda *parts: all(parts),
    "or": lambda *parts: any(parts),
    "not": operator.not_,
    "where": lambda condition, a, b: a if condition else b,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "real": torch.sym_float,
    "add": operator.add,
    "sub": operator.sub,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "round": round,
    "power": lambda base, exponent: int(base**exponent),
    "rsqrt": lambda x: x**-0.5,
    "exp2": partial(pow, 2.0),
    "exp10": partial(pow, 10.0),
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "popcount": int.bit_count,
}


def evaluate(node: Node, values: Values) -> Any:
    """Of a node that `is_static`."""
    if not node.args:
        return node.label if node.op == "const" else values[node]
    args = [evaluate(arg, values) for arg in node.args]
    if node.op == "cast":
        return args[0] if node.label.is_float or node.args[0].dtype.is_integer else int(args[0])
    return (_OPERATIONS.get(node.op) or getattr(math, node.op))(*args)


class Sizes:
    def __init__(self, values: Values) -> None:
        self.values = values
        self.answers: dict[Any, tuple[Callable[[Values], Any], Any]] = {}

    def ask(self, function: Callable[..., A], *nodes: Node) -> A:
        """`function` of the nodes' values. It should have few results, since each is another build."""

        def question(values: Values) -> A:
            return function(*(evaluate(node, values) for node in nodes))

        if (function, nodes) not in self.answers:
            self.answers[function, nodes] = question, question(self.values)
        answer: A = self.answers[function, nodes][1]
        return answer

    def holds(self, condition: Node) -> bool:
        return bool(condition.label) if condition.op == "const" else self.ask(bool, condition)

    def agree_with(self, values: Values) -> bool:
        return all(question(values) == answer for question, answer in self.answers.values())
