"""Calls of projections that take in their neighbours' work. Each does the plain thing where someone could tell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tile_dsl.library import autocast_argument
from tile_ops.compat.torch_internals import bias_of, is_called_plainly
from tile_ops.models.torch_nn.layers import dense_weight
from tile_ops.nn.fallback import is_plain, is_plain_weight
from tile_ops.nn.quant_linear import QuantLinear
from tile_ops.ops.layers.blocks_quantized import dequant_linear_add, dequant_qkv_linear
from tile_ops.ops.layers.projections import qkv_linear_op
from tile_ops.ops.layers.residual import linear_add_op
from tile_ops.ops.layers.residual_norm import dequant_linear_add_norm, linear_add_norm


class BeforeNorm:
    """A residual whose sum goes straight to a norm. A GEMM that works that out too leaves it in `normed`."""

    def __init__(self, residual: Tensor, operands: tuple[Any, ...]) -> None:
        self.residual, self.operands = residual, operands
        self.normed: Tensor | None = None

    def __add__(self, other: Any) -> Any:
        return self.residual + other


def _bare_weight(layer: Any) -> Tensor | None:
    """The (out, in) weight, if a matmul with that is all that calling the layer on a plain input would do."""
    weight = dense_weight(layer)
    return weight if weight is not None and is_called_plainly(layer) and is_plain_weight(weight) else None


def _is_bare_quantized(layer: Any, x: Any) -> bool:
    """The same for a quantised layer, when no gradient passes through it."""
    if getattr(type(layer), "forward", None) is not QuantLinear.forward:
        return False
    trains = torch.is_grad_enabled() and (x.requires_grad or (layer.bias is not None and layer.bias.requires_grad))
    return not (trains or layer.batch_invariant) and is_called_plainly(layer)


def _can_add(residual: Tensor, x: Tensor, outputs: int) -> bool:
    """Torch's sum would keep the residual's strides."""
    fits = residual.is_contiguous() and residual.shape == (*x.shape[:-1], outputs) and residual.device == x.device
    return fits and residual.dtype in (torch.float32, x.dtype)


def project_adding(layer: Any, x: Any, residual: Tensor | BeforeNorm | None) -> Any:
    """`residual + layer(x)`, or with no residual `layer(x)`."""
    if residual is None:
        return layer(x)
    if not is_plain(x):
        return residual + layer(x)
    if isinstance(residual, BeforeNorm):
        return _project_normalising(layer, x, residual)
    if (weight := _bare_weight(layer)) is not None and _can_add(residual, x := autocast_argument(x), weight.shape[0]):
        return linear_add_op(x, weight, bias_of(layer), residual)
    is_trained = torch.is_grad_enabled() and residual.requires_grad
    if (
        not is_trained
        and _is_bare_quantized(layer, x)
        and _can_add(residual, x := autocast_argument(x), layer.out_features)
    ):
        return dequant_linear_add(x, residual, *layer._operands())
    return residual + layer(x)


def _project_normalising(layer: Any, x: Tensor, given: BeforeNorm) -> Any:
    residual, weight = given.residual, _bare_weight(layer)
    if weight is not None and _can_add(residual, x, weight.shape[0]):
        total, given.normed = linear_add_norm(x, residual, *given.operands, weight, bias_of(layer))
    elif _is_bare_quantized(layer, x) and _can_add(residual, x, layer.out_features):
        total, given.normed = dequant_linear_add_norm(x, residual, *given.operands, *layer._operands())
    else:
        total = residual + layer(x)
    return total


def down_operands(layer: Any, x: Tensor | None, residual: Any) -> tuple[Any, ...] | None:
    """The last arguments of `gated_mlp_op` on `x`, or None if the down projection or the addition must stand apart."""
    weight = _bare_weight(layer)
    if weight is None or not (x is None or residual is None or _can_add(residual, autocast_argument(x), len(weight))):
        return None
    return weight, bias_of(layer), residual


def project_together(layers: Sequence[Any], x: Any, tables: Any, shapes: Sequence[Any]) -> tuple[Any, bool]:
    """The results of three layers, or None if they must be called; and whether the first two are rotated.

    `tables` are the cosines and sines for that, and `shapes` how those two will be viewed as heads.
    """
    if not is_plain(x):
        return None, False
    weights = [_bare_weight(layer) for layer in layers]
    are_dense = all(weight is not None for weight in weights)
    if not (are_dense or all(_is_bare_quantized(layer, x) for layer in layers)):
        return None, False
    rotates = _can_rotate(x, tables, shapes)
    tables = tables if rotates else (None, None)
    if are_dense:
        return qkv_linear_op(x, *weights, *[bias_of(layer) for layer in layers], *tables), rotates
    q, k, v = layers
    return dequant_qkv_linear(autocast_argument(x), *tables, *q._operands(), *k._operands(), *v._operands()), rotates


def _can_rotate(x: Tensor, tables: Any, shapes: Sequence[Any]) -> bool:
    if not isinstance(tables, (tuple, list)) or len(tables) != 2 or x.dim() != 3 or not all(map(is_plain, tables)):
        return False
    cos, sin = tables
    if cos.dim() != 3 or cos.shape != sin.shape or cos.requires_grad or sin.requires_grad:
        return False
    (batch, length, size), (rows, tokens, _) = cos.shape, x.shape
    views = [shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape for shape in shapes]
    are_heads = all(len(view) == 4 and (view[0], view[1], view[3]) == (rows, tokens, size) for view in views)
    # Under autocast the tables stay in float32, and attention would round the result anyway.
    keeps_dtype = cos.dtype == sin.dtype == x.dtype or torch.is_autocast_enabled(x.device.type)
    return are_heads and keeps_dtype and size % 2 == 0 and length == tokens and (batch == 1 or batch == rows)
