"""What layers look like in an FX graph, be it Dynamo's or one that was read from a `forward`."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx


class Mismatch(Exception):
    """The graph is not what was looked for."""


class Form(NamedTuple):
    """The ways to write an operation, as functions or names of methods, and its parameters in order."""

    targets: tuple[Any, ...]
    parameters: str


MULTIPLY = Form((operator.mul, torch.mul, "mul"), "input other")
ADD = Form((operator.add, torch.add, "add"), "input other")
CAST = Form(("to", "float", "type_as"), "input dtype")
_POWER = Form((operator.pow, torch.pow, "pow"), "input exponent")
_MEAN = Form((torch.mean, "mean"), "input dim keepdim")
_RSQRT = Form((torch.rsqrt, "rsqrt"), "input")
# By the kernels' names for them.
ACTIVATIONS = {
    "relu": Form((F.relu, torch.relu, torch.relu_, "relu", "relu_"), "input inplace"),
    "silu": Form((F.silu,), "input inplace"),
    "gelu": Form((F.gelu,), "input approximate"),
}


class Match:
    """The nodes that a pattern has taken in."""

    def __init__(self) -> None:
        self.nodes: list[fx.Node] = []

    def take(self, node: Any, form: Form) -> list[Any]:
        """The node's arguments, with None for those that were left out."""
        require(has_form(node, form))
        names = form.parameters.split()
        given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        require(len(node.args) <= len(names) and set(given) <= set(names))
        self.nodes.append(node)
        return [given.get(name) for name in names]

    def take_cast(self, node: Any) -> Any:
        """What the node casts, or itself if it is no cast."""
        return self.take(node, CAST)[0] if has_form(node, CAST) else node

    def take_rms_norm(self, node: Any) -> tuple[Any, Any, Any, Any]:
        """Of `weight * normal`: those, `x` and `eps`. `normal` is `x * rsqrt(mean(x ** 2) + eps)` or a cast of it."""
        weight, normal = sorted(self.take(node, MULTIPLY), key=_is_normalised)
        x, scale = sorted(self.take(self.take_cast(normal), MULTIPLY), key=lambda factor: has_form(factor, _RSQRT))
        mean, eps = self.take(self.take(scale, _RSQRT)[0], ADD)
        squares, axis, keeps_axis = self.take(mean, _MEAN)
        base, exponent = self.take(squares, _POWER)
        require(base is x and exponent == 2 and axis == -1 and keeps_axis is True)
        return weight, normal, x, eps


def require(condition: Any) -> None:
    if not condition:
        raise Mismatch


def has_form(node: Any, form: Form) -> bool:
    return isinstance(node, fx.Node) and node.op in ("call_function", "call_method") and node.target in form.targets


def _is_normalised(node: Any) -> bool:
    node = node.args[0] if has_form(node, CAST) else node
    return has_form(node, MULTIPLY) and any(has_form(factor, _RSQRT) for factor in node.all_input_nodes)
