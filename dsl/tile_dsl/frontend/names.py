"""Which names a piece of Python binds, and which of a name's assignments can reach one read."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_SCOPES = FUNCTIONS | COMPREHENSIONS | ast.ClassDef

_Reaching = dict[str, frozenset[ast.AST]]


def parameters(arguments: ast.arguments) -> list[ast.arg]:
    named = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    return [argument for argument in named if argument is not None]


def parameter_names(function: FUNCTIONS) -> set[str]:
    return {item.arg for item in parameters(function.args)}


def bound_by(*nodes: ast.AST) -> set[str]:
    names = set()
    for node in in_scope(nodes):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler) and node.name:
            names.add(node.name)
    return names


def in_scope(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """These and what is under them, in order, without going into what has a scope of its own."""
    pending = [*reversed(nodes)]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _SCOPES):
            pending += reversed([*ast.iter_child_nodes(node)])


def webs(function: ast.FunctionDef) -> dict[ast.AST, int]:
    """Numbers the assignments of each name, alike for those that one read may see. A parameter's number is 0.

    Both arms of a branch are traced in turn, so the first counts as reaching the second.
    """
    leaders: dict[ast.AST, ast.AST] = {}
    inner = (node for node in in_scope(function.body) if isinstance(node, FUNCTIONS | ast.ClassDef | ast.GeneratorExp))
    captured = {each.id for node in inner for each in ast.walk(node) if isinstance(each, ast.Name)}

    def leader(node: ast.AST) -> ast.AST:
        return node if leaders.setdefault(node, node) is node else leader(leaders[node])

    def merged(*states: _Reaching) -> _Reaching:
        return {name: frozenset().union(*(each.get(name, ()) for each in states)) for state in states for name in state}

    def step(node: ast.AST, state: _Reaching) -> _Reaching:
        names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
        for name in (each for each in names if isinstance(each.ctx, ast.Load) or isinstance(node, ast.AugAssign)):
            for each in (found := [*state.get(name.id, ())]):
                leaders[leader(each)] = leader(found[0])
        stores = [each for each in in_scope([node]) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]
        for store in stores:
            leader(store)
        return state | {name.id: frozenset(each for each in stores if each.id == name.id) for name in stores}

    def flow(block: Sequence[ast.stmt], state: _Reaching, jumps: list[_Reaching]) -> _Reaching:
        for node in block:
            if isinstance(node, ast.If):
                taken = flow(node.body, state := step(node.test, state), jumps)
                state = merged(taken, flow(node.orelse, merged(state, taken), jumps))
            elif isinstance(node, ast.For | ast.While):
                state = step(node.iter, state) if isinstance(node, ast.For) else state
                for _ in range(2):
                    ends = [state]
                    last = flow(node.body, step(node.target if isinstance(node, ast.For) else node.test, state), ends)
                    state = merged(last, *ends)
                state = merged(state, flow(node.orelse, state, jumps))
            elif isinstance(node, ast.With):
                for item in node.items:
                    state = step(item, state)
                state = flow(node.body, state, jumps)
            else:
                state = step(node, state)
                jumps += [state] * isinstance(node, ast.Break | ast.Continue)
        return state

    given = parameters(function.args)
    flow(function.body, {item.arg: frozenset({item}) for item in given}, [])
    numbers = {leader(item): 0 for item in given}
    stores = (node for node in list(leaders) if isinstance(node, ast.Name) and node.id not in captured)
    return {store: numbers.setdefault(leader(store), len(numbers) + 1) for store in stores}
