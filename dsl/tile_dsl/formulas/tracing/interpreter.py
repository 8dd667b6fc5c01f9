"""Runs a formula's Python from its syntax tree, so that loops and branches on run-time values can be traced once."""

from __future__ import annotations

import ast
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from tile_dsl.formulas.graph.arithmetic import all_of, any_of, negate
from tile_dsl.formulas.graph.nodes import FALSE, TRUE, Node, is_static
from tile_dsl.formulas.tracing import declarations
from tile_dsl.formulas.tracing.functions import MEANINGS, ON_TERMS, cast, truth_of
from tile_dsl.formulas.tracing.recorder import CARRIED
from tile_dsl.formulas.tracing.scopes import Scope, Unusable, assigned_names, jumps, syntax_of
from tile_dsl.formulas.tracing.values import (
    Arithmetic,
    Piece,
    Series,
    Term,
    View,
    as_series,
    chosen,
    derived,
    node_of,
    pieces_of,
    recording,
    refuse,
    value_of,
)
from tile_dsl.frontend import source
from tile_dsl.frontend.macros import Macro
from tile_dsl.frontend.values import ScalarType
from tile_dsl.ir.dtypes import boolean
from tile_dsl.ir.errors import Location, TileError

_OPERATORS: dict[type, Callable[..., Any]] = {
    **{
        getattr(ast, name): getattr(operator, name.lower())
        for name in ["Add", "Sub", "Mod", "Pow", "LShift", "RShift", "FloorDiv"]
    },
    **{ast.Mult: operator.mul, ast.Div: operator.truediv, ast.MatMult: operator.matmul},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Is: operator.is_, ast.IsNot: operator.is_not},
}
_CHANGING_METHODS = ("append", "extend", "insert", "pop", "popitem", "remove", "clear", "update", "add", "setdefault")
_PYTHON_ERRORS = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError)
_MOST_STEPS, _DEEPEST_CALL = 200_000, 32
_IN_LOOP = Unusable("`{}` would carry a value from one iteration to the next.", CARRIED)
_AFTER_LOOP = Unusable("`{}` would carry a value out of a loop.", CARRIED)
_AFTER_BRANCH = Unusable("`{}` depends on a run-time condition, and is not a number on both sides.", "Set it on both.")


class _Jump(NamedTuple):
    kind: type[ast.stmt]
    value: Any = None


class Interpreter:
    def __init__(self) -> None:
        self._places: list[tuple[str, Any]] = []  # of the calls that are open, and then of what is being run
        self._makers: dict[int, tuple[object, Any]] = {}  # the region in which each list and dict was made
        self._steps = 0

    def locate(self) -> Location | None:
        location = None
        for file, node in self._places:
            location = replace(source.node_location(file, node), caller=location)
        return location

    def run(self, node: ast.FunctionDef | ast.Lambda, scope: Scope) -> Any:
        if len(self._places) > _DEEPEST_CALL:
            raise refuse(f"Calls are nested more than {_DEEPEST_CALL} deep.", "End the recursion on a constant.")
        self._places.append((scope.file, node))
        if isinstance(node, ast.Lambda):
            result = self._value(node.body, scope)
        else:
            result = (self._block(node.body, scope) or _Jump(ast.Return)).value
        self._places.pop()
        return result

    def _at(self, node: ast.AST, step: Callable[..., Any], *arguments: Any) -> Any:
        """Runs one step, so that whatever goes wrong names `node`."""
        outer, self._places[-1] = self._places[-1], (self._places[-1][0], node)
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise refuse("This formula unrolls into too many steps.", "Use tile_range for its long loops.")
        try:
            result = step(*arguments)
        except _PYTHON_ERRORS as error:
            if isinstance(error, TileError) or isinstance(self._places[-1][1], ast.Raise):
                raise
            if isinstance(error, ZeroDivisionError) and isinstance(node, ast.expr) and recording.get().is_unreached:
                self._places[-1] = outer
                return 0.0
            remedy = "A formula works on numbers and single elements, with Python's operators and the functions of T."
            raise refuse(f"{type(error).__name__}: {error}.", remedy) from error
        self._places[-1] = outer
        return result

    def _test(self, node: ast.expr, scope: Scope) -> Node:
        return self._truth(self._value(node, scope))

    def _truth(self, value: Any) -> Node:
        """Outside the loops, a test of sizes is settled now."""
        condition, recorder = truth_of(value), recording.get()
        if is_static(condition) and not recorder.regions:
            return TRUE if recorder.sizes.holds(condition) else FALSE
        return condition

    def _block(self, statements: Sequence[ast.stmt], scope: Scope) -> _Jump | None:
        for position, statement in enumerate(statements):
            if isinstance(statement, ast.If) and jumps(statement):  # what follows belongs to each arm
                rest = list(statements[position + 1 :])
                arms = statement.body + rest, statement.orelse + rest
                jump: _Jump | None = self._at(statement.test, self._branch, statement.test, *arms, scope)
                return jump
            if jump := self._at(statement, self._statement, statement, scope):
                return _Jump(*jump)
        return None

    def _statement(self, node: ast.stmt, scope: Scope) -> _Jump | None:
        match node:
            case ast.Expr(value):
                self._value(value, scope)
            case ast.Assign([ast.Subscript() as target], ast.BinOp(left, ast.Add(), right)) if _is_same(target, left):
                self._update(target, ast.Add(), right, scope)
            case ast.Assign(targets, value):
                result = self._value(value, scope)
                for each in targets:
                    self._assign(each, result, scope)
            case ast.AnnAssign(annotated, annotation, None):
                if isinstance(annotated, ast.Name) and isinstance(view := scope.names.get(annotated.id), View):
                    declarations.declare(view, self._value(annotation, scope), scope)
            case ast.AnnAssign(annotated, _, ast.expr() as value):
                self._assign(annotated, self._value(value, scope), scope)
            case ast.AugAssign(updated, op, value):
                self._update(updated, op, value, scope)
            case ast.If(test, body, otherwise):
                return self._branch(test, body, otherwise, scope)
            case ast.For():
                return self._loop(node, scope)
            case ast.While(test, body, []):
                while (condition := self._test(test, scope)) is TRUE:
                    if (jump := self._block(body, scope)) and jump.kind is not ast.Continue:
                        return jump if jump.kind is ast.Return else None
                if condition is not FALSE:
                    raise refuse("A formula cannot loop `while` a run-time condition holds.", CARRIED)
            case ast.FunctionDef():
                function = self._closure(node, scope)
                for decorator in reversed(node.decorator_list):
                    wrapper = self._value(decorator, scope)
                    function = function if getattr(wrapper, "__name__", "") == "macro" else self.call(wrapper, function)
                scope.names[node.name] = function
            case ast.Return(result):
                return _Jump(ast.Return, result and self._value(result, scope))
            case ast.Continue() | ast.Break():
                return _Jump(type(node))
            case ast.Assert(test, message):
                if not value_of(truth_of(self._value(test, scope))):
                    text = ast.unparse(test) if message is None else self._value(message, scope)
                    raise refuse(f"An assertion fails: {text}", "Check the arguments.")
            case ast.Raise(ast.expr() as error) if not recording.get().regions:
                raise self._value(error, scope)
            case ast.Import() | ast.ImportFrom():
                exec(compile(ast.Module([node], []), scope.file, "exec"), {}, scope.names)
            case _ if not isinstance(node, ast.Pass):
                raise refuse(f"`{ast.unparse(node).split()[0].rstrip(':')}` cannot be used here in a formula.", CARRIED)
        return None

    def _branch(self, test: ast.expr, body: list[ast.stmt], otherwise: list[ast.stmt], scope: Scope) -> _Jump | None:
        condition = self._test(test, scope)
        if condition.op == "const":
            return self._block(body if condition is TRUE else otherwise, scope)
        before, ends, outcomes = dict(scope.names), [], []
        for holds, arm in ((condition, body), (negate(condition), otherwise)):
            scope.names = dict(before)
            with recording.get().branch(holds):
                outcomes.append(self._block(arm, scope) or _Jump(ast.Continue))
            ends.append(scope.names)
        for name in ends[0].keys() | ends[1].keys():
            try:
                scope.names[name] = chosen(condition, ends[0][name], ends[1][name])
            except (KeyError, TypeError):
                scope.names[name] = _AFTER_BRANCH
        kinds = {outcome.kind for outcome in outcomes}
        if ast.Break in kinds or (
            ast.Return in kinds and len(kinds) > 1 and any(o.value is not None for o in outcomes)
        ):
            raise refuse("A loop cannot end, or only one side return, on a run-time condition.", CARRIED)
        if kinds == {ast.Continue}:
            return None
        return _Jump(ast.Return if len(kinds) == 1 else ast.If, chosen(condition, outcomes[0].value, outcomes[1].value))

    def _loop(self, node: ast.For, scope: Scope) -> _Jump | None:
        recorder, names = recording.get(), assigned_names([node.target, *node.body])
        for indices, condition, value in self._at(node.iter, pieces_of, self._value(node.iter, scope)):
            if indices or condition is not TRUE:
                scope.names |= dict.fromkeys(names, _IN_LOOP)
                with recorder.loop(indices, condition) if indices else recorder.branch(condition):
                    self._assign(node.target, value, scope)
                    jump = self._block(node.body, scope)
                scope.names |= dict.fromkeys(names, _AFTER_LOOP)
            else:
                self._assign(node.target, value, scope)
                jump = self._block(node.body, scope)
            if jump and jump.kind is not ast.Continue:
                if indices or condition is not TRUE or jump.kind is ast.If:
                    raise refuse("A formula's loop cannot end early.", "Bound its range, or use `continue`.")
                return jump if jump.kind is ast.Return else None
        return self._block(node.orelse, scope)

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                scope.names[name] = value
                if isinstance(value, View):
                    value.variable.name = value.variable.name or name
                elif isinstance(value, Term) and is_static(value.node) and name != "_":
                    recording.get().names.setdefault(value.node, name)
            case ast.Tuple(targets) | ast.List(targets):
                items = list(value)
                for at, each in enumerate(targets):
                    if isinstance(each, ast.Starred) and (end := len(items) - len(targets) + at + 1) >= at:
                        items[at:end] = [items[at:end]]
                if len(items) != len(targets):
                    message = f"There are {len(items)} values for the {len(targets)} names of `{ast.unparse(target)}`."
                    raise refuse(message, "If this is a shape, check the rank of that argument.")
                for each, item in zip(targets, items, strict=True):
                    self._assign(each.value if isinstance(each, ast.Starred) else each, item, scope)
            case ast.Subscript(owner, key):
                self._at(target, self._store, self._value(owner, scope), self._value(key, scope), value, "set")
            case _:
                raise refuse("A formula cannot change an object's attribute.", "Use a plain name.")

    def _store(self, owner: Any, key: Any, value: Any, kind: Any) -> None:
        if not isinstance(owner, View):
            self._check_own(owner)
            owner[key] = value
            return
        view = owner.at(key)
        if view.shape or (kind == "add" and view.variable.dtype is boolean):
            what = "Booleans cannot be added to." if not view.shape else f"This leaves {view.ndim} axes unindexed."
            raise refuse(what, "Store one number to one element.")
        recording.get().store(view.variable, view.subscripts, node_of(value), kind)

    def _update(self, target: ast.expr, op: ast.operator, operand: ast.expr, scope: Scope) -> None:
        if not isinstance(target, ast.Subscript):
            old = self._value(target, scope)
            if isinstance(old, View):
                raise refuse("A whole tensor cannot be updated.", "Index an element: `Y[i] += v`, or `Y[()] += v`.")
            result = _applied(op, old, self._value(operand, scope))
            if type(old) is type(result) is list:  # other names see the change
                self._check_own(old)
                old[:], result = result, old
            return self._assign(target, result, scope)
        owner, key = self._value(target.value, scope), self._value(target.slice, scope)
        if isinstance(owner, View) and isinstance(op, ast.Add | ast.Sub):
            value = self._value(operand, scope)
            if owner.variable.dtype.is_integer and node_of(value).dtype.is_float:  # the sum is truncated, not the term
                return self._store(owner, key, _OPERATORS[type(op)](owner[key], value), "set")
            return self._store(owner, key, value if isinstance(op, ast.Add) else -value, "add")
        return self._store(owner, key, _OPERATORS[type(op)](owner[key], self._value(operand, scope)), "set")

    def _made(self, container: Any) -> Any:
        self._makers[id(container)] = next(reversed(recording.get().regions), None), container
        return container

    def _check_own(self, container: Any) -> None:
        """A loop's body is traced once, so it may change only what it made."""
        regions = recording.get().regions
        if regions and self._makers.get(id(container), (None,))[0] is not regions[-1]:
            raise refuse("This changes a Python object from outside its loop or run-time branch.", CARRIED)

    def _value(self, node: ast.expr, scope: Scope) -> Any:
        return self._at(node, self._expression, node, scope)

    def _values(self, nodes: Sequence[ast.expr], scope: Scope) -> Iterator[Any]:
        for node in nodes:
            yield from self._value(node.value, scope) if isinstance(node, ast.Starred) else [self._value(node, scope)]

    def _expression(self, node: ast.expr, scope: Scope) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return scope[name]
            case ast.Attribute(owner, name):
                found = self._value(owner, scope)
                if name in _CHANGING_METHODS and isinstance(found, list | dict | set):
                    self._check_own(found)
                return getattr(found, name)
            case ast.Subscript(owner, key):
                return _item(self._value(owner, scope), self._value(key, scope))
            case ast.Slice(lower, upper, step):
                return slice(*(part and self._value(part, scope) for part in (lower, upper, step)))
            case ast.Tuple(items):
                return tuple(self._values(items, scope))
            case ast.List(items):
                return self._made(list(self._values(items, scope)))
            case ast.Set(items):
                members = list(self._values(items, scope))
                return self._made(members if _holds_terms(members) else list(dict.fromkeys(members)))
            case ast.Dict(keys, values) if None not in keys:
                return self._made(
                    {k and self._value(k, scope): self._value(v, scope) for k, v in zip(keys, values, strict=True)}
                )
            case ast.UnaryOp(ast.Not(), operand):
                return value_of(negate(self._test(operand, scope)))
            case ast.UnaryOp(unary, operand):
                return _applied(unary, self._value(operand, scope))
            case ast.BinOp(left, op, right):
                result = _applied(op, self._value(left, scope), self._value(right, scope))
                return self._made(result) if type(result) is list else result
            case ast.BoolOp(logical, operands):
                return self._logical(
                    isinstance(logical, ast.And), [functools.partial(self._value, o, scope) for o in operands]
                )
            case ast.Compare(left, ops, others):
                sides = [self._value(left, scope)]

                def link(op: ast.cmpop, other: ast.expr) -> Any:
                    sides.append(self._value(other, scope))
                    return _compared(op, *sides[-2:])

                return self._logical(True, [functools.partial(link, *pair) for pair in zip(ops, others, strict=True)])
            case ast.IfExp(test, body, otherwise):
                arms = (functools.partial(self._value, arm, scope) for arm in (body, otherwise))
                return self._either(self._test(test, scope), *arms)
            case ast.Lambda():
                return self._closure(node, scope)
            case ast.GeneratorExp():
                return self._generator(node, scope)
            case ast.ListComp(element, clauses):
                return self._comprehension(element, clauses, scope.inner())
            case ast.DictComp(key, element, clauses):
                pair = ast.copy_location(ast.Tuple([key, element], ast.Load()), node)
                return self._made(dict(self._comprehension(pair, clauses, scope.inner())))
            case ast.Call(callee, positional, named):
                function, arguments = self._value(callee, scope), list(self._values(positional, scope))
                keywords: dict[str, Any] = {}
                for keyword in named:
                    given = self._value(keyword.value, scope)
                    keywords.update(given if keyword.arg is None else {keyword.arg: given})
                return self.call(function, *arguments, **keywords)
            case ast.JoinedStr(parts):
                return "".join(
                    str(self._value(getattr(p, "value", p) if isinstance(p, ast.FormattedValue) else p, scope))
                    for p in parts
                )
        raise refuse("This kind of expression cannot be used in a formula.", "Write it with plain names and calls.")

    def _either(self, condition: Node, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        if condition.op == "const":
            return if_true() if condition is TRUE else if_false()
        with recording.get().branch(condition):
            first = if_true()
        with recording.get().branch(negate(condition)):
            return chosen(condition, first, if_false())

    def _logical(self, is_and: bool, operands: Sequence[Callable[[], Any]]) -> Any:
        first = operands[0]()
        if len(operands) == 1:
            return first
        condition, rest = self._truth(first), functools.partial(self._logical, is_and, operands[1:])
        settled = not is_and if isinstance(first, Term) and first.node.dtype is boolean else first
        return (
            self._either(condition, rest, lambda: settled) if is_and else self._either(condition, lambda: settled, rest)
        )

    def _generator(self, node: ast.GeneratorExp, scope: Scope) -> Any:
        """It is worked out now, where Python would wait until it is used. So what it reads must not change."""
        with recording.get().watching() as written:
            result = self._comprehension(node.elt, node.generators, scope.inner())
        if isinstance(result, Series):
            read = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
            read -= assigned_names(clause.target for clause in node.generators)
            before = {name: scope.names[name] for name in sorted(read & scope.names.keys())}
            result.is_generator = True
            result.rebound = lambda: [name for name, old in before.items() if scope.names[name] is not old] + written()
        return result

    def _comprehension(self, element: ast.expr, clauses: list[ast.comprehension], scope: Scope) -> Any:
        recorder, ranges = recording.get(), []

        def filtered(tests: list[ast.expr], rest: list[ast.comprehension]) -> list[Piece]:
            if not tests:
                return produce(rest) if rest else [Piece((), TRUE, self._value(element, scope))]
            if (condition := self._test(tests[0], scope)).op == "const":
                return filtered(tests[1:], rest) if condition is TRUE else []
            with recorder.branch(condition):
                return [p._replace(condition=all_of(condition, p.condition)) for p in filtered(tests[1:], rest)]

        def produce(remaining: list[ast.comprehension]) -> list[Piece]:
            clause, found = remaining[0], []
            iterable = self._value(clause.iter, scope)
            ranges.append(as_series(iterable))
            for indices, condition, value in self._at(clause.iter, pieces_of, ranges[-1] or iterable):
                self._assign(clause.target, value, scope)
                if not indices and condition is TRUE:
                    found += filtered(clause.ifs, remaining[1:])
                    continue
                with recorder.loop(indices, condition):
                    inner = filtered(clause.ifs, remaining[1:])
                found += [
                    Piece(indices + each.indices, all_of(condition, each.condition), each.value) for each in inner
                ]
            return found

        pieces = produce(clauses)
        if all(not piece.indices and piece.condition is TRUE for piece in pieces):
            return self._made([piece.value for piece in pieces])
        whole = ranges[0] if len(clauses) == 1 and not clauses[0].ifs else None
        return Series(pieces, whole.first, whole.count) if whole else Series(pieces)

    def _closure(self, node: ast.FunctionDef | ast.Lambda, scope: Scope) -> Callable[..., Any]:
        """A Python function with the same signature, which interprets the body."""
        given, kind = node.args, inspect.Parameter
        positional = [*given.posonlyargs, *given.args]
        defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults + given.kw_defaults
        values = [kind.empty if each is None else self._value(each, scope) for each in defaults]
        kinds = [kind.POSITIONAL_OR_KEYWORD] * len(positional) + [kind.KEYWORD_ONLY] * len(given.kwonlyargs)
        named = zip((*positional, *given.kwonlyargs), kinds, values, strict=True)
        parameters = [kind(item.arg, how, default=value) for item, how, value in named]
        parameters += [kind(given.vararg.arg, kind.VAR_POSITIONAL)] if given.vararg else []
        parameters += [kind(given.kwarg.arg, kind.VAR_KEYWORD)] if given.kwarg else []
        signature = inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))

        def closure(*arguments: Any, **keywords: Any) -> Any:
            return self._enter(node, scope.inner(), signature.bind(*arguments, **keywords))

        return closure

    def _enter(self, node: ast.FunctionDef | ast.Lambda, scope: Scope, bound: inspect.BoundArguments) -> Any:
        bound.apply_defaults()
        scope.names |= bound.arguments
        return self.run(node, scope)

    def call(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(function, ScalarType):
            (value,) = arguments
            return cast(value, function)
        if isinstance(function, functools.partial):
            return self.call(function.func, *function.args, *arguments, **function.keywords | keywords)
        if isinstance(function, MethodType):
            return self.call(function.__func__, function.__self__, *arguments, **keywords)
        if isinstance(function, Macro):
            return self.call(function._definition.function, *arguments, **keywords)
        if callable(function) and type(function).__hash__ is not None:
            has_terms = any(isinstance(argument, Arithmetic) for argument in arguments)
            meaning = (
                MEANINGS.get(function) or declarations.MEANINGS.get(function) or (has_terms and ON_TERMS.get(function))
            )
            if meaning:  # a function that it is passed must be interpreted too
                arguments = tuple(
                    functools.partial(self.call, a) if function is map and callable(a) else a for a in arguments
                )
                keywords = {k: functools.partial(self.call, v) if k == "key" else v for k, v in keywords.items()}
                result = derived(meaning(*arguments, **keywords), *arguments)
                return self._made(result) if type(result) is list else result
        if isinstance(function, FunctionType) and (node := syntax_of(function)):
            scope = Scope(function.__code__.co_filename, source.visible_names(function))
            return self._enter(
                node, scope, inspect.signature(function, follow_wrapped=False).bind(*arguments, **keywords)
            )
        method = inspect.getattr_static(type(function), "__call__", None)
        if isinstance(method, FunctionType) and syntax_of(method):
            return self.call(method, function, *arguments, **keywords)
        return _natively(function, arguments, keywords)


def _natively(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    module, name = str(getattr(function, "__module__", "")), getattr(function, "__name__", "this")
    if module.startswith(("tile_dsl.language", "tile_dsl.compat")):
        raise refuse(f"T.{name} belongs in a tile program, not in a formula.", "Leave it out, or use T.Kernel.")
    if module.startswith("torch") and any(isinstance(argument, View) for argument in arguments):
        raise refuse(f"torch.{name} cannot take a formula's tensor.", "Make tensors with T.empty, and index elements.")
    if module == "math" and any(isinstance(each, Term) and not is_static(each.node) for each in arguments):
        raise refuse(f"math.{name} cannot take a run-time value.", "Write it with the functions that T has.")
    if function is next and recording.get().regions:
        raise refuse("An iterator would carry a value from one iteration to the next.", CARRIED)
    try:
        return function(*arguments, **keywords)
    except TileError as error:
        error.location = error.location or recording.get().locate()
        raise


def _applied(op: ast.operator | ast.unaryop, *operands: Any) -> Any:
    return derived(_OPERATORS[type(op)](*operands), *operands)


def _is_same(target: ast.expr, other: ast.expr) -> bool:
    return ast.unparse(target) == ast.unparse(other)


def _item(owner: Any, key: Any) -> Any:
    """A run-time index chooses among a few numbers."""
    if isinstance(owner, torch.Tensor):
        return node_of(owner)  # which refuses it
    if isinstance(owner, tuple | list) and isinstance(key, Term) and not is_static(key.node):
        result = 0
        for position, item in enumerate(owner):
            result = chosen(node_of((key == position) | (key == position - len(owner))), item, result)
        return result
    return owner[key]


def _holds_terms(value: Any) -> bool:
    return isinstance(value, tuple | list) and any(isinstance(item, Term) for item in value)


def _compared(op: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(op, ast.Is | ast.IsNot):
        if _holds_terms((left, right)) and left is not None and right is not None:
            raise refuse("`is` cannot compare a run-time value with anything but None.", "Use `==`.")
        return _OPERATORS[type(op)](left, right)
    if not isinstance(op, ast.In | ast.NotIn):
        if isinstance(left, Series) or isinstance(right, Series):
            raise refuse("Whole ranges and lists cannot be compared.", "Write `all(a == b for a, b in zip(x, y))`.")
        return _OPERATORS[type(op)](left, right)
    if not isinstance(left, Term) and not isinstance(right, Series | View) and not _holds_terms(right):
        return (left in right) == isinstance(op, ast.In)
    found = MEANINGS[any](MEANINGS[map](lambda item: item == left, right))
    return found if isinstance(op, ast.In) else value_of(negate(any_of(node_of(found))))
