"""Makes the nodes that are not reductions, and simplifies them on the way."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import reduce

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.nodes import (
    FALSE,
    ONE,
    REAL,
    TRUE,
    ZERO,
    Index,
    Load,
    Node,
    Reduce,
    Tensor,
    canonical,
    closed,
    conjuncts,
    const,
    elementwise,
    is_const,
    make,
)
from tile_dsl.ir.dtypes import DType, boolean, int32, int64

Operand = Node | bool | int | float

NOTHING = const(-math.inf)
BITWISE = {"&": operator.and_, "|": operator.or_, "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift}
_CHOICES = ("neg", "abs", "max", "min", "fmax", "fmin", "where", "stored", "const", "scalar")  # they round nothing
_ROUNDINGS = ("floor", "ceil", "trunc", "round")
_CHEAP = ("add", "sub", "mul", "neg", "where", "real", "cast", "abs", "max", "min", "fmax", "fmin", "const", "scalar")


def as_node(value: Operand) -> Node:
    return value if isinstance(value, Node) else const(value)


def working_type(dtype: DType) -> DType:
    """What an element is computed in."""
    if dtype is boolean or dtype.is_float:
        return REAL if dtype.is_float else dtype
    return int64 if dtype.limits[1] > int32.limits[1] else int32


def zero(dtype: DType) -> Node:
    return const(0.0) if dtype.is_float else FALSE if dtype is boolean else ZERO


def load(tensor: Tensor, subscripts: Sequence[Node]) -> Node:
    if tensor.origin == "zeros" or ZERO in tensor.shape or any(s.op == "const" and s.label < 0 for s in subscripts):
        return zero(tensor.dtype)
    return make(Load, "load", (tensor, *subscripts), working_type(tensor.dtype))


def bounds_of(tensor: Tensor, subscripts: Sequence[Node]) -> Node:
    """Whether the element is inside its tensor."""
    tests = []
    for subscript, size in zip(subscripts, tensor.shape, strict=True):
        lengths = [arm for arm in integers.arms("greatest", size) if arm is not ZERO]
        tests += [compare("<=", 0, subscript), compare("<", subscript, lengths[0] if len(lengths) == 1 else size)]
    return all_of(*tests)


def real(value: Operand) -> Node:
    node = as_node(value)
    if node.dtype is REAL:
        return node
    if node.op == "cast" and node.label in (int32, int64) and node.args[0].op in _ROUNDINGS:
        return node.args[0]  # Python's integers hold any float
    if node.op == "power":
        return function("pow", *node.args)
    if node.op == "<<" and node.args[0] is ONE:
        return function("exp2", node.args[1])
    return const(float(node.label)) if node.op == "const" else make(Node, "real", (node,), REAL)


def number(value: Operand) -> Node:
    node = as_node(value)
    return where(node, ONE, ZERO) if node.dtype is boolean else node


def truth(value: Operand) -> Node:
    node = as_node(value)
    return node if node.dtype is boolean else negate(compare("==", node, ZERO))


def cast(value: Operand, dtype: DType) -> Node:
    """The value that an element of this type would hold."""
    node = as_node(value)
    if dtype is boolean:
        return truth(node)
    if dtype.is_integer and node.op == "pow" and all(arg.op == "real" for arg in node.args):
        node = make(Node, "power", tuple(number(arg.args[0]) for arg in node.args), int64)
    node = real(node) if dtype.is_float else number(node)
    is_held = node.op == "cast" and node.label is dtype or isinstance(node, Load) and node.tensor.dtype is dtype
    if is_held or (node.dtype is dtype and dtype.is_integer) or is_const(node, 0) and node.dtype is zero(dtype).dtype:
        return node
    return make(Node, "cast", (node,), working_type(dtype), dtype)


def _common(*values: Operand) -> list[Node]:
    nodes = [as_node(value) for value in values]
    return [real(node) if any(each.dtype is REAL for each in nodes) else number(node) for node in nodes]


def masked(node: Node, filler: Node) -> tuple[Node, Node]:
    """The condition outside which it is `filler`, and its value inside."""
    return (node.args[0], node.args[1]) if node.op == "where" and node.args[2] is filler else (TRUE, node)


def add(left: Operand, right: Operand) -> Node:
    a, b = _common(left, right)
    if a.dtype is not REAL:
        return integers.plus(a, b)
    if a.op == b.op == "const" or is_const(a, 0) or is_const(b, 0):
        return b if is_const(a, 0) else a if is_const(b, 0) else const(a.label + b.label)
    (first, a), (second, b) = masked(a, NOTHING), masked(b, NOTHING)
    if (first, second) != (TRUE, TRUE):  # a mask that is added becomes a condition, and then a loop's bound
        return where(all_of(first, second), add(a, b), NOTHING)
    return make(Node, "add", (a, b), REAL)


def subtract(left: Operand, right: Operand) -> Node:
    a, b = _common(left, right)
    if a.dtype is not REAL:
        return integers.minus(a, b)
    if b.op == "const":
        return add(a, -b.label)
    if b.op == "where" and const(math.inf) in b.args:
        return add(a, where(b.args[0], *map(negative, b.args[1:])))
    condition, a = masked(a, NOTHING)
    return where(condition, make(Node, "sub", (a, b), REAL), NOTHING)


def negative(value: Operand) -> Node:
    node = number(value)
    if node.dtype is not REAL:
        return integers.times(node, -1)
    return const(-node.label) if node.op == "const" else node.args[0] if node.op == "neg" else function("neg", node)


def multiply(left: Operand, right: Operand) -> Node:
    a, b = _common(left, right)
    if a.dtype is not REAL:
        return integers.times(a, b)
    if a.op == b.op == "const" or is_const(a, 1) or is_const(b, 1):
        return b if is_const(a, 1) else a if is_const(b, 1) else const(a.label * b.label)
    condition, inside = masked(a, NOTHING)
    if condition is not TRUE and is_positive(b):
        return where(condition, multiply(inside, b), NOTHING)
    return make(Node, "mul", (a, b), REAL)


def product(parts: Iterable[Node]) -> Node:
    """Those that vary least come first, so that they are multiplied least often. Weights are shared, and come next."""
    return reduce(
        multiply, sorted(parts, key=lambda part: (len(part.uses), part.op not in ("exp", "exp2"))), const(1.0)
    )


def divide(left: Operand, right: Operand) -> Node:
    a, b = real(left), real(right)
    if b.op == "const" and b.label and (a.op == "const" or math.frexp(b.label)[0] == 0.5):
        return const(a.label / b.label) if a.op == "const" else multiply(a, 1 / b.label)
    return make(Node, "div", (a, b), REAL)


def reciprocal(node: Node) -> Node:
    return divide(1.0, node)


def factors(node: Node, along: Collection[Index] | None = None) -> Iterator[Node]:
    """Those of a product or quotient. A part that uses none of the indices `along` is not taken apart."""
    if along is not None and node.uses.isdisjoint(along):
        yield node
    elif node.op == "mul":
        yield from (factor for arg in node.args for factor in factors(arg, along))
    elif node.op == "div" and not is_const(node.args[0], 1):
        yield from (*factors(node.args[0], along), reciprocal(node.args[1]))
    elif node.op == "neg":
        yield from (const(-1.0), *factors(node.args[0], along))
    else:
        yield node


def is_positive(node: Node) -> bool:
    """And finite, where that can be proved."""
    if node.op == "real":
        return node.args[0].dtype.is_integer and integers.is_nonnegative(integers.minus(node.args[0], 1))
    if node.op in ("mul", "div", "sqrt", "rsqrt"):
        return all(map(is_positive, node.args))
    return node.op == "const" and 0 < node.label < math.inf


def function(name: str, *values: Operand) -> Node:
    """One of floats, by its name in the tile language."""
    args = [real(value) for value in values]
    if name in ("exp", "exp2"):
        condition, inside = masked(args[0], NOTHING)
        if condition is not TRUE:
            return where(condition, function(name, inside), 0.0)
    if name == "exp" and (normalised := _without_log_sum(args[0])):
        return divide(function("exp", normalised[0]), normalised[1])
    return make(Node, name, args, boolean if name in ("isnan", "isinf", "isfinite") else REAL)


def _without_log_sum(node: Node) -> tuple[Node, Node] | None:
    """`x` and `total`, of `x - log(total)`: a softmax that is written with a log-sum-exp."""
    if node.op != "sub":
        return None
    left, right = node.args
    for shift, term in (right.args, right.args[::-1]) if right.op == "add" else [(const(0.0), right)]:
        total = term.args[0] if term.op == "log" else None
        if isinstance(total, Reduce) and total.op == "sum" and total.args[1].op == "exp":
            exponent = subtract(left, shift)  # any but the sum's own could overflow by itself
            return (exponent, total) if canonical(exponent)[0] is canonical(total.opened.body.args[0])[0] else None
    return None


def extreme(op: str, left: Operand, right: Operand) -> Node:
    """The ops "max" and "min" pass NaN on, and "fmax" and "fmin" skip it."""
    a, b = _common(left, right)
    if a.dtype is not REAL:
        return integers.extreme("greatest" if op.endswith("max") else "least", a, b)
    neutral = {"max": -math.inf, "min": math.inf}.get(op, math.nan)
    return b if is_const(a, neutral) else a if is_const(b, neutral) else make(Node, op, (a, b), REAL)


def bitwise(op: str, left: Operand, right: Operand) -> Node:
    a, b = as_node(left), as_node(right)
    if a.dtype is b.dtype is boolean and op in ("&", "|", "^"):
        return all_of(a, b) if op == "&" else any_of(a, b) if op == "|" else where(a, negate(b), b)
    a, b = number(a), number(b)
    if a.op == b.op == "const" and (op not in ("<<", ">>") or b.label >= 0):
        return const(BITWISE[op](a.label, b.label))
    if op in ("<<", ">>") and b.op == "const" and b.label >= 0 and not a.reads_memory:
        return (integers.times if op == "<<" else integers.floordiv)(a, 1 << b.label)
    return make(Node, op, (a, b), integers.widest((a, b)))


def compare(op: str, left: Operand, right: Operand) -> Node:
    """By "<", "<=" or "=="."""
    a, b = _common(left, right)
    if a.dtype is not REAL:
        gap = integers.minus(b, a)
        if op == "==":
            return integers.equals_zero(gap)
        return all_of(*map(integers.at_least_zero, integers.arms("least", integers.minus(gap, int(op == "<")))))
    if a.op == b.op == "const":
        return const({"<": operator.lt, "<=": operator.le, "==": operator.eq}[op](a.label, b.label))
    return make(Node, op, _pinned(a, b) or (_pinned(b, a) or (b, a))[::-1], boolean)


def _pinned(term: Node, top: Node) -> tuple[Node, Node] | None:
    """A term that is computed twice may round differently, and then not equal its own maximum. So it is stored."""
    if not isinstance(top, Reduce) or top.op == "sum" or not is_inexact(term):
        return None
    indices, condition, body = top.opened
    inside, term = masked(term, top.initial)
    if canonical(term)[0] is not canonical(body)[0]:
        return None
    return where(inside, stored(term), top.initial), closed(top.op, indices, condition, stored(body), top.initial)


def is_expensive(node: Node) -> bool:
    return node.dtype is REAL and node.op not in (*_CHEAP, "load", "held") and not isinstance(node, Reduce)


def is_inexact(node: Node) -> bool:
    """Whether two kernels may compute other bits for it. A single operation of IEEE's gives the same in both."""
    steps = [each for each in elementwise([node]) if each.dtype is REAL and each.op not in (*_CHOICES, "load", "real")]
    return len(steps) > 1 or any(step.op not in ("add", "sub", "mul") for step in steps)


def stored(node: Node, dtype: DType | None = None, along: Sequence[Index] = ()) -> Node:
    """The same value, which the schedule must pass through memory: whole or rounded to `dtype`, with `along` last."""
    return make(Node, "stored", (node, *along), node.dtype, dtype)


def negate(condition: Node) -> Node:
    match condition.op:
        case "const":
            return const(not condition.label)
        case "not":
            return condition.args[0]
        case ">=0":
            return integers.at_least_zero(integers.minus(-1, condition.args[0]))
        case "and" | "or":
            return (any_of if condition.op == "and" else all_of)(*map(negate, condition.args))
    return make(Node, "not", (condition,), boolean)


def all_of(*conditions: Node) -> Node:
    parts = dict.fromkeys(part for condition in conditions for part in conjuncts(condition))
    if FALSE in parts or any(negate(part) in parts for part in parts if part.op != "or"):
        return FALSE
    return make(Node, "and", parts, boolean) if len(parts) > 1 else next(iter(parts), TRUE)


def any_of(*conditions: Node) -> Node:
    parts = dict.fromkeys(part for c in conditions for part in (c.args if c.op == "or" else (c,)) if part is not FALSE)
    if len(parts) < 2:
        return next(iter(parts), FALSE)
    if common := set.intersection(*(set(conjuncts(part)) for part in parts)):
        return all_of(*common, any_of(*(all_of(*set(conjuncts(part)) - common) for part in parts)))
    if TRUE in parts or any(all(negate(each) in parts for each in conjuncts(part)) for part in parts):
        return TRUE
    return make(Node, "or", parts, boolean)


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    a, b = as_node(if_true), as_node(if_false)
    if a.dtype is b.dtype is boolean:
        return any_of(all_of(condition, a), all_of(negate(condition), b))
    a, b = _common(a, b)
    if condition.op == "const" or a is b:
        return a if condition is TRUE else b
    if a.op == "const" and (b.op != "const" or a is NOTHING or (a.label == 0 and b is not NOTHING)):  # a mask's filler
        condition, a, b = negate(condition), b, a
    inner, a = masked(a, b)
    return make(Node, "where", (all_of(condition, inner), a, b), REAL if a.dtype is REAL else integers.widest((a, b)))
