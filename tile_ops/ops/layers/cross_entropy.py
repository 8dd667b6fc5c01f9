"""Defines `linear_cross_entropy`, which forms the logits of only a few rows at a time."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from tile_dsl import cdiv, custom_op
from tile_ops.kernels.softmax import cross_entropy_rows, scale_rows
from tile_ops.ops.compiling import Launch
from tile_ops.ops.gemm.operators import linear_op, matmul_op
from tile_ops.ops.layers.launch import add_matmul
from tile_ops.ops.layers.rows import as_rows, block_for, check_beside, check_input, example, refuse

Tensor = torch.Tensor

# Each chunk adds to the whole weight's gradient, so chunks with fewer rows would be bound by memory.
CHUNK_ROWS = 2048
_ROUNDED_SUMS = 4  # the most chunks whose gradients are added in the weight's own dtype
_WIDEST = 8192  # of a tile of logits: with small blocks, some load while others add
_ALIGNMENT = 8  # rows of logits whose length is no multiple of this could not be read as vectors or tiles
_LINE = 64  # of the cache, across which they are read slowly
_REDUCTIONS = ("mean", "sum", "none")


def _reference(x: Tensor, weight: Tensor, target: Tensor, ignored: int, reduction: str) -> Tensor:
    logits = as_rows(linear_op(x, weight)).float()
    losses = F.cross_entropy(logits, target.flatten(), ignore_index=ignored, reduction="none")
    return _reduce(losses.view(target.shape), target, ignored, reduction)


@custom_op(
    name="linear_cross_entropy",
    schema='(Tensor x, Tensor weight, Tensor target, int ignore_index=-100, str reduction="mean") -> Tensor',
    reference=_reference,
    autocast=True,
    reserved=True,
)
def _loss(x: Tensor, weight: Tensor, target: Tensor, ignored: int, reduction: str) -> Tensor:
    _check(x, weight, target, ignored, reduction)
    return _reduce(_in_chunks(x, weight, target, None, ignored, False, False)[0], target, ignored, reduction)


@_loss.fake
def _fake(x: Tensor, weight: Tensor, target: Tensor, ignored: int, reduction: str) -> Tensor:
    _check(x, weight, target, ignored, reduction)
    return x.new_empty(target.shape if reduction == "none" else (), dtype=torch.float32)


@_loss.forward
def _forward(
    x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, reduction: str, needs_grad: set[str]
) -> tuple[Tensor, dict[str, Any]] | None:
    """The gradients are found while the logits are at hand, if all that is unknown is one harmless factor.

    In float16 that factor is the loss scale, without which they would underflow.
    """
    if reduction == "none" or x.dtype == torch.float16:
        return None
    _check(x, weight, target, ignore_index, reduction)
    scale = _row_scale(x.new_ones((), dtype=torch.float32), target, ignore_index, reduction)
    losses, *unscaled = _chunked(x, weight, target, scale, ignore_index, "x" in needs_grad, "weight" in needs_grad)
    return _reduce(losses, target, ignore_index, reduction), {"unscaled": unscaled}


@_loss.backward
def _gradients(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    needs_grad: set[str],
    unscaled: list[Tensor] | None = None,
) -> dict[str, Tensor]:
    if unscaled is not None:
        pairs = zip(("x", "weight"), unscaled, strict=True)
        return {name: _scale_gradient(found, gradient) for name, found in pairs if name in needs_grad}
    scale = _row_scale(gradient, target, ignore_index, reduction)
    _, grad_x, grad_weight = _chunked(x, weight, target, scale, ignore_index, "x" in needs_grad, "weight" in needs_grad)
    return {"x": grad_x, "weight": grad_weight}


def _check(x: Tensor, weight: Tensor, target: Tensor, ignored: int, reduction: str) -> None:
    op = "linear_cross_entropy"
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
        weight = F.pad(weight, (0, 0, 0, -classes % _LINE))
    launch = _kernel(x.dtype, scale is not None, *block_for(min(classes, _WIDEST), 32)[1:])
    per_row = [tensor.reshape(-1) for tensor in (target, scale, losses) if tensor is not None]
    for top in range(0, len(rows), size):
        chunk = slice(top, top + size)
        logits = linear_op(rows[chunk], weight)
        launch(logits, *[tensor[chunk] for tensor in per_row], classes, ignored)
        if needs_x:
            as_rows(grad_x)[chunk] = matmul_op(logits, weight)
        if needs_weight and top == 0:
            grad_weight = matmul_op(logits.mT, rows[chunk]).to(torch.float32 if chunks > _ROUNDED_SUMS else x.dtype)
        elif needs_weight:
            add_matmul(grad_weight, logits, rows[chunk], transpose_a=True)
        del logits  # before the next chunk's are made
    return losses, grad_x, grad_weight[:classes].to(x.dtype)


@custom_op(reserved=True, replay=True)
def _scale_gradient(x: Tensor, factor: Tensor) -> Tensor:
    scaled: Tensor = scale_rows(as_rows(x), factor.reshape(1))
    return scaled.resize_(x.shape)


@cache
def _kernel(dtype: torch.dtype, has_scale: bool, width: int, threads: int) -> Launch:
    row = example(torch.float32, 1)
    tensors = example(dtype, 1, 1), example(torch.int64, 1), row if has_scale else None, row
    launch: Launch = cross_entropy_rows.compile(*tensors, 1, 0, max(width, threads), threads).launch
    return launch


_chunked = custom_op(
    _in_chunks,
    name="_linear_cross_entropy_with_gradients",
    schema="(Tensor x, Tensor weight, Tensor target, Tensor scale, int ignore_index, bool needs_x, bool needs_weight)"
    " -> (Tensor, Tensor, Tensor)",
    reserved=True,
)
_chunked.fake(_new_results)
_scale_gradient.fake(lambda x, factor: x.new_empty(x.shape))
linear_cross_entropy = torch.ops.tile.linear_cross_entropy
