"""Rewrites the `forward` of an attention module: one call for its first projections, and a residual for its last."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from tile_ops.models.rewriting import child_called, mentions, statements, stores
from tile_ops.models.torch_nn.epilogues import project_adding, project_together

ROTARY, RESIDUAL = "apply_rotary_pos_emb", "_tile_residual"
HELPERS = {"_tile_adding": project_adding, "_tile_together": project_together}  # the globals that the new code names


class Fusions(NamedTuple):
    joined: tuple[str, ...]  # the projections of one input
    rotates: bool
    last: str | None  # the projection that takes the keyword `RESIDUAL`

    def __bool__(self) -> bool:
        return bool(self.joined or self.last)


def fuse_projections(tree: ast.FunctionDef, rotates_halves: bool) -> Fusions:
    return Fusions(*_join(tree.body, rotates_halves), _add_residual(tree))


def _add_residual(tree: ast.FunctionDef) -> str | None:
    match tree.body[-2:]:
        case [
            ast.Assign([ast.Name(name)], ast.Call(layer, [x], []) as call) as last,
            ast.Return(ast.Tuple([ast.Name(returned), *others])),
        ] if name == returned and not isinstance(x, ast.Starred) and not mentions(others, name):
            if child_called(call) and sum(isinstance(node, ast.Return) for node in ast.walk(tree)) == 1:
                tree.body[-2:-1] = statements(f"{name} = _tile_adding(LAYER, X, {RESIDUAL})", last, LAYER=layer, X=x)
                tree.args.kwonlyargs.append(ast.copy_location(ast.arg(RESIDUAL), last))
                tree.args.kw_defaults.append(ast.copy_location(ast.Constant(None), last))
                return child_called(call)
    return None


def _calls_in(node: ast.expr) -> Iterator[ast.Call]:
    """The calls of a child on a name that are sure to be made, as in `self.norm(self.q(x).view(shape))`."""
    match node:
        case ast.Call(_, [ast.Name()], []) if child_called(node):
            yield node
        case ast.Call(ast.Attribute(inner), arguments):
            for each in (inner, *arguments):
                yield from _calls_in(each)


def _join(body: list[ast.stmt], rotates_halves: bool) -> tuple[tuple[str, ...], bool]:
    by_input: dict[str, list[tuple[int, Any]]] = {}
    for at, stmt in enumerate(body):
        for call in _calls_in(stmt.value) if isinstance(stmt, ast.Assign) else ():
            by_input.setdefault(ast.unparse(call.args[0]), []).append((at, call))
    x, found = next(((x, found[:3]) for x, found in by_input.items() if len(found) >= 3), ("", []))
    if not found:
        return (), False
    first, between = found[0][0], body[found[0][0] : found[-1][0] + 1]
    if stores(between, x) or not all(isinstance(stmt, ast.Assign) for stmt in between):
        return (), False
    rotation = _rotation(body, found[:2]) if rotates_halves else None
    names = tuple(str(child_called(call)) for _, call in found)
    tables, shapes = rotation[1:] if rotation else ("None", "")
    if rotation:
        body[rotation[0]] = statements("if not _tile_rotated: OLD", body[rotation[0]], OLD=[body[rotation[0]]])[0]

    class Taking(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> Any:
            for index, (at, call) in enumerate(found):
                if call is node:
                    made: Any = statements(f"_tile_made[{index}] if _tile_made else OLD", body[at], OLD=node)[0]
                    return made.value
            return self.generic_visit(node)

    for stmt in between:
        Taking().visit(stmt)
    layers = ", ".join(f"self.{name}" for name in names)
    text = f"_tile_made, _tile_rotated = _tile_together(({layers}), {x}, {tables}, ({shapes}))"
    body[first:first] = statements(text, body[first])
    return names, rotation is not None


def _rotation(body: list[ast.stmt], found: list[tuple[int, Any]]) -> tuple[int, str, str] | None:
    """If queries and keys are only viewed as heads and then rotated: where, and the text of the tables and views."""
    first, names, views = found[0][0], [], []
    for at, call in found:
        match body[at]:
            case ast.Assign(
                [ast.Name(name)],
                ast.Call(
                    ast.Attribute(ast.Call(ast.Attribute(inner, "view" | "reshape"), sizes, []), "transpose"),
                    [ast.Constant(1), ast.Constant(2)],
                ),
            ) if inner is call:
                names.append(name)
                views.append(ast.Tuple(sizes))
            case _:
                return None
    for at, stmt in enumerate(body):
        match stmt:
            case ast.Assign(
                [ast.Tuple(targets)], ast.Call(ast.Name(function), [q, k, ast.Name(cos), ast.Name(sin)], [])
            ):
                between = body[first:at]
                is_direct = all(len(mentions(between, name)) == 1 for name in names)
                is_direct &= [ast.unparse(each) for each in (*targets, q, k)] == 2 * names
                tables = _tables(between, cos, sin)
                if function == ROTARY and is_direct and tables and all(_is_settled(view, between) for view in views):
                    return at, tables, "".join(f"{ast.unparse(view)}, " for view in views)
    return None


def _tables(between: list[ast.stmt], cos: str, sin: str) -> str | None:
    """An expression for the pair that holds before these statements."""
    uses = [stmt for stmt in between if mentions([stmt], cos) or mentions([stmt], sin)]
    match uses:
        case []:
            return f"({cos}, {sin})"
        case [ast.Assign([ast.Tuple([ast.Name(first), ast.Name(second)])], ast.Name(pair))]:
            return pair if (first, second) == (cos, sin) and not stores(between, pair) else None
    return None


def _is_settled(node: ast.expr, between: list[ast.stmt]) -> bool:
    """Whether it may be worked out before these statements."""
    return not any(
        isinstance(each, ast.Call) or (isinstance(each, ast.Name) and stores(between, each.id))
        for each in ast.walk(node)
    )
