"""What `torch.autocast` makes of an op's arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tile_dsl.ir.errors import TileError
from tile_dsl.library.schema import Schema

# True stands for autocast's own dtype. A function takes the type of the device.
Cast = bool | torch.dtype | Callable[[str], torch.dtype | None]
AutocastRule = Cast | Mapping[str, Cast]


def autocast_argument(value: Any, cast: Cast = True) -> Any:
    """The argument as autocast would pass it on. As in torch, float64 and integers are left as they are."""
    if isinstance(value, list):
        return [autocast_argument(item, cast) for item in value]
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.dtype == torch.float64:
        return value
    kind = "cuda" if value.is_cuda else "cpu" if value.is_cpu else None
    if kind is None or not torch.is_autocast_enabled(kind):
        return value
    dtype = torch.get_autocast_dtype(kind) if cast is True else cast(kind) if callable(cast) else cast
    return value.to(dtype) if dtype else value


def casts_for(op: str, schema: Schema, rule: AutocastRule) -> Callable[[Sequence[Any]], tuple[Any, ...]] | None:
    """What casts all the arguments, if there is a rule. A written one is never cast, since the write would be lost."""
    if rule is False:
        return None
    names = [operand.name for operand in schema.operands if operand.is_tensor and not operand.is_written]
    casts = rule if isinstance(rule, Mapping) else dict.fromkeys(names, rule)
    for name, cast in casts.items():
        if name not in names:
            message = f"`autocast` names `{name}`, which is not a tensor that `{op}` only reads."
            raise TileError(message, remedy=f"Choose from {', '.join(names)}.")
        if not (isinstance(cast, bool | torch.dtype) or callable(cast)):
            remedy = "Pass True for autocast's dtype, a torch.dtype, or a dict of those by parameter."
            raise TileError(f"`autocast` of `{op}` cannot be {cast!r}.", remedy=remedy)
    return partial(_cast_all, [casts.get(operand.name, False) for operand in schema.operands])


def _cast_all(casts: list[Cast], arguments: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        [autocast_argument(value, cast) if cast else value for value, cast in zip(arguments, casts, strict=False)]
    )
