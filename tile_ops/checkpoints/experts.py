"""Stacks quantised experts. Most files hold each expert's linear layers, where transformers has 3-D parameters."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tile_dsl import TileError
from tile_ops.checkpoints.files import FETCH_AGAIN, SAME_CONFIG
from tile_ops.checkpoints.layers import Parts, Place, Reader, check_names, is_ours, naming
from tile_ops.models.experts.layers import is_transposed, mixin_for, weight_names
from tile_ops.models.experts.quantizing import is_concatenated
from tile_ops.nn.quant_experts import STACK_NAMES, QuantStack, interleave_rows, interleaved, sizes_in
from tile_ops.quant.formats import FLOAT_DTYPES, SAVED_NAMES, QuantizedWeight, check_tensor

# The layers of one expert that may make up each parameter
_SOURCES: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3"), ("gate_up_proj",)],
    "up_proj": [("up_proj",)],
    "down_proj": [("down_proj",), ("w2",)],
}
# What transformers may do to a stack on loading: put the gate's rows above the up projection's, or swap the axes
_STACK_STEPS = {("Concatenate", 1), ("Transpose", None)}
_APART = re.compile(r".+\.\d+\.\w+")
_MEMBER = re.compile(r"(.+?)(\.\d+)?\.(gate_proj|up_proj|gate_up_proj|down_proj|w[123]|first_stack|second_stack)")


@dataclass(frozen=True)
class Projection:
    """A parameter of a module of experts, with that module's names in the file and in the model."""

    saved_owner: str
    owner: str
    module: Any
    name: str

    @property
    def shape(self) -> tuple[int, int, int]:
        """(experts, out, in)"""
        experts, rows, columns = getattr(self.module, self.name).shape
        return (experts, columns, rows) if is_transposed(self.module) else (experts, rows, columns)


def unstack(skeleton: Any, reader: Reader) -> None:
    """Replaces each layer that holds a projection of all experts by views, named as in files that keep them apart."""
    for owner, stacks in _find_stacks(skeleton, reader.layers).items():
        module = skeleton.get_submodule(owner)
        for source, (place, experts) in stacks.items():
            parts = reader.layers[place.saved_name]
            with naming(place.saved_name, reader.folder):
                is_flipped = _is_flipped(place, [each for each, _ in stacks.values()], reader.layers, module)
                views = {name: _by_expert(name, tensor, experts, is_flipped) for name, tensor in parts.items()}
            for number in range(experts):
                reader.layers[f"{owner}.{number}.{source}"] = {name: each[number] for name, each in views.items()}
        for place, _ in stacks.values():
            del reader.layers[place.saved_name]


def _find_stacks(skeleton: Any, layers: dict[str, Parts]) -> dict[str, dict[str, tuple[Place, int]]]:
    """Each one's place and its number of experts, by its module and by the name that one expert's layer would have."""
    from tile_ops.compat.transformers_internals import loadings

    saved_names = [name for name, parts in layers.items() if not (is_ours(parts) or _APART.fullmatch(name))]
    as_parameters = loadings(skeleton, saved_names)
    as_weights = loadings(skeleton, [f"{name}.weight" for name in saved_names])
    stacks: dict[str, dict[str, tuple[Place, int]]] = {}
    for saved_name, as_parameter, as_weight in zip(saved_names, as_parameters, as_weights, strict=True):
        loading = as_parameter if as_parameter.key else as_weight
        owner, _, name = (loading.key or "").rpartition(".")
        source = saved_name.rpartition(".")[2] if loading.steps else name
        siblings = next((names for names in _SOURCES.get(name, ()) if source in names), None)
        if siblings and loading.steps <= _STACK_STEPS and mixin_for(module := skeleton.get_submodule(owner)):
            experts, rows, columns = Projection(owner, owner, module, name).shape
            place = Place(saved_name, f"{owner}.{name}", None, (rows // len(siblings), columns))
            stacks.setdefault(owner, {})[source] = place, experts
    return stacks


def _is_flipped(place: Place, siblings: list[Place], layers: dict[str, Parts], module: Any) -> bool:
    """Whether it is stored as (experts, in, out). A square weight lies as the others of its module do."""
    if "weight" not in layers[place.saved_name]:  # packed formats fix their own axes
        return False
    shown = {}
    for each in siblings:
        weight = layers[each.saved_name].get("weight")
        if weight is not None and each.shape[0] != each.shape[1]:
            shown[each] = weight.shape[1:] == each.shape[::-1]
    if place in shown:
        return shown[place]
    if is_transposed(module) and len(found := set(shown.values())) == 1:
        return found.pop()
    if is_transposed(module) or any(shown.values()):
        remedy = "use a copy of the model that stores each expert apart, or quantise the dense one with `accelerate`"
        raise TileError("its experts are square, so the file does not show which axis is their inputs", remedy=remedy)
    return False


def _by_expert(name: str, tensor: Tensor, experts: int, is_flipped: bool) -> Tensor:
    """One number, such as a scale, serves all experts."""
    if tensor.numel() == 1:
        return tensor.reshape(1).expand(experts)
    if len(tensor) != experts:
        message = f"`{name}` has shape {tuple(tensor.shape)}, but there are {experts} experts"
        raise TileError(message, remedy=SAME_CONFIG)
    return tensor.mT if is_flipped and tensor.dim() == 3 else tensor


def find_projections(skeleton: Any, saved_names: Iterable[str], folder: Path) -> list[Projection]:
    """Of each module of experts that holds one of these layers.

    transformers' rules for merging would miss many: tools name an expert's layers alike in every model.
    """
    from tile_ops.compat.transformers_internals import loaded_keys

    owners = list(dict.fromkeys(found[1] for name in saved_names if (found := _MEMBER.fullmatch(name))))
    keys, projections = loaded_keys(skeleton, [f"{owner}.down_proj" for owner in owners]), []
    for saved_owner, (key, _) in zip(owners, keys, strict=True):
        if key is not None and key.endswith(".down_proj") and skeleton.get_parameter(key).dim() == 3:
            module = skeleton.get_submodule(owner := key.removesuffix(".down_proj"))
            if mixin_for(module) is None:
                message = f"`{saved_owner}` of `{folder}` is quantised, but our kernels do not compute what "
                remedy = "use a copy of the model whose experts are dense"
                raise TileError(f"{message}{type(module).__name__} does", remedy=remedy)
            projections += [Projection(saved_owner, owner, module, name) for name in weight_names(module)]
    return projections


def read_stack(reader: Reader, projection: Projection, dtype: torch.dtype) -> QuantStack:
    """Takes its layers from the reader, and leaves their biases there as one tensor."""
    saved_name = f"{projection.saved_owner}.{projection.name}"
    if (own := f"{projection.saved_owner}.{STACK_NAMES[projection.name]}") in reader.layers:
        with naming(own, reader.folder):
            return _own_stack(reader.take(own), projection, dtype)
    members = _members(reader, projection)
    weights = [[reader.weight(place) for place in expert] for expert in members]
    with naming(saved_name, reader.folder):
        _stack_biases(reader.tensors, members, projection)
        if any(each.zeros is not None for expert in weights for each in expert):
            weights = [[each.with_zeros() for each in expert] for expert in weights]
        return QuantStack.of((_in_stack_order(expert, projection) for expert in weights), dtype)


def _own_stack(parts: dict[str, Tensor], projection: Projection, dtype: torch.dtype) -> QuantStack:
    check_names(parts, (), (*SAVED_NAMES, "sizes"))
    sizes_in(parts, "")  # a later version is refused before its tensors are judged
    weight, (experts, rows, columns) = QuantizedWeight.from_state(parts, ""), projection.shape
    stack = QuantStack(experts, columns, rows, weight.format, weight.group_size, device="meta", dtype=dtype)
    try:
        stack.load_state_dict(parts)
    except TileError as error:
        raise TileError(error.message, remedy=SAME_CONFIG) from None
    return stack


def _members(reader: Reader, projection: Projection) -> list[list[Place]]:
    """Each expert's layers."""
    (experts, rows, columns), choices = projection.shape, _SOURCES[projection.name]
    first = f"{projection.saved_owner}.0"
    names = next((names for names in choices if any(f"{first}.{name}" in reader.layers for name in names)), choices[0])
    owners, shape = (projection.saved_owner, projection.owner), (rows // len(names), columns)
    members = [
        [Place(f"{owners[0]}.{number}.{name}", f"{owners[1]}.{number}.{name}", None, shape) for name in names]
        for number in range(experts)
    ]
    for place in (place for expert in members for place in expert if place.saved_name not in reader.layers):
        message = f"`{reader.folder}` holds no quantised `{place.saved_name}`, though it holds others of those experts"
        raise TileError(message, remedy=f"quantise all of a layer's experts or none, or {FETCH_AGAIN}")
    return members


def _in_stack_order(weights: list[QuantizedWeight], projection: Projection) -> QuantizedWeight:
    if len(weights) == 2:
        return interleaved(*weights)
    (weight,) = weights
    if not is_concatenated(projection.module, projection.name):
        return weight
    zeros = None if weight.zeros is None else interleave_rows(weight.zeros)
    return replace(weight, codes=interleave_rows(weight.codes), scales=interleave_rows(weight.scales), zeros=zeros)


def _stack_biases(tensors: dict[str, Tensor], members: list[list[Place]], projection: Projection) -> None:
    """In the order of the dense parameter. AutoGPTQ gives biases of zero to experts that have none."""
    name, places = f"{projection.name}_bias", {f"{p.saved_name}.bias": p for expert in members for p in expert}
    if getattr(projection.module, name, None) is None:
        for key in [key for key in places if key in tensors and not tensors[key].any()]:
            del tensors[key]
    elif any(key in tensors for key in places):
        check_names(tensors, places, tensors)
        for key, place in places.items():
            check_tensor(key, tensors[key], place.shape[:1], FLOAT_DTYPES)
        biases = torch.stack([tensors.pop(key) for key in places]).view(len(members), len(members[0]), -1)
        biases = biases if is_concatenated(projection.module, projection.name) else biases.mT
        tensors[f"{projection.saved_owner}.{name}"] = biases.flatten(1)
