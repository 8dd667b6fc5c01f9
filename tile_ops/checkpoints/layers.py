"""Gathers each quantised layer's tensors from a file, and makes its weight of them."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tile_dsl import TileError
from tile_ops.checkpoints.files import FETCH_AGAIN, SAME_CONFIG
from tile_ops.checkpoints.settings import Settings
from tile_ops.nn.quant_experts import STACK_NAMES
from tile_ops.quant.formats import SAVED_NAMES, QuantizedWeight

Parts = dict[str, Tensor]  # a layer's tensors, by what follows its name

_OUR_MARKS = ("header", "codes")


class Place(NamedTuple):
    """A dense layer: its names in the file and in the model, the module on the meta device, and its (out, in).

    One expert's layer has no module.
    """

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

    @staticmethod  # noqa: B027
    def rename(tensors: dict[str, Tensor]) -> None:
        """Gives `names` to parts that writers name otherwise."""

    @abstractmethod
    def read(self, parts: Parts, place: Place) -> QuantizedWeight: ...


@dataclass
class Reader:
    """A folder's dense tensors, and its quantised layers that have not been read yet."""

    folder: Path
    tensors: dict[str, Tensor]
    layers: dict[str, Parts]
    method: Method | None
    device: torch.device

    def take(self, saved_name: str) -> Parts:
        return {name: tensor.to(self.device) for name, tensor in self.layers.pop(saved_name).items()}

    def weight(self, place: Place) -> QuantizedWeight:
        parts = self.take(place.saved_name)
        with naming(place.saved_name, self.folder):
            if is_ours(parts) or self.method is None:
                check_names(parts, (), SAVED_NAMES)
                weight = QuantizedWeight.from_state(parts, "")
            else:
                weight = self.method.read(parts, place)
            check_size((weight.out_features, weight.in_features), place)
        return weight


@contextmanager
def naming(saved_name: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except TileError as error:
        raise TileError(f"layer `{saved_name}` of `{folder}`: {error.message}", remedy=error.remedy) from None


def take_layers(tensors: dict[str, Tensor], method: type[Method]) -> dict[str, Parts]:
    """Moves the tensors of each quantised layer, but for its bias, to a dictionary under the layer's name."""
    method.rename(tensors)
    endings = [f".{mark}" for mark in _OUR_MARKS + method.marks]
    found = dict.fromkeys(key.removesuffix(end) for key in tensors for end in endings if key.endswith(end))
    names, layers = dict.fromkeys((*SAVED_NAMES, "sizes", *method.names)), {}
    for layer in found:
        layers[layer] = {name: tensors.pop(f"{layer}.{name}") for name in names if f"{layer}.{name}" in tensors}
        owner, _, child = layer.rpartition(".")
        for name in (name for name, stack in STACK_NAMES.items() if stack == child):
            tensors.pop(f"{owner}.{name}", None)  # the placeholder that a stack saves under its weight's name
    return layers


def rename_stacked(tensors: dict[str, Tensor], suffixes: dict[str, str]) -> None:
    """Parameters of experts have their parts as suffixes, of which the first is the mark. They get a layer's names."""
    pattern = re.compile(rf"(.+\.(?:gate_up|gate|up|down)_proj){next(iter(suffixes))}")
    for layer in [found[1] for key in tensors if (found := pattern.fullmatch(key))]:
        for suffix, part in suffixes.items():
            if layer + suffix in tensors:
                tensors[f"{layer}.{part}"] = tensors.pop(layer + suffix)


def is_ours(parts: Parts) -> bool:
    return any(mark in parts for mark in _OUR_MARKS)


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
