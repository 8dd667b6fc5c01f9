"""Which names' buffers an expression of a function's source may stand for, through assignments and containers."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from tile_dsl.frontend.signature import last_name

_VIEWS = ("reshape", "view", "Tensor", "StridedTensor", "Buffer", "make_tensor", "address_of", "access_ptr")
_ANY: Any = object()  # a key that the source does not show
_MOST_KEYS = 4

Keys = tuple[Any, ...]


class Place(NamedTuple):
    """All that is in `name[keys[0]][keys[1]]...`."""

    name: str
    keys: Keys


class Aliases:
    """The bindings among `nodes`. Their order is ignored, except that a loop's body has that loop's own variables."""

    def __init__(self, nodes: list[ast.AST]) -> None:
        self._in_loop: dict[ast.Name, str] = {}
        self._bindings: list[tuple[str, ast.expr, Keys]] = []  # a name, and the part of an expression that it gets
        assignments = [
            (target, node.value) for node in nodes if isinstance(node, ast.Assign) for target in node.targets
        ]
        # To assign to a variable is to store a number.
        variables = {ast.unparse(target) for target, value in assignments if last_name(value) == "alloc_var"}
        for number, node in enumerate(nodes):  # outer loops come first
            if isinstance(node, ast.For | ast.comprehension):
                for target, keys in _targets(node.target, (_ANY,)):
                    self._bindings.append((target.id, node.iter, keys))
                    self._bindings.append((f"{target.id} {number}", node.iter, keys))
                    body = [inner for stmt in getattr(node, "body", ()) for inner in ast.walk(stmt)]
                    uses = [inner for inner in body if isinstance(inner, ast.Name) and inner.id == target.id]
                    self._in_loop |= dict.fromkeys(uses, f"{target.id} {number}")
        for pattern, value in assignments:
            for target, keys in _targets(pattern, ()):
                names = set() if target.id in variables else {target.id, self._in_loop.get(target, target.id)}
                self._bindings += [(name, value, keys) for name in names]

    def origins(self, places: set[Place]) -> set[Place]:
        """`places`, and all that they may be aliases of."""
        found, pending = set(places), list(places)
        while pending:
            name, keys = pending.pop()
            for bound, value, part in self._bindings:
                new = self.places(value, part + keys) - found if bound == name else set()
                found |= new
                pending += new
        return found

    def places(self, node: ast.AST | None, keys: Keys = ()) -> set[Place]:
        """What `node[keys[0]][keys[1]]...` may stand for."""
        keys = keys[:_MOST_KEYS]
        if isinstance(node, ast.Name):
            return {Place(self._in_loop.get(node, node.id), keys)}
        return {place for part in _parts(node, keys) for place in self.places(*part)}


def _targets(pattern: ast.expr, keys: Keys) -> Iterator[tuple[ast.Name, Keys]]:
    if isinstance(pattern, ast.Name):
        yield pattern, keys
    elif isinstance(pattern, ast.Tuple | ast.List):
        has_star = any(isinstance(item, ast.Starred) for item in pattern.elts)
        for position, item in enumerate(pattern.elts):
            if isinstance(item, ast.Starred):
                yield from _targets(item.value, (*keys, *[_ANY] * _MOST_KEYS))
            else:
                yield from _targets(item, (*keys, _ANY if has_star else position))


def _key(node: ast.expr | None) -> Any:
    try:
        key = ast.literal_eval(node) if node else _ANY
    except ValueError:
        return _ANY
    return key if isinstance(key, int | str) else _ANY


def _parts(node: ast.AST | None, keys: Keys) -> list[tuple[ast.expr, Keys]]:
    """The same place, in terms of the expressions inside `node`."""
    first, rest = keys[0] if keys else _ANY, keys[1:]
    match node:
        case ast.Subscript(slice=ast.Slice()):
            return [(node.value, (_ANY, *rest))]
        case ast.Subscript():
            return [(node.value, (_key(node.slice), *keys))]
        case ast.IfExp():
            return [(node.body, keys), (node.orelse, keys)]
        case ast.BoolOp():
            return [(value, keys) for value in node.values]
        case ast.Starred():
            return [(node.value, (_ANY, *keys))]
        case ast.Tuple(elts=[ast.Starred(value=value)]):
            return [(value, keys)]
        case ast.Tuple(elts=items) | ast.List(elts=items):
            is_known = isinstance(first, int) and not any(isinstance(item, ast.Starred) for item in items)
            return [(item, rest) for item in (items[first : first + 1 or None] if is_known else items)]
        case ast.ListComp() | ast.GeneratorExp():
            return [(node.elt, rest)]
        case ast.Dict():
            pairs = zip(map(_key, node.keys), node.values, strict=True)
            return [(value, rest) for key, value in pairs if _ANY in (first, key) or key == first]
        case ast.Attribute(attr="data"):
            return [(node.value, ())]
        case ast.Call() if last_name(node) in _VIEWS:
            arguments = (*node.args, *(keyword.value for keyword in node.keywords))
            return [(item, ()) for item in arguments if not isinstance(item, ast.Tuple | ast.List)]
        case ast.Call(func=ast.Name(id="reversed" | "list" | "tuple"), args=[inner]):
            return [(inner, (_ANY, *rest))]
        case ast.Call(func=ast.Attribute(value=inner, attr="values")):
            return [(inner, (_ANY, *rest))]
        case ast.Call(func=ast.Name(id="enumerate"), args=[inner, *_]):
            return [] if rest[:1] == (0,) else [(inner, (_ANY, *rest[1:]))]
        case ast.Call(func=ast.Attribute(value=inner, attr="items")):
            return [] if rest[:1] == (0,) else [(inner, (_ANY, *rest[1:]))]
        case ast.Call(func=ast.Name(id="zip")):
            return _parts(ast.Tuple(node.args, ast.Load()), (rest[0] if rest else _ANY, _ANY, *rest[1:]))
    return []
