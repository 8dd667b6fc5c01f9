"""The gated MLP of Llama and its kin."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from tile_ops.compat.torch_internals import is_dtensor, is_hooked, stored_parameter
from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.nn.linear import Linear
from tile_ops.ops.gemm.arguments import TORCH_ACTIVATIONS
from tile_ops.ops.layers.gated import check_activation, gated_linear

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
        gate, up = self.gate_proj, self.up_proj
        if _is_bare_linear(x, gate) and _is_bare_linear(x, up):
            hidden = _gated_linear(x, gate.weight, up.weight, gate.bias, up.bias, self.activation)
        else:
            hidden = TORCH_ACTIVATIONS[self.activation](gate(x)) * up(x)
        result: Tensor = self.down_proj(hidden)
        return result

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


def _is_bare_linear(x: Tensor, layer: Any) -> bool:
    """Whether reading the layer's parameters is the same as calling it."""
    forward = type(layer).forward
    is_linear = forward is nn.Linear.forward or (forward is Linear.forward and layer.activation == "none")
    weight = stored_parameter(layer, "weight") if is_linear and not is_hooked(layer) else None
    return weight is not None and not is_dtensor(weight) and reason_to_fall_back(x, weight) is None
