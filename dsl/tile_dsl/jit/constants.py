"""A kernel's compile-time arguments as text, which keys its variants and travels inside exported graphs."""

from __future__ import annotations

import ast
import dataclasses
import enum
import functools
import itertools
import numbers
import operator
import uuid
from collections.abc import Callable, Mapping, Sequence
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from tile_dsl.compat import dynamo
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.values import ScalarType

FORMAT = "v1"
_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_DEEPEST = 8  # below this, and so in a cycle, parts of a constant compare by identity

# Values with no literal form, such as functions, stand in the text as tokens that only this process knows.
_PROCESS = uuid.uuid4().hex[:8]
_tokens: dict[Any, str] = {}
_objects: dict[str, Any] = {}
_tokens_by_id: dict[int, str] = {}  # of the values in `_objects`
_serials = itertools.count()


def serialise(value: Any) -> str:
    """Equal only for values that a trace cannot tell apart: 1, 1.0 and True differ.

    Dynamo traces this, and so specialises the graph on the value.
    """
    kind = type(value)
    if value is None or kind is str or kind is bool:
        return repr(value) if kind is not bool else "True" if value else "False"
    if kind is int or kind is torch.SymInt:
        return repr(operator.index(value))
    if kind is float or kind is torch.SymFloat:
        return repr(_specialised(value) if is_dynamo_compiling() else float(value))
    if kind is ScalarType:
        return f"T.{value.name}"
    if kind is torch.dtype:
        return str(value)
    if kind is list:
        return "[" + ",".join([serialise(item) for item in value]) + "]"
    if kind is tuple or kind is torch.Size:
        return "(" + "".join([serialise(item) + "," for item in value]) + ")"
    if kind is dict:
        return "{" + ",".join([serialise(key) + ":" + serialise(item) for key, item in value.items()]) + "}"
    if isinstance(value, np.generic):
        return serialise(value.item())
    if not is_dynamo_compiling():
        return _token(value)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return _named_tuple_token(kind, encode(list(value), {}))
    return _traced_token() or _untraced_token(value)


def _specialised(value: float) -> Any:
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import, but Dynamo has done that

    number = guard_scalar(value)
    return float(_traced_zero()) if number == 0 else number


@dynamo.constant_under_compile
def _named_tuple_token(kind: Any, items: str) -> str:
    return _token(kind._make(decode(items)[0]))


# These two are about their caller's `value`. As an argument it would reach them without its sign, or its fields.
@dynamo.constant_under_compile
def _traced_zero() -> str:
    return repr(dynamo.signed_zero("value"))


@dynamo.constant_under_compile
def _traced_token() -> str:
    return "".join(map(_token, dynamo.objects_in("value")))


def plain(value: Any) -> Any:
    """The value that its text stands for: NumPy's scalars become Python's, and containers are copied."""
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if type(value) is dict:
        return {plain(key): plain(item) for key, item in value.items()}
    return value.item() if isinstance(value, np.generic) else value


def literal(value: Any) -> str | None:
    """The text of a value that is alike in every process, or None."""
    items = [*value, *value.values()] if type(value) is dict else value if type(value) in (list, tuple) else None
    if items is not None:
        return serialise(value) if all(literal(item) for item in items) else None
    return (
        serialise(value) if value is None or type(value) in (bool, int, float, str, ScalarType, torch.dtype) else None
    )


def is_portable(text: str) -> bool:
    return f"object_{_PROCESS}_" not in text


def _token(value: Any) -> str:
    return _tokens_by_id.get(id(value)) or _token_by_value(value)


_untraced_token: Callable[[Any], str] = dynamo.untraced(_token)


def _token_by_value(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        raise refuse(
            "A tensor was passed for a compile-time parameter.",
            "In an eager-style kernel, annotate the parameter with T.Tensor(shape, dtype). "
            "A formula loops over tile_range, and annotates a 0-d tensor as in `gain: T.float32`. "
            "A factory takes only constants: pass tensors to the kernel that it returns.",
        )
    key = _exact(value)
    try:
        # With the value itself in the key, an object that has changed since it got its token no longer matches.
        token = _tokens.get((key, value))
    except TypeError:
        raise refuse(
            f"A {type(value).__name__} cannot be a compile-time argument, since it is not hashable.",
            "Pass numbers, strings, dtypes, functions, frozen dataclasses, or tuples, lists and dicts of them.",
        ) from None
    if token is None:
        token = f"object_{_PROCESS}_{next(_serials)}"
        _objects[token] = value
        _tokens[key, value] = _tokens_by_id[id(value)] = token
    return token


def _exact(value: Any, depth: int = 0) -> Any:
    """What `==` overlooks: types, signs of zero, and fields that it leaves out."""
    kind: Any = type(value)
    if kind in _ATOMS:
        return repr(value)
    form, slots = _form(kind)
    if form == "identity" or depth > _DEEPEST:
        return id(value)
    parts = [*value.items()] if form == "mapping" else [*value] if form == "items" else []
    parts += getattr(value, "__dict__", {}).values()
    parts += [getattr(value, name, None) for name in slots] if slots else ()
    if form == "opaque":
        parts.append(repr(value) if isinstance(value, numbers.Number | np.generic) or not parts else None)
    return kind, *[repr(part) if type(part) in _ATOMS else _exact(part, depth + 1) for part in parts]


@functools.lru_cache(maxsize=1024)
def _form(kind: Any) -> tuple[str, tuple[str, ...]]:
    """How the values of a class hold their contents, and the names of its slots."""
    members = [item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).values()]
    slots = tuple(item.__name__ for item in members if isinstance(item, MemberDescriptorType))
    if kind.__eq__ is object.__eq__ or issubclass(kind, enum.Enum | torch.Tensor | np.ndarray):
        return "identity", ()
    if issubclass(kind, tuple | list | set | frozenset | dict):
        return "mapping" if issubclass(kind, dict) else "items", slots
    return "fields" if dataclasses.is_dataclass(kind) else "opaque", slots


def encode(positional: Sequence[Any], named: Mapping[str, Any]) -> str:
    return joined(
        [serialise(value) for value in positional], list(named), [serialise(value) for value in named.values()]
    )


def joined(positional: list[str], names: Sequence[str], texts: list[str]) -> str:
    named = [name + "=" + text for name, text in zip(names, texts, strict=True)]
    return FORMAT + "(" + ",".join(positional + named) + ")"


def decode(text: str) -> tuple[list[Any], dict[str, Any]]:
    """The positional and named values in `v1(...)`. Nothing in the text is run."""
    try:
        call = ast.parse(text or f"{FORMAT}()", mode="eval").body
        if isinstance(call, ast.Call) and getattr(call.func, "id", None) == FORMAT:
            return [_value(item) for item in call.args], {str(item.arg): _value(item.value) for item in call.keywords}
    except (SyntaxError, ValueError, TypeError):
        pass
    raise refuse(
        f"Cannot read the constants {text!r}.",
        f'Write them as "{FORMAT}(name=value, ...)". A program exported by a newer tile_dsl needs that version.',
    )


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Attribute(value=ast.Name(id="T"), attr=name):
            return ScalarType(name)
        case ast.Attribute(value=ast.Name(id="torch"), attr=name) if isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        case ast.Name(id="inf" | "nan" as name):
            return float(name)
        case ast.Name(id=name) if name.startswith("object_"):
            if name not in _objects:
                raise refuse(
                    "A compile-time argument of this kernel is a Python object from another process.",
                    "To export a call, pass only numbers, strings, dtypes and containers of them as constants.",
                )
            return _objects[name]
        case ast.UnaryOp(op=ast.USub()):
            return -_value(node.operand)
        case ast.List() | ast.Tuple():
            items = [_value(item) for item in node.elts]
            return items if isinstance(node, ast.List) else tuple(items)
        case ast.Dict():
            return {_value(key): _value(item) for key, item in zip(node.keys, node.values, strict=True) if key}
    return ast.literal_eval(node)
