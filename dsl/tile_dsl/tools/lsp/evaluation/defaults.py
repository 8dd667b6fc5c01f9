"""A value for a parameter or a size that nothing gives, from how it is used or from the words in its name."""

from __future__ import annotations

import ast
import re
from typing import Any

from tile_dsl.frontend.values import ScalarType

_USUAL_SIZE, _SMALL_SIZE = 1024, 64

# The first pattern that matches decides. Names are in lower case, with a space between their words.
_BY_NAME: tuple[tuple[str, Any], ...] = (
    (r"\b(acc|accum|gate|state)\b.*dtype", ScalarType("float32")),
    (r"\b(index|indices|idx|seqlen|offset)\b.*dtype", ScalarType("int32")),
    (r"dtype", ScalarType("float16")),
    (r"^(is|has|use|enable|with|save|keep|trans|transposed?)\b|\b(causal|mode)$", False),
    (r"\beps(ilon)?\b", 1e-5),
    (r"\b(scale|alpha|beta|cap|softcap|temperature)\b", 1.0),
    (r"\b(threads|thread num)\b", 128),
    (r"\bstages?\b", 2),
    (r"\b(sms?|workers|blocks)\b", 132),
    (r"^(stride|dilation|pad|padding)\b|\bgroups$|\bkv group", 1),
    (r"^kernel\b", 3),
    (r"\b(splits?|iters|npt|per thread)\b", 4),
    (
        r"\b(block|blk|tile|chunk|page|group|tail|top ?k)\b|^b[cdkmnstv]$|^(rows|cols|height|width)$|^[cdhw] (in|out)$",
        64,
    ),
    (r"\bbatch\b|^b$", 2),
    (r"\bdim\b|^d[kv]?$|^d (head|state)$", 128),
    (r"\b(heads?|experts)\b|^(h|hq|hg|hv|hkv|e)$", 8),
)
_BY_TYPE: dict[Any, Any] = {bool: False, float: 1.0}


def suggested_by_use(function: ast.FunctionDef, tree: ast.Module) -> dict[str, Any]:
    """What a name is asserted to be, the first string that it is compared with, or the first key of its table.

    False for one that is only ever a condition.
    """
    tables = {
        ast.unparse(node.targets[0]): node.value.keys[0]
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict) and node.value.keys
    }
    nodes = list(ast.walk(function))
    conditions = {node.test for node in nodes if isinstance(node, ast.If | ast.IfExp)}
    conditions |= {node.operand for node in nodes if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)}
    conditions |= {part for node in conditions if isinstance(node, ast.BoolOp) for part in node.values}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    others = {name.id for name in names if name not in conditions}
    found: dict[str, Any] = {name.id: False for name in names if name.id not in others}
    for node in nodes:
        match node:
            case ast.Assert(ast.Compare(ast.Name(name), [ast.Eq()], [ast.Constant(value)])):
                found[name] = value
                continue
            case ast.Compare(ast.Name(name), [ast.Eq() | ast.In() | ast.NotIn()], [other]):
                first = next(iter(getattr(other, "elts", [other])), None)
            case ast.Subscript(ast.Name(table), ast.Name(name)):
                first = tables.get(table)
            case _:
                continue
        if isinstance(first, ast.Constant) and isinstance(first.value, str) and "dtype" not in name:
            found.setdefault(name, first.value)
    return found


def default_for(name: str, annotation: Any, is_small: bool) -> Any:
    """A size `is_small` in a second attempt, since one that a tile spans cannot be large."""
    words, usual = name.lower().replace("_", " ").strip(), _SMALL_SIZE if is_small else _USUAL_SIZE
    found = next((value for pattern, value in _BY_NAME if re.search(pattern, words)), usual)
    found = _SMALL_SIZE if is_small and found == 128 and "thread" not in words else found
    kind = next((kind for kind in (bool, float, int) if str(annotation).startswith((kind.__name__, repr(kind)))), None)
    return found if kind is None or type(found) is kind else _BY_TYPE.get(kind, usual)
