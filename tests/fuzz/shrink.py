"""Cuts a failing program down, keeping it legal and failing in the same way."""

import ast
import pprint
import re

from .harness import expected_values, has_its_fault, parse
from .reference import Illegal


def shrink(source, still_fails):
    """Tries one cut after another until a whole round of them brings nothing."""
    source, tried, position, progress = tidied(source), set(), 0, False
    while True:
        module, function, _ = parse(source)
        edits = list(cuts(function))
        if position >= len(edits):
            if not progress:
                return source
            position, progress = 0, False
            continue
        edits[position]()
        candidate = tidied(ast.unparse(module))
        if candidate != source and candidate not in tried and is_legal(candidate) and still_fails(candidate):
            source, progress = candidate, True
        else:
            position += 1
        tried.add(candidate)


def is_legal(source):
    """But for the fault that it is meant to have."""
    module, _, call = parse(source)
    if undefined_names(module):
        return False
    try:
        return has_its_fault(source) if "fault" in call else expected_values(source) is not None
    except Illegal:
        return False


def undefined_names(module):
    """Also in code that never runs, which the reference does not see."""
    defined = {"T", "range"} | {node.arg for node in ast.walk(module) if isinstance(node, ast.arg)}
    defined |= {node.name for node in ast.walk(module) if isinstance(node, ast.FunctionDef)}
    names = [node for node in ast.walk(module) if isinstance(node, ast.Name)]
    return {name.id for name in names} - defined - {name.id for name in names if isinstance(name.ctx, ast.Store)}


def cuts(function):
    """Edits in place, the boldest first. Indices and barriers stay, since changing them could make a race."""
    blocks = [getattr(node, field, None) for node in ast.walk(function) for field in ("body", "orelse")]
    blocks = [block for block in blocks if isinstance(block, list)]

    def splice(block, position, new):
        return lambda: block.__setitem__(slice(position, position + 1), new or [ast.Pass()] * (len(block) == 1))

    for block in blocks:
        for position in reversed(range(len(block))):
            if not re.match(r"T\.(\w*barrier|sync_threads\(\d)|return", ast.unparse(block[position])):
                yield splice(block, position, [])
    for block in blocks:
        for position, node in enumerate(block):
            if isinstance(node, ast.If) or ast.unparse(node).startswith("with T.ws"):
                yield splice(block, position, node.body)
            elif isinstance(node, ast.For) and re.match(r"range|T\.(Pipelined|unroll)", ast.unparse(node.iter)):
                yield splice(block, position, ast.parse(f"{node.target.id} = 0").body + node.body)
            elif isinstance(node, ast.Assign | ast.AugAssign) and "alloc_" not in ast.unparse(node.value):
                for inner in simpler(node.value):
                    yield lambda node=node, inner=inner: setattr(node, "value", inner)
            elif (text := ast.unparse(node)).startswith("T.copy(In"):
                yield splice(block, position, ast.parse(f"T.fill({ast.unparse(node.value.args[1])}, 1)").body)
            elif text.startswith("T.gemm"):
                yield splice(block, position, ast.parse(f"T.fill({ast.unparse(node.value.args[2])}, 1)").body)


def simpler(node):
    match node:
        case ast.BinOp():
            return [node.left, node.right]
        case ast.IfExp():
            return [node.body, node.orelse]
        case ast.Call(func=ast.Attribute(attr="if_then_else")):
            return node.args[1:]
        case ast.Call(func=ast.Attribute(attr="cast" | "abs" | "max" | "min")):
            return node.args[:1]
    return []


def tidied(source):
    """Without the tiles, parameters and sizes that nothing uses."""
    module, function, call = parse(source)

    def used():
        return {n.id for n in ast.walk(function) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}

    names = used()
    for launch in function.body:
        if isinstance(launch, ast.With):
            unused = re.compile(rf"(?!({'|'.join(names)})\b)\w+ = T\.alloc_(shared|fragment)")
            launch.body = [node for node in launch.body if not unused.match(ast.unparse(node))] or [ast.Pass()]
    function.args.args = [parameter for parameter in function.args.args if parameter.arg in names]
    names = used()
    symbols = [node for node in module.body[:-1] if isinstance(node, ast.Assign) and node.targets[0].id in names]
    call.pop("kinds", None)
    for kind in ("scalars", "tensors"):
        call[kind] = {name: value for name, value in call[kind].items() if name in names}
    text = "\n".join(map(ast.unparse, [module.body[0], *symbols, function]))
    return f"{text}\nCALL = {pprint.pformat(call, width=110, sort_dicts=False)}\n"
