"""Modules whose children run as one kernel, for as long as nothing could tell the difference."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, fx, nn

from tile_ops.compat.torch_internals import is_hooked
from tile_ops.models.patterns import ACTIVATIONS, MULTIPLY, Match, require
from tile_ops.models.swapping import Rewritten, Status
from tile_ops.models.torch_nn.layers import dense_weight
from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.ops.gemm.operators import linear_op
from tile_ops.ops.layers.gated import gated_linear_op

# By name, so that transformers need not be imported.
_TRANSFORMERS_ACTIVATIONS = {
    "AccurateGELUActivation": "gelu_tanh",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "SiLUActivation": "silu",
}
_UNFUSED = "not fused while a child is quantised, skipped, or has a hook or an adapter"


def fusable_weight(layer: Any, x: Tensor | None = None) -> Tensor | None:
    """The layer's (out, in) weight, if a matmul with that is all that calling it on `x` would do."""
    weight = dense_weight(layer)
    if weight is None or is_hooked(layer) or (x is not None and reason_to_fall_back(x, weight)):
        return None
    return weight


def activation_of(step: Any) -> str | None:
    """As `kind_of`, unless the step has to be called."""
    return None if isinstance(step, nn.Module) and is_hooked(step) else kind_of(step)


def kind_of(step: Any) -> str | None:
    """The kernels' name for an activation module or function, if they have it."""
    if not isinstance(step, nn.Module):
        return next((name for name, form in ACTIVATIONS.items() if step is form.targets[0]), None)
    kind = type(step)
    if kind is nn.GELU:
        return "gelu_tanh" if step.approximate == "tanh" else "gelu"
    if kind.__module__ == "transformers.activations":
        return _TRANSFORMERS_ACTIVATIONS.get(kind.__name__)
    return "silu" if kind is nn.SiLU else "relu" if kind is nn.ReLU else None


class GatedForm(NamedTuple):
    activation: Any  # a function, or like the others the name of an attribute
    gate: str
    up: str
    down: str


def gated_form(result: Any, x: fx.Node) -> GatedForm:
    factors = Match().take(_child_input(result), MULTIPLY)
    activated, up = sorted(factors, key=lambda factor: isinstance(factor, fx.Node) and factor.args == (x,))
    require(isinstance(activated, fx.Node) and len(activated.args) == 1 and not activated.kwargs)
    require(activated.op == "call_module" or any(activated.target is function for function in vars(F).values()))
    require(_child_input(activated.args[0]) is x and _child_input(up) is x)
    return GatedForm(activated.target, activated.args[0].target, up.target, result.target)


def chain_form(result: Any, x: fx.Node) -> tuple[str, ...]:
    """The attributes that are called one after another."""
    before = _child_input(result)
    return (result.target,) if before is x else (*chain_form(before, x), result.target)


def _child_input(node: Any) -> Any:
    require(isinstance(node, fx.Node) and node.op == "call_module")
    return node.args[0]


class GatedMLP(Rewritten):
    """`down(activation(gate(x)) * up(x))`, under any names."""

    _tile_runs, _tile_pattern = "tile.gated_linear", staticmethod(gated_form)

    def _tile_forward(self: Any, x: Tensor) -> Any:
        operands = self._tile_operands(x)
        if operands is None:
            return self._tile_original.forward(self, x)
        return getattr(self, self._tile_form.down)(gated_linear_op(x, *operands))

    def _tile_parts(self) -> list[Any]:
        return [getattr(self, part) if isinstance(part, str) else part for part in self._tile_form[:3]]

    def _tile_operands(self, x: Tensor | None) -> tuple[Any, ...] | None:
        step, gate, up = self._tile_parts()
        activation = activation_of(step)
        gate_weight, up_weight = fusable_weight(gate, x), fusable_weight(up, x)
        if activation is None or gate_weight is None or up_weight is None or gate_weight.shape != up_weight.shape:
            return None
        return gate_weight, up_weight, gate.bias, up.bias, activation

    def _tile_pairs(self) -> list[tuple[Any, Any]]:
        """The projections that are fused now, with their activations."""
        step, gate, up = self._tile_parts()
        return [(gate, step), (up, step)] if self._tile_operands(None) else []

    def _tile_status(self) -> Status:
        is_fused = bool(self._tile_pairs())
        return Status(is_fused, self._tile_runs if is_fused else f"{_UNFUSED}, or its activation is unknown")


class Chain(Rewritten):
    """Children called in turn, as by `nn.Sequential`. An activation becomes the epilogue of the projection before."""

    _tile_runs, _tile_pattern = "tile.linear", staticmethod(chain_form)

    def _tile_forward(self, x: Any) -> Any:
        steps, fused = steps_of(self, self._tile_form), False
        for step, following in zip(steps, [*steps[1:], None], strict=False):
            if fused:
                fused = False
                continue
            activation = None if following is None else activation_of(following)
            weight = fusable_weight(step, x) if activation and isinstance(x, Tensor) else None
            fused = weight is not None
            x = linear_op(x, weight, step.bias, activation) if fused else step(x)
        return x

    def _tile_pairs(self) -> list[tuple[Any, Any]]:
        pairs = pairwise(steps_of(self, self._tile_form))
        return [pair for pair in pairs if fusable_weight(pair[0]) is not None and activation_of(pair[1])]

    def _tile_status(self) -> Status:
        fused = sorted({str(kind_of(activation)) for _, activation in self._tile_pairs()})
        return Status(True, f"{self._tile_runs} with {', '.join(fused)}") if fused else Status(False, _UNFUSED)


def steps_of(module: Any, names: tuple[str, ...] | None) -> list[Any]:
    """Without names, the module is a `Sequential`."""
    return list(module) if names is None else [getattr(module, name, None) for name in names]
