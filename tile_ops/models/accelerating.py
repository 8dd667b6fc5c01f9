"""`accelerate`, and its undo."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import nn

from tile_dsl import TileError
from tile_ops.compat.torch_internals import is_wrapper_class, stored_parameter
from tile_ops.models import quantizing
from tile_ops.models.experts import layers as experts
from tile_ops.models.experts import quantizing as experts_quantizing
from tile_ops.models.forwards import written_children
from tile_ops.models.recognition import Place, drop_in_operator, is_transformers_model, places, recognise
from tile_ops.models.swapping import Swapped, own_class, swap, unswap
from tile_ops.models.torch_nn import layers
from tile_ops.nn import Experts, Linear, QuantLinear, QuantStack
from tile_ops.nn.quant_experts import stack_of
from tile_ops.quant.formats import FLOAT_DTYPES, checked_group_size

Model = TypeVar("Model", bound=nn.Module)

SKIPPED = "it is in `skip`"


def accelerate(
    model: Model,
    *,
    quantize: str | None = None,
    group_size: int = 128,
    quantize_head: bool = False,
    skip: str | Iterable[str] = (),
    fuse_loss: bool = True,
    progress: bool | None = None,
) -> Model:
    """Makes the layers that it recognises run tile operators, in place, and returns the model.

    `quantize` is one of `tile_ops.quant.FORMATS`. `skip` names modules to leave as they are, with all that they hold:
    by a full name, its last parts, or a pattern with `*`. With `fuse_loss`, a transformers language model that trains
    on `labels` stores no logits. `progress` shows bars; by default, only on a terminal.
    """
    check_model(model)
    found = list(places(model))
    skipped = _skipped(found, list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip])
    choices = {place.module: SKIPPED if place.module in skipped else recognise(place) for place in found}
    dense: dict[nn.Module, str] = {}
    if quantize is not None:
        from tqdm.auto import tqdm

        group_size = checked_group_size(quantize, group_size)
        chosen, dense = _choose_to_quantize(model, found, choices, quantize, quantize_head)
        # Everything has been checked; from here on the model changes.
        for module in tqdm(chosen, "Quantising", unit="layer", disable=None if progress is None else not progress):
            if _holds_experts(module, choices[module]):
                if choices[module] and not isinstance(module, Swapped):
                    swap(module, choices[module])  # type: ignore[arg-type]
                experts_quantizing.quantize(module, quantize, group_size)
            else:
                quantizing.quantize(module, quantize, group_size)
    elif quantize_head:
        raise TileError("`quantize_head` is set, but `quantize` is not", remedy='pass a format, as in quantize="int4"')
    for module, choice in choices.items():
        if choice is SKIPPED:
            vars(module)["_tile_skipped"] = True
        elif isinstance(choice, type) and not isinstance(module, Swapped):
            vars(module).pop("_tile_skipped", None)
            swap(module, choice)
        if module in dense:
            vars(module)["_tile_dense"] = dense[module]
        if configure := getattr(type(module), "_tile_configure", None):
            configure(module, fuse_loss, progress)
    _mark_models(model)
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, in place. Layers that it quantised become dense again, with the rounded weights."""
    check_model(model)
    for module in list(model.modules()):
        quantizing.dequantize(module)
        experts_quantizing.dequantize(module)
        if not any(isinstance(child, QuantStack) for child in module.children()):  # which only our forward can read
            unswap(module)
    _mark_models(model)
    return model


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TileError(f"`model` is a {type(model).__name__}", remedy="pass a torch.nn.Module")


def _skipped(found: list[Place], patterns: list[Any]) -> set[nn.Module]:
    skipped = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TileError(f"`skip` holds a {type(pattern).__name__}", remedy="give the modules' names")
        forms = pattern, f"*.{pattern}"
        matches = [place.module for place in found if any(fnmatchcase(place.name, form) for form in forms)]
        if not matches:
            raise TileError(f"`skip` holds {pattern!r}, which matches no module", remedy="see model.named_modules()")
        skipped |= {inner for module in matches for inner in module.modules()}
    return skipped


def _mark_models(model: nn.Module) -> None:
    inner: set[nn.Module] = set()
    for module in model.modules():
        if module not in inner and is_transformers_model(module):
            from tile_ops.models.transformers.marking import mark_model

            mark_model(module)
            inner.update(module.modules())


def _choose_to_quantize(
    model: nn.Module, found: list[Place], choices: dict[nn.Module, Any], format: str, with_head: bool
) -> tuple[list[nn.Module], dict[nn.Module, str]]:
    """The projections to quantise, and why each of the others stays dense."""
    projections = {}
    for place in found:
        module, choice = place.module, choices[place.module]
        if choice is quantizing.Quantized or isinstance(module, quantizing.Quantized):
            if choice is not SKIPPED:
                _check_same_format(place.name, module.format, format)
        elif _is_projection(module, choice):
            projections[module] = place.name
    heads = _heads(model, found)
    users = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    written = {holder._modules.get(key) for holder in model.modules() for key in written_children(own_class(holder))}
    is_narrow = _is_mostly_16_bit(model)
    dense = {}
    for module, name in projections.items():
        weight = stored_parameter(module, "weight")
        if module in heads and not with_head:
            dense[module] = "it is the output head"
        elif type(weight) is not nn.Parameter or is_wrapper_class(type(module)):
            dense[module] = "its weight is computed, sharded or of a special class"
        elif users[id(weight)] > 1 and module not in heads:
            dense[module] = "its weight is tied"
        elif module in written:
            dense[module] = "the module that holds it writes to its weight"
        elif is_narrow and weight.dtype == torch.float32 and module not in heads:
            dense[module] = "the model keeps it in float32"
        elif isinstance(module, Linear) and module.activation != "none":
            dense[module] = "it has a fused activation"
        elif clash := next((key for key in quantizing.ATTRIBUTES if hasattr(module, key)), None):
            dense[module] = f"it has a `{clash}` of its own"
        elif weight.numel() == 0:
            dense[module] = "its weight is empty"
        else:
            _check_weight(name, weight)
    layers_of_experts = {
        place.module: place.name for place in found if _holds_experts(place.module, choices[place.module])
    }
    for module, name in layers_of_experts.items():
        if (stack := stack_of(module, "down_proj")) is not None:
            _check_same_format(name, stack.format, format)
        elif reason := _reason_to_keep_experts(module, name, users):
            dense[module] = reason
    stacked = [module for module in layers_of_experts if stack_of(module, "down_proj") is None]
    chosen = [module for module in (*projections, *stacked) if module not in dense]
    asked = heads.union(place.module for place in found if place.is_adapter or choices[place.module] is SKIPPED)
    _check_most_are_quantized(model, chosen, asked)
    return chosen, dense


def _is_mostly_16_bit(model: nn.Module) -> bool:
    sizes = Counter[torch.dtype]()
    for parameter in model.parameters():
        sizes[parameter.dtype] += 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
    return sizes[torch.float16] + sizes[torch.bfloat16] > sizes[torch.float32]


def _check_same_format(name: str, own: str, format: str) -> None:
    if own != format:
        message = f"`{name}` is already quantised, as {own}"
        raise TileError(message, remedy="start from the dense model, or add the layer to `skip`")


def _holds_experts(module: nn.Module, choice: Any) -> bool:
    if choice is None:
        return isinstance(module, Experts) and drop_in_operator(module) is not None
    return isinstance(choice, type) and issubclass(choice, experts.Experts)


def _reason_to_keep_experts(module: Any, name: str, users: Counter[int]) -> str | None:
    weights = {key: stored_parameter(module, key) for key in experts.weight_names(module)}
    if any(type(weight) is not nn.Parameter for weight in weights.values()) or is_wrapper_class(type(module)):
        return "its weights are computed, sharded or of a special class"
    if any(users[id(weight)] > 1 for weight in weights.values()):
        return "its weights are tied"
    for key, weight in weights.items():
        _check_weight(name, weight, key)
    return None


def _check_most_are_quantized(model: nn.Module, chosen: list[nn.Module], asked: set[nn.Module]) -> None:
    """Embeddings do not count, nor do the modules that were `asked` to stay dense."""
    embeddings = [module for module in model.modules() if isinstance(module, (nn.Embedding, nn.EmbeddingBag))]
    spared = {id(weight) for module in (*embeddings, *asked) for weight in module.parameters(recurse=False)}
    taken = {id(weight) for module in chosen for weight in module.parameters(recurse=False)}
    quantized, left = sum(map(quantizing.quantized_elements, model.modules())), Counter[str]()
    for name, weight in model.named_parameters():
        if not nn.parameter.is_lazy(weight) and weight.dim() > 1:
            if id(weight) in taken:
                quantized += weight.numel()
            elif id(weight) not in spared:
                left[".".join("*" if part.isdecimal() else part for part in name.split("."))] += weight.numel()
    if (count := left.total()) > quantized:
        largest = ", ".join(f"`{name}`" for name, _ in left.most_common(3))
        message = f"`quantize` would leave {count / (count + quantized):.0%} of the weights dense, such as {largest}"
        raise TileError(message, remedy="to quantise only the rest, name their modules in `skip`")


def _is_projection(module: nn.Module, choice: Any) -> bool:
    if choice is None:
        return isinstance(module, nn.Linear) and drop_in_operator(module) is not None
    return isinstance(choice, type) and issubclass(choice, (layers.Linear, layers.Conv1D))


def _heads(model: nn.Module, found: list[Place]) -> set[nn.Module]:
    """In transformers, what lies outside the base model. Otherwise, the last projection that the model defines."""
    models = [place.module for place in found if place.module is place.owner]
    if not models:
        modules = [place.module for place in found if place.name and not place.is_adapter]
        return set([module for module in modules if isinstance(module, (nn.Linear, QuantLinear))][-1:])
    outside = set(model.modules()).difference(*(each.base_model.modules() for each in models))
    embeddings = [each.get_output_embeddings() for each in models]
    return outside.union(*(head.modules() for head in embeddings if isinstance(head, nn.Module)))


def _check_weight(name: str, weight: torch.Tensor, key: str = "weight") -> None:
    title = f"`{name}.{key}`" if name else f"`{key}`"
    if weight.dtype not in FLOAT_DTYPES:
        raise TileError(f"{title} is {weight.dtype}", remedy="cast the model to float16, bfloat16 or float32")
    if not weight.is_meta and not torch.stack(weight.detach().aminmax()).isfinite().all():
        raise TileError(f"{title} holds NaN or infinity", remedy="repair the weight, or add the layer to `skip`")
