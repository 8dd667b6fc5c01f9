"""Turns a layer's dense experts into quantised ones, in place, and back."""

from __future__ import annotations

from typing import Any

from torch import nn

from tile_ops.models.experts.gates import has_concatenated_gate
from tile_ops.models.experts.layers import dense_weight, fused_gate, is_transposed, weight_names
from tile_ops.nn.quant_experts import STACK_NAMES, QuantStack


def is_concatenated(module: Any, name: str) -> bool:
    """Whether a stack must interleave this weight's rows."""
    gate = fused_gate(module)
    has_halves = has_concatenated_gate(module) if gate is None else gate.layout == "concatenated"
    return has_halves and name == weight_names(module)[0]


def hold(module: Any, name: str, stack: QuantStack) -> None:
    """Puts `stack` in a dense weight's place."""
    if is_concatenated(module, name):
        vars(module)["_tile_interleaved"] = (name,)
    delattr(module, name)
    stack.replaces = name
    module.add_module(STACK_NAMES[name], stack.train(module.training))


def quantize(module: Any, format: str, group_size: int) -> None:
    names = weight_names(module)
    vars(module)["_tile_were_trained"] = [getattr(module, name).requires_grad for name in names]
    for name in names:
        hold(
            module,
            name,
            QuantStack.from_dense(dense_weight(module, name), format, group_size, is_concatenated(module, name)),
        )


def dequantize(module: Any) -> None:
    """Experts that came quantised stay so."""
    for name, was_trained in zip(weight_names(module), vars(module).pop("_tile_were_trained", ()), strict=False):
        weight = dense_weight(module, name)
        delattr(module, STACK_NAMES[name])
        stored = (weight.mT if is_transposed(module) else weight).contiguous()
        module.register_parameter(name, nn.Parameter(stored, requires_grad=was_trained))
