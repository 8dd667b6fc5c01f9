"""Reads an experts class's `_apply_gate`, to see whether the kernels have it as an epilogue."""

from __future__ import annotations

import operator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import fx

from tile_dsl.library import constant_under_compile
from tile_ops.kernels.experts.gates import Gate
from tile_ops.models.forwards import read_forms
from tile_ops.models.patterns import ADD, MULTIPLY, Form, Match, Mismatch, has_form, require
from tile_ops.models.torch_nn.fusing import activation_of, kind_of

_CLAMP = Form((torch.clamp, "clamp"), "input min max")
_SIGMOID = Form((torch.sigmoid, "sigmoid"), "input")
_CHUNK = Form((torch.chunk, "chunk"), "input chunks dim")
_ITEM = Form((operator.getitem,), "holder key")
_NEGATE = Form((operator.neg,), "input")


def plain_gate() -> tuple[float, None, float]:
    """Dynamo would take `Gate`'s own defaults for run-time floats, which it cannot pass into a checkpoint."""
    return 1.0, None, 0.0


class GateForm(NamedTuple):
    """`module`, `alpha` and `limit` name attributes, which are read at each call. `module` is the activation."""

    layout: str
    activation: str | None
    module: str | None
    alpha: str | None
    limit: str | None
    offset: float


def gate_of(experts: Any) -> Gate | None:
    """None if only torch can apply it."""
    if not getattr(experts, "has_gate", True):
        activation = activation_name(experts.act_fn)
        return None if activation is None else Gate(activation, "none", *plain_gate())
    form = None if "_apply_gate" in vars(experts) else _class_form(experts)
    return None if form is None else _gate(experts, form)


def has_concatenated_gate(experts: Any) -> bool:
    """Hooks and other changes to one module have no say in this, since they may go while its stacks stay."""
    if not getattr(experts, "has_gate", True):
        return False
    form = _class_form(experts)
    return bool(getattr(experts, "is_concatenated", True)) if form is None else form.layout == "concatenated"


def _class_form(experts: Any) -> GateForm | None:
    for absent, present, fields in _forms(type(experts), getattr(type(experts), "_apply_gate", None)):
        is_none = [getattr(experts, name, None) is None for name in (*absent, *present)]
        if fields is not None and is_none == [True] * len(absent) + [False] * len(present):
            return GateForm(*fields)
    return None


def activation_name(step: Any) -> str | None:
    return activation_of(step, may_square=True)


def _gate(experts: Any, form: GateForm) -> Gate | None:
    activation = form.activation if form.module is None else activation_name(getattr(experts, form.module))
    alpha = 1.0 if form.alpha is None else getattr(experts, form.alpha)
    limit = None if form.limit is None else getattr(experts, form.limit)
    is_limit = form.limit is None or (isinstance(limit, (int, float)) and limit > 0)
    if activation is None or not isinstance(alpha, (int, float)) or not is_limit:
        return None
    return Gate(activation, form.layout, float(alpha), None if limit is None else float(limit), form.offset)


@constant_under_compile
def _forms(owner: type, method: Any) -> tuple[Any, ...]:
    """As plain tuples, which Dynamo can take for constants. It guards `method`, and so sees a patch."""
    return tuple((*tested, form and tuple(form)) for *tested, form in read_forms(owner, _gate_form, "_apply_gate"))


def _gate_form(result: Any, x: fx.Node) -> GateForm:
    factors = Match().take(Match().take_cast(result), MULTIPLY)
    with suppress(Mismatch):
        return _form_of(factors[0], factors[1], x)
    return _form_of(factors[1], factors[0], x)


def _form_of(activated: Any, up: Any, x: fx.Node) -> GateForm:
    match, offset, limit = Match(), 0.0, None
    if has_form(up, ADD):
        up, offset = match.take(up, ADD)
        require(isinstance(offset, (int, float)))
    gate, activation, module, alpha = _activation(activated)
    if has_form(up, _CLAMP):
        (up, low, high), (gate, *bounds) = match.take(up, _CLAMP), match.take(gate, _CLAMP)
        require(bounds == [None, high] and match.take(low, _NEGATE) == [high])
        limit = _attribute(high)
    (layout, first), second = _part(gate, x), _part(up, x)
    require(first == 0 and second == (layout, 1))
    return GateForm(layout, activation, module, alpha, limit, float(offset))


def _activation(node: Any) -> tuple[Any, str | None, str | None, str | None]:
    """Its argument, and then the fields of `GateForm`."""
    require(isinstance(node, fx.Node))
    if node.op == "call_module":
        return node.args[0], None, node.target, None
    if has_form(node, MULTIPLY):
        gate, sigmoid = sorted(Match().take(node, MULTIPLY), key=lambda factor: has_form(factor, _SIGMOID))
        scaled = Match().take(Match().take(sigmoid, _SIGMOID)[0], MULTIPLY)
        require(gate in scaled)
        return gate, "silu", None, _attribute(scaled[1 - scaled.index(gate)])
    require(kind_of(node.target) and len(node.args) == 1 and not node.kwargs)
    return node.args[0], kind_of(node.target), None, None


def _attribute(node: Any) -> str:
    require(isinstance(node, fx.Node) and node.op == "get_attr")
    return str(node.target)


def _part(node: Any, x: fx.Node) -> tuple[str, int]:
    """The layout, and whether this is the gate (0) or the up projection (1)."""
    is_widened = isinstance(node, fx.Node) and node.op == "call_method" and node.target == "float"
    holder, key = Match().take(node.args[0] if is_widened else node, _ITEM)
    if holder is not x:
        require(Match().take(holder, _CHUNK) == [x, 2, -1])
        return "concatenated", key
    keys = [(..., slice(start, None, 2)) for start in (None, 0, 1)]
    require(key in keys)
    return "interleaved", key[1].start or 0
