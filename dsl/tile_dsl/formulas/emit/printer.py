"""Spells nodes in the tile language."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.nodes import REAL, Load, Node
from tile_dsl.ir.dtypes import DType, boolean, float32, int64

Text = tuple[str, int]  # and how tightly it binds

_OR, AND, _NOT, COMPARISON, _BITS, _SUM, _PRODUCT, _SIGN, ATOM = range(9)
_INFIX = {
    **{
        "add": ("+", _SUM),
        "sub": ("-", _SUM),
        "mul": ("*", _PRODUCT),
        "div": ("/", _PRODUCT),
        "times": ("*", _PRODUCT),
    },
    **{op: (op, _PRODUCT) for op in ("//", "%")},
    **{op: (op, _BITS) for op in ("&", "|", "^", "<<", ">>")},
    **{op: (op, COMPARISON) for op in ("<", "<=", "==")},
    **{"and": ("and", AND), "or": ("or", _OR)},
}
_CALLS = {"where": "if_then_else", "least": "min", "greatest": "max", "fmin": "min", "fmax": "max"}


class Printer:
    """`special` may give the text of a node, such as a tile's element. `real` is the type of every float."""

    def __init__(
        self, real: DType, names: Mapping[Node, str], special: Callable[[Node], Text | None] = lambda _: None
    ) -> None:
        self.real, self.names, self.special = real, names, special

    def type_of(self, node: Node) -> DType:
        return self.real if node.dtype is REAL else node.dtype

    def __call__(self, node: Node, tightness: int = 0) -> str:
        text, own = self.special(node) or self.spelled(node)
        return text if own >= tightness else f"({text})"

    def widened(self, text: str, held: DType, node: Node) -> Text:
        return text if held is self.type_of(node) else f"T.{self.type_of(node)}({text})", ATOM

    def element(self, tensor: str, subscripts: tuple[Node, ...]) -> str:
        return f"{tensor}[{', '.join(map(self, subscripts)) or '()'}]"

    def spelled(self, node: Node) -> Text:
        op, args = node.op, node.args
        if isinstance(node, Load):
            return self.widened(self.element(node.tensor.name, node.subscripts), node.tensor.dtype, node)
        if op in _INFIX:
            sign, level = _INFIX[op]
            rest = _SUM if level == _BITS else level + 1
            first = self(args[0], level if level in (_SUM, _PRODUCT) else rest)
            first = f"T.int64({first})" if node.dtype is int64 and args[0].dtype is not int64 else first
            return f" {sign} ".join([first, *(self(arg, rest) for arg in args[1:])]), level
        match op:
            case "const":
                return self._constant(node.label)
            case "size" | "scalar":
                return self.names.get(node, node.label), ATOM
            case "+" | "*":
                return self._polynomial(node)
            case ">=0" | "==0":
                return self._comparison(op, args[0]), COMPARISON
            case "not":
                return f"not {self(args[0], COMPARISON + 1)}", _NOT
            case "neg":
                return f"-{self(args[0], ATOM)}", _SIGN
            case "real":
                return f"T.{self.real}({self(args[0])})", ATOM
            case "cast":
                return self.widened(f"T.{node.label}({self(args[0])})", node.label, node)
            case "mul0" | "div0":
                total, sign = self(args[0], _PRODUCT), "*" if op == "mul0" else "/"
                return f"T.if_then_else({total} == 0, {total}, {total} {sign} {self(args[1], _SIGN)})", ATOM
            case "max" | "min":
                return f"T.{op}({self(args[0])}, {self(args[1])}, nan_propagate=True)", ATOM
            case "power":
                return f"T.int64(T.pow(T.int64({self(args[0])}), {self(args[1])}))", ATOM
            case "rand":
                return self.widened(f"T.rand({self(args[0])}, {self(args[1])})", float32, node)
        return f"T.{_CALLS.get(op, op)}({', '.join(map(self, args))})", ATOM

    def _constant(self, value: float) -> Text:
        if isinstance(value, float) and math.isinf(value):
            return ("-" * (value < 0) + f"T.infinity(T.{self.real})"), _SIGN
        if isinstance(value, float) and (math.isnan(value) or self.real is not float32):
            return f"T.{self.real}({value!r})".replace("nan", 'float("nan")'), ATOM
        return repr(value), _SIGN if value < 0 else ATOM

    def _polynomial(self, node: Node) -> Text:
        """It starts with a positive term, since a subscript that starts with a minus would count from the end."""
        parts = []
        for atoms, c in integers.terms(node).items():
            level = _PRODUCT + 1 if len(atoms) > 1 or abs(c) > 1 else _PRODUCT
            texts = [text for _, text in sorted((atom.dtype is not int64, self(atom, level)) for atom in atoms)]
            if node.dtype is int64 and texts and integers.widest(atoms) is not int64:
                texts[0] = f"T.int64({texts[0]})"
            parts.append((c < 0, not atoms, " * ".join(texts + [str(abs(c))] * (abs(c) != 1 or not atoms))))
        parts.sort(key=lambda part: (*part[:2], -len(part[2]), part[2]))
        text = " ".join(f"{'-' if is_negative else '+'} {term}" for is_negative, _, term in parts)
        return text[2:] if text[0] == "+" else f"0 {text}", _SUM if parts[1:] or text[0] == "-" else _PRODUCT

    def _comparison(self, op: str, gap: Node) -> str:
        """Each side is a sum, so that neither overflows sooner than the user's did."""
        terms, sign = integers.terms(gap), "==" if op == "==0" else "<="
        if op == ">=0" and terms.get((), 0) < 0:
            terms, sign = terms | {(): terms[()] + 1}, "<"
        sides = {atoms: 1 if c > 0 else -1 for atoms, c in terms.items() if atoms or not gap.reads_memory}
        sides.setdefault((), -sum(set(sides.values())) or (1 if terms.get((), 0) > 0 else -1))  # alone, if it can be
        low, high = (
            integers.polynomial({atoms: c * side for atoms, c in terms.items() if sides[atoms] == side})
            for side in (-1, 1)
        )
        return f"{self(low, _BITS)} {sign} {self(high, _BITS)}"


def is_worth_a_name(node: Node) -> bool:
    return bool(node.args) and node.dtype is not boolean and node.op not in ("index", "+", "*", "held")
