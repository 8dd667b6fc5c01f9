"""Reads a simple `forward` as an FX graph, so that a layer is known by what it computes and not by its name.

The source is read, not traced: tracing would run its side effects, and take one arm of each branch for good.
"""

from __future__ import annotations

import ast
import inspect
import operator
import re
import textwrap
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import combinations
from types import FunctionType, ModuleType
from typing import Any

from torch import fx

from tile_ops.compat.patches import Bindings
from tile_ops.models.patterns import Mismatch, require

_MOST_TESTS = 3
_SETS_UP = re.compile("init|reset|load")
_WRITES_WEIGHT = re.compile(r"\bself\.(\w+)\.weight(?:\.data)?\.(?!requires_grad)\w+_\(")
_OPERATORS = {ast.Add: operator.add, ast.Mult: operator.mul, ast.Pow: operator.pow, ast.MatMult: operator.matmul}
_OPERATORS |= {ast.FloorDiv: operator.floordiv}


@cache
def syntax_of(function: Callable[..., Any]) -> ast.FunctionDef | None:
    """None if the source is not to be had. Decorators are looked through."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    return tree if isinstance(tree, ast.FunctionDef) else None


@cache
def written_children(owner: type) -> set[str]:
    """Those whose weight a method changes in place, other than to initialise it. Gemma 3n clamps some in each step."""
    names = set()
    for name, method in vars(owner).items():
        may_write = isinstance(method, FunctionType) and "weight" in method.__code__.co_names
        if may_write and not _SETS_UP.search(name) and (tree := syntax_of(method)):
            names.update(_WRITES_WEIGHT.findall(ast.unparse(tree)))
    return names


def read_form(owner: Any, pattern: Callable[[Any, fx.Node], Any]) -> Any:
    """What `pattern` makes of the result and the input of `owner.forward`. None if it raises `Mismatch`."""
    return read_with_bindings(owner, pattern, owner.forward)[0]


@cache
def read_with_bindings(owner: Any, pattern: Callable[[Any, fx.Node], Any], forward: Any) -> tuple[Any, Bindings]:
    """The form, and the methods and the modules' functions that it rests on. Another `forward` is read anew."""
    return _read(owner, pattern, "forward", {})


def read_forms(owner: Any, pattern: Callable[[Any, fx.Node], Any], method: str) -> list[tuple[Any, ...]]:
    """For a method that tests attributes for None: those that are, those that are not, and the form."""
    return _read_forms(owner, pattern, method, getattr(owner, method, None))


@cache
def _read_forms(owner: Any, pattern: Callable[[Any, fx.Node], Any], method: str, function: Any) -> list[Any]:
    tree = syntax_of(function) if isinstance(function, FunctionType) else None
    tests = [_none_test(node.test) for node in (ast.walk(tree) if tree else ()) if isinstance(node, ast.If)]
    names, forms = sorted({test[1] for test in tests if test})[:_MOST_TESTS], []
    for absent in (each for count in range(len(names) + 1) for each in combinations(names, count)):
        present = tuple(name for name in names if name not in absent)
        forms.append((absent, present, _read(owner, pattern, method, {name: name in absent for name in names})[0]))
    return forms


def _none_test(test: ast.expr) -> tuple[str, str, bool] | None:
    """Of `holder.name is None`: those two, and True; with `is not`, False."""
    match test:
        case ast.Compare(ast.Attribute(ast.Name(holder), name), [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
            return holder, name, isinstance(op, ast.Is)
    return None


def _read(
    owner: Any, pattern: Callable[[Any, fx.Node], Any], method: str, is_none: dict[str, bool]
) -> tuple[Any, Bindings]:
    x, used = fx.Graph().placeholder("x"), list[Any]()
    with suppress(Mismatch):
        result = _inline(owner, method, x, (), is_none, used)
        require(all(node.users or node is result for node in x.graph.nodes))  # else one is there for a side effect
        return pattern(result, x), tuple(dict.fromkeys(used))
    return None, ()


def _inline(
    owner: type, method: str, argument: Any, callers: tuple[str, ...], is_none: dict[str, bool], used: list[Any]
) -> Any:
    """Takes a method of one argument that is only assignments, tests for None and returns. `used` gains bindings."""
    function = inspect.getattr_static(owner, method, None)
    require(method not in callers and isinstance(function, FunctionType) and not hasattr(function, "__wrapped__"))
    tree, code = syntax_of(function), function.__code__
    if tree is None or tree.decorator_list or len(inspect.signature(function).parameters) != 2 or code.co_argcount != 2:
        raise Mismatch
    require(isinstance(argument, fx.Node))
    used.append((owner, method, function))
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
            case ast.UnaryOp(ast.USub(), operand):
                return add("call_function", operator.neg, (read(operand),))
            case ast.Subscript(holder, key):
                return add("call_function", operator.getitem, (read(holder), read(key)))
            case ast.Tuple(items):
                return tuple(map(read, items))
            case ast.List(items):
                return list(map(read, items))
            case ast.Slice(start, stop, step):
                return slice(*(part and read(part) for part in (start, stop, step)))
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
                    return _inline(owner, name, read(passed), (*callers, method), is_none, used)
                return add("call_module", name, (read(passed),))
            case ast.Call(ast.Attribute(inner, name), args, keywords):
                found, named = read(inner), {str(keyword.arg): read(keyword.value) for keyword in keywords}
                if isinstance(found, fx.Node):
                    return add("call_method", name, (found, *map(read, args)), named)
                if isinstance(found, ModuleType) and callable(getattr(found, name, None)):
                    used.append((found, name, getattr(found, name)))
                    return add("call_function", getattr(found, name), tuple(map(read, args)), named)
        raise Mismatch

    waiting = tree.body[ast.get_docstring(tree) is not None :]
    while waiting:
        match waiting.pop(0):
            case ast.If(test, body, orelse) if (asked := _none_test(test)) and asked[0] == this and asked[1] in is_none:
                waiting[:0] = body if is_none[asked[1]] == asked[2] else orelse
            case ast.Assign([ast.Tuple([ast.Name(first), ast.Name(second)])], value) if this not in (first, second):
                pair = read(value)
                items = (
                    pair
                    if isinstance(pair, tuple)
                    else [add("call_function", operator.getitem, (pair, at)) for at in (0, 1)]
                )
                require(len(items) == 2)
                values[first], values[second] = items
            case ast.Assign([ast.Name(name)], value) if name != this:
                values[name] = read(value)
            case ast.Return(ast.expr() as value):
                return read(value)
            case _:
                break
    raise Mismatch
