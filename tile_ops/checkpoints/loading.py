"""`load_quantized`.

transformers loads all that is dense, so that names, ties and buffers are treated as in `from_pretrained`. It is given
one expanded element for each quantised weight, and those layers are replaced afterwards.
"""

from __future__ import annotations

import copy
import json
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tile_dsl import TileError
from tile_ops.checkpoints.experts import find_projections, read_stack, unstack
from tile_ops.checkpoints.files import FETCH_AGAIN, SAME_CONFIG, read_json, read_tensors
from tile_ops.checkpoints.hub import Source
from tile_ops.checkpoints.layers import Place, Reader, is_ours, naming, take_layers
from tile_ops.checkpoints.methods import named_method
from tile_ops.checkpoints.methods.gptq import Gptq
from tile_ops.checkpoints.places import check_dense, find_places, find_regrouped
from tile_ops.checkpoints.settings import take_settings
from tile_ops.models import accelerate
from tile_ops.models.experts.quantizing import hold
from tile_ops.nn.quant_experts import QuantStack
from tile_ops.nn.quant_linear import QuantLinear, checked_dtype
from tile_ops.quant.formats import QuantizedWeight


def load_quantized(
    path: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
) -> Any:
    """A quantised transformers model, accelerated and in eval mode. docs/checkpoints.md lists the formats.

    `path` is a folder, or "owner/name" on the Hugging Face hub, where `revision` is a branch, a tag or a commit.
    `dtype` is that of the activations and the dense weights. By default it is the config's, but a GPU takes float32 as
    bfloat16. Only routers and a few layers that do more than multiply are made dense. No file is unpickled, and no
    code in the folder is run.
    """
    device, dtype = _checked_device(device), None if dtype is None else checked_dtype(dtype)
    if find_spec("transformers") is None:
        raise TileError("`load_quantized` needs transformers", remedy="install tile-ops with its `models` extra")
    source = Source(path, revision)
    folder = source.folder
    values = read_json(folder / "config.json") or {}
    settings = take_settings(values, folder / "config.json")
    method = named_method(settings)
    skeleton = _skeleton(values, folder / "config.json")
    dtype = dtype or _default_dtype(skeleton.config.dtype, device)

    source.fetch_tensors()
    tensors = read_tensors(folder)
    layers = take_layers(tensors, Gptq if method is None else type(method))
    if method is None and not all(map(is_ours, layers.values())):
        method = Gptq(settings)
    check_dense(skeleton, tensors, folder)
    if not layers:
        remedy = "load it with `from_pretrained`, and quantise it with `accelerate`"
        raise TileError(f"`{folder}` holds no quantised layer", remedy=remedy)

    reader = Reader(folder, tensors, layers, method, device)
    unstack(skeleton, reader)
    stacks = _read_stacks(skeleton, reader, dtype)
    linears = _read_regrouped(skeleton, reader, dtype) | _read_linears(skeleton, reader, dtype)
    # Of the layers without a place, transformers knows which to skip, such as DeepSeek's for a second token.
    tensors |= {f"{saved_name}.weight": torch.empty(0) for saved_name in layers}

    model = _load_dense(skeleton, tensors, dtype, folder)
    for name, layer in linears.items():
        if (bias := model.get_submodule(name).bias) is not None:
            layer.bias = bias
        model.set_submodule(name, layer)
    for (owner, name), stack in stacks.items():
        hold(model.get_submodule(owner), name, stack)
    model.name_or_path = model.config.name_or_path = source.id or str(folder)
    return accelerate(model.to(device).eval())


def _read_stacks(skeleton: Any, reader: Reader, dtype: torch.dtype) -> dict[tuple[str, str], QuantStack]:
    """By the names of their module and of the parameter that they replace."""
    stacks = {}
    for each in find_projections(skeleton, reader.layers, reader.folder):
        stacks[each.owner, each.name] = read_stack(reader, each, dtype)
        reader.tensors[f"{each.saved_owner}.{each.name}"] = _placeholder(skeleton, f"{each.owner}.{each.name}", dtype)
    return stacks


def _read_regrouped(skeleton: Any, reader: Reader, dtype: torch.dtype) -> dict[str, QuantLinear]:
    """The layers that transformers joins or cuts by rows. It does the same to their biases, which are left to it."""
    linears = {}
    for names, places in find_regrouped(skeleton, reader.layers).items():
        weights = [reader.weight(place) for place in places]
        for place in places:
            if (bias := _added_bias(reader, place)) is not None:
                reader.tensors[f"{place.saved_name}.bias"] = bias  # to be refused, as the model has no place for it
        with naming(places[0].saved_name, reader.folder):
            sizes = [skeleton.get_submodule(name).out_features for name in names]
            for name, weight in zip(names, QuantizedWeight.concatenated(weights).split(sizes), strict=True):
                linears[name] = QuantLinear._of(weight, None, dtype, invariant=False).to(dtype)
                reader.tensors[f"{name}.weight"] = _placeholder(skeleton, f"{name}.weight", dtype)
    return linears


def _read_linears(skeleton: Any, reader: Reader, dtype: torch.dtype) -> dict[str, QuantLinear]:
    linears = {}
    for place, is_plain in find_places(skeleton, reader.layers, reader.folder):
        weight, bias, key = reader.weight(place), _added_bias(reader, place), f"{place.saved_name}.weight"
        if not is_plain:
            reader.tensors |= {} if bias is None else {f"{place.saved_name}.bias": bias}
            reader.tensors[key] = QuantLinear._of(weight, None, torch.float32, invariant=False).dequantize().cpu()
            continue
        with naming(place.saved_name, reader.folder):
            linears[place.name] = QuantLinear._of(weight, bias, dtype, invariant=False).to(dtype)
        if f"{place.name}.weight" not in skeleton.all_tied_weights_keys:  # else its tie fills the place
            reader.tensors[key] = _placeholder(skeleton, f"{place.name}.weight", dtype)
    return linears


def _checked_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:  # a build without CUDA asserts
        raise TileError(f"`device` is {device!r}: {error}", remedy='name one device, such as "cpu" or "cuda"') from None


def _default_dtype(saved: Any, device: torch.device) -> torch.dtype:
    if saved == torch.float32:
        return torch.float32 if device.type == "cpu" else torch.bfloat16
    return torch.bfloat16 if saved == torch.bfloat16 else torch.float16


def _skeleton(values: dict[str, Any], file: Path) -> Any:
    """The dense model on the meta device."""
    import transformers

    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        message = f"`{file}` gives model_type as {kind!r}, which transformers {transformers.__version__} does not know"
        raise TileError(message, remedy="upgrade transformers; code that comes with a model is never run")
    # A config may ask for kernels from another package or a hub, which ours are about to replace.
    values = {key: value for key, value in values.items() if not key.endswith("attn_implementation")}
    try:
        with tempfile.TemporaryDirectory() as scratch:  # only its reader of files knows every form of a config
            Path(scratch, file.name).write_text(json.dumps(values))
            config = transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
        named = getattr(transformers, (config.architectures or [""])[0], None)
        if not (isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)):
            named = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        with torch.device("meta"):
            return named(config)
    except Exception as error:  # each model checks its config in its own way
        message = f"`{file}` describes no model that can be built: {type(error).__name__}: {error}"
        raise TileError(message, remedy=f"correct it, or {FETCH_AGAIN}") from error


def _added_bias(reader: Reader, place: Place) -> Tensor | None:
    """AutoGPTQ gives each layer a bias, which is zero if the model has none there."""
    has_own = getattr(place.module, "bias", None) is not None
    bias = None if has_own else reader.tensors.pop(f"{place.saved_name}.bias", None)
    return bias.to(reader.device) if bias is not None and bias.any() else None


def _placeholder(skeleton: Any, key: str, dtype: torch.dtype) -> Tensor:
    """In the dtype that transformers wants there, since a cast would give it a dense weight's memory."""
    from tile_ops.compat.transformers_internals import loaded_dtype

    element = torch.full((), torch.nan, dtype=loaded_dtype(skeleton, key, dtype), device="cpu")
    return element.expand(skeleton.get_parameter(key).shape)


def _load_dense(skeleton: Any, tensors: dict[str, Tensor], dtype: torch.dtype, folder: Path) -> Any:
    """What transformers would only log, and fill with random values, is refused."""
    generation = _generation_config(folder / "generation_config.json")
    with torch.device("cpu"):
        model, found = type(skeleton).from_pretrained(
            None,
            config=copy.deepcopy(skeleton.config),
            state_dict=tensors,
            dtype=dtype,
            generation_config=generation,
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    for name, saved, wanted in sorted(found["mismatched_keys"]):
        message = f"`{name}` of `{folder}` has shape {tuple(saved)}, but the config gives it {tuple(wanted)}"
        raise TileError(message, remedy=SAME_CONFIG)
    if found["missing_keys"]:
        raise TileError(f"`{folder}` lacks {_some(found['missing_keys'])}", remedy=FETCH_AGAIN)
    if found["unexpected_keys"]:
        message = f"`{folder}` holds {_some(found['unexpected_keys'])}, for which {type(model).__name__} has no place"
        raise TileError(message, remedy=f"{SAME_CONFIG}; tensors that the model does not use must be removed")
    return model


def _generation_config(file: Path) -> Any:
    from transformers import GenerationConfig

    values = read_json(file)
    try:
        return None if values is None else GenerationConfig.from_dict(values)
    except (ValueError, TypeError) as error:
        raise TileError(f"`{file}` is not valid: {error}", remedy="correct or remove it") from None


def _some(names: Any) -> str:
    return f"`{min(names)}` and {len(names) - 1} more" if len(names) > 1 else f"`{min(names)}`"
