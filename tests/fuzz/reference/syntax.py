"""What the reference reads off a program's text, without running it."""

import ast
import copy
from functools import lru_cache

from .expressions import kind_of, name_of

UPDATES = ("Add", "Sub", "Mult", "BitAnd", "BitOr", "BitXor")
COLLECTIVE = (
    "Parallel",
    "copy",
    "tma_copy",
    "fill",
    "clear",
    "gemm",
    "cum",
    "reduce_",
    "transpose",
    "sync_",
    "barrier_",
)


@lru_cache(maxsize=1024)
def calls(node):
    return {name_of(inner) for inner in ast.walk(node) if isinstance(inner, ast.Call)}


def is_collective(body):
    """Whether it holds work that threads do together, so that a branch on the thread's index makes it a role."""
    return any(name.startswith(COLLECTIVE) for node in body for name in calls(node))


def names_in(node):
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def assigned_names(loop):
    inside = (node for statement in loop.body for node in ast.walk(statement))
    return {node.id for node in inside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def private_fragments(launch):
    """Names that no parallel loop uses and no tile operation reads."""
    tiles = set()
    for node in ast.walk(launch):
        match node:
            case ast.For(iter=ast.Call(func=ast.Attribute(attr="Parallel"))):
                tiles |= names_in(node)
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr="copy"), args=[source, _])):
                tiles |= names_in(source)
            case ast.Expr(value=call) if name_of(call) not in ("fill", "clear"):
                tiles |= names_in(call)
    return names_in(launch) - tiles


def update_in(target, source):
    """The operation and the term, if `target = source` has the form `r[g] = r[g] op v`; else None and `source`."""

    def is_target(node):
        return node is target or (isinstance(node, ast.Subscript) and ast.unparse(node) == ast.unparse(target))

    match source:
        case ast.BinOp(left, op, right) if kind_of(op) in UPDATES:
            op = kind_of(op)
        case ast.Call(func=ast.Attribute(attr="max" | "min" as op), args=[left, right]):
            pass
        case _:
            return None, source
    if is_target(left):
        return op, right
    return (op, left) if op != "Sub" and is_target(right) else (None, source)


class _Substitution(ast.NodeTransformer):
    def __init__(self, name, value):
        self.name, self.value = name, value

    def visit_Name(self, node):
        return self.value if node.id == self.name else node


def inlined(launch):
    """A copy in which an update through a name that has no other use, `x = r[g] + v; r[g] = x`, is one statement."""
    launch = copy.deepcopy(launch)
    uses = [node.id for node in ast.walk(launch) if isinstance(node, ast.Name)]
    for body in (getattr(node, field, None) for node in ast.walk(launch) for field in ("body", "orelse")):
        for position in range(len(body) - 1) if isinstance(body, list) else ():
            match body[position : position + 2]:
                case [ast.Assign([ast.Name(name)], value), ast.Assign([ast.Subscript() as target], source) as store]:
                    if uses.count(name) == 2 and name in names_in(source):
                        merged = _Substitution(name, value).visit(copy.deepcopy(source))
                        if update_in(target, merged)[0]:
                            body[position], store.value = ast.Pass(), merged
    return launch
