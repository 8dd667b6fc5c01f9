"""SDPA has no sinks or soft caps, so models with those default to an attention that is written out in their files."""

from __future__ import annotations

import ast
from types import SimpleNamespace
from typing import Any

import torch

from tile_ops.compat.functions import globals_of
from tile_ops.models.forwards import syntax_of

_BEYOND_SDPA = {"s_aux", "softcap"}


def eager_attention_of(forward: Any) -> Any:
    """The function that an attention module gives sinks or a cap to, if our kernel can stand for it."""
    tree, function = syntax_of(forward), globals_of(forward).get("eager_attention_forward")
    for node in ast.walk(tree) if tree and function else ():
        match node:
            case ast.Assign([ast.Tuple([_, ast.Name(weights)])], ast.Call(keywords=keywords)):
                given = _BEYOND_SDPA & {keyword.arg for keyword in keywords}
                if tree and given and _is_only_returned(tree, weights) and _is_plain(function, given):
                    return function
    return None


def _is_only_returned(tree: ast.FunctionDef, name: str) -> bool:
    returned = [
        item
        for node in ast.walk(tree)
        if isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple)
        for item in node.value.elts
    ]
    reads = (node for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
    return all(node in returned for node in reads if node.id == name)


def _is_plain(function: Any, given: set[str]) -> bool:
    """Each model has its own, so it is tried on a sample. One that reads more of its module fails there."""
    values = torch.arange(4 * 2 * 4 * 8 * 8, dtype=torch.float32, device="cpu").square().sin().view(4, 2, 4, 8, 8)
    q, k, v, mask, sinks = values[0], values[1, :, :2], values[2, :, :2], values[3, :, :1], values[3, 0, :, 0, 0]
    module = SimpleNamespace(num_key_value_groups=2, head_dim=8, training=False, sinks=sinks)
    options = {name: value for name, value in {"s_aux": sinks, "softcap": 0.7}.items() if name in given}
    with torch.autocast("cpu", enabled=False):
        logits = q @ k.repeat_interleave(2, 1).mT * 0.5
        weights = ((logits / 0.7).tanh() * 0.7 + mask if "softcap" in given else logits + mask).exp()
        total = weights.sum(-1, keepdim=True) + sinks.exp()[:, None, None] * ("s_aux" in given)
        wanted = (weights / total @ v.repeat_interleave(2, 1)).transpose(1, 2)
        try:
            found = function(module, q, k, v, mask, scaling=0.5, dropout=0.0, **options)[0]
            return torch.allclose(found, wanted, atol=1e-5)
        except Exception:
            return False
