"""Generic walking and rewriting. Statements are handled through their fields, so back ends can add their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from operator import is_not
from typing import Any, TypeVar

from tile_dsl.ir.expr import Buffer, Expr, Load, Var
from tile_dsl.ir.stmt import Allocate, Atomic, Block, Break, Continue, If, Region, Stmt, Store

S = TypeVar("S", bound=Stmt)

_BLOCK_FIELDS = ("body", "orelse")
_BINDING_FIELDS = ("var", "vars", "previous", "blocks", "thread", "first", "end")


_OPERAND_FIELDS: dict[type, tuple[str, ...]] = {}


def _operands(stmt: Stmt) -> tuple[str, ...]:
    if (names := _OPERAND_FIELDS.get(type(stmt))) is None:
        others = (*_BLOCK_FIELDS, *_BINDING_FIELDS, "location")
        names = _OPERAND_FIELDS[type(stmt)] = tuple(field.name for field in fields(stmt) if field.name not in others)
    return names


def subexpressions(expr: Expr) -> Iterator[Expr]:
    """Each distinct node of `expr`, parents first."""
    seen: set[int] = set()
    stack = [expr]
    while stack:
        node = stack.pop()
        if id(node) not in seen:
            seen.add(id(node))
            yield node
            stack.extend(reversed(node.operands))


def variables(*exprs: Expr) -> set[Var]:
    return {node for expr in exprs for node in subexpressions(expr) if isinstance(node, Var)}


def loads(*exprs: Expr) -> list[Load]:
    return [node for expr in exprs for node in subexpressions(expr) if isinstance(node, Load)]


def rewrite(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Applies `rule` to every node, operands first."""
    return _rewrite(expr, rule, {})


def _rewrite(node: Expr, rule: Callable[[Expr], Expr], done: dict[int, Expr]) -> Expr:
    result = done.get(id(node))
    if result is None:
        result = node
        if old := node.operands:
            new = [_rewrite(operand, rule, done) for operand in old]
            if any(map(is_not, new, old)):
                result = node.with_operands(tuple(new))
        result = done[id(node)] = rule(result)
    return result


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    return rewrite(expr, lambda node: values.get(node, node) if isinstance(node, Var) else node) if values else expr


def leaves_loop(block: Block) -> bool:
    """Whether the block can break out of, or continue, a loop around it."""
    return any(
        isinstance(stmt, Break | Continue) or (isinstance(stmt, If) and leaves_loop(stmt.body + stmt.orelse))
        for stmt in block
    )


def child_blocks(stmt: Stmt) -> list[Block]:
    return [getattr(stmt, name) for name in _BLOCK_FIELDS if hasattr(stmt, name)]


def walk(block: Iterable[Stmt], but_inside: tuple[type[Stmt], ...] = ()) -> Iterator[Stmt]:
    """Every statement in source order, nested ones included."""
    for stmt in block:
        yield stmt
        for child in () if isinstance(stmt, but_inside) else child_blocks(stmt):
            yield from walk(child, but_inside)


def find_all(block: Iterable[Stmt], kind: type[S]) -> list[S]:
    return [stmt for stmt in walk(block) if isinstance(stmt, kind)]


def contains(block: Iterable[Stmt], *kinds: type[Stmt]) -> bool:
    return any(isinstance(stmt, kinds) for stmt in walk(block))


def allocated(block: Iterable[Stmt]) -> set[Buffer]:
    return {stmt.buffer for stmt in find_all(block, Allocate)}


def expressions(stmt: Stmt) -> list[Expr]:
    """The expressions that `stmt` itself evaluates: not those of nested statements, nor the variables it binds."""
    found: list[Expr] = []

    def collect(value: Any) -> None:
        if isinstance(value, Expr):
            found.append(value)
        elif isinstance(value, Region):
            collect(value.starts + value.limits)
        elif isinstance(value, tuple):
            for item in value:
                collect(item)

    for name in _operands(stmt):
        collect(getattr(stmt, name))
    return found


def nodes_of(stmt: Stmt) -> list[Expr]:
    return [node for expr in expressions(stmt) for node in subexpressions(expr)]


def loads_of(stmt: Stmt) -> list[Load]:
    return loads(*expressions(stmt))


def regions_of(stmt: Stmt) -> Iterator[Region]:
    return (value for name in _operands(stmt) if isinstance(value := getattr(stmt, name), Region))


def map_expressions(stmt: S, function: Callable[[Expr], Expr]) -> S:
    """`stmt` with `function` applied to each of its `expressions`."""

    def convert(value: Any) -> Any:
        if isinstance(value, Expr):
            return function(value)
        if isinstance(value, Region):
            return replace(value, starts=convert(value.starts), limits=convert(value.limits))
        return tuple(convert(item) for item in value) if isinstance(value, tuple) else value

    return replace(stmt, **{name: convert(getattr(stmt, name)) for name in _operands(stmt)})


def map_blocks(stmt: S, function: Callable[[Block], Block]) -> S:
    changes: dict[str, Any] = {name: function(getattr(stmt, name)) for name in _BLOCK_FIELDS if hasattr(stmt, name)}
    return replace(stmt, **changes) if changes else stmt


def transform(block: Iterable[Stmt], rule: Callable[[Stmt], Stmt | Iterable[Stmt]]) -> Block:
    """Replaces each statement by what `rule` gives for it, nested statements first."""
    result: list[Stmt] = []
    for stmt in block:
        new = rule(map_blocks(stmt, lambda child: transform(child, rule)))
        result.extend([new] if isinstance(new, Stmt) else new)
    return tuple(result)


def rewrite_statement(stmt: S, rule: Callable[[Expr], Expr]) -> S:
    return map_expressions(stmt, lambda expr: rewrite(expr, rule))


def substitute_statement(stmt: S, values: Mapping[Var, Expr]) -> S:
    return map_expressions(stmt, lambda expr: substitute(expr, values))


def rewrite_block(block: Iterable[Stmt], rule: Callable[[Expr], Expr]) -> Block:
    """Applies `rule` to every expression node in the block."""
    return transform(block, lambda stmt: rewrite_statement(stmt, rule))


def substitute_block(block: Iterable[Stmt], values: Mapping[Var, Expr]) -> Block:
    return transform(block, lambda stmt: substitute_statement(stmt, values))


def redirect(stmt: Stmt, buffers: Mapping[Buffer, Buffer]) -> Stmt:
    """`stmt`, but not those nested in it, with other buffers for the elements that it loads and stores."""

    def rule(node: Expr) -> Expr:
        return replace(node, buffer=buffers[node.buffer]) if isinstance(node, Load) and node.buffer in buffers else node

    stmt = rewrite_statement(stmt, rule)
    if isinstance(stmt, Store | Atomic) and stmt.buffer in buffers:
        return replace(stmt, buffer=buffers[stmt.buffer])
    return stmt


def used_variables(block: Iterable[Stmt]) -> set[Var]:
    return variables(*(expr for stmt in walk(block) for expr in expressions(stmt)))


def bound_variables(stmt: Stmt) -> tuple[Var, ...]:
    values = (getattr(stmt, name, None) for name in _BINDING_FIELDS)
    return tuple(var for value in values if value for var in (value if isinstance(value, tuple) else (value,)))


def inner_variables(block: Iterable[Stmt]) -> frozenset[Var]:
    """Those that the block binds, at any depth."""
    return frozenset(var for stmt in walk(block) for var in bound_variables(stmt))
