"""Our rotary embedding, in place of a function of a model's file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.ops.layers.rotary import rotary_op


def rotary_for(theirs: Any) -> Callable[..., Any]:
    def apply(*args: Any, **named: Any) -> Any:
        if named or len(args) != 4 or not _can_rotate(*args):
            return theirs(*args, **named)
        q, k, cos, sin = args
        return tuple(rotary_op(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (q, k))

    return apply


def rotates_halves(function: Callable[..., Any]) -> bool:
    """Functions of this name also rotate neighbours, or take other arguments, so it is tried on a sample."""
    values = torch.arange(4 * 2 * 3 * 5 * 8, dtype=torch.float32, device="cpu").square().sin().view(4, 2, 3, 5, 8)
    q, k, cos, sin = values[0], values[1], values[2, :, 0], values[3, :, 0]
    wanted = [x * cos[:, None] + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin[:, None] for x in (q, k)]
    try:
        found = function(q, k, cos, sin)
        return all(torch.allclose(*pair, atol=1e-6) for pair in zip(found, wanted, strict=True))
    except Exception:
        return False


def _can_rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not (q.dim() == k.dim() == 4 and cos.dim() == 3 and cos.shape == sin.shape) or reason_to_fall_back(q, cos):
        return False
    same_rows = q.shape[0] == k.shape[0] and cos.shape[1:] == q.shape[2:] == k.shape[2:]
    # Under autocast the tables stay in float32, and attention would round the result anyway.
    same_dtype = q.dtype == k.dtype == cos.dtype or torch.is_autocast_enabled(q.device.type)
    return same_rows and same_dtype and (cos.shape[0] == 1 or cos.shape[0] == q.shape[0]) and q.shape[3] % 2 == 0
