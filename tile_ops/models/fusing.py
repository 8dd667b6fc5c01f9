"""Modules whose children run as one kernel, for as long as nothing could tell the difference."""

from __future__ import annotations

import re
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from tile_ops.models.formulas import formula_of
from tile_ops.models.layers import dense_weight
from tile_ops.models.swapping import Swapped
from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.nn.hooks import is_watched
from tile_ops.ops.gemm.operators import linear
from tile_ops.ops.layers import gated_linear

Tensor = torch.Tensor

_linear, _gated_linear = linear.default, gated_linear.default

_GATE, _UP = r"(?P<activation>(?:self|F)\.\w+)\(self\.(?P<gate>\w+)\(x\)\)", r"self\.(?P<up>\w+)\(x\)"
_GATED = [re.compile(rf"self\.(?P<down>\w+)\({left} \* {right}\)") for left, right in ((_GATE, _UP), (_UP, _GATE))]
_CHAIN = re.compile(r"(?:self\.\w+\()+x\)+")
_TRANSFORMERS_ACTIVATIONS = {
    "AccurateGELUActivation": "gelu_tanh",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "SiLUActivation": "silu",
}
_UNFUSED = "not fused while a child is quantised, skipped, or has a hook or an adapter"


def fusable_weight(layer: Any, x: Tensor | None = None) -> Tensor | None:
    """The layer's (out, in) weight, if a product with that is all that calling it on `x` would do."""
    weight = dense_weight(layer)
    if weight is None or is_watched(layer) or (x is not None and reason_to_fall_back(x, weight)):
        return None
    return weight


def activation_of(step: Any) -> str | None:
    """As `kind_of`, unless the step has to be called."""
    return None if isinstance(step, nn.Module) and is_watched(step) else kind_of(step)


def kind_of(step: Any) -> str | None:
    """The kernels' name for an activation module or function, if they have it."""
    if not isinstance(step, nn.Module):
        return "silu" if step is F.silu else "gelu" if step is F.gelu else "relu" if step is F.relu else None
    kind = type(step)
    if kind is nn.GELU:
        return "gelu_tanh" if step.approximate == "tanh" else "gelu"
    if kind.__module__ == "transformers.activations":
        return _TRANSFORMERS_ACTIVATIONS.get(kind.__name__)
    return "silu" if kind is nn.SiLU else "relu" if kind is nn.ReLU else None


def gated_form(original: type) -> tuple[str, ...] | None:
    """The names of the activation and of the three projections, if the class is a gated MLP."""
    found = next(filter(None, (pattern.fullmatch(formula_of(original)) for pattern in _GATED)), None)
    return (*found["activation"].split("."), found["gate"], found["up"], found["down"]) if found else None


def chain_form(original: type) -> tuple[str, ...] | None:
    """The attributes that the class calls one after another, if that is all that it does."""
    formula = formula_of(original)
    return tuple(re.findall(r"self\.(\w+)", formula)[::-1]) if _CHAIN.fullmatch(formula) else None


class GatedMLP(Swapped):
    """`down(activation(gate(x)) * up(x))`, under any names."""

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        return {"_tile_form": gated_form(original)}

    def forward(self: Any, *args: Tensor, **named: Tensor) -> Any:
        if self._tile_is_patched():
            return super().forward(*args, **named)  # type: ignore[misc]
        (x,) = *args, *named.values()
        operands = self._tile_operands(x)
        if operands is None:
            return super().forward(x)  # type: ignore[misc]
        return getattr(self, self._tile_form[-1])(_gated_linear(x, *operands))

    def _tile_operands(self: Any, x: Tensor | None) -> tuple[Any, ...] | None:
        holder, name, gate_name, up_name, _ = self._tile_form
        gate, up = getattr(self, gate_name), getattr(self, up_name)
        activation = activation_of(getattr(F if holder == "F" else self, name))
        gate_weight, up_weight = fusable_weight(gate, x), fusable_weight(up, x)
        if activation is None or gate_weight is None or up_weight is None or gate_weight.shape != up_weight.shape:
            return None
        return gate_weight, up_weight, gate.bias, up.bias, activation

    def _tile_activations(self: Any) -> list[Any]:
        holder, name = self._tile_form[:2]
        return [getattr(self, name)] if holder == "self" and self._tile_operands(None) else []

    def _tile_summary(self) -> str:
        return "tile.gated_linear" if self._tile_operands(None) else f"{_UNFUSED}, or its activation is unknown"


class Chain(Swapped):
    """Children called in turn, as by `nn.Sequential`. A projection takes in the activation that follows it."""

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        return {"_tile_form": chain_form(original)}

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        if self._tile_is_patched():
            return super().forward(*args, **named)  # type: ignore[misc]
        (x,) = *args, *named.values()
        steps, fused = steps_of(self, self._tile_form), False
        for step, following in zip(steps, [*steps[1:], None], strict=False):
            if fused:
                fused = False
                continue
            activation = activation_of(following)
            weight = fusable_weight(step, x) if activation and isinstance(x, Tensor) else None
            fused = weight is not None
            x = _linear(x, weight, step.bias, activation) if fused else step(x)
        return x

    def _tile_pairs(self: Any) -> list[tuple[Any, Any]]:
        """The projections that are fused now, with their activations."""
        pairs = pairwise(steps_of(self, self._tile_form))
        return [pair for pair in pairs if fusable_weight(pair[0]) is not None and activation_of(pair[1])]

    def _tile_activations(self) -> list[Any]:
        return [activation for _, activation in self._tile_pairs()]

    def _tile_summary(self) -> str:
        fused = {str(kind_of(activation)) for activation in self._tile_activations()}
        return f"tile.linear with {', '.join(sorted(fused))}" if fused else _UNFUSED


def steps_of(module: Any, names: tuple[str, ...] | None) -> list[Any]:
    """Without names, the module is a `Sequential`."""
    return list(module) if names is None else [getattr(module, name, None) for name in names]
