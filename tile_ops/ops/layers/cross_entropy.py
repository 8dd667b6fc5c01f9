"""Defines `linear_cross_entropy`, which forms the logits of only a few rows at a time."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from tile_dsl import cdiv, custom_op
from tile_ops.kernels.softmax import Shaping, cross_entropy_rows, scale_rows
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
_TRAINED = "x", "weight", "bias"
_SHAPING = "float softcap=0., float logit_scale=1., float label_smoothing=0."


def _reference(
    x: Tensor, weight: Tensor, target: Tensor, ignored: int, reduction: str, bias: Tensor | None, *shaping: float
) -> Tensor:
    softcap, scale, smoothing = shaping
    logits = as_rows(linear_op(x, weight, bias)).float() * scale
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    losses = F.cross_entropy(
        logits, target.flatten(), None, ignore_index=ignored, reduction="none", label_smoothing=smoothing
    )
    return _reduce(losses.view(target.shape), target, ignored, reduction)


@custom_op(
    name="linear_cross_entropy",
    schema='(Tensor x, Tensor weight, Tensor target, int ignore_index=-100, str reduction="mean", Tensor? bias=None, '
    f"{_SHAPING}) -> Tensor",
    reference=_reference,
    autocast=True,
    reserved=True,
)
def _loss(x: Tensor, weight: Tensor, target: Tensor, ignored: int, reduction: str, *rest: Any) -> Tensor:
    _check(x, weight, target, reduction, *rest)
    return _reduce(_in_chunks(x, weight, target, None, ignored, [False] * 3, *rest)[0], target, ignored, reduction)


@_loss.fake
def _fake(x: Tensor, weight: Tensor, target: Tensor, ignored: int, reduction: str, *rest: Any) -> Tensor:
    _check(x, weight, target, reduction, *rest)
    return x.new_empty(target.shape if reduction == "none" else (), dtype=torch.float32)


@_loss.forward
def _forward(needs_grad: set[str], **given: Any) -> tuple[Tensor, dict[str, Any]] | None:
    """The gradients are found while the logits are at hand, if all that is unknown is one harmless factor.

    In float16 that factor is the loss scale, without which they would underflow.
    """
    x, weight, target, ignored, reduction, *rest = given.values()
    if reduction == "none" or x.dtype == torch.float16:
        return None
    _check(x, weight, target, reduction, *rest)
    losses, *unscaled = _with_gradients(x.new_ones((), dtype=torch.float32), needs_grad, *given.values())
    return _reduce(losses, target, ignored, reduction), {"unscaled": unscaled}


@_loss.backward
def _gradients(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    bias: Tensor | None,
    softcap: float,
    logit_scale: float,
    label_smoothing: float,
    needs_grad: set[str],
    unscaled: list[Tensor] | None = None,
) -> dict[str, Tensor]:
    """It names what it reads, so the loss is not saved, and may be changed in place."""
    given = x, weight, target, ignore_index, reduction, bias, softcap, logit_scale, label_smoothing
    found = _with_gradients(gradient, needs_grad, *given)[1:] if unscaled is None else unscaled
    needed = {name: each for name, each in zip(_TRAINED, found, strict=True) if name in needs_grad}
    return needed if unscaled is None else {name: _scale_gradient(each, gradient) for name, each in needed.items()}


def _with_gradients(gradient: Tensor, needs_grad: set[str], *given: Any) -> Any:
    x, weight, target, ignored, reduction, *rest = given
    scale, needs = _row_scale(gradient, target, ignored, reduction), [name in needs_grad for name in _TRAINED]
    return _chunked(x, weight, target, scale, ignored, needs, *rest)


def _check(x: Tensor, weight: Tensor, target: Tensor, reduction: str, bias: Tensor | None, *shaping: float) -> None:
    op, (softcap, _, smoothing) = "linear_cross_entropy", shaping
    check_input(op, x)
    if weight.dim() != 2 or weight.shape[0] == 0:
        raise refuse(op, f"`weight` has shape {tuple(weight.shape)}", "pass a matrix with a row for each class")
    check_beside(op, x, "weight", weight, (weight.shape[0], x.shape[-1]), (x.dtype,))
    check_beside(op, x, "target", target, x.shape[:-1], (torch.int64,))
    check_beside(op, x, "bias", bias, weight.shape[:1], (x.dtype,))
    if reduction not in _REDUCTIONS:
        raise refuse(op, f"`reduction` is {reduction!r}", f"use one of {', '.join(map(repr, _REDUCTIONS))}")
    if not 0 <= softcap < math.inf:
        raise refuse(op, f"`softcap` is {softcap}", "pass a positive number, or 0 for no cap")
    if not 0 <= smoothing <= 1:
        raise refuse(op, f"`label_smoothing` is {smoothing}", "pass a number from 0 to 1")


def _reduce(losses: Tensor, target: Tensor, ignored: int, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignored).sum()


def _row_scale(gradient: Tensor, target: Tensor, ignored: int, reduction: str) -> Tensor:
    return (gradient / (target != ignored).sum() if reduction == "mean" else gradient).expand(target.shape)


def _new_results(
    x: Tensor, weight: Tensor, target: Tensor, _: Any, __: int, needs: list[bool], *rest: Any
) -> list[Tensor]:
    shapes = [
        shape if needed else (0,)
        for shape, needed in zip((x.shape, weight.shape, weight.shape[:1]), needs, strict=True)
    ]
    losses, grad_bias = (x.new_empty(shape, dtype=torch.float32) for shape in (target.shape, shapes[2]))
    return [losses, x.new_empty(shapes[0]), x.new_empty(shapes[1]), grad_bias]


def _in_chunks(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    scale: Tensor | None,
    ignored: int,
    needs: list[bool],
    bias: Tensor | None,
    *shaping: float,
) -> tuple[Tensor, ...]:
    """Each row's loss, and the gradients of the sum of `scale` times those. One that is not needed is empty."""
    needs_x, needs_weight, needs_bias = needs
    losses, grad_x, grad_weight, grad_bias = _new_results(
        x, weight, target, scale, ignored, [needs_x, False, needs_bias]
    )
    grad_bias.zero_()
    rows, chunks = as_rows(x), cdiv(target.numel(), CHUNK_ROWS)
    if chunks == 0:
        return losses, grad_x, weight.new_zeros(weight.shape) if needs_weight else grad_weight, grad_bias
    size, classes = cdiv(len(rows), chunks), len(weight)
    if classes % _ALIGNMENT:
        weight = F.pad(weight, (0, 0, 0, -classes % _LINE))
        bias = None if bias is None else F.pad(bias, (0, -classes % _LINE))
    launch = _kernel(x.dtype, scale is not None, Shaping(*shaping), *block_for(min(classes, _WIDEST), 32)[1:])
    per_row = [tensor.reshape(-1) for tensor in (target, scale, losses) if tensor is not None]
    for top in range(0, len(rows), size):
        chunk = slice(top, top + size)
        logits = linear_op(rows[chunk], weight, bias)
        launch(logits, *[tensor[chunk] for tensor in per_row], classes, ignored)
        if needs_bias:
            grad_bias += logits[:, :classes].sum(0, dtype=torch.float32)
        if needs_x:
            as_rows(grad_x)[chunk] = matmul_op(logits, weight)
        if needs_weight and top == 0:
            grad_weight = matmul_op(logits.mT, rows[chunk]).to(torch.float32 if chunks > _ROUNDED_SUMS else x.dtype)
        elif needs_weight:
            add_matmul(grad_weight, logits, rows[chunk], transpose_a=True)
        del logits  # before the next chunk's are made
    return losses, grad_x, grad_weight[:classes].to(x.dtype), grad_bias


@custom_op(reserved=True, replay=True)
def _scale_gradient(x: Tensor, factor: Tensor) -> Tensor:
    scaled: Tensor = scale_rows(as_rows(x), factor.reshape(1))
    return scaled.resize_(x.shape)


@cache
def _kernel(dtype: torch.dtype, has_scale: bool, shaping: Shaping, width: int, threads: int) -> Launch:
    row = example(torch.float32, 1)
    tensors = example(dtype, 1, 1), example(torch.int64, 1), row if has_scale else None, row
    launch: Launch = cross_entropy_rows.compile(*tensors, 1, 0, max(width, threads), threads, shaping).launch
    return launch


_chunked = custom_op(
    _in_chunks,
    name="_linear_cross_entropy_in_chunks",
    schema="(Tensor x, Tensor weight, Tensor target, Tensor scale, int ignore_index, bool[] needs, Tensor? bias, "
    f"{_SHAPING}) -> (Tensor, Tensor, Tensor, Tensor)",
    reserved=True,
)
_chunked.fake(_new_results)


@custom_op(
    schema="(Tensor x, Tensor weight, Tensor target, Tensor scale, int ignore_index, bool needs_x, bool needs_weight)"
    " -> (Tensor, Tensor, Tensor)",
    reserved=True,
)
def _linear_cross_entropy_with_gradients(
    x: Tensor, weight: Tensor, target: Tensor, scale: Tensor, ignore_index: int, needs_x: bool, needs_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Programs that the first release exported may name it."""
    losses, grad_x, grad_weight, _ = _chunked(
        x, weight, target, scale, ignore_index, [needs_x, needs_weight, False], None
    )
    return losses, grad_x, grad_weight


_scale_gradient.fake(lambda x, factor: x.new_empty(x.shape))
linear_cross_entropy = torch.ops.tile.linear_cross_entropy


def token_log_probs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    softcap: float = 0.0,
    logit_scale: float = 1.0,
) -> Tensor:
    """Each target's log-probability in float32, or 0 where it is ignored. A temperature is 1 / `logit_scale`."""
    losses: Tensor = linear_cross_entropy(x, weight, target, ignore_index, "none", bias, softcap, logit_scale)
    return -losses
