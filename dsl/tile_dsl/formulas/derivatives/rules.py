"""The derivative of each operation with respect to each of its operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from tile_dsl.formulas.graph.arithmetic import (
    add,
    all_of,
    any_of,
    cast,
    compare,
    divide,
    function,
    multiply,
    negate,
    negative,
    reciprocal,
    subtract,
    truth,
    where,
)
from tile_dsl.formulas.graph.nodes import REAL, TRUE, Load, Node, Reduce, const, fresh_names
from tile_dsl.formulas.graph.reductions import reduction
from tile_dsl.ir.dtypes import float32

Rule = Callable[..., Sequence[Node | None]]  # of the result and the operands

_ONE = const(1.0)


def _square(x: Node) -> Node:
    return multiply(x, x)


def _sign(x: Node) -> Node:
    return where(compare("<", 0, x), 1.0, where(compare("<", x, 0), -1.0, 0.0))


def _of_power(y: Node, x: Node, p: Node) -> tuple[Node, Node]:
    """Where the plain rules would give 0 * inf they give 0, as in torch."""
    by_base = where(compare("==", p, 0), 0.0, multiply(p, function("pow", x, subtract(p, 1))))
    return by_base, where(all_of(compare("==", x, 0), compare("<=", 0, p)), 0.0, multiply(y, function("log", x)))


def _of_angle(_: Node, a: Node, b: Node) -> tuple[Node, Node]:
    radius = add(_square(a), _square(b))
    return divide(b, radius), negative(divide(a, radius))


_RULES: dict[str, Rule] = {
    "add": lambda y, a, b: (_ONE, _ONE),
    "sub": lambda y, a, b: (_ONE, const(-1.0)),
    "neg": lambda y, x: (const(-1.0),),
    **dict.fromkeys(("mul", "mul0"), lambda y, a, b: (b, a)),
    **dict.fromkeys(("div", "div0"), lambda y, a, b: (reciprocal(b), negative(divide(y, b)))),
    **dict.fromkeys(("cast", "stored"), lambda y, x: (_ONE,)),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda y, x: (None,)),
    "abs": lambda y, x: (_sign(x),),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (multiply(y, math.log(2)),),
    "exp10": lambda y, x: (multiply(y, math.log(10)),),
    "expm1": lambda y, x: (add(y, 1),),
    "log": lambda y, x: (reciprocal(x),),
    "log2": lambda y, x: (divide(1 / math.log(2), x),),
    "log10": lambda y, x: (divide(1 / math.log(10), x),),
    "log1p": lambda y, x: (reciprocal(add(x, 1)),),
    "sqrt": lambda y, x: (divide(0.5, y),),
    "rsqrt": lambda y, x: (multiply(-0.5, multiply(y, _square(y))),),
    "erf": lambda y, x: (multiply(2 / math.sqrt(math.pi), function("exp", negative(_square(x)))),),
    "sigmoid": lambda y, x: (multiply(y, subtract(1, y)),),
    "sin": lambda y, x: (function("cos", x),),
    "cos": lambda y, x: (negative(function("sin", x)),),
    "tan": lambda y, x: (add(1, _square(y)),),
    "asin": lambda y, x: (function("rsqrt", subtract(1, _square(x))),),
    "acos": lambda y, x: (negative(function("rsqrt", subtract(1, _square(x)))),),
    "atan": lambda y, x: (reciprocal(add(1, _square(x))),),
    "sinh": lambda y, x: (function("cosh", x),),
    "cosh": lambda y, x: (function("sinh", x),),
    "tanh": lambda y, x: (subtract(1, _square(y)),),
    "asinh": lambda y, x: (function("rsqrt", add(_square(x), 1)),),
    "acosh": lambda y, x: (function("rsqrt", subtract(_square(x), 1)),),
    "atanh": lambda y, x: (reciprocal(subtract(1, _square(x))),),
    "pow": _of_power,
    "atan2": _of_angle,
    "fmod": lambda y, a, b: (_ONE, negative(function("trunc", divide(a, b)))),
    "copysign": lambda y, a, b: (multiply(_sign(a), _sign(y)), None),
}


def slopes(node: Node, known: Callable[[Node], Node]) -> list[tuple[Node, Node, Node]]:
    """Each float operand, where it counts, and the derivative there. `known` gives the way to get a node's value.

    An arm that is not taken has no derivative at all, so its infinities reach nothing.
    """
    if isinstance(node, Reduce):
        return [(node.opened.body, *_of_reduction(node, known))]
    if node.op == "where":
        test, a, b = node.args
        return [(a, known(test), _ONE), (b, negate(known(test)), _ONE)]
    if node.op in ("max", "min", "fmax", "fmin"):  # a tie goes to the first, as in Python
        a, b = map(known, node.args)
        beats = compare("<", *((a, b) if node.op.endswith("max") else (b, a)))
        second = any_of(beats, function("isnan", a if node.op.startswith("f") else b))
        return [(node.args[0], negate(second), _ONE), (node.args[1], second, _ONE)]
    args = list(map(known, node.args))
    tests, found = [TRUE] * len(args), list(_RULES[node.op](known(node), *args))
    if node.op in ("mul0", "div0"):  # the factor has left a sum that may have no terms
        is_tame = all_of(function("isfinite", args[1]), truth(args[1]))
        # A quotient's slope is made of the result, so the sum itself need not be saved.
        tests[1] = any_of(truth(known(node) if node.op == "div0" else args[0]), is_tame)
    if node.op == "mul":
        found = [_met_with(arg, slope) for arg, slope in zip(node.args, found, strict=True)]
    return [
        (arg, t, slope) for arg, t, slope in zip(node.args, tests, found, strict=True) if slope and arg.dtype is REAL
    ]


def _met_with(operand: Node, other: Node | None) -> Node | None:
    """Two tensors meet in the wider type, and so the wider one's gradient is not rounded to the other's."""
    if not (isinstance(operand, Load) and isinstance(other, Load) and len(operand.subscripts) > 1):
        return other
    return cast(other, float32) if operand.tensor.dtype is float32 and other.tensor.dtype.is_narrow_float else other


def _of_reduction(node: Reduce, known: Callable[[Node], Node]) -> tuple[Node, Node]:
    """Ties share a maximum's gradient, as in `torch.amax`."""
    if node.op == "sum":
        return known(node.opened.condition), _ONE
    is_top = partial(compare, "==", right=node)
    indices, condition, body = node.opened_with(fresh_names(node.bound))
    count = reduction("sum", indices, all_of(condition, is_top(body)), _ONE)
    return all_of(node.opened.condition, is_top(node.opened.body)), reciprocal(count)
