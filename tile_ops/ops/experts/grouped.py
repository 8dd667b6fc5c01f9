"""Defines `grouped_linear`: a linear layer in which each run of rows has a weight of its own."""

from __future__ import annotations

import torch

from tile_dsl import custom_op
from tile_ops.ops.experts import launch
from tile_ops.ops.gemm.operators import linear_op
from tile_ops.ops.layers.rows import DTYPES, check_beside, check_input, refuse

Tensor = torch.Tensor

INDEX_DTYPES = (torch.int64, torch.int32)


def _reference(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
    """For forward mode and torch.func. Each group multiplies all the rows, so that no size depends on `offsets`."""
    groups = (torch.arange(x.shape[0], device=x.device)[:, None] >= offsets).sum(1, keepdim=True)
    result = x.new_zeros(x.shape[0], weight.shape[1])
    for group in range(weight.shape[0]):
        own = linear_op(torch.where(groups == group, x, 0), weight[group], None if bias is None else bias[group])
        result = torch.where(groups == group, own, result)
    return result


@custom_op(name="grouped_linear", reference=_reference, autocast=True, reserved=True)
def grouped_linear_op(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
    shape = _check(x, weight, offsets, bias)
    if 0 in shape or len(weight) == 0:
        return x.new_zeros(shape)
    rows = launch.cut_into_tiles(offsets, len(x), launch.height_for(len(x), len(weight), x))
    return launch.clear_after(launch.grouped_gemm(x, weight, bias, rows)[0], offsets)


@grouped_linear_op.backward
def _gradients(gradient: Tensor, x: Tensor, weight: Tensor, offsets: Tensor, needs_grad: set[str]) -> dict[str, Tensor]:
    found = {}
    if "x" in needs_grad:
        found["x"] = grouped_linear_op(gradient, weight.mT, offsets)
    if "weight" in needs_grad:
        is_transposed = launch.is_transposed(weight)
        found["weight"] = (
            _grouped_outer(x, gradient, offsets).mT if is_transposed else _grouped_outer(gradient, x, offsets)
        )
    if "bias" in needs_grad:
        found["bias"] = _grouped_outer(gradient, gradient.new_ones(len(gradient), 1), offsets)[..., 0]
    return found


@custom_op(reserved=True)
def _grouped_outer(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """For each group, its rows of `a`, transposed, times its rows of `b`."""
    if 0 in (*a.shape, *b.shape, len(offsets)):
        return a.new_zeros(len(offsets), a.shape[1], b.shape[1])
    return launch.outer_gemm(a, b, None, None, offsets.int())


@_grouped_outer.backward
def _outer_gradients(gradient: Tensor, a: Tensor, b: Tensor, offsets: Tensor) -> dict[str, Tensor]:
    return {"a": grouped_linear_op(b, gradient, offsets), "b": grouped_linear_op(a, gradient.mT, offsets)}


grouped_linear_op.fake(lambda x, *rest: x.new_empty(_check(x, *rest)))
_grouped_outer.fake(lambda a, b, offsets: a.new_empty(offsets.shape[0], a.shape[1], b.shape[1]))


def check_rows(op: str, x: Tensor) -> None:
    check_input(op, x)
    if x.dim() != 2:
        raise refuse(op, f"`x` has shape {tuple(x.shape)}", "pass a matrix, such as `x.flatten(0, -2)`")


def check_weights(op: str, x: Tensor, name: str, weight: Tensor, bias: Tensor | None, shape: tuple[int, ...]) -> None:
    """`name` goes before "weight" and "bias"."""
    check_beside(op, x, f"{name}weight", weight, shape, (x.dtype,))
    check_beside(op, x, f"{name}bias", bias, shape[:2], (*DTYPES, x.dtype))


def leading_sizes(op: str, name: str, weight: Tensor) -> tuple[int, int]:
    if weight.dim() != 3:
        raise refuse(op, f"`{name}` has shape {tuple(weight.shape)}", "pass one of shape (experts, out, in)")
    return weight.shape[0], weight.shape[1]


def _check(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None) -> tuple[int, int]:
    op = "grouped_linear"
    check_rows(op, x)
    groups, columns = leading_sizes(op, "weight", weight)
    check_weights(op, x, "", weight, bias, (groups, columns, x.shape[1]))
    check_beside(op, x, "offsets", offsets, (groups,), INDEX_DTYPES)
    return x.shape[0], columns


grouped_linear = torch.ops.tile.grouped_linear
