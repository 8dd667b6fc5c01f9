"""Sees a sum of products as a matmul: an axis belongs to its rows or its columns by which factors use it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tile_dsl.formulas.graph.arithmetic import factors
from tile_dsl.formulas.graph.formula import Formula
from tile_dsl.formulas.graph.nodes import REAL, Index, Load, Node, Reduce, conjuncts, elementwise, walk
from tile_dsl.ir.dtypes import DType, bfloat16, float16, float32, float64, int8, int32


class Side(NamedTuple):
    """An operand: the product of `parts` where all `tests` hold, and elsewhere 0."""

    parts: tuple[Node, ...]
    tests: tuple[Node, ...]

    @property
    def raw(self) -> Load | None:
        """The load, if that is all it is."""
        return self.parts[0] if len(self.parts) == 1 and isinstance(self.parts[0], Load) else None


def sides(body: Node, condition: Node, rows: Collection[Index], columns: Collection[Index]) -> tuple[Side, Side] | None:
    """A factor of neither goes to the side that is computed anyway. A test of neither masks both."""
    parts, tests = list(factors(body) if body.dtype is REAL else bytes_multiplied(body)), conjuncts(condition)
    if any(not node.uses.isdisjoint(rows) and not node.uses.isdisjoint(columns) for node in (*parts, *tests)):
        return None
    left, right = ([part for part in parts if not part.uses.isdisjoint(own)] for own in (rows, columns))
    if not left or not right:
        return None
    neither = [part for part in parts if part not in left + right]
    is_raw = [len(own) == 1 and isinstance(own[0], Load) for own in (left, right)]
    (right if is_raw == [True, False] else left).extend(neither)
    first, second = (tuple(test for test in tests if test.uses.isdisjoint(other)) for other in (columns, rows))
    return Side(tuple(left), first), Side(tuple(right), second)


def bytes_multiplied(body: Node) -> tuple[Node, ...]:
    """The two int8 loads whose product it is, which tensor cores sum as int32 just as a loop would; or nothing."""
    are_bytes = all(isinstance(arg, Load) and arg.tensor.dtype is int8 for arg in body.args)
    return body.args if body.op == "*" and body.dtype is int32 and len(body.args) == 2 and are_bytes else ()


def sides_of(node: Node, rows: Collection[Index], columns: Collection[Index]) -> tuple[Side, Side] | None:
    if not isinstance(node, Reduce) or node.op != "sum":
        return None
    indices, condition, body = node.opened
    return sides(body, condition, set(rows) - set(indices), set(columns) - set(indices))


def inner_matmuls(node: Reduce, indices: Collection[Index]) -> list[tuple[Side, Side]]:
    """Those inside `node`, whose rows are among `indices` and whose columns are its own."""
    found = (sides_of(inner, indices, node.opened.indices) for inner in walk(node.opened[1:]))
    return [pair for pair in found if pair]


def addends(roots: Sequence[Node]) -> dict[Reduce, Reduce]:
    """Sums that are only added to another of the same loop, and so can use its accumulator; each with that other."""
    nodes, found = list(walk(roots)), dict[Reduce, Reduce]()
    readers = Counter([*roots, *(child for node in nodes for child in node.children)])

    def terms(node: Node) -> list[Node]:
        own = (arg for arg in node.args if readers[arg] == 1)
        return [term for arg in own for term in terms(arg)] if node.op == "add" else [node]

    for node in nodes:
        sums = [term for term in terms(node) if isinstance(term, Reduce) and term.op == "sum"]
        for term in sums:
            lead = next(s for s in sums if (s.uses, s.opened.indices) == (term.uses, term.opened.indices))
            found |= {term: lead} if lead is not term else {}
    return found


def operand_type(pair: tuple[Side, Side], formula: Formula) -> DType:
    """Two tensors meet in the wider type, and a computed factor is rounded to a 16-bit tensor's.

    Two computed factors are rounded only where all is bfloat16, which has the range of float32.
    """
    if pair[0].parts[0].dtype is not REAL:
        return int8
    tensors = [side.raw.tensor for side in pair if side.raw and side.raw.tensor.dtype.is_float]
    claims = [tensor.dtype for tensor in tensors if tensor.name in formula.given or tensor.dtype.is_narrow_float]
    wide = {dtype for dtype in claims if dtype.bits > 8}
    if formula.is_wide:
        return float64
    integers = [side.parts[0].args[0] for side in pair if len(side.parts) == 1 and side.parts[0].op == "real"]
    if any(isinstance(each, Load) and each.tensor.dtype.bits > 8 for each in integers):
        return float32
    if not claims and not any(node.label is float32 for side in pair for node in elementwise(side.parts)):
        results = [tensor for tensor in formula.outputs if tensor.dtype.is_float and tensor.name in formula.given]
        wide = {bfloat16} if {tensor.dtype for tensor in formula.data + results} == {bfloat16} else wide
    return wide.pop() if len(wide) == 1 else float16 if len(claims) == 2 and not wide else float32
