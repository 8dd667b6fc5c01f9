"""The gated MLP of Llama and its kin."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.nn.hooks import is_watched
from tile_ops.nn.linear import Linear
from tile_ops.ops.gemm.arguments import TORCH_ACTIVATIONS
from tile_ops.ops.layers.gated import check_activation, gated_linear

Tensor = torch.Tensor

_gated_linear = gated_linear.default


class GatedMLP(nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, of which all but `down_proj` is one kernel.

    While `gate_proj` or `up_proj` has a hook or an adapter, or has been replaced, each is called as a module.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "silu",
    ) -> None:
        check_activation(activation)
        super().__init__()
        self.hidden_size, self.intermediate_size, self.activation = hidden_size, intermediate_size, activation
        self.gate_proj = Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = Linear(intermediate_size, hidden_size, bias, device, dtype)

    @property
    def fallback(self) -> str | None:
        """Why a call went to torch, if one did."""
        return next(filter(None, (getattr(child, "fallback", None) for child in self.children())), None)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down_proj(gated_projection(x, self.gate_proj, self.up_proj, self.activation))
        return result

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


def gated_projection(x: Tensor, gate: Any, up: Any, activation: str) -> Tensor:
    """`activation(gate(x)) * up(x)`, for any two modules."""
    if can_fuse(x, gate, up):
        result: Tensor = _gated_linear(x, gate.weight, up.weight, gate.bias, up.bias, activation)
    else:
        result = TORCH_ACTIVATIONS[activation](gate(x)) * up(x)
    return result


def can_fuse(x: Tensor, gate: Any, up: Any) -> bool:
    """Whether reading the two layers' parameters is the same as calling them."""
    return _is_bare_linear(x, gate) and _is_bare_linear(x, up)


def _is_bare_linear(x: Tensor, layer: Any) -> bool:
    forward = type(layer).forward
    if not (forward is nn.Linear.forward or (forward is Linear.forward and layer.activation == "none")):
        return False
    if is_watched(layer):
        return False
    # Reading a parametrised weight computes it, and may change state.
    weight = layer._parameters.get("weight")
    if weight is None or type(weight).__name__ == "DTensor":
        return False
    return reason_to_fall_back(x, weight) is None
