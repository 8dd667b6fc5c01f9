"""What a formula's Python handles while it is traced: terms, tensors and series."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tile_dsl.formulas.graph import arithmetic, integers
from tile_dsl.formulas.graph.arithmetic import all_of, compare, function, negate, where
from tile_dsl.formulas.graph.formula import SHORT_WINDOW
from tile_dsl.formulas.graph.nodes import (
    REAL,
    TRUE,
    ZERO,
    Index,
    Node,
    const,
    fresh_names,
    is_static,
    make,
    new_index,
    renamed,
)
from tile_dsl.formulas.graph.rewriting import Rewrite, substitute
from tile_dsl.formulas.tracing.recorder import Recorder, Variable
from tile_dsl.frontend.values import ScalarType
from tile_dsl.ir.dtypes import DType, boolean, int64
from tile_dsl.ir.errors import TileError

recording: ContextVar[Recorder] = ContextVar("recording")

LONGEST_UNROLLED = 64  # iterations that Python itself steps through
_LONGEST_PRODUCT = 8  # that a power is written out as


def refuse(message: str, remedy: str) -> TileError:
    return recording.get().refuse(message, remedy)


def node_of(value: Any) -> Node:
    if isinstance(value, Term):
        return value.node
    if isinstance(value, View) and not value.shape:
        return node_of(value[()])
    if isinstance(value, Folded):
        return const(int(value))
    if isinstance(value, numbers.Real | np.bool_):
        return const(value.item() if isinstance(value, np.generic) else value)  # type: ignore[arg-type]
    if isinstance(value, torch.Tensor):
        raise refuse("A formula cannot read a torch tensor that it was not given.", "Pass it as an argument.")
    if isinstance(value, tuple) and len(value) == 1:
        raise refuse("A number is needed here, not a tuple of one.", "Loop over a single axis with `tile_range`.")
    what = f"`{value.variable.name}` with {len(value.shape)} axes left" if isinstance(value, View) else repr(value)
    raise refuse(f"A number is needed here, not {what}.", "A formula works on single elements: index every axis.")


def integer_of(value: Any, what: str) -> Node:
    node = arithmetic.number(node_of(value))
    if node.dtype is REAL:
        raise refuse(f"{what} must be an integer, not a float.", "Use `//`, or T.int32(x).")
    return node


class Folded(int):
    """What was worked out from a loop's index, and happens to be constant. It does not count from the end."""


def derived(result: Any, *operands: Any) -> Any:
    is_from_index = any(isinstance(each, Folded) or (isinstance(each, Term) and each.node.uses) for each in operands)
    return Folded(result) if type(result) is int and is_from_index else result


def value_of(node: Node, dtype: DType | None = None) -> Any:
    """A constant as Python's own."""
    return node.label if node.op == "const" else Term(node, dtype or node.dtype)


def lifted(make: Callable[..., Node]) -> Callable[..., Any]:
    """A function of nodes as one of Python's values."""
    return lambda *values: value_of(make(*map(node_of, values)))


def mapped(value: Any, visit: Rewrite) -> Any:
    if isinstance(value, tuple | list):
        items = [mapped(item, visit) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, View):
        return View(value.variable, tuple(map(visit, value.subscripts)))
    if isinstance(value, Series):
        ends = (end and visit(end) for end in (value.first, value.count))
        return Series([piece.rewritten(visit) for piece in value.pieces], *ends)
    return value_of(visit(value.node), value.held) if isinstance(value, Term) else value


def _floored(op: str, a: Node, b: Node) -> Node:
    if REAL not in (a.dtype, b.dtype):
        if b is ZERO and not recording.get().is_unreached:
            raise refuse("This divides by zero.", "Check the value that the divisor is computed from.")
        return (integers.floordiv if op == "//" else integers.mod)(arithmetic.number(a), arithmetic.number(b))
    rest = function("fmod", a, b)
    is_past = where(compare("<", b, 0), compare("<", 0, rest), compare("<", rest, 0))
    if op == "%":
        return where(is_past, arithmetic.add(rest, b), rest)
    return arithmetic.subtract(function("round", arithmetic.divide(arithmetic.subtract(a, rest), b)), is_past)


def power(base: Node, exponent: Node) -> Node:
    if exponent.op == "const" and exponent.label in range(-_LONGEST_PRODUCT, _LONGEST_PRODUCT + 1):
        result = const(1.0 if exponent.dtype is REAL else 1)
        for _ in range(int(abs(exponent.label))):
            result = arithmetic.multiply(result, base)
        return arithmetic.reciprocal(result) if exponent.label < 0 else result
    if exponent.op == "const" and abs(exponent.label) == 0.5:
        return function("sqrt" if exponent.label > 0 else "rsqrt", base)
    if base.dtype.is_integer and exponent.dtype.is_integer and integers.is_nonnegative(exponent):
        if base.op == exponent.op == "const":
            return const(base.label**exponent.label)
        return (
            arithmetic.bitwise("<<", 1, exponent) if base is const(2) else make(Node, "power", (base, exponent), int64)
        )
    return function("exp2", exponent) if base.op == "const" and base.label == 2 else function("pow", base, exponent)


def _bitwise(op: str, a: Node, b: Node) -> Node:
    if REAL in (a.dtype, b.dtype):
        raise refuse(f"`{op}` takes integers, not floats.", "Convert with T.int32(x).")
    return arithmetic.bitwise(op, a, b)


def magnitude(node: Node) -> Node:
    if node.dtype is REAL:
        return function("abs", node)
    return integers.extreme("greatest", arithmetic.number(node), arithmetic.negative(node))


def _both_ways(make: Callable[[Node, Node], Node]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lifted(make), lifted(lambda a, b: make(b, a))


class Arithmetic:
    """Python's operators, for whatever `node_of` takes."""

    __array_ufunc__ = None  # so that NumPy's scalars defer to the reflected operators

    __add__, __radd__ = _both_ways(arithmetic.add)
    __sub__, __rsub__ = _both_ways(arithmetic.subtract)
    __mul__, __rmul__ = _both_ways(arithmetic.multiply)
    __truediv__, __rtruediv__ = _both_ways(arithmetic.divide)
    __floordiv__, __rfloordiv__ = _both_ways(partial(_floored, "//"))
    __mod__, __rmod__ = _both_ways(partial(_floored, "%"))
    __pow__, __rpow__ = _both_ways(power)
    __and__, __rand__ = _both_ways(partial(_bitwise, "&"))
    __or__, __ror__ = _both_ways(partial(_bitwise, "|"))
    __xor__, __rxor__ = _both_ways(partial(_bitwise, "^"))
    __lshift__, __rlshift__ = _both_ways(partial(_bitwise, "<<"))
    __rshift__, __rrshift__ = _both_ways(partial(_bitwise, ">>"))
    __lt__, __gt__ = _both_ways(partial(compare, "<"))
    __le__, __ge__ = _both_ways(partial(compare, "<="))
    __neg__, __pos__, __abs__ = lifted(arithmetic.negative), lifted(arithmetic.number), lifted(magnitude)
    __invert__ = lifted(lambda x: negate(x) if x.dtype is boolean else _bitwise("^", x, const(-1)))

    def __eq__(self, other: object) -> Any:
        is_number = isinstance(other, Arithmetic | numbers.Real)
        return value_of(compare("==", node_of(self), node_of(other))) if is_number else NotImplemented

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else value_of(negate(node_of(equal)))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other


class Term(Arithmetic):
    """A number known only at run time. Where Python needs a size's value, the trace is tied to that."""

    def __init__(self, node: Node, held: DType) -> None:
        self.node, self.held = node, held

    @property
    def dtype(self) -> ScalarType:
        return ScalarType(self.held)

    def _known(self, convert: Callable[[Any], Any], need: str) -> Any:
        if not is_static(self.node):
            remedy = "Use the functions of T and Python's operators, or a helper that has its source in a file."
            raise refuse(f"This value is known only at run time, but Python needs {need} now.", remedy)
        return recording.get().sizes.ask(convert, self.node)

    def __bool__(self) -> bool:
        return bool(Term(arithmetic.truth(self.node), boolean)._known(bool, "its truth"))

    def __index__(self) -> int:
        return int(Term(integer_of(self, "This"), self.held)._known(int, "a plain integer"))

    def __float__(self) -> float:
        return float(self._known(float, "a plain number"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise refuse(f"An element is a plain number, and has no `{name}`.", "Use a function, as in `T.exp(x)`.")

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __repr__(self) -> str:
        return str(self._known(int, "")) if is_static(self.node) and self.held.is_integer else f"a {self.held} value"


@dataclass(frozen=True, eq=False)
class View(Arithmetic):
    """A tensor, with the first few of its axes perhaps already indexed."""

    variable: Variable
    subscripts: tuple[Node, ...] = ()

    __hash__ = object.__hash__

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(value_of, self.variable.shape[len(self.subscripts) :]))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> ScalarType:
        return ScalarType(self.variable.dtype)

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def numel(self) -> Any:
        return value_of(integers.times(*map(node_of, self.shape)))

    def at(self, key: Any) -> View:
        keys = list(key) if isinstance(key, tuple) else [key]
        while keys and isinstance(keys[-1], slice) and keys[-1] == slice(None):
            keys.pop()
        name, sizes = self.variable.name, self.variable.shape[len(self.subscripts) :]
        if len(keys) > len(sizes):
            message = (
                f"`{name}` has {len(self.variable.shape)} axes, but gets {len(self.subscripts) + len(keys)} indices."
            )
            raise refuse(message, f"Check the rank of `{name}`, and the order of the arguments.")
        if any(each is None or isinstance(each, slice | type(...)) for each in keys):
            raise refuse("A formula takes no slices.", "Loop over that axis with tile_range.")
        subscripts = [integer_of(each, "An index") for each in keys]
        for subscript, size in zip(subscripts, sizes, strict=False):
            if (
                subscript.uses
                and size is not ZERO
                and ZERO not in {index.stop for index in subscript.uses}
                and () in (terms := integers.terms(subscript))
                and max(terms.values()) < 0
            ):
                raise refuse("Only a negative Python constant counts from the end.", "Write `X[N - 1 - i]`.")
        wrapped = (
            integers.plus(s, size) if s.op == "const" and s.label < 0 and not isinstance(key, Folded) else s
            for key, s, size in zip(keys, subscripts, sizes, strict=False)
        )
        return View(self.variable, (*self.subscripts, *wrapped))

    def __getitem__(self, key: Any) -> Any:
        view = self.at(key)
        return (
            view if view.shape else value_of(recording.get().load(view.variable, view.subscripts), view.variable.dtype)
        )

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in _unrolled(self.shape[0]))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        remedy = "They have shape, ndim and dtype, and can be indexed. Reduce an axis as in `sum(X[i])`."
        raise refuse(f"A formula's tensors have no `{name}`.", remedy)


class Piece(NamedTuple):
    """A value for all `indices` that meet `condition`."""

    indices: tuple[Index, ...]
    condition: Node
    value: Any

    def rewritten(self, visit: Rewrite) -> Piece:
        indices: Any = tuple(map(visit, self.indices))
        return Piece(indices, visit(self.condition), mapped(self.value, visit))

    def fresh(self) -> Piece:
        names = fresh_names(self.indices)
        return self.rewritten(lambda node: renamed([node], names)[0])


class Series:
    """A range, or a comprehension over one. If it has one index and no filter, that runs from `first` for `count`."""

    def __init__(self, pieces: list[Piece], first: Node | None = None, count: Node | None = None) -> None:
        self.pieces, self.first, self.count = pieces, first, count
        self.is_generator = self.is_spent = False
        self.rebound: Callable[[], list[str]] = list  # the names that a generator reads, and that have changed since

    def use(self) -> list[Piece]:
        if self.is_spent:
            raise refuse("Python has used this generator up.", "Make it a list, with square brackets.")
        if names := self.rebound():
            raise refuse(
                f"`{names[0]}` has changed since this generator was made.", "Make it a list, or use it sooner."
            )
        self.is_spent = self.is_generator
        return [piece.fresh() for piece in self.pieces]

    def length(self) -> Node:
        if self.count is None:
            raise refuse("This needs one plain range, with no filter.", "Loop over the range, and index by hand.")
        return self.count

    def __getitem__(self, key: Any) -> Any:
        position, count, (piece,) = integer_of(key, "An index"), self.length(), self.pieces
        position = integers.plus(position, count if position.op == "const" and position.label < 0 else 0)
        index = integers.plus(self.first or ZERO, position)
        return mapped(piece.value, partial(substitute, values={piece.indices[0]: index}))

    def __iter__(self) -> Iterator[Any]:
        if not is_static(self.length()):
            raise refuse("Python cannot step through this range.", "Use it in a `for` loop or a comprehension.")
        return (self[position] for position in _unrolled(value_of(self.length())))


def _unrolled(count: Any) -> range:
    if len(positions := range(count)) > LONGEST_UNROLLED:
        remedy = "Reduce with `sum`, `max`, `min`, `any` or `all`. For a product, take `T.exp` of a sum of logs."
        raise refuse(f"Python would step through {len(positions)} values, one at a time.", remedy)
    return positions


def series_of(start: Node, stop: Node, step: int = 1, block_size: int | None = None) -> Series:
    count = integers.extreme(
        "greatest", integers.ceildiv(integers.times(integers.minus(stop, start), step // abs(step)), abs(step)), 0
    )
    firsts, stops = integers.arms("greatest", start), integers.arms("least", stop)
    widths = [(first, integers.minus(end, first)) for first in firsts for end in stops]
    # A short window, or a chunk of a longer axis, counts from its own start.
    own = [(first, width) for first, width in widths if is_static(width) and _slides(first, width)]
    if step != 1:
        index = new_index(ZERO, _hull(count, True), block_size)
        value, inside = integers.plus(start, integers.times(index, step)), compare("<", index, count)
        return Series([Piece((index,), inside, value_of(value))], ZERO, count)
    offset = own[0][0] if own else ZERO
    ends = (ZERO, own[0][1]) if own else (_hull(start, False), _hull(stop, True))
    index = new_index(*ends, block_size)
    value = integers.plus(offset, index)
    inside = all_of(compare("<=", start, value), compare("<", value, stop))
    return Series([Piece((index,), inside, value_of(value))], integers.minus(start, offset), count)


def _slides(first: Node, width: Node) -> bool:
    moving = [(atoms, c) for atoms, c in integers.terms(first).items() if any(atom.uses for atom in atoms)]
    is_chunk = all((len(atoms) > 1 or c != 1) and all(a.op != "//" or not a.uses for a in atoms) for atoms, c in moving)
    return bool(moving) and (is_chunk or first.reads_memory or (width.op == "const" and width.label <= SHORT_WINDOW))


def _hull(end: Node, is_stop: bool) -> Node:
    """An end that depends on other indices only through memory."""
    op = "least" if is_stop else "greatest"
    while True:
        moved = {arm: integers.bound(arm, is_stop) or arm for arm in integers.arms(op, end)}
        if steady := [arm for arm, wider in moved.items() if wider is arm]:
            return integers.extreme(op, *steady)
        end = integers.extreme(op, *moved.values())


def as_series(iterable: Any) -> Series | None:
    """None for what Python itself can step through."""
    if not isinstance(iterable, View):
        return iterable if isinstance(iterable, Series) else None
    if not iterable.shape:
        raise refuse(f"`{iterable.variable.name}` has no axis left to loop over.", "Use fewer indices.")
    positions = series_of(ZERO, node_of(iterable.shape[0]))
    return along(positions, iterable.__getitem__)


def along(series: Series, compute: Callable[[Any], Any]) -> Series:
    """`compute` of each of its values."""
    pieces = []
    for piece in series.use():
        with recording.get().loop(piece.indices, piece.condition):
            pieces.append(piece._replace(value=compute(piece.value)))
    return Series(pieces, series.first, series.count)


def pieces_of(iterable: Any) -> list[Piece]:
    series = as_series(iterable)
    return series.use() if series else [Piece((), TRUE, item) for item in iterable]


def chosen(condition: Node, if_true: Any, if_false: Any) -> Any:
    """Raises TypeError if the two are not numbers, or tuples of them."""
    if if_true is if_false:
        return if_true
    if isinstance(if_true, tuple) and isinstance(if_false, tuple) and len(if_true) == len(if_false):
        return tuple(map(partial(chosen, condition), if_true, if_false))
    if not all(
        isinstance(arm, Term | numbers.Real) or (isinstance(arm, View) and not arm.shape) for arm in (if_true, if_false)
    ):
        raise TypeError("a condition that is known only at run time can choose only between numbers")
    return value_of(where(condition, node_of(if_true), node_of(if_false)))
