"""What the operators on rows share: checks, and the shape of a block."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

import tile_dsl
from tile_dsl import TileError

Tensor = torch.Tensor

DTYPES = (torch.float16, torch.bfloat16, torch.float32)

_LEAST_THREADS, _MOST_THREADS = 128, 512
_NARROWEST = 32


class Block(NamedTuple):
    """A row that is wider than `width` is read in several tiles."""

    rows: int
    width: int
    threads: int


@cache
def block_for(columns: int, per_thread: int) -> Block:
    """The block in which each thread holds `per_thread` elements."""
    width = min(max(tile_dsl.next_power_of_2(columns), _NARROWEST), _MOST_THREADS * per_thread)
    threads = max(width // per_thread, _LEAST_THREADS)
    return Block(threads * per_thread // width, width, threads)


def autocast_like(aten_op: Any) -> Callable[[str], torch.dtype | None]:
    """float32 where torch's own operator is cast to that, which depends on the device and on torch's version."""
    is_cast = {kind: aten_op.has_kernel_for_dispatch_key(f"Autocast{kind.upper()}") for kind in ("cpu", "cuda")}
    return lambda kind: torch.float32 if is_cast[kind] else None


def as_rows(tensor: Tensor) -> Tensor:
    """By `reshape`, since `is_grads_batched` has no rule for `flatten`."""
    return tensor if tensor.dim() == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), *tensor.shape[-1:])


def example(dtype: torch.dtype | None, *shape: int) -> Tensor | None:
    """Stands for an argument when a kernel is compiled."""
    return None if dtype is None else torch.empty(shape, dtype=dtype, device="meta")


def dtype_of(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def refuse(op: str, message: str, remedy: str) -> TileError:
    return TileError(f"tile.{op}: {message}", remedy=remedy)


def check_input(op: str, x: Tensor) -> None:
    if x.dtype not in DTYPES:
        raise refuse(op, f"`x` is {x.dtype}", "use float16, bfloat16 or float32")
    if x.dim() == 0:
        raise refuse(op, "`x` has no dimensions", "pass a tensor of shape (..., features)")


def check_beside(
    op: str, x: Tensor, name: str, tensor: Tensor | None, shape: Sequence[int], dtypes: Sequence[torch.dtype]
) -> None:
    """Checks an argument that goes with `x`, unless it is None."""
    if tensor is None:
        return
    if tensor.dtype not in dtypes:
        raise refuse(op, f"`{name}` is {tensor.dtype}, and `x` is {x.dtype}", f"pass `{name}.to({dtypes[-1]})`")
    if tensor.device != x.device:
        raise refuse(op, f"`{name}` is on {tensor.device}, but `x` is on {x.device}", f"pass `{name}.to(x.device)`")
    if tensor.shape != shape:
        message = f"`{name}` has shape {tuple(tensor.shape)}, and `x` has shape {tuple(x.shape)}"
        raise refuse(op, message, f"pass `{name}` with shape {tuple(shape)}")
