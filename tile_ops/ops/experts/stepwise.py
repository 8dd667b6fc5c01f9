"""A mixture of experts in steps that torch can see: two grouped matmuls, with any function between and after them."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F

from tile_ops.kernels.experts.gates import Gate
from tile_ops.ops.experts.grouped import grouped_linear_op
from tile_ops.ops.gemm.arguments import TORCH_ACTIVATIONS

Tensor = torch.Tensor
Projection = tuple[Tensor, Tensor | None]  # a weight and a bias


def mix(
    x: Tensor,
    index: Tensor,
    shares: Tensor,
    projections: tuple[Projection, Projection],
    gate: Callable[[Tensor], Tensor],
    finish: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """`finish` takes each slot's result and expert. Rows are only ever permuted, so gradients need no atomics."""
    (up, up_bias), (down, down_bias) = projections
    count, is_own = up.shape[0], (index >= 0) & (index < up.shape[0])
    experts, pairs = torch.where(is_own, index, count).flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(count, device=x.device, dtype=experts.dtype), right=True)
    rows = x[:, None].expand(-1, index.shape[1], -1).flatten(0, 1).index_select(0, pairs)
    rows = grouped_linear_op(gate(grouped_linear_op(rows, up, ends, up_bias)), down, ends, down_bias)
    rows = rows if finish is None else finish(rows, experts.clamp(max=count - 1))
    results = torch.empty_like(rows).index_copy(0, pairs, rows).view(*index.shape, rows.shape[1])
    total: Tensor = torch.where(is_own[..., None], results * torch.where(is_own, shares, 0)[..., None], 0).sum(1)
    return total.to(rows.dtype)


def apply_gate(gate: Gate, projected: Tensor) -> Tensor:
    if gate.layout == "interleaved":
        x, *up = projected[:, 0::2], projected[:, 1::2]
    else:
        x, *up = projected.chunk(gate.parts, 1)
    if gate.limit is not None:
        x, up = x.clamp(max=gate.limit), [each.clamp(-gate.limit, gate.limit) for each in up]
    if gate.activation == "relu2":
        x = F.relu(x).square()
    else:
        x = TORCH_ACTIVATIONS[gate.activation](x) if gate.alpha == 1 else x * torch.sigmoid(gate.alpha * x)
    return x * (up[0] + gate.offset) if up else x
