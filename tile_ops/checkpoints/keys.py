"""The keys of a quantisation config. Tensors may look alike and differ in meaning, so an unknown key is refused."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tile_dsl import TileError

# auto-round may also put these beside `quantization_config`.
ROTATIONS = ("rotation_config", "spinquant_config")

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


def check_keys(settings: dict[str, Any], file: Path, read: set[str]) -> None:
    """`read` holds the keys that the caller implements for the whole model."""
    _check({key: value for key, value in settings.items() if key not in read and key not in _PER_LAYER}, file, "")
    if str(settings.get("backend")).lower() == "llm-awq":
        raise refuse_key(file, "backend", settings["backend"])
    for prefix, layer in exceptions(settings):
        is_dense = layer.get("bits") in (16, 32)
        _check({key: value for key, value in layer.items() if not (is_dense and key == "data_type")}, file, prefix)


def exceptions(settings: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The settings that some layers have of their own, each with its place."""
    for key in _PER_LAYER:
        if isinstance(layers := settings.get(key), dict):
            yield from ((f"{key}[{name!r}].", layer) for name, layer in layers.items() if isinstance(layer, dict))


def refuse_key(file: Path, key: str, value: Any) -> TileError:
    message = f"`{file}` sets `{key}` to {value!r:.80}, which is not implemented and may change what the weights mean"
    remedy = "use a plain GPTQ or AWQ copy of the model; remove the key only if it has no effect when the model runs"
    return TileError(message, remedy=remedy)


def _check(settings: dict[str, Any], file: Path, prefix: str) -> None:
    for key, value in settings.items():
        if value and key not in _HARMLESS and value not in _ORDINARY.get(key, ()):
            raise refuse_key(file, prefix + key, value)
