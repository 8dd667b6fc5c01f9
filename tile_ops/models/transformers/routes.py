"""Reads a model's source for the way from its head to its loss.

Deferred logits are right under any operator of torch. They are kept from code that cannot be read, which may hand them
to a kernel of its own, and from models that would compute them anyway.
"""

from __future__ import annotations

import ast
import builtins
import inspect
from collections import ChainMap
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from transformers.utils import ModelOutput

from tile_ops.models.forwards import syntax_of
from tile_ops.models.swapping import own_class
from tile_ops.models.transformers.steps import METHODS

_KEEPS = {*METHODS.values(), "to_tuple"}
_DESCRIBES = {"size", "dim", "numel", "is_contiguous"}
_DEEPEST = 8  # of calls


class Route(NamedTuple):
    path: tuple[str, ...]  # the names from the model to its head
    obstacle: str | None  # why the loss cannot be fused
    may_read: bool  # a branch that the model's settings choose reads the logits


def read_route(model: nn.Module, head: nn.Module) -> Route:
    path = tuple(next((name for name, module in model.named_modules() if module is head), "").split("."))
    reader = _Reader(head)
    reader.call(model, [], {})
    if not reader.calls_head:
        return Route(path, "no source that can be read calls the head", False)
    missing = None if reader.has_loss else "the logits do not go to a cross entropy"
    return Route(path, reader.obstacle or missing, reader.may_read)


class _Scope(NamedTuple):
    function: Any
    known: dict[str, Any]  # the objects of local names
    holders: set[str]  # the names that hold the logits, alone or in a tuple or an output


class _Reader:
    """Each method says whether its result holds the logits."""

    def __init__(self, head: nn.Module) -> None:
        self.head, self.depth, self.is_optional = head, 0, False
        self.calls_head = self.has_loss = self.may_read = False
        self.obstacle: str | None = None

    def call(self, callee: Any, args: list[bool], named: dict[str, bool]) -> bool | None:
        """None if it cannot be followed."""
        if callee is self.head:
            self.calls_head = True
            return True
        if isinstance(callee, nn.Module):
            kind = own_class(callee)
            if kind.__call__ is not nn.Module.__call__:  # as in a layer that can be checkpointed
                return None
            if kind.forward is nn.Sequential.forward and not any(args):
                return self.call(list(callee.children())[-1], [], {})
            callee = kind.forward.__get__(callee)
        owner = [callee.__self__] if inspect.ismethod(callee) else []
        function = inspect.unwrap(callee.__func__ if owner else callee)
        tree = syntax_of(function) if inspect.isfunction(function) and self.depth < _DEEPEST else None
        if tree is None:
            return None
        names = [argument.arg for argument in (*tree.args.posonlyargs, *tree.args.args)]
        holders = {name for name, holds in (*zip(names[len(owner) :], args, strict=False), *named.items()) if holds}
        if len(holders.intersection(names)) < sum((*args, *named.values())):
            return None
        known = dict(zip(names, owner, strict=False))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                known[name] = cell.cell_contents
        self.depth += 1
        returns = self.block(tree.body, _Scope(function, known, holders))
        self.depth -= 1
        return returns

    def block(self, statements: list[Any], scope: _Scope) -> bool:
        return any([self.statement(statement, scope) for statement in statements])

    def statement(self, node: ast.AST, scope: _Scope) -> bool:
        match node:
            case ast.Return(ast.expr() as value):
                return self.value(value, scope)
            case ast.Assign([*targets], value):
                self.assign(targets, value, scope)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self.assign([target], value, scope)
            case ast.AugAssign(target, _, value):
                if self.value(target, scope) | self.value(value, scope):
                    self.read(node)
            case ast.If(test, body, orelse):
                self.value(test, scope)
                outer = self.is_optional
                self.is_optional |= any(isinstance(part, ast.Name) and part.id == "self" for part in ast.walk(test))
                returns = self.block([*body, *orelse], scope)
                self.is_optional = outer
                return returns
            case ast.For(_, items) if self.value(items, scope):
                self.refuse(items)
            case ast.expr():
                self.value(node, scope)
            case _:
                return self.block(list(ast.iter_child_nodes(node)), scope)
        return False

    def assign(self, targets: list[ast.expr], value: ast.expr, scope: _Scope) -> None:
        holds = self.value(value, scope)
        for target in (part for each in targets for part in getattr(each, "elts", [each])):
            if isinstance(target, ast.Name):
                scope.known[target.id] = _resolve(value, scope)
                scope.holders.update([target.id] if holds else [])
            elif isinstance(target, ast.Subscript) and self.value(target.value, scope):
                self.read(target)
            elif holds:
                self.refuse(target)

    def value(self, node: ast.AST, scope: _Scope) -> bool:
        if isinstance(node, ast.Call):
            return self.result(node, scope)
        holds = any([self.value(part, scope) for part in ast.iter_child_nodes(node)])
        match node:
            case ast.Name(name):
                return name in scope.holders
            case ast.Attribute(_, name):
                return holds and (name.endswith("logits") or self.read(node, name in ("T", "mT", "data")))
            case ast.Compare(_, [ast.Is() | ast.IsNot()]):
                return False
            case ast.BinOp(_, ast.Add() | ast.Mult() | ast.Div()):
                return holds
            case ast.BinOp() | ast.UnaryOp() | ast.Compare():
                return self.read(node, holds)
        return holds

    def result(self, node: ast.Call, scope: _Scope) -> bool:
        args = [self.value(argument, scope) for argument in node.args]
        named = {str(keyword.arg): self.value(keyword.value, scope) for keyword in node.keywords}
        is_given = any((*args, *named.values()))
        if isinstance(node.func, ast.Attribute) and self.value(node.func.value, scope):
            return node.func.attr in _KEEPS or self.read(node.func, node.func.attr not in _DESCRIBES)
        callee = _resolve(node.func, scope)
        owner = getattr(callee, "__self__", callee)
        if not is_given:
            return isinstance(owner, nn.Module) and self.head in owner.modules() and bool(self.call(callee, [], {}))
        if callee is F.cross_entropy or type(callee) is nn.CrossEntropyLoss:
            self.has_loss = True
            return False
        if callee is tuple or (isinstance(callee, type) and issubclass(callee, ModelOutput)):
            return True
        if inspect.isroutine(callee) and callee in METHODS:
            return True
        if inspect.isroutine(callee) and any(getattr(home, callee.__name__, None) is callee for home in (torch, F)):
            return self.read(node.func)
        found = self.call(callee, args, named)
        return self.refuse(node.func) if found is None else found

    def read(self, node: ast.AST, happens: bool = True) -> bool:
        self.may_read |= happens
        return happens and not self.is_optional and self.refuse(node)

    def refuse(self, node: ast.AST) -> bool:
        self.obstacle = self.obstacle or f"the model does more to its logits, in `{ast.unparse(node)}`"
        return False


def _resolve(node: ast.expr, scope: _Scope) -> Any:
    """The object that an expression names, or None. Any of the model's losses stands as `F.cross_entropy`."""
    match node:
        case ast.Name(name):
            return ChainMap(scope.known, scope.function.__globals__, vars(builtins)).get(name)
        case ast.Attribute(ast.Name("self"), "loss_function"):  # which one it is, is checked at each call
            return F.cross_entropy
        case ast.Attribute(ast.Call(ast.Name("super"), []), name) if {"__class__", "self"} <= scope.known.keys():
            return getattr(super(scope.known["__class__"], scope.known["self"]), name, None)
        case ast.Attribute(inner, name):
            holder = _resolve(inner, scope)
            is_computed = inspect.isdatadescriptor(inspect.getattr_static(type(holder), name, None))
            return (
                getattr(holder, name, None) if isinstance(holder, (nn.Module, ModuleType)) and not is_computed else None
            )
        case ast.Call(callee) if _resolve(callee, scope) is nn.CrossEntropyLoss:
            return F.cross_entropy
    return None
