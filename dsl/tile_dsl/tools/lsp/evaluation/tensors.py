"""Makes up a tensor for a parameter, with the rank, sizes and dtype that the kernel's source suggests."""

from __future__ import annotations

import ast
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch

from tile_dsl.frontend.names import bound_by
from tile_dsl.frontend.scalar_types import find_dtype, torch_dtype
from tile_dsl.frontend.signature import last_name
from tile_dsl.tools.lsp.evaluation.names import read_by

_RANGES = ("tile_range", "range")
_ROW_TAKERS = ("zip", "sum", "max", "min", "any", "all")
_BITWISE = ast.BitAnd | ast.BitOr | ast.BitXor | ast.LShift | ast.RShift
_USES = ast.Subscript | ast.Call
_TAPS = 3
_DEPTH = 2  # of helpers that call helpers
_LEAST_RANK = 2  # of a tensor about which nothing is known


class Tensors:
    """`size_named` gives the value of a size from its name, and from the value that its use suggests, if any."""

    def __init__(
        self, function: ast.FunctionDef, tree: ast.Module, size_named: Callable[[str, int], int], floats: torch.dtype
    ) -> None:
        self._size_named, self._floats = size_named, floats
        helpers = {node.name: node for node in [*tree.body, *ast.walk(function)] if isinstance(node, ast.FunctionDef)}
        self._nodes = _with_calls_inlined(function, helpers, _DEPTH)
        self._declared: dict[tuple[str, int], ast.expr] = {}  # each axis's size, where the source spells it
        self._ranks: dict[str, int] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._bounds: dict[str, list[ast.expr]] = defaultdict(list)  # of each loop's index
        self._assigned: dict[str, ast.expr] = {}
        for node in self._nodes:
            match node:
                case ast.AnnAssign(ast.Name(name), annotation) | ast.arg(name, annotation):
                    self._annotate(name, annotation)
                case ast.Assign([target], value):
                    self._assign(target, value)
                case ast.For(target, values) | ast.comprehension(target, values):
                    self._loop(target, values)
        self._taps = {ast.unparse(bound) for index in self._shifting_indices() for bound in self._bounds[index]}

    def make(self, name: str) -> torch.Tensor:
        shape = [
            self._axis(name, axis, frozenset()) or self._size_named("", _TAPS * self._are_taps(name, axis))
            for axis in range(self._rank(name))
        ]
        return torch.empty(shape, dtype=self._dtypes.get(name) or self._dtype(name), device="meta")

    def _shifting_indices(self) -> set[str]:
        """Those of reductions that are added to another loop's index, as a filter's taps are."""
        reduced = bound_by(*(node.target for node in self._nodes if isinstance(node, ast.comprehension)))
        indices = (index for node in self._nodes if isinstance(node, ast.Subscript) for index in ast.walk(node.slice))
        sums = (node for node in indices if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub))
        return {getattr(node.right, "id", "") for node in sums if read_by(node.left) & self._bounds.keys()} & reduced

    def _are_taps(self, name: str, axis: int) -> bool:
        return f"{name}.shape[{axis}]" in self._taps

    def _annotate(self, name: str, annotation: ast.expr | None) -> None:
        parts = getattr(annotation, "args", None) or getattr(getattr(annotation, "slice", None), "elts", None)
        if parts and str(last_name(annotation)).endswith(("Tensor", "Buffer")):
            shape = self._assigned.get(getattr(parts[0], "id", ""), parts[0])
            if isinstance(shape, ast.Tuple | ast.List):
                self._unpack(name, shape.elts)
            if dtype := find_dtype(last_name(parts[-1]) or getattr(parts[-1], "value", None)):
                self._dtypes[name] = torch_dtype(dtype)

    def _unpack(self, name: str, sizes: list[ast.expr]) -> None:
        if not any(isinstance(size, ast.Starred) for size in sizes):
            self._ranks[name] = len(sizes)
            self._declared |= {(name, at): size for at, size in enumerate(sizes) if getattr(size, "id", "") != "_"}

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        match target, value:
            case ast.Tuple(targets), ast.Tuple(values):
                for pair in zip(targets, values, strict=False):
                    self._assign(*pair)
            case ast.Tuple(sizes), ast.Attribute(ast.Name(name), "shape"):
                self._unpack(name, sizes)
            case ast.Name(), _ if axis := _axis_asked(value):
                self._declared.setdefault(axis, target)
            case ast.Name(name), _:
                self._assigned[name] = value

    def _loop(self, target: ast.expr, values: ast.expr) -> None:
        values = self._assigned.get(getattr(values, "id", ""), values)
        if isinstance(values, ast.Call) and last_name(values) in (*_RANGES, "tile_grid"):
            bounds = values.args[:2][-1:] if last_name(values) in _RANGES else values.args
            indices = getattr(target, "elts", [target])
            if bounds and isinstance(bounds[0], ast.Starred):
                bounds = [ast.Subscript(bounds[0].value, ast.Constant(at)) for at in range(len(indices))]
            for index, bound in zip(indices, bounds, strict=False):
                self._bounds[getattr(index, "id", "")].append(bound)

    def _subscripts(self, name: str) -> Iterator[list[ast.expr | None]]:
        """None stands for an axis that is taken whole."""
        calls = (
            node for node in self._nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") in _ROW_TAKERS
        )
        rows = {row for call in calls for row in call.args if len(call.args) == 1 or last_name(call) == "zip"}
        for node in self._nodes:
            indices, owner = list[ast.expr | None]([None] * (node in rows)), node
            while isinstance(owner, ast.Subscript):
                indices, owner = [*getattr(owner.slice, "elts", [owner.slice]), *indices], owner.value
            if indices and getattr(owner, "id", None) == name:
                yield indices

    def _rank(self, name: str) -> int:
        asked = [axis[1] + 1 for node in self._nodes if (axis := _axis_asked(node)) and axis[0] == name]
        return self._ranks.get(name, max(map(len, self._subscripts(name)), default=max([_LEAST_RANK, *asked])))

    def _axis(self, name: str, axis: int, seen: frozenset[object]) -> int:
        """Its declared size, or else the longest loop that indexes it; 0 if neither is known."""
        if (name, axis) in seen:
            return 0
        if size := self._declared.get((name, axis)) or self._declared.get((name, axis - self._rank(name))):
            return self._size(size, seen | {(name, axis)})
        indices = [index for each in self._subscripts(name) for index in each[axis : axis + 1] if index]
        loops = (node for index in indices for node in _outside_subscripts(index) if last_name(node) in self._bounds)
        return max((self._size(node, seen | {(name, axis)}) for node in loops), default=0)

    def _size(self, node: ast.expr, seen: frozenset[object]) -> int:
        match node:
            case ast.Constant(int(size)):
                return size
            case ast.Name(name) if name in seen:
                return 0
            case ast.Name(name) if name in self._bounds:
                return max(self._size(bound, seen | {name}) for bound in self._bounds[name])
            case ast.Name(name):
                return (
                    name in self._assigned
                    and self._size(self._assigned[name], seen | {name})
                    or self._size_named(name, _TAPS * (name in self._taps))
                )
            case ast.BinOp(left, operator, right):
                a, b = self._size(left, seen), self._size(right, seen)
                with suppress(KeyError, ZeroDivisionError):
                    return {ast.Mult: int.__mul__, ast.FloorDiv: int.__floordiv__}[type(operator)](a, b)
                return max(a, b) if a else 0
        return self._axis(*axis, seen) if (axis := _axis_asked(node)) else 0

    def _dtype(self, name: str) -> torch.dtype:
        """Integers if its elements index, bound a loop, or are taken apart as bits."""
        pending: list[ast.expr] = [node.slice for node in self._nodes if isinstance(node, ast.Subscript)]
        for node in self._nodes:
            if isinstance(node, ast.Call) and last_name(node) in (*_RANGES, "tile_grid", "serial", "Pipelined"):
                pending += node.args
            elif isinstance(node, ast.BinOp) and isinstance(node.op, _BITWISE):
                pending += [each for each in (node.left, node.right) if not isinstance(each, ast.Compare)]
        seen = set()
        while pending:
            for part in _outside_subscripts(pending.pop()):
                if isinstance(part, ast.Subscript) and getattr(part.value, "id", None) == name:
                    return torch.int32
                if isinstance(part, ast.Name) and part.id in self._assigned and part.id not in seen:
                    seen.add(part.id)
                    pending.append(self._assigned[part.id])
        return self._floats


def _with_calls_inlined(root: ast.AST, helpers: dict[str, ast.FunctionDef], depth: int) -> list[ast.AST]:
    """Its nodes, and the subscripts and calls of the helpers that it calls, with arguments in place of parameters."""
    nodes = list(ast.walk(root))
    for call in [node for node in nodes if depth and isinstance(node, ast.Call)]:
        if helper := helpers.get(getattr(call.func, "id", "")):
            passed = dict(zip((item.arg for item in helper.args.args), call.args, strict=False))
            body = _Substitution(passed).visit(copy.deepcopy(helper))
            nodes += [node for node in _with_calls_inlined(body, helpers, depth - 1) if isinstance(node, _USES)]
    return nodes


class _Substitution(ast.NodeTransformer):
    def __init__(self, values: dict[str, ast.expr]) -> None:
        self._values = values

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._values.get(node.id, node)


def _axis_asked(node: ast.AST) -> tuple[str, int] | None:
    """The tensor and the axis of `X.shape[1]` or `X.size(1)`."""
    match node:
        case ast.Subscript(ast.Attribute(ast.Name(name), "shape"), axis) | ast.Call(
            ast.Attribute(ast.Name(name), "size"), [axis]
        ):
            with suppress(ValueError, TypeError):
                return name, int(ast.literal_eval(axis))
    return None


def _outside_subscripts(node: ast.expr) -> Iterator[ast.expr]:
    """The terms of an integer: not what indexes them, nor what a comparison or a search looks at."""
    yield node
    if not isinstance(node, ast.Subscript | ast.Compare | ast.Lambda | ast.GeneratorExp):
        for child in ast.iter_child_nodes(node):
            yield from _outside_subscripts(child) if isinstance(child, ast.expr) else ()
