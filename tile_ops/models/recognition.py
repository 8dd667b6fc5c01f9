"""Decides what becomes of each module of a model. Nothing here changes one, or imports transformers before it must."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

import tile_ops.nn
from tile_ops.compat.functions import globals_of
from tile_ops.models.experts import layers as experts
from tile_ops.models.forwards import read_form
from tile_ops.models.quantizing import Quantized
from tile_ops.models.swapping import Swapped, own_class
from tile_ops.models.torch_nn import blocks, fusing, layers, multihead

_KNOWN: dict[type[nn.Module], type[Swapped]] = {
    nn.Linear: layers.Linear,
    nn.LayerNorm: layers.LayerNorm,
    nn.RMSNorm: layers.RMSNorm,
    nn.MultiheadAttention: multihead.MultiheadAttention,
    nn.TransformerEncoderLayer: multihead.EncoderLayer,
    tile_ops.nn.QuantLinear: Quantized,
}
_DROP_INS: dict[type[nn.Module], str] = {
    tile_ops.nn.Linear: "tile.linear",
    tile_ops.nn.LayerNorm: "tile.layer_norm",
    tile_ops.nn.RMSNorm: "tile.rms_norm",
    tile_ops.nn.GatedMLP: "tile.gated_linear",
    tile_ops.nn.Experts: "tile.mix_experts",
}
_IN_ATTENTION = {"matmul", "bmm", "baddbmm", "einsum", "transpose"}
_IN_NORMS = {"rsqrt", "layer_norm", "rms_norm", "mean"}


class Place(NamedTuple):
    """A module, with what stands above it."""

    name: str
    module: Any
    owner: Any  # the nearest transformers model at or above it
    is_adapter: bool  # it is a PEFT adapter's own layer, or in one


def is_transformers_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _is_conv1d(module: Any) -> bool:
    utilities = sys.modules.get("transformers.pytorch_utils")
    return utilities is not None and getattr(own_class(module), "forward", None) is utilities.Conv1D.forward


def places(module: nn.Module, name: str = "", owner: Any = None, is_adapter: bool = False) -> Iterator[Place]:
    """Parents come first. A module with several names comes once for each."""
    owner = module if is_transformers_model(module) else owner
    yield Place(name, module, owner, is_adapter)
    adapters = [*getattr(type(module), "adapter_layer_names", ()), *getattr(type(module), "other_param_names", ())]
    for key, child in module._modules.items():  # `named_children` would give a child only one of its names
        is_only_read = key == "out_proj" and isinstance(module, nn.MultiheadAttention)
        if child is not None and not is_only_read and not isinstance(child, tile_ops.nn.QuantStack):
            is_own = is_adapter or (key in adapters and key != "modules_to_save")
            yield from places(child, f"{name}.{key}" if name else key, owner, is_own)


def drop_in_operator(module: nn.Module) -> str | None:
    """What the module runs, if it was built from `tile_ops.nn`."""
    forward = own_class(module).forward
    return next((runs for kind, runs in _DROP_INS.items() if forward is kind.forward), None)


def recognise(place: Place) -> type[Swapped] | str | None:
    """The mixin for a module, or why it is left; None for one that is only a container, or that is ours already."""
    module = place.module
    if drop_in_operator(module):
        return None
    if place.is_adapter:
        return "it belongs to an adapter" if _is_leaf(module) else None
    if isinstance(module, LazyModuleMixin):
        return "it is lazy, and has not been called yet"
    found = _by_class(place)
    if isinstance(found, type) and "forward" in vars(module):
        return "the module has been given another forward, as a device map does"
    return found


def _by_class(place: Place) -> type[Swapped] | str | None:
    module, original = place.module, own_class(place.module)
    if module is place.owner:
        from tile_ops.models.transformers import pretrained

        return pretrained.LanguageModel if pretrained.is_language_model(module) else pretrained.Pretrained
    for known, mixin in _KNOWN.items():
        if issubclass(original, known):
            if original.forward is not known.forward and not (known is nn.Linear and layers.only_multiplies(original)):
                return f"it is a {known.__name__} with a forward of its own"
            if known is nn.Linear and place.owner is not None:
                from tile_ops.models.transformers import logits, pretrained

                return logits.Head if pretrained.head_of(place.owner) is module else mixin
            return mixin
    if _is_conv1d(module):
        return layers.Conv1D
    if mixin_of_experts := experts.mixin_for(module):
        return mixin_of_experts
    if form := read_form(original, layers.rms_norm_form):
        is_number = isinstance(getattr(module, form.eps, None), (int, float))
        return layers.WrittenRMSNorm if is_number else "its epsilon is not a plain number"
    if read_form(original, fusing.gated_form):
        return fusing.GatedMLP
    if (names := read_form(original, fusing.chain_form)) or original.forward is nn.Sequential.forward:
        activated = [step for step, following in pairwise(fusing.steps_of(module, names)) if fusing.kind_of(following)]
        return fusing.Chain if any(isinstance(step, nn.Linear) or _is_conv1d(step) for step in activated) else None
    if "ALL_ATTENTION_FUNCTIONS" in globals_of(original.forward):
        from tile_ops.models.transformers import attention

        return attention.Attention if attention.our_forward(original.forward)[0] else "a decorator hides its forward"
    if _is_block(place):
        return blocks.Block
    # The names in its bytecode tell attention, or a norm, that is written in a way that we do not read.
    called = _names_in(original.forward)
    if "scaled_dot_product_attention" in called:
        return 'its forward calls attention itself; use ours there, or torch.compile(backend="tile")'
    if not _is_leaf(module):
        return "its forward is unknown" if "softmax" in called and called & _IN_ATTENTION else None
    called = called.union(*(_names_in(getattr(original, name, None)) for name in called))
    return "its forward is unknown" if called & _IN_NORMS else "no tile operator does its work"


def _is_block(place: Place) -> bool:
    """Whether it adds something to the result of a child that can do that itself."""
    children = place.module._modules
    form = blocks.read_block(own_class(place.module).forward) if children else None
    branches = [children.get(name) for name in form.branches] if form and form.forward else []
    found = (_by_class(place._replace(module=child)) for child in branches if child is not None)
    return any(isinstance(mixin, type) and hasattr(mixin, "_tile_adding") for mixin in found)


def _names_in(function: Any) -> set[str]:
    return set(inspect.unwrap(function).__code__.co_names) if inspect.isfunction(function) else set()


def _is_leaf(module: nn.Module) -> bool:
    return not module._modules and not isinstance(module, (nn.ModuleDict, nn.ModuleList, nn.ParameterDict))
