"""The ways in which a `forward` writes a gated MLP."""

from __future__ import annotations

import operator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from tile_ops.models.patterns import MULTIPLY, Form, Match, Mismatch, has_form, require

_ITEM = Form((operator.getitem,), "holder key")
_CHUNK = Form((torch.chunk, "chunk", torch.tensor_split, "tensor_split"), "input chunks dim")
_SPLIT = Form((torch.split, "split"), "input split_size dim")
_DIVIDE = Form((operator.floordiv,), "input other")
_SIZE = Form(("size",), "input dim")
_ATTRIBUTE = Form((getattr,), "holder name")


class GatedForm(NamedTuple):
    """Children are given by the names of their attributes."""

    activation: Any  # a child, or a function
    projections: tuple[str, ...]  # the gate and the up projection, or one whose halves they are
    gate_first: bool
    widths: tuple[int | str, ...]  # numbers or attributes, which cut that one in halves only if each is a half's width
    rest: tuple[str, ...]  # called in turn on the product


class _Half(NamedTuple):
    whole: Any
    is_first: bool
    widths: tuple[int | str, ...]


def gated_form(result: Any, x: fx.Node) -> GatedForm:
    rest: tuple[str, ...] = ()
    while _is_child(result):
        result, rest = result.args[0], (result.target, *rest)
    first, second = Match().take(result, MULTIPLY)
    with suppress(Mismatch):
        return _product(first, second, x, rest)
    return _product(second, first, x, rest)


def _product(activated: Any, up: Any, x: fx.Node, rest: tuple[str, ...]) -> GatedForm:
    require(isinstance(activated, fx.Node) and len(activated.args) == 1 and not activated.kwargs)
    require(_is_child(activated) or any(activated.target is function for function in vars(F).values()))
    gate = activated.args[0]
    require(gate is not up)  # an activation may work in place
    if _is_child(gate):
        return GatedForm(activated.target, (_projection(gate, x), _projection(up, x)), True, (), rest)
    gate, up = _half(gate), _half(up)
    require(gate.whole is up.whole and gate.is_first != up.is_first)
    return GatedForm(activated.target, (_projection(gate.whole, x),), gate.is_first, gate.widths + up.widths, rest)


def _is_child(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_module"


def _projection(node: Any, x: fx.Node) -> str:
    require(_is_child(node) and node.args[0] is x)
    return str(node.target)


def _half(node: Any) -> _Half:
    """A chunk, a part of a split, or a slice, along the last axis."""
    holder, key = Match().take(node, _ITEM)
    if isinstance(key, tuple):
        require(len(key) == 2 and key[0] is ... and isinstance(key[1], slice) and key[1].step is None)
        start, stop = key[1].start, key[1].stop
        require((start is None) != (stop is None))
        return _Half(holder, start is None, _width(stop if start is None else start, holder))
    require(key in (0, 1))
    if has_form(holder, _CHUNK):
        whole, count, axis = Match().take(holder, _CHUNK)
        require(count == 2 and axis == -1)
        return _Half(whole, key == 0, ())
    whole, sizes, axis = Match().take(holder, _SPLIT)
    sizes = sizes if isinstance(sizes, (list, tuple)) else (sizes, sizes)
    require(len(sizes) == 2 and axis == -1)
    return _Half(whole, key == 0, _width(sizes[0], whole) + _width(sizes[1], whole))


def _width(size: Any, whole: Any) -> tuple[int | str, ...]:
    """What is left to check: nothing, if it is written as half of the last axis."""
    if isinstance(size, int):
        return (size,)
    if isinstance(size, fx.Node) and size.op == "get_attr":
        return (str(size.target),)
    length, divisor = Match().take(size, _DIVIDE)
    if has_form(length, _SIZE):
        measured, axis = Match().take(length, _SIZE)
    else:
        shape, axis = Match().take(length, _ITEM)
        measured, name = Match().take(shape, _ATTRIBUTE)
        require(name == "shape")
    require(measured is whole and axis == -1 and divisor == 2)
    return ()
