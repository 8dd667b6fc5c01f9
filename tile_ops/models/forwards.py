"""Reads a simple `forward` as an FX graph, so that a layer is known by what it computes and not by its name.

The source is read, not traced: tracing would run its side effects, and take one arm of each branch for good.
"""

from __future__ import annotations

import ast
import inspect
import operator
import textwrap
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

from torch import fx

from tile_ops.models.patterns import Mismatch, require

_OPERATORS = {ast.Add: operator.add, ast.Mult: operator.mul, ast.Pow: operator.pow}


@cache
def syntax_of(function: Callable[..., Any]) -> ast.FunctionDef | None:
    """None if the source is not to be had. Decorators are looked through."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    return tree if isinstance(tree, ast.FunctionDef) else None


@cache
def read_form(owner: Any, pattern: Callable[[Any, fx.Node], Any]) -> Any:
    """What `pattern` makes of the result and the input of `owner.forward`. None if it raises `Mismatch`."""
    x = fx.Graph().placeholder("x")
    with suppress(Mismatch):
        result = _inline(owner, "forward", x, ())
        require(all(node.users or node is result for node in x.graph.nodes))  # else one is there for a side effect
        return pattern(result, x)


def _inline(owner: type, method: str, argument: Any, callers: tuple[str, ...]) -> Any:
    """Takes a method of one argument that is only assignments and a return."""
    function = inspect.getattr_static(owner, method)
    require(method not in callers and isinstance(function, FunctionType) and not hasattr(function, "__wrapped__"))
    tree, code = syntax_of(function), function.__code__
    if tree is None or tree.decorator_list or len(inspect.signature(function).parameters) != 2 or code.co_argcount != 2:
        raise Mismatch
    require(isinstance(argument, fx.Node))
    this, graph, values = code.co_varnames[0], argument.graph, {code.co_varnames[1]: argument}

    def add(op: str, target: Any, args: tuple[Any, ...] = (), named: Any = None) -> Any:
        """An expression that is written twice is one node. A child may have state, so each call of one counts."""
        same = (node for node in graph.nodes if (node.op, node.target, node.args) == (op, target, args))
        found = next((node for node in same if node.kwargs == (named or {}) and op != "call_module"), None)
        return found or graph.create_node(op, target, args, named, name="value")

    def read(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() as number)):
                return -number
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return add("call_function", _OPERATORS[type(op)], (read(left), read(right)))
            case ast.Name(name) if name in values:
                return values[name]
            case ast.Name(name) if name in code.co_names and isinstance(function.__globals__.get(name), ModuleType):
                return function.__globals__[name]
            case ast.Attribute(ast.Name(holder), name) if holder == this:
                return add("get_attr", name)
            case ast.Attribute(inner, name):
                found = read(inner)
                if isinstance(found, fx.Node):
                    return add("call_function", getattr, (found, name))
                return getattr(found, name, None)
            case ast.Call(ast.Attribute(ast.Name(holder), name), [passed], []) if holder == this:
                if hasattr(owner, name):
                    return _inline(owner, name, read(passed), (*callers, method))
                return add("call_module", name, (read(passed),))
            case ast.Call(ast.Attribute(inner, name), args, keywords):
                found, named = read(inner), {str(keyword.arg): read(keyword.value) for keyword in keywords}
                if isinstance(found, fx.Node):
                    return add("call_method", name, (found, *map(read, args)), named)
                if isinstance(found, ModuleType) and callable(getattr(found, name, None)):
                    return add("call_function", getattr(found, name), tuple(map(read, args)), named)
        raise Mismatch

    for statement in tree.body[ast.get_docstring(tree) is not None :]:
        match statement:
            case ast.Assign([ast.Name(name)], value) if name != this:
                values[name] = read(value)
            case ast.Return(ast.expr() as value):
                return read(value)
            case _:
                break
    raise Mismatch
