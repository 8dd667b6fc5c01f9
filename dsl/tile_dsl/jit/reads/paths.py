"""What a function reaches for, from its bytecode, since a helper need not have source.

A path is a name and the attributes and literal keys that follow it at once, as in `config.tiles["m"]`. Whatever is at
its end may be used in any way. So an instruction that is not understood only ends a path early, which is safe.
"""

from __future__ import annotations

import ast
import dis
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any, Literal, NamedTuple


class Step(NamedTuple):
    """`get` is `.get(key)`, and the key of a `call` is its literal arguments."""

    kind: Literal["attribute", "item", "get", "call", "length", "any attribute"]
    key: Any = None


@dataclass(frozen=True)
class Path:
    """`scope` is "any" in an annotation, whose names Python has not resolved."""

    scope: str
    name: str
    steps: tuple[Step, ...]
    line: int


@dataclass
class Uses:
    paths: list[Path] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)  # of objects that no path leads to
    probed: set[str] = field(default_factory=set)  # attributes that are asked for by `getattr`, and may be absent
    imports: list[tuple[str, int]] = field(default_factory=list)  # with their levels


# Each instruction becomes a letter, so that regular expressions can pick out the forms.
_LETTERS = {
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD"), "a"),
    **dict.fromkeys(("LOAD_SUPER_ATTR", "IMPORT_FROM"), "b"),  # attributes, but not of what was loaded last
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT"), "c"),
    **dict.fromkeys(("CALL", "CALL_FUNCTION", "CALL_METHOD"), "k"),
    **dict.fromkeys(("COPY", "DUP_TOP", "DUP_TOP_TWO"), "d"),
    **dict.fromkeys(("STORE_GLOBAL", "STORE_DEREF"), "t"),
    **{"LOAD_GLOBAL": "n", "LOAD_NAME": "n", "LOAD_DEREF": "n", "LOAD_CLASSDEREF": "n", "LOAD_FROM_DICT_OR_DEREF": "n"},
    **{"BINARY_SUBSCR": "s", "[]": "s", "INPLACE_ADD": "p", "+=": "p", "IMPORT_NAME": "i"},
    **{"STORE_ATTR": "w", "STORE_SUBSCR": "u"},
}
_SILENT = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "NOT_TAKEN")
_STEP = re.compile("a|cs|c*k")
_ONLY_WRITTEN = re.compile("w|cu|dacp|cd+scp")  # `x.a = ...`, `x[0] = ...`, `x.a += 1`, `x[0] += 1`
_LITERAL_NAME = re.compile("c(c|na*)?k")  # the rest of `getattr(x, "name", default)`
_FORMAT_FIELD = re.compile(r"\{\w*\.([\w.]+)")


class _Token(NamedTuple):
    letter: str
    value: Any
    scope: str
    line: int
    before: int  # the stack's height, with no jump taken
    after: int


def _tokens(code: CodeType) -> Iterator[_Token]:
    cells, lines, line = {*code.co_cellvars, *code.co_freevars}, dict(dis.findlinestarts(code)), code.co_firstlineno
    height = 0
    for step in dis.get_instructions(code):
        before, height = height, height + dis.stack_effect(step.opcode, step.arg, jump=False)
        name, value, line = step.opname, step.argval, lines.get(step.offset) or line
        if step.is_jump_target:  # as in `(a or b).c`, what follows is not about the last name alone
            yield _Token("o", None, "", line, before, before)
        if "LOAD_FAST" in name:
            # From Python 3.13 on, one instruction may have two names; and loading a cell only makes a closure.
            for local in (value if isinstance(value, tuple) else (value,))[name.startswith("STORE") :]:
                yield _Token("o" if local in cells else "n", local, "local", line, before, height)
        elif name not in _SILENT:
            scope = {"LOAD_GLOBAL": "global", "LOAD_NAME": "any"}.get(name, "local")
            yield _Token(
                _LETTERS.get(step.argrepr if name == "BINARY_OP" else name, "o"), value, scope, line, before, height
            )


@lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    """With those of the functions, classes and comprehensions inside it."""
    uses, tokens = Uses(), list(_tokens(code))
    letters = "".join(token.letter for token in tokens)
    position = 0
    while position < len(tokens):
        token = tokens[position]
        if token.letter == "n":
            position = _read_path(uses, tokens, letters, position)
            continue
        if token.letter in "ab":
            uses.attributes.add(token.value)
        elif token.letter == "c" and isinstance(token.value, str):
            uses.attributes.update(name for field in _FORMAT_FIELD.findall(token.value) for name in field.split("."))
        elif token.letter == "i":
            uses.imports.append((token.value, tokens[position - 2].value))
        position += 1
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        nested = uses_of(inner)
        for path in nested.paths:
            if path.scope != "local" or path.name in inner.co_freevars:
                uses.paths.append(path)
            else:
                uses.attributes.update(attributes_in(path.steps))
        uses.attributes |= nested.attributes
        uses.probed |= nested.probed
        uses.imports += nested.imports
    # A parameter that is assigned to may hold another object than its argument.
    stores = [step.argval for step in dis.get_instructions(code) if step.opname.startswith("STORE_")]
    assigned = {name for stored in stores for name in (stored if isinstance(stored, tuple) else [stored])}
    uses.attributes.update(name for path in uses.paths if path.name in assigned for name in attributes_in(path.steps))
    return uses


def _read_path(uses: Uses, tokens: list[_Token], letters: str, start: int) -> int:
    """Adds the path that starts at a name, and gives the position after it."""
    root, steps, end = tokens[start], list[Step](), start + 1
    while match := _STEP.match(letters, end):
        last = tokens[match.end() - 1]
        if last.letter == "k":
            arguments = tuple(token.value for token in tokens[end : match.end() - 1])
            if len(arguments) != last.value:  # the path is itself an argument
                break
            if arguments and steps[-1:] == [Step("attribute", "get")]:
                steps[-1] = Step("get", arguments[0])
            else:
                steps.append(Step("call", arguments))
        else:
            steps.append(Step("attribute" if last.letter == "a" else "item", tokens[end].value))
        end = match.end()
    caller = tokens[start - 1].value if start and letters[start - 1] == "n" else None
    rest = _LITERAL_NAME.match(letters, end)
    if caller == "len" and letters.startswith("k", end) and tokens[end].value == 1:
        steps.append(Step("length"))
    elif caller in ("getattr", "hasattr") and rest and tokens[rest.end() - 1].value == (3 if rest[1] else 2):
        uses.paths.pop()  # that of `getattr`, which would count as reflection
        uses.probed.add(str(tokens[end].value))
        steps.append(Step("attribute", str(tokens[end].value)))
    elif caller in ("getattr", "hasattr", "vars") and _is_first_argument(tokens, start, end):
        uses.paths.pop()
        steps.append(Step("any attribute"))
    is_counted = not steps and letters.startswith("cpt", end) and tokens[end + 2].value == root.value
    if is_counted or _ONLY_WRITTEN.match(letters, end):
        return end
    uses.paths.append(Path(root.scope, root.value, tuple(steps), root.line))
    return end


def _is_first_argument(tokens: list[_Token], start: int, end: int) -> bool:
    """Whether nothing takes a path's value off the stack before the call of the name in front of it."""
    taker = next((token for token in tokens[end:] if token.after <= tokens[end - 1].after), None)
    return taker is not None and taker.letter == "k" and taker.after == tokens[start - 1].before + 1


def attributes_in(steps: tuple[Step, ...]) -> Iterator[str]:
    return ("get" if kind == "get" else key for kind, key in steps if kind in ("attribute", "get"))


@lru_cache(maxsize=1024)
def uses_in_annotations(function: ast.FunctionDef) -> Uses:
    """Python compiles no code for the annotations in a body, yet a trace evaluates them."""
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    found = [node.annotation for node in nodes if isinstance(node, ast.AnnAssign | ast.arg) and node.annotation]
    tree = ast.Expression(ast.copy_location(ast.Tuple(found, ast.Load()), function))
    return uses_of(compile(tree, "<annotations>", "eval"))
