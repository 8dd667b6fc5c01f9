"""`torch.nn.Linear` on the shipped matmul."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.ops.gemm.arguments import LINEAR, TORCH_ACTIVATIONS, check_kind
from tile_ops.ops.gemm.operators import linear_op


class Linear(nn.Linear):
    """`torch.nn.Linear`, then `activation`, in one kernel. `fallback` says why a call went to torch, if one did."""

    activation: str = "none"
    fallback: str | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "none",
    ) -> None:
        check_kind(LINEAR, torch.float32, activation)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if reason := reason_to_fall_back(input, weight):
            self.fallback = reason
            return TORCH_ACTIVATIONS[self.activation](nn.functional.linear(input, weight, self.bias))
        result: Tensor = linear_op(input, weight, self.bias, self.activation)
        return result

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.activation == "none" else f", activation={self.activation!r}")
