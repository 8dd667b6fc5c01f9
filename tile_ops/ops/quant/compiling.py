"""Compiles and launches the kernels of the quantisation operators."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from tile_ops.ops.gemm.launch import Launch

Tensor = torch.Tensor
Kind = tuple[int, torch.dtype]  # a tensor's rank and dtype


def kind(tensor: Tensor | None) -> Kind | None:
    return None if tensor is None else (tensor.dim(), tensor.dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def present(*tensors: Tensor | None) -> list[Tensor]:
    """A launch takes only the tensors that are there."""
    return [tensor for tensor in tensors if tensor is not None]


@cache
def compiled(kernel: Any, kinds: tuple[Kind | None, ...], scalars: int, **constants: Any) -> Launch:
    """The kernels' sizes are all dynamic, so an argument's rank and dtype are all that they specialise on."""
    examples = [each and torch.empty((1,) * each[0], dtype=each[1], device="meta") for each in kinds]
    launch: Launch = kernel.compile(*examples, *[1] * scalars, **constants).launch
    return launch


def run(kernel: Any, tensors: tuple[Tensor | None, ...], scalars: tuple[int, ...], **constants: Any) -> list[Tensor]:
    return compiled(kernel, tuple(map(kind, tensors)), len(scalars), **constants)(*present(*tensors), *scalars)
