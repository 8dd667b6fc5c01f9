"""Defines `linear_cross_entropy`, which forms the logits of only a few rows at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from tile_dsl import cdiv
from tile_ops.kernels.softmax import cross_entropy_rows, scale_rows
from tile_ops.ops.compiling import Launch
from tile_ops.ops.gemm.operators import linear, matmul
from tile_ops.ops.layers.definition import Gradients, Rule, define, define_private
from tile_ops.ops.layers.launch import add_matmul
from tile_ops.ops.layers.rows import as_rows, block_for, check_beside, check_input, example, refuse

Tensor = torch.Tensor

# Each chunk adds to the whole weight's gradient, so chunks with fewer rows would be bound by memory.
CHUNK_ROWS = 2048
_ROUNDED_SUMS = 4  # the most chunks whose gradients are added in the weight's own dtype
_WIDEST = 8192  # of a tile of logits: with small blocks, some load while others add
_ALIGNMENT = 8  # rows of logits whose length is no multiple of this could not be read as vectors or tiles
_REDUCTIONS = ("mean", "sum", "none")


class _CrossEntropy(Rule):
    name = "linear_cross_entropy"
    schema = '(Tensor x, Tensor weight, Tensor target, int ignore_index=-100, str reduction="mean") -> Tensor'

    def fake(self, *given: Any) -> Any:
        _check(*given)
        return given[0].new_empty(given[2].shape if given[4] == "none" else (), dtype=torch.float32)

    def run(self, *given: Any) -> Any:
        _check(*given)
        x, weight, target, ignored, reduction = given
        return _reduce(_in_chunks(x, weight, target, None, ignored, False, False)[0], target, ignored, reduction)

    def formula(self, *given: Any) -> Any:
        x, weight, target, ignored, reduction = given
        logits = as_rows(linear(x, weight)).float()
        losses = F.cross_entropy(logits, target.flatten(), ignore_index=ignored, reduction="none")
        return _reduce(losses.view(target.shape), target, ignored, reduction)

    def forward(self, needs: Sequence[bool], *given: Any) -> tuple[Any, Sequence[Any], Gradients]:
        """The gradients are found while the logits are at hand, if all that is unknown is one harmless factor.

        In float16 that factor is the loss scale, without which they would underflow.
        """
        x, weight, target, ignored, reduction = given
        if reduction == "none" or x.dtype == torch.float16:
            return self.op(*given), given, ()
        _check(*given)
        scale = _row_scale(x.new_ones((), dtype=torch.float32), target, ignored, reduction)
        losses, *kept = _chunked(x, weight, target, scale, ignored, *needs[:2])
        return _reduce(losses, target, ignored, reduction), given, kept

    def backward(self, needs: Sequence[bool], given: Sequence[Any], kept: Any, *gradients: Any) -> Gradients:
        if kept:
            return [_scaled(found, *gradients) if needed else None for found, needed in zip(kept, needs, strict=False)]
        x, weight, target, ignored, reduction = given
        scale = _row_scale(gradients[0], target, ignored, reduction)
        return tuple(_chunked(x, weight, target, scale, ignored, *needs[:2])[1:])

    def autocast_dtype(self, device_type: str) -> torch.dtype | None:
        return torch.get_autocast_dtype(device_type)


def _check(x: Tensor, weight: Tensor, target: Tensor, ignored: int, reduction: str) -> None:
    op = _CrossEntropy.name
    check_input(op, x)
    if weight.dim() != 2 or weight.shape[0] == 0:
        raise refuse(op, f"`weight` has shape {tuple(weight.shape)}", "pass a matrix with a row for each class")
    check_beside(op, x, "weight", weight, (weight.shape[0], x.shape[-1]), (x.dtype,))
    check_beside(op, x, "target", target, x.shape[:-1], (torch.int64,))
    if reduction not in _REDUCTIONS:
        raise refuse(op, f"`reduction` is {reduction!r}", f"use one of {', '.join(map(repr, _REDUCTIONS))}")


def _reduce(losses: Tensor, target: Tensor, ignored: int, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignored).sum()


def _row_scale(gradient: Tensor, target: Tensor, ignored: int, reduction: str) -> Tensor:
    return (gradient / (target != ignored).sum() if reduction == "mean" else gradient).expand(target.shape)


def _new_results(x: Tensor, weight: Tensor, target: Tensor, *given: Any) -> tuple[Tensor, Tensor, Tensor]:
    shapes = [tensor.shape if needed else (0,) for tensor, needed in zip((x, weight), given[-2:], strict=True)]
    return x.new_empty(target.shape, dtype=torch.float32), x.new_empty(shapes[0]), x.new_empty(shapes[1])


def _in_chunks(
    x: Tensor, weight: Tensor, target: Tensor, scale: Tensor | None, ignored: int, needs_x: bool, needs_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, and the gradients of the sum of `scale` times those. One that is not needed is empty."""
    losses, grad_x, grad_weight = _new_results(x, weight, target, needs_x, False)
    rows, chunks = as_rows(x), cdiv(target.numel(), CHUNK_ROWS)
    if chunks == 0:
        return losses, grad_x, weight.new_zeros(weight.shape) if needs_weight else grad_weight
    size, classes = cdiv(len(rows), chunks), len(weight)
    if classes % _ALIGNMENT:
        weight = F.pad(weight, (0, 0, 0, -classes % _ALIGNMENT))
    launch = _kernel(x.dtype, scale is not None, *block_for(min(classes, _WIDEST), 32)[1:])
    per_row = [tensor.reshape(-1) for tensor in (target, scale, losses) if tensor is not None]
    for top in range(0, len(rows), size):
        chunk = slice(top, top + size)
        logits = linear(rows[chunk], weight)
        launch(logits, *[tensor[chunk] for tensor in per_row], classes, ignored)
        if needs_x:
            as_rows(grad_x)[chunk] = matmul(logits, weight)
        if needs_weight and top == 0:
            grad_weight = matmul(logits.mT, rows[chunk]).to(torch.float32 if chunks > _ROUNDED_SUMS else x.dtype)
        elif needs_weight:
            add_matmul(grad_weight, logits, rows[chunk], transpose_a=True)
        del logits  # before the next chunk's are made
    return losses, grad_x, grad_weight[:classes].to(x.dtype)


def _scale(x: Tensor, factor: Tensor) -> Tensor:
    return _scaling_kernel(x.dtype)(as_rows(x), factor.reshape(1))[0].resize_(x.shape)


@cache
def _scaling_kernel(dtype: torch.dtype) -> Launch:
    launch: Launch = scale_rows.compile(example(dtype, 1, 1), example(torch.float32, 1)).launch
    return launch


@cache
def _kernel(dtype: torch.dtype, has_scale: bool, width: int, threads: int) -> Launch:
    row = example(torch.float32, 1)
    tensors = example(dtype, 1, 1), example(torch.int64, 1), row if has_scale else None, row
    launch: Launch = cross_entropy_rows.compile(*tensors, 1, 0, max(width, threads), threads).launch
    return launch


_chunked = define_private(
    "_linear_cross_entropy_with_gradients",
    "(Tensor x, Tensor weight, Tensor target, Tensor scale, int ignore_index, bool needs_x, bool needs_weight)"
    " -> (Tensor, Tensor, Tensor)",
    _in_chunks,
    _new_results,
)
_scaled = define_private(
    "_scale_gradient", "(Tensor x, Tensor factor) -> Tensor", _scale, lambda x, _: x.new_empty(x.shape)
)
linear_cross_entropy = define(_CrossEntropy())
