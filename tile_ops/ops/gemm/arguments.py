"""What the GEMM operators accept, and the shapes of their results. Sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tile_dsl import TileError

TORCH_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
ACTIVATIONS = tuple(TORCH_ACTIVATIONS)
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

Shape = tuple[int, ...]


class Signature(NamedTuple):
    """An operator and its two operands, by name. `linear` stores its second operand transposed."""

    op: str
    left: str
    right: str

    @property
    def is_linear(self) -> bool:
        return self.op == "linear"

    def refuse(self, message: str, remedy: str) -> TileError:
        return TileError(f"tile.{self.op}: {message}", remedy=remedy)


MATMUL = Signature("matmul", "a", "b")
MATMUL_RELU = Signature("matmul_relu", "a", "b")
LINEAR = Signature("linear", "x", "weight")


def check(signature: Signature, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, activation: str) -> Shape:
    """Refuses what cannot be multiplied, and gives the result's shape."""
    check_kind(signature, a.dtype, activation)
    left = signature.left
    for name, tensor in ((signature.right, b), ("bias", bias)):
        if tensor is not None and tensor.dtype != a.dtype:
            message = f"`{name}` is {tensor.dtype}, but `{left}` is {a.dtype}"
            raise signature.refuse(message, f"pass `{name}.to({left}.dtype)`, or use torch.autocast")
        if tensor is not None and tensor.device != a.device:
            message = f"`{name}` is on {tensor.device}, but `{left}` is on {a.device}"
            raise signature.refuse(message, f"pass `{name}.to({left}.device)`")
    shape = result_shape(signature, a.shape, b.shape)
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != b.shape[0]):
        message = f"`bias` has shape {tuple(bias.shape)}, but `weight` has {b.shape[0]} rows"
        raise signature.refuse(message, f"pass a bias of shape ({b.shape[0]},)")
    return shape


def check_kind(signature: Signature, dtype: torch.dtype, activation: str) -> None:
    if dtype not in _DTYPES:
        raise signature.refuse(f"`{signature.left}` is {dtype}", "use float16, bfloat16 or float32")
    if activation not in ACTIVATIONS:
        raise signature.refuse(f"`activation` is {activation!r}", f"use one of {', '.join(map(repr, ACTIVATIONS))}")


def result_shape(signature: Signature, a: Sequence[int], b: Sequence[int]) -> Shape:
    """The rules of `torch.matmul`, or of `torch.nn.functional.linear`."""
    left, right = signature.left, signature.right
    for name, shape in ((left, a), (right, b)):
        if not shape:
            raise signature.refuse(f"`{name}` has no dimensions", "pass a vector, a matrix or a batch of matrices")
    if signature.is_linear and len(b) != 2:
        raise signature.refuse(f"`weight` has shape {tuple(b)}", "pass a matrix of (out_features, in_features)")

    def mismatch(problem: str, remedy: str) -> TileError:
        return signature.refuse(f"`{left}` has shape {tuple(a)} and `{right}` has shape {tuple(b)}: {problem}", remedy)

    inner = -1 if signature.is_linear or len(b) == 1 else -2
    if a[-1] != b[inner]:
        remedy = f"make dimension -1 of `{left}` equal to dimension {inner} of `{right}`"
        raise mismatch(f"their inner sizes, {a[-1]} and {b[inner]}, differ", remedy)
    if signature.is_linear:
        return (*a[:-1], b[0])
    batch = broadcast(a[:-2], b[:-2])
    if batch is None:
        raise mismatch("their batch dimensions do not broadcast", "make each pair equal, or one of the two 1")
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def broadcast(a: Sequence[int], b: Sequence[int]) -> Shape | None:
    """As `torch.broadcast_shapes`, whose first call imports SymPy and takes longer than compiling the kernel."""
    pairs = list(zip_longest(reversed(a), reversed(b), fillvalue=1))[::-1]
    if not all(x == y or x == 1 or y == 1 for x, y in pairs):
        return None
    return tuple(x if x == y or y == 1 else y for x, y in pairs)
