"""Gathers each quantised layer's tensors from a file, and makes its weight of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from tile_dsl import TileError
from tile_ops.checkpoints.files import FETCH_AGAIN, SAME_CONFIG
from tile_ops.checkpoints.settings import Settings
from tile_ops.quant.formats import SAVED_NAMES, QuantizedWeight

Parts = dict[str, Tensor]  # a layer's tensors, by what follows its name

_OUR_MARKS = ("header", "codes")


class Place(NamedTuple):
    """A dense layer: its names in the file and in the model, the module on the meta device, and its (out, in)."""

    saved_name: str
    name: str
    module: Any
    shape: tuple[int, int]


class Method(ABC):
    """A `quant_method` of another tool. Making one checks its settings, and touches no tensor."""

    marks: tuple[str, ...]  # the parts that show a layer to be quantised
    names: tuple[str, ...]  # all that it may have, but for its bias

    @abstractmethod
    def __init__(self, settings: Settings) -> None: ...

    @abstractmethod
    def read(self, parts: Parts, place: Place) -> QuantizedWeight: ...


def take_layers(tensors: dict[str, Tensor], method: type[Method]) -> dict[str, Parts]:
    """Moves the tensors of each quantised layer, but for its bias, to a dictionary under the layer's name."""
    endings = [f".{mark}" for mark in _OUR_MARKS + method.marks]
    layers = dict.fromkeys(key.removesuffix(end) for key in tensors for end in endings if key.endswith(end))
    names = dict.fromkeys(SAVED_NAMES + method.names)
    return {
        layer: {name: tensors.pop(f"{layer}.{name}") for name in names if f"{layer}.{name}" in tensors}
        for layer in layers
    }


def is_ours(parts: Parts) -> bool:
    return any(mark in parts for mark in _OUR_MARKS)


def read_layer(parts: Parts, place: Place, method: Method | None) -> QuantizedWeight:
    if is_ours(parts) or method is None:
        check_names(parts, (), SAVED_NAMES)
        weight = QuantizedWeight.from_state(parts, "")
    else:
        weight = method.read(parts, place)
    check_size((weight.out_features, weight.in_features), place)
    return weight


def check_size(shape: tuple[int, ...], place: Place) -> None:
    if shape != place.shape:
        found, wanted = (" by ".join(map(str, sizes)) for sizes in (shape, place.shape))
        raise TileError(f"its weight is {found}, not {wanted}", remedy=SAME_CONFIG)


def check_names(parts: Parts, needed: Iterable[str], allowed: Iterable[str]) -> None:
    if missing := set(needed) - parts.keys():
        raise TileError(f"`{min(missing)}` is missing", remedy=FETCH_AGAIN)
    if extra := parts.keys() - set(allowed):
        raise TileError(f"`{min(extra)}` belongs to another format", remedy="do not mix the files of two checkpoints")


def check_untransposed(place: Place) -> None:
    """For methods that keep a weight's own axes. In a square `Conv1D`, no shape would show them to be swapped."""
    if type(place.module).__name__ == "Conv1D":
        remedy = "load the dense model, and quantise it with `accelerate`"
        raise TileError("it is a Conv1D, whose scales would run along the other axis", remedy=remedy)
