"""Reads how a folder's layers are packed, from wherever its tool wrote that."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tile_dsl import TileError
from tile_ops.checkpoints.files import FETCH_AGAIN, read_json
from tile_ops.models.quantizing import METHOD, VERSION

_FILES = ("quantization_config.json", "quantize_config.json", "quant_config.json")

# Each setting's names, in AutoGPTQ, GPTQModel, AutoAWQ and auto-round.
_ALIASES = {
    "quant_method": ("quant_method", "method"),
    "checkpoint_format": ("packing_format", "checkpoint_format", "format", "version"),
    "bits": ("bits", "w_bit", "wbits"),
    "group_size": ("group_size", "q_group_size"),
    "desc_act": ("desc_act",),
}
_KINDS = {"quant_method": str, "checkpoint_format": str, "bits": int, "group_size": int, "desc_act": bool}
_KIND_NAMES = {str: "a string", int: "an integer", bool: "true or false"}

# By method and format. A method's first format is its default.
_PACKINGS = {
    "gptq": {"gptq": "gptq", "gptq_v2": "gptq_v2"},
    "awq": {"gemm": "awq"},
    "auto-round": {
        "auto_round:auto_gptq": "gptq",
        "auto_round:auto_awq": "awq",
        "auto_round:gptqmodel": "gptq_v2",
        "auto_round": "gptq_v2",
    },
}

# auto-round may also put these beside `quantization_config`.
_ROTATIONS = ("rotation_config", "spinquant_config")

_PER_LAYER = ("dynamic", "extra_config", "regex_config", "layer_config")
# Keys that change the meaning, with the values that do not.
_ORDINARY: dict[str, tuple[Any, ...]] = {
    "act_bits": (16, 32),
    "data_type": ("int", "int_sym", "int_asym"),
    "pack_dtype": ("int32", "torch.int32"),
}
# From AutoGPTQ, GPTQModel, AutoAWQ, auto-round, and the configs of transformers and optimum.
_HARMLESS = {
    key
    for keys in (
        # What the tensors show by themselves
        "bits group_size desc_act sym zero_point static_groups scale_dtype lm_head in_blocks modules_to_not_convert",
        "modules_in_block_to_quantize block_name_to_quantize to_quant_block_names quant_block_list supported_types",
        # How the weights were found
        "damp_percent damp_auto_increment true_sequential act_group_aware mse gptaq foem hessian fallback failsafe",
        "dataset tokenizer batch_size train_bs nsamples n_samples seqlen model_seqlen pad_token_id seed iters lr amp",
        "minmax_lr gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input",
        "use_quant_input enable_full_range enable_alg_ext enable_torch_compile disable_opt_rtn low_gpu_mem_usage",
        "cache_block_outputs module_name_preceding_first_block model_free fixed_by_user device pack_impl",
        "offload_to_disk offload_to_disk_path",
        # Who wrote them
        "meta provider autoround_version model_name_or_path model_file_base_name config_file_name",
        # Another library's choice of kernels
        "use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length do_fuse fuse_max_seq_len",
        "modules_to_fuse backend",
        # Of no effect without `act_bits`, `static_kv_dtype` or `static_attention_dtype`
        "act_data_type act_dynamic act_group_size act_sym static_kv_granularity static_attention_granularity",
    )
    for key in keys.split()
}


@dataclass(frozen=True)
class Settings:
    """Layers may differ in their bits and group size, so the tensors' shapes choose among those that are named."""

    packing: str
    bits: frozenset[int]
    group_sizes: frozenset[int]
    needs_order: bool
    borrows: bool  # whether its writer is known to store a zero of 0 so that it can be read back


def take_settings(config: dict[str, Any], file: Path) -> dict[str, Any]:
    """Removes them from a model's config, since transformers would hand the model to another package."""
    holders = [holder for holder in (config.get("text_config"), config) if isinstance(holder, dict)]
    for holder, key in ((holder, key) for holder in holders for key in _ROTATIONS if holder.get(key)):
        raise _refuse_key(file, key, holder[key])
    found = [settings for holder in holders if (settings := holder.pop("quantization_config", None)) is not None]
    settings = found[-1] if found else {}
    if not isinstance(settings, dict):
        raise TileError(f"`quantization_config` in `{file}` is not a JSON object", remedy=FETCH_AGAIN)
    method = settings.get("quant_method")
    if method == METHOD and settings.get("version") != VERSION:
        message = f"`{file}` is of version {settings.get('version')!r}, and this release reads version {VERSION}"
        raise TileError(message, remedy="load it with the release of tile-ops that wrote it")
    if method not in (None, METHOD) and str(method).lower() not in _PACKINGS:
        raise _unknown(file, "quant_method", method, _PACKINGS)
    return settings


def read_settings(folder: Path, in_config: dict[str, Any]) -> Settings:
    """Of a GPTQ or AWQ folder. Its files may complete each other, but not disagree."""
    sources = {folder / "config.json": in_config} | {folder / name: read_json(folder / name) or {} for name in _FILES}
    values, origins = _merged(sources)
    for name in ("bits", "group_size"):
        if name not in values:
            message = f"`{folder}` holds packed layers, but nothing gives their `{name}`"
            raise TileError(message, remedy=f"restore `quantization_config` in config.json, or {' or '.join(_FILES)}")
    # The oldest files name no method. Those of AutoAWQ have their own word for bits.
    method = values.get("quant_method", "awq" if any("w_bit" in each for each in sources.values()) else "gptq")
    if method not in _PACKINGS:
        raise _unknown(origins["quant_method"], "quant_method", method, _PACKINGS)
    packings = _PACKINGS[method]
    format = values.get("checkpoint_format", next(iter(packings)))
    if format not in packings:
        raise _unknown(origins["checkpoint_format"], f"the format of {method}", format, packings)

    layers = [layer for file, source in sources.items() for layer in _checked_layers(source, file)]
    bits, group_sizes = (
        frozenset(each[name] for each in (values, *layers) if isinstance(each.get(name), int))
        for name in ("bits", "group_size")
    )
    borrows = any(map(_is_from_gptqmodel, sources.values()))
    return Settings(packings[format], bits, group_sizes, values.get("desc_act", False), borrows)


def _checked_layers(settings: dict[str, Any], file: Path) -> Iterator[dict[str, Any]]:
    """Checks every key, and gives the settings that some layers have of their own."""
    _check_keys(settings, file, "", *_PER_LAYER, *(key for keys in _ALIASES.values() for key in keys))
    if str(settings.get("backend")).lower() == "llm-awq":
        raise _refuse_key(file, "backend", settings["backend"])
    for key in _PER_LAYER:
        for name, layer in settings[key].items() if isinstance(settings.get(key), dict) else ():
            if isinstance(layer, dict):
                ignored = ["data_type"] if layer.get("bits") in (16, 32) else []  # that layer is dense
                _check_keys(layer, file, f"{key}[{name!r}].", *ignored)
                yield layer


def _check_keys(settings: dict[str, Any], file: Path, prefix: str, *known: str) -> None:
    """Tensors may look alike and differ in meaning, so an unknown key is refused."""
    for key, value in settings.items():
        if value and key not in known and key not in _HARMLESS and value not in _ORDINARY.get(key, ()):
            raise _refuse_key(file, prefix + key, value)


def _is_from_gptqmodel(source: dict[str, Any]) -> bool:
    """Of version 0.9 or later, which is also how GPTQModel tells the asymmetric files that it can read."""
    writers = source["meta"].get("quantizer") if isinstance(source.get("meta"), dict) else None
    version = re.search(r"gptqmodel:(\d+)\.(\d+)", str(writers).lower())
    return version is not None and (int(version[1]), int(version[2])) >= (0, 9)


def _merged(sources: dict[Path, dict[str, Any]]) -> tuple[dict[str, Any], dict[str, Path]]:
    """Each setting's value, and a file that gives it."""
    values: dict[str, Any] = {}
    origins: dict[str, Path] = {}
    for file, source in sources.items():
        for name, keys in _ALIASES.items():
            key = next((key for key in keys if source.get(key) is not None), "")
            if not key:
                continue
            if type(value := source[key]) is not _KINDS[name]:
                raise TileError(f"`{key}` is {value!r} in `{file}`", remedy=f"make it {_KIND_NAMES[_KINDS[name]]}")
            value = value.lower() if isinstance(value, str) else value
            if values.setdefault(name, value) != value:
                message = f"`{key}` is {value!r} in `{file}`, but {values[name]!r} in `{origins[name]}`"
                raise TileError(message, remedy="remove the file that belongs to another model")
            origins.setdefault(name, file)
    return values, origins


def _unknown(file: Path, name: str, value: Any, known: dict[str, Any]) -> TileError:
    remedy = f"use a copy of the model in which it is {' or '.join(known)}, or quantise the dense one with `accelerate`"
    return TileError(f"`{file}` gives {name} as {value!r}, which cannot be read", remedy=remedy)


def _refuse_key(file: Path, key: str, value: Any) -> TileError:
    message = f"`{file}` sets `{key}` to {value!r:.80}, which is not implemented and may change what the weights mean"
    remedy = "use a plain GPTQ or AWQ copy of the model; remove the key only if it has no effect when the model runs"
    return TileError(message, remedy=remedy)
