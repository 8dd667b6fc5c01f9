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
from tile_ops.checkpoints.layers import Place, Reader, check_names, naming
from tile_ops.kernels.quant.codes import BITS
from tile_ops.models.experts.layers import fused_gate, is_transposed, mixin_for, weight_names
from tile_ops.models.experts.quantizing import is_concatenated
from tile_ops.nn.quant_experts import STACK_NAMES, QuantStack, interleave_rows, interleaved, sizes_in
from tile_ops.quant.formats import FLOAT_DTYPES, SAVED_NAMES, QuantizedWeight, check_tensor

# The layers of one expert that may make up each parameter
_SOURCES: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3"), ("gate_up_proj",)],
    "up_proj": [("up_proj",)],
    "down_proj": [("down_proj",), ("w2",)],
}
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
            if mixin_for(module) is None or fused_gate(module) is None:
                message = f"`{saved_owner}` of `{folder}` is quantised, but our kernels do not compute what "
                remedy = "use a copy of the model whose experts are dense"
                raise TileError(f"{message}{type(module).__name__} does between its projections", remedy=remedy)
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
            weights = [[_with_zeros(each) for each in expert] for expert in weights]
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


def _with_zeros(weight: QuantizedWeight) -> QuantizedWeight:
    """Zeros that happen all to be centred were left out."""
    if weight.zeros is not None:
        return weight
    return replace(weight, zeros=torch.full_like(weight.scales, 2 ** (BITS[weight.format] - 1), dtype=torch.uint8))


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
