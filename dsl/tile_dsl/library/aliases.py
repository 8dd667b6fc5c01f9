"""Arguments that share memory with a written one. Under autograd those are copied, so the launcher cannot see that."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

from torch import Tensor

from tile_dsl.compat.dispatcher import base_of
from tile_dsl.ir.errors import TileError


def before_writes(tensor: Tensor, written: Sequence[Tensor]) -> Tensor:
    """With the values that it has now, which a backward pass may need."""
    return tensor.clone() if any(base_of(tensor) is base_of(other) for other in written) else tensor


def check_apart(op: str, written: Sequence[tuple[str, Tensor]]) -> None:
    for (first, a), (second, b) in combinations(written, 2):
        if base_of(a) is base_of(b) and a.numel() and b.numel() and (_starts_in(a, b) or _starts_in(b, a)):
            raise TileError(f"`{op}` writes `{first}` and `{second}`, which overlap.", remedy="Pass each tensor once.")


def _starts_in(tensor: Tensor, other: Tensor) -> bool:
    offset = tensor.storage_offset() - other.storage_offset()
    for stride, size in sorted(zip(other.stride(), other.shape, strict=True), reverse=True):
        offset -= stride * max(min(offset // stride, size - 1), 0) if stride else 0
    return bool(offset == 0)
