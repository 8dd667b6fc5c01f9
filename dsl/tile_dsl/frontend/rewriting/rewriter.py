"""Rewrites a function so that running it traces it: names and control flow go through a `Scope`."""

from __future__ import annotations
import __future__

import ast
import copy
from collections.abc import Iterable, Mapping
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any, NoReturn

from tile_dsl.frontend import source
from tile_dsl.frontend.names import bound_by, parameters, webs
from tile_dsl.frontend.rewriting.reads import Reads
from tile_dsl.frontend.rewriting.syntax import SCOPE, assigning, at, call, deferred, listed, load
from tile_dsl.frontend.scalar_types import find_dtype
from tile_dsl.frontend.scope import Scope
from tile_dsl.ir.errors import ProgramError

_NEW_SCOPE = "__tile_scope__"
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
    new_scope = partial(Scope, cells.pop(SCOPE).cell_contents if SCOPE in cells else None)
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


def _begin() -> ast.stmt:
    return ast.Expr(call(SCOPE, "begin"))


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


def _makes_a_copy(node: ast.expr, target: str | None) -> bool:
    """Whether it may be a new container of another's items. One that only extends `target` is no copy."""
    if any(isinstance(each, ast.Name) and each.id == target for each in ast.walk(node)):
        return False
    match node:
        case ast.Subscript(slice=ast.Slice()):
            return True
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return any(isinstance(item, ast.Starred) for item in items)
        case ast.Dict(keys=keys):
            return None in keys
        case ast.BinOp(op=ast.Add()):
            return _makes_a_copy(node.left, target) or _makes_a_copy(node.right, target)
    return any(_calls(node, name) for name in ("list", "tuple", "dict", "copy"))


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


class _Rewriter(Reads):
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
        prologue = [at(assigning(SCOPE, ast.Call(load(_NEW_SCOPE), [], [])), node)]
        for argument in parameters(node.args):
            prologue.append(
                at(assigning(argument.arg, call(SCOPE, "parameter", argument.arg, load(argument.arg))), argument)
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
            result += [at(item, statement) for item in listed(self.visit(statement))]
        return result or [ast.Pass()]

    def visit(self, node: ast.AST) -> Any:
        if type(node) in _REFUSED:
            assert isinstance(node, ast.stmt | ast.expr)
            self.refuse(node, *_REFUSED[type(node)])
        new = super().visit(node)
        return at(new, node) if isinstance(node, ast.expr) else new

    def refuse(self, node: ast.stmt | ast.expr, what: str, remedy: str) -> NoReturn:
        raise ProgramError(
            f"{what} cannot be used in a kernel or macro.", source.node_location(self.file, node), remedy
        )

    def temporary(self) -> str:
        self.temporaries += 1
        return f"__tile_{self.temporaries}__"

    def visit_definition(self, node: ast.FunctionDef | ast.ClassDef) -> list[ast.stmt]:
        self.tracked.add(node.name)
        return [*super().visit_definition(node), assigning(node.name, call(SCOPE, "bind", node.name, load(node.name)))]

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        first, *others = map(self.visit, node.values)
        return call(SCOPE, "logical", "and" if isinstance(node.op, ast.And) else "or", first, *map(deferred, others))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return call(SCOPE, "logical_not", self.visit(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        arms = deferred(self.visit(node.body)), deferred(self.visit(node.orelse))
        return call(SCOPE, "conditional", self.visit(node.test), *arms)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return self.generic_visit(node)
        links = [
            ast.Tuple([ast.Constant(type(op).__name__), deferred(self.visit(operand))], ast.Load())
            for op, operand in zip(node.ops, node.comparators, strict=True)
        ]
        return call(SCOPE, "compare", self.visit(node.left), *links)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        root = root_name(node.func)
        consumed = root_name(node.args[0]) if node.args else None
        is_plain = not node.keywords and not any(isinstance(argument, ast.Starred) for argument in node.args)
        short_circuits = is_plain and any(_calls(node, name) for name in _SHORT_CIRCUITING)
        is_next, function = _calls(node, "next"), node.func
        self.generic_visit(node)
        node.func = function if isinstance(function, ast.Attribute) else node.func  # a method is no variable
        if is_next and node.args and consumed:
            node.args[0] = at(call(SCOPE, "watch", consumed, node.args[0]), node)
        if short_circuits:
            return call(SCOPE, "short_circuit", node.func, *map(deferred, node.args))
        if isinstance(node.func, ast.Attribute) and node.func.attr in _CHANGING_METHODS:
            node.func.value = at(call(SCOPE, "method_owner", node.func.value, root), node)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        keys = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        negated, root = [_starts_negative(key) or _counts_back(key) for key in keys], root_name(node)
        self.generic_visit(node)
        if any(negated):
            keys = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            keys = [
                at(call(SCOPE, "negated_index", key), node) if is_negated else key
                for key, is_negated in zip(keys, negated, strict=True)
            ]
            node.slice = ast.Tuple(keys, ast.Load()) if isinstance(node.slice, ast.Tuple) else keys[0]
            at(node.slice, node)
        return self.item(node, root)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        root = root_name(node)
        self.generic_visit(node)
        return self.item(node, root)

    def item(self, node: ast.Subscript | ast.Attribute, root: str | None) -> ast.expr:
        """A variable is read from a container as it is from a name."""
        return call(SCOPE, "item", node) if isinstance(node.ctx, ast.Load) and root in self.tracked else node

    def assignment(self, target: ast.expr, value: ast.expr, method: str = "assign") -> list[ast.stmt]:
        if isinstance(target, ast.Name):
            if target.id in self.nonlocals:
                return [assigning(target.id, call(SCOPE, "assign_outer", target.id, load(target.id), value))]
            return [assigning(target.id, call(SCOPE, method, target.id, value, self.webs.get(target, 0)))]
        if not isinstance(target, ast.Tuple | ast.List):
            return [ast.Assign([self.place(target)], value)]
        slots: list[ast.expr] = []
        later: list[ast.stmt] = []
        for item in target.elts:
            name = self.temporary()
            slot = ast.Name(name, ast.Store())
            slots.append(ast.Starred(slot, ast.Store()) if isinstance(item, ast.Starred) else slot)
            inner = item.value if isinstance(item, ast.Starred) else item
            later += [at(new, inner) for new in self.assignment(inner, load(name), method)]
        has_star = any(isinstance(slot, ast.Starred) for slot in slots)
        return [
            ast.Assign([ast.Tuple(slots, ast.Store())], call(SCOPE, "unpack", value, len(slots), has_star)),
            *later,
        ]

    def place(self, target: ast.expr) -> Any:
        """A subscript or attribute that is assigned to."""
        assert isinstance(target, ast.Subscript | ast.Attribute)
        root = root_name(target)
        self.visit(target)
        method = "target" if isinstance(target, ast.Subscript) else "changed"
        target.value = at(call(SCOPE, method, target.value, root), target)
        return target

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        if len(node.targets) == 1:
            is_copy = _makes_a_copy(node.value, root_name(node.targets[0]))
            value = call(SCOPE, "copied", self.visit(node.value)) if is_copy else self.visit(node.value)
            return [_begin(), *self.assignment(node.targets[0], value)]
        name = self.temporary()
        first = assigning(name, self.visit(node.value))
        return [_begin(), first, *(new for target in node.targets for new in self.assignment(target, load(name)))]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        if not isinstance(node.target, ast.Name):
            return [ast.AugAssign(self.place(node.target), node.op, self.visit(node.value))]
        name, own = self.temporary(), node.target.id
        return [
            assigning(name, call(SCOPE, "method_owner", call(SCOPE, "read", own, load(own)), own)),
            ast.AugAssign(ast.Name(name, ast.Store()), node.op, self.visit(node.value)),
            *self.assignment(node.target, load(name)),
        ]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        if node.value is not None:
            value = self.visit(node.value)
            if isinstance(node.annotation, ast.Attribute) and find_dtype(node.annotation.attr):
                value = call(SCOPE, "widened", value, node.annotation.attr)
            return [_begin(), *self.assignment(node.target, value)]
        if isinstance(node.target, ast.Name) and (name := node.target.id) in self.parameters:
            return [assigning(name, call(SCOPE, "declare", name, load(name), deferred(self.visit(node.annotation))))]
        return []

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.stmt:
        self.nonlocals.update(node.names)
        return node

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Return(call(SCOPE, "result", self.visit(node.value) if node.value else None))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = self.visit(node.msg) if node.msg else ast.Constant(ast.unparse(node.test))
        return ast.Expr(call(SCOPE, "assertion", self.visit(node.test), deferred(message)))

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branch = self.temporary()
        return [
            at(assigning(branch, call(SCOPE, "branch", self.visit(node.test))), node.test),
            ast.If(call(branch, "then"), self.block(node.body), []),
            ast.If(call(branch, "otherwise"), self.block(node.orelse), []),
            ast.Expr(call(branch, "end")),
        ]

    def loop_body(self, loop: str, node: ast.For | ast.While) -> list[ast.stmt]:
        self.loops.append(loop)
        body = self.block(node.body)
        self.loops.pop()
        return body

    def loop_end(self, loop: str, node: ast.For | ast.While) -> list[ast.stmt]:
        otherwise = [ast.If(call(loop, "runs_else"), self.block(node.orelse), [])] if node.orelse else []
        return [ast.Expr(call(loop, "end")), *otherwise]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        loop, item, place = self.temporary(), self.temporary(), node.iter
        is_range = isinstance(place, ast.Call) and isinstance(place.func, ast.Name) and place.func.id == "range"
        iterable = self.visit(place)
        if is_range and not iterable.keywords:
            iterable = call(SCOPE, "range", iterable.func, *iterable.args)
        binding = [at(new, node.target) for new in (_begin(), *self.assignment(node.target, load(item), "bind"))]
        return [
            at(assigning(loop, call(SCOPE, "for_loop", iterable)), place),
            ast.For(ast.Name(item, ast.Store()), load(loop), binding + self.loop_body(loop, node), []),
            *self.loop_end(loop, node),
        ]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        loop = self.temporary()
        is_endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        counters = sorted(bound_by(node) & {each.id for each in ast.walk(node.test) if isinstance(each, ast.Name)})
        test = ast.BoolOp(ast.And(), [call(loop, "begin"), call(loop, "test", self.visit(node.test))])
        return [
            assigning(loop, call(SCOPE, "while_loop", is_endless, *counters)),
            ast.While(at(test, node.test), self.loop_body(loop, node), []),
            *self.loop_end(loop, node),
        ]

    def visit_jump(self, node: ast.Break | ast.Continue) -> ast.stmt:
        return ast.If(call(self.loops[-1], "jump", type(node).__name__.lower()), [node], [])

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
        binding = self.assignment(item.optional_vars, load(name), "bind") if item.optional_vars else []
        traces = ast.Attribute(load(SCOPE), "traces_kernels", ast.Load())
        header = ast.withitem(self.visit(item.context_expr), ast.Name(name, ast.Store()))
        block = ast.With([header], [ast.If(traces, binding + self.block(body), [])])
        return [at(block, item.context_expr), *self.block(after)]
