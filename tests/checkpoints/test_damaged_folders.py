"""A folder that is damaged, or of an unknown kind, is refused by name."""

import pickle
import re

import pytest
import torch
from folders import AWQ, DOWN, GPTQ, Folder, dense_model
from transformers.models.llama.modeling_llama import LlamaMLP

from tile_dsl import TileError
from tile_ops import load_quantized

SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"


def refused(path, message, **options):
    with pytest.raises(TileError, match=message):
        load_quantized(path, **options)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (SHARD, None, f"{INDEX}` lists {SHARD}, which is not in the folder"),
        (SHARD, lambda data: data[:-1], f"{SHARD}` cannot be read as safetensors"),
        (SHARD, lambda data: b"", f"{SHARD}` cannot be read as safetensors"),
        (SHARD, lambda data: b"version https://git-lfs.github.com/spec/v1\n", f"{SHARD}` is only a Git LFS pointer"),
        (INDEX, None, f"{INDEX}` is missing"),
        (INDEX, lambda data: b"{}", f"{INDEX}` has no `weight_map`"),
        (INDEX, lambda data: data.replace(b"model-00002", b"../model-00002"), r"lists \.\./model-00002"),
        ("model.safetensors", lambda data: b"", f"holds model.safetensors and {INDEX}"),
        ("config.json", None, "holds no config.json"),
        ("config.json", lambda data: data[:50], "config.json` cannot be read as JSON"),
        ("quantize_config.json", lambda data: b"[]", "quantize_config.json` holds no JSON object"),
        ("quantize_config.json", lambda data: b'{"bits": 8}', "`bits` is 8 in .*quantize_config.json`, but 4 in"),
        ("generation_config.json", lambda data: b"{", "generation_config.json` cannot be read as JSON"),
    ],
)
def test_damaged_files(tmp_path, file, damage, message):
    target = Folder(tmp_path).write(shards=2) / file
    if damage is None:
        target.unlink()
    else:
        target.write_bytes(damage(target.read_bytes() if target.exists() else b""))
    refused(tmp_path, message)


def test_damaged_tensors(tmp_path):
    folder = Folder(tmp_path, {**GPTQ, "desc_act": True}, shuffled=True)
    good = folder.tensors
    for change, message in [
        ({f"{DOWN}.qweight": None}, f"layer `{DOWN}` of .*: `qweight` is missing"),
        ({f"{DOWN}.scales": None}, "`scales` is missing"),
        ({f"{DOWN}.g_idx": None}, "`g_idx` is missing, but the config sets `desc_act`"),
        ({f"{DOWN}.scales": good[f"{DOWN}.scales"] * torch.nan}, f"layer `{DOWN}` of .*`scales` holds NaN"),
        ({f"{DOWN}.weight": torch.ones(64, 288)}, "`weight` belongs to another format"),
        ({name: None for name in good if DOWN in name}, f"lacks `{DOWN}.weight`"),
        ({"model.embed_tokens.weight": None}, "lacks `lm_head.weight` and 1 more"),
        ({"model.norm.weight": torch.ones(65)}, r"`model.norm.weight` of .* has shape \(65,\), but .* \(64,\)"),
        ({"model.layers.0.mlp.act.scales": torch.ones(288)}, "holds `model.layers.0.mlp.act.scales`"),
        ({"model.embed_tokens.qweight": torch.ones(1)}, "not a plain linear layer"),
    ]:
        folder.tensors = {name: tensor for name, tensor in {**good, **change}.items() if tensor is not None}
        refused(folder.write(), message)


def test_unknown_and_mistaken_settings(tmp_path):
    folder = Folder(tmp_path)
    good = folder.config
    for settings, message in [
        (None, "nothing gives their `bits`"),
        ({**GPTQ, "quant_method": "aqlm"}, "config.json` gives quant_method as 'aqlm'"),
        ({**GPTQ, "checkpoint_format": "marlin"}, "the format of gptq as 'marlin'"),
        ({**GPTQ, "is_marlin_format": True}, "sets `is_marlin_format`"),
        ({**AWQ, "version": "GEMV"}, "the format of awq as 'gemv'"),
        ({**GPTQ, "bits": "4"}, "`bits` is '4' in"),
        ({**GPTQ, "bits": 3}, "but the config says gptq with 3 bits"),
        ({**GPTQ, "group_size": 32}, "but the config says `group_size` 32"),
        (AWQ, "`g_idx` belongs to another format"),
    ]:
        folder.config = {**good, "quantization_config": settings}
        refused(folder.write(), message)
    for change, message in [
        ({"model_type": "its_own", "auto_map": {"AutoConfig": "code.Config"}}, "model_type as 'its_own'"),
        ({"hidden_size": "wide"}, "config.json` describes no model that can be built"),
        ({"num_hidden_layers": 0}, "for which LlamaForCausalLM has no place"),
        ({"head_dim": 32}, "its weight is 64 by 64, not 32 by 64"),
    ]:
        folder.config = {**good, **change}
        refused(folder.write(), message)


def test_keys_that_change_what_the_weights_mean(tmp_path):
    folder, rotation = Folder(tmp_path), {"block_size": 32, "hadamard_type": "hadamard"}
    good = folder.config
    for settings, key in [
        ({"rotation_config": rotation}, "rotation_config"),
        ({"spinquant_config": {"algorithm": "spinquant", "r4": True}}, "spinquant_config"),
        ({"rotation": "hadamard"}, "rotation"),
        ({"act_bits": 8, "act_data_type": "int"}, "act_bits"),
        ({"data_type": "mx_fp"}, "data_type"),
        ({"super_bits": 6}, "super_bits"),
        ({"static_kv_dtype": "fp8"}, "static_kv_dtype"),
        ({"adapter": {"name": "lora", "path": "eora", "rank": 32}}, "adapter"),
        ({"pack_dtype": "int16"}, "pack_dtype"),
        ({"backend": "llm-awq"}, "backend"),
        ({"not_invented_yet": 2}, "not_invented_yet"),
        ({"extra_config": {DOWN: {"rotation_config": rotation}}}, f"extra_config['{DOWN}'].rotation_config"),
        ({"extra_config": {DOWN: {"bits": 4, "data_type": "nv_fp"}}}, f"extra_config['{DOWN}'].data_type"),
    ]:
        folder.config = {**good, "quantization_config": {**GPTQ, **settings}}
        refused(folder.write(), re.escape(f"config.json` sets `{key}`"))
    folder.config = {**good, "spinquant_config": {"r4": True}}
    refused(folder.write(), "sets `spinquant_config`")
    folder.config = good
    refused(folder.write(files={"quantize_config.json": {"rotation_config": rotation}}), "quantize_config.json` sets")


def test_a_zero_of_0_is_read_only_from_a_writer_that_keeps_its_neighbours(tmp_path):
    folder = Folder(tmp_path)
    folder.tensors[f"{DOWN}.qzeros"][0, 0] = 0xFF777777 - 2**32
    refused(folder.write(), f"layer `{DOWN}` of .*`qzeros` holds a zero point of 0")
    folder.config["quantization_config"] = {**GPTQ, "meta": {"quantizer": ["optimum:1.24", "gptqmodel:2.2.0"]}}
    zeros = load_quantized(folder.write()).get_submodule(DOWN).state_dict()["zeros"]
    assert zeros[:8, 0].tolist() == [8, 8, 8, 8, 8, 8, 0, 1]


def test_a_linear_layer_that_does_more_than_multiply(tmp_path, monkeypatch):
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    def build(self, config):
        original(self, config)
        self.down_proj = Doubling(288, 64, bias=False)

    path, original = Folder(tmp_path).write(), LlamaMLP.__init__
    monkeypatch.setattr(LlamaMLP, "__init__", build)
    refused(path, f"layer `{DOWN}` of .* not a plain linear layer")


def test_nothing_is_unpickled(tmp_path):
    class Trace:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (Folder(tmp_path).write() / "model.safetensors").unlink()
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trace()))
    refused(tmp_path, "pytorch_model.bin is a pickle")
    (tmp_path / "pytorch_model.bin").rename(tmp_path / "model.safetensors")
    refused(tmp_path, "model.safetensors` cannot be read")
    assert not (tmp_path / "ran").exists()


def test_wrong_arguments(tmp_path):
    path = Folder(tmp_path / "llama-w4g128").write()
    refused(tmp_path, "holds no config.json(?s:.*)pass .*llama-w4g128")
    refused(path / "model.safetensors", "which is not a folder")
    refused(None, "`path` is a NoneType")
    refused(path, "`dtype` is torch.int8", dtype=torch.int8)
    refused(path, "`device` is 'auto'", device="auto")
    dense_model().save_pretrained(tmp_path / "dense")
    refused(tmp_path / "dense", "holds no quantised layer")
