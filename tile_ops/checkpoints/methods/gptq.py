"""GPTQ and AWQ, as AutoGPTQ, GPTQModel, AutoAWQ and auto-round write them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from tile_dsl import TileError
from tile_ops.checkpoints.files import FETCH_AGAIN, read_json
from tile_ops.checkpoints.layers import Method, Parts, Place, check_names
from tile_ops.checkpoints.settings import Settings, unknown
from tile_ops.quant.checkpoints import read_awq, read_gptq
from tile_ops.quant.formats import QuantizedWeight, check_tensor, group_count

_PACKED_NAMES = ("qweight", "qzeros", "scales", "g_idx")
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
PACKINGS = {
    "gptq": {"gptq": "gptq", "gptq_v2": "gptq_v2"},
    "awq": {"gemm": "awq"},
    "auto-round": {
        "auto_round:auto_gptq": "gptq",
        "auto_round:auto_awq": "awq",
        "auto_round:gptqmodel": "gptq_v2",
        "auto_round": "gptq_v2",
    },
}

_PER_LAYER = ("dynamic", "extra_config", "regex_config", "layer_config")
# Keys that change the meaning, with the values that do not.
_ORDINARY: dict[str, tuple[Any, ...]] = {
    "act_bits": (16, 32),
    "data_type": ("int", "int_sym", "int_asym"),
    "pack_dtype": ("int32", "torch.int32"),
}
# From AutoGPTQ, GPTQModel, AutoAWQ, auto-round, and the configs of transformers and optimum.
HARMLESS = {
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


class Gptq(Method):
    """Layers may differ in their bits and group size, so the tensors' shapes choose among those that are named."""

    marks, names = _PACKED_NAMES[:2], _PACKED_NAMES

    def __init__(self, settings: Settings) -> None:
        """The folder's files may complete each other, but not disagree."""
        folder = settings.file.parent
        sources = {folder / "config.json": settings.values} | {
            folder / name: read_json(folder / name) or {} for name in _FILES
        }
        values, origins = _merged(sources)
        for name in ("bits", "group_size"):
            if name not in values:
                message = f"`{folder}` holds packed layers, but nothing gives their `{name}`"
                remedy = f"restore `quantization_config` in config.json, or {' or '.join(_FILES)}"
                raise TileError(message, remedy=remedy)
        # The oldest files name no method. Those of AutoAWQ have their own word for bits.
        method = values.get("quant_method", "awq" if any("w_bit" in each for each in sources.values()) else "gptq")
        if method not in PACKINGS:
            raise unknown(origins["quant_method"], "quant_method", method, PACKINGS)
        packings = PACKINGS[method]
        format = values.get("checkpoint_format", next(iter(packings)))
        if format not in packings:
            raise unknown(origins["checkpoint_format"], f"the format of {method}", format, packings)

        layers = [layer for file, source in sources.items() for layer in _checked_layers(Settings(source, file))]
        self.bits, self.group_sizes = (
            frozenset(each[name] for each in (values, *layers) if isinstance(each.get(name), int))
            for name in ("bits", "group_size")
        )
        self.packing, self.needs_order = packings[format], values.get("desc_act", False)
        # Whether its writer is known to store a zero of 0 so that it can be read back
        self.borrows = any(map(_is_from_gptqmodel, sources.values()))

    def read(self, parts: Parts, place: Place) -> QuantizedWeight:
        is_awq, in_features = self.packing == "awq", place.shape[1]
        check_names(parts, _PACKED_NAMES[:3], _PACKED_NAMES[:3] if is_awq else _PACKED_NAMES)
        qweight, qzeros, scales, g_idx = (parts.get(name) for name in _PACKED_NAMES)
        assert qweight is not None and qzeros is not None and scales is not None
        check_tensor("qweight", qweight, (None, None), [torch.int32])
        check_tensor("scales", scales, (None, None), [scales.dtype])

        # AWQ packs along the outputs, and GPTQ along the inputs.
        words, codes = (qweight.shape[1], scales.shape[1]) if is_awq else (qweight.shape[0], in_features)
        bits = next((bits for bits in self.bits if words * 32 == codes * bits), None)
        if bits is None:
            said = f"{self.packing} with {_either(self.bits)} bits and {in_features} inputs"
            message = f"`qweight` has shape {tuple(qweight.shape)}, but the config says {said}"
            raise TileError(message, remedy=FETCH_AGAIN)
        sizes = [size for size in self.group_sizes if size and group_count(in_features, size) == len(scales)]
        if not sizes:
            said = f"`group_size` {_either(self.group_sizes)} and {in_features} inputs"
            raise TileError(f"`scales` has {len(scales)} groups, but the config says {said}", remedy=FETCH_AGAIN)
        group_size = sizes[0] if len(sizes) == 1 else None

        if is_awq:
            if bits != 4:
                raise TileError(f"`bits` is {bits}", remedy="only AWQ checkpoints of 4 bits can be read")
            return read_awq(qweight, qzeros, scales, group_size)
        if self.needs_order and len(scales) > 1 and (g_idx is None or g_idx.numel() == 0):
            raise TileError("`g_idx` is missing, but the config sets `desc_act`", remedy=FETCH_AGAIN)
        version = 2 if self.packing == "gptq_v2" else 1
        return read_gptq(qweight, qzeros, scales, g_idx, bits, version, group_size, self.borrows)


def _checked_layers(settings: Settings) -> Iterator[dict[str, Any]]:
    """Checks every key, and gives the settings that some layers have of their own."""
    values = settings.values
    settings.check_keys([*HARMLESS, *_PER_LAYER, *(key for keys in _ALIASES.values() for key in keys)], _ORDINARY)
    if str(values.get("backend")).lower() == "llm-awq":
        raise settings.refusal("backend")
    for key in _PER_LAYER:
        for name, layer in values[key].items() if isinstance(values.get(key), dict) else ():
            if isinstance(layer, dict):
                ignored = ["data_type"] if layer.get("bits") in (16, 32) else []  # that layer is dense
                Settings(layer, settings.file, f"{key}[{name!r}].").check_keys([*HARMLESS, *ignored], _ORDINARY)
                yield layer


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


def _either(values: Iterable[int]) -> str:
    return " or ".join(map(str, sorted(values)))
