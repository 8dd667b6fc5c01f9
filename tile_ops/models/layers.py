"""Projections and norms."""

from __future__ import annotations

import re
from typing import Any

import torch

from tile_ops import nn
from tile_ops.models.formulas import formula_of
from tile_ops.models.swapping import Swapped
from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.ops.gemm.operators import linear
from tile_ops.ops.layers import rms_norm

Tensor = torch.Tensor

_linear, _rms_norm = linear.default, rms_norm.default

_NORMED = "x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.EPS)"
# For each way of writing the norm: whether one is added to the weight, and whether the weight's dtype counts.
_RMS_NORMS = {
    f"self.weight * ({_NORMED}).to(x.dtype)": (False, True),
    f"({_NORMED}).to(x.dtype) * self.weight": (False, True),
    f"(self.weight * ({_NORMED})).to(x.dtype)": (False, False),
    f"({_NORMED} * (1.0 + self.weight.float())).to(x.dtype)": (True, False),
}


class Linear(Swapped, nn.Linear):
    def _tile_summary(self) -> str:
        return "tile.linear"


class LayerNorm(Swapped, nn.LayerNorm):
    def _tile_summary(self) -> str:
        return "tile.layer_norm"


class RMSNorm(Swapped, nn.RMSNorm):
    def _tile_summary(self) -> str:
        return "tile.rms_norm"


class Conv1D(Swapped):
    """GPT-2's projection, whose weight is (in, out)."""

    def forward(self: Any, x: Tensor) -> Tensor:
        weight = self.weight
        if reason := reason_to_fall_back(x, weight):
            self.fallback = reason
            return super().forward(x)  # type: ignore[misc,no-any-return]
        result: Tensor = _linear(x, weight.T, self.bias)
        return result

    def _tile_summary(self) -> str:
        return "tile.linear"


class WrittenRMSNorm(Swapped):
    """An RMS norm that its author spelt out, as Llama's is."""

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        return {"_tile_form": rms_norm_form(original)}

    def forward(self: Any, *args: Tensor, **named: Tensor) -> Tensor:
        if self._tile_is_patched():
            return super().forward(*args, **named)  # type: ignore[misc,no-any-return]
        (x,), weight = (*args, *named.values()), self.weight
        if reason := reason_to_fall_back(x, weight) or _reason_not_to_scale(x, weight):
            self.fallback = reason
            return super().forward(x)  # type: ignore[misc,no-any-return]
        eps, adds_one, promotes = self._tile_form
        result: Tensor = _rms_norm(x, 1.0 + weight.float() if adds_one else weight, getattr(self, eps))
        return result.to(torch.promote_types(x.dtype, weight.dtype) if promotes else x.dtype)

    def _tile_summary(self) -> str:
        return "tile.rms_norm"


def rms_norm_form(original: type) -> tuple[str, bool, bool] | None:
    """The name of its epsilon and its entry in `_RMS_NORMS`, if the class is such a norm."""
    formula = formula_of(original)
    eps = re.search(r"keepdim=True\) \+ self\.(\w+)", formula)
    form = eps and _RMS_NORMS.get(formula.replace(f"self.{eps[1]})", "self.EPS)"))
    return (eps[1], *form) if eps and form else None


def _reason_not_to_scale(x: Tensor, weight: Tensor) -> str | None:
    fits = weight.shape == x.shape[-1:] and weight.dtype != torch.float64
    return None if fits else "the weight is not a vector of at most 32 bits for the last axis"


def dense_weight(layer: Any) -> Tensor | None:
    """The (out, in) weight of an accelerated dense projection. Reading a parametrised one might change state."""
    weight = layer._parameters.get("weight") if isinstance(layer, (Linear, Conv1D)) else None
    return weight.T if weight is not None and isinstance(layer, Conv1D) else weight
