"""Rewrites a function so that running it traces it: names and control flow go through a `Scope`."""

from __future__ import annotations
import __future__

import ast
import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any, NoReturn, TypeVar

from tile_dsl.frontend import source
from tile_dsl.frontend.names import COMPREHENSIONS, FUNCTIONS, bound_by, in_scope, parameter_names, parameters, webs
from tile_dsl.frontend.scalar_types import find_dtype
from tile_dsl.frontend.scope import Scope
from tile_dsl.ir.errors import ProgramError

N = TypeVar("N", ast.stmt, ast.expr)

_SCOPE, _NEW_SCOPE = "__tile__", "__tile_scope__"
_CHANGING_METHODS = ("append", "extend", "insert", "pop", "remove", "clear", "update", "add", "setdefault", "reverse")
_SHORT_CIRCUITING = ("if_then_else", "Select", "all", "any", "And", "Or")
LAUNCHES = ("Kernel", "ClusterKernel")
_REFUSED = {
    ast.Try: ("`try`", "Device code raises no exceptions; check with `if` or T.device_assert."),
    ast.Match: ("`match`", "Use `if` and `elif`."),
    ast.NamedExpr: ("`:=`", "Assign in a statement of its own."),
    ast.Yield: ("`yield`", "Return a tuple or a list."),
    ast.YieldFrom: ("`yield`", "Return a tuple or a list."),
    ast.Global: ("`global`", "Pass the value as an argument, and return the result."),
}


def rewrite(function: FunctionType, outer: Mapping[str, Any], carries_values: bool = False) -> FunctionType:
    """`outer` supplies the names that only annotations use, which Python may leave out of the closure."""
    code = function.__code__
    node = copy.deepcopy(source.definition(function))
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    new_scope = partial(Scope, cells.pop(_SCOPE).cell_contents if _SCOPE in cells else None)
    cells = {name: CellType(value) for name, value in outer.items()} | cells | {_NEW_SCOPE: CellType(new_scope)}
    _Rewriter(code.co_filename, node, cells).function(node, carries_values)
    wrapper = ast.parse(f"def enclosing({', '.join(cells)}): pass")
    assert isinstance(wrapper.body[0], ast.FunctionDef)
    wrapper.body[0].body = [node]
    flags = code.co_flags & __future__.annotations.compiler_flag
    module = compile(ast.fix_missing_locations(wrapper), code.co_filename, "exec", flags, dont_inherit=True)
    new = _inner_code(_inner_code(module))
    tree = source.module_tree(function)
    assert tree is not None
    source.pin(new, tree)
    new = new.replace(co_name=code.co_name)
    return FunctionType(new, function.__globals__, closure=tuple(cells[name] for name in new.co_freevars))


def _inner_code(code: CodeType) -> CodeType:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]


def _stored_names(*nodes: ast.AST) -> set[str]:
    found = (item for node in nodes for item in ast.walk(node))
    return {item.id for item in found if isinstance(item, ast.Name) and isinstance(item.ctx, ast.Store)}


def _at(new: N, place: ast.stmt | ast.expr | ast.arg) -> N:
    """Gives the new nodes under `new` the first line of `place`, where errors will point."""
    end = place.end_col_offset if place.end_lineno == place.lineno else 1000
    pending: list[ast.AST] = [new]
    while pending:
        node = pending.pop()
        if not hasattr(node, "lineno"):
            if isinstance(node, ast.stmt | ast.expr):
                node.lineno = node.end_lineno = place.lineno
                node.col_offset, node.end_col_offset = place.col_offset, end
            pending += ast.iter_child_nodes(node)
    return new


def _call(owner: str, method: str, *arguments: Any) -> ast.expr:
    operands = [argument if isinstance(argument, ast.expr) else ast.Constant(argument) for argument in arguments]
    return ast.Call(ast.Attribute(_load(owner), method, ast.Load()), operands, [])


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _set(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _begin() -> ast.stmt:
    return ast.Expr(_call(_SCOPE, "begin"))


def _deferred(value: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)


def _is_bare_return(node: ast.AST) -> bool:
    return isinstance(node, ast.Return) and getattr(node.value, "value", node.value) is None


def _returns_early(node: ast.stmt) -> bool:
    return _is_bare_return(node) or (isinstance(node, ast.If) and any(map(_returns_early, node.body + node.orelse)))


def _without_early_returns(block: list[ast.stmt]) -> list[ast.stmt]:
    """What follows `if c: return` moves into its `else`, so that `c` may be a run-time value."""
    for position, statement in enumerate(block):
        if _is_bare_return(statement):
            return block[:position]
        if isinstance(statement, ast.If) and _returns_early(statement):
            rest = block[position + 1 :]
            statement.body = _without_early_returns(statement.body + copy.deepcopy(rest))
            statement.orelse = _without_early_returns(statement.orelse + rest)
            return block[: position + 1]
    return block


def _calls(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == name


def _thread_returns_as_returns(block: list[ast.stmt]) -> list[ast.stmt]:
    for branch in block:
        if isinstance(branch, ast.If):
            branch.body, branch.orelse = map(_thread_returns_as_returns, (branch.body, branch.orelse))
    return [ast.Return() if isinstance(s, ast.Expr) and _calls(s.value, "thread_return") else s for s in block]


def _starts_negative(node: ast.expr) -> bool:
    while isinstance(node, ast.BinOp):
        node = node.left
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub | ast.Invert)


def _counts_back(key: ast.expr) -> bool:
    """As `[:-n]` and `[-n:]` do."""
    end = (key.upper or key.lower) if isinstance(key, ast.Slice) else None
    return isinstance(end, ast.UnaryOp) and isinstance(end.op, ast.USub)


def root_name(node: ast.expr) -> str | None:
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


class _Reads(ast.NodeTransformer):
    """Reports reads of the `tracked` names, also from inner scopes."""

    def __init__(self, tracked: set[str]) -> None:
        self.tracked = tracked

    @contextmanager
    def shadowing(self, names: Iterable[str]) -> Iterator[None]:
        before, self.tracked = self.tracked, self.tracked - set(names)
        yield
        self.tracked = before

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_read = isinstance(node.ctx, ast.Load) and node.id in self.tracked
        return _at(_call(_SCOPE, "read", node.id, node), node) if is_read else node

    def visit_defaults(self, node: FUNCTIONS) -> None:
        node.args.defaults = list(map(self.visit, node.args.defaults))
        node.args.kw_defaults = [each and self.visit(each) for each in node.args.kw_defaults]

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        self.visit_defaults(node)
        with self.shadowing(parameter_names(node)):
            node.body = self.visit(node.body)
        return node

    def visit_comprehension_owner(self, node: COMPREHENSIONS) -> ast.AST:
        first = node.generators[0]
        outermost, first.iter = self.visit(first.iter), ast.copy_location(ast.Constant(None), first.iter)
        with self.shadowing(_stored_names(*(generator.target for generator in node.generators))):
            self.generic_visit(node)
        first.iter = outermost
        return node

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_comprehension_owner

    def visit_definition(self, node: ast.FunctionDef | ast.ClassDef) -> list[ast.stmt]:
        """Its body stays plain Python. T.macro rewrites its own from the source."""
        declared = [each for each in in_scope(node.body) if isinstance(each, ast.Global | ast.Nonlocal)]
        shared = {name for each in declared if isinstance(each, ast.Nonlocal) for name in each.names}
        own = bound_by(*node.body) | {name for each in declared for name in each.names}
        if isinstance(node, ast.FunctionDef):
            self.visit_defaults(node)
            own |= parameter_names(node)
        inner = _Plain(self.tracked - (own - shared), shared & self.tracked)
        node.body = [new for statement in node.body for new in _listed(inner.visit(statement))]
        return [node]

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.ClassDef) -> list[ast.stmt]:
        return self.visit_definition(node)

    visit_ClassDef = visit_FunctionDef


class _Plain(_Reads):
    """For a nested function. What it assigns to a `shared` name is stored, if that is a variable."""

    def __init__(self, tracked: set[str], shared: set[str]) -> None:
        super().__init__(tracked)
        self.shared = shared

    def visit_assignment(self, node: ast.stmt) -> list[ast.AST]:
        names = sorted(bound_by(node) & self.shared)
        stores = (_at(_set(name, _call(_SCOPE, "rebound", name, _load(name))), node) for name in names)
        return [self.generic_visit(node), *stores]

    visit_Assign = visit_AugAssign = visit_assignment

    def visit_MatchValue(self, node: ast.pattern) -> ast.pattern:
        """A pattern cannot hold a call."""
        return node

    visit_MatchClass = visit_MatchMapping = visit_MatchValue


def _listed(new: Any) -> list[Any]:
    return new if isinstance(new, list) else [new]


class _Rewriter(_Reads):
    def __init__(self, file: str, node: ast.FunctionDef, captured: Iterable[str]) -> None:
        self.file = file
        self.parameters = [argument.arg for argument in parameters(node.args)]
        super().__init__({*self.parameters, *captured, *_stored_names(node)})
        self.webs: dict[ast.AST, int] = {}
        self.nonlocals: set[str] = set()
        self.loops: list[str] = []
        self.temporaries = 0

    def function(self, node: ast.FunctionDef, carries_values: bool) -> None:
        """The new function takes every parameter by position."""
        prologue = [_at(_set(_SCOPE, ast.Call(_load(_NEW_SCOPE), [], [])), node)]
        for argument in parameters(node.args):
            prologue.append(
                _at(_set(argument.arg, _call(_SCOPE, "parameter", argument.arg, _load(argument.arg))), argument)
            )
        node.body = _without_early_returns(node.body)
        self.webs = webs(node) if carries_values else {}
        node.body = prologue + self.block(node.body)
        node.args = ast.arguments([], [ast.arg(name) for name in self.parameters], None, [], [], None, [])
        # Under its own name, the wrapper would hide the global that a recursive macro calls.
        node.name, node.decorator_list, node.returns = "__traced__", [], None

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for statement in statements:
            result += [_at(item, statement) for item in _listed(self.visit(statement))]
        return result or [ast.Pass()]

    def visit(self, node: ast.AST) -> Any:
        if type(node) in _REFUSED:
            assert isinstance(node, ast.stmt | ast.expr)
            self.refuse(node, *_REFUSED[type(node)])
        new = super().visit(node)
        return _at(new, node) if isinstance(node, ast.expr) else new

    def refuse(self, node: ast.stmt | ast.expr, what: str, remedy: str) -> NoReturn:
        raise ProgramError(
            f"{what} cannot be used in a kernel or macro.", source.node_location(self.file, node), remedy
        )

    def temporary(self) -> str:
        self.temporaries += 1
        return f"__tile_{self.temporaries}__"

    def visit_definition(self, node: ast.FunctionDef | ast.ClassDef) -> list[ast.stmt]:
        self.tracked.add(node.name)
        return [*super().visit_definition(node), _set(node.name, _call(_SCOPE, "bind", node.name, _load(node.name)))]

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        first, *others = map(self.visit, node.values)
        return _call(_SCOPE, "logical", "and" if isinstance(node.op, ast.And) else "or", first, *map(_deferred, others))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _call(_SCOPE, "logical_not", self.visit(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        arms = _deferred(self.visit(node.body)), _deferred(self.visit(node.orelse))
        return _call(_SCOPE, "conditional", self.visit(node.test), *arms)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return self.generic_visit(node)
        links = [
            ast.Tuple([ast.Constant(type(op).__name__), _deferred(self.visit(operand))], ast.Load())
            for op, operand in zip(node.ops, node.comparators, strict=True)
        ]
        return _call(_SCOPE, "compare", self.visit(node.left), *links)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        root = root_name(node.func)
        consumed = root_name(node.args[0]) if node.args else None
        is_plain = not node.keywords and not any(isinstance(argument, ast.Starred) for argument in node.args)
        short_circuits = is_plain and any(_calls(node, name) for name in _SHORT_CIRCUITING)
        is_next, function = _calls(node, "next"), node.func
        self.generic_visit(node)
        node.func = function if isinstance(function, ast.Attribute) else node.func  # a method is no variable
        if is_next and node.args and consumed:
            node.args[0] = _at(_call(_SCOPE, "watch", consumed, node.args[0]), node)
        if short_circuits:
            return _call(_SCOPE, "short_circuit", node.func, *map(_deferred, node.args))
        if isinstance(node.func, ast.Attribute) and node.func.attr in _CHANGING_METHODS:
            node.func.value = _at(_call(_SCOPE, "method_owner", node.func.value, root), node)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        keys = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        negated, root = [_starts_negative(key) or _counts_back(key) for key in keys], root_name(node)
        self.generic_visit(node)
        if any(negated):
            keys = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            keys = [
                _at(_call(_SCOPE, "negated_index", key), node) if is_negated else key
                for key, is_negated in zip(keys, negated, strict=True)
            ]
            node.slice = ast.Tuple(keys, ast.Load()) if isinstance(node.slice, ast.Tuple) else keys[0]
            _at(node.slice, node)
        return self.item(node, root)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        root = root_name(node)
        self.generic_visit(node)
        return self.item(node, root)

    def item(self, node: ast.Subscript | ast.Attribute, root: str | None) -> ast.expr:
        """A variable is read from a container as it is from a name."""
        return _call(_SCOPE, "item", node) if isinstance(node.ctx, ast.Load) and root in self.tracked else node

    def assignment(self, target: ast.expr, value: ast.expr, method: str = "assign") -> list[ast.stmt]:
        if isinstance(target, ast.Name):
            if target.id in self.nonlocals:
                return [_set(target.id, _call(_SCOPE, "assign_outer", target.id, _load(target.id), value))]
            return [_set(target.id, _call(_SCOPE, method, target.id, value, self.webs.get(target, 0)))]
        if not isinstance(target, ast.Tuple | ast.List):
            return [ast.Assign([self.place(target)], value)]
        slots: list[ast.expr] = []
        later: list[ast.stmt] = []
        for item in target.elts:
            name = self.temporary()
            slot = ast.Name(name, ast.Store())
            slots.append(ast.Starred(slot, ast.Store()) if isinstance(item, ast.Starred) else slot)
            inner = item.value if isinstance(item, ast.Starred) else item
            later += [_at(new, inner) for new in self.assignment(inner, _load(name), method)]
        has_star = any(isinstance(slot, ast.Starred) for slot in slots)
        return [
            ast.Assign([ast.Tuple(slots, ast.Store())], _call(_SCOPE, "unpack", value, len(slots), has_star)),
            *later,
        ]

    def place(self, target: ast.expr) -> Any:
        """A subscript or attribute that is assigned to."""
        assert isinstance(target, ast.Subscript | ast.Attribute)
        root = root_name(target)
        self.visit(target)
        method = "target" if isinstance(target, ast.Subscript) else "changed"
        target.value = _at(_call(_SCOPE, method, target.value, root), target)
        return target

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        if len(node.targets) == 1:
            return [_begin(), *self.assignment(node.targets[0], self.visit(node.value))]
        name = self.temporary()
        first = _set(name, self.visit(node.value))
        return [_begin(), first, *(new for target in node.targets for new in self.assignment(target, _load(name)))]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        if not isinstance(node.target, ast.Name):
            return [ast.AugAssign(self.place(node.target), node.op, self.visit(node.value))]
        name, own = self.temporary(), node.target.id
        return [
            _set(name, _call(_SCOPE, "method_owner", _call(_SCOPE, "read", own, _load(own)), own)),
            ast.AugAssign(ast.Name(name, ast.Store()), node.op, self.visit(node.value)),
            *self.assignment(node.target, _load(name)),
        ]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        if node.value is not None:
            value = self.visit(node.value)
            if isinstance(node.annotation, ast.Attribute) and find_dtype(node.annotation.attr):
                value = _call(_SCOPE, "widened", value, node.annotation.attr)
            return [_begin(), *self.assignment(node.target, value)]
        if isinstance(node.target, ast.Name) and (name := node.target.id) in self.parameters:
            return [_set(name, _call(_SCOPE, "declare", name, _load(name), _deferred(self.visit(node.annotation))))]
        return []

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.stmt:
        self.nonlocals.update(node.names)
        return node

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Return(_call(_SCOPE, "result", self.visit(node.value) if node.value else None))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = self.visit(node.msg) if node.msg else ast.Constant(ast.unparse(node.test))
        return ast.Expr(_call(_SCOPE, "assertion", self.visit(node.test), _deferred(message)))

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branch = self.temporary()
        return [
            _at(_set(branch, _call(_SCOPE, "branch", self.visit(node.test))), node.test),
            ast.If(_call(branch, "then"), self.block(node.body), []),
            ast.If(_call(branch, "otherwise"), self.block(node.orelse), []),
            ast.Expr(_call(branch, "end")),
        ]

    def loop_body(self, loop: str, node: ast.For | ast.While) -> list[ast.stmt]:
        self.loops.append(loop)
        body = self.block(node.body)
        self.loops.pop()
        return body

    def loop_end(self, loop: str, node: ast.For | ast.While) -> list[ast.stmt]:
        otherwise = [ast.If(_call(loop, "runs_else"), self.block(node.orelse), [])] if node.orelse else []
        return [ast.Expr(_call(loop, "end")), *otherwise]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        loop, item, place = self.temporary(), self.temporary(), node.iter
        is_range = isinstance(place, ast.Call) and isinstance(place.func, ast.Name) and place.func.id == "range"
        iterable = self.visit(place)
        if is_range and not iterable.keywords:
            iterable = _call(_SCOPE, "range", iterable.func, *iterable.args)
        binding = [_at(new, node.target) for new in (_begin(), *self.assignment(node.target, _load(item), "bind"))]
        return [
            _at(_set(loop, _call(_SCOPE, "for_loop", iterable)), place),
            ast.For(ast.Name(item, ast.Store()), _load(loop), binding + self.loop_body(loop, node), []),
            *self.loop_end(loop, node),
        ]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        loop = self.temporary()
        is_endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        counters = sorted(bound_by(node) & {each.id for each in ast.walk(node.test) if isinstance(each, ast.Name)})
        test = ast.BoolOp(ast.And(), [_call(loop, "begin"), _call(loop, "test", self.visit(node.test))])
        return [
            _set(loop, _call(_SCOPE, "while_loop", is_endless, *counters)),
            ast.While(_at(test, node.test), self.loop_body(loop, node), []),
            *self.loop_end(loop, node),
        ]

    def visit_jump(self, node: ast.Break | ast.Continue) -> ast.stmt:
        return ast.If(_call(self.loops[-1], "jump", type(node).__name__.lower()), [node], [])

    visit_Break = visit_Continue = visit_jump

    def visit_With(self, node: ast.With) -> list[ast.stmt]:
        """A final `return` moves out of the block, which is skipped when only shapes are wanted."""
        after = [node.body.pop()] if isinstance(node.body[-1], ast.Return) else []
        item, *others = node.items
        body = node.body
        if any(_calls(item.context_expr, name) for name in LAUNCHES) and any(
            _calls(inner, "thread_return") for inner in ast.walk(node)
        ):
            body = _without_early_returns(_thread_returns_as_returns(body))
        if others:
            body = [ast.copy_location(ast.With(others, body or [ast.Pass()]), node)]
        name = self.temporary()
        binding = self.assignment(item.optional_vars, _load(name), "bind") if item.optional_vars else []
        traces = ast.Attribute(_load(_SCOPE), "traces_kernels", ast.Load())
        header = ast.withitem(self.visit(item.context_expr), ast.Name(name, ast.Store()))
        block = ast.With([header], [ast.If(traces, binding + self.block(body), [])])
        return [_at(block, item.context_expr), *self.block(after)]
