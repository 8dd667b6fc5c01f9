"""Modules whose children run as one kernel, for as long as nothing could tell the difference."""

from __future__ import annotations

import sys
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx, nn

from tile_ops.compat.imports import after_import
from tile_ops.compat.patches import Bindings, is_rebound, library_bindings
from tile_ops.compat.torch_internals import bias_of, is_called_plainly
from tile_ops.models.patterns import ACTIVATIONS, require
from tile_ops.models.swapping import Rewritten, Status, Swapped
from tile_ops.models.torch_nn.epilogues import down_operands, project_adding
from tile_ops.models.torch_nn.gated_forms import gated_form as gated_form
from tile_ops.models.torch_nn.layers import dense_weight
from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.nn.gated_mlp import Projection, gate_with, operator_for, read_projections
from tile_ops.ops.gemm.operators import linear_op
from tile_ops.ops.layers.gated_mlp import gated_mlp_op

# By module and class, so that transformers need not be imported: the kernels' name, and what it calls in `F`.
_ACTIVATION_CLASSES: dict[str, dict[str, tuple[str, ...]]] = {
    "torch.nn": {"GELU": ("gelu", "gelu"), "ReLU": ("relu", "relu"), "SiLU": ("silu", "silu")},
    "transformers.activations": {
        "AccurateGELUActivation": ("gelu_tanh",),
        "GELUActivation": ("gelu", "gelu"),
        "GELUTanh": ("gelu_tanh", "gelu"),
        "NewGELUActivation": ("gelu_tanh",),
        "ReLUSquaredActivation": ("relu2", "relu"),
        "SiLUActivation": ("silu", "silu"),
    },
}
_activations: dict[type, tuple[str, Bindings]] = {}  # of the modules that have been imported
_UNFUSED = "not fused while a child is quantised, skipped or patched, or has a hook or an adapter"
_UNGATED = (
    "not fused while a projection is unknown or skipped, has a hook or an adapter that PEFT must run,"
    " or is not cut in halves, or while the activation is unknown or has a hook"
)


def _learn_activations(module: str, classes: dict[str, tuple[str, ...]]) -> None:
    for name, (activation, *functions) in classes.items():
        kind = getattr(sys.modules[module], name, None)
        if isinstance(kind, type) and kind.__module__.startswith(module):
            _activations[kind] = activation, library_bindings(kind, *functions)


for _module, _classes in _ACTIVATION_CLASSES.items():
    after_import(_module, partial(_learn_activations, _module, _classes))


def fusable_weight(layer: Any, x: Tensor | None = None) -> Tensor | None:
    """The layer's (out, in) weight, if a matmul with that is all that calling it on `x` would do."""
    weight = dense_weight(layer)
    if weight is None or not is_called_plainly(layer) or (x is not None and reason_to_fall_back(x, weight)):
        return None
    return weight


def activation_of(step: Any, may_square: bool = False) -> str | None:
    """As `kind_of`, unless the step has to be called."""
    kind = kind_of(step, may_square)
    if kind is None or not isinstance(step, nn.Module):
        return kind
    return kind if is_called_plainly(step) and not is_rebound(_activations[type(step)][1]) else None


def kind_of(step: Any, may_square: bool = False) -> str | None:
    """The kernels' name for an activation module or function, if they have it. Only experts' have "relu2"."""
    if not isinstance(step, nn.Module):
        return next((name for name, form in ACTIVATIONS.items() if step is form.targets[0]), None)
    kind = type(step)
    if kind is nn.GELU and step.approximate == "tanh":
        return "gelu_tanh"
    name = _activations[kind][0] if kind in _activations else None
    return None if name == "relu2" and not may_square else name


def chain_form(result: Any, x: fx.Node) -> tuple[str, ...]:
    """The attributes that are called one after another."""
    before = _child_input(result)
    return (result.target,) if before is x else (*chain_form(before, x), result.target)


def _child_input(node: Any) -> Any:
    require(isinstance(node, fx.Node) and node.op == "call_module")
    return node.args[0]


class _Branch(Rewritten):
    """Its `_tile_forward` takes a residual too."""

    _tile_adds = True

    def _tile_adding(self: Any, residual: Tensor, *args: Any, **named: Any) -> Any:
        if self._tile_is_patched() or self._tile_is_wrapped():
            return residual + self.forward(*args, **named)
        return self._tile_forward(*args, *named.values(), residual)


def _added(residual: Tensor | None, x: Any) -> Any:
    return x if residual is None else residual + x


class GatedMLP(_Branch):
    """`down(activation(gate(x)) * up(x))`, under any names. Gate and up may be the halves of one projection."""

    _tile_runs, _tile_pattern = "tile.gated_linear", staticmethod(gated_form)

    def _tile_forward(self: Any, x: Any, residual: Tensor | None = None) -> Any:
        form, activation = self._tile_form, activation_of(self._tile_activation())
        projections = self._tile_projections(x) if activation and isinstance(x, Tensor) else []
        if activation is None or not projections:
            return _added(residual, self._tile_original.forward(self, x))
        if torch.is_grad_enabled() and (whole := self._tile_whole(projections, activation, x, residual)):
            return gated_mlp_op(x, *whole)
        x = gate_with(projections, x, activation, form.gate_first)
        for name in form.rest[:-1]:
            x = getattr(self, name)(x)
        return project_adding(getattr(self, form.rest[-1]), x, residual) if form.rest else _added(residual, x)

    def _tile_whole(self, found: list[Projection], activation: str, x: Tensor | None, residual: Any) -> tuple[Any, ...]:
        """The arguments of `gated_mlp_op` after `x`. Empty unless the module is three dense projections and no more."""
        gating = _dense_operands(found, activation) if len(self._tile_form.rest) == 1 else None
        down = gating and down_operands(self._tile_last(), x, residual)
        return (*gating, *down) if gating and down else ()

    def _tile_last(self) -> Any:
        return next(iter(steps_of(self, self._tile_form.rest[-1:])), None)

    def _tile_activation(self) -> Any:
        step = self._tile_form.activation
        return getattr(self, step, None) if isinstance(step, str) else step

    def _tile_projections(self, x: Tensor | None) -> list[Projection]:
        """Empty if they must be called."""
        form = self._tile_form
        found = read_projections(steps_of(self, form.projections), x, dense_weight)
        if not (found and isinstance(found[0].base, Swapped) and isinstance(found[-1].base, Swapped)):
            return []
        for each in form.widths:
            width = getattr(self, each, None) if isinstance(each, str) else each
            if not isinstance(width, int) or 2 * width != found[0].outputs:
                return []
        return found

    def _tile_operands(self) -> tuple[Any, ...] | None:
        """The arguments after `x` of `gated_mlp_op`, or else of `gated_linear` with no adapter, if either trains it."""
        activation, found = activation_of(self._tile_activation()), self._tile_projections(None)
        if not (activation and found):
            return None
        return self._tile_whole(found, activation, None, None) or _dense_operands(found, activation)

    def _tile_pairs(self) -> list[tuple[Any, Any]]:
        """The projections that are fused now, with their activations."""
        step = self._tile_activation()
        return [(each.base, step) for each in self._tile_projections(None)] if activation_of(step) else []

    def _tile_status(self) -> Status:
        if not self._tile_pairs():
            return Status(False, _UNGATED)
        found = self._tile_projections(None)
        return Status(True, f"tile.{operator_for(found)}{', with LoRA' * any(each.adapter for each in found)}")


def _dense_operands(found: list[Projection], activation: str) -> tuple[Any, ...] | None:
    if operator_for(found) != "gated_linear" or any(each.adapter for each in found):
        return None
    gate, up = found
    return gate.weight, up.weight, bias_of(gate.base), bias_of(up.base), activation


class Chain(_Branch):
    """Children called in turn, as by `nn.Sequential`. An activation becomes the epilogue of the projection before."""

    _tile_runs, _tile_pattern = "tile.linear", staticmethod(chain_form)

    def _tile_forward(self, x: Any, residual: Tensor | None = None) -> Any:
        steps, fused = steps_of(self, self._tile_form), False
        for step, following in zip(steps, [*steps[1:], None], strict=False):
            if fused:
                fused = False
                continue
            if following is None:
                return project_adding(step, x, residual)
            activation = activation_of(following)
            weight = fusable_weight(step, x) if activation and isinstance(x, Tensor) else None
            fused = weight is not None
            x = linear_op(x, weight, bias_of(step), activation) if fused else step(x)
        return _added(residual, x)

    def _tile_last(self) -> Any:
        return steps_of(self, self._tile_form)[-1]

    def _tile_pairs(self) -> list[tuple[Any, Any]]:
        pairs = pairwise(steps_of(self, self._tile_form))
        return [pair for pair in pairs if fusable_weight(pair[0]) is not None and activation_of(pair[1])]

    def _tile_status(self) -> Status:
        fused = sorted({str(kind_of(activation)) for _, activation in self._tile_pairs()})
        return Status(True, f"{self._tile_runs} with {', '.join(fused)}") if fused else Status(False, _UNFUSED)


def steps_of(module: Any, names: tuple[str, ...] | None) -> list[Any]:
    """Without names, the module is a `Sequential`."""
    return list(module) if names is None else [getattr(module, name, None) for name in names]
