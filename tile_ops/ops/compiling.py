"""Compiles and launches kernels whose sizes are all dynamic."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

Tensor = torch.Tensor
Kind = tuple[int, torch.dtype]  # a tensor's rank and dtype
Launch = Callable[..., list[Tensor]]


def kind(tensor: Tensor | None) -> Kind | None:
    return None if tensor is None else (tensor.dim(), tensor.dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def present(*tensors: Tensor | None) -> list[Tensor]:
    """A launch takes only the tensors that are there."""
    return [tensor for tensor in tensors if tensor is not None]


@cache
def compiled(kernel: Any, kinds: tuple[Kind | None, ...], scalars: int, **constants: Any) -> Launch:
    """The launch for tensors of these kinds, which come before `scalars` run-time scalars."""
    examples = [each and torch.empty((1,) * each[0], dtype=each[1], device="meta") for each in kinds]
    launch: Launch = kernel.compile(*examples, *[1] * scalars, **constants).launch
    return launch


def run(kernel: Any, tensors: tuple[Tensor | None, ...], scalars: tuple[int, ...], **constants: Any) -> list[Tensor]:
    return compiled(kernel, tuple(map(kind, tensors)), len(scalars), **constants)(*present(*tensors), *scalars)
