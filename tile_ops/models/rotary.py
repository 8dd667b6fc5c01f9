"""Our rotary embedding, for the attention modules of transformers. There it is a global function, with no hook."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.ops.layers import rotary

Tensor = torch.Tensor

ROTARY = "apply_rotary_pos_emb"
_rotary = rotary.default


def our_rotary(theirs: Any) -> Callable[..., Any] | None:
    """What stands for their function, if that computes what ours does."""
    if theirs is None or not _rotates_halves(theirs):
        return None

    def apply(*args: Any, **named: Any) -> Any:
        if named or len(args) != 4 or not _fits(*args):
            return theirs(*args, **named)
        q, k, cos, sin = args
        return tuple(_rotary(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (q, k))

    return apply


def _rotates_halves(function: Callable[..., Any]) -> bool:
    """Functions of this name also rotate neighbours, or take other arguments, so it is tried on a sample."""
    values = torch.arange(4 * 2 * 3 * 5 * 8, dtype=torch.float32, device="cpu").square().sin().view(4, 2, 3, 5, 8)
    q, k, cos, sin = values[0], values[1], values[2, :, 0], values[3, :, 0]
    wanted = [x * cos[:, None] + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin[:, None] for x in (q, k)]
    try:
        found = function(q, k, cos, sin)
        return all(torch.allclose(*pair, atol=1e-6) for pair in zip(found, wanted, strict=True))
    except Exception:
        return False


def _fits(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not (q.dim() == k.dim() == 4 and cos.dim() == 3 and cos.shape == sin.shape) or reason_to_fall_back(q, cos):
        return False
    same_rows = q.shape[0] == k.shape[0] and cos.shape[1:] == q.shape[2:] == k.shape[2:]
    # Under autocast the tables stay in float32, and attention would round the result anyway.
    same_dtype = q.dtype == k.dtype == cos.dtype or torch.is_autocast_enabled(q.device.type)
    return same_rows and same_dtype and (cos.shape[0] == 1 or cos.shape[0] == q.shape[0]) and q.shape[3] % 2 == 0
